"""The final evaluation of one plan, which produces the `Plan` response.

It uses fresh samples, so the result has no selection bias from the search that chose the plan. One query covers the
objective, the goals, the constraints, the rewards and the details. Rare outcomes get importance sampling in
addition.
"""

from functools import partial
from itertools import product
from math import hypot
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import Infeasible, format_field_path
from stratagem.agent.inference.adaptive_evaluation import estimate_outputs
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.summary import TARGET_STDERR
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.evaluator import Evaluator
from stratagem.agent.inference.fidelity import MAX_SAMPLE_COUNT
from stratagem.agent.inference.parameters.tilt_fitting import fit_tilts
from stratagem.agent.inference.query import Query, build_objective_query, build_predicate_query
from stratagem.agent.inference.rare_events.cross_entropy import estimate_rare_outputs
from stratagem.agent.inference.rare_events.rare_conjunction import estimate_rare_conjunction
from stratagem.agent.inference.rare_events.rare_terms import RareTermEvaluator
from stratagem.agent.inference.reward_statistics import RewardOutputs, compute_truncation_bounds
from stratagem.agent.inference.statistics import OutputSummary
from stratagem.agent.inference.value_statistics import (
    ValueDistribution,
    check_requirement,
    compute_constraint_confidence,
    compute_finite_snr,
    compute_value_distribution,
    describe_value,
    is_bound_violated,
)
from stratagem.agent.model.chance_constraints import ChanceConstraint
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.objective import Objective
from stratagem.agent.model.predicates import StatePredicate
from stratagem.agent.model.schema import size_limits
from stratagem.agent.requests import InferenceMethod, Requirement
from stratagem.agent.responses import JointOutcome, Plan, PredicateProbability, ProbabilityTrajectory
from stratagem.agent.runtime.arrays import Floats, States, to_int_array

_MAX_JOINT_GOAL_COUNT = 6

# A conjunction of goals is rare if it is below both limits.
_MAX_RARE_PROBABILITY = 0.005
_MAX_RARE_SUCCESS_COUNT = 2500  # Scenarios.

_TILT_TIME_FRACTION = 0.3
_CROSS_CHECK_TIME_FRACTION = 0.3
_MIN_RARE_TIME_FACTOR = 0.5  # The lower limit on `rare_time_factor` for fitting tilts and refining rare terms.
_MIN_RARE_TERM_SECONDS = 0.004


class EvaluationOptions(NamedTuple):
    """The options of `evaluate_plan`.

    Attributes:
        method: The inference method.
        seconds: The limit on the estimated time of the main query.
        is_detailed: Whether to compute the goals' trajectories and joint outcomes, and to use all of `seconds`.
            Otherwise sampling stops once the objective is precise enough.
        requirement: A level to test the value against.
        rare_time_factor: The additional time for a rare outcome, as a multiple of `seconds`.
        sampling_fraction: The fraction of `seconds` that the main query gets if its method is `sampled`.
    """

    method: InferenceMethod
    seconds: float
    is_detailed: bool = True
    requirement: Requirement | None = None
    rare_time_factor: float = 1.0
    sampling_fraction: float = 1.0


class _OutputLayout:
    """The outputs of the main query: joint outcomes, objective, goals, constraints, trajectories and rewards, in order.

    Attributes:
        outcomes: The truth assignments to the goals. Their probabilities are the first outputs.
        trajectories: For each distinct goal, the same predicate at every step up to its last.
        objective: The index of the objective.
        goals: The indices of the goals.
        constraints: The indices of the constraints.
        rewards: The outputs that describe the rewards.
    """

    def __init__(self, model: CompiledMission, objective: Objective, is_detailed: bool) -> None:
        goal_count = len(objective.goals)
        self.outcomes: list[tuple[bool, ...]] = []
        if is_detailed and 0 < goal_count <= _MAX_JOINT_GOAL_COUNT:
            self.outcomes = list(product((True, False), repeat=goal_count))
        self.trajectories = list_trajectories(model, objective) if is_detailed else []
        self.objective = len(self.outcomes)
        self.goals = slice(self.objective + 1, self.objective + 1 + goal_count)
        self.constraints = slice(self.goals.stop, self.goals.stop + len(objective.constraints))
        first_reward_output = self.constraints.stop + sum(map(len, self.trajectories))
        self.rewards = RewardOutputs(objective.rewards, first_reward_output, has_trajectory=is_detailed)


