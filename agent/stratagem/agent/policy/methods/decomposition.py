"""The policy of a weakly coupled mission (see `lookahead.decomposition`), stored as its prices and belief points.

One backward sweep restores the components' value functions from those. The upper bound is the Lagrangian dual, with
each class's value bounded from above by the tabular solver.
"""

from dataclasses import replace
from typing import Self, override

import numpy as np

from stratagem.agent.errors import FieldPath
from stratagem.agent.execution.planners.decomposition import DECOMPOSITION_METHOD, plan_with_decomposition
from stratagem.agent.execution.planners.flat_policy import build_decision_problem
from stratagem.agent.execution.planners.interface import PlannerOutput, WarmStart
from stratagem.agent.execution.planners.joint_action_decision import MICROSECONDS_PER_EVALUATION
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.lookahead.decomposition.backups import BeliefPoints
from stratagem.agent.lookahead.decomposition.belief_points import sort_points
from stratagem.agent.lookahead.decomposition.classes import ComponentClass
from stratagem.agent.lookahead.decomposition.filtering import Beliefs, create_empty_beliefs
from stratagem.agent.lookahead.decomposition.joint_policy import JointPolicy
from stratagem.agent.lookahead.decomposition.relaxation import (
    Relaxation,
    estimate_sweep_microseconds,
    improve_prices,
    price_capacity,
    solve_subproblems,
)
from stratagem.agent.lookahead.decomposition.solver import (
    DecomposedSolution,
    InitialProblem,
    build_initial_problem,
    prepare_decomposed_solution,
    resample_points,
    summarize_returns,
)
from stratagem.agent.lookahead.decomposition.subproblems import RelaxedProblem, Subproblem
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.interface import PARAMETERS_PATH, MethodResult, SavedPolicy, SolveTask
from stratagem.agent.policy.methods.first_decision import create_rollout_warm_start
from stratagem.agent.policy.methods.flat_models import StoredStates
from stratagem.agent.policy.methods.set_up import run_set_up
from stratagem.agent.policy.stored_arrays import StoredArray, make_corrupt_error
from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.problem import SparseBelief, Stage
from stratagem.agent.tabular.solvers.query import Query
from stratagem.agent.tabular.solvers.solver import TabularSolver
from stratagem.agent.validation import ValidatedModel

# Fractions of the budget that remains at each point.
_PRICE_FRACTION = 0.4
_COMPARISON_FRACTION = 0.1  # For each of the two policies.
_BOUND_FRACTION = 0.7
_EVALUATION_FRACTION = 0.8

_MIN_SWEEP_COUNT = 40  # Of the budget for the prices. It determines the number of belief points.
_MAX_SAMPLE_COUNT = 128
_MAX_ITERATION_COUNT = 1000
_EPISODE_BATCH_SIZE = 32
_MAX_EPISODE_COUNT = 4096
_UNTIMED_EPISODE_COUNT = 64
_MAX_POINT_COUNT = 4096  # Of one class in a file.
_MAX_SWEEP_MICROSECONDS = 10_000_000  # To restore a file's policy.
_PROBABILITY_TOLERANCE = 1e-6


class StoredClass(ValidatedModel):
    """The belief points of one class of equal components."""

    actions: list[str]
    """The actions of its first member."""
    states: StoredStates
    """That member's states."""
    beliefs: StoredArray
    """[point, state] the probabilities."""
    limit_states: StoredArray
    """[point] the state of the member's durations, `max_times` and `after`."""


class DecompositionParameters(ValidatedModel):
    """The data of a `DecompositionPolicy`."""

    prices: StoredArray
    """[constraint] the price of each shared resource, by name and then by step, and last that of the budget."""
    classes: list[StoredClass]
    """The classes."""


