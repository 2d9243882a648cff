"""How softmax and the losses may be split. `Rule` explains the notation."""

from collections.abc import Iterator

from ..._runtime.records import Call
from ..._runtime.sharding.plan import Rule, fixed


def _cross_entropy(call: Call) -> Iterator[Rule]:
    target = "*_" if call.target.is_floating_point() else "*"
    yield Rule({"logits": "*_", "target": target, "mask": "*_"}, ("*",), ("mask",))


_OF_PROBABILITIES = fixed("*", logits="*_", target="*_", mask="*_", constants=("mask",))

RULES = {
    "softmax": fixed("*_", x="*_", mask="*_", constants=("mask",)),
    "softmax_xent": _cross_entropy,
    "linear_softmax_xent": fixed("*", x="*_", weight="__", target="*", bias="_", scales="_", lora_x="*_", lora_up="__"),
    "softmax_xent_segments": _OF_PROBABILITIES,
    "bce_with_logits": _OF_PROBABILITIES,
}
