"""Linear cost model: estimated run time, in seconds on one core, as a function of problem size.

The estimates size the work (sample counts, inference method, search depth) so that it fits a time limit. They are
fixed rather than measured, so a run under an evaluation limit is reproducible on any machine. Every function takes
sizes only. Time thresholds and the division of a time limit belong to the algorithms, not to this module.

Terms:
    work: The number of table entries that one pass of variable elimination computes.
    sample: One joint value of the model's parameters.
    scenario: One Monte Carlo sample of all noise. A word holds 64 scenarios, one in each bit.
    operation: One select instruction of a bit-parallel circuit.
    output: One quantity that a query returns. A term is one state indicator that an output reads.
"""

from typing import NamedTuple

_SCENARIOS_PER_WORD = 64

_SECONDS_PER_PRUNED_DIAGRAM_NODE = 25e-9

# Variable elimination.
_SECONDS_PER_ENTRY = 5e-9  # Index arithmetic, shared by the samples in the lanes of one batch.
_SECONDS_PER_ENTRY_AND_SAMPLE = 0.2e-9
_SECONDS_PER_TABULATION_PASS = 1e-4
_SECONDS_PER_ORDERED_VARIABLE = 3e-6
_SECONDS_PER_ALLOCATED_VALUE = 25e-9  # Page faults.
_PREALLOCATED_VALUE_COUNT = 2**20  # The allocator supplies this many values without page faults.
_FORWARD_BACKWARD_PASS_COUNT = 3  # The marginals of a query cost as much as this many forward passes.
_TABULATION_ACCESS_COUNT = 4  # Reads and writes of each tabulated value in one pass.
_SECONDS_PER_BOUND_EVENT = 2e-5
_SECONDS_PER_COMPONENT = 4e-4
_SECONDS_PER_COMPONENT_AND_VARIABLE = 1e-6

# The fully factored approximation.
_SECONDS_PER_FACTORED_DIAGRAM_NODE = 0.7e-9

# Bit-parallel Monte Carlo.
_SECONDS_PER_OPERATION = 5e-9
_SECONDS_PER_OPERATION_AND_WORD = 0.15e-9
_SECONDS_PER_BERNOULLI_WORD = 2.5e-9
_SECONDS_PER_SCALAR_VARIABLE = 15e-9  # One variable in one scenario, where scenarios are processed one at a time.
_TERMS_PER_OUTPUT = 4  # Accumulating an output costs as much as reading this many terms.
_TERMS_PER_SCALAR_VARIABLE = 10  # Weighting this many terms costs as much as one scalar variable.
_BACKWARD_SAMPLING_PASS_COUNT = 2

# Cross-entropy importance sampling, for one scenario.
_SECONDS_PER_CROSS_ENTROPY_VARIABLE = 20e-9
_SECONDS_PER_CROSS_ENTROPY_PARENT = 8e-9

# Parameters and statistics.
_SECONDS_PER_OUTPUT_VALUE = 5e-9
_SECONDS_PER_PARAMETER_VALUE = 25e-9
_SECONDS_PER_PREDICATE = 12e-6
_SECONDS_PER_DISTRIBUTION = 30e-6
_PROPOSAL_FIT_PASS_COUNT = 5  # Passes over each distribution in one round of fitting a proposal.
_MIN_EVALUATION_SETUP_COUNT = 3  # The least evaluation costs as much as setting up this many evaluators.
PROPOSAL_FIT_SAMPLE_COUNT = 512
"""The parameter samples that one round of fitting a proposal is assumed to weight."""

# Assumed-density projection of a belief.
_SECONDS_PER_PROJECTED_VARIABLE = 12e-6
_SECONDS_PER_PROJECTED_PREDICATE = 6e-6
PROJECTION_SAMPLE_COUNT = 6000
"""The parameter samples that one projection is assumed to weight, in all of its rounds."""

# Plan search.
SECONDS_PER_SCORED_PLAN = 1e-6
"""The search's overhead for each plan, in addition to the evaluator's time."""
_SECONDS_PER_MOVE = 2e-6
_SECONDS_PER_MOVE_AND_OPERATION = 0.6e-9
_MAX_OPERATIONS_PER_MOVE = 40_000  # An incremental update reaches about this many at most.
_SECONDS_PER_BAYES_BALL_VARIABLE = 6e-6

