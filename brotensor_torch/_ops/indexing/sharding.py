"""How a table may be split: `v` is its entries, and `w` their width."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._runtime.records import Call
from ..._runtime.sharding.plan import NOT_EMPTY, Rule
from ..._runtime.torch_private import OpOverload


def look_up(op: OpOverload, local: dict[str, Any], share: Any) -> Tensor:
    """A rank gives zeros for the entries of the others."""
    (start, stop), entries = share["v"], share.plan.sizes["v"]
    if stop - start == entries:
        return op(**local)
    indices = local["indices"]
    foreign = ((indices >= 0) & (indices < start)) | ((indices >= stop) & (indices < entries))
    # An index outside the whole table stays outside every shard.
    shifted = torch.where((indices >= start) & (indices < stop), indices - start, indices)
    local["indices"] = shifted.masked_fill(foreign, 0)
    return op(**local).masked_fill(foreign[..., None], 0)


def _embedding(call: Call) -> Iterator[Rule]:
    yield Rule({"table": "vw", "indices": "*"}, ("*w",), fits={"v": NOT_EMPTY}, local=look_up)


RULES = {"embedding_lookup": _embedding}
