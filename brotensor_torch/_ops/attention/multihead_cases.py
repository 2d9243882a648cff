from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.library import op_named
from ..._runtime.torch_private import schema_of
from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from .flash_cases import ATTENTION_ROUNDINGS, band, keeping, sdpa, sdpa_on_grid


def _layer(
    make: Make,
    length: int = 7,
    keys: int = 5,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (4, 3),
    widths: tuple[int, int] = (12, 10),
    batch: int = 2,
    *,
    cross: bool,
    plain: bool = False,
    int8: str = "",
    dtype: torch.dtype | None = None,
) -> Sample:
    """Every argument that any layer has, or if `plain` only those that all have."""
    keys, source = (keys, widths[1]) if cross else (length, widths[0])
    sample: Sample = {"x": make(batch, length, widths[0]), "num_heads": heads[0]}
    sample["context"] = make(batch, keys, source) if cross else None
    shapes = {"q": (heads[0] * sizes[0], widths[0]), "k": (heads[1] * sizes[0], source)}
    shapes |= {"v": (heads[1] * sizes[1], source), "o": (widths[0], heads[0] * sizes[1])}
    for letter, (rows, columns) in shapes.items():
        sample[f"w{letter}"] = make(rows, columns, scale=columns**-0.5, dtype=dtype)
        if not plain:
            sample[f"b{letter}"] = make(rows, scale=0.3, dtype=dtype)
        if letter in int8 and make.dtype != torch.float64:
            sample[f"w{letter}"] = (make.below(255, rows, columns) - 127).to(torch.int8)
            sample[f"s{letter}"] = (make(rows, scale=0.1, dtype=torch.float32) + 1) / (74 * columns**0.5)
    if plain:
        return sample | {"bias": None}
    return sample | {
        "key_mask": keeping(make, batch, keys),
        "bias": make(heads[0], length, keys),
        "scale": 0.8 * sizes[0] ** -0.5,
        "causal": True,
    }