# Rollouts, for one block of 512 scenarios.
_SECONDS_PER_ROLLOUT_OPERATION = 1.4e-9
_SECONDS_PER_ROLLOUT_ACTION_PLANE = 20e-9
SECONDS_PER_POLICY_MUTATION = 20e-6
"""The time to generate one mutation of a policy."""

# Belief tree.
SECONDS_PER_TREE_STAGE = 2e-4
"""The fixed cost of expanding one decision stage."""
SECONDS_PER_JOINT_ACTION = 15e-6
"""The time to enumerate one joint action."""
_SECONDS_PER_TREE_STATE = 0.3e-6
_SECONDS_PER_TREE_STATE_AND_VARIABLE = 5e-9
_SECONDS_PER_TREE_STATE_AND_SAMPLE = 20e-9


class _OverheadCoefficients(NamedTuple):
    """The coefficients of the fixed cost of one stage of a decision."""

    fixed_seconds: float
    seconds_per_diagram_node: float
    seconds_per_predicate: float
    seconds_per_parameter: float
    posterior_word_count: int


_EVALUATION_OVERHEAD = _OverheadCoefficients(
    fixed_seconds=3e-4,
    seconds_per_diagram_node=50e-9,
    seconds_per_predicate=3.5e-6,
    seconds_per_parameter=40e-6,
    posterior_word_count=64,
)
_SEARCH_OVERHEAD = _OverheadCoefficients(
    fixed_seconds=1.5e-3,
    seconds_per_diagram_node=200e-9,
    seconds_per_predicate=2.5e-6,
    seconds_per_parameter=80e-6,
    posterior_word_count=128,
)


class DecisionOverheads(NamedTuple):
    """The parts of a decision's run time that no time limit can shorten.

    Attributes:
        evaluation_seconds: For the final evaluation of a plan, at the lowest fidelity.
        search_seconds: For a search that stops as soon as it has started.
    """

    evaluation_seconds: float
    search_seconds: float


def estimate_pruning_seconds(diagram_node_count: float) -> float:
    """Return the time to unroll and prune variables whose decision diagrams have this many nodes in all."""
    return diagram_node_count * _SECONDS_PER_PRUNED_DIAGRAM_NODE


def estimate_elimination_seconds(work: int, sample_count: int, lane_count: int) -> float:
    """Return the time of one elimination pass over `sample_count` samples, in batches of `lane_count`."""
    return float(sample_count * work * (_SECONDS_PER_ENTRY / lane_count + _SECONDS_PER_ENTRY_AND_SAMPLE))


def estimate_ordering_seconds(variable_count: int) -> float:
    """Return the time to find an elimination order."""
    return variable_count * _SECONDS_PER_ORDERED_VARIABLE


def estimate_allocation_seconds(value_count: int) -> float:
    """Return the time to allocate elimination tables that hold `value_count` floats in all."""
    return max(value_count - _PREALLOCATED_VALUE_COUNT, 0) * _SECONDS_PER_ALLOCATED_VALUE


def estimate_output_seconds(sample_count: int, output_count: int) -> float:
    """Return the time to summarize one plan's outputs, which is the whole cost of a plan in a tabulation."""
    return sample_count * output_count * _SECONDS_PER_OUTPUT_VALUE


def estimate_exact_plan_seconds(
    pass_seconds: float, sample_count: int, output_count: int, conjunction_count: int
) -> float:
    """Return the time to evaluate one plan by variable elimination.

    Args:
        pass_seconds: `estimate_elimination_seconds` for `sample_count` samples.
        sample_count: The number of parameter samples.
        output_count: The number of outputs, conjunctions included.
        conjunction_count: The number of conjunctive outputs, each of which needs a pass of its own.
    """
    pass_count = conjunction_count
    if output_count > conjunction_count:
        pass_count += _FORWARD_BACKWARD_PASS_COUNT
    return pass_count * pass_seconds + estimate_output_seconds(sample_count, output_count)


def estimate_tabulation_seconds(pass_count: int, pass_seconds: float, value_count: int) -> float:
    """Return the time to tabulate the outputs of all plans.

    Args:
        pass_count: The number of elimination passes.
        pass_seconds: `estimate_elimination_seconds` for one of them.
        value_count: The table's size: plans times samples times outputs.
    """
    table_seconds = _TABULATION_ACCESS_COUNT * value_count * _SECONDS_PER_OUTPUT_VALUE
    return pass_count * (pass_seconds + table_seconds + _SECONDS_PER_TABULATION_PASS)


