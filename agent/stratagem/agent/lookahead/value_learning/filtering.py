"""Assumed-density filtering: each scenario keeps one marginal for each hidden node (Boyen and Koller, 1998).

An update is one iteration of Pearl's belief propagation within a stage. It is exact for independent hidden chains with
their own sensors. Elsewhere it only makes the policy's inputs less precise, since the true states never depend on it.
"""

from stratagem.agent.lookahead.value_learning.instructions import InstructionColumn
from stratagem.agent.lookahead.value_learning.interpreter import (
    copy_rows,
    execute_routine,
    fill_rows,
    propagate_adjoints,
)
from stratagem.agent.lookahead.value_learning.scenarios import Scenarios
from stratagem.agent.lookahead.value_learning.tables import Code, EdgeColumn, NodeColumn
from stratagem.agent.lookahead.value_learning.vectors import (
    Singles,
    broadcast_number,
    load_row,
    store_row,
    take_maximum,
)
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, Rows
from stratagem.agent.runtime.jit import inline_subroutine, subroutine

# These floors let a belief recover from a wrong certainty, and keep all products above the subnormal range.
_MIN_PRIOR = 1e-6
_MIN_LIKELIHOOD = 1e-10
_MIN_MESSAGE = 1e-6  # Relative to the likelihood of the observations.


@subroutine
def _normalize_rows(rows: Singles, first_row: int, end_row: int) -> None:
    """Scale the rows `first_row:end_row` to a sum of 1, and raise them to `_MIN_LIKELIHOOD`."""
    total = broadcast_number(0.0)
    for row in range(first_row, end_row):
        total += load_row(rows, row)
    scale = broadcast_number(1.0) / total
    for row in range(first_row, end_row):
        store_row(rows, row, take_maximum(load_row(rows, row) * scale, _MIN_LIKELIHOOD))


@inline_subroutine
def _send_messages(
    code: Code, routine: int, edges: Ints, scenarios: Scenarios, first_plane: int, end_plane: int
) -> None:
    """Multiply the likelihoods of a node's hidden parents by the node's messages.

    The node's likelihood is affine in each parent's distribution, so its gradient gives its value for each state.
    """
    belief = scenarios.belief
    adjoints = scenarios.adjoints
    likelihoods = scenarios.likelihoods
    execute_routine(code, routine, belief)
    for index in range(code.offsets[routine], code.offsets[routine + 1]):
        store_row(adjoints, code.instructions[index, InstructionColumn.TARGET.value], 0.0)
    for edge in range(len(edges)):
        fill_rows(adjoints, edges[edge, EdgeColumn.FIRST_PLANE.value], edges[edge, EdgeColumn.END_PLANE.value], 0.0)
    copy_rows(likelihoods, adjoints, first_plane, end_plane)
    evidence = broadcast_number(_MIN_LIKELIHOOD)
    for plane in range(first_plane, end_plane):
        evidence += load_row(likelihoods, plane) * take_maximum(load_row(belief, plane), 0.0)
    propagate_adjoints(code, routine, belief, adjoints)

    scale = broadcast_number(1.0) / evidence
    for edge in range(len(edges)):
        first_parent_plane = edges[edge, EdgeColumn.FIRST_PLANE.value]
        end_parent_plane = edges[edge, EdgeColumn.END_PLANE.value]
        message_offset = edges[edge, EdgeColumn.FIRST_MESSAGE_ROW.value] - first_parent_plane
        intercept = evidence
        for plane in range(first_parent_plane, end_parent_plane):
            intercept -= load_row(adjoints, plane) * load_row(belief, plane)
        for plane in range(first_parent_plane, end_parent_plane):
            message = take_maximum((intercept + load_row(adjoints, plane)) * scale, _MIN_MESSAGE)
            store_row(scenarios.messages, plane + message_offset, message)
            store_row(likelihoods, plane, load_row(likelihoods, plane) * message)
        _normalize_rows(likelihoods, first_parent_plane, end_parent_plane)


