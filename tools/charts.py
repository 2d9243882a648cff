"""Draws the charts of docs/benchmarks.md from its tables, so that the two cannot disagree."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

DOCS = Path(__file__).parent.parent / "docs"
PATCHED = "Patched models"
GAIN, LOSS, INK = "#2b6cb0", "#c05621", "#333333"


class Row(NamedTuple):
    section: str
    op: str
    case: str
    model: str
    dtype: str
    ratio: float


def rows() -> list[Row]:
    found, section = [], ""
    for line in (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("## "):
            section = line[3:]
        elif len(cells) == 8 and (ratio := re.match(r"([\d.]+)× \(", cells[6])):
            found.append(Row(section, *cells[:4], float(ratio[1])))
    return found


def _bars(figure: Any, chosen: list[Row]) -> None:
    figure.set_size_inches(8.5, 0.8 + 0.26 * len(chosen))
    axes = figure.add_subplot()
    labels = [f"{r.model}{' GGUF' * (r.op != 'patch')}, {r.case.partition('; ')[0]}, {r.dtype}" for r in chosen]
    bars = axes.barh(labels, [r.ratio for r in chosen], color=[GAIN if r.ratio >= 1 else LOSS for r in chosen])
    axes.bar_label(bars, fmt="%.1f×", padding=3, color=INK)
    axes.set(xlabel="speed-up over the unpatched model, on two CPU cores", ylim=(len(chosen) - 0.4, -0.6))
    axes.margins(x=0.08)


def _dots(figure: Any, chosen: list[Row]) -> None:
    sections = list(dict.fromkeys(r.section for r in chosen))
    figure.set_size_inches(8.5, 0.8 + 0.45 * len(sections))
    axes = figure.add_subplot(xscale="log")
    heights = [sections.index(r.section) + (i * 0.618 % 1 - 0.5) * 0.6 for i, r in enumerate(chosen)]
    axes.scatter([r.ratio for r in chosen], heights, 12, [GAIN if r.ratio >= 1 else LOSS for r in chosen], alpha=0.7)
    axes.set_yticks(range(len(sections)), sections)
    ticks = [0.5, 1, 2, 5, 10, 30, 100, 300]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set(xlabel="speed-up over the fastest peer; a dot is a row of the tables", ylim=(len(sections) - 0.4, -0.6))


def charts() -> dict[Path, tuple[Callable[[Any, list[Row]], None], list[Row]]]:
    every = rows()
    return {
        DOCS / "charts/models.svg": (_bars, [r for r in every if r.section == PATCHED]),
        DOCS / "charts/ops.svg": (_dots, [r for r in every if r.section not in (PATCHED, "The example decoder")]),
    }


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
