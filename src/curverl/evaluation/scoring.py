"""Finding samples, and grading each benchmark's as its settings say."""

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
from curverl.stats.scores import Tally

log = logging.getLogger(__name__)

_OUR_KEYS = {"benchmark", "tokens"}


def samples_in(
    paths: Sequence[Path], settings: ScoreSettings, reward_column: str | None = None
) -> tuple[list[EvalFolder], Iterator[Sample]]:
    """The evaluation folders among these files and folders, and all their samples, which must be one model's."""
    found = [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]
    files = list({file.resolve(): file for file in found}.values())
    folders = [f for f in dict.fromkeys(EvalFolder(file.parent) for file in files) if f.kind == "evaluation"]
    for folder in folders:
        if not folder.is_scored:
            log.warning("%s is unfinished, and short samples end first; run its eval command again", folder.path)
    if len({folder.manifest()["fingerprints"].get("model") for folder in folders} - {None}) > 1:
        log.warning("These evaluations are of different models, so their mean is that of no model")
    kind = GRADERS.get(settings.grader)
    needs_gold = not settings.stored_rewards and bool(kind and kind.gold != "none")
    samples = read_samples(files, settings, needs_gold, (reward_column or "") if settings.stored_rewards else None)
    return folders, _once_each(_of_one_step(samples))


def _files_in(folder: Path) -> list[Path]:
    if files := EvalFolder(folder).samples_files():
        return files
    inside = sorted({file.parent for file in folder.glob("*/samples*.jsonl")}) or sorted(folder.glob("*.jsonl"))
    fix = f"name one of {', '.join(map(str, inside[:10]))}" if inside else "name an evaluation or a file of samples"
    raise UserError(f"{folder} holds no samples of its own; {fix}")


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


def _of_one_step(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Each of verl's steps is another model."""
    first = None
    for sample in samples:
        first = first or (sample if sample.tool == "verl" else None)
        if first and sample.tool == "verl" and sample.row.get("step") != first.row.get("step"):
            raise UserError(
                f"{sample.where} is of step {sample.row.get('step')}, and {first.where} of step "
                f"{first.row.get('step')}; score each step's file apart, or compare two with `curverl diff`"
            )
        yield sample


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
