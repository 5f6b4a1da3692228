"""Builds an elimination schedule for each purpose, by running min-weight ordering under different stage constraints."""

from collections.abc import Iterator

import numpy as np

from stratagem.agent.inference.exact.elimination_schedule import (
    MAX_TABLE_SIZE,
    EliminationSchedule,
    find_compensation_tables,
)
from stratagem.agent.inference.exact.min_weight_ordering import build_schedule
from stratagem.agent.inference.graph import Graph
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints, concatenate_ranges

_NEGLIGIBLE_MULTIPLICATION_COUNT = 2000  # Below this, trying another order costs more than it can save.
_MAX_EXACT_OVERRUN_FACTOR = 30  # An exact schedule is still a candidate at this multiple of the requested work.
_SINGLE_PASS_OVERRUN_FACTOR = 8  # Without parameters one pass serves all samples, and costs less than trial runs.
_MIN_MINI_BUCKET_SIZE = 8  # Entries.
_TABLES_PER_VARIABLE = 3  # Typical for a mini-bucket schedule.


def build_full_schedule(graph: Graph, nodes_per_step: int) -> EliminationSchedule | None:
    """Return an exact schedule that sums out all hidden variables, or None if the graph is too wide."""
    return _find_cheapest_schedule(graph, np.arange(len(graph.state_count)) >= graph.input_count, nodes_per_step)


def build_evidence_schedule(graph: Graph, nodes_per_step: int) -> EliminationSchedule | None:
    """Return an exact schedule for the plan-independent evidence and its ancestors, or None if they are too wide."""
    return _find_cheapest_schedule(graph, graph.is_plan_independent, nodes_per_step)


def build_partial_schedule(graph: Graph, kept_count: int) -> EliminationSchedule | None:
    """Return an exact schedule whose root is a table over the first `kept_count` variables, or None if too wide."""
    is_included = np.arange(len(graph.state_count)) >= kept_count
    return _build_exact_schedule(graph, is_included, _make_single_stage(graph), 0)


def build_staged_schedule(graph: Graph, stages: Ints) -> EliminationSchedule | None:
    """Return an exact schedule that eliminates all variables by ascending `stages` [variable], or None if too wide."""
    return _build_exact_schedule(graph, np.ones(len(graph.state_count), np.bool_), stages, 0)


def build_mini_bucket_schedule(
    graph: Graph, stages: Ints, nodes_per_step: int, max_table_size: int
) -> EliminationSchedule:
    """Return a schedule for the plan-independent evidence that splits wide buckets.

    All compensation is 1, so the root is an upper bound. The arguments are those of `build_schedule`.
    """
    schedule = build_schedule(
        graph, graph.is_plan_independent, stages, nodes_per_step, max_table_size, allows_splitting=True
    )
    assert schedule is not None
    tables = find_compensation_tables(graph, schedule)
    entries = concatenate_ranges(schedule.entry_start[tables], np.diff(schedule.entry_start)[tables])
    return schedule._replace(compensation_entry=entries, compensation=np.ones(len(entries)))


def iterate_evidence_schedules(
    graph: Graph, nodes_per_step: int, max_multiplications: int
) -> Iterator[EliminationSchedule]:
    """Yield candidate schedules for sampling the ancestors of the plan-independent evidence.

    An exact schedule within `max_multiplications` is the only candidate, or within a multiple if the graph has no
    parameters. Otherwise there are two mini-bucket schedules, either of which may be a poor proposal, and then an exact
    one if its cost is tolerable.
    """
    exact_schedule = build_evidence_schedule(graph, nodes_per_step)
    overrun_factor = _SINGLE_PASS_OVERRUN_FACTOR if (graph.parameter_row == UNKNOWN).all() else 1
    if not exact_schedule or exact_schedule.multiplication_count > overrun_factor * max_multiplications:
        table_count = _TABLES_PER_VARIABLE * int(graph.is_plan_independent.sum())
        max_table_size = max(_MIN_MINI_BUCKET_SIZE, max_multiplications // table_count)
        yield build_mini_bucket_schedule(graph, _compute_causal_stages(graph, nodes_per_step), 0, max_table_size)
        yield build_mini_bucket_schedule(graph, _make_single_stage(graph), nodes_per_step, max_table_size)
    if exact_schedule and exact_schedule.multiplication_count <= _MAX_EXACT_OVERRUN_FACTOR * max_multiplications:
        yield exact_schedule


def _make_single_stage(graph: Graph) -> Ints:
    return np.zeros(len(graph.state_count), np.int64)


def _build_exact_schedule(
    graph: Graph, is_included: Bools, stages: Ints, nodes_per_step: int
) -> EliminationSchedule | None:
    return build_schedule(graph, is_included, stages, nodes_per_step, MAX_TABLE_SIZE, allows_splitting=False)


def _find_cheapest_schedule(graph: Graph, is_included: Bools, nodes_per_step: int) -> EliminationSchedule | None:
    """Return the better of an unconstrained order and a step-by-step order, or None if both are too wide.

    The first suits long chains that seldom interact, and the second a mission whose parts are all coupled.
    """
    unconstrained = _build_exact_schedule(graph, is_included, _make_single_stage(graph), 0)
    if unconstrained and unconstrained.multiplication_count < _NEGLIGIBLE_MULTIPLICATION_COUNT:
        return unconstrained
    chronological = _build_exact_schedule(graph, is_included, _make_single_stage(graph), nodes_per_step)
    candidates = [schedule for schedule in (unconstrained, chronological) if schedule]
    return min(candidates, key=lambda schedule: schedule.multiplication_count, default=None)


def _compute_causal_stages(graph: Graph, nodes_per_step: int) -> Ints:
    """Return stages under which backward sampling visits each variable right after its last parent.

    Sampling then cannot contradict what the parents make certain, and a chain of auxiliary nodes is not split: its
    current state summarizes the causes sampled so far. Unless `nodes_per_step` is 0, sampling also completes one step
    before the next.
    """
    parent_start = graph.parent_start.tolist()
    all_parents = graph.parents.tolist()
    positions = graph.network_variable.tolist()
    for variable in np.flatnonzero(graph.is_plan_independent).tolist():
        parents = all_parents[parent_start[variable] : parent_start[variable + 1]]
        if parents:
            step_start = positions[variable] // nodes_per_step * nodes_per_step if nodes_per_step else 0
            positions[variable] = max(step_start, *(positions[parent] for parent in parents))
    stages = np.empty(len(positions), np.int64)
    stages[np.argsort(positions, kind="stable")] = np.arange(len(positions), 0, -1)
    return stages
