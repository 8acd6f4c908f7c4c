import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.estimator import PlainCurveRL
from curverl import Estimator, Rule
from tests.helpers import read_lines, shared

RULES = [
    ("curverl", {}), ("curverl", {"reference": "kde"}), ("curverl", {"reference": "streaming"}),
    ("curverl", {"distortion": "cvar", "alpha": 0.3}), ("curverl", {"distortion": "power", "alpha": -0.5}),
    ("curverl-plus", {"push": 0}), ("grpo", {}), ("maxrl", {}), ("reinforce", {}), ("rloo", {}),
    ("passk", {"k": 1}), ("entropic", {"eta": 3000}),
]  # fmt: skip
rows = st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 0, 1, 1, 0.25, 0.5])), min_size=1, max_size=40)


def of_counts(*passes, rollouts=8):
    return (np.arange(rollouts) < np.array(passes)[:, None]).astype(float)


@pytest.mark.parametrize("through_json", [False, True])
def test_matches_the_reference_code(through_json):
    for case in read_lines(shared("cases/advantages.jsonl")):
        estimator = Estimator(case["rule"], case.get("window", 10))
        for step in case["steps"]:
            if through_json:
                state, estimator = (json.dumps(estimator.state_dict()), Estimator(case["rule"], case.get("window", 10)))
                estimator.load_state_dict(json.loads(state))
            assert estimator.step(step["rewards"], step["groups"]) == pytest.approx(step["advantages"], abs=1e-5)


def test_weights_come_from_the_window_before_the_step():
    estimator = Estimator(window=1)
    assert estimator.preview(of_counts(1, 1, 4, 0)).weights == pytest.approx([1, 1, 1 / 3, 0])
    estimator.step(of_counts(2, 4, 4, 8))
    assert estimator.preview(of_counts(1, 2, 4, 6)).weights == pytest.approx([0, 1, 2 / 3, 0])
    estimator.step(of_counts(0, 8))  # ages the window
    assert estimator.preview(of_counts(6)).weights == pytest.approx([1])


@given(st.lists(rows, min_size=1, max_size=4), st.integers(0, 3))
def test_equals_a_plain_loop_over_groups(steps, window):
    fast, plain = Estimator(window=window), PlainCurveRL(window)
    for step in steps:
        groups, rewards = zip(*step, strict=True)
        assert fast.step(rewards, groups) == pytest.approx(plain.step(rewards, groups))


@given(st.sampled_from(RULES), st.lists(rows, min_size=1, max_size=3), st.randoms())
def test_order_and_names_do_not_matter_and_groups_sum_to_zero(rule, steps, random):
    one, other = Estimator(rule[0], **rule[1]), Estimator(rule[0], **rule[1])
    for step in steps:
        groups, rewards = map(np.array, zip(*step, strict=True))
        order = random.sample(range(len(step)), len(step))
        advantages = one.step(rewards, groups)
        assert other.step(rewards[order], [("g", -group) for group in groups[order]]) == pytest.approx(
            advantages[order]
        )
        assert np.isfinite(advantages).all()
        assert np.bincount(groups, advantages) == pytest.approx(0, abs=1e-9)
        other.load_state_dict(json.loads(json.dumps(other.state_dict())))


@given(st.sampled_from(RULES), st.sampled_from([2, -0.1, math.nan, math.inf, "a", [1]]))
def test_a_refused_step_leaves_the_state_alone(rule, bad):
    estimator = Estimator(rule[0], **rule[1])
    estimator.step(of_counts(1, 3))
    state = estimator.state_dict()
    with pytest.raises(ValueError):
        estimator.step([1, 0, 1, bad], [0, 0, 1, 1])
    assert estimator.state_dict() == state


def test_a_masked_row_counts_nowhere():
    masked = Estimator("rloo").step([1, 0, math.nan, 0], list("aaaa"), mask=[True, True, False, False])
    assert masked.tolist() == [1, -1, 0, 0]


def test_tensors_come_back_as_tensors():
    advantages = Estimator("reinforce").step(torch.tensor([[1, 0], [1, 1]]))
    assert torch.equal(advantages, torch.tensor([[0.5, -0.5], [0, 0]]))


