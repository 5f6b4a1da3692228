"""The rollout kernel gives policies their true value, and both lookahead methods enforce the action limits."""

import random
from functools import cache

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Mission
from stratagem.agent.lookahead.belief_tree.joint_actions import JointActionEnumerator, ResourceState
from stratagem.agent.lookahead.policies.mutation import PolicyMutator
from stratagem.agent.lookahead.rollout.decision_list import NO_OP_POLICY
from stratagem.agent.lookahead.rollout.successive_halving import run_successive_halving
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.simulations import World
from tests.support import enumeration_oracle
from tests.support.lookahead_missions import generate_observable_mission
from tests.support.reference_lowering import (
    CONSTRUCTS,
    ReferencePlanChecker,
    generate_short_form_mission,
    list_all_plans,
    lower_mission,
    lower_plan,
)
from tests.support.rollout_setup import RolloutSetup


def list_feasible_short_form_plans(mission):
    return [steps for steps in list_all_plans(mission) if not ReferencePlanChecker(mission, steps).violations]


@cache
def build_partial_run(seed):
    """Return a random mission, a feasible plan, partial reports of its first steps, and the set-up."""
    mission = generate_short_form_mission(f"rollouts {seed}", CONSTRUCTS) | {"cost_weight": 0}
    mission["goals"] = [
        {"node": name, "is": enumeration_oracle.get_states(mission, name)[-1:], "at": [3]} for name in ("spark", "fire")
    ]
    steps = random.Random(seed).choice(list_feasible_short_form_plans(mission))
    world = World(Mission.parse(mission), np.random.default_rng(seed))
    full_reports = [world.advance(action) for action in steps[: seed % 3]]
    reports = [
        report.model_copy(update={"observed": dict(list(report.observed.items())[:1])}) for report in full_reports
    ]
    return mission, steps, reports, RolloutSetup(mission, reports)


@pytest.mark.parametrize("seed", range(90))
def test_open_loop_policy_executes_its_plan(seed):
    _, steps, _, setup = build_partial_run(seed)
    assert setup.find_majority_plan(setup.convert_to_policy(steps)) == steps


@pytest.mark.parametrize("seed", range(90))
def test_plan_value_matches_enumeration_from_any_belief(seed):
    mission, steps, reports, _ = build_partial_run(seed)
    lowered = lower_mission(mission)
    observations = {
        (f"{name}_report" if f"{name}_report" in lowered["effects"] else name, report.step): state
        for report in reports
        for name, state in report.observed.items()
    }
    goals = enumeration_oracle.list_predicates(lowered, "goals")
    posterior = enumeration_oracle.ExactPosterior(
        lowered, lower_plan(mission, steps), goals, observations, len(reports)
    )
    expected, _ = posterior.compute_payoff_moments(enumeration_oracle.make_payoff_function(lowered, []))

    setup = RolloutSetup(mission, reports)  # A new one, so that the scenarios do not depend on the order of the tests.
    value = setup.evaluator.estimate_value(setup.convert_to_policy(steps), 128, ComputeBudget(max_evaluations=128))
    assert value.mean == approx(expected, abs=4 * value.stderr + 1e-3)


@cache
def build_limited_mission(seed):
    """Return the set-up of a random mission and its feasible plans; no plans if lookahead leaves it to the search."""
    if seed % 2:
        mission = generate_short_form_mission(f"limits {seed}", CONSTRUCTS)
        feasible_plans = list_feasible_short_form_plans(mission)
    else:
        mission = generate_observable_mission(seed)
        feasible_plans = list(enumeration_oracle.iterate_feasible_plans(mission))
    setup = RolloutSetup(mission)
    mandatory_plan = setup.convert_to_steps(np.zeros(0, int))
    return setup, feasible_plans if mandatory_plan in feasible_plans else []


@pytest.mark.parametrize("seed", range(80))
def test_joint_action_sequences_are_the_feasible_plans(seed):
    setup, feasible_plans = build_limited_mission(seed)
    if not feasible_plans:
        return
    enumerator = JointActionEnumerator(setup.counters, {})
    prefixes = [(ResourceState(), frozenset())]
    for step in range(1, setup.model.horizon + 1):
        prefixes = [
            (joint_action.next_state, entries | joint_action.plan_entries)
            for state, entries in prefixes
            for joint_action in enumerator.iterate_joint_actions(state, step)
        ]
    plan_matrices = [setup.model.actions.parse_plan(steps, ()) for steps in feasible_plans]
    expected = {
        frozenset((step, action, int(matrix[step, action])) for step, action in np.argwhere(matrix).tolist())
        for matrix in plan_matrices
    }
    assert {entries for _, entries in prefixes} == expected


@pytest.mark.parametrize("seed", range(80))
def test_any_policy_takes_only_feasible_actions(seed):
    setup, feasible_plans = build_limited_mission(seed)
    if not feasible_plans:
        return
    mutator = PolicyMutator(setup.evaluator, np.random.default_rng(seed))
    policy = NO_OP_POLICY
    for _ in range(25):
        policy = mutator.sample_mutation(policy).apply_to(policy)
        assert setup.find_majority_plan(policy) in feasible_plans


def test_successive_halving_finds_best_policy():
    probabilities = [0.3, 0.5, 0.2, 0.6, 0.55, 0.1, 0.4, 0.45]
    arms = [f"arm_{index}" for index in range(len(probabilities))]
    rules = [{"if": {arm: True}, "p": probability} for arm, probability in zip(arms, probabilities, strict=True)]
    setup = RolloutSetup(
        {
            "horizon": 1,
            "actions": {arm: {} for arm in arms},
            "effects": {"win": {"rules": [*rules, {"p": 0}]}},
            "goals": [{"node": "win"}],
        }
    )
    candidates = [setup.convert_to_policy([{arm: "true"}]) for arm in arms]
    best = run_successive_halving(setup.evaluator, candidates[0], candidates, 200, ComputeBudget(max_evaluations=1000))
    assert best.candidate_index == 3
    assert best.gain.mean == approx(0.6 - 0.3, abs=4 * best.gain.stderr)
