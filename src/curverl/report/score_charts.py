"""Charts of evaluations."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from curverl.report.canvas import COLOURS, Chart, colour, draw, short
from curverl.report.sources import Scored
from curverl.report.tables import common_k
from curverl.stats.intervals import mean_of_benchmarks
from curverl.stats.scores import SPECTRUM, doublings, fewest_samples, per_problem

_SPECTRUM_COLOURS = ("#D55E00", "#F0C08A", "#9CCBE8", "#0072B2")


def _percentages(one: Scored, figure: str) -> tuple[float, float, float]:
    mean = mean_of_benchmarks([per_problem(figure, tallies) for tallies in one.tallies.values()])
    return 100 * mean["value"], 100 * mean["low"], 100 * mean["high"]


def score_charts(scored: Sequence[Scored]) -> Iterator[Chart]:
    k = common_k(scored)
    # With more evaluations than colours, the seeds of a rule share one.
    labels = [one.label if len(scored) <= len(COLOURS) else one.family for one in scored]
    styles: list[dict[str, Any]] = [
        {"color": colour(list(dict.fromkeys(labels)).index(label)), "label": short(label)} for label in labels
    ]

    def curves(axes: Axes) -> None:
        for one, style in zip(scored, styles, strict=True):
            ks = doublings(fewest_samples(one.tallies))
            value, low, high = zip(*(_percentages(one, f"pass@{size}") for size in ks), strict=True)
            axes.plot(ks, value, "o-", markersize=3, **style)
            axes.fill_between(ks, low, high, color=style["color"], alpha=0.26 / max(len(scored), 2), linewidth=0)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="k", ylabel="pass@k (%)")

    def plane(axes: Axes) -> None:
        for one, style in zip(scored, styles, strict=True):
            (x, left, right), (y, low, high) = _percentages(one, "pass@1"), _percentages(one, f"pass@{k}")
            errors = {"xerr": [[x - left], [right - x]], "yerr": [[y - low], [high - y]]}
            axes.errorbar(x, y, fmt="o", elinewidth=1, **style, **errors)  # type: ignore[arg-type]
        axes.set(xlabel="pass@1 (%)", ylabel=f"pass@{k} (%)")

    def spectrum(axes: Axes) -> None:
        left = np.zeros(len(scored))
        for part, shade in zip(SPECTRUM, _SPECTRUM_COLOURS, strict=True):
            shares = np.array([_percentages(one, part)[0] for one in scored])
            axes.barh(range(len(scored)), shares, 0.6, left, color=shade, label=part.replace("_", " "))
            left += shares
        axes.set_yticks(range(len(scored)), [short(one.label) for one in scored])
        axes.set(xlabel="problems (%)", xlim=(0, 100), ylim=(len(scored) - 0.4, -0.6))
        axes.grid(False)

    yield draw("pass-at-k", "pass@k against k", "Bands are 95% intervals over problems.", curves)
    yield draw("plane", f"pass@1 against pass@{k}", "Up and to the right is better. Bars are 95% intervals.", plane)
    yield draw(
        "spectrum",
        "Solvability spectrum",
        "Problems by how many of their samples are right.",
        spectrum,
        max(3.1, 0.22 * len(scored)),
    )
