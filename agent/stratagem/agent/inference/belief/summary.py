"""The filtered marginals that a decision reports: the states at the last completed step, and the parameters' moments.

Gauss quadrature with variable elimination is tried first. Otherwise the parameters are importance-sampled, and the
hidden states are summed out if that is affordable, or else sampled.
"""

from dataclasses import replace
from math import hypot
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.method_selection import choose_inference_method, try_quadrature
from stratagem.agent.inference.belief.parameter_posteriors import sample_nonconjugate_posteriors, split_by_parameter
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.marginals import build_marginal_query, estimate_marginals
from stratagem.agent.inference.parameters.component_quadrature import WeightedValues
from stratagem.agent.inference.pruning import PrunedGraph, prune_network
from stratagem.agent.inference.statistics import OutputSummary
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.distributions import LabelMoments
from stratagem.agent.model.nodes import Node
from stratagem.agent.model.predicates import StatePredicate
from stratagem.agent.runtime.arrays import UNKNOWN, Floats

TARGET_STDERR = 5e-4  # Of a probability. A decision stops sampling at this standard error.

# A node with more states than these lists only its possible ones.
_MAX_DENSE_INTEGER_STATES = 32
_MAX_DENSE_NAMED_STATES = 256
_MAX_LISTED_STATES = 2048

type ParameterMoments = dict[int, LabelMoments]
"""The posterior means and standard deviations of each parameter's labels, by parameter offset."""


class BeliefSummary(NamedTuple):
    """The marginals of a belief.

    Attributes:
        states: The probability of each state at the last completed step, by node name; see `describe_marginal`.
        moments: The moments of the parameters.
        stderr: The largest error of a probability in `states`, including the checkpoint's.
        missed_goals: The indices of the goals that exact inference proves impossible.
        method: "exact", "sampled" or "assumed-density".
        is_terminal: Whether constant propagation or exact inference proves that the mission's `terminal` has held.
    """

    states: dict[str, dict[str, float]]
    moments: ParameterMoments
    stderr: float
    missed_goals: frozenset[int]
    method: str
    is_terminal: bool = False


class _WindowPosterior(NamedTuple):
    """The result of inference on the graph of the filter's window."""

    marginals: dict[int, Floats]  # By network variable.
    goal_probabilities: dict[int, float]  # By goal index. Empty if the past goals were left out.
    parameters: dict[int, WeightedValues]  # By offset, for those with nonconjugate evidence.
    stderr: float = 0.0
    method: str = "exact"


def get_past_goals(model: CompiledMission, last_completed_step: int) -> dict[int, StatePredicate]:
    """Return the goals at completed steps by goal index, if one impossible goal makes the objective worthless."""
    if not model.objective.requires_all_goals_reachable:
        return {}
    return {index: goal for index, goal in enumerate(model.objective.goals) if goal.step <= last_completed_step}


def summarize_belief(
    engine: InferenceEngine, history: History, seconds: float, rng: np.random.Generator
) -> BeliefSummary:
    """Return the marginals of a belief.

    Args:
        engine: The belief's `history_engine`.
        history: The belief's history.
        seconds: The estimated time for sampling. Exact inference may take a few times as long.
        rng: The source of parameter samples and scenarios.
    """
    pruned = engine.pruned
    model = pruned.model
    first_variable = model.get_variable(history.last_completed_step, 0)
    known_states = pruned.propagation.known_state[first_variable : first_variable + model.node_count].tolist()
    nodes = [*model.chance_nodes.values(), *([] if model.terminal_node is None else [model.terminal_node])]
    hidden_variables = [first_variable + node for node in nodes if known_states[node] == UNKNOWN]

    posterior = _WindowPosterior({}, {}, {})
    if len(pruned.graph.state_count):
        past_goals = get_past_goals(model, history.last_completed_step)
        exact_posterior = _integrate_posterior(engine, history, hidden_variables, past_goals, seconds)
        posterior = exact_posterior or _sample_posterior(engine, history, hidden_variables, past_goals, seconds, rng)
    checkpoint = pruned.checkpoint
    if checkpoint and checkpoint.sampling_error and checkpoint.step == history.last_completed_step:
        posterior = posterior._replace(stderr=hypot(posterior.stderr, checkpoint.sampling_error), method="sampled")

    states = {
        name: describe_marginal(model.nodes[node], known_states[node], posterior.marginals.get(first_variable + node))
        for name, node in model.chance_nodes.items()
    }
    is_terminal = False
    if model.terminal_node is not None:
        marginal = posterior.marginals.get(first_variable + model.terminal_node)
        is_inferred = marginal is not None and posterior.method == "exact" and not marginal[0]
        is_terminal = known_states[model.terminal_node] == 1 or is_inferred
    stderr = posterior.stderr
    if hidden_variables and checkpoint:
        stderr = hypot(stderr, checkpoint.state_error)
    return BeliefSummary(
        states=states,
        moments=_compute_parameter_moments(pruned, posterior.parameters),
        stderr=stderr,
        missed_goals=_find_missed_goals(model, history, posterior),
        method="assumed-density" if history.has_approximate_states else posterior.method,
        is_terminal=is_terminal,
    )


