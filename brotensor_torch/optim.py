"""torch's optimisers, each with one op call for a whole group. Their arguments and state dicts are torch's.

`amsgrad`, `dampening` and `differentiable` are refused. `foreach` and `fused` change nothing: a step is always both.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._ops.arguments import as_real
from ._runtime.library import ops
from ._runtime.torch_private import disable_dynamo, foreach_add, foreach_add_, guard_attribute, has_seen, has_written

__all__ = ["SGD", "Adam", "AdamW"]

_LACKING = ("amsgrad", "dampening", "differentiable")

# Whether a group's step uses the state, and which of its rates are tensors.
_Form = tuple[bool, tuple[bool, ...]]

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
    """It has no `__init__`, so that each optimiser shows torch's signature."""

    # `param_groups` under another name. Under its own, the compiler guards on every value in it.
    _groups: list[dict[str, Any]]

    # torch's `__init__` sets it for `fused=True`. While it is False, GradScaler unscales for us.
    _step_supports_amp_scaling = property(lambda self: False, lambda self, value: None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "param_groups":
            self._set_groups(value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """load_state_dict comes here with what it is about to put in place."""
        for group in state["param_groups"]:
            self._check(group)
        super().__setstate__(state)
        self._set_groups(self.param_groups)

    @disable_dynamo  # the compiler silently drops an assignment to an optimiser
    def _set_groups(self, groups: list[dict[str, Any]]) -> None:
        super().__setattr__("param_groups", groups)
        self._groups = groups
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

    def _has_state(self, group: dict[str, Any]) -> bool:
        """Whether a step of this group uses its parameters' state."""
        return True

    def _start(self, group: dict[str, Any], param: Tensor) -> None:
        """Gives a parameter the state that it lacks."""
        raise NotImplementedError

    def _update(self, group: dict[str, Any], params: list[Tensor], rates: list[Tensor], has_state: bool) -> None:
        raise NotImplementedError

    @property
    def _forms(self) -> tuple[_Form, ...]:
        """For each group, all that a compiled step may assume about its rates."""
        return tuple(
            (self._has_state(group), tuple(isinstance(rate, Tensor) for rate in self._rates(group)))
            for group in self._groups
        )

    def _specialise(self) -> tuple[_Form, ...] | None:
        """The compiler runs this instead of tracing it. Returns `_forms`, which the graph is then guarded on.

        Returns None if the traced code has changed the groups: the real ones are out of date until the graph has run.
        """
        parts = [self._groups, *self._groups, *(group.get("betas") for group in self._groups)]
        if any(map(has_written, parts)):
            return None
        guard_attribute("self", "_forms")
        if not has_seen(self.state):  # so that the first graph already has the state as inputs
            for group in filter(self._has_state, self._groups):
                for param in group["params"]:
                    if param.grad is not None:
                        self._start(group, param)
        return self._forms

    _specialise._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have gradients, and returns what the closure does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        forms = self._specialise() if torch.compiler.is_dynamo_compiling() else None
        for group in self._groups:
            self._check(group)
        # The compiler must meet every gradient before the state, or it takes them for constants.
        active = [[param for param in group["params"] if param.grad is not None] for group in self._groups]
        with torch.no_grad():
            for index, group in enumerate(self._groups):
                rates = self._rates(group)
                if forms is None:
                    has_state = self._has_state(group)
                else:
                    has_state, are_tensors = forms[index]
                    live = torch.ops._brotensor.scheduled(self._key, index) if not all(are_tensors) else rates
                    rates = tuple(rates[i] if is_tensor else live[i] for i, is_tensor in enumerate(are_tensors))
                by_device: dict[torch.device, list[Tensor]] = {}
                for param in active[index]:
                    by_device.setdefault(param.device, []).append(param)
                    if has_state:
                        self._start(group, param)
                for params in by_device.values():
                    self._update(group, params, [as_real(rate) for rate in rates], has_state)
        return loss


class SGD(_Fused, torch.optim.SGD):
    """`torch.optim.SGD` on `sgd_step`."""

    def _rates(self, group: dict[str, Any]) -> tuple[Any, Any, Any]:
        return group["lr"], group["momentum"], 0.0

    def _has_state(self, group: dict[str, Any]) -> bool:
        """As in torch, a step with no momentum leaves the velocities for a later one."""
        return bool(group["momentum"] != 0)

    def _start(self, group: dict[str, Any], param: Tensor) -> None:
        if self.state[param].get("momentum_buffer") is None:
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)

    def _update(self, group: dict[str, Any], params: list[Tensor], rates: list[Tensor], has_state: bool) -> None:
        velocities = [self.state[p]["momentum_buffer"] for p in params] if has_state else []
        options = group["weight_decay"], group["nesterov"], group["maximize"]
        ops.sgd_step.default(params, [p.grad for p in params], velocities, *rates[:2], *options)


class _Adam(_Fused):
    def _rates(self, group: dict[str, Any]) -> tuple[Any, Any, Any]:
        return group["lr"], group["betas"][0], group["betas"][1]

    def _start(self, group: dict[str, Any], param: Tensor) -> None:
        if not self.state[param]:
            device = param.device if group["capturable"] or group["fused"] else "cpu"
            self.state[param]["step"] = torch.zeros((), dtype=torch.float32, device=device)
            self.state[param] |= {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}

    def _update(self, group: dict[str, Any], params: list[Tensor], rates: list[Tensor], has_state: bool) -> None:
        *averages, steps = ([self.state[p][name] for p in params] for name in ("exp_avg", "exp_avg_sq", "step"))
        options = group["eps"], group["weight_decay"], group["decoupled_weight_decay"], group["maximize"]
        # The counts change only once the op has accepted its arguments.
        ops.adam_step.default(params, [p.grad for p in params], *averages, foreach_add(steps, 1), *rates, *options)
        foreach_add_(steps, 1)


class Adam(_Adam, torch.optim.Adam):
    """`torch.optim.Adam` on `adam_step`."""


class AdamW(_Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` on `adam_step`."""
