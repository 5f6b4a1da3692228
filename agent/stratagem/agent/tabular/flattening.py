"""Flattens a mission: a breadth-first search over its joint states that records every transition.

The search stops as soon as the states that it has found imply more work than its limit.
"""

from contextlib import suppress
from math import inf, prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import Floats, Ints, States
from stratagem.agent.runtime.lru_cache import WeightedLruCache
from stratagem.agent.tabular import limits
from stratagem.agent.tabular.expansion import OPERATION_WORK
from stratagem.agent.tabular.flat_model import FlatModel, FlatStage
from stratagem.agent.tabular.joint_actions import enumerate_joint_actions
from stratagem.agent.tabular.layout import ObservationMode, build_layout
from stratagem.agent.tabular.limits import NotTabularError
from stratagem.agent.tabular.phases import BatchCost, FlatSpaces, Phase, expand_initial_state, group_steps
from stratagem.agent.tabular.reduction import (
    IneffectiveMergingError,
    Reducer,
    create_relevance_analysis,
    list_omitted_actions,
)
from stratagem.agent.tabular.row_keys import RowIndex
from stratagem.agent.tabular.step_network import get_step_network
from stratagem.agent.tabular.step_objectives import StepObjective, list_step_objectives

_BATCH_ROW_COUNT = 2**16  # The target, at which the columns of a batch stay in the processor's cache.
_MAX_BATCH_GROWTH = 8
_SETUP_WORK_PER_NODE = 500  # In each phase.

# A deep search has small batches. After this many of them, all combinations of the state columns are added at once,
# unless they outnumber the computed states by more than this factor.
_MAX_SEARCH_DEPTH = 64
_MAX_COMBINATIONS_PER_STATE = 256

# From this many entries, or this much work, the total is extrapolated from the cheapest batch, with this safety factor.
_MIN_EXTRAPOLATED_ENTRY_COUNT = 2**19
_MIN_EXTRAPOLATED_WORK = 1_000_000
_EXTRAPOLATION_MARGIN = 2

_CACHE_BYTES = 2**29
_MODEL_BYTES_PER_JSON_CHARACTER = 40
_MIN_CACHE_ENTRY_BYTES = 2**23  # Limits the number of entries.


class FlatteningOptions(NamedTuple):
    """The options of `get_flat_model`.

    Attributes:
        observations: The observations to include.
        has_all_states: Whether the states are all combinations of the state columns, in lexicographic order.
        max_work: The limit on `Expansion.work`, summed over all batches.
        max_state_work: The limit on that of one state, beyond which few states could be afforded.
        extra_early_nodes: Nodes that no action affects, to be sampled before the decision of their step.
        is_reduced: Whether a large model whose state is always known may omit actions and merge states.
    """

    observations: ObservationMode = "sufficient"
    has_all_states: bool = False
    max_work: int = limits.DEFAULT_MAX_WORK
    max_state_work: int = limits.DEFAULT_MAX_WORK
    extra_early_nodes: frozenset[int] = frozenset()
    is_reduced: bool = True


# A string is the message of a refusal.
_cache: WeightedLruCache[tuple[CompiledMission, FlatteningOptions], FlatModel | str] = WeightedLruCache(_CACHE_BYTES)


def get_flat_model(model: CompiledMission, options: FlatteningOptions, seed_states: States | None = None) -> FlatModel:
    """Return the flat form of `model`. Results are cached, and so are refusals.

    Args:
        model: The mission.
        options: The options.
        seed_states: [state, column] states to include although they may be unreachable. The result then replaces the
            cached model.

    Raises:
        NotTabularError: The mission is too large, or has priors, `as: evidence` or schedules.
    """
    result = _cache.get((model, options)) if seed_states is None else None
    if result is None:
        try:
            result = _flatten_mission(model, options, seed_states)
        except NotTabularError as error:
            if seed_states is not None:
                raise
            result = error.message
        byte_count = estimate_mission_bytes(model) + (0 if isinstance(result, str) else result.byte_count)
        _cache.put((model, options), result, {object(): max(byte_count, _MIN_CACHE_ENTRY_BYTES)})
    if isinstance(result, str):
        raise NotTabularError(result)
    return result


def estimate_mission_bytes(model: CompiledMission) -> int:
    """Return the approximate memory of `model`, which a cache entry keeps alive."""
    return _MODEL_BYTES_PER_JSON_CHARACTER * len(model.canonical_json)


def _flatten_mission(model: CompiledMission, options: FlatteningOptions, seed_states: States | None) -> FlatModel:
    with suppress(IneffectiveMergingError):
        return _Flattener(model, options, merges_states=True).build_model(seed_states)
    return _Flattener(model, options, merges_states=False).build_model(seed_states)


