"""Softmax and the losses keep their kernels under `torch.func`."""

from typing import Any

from torch import Tensor

from ..._runtime.func.kernels import Rule, by_rows, on_kernels
from ..._runtime.records import Record


def _masked(record: Record, arguments: dict[str, Any]) -> Tensor:
    main, mask = next(iter(arguments.values())), arguments["mask"]
    arguments = arguments | {"mask": None if mask is None else mask.expand(main.shape)}
    return on_kernels(record, arguments, rows=("x", "logits", "target", "mask"))


def _mse(record: Record, arguments: dict[str, Any]) -> Tensor:
    if arguments["reduction"] == "per_sample":
        return on_kernels(record, arguments, rows=("prediction", "target"), joins=True)
    squares = on_kernels(record, arguments | {"reduction": "none"}, rows=("prediction", "target"))
    return squares if arguments["reduction"] == "none" else getattr(squares, arguments["reduction"])()


RULES: dict[str, Rule] = dict.fromkeys(["softmax", "softmax_xent", "softmax_xent_segments", "bce_with_logits"], _masked)
RULES |= {"mse": _mse, "linear_softmax_xent": by_rows("x", "target", "lora_x")}
