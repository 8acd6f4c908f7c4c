"""What is wrong with a run, in plain words: each finding has its evidence and the setting to change."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from curverl.grading.settings import Term
from curverl.report import episode_findings, score_findings
from curverl.report.finding import Finding
from curverl.report.outcome import result
from curverl.report.paired import change, paired
from curverl.report.sources import WAYS_FROM_ZERO, Trained
from curverl.report.steps import ENDED, StepRange, share_interval

NO_TROUBLE = "The checks for common faults found none."

# Most of these limits are shares of responses or of groups.
_MOST_TRUNCATED = 0.1
_MOST_UNANSWERED = 0.2
_FEWEST_USEFUL = 0.25
_MOST_AT_WEIGHT_0 = 0.1
_MOST_AT_WEIGHT_0_BY_DESIGN = 0.5  # passk and cvar are meant to pass over easy groups.
_MOST_FAILED = 0.002
_MOST_TIMED_OUT = 0.02
_ENTROPY_LEFT = 0.25  # as a share of the entropy at the start
_LARGEST_GAP = 0.15  # No precision's rounding explains a larger logprob_gap.
_FEWEST_GROUPS = 8  # In fewer groups, anything can be chance.


def findings(run: Trained) -> list[Finding]:
    """The findings that the run's metrics and evaluations bear out, with causes before their effects."""
    if not run.rl_metrics:
        return []
    steps = StepRange(run.rl_metrics, last_change=max((row["step"] for row in run.changes), default=0))
    checks = (
        _grader_failures,
        _grader_timeouts,
        _logprob_gap,
        _truncation,
        _missing_answers,
        episode_findings.malformed_calls,
        episode_findings.tool_errors,
        episode_findings.unused_tools,
        episode_findings.out_of_turns,
        _no_success,
        _few_gradients,
        _weight_0,
        _shaping_alone,
        _entropy_collapse,
        score_findings.narrowing_warm_start,
        score_findings.narrowing,
    )
    return [finding for check in checks for finding in check(run, steps)]


def findings_text(run: Trained) -> str:
    """The result and then the findings, as the end of `curverl train` prints them."""
    troubles = [f"{finding.claim}. {finding.evidence}\n  {finding.advice}" for finding in findings(run)]
    return "\n- ".join(["Findings:", *result(run), *(troubles or [NO_TROUBLE])])


def _grader_failures(run: Trained, steps: StepRange) -> Iterator[Finding]:
    """Failures count if they are frequent in the whole run, or in its recent steps alone."""
    for span in steps, steps.recent:
        failed = span.total("grader_failures")
        responses = span.responses()
        if share_interval(min(failed / responses, 1), responses).low <= _MOST_FAILED:
            continue
        claim = "The grader fails on some responses"
        advice = "Mend --grader, whose error is in the run's warnings, or raise --grader-timeout if it hangs."
        if span.mean(f"{ENDED}failed") > 0:
            claim = "The environment, the agent or the grader fails in some episodes"
            advice = "Mend the code that the run's warnings name. Each such rollout in the report shows its error."
        if run.config.get("grader_failures") != "zero":
            advice += " What it leaves out cannot lower the reward; --grader-failures zero counts that as wrong."
        evidence = f"It failed on {failed:,} of the {responses:,} responses of {span}."
        yield Finding(name="grader-failures", claim=claim, evidence=evidence, advice=advice)
        return


def _grader_timeouts(run: Trained, steps: StepRange) -> Iterator[Finding]:
    if any(task.get("grader") == "code" for task in run.task_configs):
        return  # A program that never ends is simply wrong.
    recent = steps.recent
    late = recent.total("grader_timeouts")
    responses = recent.responses()
    # A function that hangs has been counted as a failure already.
    share = np.clip((late - recent.total("grader_failures")) / responses, 0, 1)
    if share_interval(share, responses).low > _MOST_TIMED_OUT:
        yield Finding(
            name="grader-timeouts",
            claim="Grading often times out",
            evidence=f"{late:,} of the {responses:,} responses of {recent} ran out of grading time or memory.",
            advice="Raise --grader-timeout.",
        )


