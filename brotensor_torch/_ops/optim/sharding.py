"""The optimisers' steps are elementwise, so each rank updates its own shards, however they were cut."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._runtime.library import qualified_name
from ..._runtime.sharding.plan import Handler
from ..._runtime.sharding.shards import local_part
from ..._runtime.torch_private import OpOverload


def _kind(t: Tensor) -> str:
    if isinstance(t, DTensor):
        return f"a DTensor of shape {list(t.shape)} with {list(t.placements)} on {t.device_mesh}"
    return f"a plain tensor of shape {list(t.shape)}"


def _check(op: OpOverload, name: str, i: int, t: Tensor, param: Tensor) -> None:
    if isinstance(t, DTensor) and isinstance(param, DTensor):
        # A gradient can be moved, but what is written cannot.
        placed = name == "grads" or t.placements == param.placements
        alike = placed and t.shape == param.shape and t.device_mesh == param.device_mesh
        if name == "params" and any(p.is_partial() for p in t.placements):
            raise RuntimeError(f"{qualified_name(op)}: params[{i}] must be replicated or sharded, got {_kind(t)}")
    else:
        alike = isinstance(t, DTensor) == isinstance(param, DTensor)
    if not alike:
        raise RuntimeError(f"{qualified_name(op)}: {name}[{i}] must be {_kind(param)} like params[{i}], got {_kind(t)}")


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole, value))
    return value.full_tensor() if isinstance(value, DTensor) else value


def _step(states: tuple[str, ...], op: OpOverload, arguments: dict[str, Any]) -> None:
    params, lists = arguments["params"], ("params", "grads", *states)
    for name in lists:
        if len(arguments[name]) != len(params) and (arguments[name] or name != "velocities"):
            raise RuntimeError(
                f"{qualified_name(op)}: {name} must have {len(params)} tensors like params, got {len(arguments[name])}"
            )
        for i, t in enumerate(arguments[name]):
            _check(op, name, i, t, params[i])

    def shards(tensors: list[Tensor]) -> list[Tensor]:
        return [local_part(t, params[i].placements) if isinstance(t, DTensor) else t for i, t in enumerate(tensors)]

    op(**{name: shards(value) if name in lists else _whole(value) for name, value in arguments.items()})


RULES = {
    "sgd_step": Handler(partial(_step, ("velocities",))),
    "adam_step": Handler(partial(_step, ("exp_avgs", "exp_avg_sqs"))),
}
