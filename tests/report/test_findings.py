import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest

import curverl
from curverl.advantages.summary import summarise
from curverl.grading.futures import finished
from curverl.grading.grader import Verdict
from curverl.models.network import Network
from curverl.models.policy import frozen_policy
from curverl.models.settings import ModelSettings
from curverl.report.findings import findings, findings_text
from curverl.report.paired import movements
from curverl.report.sources import Trained, read_sources
from curverl.rollouts.local.engine import LocalEngine
from tests.helpers import ALPHABET, ROOT, flags, metrics, read_lines, write_lines
from tests.support.assembling import trainer_for

pytestmark = pytest.mark.usefixtures("no_report")


class Judge:
    """A grader in this process."""

    name, fingerprint, reads = "toy", "toy", ()

    def __init__(self, verdict):
        self.verdict = verdict

    def submit(self, submission):
        return finished(self.verdict(submission))

    def close(self):
        pass


def one_of(letters):
    return Judge(lambda own: Verdict(float(own.completion[:1] in letters)))


LOW_DIGIT = one_of(set("0123456"))


@pytest.fixture
def healthy(recipe):
    """A response is one token, and the model learns slowly."""
    return recipe | {"stop": list(ALPHABET), "lr": 1e-3, "steps": 6, "prompts": 8}


def found_in(folder):
    return {finding.name: finding for finding in findings(read_sources([folder]).runs[0])}


def run_of(rows, changes=(), **config):
    return Trained(label="run", path=ROOT, config=config, metrics=rows, changes=list(changes))


def found_after(settings, grader=LOW_DIGIT, **parts):
    with trainer_for(settings, grader=grader, **parts) as trainer:
        trainer.train()
    return found_in(trainer.recorder.checkpoints.run.path)


@pytest.mark.parametrize(("steps", "prompts"), [(1, 2), (3, 4), (9, 8)])
def test_a_healthy_run_has_none(healthy, steps, prompts):
    assert found_after(healthy | {"steps": steps, "prompts": prompts}) == {}


def test_noise_raises_none():
    rng, raised = np.random.default_rng(0), []
    for _ in range(200):
        prompts, estimator, rows = rng.choice([4, 8, 16]), curverl.Estimator("grpo"), []
        for step in range(1, rng.integers(2, 14)):
            rewards = rng.random((prompts, 8)) < rng.beta(0.4, 0.8, (prompts, 1))
            row = {"step": step, "groups": int(prompts), "reward": rewards.mean(), "shaping/format": rng.random()}
            row |= {key: (rng.random(prompts) < 0.04).mean() for key in ("truncated", "unanswered")}
            row |= {"entropy": rng.lognormal(0, 0.3), "logprob_gap": 0.03 * rng.lognormal(0, 0.3)}
            rows.append(row | summarise(estimator.preview(rewards.astype(float))))
        raised += findings(run_of(rows, shaping=["format=0.1"], precision="bf16"))
    assert len(raised) <= 2


def test_train_ends_with_truncation_before_the_scores(recipe, cli):
    out = cli("train", *flags(recipe | {"lr": 0, "eval_data": "arithmetic-test", "eval_limit": 2})).out
    share = np.mean([row["truncated"] for row in metrics(recipe["out"])])
    assert out.startswith("Findings:\n")
    assert f"\n- Many responses are truncated. {share:.0%} of those in steps 1 to 4 reached" in out
    assert out.index("Raise --max-new-tokens") < out.rindex("pass@1")
    assert list(found_in(ROOT / recipe["out"])) == ["truncation"]


def test_missing_answers_are_found_from_the_metric_or_else_the_votes(healthy):
    run = curverl.train(healthy, grader="math", steps=2, eval={"data": "arithmetic-test", "limit": 8, "samples": 2})
    assert "100% of those in steps 1 to 2" in found_in(run)["missing-answers"].evidence
    write_lines(run / "metrics.jsonl", [{k: v for k, v in row.items() if k != "unanswered"} for row in metrics(run)])
    assert "100% of those in the last evaluation" in found_in(run)["missing-answers"].evidence


@pytest.mark.parametrize(("reward", "advice"), [(0.01, "too hard"), (1.0, "too easy"), (0.5, "same partial reward")])
def test_few_gradients_come_with_their_cause(healthy, reward, advice):
    found = found_after(healthy | {"steps": 2}, Judge(lambda _: Verdict(reward)))
    assert (list(found), advice in found["few-gradients"].advice) == (["few-gradients"], True)


