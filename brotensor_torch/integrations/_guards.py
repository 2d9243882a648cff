"""Notes all that was read of some modules, so that one quick check says whether any of it has changed since."""

import operator
from collections.abc import Sized
from typing import Any

from torch import Tensor


class Guards:
    """The check runs for each token, over a thousand reads or so. So it is a few loops, all inside built-ins."""

    def __init__(self) -> None:
        self._containers: list[Any] = []
        self._keys: list[Any] = []
        self._items: list[Any] = []
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._attributes: list[Any] = []
        self._named: set[tuple[int, str]] = set()
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []

    def item(self, container: Any, key: Any) -> Any:
        self._items.append(value := container[key])
        self._containers.append(container)
        self._keys.append(key)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """Of a class, a Python module or a configuration."""
        value = getattr(owner, name)
        if (id(owner), name) not in self._named:
            self._named.add((id(owner), name))
            self._attributes.append(value)
            self._owners.append(owner)
            self._names.append(name)
        return value

    def size(self, *containers: Sized) -> None:
        self._sized += containers
        self._sizes += map(len, containers)

    def type_of(self, value: Any) -> type:
        self._objects.append(value)
        self._types.append(type(value))
        return type(value)

    def address(self, *tensors: Tensor) -> None:
        self._tensors += tensors
        self._addresses += map(Tensor.data_ptr, tensors)

    def hold(self) -> bool:
        try:
            return (
                all(map(operator.is_, map(type, self._objects), self._types))
                and list(map(len, self._sized)) == self._sizes
                and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
                and all(map(operator.is_, map(operator.getitem, self._containers, self._keys), self._items))
                and all(map(operator.is_, map(getattr, self._owners, self._names), self._attributes))
            )
        except (LookupError, AttributeError):
            return False
