"""How convolutions may be split: `n` is the batch, and `i` and `o` the input and output channels."""

from collections.abc import Iterator

from ..._runtime.records import Call
from ..._runtime.sharding.plan import NOT_EMPTY, Rule, fixed


def _convolution(call: Call) -> Iterator[Rule]:
    if call.groups == 1:
        forms = {"x": "ni~", "weight": "oi~", "scales": "o", "bias": "o"}
        yield Rule(forms, ("no~",), addend="bias", fits={"i": NOT_EMPTY, "o": NOT_EMPTY})
    else:
        yield Rule({"x": "n~"}, ("n~",))


RULES = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "conv1d_int8w", "conv2d_int8w", "conv3d_int8w"), _convolution),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), fixed("n~", x="n~")),
}
