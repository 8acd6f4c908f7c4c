"""Putting a trainer together, with every check made before the first step. Each part gets its own settings."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from curverl.advantages.estimator import Estimator
from curverl.distributed import World, init_world
from curverl.errors import UserError
from curverl.evaluation.evaluator import Evaluator
from curverl.grading.registry import answer_format
from curverl.learner.learner import Learner
from curverl.learner.loss import ImportanceWeighted, Loss, PolicyGradient
from curverl.learner.optimiser import Optimiser
from curverl.learner.passes import Passes
from curverl.learner.settings import OptimiserSettings
from curverl.models import fusion, hardware
from curverl.models.limits import check_prompts
from curverl.models.loading import load_tokenizer
from curverl.models.network import Network
from curverl.models.policy import frozen_network, trainable_network
from curverl.models.settings import LoraSettings, ModelSettings
from curverl.rollouts.engine import RolloutEngine, SamplingParams
from curverl.rollouts.groups import Collector
from curverl.rollouts.local.engine import LocalEngine
from curverl.rollouts.settings import GroupSettings, ServerSettings
from curverl.runs.run import Run, weights_of
from curverl.tasks.task import Task
from curverl.tasks.tokenizing import fit_prompts
from curverl.training import prompt_features, resume, seeding
from curverl.training.checkpoints import Checkpoints
from curverl.training.curriculum import Curriculum
from curverl.training.memory import Memory
from curverl.training.metrics import step_row, why_no_gradient
from curverl.training.recorder import Recorder
from curverl.training.replay import ReplayStore
from curverl.training.self_imitation import SelfImitation
from curverl.training.settings import (
    CheckpointSettings,
    CurriculumSettings,
    ReplaySettings,
    StepSettings,
    TrainConfig,
    eval_config,
)
from curverl.training.signals import Signals
from curverl.training.trackers import Trackers
from curverl.training.trainer import Trainer
from curverl.training.validation import Validation


@contextmanager
def assembled(
    config: TrainConfig,
    task: Task,
    estimator: Estimator,
    benchmarks: Mapping[str, Task] | None = None,
    loss: Loss | None = None,
    make_engine: Callable[[Network, int], RolloutEngine] | None = None,
) -> Iterator[Trainer]:
    """A trainer that holds the run folder. `make_engine` takes the policy and the budget for sampling."""
    run, start, device = Run(Path(config.out)), weights_of(config.model), hardware.choose_device(config.device)
    loss = loss or PolicyGradient(config.kl, config.entropy_bonus)
    if config.rollout_server:
        loss = ImportanceWeighted(loss)
    tokenizer, context = load_tokenizer(start, config.trust_remote_code)
    fingerprints = resume.fingerprints_of(config, task)
    with init_world(device) as world, world.entered_on_main(lambda: run.claimed("run")), ExitStack() as opened:
        config = world.on_main(lambda: resume.with_stored_choices(config, run, device))
        prompts, new_tokens = fit_prompts(task, tokenizer, context, config.max_prompt_tokens, config.max_new_tokens)
        tasks, sizes = config.task_settings(), Counter(prompt.problem.task for prompt in prompts)
        for own in (own for own in tasks if not sizes[own.name]):
            raise UserError(f"every prompt of the task {own.name} is too long; raise --max-prompt-tokens")
        if len(prompts) < config.prompts:
            raise UserError(
                f"{task.source} has {len(prompts)} usable problems, fewer than a step's {config.prompts}; "
                f"give --prompts {len(prompts)} or less"
            )
        precision = world.on_main(lambda: hardware.choose_precision(config.precision, device))
        config = config.model_copy(update={"max_new_tokens": new_tokens, "precision": precision})
        evaluator = Evaluator.prepare(eval_config(config), benchmarks, tokenizer, context) if benchmarks else None
        drawing, model, lora = config.part(CurriculumSettings), config.part(ModelSettings), config.part(LoraSettings)
        ease = prompt_features.ease(drawing, task.source, prompts)
        step = world.on_main(lambda: resume.find_step(config, run, task, fingerprints))

        longest_prompt = max(len(prompt.tokens) for prompt in prompts)
        memory = Memory(config, start, device, world, longest_prompt)
        reference = frozen_network(start, model, tokenizer) if loss.needs_reference and not lora.lora_rank else None
        checkpoint = str(run.at("checkpoints", step)) if step else None
        network = trainable_network(start, checkpoint, model, lora, tokenizer, config.seed)
        check_prompts([prompt.tokens for prompt in prompts], new_tokens, network)
        if evaluator:
            evaluator.check_prompts(network)
        group_tokens = sum(len(prompt.tokens) for prompt in prompts) // len(prompts) + config.rollouts * new_tokens
        tokens = config.steps * config.prompts * group_tokens
        fusion.choose(network, config.compile, tokens + (evaluator.most_tokens if evaluator else 0), tokens)
        sample_budget, train_budget = memory.budgets(network)
        if config.rollout_server and not make_engine:
            longest = max(longest_prompt + new_tokens, evaluator.longest if evaluator else 0)
            engine = opened.enter_context(_server_engine(config.part(ServerSettings), run, network, world, longest))
        else:
            engine = (make_engine or LocalEngine)(network, sample_budget)
        passes = Passes(network, train_budget)
        if reference:
            reference.is_fused = network.is_fused
        chosen = {"sample_budget": sample_budget, "train_budget": train_budget}
        config = config.model_copy(update=chosen | {"device": config.device if ":" in config.device else device.type})
        kernel = world.on_main(
            lambda: prompt_features.stored_kernel(drawing, run, step, network, prompts, config.seed, model)
        )
        grouping, params = config.part(GroupSettings), SamplingParams.of(config)
        mixture = [(sizes[own.name], own.weight) for own in tasks]
        store = ReplayStore(config.replay_successes) if config.replay else None
        if config.replay and not step:
            seeder = seeding.Seeder(task, prompts, network, params)
            store = world.on_main(lambda: seeder.seeded(config.part(ReplaySettings)))
            if not (store or config.replay_batch or config.refill or config.prompt_sampling or config.curriculum_steps):
                seeding.warn_if_unused(mixture, config.prompts, config.steps)
        imitation = None
        if store is not None and config.replay_batch:
            imitation = SelfImitation(store, prompts, config.replay_batch, config.seed)
        run_id = world.on_main(lambda: resume.begin(config, run, step, task, fingerprints, len(prompts), device))

        optimiser = Optimiser(network.policy, config.part(OptimiserSettings), config.steps, world)
        checkpoints = Checkpoints(
            config.part(CheckpointSettings), model, run, network, optimiser, world, start, step, store
        )
        sampling, recall = partial(memory.sampling, network, optimiser), None if store is None else store.recall
        on_failure = {own.name: own.grader_failures for own in tasks}
        counted_length = new_tokens if config.loss_norm == "constant" else None
        formats = {own.name: answer_format(own) for own in tasks}
        why_idle = partial(why_no_gradient, max_new_tokens=new_tokens, formats=formats)
        names = config.tracker if world.is_main else ()
        with closing(Trackers(names, run.path, config.flat(), step + 1, run_id)) as trackers:
            yield Trainer(
                config.part(StepSettings),
                Curriculum(drawing, mixture, config.rollouts, config.seed, estimator.weights_at, ease, kernel),
                engine,
                Collector(
                    grouping, engine, task, prompts, params, config.seed, world, config.steps, on_failure, recall
                ),
                estimator,
                Learner(passes, loss, config.temperature, world, counted_length, reference),
                optimiser,
                partial(step_row, rollouts=config.rollouts, formats=formats),
                Recorder(checkpoints, trackers, step, config.steps, why_idle),
                Validation(evaluator, config.eval.every, run, start, tokenizer, engine, sampling, world, trackers),
                Signals(world),
                sampling,
                store,
                imitation,
                overlaps=bool(config.rollout_server) and not (kernel or imitation),
            )


def _server_engine(
    settings: ServerSettings, run: Run, network: Network, world: World, longest: int
) -> AbstractContextManager[RolloutEngine]:
    from curverl.rollouts.server.engine import ServerEngine

    folder = Path(settings.rollout_folder or run.path / "server").expanduser().resolve()
    return closing(ServerEngine(network, str(settings.rollout_server), folder, world, longest))
