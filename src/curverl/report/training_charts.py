"""Charts of training."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from curverl.advantages.estimator import Estimator
from curverl.advantages.rewards import Floats
from curverl.report.canvas import COLOURS, Chart, colour, draw, short
from curverl.report.sources import Trained, family_of
from curverl.report.stretches import Stretch

_SERIES = {
    "reward": ("Reward", "The mean over the step's responses."),
    "useful_groups": ("Groups with a gradient", "The share of prompts whose fresh responses differ in reward."),
    "length": ("Response length", "In tokens."),
    "entropy": ("Entropy", "Of a sampled token's distribution, in nats."),
    "grad_norm": ("Gradient norm", "Before clipping."),
}
# Drawn only where they have something to show.
_OCCASIONAL = {
    "replayed_groups": ("Replayed groups", "The share of prompts that have a gradient from a stored success."),
    "replay_prompts": ("Stored successes", "The prompts that have one to replay."),
    "truncated": ("Truncated", "The share of responses that reached --max-new-tokens."),
    "unanswered": ("No answer", "The share of responses with none in their format."),
    "zero_weight_groups": (
        "Groups at weight 0",
        "The share of prompts whose rewards differ, but that count for nothing.",
    ),
    "logprob_gap": ("Sampler against trainer", "logprob_gap: the mean difference of their log-probabilities."),
    "rollouts": ("Rollouts", "The responses drawn in the step."),
}
_NAMED = {
    "shaping/": ("Shaping", "The term's mean, before its weight."),
    "tasks/": ("Reward", "The mean over this task's responses."),
}
_MOST_POINTS = 400
_MOST_RUNS_PICTURED = 6


def _pooled(values: object, count: int = _MOST_POINTS) -> Floats:
    """Means over stretches of steps, leaving out what is missing, so that a long run stays a small page."""
    table = np.ma.masked_invalid(np.array(values, dtype=np.float64))
    parts = np.array_split(table, min(count, len(table)))
    return np.array([np.ma.filled(part.mean(0), np.nan) for part in parts])


def _step_axis(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _is_telling(key: str, values: Floats) -> bool:
    known = values[np.isfinite(values)]
    return len(set(known)) > 1 if key == "rollouts" else bool((known > 1e-3).any())


def training_charts(runs: Sequence[Trained]) -> Iterator[Chart]:
    families = list(dict.fromkeys(family_of(run.arm, run.config) for run in runs))

    def style(number: int) -> dict[str, str]:
        """Among many runs, those that differ in their seed alone look the same."""
        run, by_family = runs[number], len(runs) > len(COLOURS) and len(families) > 1
        label = family_of(run.arm, run.config) if by_family else run.label
        shade = colour(families.index(label) if by_family else number)
        return {"color": shade} | ({"label": short(label)} if len(runs) > 1 else {})

    def series(key: str, axes: Axes) -> None:
        for number, run in enumerate(runs):
            steps, values = (_pooled(Stretch(run.metrics).values(name)) for name in ("step", key))
            axes.plot(steps, values, ".-" if len(steps) < 40 else "-", linewidth=1.3, **style(number))  # type: ignore[arg-type]
        _step_axis(axes)

    def evaluations(axes: Axes) -> None:
        for number, run in enumerate(runs):
            values = [100 * scored.summary["pass@1"]["value"] for _, scored in run.evaluations]
            axes.plot([step for step, _ in run.evaluations], values, "o-", **style(number))  # type: ignore[arg-type]
        axes.set_ylabel("pass@1 (%)")
        _step_axis(axes)

    for key, (title, caption) in _SERIES.items():
        yield draw(key.replace("_", "-"), title, caption, partial(series, key), 2.5)
    for key, (title, caption) in _OCCASIONAL.items():
        if any(_is_telling(key, Stretch(run.metrics).values(key)) for run in runs):
            yield draw(key.replace("_", "-"), title, caption, partial(series, key), 2.5)
    logged = sorted({key for run in runs for row in run.metrics for key in row if key.startswith(tuple(_NAMED))})
    for number, key in enumerate(logged, 1):
        kind, _, name = key.removesuffix("/reward").partition("/")
        title, caption = _NAMED[kind + "/"]
        yield draw(f"{kind}-{number}", f"{title}: {name}", caption, partial(series, key), 2.5)
    if any(len(run.evaluations) > 2 for run in runs):
        yield draw("evaluations", "Evaluations", "On the evaluation problems.", evaluations, 2.5)


def weighting_charts(runs: Sequence[Trained]) -> Iterator[Chart]:
    if len(runs) > _MOST_RUNS_PICTURED:  # one for each rule
        runs = list({run.config.get("rule"): run for run in reversed(runs)}.values())[::-1]
    for number, run in enumerate(runs, 1):
        suffix, of = (f"-{number}", f": {run.label}") if len(runs) > 1 else ("", "")
        yield draw(
            f"pass-rates{suffix}",
            f"Pass rates through training{of}",
            "The share of each step's prompts at each pass rate.",
            partial(_pass_rates, run),
        )
        caption = "Means over the first and last thirds of training. Each curve is scaled to a highest point of 1."
        yield draw(f"weights{suffix}", f"Weights{of}", caption, partial(_weights, run))


def _pass_rates(run: Trained, axes: Axes) -> None:
    counts = _pooled([row["pass_rate_histogram"] for row in run.metrics])
    half_bin, shares = 0.5 / (counts.shape[1] - 1), counts / np.maximum(counts.sum(1, keepdims=True), 1e-9)
    extent = (0.5, run.metrics[-1]["step"] + 0.5, -half_bin, 1 + half_bin)
    image = axes.imshow(
        shares.T, origin="lower", aspect="auto", extent=extent, cmap="Blues", vmin=0, interpolation="none"
    )
    axes.figure.colorbar(image, ax=axes)
    axes.set_ylabel("pass rate")
    axes.grid(False)
    _step_axis(axes)


def _weights(run: Trained, axes: Axes) -> None:
    thirds = _pooled([row["weights"] for row in run.metrics], 3)
    rollouts = thirds.shape[1] - 1
    rates, rule = np.arange(rollouts + 1) / rollouts, short(str(run.config.get("rule")))

    def curve(weights: Floats, label: str, style: str, shade: str) -> None:
        if (known := np.isfinite(weights)).any():
            axes.plot(
                rates[known],
                weights[known] / (np.abs(weights[known]).max() or 1),
                style,
                color=shade,
                markersize=4,
                label=label,
            )

    curve(thirds[0], f"{rule}, early", "o-", "#8FC1E3")
    curve(thirds[-1], f"{rule}, late", "o-", colour(0))
    for number, (name, label) in enumerate([("grpo", "GRPO"), ("maxrl", "MaxRL")], 1):
        weights = Estimator(name).weights_at(rates, rollouts)
        curve(np.where(weights > 0, weights, np.nan), label, "--", colour(number))
    axes.set(xlabel="pass rate", ylabel="relative weight", xlim=(0, 1), ylim=(min(axes.get_ylim()[0], 0), 1.05))
