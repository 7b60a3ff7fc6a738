"""Draws the README's chart from benchmarks/results: our speed over the best peer's, in each case that has one.

python -m benchmarks.chart
"""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.fit_kernel_times import RESULTS

_CHART = Path(__file__).parents[1] / "docs" / "speed.svg"

_PANELS: dict[str, dict[str, Callable[[dict[str, Any]], str]]] = {
    "Experts": {"experts": lambda case: f"{case['workload']} {case['shape']}"},
    "Attention and sampling": {
        "mla": lambda case: f"MLA {case['workload']} {case['case']}",
        "sparse": lambda case: f"sparse {case['workload']} {case['case']}",
        "kda": lambda case: f"KDA {case['workload']} {case['case']}",
        "sampling": lambda case: f"sample k={case['top_k'] or 'off'} p={case['top_p']} B={case['batch']}",
    },
}


def _bars(panel: str) -> Iterator[tuple[str, float]]:
    for benchmark, label in _PANELS[panel].items():
        for case in json.loads((RESULTS / f"h100-{benchmark}.json").read_text())["results"]:
            if times := [us for us in case["peers"].values() if not isinstance(us, str)]:
                yield label(case), min(*times, case.get("torch_us", math.inf)) / case["us"]


def _draw(axes: Axes, panel: str) -> None:
    labels, ratios = zip(*_bars(panel), strict=True)
    colours = ["#2a78b8" if ratio >= 1 else "#d1652c" for ratio in ratios]
    drawn = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    margin = (max(ratios) - min(ratios)) / 6
    axes.set(title=panel, xlim=(min(ratios) - margin, max(ratios) + margin), ylim=(len(labels) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ep_moe", "font.size": 9}):
        figure = Figure(figsize=(10, 5), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(_PANELS)), _PANELS, strict=True):
            _draw(axes, panel)
        figure.supxlabel("The best peer's time over ep_moe's, on one H100. Above 1, ep_moe is faster.")
        figure.savefig(_CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
