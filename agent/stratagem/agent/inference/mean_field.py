"""Mean-field propagation (`--method factored`): forward inference that treats each variable's parents as independent.

This is the method of Tu et al., and the forward pass of the factored frontier algorithm. Each marginal is computed from
the parents' marginals by sending probability flow from the root of the variable's diagram to its leaves. The result is
cheap, smooth in the plan, and positive where no sampled scenario succeeds, but biased if parents are correlated.

Arrays are processed in `LANE_COUNT` lanes, so that the inner loops vectorize. Each lane is one plan under one parameter
sample.
"""

import numpy as np

from stratagem.agent.inference.graph import LEAF, Graph
from stratagem.agent.inference.query import Query
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States
from stratagem.agent.runtime.jit import allocating_kernel, inline_subroutine, subroutine

LANE_COUNT = 32
_MIN_PRODUCT = 1e-300  # A smaller product of probabilities is rounded up, so that it cannot underflow to 0.


@inline_subroutine
def _clear_rows(rows: Floats) -> None:
    for row in range(len(rows)):
        for lane in range(LANE_COUNT):
            rows[row, lane] = 0.0


@inline_subroutine
def _multiply_probabilities(left: float, right: float) -> float:
    """Return the product, which is 0 only if a factor is."""
    return max(left * right, min(left, right, _MIN_PRODUCT))


@inline_subroutine
def _propagate_flow(graph: Graph, variable: int, lane_parameters: Floats, marginals: Floats, flow: Floats) -> None:
    """Write a variable's rows of `marginals` [slot, lane]. `flow` [diagram node, lane] is scratch memory."""
    first_node = graph.diagram_start[variable]
    root = graph.diagram_start[variable + 1] - 1
    first_slot = graph.slot_start[variable]
    _clear_rows(flow[: root - first_node])
    _clear_rows(marginals[first_slot : first_slot + graph.state_count[variable]])
    for lane in range(LANE_COUNT):
        flow[root - first_node, lane] = 1.0
    for node in range(root, first_node - 1, -1):
        parent = graph.tested_variable[node]
        offset = graph.node_offset[node]
        source = node - first_node
        for state in range(graph.state_count[variable if parent == LEAF else parent]):
            if parent != LEAF:
                target = graph.branch_target[offset + state] - first_node
                parent_slot = graph.slot_start[parent] + state
                for lane in range(LANE_COUNT):
                    flow[target, lane] += _multiply_probabilities(flow[source, lane], marginals[parent_slot, lane])
            elif graph.parameter_row[offset + state] != UNKNOWN:
                row = graph.parameter_row[offset + state]
                for lane in range(LANE_COUNT):
                    term = _multiply_probabilities(flow[source, lane], lane_parameters[row, lane])
                    marginals[first_slot + state, lane] += term
            elif graph.probability[offset + state]:
                probability = graph.probability[offset + state]
                for lane in range(LANE_COUNT):
                    marginals[first_slot + state, lane] += _multiply_probabilities(flow[source, lane], probability)


@inline_subroutine
def _normalize_marginal(marginal: Floats, total: Floats) -> None:
    """Scale `marginal` [state, lane] to sum 1. Otherwise each step multiplies a rounding error by the parent count."""
    for lane in range(LANE_COUNT):
        total[lane] = 0.0
    for state in range(len(marginal)):
        for lane in range(LANE_COUNT):
            total[lane] += marginal[state, lane]
    for state in range(len(marginal)):
        for lane in range(LANE_COUNT):
            marginal[state, lane] /= total[lane]