class _Flattener:
    """One attempt to flatten a mission."""

    def __init__(self, model: CompiledMission, options: FlatteningOptions, *, merges_states: bool) -> None:
        feature = "`schedules`" if model.actions.scheduled_actions else limits.find_unsupported_feature(model)
        if feature:
            raise NotTabularError(f"a mission with {feature} has no flat form; remove that feature")
        self._model = model
        self._options = options
        self._meter = limits.WorkMeter(options.max_work)
        self._entry_count = 0
        self._meter.check_work(_SETUP_WORK_PER_NODE * model.node_count + model.horizon)
        self._network = get_step_network(model)
        layout = build_layout(self._network, options.observations, options.extra_early_nodes)
        is_reduced = options.is_reduced and layout.is_fully_observed and not options.has_all_states
        omitted_actions = list_omitted_actions(model) if is_reduced else []
        self._actions = enumerate_joint_actions(model.actions, omitted_actions)
        if not len(self._actions.choices):
            raise NotTabularError("no joint action is within the capacities; raise them", ("resources",))
        action_columns = sorted(set(range(len(model.actions.specs))).difference(omitted_actions))
        choices = self._actions.choices[:, action_columns]
        self._radices = list(map(self._network.get_state_count, layout.state_columns))
        observation_radices = [self._network.get_state_count(column) + 1 for column in layout.observation_columns]
        self._spaces = FlatSpaces(
            layout, RowIndex(self._radices), RowIndex(observation_radices), action_columns, choices
        )
        self._step_objectives = list_step_objectives(model)
        self._step_phases = self._create_phases()
        self._phases = list(dict.fromkeys(self._step_phases))
        schedules = [phase.schedule for phase in self._phases]
        analysis = create_relevance_analysis(self._network, layout, schedules, action_columns) if is_reduced else None
        self._reducer = Reducer(analysis, choices, self._meter, merges_states=merges_states) if analysis else None
        operation_count = sum(phase.operation_count for phase in self._phases)
        self._work_per_state = operation_count * (1 if analysis else len(choices))
        self._fixed_batch_work = OPERATION_WORK * operation_count

    def build_model(self, seed_states: States | None) -> FlatModel:
        """Run the search from the initial states and from `seed_states` [state, column], and assemble the result."""
        spaces = self._spaces
        if self._options.has_all_states:
            self._add_all_states()
        if seed_states is not None:
            self._add_states(seed_states)
        initial_states, initial_weights = self._add_initial_states()
        self._search_states()

        observations = spaces.states.rows
        observation_ranks = None
        if not spaces.layout.is_fully_observed:
            observations, observation_ranks = np.unique(spaces.observations.rows, axis=0, return_inverse=True)
        return FlatModel(
            model=self._model,
            layout=spaces.layout,
            state_index=spaces.states,
            observations=observations,
            actions=self._actions.choices,
            initial_probabilities=np.bincount(initial_states, initial_weights, len(spaces.states.rows)),
            stages=self._build_stages(observation_ranks),
            relevance=self._reducer.merging_analysis if self._reducer else None,
        )

    def _create_phases(self) -> list[Phase]:
        """Return the phase [step - 1] of each step."""
        step_groups = group_steps(self._network, self._spaces.layout)
        self._meter.check_work(_SETUP_WORK_PER_NODE * self._model.node_count * len(step_groups))
        phase_by_step: dict[int, Phase] = {}
        for steps in step_groups:
            objectives = list(dict.fromkeys(self._step_objectives[step] for step in steps))
            phase_by_step |= dict.fromkeys(steps, Phase(self._network, self._spaces, steps[0], objectives))
        return [phase_by_step[step] for step in sorted(phase_by_step)]

    def _add_initial_states(self) -> tuple[Ints, Floats]:
        """Sample step 0 and the early nodes of step 1, and return the states with their probabilities."""
        state_columns = self._spaces.layout.state_columns
        expansion = expand_initial_state(self._network, state_columns, self._meter.check_work)
        self._meter.add_work(expansion.work)
        columns = [expansion.columns[self._network.shift_column(column, 1)] for column in state_columns]
        states = np.array(columns, np.int16).reshape(len(columns), len(expansion.weights)).T
        return self._add_states(states), expansion.weights

    def _add_states(self, states: States) -> Ints:
        """Add `states` [row, column] or equivalent ones, and return their indices."""
        state_index = self._spaces.states
        if self._reducer:
            states = self._reducer.merge_states(states, state_index)
        return state_index.add_rows(list(states.T), len(states))

    def _add_all_states(self) -> None:
        state_count = prod(self._radices)
        self._check_new_states(state_count)
        columns = np.indices(self._radices, np.int16).reshape(len(self._radices), state_count)
        self._spaces.states.add_rows(list(columns), state_count)

    def _search_states(self) -> None:
        """Compute the rows of every state, including those that this finds."""
        state_index = self._spaces.states
        done_count = 0
        batch_size = 1
        depth = 0
        min_entries_per_state = inf
        min_work_per_state = inf
        while done_count < len(state_index.rows):
            self._check_new_states(len(state_index.rows) - done_count)
            states = state_index.rows[done_count : done_count + batch_size]
            cost = self._add_batch(states)
            min_entries_per_state = min(min_entries_per_state, cost.entry_count / len(states))
            if done_count and self._entry_count > _MIN_EXTRAPOLATED_ENTRY_COUNT:
                _check_entry_count(int(min_entries_per_state * len(state_index.rows) / _EXTRAPOLATION_MARGIN))
            min_work_per_state = min(min_work_per_state, (cost.work - self._fixed_batch_work) / len(states))
            if self._meter.work > _MIN_EXTRAPOLATED_WORK:
                pending_count = len(state_index.rows) - done_count - len(states)
                self._meter.check_work(int(min_work_per_state * pending_count / _EXTRAPOLATION_MARGIN))
            done_count += len(states)
            depth += len(states) < batch_size
            if depth == _MAX_SEARCH_DEPTH and self._should_add_all_states(done_count):
                self._add_all_states()
            max_batch_size = _BATCH_ROW_COUNT * len(states) // cost.peak_row_count
            batch_size = max(1, min(max_batch_size, _MAX_BATCH_GROWTH * batch_size))

    def _add_batch(self, states: States) -> BatchCost:
        """Compute the rows of `states` [state, column] in every phase, and return the total cost."""

        def check_work(work: int) -> None:
            self._meter.check_work(work)
            max_work = self._fixed_batch_work + len(states) * self._options.max_state_work
            limits.check_limit(work, max_work, "operations for one state")

        costs = []
        for phase in self._phases:
            costs.append(phase.add_batch(states, check_work, self._reducer))
            self._meter.add_work(costs[-1].work)
            self._entry_count += costs[-1].entry_count
            _check_entry_count(self._entry_count)
        works, entry_counts, peak_row_counts = zip(*costs, strict=True)
        return BatchCost(sum(works), sum(entry_counts), max(peak_row_counts))

    def _should_add_all_states(self, done_count: int) -> bool:
        """Return whether a deep search is likely to find many of all combinations, and those fit the limits."""
        state_count = prod(self._radices)
        return (
            not (self._reducer and self._reducer.merging_analysis)
            and state_count <= _MAX_COMBINATIONS_PER_STATE * done_count
            and _EXTRAPOLATION_MARGIN * state_count * self._entry_count <= limits.MAX_ENTRIES * done_count
            and _EXTRAPOLATION_MARGIN * state_count * self._work_per_state <= self._options.max_work - self._meter.work
        )

    def _build_stages(self, observation_ranks: Ints | None) -> tuple[FlatStage, ...]:
        """Return the stage [step - 1] of each step. `observation_ranks` is the argument of `Phase.build_arrays`."""
        weighted_costs = self._model.objective.cost_weight * self._actions.costs
        unmasked_stages: dict[tuple[Phase, StepObjective], FlatStage] = {}
        for phase in self._phases:
            transitions, rewards = phase.build_arrays(observation_ranks)
            for objective, objective_rewards in zip(phase.objectives, rewards, strict=True):
                is_allowed = np.ones(len(weighted_costs), np.bool_)
                unmasked_stages[phase, objective] = FlatStage(
                    transitions, objective_rewards - weighted_costs, is_allowed
                )

        distinct_stages: dict[tuple[FlatStage, int], FlatStage] = {}
        stages = []
        for phase, objective, mask in zip(
            self._step_phases, self._step_objectives[1:], self._actions.step_masks, strict=True
        ):
            stage = unmasked_stages[phase, objective]
            stages.append(
                distinct_stages.setdefault((stage, id(mask)), FlatStage(stage.transitions, stage.rewards, mask))
            )
        return tuple(stages)

    def _check_new_states(self, state_count: int) -> None:
        """Raise `NotTabularError` if even one entry for each row of `state_count` more states would exceed a limit."""
        _check_entry_count(self._entry_count + state_count * len(self._actions.choices) * len(self._phases))
        self._meter.check_work(state_count * self._work_per_state)


def _check_entry_count(entry_count: int) -> None:
    limits.check_limit(entry_count, limits.MAX_ENTRIES, "probabilities and rewards")
