"""Makes a compiled backward use the random key that its forward drew."""

import torch
from torch import Tensor

from .library import qualified_name
from .torch_private import FunctionalTensor, OpOverload, partitioner_config, region_memory_budget

_MIN_BUDGET = 1e-9


def _draws_behind(node: torch.fx.Node) -> list[torch.fx.Node]:
    """The calls of torch's generators on which a value depends."""
    seen, waiting = {node}, [node]
    while waiting:
        inputs = set(waiting.pop().all_input_nodes) - seen
        seen |= inputs
        waiting += inputs
    return [other for other in seen if torch.Tag.nondeterministic_seeded in getattr(other.target, "tags", ())]


def keep_for_backward(op: OpOverload, key: Tensor) -> None:
    """Under a memory budget the partitioner would draw a random key again in the backward, and get another."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
    from torch.utils.checkpoint import CheckpointPolicy

    if (tracing := get_proxy_mode()) is None or not isinstance(key, FunctionalTensor):
        return
    if (traced := get_proxy_slot(key.from_functional(), tracing.tracer, None)) is None:
        return  # a constant
    for draw in _draws_behind(traced.proxy.node):
        draw.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        # A budget of exactly 0 saves the inputs and ignores that mark. A tiny one saves only what is marked.
        if region_memory_budget(draw) == 0:
            raise RuntimeError(
                f"{qualified_name(op)}: rng is drawn in this graph and must be kept for the backward, so "
                f"region_activation_memory_budget must be above 0, such as {_MIN_BUDGET}, got 0"
            )
        if partitioner_config().activation_memory_budget == 0:
            partitioner_config().activation_memory_budget = _MIN_BUDGET