def test_refilled_and_replayed_groups_count_as_gradients(healthy):
    rare = Judge(lambda own: Verdict(float(own.completion == "1")))
    assert list(found_after(healthy | {"rollouts": 2, "lr": 0, "steps": 12}, rare)) == ["few-gradients"]
    run = read_sources([ROOT / healthy["out"]]).runs[0]
    assert findings(replace(run, metrics=[row | {"replayed_groups": 0.4} for row in run.metrics])) == []
    assert findings(replace(run, config=run.config | {"refill": True, "prompts": 1})) == []


def test_a_short_window_gives_weight_0_and_the_advice_cures_it(healthy, tmp_path):
    healthy |= {"window": 1, "prompts": 2, "rollouts": 16, "steps": 10}
    found = found_after(healthy)
    assert (list(found), "reference=kde" in found["weight-0"].advice) == (["weight-0"], True)
    assert found_after(healthy | {"rule_options": {"reference": "kde"}, "out": tmp_path / "cured"}) == {}


def test_a_collapse_on_one_answer_loses_entropy_pass_at_k_and_problems(healthy, tmp_path):
    golds = {"train": "1" * 8, "test": "1112345678" * 4}
    for name, own in golds.items():
        write_lines(tmp_path / f"{name}.jsonl", [{"problem": f"{name[1]}{n}?", "answer": g} for n, g in enumerate(own)])
    asked = {"data": tmp_path / "test.jsonl", "samples": 32, "temperature": 1, "top_p": 1}
    run = curverl.train(healthy, data=tmp_path / "train.jsonl", grader="exact", lr=0.1, steps=12, eval=asked)
    found = found_in(run)
    assert "--lr" in found["entropy-collapse"].advice
    assert found["narrowing"].claim == "pass@32 fell while pass@1 rose"

    right = [
        {str(row["problem_id"]) for row in read_lines(run / side / "samples.jsonl") if row["reward"] == 1}
        for side in ("before", "after")
    ]
    runs = read_sources([run]).runs
    (movement,) = movements(runs)
    assert movement.counts == {"gained": len(right[1] - right[0]), "lost": len(right[0] - right[1])}
    assert len(movement.shown["lost"]) == 10 < movement.counts["lost"]
    for kind, rewards in ("gained", (0, 1)), ("lost", (1, 0)):
        assert {(m.samples["before"]["reward"], m.samples["after"]["reward"]) for m in movement.shown[kind]} == {
            rewards
        }
    assert sum(len(own.shown["lost"]) for own in movements(runs * 5)) == 20


@pytest.mark.parametrize(
    ("solutions", "warm_lr", "lr", "name", "span", "flag"),
    [
        ("1", 0.1, 1e-6, "narrowing-warm-start", "From step 0 to step 6,", "--warm-start-lr"),
        ("12345678", 0.01, 0.1, "narrowing", "From step 6 to step 14,", "--lr"),
    ],
)
def test_a_fall_of_pass_at_k_is_laid_to_the_part_that_caused_it(
    healthy, tmp_path, solutions, warm_lr, lr, name, span, flag
):
    taught = [{"problem": f"r{n}?", "answer": "1", "worked": solutions[n % len(solutions)]} for n in range(8)]
    unseen = [{"problem": f"e{n}?", "answer": gold} for n, gold in enumerate("1112345678" * 4)]
    run = curverl.train(
        healthy,
        data=write_lines(tmp_path / "train.jsonl", taught),
        grader="exact",
        lr=lr,
        steps=14,
        warm_start="worked",
        warm_start_steps=6,
        warm_start_lr=warm_lr,
        eval={"data": write_lines(tmp_path / "test.jsonl", unseen), "samples": 32, "temperature": 1, "top_p": 1},
    )
    (fall,) = [finding for finding in found_in(run).values() if finding.name.startswith("narrowing")]
    assert fall.name == name
    assert fall.evidence.startswith(span)
    assert f"Lower {flag} " in fall.advice


@pytest.mark.parametrize(("weight", "helps"), [(1, False), (-1, False), (1, True)])
def test_shaping_is_found_only_where_correctness_stays_behind(healthy, weight, helps):
    def verdict(own):
        liked = own.completion[:1] in set("0123456")
        luck = zlib.crc32(f"{own.step} {own.problem} {own.completion}".encode()) % 4 == 0
        term = float(liked if weight > 0 else not liked)
        return Verdict(float(liked if helps else luck), shaping={"format": term}, shaping_sum=weight * term)

    found = found_after(healthy | {"shaping": f"format={weight}", "lr": 5e-3, "steps": 12}, Judge(verdict))
    assert ("shaping-alone" in found) == (not helps)


