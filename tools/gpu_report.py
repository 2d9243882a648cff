"""Builds, tests and benchmarks on a real GPU, with the torch that is installed and no network.

Each stage writes a log. One that has passed for the present sources is not run again.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
KINDS = ("build", "check", "test", "bench")
STAGE_SECONDS = 570


def stages(device: str, families: list[str], out: Path) -> dict[str, list[str]]:
    """Each stage's arguments to Python, in order."""
    found = {
        "build": ["brotensor_torch/_build/run.py"],
        "check": ["-m", "brotensor_torch", "check", "--device", device],
    }
    keyword = "baseline or neon" if device == "cpu" else device
    for family in families:
        files = ["tests/test_table.py", "tests/test_compile.py", f"tests/test_{family}.py"]
        found[f"test-{family}"] = ["-m", "pytest", "-q", "--family", family, "-k", keyword, *files]
    for family in families:
        found[f"bench-{family}"] = [
            "-m",
            "benchmarks",
            "--family",
            family,
            "--device",
            device,
            "--json",
            str(out / f"{family}.json"),
        ]
    return found


def fingerprint(device: str) -> str:
    digest = hashlib.sha256(f"{torch.__version__} {device}".encode())
    for folder in ("csrc", "brotensor_torch", "tests", "benchmarks"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".h", ".cpp", ".py"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def run(arguments: list[str], log: Path) -> str:
    environment = os.environ | {
        "BROTENSOR_EMULATOR": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    }
    with log.open("w") as output:
        stage = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            return "passed" if stage.wait(STAGE_SECONDS) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            if stage.poll() is None:
                os.killpg(stage.pid, signal.SIGKILL)


def main(argv: list[str] | None = None) -> None:
    families = sorted(path.stem for path in (ROOT / "brotensor_torch/testing").glob("[a-z]*.py"))
    parser = argparse.ArgumentParser(prog="make gpu-report ARGS=...", description=__doc__)
    parser.add_argument("--stage", action="append", choices=KINDS, help="only these; the build always comes first")
    parser.add_argument("--family", action="append", choices=families, help="only these families' tests and benchmarks")
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], help="cpu rehearses the stages (default: the GPU)")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-report", help="the folder for logs and results")
    parser.add_argument("--again", action="store_true", help="also run the stages that have passed")
    args = parser.parse_args(argv)
    gpu = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    device = args.device or gpu
    if device is None or device not in (gpu, "cpu"):
        parser.error(f"torch {torch.__version__} sees no {device or 'CUDA or MPS'} GPU")

    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    record, sources = out / "stages.json", fingerprint(device)
    state = json.loads(record.read_text()) if record.exists() else {}
    failed = False
    for name, arguments in stages(device, args.family or families, out).items():
        if name != "build" and name.partition("-")[0] not in (args.stage or KINDS):
            continue
        print(f"{name:<20}", end="", flush=True)
        # The build resumes by itself, and must be asked: its files may be gone.
        if name != "build" and not args.again and state.get(name) == {"sources": sources, "result": "passed"}:
            print("passed before")
            continue
        began, log = time.monotonic(), out / f"{name}.log"
        result = run(arguments, log)
        print(f"{result} in {time.monotonic() - began:.0f} s", flush=True)
        state[name] = {"sources": sources, "result": result}
        record.write_text(json.dumps(state, indent=1))
        if result != "passed":
            failed = True
            print(*log.read_text(errors="replace").splitlines()[-20:], sep="\n")
            if name == "build":
                break
    logs = [
        f"## {name}: {s['result']}\n\n{(out / f'{name}.log').read_text(errors='replace')}"
        for name, s in state.items()
        if s["sources"] == sources
    ]
    (out / "report.txt").write_text("\n".join(logs), encoding="utf-8")
    print(f"All logs: {out / 'report.txt'}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