def estimate_upper_bound_seconds(event_count: int, pass_seconds: float) -> float:
    """Return the time of one max-sum upper bound that needs a pass of `pass_seconds` for each event."""
    return event_count * (pass_seconds + _SECONDS_PER_BOUND_EVENT)


def estimate_component_split_seconds(component_count: int, variable_count: int) -> float:
    """Return the time to extract the connected components of a graph of `variable_count` variables."""
    return component_count * (_SECONDS_PER_COMPONENT + variable_count * _SECONDS_PER_COMPONENT_AND_VARIABLE)


def estimate_factored_plan_seconds(diagram_node_count: int, sample_count: int, output_count: int) -> float:
    """Return the time to evaluate one plan under the fully factored approximation."""
    propagation_seconds = diagram_node_count * _SECONDS_PER_FACTORED_DIAGRAM_NODE
    return sample_count * (propagation_seconds + output_count * _SECONDS_PER_OUTPUT_VALUE)


def estimate_sampled_plan_seconds(
    operation_count: int, word_count: int, term_count: int, output_count: int, weighted_evidence_count: int
) -> float:
    """Return the time to evaluate one plan by bit-parallel Monte Carlo.

    Args:
        operation_count: The size of the circuit.
        word_count: The number of words of scenarios, over all parameter samples.
        term_count: The number of terms in the query.
        output_count: The number of outputs of the query.
        weighted_evidence_count: The number of observed variables that depend on the plan, and so need likelihood
            weighting.
    """
    circuit_seconds = operation_count * (_SECONDS_PER_OPERATION + word_count * _SECONDS_PER_OPERATION_AND_WORD)
    read_count = (term_count + _TERMS_PER_OUTPUT * output_count) * word_count
    query_seconds = read_count * _SECONDS_PER_OUTPUT_VALUE / _TERMS_PER_OUTPUT
    if not weighted_evidence_count:
        return circuit_seconds + query_seconds
    scalar_count = weighted_evidence_count + term_count / _TERMS_PER_SCALAR_VARIABLE
    weighting_seconds = scalar_count * word_count * _SCENARIOS_PER_WORD * _SECONDS_PER_SCALAR_VARIABLE
    return circuit_seconds + query_seconds + weighting_seconds


def estimate_backward_sampling_seconds(variable_count: int, work: int) -> float:
    """Return the time to sample one word of scenarios backwards through an elimination schedule."""
    elimination_seconds = work * _SECONDS_PER_ENTRY_AND_SAMPLE
    sampling_seconds = variable_count * _SCENARIOS_PER_WORD * _SECONDS_PER_SCALAR_VARIABLE
    return _BACKWARD_SAMPLING_PASS_COUNT * (elimination_seconds + sampling_seconds)


def estimate_scenario_setup_seconds(
    word_count: int, probability_count: int, operation_count: int, posterior_word_seconds: float
) -> float:
    """Return the time to sample the noise of `word_count` words of scenarios and run the circuit on them once.

    Args:
        word_count: The number of words of scenarios, over all parameter samples.
        probability_count: The number of leaf probabilities, each of which needs a Bernoulli mask.
        operation_count: The size of the circuit.
        posterior_word_seconds: `estimate_backward_sampling_seconds` for the hidden past, or 0 without one.
    """
    word_seconds = probability_count * _SECONDS_PER_BERNOULLI_WORD + operation_count * _SECONDS_PER_OPERATION_AND_WORD
    return word_count * (word_seconds + posterior_word_seconds)


def estimate_cross_entropy_seconds(scenario_count: int, variable_count: int, edge_count: int) -> float:
    """Return the time of cross-entropy importance sampling on a graph with `edge_count` parent links."""
    variable_seconds = variable_count * _SECONDS_PER_CROSS_ENTROPY_VARIABLE
    return scenario_count * (variable_seconds + edge_count * _SECONDS_PER_CROSS_ENTROPY_PARENT)


def estimate_parameter_sampling_seconds(sample_count: int, column_count: int) -> float:
    """Return the time to generate `sample_count` samples of `column_count` parameter components."""
    return sample_count * column_count * _SECONDS_PER_PARAMETER_VALUE