def test_a_grader_that_raises_is_found(healthy, tmp_path):
    (tmp_path / "mine.py").write_text("def odd(completion, gold):\n    return int(completion) % 2\n")
    run = curverl.train(healthy, grader=f"{tmp_path}/mine.py:odd", steps=3)
    failed = sum(row["grader_failures"] for row in metrics(run))
    assert f"failed on {failed} of the 192 responses" in found_in(run)["grader-failures"].evidence


def test_timeouts_are_found(healthy):
    slow = Judge(lambda own: Verdict(float(own.completion in set("0123")), timed_out=own.completion in set("56789")))
    assert list(found_after(healthy | {"steps": 2}, slow)) == ["grader-timeouts"]


def test_an_engine_with_stale_weights_shows_a_growing_gap(healthy):
    class Stale(LocalEngine):
        def __init__(self, network, budget):
            start = frozen_policy(healthy["model"], ModelSettings.load(model="m", device="cpu", precision="fp32"))
            super().__init__(Network(start, network.tokenizer, network.backend), budget)

        def load_weights(self, network):
            pass

    found = found_after(healthy | {"steps": 8}, make_engine=Stale)
    assert (list(found), "drifting apart" in found["logprob-gap"].claim) == (["logprob-gap"], True)


def test_released_runs_have_findings_and_odd_metrics_do_no_harm(tmp_path):
    run = shutil.copytree(ROOT / "tests/released/v1/full", tmp_path / "full")
    assert list(found_in(run)) == ["truncation"]
    write_lines(
        run / "metrics.jsonl", [row | {"truncated": "?", "groups": None, "entropy": None} for row in metrics(run)]
    )
    assert found_in(run) == {}


def steps_with(count=6, first=1, rollouts=8, **metrics):
    """Rows of healthy steps of 16 groups, but for these metrics."""
    rewards = np.tile(np.arange(rollouts) % 2, (16, 1)).astype(float)
    healthy = {"groups": 16, "reward": 0.5, **summarise(curverl.Estimator("grpo").preview(rewards))}
    return [{"step": step, **healthy, **metrics} for step in range(first, first + count)]


def names_found(run):
    return [finding.name for finding in findings(run)]


def test_a_run_with_no_success_is_told_the_ways_out():
    (finding,) = findings(run_of(steps_with(reward=0.0, useful_groups=0.0)))
    assert "None of the 768 responses of steps 1 to 6" in finding.evidence
    assert all(
        flag in finding.advice for flag in ("--warm-start", "--teacher", "--partial-credit", "--replay-solutions")
    )


EPISODES = {"turns": 3, "tool_calls": 2, "tool_errors": 0.1, "ended_answered": 1}


@pytest.mark.parametrize(
    ("metrics", "config", "found"),
    [
        ({}, {"tools": ["t.py:f"]}, []),
        ({"tool_errors": 1.2}, {}, ["tool-errors"]),
        ({"tool_calls": 0, "tool_errors": 0}, {"tools": ["t.py:f"]}, ["unused-tools"]),
        ({"tool_calls": 0, "tool_errors": 0}, {"environment": "e.py:Game"}, []),
        ({"ended_max_turns": 0.6}, {"max_turns": 3}, ["out-of-turns"]),
        ({"ended_max_turns": 1}, {"max_turns": 1}, []),
        ({"ended_malformed": 0.5}, {}, ["malformed-calls"]),
        ({"useful_groups": 0.0, "teacher_kl": 0.3}, {}, []),
    ],
)
def test_episodes_have_findings_of_their_own(metrics, config, found):
    assert names_found(run_of(steps_with(**EPISODES | metrics), **config)) == found


def test_a_reason_that_a_step_does_not_name_had_no_episode():
    rows = steps_with(29, **EPISODES) + steps_with(1, first=30, **EPISODES, ended_max_turns=0.9)
    assert names_found(run_of(rows)) == []


def test_what_a_change_has_mended_is_no_finding():
    rows = steps_with(10, truncated=0.9) + steps_with(1, first=11, rollouts=4, truncated=0.0)
    assert names_found(run_of(rows)) == ["truncation"]
    assert names_found(run_of(rows, changes=[{"step": 11, "changes": {}}])) == []


def test_the_findings_lead_with_the_result():
    warm_start = [{"step": 1, "warm_start": True, "loss": 2.0}]
    rows = warm_start + steps_with(3, first=2, reward=0.25) + steps_with(3, first=5, reward=0.75)
    lines = findings_text(run_of(rows)).splitlines()
    assert lines[1] == "- The mean reward in training was 0.250 in steps 2 to 3, and 0.750 in steps 6 to 7."
    assert "found none" in lines[-1]
