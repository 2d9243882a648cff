"""Draws the charts of docs/performance.md from the figures in benchmarks/results."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.machines import machines
from brotensor_torch._runtime.records import RECORDS

from .performance import MODEL_OPS

DOCS = Path(__file__).parent.parent / "docs"
# The chart of models has those that are timed whole, with their published weights, beside their unpatched selves.
PRETRAINED = "SmolLM2", "whisper", "t5-", "sam-", "google/vit", "facebook/dinov2"
GAIN, LOSS, INK = "#2b6cb0", "#c05621", "#333333"


class Row(NamedTuple):
    label: str
    ratio: float
    machine: str


def _models() -> list[Row]:
    def label(case: dict[str, Any]) -> str:
        model = case["model"].rpartition("/")[2] if case["op"] == "patch" else f"{case['model']} GGUF"
        return f"{model}, {case['case'].partition('; ')[0]}, {case['dtype']}"

    def is_shown(case: dict[str, Any]) -> bool:
        has_own_head = "classes" not in case["case"]
        return case["op"] in MODEL_OPS and case["model"].startswith(PRETRAINED) and has_own_head

    cases = {name: [*filter(is_shown, machine["cases"])] for name, machine in machines().items()}
    name = max(cases, key=lambda name: len(cases[name]))
    return sorted((Row(label(case), case["ratio"], name) for case in cases[name]), key=lambda row: -row.ratio)


def _ops() -> list[Row]:
    swept = {name: [op for op in m["sweep"] if "large float32" in op["ratios"]] for name, m in machines().items()}
    name = max(swept, key=lambda name: len(swept[name]))
    return sorted(Row(RECORDS[op["op"]].family, op["ratios"]["large float32"], name) for op in swept[name])


def _bars(figure: Any, chosen: list[Row]) -> None:
    figure.set_size_inches(8.5, 0.8 + 0.26 * len(chosen))
    axes = figure.add_subplot()
    labels = [r.label for r in chosen]
    bars = axes.barh(labels, [r.ratio for r in chosen], color=[GAIN if r.ratio >= 1 else LOSS for r in chosen])
    axes.bar_label(bars, fmt="%.1f×", padding=3, color=INK)
    axes.set(
        xlabel=f"speed-up over the unpatched model, on two CPU cores ({chosen[0].machine})",
        ylim=(len(chosen) - 0.4, -0.6),
    )
    axes.margins(x=0.08)


def _dots(figure: Any, chosen: list[Row]) -> None:
    families = list(dict.fromkeys(r.label for r in chosen))
    figure.set_size_inches(8.5, 0.8 + 0.3 * len(families))
    axes = figure.add_subplot(xscale="log")
    heights = [families.index(r.label) + (i * 0.618 % 1 - 0.5) * 0.6 for i, r in enumerate(chosen)]
    axes.scatter([r.ratio for r in chosen], heights, 12, [GAIN if r.ratio >= 1 else LOSS for r in chosen], alpha=0.7)
    axes.set_yticks(range(len(families)), families)
    ticks = [0.5, 1, 2, 5, 10, 30]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set(
        xlabel=f"speed-up over eager PyTorch, large float32 ({chosen[0].machine})", ylim=(len(families) - 0.4, -0.6)
    )


def charts() -> dict[Path, tuple[Callable[[Any, list[Row]], None], list[Row]]]:
    """Each from the machine that has the most of its figures."""
    return {DOCS / "charts/models.svg": (_bars, _models()), DOCS / "charts/ops.svg": (_dots, _ops())}


def stamp(chosen: list[Row]) -> str:
    """Each release of matplotlib writes other bytes, so a chart says what it was drawn from."""
    return hashlib.sha256(repr(chosen).encode()).hexdigest()


def main() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update(
        {"svg.hashsalt": "", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    )
    for path, (draw, chosen) in charts().items():
        figure = Figure(layout="constrained")
        draw(figure, chosen)
        figure.axes[0].axvline(1, color=INK, linewidth=0.8)
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, metadata={"Date": None, "Identifier": stamp(chosen)})


if __name__ == "__main__":
    main()
