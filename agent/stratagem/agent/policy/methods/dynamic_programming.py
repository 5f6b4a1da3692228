"""The optimal policy of a mission whose state is observed, stored as the value of each state at each step."""

from typing import Self, override

import numpy as np

from stratagem.agent.execution.planners.flat_policy import (
    FlatSolution,
    build_decision_problem,
    create_flat_solution,
    get_initial_belief,
)
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.interface import PARAMETERS_PATH, MethodResult, SolveTask
from stratagem.agent.policy.methods.flat_models import (
    FlatPolicy,
    StoredStates,
    flatten_for_file,
    flatten_for_solve,
    get_initial_solution,
    list_initial_beliefs,
)
from stratagem.agent.policy.stored_arrays import StoredArray, make_corrupt_error
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.dynamic_programming import StateValues
from stratagem.agent.tabular.solvers.query import Query
from stratagem.agent.tabular.solvers.solver import DEFAULT_MAX_BYTES, TabularSolver
from stratagem.agent.validation import ValidatedModel

_MAX_STORED_BYTES = 30 * 2**20  # A larger table is computed again when the file is read.


class StoredValueTable(ValidatedModel):
    """The optimal values. A layer is a step; the last one is the end, or the step that repeats forever."""

    states: StoredStates
    """The states."""
    values: StoredArray
    """[layer, state] an upper bound on the value."""
    errors: StoredArray
    """[layer] the most by which `values` exceeds the value of the policy that is greedy for them."""


class StateValueParameters(ValidatedModel):
    """The data of a `StateValuePolicy`."""

    table: StoredValueTable | None = None
    """The values, unless they are too many to store."""


class StateValuePolicy(FlatPolicy):
    """The policy that is greedy for the optimal state values of the flat model."""

    method = "dynamic-programming"

    @classmethod
    @override
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult | None:
        flat = previous.solution.flat if previous else flatten_for_solve(task, budget)
        initial_beliefs = flat and list_initial_beliefs(flat)
        if flat is None or not initial_beliefs:
            return None
        solution = get_initial_solution(flat)
        solver = solution.solver
        if solver.point_based:
            return None
        lower_bound = 0.0
        upper_bound = 0.0
        offsets = np.where(solver.problem.get_stage(0).transitions.is_allowed, 0.0, -np.inf)
        for probability, belief in initial_beliefs:
            _, values = solver.evaluate_actions(Query(0, belief, offsets), budget, task.rng)
            lower_bound += probability * values.best_lower
            upper_bound += probability * (values.best_lower + values.gap)
        return MethodResult(cls(solution), lower_bound, upper_bound=upper_bound)

    @classmethod
    @override
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        table = StateValueParameters.parse(parameters, PARAMETERS_PATH).table
        flat = flatten_for_file(model)
        if table is None:
            return cls(create_flat_solution(flat))
        path = (*PARAMETERS_PATH, "table")
        problem = build_decision_problem(flat)
        layer_count = len(problem.finite_stages) + 1
        stored_rows = table.states.find_stored_rows(flat, (*path, "states"))
        values = table.values.to_array("float64", (layer_count, problem.state_count), (*path, "values"))
        errors = table.errors.to_array("float64", (layer_count,), (*path, "errors"))
        if (errors < 0).any():
            raise make_corrupt_error(f"must be at least 0, got {errors.min():g}", (*path, "errors"))
        state_values = StateValues(np.ascontiguousarray(values[:, stored_rows]), errors)
        solver = TabularSolver(problem, state_values, DEFAULT_MAX_BYTES)
        return cls(FlatSolution(flat, solver.prepare_for_belief(get_initial_belief(flat), 0)))

    @override
    def serialize_parameters(self) -> StateValueParameters:
        flat = self.solution.flat
        state_values = self.solution.solver.state_values
        if state_values.upper.nbytes + flat.states.nbytes > _MAX_STORED_BYTES:
            return StateValueParameters()
        table = StoredValueTable(
            states=StoredStates.from_flat_model(flat),
            values=StoredArray.from_array(state_values.upper, "float64"),
            errors=StoredArray.from_array(state_values.errors, "float64"),
        )
        return StateValueParameters(table=table)
