"""The batch simulator's returns agree with exact evaluation, and its beliefs with exact filtering."""

import random

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Mission, Report, Settings
from stratagem.agent.lookahead.value_learning.episodes import Exploration
from stratagem.agent.lookahead.value_learning.exploring_starts import create_archive
from stratagem.agent.lookahead.value_learning.simulator import draw_seed
from stratagem.agent.lookahead.value_learning.vectors import allocate_rows
from stratagem.agent.runtime.arrays import to_int_array
from stratagem.agent.runtime.budget import ComputeBudget
from tests.support import enumeration_oracle, legal_missions, reward_missions
from tests.support.random_missions import sample_feasible_plan
from tests.support.reference_lowering import CONSTRUCTS, generate_short_form_mission
from tests.support.value_learning_setup import SimulatorSetup, build_guessing_mission, generate_additive_mission

TRANSITION = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.0, 0.7]])  # [previous state, state]
ALARM_PROBABILITIES = np.array([0.1, 0.5, 0.9])  # [state]
STATES = ["good", "worn", "failed"]
STEP_COUNT = 6


def assert_plan_value(mission, steps, expected):
    setup = SimulatorSetup(mission)
    setup.fix_plan(steps)
    value = setup.estimate_value()
    assert value.mean == approx(expected, abs=4.5 * value.stderr + 2e-3)


@pytest.mark.parametrize("seed", range(40))
def test_return_with_goals_matches_enumeration(seed):
    mission = generate_additive_mission(seed)
    steps = sample_feasible_plan(mission, seed)
    posterior = enumeration_oracle.ExactPosterior(mission, steps, enumeration_oracle.list_predicates(mission, "goals"))
    expected, _ = posterior.compute_payoff_moments(enumeration_oracle.make_payoff_function(mission, steps))
    assert_plan_value(mission, steps, expected)


@pytest.mark.parametrize("seed", range(40))
def test_return_with_rewards_matches_enumeration(seed):
    mission = reward_missions.generate_mission(seed)
    plan = random.Random(seed).choices(reward_missions.JOINT_ACTIONS, k=reward_missions.HORIZON)
    assert_plan_value(
        mission, reward_missions.serialize_plan(plan), reward_missions.RewardOracle(mission).score_plan(plan)
    )


@pytest.mark.parametrize("seed", range(40))
def test_return_with_illegal_commands_matches_enumeration(seed):
    mission = legal_missions.generate_legal_mission(seed)
    oracle = legal_missions.LegalityOracle(mission)
    commands = oracle.sample_plan(random.Random(seed))
    assert_plan_value(mission, list(map(legal_missions.format_act, commands)), oracle.compute_plan_value(commands))


@pytest.mark.parametrize("seed", range(40))
def test_return_with_short_forms_matches_plan_evaluation(agent, seed):
    mission = generate_short_form_mission(seed, CONSTRUCTS) | {"objective": "sum", "criterion": "mean"}
    mission.pop("constraints", None)
    plan = agent.plan(Mission.parse(mission), Settings(evaluations=50))
    assert_plan_value(mission, plan.steps, plan.value.mean)


def build_chain_mission(seen):
    """Return two independent hidden chains, each with an alarm whose observability is `seen`."""
    rows = [dict(zip(STATES, row, strict=True)) for row in TRANSITION.tolist()]
    return {
        "horizon": STEP_COUNT,
        "sets": {"u": "1..2"},
        "actions": {"bet": {}},
        "events": {"awake": {"p": 0.6, "seen": "before"}},
        "effects": {
            "unit_<u>": {"states": STATES, "seen": "never", "parents": ["prev.unit_<u>"], "table": rows},
            "alarm_<u>": {"parents": ["unit_<u>"], "table": ALARM_PROBABILITIES.tolist(), "seen": seen},
        },
        "rewards": {"gain": "bet * awake * ((unit_1 == 'good') - (unit_2 == 'good'))"},
    }


@pytest.mark.parametrize("seen", ["after", "before", {"when": {"awake": True}}], ids=str)
def test_beliefs_of_independent_chains_match_forward_algorithm(seen):
    setup = SimulatorSetup(build_chain_mission(seen))
    nodes = setup.model.chance_nodes
    expected = np.array([[1.0], [0.0], [0.0]])  # [state, lane]
    for step in range(1, STEP_COUNT + 1):
        setup.simulate_until(step)
        (_, alarms), _ = setup.get_planes(nodes["alarm_2"])
        (_, is_awake), _ = setup.get_planes(nodes["awake"])
        likelihoods = np.where(alarms, ALARM_PROBABILITIES[:, None], 1 - ALARM_PROBABILITIES[:, None])
        expected = TRANSITION.T @ expected * likelihoods ** (is_awake if isinstance(seen, dict) else 1)
        expected /= expected.sum(axis=0)
        _, beliefs = setup.get_planes(nodes["unit_2"])
        assert beliefs == approx(expected, abs=1e-3)


def test_policy_does_not_read_a_random_initial_state():
    mission = build_guessing_mission({"initial": 0.3, "rules": [{"keep": True}]}, guess_step=1)
    assert SimulatorSetup(mission).estimate_value().mean == approx(0.7, abs=0.03)


@pytest.mark.parametrize(("observed", "expected"), [({}, 0.7), ({"signal": "true"}, 1.0)])
def test_policy_reads_a_function_of_an_observation_only_if_that_was_reported(observed, expected):
    memory = {"seen": "never", "value": "signal if step == 1 else prev.memory"}
    mission = build_guessing_mission({"value": "bernoulli(0.3)"}, 4, "prev.memory", memory=memory)
    setup = SimulatorSetup(mission, [Report(step=1, observed=observed, done={})])
    assert setup.estimate_value().mean == approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [("before", 1.0), ("after", 0.7), ("never", 0.7), ({"accuracy": 0.9}, 0.7)],
    ids=str,
)
def test_policy_reads_the_current_step_only_if_it_is_seen_before(seen, expected):
    mission = build_guessing_mission({"value": "bernoulli(0.3)", "seen": seen}, 2, "signal")
    assert SimulatorSetup(mission).estimate_value().mean == approx(expected, abs=0.03)


def test_policy_does_not_read_a_sampled_parameter():
    mission = build_guessing_mission({"value": "bernoulli(rate)"}, 1, "signal")
    mission["parameters"] = {"rate": {"experts": [0.0, 1.0]}}
    assert SimulatorSetup(mission).estimate_value().mean == approx(0.5, abs=0.15)


def test_lanes_of_a_training_stream_share_an_unbiased_scenario():
    rules = [{"if": {"prev.signal": True}, "p": "rate"}, {"p": 0.1}]
    mission = build_guessing_mission({"seen": "never", "initial": 0.5, "rules": rules}, 1, "signal")
    mission["parameters"] = {"rate": {"beta": [8, 2]}}
    mission["actions"]["rest"] = {}
    mission["rewards"]["comfort"] = "rest"
    setup = SimulatorSetup(mission)
    exploration = Exploration(allocate_rows(), create_archive(row_count=0), to_int_array(()))
    rng = np.random.default_rng(0)
    signals = []
    for _ in range(200):
        setup.simulator.simulate_batch(setup.network, draw_seed(rng), 1, ComputeBudget(), exploration=exploration)
        (_, is_true), _ = setup.get_planes(setup.model.chance_nodes["signal"])
        signals.append(is_true.reshape(4, -1))
    assert not np.ptp(signals, axis=1).any()
    assert np.mean(signals) == approx(0.5 * 0.8 + 0.5 * 0.1, abs=0.04)