class _MainEstimate(NamedTuple):
    """The result of the main query."""

    evaluator: Evaluator
    summary: OutputSummary
    probability_limits: Floats  # [output, (lower, upper)] rigorous bounds; valid for the constraints only


class _ConstraintEstimate(NamedTuple):
    """The estimated probability of a constraint's predicate."""

    constraint: ChanceConstraint
    probability: float
    stderr: float


def evaluate_plan(
    belief: Belief, objective: Objective, plan_matrix: States, options: EvaluationOptions, rng: np.random.Generator
) -> Plan:
    """Compute all statistics of one plan.

    Args:
        belief: The posterior given the history so far.
        objective: The goals, the constraints and the criterion.
        plan_matrix: [step, action] the plan, which may violate limits.
        options: The method, the time limit and the level of detail.
        rng: The random generator.

    Returns:
        The response, without the fields that a search adds.

    Raises:
        Infeasible: The evidence has probability 0 under the plan.
    """
    layout = _OutputLayout(belief.model, objective, options.is_detailed)
    estimate = _estimate_main_query(belief, objective, layout, plan_matrix, options, rng)
    summary = estimate.summary
    actions = belief.model.actions
    cost = actions.compute_cost(plan_matrix)

    distribution = _estimate_value(belief, objective, layout, estimate, plan_matrix, cost, options, rng)
    goal_means = summary.mean[0, layout.goals]
    weighted_snr = compute_finite_snr(goal_means, summary.std[0, layout.goals], objective.normalized_weights)
    value = describe_value(distribution, weighted_snr)
    if options.method == "factored":
        unbiased_options = EvaluationOptions("auto", options.seconds, is_detailed=False)
        unbiased = evaluate_plan(belief, objective, plan_matrix, unbiased_options, rng)
        value = value.model_copy(update={"bias": value.mean - unbiased.value.mean})

    probabilities: list[float] = summary.mean[0].clip(0, 1).tolist()
    constraints = _estimate_constraints(objective, layout, estimate, probabilities, belief.approximation_error)
    violated_paths = dict.fromkeys(
        format_field_path(constraint.field_path)
        for constraint, probability, stderr in constraints
        if is_bound_violated(constraint, probability, stderr)
    )
    method = estimate.evaluator.method
    return Plan(
        steps=actions.serialize_plan(plan_matrix),
        cost=layout.rewards.compute_paid_cost(summary, belief.model, plan_matrix),
        value=value,
        goals=list(map(describe_predicate, objective.goals, probabilities[layout.goals], strict=True)),
        rewards=layout.rewards.get_totals(summary),
        rewards_stderr=layout.rewards.compute_stderrs(summary, belief.approximation_error),
        truncation_bounds=compute_truncation_bounds(belief.model, objective),
        constraints=[
            describe_predicate(
                constraint.predicate, probability, compute_constraint_confidence(constraint, probability, stderr)
            )
            for constraint, probability, stderr in constraints
        ],
        over_time=_describe_trajectories(layout, probabilities, summary.std[0].tolist()),
        reward_over_time=layout.rewards.describe_trajectory(summary),
        outcomes=[
            JointOutcome(holds=list(holds), p=probabilities[index]) for index, holds in enumerate(layout.outcomes)
        ],
        requirement=check_requirement(options.requirement, distribution) if options.requirement else None,
        violated=[*actions.find_violations(plan_matrix, cost, belief.inapplicable_steps), *violated_paths],
        method="assumed-density" if belief.is_approximate and method == "exact" else method,
    )


def list_trajectories(model: CompiledMission, objective: Objective) -> list[list[StatePredicate]]:
    """Return each distinct goal at every step up to its last, or nothing if that would be too many predicates."""
    latest_goals: dict[tuple[int, tuple[int, ...]], StatePredicate] = {}
    for goal in objective.goals:
        _, node = model.split_variable(goal.variable)
        key = node, goal.states
        if key not in latest_goals or goal.step > latest_goals[key].step:
            latest_goals[key] = goal
    # Each point of a trajectory takes as much memory as a goal.
    if sum(goal.step for goal in latest_goals.values()) > size_limits.MAX_GOALS:
        return []
    return [
        [goal._replace(variable=model.get_variable(step, node), step=step) for step in range(1, goal.step + 1)]
        for (node, _), goal in latest_goals.items()
    ]


