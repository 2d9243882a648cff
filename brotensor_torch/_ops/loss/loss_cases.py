from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_private import tree_map_only
from ..._testing.entry import EDGES, Bad, Benchmark, Entry, Make, Sample
from ..attention.flash_cases import keeping
from . import reference


def _hiding(make: Make, sample: Sample, *names: str) -> Sample:
    """With a mask that hides the first row and some entries, which hold NaN."""
    mask = keeping(make, *sample[names[0]].shape).index_fill(0, make.exact([0]), False)
    return sample | {"mask": mask} | {name: sample[name].masked_fill(~mask, torch.nan) for name in names}


def _softmaxes(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "mask": keeping(make, 3, 19)}
    yield {"x": make(3, 16)}
    yield _hiding(make, {"x": make(4, 37)}, "x")
    yield {"x": make(4, 9).masked_fill(~keeping(make, 4, 1), -torch.inf)}
    yield {"x": make(3, 40, scale=100) + 1000}
    yield {"x": make(0, 8)}
    yield {"x": make(300, 264)}  # several threads
    for shape in ((), (2, 1, 1, 5), (4, 1), (3, 1, 5)):
        yield {"x": make(2, 3, 4, 5), "mask": keeping(make, *shape)}
    yield {
        "x": make(2, 2, 2, 2, 2, 3),
        "mask": keeping(make, 2, 1, 2, 1, 2, 3),
    }  # more dimensions than one launch walks
    for width in (*EDGES, 1025, 9001):
        yield {"x": make(3, width, scale=3)}


def _bad_masks(make: Make) -> Bad:
    yield "mask", {"mask": make(19)}
    yield "mask", {"mask": keeping(make, 2, 19)}


def _probabilities(make: Make, *shape: int) -> Tensor:
    return make(*shape).abs() / max(shape[-1], 1)


