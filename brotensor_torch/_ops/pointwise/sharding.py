"""How the pointwise ops may be split. `Rule` explains the notation."""

from collections.abc import Iterator

from torch import Tensor

from ..._runtime.records import Call, record_of
from ..._runtime.sharding.plan import Rule
from ..._runtime.torch_private import schema_of
from . import activation, binary, elementwise

_LINEAR_IN = {"scale": ("x",), "axpby": ("x", "y"), "add": ("self", "other"), "sub": ("self", "other")}


def _pointwise(call: Call) -> Iterator[Rule]:
    tensors = {name: t for name, t in vars(call).items() if isinstance(t, Tensor)}
    linear = _LINEAR_IN.get(record_of(call.op).function_name.removesuffix("_"), ())
    # A number would be added once for each rank, and integers are promoted after they wrap.
    is_linear = tensors.keys() == {*linear} and all(t.is_floating_point() for t in tensors.values())
    results = ("*",) if schema_of(call.op).returns else ()
    yield Rule(dict.fromkeys(tensors, "*"), results, linear=linear if is_linear else ())


def _gated(call: Call) -> Iterator[Rule]:
    """One tensor has a half for each factor, so a shard of its last dimension holds no pairs."""
    yield Rule({"x": "*_"}, ("*_",)) if call.other is None else Rule({"x": "*", "other": "*"}, ("*",))


RULES = dict.fromkeys((*activation.__all__, *binary.__all__, *elementwise.__all__, "_monomial"), _pointwise)
RULES |= dict.fromkeys(("swiglu", "geglu", "geglu_exact"), _gated)
USERS_RULES = _pointwise