def _estimate_main_query(
    belief: Belief,
    objective: Objective,
    layout: _OutputLayout,
    plan_matrix: States,
    options: EvaluationOptions,
    rng: np.random.Generator,
) -> _MainEstimate:
    """Build and evaluate the query that `layout` describes; raise `Infeasible` if the evidence is impossible."""
    predicates = [*objective.predicates, *(point for trajectory in layout.trajectories for point in trajectory)]
    predicate_variables = to_int_array(predicate.variable for predicate in predicates)
    engine = belief.build_engine(plan_matrix, np.append(predicate_variables, layout.rewards.variables))
    if not engine.pruned.is_consistent:
        raise _make_impossible_evidence_error("exact")
    conjunctions = [
        [goal if holds else goal.build_complement() for goal, holds in zip(objective.goals, outcome, strict=True)]
        for outcome in layout.outcomes
    ]
    query = build_objective_query(engine.pruned, objective, predicates, conjunctions)
    query = layout.rewards.extend_query(query, engine.pruned)
    estimate = _evaluate_query(engine, objective, query, layout, plan_matrix, options, rng)
    if not estimate.summary.is_possible[0]:
        raise _make_impossible_evidence_error(estimate.evaluator.method)
    return estimate


def _evaluate_query(
    engine: InferenceEngine,
    objective: Objective,
    query: Query,
    layout: _OutputLayout,
    plan_matrix: States,
    options: EvaluationOptions,
    rng: np.random.Generator,
) -> _MainEstimate:
    """Evaluate `query`, with importance sampling for the rare outcomes of the objective and of the constraints."""
    plan_matrices = plan_matrix[None]
    margins = objective.get_constraint_margins(layout.constraints.start)
    rare_seconds = options.seconds * max(options.rare_time_factor, _MIN_RARE_TIME_FACTOR)
    tilt_seconds = rare_seconds * _TILT_TIME_FRACTION
    engine.tilts = fit_tilts(engine, query, [layout.objective, *margins], plan_matrices, tilt_seconds, rng)
    fidelity = engine.find_max_fidelity(options.seconds, options.method, query, MAX_SAMPLE_COUNT)
    if fidelity.method != "sampled":
        stopping_rule = None if options.is_detailed or engine.tilts else partial(_is_precise, objective.value_range)
        evaluator, summary = estimate_outputs(
            engine, query, plan_matrix, fidelity.method, options.seconds, stopping_rule, rng
        )
        return _MainEstimate(evaluator, summary, np.tile([0.0, 1.0], (len(query.constant), 1)))
    fidelity = engine.find_max_fidelity(options.seconds * options.sampling_fraction, "sampled", query, MAX_SAMPLE_COUNT)
    evaluator = engine.build_evaluator(fidelity, rng)
    refinement_seconds = max(rare_seconds, _MIN_RARE_TERM_SECONDS)
    refine = RareTermEvaluator(
        engine,
        evaluator,
        query,
        layout.objective,
        margins,
        refinement_seconds,
        rng,
        summand_outputs=layout.rewards.terms,
        extraction_seconds=np.inf if options.is_detailed or objective.predicates else refinement_seconds,
    )
    refined = refine(plan_matrices)
    return _MainEstimate(evaluator, refined.summary, refined.limits[:, 0].T)


def _is_precise(value_range: float, summary: OutputSummary) -> bool:
    """Return whether the mean and the quantiles of the first output have reached the target error."""
    # A heuristic: half the standard error that a mean of independent samples would have.
    quantile_stderr = summary.std.item(0) / summary.values.shape[2] ** 0.5 / 2
    return max(summary.stderr.item(0), quantile_stderr) <= TARGET_STDERR * value_range


def _make_impossible_evidence_error(method: str) -> Infeasible:
    qualifier = " in every sampled scenario" if method == "sampled" else ""
    return Infeasible(f"this plan makes the evidence impossible{qualifier}; change `steps` or `observed`", ("steps",))


