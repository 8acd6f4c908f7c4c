"""`curverl score`."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

from curverl import usercode
from curverl.errors import UserError, excerpt
from curverl.evaluation.samples import Sample, read_samples
from curverl.evaluation.settings import ScoreSettings
from curverl.evaluation.tallies import Scorer
from curverl.grading.registry import GRADERS, make_grader
from curverl.jsonl import Row
from curverl.runs.eval_folder import SAMPLE_KEYS, EvalFolder
from curverl.stats.scores import Tally, summarise

log = logging.getLogger(__name__)

_OUR_KEYS = {"benchmark", "tokens"}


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
    kind = GRADERS.get(settings.grader)
    samples = read_samples(
        files, settings, needs_gold=not settings.stored_rewards and bool(kind and kind.gold != "none")
    )
    tallies, _ = tally(_once_each(samples), settings_by_benchmark(folders, settings))
    if not tallies:
        raise UserError(f"{paths[0]} holds no samples; each line needs problem_id, gold and completion")
    return summarise(tallies, settings.k, settings.majority)


def settings_by_benchmark(folders: Sequence[EvalFolder], given: ScoreSettings) -> Callable[[str], ScoreSettings]:
    """An evaluation is scored as it was graded, unless a flag says otherwise. A folder never names code to run."""
    configs, flags = {folder: folder.config() for folder in folders}, given.model_dump(exclude_unset=True)
    keys = {"grader", "answer_format", "grader_failures", "raw_gold"} - flags.keys()

    @cache
    def settings_of(benchmark: str) -> ScoreSettings:
        stored: dict[EvalFolder, Row] = {}
        for folder, config in configs.items():
            if benchmark in folder.manifest().get("data", {}):
                table: Row = next((table for table in config.get("tasks", ()) if table.get("name") == benchmark), {})
                stored[folder] = {key: value for key, value in (config | table).items() if key in keys}
        first = next(iter(stored.values()), {})
        is_unlike = any(
            own.get(key) != first.get(key) for own in stored.values() for key in ("grader", "answer_format")
        )
        if not given.stored_rewards and (is_unlike or usercode.is_reference(first.get("grader"))):
            graded = " and ".join(f"{folder.path} was graded by {own.get('grader')}" for folder, own in stored.items())
            raise UserError(f"{graded}; name a grader with --grader, or keep the verdicts with --stored-rewards")
        return ScoreSettings.load(first | flags)

    return settings_of


def tally(samples: Iterable[Sample], settings_of: Callable[[str], ScoreSettings]) -> tuple[dict[str, list[Tally]], int]:
    """Each benchmark's tallies, and the number of samples on which grading failed."""
    rows_beside = cache(lambda folder: EvalFolder(folder).data_rows())
    scorers: dict[str, Scorer] = {}  # by their settings
    with ExitStack() as graders:

        @cache
        def scorer_of(benchmark: str) -> Scorer:
            settings = settings_of(benchmark)
            if (key := settings.model_dump_json()) not in scorers:
                grader = None if settings.stored_rewards else graders.enter_context(closing(make_grader(settings)))
                scorers[key] = Scorer(grader, settings)
            return scorers[key]

        for sample in samples:
            scorer = scorer_of(sample.benchmark)
            needs_row = scorer.grader is not None and "row" in scorer.grader.reads
            # A line that `eval` did not write is itself the data's row.
            if (needs_row or scorer.settings.grader == "choice") and SAMPLE_KEYS >= sample.row.keys() >= _OUR_KEYS:
                row = rows_beside(sample.file.parent).get((sample.benchmark, sample.problem_id))
                if row is None and needs_row:
                    raise UserError(
                        f"{sample.where}: --grader reads `row`, and the data's rows are not stored beside these "
                        "samples; run eval with this grader, or keep the verdicts with --stored-rewards"
                    )
                sample = sample._replace(data_row=row)
            scorer.add(sample)
        tallies = {name: own for scorer in scorers.values() for name, own in scorer.finish().items()}
    return dict(sorted(tallies.items())), sum(scorer.failures.total() for scorer in scorers.values())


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
