"""A step as a row of metrics, a few completions, and advice when nothing is being learnt."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from curverl.advantages.estimator import Preview
from curverl.advantages.summary import summarise
from curverl.grading.formats import AnswerFormat
from curverl.jsonl import Row
from curverl.rollouts.groups import Group

Formats = Mapping[str, AnswerFormat | None]  # by the name of the task

_KEPT_GROUPS = 2


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._phases: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phases[f"{name}_seconds"] = time.perf_counter() - start

    def read(self) -> dict[str, float]:
        return self._phases | {"step_seconds": time.perf_counter() - self._start}


def step_row(
    step: int, groups: Sequence[Group], preview: Preview, rollouts: int, formats: Formats, **more: object
) -> Row:
    """Rewards are of each group's first `rollouts` fresh responses, since later ones are drawn where those failed."""
    groups = [group.fresh for group in groups]
    firsts = [Group(group.prompt, group.members[:rollouts], group.rewards[:rollouts]) for group in groups]
    members = [graded for group in groups for graded in group.members]
    rewards = [reward for group in firsts for reward in group.rewards if not math.isnan(reward)]
    tokens = sum(len(graded.rollout.tokens) for graded in members)
    missing = [is_missing for _, is_missing in _answers_missing(firsts, formats)]
    row = {
        "step": step,
        "reward": sum(rewards) / len(rewards) if rewards else None,
        "groups": len(groups),
        **summarise(preview, rollouts),
        "useful_groups": sum(group.has_gradient for group in groups) / max(int((preview.sizes > 0).sum()), 1),
        "unanswered": sum(missing) / len(missing) if missing else None,
        "rollouts": len(members),
        "peak_rows": max(graded.rollout.peak_rows for graded in members) or None,
        "tokens": tokens,
        "length": tokens / len(members),
        "truncated": sum(graded.rollout.truncated for graded in members) / len(members),
        "entropy": sum(graded.rollout.entropy_sum for graded in members) / tokens,
        "grader_timeouts": sum(graded.verdict.timed_out for graded in members),
        "grader_failures": sum(graded.verdict.failure is not None for graded in members),
        **_by_name(firsts),
        **more,
    }
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


def _answers_missing(groups: Sequence[Group], formats: Formats) -> list[tuple[AnswerFormat, bool]]:
    """For each response that was asked for a format."""
    return [
        (form, form.extract(member.completion, group.prompt.opens_thought) is None)
        for group in groups
        if (form := formats[group.prompt.problem.task])
        for member in group.members
    ]


def replay_row(groups: Sequence[Group], stored: int) -> Row:
    return {"replayed_groups": sum(bool(group.displaced) for group in groups) / len(groups), "replay_prompts": stored}


def _by_name(groups: Sequence[Group]) -> dict[str, float]:
    """The mean of each shaping term before its weight, and of each task's reward."""
    values = defaultdict[str, list[float]](list)
    for group in groups:
        for member, reward in zip(group.members, group.rewards, strict=True):
            if not math.isnan(reward):
                named = {f"shaping/{name}": value for name, value in (member.verdict.shaping or {}).items()}
                named |= {f"tasks/{task}/reward": reward} if (task := group.prompt.problem.task) else {}
                for key, value in named.items():
                    values[key] += [] if value is None else [value]
    return {key: sum(own) / len(own) if own else math.nan for key, own in sorted(values.items())}


def kept_completions(step: int, groups: Sequence[Group]) -> list[Row]:
    """The best and the worst response of a few groups, those with a gradient first."""
    rows = []
    for group in sorted((group.fresh for group in groups), key=lambda group: not group.has_gradient)[:_KEPT_GROUPS]:
        order = np.argsort(np.nan_to_num(group.rewards, nan=-1), kind="stable")
        for place in order[-1], order[0]:
            reward = None if math.isnan(group.rewards[place]) else group.rewards[place]
            rows.append({"step": step, **group.members[place].row(group.prompt), "reward": reward})
    return rows


def why_no_gradient(groups: Sequence[Group], max_new_tokens: int, formats: Formats) -> str:
    """The likeliest cause, and what to change."""
    members = [graded for group in groups for graded in group.members]
    rewards = [reward for group in groups for reward in group.rewards if not math.isnan(reward)]
    truncated = np.mean([graded.rollout.truncated for graded in members])
    unmarked = [form.marker for form, is_missing in _answers_missing(groups, formats) if is_missing]
    if any(
        m.verdict.reward is None and math.isnan(r) for g in groups for m, r in zip(g.members, g.rewards, strict=True)
    ):
        return "the responses that the grader fails on are left out; if they are wrong, give --grader-failures zero"
    if rewards and min(rewards) == 1:
        return "every response is right, so the problems are too easy; use harder ones"
    if any(rewards):
        return "each prompt's responses all get the same reward; raise --temperature or --rollouts"
    if truncated >= 0.5:
        return f"{truncated:.0%} of the responses are truncated at {max_new_tokens} tokens; raise --max-new-tokens"
    if 2 * len(unmarked) >= len(members):
        return (
            f"{len(unmarked) / len(members):.0%} of the responses have no {unmarked[0]} answer; try --response-prefix, "
            "--shaping format=0.1 or another --answer-format"
        )
    return "no response is right, so the problems are too hard; use easier ones, more --rollouts or a stronger model"
