"""The exact evaluation of an open-loop plan, by one forward pass over its remaining steps."""

import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import Infeasible, format_field_path
from stratagem.agent.inference.plan_evaluation import describe_predicate, list_trajectories
from stratagem.agent.inference.reward_statistics import compute_schedule_cost, compute_truncation_bounds
from stratagem.agent.inference.value_statistics import (
    ValueDistribution,
    check_requirement,
    compute_constraint_confidence,
    compute_finite_snr,
    describe_value,
    is_bound_violated,
)
from stratagem.agent.model.objective import Objective
from stratagem.agent.model.predicates import StatePredicate
from stratagem.agent.requests import Requirement
from stratagem.agent.responses import Plan, ProbabilityTrajectory, RewardTrajectory
from stratagem.agent.runtime.arrays import Floats, Ints, States
from stratagem.agent.runtime.lru_cache import WeightedLruCache
from stratagem.agent.tabular.evidence import StepEvidence
from stratagem.agent.tabular.expansion import ImpossibleEvidenceError
from stratagem.agent.tabular.filtering import TabularBelief
from stratagem.agent.tabular.forward_pass import StepQuery, advance_table
from stratagem.agent.tabular.repeated_steps import MAX_MATRIX_ROW_COUNT, advance_repeated_steps, have_same_support
from stratagem.agent.tabular.step_network import MISSED_GOAL_COLUMN, get_step_network
from stratagem.agent.tabular.step_statistics import (
    compute_paid_cost,
    compute_probabilities,
    compute_step_rewards,
    list_objective_nodes,
)

_MIN_REPETITION_COUNT = 8  # Equal steps, from which their transition matrix is built.
_CACHE_BYTES = 2**23
_CACHE_ENTRY_OVERHEAD_BYTES = 1000


class _Expectations(NamedTuple):
    """The result of the forward pass.

    Attributes:
        step_rewards: [step, term] the undiscounted rewards; 0 at the completed steps.
        paid_cost: The sum of `RewardModel.cost_factors` over the remaining steps.
        probabilities: [predicate] the probabilities of the requested predicates; 0 at the completed steps.
        success_probability: For a conjunctive objective, the probability that no goal is missed.
    """

    step_rewards: Floats
    paid_cost: float
    probabilities: Floats
    success_probability: float


# A long run of an MDP returns to the same states, and has the same plan there.
_cache: WeightedLruCache[bytes, _Expectations] = WeightedLruCache(_CACHE_BYTES)


def evaluate_tabular_plan(
    belief: TabularBelief,
    objective: Objective,
    plan_matrix: States,
    *,
    is_detailed: bool = True,
    requirement: Requirement | None = None,
) -> Plan:
    """Compute the statistics of one plan, like `inference.plan_evaluation.evaluate_plan`, but without `outcomes`.

    Args:
        belief: The posterior given the history so far.
        objective: The mission's objective, from the current step on.
        plan_matrix: [step, action] the plan, which may violate limits.
        is_detailed: Whether to add the trajectories of the goals and of the rewards. It requires the first step.
        requirement: A level to test the value against.

    Raises:
        Infeasible: The evidence has probability 0 under the plan.
        NotTabularError: The distribution at some step has too many joint states.
    """
    model = belief.model
    rewards = objective.rewards
    trajectories = list_trajectories(model, objective) if is_detailed else []
    predicates = [*objective.predicates, *(point for trajectory in trajectories for point in trajectory)]
    try:
        expectations = _get_expectations(belief, plan_matrix, predicates)
    except ImpossibleEvidenceError:
        raise Infeasible("this plan makes the evidence impossible; change `steps` or `observed`", ("steps",)) from None
    probabilities = expectations.probabilities.copy()
    probabilities[: len(objective.predicates)] += belief.totals.predicate_probabilities
    goal_probabilities, constraint_probabilities, trajectory_probabilities = np.split(
        probabilities, [len(objective.goals), len(objective.predicates)]
    )

    nominal_cost = model.actions.compute_cost(plan_matrix)
    term_totals = rewards.discounts @ expectations.step_rewards
    gross_value = float(goal_probabilities @ objective.weights + term_totals.sum())
    if objective.is_conjunctive:
        gross_value = expectations.success_probability
    distribution = _create_point_distribution(objective, gross_value - objective.cost_weight * nominal_cost)
    weighted_snr = compute_finite_snr(goal_probabilities, np.zeros(len(objective.goals)), objective.normalized_weights)
    constraints = list(zip(objective.constraints, constraint_probabilities.tolist(), strict=True))
    violated_paths = dict.fromkeys(
        format_field_path(constraint.field_path)
        for constraint, probability in constraints
        if is_bound_violated(constraint, probability, stderr=0.0)
    )
    named_rewards = expectations.step_rewards[1:, : len(rewards.names)].sum(axis=1).tolist()
    reward_trajectory = RewardTrajectory(mean=named_rewards, std=[0.0] * len(named_rewards))
    return Plan(
        steps=model.actions.serialize_plan(plan_matrix),
        cost=compute_schedule_cost(model, plan_matrix) + expectations.paid_cost
        if rewards.cost_factors
        else nominal_cost,
        value=describe_value(distribution, weighted_snr),
        goals=list(map(describe_predicate, objective.goals, goal_probabilities.tolist(), strict=True)),
        rewards=dict(zip(rewards.names, term_totals[: len(rewards.names)].tolist(), strict=True)),
        truncation_bounds=compute_truncation_bounds(model, objective),
        constraints=[
            describe_predicate(
                constraint.predicate, probability, compute_constraint_confidence(constraint, probability, stderr=0.0)
            )
            for constraint, probability in constraints
        ],
        over_time=_describe_trajectories(trajectories, trajectory_probabilities),
        reward_over_time=reward_trajectory if is_detailed and rewards.names else None,
        requirement=check_requirement(requirement, distribution) if requirement else None,
        violated=[*model.actions.find_violations(plan_matrix, nominal_cost, {}), *violated_paths],
        method="exact",
    )


