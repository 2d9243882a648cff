"""The activations of DAC's and BigVGAN's decoders."""

import math
from typing import Any

import torch
from torch import Tensor

from .._ops.gradients import wide_dtype
from .._runtime.library import ops


def _wide(t: Tensor) -> Tensor:
    return t.to(wide_dtype(t))


class Snake(torch.nn.Module):
    """`snake`, with parameters that start at 1.

    Its state is `alpha` `[channels]`, and `beta` likewise if it has one. They also load from DAC's `[1, channels, 1]`.

    Args:
        beta: whether the magnitude has a parameter of its own, as in BigVGAN's SnakeBeta.
        logscale: whether the parameters are stored as logarithms, as BigVGAN's are. It is not part of the state.
    """

    def __init__(
        self,
        channels: int,
        *,
        beta: bool = False,
        logscale: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(channels, int) or channels < 0:
            raise ValueError(f"Snake: channels must be an integer of at least 0, got {channels!r}")
        for name, value in (("beta", beta), ("logscale", logscale)):
            if not isinstance(value, bool):
                raise TypeError(f"Snake: {name} must be True or False, got {value!r}")
        self.channels, self.logscale = channels, logscale
        self.alpha = torch.nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.beta: torch.nn.Parameter | None
        self.register_parameter("beta", torch.nn.Parameter(torch.empty_like(self.alpha)) if beta else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.constant_(parameter, 0 if self.logscale else 1)

    def _linear(self) -> tuple[Tensor, Tensor | None]:
        if not self.logscale:
            return self.alpha, self.beta
        return _wide(self.alpha).exp(), None if self.beta is None else _wide(self.beta).exp()

    def forward(self, x: Tensor) -> Tensor:
        return ops.snake.default(x, *self._linear())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in (prefix + "alpha", prefix + "beta"):
            if getattr(state_dict.get(key), "shape", None) == (1, self.channels, 1):
                state_dict[key] = state_dict[key].flatten()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        options = {"beta": self.beta is not None, "logscale": self.logscale}
        return ", ".join([str(self.channels), *(f"{name}=True" for name, is_on in options.items() if is_on)])


def _half_band(taps: int) -> Tensor:
    """BigVGAN's low-pass filter: a sinc with its cutoff at a quarter of the rate, under a Kaiser window."""
    # Kaiser's estimates of the attenuation in dB, for BigVGAN's transition width, and of the window that gives it.
    decibels = 2.285 * (taps // 2 - 1) * math.pi * 1.2 + 7.95
    excess = max(decibels - 21, 0)
    shape = 0.1102 * (decibels - 8.7) if decibels > 50 else 0.5842 * excess**0.4 + 0.07886 * excess
    times = torch.arange(taps, dtype=torch.float64, device="cpu") - (taps - 1) / 2
    weights = torch.sinc(times / 2) * torch.kaiser_window(taps, False, shape, dtype=torch.float64, device="cpu")
    return weights / weights.sum()


class FilteredSnake(torch.nn.Module):
    """`filtered_snake`. With the defaults it is BigVGAN's anti-aliased SnakeBeta.

    Its state is a `Snake`'s under `act.`, and the buffers `up_filter` and `down_filter`, each `[taps]`. A state with
    neither filter, such as transformers' for the same layer, loads with BigVGAN's.

    Args:
        beta: as for `Snake`, but True by default.
        logscale: likewise.
        taps: of each filter, from 4 to 64.
    """

    up_filter: Tensor
    down_filter: Tensor

    def __init__(
        self,
        channels: int,
        *,
        beta: bool = True,
        logscale: bool = True,
        taps: int = 12,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(taps, int) or not 4 <= taps <= 64:
            raise ValueError(f"FilteredSnake: taps must be an integer from 4 to 64, got {taps!r}")
        self.taps = taps
        self.act = Snake(channels, beta=beta, logscale=logscale, device=device, dtype=dtype)
        self.register_buffer("up_filter", self.act.alpha.new_empty(taps))
        self.register_buffer("down_filter", self.act.alpha.new_empty(taps))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.act.reset_parameters()
        self.up_filter.copy_(_half_band(self.taps))
        self.down_filter.copy_(self.up_filter)

    def forward(self, x: Tensor) -> Tensor:
        return ops.filtered_snake.default(x, *self.act._linear(), self.up_filter, self.down_filter)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        keys, alpha = (prefix + "up_filter", prefix + "down_filter"), state_dict.get(prefix + "act.alpha")
        if isinstance(alpha, Tensor) and not any(key in state_dict for key in keys):
            for key in keys:
                state_dict[key] = _half_band(self.taps).to(_wide(alpha).dtype).to(alpha.device)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"taps={self.taps}"
