"""The example missions that ship with Stratagem."""

from statistics import fmean

import pytest

from baseline_policies import HEURISTIC_POLICIES, simulate_payoff
from stratagem.agent import Settings
from stratagem.simulations import example, simulate
from stratagem.simulations.episodes import create_episode_world, run_episode
from tests.support.environment import PROJECT_ROOT

pytestmark = pytest.mark.parametrize("name", HEURISTIC_POLICIES)


def test_example_has_under_80_lines(name):
    assert len((PROJECT_ROOT / f"simulations/missions/{name}.yaml").read_text().splitlines()) < 80


def test_heuristic_baseline_is_feasible(agent, name):
    mission = example(name)
    for episode_index in range(10):
        world = create_episode_world(mission, 0, episode_index)
        reports = run_episode(world, HEURISTIC_POLICIES[name](mission), mission)
        steps = [report.done for report in reports if report.done is not None]
        assert agent.evaluate(mission, steps, Settings(seconds=0.001)).violated == []


@pytest.mark.slow
def test_served_agent_achieves_most_of_the_heuristic_gain(client, name):
    """Separating the agent from the heuristic takes hundreds of episodes, which is the benchmark's job."""
    mission = example(name)
    episode_count = 5 if name == "rollout" else 2
    (idle,) = simulate(client, mission, episode_count, settings=Settings(evaluations=300), against=["idle"]).against
    heuristic_mean = fmean(
        simulate_payoff(mission, HEURISTIC_POLICIES[name](mission), 0, index) for index in range(episode_count)
    )
    assert idle.lead > 0.6 * (heuristic_mean - idle.mean) > 0