def test_binarize_counts_positive_rewards_as_passes():
    assert Estimator("reinforce", binarize=True).step([[-1, 7]]).tolist() == [[-0.5, 0.5]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": "curvrl"}, "did you mean 'curverl'"),
        ({"rule": "passk"}, "needs the option k"),
        ({"rule": "grpo", "eta": 1}, "takes none"),
        ({"reference": "kdf"}, "'kde'"),
        ({"distortion": "cvar", "alpha": 2}, r"\(0, 1\]"),
        ({"window": -1}, "window"),
    ],
)
def test_bad_arguments_name_the_fix(arguments, message):
    with pytest.raises(ValueError, match=message):
        Estimator(**arguments)


@pytest.mark.parametrize("change", [{"version": 2}, {"window": 3}, {"rule": "grpo"}, {"memory": [[2.0]]}])
def test_foreign_state_is_refused(change):
    with pytest.raises(ValueError, match="state"):
        Estimator().load_state_dict(Estimator().state_dict() | change)


def test_smooth_references_silence_nothing_and_share_the_histograms_scale():
    weights = {}
    for reference in "histogram", "kde", "streaming":
        estimator = Estimator(reference=reference)
        estimator.step(of_counts(*[1, 2, 2, 3, 3, 3, 4, 4, 5] * 200))
        weights[reference] = estimator.preview(of_counts(2, 3, 4, 7)).weights
    assert weights["histogram"][-1] == 0
    for reference in "kde", "streaming":
        assert weights[reference][-1] > 0
        assert weights[reference][:3] == pytest.approx(weights["histogram"][:3], rel=0.2)


def test_streaming_follows_a_shift_sooner_than_the_window():
    def weight_after_shift(reference):
        estimator = Estimator(reference=reference)
        for passes in [2] * 30 + [6] * 2:
            estimator.step(of_counts(*[passes] * 64))
        return estimator.preview(of_counts(6)).weights[0]

    assert weight_after_shift("streaming") > 1.3 * weight_after_shift("kde")


def test_distortions_weigh_by_their_slope():
    rewards = of_counts(1, 2, 3, 4)
    cdf = np.array([0.25, 0.5, 0.75, 1])
    expected = {
        ("identity", None): 0.25 * np.ones(4),
        ("power", 0.5): 0.25 * cdf**-0.5,
        ("cvar", 0.5): [0.5, 0.5, 0, 0],
        (math.log, None): 0.25 / cdf,
    }
    for (distortion, alpha), weights in expected.items():
        assert Estimator(distortion=distortion, alpha=alpha).preview(rewards).weights == pytest.approx(weights)


def test_curverl_plus_is_steeper_and_pushes_only_beside_a_success():
    preview = Estimator("curverl-plus", alpha=-0.5, push=1).preview(of_counts(0, 1, 4, 8))
    assert preview.weights == pytest.approx([0, 1, 2**-1.5, 0])
    assert preview.advantages[[0, 3]].tolist() == [[-1 / 8] * 8, [0] * 8]
    assert not Estimator("curverl-plus").step(of_counts(0, 0, 8)).any()


def test_a_users_rule_loads_from_a_file_and_a_bad_one_is_named(tmp_path):
    (tmp_path / "rules.py").write_text("import math, curverl\nlog = curverl.Rule.from_utility(math.log)\n")
    assert Estimator(f"{tmp_path}/rules.py:log").preview(of_counts(2)).weights == pytest.approx([4])
    with pytest.raises(ValueError, match=r"pass rate 0\.25"):
        Estimator(Rule.from_weight(lambda p: math.nan)).step(of_counts(2))


def test_state_of_version_one_loads():
    estimator = Estimator(window=2)
    estimator.load_state_dict(
        {"version": 1, "rule": "curverl", "reference": "histogram", "window": 2, "memory": [[0.25], [0.5, 0.5]]}
    )
    assert estimator.preview(of_counts(4)).weights == pytest.approx([2 / 3])


def test_rewards_that_miss_one_by_rounding_are_passes():
    assert Estimator().preview([[0.7 + 0.2 + 0.1, 0.2 + 0.4 + 0.3 + 0.1], [1, -1e-17]]).rates.tolist() == [1, 0.5]