def _get_expectations(
    belief: TabularBelief, plan_matrix: States, predicates: Sequence[StatePredicate]
) -> _Expectations:
    """Return the result of `_compute_expectations`, which is cached under a hash of its inputs."""
    model = belief.model
    step = belief.current_step
    if step > model.horizon:
        return _compute_expectations(belief, plan_matrix, predicates)
    evidence = StepEvidence.from_history(model, belief.history, step, plan_matrix[step])
    columns = belief.table.columns
    scalars = (model.digest, step, len(predicates), evidence.fixed_states, list(evidence.likelihoods), list(columns))
    digest = hashlib.sha256(repr(scalars).encode())
    for states in (plan_matrix[step:], *columns.values()):
        digest.update(states.tobytes())
    for weights in (belief.table.probabilities, *evidence.likelihoods.values()):
        digest.update(weights.tobytes())
    expectations = _cache.get(digest.digest())
    if expectations is None:
        expectations = _compute_expectations(belief, plan_matrix, predicates)
        byte_count = _CACHE_ENTRY_OVERHEAD_BYTES + expectations.step_rewards.nbytes + expectations.probabilities.nbytes
        _cache.put(digest.digest(), expectations, {id(expectations): byte_count})
    return expectations


def _compute_expectations(
    belief: TabularBelief, plan_matrix: States, predicates: Sequence[StatePredicate]
) -> _Expectations:
    """Run the forward pass. `predicates` begins with those of the mission's objective."""
    model = belief.model
    rewards = model.objective.rewards
    indices_by_step: dict[int, list[int]] = {}
    for index, predicate in enumerate(predicates):
        indices_by_step.setdefault(predicate.step, []).append(index)
    probabilities = np.zeros(len(predicates))
    step_rewards = np.zeros((model.horizon + 1, rewards.term_count))
    paid_cost = 0.0
    nodes = list_objective_nodes(model)
    table = belief.table
    repetition_ends = _find_repetition_ends(belief, plan_matrix, indices_by_step)
    step = belief.current_step
    while step <= model.horizon:
        evidence = StepEvidence.from_history(model, belief.history, step, plan_matrix[step])
        previous_table = table
        table, marginals = advance_table(model, table, StepQuery(step, evidence, nodes))
        step_rewards[step] = compute_step_rewards(rewards, step, marginals)
        paid_cost += compute_paid_cost(rewards, step, marginals)
        if indices := indices_by_step.get(step):
            probabilities[indices] = compute_probabilities(model, [predicates[index] for index in indices], marginals)
        steps = range(step + 1, repetition_ends.item(step))
        step += 1
        is_worthwhile = len(steps) >= _MIN_REPETITION_COUNT and len(table.probabilities) <= MAX_MATRIX_ROW_COUNT
        if is_worthwhile and have_same_support(previous_table, table):
            repeated = advance_repeated_steps(model, table, steps, evidence)
            table = repeated.table
            step_rewards[steps] = repeated.step_rewards
            paid_cost += repeated.paid_cost
            step = steps.stop
    is_missed = table.columns.get(MISSED_GOAL_COLUMN, np.zeros(len(table.probabilities)))
    success_probability = float(table.probabilities[is_missed == 0].sum() / table.probabilities.sum())
    return _Expectations(step_rewards, paid_cost, probabilities, success_probability)


def _find_repetition_ends(belief: TabularBelief, plan_matrix: States, queried_steps: Collection[int]) -> Ints:
    """Return the first later step [step] that is one of `queried_steps`, or differs in its dynamics or its choices."""
    model = belief.model
    steps = np.arange(model.horizon + 1)
    inputs = np.column_stack((plan_matrix, get_step_network(model).phases[:-1]))
    is_different = np.append(True, (inputs[1:] != inputs[:-1]).any(axis=1))
    is_different[list(queried_steps)] = True
    is_different[: belief.current_step + 2] = True  # The current step may have evidence.
    ends = np.append(steps[is_different], model.horizon + 1)
    return ends[ends.searchsorted(steps, side="right")]


def _create_point_distribution(objective: Objective, value: float) -> ValueDistribution:
    """Return the distribution of a value that no uncertain parameter affects."""
    values = np.array([value])
    tail_mean = objective.criterion.compute_tail_mean(values[None], np.ones((1, 1)))
    return ValueDistribution(
        mean=value,
        std=0.0,
        stderr=0.0,
        sorted_values=values,
        weights=np.ones(1),
        tail_mean=tail_mean,
        tail_stderr=None if tail_mean is None else 0.0,
    )


def _describe_trajectories(
    trajectories: Sequence[Sequence[StatePredicate]], probabilities: Floats
) -> list[ProbabilityTrajectory]:
    """Split the concatenated `probabilities` [point] into the `trajectories`."""
    described = []
    start = 0
    for trajectory in trajectories:
        means = probabilities[start : start + len(trajectory)].tolist()
        described.append(ProbabilityTrajectory(**trajectory[0].response_fields, mean=means, std=[0.0] * len(means)))
        start += len(trajectory)
    return described
