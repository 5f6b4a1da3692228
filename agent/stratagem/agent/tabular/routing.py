"""Decides from a mission's size whether the tabular engine or the general one handles it.

The general engine unrolls the network, with a dense table for each variable, so a node with many states makes it large
and slow. The tabular engine needs few joint states instead. A mission uses it in two cases:

- It is *preferred*: the mission has rewards or a very large node, and is certain to fit the tabular limits.
  A closed-loop run also prefers it if the mission has a suitable factored model.
- It is *required*: the mission has a large node, and cannot be unrolled within the memory limit.
"""

from functools import lru_cache
from math import prod
from typing import Literal

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.graph import OPEN
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.schema import size_limits
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.requests import Settings
from stratagem.agent.runtime.arrays import UNKNOWN
from stratagem.agent.tabular import limits
from stratagem.agent.tabular.applicability import is_additive_decision_process, serves_all_steps
from stratagem.agent.tabular.factored.model import build_factored_model
from stratagem.agent.tabular.factored.value_iteration import FactoredSolution
from stratagem.agent.tabular.joint_actions import enumerate_joint_actions, has_limits_across_steps
from stratagem.agent.tabular.step_network import get_step_network

_MIN_LARGE_STATE_COUNT = 16  # Of an event or an effect.
_MIN_PREFERRED_DENSE_ENTRIES = 5000  # In one step of the general engine.
_MAX_BYTES_PER_DENSE_ENTRY = 500  # A generous bound, below which a mission needs no trial unrolling.
_CACHED_MISSION_COUNT = 32

# The limits of a factored model for which a run prefers the tabular engine.
_MAX_FACTORED_WORK = 15_000_000
_MAX_BACKUP_SECONDS = 0.06
_MAX_RANDOM_STATE_COUNT = 256  # The joint values of the state variables that have random transitions.

type Task = Literal["evaluate", "plan", "run"]


def is_tabular(model: CompiledMission, task: Task, settings: Settings) -> bool:
    """Return whether the tabular engine performs `task` for `model`.

    Raises:
        InvalidInput: Only the general engine has a feature that the task needs, and the mission is too large for it.
    """
    if not has_large_node(model):
        return False
    feature = _find_unsupported_feature(model, task)
    if feature:
        require_general_engine(model, feature)
        return False
    is_search = task != "evaluate"
    prefers_general = settings.method not in ("auto", "exact") or (
        is_search and (has_limits_across_steps(model) or settings.search != "auto" or settings.top > 1)
    )
    is_closed_loop = task == "run" and settings.policy == "replan"
    is_faster = (
        not prefers_general
        and _has_large_tables(model)
        and (_is_certain_to_fit(model) or (is_closed_loop and _has_narrow_factored_model(model)))
    )
    return is_faster or not can_unroll(model)


def has_tabular_filter(model: CompiledMission) -> bool:
    """Return whether the tabular filter computes the beliefs of `model` that no decision is made on.

    Raises:
        InvalidInput: The mission is too large for the general engine, and has priors or `as: evidence`.
    """
    return is_tabular(model, "evaluate", Settings()) or is_tabular(model, "run", Settings())


def require_general_engine(model: CompiledMission, feature: str) -> None:
    """Raise `InvalidInput`, which names `feature`, if the nodes of `model` are too large to unroll."""
    if has_large_node(model) and not can_unroll(model):
        name = max(model.chance_nodes, key=lambda name: len(model.nodes[model.chance_nodes[name]].states))
        raise InvalidInput(
            f"the mission is too large for {feature}: with the {len(model.nodes[model.chance_nodes[name]].states):,} "
            f"states of {name}, its {model.horizon:,} steps do not fit the memory limit when unrolled; "
            "shorten the horizon, or use fewer states",
            ("window" if model.mission.is_ongoing else "horizon",),
        )


def has_large_node(model: CompiledMission) -> bool:
    """Return whether the general engine may be slow on `model` because of the size of a single node."""
    return _find_max_state_count(model) >= _MIN_LARGE_STATE_COUNT


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def can_unroll(model: CompiledMission) -> bool:
    """Return whether the part of the network that the objective depends on fits the general engine's memory limit."""
    if count_dense_entries(model) * _MAX_BYTES_PER_DENSE_ENTRY <= size_limits.MAX_PLANNING_BYTES:
        return True
    plan_matrix = model.actions.make_idle_plan()
    plan_matrix[1:] = OPEN
    try:
        prune_network(model, History.create_initial(model), plan_matrix, model.objective.variables)
    except InvalidInput:
        return False
    return True


