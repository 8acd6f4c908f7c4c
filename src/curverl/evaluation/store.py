"""Bringing an evaluation folder's stored samples up to date, so that only the rest need be drawn."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice

from curverl import files, jsonl
from curverl.errors import UserError
from curverl.evaluation.samples import Sample, read_samples
from curverl.grading.grader import Verdict
from curverl.rollouts.graded import verdict_columns
from curverl.runs.eval_folder import EvalFolder
from curverl.tasks.task import Prompt, Response, Task

log = logging.getLogger(__name__)

_AT_ONCE = 256


def refresh(
    folder: EvalFolder,
    tasks: Mapping[str, Task],
    prompts: Mapping[str, Sequence[Prompt]],
    max_tokens: int,
    regrade: bool,
) -> dict[tuple[str, str], set[int]]:
    """Returns the numbers of each (benchmark, problem)'s samples.

    Samples on which the grader failed are graded again, since it may have been mended, and with `regrade` all are.
    """
    asked = {(name, str(prompt.problem.id)): prompt for name, own in prompts.items() for prompt in own}
    homes, sources = folder.samples_homes(prompts), folder.samples_files()
    done: dict[tuple[str, str], set[int]] = defaultdict(set)

    def stored() -> Iterator[tuple[Sample, Prompt | None]]:
        """With no prompt where a sample stands twice, or answers a problem that is no longer asked."""
        done.clear()
        for sample in read_samples(sources):
            key, number = (sample.benchmark, sample.problem_id), sample.row.get("sample")
            prompt = asked.get(key)
            if not isinstance(number, int):
                raise UserError(f"{sample.where} is damaged (it has no sample number); delete that line")
            if prompt and prompt.problem.text == sample.row.get("problem") and number not in done[key]:
                done[key].add(number)
                yield sample, prompt
            else:
                yield sample, None

    def response(sample: Sample) -> Response:
        return Response(sample.completion, sample.says("truncated"), (), sample.row.get("tokens", 0), max_tokens)

    def is_stale(sample: Sample) -> bool:
        return regrade or sample.row.get("reward") is None

    is_current = all(prompt and not is_stale(s) and s.file == homes[s.benchmark] for s, prompt in stored())
    for file in sources:
        with files.writing(file):
            jsonl.mend(file)
    if is_current:
        return done
    log.info("Grading the samples in %s again", folder.path)
    with ExitStack() as stack:
        partials = {name: stack.enter_context(files.replacing(home)) for name, home in homes.items()}
        for partial in partials.values():
            partial.touch()
        wanted = ((sample, prompt) for sample, prompt in stored() if prompt)
        while batch := list(islice(wanted, _AT_ONCE)):
            verdicts = [is_stale(s) and tasks[s.benchmark].grade(p, response(s)) for s, p in batch]
            for (sample, prompt), verdict in zip(batch, verdicts, strict=True):
                row = sample.row
                if verdict:
                    row = {key: value for key, value in row.items() if key not in Verdict._fields}
                    row |= {"gold": prompt.problem.gold} | verdict_columns(prompt, verdict.result())
                jsonl.append(partials[sample.benchmark], [row])
        folder.forget_scores()
    for file in set(sources) - set(homes.values()):
        files.remove(file)
    return done
