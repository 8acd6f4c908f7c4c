"""The results table, and its CSV, Markdown and LaTeX forms."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from curverl.errors import harmless
from curverl.report.sources import Scored
from curverl.stats.intervals import Figure, mean_of_benchmarks
from curverl.stats.scores import fewest_samples, per_problem

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"} | {
    sign: "\\" + sign for sign in "&%$#_{}"
}


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def common_k(scored: Sequence[Scored]) -> int:
    """The largest k that every evaluation was asked for; all have 1."""
    asked = [{int(name[5:]) for name in one.summary if name.startswith("pass@")} for one in scored]
    return max(set.intersection(*asked))


def wide_k(scored: Sequence[Scored]) -> int:
    """The k to set against pass@1: the common one or, where only pass@1 was asked for, all the samples."""
    return k if (k := common_k(scored)) > 1 else min(fewest_samples(one.tallies) for one in scored)


def unbeaten(points: Mapping[str, Sequence[float]]) -> list[str]:
    """The Pareto frontier of (pass@1, pass@k), by rising pass@1."""
    # Rounded, so that equal means stay equal whatever the order of their sums.
    places = {name: (round(x, 9), round(y, 9)) for name, (x, y) in points.items()}
    beaten = {name for name, p in places.items() for q in places.values() if q != p and q[0] >= p[0] and q[1] >= p[1]}
    return sorted((name for name in places if name not in beaten), key=places.__getitem__)


@dataclass(frozen=True)
class Results:
    """A row for each evaluation. A cell holds pass@1 and pass@k, or nothing if that benchmark is not in it."""

    figures: list[str]
    columns: list[str]
    rows: list[tuple[str, list[list[Figure]]]]

    @classmethod
    def of(cls, scored: Sequence[Scored]) -> "Results":
        figures = [f"pass@{k}" for k in sorted({1, common_k(scored)})]
        names = list(dict.fromkeys(name for one in scored for name in one.tallies))
        spans = [[name] for name in names] + ([names] if len(names) > 1 else [])

        def cell(one: Scored, span: list[str]) -> list[Figure]:
            if not one.tallies.keys() >= set(span):
                return []
            return [mean_of_benchmarks([per_problem(figure, one.tallies[name]) for name in span]) for figure in figures]

        columns = [*map(harmless, names)] + (["Mean"] if len(names) > 1 else [])
        return cls(figures, columns, [(harmless(one.label), [cell(one, span) for span in spans]) for one in scored])

    def _grid(self) -> list[list[str]]:
        def text(cell: list[Figure]) -> str:
            return " / ".join(percent(figure["value"]) for figure in cell) or "-"

        return [[" / ".join(self.figures), *self.columns], *([label, *map(text, cells)] for label, cells in self.rows)]

    def csv(self) -> str:
        rows: list[list[object]] = [["model", "benchmark", "figure", "value", "low", "high"]]
        for label, cells in self.rows:
            for column, cell in zip(self.columns, cells, strict=True):
                rows += [
                    [label, column, name, f["value"], f["low"], f["high"]]
                    for name, f in zip(self.figures, cell, strict=False)
                ]
        return as_csv(rows)

    def markdown(self) -> str:
        grid = [
            [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(cell.split())) for cell in row] for row in self._grid()
        ]
        grid.insert(1, ["---", *["---:"] * len(self.columns)])
        return "".join(f"| {' | '.join(row)} |\n" for row in grid)

    def latex(self) -> str:
        head, *body = (
            " & ".join(" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in row) + r" \\"
            for row in self._grid()
        )
        return "\n".join(
            [
                rf"\begin{{tabular}}{{l{'c' * len(self.columns)}}}",
                r"\hline",
                head,
                r"\hline",
                *body,
                r"\hline",
                "\\end{tabular}\n",
            ]
        )


def as_csv(rows: Sequence[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    for row in rows:
        csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerow(
            "'" + cell if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell for cell in row
        )
    return text.getvalue()