class DecompositionPolicy(SavedPolicy):
    """The joint policy of a `relaxation` of the `initial` problem."""

    method = DECOMPOSITION_METHOD

    def __init__(self, initial: InitialProblem, relaxation: Relaxation) -> None:
        self._initial = initial
        self._relaxation = relaxation

    @property
    def relaxation(self) -> Relaxation:
        """The prices and the components' policies."""
        return self._relaxation

    @classmethod
    @override
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult | None:
        model = task.model
        if model.mission.observed:
            return None
        incumbent = previous or run_set_up(lambda: prepare_decomposed_solution(model), budget)
        initial = incumbent and build_initial_problem(model)
        if initial is None or incumbent is None:
            return None
        problem = initial.problem
        improved = _improve_relaxation(
            task, initial, incumbent.relaxation, _create_work_budget(budget, _PRICE_FRACTION)
        )
        relaxation = max(
            (improved, incumbent.relaxation),
            key=lambda entry: _simulate_policy(
                task, problem, entry, budget.create_sub_budget(_COMPARISON_FRACTION)
            ).mean(),
        )
        upper_bound = _compute_upper_bound(task, problem, improved.prices, _create_work_budget(budget, _BOUND_FRACTION))
        task.report_progress(None, upper_bound)
        returns = _simulate_policy(task, problem, relaxation, budget.create_sub_budget(_EVALUATION_FRACTION))
        mean, stderr = summarize_returns(returns)
        return MethodResult(cls(initial, relaxation), mean, stderr, upper_bound, len(returns))

    @classmethod
    @override
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        stored = DecompositionParameters.parse(parameters, PARAMETERS_PATH)
        initial = build_initial_problem(model)
        classes_path = (*PARAMETERS_PATH, "classes")
        if initial is None or len(stored.classes) != len(initial.problem.subproblems):
            raise make_corrupt_error("must have one entry for each distinct component of the mission", classes_path)
        problem = initial.problem
        prices = stored.prices.to_array("float64", problem.capacity.shape, (*PARAMETERS_PATH, "prices"))
        if (prices < 0).any():
            raise make_corrupt_error(f"must be at least 0, got {prices.min():g}", (*PARAMETERS_PATH, "prices"))
        classes = enumerate(zip(stored.classes, problem.decomposition.classes, strict=True))
        points = [_parse_points(*pair, (*classes_path, index)) for index, pair in classes]
        if estimate_sweep_microseconds(problem, points) > _MAX_SWEEP_MICROSECONDS:
            raise make_corrupt_error("has too many belief points", classes_path)
        return cls(initial, solve_subproblems(problem, points, prices)._replace(iteration_count=_MIN_SWEEP_COUNT))

    @override
    def serialize_parameters(self) -> DecompositionParameters:
        classes = [
            StoredClass(
                actions=policy.component_class.flat.model.actions.names,
                states=StoredStates.from_flat_model(policy.component_class.flat),
                beliefs=StoredArray.from_array(policy.points.beliefs, "float64"),
                limit_states=StoredArray.from_array(policy.points.limit_states, "int64"),
            )
            for policy in self._relaxation.policies
        ]
        return DecompositionParameters(
            prices=StoredArray.from_array(self._relaxation.prices, "float64"), classes=classes
        )

    @property
    @override
    def byte_count(self) -> int:
        return sum(array.nbytes for policy in self._relaxation.policies for array in policy.graph)

    @override
    def create_warm_start(self, model: CompiledMission, step_offset: int) -> WarmStart:
        solution = DecomposedSolution(self._initial.problem.decomposition, self._relaxation)
        return create_rollout_warm_start(model)._replace(decomposed_solution=solution)

    @override
    def select_action(self, context: DecisionContext) -> PlannerOutput | None:
        return plan_with_decomposition(context)


def _create_work_budget(budget: ComputeBudget, fraction: float) -> ComputeBudget:
    """Return a budget for `fraction` of what remains, whose evaluations are microseconds of estimated work."""
    microseconds = MICROSECONDS_PER_EVALUATION * fraction * budget.get_remaining_evaluations()
    return budget.create_stage_budget(fraction * budget.get_remaining_seconds(), microseconds)


def _improve_relaxation(
    task: SolveTask, initial: InitialProblem, relaxation: Relaxation, budget: ComputeBudget
) -> Relaxation:
    """Continue the descent from `relaxation`, on as many belief points as `budget` allows."""
    problem = initial.problem
    points = [policy.points for policy in relaxation.policies]
    microseconds = min(budget.get_remaining_seconds() * 1e6, budget.max_evaluations)
    sweep_count = microseconds / estimate_sweep_microseconds(problem, points)
    if sweep_count < _MIN_SWEEP_COUNT:
        return relaxation
    # A sweep's time is quadratic in the points.
    point_count = (
        max(len(entry.beliefs) for entry in points) * min(sweep_count / _MIN_SWEEP_COUNT, _MAX_SAMPLE_COUNT) ** 0.25
    )
    relaxation = resample_points(problem, relaxation, min(int(point_count), _MAX_SAMPLE_COUNT), task.rng)
    return improve_prices(problem, initial.beliefs, relaxation, _MAX_ITERATION_COUNT, budget)


