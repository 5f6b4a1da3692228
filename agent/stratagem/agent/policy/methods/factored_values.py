"""The policy of factored value iteration, stored as the value functions of some depths.

A run computes the omitted depths again while it acts, as it does without a policy file.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Self, override

import numpy as np
from pydantic import Field

from stratagem.agent.errors import FieldPath
from stratagem.agent.execution.planners.dynamic_programming import plan_with_dynamic_programming
from stratagem.agent.execution.planners.factored_policy import (
    evaluate_actions,
    find_legal_actions,
    locate_factored_table,
)
from stratagem.agent.execution.planners.interface import PlannerOutput, WarmStart
from stratagem.agent.execution.planners.joint_action_decision import create_solver_budget
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.execution.planners.preparation import (
    has_small_flat_model,
)
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.file_format import POLICY_FILE_PATH
from stratagem.agent.policy.interface import PARAMETERS_PATH, MethodResult, SavedPolicy, SolveTask
from stratagem.agent.policy.methods.flat_models import flatten_for_solve, list_column_keys, list_initial_tables
from stratagem.agent.policy.methods.set_up import run_set_up
from stratagem.agent.policy.stored_arrays import StoredArray, make_corrupt_error
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.applicability import is_additive_decision_process, serves_all_steps
from stratagem.agent.tabular.expansion import JointTable
from stratagem.agent.tabular.factored.model import FactoredModel, build_factored_model
from stratagem.agent.tabular.factored.value_iteration import MIN_USEFUL_DEPTH, FactoredSolution, ValueLayer
from stratagem.agent.tabular.limits import WORK_PER_SECOND, NotTabularError, WorkMeter
from stratagem.agent.validation import ValidatedModel

_MAX_BUILD_SECONDS = 2.0
_MIN_SECONDS = 0.3  # What a run allows itself, however short its decisions are.
_BACKUP_TIME_FRACTION = 0.9  # Of the budget. The rest is for writing the layers.
_BACKUPS_PER_PROGRESS_REPORT = 10
_MAX_STORED_BYTES = 36 * 2**20  # Of the layers, a fifth of which are actions that compress to little.
_MAX_LAYER_COUNT = 100_000
_MAX_MAGNITUDE = 1e100

type _Number = Annotated[float, Field(ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE)]


class StoredLayer(ValidatedModel):
    """The value function for a number of remaining steps."""

    depth: Annotated[int, Field(ge=1)]
    """That number."""
    values: StoredArray
    """[state] a lower bound on the optimal value."""
    policy: StoredArray
    """[state] the position of the best joint action."""
    error: Annotated[float, Field(ge=0, le=_MAX_MAGNITUDE)]
    """The most by which the optimum exceeds `values`."""
    min_change: _Number
    """The least difference from the values of the previous depth."""
    max_change: _Number
    """The greatest such difference."""


class FactoredValueParameters(ValidatedModel):
    """The data of a `FactoredValuePolicy`."""

    variables: list[list[str]]
    """The keys of each state variable's columns, as in `StoredStates`. They order the states."""
    layers: Annotated[list[StoredLayer], Field(max_length=_MAX_LAYER_COUNT)]
    """The value functions."""


class FactoredValuePolicy(SavedPolicy):
    """The policy that is greedy for the value functions of `solution`, whose mission is `model`."""

    method = "factored-value-iteration"

    def __init__(self, model: CompiledMission, solution: FactoredSolution) -> None:
        self._model = model
        self._solution = solution

    @property
    def solution(self) -> FactoredSolution:
        """The factored model with its value functions."""
        return self._solution

    @property
    @override
    def byte_count(self) -> int:
        return self._solution.model.byte_count + self._solution.byte_count

    @classmethod
    @override
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult | None:
        model = task.model
        initial_solution = previous.solution if previous else run_set_up(lambda: _create_solution(task, budget), budget)
        if initial_solution is None:
            return None
        solver_budget = create_solver_budget(budget, _BACKUP_TIME_FRACTION * budget.get_remaining_seconds())
        try:
            tables = list_initial_tables(model, initial_solution.model.layout)
            for index, solution in enumerate(initial_solution.iterate_backups(2, solver_budget)):
                if index % _BACKUPS_PER_PROGRESS_REPORT == 0:
                    task.report_progress(*_bound_initial_value(model, solution, tables) or (None, None))
            bounds = _bound_initial_value(model, solution, tables)
        except NotTabularError:
            return None
        return bounds and MethodResult(cls(model, solution), bounds[0], upper_bound=bounds[1])

    @classmethod
    @override
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        stored = FactoredValueParameters.parse(parameters, PARAMETERS_PATH)
        factored = _build_model(model, _MAX_BUILD_SECONDS, math.inf)
        if factored is None:
            raise make_corrupt_error("needs a mission that has a factored form", (*POLICY_FILE_PATH, "method"))
        if stored.variables != _list_variable_keys(model, factored):
            raise make_corrupt_error("must be the mission's state variables", (*PARAMETERS_PATH, "variables"))
        layers = dict(FactoredSolution.create_initial(factored).layers)
        for index, layer in enumerate(stored.layers):
            path = (*PARAMETERS_PATH, "layers", index)
            if layer.depth <= max(layers) or not (factored.is_ongoing or layer.depth <= model.horizon):
                message = f"must ascend and be at most the horizon, got {layer.depth}"
                raise make_corrupt_error(message, (*path, "depth"))
            layers[layer.depth] = _parse_layer(factored, layer, path)
        return cls(model, FactoredSolution(factored, layers))

    @override
    def serialize_parameters(self) -> FactoredValueParameters:
        layers = self._solution.limit_bytes(_MAX_STORED_BYTES).layers
        stored_layers = [
            StoredLayer(
                depth=depth,
                values=StoredArray.from_array(layer.values, "float64"),
                policy=StoredArray.from_array(layer.policy, "int16"),
                error=layer.error,
                min_change=layer.min_change,
                max_change=layer.max_change,
            )
            for depth, layer in sorted(layers.items())[1:]
        ]
        variables = _list_variable_keys(self._model, self._solution.model)
        return FactoredValueParameters(variables=variables, layers=stored_layers)

    @override
    def create_warm_start(self, model: CompiledMission, step_offset: int) -> WarmStart | None:
        return WarmStart(factored_solution=self._solution) if model.nodes == self._model.nodes else None

    @override
    def select_action(self, context: DecisionContext) -> PlannerOutput | None:
        return plan_with_dynamic_programming(context)


