"""torch's optimisers, each with one op call for a whole group. Their arguments and state dicts are torch's.

`amsgrad`, `dampening` and `differentiable` are refused. `foreach` and `fused` change nothing: a step is always both.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._arguments import as_real
from ._library import ops

__all__ = ["SGD", "Adam", "AdamW"]

_LACKING = ("amsgrad", "dampening", "differentiable")

_keys = itertools.count()
_by_key: "weakref.WeakValueDictionary[int, _Fused]" = weakref.WeakValueDictionary()


def _scheduled(key: Tensor, group: int) -> Tensor:
    owner = _by_key[int(key)]
    return torch.tensor([float(value) for value in owner._rates(owner.param_groups[group])], dtype=torch.float64)


# A compiled step would be specialised on the numbers that a scheduler writes. Through this op it reads them as it runs.
_internal = torch.library.Library("_brotensor", "FRAGMENT")
_internal.define("scheduled(Tensor key, int group) -> Tensor")
_internal.impl("scheduled", _scheduled, "CPU")
_internal.impl("scheduled", lambda key, group: key.new_empty(3, dtype=torch.float64), "Meta")


class _Fused(torch.optim.Optimizer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._enlist()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """load_state_dict comes here with what it is about to put in place."""
        for group in state["param_groups"]:
            self._check(group)
        super().__setstate__(state)
        self._enlist()

    def _enlist(self) -> None:
        self._groups = self.param_groups  # under that name, the compiler guards on every value
        self._step_supports_amp_scaling = False  # so GradScaler unscales for us
        if not hasattr(self, "_key"):
            self._key = torch.tensor(key := next(_keys), device="cpu")
            _by_key[key] = self

    def _check(self, group: dict[str, Any]) -> None:
        for name in _LACKING:
            if group.get(name):
                raise NotImplementedError(
                    f"brotensor_torch.optim.{type(self).__name__}: {name} is not supported, got {group[name]}"
                )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def _rates(self, group: dict[str, Any]) -> tuple[Any, ...]:
        """What schedulers change: the learning rate, and the momentum or the betas."""
        raise NotImplementedError

    def _start(self, group: dict[str, Any], param: Tensor) -> None:
        """Gives a parameter the state that it lacks."""
        raise NotImplementedError

    def _update(self, group: dict[str, Any], params: list[Tensor], rates: list[Tensor]) -> None:
        raise NotImplementedError

    def _prepare(self) -> tuple[tuple[bool, ...], ...]:
        """Creates the state. Returns, for each rate of each group, whether it is a tensor."""
        self._groups = self.param_groups  # which a user may have replaced
        for group in self.param_groups:
            self._check(group)
            for param in group["params"]:
                if param.grad is not None:
                    self._start(group, param)
        return tuple(tuple(isinstance(rate, Tensor) for rate in self._rates(group)) for group in self.param_groups)

    # The compiler runs it while tracing, so that the first graph already has the state as inputs.
    _prepare._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have gradients, and returns what the closure does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        are_tensors = self._prepare()
        # The compiler must meet every gradient before the state, or it takes them for constants.
        active = [[param for param in group["params"] if param.grad is not None] for group in self._groups]
        with torch.no_grad():
            for index, group in enumerate(self._groups):
                rates = self._rates(group)
                if torch.compiler.is_compiling() and not all(are_tensors[index]):
                    live = torch.ops._brotensor.scheduled(self._key, index)
                    rates = tuple(rates[i] if known else live[i] for i, known in enumerate(are_tensors[index]))
                by_device: dict[torch.device, list[Tensor]] = {}
                for param in active[index]:
                    by_device.setdefault(param.device, []).append(param)
                for params in by_device.values():
                    self._update(group, params, [as_real(rate) for rate in rates])
        return loss


class SGD(_Fused, torch.optim.SGD):
    """`torch.optim.SGD` on `sgd_step`."""

    def _rates(self, group: dict[str, Any]) -> tuple[Any, Any, Any]:
        return group["lr"], group["momentum"], 0.0

    def _start(self, group: dict[str, Any], param: Tensor) -> None:
        if group["momentum"] != 0 and self.state[param].get("momentum_buffer") is None:
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)

    def _update(self, group: dict[str, Any], params: list[Tensor], rates: list[Tensor]) -> None:
        for moving in (False, True):
            found = [(p, self.state[p].get("momentum_buffer") if p in self.state else None) for p in params]
            if chosen := [(p, velocity) for p, velocity in found if (velocity is not None) == moving]:
                tensors = [p for p, _ in chosen], [p.grad for p, _ in chosen], [v for _, v in chosen if moving]
                ops.sgd_step.default(*tensors, *rates[:2], group["weight_decay"], group["nesterov"], group["maximize"])


class _Adam(_Fused):
    def _rates(self, group: dict[str, Any]) -> tuple[Any, Any, Any]:
        return group["lr"], group["betas"][0], group["betas"][1]

    def _start(self, group: dict[str, Any], param: Tensor) -> None:
        if not self.state[param]:
            device = param.device if group["capturable"] or group["fused"] else "cpu"
            self.state[param]["step"] = torch.zeros((), dtype=torch.float32, device=device)
            self.state[param] |= {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}

    def _update(self, group: dict[str, Any], params: list[Tensor], rates: list[Tensor]) -> None:
        *averages, steps = ([self.state[p][name] for p in params] for name in ("exp_avg", "exp_avg_sq", "step"))
        options = group["eps"], group["weight_decay"], group["decoupled_weight_decay"], group["maximize"]
        # The counts change only once the op has accepted its arguments.
        ops.adam_step.default(
            params, [p.grad for p in params], *averages, torch._foreach_add(steps, 1), *rates, *options
        )
        torch._foreach_add_(steps, 1)


class Adam(_Adam, torch.optim.Adam):
    """`torch.optim.Adam` on `adam_step`."""


class AdamW(_Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` on `adam_step`."""
