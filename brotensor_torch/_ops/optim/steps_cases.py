from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ..._runtime.torch_private import foreach_sub
from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample

Shapes = Sequence[tuple[int, ...]]

_FEW = ((3, 19), (7,))
# More than one launch takes, with sizes either side of a vector and of a GPU block.
_MANY = ((), (0, 3), (15,), (16,), (17,), (2, 3, 4, 5), (2049,), (130, 129))
_LAYER = ((576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536), (576,), (576,))
_SMOLLM2 = ((49152, 576), *_LAYER * 30, (576,))


def _number(make: Make, value: float, on_device: bool = False) -> Tensor:
    return make.exact([value], torch.float32) if on_device else torch.tensor(value, dtype=torch.float64)


def _sgd(make: Make, shapes: Shapes, dtype: torch.dtype | None = None, on_device: bool = False) -> Sample:
    lists = {"params": [make(*shape) for shape in shapes]}
    lists |= {name: [make(*shape, dtype=dtype) for shape in shapes] for name in ("grads", "velocities")}
    return {**lists, "lr": _number(make, 0.1, on_device), "momentum": _number(make, 0.9, on_device)}


def _sgds(make: Make) -> Iterator[Sample]:
    yield _sgd(make, _FEW, on_device=True) | {"weight_decay": 0.1, "nesterov": True, "maximize": True}
    yield _sgd(make, _FEW) | {"velocities": [], "momentum": _number(make, 0)}
    yield _sgd(make, _MANY)
    yield _sgd(make, _MANY, make.mixed) | {"weight_decay": 0.5}


def _bad_lists(make: Make, state: str) -> Bad:
    yield "params", {"params": [make.below(3, 3, 19), make(7)]}
    yield "params", {"params": [make(19).expand(3, 19), make(7)]}
    yield "params", {"params": [whole := make(3, 19), whole[2, :7]]}
    yield "grads", {"grads": [make(3, 19)]}
    yield "grads", {"grads": [make(3, 19), make(8)]}
    yield state, {state: [make(3, 19), make.below(3, 7)]}
    yield state, {state: (shared := [make(3, 19), make(7)]), "grads": shared}
    yield "lr", {"lr": make(2)}
    yield "lr", {"lr": _number(make, -1)}
    yield "weight_decay", {"weight_decay": torch.nan}


def _bad_sgds(make: Make) -> Bad:
    yield from _bad_lists(make, "velocities")
    yield "momentum", {"velocities": []}


def _adam(make: Make, shapes: Shapes, dtype: torch.dtype | None = None, on_device: bool = False) -> Sample:
    sample = _sgd(make, shapes, dtype, on_device)
    sample |= {"exp_avgs": sample.pop("velocities"), "beta1": sample.pop("momentum")}
    sample["exp_avg_sqs"] = [make(*shape, dtype=dtype).abs() + 0.1 for shape in shapes]
    sample["steps"] = [_number(make, 1 + i % 5 * 30, on_device).float() for i in range(len(shapes))]
    return sample | {"beta2": _number(make, 0.999, on_device)}


def _adams(make: Make) -> Iterator[Sample]:
    yield _adam(make, _FEW, on_device=True) | {"eps": 0.01, "weight_decay": 0.1, "decoupled": True, "maximize": True}
    yield _adam(make, _FEW) | {"weight_decay": 0.1}
    yield _adam(make, _MANY)
    yield _adam(make, _MANY, make.mixed) | {"beta1": _number(make, 0), "steps": [make.exact([3])] * len(_MANY)}


def _bad_adams(make: Make) -> Bad:
    yield from _bad_lists(make, "exp_avg_sqs")
    yield "steps", {"steps": []}
    yield "steps", {"steps": [_number(make, 0)] * 2}
    yield "beta2", {"beta2": _number(make, 1)}
    yield "eps", {"eps": -1.0}


def _fused_sgd(params: list[Tensor], grads: list[Tensor], velocities: Any, lr: Tensor, momentum: Tensor) -> None:
    """What `torch.optim.SGD(fused=True)` calls."""
    options: Sample = {"weight_decay": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}
    # In torch 2.13 the fused CPU kernel gets bfloat16 wrong.
    fused = params[0].dtype == torch.float32
    sgd(params, grads, velocities, fused=fused, foreach=not fused, lr=float(lr), momentum=float(momentum), **options)


def _fused_adamw(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    weight_decay: float,
    decoupled: bool,
) -> None:
    """What `torch.optim.AdamW(fused=True)` calls. It counts the steps up first."""
    steps = [step.to(params[0].device) for step in foreach_sub(steps, 1)]
    rates: Sample = {
        "lr": float(lr),
        "beta1": float(beta1),
        "beta2": float(beta2),
        "eps": 1e-8,
        "weight_decay": weight_decay,
    }
    adam(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        steps,
        fused=True,
        decoupled_weight_decay=decoupled,
        amsgrad=False,
        maximize=False,
        **rates,
    )


def _timed_shapes(make: Make) -> tuple[tuple[int, ...], ...]:
    return {"usual": _SMOLLM2, "small": ((64, 64), (64,)) * 2}.get(make.size, _LAYER * make.count(6))


def _benchmark(sample: Callable[[Make], Sample], eager: Callable[..., None], passes: int) -> tuple[Benchmark]:
    count = sum(torch.Size(shape).numel() for shape in _SMOLLM2)
    return (Benchmark("272 tensors", "SmolLM2-135M", sample, eager, compiled=False, traffic=4 * passes * count),)


ENTRIES = (
    Entry("sgd_step", _sgds, _bad_sgds, _benchmark(lambda make: _sgd(make, _timed_shapes(make)), _fused_sgd, 5)),
    Entry(
        "adam_step",
        _adams,
        _bad_adams,
        _benchmark(
            lambda make: _adam(make, _timed_shapes(make)) | {"weight_decay": 0.01, "decoupled": True}, _fused_adamw, 7
        ),
    ),
)
