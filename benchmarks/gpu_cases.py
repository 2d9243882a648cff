"""Cases that keep a large GPU busy: bfloat16, at the sizes of 8B-class language models and of diffusion models.

`make.extent(usual, small)` gives each a small form too, for a rehearsal in the emulator.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brotensor_torch._ops.attention.flash_cases import sdpa
from brotensor_torch._ops.indexing import reduce_cases as reduce
from brotensor_torch._ops.optim import steps_cases as optim
from brotensor_torch._ops.quant import quant_cases as quant
from brotensor_torch._ops.random import sampling_cases as sampling
from brotensor_torch._ops.recurrent import delta_cases as delta
from brotensor_torch._runtime.library import ops
from brotensor_torch._testing.entry import Benchmark, Make, Sample

LLAMA = "Llama-3-8B"
WIDTH, HIDDEN, VOCABULARY = 4096, 14336, 128256

# Each op's name, and a case of it.
CASES: list[tuple[str, Benchmark]] = []


def _case(
    op: str, name: str, model: str, sample: Callable[[Make], Sample], eager: Callable[..., Any], **more: Any
) -> None:
    CASES.append((op, Benchmark(name, model, sample, eager, torch.bfloat16, **more)))


# Attention


@functools.cache
def _visible(queries: int, keys: int, causal: bool, window_left: int, device: torch.device) -> Tensor:
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
    seen = seen.tril(keys - queries) if causal else seen
    return seen.triu(keys - queries - window_left) if window_left >= 0 else seen


def _written_out(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, softcap: float = 0) -> Tensor:
    """As transformers' eager attention, but without its copies of the key heads."""
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (k.shape[2], -1)), k).float() * q.shape[3] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1).to(q.dtype), v).flatten(2, 3)


def _operands(make: Make, batch: int, queries: int, keys: int, heads: tuple[int, int], size: int) -> list[Tensor]:
    """A small call has one group of heads."""
    group, kv_heads = heads[0] // heads[1], make.extent(heads[1], 1)
    return [
        make(batch, length, count, size) for length, count in ((queries, group * kv_heads), *[(keys, kv_heads)] * 2)
    ]