def _logprob_gap(run: Trained, steps: StepRange) -> Iterator[Finding]:
    early = steps.first_third
    late = steps.last_third
    before = early.mean("logprob_gap")
    now = late.mean("logprob_gap")
    is_served = "rollout_server" in run.config
    is_exact = run.config.get("precision") == "fp32"
    rounding = 0.005 if is_exact and not is_served else 0.05
    is_large = now > _LARGEST_GAP
    is_growing = now > max(rounding, 2 * before) and (is_large or steps.rises("logprob_gap"))
    if not (is_growing or is_large):
        return
    if is_served:
        advice = "Check that --rollout-server takes each step's weights in the run's precision, or drop that flag"
    elif not is_exact:
        advice = "Give --precision fp32, or lower --lr"
    elif is_growing:
        advice = "Lower --lr"
    else:
        advice = "Lower --max-new-tokens if the run warned of RoPE factors"
    at_first = f"{before:.2g} in {early} and " if is_growing else ""
    yield Finding(
        name="logprob-gap",
        claim="The sampler and the trainer " + ("are drifting apart" if is_growing else "disagree"),
        evidence=f"logprob_gap was {at_first}{now:.2g} in {late}; rounding usually stays under {rounding}.",
        advice=f"{advice}. Until they agree, the updates are off-policy.",
    )


def _truncation(run: Trained, steps: StepRange) -> Iterator[Finding]:
    recent = steps.recent
    if recent.exceeds("truncated", _MOST_TRUNCATED):
        advice = "Raise --max-new-tokens. If they run on after their answer, end them with --stop."
        if recent.mean("tool_calls") > 0:
            advice = "Raise --max-new-tokens, which also counts the tools' results, or lower --max-result-tokens."
        yield Finding(
            name="truncation",
            claim="Many responses are truncated",
            evidence=f"{recent.mean('truncated'):.0%} of those in {recent} reached the limit of "
            f"{run.config.get('max_new_tokens', 'their')} tokens.",
            advice=advice,
        )


def _missing_answers(run: Trained, steps: StepRange) -> Iterator[Finding]:
    recent = steps.recent
    where = str(recent)
    share = recent.mean("unanswered")
    count = recent.groups("unanswered").sum()
    if "unanswered" not in steps.rows[-1] and run.config.get("grader") == "math" and run.evaluations:
        # Where the metric was not logged, the votes tell: a sample with no answer casts none.
        tallies = [tally for benchmark in run.last_evaluation.tallies.values() for tally in benchmark]
        share = float(np.mean([1 - sum(votes for votes, _ in tally.candidates) / tally.samples for tally in tallies]))
        count = len(tallies)
        where = "the last evaluation"
    if share_interval(share, count).low > _MOST_UNANSWERED:
        advice = "Try --response-prefix, --shaping format=0.1, or the --answer-format that the model already writes."
        if 2 * recent.mean("truncated") > share:
            advice += " Those that are truncated may only need a higher --max-new-tokens."
        yield Finding(
            name="missing-answers",
            claim="Many responses have no answer",
            evidence=f"{share:.0%} of those in {where} have none in the format that was asked for.",
            advice=advice,
        )


def _earned_nothing(steps: StepRange) -> bool:
    return steps.mean("reward") == 0


def _no_success(run: Trained, steps: StepRange) -> Iterator[Finding]:
    if _earned_nothing(steps):
        yield Finding(
            name="no-success",
            claim="No response succeeded",
            evidence=f"None of the {steps.responses():,} responses of {steps} earned any reward.",
            advice="Read some rollouts, to see that the grader would accept a right one. If it would, the problems are "
            f"too hard for this model. {WAYS_FROM_ZERO}",
        )


def _with_gradient(steps: StepRange) -> float:
    """The share of groups that have a gradient, from their own rewards or from a replayed success."""
    return min(steps.mean("useful_groups") + float(np.nan_to_num(steps.mean("replayed_groups"))), 1)


