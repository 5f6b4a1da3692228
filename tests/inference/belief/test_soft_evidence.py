"""Reports with likelihoods (virtual evidence)."""

import math
import random
from itertools import compress

import pytest
from pytest import approx

from stratagem.agent import ImpossibleObservation, InvalidInput, parse_mission
from tests.support.enumeration_oracle import ExactPosterior, get_states, list_chance_nodes
from tests.support.filter_driver import FilterRunDriver
from tests.support.hidden_missions import build_event_mission
from tests.support.random_missions import generate_mission, sample_feasible_plan

LIKELIHOOD = {"a": {"true": 0.9, "false": 0.3}}


@pytest.mark.parametrize("seed", range(50))
def test_likelihoods_match_bayes_rule(agent, seed):
    rng = random.Random(seed)
    mission = generate_mission(f"soft {seed}") | {"observed": {}}
    mission["actions"] = {name: action for name, action in mission["actions"].items() if "as" not in action}
    steps = sample_feasible_plan(mission, seed)
    run = FilterRunDriver(agent, parse_mission(mission))
    predicates = []
    weights = []
    for step, step_actions in enumerate(steps, 1):
        likelihoods = {}
        for name in rng.sample(list_chance_nodes(mission), 2 if step == 1 else 1):
            likelihoods[name] = {state: rng.uniform(0.1, 2) for state in get_states(mission, name)}
            predicates += [(name, [state], step) for state in likelihoods[name]]
            weights += likelihoods[name].values()
        decision = run.send_report(step, likelihoods=likelihoods, done=step_actions)

    def compute_weight(truth_values):
        return math.prod(compress(weights, truth_values[1:]))

    state = get_states(mission, "fire")[0]
    prior = ExactPosterior(mission, steps, [("fire", [state], len(steps)), *predicates], {}, len(steps))
    joint, _ = prior.compute_payoff_moments(lambda truth_values: compute_weight(truth_values) * truth_values[0])
    evidence, _ = prior.compute_payoff_moments(compute_weight)
    assert decision.belief["fire"][state] == approx(joint / evidence, abs=1e-9)


@pytest.fixture
def run(any_agent):
    """A run at step 1 of an event whose probability is 0.2 or 0.6."""
    return FilterRunDriver(any_agent, build_event_mission("{experts: [0.2, 0.6]}"))


def test_likelihood_updates_state_and_parameter(run):
    decision = run.send_report(1, observed=LIKELIHOOD, done={})

    assert decision.belief["a"]["true"] == approx(2 / 3)
    assert decision.parameters["a"].mean == approx((0.2 * 0.42 + 0.6 * 0.66) / 1.08)


def test_repeated_likelihoods_multiply(run):
    run.send_report(1, observed=LIKELIHOOD, done={})

    assert run.send_report(1, likelihoods=LIKELIHOOD).belief["a"]["true"] == approx(6 / 7)


def test_hard_observation_supersedes_likelihood(run):
    run.send_report(1, observed=LIKELIHOOD, done={})

    assert run.send_report(1, observed={"a": False}).parameters["a"].mean == approx(1 / 3)


def test_uniform_correction_withdraws_all_reports(run):
    run.send_report(1, observed=LIKELIHOOD, done={})
    run.send_report(1, observed={"a": False})

    decision = run.send_report(1, likelihoods={"a": {"true": 1, "false": 1}}, correct=True)

    assert decision.belief["a"]["true"] == approx(0.4)


def test_likelihood_without_all_states_is_rejected(run):
    with pytest.raises(InvalidInput, match="one number for each of false, true"):
        run.send_report(1, likelihoods={"a": {"true": 1}})


def test_likelihood_that_excludes_all_possible_states_is_rejected(agent):
    run = FilterRunDriver(agent, build_event_mission(0))

    with pytest.raises(ImpossibleObservation, match=r"likelihoods: every state .* has probability 0"):
        run.send_report(1, likelihoods={"a": {"true": 1, "false": 0}})
