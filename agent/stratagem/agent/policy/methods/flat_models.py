"""What the methods on a mission's flat model share: that model, its states in a file, and a run's use of a solver."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self, override
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from pydantic import Field

from stratagem.agent.errors import FieldPath
from stratagem.agent.execution.planners.dynamic_programming import plan_with_dynamic_programming
from stratagem.agent.execution.planners.flat_policy import (
    FlatSolution,
    create_flat_solution,
    exceeds_value_memory,
    extend_to_window,
)
from stratagem.agent.execution.planners.interface import PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.execution.planners.preparation import MIN_FLAT_MDP_SECONDS, create_flattening_options
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.ongoing.node_keys import index_nodes_by_key
from stratagem.agent.model.ongoing.shifting import is_stationary
from stratagem.agent.policy.file_format import POLICY_FILE_PATH
from stratagem.agent.policy.interface import SavedPolicy, SolveTask
from stratagem.agent.policy.methods.set_up import run_set_up
from stratagem.agent.policy.stored_arrays import StoredArray, make_corrupt_error
from stratagem.agent.runtime.arrays import UNKNOWN, Ints
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.evidence import StepEvidence
from stratagem.agent.tabular.expansion import JointTable
from stratagem.agent.tabular.flat_model import FlatModel
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.forward_pass import compute_joint_table
from stratagem.agent.tabular.joint_actions import has_limits_across_steps
from stratagem.agent.tabular.layout import Layout
from stratagem.agent.tabular.limits import DEFAULT_MAX_WORK, WORK_PER_SECOND, NotTabularError, find_unsupported_feature
from stratagem.agent.tabular.planner import compute_initial_tabular_belief
from stratagem.agent.tabular.planning_belief import locate_table
from stratagem.agent.tabular.routing import is_tabular
from stratagem.agent.tabular.solvers.problem import SparseBelief
from stratagem.agent.tabular.solvers.solver import TabularSolver
from stratagem.agent.tabular.step_network import MISSED_GOAL_COLUMN, get_step_network
from stratagem.agent.validation import ValidatedModel

_FLATTENING_FRACTION = 0.4  # Of the budget.
_MAX_FLATTENING_SECONDS = DEFAULT_MAX_WORK / WORK_PER_SECOND  # Reading a file must be able to repeat the flattening.
_MAX_COLUMN_COUNT = 100_000

# The cache of `get_flat_model` distinguishes work limits, although they do not change a result.
_flat_models: WeakValueDictionary[CompiledMission, FlatModel] = WeakValueDictionary()
_initial_solvers: WeakKeyDictionary[FlatModel, TabularSolver] = WeakKeyDictionary()


class FlatPolicy(SavedPolicy):
    """A policy that a solver of the flat model represents."""

    def __init__(self, solution: FlatSolution) -> None:
        self._solution = solution

    @property
    def solution(self) -> FlatSolution:
        """The flat model with its solver."""
        return self._solution

    @property
    @override
    def byte_count(self) -> int:
        return self._solution.flat.byte_count + self._solution.solver.byte_count

    @override
    def create_warm_start(self, model: CompiledMission, step_offset: int) -> WarmStart | None:
        flat_model = self._solution.flat.model
        if model is flat_model:
            return WarmStart(flat_solution=self._solution)
        if model.nodes != flat_model.nodes:
            return None
        return WarmStart(flat_solution=extend_to_window(self._solution, model))

    @override
    def select_action(self, context: DecisionContext) -> PlannerOutput | None:
        return None if context.objective.is_conjunctive else plan_with_dynamic_programming(context)


class StoredStates(ValidatedModel):
    """The states of a flat model, in the order in which a file's other arrays list them."""

    columns: Annotated[list[str], Field(max_length=_MAX_COLUMN_COUNT)]
    """The key of each state variable, such as "node/stock@-1" for `stock` at the previous step."""
    states: StoredArray
    """[state, column] the position of each variable's value among the states of its node."""

    @classmethod
    def from_flat_model(cls, flat: FlatModel) -> Self:
        """Return the states of `flat`, in its order."""
        return cls(
            columns=list_column_keys(flat.model, flat.layout.state_columns),
            states=StoredArray.from_array(flat.states, "int16"),
        )

    def find_stored_rows(self, flat: FlatModel, field_path: FieldPath) -> Ints:
        """Return the position [state] in the file of each state of `flat`.

        Raises:
            InvalidInput: The stored states are not those of `flat`.
        """
        keys = list_column_keys(flat.model, flat.layout.state_columns)
        if sorted(keys) != sorted(self.columns):
            raise make_corrupt_error("must be the mission's state variables", (*field_path, "columns"))
        states_path = (*field_path, "states")
        states = self.states.to_array("int16", flat.states.shape, states_path)
        position_by_key = {key: position for position, key in enumerate(self.columns)}
        states = states[:, [position_by_key[key] for key in keys]]
        state_counts = list(map(get_step_network(flat.model).get_state_count, flat.layout.state_columns))
        stored_rows = np.full(len(states), UNKNOWN)
        if ((states >= 0) & (states < state_counts)).all():
            flat_states = flat.state_index.find_rows(list(np.ascontiguousarray(states.T)), len(states))
            is_found = flat_states != UNKNOWN
            stored_rows[flat_states[is_found]] = np.flatnonzero(is_found)
        if (stored_rows == UNKNOWN).any():
            raise make_corrupt_error("must list each of the mission's reachable states once", states_path)
        return stored_rows


