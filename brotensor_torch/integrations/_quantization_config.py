"""`BrotensorConfig`, which both transformers and diffusers take, and which needs neither."""

import copy
import enum
from collections.abc import Iterable
from typing import Any

from ..nn._matrix import check_options


class Method(str, enum.Enum):
    """diffusers reads a method's name as an enum's value."""

    BROTENSOR = "brotensor"


class BrotensorConfig:
    """The `quantization_config` with which `from_pretrained`, of transformers or diffusers, packs a model as it loads.

    The arguments are those of `quantize_`.
    """

    def __init__(
        self, qtype: str, int8_activations: bool = False, skip: Iterable[str] = (), *, tables: bool = False
    ) -> None:
        check_options("BrotensorConfig", qtype)
        self.quant_method = Method.BROTENSOR
        self.qtype, self.int8_activations, self.tables = qtype, bool(int8_activations), bool(tables)
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        if wrong := [name for name in self.skip if not isinstance(name, str)]:
            raise TypeError(f"BrotensorConfig: skip must hold the names of modules, got {wrong[0]!r}")
        # Of a saved model: each packed layer and each LoRALinear, by name.
        self.layers: dict[str, dict[str, Any]] = {}
        self.adapters: dict[str, dict[str, Any]] = {}

    def to_dict(self) -> dict[str, Any]:
        """As `config.json` holds it."""
        return copy.deepcopy(vars(self)) | {"quant_method": Method.BROTENSOR.value}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "BrotensorConfig":
        """The inverse of `to_dict`."""
        config = cls(
            stored.get("qtype", ""),
            stored.get("int8_activations", False),
            stored.get("skip", ()),
            tables=stored.get("tables", False),
        )
        if unknown := stored.keys() - vars(config).keys():
            raise ValueError(f"BrotensorConfig: the key {min(unknown)!r} is unknown, and may be a newer release's")
        config.layers, config.adapters = stored.get("layers", {}), stored.get("adapters", {})
        return config

    def __repr__(self) -> str:
        options = f"int8_activations={self.int8_activations}, skip={self.skip}, tables={self.tables}"
        return f"BrotensorConfig({self.qtype!r}, {options})"
