"""The checkers that read the table of action constraints, against `ActionSet.find_violations`."""

from functools import cache
from itertools import count, product
from typing import NamedTuple

import numpy as np
import pytest

from stratagem.agent import Mission
from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.belief_tree.joint_actions import JointActionEnumerator, ResourceState
from stratagem.agent.lookahead.rollout.bernoulli_pool import PARAMETER_SAMPLE_COUNT
from stratagem.agent.lookahead.rollout.decision_list import convert_plan_to_policy
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.constraint_counters import build_constraint_counters
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.search.planner import compute_initial_belief
from stratagem.agent.search.space.options import compute_open_options
from stratagem.agent.search.space.plan_space import PlanSpace
from tests.support.random_missions import generate_mission
from tests.support.reference_lowering import CONSTRUCTS, generate_short_form_mission

MAX_MATRIX_COUNT = 1500

SEED_COUNT = 100  # Even, since the parity of a seed selects the mission generator.
parametrize_seeds = pytest.mark.parametrize("seed", range(SEED_COUNT))


class Case(NamedTuple):
    model: CompiledMission
    space: PlanSpace
    feasible_entries: set


def list_entries(plan_matrix):
    """Return the set of triples (step, action, choice) of the nonzero entries."""
    return frozenset(
        (step, action, plan_matrix.item(step, action)) for step, action in np.argwhere(plan_matrix).tolist()
    )


def generate_small_model(seed):
    """Return a random mission with at most `MAX_MATRIX_COUNT` plan matrices, and the choices of one step."""
    for attempt in range(100):
        name = f"constraints {seed} {attempt}"
        document = generate_short_form_mission(name, CONSTRUCTS) if seed % 2 else generate_mission(name)
        document.pop("observed", None)
        model = compile_mission(Mission.parse(document))
        step_choices = list(product(*([0, *spec.start_choices] for spec in model.actions.specs)))
        if len(step_choices) ** model.horizon <= MAX_MATRIX_COUNT:
            return model, step_choices
    raise AssertionError(f"seed {seed} gave no mission with at most {MAX_MATRIX_COUNT} plan matrices")


@cache
def build_case(seed):
    model, step_choices = generate_small_model(seed)
    actions = model.actions
    feasible_entries = set()
    for rows in product(step_choices, repeat=model.horizon):
        plan_matrix = actions.make_idle_plan()
        plan_matrix[1:] = rows
        if not actions.find_violations(plan_matrix, actions.compute_cost(plan_matrix), {}):
            feasible_entries.add(list_entries(plan_matrix))
    history = History.create_initial(model)
    space = PlanSpace(actions, history, compute_open_options(actions, history, {}), None, relax_limits=False)
    return Case(model, space, feasible_entries)


def decode_entries(space, plans):
    return [list_entries(plan_matrix) for plan_matrix in space.decode_plans(plans).plan_matrices]


def supports_counters(case):
    """Return whether the case has options, and default options that are feasible, as the integer counters require."""
    (default_entries,) = decode_entries(case.space, case.space.cheapest_plan_batch)
    return bool(case.space.gene_count) and default_entries in case.feasible_entries


def build_case_with_counters(seed):
    """Return the case of `seed`, or else of a later seed that supports them, and its integer counters."""
    case = next(filter(supports_counters, map(build_case, count(seed, SEED_COUNT))))
    actions = case.model.actions
    return case, build_constraint_counters(actions, case.space.constraints, actions.make_idle_plan(), cost_weight=0.0)


@parametrize_seeds
def test_enumeration_lists_each_feasible_plan_once(seed):
    case = build_case(seed)
    entries = decode_entries(case.space, np.concatenate(list(case.space.iterate_feasible_plans(100))))
    assert set(entries) == case.feasible_entries
    assert len(entries) == len(case.feasible_entries)


@parametrize_seeds
def test_feasibility_check_agrees_with_the_reference(seed):
    case = build_case(seed)
    rng = np.random.default_rng(seed)
    plans = case.space.sample_uniform_plans(50, rng)
    expected = [entries in case.feasible_entries for entries in decode_entries(case.space, plans)]
    assert case.space.check_feasibility(plans, rng).tolist() == expected


@parametrize_seeds
def test_repaired_plans_are_feasible(seed):
    case = build_case(seed)
    rng = np.random.default_rng(seed)
    plans = case.space.sample_uniform_plans(50, rng)
    is_repaired = case.space.repair_plans(plans, rng)
    assert set(decode_entries(case.space, plans[is_repaired])) <= case.feasible_entries


@parametrize_seeds
def test_joint_actions_compose_to_the_feasible_plans(seed):
    case, counters = build_case_with_counters(seed)
    enumerator = JointActionEnumerator(counters, last_read_step={})
    paths = [(ResourceState(), frozenset())]
    for step in range(1, case.model.horizon + 1):
        paths = [
            (joint_action.next_state, entries | joint_action.plan_entries)
            for state, entries in paths
            for joint_action in enumerator.iterate_joint_actions(state, step)
        ]
    assert {entries for _, entries in paths} == case.feasible_entries


@parametrize_seeds
def test_rollouts_execute_a_plan_unchanged_only_if_it_is_feasible(seed):
    case, counters = build_case_with_counters(seed)
    model, space, feasible_entries = case
    rng = np.random.default_rng(seed)
    belief = compute_initial_belief(model, rng)
    particles = belief.sample_particles(PARAMETER_SAMPLE_COUNT, rng)
    evaluator = PolicyEvaluator(belief, particles, counters, range(len(model.objective.goals)), model.objective, 1, rng)
    for plan_matrix in space.decode_plans(space.sample_uniform_plans(20, rng)).plan_matrices:
        policy = convert_plan_to_policy(counters, space.find_options(plan_matrix))
        executed_entries = list_entries(space.decode_options(evaluator.find_majority_options(policy, model.horizon)))
        planned_entries = list_entries(plan_matrix)
        assert executed_entries in feasible_entries
        assert (executed_entries == planned_entries) == (planned_entries in feasible_entries)
