"""Checks and times the pack on a GPU, within a time limit, with the torch that is installed and no network.

The stages go from the most telling to the least. Time that one leaves goes to the next.
"""

import argparse
import datetime
import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from .pool import Pool
from .report import FAILURES, NOT_RUN, Report, Result, tally

ROOT = Path(__file__).resolve().parents[2]

# Each stage's weight, in sharing what time is left when it starts. A build takes what it needs.
STAGES = {"ops": 4, "decoder": 2, "benchmarks": 6, "suite": 5, "sanitizer": 3}
# The share of the whole time that one job or test may take, and that is kept for ending the processes.
JOB_SHARE, RESERVE_SECONDS = 1 / 9, 10

# It runs in the package's folder, since importing the package would need the library.
_ASK_TORCH = """
import _build.layout, torch
gpu = torch.accelerator.current_accelerator(check_available=True)
print(_build.layout.LIBRARY, gpu.type if gpu else "")
"""


def digest(*folders: str) -> str:
    paths = sorted(path for folder in folders for path in (ROOT / folder).rglob("*"))
    sources = (path.read_bytes() for path in paths if path.suffix in (".h", ".cpp", ".py"))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    families = sorted(path.parent.name for path in ROOT.glob("brotensor_torch/_ops/*/__init__.py"))
    parser = argparse.ArgumentParser(prog="make gpu-report ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--stage", action="append", choices=["build", *STAGES], help="only these; `build` also builds with no GPU")
    add("--family", action="append", choices=families, metavar="NAME", help="only these families of ops")
    add("--device", choices=["cuda", "mps", "emulator"], help="the emulator rehearses a run (default: the GPU)")
    add("--out", type=Path, default=ROOT / "gpu-report", help="the folder for report.txt and report.json")
    add("--minutes", type=float, default=9, help="the limit for the whole run (default: %(default)s)")
    add(
        "--workers",
        type=int,
        default=min(os.cpu_count() or 1, 16),
        help="processes side by side (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if not 0.25 <= args.minutes <= 1440 or args.workers < 1:
        parser.error(
            f"--minutes must be from 0.25 to 1440 and --workers at least 1, got {args.minutes} and {args.workers}"
        )
    if args.out.exists() and not args.out.is_dir():
        parser.error(f"--out must be a folder, got {args.out}")

    variables = os.environ | {"BROTENSOR_ONLY_AVX2": "0"}
    asked = subprocess.run(
        [sys.executable, "-c", _ASK_TORCH],
        cwd=ROOT / "brotensor_torch",
        env=variables,
        stdout=subprocess.PIPE,
        text=True,
    )
    if asked.returncode:
        parser.error(f"{sys.executable} cannot import torch; PYTHON= picks another")
    args.library, _, gpu = asked.stdout.strip().partition(" ")
    only_builds = args.stage == ["build"]
    args.device = args.device or gpu or ("cuda" if only_builds else None)
    if args.device not in (gpu, "emulator") and not only_builds:
        parser.error(f"torch sees no {args.device or 'CUDA or MPS'} GPU; `--device emulator` rehearses a run")
    return args


class Run:
    def __init__(self, args: argparse.Namespace, began: float) -> None:
        self.args, self.end = args, began + 60 * args.minutes - RESERVE_SECONDS
        self.job_seconds = 60 * args.minutes * JOB_SHARE
        self.failed = False
        self.names: dict[str, dict[str, str | None]] = {}
        subject = {"device": args.device, "build": args.library, "sources": digest("csrc", "brotensor_torch")}
        self.report = Report(
            args.out.resolve(), subject, datetime.datetime.now(datetime.timezone.utc).isoformat(" ", "seconds")
        )

        paths = [str(ROOT / folder) for folder in ("", "examples")]
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "BROTENSOR_EMULATOR": "1" if args.device == "emulator" else "0",
            "BROTENSOR_TEST_BACKEND": args.device,
            "BROTENSOR_TEST_SECONDS": str(self.job_seconds),
            "BROTENSOR_TEST_OPTIONS": " ".join(
                [f"-n{args.workers}", *(f"--family={name}" for name in args.family or ())]
            ),
        }
        # A rehearsal builds the library that the real run will take.
        self.variables.setdefault("BROTENSOR_CUDA", "1")
        self.pool = Pool([sys.executable, "-m", f"{__package__}.worker", args.device], self.variables, self._on_start)

    def _on_start(self, description: Result) -> None:
        self.names = description["names"]
        self.report.update("environment", description["environment"])

    def recorder(self, stage: str) -> Callable[[dict[str, Result]], None]:
        def record(results: dict[str, Result]) -> None:
            self.report.record(stage, results)
            for name, result in results.items():
                if result["status"] in FAILURES:
                    self.failed = True
                    print(f"  {result['status']}: {name}", flush=True)

        return record

    def jobs(self, stage: str, kind: str, names: list[str], workers: int, deadline: float, seconds: float = 0) -> None:
        limits = {"workers": workers, "deadline": deadline, "job_seconds": seconds or self.job_seconds}
        if refusal := self.pool.run(kind, names, self.recorder(stage), **limits):
            # Not every machine lets compute-sanitizer at its GPU.
            self.recorder(stage)(
                {"starting a process": refusal | {"status": NOT_RUN} if stage == "sanitizer" else refusal}
            )

    def chosen(self, stage: str) -> list[str]:
        return [
            name for name, family in self.names[stage].items() if not self.args.family or family in self.args.family
        ]

    def build(self) -> bool:
        """Takes a library that is there for this torch, unless this command built it from other sources."""
        folder, sources = ROOT / "brotensor_torch/_lib", digest("csrc", "brotensor_torch/_build")
        lean = self.args.library + ("_avx2" if platform.machine() == "x86_64" else "")
        stamp, suffixes = folder / f"{lean}.sources", ["", "_emulator"] if self.args.device == "emulator" else [""]
        stale = stamp.exists() and stamp.read_text() != sources
        # A lean library with no stamp is the demo's, which later builds of the whole one do not keep up to date.
        candidates = (lean, self.args.library) if stamp.exists() else (self.args.library, lean)
        for name in () if "build" in (self.args.stage or ()) else candidates:
            if all((folder / f"{name}{suffix}.so").exists() for suffix in suffixes) and not (name == lean and stale):
                self.variables["BROTENSOR_ONLY_AVX2"] = "1" if name == lean else "0"
                self.recorder("build")({"library": {"status": "passed", "summary": f"{name}.so, taken as it is"}})
                return True
        self.variables["BROTENSOR_ONLY_AVX2"] = "1"
        self.jobs("build", "build", ["library"], 1, self.end, 60 * self.args.minutes)
        if built := self.report.data["stages"]["build"]["library"]["status"] == "passed":
            stamp.write_text(sources)
        return built

    def start(self) -> bool:
        """Starts the workers, which say what jobs there are."""
        refusal = self.pool.start(self.args.workers, self.end)
        if refusal and not self.names:
            self.recorder("build")({"starting a process": refusal})
        return bool(self.names)

    def stage(self, stage: str, deadline: float) -> None:
        workers = self.args.workers
        if stage in ("ops", "decoder"):
            self.jobs(stage, stage, self.chosen(stage), workers, deadline)
        elif stage == "benchmarks":
            # Compiling goes side by side, in as many processes as the GPU's memory holds. Timing goes alone.
            halfway = (time.monotonic() + deadline) / 2
            self.jobs("benchmarks' peers", "compile", self.chosen(stage), min(workers, 4), halfway)
            self.jobs(stage, stage, self.chosen(stage), 1, deadline)
        elif stage == "suite":
            self.pool.stop_idle(keep=1)
            self.report.forget(stage)
            self.jobs(stage, stage, ["tests"], 1, deadline, 60 * self.args.minutes)
        else:
            self.sanitize(deadline)

    def sanitize(self, deadline: float) -> None:
        """The emulator checks every access by itself."""
        self.pool.stop_idle(keep=0)
        if self.args.device != "emulator":
            path = os.pathsep.join([os.environ["PATH"], os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"])
            if not (sanitizer := self.args.device == "cuda" and shutil.which("compute-sanitizer", path=path)):
                self.recorder("sanitizer")({"all": {"status": NOT_RUN, "summary": "there is no compute-sanitizer"}})
                return
            # It watches our kernels alone, whose mangled names hold bt::gpu. Each tensor is an allocation of its own.
            self.pool.command = [sanitizer, "--tool=memcheck", "--kernel-name=kns=2bt3gpu", *self.pool.command]
            self.variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        self.jobs("sanitizer", "sanitizer", self.chosen("ops"), self.args.workers, deadline)

    def timed(self, stage: str, began: float) -> None:
        self.report.update("seconds", {stage: time.monotonic() - began})
        results = self.report.data["stages"].get(stage, {})
        print(f"{stage:<11}{tally(results)}, in {time.monotonic() - began:.0f} s", flush=True)

    def everything(self) -> None:
        stages = [stage for stage in STAGES if stage in (self.args.stage or STAGES)]
        began = time.monotonic()
        self.report.forget("build")
        ready = self.build() and (not stages or self.start())
        self.timed("build", began)
        self.failed |= not ready
        while ready and stages:
            began = time.monotonic()
            share = STAGES[stages[0]] / sum(STAGES[stage] for stage in stages)
            self.stage(stage := stages.pop(0), began + share * (self.end - began))
            self.timed(stage, began)


def main(argv: list[str] | None = None) -> None:
    began = time.monotonic()
    run = Run(parse_arguments(argv), began)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run.everything()
    finally:
        run.pool.close()
        print(f"{time.monotonic() - began:.0f} s in all. The report is {run.report.text}")
    sys.exit(int(run.failed))


if __name__ == "__main__":
    main()
