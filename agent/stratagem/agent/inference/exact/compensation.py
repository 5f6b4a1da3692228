"""Belief propagation between the mini-buckets of a schedule (edge deletion; Choi and Darwiche, 2006).

A mini-bucket sums over its variable without the tables of the other mini-buckets. Its compensation table approximates
those, as the product of their messages. Any positive compensation leaves backward sampling unbiased, and a good one
reduces the variance of the importance weights.
"""

from collections.abc import Iterator

import numpy as np

from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule, find_compensation_tables
from stratagem.agent.inference.exact.variable_elimination import compute_evidence_tables, get_log_entries
from stratagem.agent.inference.graph import Graph
from stratagem.agent.runtime.arrays import Floats, Ints, compute_offsets, concatenate_ranges

_STEP_SIZE = 0.6  # The weight of a new message against the previous one, in log space.
_MIN_LOG_MESSAGE = -60.0  # Relative to the greatest entry. Compensation must stay positive.
# Loopy belief propagation is overconfident, and a proposal that is too narrow gives heavy-tailed weights.
_TEMPERING_EXPONENT = 0.8


def iterate_compensation(
    graph: Graph, schedule: EliminationSchedule, parameter_values: Floats, excluded_slots: Ints
) -> Iterator[EliminationSchedule]:
    """Yield `schedule` with new compensation after each damped iteration of belief propagation, without end.

    Args:
        graph: The graph.
        schedule: A mini-bucket schedule for its plan-independent evidence.
        parameter_values: [row, 1] one parameter sample.
        excluded_slots: The states that are ruled out in addition to the evidence.
    """
    variables = schedule.scope[find_compensation_tables(graph, schedule), 0]
    state_counts = graph.state_count[variables]
    table_start = compute_offsets(state_counts)[:-1]
    slots = concatenate_ranges(graph.slot_start[variables], state_counts)
    is_differentiated = np.ones(schedule.root + 1, np.bool_)
    is_differentiated[: len(graph.state_count) + 1] = False
    derivative_entries = schedule.entry_start[-1] + schedule.compensation_entry

    def normalize_logs(logs: Floats) -> Floats:
        normalized: Floats = logs - np.maximum.reduceat(logs, table_start).repeat(state_counts)
        return normalized.clip(_MIN_LOG_MESSAGE)

    log_messages = np.zeros(len(slots))
    step_size = 1.0
    while True:
        # A mini-bucket's message is the derivative of the root by its compensation table.
        workspace = compute_evidence_tables(graph, schedule, parameter_values, excluded_slots, is_differentiated)
        log_derivatives = get_log_entries(workspace, derivative_entries)[:, 0]
        log_messages += step_size * (normalize_logs(np.nan_to_num(log_derivatives)) - log_messages)
        log_cavities = np.bincount(slots, log_messages)[slots] - log_messages
        schedule = schedule._replace(compensation=np.exp(normalize_logs(log_cavities)))
        step_size = _STEP_SIZE
        yield schedule._replace(compensation=schedule.compensation**_TEMPERING_EXPONENT)
