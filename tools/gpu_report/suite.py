"""Runs the tests that take a back end, on one of them, side by side. It is also the pytest plugin that selects them."""

import faulthandler
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest
import torch

from .report import NOT_RUN, Result

ROOT = Path(__file__).resolve().parents[2]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    from tests.support.backends import ONLY, Backend

    def params(item: pytest.Item) -> dict[str, Any]:
        return item.callspec.params if hasattr(item, "callspec") else {}

    def takes_the_backend(item: pytest.Item) -> bool:
        """As a parameter, or in the group that is its parameter `backends`."""
        given = [*params(item).values(), *params(item).get("backends", ())]
        return any(isinstance(value, Backend) and value.name == ONLY for value in given)

    on_backend = list(filter(takes_the_backend, items))
    # These compile, which is slow and says least about the kernels.
    on_device = [item for item in items if params(item).get("device") == ONLY]
    items[:] = on_backend + on_device


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """The run installs nothing, so a file that needs a missing package is reported as not run."""
    report = yield
    if report.failed and (missing := re.search(r"ModuleNotFoundError: No module named '(\w+)", str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"it needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol() -> Generator[None, Any, Any]:
    """A process that hangs ends, and xdist starts another."""
    faulthandler.dump_traceback_later(float(os.environ["BROTENSOR_TEST_SECONDS"]), exit=True)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


def pytest_runtest_logfinish() -> None:
    """So does one whose device has asserted, as every later test in it would fail."""
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


class _Collector:
    """Sends each failure, and every second the count so far."""

    def __init__(self, send: Callable[[dict[str, Result]], None]) -> None:
        self._send, self._sent, self.counts, self.total = send, 0.0, Counter[str](), 0

    def summary(self) -> str:
        return f"of {self.total} tests, " + (", ".join(f"{n} {what}" for what, n in self.counts.items()) or "none ran")

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.total = len(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._send({report.nodeid: {"status": NOT_RUN, "summary": str(report.longrepr[-1])}})  # type: ignore[index]
        elif report.failed:
            self._send({report.nodeid: {"status": "failed", "log": report.longreprtext[-1500:]}})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._send({report.nodeid: {"status": "failed", "log": report.longreprtext[-1500:]}})
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if time.monotonic() - self._sent > 1:
            self._sent = time.monotonic()
            self._send({"tests": {"status": NOT_RUN, "summary": self.summary()}})


def run(send: Callable[[dict[str, Result]], None]) -> Result:
    collector = _Collector(send)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", __name__, "--continue-on-collection-errors"]
    options += ["--dist=worksteal", "--max-worker-restart=1000", *os.environ["BROTENSOR_TEST_OPTIONS"].split()]
    status = pytest.main([*options, str(ROOT / "tests")], plugins=[collector])
    passed = status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    return {"status": "passed" if passed else "failed", "summary": collector.summary()}
