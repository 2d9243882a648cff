"""Reads the keys of a GGUF file that start with its architecture's name.

Each is read, or is known to change nothing, or the file is refused. A list of the keys to refuse would be out of date
with each release of llama.cpp.
"""

from typing import Any

_REQUIRED: Any = object()

# Whatever their values, these change neither hidden states nor logits.
_WITHOUT_EFFECT = {
    "vocab_size",  # the matrices' shapes say it
    "feed_forward_length",  # likewise
    "expert_feed_forward_length",
    "attention.layer_norm_epsilon",  # of a kind of norm that these models do not have
    "rope.scaling.finetuned",
    "pooling_type",  # how a caller would make one embedding of the hidden states
}

# Features that these models do not have, and the values that switch each off.
_OFF: dict[str, tuple[Any, ...]] = {
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "expert_shared_count": (0,),
    "expert_group_count": (0,),
    "expert_group_used_count": (0,),
    "nextn_predict_layers": (0,),
    "n_deepstack_layers": (0,),
    "use_parallel_residual": (False,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    "logit_scale": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.scale": (0,),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}


class Unsuitable(Exception):
    """Says what is wrong with a file. The loader adds its name."""


class Keys:
    """It notes which of them have been read."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.kind: Any = metadata.get("general.architecture")
        prefix = f"{self.kind}."
        self.values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self.read = set(_WITHOUT_EFFECT)

    def raw(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.values.get(key, default)

    def positive(self, key: str, default: Any = _REQUIRED, kinds: tuple[type, ...] = (int,)) -> Any:
        value = self.raw(key, default)
        if value is _REQUIRED:
            raise Unsuitable(f"the key {self.kind}.{key} is missing")
        if type(value) not in kinds or not 0 < value < 2**31:
            raise Unsuitable(f"{self.kind}.{key} must be a positive {kinds[0].__name__}, got {value!r:.80}")
        return value

    def real(self, key: str, default: Any = _REQUIRED) -> float:
        return float(self.positive(key, default, (float, int)))

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.raw(key, default), bool):
            raise Unsuitable(f"{self.kind}.{key} must be a bool, got {value!r:.80}")
        return value

    def unless_zero(self, key: str, default: Any = None, kinds: tuple[type, ...] = (int,)) -> Any:
        """A positive number, or None where the file switches the feature off."""
        return self.positive(key, default, kinds) if self.raw(key, default) else None

    def per_layer(self, key: str, count: int) -> list[bool] | None:
        """A flag for each layer, if the key holds a list."""
        if not isinstance(flags := self.raw(key), list):
            return None
        if len(flags) != count or any(flag not in (0, 1) for flag in flags):
            raise Unsuitable(f"{self.kind}.{key} must have a bool for each of {count} layers, got {flags!r:.80}")
        return [bool(flag) for flag in flags]

    def refuse_unread(self, harmless: dict[str, tuple[Any, ...]]) -> None:
        for key, value in self.values.items():
            if key not in self.read and value not in (_OFF | harmless).get(key, ()):
                raise Unsuitable(f"{self.kind}.{key:.80} is not supported, got {value!r:.80}")
