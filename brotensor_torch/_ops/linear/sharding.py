"""How products may be split: `o` is the output features, and `i` the input features, which are summed over."""

from collections.abc import Iterator

from ..._runtime.records import Call
from ..._runtime.sharding.plan import Rule, multiples_of
from ..quant.formats import FORMATS

PRODUCT = {"x": "*i", "weight": "oi", "bias": "o"}


def _linear(call: Call) -> Iterator[Rule]:
    if call.activation == "none":
        yield Rule(PRODUCT, ("*o",), linear=("x",), addend="bias")
    else:  # an activation needs the whole sum
        yield Rule({"x": "*_", "weight": "o_", "bias": "o"}, ("*o",))


def _lora(call: Call) -> Iterator[Rule]:
    operands = PRODUCT | {"down": "_i", "up": "o_", "gate": "*_", "scales": "o"}
    whole_blocks = {"i": multiples_of(FORMATS[call.qtype].values)} if call.qtype in FORMATS else {}
    yield Rule(operands, ("*o",), addend="bias", fits=whole_blocks)


def _matmul(call: Call) -> Iterator[Rule]:
    rows = "m" if call.a.dim() > 1 else ""
    columns = "n" if call.b.dim() > 1 else ""
    yield Rule({"a": f"*{rows}i", "b": f"*i{columns}"}, (f"*{rows}{columns}",))


RULES = {"linear": _linear, "lora_linear": _lora, "matmul": _matmul}
