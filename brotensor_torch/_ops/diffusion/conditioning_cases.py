import functools
import importlib
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from . import reference


def _modulations(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "scale": make(2, 19), "shift": make(19)}
    yield {"x": make(2, 3, 16), "scale": make(16, dtype=make.mixed), "shift": make(2, 16, dtype=make.mixed)}
    for batch, length, width in ((0, 3, 8), (2, 0, 8), (2, 3, 0), (2, 5, 1), (1, 1, 33), (2, 300, 70)):
        yield {"x": make(batch, length, width), "scale": make(batch, width), "shift": make(batch, width)}


def _bad_vector(make: Make, name: str) -> Bad:
    yield "x", {"x": make(3, 19)}
    yield name, {name: make(3, 19)}
    yield name, {name: make(2, 1, 19)}
    yield name, {name: make.below(5, 19)}


def _gatings(make: Make) -> Iterator[Sample]:
    return ({"x": sample["x"], "gate": sample["scale"]} for sample in _modulations(make))


def _modulation_backwards(make: Make) -> Iterator[Sample]:
    for sample, offset in zip(islice(_modulations(make), 6), cycle((1.0, 0.0))):
        yield {"grad": make(*sample["x"].shape), "x": sample["x"], "scale": sample["scale"], "offset": offset}


def _embeddings(make: Make) -> Iterator[Sample]:
    yield {"timesteps": make(3, scale=5), "dim": 10, "max_period": 100.0, "flip_sin_to_cos": False, "freq_shift": 1.0}
    yield {"timesteps": make(2, 2, scale=5), "dim": 7}
    yield {"timesteps": make.exact([0, 1, 500, 999]), "dim": 320}
    yield {"timesteps": make.exact(999, torch.int32), "dim": 515}
    yield {"timesteps": make(40, scale=300), "dim": 256}
    for count, dim in ((0, 8), (2, 0), (2, 1), (2, 2)):
        yield {"timesteps": make(count), "dim": dim}


def _bad_embeddings(make: Make) -> Bad:
    yield "timesteps", {"timesteps": make(3) > 0}
    yield "dim", {"dim": -2}
    yield "max_period", {"max_period": 0.0}
    yield "freq_shift", {"freq_shift": 5.0}


def _block(make: Make, shape: tuple[int, ...], middle: int, out: int, last: bool = False, **options: Any) -> Sample:
    sample = {"x": make.image(*shape, last=last)}
    for i, inputs, outputs in ((1, shape[1], middle), (2, middle, out)):
        sample |= {f"gamma{i}": make(inputs), f"beta{i}": make(inputs)}
        sample |= {f"w{i}": make(outputs, inputs, 3, 3, scale=(9 * inputs) ** -0.5), f"b{i}": make(outputs)}
    sample["time_shift"] = make(shape[0], middle)
    if out != shape[1]:
        sample |= {"w_skip": make(out, shape[1], 1, 1, scale=shape[1] ** -0.5), "b_skip": make(out)}
    return sample | options


def _blocks(make: Make) -> Iterator[Sample]:
    yield _block(make, (2, 4, 3, 5), 6, 8, num_groups=2, eps=0.1)
    yield _block(make, (1, 4, 4, 3), 4, 4, True, num_groups=2) | {"b1": None, "b2": None, "time_shift": None}
    yield _block(make, (0, 4, 3, 3), 4, 4, num_groups=2)
    yield _block(make, (2, 8, 1, 1), 8, 8, num_groups=1)
    yield _block(make, (1, 64, 5, 4), 64, 64)
    if make.dtype != torch.float64:
        packed = _block(make, (2, 4, 3, 5), 6, 8, num_groups=2)
        for suffix in ("1", "2", "_skip"):
            shape = packed[f"w{suffix}"].shape
            packed[f"w{suffix}"] = (make.below(255, *shape) - 127).to(torch.int8)
            packed[f"s{suffix}"] = make(shape[0], scale=2e-3, dtype=torch.float32)
        yield packed


def _bad_blocks(make: Make) -> Bad:
    yield "x", {"x": make(4, 3, 5)}
    yield "gamma1", {"gamma1": make(6)}
    yield "w1", {"w1": make(6, 4, 1, 1)}
    yield "w2", {"s2": make(8)}
    yield "b2", {"b2": make(6)}
    yield "time_shift", {"time_shift": make(2, 8)}
    yield "w_skip", {"w_skip": None}
    yield "num_groups", {"num_groups": 4}
    yield "eps", {"eps": -1.0}


@functools.lru_cache(1)
def _diffusers_block(*parameters: Tensor) -> torch.nn.Module:
    resnet = importlib.import_module("diffusers.models.resnet")
    block = resnet.ResnetBlock2D(in_channels=len(parameters[0]), temb_channels=None, eps=1e-5)
    names = [f"{layer}.{part}" for layer in ("norm1", "conv1", "norm2", "conv2") for part in ("weight", "bias")]
    block.load_state_dict(dict(zip(names, parameters, strict=True)), assign=True)
    return block


def _by_diffusers(x: Tensor, *operands: Tensor) -> Tensor:
    return _diffusers_block(*operands[:8])(x, operands[8][:, :, None, None])


def _eager_embedding(timesteps: Tensor, dim: int) -> Tensor:
    angles = (
        timesteps[:, None] * (torch.arange(dim // 2, device=timesteps.device) * (-9.210340371976184 / (dim // 2))).exp()
    )
    return torch.cat([angles.cos(), angles.sin()], -1)


def _on_tokens(eager: Any, *names: str) -> tuple[Benchmark, ...]:
    def sample(make: Make) -> Sample:
        return {"x": make(2, make.count(1024, 2), 1152), **{name: make(2, 1152) for name in names}}

    return tuple(
        Benchmark("2×1024×1152", "DiT-XL", sample, eager, compiled=False, backward=backward)
        for backward in (False, True)
    )


ENTRIES = (
    Entry(
        "modulate",
        _modulations,
        lambda make: iter((*_bad_vector(make, "scale"), ("shift", {"shift": make(18)}))),
        _on_tokens(reference.modulate, "scale", "shift"),
    ),
    Entry(
        "broadcast_mul", _gatings, lambda make: _bad_vector(make, "gate"), _on_tokens(reference.broadcast_mul, "gate")
    ),
    Entry(
        "_modulate_backward",
        _modulation_backwards,
        lambda make: iter((*_bad_vector(make, "scale"), ("grad", {"grad": make(2, 3, 18)}))),
    ),
    Entry(
        "timestep_embedding",
        _embeddings,
        _bad_embeddings,
        (
            Benchmark(
                "2 of 320",
                "Stable Diffusion",
                lambda make: {"timesteps": make.exact([981] * make.count(2, large=1024)), "dim": 320},
                _eager_embedding,
                compiled=False,
            ),
        ),
    ),
    Entry(
        "resblock",
        _blocks,
        _bad_blocks,
        (
            Benchmark(
                "1×320×32×32",
                "Stable Diffusion",
                lambda make: _block(make, (1, 320, 32, 32), 320, 320),
                _by_diffusers,
                compiled=False,
                flops=4 * 9 * 320**2 * 32**2,
            ),
        ),
        channels_last=True,
        always_by_aten=lambda sample: True,
        same_bits_for_any_strides=False,
        roundings=lambda sample: 6,  # after each norm, convolution and sum
    ),
)