def _few_gradients(run: Trained, steps: StepRange) -> Iterator[Finding]:
    recent = steps.recent
    if _earned_nothing(steps) or np.isfinite(recent.mean("teacher_kl")):
        return  # The first has a finding of its own, and a teacher gives a gradient where the rewards give none.
    share = _with_gradient(recent)
    groups = int(recent.groups().sum())
    # With --refill, what counts is how far the groups with a gradient fill a step.
    drawn_for_each_prompt = groups / len(recent.rows) / run.config.get("prompts", 1) if run.config.get("refill") else 1
    may_be_enough = share_interval(share, groups).high * drawn_for_each_prompt >= _FEWEST_USEFUL
    if may_be_enough and (_with_gradient(steps) or groups < _FEWEST_GROUPS):
        return
    lowest = sum(row["pass_rate_histogram"][0] for row in recent.rows) / groups
    highest = sum(row["pass_rate_histogram"][-1] for row in recent.rows) / groups
    if max(lowest, highest) < (1 - share) / 3:
        advice = "A prompt's responses earn the same partial reward: raise --temperature or --rollouts."
    elif lowest > highest:
        advice = (
            "Most problems are too hard: raise --rollouts, give easier --data or a stronger --model, or begin with "
            "--warm-start."
        )
    else:
        advice = "Most problems are too easy by now: give harder --data, or fewer --steps."
    if share:
        advice += " Raise --refill-cap to fill a step." if run.config.get("refill") else " --refill draws more groups."
    yield Finding(
        name="few-gradients",
        claim="Few groups have a gradient",
        evidence=f"{share:.0%} of the {groups:,} groups of {recent} have one; {lowest:.0%} are at the lowest pass rate "
        f"and {highest:.0%} at the highest.",
        advice=advice,
    )


def _weight_0(run: Trained, steps: StepRange) -> Iterator[Finding]:
    recent = steps.recent
    useful = _with_gradient(recent)
    if not useful:
        return
    share = min(recent.mean("zero_weight_groups") / useful, 1)
    count = round(useful * recent.groups().sum())
    rule = run.config.get("rule")
    is_cvar = run.config.get("rule_options", {}).get("distortion") == "cvar"
    limit = _MOST_AT_WEIGHT_0_BY_DESIGN if rule == "passk" or is_cvar else _MOST_AT_WEIGHT_0
    if rule == "passk":
        advice = "Lower k in --rule-options, or give harder --data."
    elif is_cvar:
        advice = "Raise alpha in --rule-options."
    elif rule == "curverl":
        advice = "The window lacks their pass rates: give --rule-options reference=kde, or raise --window or --prompts."
    else:
        advice = "Give a --rule whose weight is above 0 at these pass rates."
    if share_interval(share, count).low > limit:
        yield Finding(
            name="weight-0",
            claim="Useful groups get the weight 0",
            evidence=f"{share:.0%} of the {count:,} groups whose rewards differ in {recent} got it and taught nothing.",
            advice=advice,
        )


def _shaping_alone(run: Trained, steps: StepRange) -> Iterator[Finding]:
    weights: dict[str, float] = {}
    for task in run.task_configs:
        with suppress(ValueError):
            weights |= {term.name: term.weight for term in map(Term.of, task.get("shaping", ()))}
    early = steps.first_third
    late = steps.last_third
    for name, weight in weights.items():
        key = f"shaping/{name}"
        sign = float(np.sign(weight))
        before = early.mean(key)
        after = late.mean(key)
        has_moved = sign * (after - before) > 0.1 * max(abs(before), abs(after))
        if has_moved and steps.rises(key, sign) and _reward_stays_behind(run, steps):
            yield Finding(
                name="shaping-alone",
                claim="Shaping improves while correctness does not",
                evidence=f"{key} was {before:.3g} in {early}, and {after:.3g} in {late}. The reward went from "
                f"{early.mean('reward'):.2f} to {late.mean('reward'):.2f}.",
                advice="Read the rollouts for a way to earn the term without solving anything. Bring its weight in "
                "--shaping nearer to 0, or pay it for right answers alone.",
            )


def _reward_stays_behind(run: Trained, steps: StepRange) -> bool:
    """A curriculum can hold the reward level while the model improves, so the evaluations have a say."""
    pairs = paired(run)
    if pairs and change(pairs, "mean_reward")["low"] > 0:
        return False
    has_gained_little = steps.last_third.mean("reward") < min(steps.first_third.mean("reward") + 0.05, 0.9)
    return has_gained_little and not steps.rises("reward", significance=0.05)


def _entropy_collapse(run: Trained, steps: StepRange) -> Iterator[Finding]:
    # A collapse can be over within the first third, so the very first steps are the yardstick.
    start = steps.first_third.opening(16)
    late = steps.last_third
    before = start.mean("entropy")
    now = late.mean("entropy")
    if start.groups("entropy").sum() >= _FEWEST_GROUPS and now < _ENTROPY_LEFT * before:
        yield Finding(
            name="entropy-collapse",
            claim="Entropy has collapsed",
            evidence=f"It was {before:.2f} nats a token in {start}, and {now:.2f} in {late}.",
            advice="The model has all but stopped exploring. Lower --lr, or add --entropy-bonus or --kl.",
        )
