"""Runs an op on DTensors: moves them to where its plan says, calls it on this rank's shards, and wraps the results.

Autograd records the local call, so the backwards and the private ops need no rules of their own.
"""

import functools
import importlib.util
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from ..compile_cache import mark_compiler_caches
from ..library import by_name, defaults_of, qualified_name, written_arguments
from ..records import Call, UserRecord, record_of
from ..torch_private import (
    OpOverload,
    disable_modes,
    is_fake,
    local_tensor,
    make_dtensor,
    replicates_implicitly,
    tree_leaves,
)
from .plan import Handler, Placements, Plan, cheapest, span
from .shards import Join, Split, local_part, notice_writes


class _Operand(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    placements: Placements | None  # None for a plain tensor


@dataclass(frozen=True)
class Share:
    """This rank's part of a call."""

    mesh: DeviceMesh
    plan: Plan
    sharded: Collection[str]  # the arguments that came as DTensors

    def __getitem__(self, axis: str) -> tuple[int, int]:
        """Where it starts and stops along an axis."""
        dims = [dim for dim, chosen in enumerate(self.plan.split) if chosen == axis]
        return span(self.plan.sizes[axis], [(self.mesh.get_local_rank(dim), self.mesh.size(dim)) for dim in dims])


@functools.cache
def _rules_of(op: OpOverload) -> Any:
    """From `RULES` in its family's `sharding.py`. None if the op has no rule."""
    record = record_of(op)
    if not importlib.util.find_spec(name := f"{record.package}.sharding"):
        return None
    module = importlib.import_module(name)
    return module.USERS_RULES if isinstance(record, UserRecord) else module.RULES.get(record.function_name)


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Operand(value.shape, value.stride(), value.dtype, getattr(value, "placements", None))
    return tuple(value) if isinstance(value, list) else value


@functools.lru_cache(maxsize=4096)
def _plan(op: OpOverload, described: tuple[Any, ...], mesh: tuple[int, ...], implicit_replication: bool) -> Plan:
    arguments = dict(zip(defaults_of(op), described, strict=True))
    operands = {name: value for name, value in arguments.items() if isinstance(value, _Operand)}
    # The fake kernel checks the whole tensors, so every rank raises the same error, and before any collective.
    with disable_modes():
        metas = {k: torch.empty_strided(t.shape, t.stride, dtype=t.dtype, device="meta") for k, t in operands.items()}
        results = [t for t in tree_leaves(op(**arguments | metas)) if t is not None]
    rules, written = list(_rules_of(op)(Call(**arguments | metas, op=op))), written_arguments(op)

    for name, t in operands.items():
        may_be_plain = name not in written and (implicit_replication or not t.shape or name in rules[0].constants)
        if t.placements is None and not may_be_plain:
            raise RuntimeError(
                f"{qualified_name(op)}: {name} must be a DTensor like the other operands, got a plain tensor of shape "
                f"{list(t.shape)}; use distribute_tensor or DTensor.from_local"
            )
    current = {name: t.placements or (Replicate(),) * len(mesh) for name, t in operands.items()}
    if plan := cheapest(rules, metas, current, written, results, mesh):
        return plan
    found = " and ".join(str(list(current[name])) for name in written)
    raise RuntimeError(
        f"{qualified_name(op)}: {' and '.join(written)} cannot be written with the placements {found}; "
        "redistribute first"
    )


def _mesh_of(op: OpOverload, sharded: dict[str, DTensor]) -> DeviceMesh:
    first, mesh = next((name, t.device_mesh) for name, t in sharded.items())
    for name, t in sharded.items():
        if t.device_mesh != mesh:
            raise RuntimeError(f"{qualified_name(op)}: {name} must be on {mesh} like {first}, got {t.device_mesh}")
    if mesh.get_coordinate() is None:
        raise RuntimeError(
            f"{qualified_name(op)}: {first} must be on a mesh that holds rank {mesh.get_rank()}, got {mesh}"
        )
    return mesh


def _by_rule(op: OpOverload, arguments: dict[str, Any]) -> Any:
    sharded = {name: t for name, t in arguments.items() if isinstance(t, DTensor)}
    mesh, recording = _mesh_of(op, sharded), torch.is_grad_enabled()
    tracing = any(type(local_tensor(t)) is not Tensor and is_fake(t) for t in sharded.values())
    if tracing:
        # Each rank traces a graph of its own, but torch gives them all one key.
        mark_compiler_caches("on rank", mesh.get_rank())
    described, implicit = tuple(map(_describe, arguments.values())), replicates_implicitly()
    plan = (_plan.__wrapped__ if tracing else _plan)(op, described, tuple(mesh.shape), implicit)

    local = dict(arguments)
    for name, placed in plan.operands.items():
        t = arguments[name]
        if name not in sharded:
            if recording and t.requires_grad:
                raise RuntimeError(
                    f"{qualified_name(op)}: {name} requires a gradient, so it must be a DTensor like the other "
                    f"operands, got a plain tensor of shape {list(t.shape)}; use distribute_tensor or "
                    "DTensor.from_local"
                )
            if all(p.is_replicate() for p in placed.value):
                continue
            t = make_dtensor(t.detach(), mesh, (Replicate(),) * mesh.ndim, t.shape, t.stride())
        local[name] = Split.apply(t, placed) if recording else local_part(t, placed.value)

    returned = plan.rule.local(op, dict(local), Share(mesh, plan, sharded)) if plan.rule.local else op(**local)
    if returned is None:
        return None
    parts = returned if isinstance(returned, tuple) else (returned,)
    results = tuple(
        Join.apply(part, mesh, placed, shape, stride)
        if part.requires_grad
        else make_dtensor(part, mesh, placed.value, shape, stride)
        for part, (placed, shape, stride) in zip(parts, plan.results, strict=True)
    )
    if recording and not tracing:
        pairs = [*((t, local[name]) for name, t in sharded.items()), *zip(results, parts, strict=True)]
        notice_writes({part.grad_fn for part in parts if part.grad_fn}, pairs)
    return results if isinstance(returned, tuple) else results[0]


def call(op: OpOverload, args: Any, kwargs: Any) -> Any:
    arguments, rules = by_name(op, args, kwargs), _rules_of(op)
    if isinstance(rules, Handler):
        return rules.function(op, arguments)
    if rules:
        return _by_rule(op, arguments)
    name = next(name for name, value in arguments.items() if any(isinstance(t, DTensor) for t in tree_leaves(value)))
    raise NotImplementedError(
        f"{qualified_name(op)}: {name} is a DTensor, but this op has no sharding rule; call it on full_tensor(), or "
        "through torch.distributed.tensor.experimental.local_map"
    )
