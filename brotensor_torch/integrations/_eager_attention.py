"""Recognises a model's own `eager_attention_forward`, by what it computes."""

import functools
import inspect
import itertools
from types import SimpleNamespace
from typing import Any, NamedTuple

from .._code.evaluate import Evaluator
from .._code.smooth import agree, attempt, is_smooth, probing
from .._code.source import Unreadable, undecorated
from .._code.terms import Term, is_a, terms_in
from ._attention import with_weights

# The arguments that change a score or a weight. Our attention honours them all.
MODIFIERS = "softcap", "position_bias", "s_aux", "sinks"
_MODULE = Term("input", "module")
_ATTRIBUTES = {"training", "num_key_value_groups", "head_dim", "sinks"}


class EagerForm(NamedTuple):
    """
    Attributes:
        ignored: the modifiers that it ignores.
        has_sinks: it reads them from the module.
        has_usual_scale: by default it scales as we do.
    """

    ignored: tuple[str, ...]
    has_sinks: bool
    has_usual_scale: bool


def _is_about_the_module(test: Term) -> bool:
    return all(term is _MODULE for term in terms_in(test) if term.op == "input")


def _attributes_read(function: Any, given: tuple[str, ...]) -> set[str] | None:
    """None if it is not a smooth function of the scores."""
    inputs = {name: Term("input", name) for name in ("scaling", "dropout", *given)}
    try:
        graph = Evaluator().evaluate(function, _MODULE, *(Term("input", i) for i in range(4)), **inputs)
    except Unreadable:
        return None
    # The largest score is taken only to be subtracted before the softmax, as the numbers then show.
    if not is_smooth(graph, ("dropout", "max", "logsumexp", "hasattr", "is_", "not_"), _is_about_the_module):
        return None
    return {term.args[1] for term in terms_in(graph) if is_a(term, "attribute") and term.args[0] is _MODULE}


def _computes(function: Any, given: tuple[str, ...], reads: set[str]) -> bool:
    with probing() as draw:
        groups = 2 if "num_key_value_groups" in reads else 1
        q, k, v, mask = draw(2, 4, 5, 8), draw(2, 4 // groups, 7, 8), draw(2, 4 // groups, 7, 8), draw(2, 1, 5, 7)
        module = SimpleNamespace(training=False, num_key_value_groups=groups, head_dim=8, sinks=draw(4))
        values = {"softcap": 1.5, "position_bias": draw(1, 4, 5, 7), "s_aux": draw(4), "sinks": draw(2, 4, 5, 1)}
        arguments: dict[str, Any] = {name: values[name] for name in given}
        sinks = module.sinks if "sinks" in reads else arguments.get("sinks", arguments.get("s_aux"))
        bias = mask + arguments.get("position_bias", 0)
        expected = with_weights(q, k, v, None, bias, sinks, 0.7, arguments.get("softcap", 0.0), 0.0)[0]
        found = attempt(function, module, q, k, v, mask, scaling=0.7, dropout=0.0, **arguments)
        return isinstance(found, tuple) and agree(found[0], expected)


@functools.cache
def eager_form(function: Any) -> EagerForm | None:
    try:
        parameters = inspect.signature(undecorated(function)).parameters
    except Unreadable:
        return None
    named = [name for name in MODIFIERS if name in parameters]
    if parameters.keys() - {*list(parameters)[:5], *named, "scaling", "dropout", "kwargs"}:
        return None
    reads: set[str] | None = set()
    for given in (each for count in range(len(named) + 1) for each in itertools.combinations(named, count)):
        reads = _attributes_read(function, given)
        if reads is None or not reads <= _ATTRIBUTES or not _computes(function, given, reads):
            return None
    has_sinks = "sinks" in (reads or ())
    ignored = tuple(name for name in MODIFIERS if name not in named and not (has_sinks and name == "s_aux"))
    with probing() as draw:
        module, operands = SimpleNamespace(training=False, num_key_value_groups=1), draw(3, 1, 2, 3, 4)
        found = attempt(function, module, *operands, None)
        has_usual_scale = bool(found) and agree(
            found[0], with_weights(operands[0], operands[1], operands[2], None, None, None, None, 0.0, 0.0)[0]
        )
    return EagerForm(ignored, has_sinks, has_usual_scale)
