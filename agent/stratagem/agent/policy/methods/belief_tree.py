"""The optimal policy of a finite mission with few reachable beliefs: a solved belief tree, stored as a policy graph."""

from dataclasses import replace
from math import sqrt
from typing import NamedTuple, Self, override

import numpy as np

from stratagem.agent.execution.planners.belief_tree import plan_with_belief_tree
from stratagem.agent.execution.planners.interface import PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext, PolicyValue, can_simulate_policies
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.conditioning import compute_belief
from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.belief_tree.solver import solve_belief_tree
from stratagem.agent.lookahead.mission_simulator import MissionSimulator
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.interface import PARAMETERS_PATH, MethodResult, SavedPolicy, SolveTask
from stratagem.agent.policy.methods.first_decision import (
    create_first_context,
    create_rollout_warm_start,
    has_lost_goal,
)
from stratagem.agent.policy.methods.graph_extraction import GraphExtractor, GraphSizeError, TreeRoot
from stratagem.agent.policy.methods.policy_graph import PolicyGraph, PolicyGraphParameters
from stratagem.agent.policy.stored_arrays import make_corrupt_error
from stratagem.agent.runtime.budget import ComputeBudget

# Fractions of the budget.
_TREE_TIME_FRACTION = 0.5  # For the estimated time of all trees.
_TIMEOUT_FRACTION = 0.65
_PLAN_SEARCH_FRACTION = 0.3  # Of what remains.

_MAX_TREE_SECONDS = 8.0  # Limits the memory.
_MAX_ROOT_COUNT = 256
_SIGNIFICANT_Z_SCORE = 2.0
_SCORE_TOLERANCE = 1e-9
_MIN_EPISODE_COUNT = 32
_MAX_EPISODE_COUNT = 100_000
_MAX_UNTIMED_EPISODE_COUNT = 2000


class _EarlyOutcome(NamedTuple):
    """The states of some `seen: before` nodes at step 1, by name, with their probability and the belief given them."""

    observed: dict[str, str]
    probability: float
    belief: Belief


class BeliefTreePolicy(SavedPolicy):
    """A policy graph."""

    method = "belief-tree"
    is_bayes_adaptive = True

    def __init__(self, graph: PolicyGraph) -> None:
        self.graph = graph

    @classmethod
    @override
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult | None:
        model = task.model
        if model.mission.is_ongoing or model.objective.criterion.is_per_goal:
            return None
        context = create_first_context(task, budget)
        is_suitable = can_simulate_policies(context.belief) and context.has_feasible_choice
        solved = _solve_graph(task, context) if is_suitable and not has_lost_goal(context) else None
        if solved is None:
            return _simulate_value(previous, task, budget) if previous else None
        graph, value = solved
        if previous is None and _is_risk_averse(model) and _is_plan_safer(context, graph, value):
            return None
        if graph.parameters.is_exact:
            return MethodResult(cls(graph), value, upper_bound=value)
        return _simulate_value(cls(graph), task, budget)

    @classmethod
    @override
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        if model.mission.is_ongoing:
            raise make_corrupt_error("a policy graph needs a finite horizon", PARAMETERS_PATH)
        return cls(PolicyGraph(model, PolicyGraphParameters.parse(parameters, PARAMETERS_PATH), PARAMETERS_PATH))

    @override
    def serialize_parameters(self) -> PolicyGraphParameters:
        return self.graph.parameters

    @property
    @override
    def byte_count(self) -> int:
        return self.graph.byte_count

    @override
    def covers_history(self, history: History) -> bool:
        return self.graph.find_position(history) is not None

    @override
    def create_warm_start(self, model: CompiledMission, step_offset: int) -> WarmStart:
        return create_rollout_warm_start(model)

    @override
    def select_action(self, context: DecisionContext) -> PlannerOutput | None:
        history = context.belief.history
        step = context.current_step
        position = self.graph.find_position(history)
        if position is None or has_lost_goal(context) or not can_simulate_policies(context.belief):
            return None
        plan_matrix = position.plan_matrix
        if any((step, *start) in history.forbidden_choices for start in enumerate(plan_matrix[step].tolist())):
            return None
        # The graph maximizes the mean. The online planner also weighs the dispersion of the current action's value.
        is_improvable = _is_risk_averse(context.model) and context.has_time_to_search
        if is_improvable and (output := plan_with_belief_tree(context)):
            return output
        output = context.evaluate_candidate(context.complete_plan(plan_matrix, []))
        if output.plan.violated:
            return None
        node = position.node
        value = None if node.value is None or position.is_provisional else PolicyValue(node.value, node.stderr)
        method = "exact" if self.graph.parameters.is_exact else "approximate"
        is_unplanned = not np.array_equal(plan_matrix[step], context.seed_plan[step])
        return context.add_lookahead_summary(output, method, value, overrules=is_unplanned)