def _find_max_state_count(model: CompiledMission) -> int:
    return max((len(model.nodes[node].states) for node in model.chance_nodes.values()), default=0)


def _find_unsupported_feature(model: CompiledMission, task: Task) -> str | None:
    """Return the name of a feature that keeps the tabular engine from performing `task`, if there is one."""
    if feature := limits.find_unsupported_feature(model):
        return feature
    is_used_by_feature = {
        "a search under `constraints`": bool(model.objective.constraints),
        "a search over `schedules`": bool(model.actions.scheduled_actions),
        "a search under `criterion: weighted_snr`": model.objective.criterion.is_per_goal,
    }
    features = (feature for feature, is_used in is_used_by_feature.items() if is_used)
    return None if task == "evaluate" else next(features, None)


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def _has_large_tables(model: CompiledMission) -> bool:
    """Return whether the general engine is slow. With only goals and small nodes it is kept, since it reports more."""
    mission = model.mission
    has_rewards = mission.is_ongoing or not model.objective.rewards.is_empty
    if not has_rewards and _find_max_state_count(model) <= size_limits.MAX_DENSE_STATES:
        return False
    return count_dense_entries(model) >= _MIN_PREFERRED_DENSE_ENTRIES * model.horizon


def count_dense_entries(model: CompiledMission) -> float:
    """Return the states of each variable × the leaves and the branches of its diagram, summed over all variables."""
    network = model.network
    first_nodes = network.diagram_offsets[:-1]
    diagram_nodes = np.zeros(len(first_nodes), np.int64)  # [diagram] a network node that has it.
    diagram_nodes[network.variable_diagrams] = np.arange(len(network.variable_diagrams)) % model.node_count
    parents = (diagram_nodes.repeat(np.diff(network.diagram_offsets)) - network.parent_distances) % model.node_count
    row_counts = np.where(network.parent_distances > 0, network.state_counts[parents], 1)
    diagram_row_counts = np.add.reduceat(row_counts, first_nodes).astype(np.float64)
    return float(
        (diagram_row_counts[network.variable_diagrams].reshape(-1, model.node_count) @ network.state_counts).sum()
    )


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def _has_narrow_factored_model(model: CompiledMission) -> bool:
    """Return whether a factored model covers every state, and so little of it is random that plans evaluate quickly."""
    if not (is_additive_decision_process(model) and serves_all_steps(model)):
        return False
    try:
        factored = build_factored_model(model, limits.WorkMeter(_MAX_FACTORED_WORK), _MAX_BACKUP_SECONDS)
    except limits.NotTabularError:
        return False
    random_axes = {
        axis
        for transitions in {stage.transitions for stage in factored.stages}
        for factor in transitions.factors
        if len(factor.probability) > factor.rows.values.size
        for axis in factor.next_values
    }
    is_narrow = prod(factored.shape[axis] for axis in random_axes) <= _MAX_RANDOM_STATE_COUNT
    has_all_states = all((variable.labels != UNKNOWN).all() for variable in factored.variables)
    return is_narrow and has_all_states and FactoredSolution.create_initial(factored).can_keep_required_layers


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def _is_certain_to_fit(model: CompiledMission) -> bool:
    """Return whether the mission fits the tabular limits even if all states are reachable and no outcomes merge."""
    network = get_step_network(model)
    try:
        action_count = len(enumerate_joint_actions(model.actions).choices)
    except limits.NotTabularError:
        return False
    before_nodes = [node for node in model.chance_nodes.values() if model.nodes[node].observability == "before"]
    outcome_counts = network.outcome_counts[1:].max(axis=0).tolist()  # [node]
    early_count = prod(outcome_counts[node] for node in find_step_ancestors(network.model, before_nodes))
    state_count = early_count * prod(map(network.get_state_count, network.interface_columns))
    row_count = state_count * prod(outcome_counts[len(model.actions.specs) :])
    entry_count = (row_count + state_count) * action_count * len(set(network.phases[1:]))
    return (
        row_count <= limits.MAX_ROWS
        and entry_count <= limits.MAX_ENTRIES
        and entry_count * model.node_count <= limits.DEFAULT_MAX_WORK
    )
