import json

import numpy as np
import pytest

from curverl import Estimator
from curverl.training.evidence import Evidence
from curverl.training.kernel import Kernel
from tests.support.curricula import Drawing

RATES = np.repeat([0.0, 0.2, 0.6, 1.0], 25)


def clusters(count=100):
    return Kernel.of_embeddings(
        np.repeat(np.eye(4), count // 4, 0) + np.random.default_rng(0).normal(0, 0.02, (count, 4)), 0
    )


def play(curriculum, steps, first=0):
    for step in range(first, first + steps):
        prompts = curriculum.draw(20)
        yield (prompts, curriculum.advance(prompts, np.random.default_rng(step).random((20, 8)) < RATES[prompts, None]))


def test_each_epoch_holds_every_prompt_once():
    curriculum = Drawing(Estimator(), 10)
    first, second = np.concatenate([curriculum.draw(4) for _ in range(5)]).reshape(2, 10)
    assert sorted(first) == sorted(second) == list(range(10))
    assert first.tolist() != second.tolist()


def test_prompt_sampling_spends_rollouts_on_gradients_and_keeps_the_expected_weights():
    def outcome(drawing):
        steps = list(play(Drawing(Estimator("maxrl"), 100, **drawing), 600))[100:]
        kinds, weights = (np.concatenate([p for p, _ in steps]) // 25, np.concatenate([v.weights for _, v in steps]))
        return np.bincount(kinds) / len(kinds), np.bincount(kinds, weights) / len(kinds)

    (_, even_weights), (shares, weights) = outcome({}), outcome({"prompt_sampling": True})
    assert shares[1] + shares[2] > 0.7
    assert shares.min() >= 0.04  # the floor
    assert weights == pytest.approx(even_weights, rel=0.06)


def test_under_prompt_sampling_the_window_still_describes_all_prompts():
    def mean_rate(drawing):
        estimator = Estimator(window=300)
        list(play(Drawing(estimator, 100, **drawing), 400))
        return np.concatenate(estimator.state_dict()["memory"]).mean()

    assert mean_rate({"prompt_sampling": True}) == pytest.approx(mean_rate({}), abs=0.02)


@pytest.mark.parametrize("ease", [None, RATES])
def test_a_curriculum_goes_from_easy_to_all(ease):
    drawn = [RATES[p].mean() for p, _ in play(Drawing(Estimator(), 100, curriculum_steps=60, ease=ease), 80)]
    assert np.mean(drawn[10:20]) > 0.75
    assert np.mean(drawn[60:]) == pytest.approx(RATES.mean(), abs=0.03)


def test_the_kernel_pools_as_its_matrix_would():
    kernel, values = clusters(), np.arange(100.0)
    shares = np.zeros((100, kernel.anchors_PK.max() + 1))
    np.put_along_axis(shares, kernel.anchors_PK, kernel.shares_PK, 1)
    assert kernel.pool(values) == pytest.approx(shares @ shares.T @ values)


def test_the_kernel_gives_unseen_prompts_their_neighbours_rate():
    evidence, seen = Evidence(100, clusters()), np.arange(0, 100, 2)
    evidence.record(seen, Estimator().preview(np.arange(10) < 10 * RATES[seen, None]))
    assert np.abs(evidence.rates() - RATES)[1::2].mean() < 0.06


@pytest.mark.parametrize("drawing", [{}, {"prompt_sampling": True, "kernel": clusters()}, {"curriculum_steps": 9}])
def test_saved_state_goes_on_exactly(drawing):
    one, other = (Drawing(Estimator(), 100, **drawing) for _ in range(2))
    list(play(one, 6))
    other.curriculum.load_state_dict(json.loads(json.dumps(one.curriculum.state_dict())))
    other.estimator.load_state_dict(one.estimator.state_dict())
    for (prompts, preview), (again, repeated) in zip(play(one, 6, 6), play(other, 6, 6), strict=True):
        assert np.array_equal(prompts, again)
        assert np.array_equal(preview.advantages, repeated.advantages)


@pytest.mark.parametrize("drawing", [{}, {"prompt_sampling": True}, {"curriculum_steps": 50, "ease": RATES}])
def test_tasks_are_drawn_by_their_weights_whatever_their_sizes(drawing):
    drawn = np.concatenate([p for p, _ in play(Drawing(Estimator(), [(30, 3), (70, 1)], **drawing), 40)])
    assert (drawn < 30).mean() == pytest.approx(0.75, abs=0.04 if drawing else 0)
    assert drawing or sorted(drawn[drawn >= 30][:70]) == list(range(30, 100))
