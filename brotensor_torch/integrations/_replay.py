"""Runs a function of our ops once, and from then on repeats its calls without Python: on CUDA, as a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A graph takes as long to capture as several steps do, and beam search records anew at each.
_REPLAYS_BEFORE_A_GRAPH = 2


class Replay:
    """For a function that computes only with our ops and views of their results, as csrc/host/recording.cpp describes.

    `inputs` are the tensors that it reads and that differ between calls, though not in shape or dtype. The first gives
    the device.
    """

    def __init__(self, constants: list[Tensor]) -> None:
        """`constants` are the other tensors that the function reads."""
        self._constants = constants
        self._recording: Any = None
        self._replays = 0
        self._graph: _Graph | None = None

    def __call__(self, function: Callable[[], Tensor], inputs: list[Tensor]) -> Tensor:
        if self._recording is None:
            return self._record(function, inputs)
        self._replays += 1
        if not _has_graphs(inputs[0]) or self._replays <= _REPLAYS_BEFORE_A_GRAPH:
            return self._recording(inputs)
        addresses = list(map(Tensor.data_ptr, self._constants))  # which `weight.data = x` changes
        if self._graph is None or self._graph.addresses != addresses:
            self._graph = _Graph(self._recording, inputs, addresses)
        return self._graph(inputs)

    def _record(self, function: Callable[[], Tensor], inputs: list[Tensor]) -> Tensor:
        recording, output = torch.classes._brotensor.Recording(), None
        recording.start(inputs)
        try:
            output = function()
        finally:
            recording.stop(output)
        self._recording = recording.replay
        return output


def _has_graphs(t: Tensor) -> bool:
    return t.is_cuda


def _capture(run: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
    """The function that launches the graph, and the tensor that this fills."""
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            output = run()
    return graph.replay, output


class _Graph:
    """It has inputs of its own, all on the device: a number on the CPU would be fixed in the launches."""

    def __init__(self, run: Callable[[list[Tensor]], Tensor], inputs: list[Tensor], addresses: list[int]) -> None:
        self.addresses, device = addresses, inputs[0].device
        self._inputs = [torch.empty(t.shape, dtype=t.dtype, device=device) for t in inputs]
        own_inputs = self._inputs
        self._launch, self._output = _capture(lambda: run(own_inputs), device)

    def __call__(self, inputs: list[Tensor]) -> Tensor:
        for own, given in zip(self._inputs, inputs, strict=True):
            if given.dim() == 0:
                own.fill_(given)
            else:
                own.copy_(given)
        self._launch()
        return self._output.clone()