def _attention(
    what: str,
    model: str,
    length: int,
    heads: tuple[int, int],
    size: int,
    backward: bool = False,
    route: str = "automatic",
    **options: Any,
) -> None:
    causal, left, softcap = options.get("causal", False), options.get("window_left", -1), options.get("softcap", 0)
    masks: dict[str, Tensor | None] = {}

    def sample(make: Make) -> Sample:
        tokens = make.extent(length, 24)
        masks["eager"] = _visible(tokens, tokens, causal, left, make.device) if causal else None
        masks["SDPA"] = masks["eager"] if left >= 0 else None
        return dict(zip("qkv", _operands(make, 1, tokens, tokens, heads, size), strict=True)) | options

    def fused(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        return sdpa(q, k, v, masks["SDPA"], causal and left < 0)

    seen = length if not causal else sum(min(i, left if left >= 0 else i) + 1 for i in range(length)) / length
    _case(
        "flash_attention",
        f"{what}, {length} tokens, {heads[0]} heads on {heads[1]} of {size}",
        model,
        sample,
        lambda q, k, v, **_: _written_out(q, k, v, masks["eager"], softcap),
        peers={} if softcap else {"SDPA": fused},
        backward=backward,
        drift=8,
        route=route,
        flops=(14 if backward else 4) * heads[0] * size * length * seen,
    )


_attention("causal", LLAMA, 4096, (32, 8), 128, causal=True)
_attention("causal", LLAMA, 4096, (32, 8), 128, backward=True, causal=True)
_attention("causal, on our kernel", LLAMA, 4096, (32, 8), 128, route="own", causal=True)
_attention("causal, on our kernel", LLAMA, 4096, (32, 8), 128, backward=True, route="own", causal=True)
_attention("window 4096", "Mistral-7B", 8192, (32, 8), 128, causal=True, window_left=4095)
_attention("causal, softcap", "Gemma-2-9B", 4096, (16, 8), 256, causal=True, softcap=50.0)
_attention("dense", "FLUX.1", 4608, (24, 24), 128)


def _padded(make: Make) -> Sample:
    batch, length = make.extent(8, 2), make.extent(2048, 24)
    keys, rows = (torch.arange(n, device=make.device) for n in (length, batch))
    mask = (keys < length - rows[:, None] * (length // 16))[:, None, None] & _visible(
        length, length, True, -1, make.device
    )
    return dict(zip("qkv", _operands(make, batch, length, length, (32, 8), 128), strict=True)) | {"mask": mask}


for _route, _where in (("automatic", ""), ("own", ", on our kernel")):
    _case(
        "flash_attention",
        f"a padded causal mask{_where}, 8 of 2048 tokens, 32 heads on 8 of 128",
        LLAMA,
        _padded,
        lambda q, k, v, mask: _written_out(q, k, v, mask[:, None]),
        peers={"SDPA": sdpa},
        flops=4 * 8 * 32 * 128 * 2048**2 / 2,
        route=_route,
    )

_LENGTHS = [256 + i * 389 % 1536 for i in range(16)]


def _packed() -> None:
    lengths: list[int] = []

    def sample(make: Make) -> Sample:
        lengths[:] = [9, 20] if make.size == "small" else _LENGTHS
        q, k, v = (t[0] for t in _operands(make, 1, sum(lengths), sum(lengths), (32, 8), 128))
        offsets = make.exact([*itertools.accumulate(lengths, initial=0)], torch.int32)
        sides = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": max(lengths)}
        return {"q": q, "k": k, "v": v, **sides, "max_seqlen_k": max(lengths), "causal": True}

    def looped(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        sequences = zip(*(t[None].split(lengths, 1) for t in (q, k, v)), strict=True)
        return torch.cat([sdpa(*operands, causal=True)[0] for operands in sequences])

    name = "16 causal sequences of 256 to 1792 tokens, beside SDPA on each"
    flops = 14 * 32 * 128 * sum(n * n / 2 for n in _LENGTHS)
    _case("flash_attention_varlen", name, LLAMA, sample, looped, compiled=False, backward=True, drift=8, flops=flops)


_packed()


def _decode(batch: int, queries: int, keys: int) -> None:
    masks: dict[str, Tensor | None] = {}

    def sample(make: Make) -> Sample:
        count, length = make.extent(batch, 1), make.extent(keys, 600)
        q, k, v = _operands(make, count, queries, length, (32, 8), 128)
        masks["visible"] = _visible(queries, length, True, -1, make.device) if queries > 1 else None
        return {"q": q, "k_cache": k, "v_cache": v, "lengths": make.exact([length] * count)}

    _case(
        "flash_attention_decode",
        f"batch {batch}, {queries} on {keys} keys, 32 heads on 8 of 128",
        LLAMA,
        sample,
        lambda q, k, v, _: _written_out(q, k, v, masks["visible"]),
        peers={"SDPA": lambda q, k, v, _: sdpa(q, k, v, masks["visible"])},
    )


_decode(1, 1, 32768)
_decode(32, 1, 4096)
_decode(1, 8, 32768)


# Products


def _linear(model: str, rows: int, outputs: int, depth: int, activation: str = "none") -> None:
    def sample(make: Make) -> Sample:
        width, columns = make.extent(depth, 256), make.extent(outputs, 24)
        call = {"x": make(make.extent(rows, min(rows, 12)), width), "weight": make(columns, width, scale=width**-0.5)}
        return call if activation == "none" else call | {"bias": make(columns), "activation": activation}

    def eager(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
        y = F.linear(x, weight, bias)
        return y if activation == "none" else F.gelu(y, approximate="tanh")

    name = f"{rows}×{depth} by {outputs}×{depth}" + ("" if activation == "none" else ", with GELU")
    _case("linear", name, model, sample, eager, compiled=activation != "none", flops=2 * rows * outputs * depth)


_linear(LLAMA, 1, 2 * HIDDEN, WIDTH)
_linear("FLUX.1", 4608, 12288, 3072, "gelu")


def _packed_linear(qtype: str, rows: int, backward: bool = False) -> None:
    expanded: dict[str, Tensor] = {}

    def sample(make: Make) -> Sample:
        width = make.extent(WIDTH, 256)
        blocks = ops.gguf_quantize(make(make.extent(2 * HIDDEN, 24), width, scale=width**-0.5), qtype)
        expanded["weight"] = ops.gguf_dequantize(blocks, qtype, make.dtype)
        return {"x": make(make.extent(rows, min(rows, 12)), width), "blocks": blocks, "qtype": qtype}

    _case(
        "gguf_linear",
        f"{rows}×{WIDTH} by {2 * HIDDEN}×{WIDTH} in {qtype}, beside the expanded weight",
        LLAMA,
        sample,
        lambda x, *_: F.linear(x, expanded["weight"]),
        compiled=False,
        backward=backward,
        flops=(4 if backward else 2) * rows * 2 * HIDDEN * WIDTH,
        agree=quant._close_in_rms,
    )


_packed_linear("Q4_K", 1)
_packed_linear("Q8_0", 1)
_packed_linear("Q4_K", 16)
_packed_linear("Q4_K", 2048, backward=True)


# Kernels that are bound by memory


def _rows(
    op: str, model: str, shape: tuple[int, ...], eager: Callable[..., Any], backward: bool = False, **others: Any
) -> None:
    """x has this shape. Each other argument is a function of `make` and x."""

    def sample(make: Make) -> Sample:
        x = make(*(make.extent(size, min(size, 4)) for size in shape[:-1]), make.extent(shape[-1], 128))
        return {"x": x} | {name: argument(make, x) for name, argument in others.items()}

    _case(op, "×".join(map(str, shape)), model, sample, eager, backward=backward)


def _row(make: Make, x: Tensor) -> Tensor:
    return make(x.shape[-1])


def _like(make: Make, x: Tensor) -> Tensor:
    return make(*x.shape)


def _angles(make: Make, x: Tensor) -> Tensor:
    return make(x.shape[1], x.shape[3] // 2).cos()


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight), total


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


for _backward in (False, True):
    _rows("rms_norm", LLAMA, (16384, WIDTH), _rms_norm, _backward, weight=_row)
    _rows("swiglu", LLAMA, (8192, HIDDEN), lambda x, other: F.silu(x) * other, _backward, other=_like)
_rows("add_rms_norm", LLAMA, (16384, WIDTH), _add_rms_norm, residual=_like, weight=_row)
_rows("rope_apply", LLAMA, (2, 8192, 32, 128), _rope, cos=_angles, sin=_angles)
_rows("layer_norm", "FLUX.1", (4, 4608, 3072), lambda x, w, b: F.layer_norm(x, w.shape, w, b), weight=_row, bias=_row)
_rows("softmax", "SDXL", (10, 4096, 4096), lambda x: x.softmax(-1))

_case(
    "group_norm",
    "1×256×512×512 in 32 groups, with SiLU",
    "SDXL's VAE",
    lambda make: {
        "x": make(1, 256, make.extent(512, 4), make.extent(512, 4)),
        "num_groups": 32,
        "weight": make(256),
        "bias": make(256),
        "eps": 1e-6,
        "activation": "silu",
    },
    lambda x, groups, weight, bias, eps, _: F.silu(F.group_norm(x, groups, weight, bias, eps)),
)
_case(
    "softmax_xent",
    f"4096×{VOCABULARY}",
    LLAMA,
    lambda make: {
        "logits": (logits := make(make.extent(4096, 4), make.extent(VOCABULARY, 300))),
        "target": make.below(logits.shape[1], len(logits)),
    },
    lambda logits, target: F.cross_entropy(logits.float(), target, reduction="none"),
    backward=True,
)

_LAYER = ((WIDTH, WIDTH), (1024, WIDTH), (1024, WIDTH), (WIDTH, WIDTH), *[(HIDDEN, WIDTH)] * 3, (WIDTH,), (WIDTH,))


def _adamw(make: Make) -> Sample:
    call = optim._adam(make, ((8, 16), (16,)) if make.size == "small" else _LAYER)
    # A graph cannot copy the step counts from the host.
    return call | {
        "steps": [step.float().to(make.device) for step in call["steps"]],
        "weight_decay": 0.01,
        "decoupled": True,
    }


_case(
    "adam_step",
    "one layer's parameters, beside torch's fused AdamW",
    LLAMA,
    _adamw,
    optim._fused_adamw,
    compiled=False,
    traffic=2 * 7 * sum(map(math.prod, _LAYER)),
)
_case(
    "embedding_lookup",
    f"16384 of {VOCABULARY}×{WIDTH}, half of them padding",
    LLAMA,
    lambda make: {
        "table": (table := make(make.extent(VOCABULARY, 50), make.extent(WIDTH, 16))),
        "indices": (make.below(2 * len(table), make.extent(16384, 200)) - len(table)).clamp(min=0),
    },
    lambda table, indices: F.embedding(indices, table),
    compiled=False,
    backward=True,
    drift=32,  # a CPU's ATen sums the padding's gradient in bfloat16
    traffic=2 * WIDTH * (3 * 16384 + VOCABULARY),
)


# Decoding, and recurrence


def _logits(make: Make) -> Tensor:
    return make(1, make.extent(VOCABULARY, 16384), scale=3)


def _both_in_the_nucleus(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    return sampling._both_survive(sample | {"logits": sample["logits"].float(), "top_p": 0.91}, ours, theirs)


_case(
    "top_k_rows",
    f"50 of {VOCABULARY}",
    LLAMA,
    lambda make: {"x": _logits(make), "k": 50},
    torch.topk,
    compiled=False,
    agree=reduce._same_values,
)
_case(
    "sample_logits",
    f"top_p 0.9 of {VOCABULARY}",
    LLAMA,
    lambda make: {"logits": _logits(make), "rng": make.exact([1, 0]), "top_p": 0.9},
    lambda logits, rng, top_p: sampling._eager_top_p(logits.float(), rng, top_p),
    compiled=False,
    agree=_both_in_the_nucleus,
)
_case(
    "gated_delta_rule",
    "4096 tokens, 32 heads of 128, beside transformers' chunked rule",
    "Qwen3.5-9B",
    lambda make: delta._qwen(make, make.extent(4096, 4), make.extent(32, 1)),
    delta._chunked,
    compiled=False,
    flops=6 * 4096 * 32 * 128**2,
)
