"""Attention keeps its kernels under `torch.func`, and so its linear memory."""

from typing import Any

from ..._runtime.func.kernels import by_rows, on_kernels
from ..._runtime.func.plain import by_its_parts
from ..._runtime.records import Record


def _flash_attention(record: Record, arguments: dict[str, Any]) -> Any:
    """Dropout and a sequence's slopes go by its place in the batch, so with those the samples take turns."""
    slopes = arguments["alibi_slopes"]
    if arguments["dropout_p"] or (slopes is not None and slopes.dim() > 1):
        return on_kernels(record, arguments)
    for name in ("mask", "bias"):
        if (t := arguments[name]) is not None:
            arguments[name] = t[(None,) * (4 - t.dim())].expand(arguments["q"].shape[0], -1, -1, -1)
    return on_kernels(record, arguments, rows=("q", "k", "v", "mask", "bias"), joins=True)


RULES = {"flash_attention": _flash_attention} | dict.fromkeys(
    ["flash_attention_varlen", "rel_pos_attention"], by_rows()
)
RULES |= dict.fromkeys(
    ["flash_attention_qkvo", "flash_attention_project_kv", "flash_attention_q_with_kv_cached"], by_its_parts
)
