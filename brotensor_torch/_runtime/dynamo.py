"""What we ask of Dynamo while it traces a frame. It has no public way to do any of this.

A value that we read outside the traced bytecode is fixed in the graph, so it needs a guard of ours.
"""

import sys
from typing import Any


def _translator() -> Any:
    """That of the frame that this thread is tracing, or None."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return module and getattr(module.tls, "current_tx", None)


def _guard(owner: Any, name: str) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    install_guard(AttrSource(owner, name).make_guard(GuardBuilder.EQUALS_MATCH))


def guard_global(module: str, name: str) -> None:
    """If a frame is being traced, it will be compiled again when this global has another value."""
    if translator := _translator():
        _guard(translator.import_source(module), name)


def guard_attribute(variable: str, name: str) -> None:
    """The same for an attribute of a local variable of the function being traced. A property runs at each call."""
    _guard(_translator().output.current_tx.symbolic_locals[variable].source, name)


def has_seen(value: object) -> bool:
    """Whether the frame has used this object, and so works on Dynamo's copy of it."""
    return value in _translator().output.side_effects


def has_written(container: object) -> bool:
    """Whether the frame has changed a list or a dict. The real one changes only after the graph has run."""
    effects = _translator().output.side_effects
    return container in effects and effects.is_modified(effects[container])