def _build_model(model: CompiledMission, seconds: float, max_backup_seconds: float) -> FactoredModel | None:
    if not (is_additive_decision_process(model) and serves_all_steps(model)):
        return None
    try:
        return build_factored_model(model, WorkMeter(WORK_PER_SECOND * seconds), max_backup_seconds)
    except NotTabularError:
        return None


def _create_solution(task: SolveTask, budget: ComputeBudget) -> FactoredSolution | None:
    """Return a solution without backups, or None if it does not fit `budget`, or if a flat model serves better."""
    seconds = max(_BACKUP_TIME_FRACTION * budget.seconds, _MIN_SECONDS)
    factored = _build_model(task.model, min(seconds, _MAX_BUILD_SECONDS), seconds / MIN_USEFUL_DEPTH)
    if factored is None or has_small_flat_model(task.model):
        return None
    solution = FactoredSolution.create_initial(factored)
    if not solution.can_keep_required_layers or solution.estimate_remaining_seconds(2, MIN_USEFUL_DEPTH) > seconds:
        return None
    is_slow = solution.estimate_remaining_seconds(2) > seconds
    return None if is_slow and flatten_for_solve(task, budget) else solution


def _bound_initial_value(
    model: CompiledMission, solution: FactoredSolution, tables: Sequence[tuple[float, JointTable]]
) -> tuple[float, float] | None:
    """Return bounds on the mission's value; None if there are none yet, or if no action is certain to be legal.

    Raises:
        NotTabularError: One of `tables`, the result of `list_initial_tables`, has too many outcomes.
    """
    factored = solution.model
    next_bounds = solution.get_bounds(2)
    if next_bounds is None:
        return None
    lower_bound = 0.0
    gap = 0.0
    for probability, table in tables:
        posterior = locate_factored_table(model, table, 1, factored)
        assert posterior is not None
        is_candidate = factored.get_stage(1).is_allowed & find_legal_actions(factored, posterior)
        if not is_candidate.any():
            return None
        values = evaluate_actions(factored, posterior, next_bounds, np.where(is_candidate, 0.0, -np.inf))
        lower_bound += probability * values.best_lower
        gap += probability * values.gap
    return lower_bound, lower_bound + gap


def _list_variable_keys(model: CompiledMission, factored: FactoredModel) -> list[list[str]]:
    return [list_column_keys(model, list(variable.domain.columns)) for variable in factored.variables]


def _parse_layer(factored: FactoredModel, layer: StoredLayer, field_path: FieldPath) -> ValueLayer:
    values = layer.values.to_array("float64", (factored.state_count,), (*field_path, "values"))
    policy = layer.policy.to_array("int16", (factored.state_count,), (*field_path, "policy"))
    if policy.min() < 0 or policy.max() >= len(factored.actions):
        raise make_corrupt_error(f"must be from 0 to {len(factored.actions) - 1}", (*field_path, "policy"))
    if layer.max_change < layer.min_change:
        message = f"must be at least `min_change`, got {layer.max_change:g}"
        raise make_corrupt_error(message, (*field_path, "max_change"))
    return ValueLayer(values, policy, layer.error, layer.min_change, layer.max_change, float(np.abs(values).max()))
