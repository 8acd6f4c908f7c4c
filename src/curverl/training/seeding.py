"""Filling the replay store before the first step, from worked solutions or an evaluation's samples."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from curverl.errors import UserError
from curverl.evaluation.samples import read_samples
from curverl.models.end_tokens import closing_token, stop_strings
from curverl.models.network import Network
from curverl.rollouts.engine import SamplingParams, stop_end
from curverl.runs.eval_folder import EvalFolder
from curverl.tasks.columns import lookup
from curverl.tasks.task import Prompt, Response, Task
from curverl.training.replay import ReplayStore
from curverl.training.settings import ReplaySettings

log = logging.getLogger(__name__)

Candidates = Iterator[tuple[int, str]]  # a prompt's place, and a completion

_GRADED_TOGETHER = 256


@dataclass(frozen=True)
class Seeder:
    task: Task
    prompts: Sequence[Prompt]
    network: Network
    params: SamplingParams

    def seeded(self, settings: ReplaySettings) -> ReplayStore:
        """The model's own samples come before solutions, being nearer to what it can learn."""
        store = ReplayStore(settings.replay_successes)
        if settings.replay_samples:
            self._add(
                store, self._samples(Path(settings.replay_samples)), f"--replay-samples {settings.replay_samples}"
            )
        if settings.replay_solutions:
            column = settings.replay_solutions
            self._add(store, self._solutions(column), f"--replay-solutions {column}")
        return store

    def _solutions(self, column: str) -> Candidates:
        cells = [lookup(prompt.problem.row, column) for prompt in self.prompts]
        if not any(isinstance(cell, str) for cell in cells):
            columns = ", ".join(self.prompts[0].problem.row or ())
            raise UserError(
                f"--replay-solutions: {self.task.source} has no text in {column!r}; its columns are {columns}"
            )
        return ((place, cell) for place, cell in enumerate(cells) if isinstance(cell, str))

    def _samples(self, path: Path) -> Candidates:
        places, matches = defaultdict[str, list[int]](list), 0
        for place, prompt in enumerate(self.prompts):
            places[prompt.problem.text].append(place)
        for sample in read_samples(EvalFolder(path).samples_files() if path.is_dir() else [path], needs_gold=False):
            matches += len(own := places.get(str(sample.row.get("problem")), ()))
            if not sample.says("truncated") and sample.row.get("reward") != 0:
                yield from ((place, sample.completion) for place in own)
        if not matches:
            raise UserError(
                f"--replay-samples: no sample in {path} has a training problem as its `problem`; "
                "give the folder of `curverl eval` on the training data"
            )

    def _add(self, store: ReplayStore, candidates: Candidates, source: str) -> None:
        before, tried, too_long = len(store), 0, 0
        wanted = ((place, text) for place, text in candidates if place not in store)
        while batch := list(islice(wanted, _GRADED_TOGETHER)):
            responses = [(place, self._response(self.prompts[place], text)) for place, text in batch]
            fitting = [(place, own) for place, own in responses if 0 < own.tokens <= own.max_tokens]
            tried, too_long = tried + len(batch), too_long + len(batch) - len(fitting)
            pending = [self.task.grade(self.prompts[place], own) for place, own in fitting]
            for (place, response), verdict in zip(fitting, (own.result() for own in pending), strict=True):
                if verdict.reward == 1:
                    store.keep(place, response.token_ids, verdict.shaping_sum)
        if tried and len(store) == before:
            raise UserError(
                f"{source}: of {tried} responses, {too_long} are over --max-new-tokens and the grader finds no other "
                "right; write them as the model should, in the --answer-format"
            )
        log.info(
            "%s gives %d of %d prompts a right response to replay (%d tried, %d over --max-new-tokens)",
            source, len(store) - before, len(self.prompts), tried, too_long,
        )  # fmt: skip

    def _response(self, prompt: Prompt, completion: str) -> Response:
        """As the policy would write it: after the response prefix, and up to a stop text or an end token."""
        tokenizer, text = self.network.tokenizer, completion.removeprefix(prompt.response_prefix)
        stops = (self.params.stop if prompt.stop is None else prompt.stop) + stop_strings(self.network.model)
        end = stop_end(text, stops)
        tokens = tokenizer.encode(text[:end], add_special_tokens=False, verbose=False)
        written = prompt.response_prefix + str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
        tokens += closing_token(tokenizer) if end is None else []
        return Response(written, False, tokens, len(tokens), self.params.max_new_tokens)


def warn_if_unused(tasks: Sequence[tuple[int, float]], prompts: int, steps: int) -> None:
    """For an empty store and shuffled epochs. `tasks` has each one's size and weight."""
    total = sum(weight for _, weight in tasks)
    first = min(math.floor(size * total / weight / prompts) + 1 for size, weight in tasks)
    if first > steps:
        log.warning(
            "--replay does nothing until prompts repeat, at step %d, and this run has %d steps. Raise --steps, lower "
            "--limit, or give --replay-solutions or --replay-samples", first, steps,
        )  # fmt: skip
