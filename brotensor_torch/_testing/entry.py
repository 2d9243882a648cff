"""What the op table is made of."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from .._runtime.library import written_arguments
from .._runtime.records import ATEN, GPU_DTYPES, RECORDS, Record
from .._runtime.torch_private import OpOverload

# A call's arguments, by name.
Sample = dict[str, Any]
# Changes to a sample, each with the name of the argument that it gets refused for.
Bad = Iterator[tuple[str, Sample]]
Size = Literal["usual", "small", "large", "tenfold"]

# Either side of each vector width and of a GPU pack, and then of the usual tiles.
SMALL_EDGES = (0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33)
EDGES = (*SMALL_EDGES, 63, 64, 65, 127, 128, 129, 255, 256, 257)


def tensors_in(value: Any) -> list[Tensor]:
    """Those of a tensor, a sample, or nested lists and tuples. It is `tree_leaves` at a tenth of the cost."""
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [t for part in parts for t in tensors_in(part)]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, part) for name, part in value.items()}
    return [map_tensors(function, part) for part in value] if isinstance(value, list | tuple) else value


class Make:
    """Makes seeded tensors that hold the same values on every device.

    An op's first benchmark can be made at each `size`, through `count` and `extent`. The usual one is its model's.
    """

    def __init__(self, dtype: torch.dtype, device: str | torch.device = "cpu", size: Size = "usual") -> None:
        self.dtype, self.device, self.size = dtype, torch.device(device), size
        self._generator = torch.Generator().manual_seed(0)
        # Another dtype that an operand may have beside activations of this one, and the one that sums are kept in.
        self.mixed = {torch.float32: torch.bfloat16, torch.float64: torch.float64}.get(dtype, torch.float32)
        self.wide = torch.promote_types(dtype, torch.float32)

    def __call__(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(dtype or self.dtype).to(self.device)

    def count(self, usual: int, small: int | None = None, large: int | None = None) -> int:
        """An extent that the work is proportional to."""
        large = large or usual
        return {"usual": usual, "small": small or usual, "large": large, "tenfold": 10 * large}[self.size]

    def extent(self, usual: int, small: int) -> int:
        """Any other that the small size changes."""
        return small if self.size == "small" else usual

    def image(self, *shape: int, last: bool = False, scale: float = 1.0) -> Tensor:
        """`[N, C, ...]`, with its channels last or not."""
        return self(shape[0], *shape[2:], shape[1], scale=scale).movedim(-1, 1) if last else self(*shape, scale=scale)

    def below(self, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(high, shape, generator=self._generator).to(dtype).to(self.device)

    def exact(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Benchmark:
    """One case. A peer takes the sample's arguments and returns what the op does."""

    name: str
    model: str  # where the shape comes from
    sample: Callable[[Make], Sample]
    eager: Callable[..., Any]
    dtype: torch.dtype = torch.float32
    compiled: bool = True  # whether torch.compile(eager) is a peer too
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    backward: bool = False  # time the gradient as well
    constant: tuple[str, ...] = ()  # arguments whose gradient the peers cannot take
    drift: float = 4  # by how many units of a half dtype a peer's gradients may differ
    flops: float = 0
    arithmetic: torch.dtype | None = None  # whose peak rate limits those, if not the dtype's
    traffic: float | None = None  # in bytes, if not those of the arguments and results
    route: str = "automatic"  # or "own", for a GPU case that times our kernel where ATen would have the call
    agree: Callable[[Sample, Any, Any], bool] | None = None  # for results that are not simply close


@dataclass(frozen=True)
class Entry:
    """An op's tests and benchmarks.

    The first `typical` samples are small and use every argument: the checks that are slow, or that vary something
    else, take only those. Each of `bad` is an argument's name, and a change to the first sample that gets it refused.
    """

    name: str
    samples: Callable[[Make], Iterable[Sample]]
    bad: Callable[[Make], Iterable[tuple[str, Sample]]]
    benchmarks: tuple[Benchmark, ...] = ()
    typical: int = 2
    own_gradient_test: bool = False  # a private op's gradient is otherwise checked through its public op
    straight_through: bool = False  # the gradient is the reference's, and not that of the values
    channels_last: bool = False  # such inputs give such results
    # Whether ATen takes a call's sums on every route. Their order may depend on the number of threads.
    always_by_aten: Callable[[Sample], bool] = lambda sample: False
    same_bits_for_any_strides: bool = True
    # Whether a half call rounds something on the way: a GPU tile's operands, or what the backward is given.
    rounds_on_gpu: Callable[[Sample], bool] = lambda sample: False
    rounds_in_backward: Callable[[Sample], float] = lambda sample: False
    # How often, on any device, a half call rounds between its inputs and a result or gradient, as compositions do.
    roundings: Callable[[Sample], int] = lambda sample: 0
    # The size of a value that the kernel's results go through and the reference's do not, if it may be the larger.
    intermediate_size: Callable[[Sample], float] = lambda sample: 0.0
    # For a call whose result is not defined to rounding: asserts what must hold instead, and returns True.
    judge: Callable[[Sample, Tensor, Tensor], bool] = lambda sample, ours, theirs: False

    @property
    def record(self) -> Record:
        return RECORDS[self.name]

    @functools.cached_property
    def op(self) -> OpOverload:
        return self.record.op

    @functools.cached_property
    def written(self) -> list[str]:
        """The names of the arguments that it writes."""
        return written_arguments(self.op)

    @property
    def function_name(self) -> str:
        """Without the overload, as errors give it."""
        return self.record.function_name

    @property
    def family(self) -> str:
        return self.record.family

    @property
    def composed(self) -> bool:
        return self.record.composition is not None

    @property
    def has_aten_route(self) -> bool:
        return any(kernels and ATEN in kernels for kernels in (self.record.cpu, self.record.gpu))

    @property
    def float64(self) -> bool:
        return torch.float64 in self.record.dtypes

    @property
    def differentiable(self) -> tuple[str, ...]:
        """The arguments whose gradients the table checks."""
        is_checked = self.own_gradient_test or not self.name.startswith("_")
        return self.record.gradient.of if self.record.gradient and is_checked else ()

    @property
    def twice_differentiable(self) -> bool:
        return self.record.gradient is not None and self.record.gradient.twice

    def wanting_gradients(self, sample: Sample) -> list[tuple[str, Tensor]]:
        """The floating tensors of this sample's differentiable arguments, those in lists too, with their names."""
        return [
            (name, t) for name in self.differentiable for t in tensors_in(sample.get(name)) if t.is_floating_point()
        ]

    def leaves(self, sample: Sample) -> list[Tensor]:
        """Makes those tensors require gradients."""
        return [t.requires_grad_() for _, t in self.wanting_gradients(sample)]

    def dtypes(self, on_gpu: bool) -> tuple[torch.dtype, ...]:
        return GPU_DTYPES if on_gpu or not self.float64 else (*GPU_DTYPES, torch.float64)