def _xents(make: Make) -> Iterator[Sample]:
    logits = make(2, 3, 19, scale=2)
    yield {
        "logits": logits,
        "target": _probabilities(make, 2, 3, 19),
        "mask": keeping(make, 19),
        "label_smoothing": 0.1,
    }
    yield {"logits": make(4, 16), "target": make.exact([3, 5, 15, 0]), "ignore_index": 5}
    yield {"logits": make(4, 16), "target": make.exact([3, -100, 15, 0], torch.int32), "label_smoothing": 0.2}
    yield {"logits": make(7), "target": make.exact(2), "label_smoothing": 1.0}
    yield {"logits": make(0, 7), "target": make.below(7, 0)}
    yield {"logits": make(2, 0), "target": make.exact([-100, -100])}
    yield {"logits": make(2, 0), "target": make(2, 0)}
    for classes in (16392, 16391):  # two turns of a GPU's loop and a tail, in rows that are aligned and that are not
        yield {"logits": make(3, classes, scale=3), "target": make.exact([classes - 1, -100, 9000])}
    yield {"logits": make(3, 40, scale=30) + 1000, "target": _probabilities(make, 3, 40).to(make.mixed)}
    yield {"logits": make(2, 9).index_fill(1, make.exact([4]), -torch.inf), "target": make.exact([0, 8])}
    yield {"logits": make(2, 9).index_fill(0, make.exact([1]), torch.nan), "target": make.exact([0, -100])}
    yield _hiding(make, {"logits": make(9, 21), "target": make.below(21, 9), "label_smoothing": 0.1}, "logits")
    yield _hiding(make, {"logits": make(4, 37), "target": _probabilities(make, 4, 37)}, "logits", "target")
    yield {"logits": make(300, 264), "target": make.below(264, 300)}  # several threads
    for width in (*EDGES[1:], 1025, 9001):
        yield {"logits": make(3, width, scale=3), "target": make.exact([0, width // 2, width - 1])}


def _bad_xents(make: Make) -> Bad:
    yield "logits", {"logits": make()}
    yield "target", {"target": make(2, 3)}
    yield "target", {"target": make.below(19, 6)}
    yield "target", {"target": keeping(make, 2, 3)}
    yield "target", {"target": make.below(1, 2, 3) + 19}
    yield "target", {"target": make.below(1, 2, 3) - 1}
    yield from _bad_masks(make)
    yield "ignore_index", {"ignore_index": 0}
    yield "label_smoothing", {"label_smoothing": 1.5}


def _segments(make: Make) -> Iterator[Sample]:
    def call(offsets: list[int], *shape: int) -> Sample:
        return {"logits": make(*shape), "target": _probabilities(make, *shape), "offsets": offsets}

    yield call([0, 4, 4, 19], 2, 3, 19) | {"mask": keeping(make, 3, 1)}
    yield call([2, 3, 11], 3, 16)
    yield call([5], 3, 16)
    yield _hiding(make, call([0, 1, 3, 70], 5, 70), "logits", "target")


def _bad_segments(make: Make) -> Bad:
    yield "target", {"target": make.below(19, 2, 3)}
    for offsets in ([], [-1, 4], [0, 5, 4], [0, 20]):
        yield "offsets", {"offsets": offsets}


def _xent_forwards(make: Make) -> Iterator[Sample]:
    for sample in (*islice(_xents(make), 3), next(_segments(make))):
        yield {"mask": None, "ignore_index": -100, "label_smoothing": 0.0, "offsets": None} | sample


def _xent_backwards(make: Make) -> Iterator[Sample]:
    odd = {"logits": make(3, 7), "target": make.exact([0, 6, 2])}
    for sample in (*(forwards := [*_xent_forwards(make)]), forwards[1] | odd):
        exact = tree_map_only(Tensor, lambda t: t.cpu().double() if t.is_floating_point() else t.cpu(), sample)
        loss, statistics = (t.to(make.wide).to(make.device) for t in reference._xent_forward(**exact))
        yield {
            "grad": make(*loss.shape),
            "statistics": statistics,
            "target_grad": sample["target"].is_floating_point(),
        } | sample


def _errors(make: Make) -> Iterator[Sample]:
    for shape in ((2, 3, 19), (), (0, 3), (2, 0), (3, 8300)):
        for reduction in ("per_sample", "mean", "sum", "none")[not shape :]:
            yield {"prediction": make(*shape), "target": make(*shape), "reduction": reduction}
    yield {"prediction": make(2, 5, 3).mT, "target": make(2, 3, 5, dtype=make.mixed), "reduction": "per_sample"}


def _bad_errors(make: Make) -> Bad:
    yield "target", {"target": make(3, 19)}
    yield "reduction", {"reduction": "batchmean"}


def _binaries(make: Make) -> Iterator[Sample]:
    def call(*shape: int, scale: float = 2) -> Sample:
        return {"logits": make(*shape, scale=scale), "target": make(*shape).sigmoid()}

    yield call(2, 3, 19) | {"mask": keeping(make, 3, 19), "pos_weight": 2.5}
    yield from (call(*shape) for shape in ((3, 16), (9,), (0, 4), (2, 0), (3, 8300)))
    yield call(3, 40, scale=60) | {"target": make(3, 40, dtype=make.mixed).sigmoid()}
    yield _hiding(make, call(4, 37), "logits", "target")


def _bad_binaries(make: Make) -> Bad:
    yield "target", {"target": make.below(2, 2, 3, 19)}
    yield from _bad_masks(make)
    yield "pos_weight", {"pos_weight": torch.inf}


def _cases(
    name: str, model: str, sample: Callable[[Make], Sample], eager: Callable[..., Any], compiled: bool = False
) -> tuple[Benchmark, ...]:
    kinds = (torch.float32, False), (torch.bfloat16, False), (torch.float32, True)
    return tuple(Benchmark(name, model, sample, eager, dtype, compiled, backward=backward) for dtype, backward in kinds)


_HEADS = [0, 3, 12, 140, 396, 512]


def _eager_segments(logits: Tensor, target: Tensor, offsets: list[int]) -> Tensor:
    losses = [F.cross_entropy(logits[:, a:b], target[:, a:b], reduction="none") for a, b in pairwise(offsets)]
    return torch.stack(losses).sum(0)


ENTRIES = (
    Entry(
        "softmax",
        _softmaxes,
        lambda make: [("x", {"x": make()}), *_bad_masks(make)],
        _cases(
            "12×512×512",
            "BERT-base",
            lambda make: {"x": make(make.count(12, 1), make.extent(512, 8), 512)},
            lambda x: x.softmax(-1),
        ),
        rounds_in_backward=lambda sample: True,  # it saves its result
    ),
    Entry(
        "_softmax_backward",
        lambda make: [{"grad": make(2, 3, width), "y": _probabilities(make, 2, 3, width)} for width in (19, 24)],
        lambda make: [("grad", {"grad": make(19)})],
    ),
    Entry(
        "softmax_xent",
        _xents,
        _bad_xents,
        _cases(
            "512×49152",
            "SmolLM2-135M",
            lambda make: {
                "logits": (x := make(make.count(512, 4), make.extent(49152, 1000))),
                "target": make.below(x.shape[1], len(x)),
            },
            lambda logits, target: F.cross_entropy(logits, target, reduction="none"),
            compiled=True,
        ),
    ),
    Entry(
        "softmax_xent_segments",
        _segments,
        _bad_segments,
        _cases(
            "1024×512 in 5 segments",
            "a policy with several heads",
            lambda make: {
                "logits": (x := make(make.count(1024, 8), 512)),
                "target": _probabilities(make, *x.shape),
                "offsets": _HEADS,
            },
            _eager_segments,
        ),
    ),
    Entry("_xent_forward", _xent_forwards, _bad_xents, typical=4),
    Entry(
        "_xent_backward",
        _xent_backwards,
        lambda make: [("grad", {"grad": make(6)}), ("statistics", {"statistics": make(4, 2, 3)})],
        typical=4,
    ),
    Entry(
        "mse",
        _errors,
        _bad_errors,
        _cases(
            "16×16×64×64",
            "Stable Diffusion 3",
            lambda make: {
                name: make(make.count(16, 1), make.extent(16, 1), 64, 64) for name in ("prediction", "target")
            },
            F.mse_loss,
        ),
        typical=4,
        channels_last=True,
        same_bits_for_any_strides=False,  # channels-last images are summed as they lie
    ),
    Entry(
        "_mse_backward",
        lambda make: [{"grad": make(2, dtype=make.wide)} | next(_errors(make))],
        lambda make: [("grad", {"grad": make(3)}), *_bad_errors(make)],
        channels_last=True,
    ),
    Entry(
        "bce_with_logits",
        _binaries,
        _bad_binaries,
        _cases(
            "8400×80",
            "YOLOv8",
            lambda make: {"logits": (x := make(make.count(8400, 50), 80)), "target": make(*x.shape).sigmoid()},
            lambda logits, target: F.binary_cross_entropy_with_logits(logits, target, reduction="none").sum(-1),
        ),
    ),
    Entry(
        "_bce_backward",
        lambda make: [{"grad": make(2, 3), "of_target": which} | next(_binaries(make)) for which in (False, True)],
        lambda make: [("grad", {"grad": make(6)}), *_bad_binaries(make)],
    ),
)