def describe_marginal(node: Node, known_state: int, probabilities: Floats | None) -> dict[str, float]:
    """Return the `probabilities` [state] by state name or, if they are None, those of `known_state`.

    A node with many states lists only its possible states, up to a limit on their number, in their declared order.
    """
    is_dense = len(node.states) <= (_MAX_DENSE_INTEGER_STATES if node.is_integer else _MAX_DENSE_NAMED_STATES)
    if probabilities is None:
        return dict.fromkeys(node.states if is_dense else (), 0.0) | {node.states[known_state]: 1.0}
    if is_dense:
        return dict(zip(node.states, probabilities.tolist(), strict=True))
    states = np.flatnonzero(probabilities)
    states = np.sort(states[np.argsort(-probabilities[states], kind="stable")[:_MAX_LISTED_STATES]])
    return {node.states[state]: probabilities.item(state) for state in states.tolist()}


def _integrate_posterior(
    engine: InferenceEngine,
    history: History,
    variables: list[int],
    past_goals: dict[int, StatePredicate],
    seconds: float,
) -> _WindowPosterior | None:
    """Return the posterior of the hidden `variables` and of `past_goals` by quadrature, or None if that is too slow."""
    known_states = engine.pruned.propagation.known_state
    goal_variables = {goal.variable for goal in past_goals.values() if known_states[goal.variable] == UNKNOWN}
    exact = try_quadrature(engine, history, goal_variables.union(variables), seconds)
    if exact is None:
        return None
    goal_probabilities = {}
    for index, goal in past_goals.items():
        if goal.variable in exact.marginals:
            goal_probabilities[index] = float(exact.marginals[goal.variable][list(goal.states)].sum())
        else:
            goal_probabilities[index] = float(known_states[goal.variable] in goal.states)
    marginals = {variable: exact.marginals[variable] for variable in variables}
    return _WindowPosterior(marginals, goal_probabilities, exact.parameters)


def _sample_posterior(
    history_engine: InferenceEngine,
    history: History,
    variables: list[int],
    past_goals: dict[int, StatePredicate],
    seconds: float,
    rng: np.random.Generator,
) -> _WindowPosterior:
    """Return the posterior of the hidden `variables` and of `past_goals`, with importance-sampled parameters."""
    engine = history_engine
    query = build_marginal_query(engine.pruned, variables, list(past_goals.values()))
    method = choose_inference_method(engine, history, query.outputs, seconds)
    if past_goals and method != "exact" and not history.has_approximate_states:
        # Sampling cannot prove a goal impossible, and without the goals the graph may allow exact inference.
        past_goals = {}
        plan_matrix = history.build_partial_plan_matrix()[: history.last_completed_step + 2]
        pruned = prune_network(engine.pruned.model, history, plan_matrix, variables, keep_all_evidence=True)
        engine = InferenceEngine(pruned, engine.proposal)
        query = build_marginal_query(pruned, variables)
        method = choose_inference_method(engine, history, query.outputs, seconds)
    marginals = estimate_marginals(query, engine, history.executed_actions, method, seconds, rng, _is_precise)

    stderr = marginals.max_stderr
    samples = marginals.evaluator.parameter_samples
    if stderr and engine.pruned.has_nonconjugate_evidence and not samples.is_exhaustive:
        stderr = max(stderr, 1 / len(samples.log_weights))  # The mass of a mode that no sample has reached.
    if marginals.is_sampled and engine is history_engine:  # Its weights are as good as those of a second pass.
        parameters = split_by_parameter(engine.pruned, samples.probabilities, marginals.sample_weights)
    else:
        parameters = sample_nonconjugate_posteriors(history_engine, history, seconds / 2, rng)
    return _WindowPosterior(
        marginals=marginals.probabilities,
        goal_probabilities=dict(zip(past_goals, marginals.predicate_probabilities.tolist(), strict=True)),
        parameters=parameters,
        stderr=stderr,
        method=marginals.evaluator.method,
    )


def _is_precise(summary: OutputSummary) -> bool:
    return bool((summary.stderr <= TARGET_STDERR).all())


def _compute_parameter_moments(pruned: PrunedGraph, nonconjugate: dict[int, WeightedValues]) -> ParameterMoments:
    """Return the moments of every parameter: from `nonconjugate` if it is there, else from its counts."""
    moments = {}
    for offset in pruned.model.parameter_offsets:
        parameter = pruned.model.parameters[offset]
        if offset in nonconjugate:
            values, weights = nonconjugate[offset]
            means = values @ weights
            stds = np.sqrt((values - means[:, None]) ** 2 @ weights)
            moments[offset] = LabelMoments(means.tolist(), stds.tolist())
        elif parameter.is_redrawn:  # Evidence about one step's value says nothing about the next step's.
            moments[offset] = parameter.prior.moments
        else:
            moments[offset] = pruned.get_distribution(offset).moments
    return moments


def _find_missed_goals(model: CompiledMission, history: History, posterior: _WindowPosterior) -> frozenset[int]:
    """Return the past goals with probability 0, and the goals that the hidden states with probability 1 rule out."""
    if posterior.method != "exact" or not model.objective.requires_all_goals_reachable:
        return frozenset()
    missed_goals = {index for index, probability in posterior.goal_probabilities.items() if not probability}
    certain_states = {
        variable: int(marginal.argmax())
        for variable, marginal in posterior.marginals.items()
        if np.count_nonzero(marginal) == 1
    }
    if certain_states:
        observations = history.observations.copy()
        observations.put(list(certain_states), list(certain_states.values()))
        pruned = prune_network(
            model, replace(history, observations=observations), history.build_partial_plan_matrix(), ()
        )
        missed_goals |= pruned.find_unreachable_goals()
    return frozenset(missed_goals)
