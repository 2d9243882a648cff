"""A GGUF file's rotary embedding, as transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from .._gguf.reader import StoredTensor
from ._gguf_keys import Keys, Unsuitable

_DIVISORS = "rope_freqs.weight"
_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def _as_llama3(divisors: Tensor, theta: float) -> dict[str, Any]:
    """A file holds Llama 3's scaling as a divisor for each pair. LongRoPE's parameters can say any other divisors."""
    factor, context, low, high = divisors.max().item(), 8192, 1.0, 4.0
    turns = context / (2 * torch.pi) * theta ** -(torch.arange(len(divisors), device="cpu") / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    common = {"original_max_position_embeddings": context, "factor": factor}
    if torch.allclose(1 / divisors, (1 - kept) / factor + kept, rtol=1e-4, atol=0):
        return common | {"rope_type": "llama3", "low_freq_factor": low, "high_freq_factor": high}
    listed = dict.fromkeys(["short_factor", "long_factor"], divisors.tolist())
    return common | listed | {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}


def _take_divisors(tensors: dict[str, StoredTensor], name: str, pairs: int) -> Tensor:
    stored = tensors.pop(name, None)
    fits = stored is not None and not stored.qtype and stored.shape == (pairs,)
    if not (stored and fits and ((divisors := stored.read(mapped=False)) > 0).all()):
        raise Unsuitable(f"{name} must hold {pairs} positive numbers")
    return divisors.float()


def rope_parameters(keys: Keys, tensors: dict[str, StoredTensor], size: int) -> dict[str, Any]:
    """It takes the tensors that it uses out of `tensors`."""
    rotated = keys.raw("rope.dimension_count", size)
    may_be_partial = keys.kind in ("phi3", "qwen35")
    if type(rotated) is not int or rotated % 2 or not (0 < rotated <= size if may_be_partial else rotated == size):
        raise Unsuitable(f"rotating {rotated!r:.80} of a head's {size} features is not supported")
    theta, scaling = keys.real("rope.freq_base", 10000.0), keys.raw("rope.scaling.type", "linear")
    is_long = keys.kind == "phi3" and not tensors.keys().isdisjoint(_LONGROPE.values())
    if scaling not in ("none", "linear", "yarn") and not (is_long and scaling == "longrope"):
        raise Unsuitable(f"the RoPE scaling {scaling!r:.80} is not supported, only linear, yarn and Llama 3's")
    factors = [keys.real(key) for key in ("rope.scaling.factor", "rope.scale_linear") if keys.raw(key)]
    factor = factors[0] if factors and scaling != "none" else 1.0
    context = keys.unless_zero("rope.scaling.original_context_length") or keys.positive("context_length")
    yarn = {
        "original_max_position_embeddings": context,
        "beta_fast": keys.real("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.real("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }

    found: dict[str, Any] = {"rope_theta": theta, "rope_type": "default"}
    if may_be_partial:
        # transformers rounds this times the size down.
        found["partial_rotary_factor"] = 1.0 if rotated == size else math.nextafter(rotated / size, 1)
    if factor != 1 and (is_long or _DIVISORS in tensors):
        name = _LONGROPE["long_factor"] if is_long else _DIVISORS
        raise Unsuitable(f"{name} together with a scaling factor of {factor} is not supported")
    if is_long:
        found |= {key: _take_divisors(tensors, name, rotated // 2).tolist() for key, name in _LONGROPE.items()}
        found |= {"rope_type": "longrope", "original_max_position_embeddings": context}
        found["factor"] = max(keys.positive("context_length") / context, 1.0)
        return found | {"attention_factor": keys.real("rope.scaling.attn_factor", 1.0)}
    if _DIVISORS in tensors and not may_be_partial:
        return found | _as_llama3(_take_divisors(tensors, _DIVISORS, size // 2), theta)
    if factor == 1:
        return found
    if keys.kind == "phi3":
        raise Unsuitable(f"the RoPE scaling {scaling!r} is not supported for phi3, only LongRoPE")
    return found | {"rope_type": scaling, "factor": factor} | (yarn if scaling == "yarn" else {})