def _for(op: str, sample: Sample) -> Sample:
    """The arguments that the op takes, with the keys and values projected if it wants them so."""
    names = [argument.name for argument in schema_of(op_named(op)).arguments]
    if "k" in names:
        make, (batch, keys, _) = Make(sample["x"].dtype, sample["x"].device), sample["context"].shape
        kv_heads = sample["num_heads"] * len(sample["wk"]) // len(sample["wq"])
        sample |= {n: make(batch, keys, kv_heads, len(sample[f"w{n}"]) // kv_heads, dtype=None) for n in "kv"}
    if op == "flash_attention_project_kv":
        sample["num_heads"] = sample["num_heads"] * len(sample["wk"]) // len(sample["wq"])
    return {name: sample[name] for name in names if name in sample}


def _eager(x: Tensor, context: Tensor | None, *rest: Any, bias: Tensor | None = None) -> Tensor:
    *weights, wo, heads = rest
    sources = (x, *[x if context is None else context] * 2)
    q, k, v = (F.linear(t, w).unflatten(2, (heads, -1)) for t, w in zip(sources, weights, strict=True))
    return F.linear(sdpa(q, k, v, bias).flatten(2), wo)


def _eager_self(
    x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, heads: int = 1, bias: Tensor | None = None
) -> Tensor:
    return _eager(x, None, wq, wk, wv, wo, heads, bias=bias)


def _eager_with_map(x: Tensor, context: Tensor, *rest: Any, bias: None) -> tuple[Tensor, Tensor]:
    *weights, wo, heads = rest
    q, k, v = (
        F.linear(t, w).unflatten(2, (heads, -1)).transpose(1, 2)
        for t, w in zip((x, context, context), weights, strict=True)
    )
    softmax = (q @ (k * q.shape[3] ** -0.5).mT).softmax(3)
    return F.linear((softmax @ v).transpose(1, 2).flatten(2), wo), softmax.mean(1)


def _eager_kv(context: Tensor, wk: Tensor, wv: Tensor, heads: int) -> tuple[Tensor, ...]:
    return tuple(F.linear(context, w).unflatten(2, (heads, -1)) for w in (wk, wv))


def _eager_cached(x: Tensor, k: Tensor, v: Tensor, wq: Tensor, wo: Tensor) -> Tensor:
    return F.linear(sdpa(F.linear(x, wq).unflatten(2, (-1, k.shape[3])), k, v).flatten(2), wo)


def _entry(op: str, eager: Callable[..., Any], *, cross: bool, backward: bool = False) -> Entry:
    names = [argument.name for argument in schema_of(op_named(op)).arguments]
    one_head, has_scales = op == "attention", "sq" in names or "sk" in names

    def layer(make: Make, heads: tuple[int, int] = (4, 2), cross: bool = cross, **options: Any) -> Sample:
        return _for(op, _layer(make, heads=(1, 1) if one_head else heads, cross=cross, **options))

    def samples(make: Make) -> Iterator[Sample]:
        yield layer(make, int8="ko" * has_scales)
        yield layer(make, (2, 2), cross and op != "flash_attention_qkvo", length=18, plain=True)
        yield layer(make, batch=0)
        yield layer(make, length=0)
        yield layer(make, keys=0)
        yield layer(make, dtype=make.mixed, int8="qv" * has_scales)
        if not op.startswith("flash"):
            yield layer(make, (2, 1), sizes=(577, 8), batch=1)
        if "context" in names and "key_mask" in names:
            sample = layer(make)
            sample["key_mask"][0] = False
            yield sample | {"context": sample["context"].masked_fill(~sample["key_mask"][..., None], torch.nan)}

    def bad(make: Make) -> Bad:
        first = next(samples(make))
        changes: list[tuple[str, Any]] = [
            ("x", make(7, 12)),
            ("x", make.below(3, 2, 7, 12)),
            ("context", make(5, 10)),
            ("k", make(3, 5, 2, 4)),
            ("k", make(2, 5, 0, 4)),
            ("v", make(2, 4, 2, 3)),
            ("num_heads", 0),
            ("wq", make(16, 11)),
            ("wq", make(0, 12)),
            ("wk", make(8)),
            ("wv", make.below(3, 6, 10, dtype=torch.int8)),
            ("wo", make(12, 5)),
            ("bq", make(15)),
            ("bv", make(1, 6)),
            ("key_mask", make(2, 5)),
            ("key_mask", keeping(make, 5)),
            ("bias", make(3, 7, 1)),
            ("scale", torch.nan),
            ("sk", make(7)),
            ("so", make(7)),
        ]
        yield from ((name, {name: value}) for name, value in changes if name in first)
        if op in ("mha", "flash_attention_qkvo"):
            yield "wq", {"num_heads": 3}
            yield "wk", {"wk": make(12, first["wk"].shape[1]), "bk": None} | ({"sk": None} if has_scales else {})
        if op == "flash_attention_qkvo":
            yield "wq", layer(make, sizes=(577, 8)) | {"sk": None, "so": None}

    shape: dict[str, Any]
    if one_head:
        model, shape = "Stable Diffusion's VAE", {"length": 1024, "sizes": (512, 512), "widths": (512, 512), "batch": 1}
    elif cross:
        model = "Stable Diffusion 2"
        shape = {"length": 1024, "keys": 77, "heads": (10, 10), "sizes": (64, 64), "widths": (640, 1024)}
    else:
        model, shape = (
            "T5-base",
            {"length": 512, "heads": (12, 12), "sizes": (64, 64), "widths": (768, 768), "batch": 1},
        )

    def timed(make: Make) -> Sample:
        return layer(make, plain=True, **shape) | (
            {"bias": make(1, 12, 512, 512)} if op == "self_attention_bias" else {}
        )

    (width, source), tokens = shape["widths"], shape.get("batch", 2) * shape["length"]
    keys, name = shape.get("keys", shape["length"]), f"{shape['length']} tokens{' on 77' * cross}, width {width}"
    flops = 4 * shape.get("batch", 2) * keys * source * width * ("wk" in names)
    flops += 4 * tokens * width * (width + keys) * ("wq" in names)
    return Entry(
        op,
        samples,
        bad,
        tuple(
            Benchmark(name, model, timed, eager, compiled=False, backward=b, flops=flops * 3**b)
            for b in (False, True)[: 1 + backward]
        ),
        same_bits_for_any_strides=False,
        roundings=lambda sample: 3,  # the projections, the attention's result, and its gradient
    )


def _windowed(
    make: Make, queries: int, keys: int, window: int, heads: int = 4, size: int = 8, batch: int = 2
) -> Sample:
    k, v = make(2, batch, keys, 2 if heads == 4 else heads, size)
    return {"q": make(batch, queries, heads, size), "k": k.clone(), "v": v.clone(), "window": window}


def _windoweds(make: Make) -> Iterator[Sample]:
    yield _windowed(make, 9, 11, 4) | {"key_mask": keeping(make, 2, 11)}
    yield _windowed(make, 9, 7, 0)
    yield _windowed(make, 1, 70, 1)
    yield _windowed(make, 0, 5, 2**63 - 1)


def _bad_windoweds(make: Make) -> Bad:
    yield "q", {"q": make(9, 4, 8)}
    yield "k", {"k": make(2, 11, 3, 8), "v": make(2, 11, 3, 8)}
    yield "v", {"v": make(2, 10, 2, 8)}
    yield "window", {"window": -1}
    yield "key_mask", {"key_mask": keeping(make, 1, 11)}


def _sam(make: Make, height: int, width: int, window: int, heads: int = 2, size: int = 4, batch: int = 2) -> Sample:
    features = heads * size
    rel_pos_h, rel_pos_w = (make(2 * (window or n) - 1, size, scale=size**-0.5) for n in (height, width))
    return {
        "x": make(batch, height, width, features),
        "w_qkv": make(3 * features, features, scale=features**-0.5),
        "b_qkv": make(3 * features, scale=0.3),
        "wo": make(features, features, scale=features**-0.5),
        "bo": make(features, scale=0.3),
        "rel_pos_h": rel_pos_h,
        "rel_pos_w": rel_pos_w,
        "num_heads": heads,
        "window": window,
    }


def _sams(make: Make) -> Iterator[Sample]:
    yield _sam(make, 4, 5, 3, batch=1)
    yield _sam(make, 2, 5, 0) | {"b_qkv": None, "bo": None}
    yield _sam(make, 4, 2, 2)
    yield _sam(make, 2, 3, 5, heads=3)
    yield _sam(make, 3, 3, 2, batch=0)


def _bad_sams(make: Make) -> Bad:
    yield "x", {"x": make(1, 20, 8)}
    yield "x", {"x": make(1, 0, 5, 8), "window": 0}
    yield "w_qkv", {"w_qkv": make(24, 7)}
    yield "w_qkv", {"num_heads": 3}
    yield "b_qkv", {"b_qkv": make(8)}
    yield "wo", {"wo": make(8, 7)}
    yield "rel_pos_h", {"window": 0}
    yield "rel_pos_w", {"rel_pos_w": make(5, 8)}
    yield "num_heads", {"num_heads": -1}
    yield "window", {"window": -1}


def _eager_sam(x: Tensor, w_qkv: Tensor, b_qkv: Tensor, wo: Tensor, bo: Tensor, *rest: Any) -> Tensor:
    *tables, heads, window = rest
    side, count = x.shape[1], -(-x.shape[1] // window)
    x = F.pad(x, (0, 0, *(0, count * window - side) * 2)).view(count, window, count, window, -1).transpose(1, 2)
    q, k, v = F.linear(x.reshape(count**2, window**2, -1), w_qkv, b_qkv).unflatten(2, (3, heads, -1)).unbind(2)
    out = F.linear(sdpa_on_grid(q, k, v, tables[0], tables[1], window, window).flatten(2), wo, bo)
    out = out.view(count, count, window, window, -1).transpose(1, 2).reshape(1, count * window, count * window, -1)
    return out[:, :side, :side].contiguous()


ENTRIES = (
    _entry("attention", _eager_self, cross=False),
    _entry("mha", _eager_self, cross=False, backward=True),
    _entry("self_attention", _eager_self, cross=False),
    _entry("self_attention_bias", _eager_self, cross=False),
    _entry("cross_attention", _eager, cross=True),
    _entry("cross_attention_with_map", _eager_with_map, cross=True),
    _entry("flash_attention_qkvo", _eager, cross=True, backward=True),
    _entry("flash_attention_project_kv", _eager_kv, cross=True),
    _entry("flash_attention_q_with_kv_cached", _eager_cached, cross=True),
    Entry(
        "flash_attention_windowed",
        _windoweds,
        _bad_windoweds,
        (
            Benchmark(
                "512 of 2048 tokens, 8 heads of 128",
                "Gemma 3",
                lambda make: _windowed(make, 2048, 2048, 512, 8, 128, 1),
                lambda q, k, v, window: sdpa(q, k, v, band(q.shape[1], window - 1, q.device)),
                compiled=False,
                flops=4 * 8 * 128 * (2048 * 512 - 511 * 256),
            ),
        ),
        **ATTENTION_ROUNDINGS,
    ),
    Entry(
        "self_attention_decomposed_rel_pos",
        _sams,
        _bad_sams,
        (
            Benchmark(
                "64×64 in windows of 14, width 768",
                "SAM ViT-B",
                lambda make: _sam(make, 64, 64, 14, 12, 64, 1),
                _eager_sam,
                compiled=False,
                flops=2 * 768 * (70**2 * (3 * 768 + 2 * 14**2) + 64**2 * 768),
            ),
        ),
        same_bits_for_any_strides=False,
        roundings=lambda sample: 3,
    ),
)