class InitialBelief(NamedTuple):
    """The belief at the first decision after one outcome of the `seen: before` nodes, with its probability."""

    probability: float
    belief: SparseBelief


def flatten_for_solve(task: SolveTask, budget: ComputeBudget) -> FlatModel | None:
    """Return the flat model, or None if `budget` is too small or is stopped, or if the model would not be exact."""
    model = task.model
    objective = model.objective
    is_on_tabular_engine = is_tabular(model, "run", task.settings)
    if objective.criterion.is_per_goal or (objective.is_conjunctive and not is_on_tabular_engine):
        return None
    if not _is_representable(model):
        return None
    seconds = min(max(_FLATTENING_FRACTION * budget.seconds, MIN_FLAT_MDP_SECONDS), _MAX_FLATTENING_SECONDS)
    options = FlatteningOptions() if is_on_tabular_engine else create_flattening_options(seconds)
    try:
        flat = run_set_up(lambda: _get_flat_model(model, options), budget)
    except NotTabularError:
        return None
    return None if flat is None or exceeds_value_memory(flat) else flat


def flatten_for_file(model: CompiledMission) -> FlatModel:
    """Return the flat model that a policy file refers to.

    Raises:
        InvalidInput: The mission has none.
    """
    error = make_corrupt_error("needs a mission whose states can be enumerated", (*POLICY_FILE_PATH, "method"))
    try:
        flat = _get_flat_model(model, FlatteningOptions()) if _is_representable(model) else None
    except NotTabularError:
        raise error from None
    if flat is None or exceeds_value_memory(flat):
        raise error
    return flat


def get_initial_solution(flat: FlatModel) -> FlatSolution:
    """Return the result of `create_flat_solution`, which one `solve` needs several times."""
    if flat not in _initial_solvers:
        _initial_solvers[flat] = create_flat_solution(flat).solver
    return FlatSolution(flat, _initial_solvers[flat])


def list_initial_beliefs(flat: FlatModel) -> list[InitialBelief] | None:
    """Return the beliefs of the first decision; None if they are too many, or `flat` lacks the `observed` evidence."""
    try:
        tables = list_initial_tables(flat.model, flat.layout)
    except NotTabularError:
        return None
    beliefs = []
    for probability, table in tables:
        belief = locate_table(table, flat)
        if belief is None:
            return None
        beliefs.append(InitialBelief(probability, belief))
    return beliefs


def list_initial_tables(model: CompiledMission, layout: Layout) -> list[tuple[float, JointTable]]:
    """Return each outcome of the `seen: before` nodes of step 1, as its probability and the distribution of the state.

    Raises:
        NotTabularError: They are too many, or the mission's `observed` evidence is on a node that is not early.
    """
    belief = compute_initial_tabular_belief(model)
    evidence = StepEvidence.from_history(model, belief.history, 1)
    if not evidence.list_reported_nodes(model) <= layout.early_nodes:
        raise NotTabularError("the state before the first decision lacks a node of `observed`")
    # A node outside the state may still tell about it, unless it has no parents.
    observed_nodes = [
        node
        for node in model.observation_nodes.values()
        if model.nodes[node].observability == "before" and (node in layout.state_columns or model.lagged_parents[node])
    ]
    table = compute_joint_table(model, belief.table, 1, evidence, sorted({*layout.state_columns, *observed_nodes}))
    keys = np.array([np.zeros(len(table.probabilities)), *(table.columns[node] for node in observed_nodes)])
    order = np.lexsort(keys)
    tables = []
    for rows in np.split(order, 1 + np.flatnonzero(np.diff(keys[:, order]).any(axis=0))):
        weights = table.probabilities[rows]
        columns = {column: table.columns[column][rows] for column in layout.state_columns}
        tables.append((float(weights.sum() / table.probabilities.sum()), JointTable(columns, weights / weights.sum())))
    return tables


def _is_representable(model: CompiledMission) -> bool:
    """Return whether a flat model would have all of the mission's limits, and all steps of an ongoing one."""
    if not model.actions.specs or model.objective.constraints:
        return False
    if has_limits_across_steps(model) or find_unsupported_feature(model):
        return False
    return not model.mission.is_ongoing or is_stationary(model)


def _get_flat_model(model: CompiledMission, options: FlatteningOptions) -> FlatModel:
    flat = _flat_models.get(model)
    if flat is None:
        flat = get_flat_model(model, options)
        _flat_models[model] = flat
    return flat


def list_column_keys(model: CompiledMission, columns: Sequence[int]) -> list[str]:
    """Return a key for each of the state `columns` that does not depend on the order of the compiled nodes."""
    key_by_node = {node: key for key, node in index_nodes_by_key(model).items()}
    key_by_node |= {action: f"action/{name}" for action, name in enumerate(model.actions.names)}
    keys = []
    for column in columns:
        step, node = model.split_variable(column)
        node_key = key_by_node.get(node, f"auxiliary/{node}")
        keys.append("missed goal" if column == MISSED_GOAL_COLUMN else f"{node_key}@{step}")
    return keys
