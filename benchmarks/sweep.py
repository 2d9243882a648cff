"""Every op that has a kernel beside eager PyTorch: small and large, in float32 and bfloat16, with and without backward.

Where eager PyTorch takes several kernels, the large forward calls meet torch.compile too. A ratio above 1 is in our
favour.
"""

import argparse
import dataclasses
import itertools
import os
import statistics
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from brotensor_torch._runtime.environment import environment
from brotensor_torch._testing.entry import Entry, Make, Size
from brotensor_torch._testing.table import table

from . import machines
from .ops import Calls, bound, contenders
from .timing import OURS, interleave

CPU = torch.device("cpu")
DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16"}


class Column(NamedTuple):
    size: Size
    backward: bool
    dtype: torch.dtype
    peer: str = "eager"

    def __str__(self) -> str:
        return (
            f"{self.size} {DTYPES[self.dtype]}" + ", backward" * self.backward + ", compiled" * (self.peer != "eager")
        )


CALLS = [Column(*choice) for choice in itertools.product(("large", "small"), (False, True), DTYPES)]  # type: ignore[arg-type]
COLUMNS = [*CALLS[:4], *(call._replace(peer="compiled") for call in CALLS[:2]), *CALLS[4:]]


def swept() -> list[Entry]:
    return [entry for entry in table().values() if entry.benchmarks and not entry.composed]


def chosen_by(parser: argparse.ArgumentParser, names: list[str]) -> list[Entry]:
    if unknown := set(names) - {name for entry in swept() for name in (entry.name, entry.family)}:
        parser.error(f"no op or family with a kernel is named {', '.join(sorted(unknown))}")
    return [entry for entry in swept() if not names or {entry.name, entry.family} & set(names)]


def _largest(values: Any) -> int:
    return max((t.numel() for t in tree_leaves(values) if isinstance(t, torch.Tensor)), default=0)


class _Kernels(TorchDispatchMode):
    """Lists the size of each kernel's largest argument, and of its largest result."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[tuple[int, int]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if not (function.is_view or "empty" in name or name == "_unsafe_view"):
            self.sizes.append((_largest(args), _largest(returned)))
        return returned


def is_fused(entry: Entry) -> bool:
    """Whether PyTorch has no single kernel for it. Kernels on much smaller operands do not count."""
    case = entry.benchmarks[0]
    call = bound(entry, case.eager, case.sample(Make(torch.float32, size="small")))
    with torch.no_grad(), _Kernels() as kernels:
        call()
    largest = max(result or argument for argument, result in kernels.sizes)
    return sum(4 * max(sizes) >= largest for sizes in kernels.sizes) > 1


def prepare(entry: Entry, call: Column, compiled: bool) -> Calls:
    """No contenders for a backward that the op lacks."""
    case = dataclasses.replace(entry.benchmarks[0], dtype=call.dtype, backward=call.backward)
    sample = case.sample(Make(call.dtype, size=call.size))
    if call.backward and not entry.wanting_gradients(sample):
        return {}
    peers: dict[str, Callable[..., Any]] = {"eager": case.eager}
    if compiled and call._replace(peer="compiled") in COLUMNS:
        torch.compiler.reset()
        peers["compiled"] = torch.compile(case.eager, dynamic=False)
    with torch.set_grad_enabled(call.backward):
        return contenders(entry, case, sample, peers, Make(case.dtype))


def measure(entry: Entry, call: Column, compiled: bool, rounds: int) -> dict[Column, float]:
    with torch.set_grad_enabled(call.backward):
        times = interleave(prepare(entry, call, compiled), CPU, rounds, patience=4)
    ours = times.pop(OURS, [])
    return {
        call._replace(peer=peer): statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
        for peer, theirs in times.items()
    }


def row(name: str, ratios: dict[Column, float], columns: Iterable[Column]) -> str:
    def figure(ratio: float) -> str:
        return f"{ratio:.{2 if ratio < 9.995 else 1 if ratio < 99.95 else 0}f}"

    return f"| {name} | {' | '.join(figure(ratios[c]) if c in ratios else '' for c in columns)} |"


def medians(rows: list[dict[Column, float]]) -> dict[Column, float]:
    found = {column: [ratios[column] for ratios in rows if column in ratios] for column in COLUMNS}
    return {column: statistics.median(values) for column, values in found.items() if values}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these ops or families")
    parser.add_argument("--size", choices=("small", "large"), help="only this size")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out, which saves most time")
    parser.add_argument("--threads", type=int, default=2, help="(default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=9, help="or what fits in 4 s (default: %(default)s)")
    machines.add_option(parser)
    args = parser.parse_args(argv)
    chosen = chosen_by(parser, args.names)
    if args.rounds < 1 or args.threads < 1:
        parser.error(f"--rounds and --threads must be at least 1, got {args.rounds} and {args.threads}")

    os.environ["BROTENSOR_STRICT"] = "1"
    torch.set_num_threads(args.threads)
    columns = [c for c in COLUMNS if args.size in (None, c.size) and (c.peer == "eager" or not args.no_compile)]
    print(*(f"{key}: {value}" for key, value in environment().items()), "", sep="\n")
    print(f"| op | {' | '.join(map(str, columns))} |\n" + "|---" * (1 + len(columns)) + "|")
    kinds: dict[bool, list[dict[Column, float]]] = {False: [], True: []}
    failed = []
    for entry in (progress := tqdm(chosen, leave=False, disable=None)):
        fused, ratios = is_fused(entry), {}
        for call in (column for column in columns if column in CALLS):
            try:
                ratios |= measure(entry, call, fused and not args.no_compile, args.rounds)
            except (AssertionError, RuntimeError) as error:
                failed.append(f"{entry.name}, {call}: {str(error).splitlines()[0]}")
        kinds[fused].append(ratios)
        progress.write(row(entry.name + " †" * fused, ratios, columns))
        sys.stdout.flush()
        by_title = {str(column): ratio for column, ratio in ratios.items()}
        machines.publish(args.machine, "sweep", [{"op": entry.name, "fused": fused, "ratios": by_title}])
    for fused, title in ((True, "fused (†)"), (False, "other")):
        print(row(f"median of {len(kinds[fused])} {title} ops", medians(kinds[fused]), columns))
    if failed:
        sys.exit("\n".join(["", "Not measured:", *failed]))


if __name__ == "__main__":
    main()
