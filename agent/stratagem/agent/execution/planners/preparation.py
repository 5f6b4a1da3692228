"""The one-time precomputation of dynamic programming, and the choice between a flat and a factored model.

A flat model has only the reachable states, and may have hidden state. A factored one has all combinations of its
variables, but needs no transition matrix, and its solution can continue during the run. The limits count operations and
not time, so that the choice of a planner is the same on every machine.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stratagem.agent.execution.planners.factored_policy import SLICE_FRACTION
from stratagem.agent.execution.planners.flat_policy import (
    FlatSolution,
    build_decision_problem,
    create_flat_solution,
    exceeds_value_memory,
    extend_to_window,
    get_initial_belief,
)
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.ongoing.shifting import is_stationary
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.lru_cache import WeightedLruCache
from stratagem.agent.tabular.applicability import is_additive_decision_process, serves_all_steps
from stratagem.agent.tabular.factored.model import build_factored_model
from stratagem.agent.tabular.factored.value_iteration import MICROSECONDS_PER_SECOND, MIN_USEFUL_DEPTH, FactoredSolution
from stratagem.agent.tabular.flattening import FlatteningOptions, estimate_mission_bytes, get_flat_model
from stratagem.agent.tabular.layout import build_layout
from stratagem.agent.tabular.limits import WORK_PER_SECOND, NotTabularError, WorkMeter
from stratagem.agent.tabular.solvers.point_based import estimate_trial_seconds
from stratagem.agent.tabular.solvers.query import Query
from stratagem.agent.tabular.solvers.solver import TabularSolver
from stratagem.agent.tabular.step_network import get_step_network

PREPARATION_TIME_FRACTION = 0.25  # Of the time limit: to build a model, and again to solve it for observed states.

# The least time for each of the two stages, in a mission whose precomputation serves all later steps.
MIN_FLAT_MDP_SECONDS = 1.0
_MIN_FLAT_POMDP_SECONDS = 0.3  # A larger model's search would be slow, and so is the attempt to flatten it.
_MIN_FACTORED_SECONDS = 0.3

_SMALL_FLAT_MDP_SECONDS = 0.04  # Below this, a flat model is preferred to a factored one.
_MIN_AFFORDABLE_STATE_COUNT = 50  # Flattening gives up at a state so costly that fewer like it would fit.
_MIN_STATE_WORK = 500_000  # It never does so below this work.
_INITIAL_SEARCH_MICROSECONDS = 250_000  # For a point-based search from the initial belief.
_ENTRIES_PER_SECOND = 4e8  # In backups of all states.
_MAX_TRIAL_TIME_FRACTION = 0.7  # Of the time limit. With longer trials, the policy improves too slowly.
_SHORT_TRIAL_SECONDS = 0.04  # The initial search then gives a good policy, however short the decisions are.

# A factored solution must be useful within this fraction of the run's steps, or of this many if they are more.
_MAX_WAITING_FRACTION = 0.2
_MAX_COUNTED_STEP_COUNT = 100
_TABULAR_ENGINE_SECONDS = 8.0  # Stands for the time limit of a run that has no other closed-loop planner.

_CACHE_BYTES = 2**29
_MIN_CACHE_ENTRY_BYTES = 2**23  # Limits the number of entries.


class PreparedSolutions(NamedTuple):
    """The solutions that a run starts with, of which at most one is present."""

    flat: FlatSolution | None = None
    factored: FactoredSolution | None = None


# By the mission, and by the time limit or None. The value has the mission for which it was prepared.
_cache: WeightedLruCache[tuple[str, float | None], tuple[CompiledMission, PreparedSolutions]] = WeightedLruCache(
    _CACHE_BYTES
)


def has_small_flat_model(model: CompiledMission) -> bool:
    """Return whether the mission is flattened so quickly that a factored model has no advantage."""
    try:
        get_flat_model(model, create_flattening_options(_SMALL_FLAT_MDP_SECONDS))
    except NotTabularError:
        return False
    return True


def prepare_solutions(model: CompiledMission, decision_seconds: float) -> PreparedSolutions:
    """Return the warm start of a run whose decisions have that time limit. It is empty if the mission does not suit."""
    if not is_additive_decision_process(model):
        return PreparedSolutions()
    return _get_cached_solutions(model, decision_seconds, lambda: _select_solutions(model, decision_seconds))


def prepare_large_solutions(model: CompiledMission) -> PreparedSolutions:
    """Return solutions within the limits of the tabular engine, for a mission without limits across steps."""

    def solve_model() -> PreparedSolutions:
        with suppress(NotTabularError):
            flat = get_flat_model(model, FlatteningOptions())
            if not exceeds_value_memory(flat):
                return PreparedSolutions(create_flat_solution(flat))
        if not is_additive_decision_process(model):
            return PreparedSolutions()
        return PreparedSolutions(factored=_create_factored_solution(model, _TABULAR_ENGINE_SECONDS))

    return _get_cached_solutions(model, None, solve_model)


def _get_cached_solutions(
    model: CompiledMission, decision_seconds: float | None, prepare: Callable[[], PreparedSolutions]
) -> PreparedSolutions:
    """Return the cached result of `prepare`. The windows of a stationary mission share it."""
    is_shared = model.mission.is_ongoing and is_stationary(model)
    key = (model.mission.model_dump_json(exclude={"window"}) if is_shared else model.digest, decision_seconds)
    entry = _cache.get(key)
    if entry is None or entry[0].nodes != model.nodes:
        entry = (model, prepare())
        _cache.put(key, entry, {object(): max(_estimate_bytes(*entry), _MIN_CACHE_ENTRY_BYTES)})
    prepared_model, solutions = entry
    if solutions.flat and prepared_model is not model:
        return solutions._replace(flat=extend_to_window(solutions.flat, model))
    return solutions


def _estimate_bytes(model: CompiledMission, solutions: PreparedSolutions) -> int:
    byte_count = estimate_mission_bytes(model)
    if solutions.flat:
        byte_count += solutions.flat.flat.byte_count + solutions.flat.solver.byte_count
    if solutions.factored:
        byte_count += solutions.factored.model.byte_count + solutions.factored.byte_count
    return byte_count


def _select_solutions(model: CompiledMission, decision_seconds: float) -> PreparedSolutions:
    """Return the first that fits of a small flat model, a complete factored one, any flat one and any factored one."""
    seconds = PREPARATION_TIME_FRACTION * decision_seconds
    if not serves_all_steps(model):
        return PreparedSolutions(_create_flat_solution(model, seconds, decision_seconds))
    if not build_layout(get_step_network(model), "sufficient", ()).is_fully_observed:
        return PreparedSolutions(_create_flat_solution(model, max(seconds, _MIN_FLAT_POMDP_SECONDS), decision_seconds))

    flat_seconds = max(seconds, MIN_FLAT_MDP_SECONDS)
    if flat := _create_flat_solution(model, flat_seconds, decision_seconds, _SMALL_FLAT_MDP_SECONDS):
        return PreparedSolutions(flat)
    factored = _create_factored_solution(model, decision_seconds)
    factored_seconds = max(seconds, _MIN_FACTORED_SECONDS)
    is_slow = factored is None or factored.estimate_remaining_seconds(step=2) > factored_seconds
    if is_slow and (flat := _create_flat_solution(model, flat_seconds, decision_seconds)):
        return PreparedSolutions(flat)
    if factored is None:
        return PreparedSolutions()
    return PreparedSolutions(
        factored=factored.run_backups(2, ComputeBudget(max_evaluations=MICROSECONDS_PER_SECOND * factored_seconds))
    )


def _create_factored_solution(model: CompiledMission, decision_seconds: float) -> FactoredSolution | None:
    """Return a solution without backups, or None if they would not become useful early in a run."""
    if not serves_all_steps(model):
        return None
    seconds = max(PREPARATION_TIME_FRACTION * decision_seconds, _MIN_FACTORED_SECONDS)
    slice_seconds = SLICE_FRACTION * decision_seconds
    max_backup_seconds = max(slice_seconds, seconds / MIN_USEFUL_DEPTH)
    try:
        factored = build_factored_model(model, WorkMeter(WORK_PER_SECOND * seconds), max_backup_seconds)
    except NotTabularError:
        return None
    solution = FactoredSolution.create_initial(factored)
    step_count = _MAX_COUNTED_STEP_COUNT if factored.is_ongoing else min(model.horizon, _MAX_COUNTED_STEP_COUNT)
    if factored.backup_seconds <= slice_seconds:
        seconds += _MAX_WAITING_FRACTION * step_count * slice_seconds
    is_early = solution.estimate_remaining_seconds(2, MIN_USEFUL_DEPTH) <= seconds
    return solution if is_early and solution.can_keep_required_layers else None


def _create_flat_solution(
    model: CompiledMission, seconds: float, decision_seconds: float, flattening_seconds: float | None = None
) -> FlatSolution | None:
    """Flatten the mission within `flattening_seconds` or else `seconds`, and solve it within `seconds`, if it fits."""
    try:
        flat = get_flat_model(model, create_flattening_options(flattening_seconds or seconds))
    except NotTabularError:
        return None
    problem = build_decision_problem(flat)
    max_entry_count = _ENTRIES_PER_SECOND * seconds
    entry_count = sum(len(stage.transitions.probability) for stage in problem.stages)
    if entry_count > max_entry_count or exceeds_value_memory(flat):
        return None

    belief = get_initial_belief(flat)
    solver = TabularSolver.create_initial(problem, max_entry_count).prepare_for_belief(belief, 0)
    if solver.point_based:
        has_initial_search = serves_all_steps(model)
        max_trial_seconds = max(_MAX_TRIAL_TIME_FRACTION * decision_seconds, _SHORT_TRIAL_SECONDS * has_initial_search)
        if estimate_trial_seconds(problem, solver.point_based) > max_trial_seconds:
            return None
        if has_initial_search:
            query = Query(0, belief, np.zeros(problem.action_count))
            budget = ComputeBudget(max_evaluations=_INITIAL_SEARCH_MICROSECONDS)
            solver, _ = solver.evaluate_actions(query, budget, np.random.default_rng(0))
    return FlatSolution(flat, solver)


def create_flattening_options(seconds: float) -> FlatteningOptions:
    """Return the options with which flattening gives up after about `seconds`."""
    max_work = int(WORK_PER_SECOND * seconds)
    return FlatteningOptions(
        max_work=max_work, max_state_work=max(max_work // _MIN_AFFORDABLE_STATE_COUNT, _MIN_STATE_WORK)
    )
