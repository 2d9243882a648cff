"""The norms that keep their kernels under `torch.func`."""

from typing import Any

from torch import Tensor

from ..._runtime.func.kernels import Rule, by_rows, on_kernels
from ..._runtime.func.plain import may_vary
from ..._runtime.records import Record
from ..gradients import wide_dtype


def _with_gains_apart(record: Record, arguments: dict[str, Any]) -> Tensor:
    """A kernel sums a weight's gradient over all its rows, where `vmap` wants one for each sample."""
    x, weight, bias = arguments["x"], arguments.get("weight"), arguments.get("bias")
    if not (may_vary(weight) or may_vary(bias)):
        return on_kernels(record, arguments, rows=("x", "gate"))
    bare = {
        name: value for name, value in (("weight", None), ("bias", None), ("weight_offset", 0.0)) if name in arguments
    }
    y = on_kernels(record, arguments | bare | {"x": x.to(wide_dtype(x))}, rows=("x", "gate"))
    if weight is not None:
        y = y * (weight.to(y.dtype) + offset if (offset := arguments.get("weight_offset")) else weight)
    return (y if bias is None else y + bias).to(x.dtype)


def _group_norm(record: Record, arguments: dict[str, Any]) -> Tensor:
    return on_kernels(record, arguments, rows=("x",), joins=True)


RULES: dict[str, Rule] = dict.fromkeys(["rms_norm", "layer_norm", "gated_rms_norm"], _with_gains_apart)
RULES |= {"add_rms_norm": by_rows("x", "residual"), "l2_norm": by_rows("x"), "pixel_norm": by_rows("x")}
RULES |= {"group_norm": _group_norm}
