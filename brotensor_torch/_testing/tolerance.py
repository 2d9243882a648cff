"""How far a result may be from the exact one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import TorchDispatchMode, schema_of

# Of float32 arithmetic and of float64's, as a share of the size of the values.
ARITHMETIC_ERROR, FLOAT64_ERROR = 3e-6, 1e-12

_NUDGE, _DRAWS = 2.0**-40, 4
# A result that moves this many times further than the operands did has crossed a step, as `floor` has.
_STEP = 1e7


class _Nudged(TorchDispatchMode):
    """Moves each float64 operand of each of ATen's ops by a random share of itself, as a tiny rounding would."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def nudge(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype == torch.float64 and value.is_cpu:
            noise = torch.randn(value.shape, generator=self.generator, dtype=torch.float64)
            return torch.empty_like(value).copy_(value * (1 + _NUDGE * noise))
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An argument with alias information is viewed or written, so the op must get the tensor itself.
        declared = schema_of(func).arguments
        nudged = [value if a.alias_info else self.nudge(value) for a, value in zip(declared, args, strict=False)]
        return func(*nudged, **kwargs or {})


def sizes_of_terms(compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """For each element of what a float64 computation gives, the size of the terms that were summed to make it.

    If each term t is off by about δt, their sum is off by about δ·sqrt(Σt²), however much of it cancels. So this runs
    the computation with every operand nudged by about δ of itself, and divides the results' movement by 2δ. The 2 is
    there because a term passes about four steps, whose nudges add up as the root of their number.
    """
    exact = [t.detach().double() for t in compute()]
    squares = [torch.zeros_like(t) for t in exact]
    nudged = _Nudged()
    for _ in range(_DRAWS):
        with nudged:
            found = compute()
        for total, t, moved in zip(squares, exact, found, strict=True):
            size = (moved.detach().double() - t).abs() / _NUDGE
            total += torch.where(size < _STEP * t.abs().clamp(min=1), size, 0).square()
    # A few draws may all fall short for one element, so none is put below the mean.
    return [(total.clamp(min=total.mean()) / _DRAWS).sqrt() / 2 for total in squares]


def assert_close(
    actual: Tensor,
    expected: Tensor,
    what: object,
    rounded_as: torch.dtype | None = None,
    times: float = 1,
    terms: Callable[[], Tensor | float] = lambda: 0.0,
) -> None:
    """Allows one rounding to the result's dtype, and the arithmetic's error before it. NaN and infinities must match.

    The arithmetic's error is a share of the largest expected value, or of the size of the `terms` if that is larger.
    With `rounded_as`, the operands of a sum were rounded to that dtype too, this many `times` in a row.
    """
    assert actual.shape == expected.shape, f"{what}: shape {list(actual.shape)}, not {list(expected.shape)}"
    found, expected = actual.detach().cpu(), expected.detach()
    if not actual.is_floating_point():
        assert torch.equal(found, expected), (
            f"{what}: {int((found != expected).sum())} of {found.numel()} values differ"
        )
        return
    if found.numel() == 0:
        return

    info, found, expected = torch.finfo(actual.dtype), found.double(), expected.double()
    share = FLOAT64_ERROR if actual.dtype == torch.float64 else ARITHMETIC_ERROR
    # Below its smallest normal number a dtype has even steps, and the kernels may flush float32's subnormals.
    underflow = info.tiny * info.eps / 2 if actual.dtype == torch.float16 else info.tiny
    if rounded_as is not None:
        rounded = torch.finfo(rounded_as)
        share += times * rounded.eps
        underflow += times * rounded.tiny * rounded.eps
    size, error = expected.nan_to_num(0, 0, 0).abs_(), (found - expected).abs_()
    largest = size.max().item()
    of_rounding = size.mul_(info.eps / 2).add_(underflow)
    if (error - of_rounding).max().item() <= share * largest:  # a NaN fails this
        return

    overflowed = found.isinf() & (found == expected.to(actual.dtype))
    error.masked_fill_((found == expected) | overflowed | (found.isnan() & expected.isnan()), 0)
    if (error - of_rounding).max().item() <= share * largest:
        return
    allowed = of_rounding + share * torch.as_tensor(terms(), dtype=torch.float64).clamp(min=largest)
    excess = (error / allowed).nan_to_num(torch.inf).flatten()
    worst = int(excess.argmax())
    assert excess[worst] <= 1, (
        f"{what}: element {worst} is {found.flatten()[worst]:.9g}, not {expected.flatten()[worst]:.9g} "
        f"({excess[worst]:.3g} times the tolerance; {int((excess > 1).sum())} of {excess.numel()} are out)"
    )
