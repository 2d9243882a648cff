"""The optimisers' steps are elementwise, so each rank updates its own shards, however they were cut."""

from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor

from ..._runtime.library import ops
from ..._runtime.sharding.shards import local_part

# With their lists of state.
STEPS = {ops.sgd_step.default: ("velocities",), ops.adam_step.default: ("exp_avgs", "exp_avg_sqs")}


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
            raise RuntimeError(f"{op._schema.name}: params[{i}] must be replicated or sharded, got {_kind(t)}")
    else:
        alike = isinstance(t, DTensor) == isinstance(param, DTensor)
    if not alike:
        raise RuntimeError(f"{op._schema.name}: {name}[{i}] must be {_kind(param)} like params[{i}], got {_kind(t)}")


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole, value))
    return value.full_tensor() if isinstance(value, DTensor) else value


def step(op: OpOverload, arguments: dict[str, Any]) -> None:
    params, lists = arguments["params"], ("params", "grads", *STEPS[op])
    for name in lists:
        if len(arguments[name]) != len(params) and (arguments[name] or name != "velocities"):
            raise RuntimeError(
                f"{op._schema.name}: {name} must have {len(params)} tensors like params, got {len(arguments[name])}"
            )
        for i, t in enumerate(arguments[name]):
            _check(op, name, i, t, params[i])

    def shards(tensors: list[Tensor]) -> list[Tensor]:
        return [local_part(t, params[i].placements) if isinstance(t, DTensor) else t for i, t in enumerate(tensors)]

    op(**{name: shards(value) if name in lists else _whole(value) for name, value in arguments.items()})