@inline_subroutine
def _load_parents(edges: Ints, scenarios: Scenarios, has_sent_messages: bool) -> None:
    """Set the belief of a node's hidden parents to their posterior, without the messages that the node has sent."""
    for edge in range(len(edges)):
        first_plane = edges[edge, EdgeColumn.FIRST_PLANE.value]
        end_plane = edges[edge, EdgeColumn.END_PLANE.value]
        if not has_sent_messages:
            copy_rows(scenarios.posterior, scenarios.belief, first_plane, end_plane)
            continue
        message_offset = edges[edge, EdgeColumn.FIRST_MESSAGE_ROW.value] - first_plane
        for plane in range(first_plane, end_plane):
            message = load_row(scenarios.messages, plane + message_offset)
            store_row(scenarios.belief, plane, load_row(scenarios.posterior, plane) / message)
        _normalize_rows(scenarios.belief, first_plane, end_plane)


@inline_subroutine
def _predict_slots(code: Code, routines: Rows, slots: Ints, scenarios: Scenarios) -> None:
    """Set the belief of each hidden slot to its prior, and the likelihoods of each slot to its own observation's."""
    for slot in range(len(slots)):
        node = slots[slot, NodeColumn.NODE.value]
        if node != UNKNOWN and not slots[slot, NodeColumn.IS_KNOWN.value]:
            execute_routine(code, routines[node], scenarios.belief)
        is_observed = load_row(scenarios.truth, slots[slot, NodeColumn.OBSERVED_ROW.value])
        for plane in range(slots[slot, NodeColumn.FIRST_PLANE.value], slots[slot, NodeColumn.END_PLANE.value]):
            likelihood = is_observed * (load_row(scenarios.truth, plane) - 1.0) + 1.0
            store_row(scenarios.likelihoods, plane, take_maximum(likelihood, _MIN_LIKELIHOOD))


@subroutine
def update_beliefs(code: Code, routines: Rows, slots: Ints, all_edges: Ints, scenarios: Scenarios) -> None:
    """Condition the beliefs of a stage on its observations. The beliefs of its known nodes must already be true.

    Args:
        code: The circuit's routines.
        routines: [node] the routines of the step's program.
        slots: `Stage.filtered`.
        all_edges: `Stage.edges`.
        scenarios: The batch.
    """
    belief = scenarios.belief
    _predict_slots(code, routines, slots, scenarios)

    for slot in range(len(slots) - 1, -1, -1):
        edges = all_edges[slots[slot, NodeColumn.FIRST_EDGE.value] : slots[slot, NodeColumn.END_EDGE.value]]
        if slots[slot, NodeColumn.SENDS_MESSAGES.value] and len(edges):
            first_plane = slots[slot, NodeColumn.FIRST_PLANE.value]
            end_plane = slots[slot, NodeColumn.END_PLANE.value]
            routine = routines[slots[slot, NodeColumn.NODE.value]]
            _send_messages(code, routine, edges, scenarios, first_plane, end_plane)

    for slot in range(len(slots)):
        first_plane = slots[slot, NodeColumn.FIRST_PLANE.value]
        end_plane = slots[slot, NodeColumn.END_PLANE.value]
        if slots[slot, NodeColumn.IS_KNOWN.value]:
            copy_rows(scenarios.truth, belief, first_plane, end_plane)
            continue
        edges = all_edges[slots[slot, NodeColumn.FIRST_EDGE.value] : slots[slot, NodeColumn.END_EDGE.value]]
        if len(edges):
            _load_parents(edges, scenarios, slots[slot, NodeColumn.SENDS_MESSAGES.value] != 0)
            execute_routine(code, routines[slots[slot, NodeColumn.NODE.value]], belief)
        for plane in range(first_plane, end_plane):
            prior = take_maximum(load_row(belief, plane), _MIN_PRIOR)
            store_row(scenarios.posterior, plane, prior * load_row(scenarios.likelihoods, plane))
        _normalize_rows(scenarios.posterior, first_plane, end_plane)

    for slot in range(len(slots)):
        if not slots[slot, NodeColumn.IS_KNOWN.value]:
            first_plane = slots[slot, NodeColumn.FIRST_PLANE.value]
            copy_rows(scenarios.posterior, belief, first_plane, slots[slot, NodeColumn.END_PLANE.value])
