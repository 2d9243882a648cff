"""What a feature of attention costs: our call with it, beside ours without. At a ratio of 1 it is free."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import brotensor_torch as bt
from brotensor_torch._ops.attention.decode_cases import paged
from brotensor_torch._testing.entry import Make

from .memory import peak_bytes
from .timing import OURS, Result, interleave, summarise


def _sinks(queries: int, backward: bool, device: torch.device, rounds: int) -> Result:
    make = Make(torch.float32, device)
    q, k, v, sinks = (
        make(*shape).requires_grad_(backward) for shape in ((1, queries, 64, 64), *[(1, 1024, 8, 64)] * 2, (64,))
    )

    def attend(sinks: torch.Tensor | None) -> None:
        out = bt.flash_attention(q, k, v, causal=True, sinks=sinks)
        if backward:
            torch.autograd.grad(out, [t for t in (q, k, v, sinks) if t is not None], q)

    times = interleave({OURS: lambda: attend(sinks), "no sinks": lambda: attend(None)}, device, rounds)
    case = f"sinks, {queries} on 1024 keys, 64 heads on 8 of 64" + ", with backward" * backward
    return summarise("flash_attention", case, "gpt-oss-20b", make.dtype, times, 0)


def _pages(model: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, rounds: int) -> Result:
    make, (batch, keys, heads, key_heads, size) = Make(dtype, device), shape
    call: dict[str, Any] = {name: make(batch, keys, key_heads, size) for name in ("k_cache", "v_cache")}
    call |= {"q": make(batch, 1, heads, size), "lengths": make.exact([keys] * batch)}
    calls = {OURS: paged(make, call, 16), "contiguous": call}
    calls = {name: functools.partial(bt.flash_attention_decode, **sample) for name, sample in calls.items()}
    torch.testing.assert_close(*(call() for call in calls.values()))
    case = f"shuffled blocks of 16, {batch} of {keys} keys, {heads} heads on {key_heads} of {size}"
    return summarise("flash_attention_decode", case, model, dtype, interleave(calls, device, rounds), 0)


@torch.no_grad()
def _padding(device: torch.device, rounds: int) -> Result:
    """The model is thin, so that attention and its mask are most of the work."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=256, num_hidden_layers=1, max_position_embeddings=16000)
    bt.patch(model := transformers.LlamaModel(config).to(device).eval())
    ids = torch.randint(256, (2, 16000), device=device)
    unpadded = torch.ones_like(ids)
    padded = unpadded.clone()
    padded[1, :7] = 0
    calls = {OURS: lambda: model(ids, padded), "unpadded": lambda: model(ids, unpadded)}
    case = "a padded batch of 2 × 16,000 tokens"
    if device.type == "cpu":
        case += "; peak of {:.0f} MB for {:.0f}".format(*(peak_bytes(call) / 1e6 for call in calls.values()))
    times = interleave(calls, device, max(rounds // 3, 2))
    return summarise("flash_attention", case, "one thin Llama layer, patched", torch.float32, times, 0)


_CACHES = [
    ("Llama-3-8B", (1, 8192, 32, 8, 128), torch.float32),
    ("Llama-3-8B", (16, 1024, 32, 8, 128), torch.bfloat16),
    ("SmolLM2-135M", (16, 256, 9, 3, 64), torch.float32),
]
CASES: dict[str, Callable[[torch.device, int], Result]] = {
    "attention cost of sinks in prefill": functools.partial(_sinks, 1024, False),
    "attention cost of sinks in training": functools.partial(_sinks, 1024, True),
    "attention cost of sinks in decoding": functools.partial(_sinks, 1, False),
    **{f"attention cost of pages {cache}": functools.partial(_pages, *cache) for cache in _CACHES},
    "attention cost of padding": _padding,
}
