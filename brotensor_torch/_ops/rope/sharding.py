"""How RoPE may be split: `b` is the batch, `l` the length, and `h` the heads."""

from typing import Any

from torch import Tensor

from ..._runtime.sharding.plan import Rule, fixed
from ..._runtime.torch_private import OpOverload
from ..arguments import as_count

_TABLES = ("cos", "sin")


def _from_own_start(op: OpOverload, local: dict[str, Any], share: Any) -> Tensor:
    if "l" in share.plan.split:
        start, _ = share["l"]
        local["offset"] = as_count(start) if local["offset"] is None else local["offset"].long() + start
    return op(**local)


RULES = {
    "rope": lambda call: [Rule({"x": "blh_", "offset": "b"}, ("blh_",), ("offset",), local=_from_own_start)],
    "rope_apply": fixed("blh_", x="blh_", cos="bl_", sin="bl_", constants=_TABLES),
    "rope_apply_perhead": fixed("blh_", x="blh_", cos="blh_", sin="blh_", constants=_TABLES),
    "rope_apply_mrope": fixed("blh_", x="blh_", positions="_bl", constants=(*_TABLES, "positions")),
}
