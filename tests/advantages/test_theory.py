import itertools
import math

import numpy as np
import pytest
from scipy.stats import beta

from curverl import Estimator, Rule, theory

RATES = np.linspace(0.05, 0.95, 7)
POINTWISE = [
    ("reinforce", {}),
    ("rloo", {}),
    ("grpo", {}),
    ("maxrl", {}),
    ("passk", {"k": 3}),
    ("entropic", {"eta": 1.5}),
    (lambda p: p**-1.5, {}),
]


def expected_gradient(estimator, rollouts=5, beside=()):
    """Summed over every outcome of a softmax over three actions, of which the first is right."""
    policy = np.array([0.2, 0.5, 0.3])
    total = np.zeros(3)
    for actions in map(np.array, itertools.product(range(3), repeat=rollouts)):
        advantages = estimator.preview([actions == 0, *beside]).advantages[0]
        total += policy[actions].prod() * (advantages @ (np.eye(3)[actions] - policy)) / rollouts
    return total, policy[0], policy[0] * (np.eye(3)[0] - policy)


@pytest.mark.parametrize(("rule", "options"), POINTWISE)
def test_the_expected_gradient_is_the_effective_weight_times_the_gradient_of_p(rule, options):
    gradient, p, slope = expected_gradient(Estimator(rule, **options))
    assert gradient == pytest.approx(theory.effective_weight(rule, p, 5, **options) * slope)


@pytest.mark.parametrize("rule", ["curverl", "curverl-plus"])
def test_so_it_is_under_a_window_that_one_step_hardly_moves(rule):
    estimator = Estimator(rule)
    estimator.step(np.arange(5) < np.tile([1, 1, 2, 3, 4], 2000)[:, None])
    gradient, p, slope = expected_gradient(estimator, beside=[[1, 0, 0, 0, 0]])
    assert gradient == pytest.approx(theory.effective_weight(estimator, p, 5) * slope, rel=2e-3)


def test_effective_weights_have_their_closed_forms():
    assert theory.effective_weight("reinforce", RATES, 8) == pytest.approx(7 / 8)
    assert theory.effective_weight("maxrl", RATES, 8) == pytest.approx((1 - (1 - RATES) ** 7) / RATES, rel=1e-4)
    assert theory.effective_weight("passk", RATES, 8, k=3) == pytest.approx(3 * (1 - RATES) ** 2)


@pytest.mark.parametrize(
    ("rule", "prior"),
    [
        ("reinforce", lambda p: np.exp(p - 1)),
        ("grpo", lambda p: np.exp(2 * np.arcsin(np.sqrt(p)) - np.pi)),
        ("maxrl", lambda p: p),
    ],
)
def test_theorem_one_round_trips(rule, prior):
    assert theory.implied_prior(rule, [0, *RATES, 1]) == pytest.approx(prior(np.array([0, *RATES, 1])))
    assert theory.weight(Rule.from_prior(prior), RATES) == pytest.approx(theory.weight(rule, RATES))


def test_utilities_give_the_known_rules():
    assert theory.weight(Rule.from_utility(math.log), RATES) == pytest.approx(theory.weight("maxrl", RATES))
    arcsine = Rule.from_utility(lambda p: 2 * math.asin(math.sqrt(p)))
    assert theory.weight(arcsine, RATES) == pytest.approx(theory.weight("grpo", RATES))


def test_the_entropic_rule_is_its_utilitys_slope_and_reaches_both_limits():
    utility = Rule.from_utility(lambda p: math.log1p(p * math.expm1(1.5)) / 1.5)
    assert theory.weight("entropic", RATES, eta=1.5) == pytest.approx(theory.weight(utility, RATES))
    assert theory.weight("entropic", RATES, eta=1e-12) == pytest.approx(1)
    assert 5000 * theory.weight("entropic", RATES, eta=5000) == pytest.approx(1 / RATES)


def test_a_functional_is_differentiated_for_each_prompt():
    rewards = np.arange(8) < np.array([[0], [2], [6]])
    rule = Rule.from_functional(lambda rates: rates.mean() - rates.var())
    assert Estimator(rule).preview(rewards).weights[1:] == pytest.approx(1 - 2 * (np.array([0.25, 0.75]) - 1 / 3))


def test_only_curverl_is_invariant_to_calibration():
    reference, moved, slope = beta(2, 3), RATES**2, 2 * RATES  # G(p) = p^2
    before, after = Rule.from_prior(reference.cdf), Rule.from_prior(lambda q: reference.cdf(np.sqrt(q)))
    assert theory.weight(after, moved) * slope == pytest.approx(theory.weight(before, RATES))
    # Under a power, MaxRL only changes scale, so take a G that is none.
    moved, slope = np.expm1(3 * RATES) / np.expm1(3), 3 * np.exp(3 * RATES) / np.expm1(3)
    for rule in "grpo", "maxrl":
        ratio = theory.weight(rule, moved) * slope / theory.weight(rule, RATES)
        assert ratio.max() / ratio.min() > 1.5


def test_the_prompt_distribution_and_its_size():
    assert theory.prompt_distribution([1, 3], base=[3, 1]) == pytest.approx([0.5, 0.5])
    assert theory.effective_sample_size([1, 1, 0, 0]) == pytest.approx(2)
    assert theory.weight_collapse([2, 2, 2]) == pytest.approx(1)
    with pytest.raises(ValueError, match="not pointwise"):
        theory.implied_prior("curverl", RATES)
