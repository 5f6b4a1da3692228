"""A `World` samples episodes from its mission's distribution, and reveals only what is observable."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Mission, Report, parse_mission
from stratagem.simulations import World, simulate
from stratagem.simulations.episodes import create_episode_world
from tests.support import enumeration_oracle
from tests.support.lookahead_missions import WAITING, build_shelter_mission
from tests.support.random_missions import generate_mission, sample_feasible_plan


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_mean_payoff_matches_enumeration(seed):
    mission = generate_mission(seed)
    steps = sample_feasible_plan(mission, seed) or [{}] * mission["horizon"]
    goals = enumeration_oracle.list_predicates(mission, "goals")
    posterior = enumeration_oracle.ExactPosterior(mission, steps, goals, last_completed_step=mission["horizon"])
    if not posterior.evidence_probability:
        pytest.skip("the evidence is impossible under this plan")
    parsed_mission = Mission.parse(mission)
    payoffs = []
    for episode in range(150 if "observed" in mission else 400):
        world = create_episode_world(parsed_mission, seed, episode)
        for action in steps:
            world.advance(action)
        payoffs.append(world.compute_payoff())
    expected, _ = posterior.compute_payoff_moments(enumeration_oracle.make_payoff_function(mission, steps))
    assert np.mean(payoffs) == approx(expected, abs=4 * np.std(payoffs) / len(payoffs) ** 0.5 + 0.02)


def test_parameter_is_constant_within_an_episode(agent):
    mission = parse_mission("{horizon: 20, events: {heads: {p: {experts: [0, 1]}}}, goals: [{node: heads, at: 1..20}]}")
    assert simulate(agent, mission, 400, "idle").mean == approx(0.5, abs=0.1)


def test_observations_follow_each_nodes_observability():
    world = World(build_shelter_mission(1), np.random.default_rng(0))
    assert world.observe_before_action() == {"rain": "true"}
    assert world.advance({}) == Report(step=1, observed={"dry": "false"}, done={})


def test_exhausted_action_is_no_longer_legal():
    world = World(parse_mission(WAITING), np.random.default_rng(0))
    assert world.list_legal_actions() == {"sail": ["true"]}
    world.advance({"sail": "true"})
    assert world.list_legal_actions() == {}


def test_step_after_horizon_is_rejected():
    world = World(build_shelter_mission(1), np.random.default_rng(0))
    world.advance({})
    world.advance({})
    with pytest.raises(InvalidInput, match="the episode ended at step 2"):
        world.advance({})
