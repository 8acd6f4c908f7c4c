"""`curverl score`."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import cache
from pathlib import Path

from curverl import usercode
from curverl.errors import UserError, excerpt
from curverl.evaluation.samples import Sample, read_samples
from curverl.evaluation.settings import ScoreSettings
from curverl.evaluation.tallies import Scorer
from curverl.grading.registry import make_grader
from curverl.jsonl import Row
from curverl.runs.eval_folder import SAMPLE_KEYS, EvalFolder
from curverl.stats.scores import summarise

log = logging.getLogger(__name__)


def score(paths: Sequence[Path], settings: ScoreSettings) -> Row:
    """The figures of these files of samples, as `eval.json` holds them. A folder stands for its samples."""
    found = [file for path in paths for file in (EvalFolder(path).samples_files() if path.is_dir() else [path])]
    files = list({file.resolve(): file for file in found}.values())
    folders = [f for f in dict.fromkeys(EvalFolder(file.parent) for file in files) if f.kind == "evaluation"]
    for folder in folders:
        if not folder.is_scored:
            log.warning("%s is unfinished, and short samples end first; run its eval command again", folder.path)
    if len({folder.manifest()["fingerprints"].get("model") for folder in folders} - {None}) > 1:
        log.warning("These evaluations are of different models, so their mean is that of no model")
    stored = _stored_settings(folders, settings)
    settings = ScoreSettings.load(stored | settings.model_dump(exclude_unset=True))
    with nullcontext() if settings.stored_rewards else closing(make_grader(settings)) as grader:
        scorer = Scorer(grader, settings, needs_box=settings.grader == "math")
        samples = _once_each(read_samples(files, settings))
        for sample in _with_data_rows(samples) if grader and "row" in grader.reads else samples:
            scorer.add(sample)
        tallies = scorer.finish()
    if not tallies:
        raise UserError(f"{paths[0]} holds no samples; each line needs problem_id, gold and completion")
    return summarise(tallies, settings.k, settings.majority)


def _stored_settings(folders: Sequence[EvalFolder], given: ScoreSettings) -> Row:
    """An evaluation is scored as it was graded, unless a flag says otherwise. A folder never names code to run."""
    stored: Row = {}
    for key in {"grader", "grader_failures", "raw_gold"} - given.model_fields_set:
        values = {config[key]: folder for folder in folders if key in (config := folder.config())}
        if (
            key == "grader"
            and not given.stored_rewards
            and (len(values) > 1 or any(map(usercode.is_reference, values)))
        ):
            graded = " and ".join(f"{folder.path} was graded by {name}" for name, folder in values.items())
            raise UserError(f"{graded}; name a grader with --grader, or keep the verdicts with --stored-rewards")
        if len(values) == 1:
            stored[key] = next(iter(values))
    return stored


def _once_each(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Two models' samples of one problem must not pass for one model's."""
    seen: dict[tuple[str, str], dict[str, Path]] = defaultdict(dict)
    doubt = None
    for sample in samples:
        number, files = str(sample.row.get("sample", "")), seen[sample.benchmark, sample.problem_id]
        if number in files and (number or files[number] != sample.file):
            what = f"sample {number}" if number else "samples"
            twice = f"{sample.where}: problem {excerpt(sample.problem_id)} has {what}"
            if number and files[number] != sample.file:
                raise UserError(
                    f"{twice} in {files[number]} too. Score each model's samples apart; to pool one model's, "
                    "number them apart"
                )
            doubt = doubt or f"{twice} earlier in {files[number]} too"
        files.setdefault(number, sample.file)
        yield sample
    if doubt:
        log.warning("%s. They are pooled, which is right only if they are distinct samples of one model", doubt)


def _with_data_rows(samples: Iterable[Sample]) -> Iterator[Sample]:
    """A grader's `row` is the data's, as in `eval`. A line that `eval` did not write is itself that row."""
    rows_beside = cache(lambda folder: EvalFolder(folder).data_rows())
    for sample in samples:
        if not SAMPLE_KEYS >= sample.row.keys() >= {"benchmark", "tokens"}:
            yield sample
        elif (row := rows_beside(sample.file.parent).get((sample.benchmark, sample.problem_id))) is None:
            raise UserError(
                f"{sample.where}: --grader reads `row`, and the data's rows are not stored beside these samples; "
                "run eval with this grader, or keep the verdicts with --stored-rewards"
            )
        else:
            yield sample._replace(data_row=row)
