"""`curverl diff`: two evaluations, paired problem by problem."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from curverl import usercode
from curverl.errors import UserError, excerpt
from curverl.evaluation.results import Results, is_other_gold, read_as_evaluated
from curverl.evaluation.settings import ScoreSettings
from curverl.grading.formats import FORMATS
from curverl.grading.registry import answer_format
from curverl.jsonl import Row
from curverl.settings import flag
from curverl.stats.differences import differences, have_equal_samples
from curverl.stats.scores import Benchmarks, Tally
from curverl.tasks.settings import PromptSettings

log = logging.getLogger(__name__)

_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty", "max_new_tokens", *PromptSettings.model_fields)
_SAME_DATA = "Evaluate both on the same data"


class Pair(NamedTuple):
    benchmark: str
    text: str
    before: Tally
    after: Tally

    @property
    def gain(self) -> float:
        return self.after.correct / self.after.samples - self.before.correct / self.before.samples


@dataclass(frozen=True)
class Diff:
    figures: Row  # after less before, in the shape of `eval.json`
    before: Benchmarks  # under the names that `after` has
    after: Benchmarks
    pairs: list[Pair]

    @property
    def won(self) -> list[Pair]:
        """Never solved before, and solved after. The largest gain comes first."""
        return sorted((p for p in self.pairs if p.after.correct and not p.before.correct), key=lambda p: -p.gain)

    @property
    def lost(self) -> list[Pair]:
        return sorted((p for p in self.pairs if p.before.correct and not p.after.correct), key=lambda p: p.gain)


def diff(before: Path, after: Path, settings: ScoreSettings, reward_column: str | None = None) -> Diff:
    """Each path is an evaluation folder or a file of samples. Refuses unlike problems, and warns of unlike settings."""
    old, new = (read_as_evaluated(path, settings, reward_column) for path in (before, after))
    names = _paired_names(old, new, before, after)
    for then, now in names:
        _check_ids(old.tallies[then], new.tallies[now], before, after, f" of {excerpt(now)}" * (len(names) > 1))
    unlike = [line for then, now in names for line in _check_problems(old, new, then, now, before, after)]
    for then, now in names:
        first, second = _settings(old, then), _settings(new, now)
        unlike += [
            f"{key} was {_shown(first[key])} and is now {_shown(value)}"
            for key, value in second.items()
            if first.get(key, value) != value
        ]
    if unlike:
        log.warning("The difference is not the models' alone: %s", "; ".join(dict.fromkeys(unlike)))
    tallies = {now: old.tallies[then] for then, now in names}
    if not have_equal_samples(tallies, new.tallies):
        log.warning(
            "The numbers of samples differ. pass@k and majority@k allow for that, but the side with more samples "
            "wins more problems by luck, and the spectrum is left out"
        )
    start = _preamble([asked.prompt for asked in new.problems.values()])
    pairs = [
        Pair(name, (asked := new.problems[name, two.problem_id]).text or asked.prompt[start:], one, two)
        for name in tallies
        for one, two in zip(tallies[name], new.tallies[name], strict=True)
    ]
    return Diff(differences(tallies, new.tallies, settings.k, settings.majority), tallies, new.tallies, pairs)


def _paired_names(old: Results, new: Results, before: Path, after: Path) -> list[tuple[str, str]]:
    """Benchmarks pair by name, unless each side has one."""
    if old.tallies.keys() != new.tallies.keys() and max(len(old.tallies), len(new.tallies)) > 1:
        has = [", ".join(map(excerpt, side.tallies)) for side in (old, new)]
        raise UserError(
            f"the benchmarks differ: {before} has {has[0]}, and {after} has {has[1]}. {_SAME_DATA}, "
            "or name one benchmark's samples file on each side"
        )
    return list(zip(sorted(old.tallies), sorted(new.tallies), strict=True))


def _check_ids(old: list[Tally], new: list[Tally], before: Path, after: Path, of_benchmark: str) -> None:
    first, second = ({tally.problem_id for tally in side} for side in (old, new))
    alone = [
        f"{len(ids)} only in {path}, such as {excerpt(min(ids))}"
        for path, ids in ((before, first - second), (after, second - first))
        if ids
    ]
    if alone:
        raise UserError(
            f"the problems{of_benchmark} differ: {len(first & second)} are in both, and {' and '.join(alone)}. "
            f"{_SAME_DATA}, or choose --id-column"
        )


def _check_problems(old: Results, new: Results, then: str, now: str, before: Path, after: Path) -> list[str]:
    """Refuse an id that stands for two problems. Returns what to say of prompts that differ."""
    reworded = []
    for tally in new.tallies[now]:
        one, two = old.problems[then, tally.problem_id], new.problems[now, tally.problem_id]
        texts = (one.text, two.text) if one.text and two.text else (one.doc_hash, two.doc_hash)
        clash = None
        if all(texts) and texts[0] != texts[1]:
            clash = "is" if one.text and two.text else "has the doc_hash", *_where_unlike(*texts)
        elif is_other_gold(one.gold, two.gold):
            clash = "has the gold", *_where_unlike(str(one.gold), str(two.gold))
        if clash:
            raise UserError(
                f"the problems differ: problem {excerpt(tally.problem_id)} {clash[0]} {clash[1]} in {before}, and "
                f"{clash[2]} in {after}. {_SAME_DATA}, in the same order, or choose --id-column"
            )
        if one.prompt and two.prompt:
            reworded += [(tally.problem_id, one.prompt, two.prompt)] * (one.prompt != two.prompt)
        elif not (one.text and two.text):  # A prompt holds its problem.
            short, long = sorted((one.text or one.prompt, two.text or two.prompt), key=len)
            reworded += [(tally.problem_id, one.text or one.prompt, two.text or two.prompt)] * (short not in long)
    return [
        f"{len(reworded)} of the prompts differ, as where problem {excerpt(problem)} had "
        + " and now has ".join(_where_unlike(first, second))
        for problem, first, second in reworded[:1]
    ]


def _shared_start(one: str, other: str) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _preamble(prompts: list[str]) -> int:
    """The length of any template and examples that all prompts start with, which say nothing of a problem."""
    first, last = min(prompts), max(prompts)
    length = first.rfind(" ", 0, _shared_start(first, last)) + 1
    return length if length > 30 and first != last else 0


def _where_unlike(one: str, other: str) -> tuple[str, str]:
    """Excerpts that show the first difference."""
    same = _shared_start(one, other)
    dots, start = ("...", same - 20) if same > 40 else ("", 0)
    return excerpt(dots + one[start:]), excerpt(dots + other[start:])


def _settings(results: Results, benchmark: str) -> Row:
    """What is known of how a benchmark was sampled and graded, by the names that messages use."""
    graded, known = results.settings_of(benchmark), Row()
    for folder in results.folders:
        config = folder.config()
        config |= next((table for table in config.get("tasks", ()) if table.get("name") == benchmark), {})
        known |= {flag(key): config.get(key) for key in _SAMPLING}
        for key, value in folder.manifest()["fingerprints"].items():
            if key.endswith("rows") or (key.endswith("grader") and graded.stored_rewards):
                known[f"the fingerprint of the {key}"] = value
    if options := results.problems[benchmark, results.tallies[benchmark][0].problem_id].generation_kwargs:
        known["generation_kwargs"] = options
    if results.folders or not graded.stored_rewards:
        form = answer_format(graded)
        known["--grader"] = Path(graded.grader).name if usercode.is_reference(graded.grader) else graded.grader
        known["--answer-format"] = next((name for name, own in FORMATS.items() if form and own.find is form.find), None)
        known["--grader-failures"] = graded.grader_failures
    return known


def _shown(value: object) -> str:
    return "unset" if value is None else excerpt(value, 200) if isinstance(value, str) else str(value)[:400]
