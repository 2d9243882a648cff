"""Times the cases of `gpu_cases` as a GPU meets them in a model: without the host's overhead, and with a cold cache."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from brotensor_torch._testing.entry import Benchmark, Make, Size
from brotensor_torch._testing.table import table

from . import ops, roofline
from .gpu_cases import CASES
from .timing import Result, interleave, summarise

BY_NAME = {f"{op} {ops.case_name(case)}": (table()[op], case) for op, case in CASES}


class MakeOnDevice(Make):
    """A CPU would take longer to draw these tensors than everything else does."""

    def __init__(self, dtype: torch.dtype, device: torch.device, size: Size) -> None:
        super().__init__(dtype, device, size)
        self._on_device = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._on_device, device=self.device).mul_(scale).to(dtype or self.dtype)


@contextlib.contextmanager
def _on_a_side_stream(device: torch.device) -> Iterator[None]:
    """A graph cannot be captured on CUDA's default stream, and a backward runs on the stream of its forward."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()


def replay_in_turns(calls: ops.Calls, rounds: int) -> dict[str, list[float]]:
    """Each call becomes a CUDA graph. Before each replay, reading a large buffer empties the L2 cache."""
    graphs = {}
    for name, call in calls.items():
        for _ in range(3):
            call()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name], stream=torch.cuda.current_stream()):
            call()
    evictor = torch.zeros(1 << 26, device="cuda")

    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    for _ in range(rounds + 1):  # the first replay uploads the graph
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            evictor.sum()
            start.record()
            graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(end) / 1e3 for start, end in pairs[1:]] for name, pairs in events.items()}


@functools.cache
def peaks(device: torch.device) -> tuple[float, float]:
    """Bytes per second in a copy far larger than any cache, and bfloat16 operations per second in ATen's GEMM."""
    return roofline.bandwidth(1 << 30, device), roofline.peak_flops(torch.bfloat16, device)


@contextlib.contextmanager
def _set_up_for(case: Benchmark, device: torch.device) -> Iterator[None]:
    torch.ops._brotensor.force_route(case.route)
    try:
        with torch.set_grad_enabled(case.backward), _on_a_side_stream(device):
            yield
    finally:
        torch.ops._brotensor.force_route("automatic")


def prepare(name: str, device: torch.device, size: Size = "usual") -> None:
    """Compiles a case's peers into Inductor's cache, and compares them. Several processes can do that side by side."""
    entry, case = BY_NAME[name]
    with _set_up_for(case, device):
        ops.prepare(entry, case, MakeOnDevice(case.dtype, device, size))


def run(name: str, device: torch.device, rounds: int, size: Size = "usual") -> Result:
    """Only CUDA has graphs: elsewhere the host's overhead counts. At the small size there is no roofline."""
    entry, case = BY_NAME[name]
    with _set_up_for(case, device):
        calls, traffic = ops.prepare(entry, case, MakeOnDevice(case.dtype, device, size))
        times = replay_in_turns(calls, rounds) if device.type == "cuda" else interleave(calls, device, rounds)
    least = 0.0
    if size != "small":
        bandwidth, flops = peaks(device)
        least = max(traffic / bandwidth, case.flops / flops)
    return summarise(entry.name, ops.case_name(case), case.model, case.dtype, times, least)


RUNS: dict[str, Callable[[torch.device, int], Result]] = {
    f"gpu {name}": functools.partial(run, name) for name in BY_NAME
}
