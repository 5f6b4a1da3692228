"""Turns the inputs of a graph into decision variables, so that one elimination covers many plans.

A decision variable is eliminated by a maximum (`upper_bound`) or kept as an axis (`plan_value_table`). Neither gives
marginals, so a query must first be rewritten as a non-negative combination of events, with one forward pass for each.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.graph import LEAF, Graph
from stratagem.agent.inference.query import Query, get_terms, split_slots
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints


class EventMixture(NamedTuple):
    """Outputs of the form `constant + coefficient @ P(event)`. An event holds if none of its excluded slots does.

    Attributes:
        constant: [output]
        coefficient: [output, event] never negative, so upper bounds on the events give upper bounds on the outputs.
        is_excluded: [event, slot]
    """

    constant: Floats
    coefficient: Floats
    is_excluded: Bools


class _Event(NamedTuple):
    output: int
    coefficient: float
    excluded_slots: Ints


def convert_inputs_to_variables(graph: Graph) -> Graph:
    """Return a graph without inputs, in which each former input has one leaf with the weight 1 for every state."""
    input_count = graph.input_count
    new_entry_count = graph.slot_start[input_count]
    shifted_offsets = np.where(graph.tested_variable == LEAF, graph.node_offset + new_entry_count, graph.node_offset)
    return graph._replace(
        input_count=0,
        plan_offset=graph.plan_offset[:0],
        diagram_start=np.concatenate((np.arange(input_count), graph.diagram_start[input_count:] + input_count)),
        tested_variable=np.concatenate((np.full(input_count, LEAF), graph.tested_variable)),
        node_offset=np.concatenate((graph.slot_start[:input_count], shifted_offsets)),
        branch_target=graph.branch_target + input_count,
        probability=np.concatenate((np.ones(new_entry_count), graph.probability)),
        parameter_row=np.concatenate((np.full(new_entry_count, UNKNOWN), graph.parameter_row)),
    )


def build_event_mixture(graph: Graph, query: Query, negated_outputs: Sequence[int] = ()) -> EventMixture:
    """Rewrite the outputs of `query`, followed by the negatives of the sums `negated_outputs`.

    The weights on one variable are written as their minimum, plus each increment to the next distinct weight times the
    probability of a weight at least that high (the layer-cake representation).
    """
    signed_outputs = [(output, 1) for output in range(len(query.constant))]
    signed_outputs += [(output, -1) for output in negated_outputs]
    constant = np.zeros(len(signed_outputs))
    events: list[_Event] = []
    for row, (output, sign) in enumerate(signed_outputs):
        slots, term_weights = get_terms(graph, query, output)
        if output < query.conjunction_count:
            events.append(_Event(row, query.constant[output], slots))
            continue
        constant[row] = sign * query.constant[output]
        for first_slot, state_weights in _iterate_state_weights(graph, slots, sign * term_weights):
            levels = np.unique(state_weights)
            constant[row] += levels[0]
            for level, increment in zip(levels[1:], np.diff(levels), strict=True):
                events.append(_Event(row, increment, first_slot + np.flatnonzero(state_weights < level)))

    event_count = max(len(events), 1)  # At least one pass is needed for the probability of the evidence.
    coefficient = np.zeros((len(signed_outputs), event_count))
    is_excluded = np.zeros((event_count, graph.slot_start[-1]), np.bool_)
    for index, event in enumerate(events):
        coefficient[event.output, index] = event.coefficient
        is_excluded[index, event.excluded_slots] = True
    return EventMixture(constant, coefficient, is_excluded)


def _iterate_state_weights(graph: Graph, slots: Ints, weights: Floats) -> Iterator[tuple[int, Floats]]:
    """Yield the first slot and the total weights [state] of each variable among `slots`."""
    slot_weights = np.bincount(slots, weights, graph.slot_start[-1]).astype(np.float64, copy=False)
    variables, _ = split_slots(graph, slots)
    for variable in np.unique(variables):
        yield graph.slot_start[variable], slot_weights[graph.slot_start[variable] : graph.slot_start[variable + 1]]
