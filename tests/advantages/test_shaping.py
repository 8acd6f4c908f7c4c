import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curverl import Estimator

RULES = [{"rule": name} for name in ("curverl", "curverl-plus", "grpo", "maxrl", "rloo")]
RULES += [{"rule": "passk", "k": 2}, {"reference": "kde"}]


def warmed(**options):
    estimator = Estimator(**options)
    estimator.step(np.arange(4) < np.array([1, 1, 2, 3, 3])[:, None])
    return estimator


@pytest.mark.parametrize("options", RULES, ids=str)
@given(seed=st.integers(0, 10**6))
def test_shaping_ranks_rollouts_under_the_weights_of_correctness_alone(options, seed):
    random = np.random.default_rng(seed)
    rewards, shaping = np.arange(4) < random.permutation(5)[:, None], random.normal(0, 5, (5, 4))
    shaped, plain = warmed(**options), warmed(**options)
    alone, total = plain.preview(rewards), rewards + shaping
    by_passes = dict(zip(rewards.sum(1), alone.weights, strict=True))
    weights = np.array([by_passes[min(max(passes, 1), 3)] for passes in rewards.sum(1)])[:, None]
    push = alone.advantages * (alone.rates == 0)[:, None]
    expected = weights * (total - total.mean(1, keepdims=True)) + push
    np.testing.assert_allclose(shaped.step(rewards, shaping=shaping), expected, atol=1e-9)
    plain.step(rewards)
    assert shaped.state_dict() == plain.state_dict()


def test_at_a_cold_start_a_group_with_no_success_has_the_weight_one():
    assert Estimator().step([[0, 0]], shaping=[[0.5, 0]]).tolist() == [[0.25, -0.25]]


def test_stand_ins_are_no_part_of_a_first_steps_reference():
    rewards, shaping = [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]], [[1, 0, 0, 0]] * 3
    assert Estimator().preview(rewards, shaping=shaping).weights.tolist() == [1, 1, 0.5]


def test_equal_partial_rewards_do_not_blow_up_under_grpo():
    assert np.abs(Estimator("grpo").step([[0.5, 0.5]], shaping=[[1, 0]])).max() < 1


def test_masked_rows_and_constant_shaping_change_nothing():
    rewards, groups, mask = [1, 0, 0, 0, 0, 0], [*"aaabbb"], [True, True, False, True, True, True]
    shaped = Estimator("maxrl").step(rewards, groups, mask=mask, shaping=[0.1, 0.1, np.nan, 0.1, 0.1, 0.1])
    assert shaped.tolist() == Estimator("maxrl").step(rewards, groups, mask=mask).tolist()


@pytest.mark.parametrize("shaping", [[[1]], [[np.inf, 0]]])
def test_shaping_of_another_shape_or_not_finite_is_refused(shaping):
    with pytest.raises(ValueError, match="shaping must hold a finite number"):
        Estimator().step([[1, 0]], shaping=shaping)
