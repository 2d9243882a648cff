"""After a CUDA build: every op has a CUDA kernel, and every GPU kernel is in the library."""

import sys

import torch

from brotensor_torch.__main__ import check
from brotensor_torch._runtime.library import LOADED, all_ops
from brotensor_torch._runtime.records import record_of


def main() -> None:
    names = [op.name() for op in all_ops() if not record_of(op).composition]
    if missing := [name for name in names if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")]:
        sys.exit(f"no CUDA kernel: {', '.join(missing)}")
    if missing := torch.ops._brotensor.kernels_missing_from_cuda():
        sys.exit(f"launched by an op, but not compiled by nvcc: {', '.join(missing)}")
    print(f"torch {torch.__version__}: all {len(names)} ops have a CUDA kernel in {LOADED.name}")

    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    passed = [check(torch.device(device)) for device in devices]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