@subroutine
def _apply_evidence(
    graph: Graph, variable: int, plans: States, lane_plans: Ints, marginals: Floats, log_evidence: Floats
) -> None:
    """Add the log likelihood to `log_evidence` [lane], and clamp the marginal. The ancestors are not updated."""
    first_slot = graph.slot_start[variable]
    action = graph.evidence_action[variable]
    for lane in range(LANE_COUNT):
        chosen_state = UNKNOWN if action == UNKNOWN else plans[lane_plans[lane], graph.plan_offset[action]] - 1
        for observed_state in (graph.observed_state[variable], np.int64(chosen_state)):
            if observed_state != UNKNOWN:
                log_evidence[lane] += np.log(marginals[first_slot + observed_state, lane])
                for state in range(graph.state_count[variable]):
                    marginals[first_slot + state, lane] = state == observed_state


@subroutine
def _compute_output(graph: Graph, query: Query, output: int, marginals: Floats, lane: int) -> float:
    """Return one output of `query` in one lane, with the variables of a conjunction taken as independent."""
    value: float = query.constant[output]
    term = query.term_start[output]
    end = query.term_start[output + 1]
    while term < end:
        variable = query.variable[term]
        if output >= query.conjunction_count:
            value += query.weight[term] * marginals[graph.slot_start[variable] + query.state[term], lane]
            term += 1
            continue
        allowed_probability = 0.0
        for state in range(graph.state_count[variable]):
            if term < end and query.variable[term] == variable and query.state[term] == state:
                term += 1
            else:
                allowed_probability += marginals[graph.slot_start[variable] + state, lane]
        value = _multiply_probabilities(value, allowed_probability)
    return value


@allocating_kernel
def evaluate_mean_field(  # noqa: C901
    graph: Graph, query: Query, plans: States, parameter_values: Floats
) -> tuple[Floats, Floats]:
    """Evaluate `query` for each of the flat `plans` under each column of `parameter_values` [row, sample].

    Returns:
        The outputs [plan, output, sample], and the log probability of the evidence [plan, sample].
    """
    row_count, sample_count = parameter_values.shape
    pair_count = len(plans) * sample_count
    max_node_count = 0
    for variable in range(len(graph.state_count)):
        max_node_count = max(max_node_count, graph.diagram_start[variable + 1] - graph.diagram_start[variable])
    values = np.zeros((len(plans), len(query.constant), sample_count))
    log_evidence = np.zeros((len(plans), sample_count))
    marginals = np.empty((graph.slot_start[-1], LANE_COUNT))
    flow = np.empty((max_node_count, LANE_COUNT))
    lane_parameters = np.empty((row_count, LANE_COUNT))
    lane_log_evidence = np.zeros(LANE_COUNT)
    lane_plans = np.zeros(LANE_COUNT, np.int64)
    lane_samples = np.zeros(LANE_COUNT, np.int64)
    for first_pair in range(0, pair_count, LANE_COUNT):
        for lane in range(LANE_COUNT):
            # Surplus lanes repeat the last pair.
            lane_plans[lane], lane_samples[lane] = divmod(min(first_pair + lane, pair_count - 1), sample_count)
            lane_log_evidence[lane] = 0.0
            for row in range(row_count):
                lane_parameters[row, lane] = parameter_values[row, lane_samples[lane]]
        _clear_rows(marginals[: graph.slot_start[graph.input_count]])
        for variable in range(len(graph.state_count)):
            first_slot = graph.slot_start[variable]
            if variable < graph.input_count:
                for lane in range(LANE_COUNT):
                    marginals[first_slot + plans[lane_plans[lane], graph.plan_offset[variable]], lane] = 1.0
                continue
            _propagate_flow(graph, variable, lane_parameters, marginals, flow)
            _normalize_marginal(marginals[first_slot : graph.slot_start[variable + 1]], flow[0])
            if graph.observed_state[variable] != UNKNOWN or graph.evidence_action[variable] != UNKNOWN:
                _apply_evidence(graph, variable, plans, lane_plans, marginals, lane_log_evidence)
        for lane in range(LANE_COUNT):
            plan = lane_plans[lane]
            sample = lane_samples[lane]
            log_evidence[plan, sample] = lane_log_evidence[lane]
            for output in range(len(query.constant)):
                values[plan, output, sample] = _compute_output(graph, query, output, marginals, lane)
    return values, log_evidence