def estimate_proposal_fit_seconds(pass_seconds: float, distribution_count: int) -> float:
    """Return the time of one round of fitting an importance proposal to `distribution_count` parameters.

    `pass_seconds` is `estimate_elimination_seconds` for `PROPOSAL_FIT_SAMPLE_COUNT` samples, or 0 without evidence.
    """
    return pass_seconds + _PROPOSAL_FIT_PASS_COUNT * distribution_count * _SECONDS_PER_DISTRIBUTION


def estimate_min_evaluation_seconds(setup_seconds: float, predicate_count: int, distribution_count: int) -> float:
    """Return the least time of a plan's final evaluation, given the `setup_seconds` of the smallest evaluator."""
    return (
        _MIN_EVALUATION_SETUP_COUNT * setup_seconds
        + predicate_count * _SECONDS_PER_PREDICATE
        + distribution_count * _SECONDS_PER_DISTRIBUTION
    )


def estimate_projection_seconds(pass_seconds: float, variable_count: int, predicate_count: int) -> float:
    """Return the time to project a belief onto a checkpoint.

    `pass_seconds` is `estimate_elimination_seconds` for `PROJECTION_SAMPLE_COUNT` samples.
    """
    return (
        pass_seconds
        + variable_count * _SECONDS_PER_PROJECTED_VARIABLE
        + predicate_count * _SECONDS_PER_PROJECTED_PREDICATE
    )


def estimate_move_seconds(operation_count: int) -> float:
    """Return the time of one simulated annealing move on a circuit of `operation_count` operations."""
    return _SECONDS_PER_MOVE + _SECONDS_PER_MOVE_AND_OPERATION * min(operation_count, _MAX_OPERATIONS_PER_MOVE)


def estimate_bayes_ball_seconds(variable_count: int) -> float:
    """Return the time to find the actions that are d-separated from the objective."""
    return variable_count * _SECONDS_PER_BAYES_BALL_VARIABLE


def estimate_rollout_step_seconds(operation_count: int, action_plane_count: int) -> float:
    """Return the time to simulate one step of one block of rollouts.

    Args:
        operation_count: The select instructions and Bernoulli masks of the step program.
        action_plane_count: The number of bit planes that hold the actions.
    """
    return operation_count * _SECONDS_PER_ROLLOUT_OPERATION + action_plane_count * _SECONDS_PER_ROLLOUT_ACTION_PLANE


def estimate_tree_state_seconds(variable_count: int, sample_count: int) -> float:
    """Return the time to generate one successor state in a belief tree, for a stage of `variable_count` variables."""
    return (
        _SECONDS_PER_TREE_STATE
        + variable_count * _SECONDS_PER_TREE_STATE_AND_VARIABLE
        + sample_count * _SECONDS_PER_TREE_STATE_AND_SAMPLE
    )


def estimate_overheads(
    diagram_node_count: float, predicate_count: int, parameter_count: int, posterior_word_seconds: float
) -> DecisionOverheads:
    """Return the fixed costs of one decision of a run.

    Args:
        diagram_node_count: The decision diagram nodes of the remaining steps.
        predicate_count: The number of goals and chance constraints.
        parameter_count: The number of parameters that the decision reports.
        posterior_word_seconds: `estimate_backward_sampling_seconds` for the hidden past, or 0 without one.
    """

    def estimate_stage_seconds(coefficients: _OverheadCoefficients) -> float:
        return (
            coefficients.fixed_seconds
            + coefficients.seconds_per_diagram_node * diagram_node_count
            + coefficients.seconds_per_predicate * predicate_count
            + coefficients.seconds_per_parameter * parameter_count
            + coefficients.posterior_word_count * posterior_word_seconds
        )

    return DecisionOverheads(estimate_stage_seconds(_EVALUATION_OVERHEAD), estimate_stage_seconds(_SEARCH_OVERHEAD))


def estimate_greedy_step_seconds(
    instruction_count: int, feature_count: int, candidate_count: int, has_hidden_state: bool
) -> float:
    """Return the time for one step of a batch under the greedy policy of a value network."""
    filter_factor = 2 if has_hidden_state else 1
    return 3e-6 + filter_factor * (5e-9 * instruction_count + 1.5e-7 * feature_count) + 2e-7 * candidate_count
