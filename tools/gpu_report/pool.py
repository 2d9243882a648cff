"""Runs jobs in worker processes, so that a crash, a device assert or a hang costs one job.

A worker reads a job from each line of its input. Its lines that start with MARK are messages, and the others its log.
"""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .report import NOT_RUN, PASSED, Result

MARK = "@gpu-report "
LOG_LINES = 40

T = TypeVar("T")


class Worker:
    """A process in a group of its own, which ends with it."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(
            command, env=environment, text=True, errors="replace", start_new_session=True, **pipes
        )
        self._log: deque[str] = deque(maxlen=LOG_LINES)
        # What it started would keep its output open.
        self._reaper = threading.Thread(
            target=lambda: (self._process.wait(), self._signal(signal.SIGKILL)), daemon=True
        )
        self._reaper.start()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def stop(self) -> None:
        """ninja gives each compiler a group of its own, and ends them when it is asked to stop."""
        if self._reaper.is_alive():
            self._signal(signal.SIGTERM)
            self._reaper.join(2)
        if self._reaper.is_alive():
            self._signal(signal.SIGKILL)
            self._reaper.join()

    def ask(self, job: dict[str, Any], seconds: float, on_results: Callable[[dict[str, Result]], None]) -> Result:
        """A long job may send `results` of its parts before its own."""
        assert self._process.stdin and self._process.stdout
        began, timer = time.monotonic(), threading.Timer(seconds, self.stop)
        self._log.clear()
        timer.daemon = True
        timer.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(job), file=self._process.stdin, flush=True)
            for line in self._process.stdout:
                if not line.startswith(MARK):
                    self._log.append(line)
                elif "results" in (message := json.loads(line.removeprefix(MARK))):
                    on_results(message["results"])
                else:
                    result = message
                    break
            else:
                status = self._process.wait()
                how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
                result = {"status": "crashed", "summary": f"the process ended with {how}", "restart": True}
                if time.monotonic() - began >= seconds:
                    result = {"status": "timed out", "summary": f"stopped after {seconds:.0f} s", "restart": True}
        finally:
            timer.cancel()
        if result["status"] != PASSED:
            result["log"] = "".join(self._log) + result.get("log", "")
        return result | {"seconds": round(time.monotonic() - began, 2)}


def _side_by_side(functions: list[Callable[[], None]]) -> None:
    threads = [threading.Thread(target=function, daemon=True) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _take(items: deque[T]) -> T | None:
    """Another thread may take the last one first."""
    try:
        return items.popleft()
    except IndexError:
        return None


@dataclass
class Pool:
    command: list[str]
    environment: dict[str, str]
    on_start: Callable[[Result], None]  # is given each new worker's description of the machine

    def __post_init__(self) -> None:
        self._idle: deque[Worker] = deque()
        self._all: list[Worker] = []
        self._closed = False

    def close(self) -> None:
        self._closed = True
        _side_by_side([worker.stop for worker in self._all])

    def stop_idle(self, keep: int) -> None:
        _side_by_side([self._idle.pop().stop for _ in range(len(self._idle) - keep)])

    def _new_worker(self, deadline: float, greet: bool = True) -> Worker | Result:
        """Or why it did not start."""
        self._all.append(worker := Worker(self.command, self.environment))
        if greet:
            answer = worker.ask({"kind": "describe", "name": ""}, deadline - time.monotonic(), lambda _: None)
            if answer["status"] != PASSED:
                worker.stop()
                return answer
            self.on_start(answer)
        return worker

    def start(self, count: int, deadline: float) -> Result | None:
        """Returns why a worker did not start, if one did not."""
        started: list[Worker | Result] = []
        _side_by_side([lambda: started.append(self._new_worker(deadline))] * count)
        self._idle += [worker for worker in started if isinstance(worker, Worker)]
        return next((refusal for refusal in started if not isinstance(refusal, Worker)), None)

    def run(
        self,
        kind: str,
        names: list[str],
        record: Callable[[dict[str, Result]], None],
        *,
        workers: int,
        deadline: float,
        job_seconds: float,
    ) -> Result | None:
        """Records a result for every name, which stays "not run" if the time runs out. Returns as `start` does."""
        record({name: {"status": NOT_RUN} for name in names})
        waiting: deque[str] = deque(names)
        refusals: list[Result] = []

        def serve() -> None:
            while not self._closed and deadline - time.monotonic() > 1 and (name := _take(waiting)):
                # A build comes before there is a library to describe.
                worker = _take(self._idle) or self._new_worker(deadline, greet=kind != "build")
                if not isinstance(worker, Worker):
                    refusals.append(worker)
                    return
                seconds = min(job_seconds, deadline - time.monotonic())
                result = worker.ask({"kind": kind, "name": name}, seconds, record)
                if result.pop("restart", False):
                    worker.stop()
                else:
                    self._idle.appendleft(worker)  # the next job takes the one that is warm
                if not self._closed and (result["status"] != "timed out" or seconds == job_seconds):
                    record({name: result})

        _side_by_side([serve] * workers)
        return next((refusal for refusal in refusals if refusal["status"] != "timed out"), None)
