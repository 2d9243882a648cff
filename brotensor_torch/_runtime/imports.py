"""Acts on another package's module once somebody imports it, so that importing the pack never has to."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], object]]] = {}


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self.spec, self.loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self.loader
        module.__loader__ = self.spec.loader = self.loader
        self.loader.exec_module(module)
        for action in _waiting.pop(self.spec.name, []):
            action()


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if spec.loader:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


# It stays on the list: removing it would make an import in another thread skip a finder.
_finder = _Finder()


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` when the module has been imported, or now if it already is."""
    if name in sys.modules:
        action()
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _waiting.setdefault(name, []).append(action)
