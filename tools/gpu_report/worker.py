"""A process of the pool: `python -m tools.gpu_report.worker DEVICE`."""

import faulthandler
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from .pool import MARK
from .report import Result

# pytest redirects the standard output.
_channel = os.fdopen(os.dup(1), "w")


def send(message: dict[str, Any]) -> None:
    sys.stdout.flush()
    print(f"\n{MARK}{json.dumps(message)}", file=_channel, flush=True)


def _read_jobs(jobs: queue.SimpleQueue[dict[str, Any]]) -> None:
    """The input ends when the pool's process does, even if that was killed. A hung job must not outlive it."""
    with os.fdopen(os.dup(0)) as lines:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for line in lines:
            jobs.put(json.loads(line))
    os.killpg(0, signal.SIGTERM)


def _build() -> Result:
    script = Path(__file__).parents[2] / "brotensor_torch/_build/run.py"
    return {"status": "failed" if subprocess.run([sys.executable, script]).returncode else "passed", "restart": True}


def _do(job: dict[str, Any], device: str) -> Result:
    if job["kind"] == "build":  # there may be no library to import yet
        return _build()
    from . import jobs

    try:
        result = jobs.do(job, device, lambda results: send({"results": results}))
    except Exception:
        result = {"status": "failed", "log": traceback.format_exc(-6)[-4000:]}
    # After a device assert every later call fails, and a graph's capture may have been left open.
    return result | {"restart": result["status"] == "failed"}


def main(device: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where a job hung
    jobs: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    while True:
        send(_do(jobs.get(), device))


if __name__ == "__main__":
    main(sys.argv[1])