def _estimate_value(
    belief: Belief,
    objective: Objective,
    layout: _OutputLayout,
    estimate: _MainEstimate,
    plan_matrix: States,
    cost: float,
    options: EvaluationOptions,
    rng: np.random.Generator,
) -> ValueDistribution:
    """Return the value from the main query or, for a rare conjunction, from importance sampling if more precise."""
    summary = estimate.summary
    output = layout.objective
    scenario_count = estimate.evaluator.scenario_count
    if objective.is_conjunctive and scenario_count:
        is_rare = summary.mean.item(0, output) < min(_MAX_RARE_SUCCESS_COUNT / scenario_count, _MAX_RARE_PROBABILITY)
        rare = _estimate_rare_success(belief, objective, plan_matrix, options, rng) if is_rare else None
        if rare and rare.mean.item() > 0 and rare.stderr.item() < summary.stderr.item(0, output):
            summary = rare
            output = 0
    is_exhaustive = estimate.evaluator.parameter_samples.is_exhaustive
    return compute_value_distribution(summary, output, objective, cost, belief.approximation_error, is_exhaustive)


def _estimate_rare_success(
    belief: Belief, objective: Objective, plan_matrix: States, options: EvaluationOptions, rng: np.random.Generator
) -> OutputSummary | None:
    """Estimate the probability of all goals by two kinds of importance sampling; None if there is too little time.

    Either can miss a mode, and so be too low. The second is therefore preferred if it is significantly higher.
    """
    engine = belief.build_engine(plan_matrix, [goal.variable for goal in objective.goals])
    query = build_predicate_query(engine.pruned, [objective.goals], [])
    seconds = options.seconds * options.rare_time_factor
    engine.tilts = fit_tilts(engine, query, [0], plan_matrix[None], options.seconds * _TILT_TIME_FRACTION, rng)
    summary = estimate_rare_conjunction(engine, query, seconds * (1 - _CROSS_CHECK_TIME_FRACTION), rng)
    if summary is None:
        return None
    mean, stderr = estimate_rare_outputs(engine, query, plan_matrix.ravel(), seconds * _CROSS_CHECK_TIME_FRACTION, rng)
    if mean.item() - summary.mean.item() > hypot(stderr.item(), summary.stderr.item()):
        return summary._replace(mean=mean[None], stderr=stderr[None])
    return summary


def _estimate_constraints(
    objective: Objective,
    layout: _OutputLayout,
    estimate: _MainEstimate,
    probabilities: list[float],
    belief_error: float,
) -> list[_ConstraintEstimate]:
    """Return each constraint's probability with its error, which is 0 if rigorous bounds prove the constraint."""
    stderrs = estimate.summary.stderr[0, layout.constraints].tolist()
    limits = estimate.probability_limits[layout.constraints].tolist()
    estimates = []
    for constraint, probability, stderr, (lower, upper) in zip(
        objective.constraints, probabilities[layout.constraints], stderrs, limits, strict=True
    ):
        is_within = constraint.compute_signed_violation(lower) <= 0 and constraint.compute_signed_violation(upper) <= 0
        total_stderr = 0.0 if is_within and not belief_error else hypot(stderr, belief_error)
        estimates.append(_ConstraintEstimate(constraint, probability, total_stderr))
    return estimates


def describe_predicate(
    predicate: StatePredicate, probability: float, confidence: float | None = None
) -> PredicateProbability:
    """Return the response for a goal or, with `confidence`, for a constraint."""
    return PredicateProbability(**predicate.response_fields, at=predicate.step, p=probability, confidence=confidence)


def _describe_trajectories(layout: _OutputLayout, means: list[float], stds: list[float]) -> list[ProbabilityTrajectory]:
    """Split the last outputs of `means` and `stds` [output] into the trajectories of `layout`."""
    described = []
    start = layout.constraints.stop
    for trajectory in layout.trajectories:
        outputs = slice(start, start + len(trajectory))
        described.append(ProbabilityTrajectory(**trajectory[0].response_fields, mean=means[outputs], std=stds[outputs]))
        start = outputs.stop
    return described
