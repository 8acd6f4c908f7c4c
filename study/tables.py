"""A rung's results as Markdown, and its frontier as a figure."""

import numpy as np

from curverl import files
from curverl.report.canvas import colour, draw
from curverl.stats.intervals import over_seeds, paired_mean

_FIGURES = ("pass@1", "pass@64", "majority@64", "never_solved")
_TRAINING = {"useful": 100, "entropy": 1, "roughness": 1}
_HEAD = ("", "lr", "pass@1", "pass@64", "majority@64", "never solved", "groups with a gradient", "entropy", "roughness")
_POWERS = ("REINFORCE", "MaxRL", "p^-1.5", "p^-2", "p^-3")


def _markdown(head, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [head, ["---"] * len(head), *rows]) + "\n"


def _shown(figure, scale, digits):
    return "{:+.{d}f} ({:+.{d}f}, {:+.{d}f})".format(
        *(scale * figure[key] for key in ("value", "low", "high")), d=digits
    )


def _cells(own, other):
    """Its means, or with `other` its paired differences."""

    def table(results, part, name):
        return np.array([result[part][name] for result in results])

    cells = []
    for name in _FIGURES:
        values = table(own, "problems", name)
        cells.append(
            _shown(paired_mean([values - table(other, "problems", name)]), 100, 1)
            if other
            else f"{100 * values.mean():.1f}"
        )
    for name, scale in _TRAINING.items():
        digits = 1 if scale == 100 else 2
        if not all(result["training"] for result in [*own, *(other or ())]):
            cells.append("")
        elif other:
            cells.append(
                _shown(over_seeds(table(own, "training", name) - table(other, "training", name)), scale, digits)
            )
        else:
            cells.append(f"{scale * table(own, 'training', name).mean():.{digits}f}")
    return cells


def _frontier(study):
    def plot(axes):
        rates = study.rung.rates
        for number, lr in enumerate(rates):
            points = [study.search[name, lr] for name in _POWERS if name in study.rung.variants]
            axes.plot(
                *(100 * np.array(points).T),
                ".-",
                color="#999999",
                linewidth=1,
                label="p^-a, a line for each learning rate" if not number else None,
            )
        for number, name in enumerate(["CurveRL", "curverl-plus", "MaxRL", "GRPO"]):
            axes.plot(
                *(100 * np.array([study.search[name, lr] for lr in rates]).T),
                "o--",
                linewidth=0.7,
                markersize=4,
                color=colour(number),
                label=name,
            )
        axes.set(xlabel="pass@1 (%)", ylabel="pass@64 (%)")

    files.write_text(study.folder / "frontier.svg", draw("frontier", "", "", plot, 3.6).svg)


def _test_tables(study, rates):
    results = study.reported({"start": 0} | rates)
    rows = [[v, f"{rates.get(v, 0):g}", *_cells(results[v], None)] for v in results]
    text = "\nMeans on the test problems, each at its chosen rate:\n\n" + _markdown(_HEAD, rows)
    for base in "MaxRL", "MaxRL, at a falling rate", "CurveRL":
        if base in results:
            rows = [[v, f"{rates[v]:g}", *_cells(results[v], results[base])] for v in rates if v != base]
            text += f"\nLess {base}, with 95% paired intervals:\n\n" + _markdown(_HEAD, rows)
    return text


def _dev_cell(study, variant, lr):
    return "{:.1f} / {:.1f}".format(*(100 * np.array(study.search[variant, lr])))


def _trials_table(study):
    trials = study.rung.trials
    head = list(dict.fromkeys(column for columns in trials.values() for column in columns))
    rows = [
        [row, *(_dev_cell(study, (row, name), own[name]["lr"]) if name in own else "" for name in head)]
        for row, own in trials.items()
    ]
    return "\nTrials on the dev problems, as pass@1 / pass@64:\n\n" + _markdown(["", *head], rows)


def _search_table(study):
    rung = study.rung
    rows = [[v, *(_dev_cell(study, v, lr) for lr in rung.rates)] for v in rung.searched]
    if "p^-2" in rung.variants:
        _frontier(study)
    head = ["", *map("{:g}".format, rung.rates)]
    return "Learning-rate search on the dev problems, as pass@1 / pass@64:\n\n" + _markdown(head, rows)


def write_tables(study, search_only):
    rung = study.rung
    text = _search_table(study) if len(rung.rates) > 1 else ""
    text += _trials_table(study) if rung.trials else ""
    if not search_only:
        text += _test_tables(study, {variant: study.chosen_rate(variant) for variant in rung.variants})
    files.write_text(study.folder / "results.md", text)
    return text
