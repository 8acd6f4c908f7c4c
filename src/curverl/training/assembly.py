"""Putting a trainer together, with every check made before the first step."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from curverl import files
from curverl.engine import hardware
from curverl.engine.adapters import load_adapter, new_adapter
from curverl.engine.engine import Engine
from curverl.engine.fingerprint import check_base
from curverl.engine.loading import load_model, load_tokenizer
from curverl.engine.network import Network
from curverl.engine.rollouts import Decoding
from curverl.engine.team import joined
from curverl.errors import UserError
from curverl.evaluation.exam import Exam, load_benchmarks, weights_of
from curverl.evaluation.examiner import Examiner
from curverl.grading.graders import Grader
from curverl.problems.dataset import Dataset, warn_of_overlap
from curverl.problems.prompts import fit_prompts
from curverl.runs.run import Run
from curverl.training import drawing
from curverl.training.checkpoints import Checkpoints
from curverl.training.config import TrainConfig, eval_config
from curverl.training.evaluations import Evaluations, shelve_outdated
from curverl.training.groups import Collector
from curverl.training.optimiser import Optimiser
from curverl.training.policy import Policy
from curverl.training.resume import find_step, fingerprints_of, with_stored_choices
from curverl.training.trackers import Trackers
from curverl.training.trainer import Trainer
from curverl.weighting.estimator import Estimator
from curverl.weighting.selection import Drawing, Selector

log = logging.getLogger(__name__)


@contextmanager
def assembled(config: TrainConfig, data: Dataset, estimator: Estimator) -> Iterator[Trainer]:
    run = Run(Path(config.out))
    benchmarks = load_benchmarks(config.eval, config.grader, "--eval-")
    warn_of_overlap(data, *benchmarks.values())
    device = hardware.choose_device(config.device)
    start = weights_of(config.model)
    tokenizer, context = load_tokenizer(start, config.trust_remote_code)
    with joined(device) as team, Grader(config) as grader, team.leading(lambda: run.claimed("run")):
        config = team.lead(lambda: with_stored_choices(config, run, device.type))
        prompts, new_tokens = fit_prompts(
            data, config, tokenizer, context, config.max_prompt_tokens, config.max_new_tokens
        )
        if len(prompts) < config.prompts:
            raise UserError(
                f"{config.data} has {len(prompts)} usable problems, fewer than a step's {config.prompts}; "
                f"give --prompts {len(prompts)} or less"
            )
        precision = team.lead(lambda: hardware.choose_precision(config.precision, device))
        config = config.model_copy(update={"max_new_tokens": new_tokens, "precision": precision})
        exam = Exam.prepare(eval_config(config), benchmarks, tokenizer, context) if benchmarks else None
        ease = drawing.ease(config, prompts)
        fingerprints = fingerprints_of(config, data, grader)
        step = team.lead(lambda: find_step(config, run, data, fingerprints))

        # Loaded first, so that the budgets count it.
        frozen = _frozen_start(config, start, device) if config.kl and not config.lora_rank else None
        model = _policy_model(config, start, str(run.at("checkpoints", step)) if step else None, device)
        engine = Engine(model, tokenizer, precision, config.sample_budget, config.train_budget)
        engine.check([prompt.tokens for prompt in prompts], new_tokens)
        config = config.model_copy(
            update={
                "device": config.device if ":" in config.device else device.type,
                "sample_budget": engine.sample_budget,
                "train_budget": engine.train_budget,
            }
        )
        kernel = team.lead(lambda: drawing.stored_kernel(config, run, step, engine, prompts))
        run_id = team.lead(lambda: _begin(config, run, step, data, fingerprints, len(data.problems) - len(prompts)))

        how = Drawing(config.prompt_sampling, config.prompt_floor, config.curriculum_steps, ease, kernel)
        selector = Selector(estimator, len(prompts), config.rollouts, config.seed, how)
        examiner = Examiner(engine, grader, Decoding.of(config), config.response_prefix)
        collector = Collector(config, prompts, selector, examiner, team)
        optimiser = Optimiser(model, config, team)
        checkpoints = Checkpoints(config, run, engine, optimiser, team, start, step)
        with closing(Trackers(config, step + 1, run_id, team.leads)) as trackers:
            evaluations = (
                Evaluations(exam, config.eval.every, run, start, engine, grader, team, trackers) if exam else None
            )
            yield Trainer(
                config,
                run,
                team,
                selector,
                collector,
                Policy(config, engine, team, frozen),
                optimiser,
                checkpoints,
                evaluations,
                trackers,
                step,
            )


def _policy_model(config: TrainConfig, start: str, checkpoint: str | None, device: torch.device) -> Any:
    if not config.lora_rank:
        return load_model(checkpoint or start, torch.float32, device, config.trust_remote_code).requires_grad_()
    base = load_model(start, hardware.DTYPES[config.precision], device, config.trust_remote_code)
    if checkpoint:
        check_base(checkpoint, [start])
        return load_adapter(base, checkpoint)
    return new_adapter(base, start, config.lora_rank, config.lora_alpha or 2 * config.lora_rank, config.seed)


def _frozen_start(config: TrainConfig, start: str, device: torch.device) -> Network:
    dtype = hardware.DTYPES[config.precision]
    return Network(load_model(start, dtype, device, config.trust_remote_code).requires_grad_(False), dtype)


def _begin(config: TrainConfig, run: Run, step: int, data: Dataset, fingerprints: dict[str, str], dropped: int) -> str:
    """Make the folder that of this step and these settings, and return the run's id."""
    stored = run.config() and (run.settings(TrainConfig), run.fact("fingerprints"), run.manifest().get("data"))
    if not run.has_begun and stored != (config, fingerprints, data.fingerprint()):
        files.remove(run.path / "before")
    run_id = str(run.manifest().get("id") or uuid.uuid4().hex[:12])
    run.note(id=run_id, data=data.fingerprint(), fingerprints=fingerprints, dropped_prompts=dropped)
    run.write_config(config)
    run.rewind(step)
    shelve_outdated(run, step, config.steps)
    log.info(
        "%s %s with %s on %d problems (%s, %s)",
        f"Resuming at step {step}:" if step else "Training",
        config.model,
        config.rule,
        len(data.problems) - dropped,
        config.device,
        config.precision,
    )
    return run_id