def _simulate_value(policy: BeliefTreePolicy, task: SolveTask, budget: ComputeBudget) -> MethodResult:
    """Return the policy with its mean over as many episodes as fit the budget."""
    simulator = MissionSimulator(task.model)
    max_count = _MAX_EPISODE_COUNT if budget.is_timed else _MAX_UNTIMED_EPISODE_COUNT
    returns: list[float] = []
    total = 0.0
    while len(returns) < _MIN_EPISODE_COUNT or (len(returns) < max_count and budget.get_remaining_seconds()):
        returns.append(policy.graph.sample_return(simulator, task.rng))
        total += returns[-1]
        task.report_progress(total / len(returns), None)
    stderr = float(np.std(returns, ddof=1)) / sqrt(len(returns))
    return MethodResult(policy, total / len(returns), stderr, episode_count=len(returns))


def _solve_graph(task: SolveTask, context: DecisionContext) -> tuple[PolicyGraph, float] | None:
    """Return the optimal policy graph with its value in the trees, or None if it is too large."""
    model = task.model
    budget = context.budget
    outcomes = _list_early_outcomes(task, context.belief, budget)
    roots = []
    for observed, probability, belief in outcomes:
        root_context = create_first_context(task, budget, belief)
        tree = solve_belief_tree(
            root_context.belief,
            root_context.objective,
            root_context.open_options.plan_matrix,
            root_context.constraint_counters,
            seconds=min(_TREE_TIME_FRACTION * budget.seconds, _MAX_TREE_SECONDS) / len(outcomes),
            is_timed_out=lambda: budget.is_past_time_fraction(_TIMEOUT_FRACTION),
            rng=task.rng,
        )
        if tree is None:
            return None
        roots.append(TreeRoot(observed, probability, tree))
    if not roots:
        return None
    try:
        layers = GraphExtractor(model, roots).extract_layers()
    except GraphSizeError:
        return None
    value = sum(root.probability * (node.value or 0.0) for root, node in zip(roots, layers[1].nodes, strict=True))
    parameters = PolicyGraphParameters(is_exact=all(root.tree.stages.is_exact for root in roots), layers=layers)
    return PolicyGraph(model, parameters, PARAMETERS_PATH), value


def _list_early_outcomes(task: SolveTask, belief: Belief, budget: ComputeBudget) -> list[_EarlyOutcome]:
    """Return each outcome of the `seen: before` nodes of step 1, the most probable first.

    The list is empty if they are too many, or if their probabilities cannot be computed exactly.
    """
    model = task.model
    outcomes = [_EarlyOutcome({}, 1.0, belief)]
    for name, node in model.observation_nodes.items():
        if model.nodes[node].observability != "before" or name in model.mission.observed:
            continue
        branches: list[_EarlyOutcome] = []
        for observed, probability, earlier_belief in outcomes:
            marginal = _compute_early_marginal(task, earlier_belief.history, name, budget)
            if not marginal or len(branches) + len(marginal) > _MAX_ROOT_COUNT:
                return []
            for state, state_probability in marginal.items():
                observations = earlier_belief.history.observations.copy()
                observations[1, node] = model.nodes[node].parse_state(state, ())
                history = replace(earlier_belief.history, observations=observations)
                if state_belief := compute_belief(model, history, task.rng, budget):
                    branches.append(
                        _EarlyOutcome(observed | {name: state}, probability * state_probability, state_belief)
                    )
        outcomes = branches
    return sorted(outcomes, key=lambda outcome: -outcome.probability)


def _compute_early_marginal(task: SolveTask, history: History, name: str, budget: ComputeBudget) -> dict[str, float]:
    """Return the positive probabilities of the `seen: before` node `name` at step 1; none unless they are exact."""
    belief = compute_belief(task.model, replace(history, last_completed_step=1), task.rng, budget)
    if belief is None or budget.is_past_time_fraction(_TIMEOUT_FRACTION):
        return {}
    summary = belief.compute_summary(budget.allocate_seconds(_TREE_TIME_FRACTION / _MAX_ROOT_COUNT), task.rng)
    marginal = summary.states[name] if summary.method == "exact" else {}
    return {state: probability for state, probability in marginal.items() if probability > 0}


def _is_risk_averse(model: CompiledMission) -> bool:
    """Return whether the mission's criterion can prefer a policy with a lower mean."""
    return bool(model.parameters) and not model.objective.criterion.is_risk_neutral


def _is_plan_safer(context: DecisionContext, graph: PolicyGraph, mean: float) -> bool:
    """Return whether the best open-loop plan scores higher under the risk criterion than the policy with `mean`.

    As in the online planner, the dispersion of the policy's value is taken from its nominal plan.
    """
    position = graph.find_position(context.belief.history)
    assert position is not None
    criterion = context.objective.criterion
    nominal_value = context.evaluate_candidate(context.create_candidate(position.plan_matrix, [])).plan.value
    plan_value = context.evaluate_candidate(context.search_baseline(_PLAN_SEARCH_FRACTION)).plan.value
    margin = _SIGNIFICANT_Z_SCORE * (criterion.get_score_stderr(plan_value) + criterion.get_score_stderr(nominal_value))
    return criterion.get_score(plan_value) > criterion.score_at_mean(nominal_value, mean) + margin + _SCORE_TOLERANCE
