"""How packed weights may be split: as float ones are, but only between blocks."""

from collections.abc import Callable, Iterator

from ..._runtime.records import Call
from ..._runtime.sharding.plan import NOT_EMPTY, Rule, fixed, multiples_of
from ..indexing.sharding import look_up
from ..linear.sharding import PRODUCT
from .formats import FORMATS


def _gguf_linear(call: Call) -> Iterator[Rule]:
    whole_blocks = {"i": multiples_of(FORMATS[call.qtype].values)}
    yield Rule({"x": "*i", "blocks": "oi", "bias": "o"}, ("*o",), addend="bias", fits=whole_blocks)


def _even_blocks(call: Call) -> dict[str, Callable[[int, int], bool]]:
    """The width is in bytes here and in values in the result, and both must be cut in the same places."""
    width, whole_blocks = call.blocks.shape[-1], multiples_of(FORMATS[call.qtype].bytes)
    return {
        "w": lambda start, stop: whole_blocks(start, stop) and width % (stop - start) == start % (stop - start) == 0
    }


def _gguf_embedding(call: Call) -> Iterator[Rule]:
    yield Rule({"blocks": "vw", "indices": "*"}, ("*w",), fits={"v": NOT_EMPTY} | _even_blocks(call), local=look_up)


RULES = {
    "linear_int8w": lambda call: [Rule(PRODUCT | {"scales": "o"}, ("*o",), addend="bias")],
    "matmul_int8w": fixed("on", weight="oi", scales="o", x="in"),
    "quantize_int8": fixed("o~", "o", weight="o~"),
    "gguf_quantize": fixed("*_", weight="*_"),
    "gguf_dequantize": lambda call: [Rule({"blocks": "*w"}, ("*w",), fits=_even_blocks(call))],
    "gguf_linear": _gguf_linear,
    "gguf_embedding": _gguf_embedding,
}