def _simulate_policy(task: SolveTask, problem: RelaxedProblem, relaxation: Relaxation, budget: ComputeBudget) -> Floats:
    """Return the returns [episode] of as many batches of new episodes as fit `budget`, and of at least one."""
    policy = JointPolicy(problem, relaxation)
    batch_size = max(2, min(_EPISODE_BATCH_SIZE, policy.max_batch_size))
    max_count = _MAX_EPISODE_COUNT if budget.is_timed else _UNTIMED_EPISODE_COUNT
    returns = np.zeros(0)
    while len(returns) < max_count:
        episodes = policy.sample_initial_episodes(batch_size, task.rng)
        batch = policy.simulate_returns(episodes, None, task.rng, budget if len(returns) else None)
        if batch is None:
            break
        returns = np.append(returns, batch)
        task.report_progress(float(returns.mean()), None)
    return returns


def _compute_upper_bound(task: SolveTask, problem: RelaxedProblem, prices: Floats, budget: ComputeBudget) -> float:
    """Return the Lagrangian dual at `prices`, without the limits within the components."""
    upper_bound = price_capacity(problem, prices)
    for index, subproblem in enumerate(problem.subproblems):
        class_budget = budget.create_sub_budget(1 / (len(problem.subproblems) - index))
        upper_bound += len(subproblem.members) * _bound_component_value(task, subproblem, prices, class_budget)
    return upper_bound


def _bound_component_value(task: SolveTask, subproblem: Subproblem, prices: Floats, budget: ComputeBudget) -> float:
    """Return an upper bound on the optimal value of one member of `subproblem`, net of `prices`."""
    component_class = subproblem.component_class
    unpriced = build_decision_problem(component_class.flat)
    rewards = component_class.dynamics.rewards - (subproblem.usage @ prices)[:, None]
    stages = tuple(Stage(stage.transitions, rewards[step]) for step, stage in enumerate(unpriced.stages, 1))
    solver = TabularSolver.create_initial(replace(unpriced, stages=stages, discount=1.0))
    (outcomes,) = component_class.compute_outcomes(0, *create_empty_beliefs(component_class, 1))
    outcomes = outcomes[outcomes.any(axis=1)]
    upper_bound = 0.0
    for index, weights in enumerate(outcomes):
        states = np.flatnonzero(weights)
        query = Query(0, SparseBelief(states, weights[states] / weights.sum()), np.zeros(unpriced.action_count))
        solver, values = solver.evaluate_actions(query, budget.create_sub_budget(1 / (len(outcomes) - index)), task.rng)
        upper_bound += float(weights.sum()) * (values.best_lower + values.gap)
    return upper_bound


def _parse_points(stored: StoredClass, component_class: ComponentClass, field_path: FieldPath) -> BeliefPoints:
    """Return the points of `stored`, or raise `InvalidInput` if they are not those of `component_class`."""
    flat = component_class.flat
    if stored.actions != flat.model.actions.names:
        raise make_corrupt_error(f"must be {flat.model.actions.names}", (*field_path, "actions"))
    stored_rows = stored.states.find_stored_rows(flat, (*field_path, "states"))
    beliefs = stored.beliefs.to_array("float64", (None, len(flat.states)), (*field_path, "beliefs"))
    if (
        len(beliefs) > _MAX_POINT_COUNT
        or (beliefs < 0).any()
        or (abs(beliefs.sum(axis=1) - 1) > _PROBABILITY_TOLERANCE).any()
    ):
        raise make_corrupt_error(f"must be at most {_MAX_POINT_COUNT:,} distributions", (*field_path, "beliefs"))
    limit_states = stored.limit_states.to_array("int64", (len(beliefs),), (*field_path, "limit_states"))
    limit_state_count = len(component_class.is_feasible)
    if not np.array_equal(np.unique(limit_states), np.arange(limit_state_count)):
        raise make_corrupt_error(f"must have each of 0 to {limit_state_count - 1}", (*field_path, "limit_states"))
    return sort_points(Beliefs(np.ascontiguousarray(beliefs[:, stored_rows]), limit_states))
