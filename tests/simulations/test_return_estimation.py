"""The benchmarks' estimate of a policy's return agrees with the closed form, and varies less than a payoff."""

import numpy as np
import pytest
from pytest import approx

from baseline_policies import play_episode
from return_estimation import ReferencePolicy
from stratagem.agent import Mission
from stratagem.simulations.controllers import FixedPlanController
from tests.support.policy_missions import MACHINE

pytestmark = pytest.mark.slow

DISCOUNT = 0.9
MISSION = Mission.parse(MACHINE | {"discount": DISCOUNT})
REPAIR = {"repair": "true"}


@pytest.fixture(scope="module")
def reference():
    return ReferencePolicy.train(MISSION)


@pytest.mark.parametrize(
    ("steps", "expected_rewards"),
    [([{}] * 4, [2.1, 1.47, 1.029, 0.7203]), ([REPAIR] * 4, [1, 1, 1, 1]), ([{}, {}, REPAIR, {}], [2.1, 1.47, 1, 2.1])],
)
def test_mean_estimate_is_the_value_of_a_fixed_plan(reference, steps, expected_rewards):
    episodes = [play_episode(MISSION, FixedPlanController(steps), 0, index) for index in range(60)]
    estimates = [reference.estimate_return(episode.reports, index) for index, episode in enumerate(episodes)]
    stderr = np.std(estimates) / len(estimates) ** 0.5
    assert np.mean(estimates) == approx(DISCOUNT ** np.arange(4) @ expected_rewards, abs=4 * stderr)


def test_estimates_vary_less_than_payoffs(reference):
    episodes = [play_episode(MISSION, FixedPlanController([{}, {}, REPAIR, {}]), 0, index) for index in range(30)]
    estimates = [reference.estimate_return(episode.reports, index) for index, episode in enumerate(episodes)]
    assert np.std(estimates) < 0.5 * np.std([episode.payoff for episode in episodes])
