"""Replanning hysteresis: keeps a run's previous plan unless a new one gains more than the noise and the change penalty.

The plans are compared on common random numbers. With a change penalty, a few rounds of local search also try the
compromises that revert some of the new plan's changes.
"""

import numpy as np

from stratagem.agent.inference.fidelity import MAX_MONTE_CARLO_SAMPLE_COUNT
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE
from stratagem.agent.requests import InferenceMethod
from stratagem.agent.runtime.arrays import Floats, States
from stratagem.agent.search.portfolio import SearchResult
from stratagem.agent.search.problem import SearchProblem
from stratagem.agent.search.scoring.scorer import PlanComparison

_SIGNIFICANCE_Z_SCORE = 2.0
_UNRESOLVED_Z_SCORE = 4  # A success probability within this many standard errors of 0 is not resolved.
_COMPARISON_TIME_FRACTION = 0.04  # Of the time limit, for each round.
_MAX_EXACT_SAMPLE_COUNT = 128
_MAX_REVERTED_ACTION_COUNT = 24
_MAX_ROUND_COUNT = 3

# The indices of the plans in a comparison. Compromises follow.
_PREVIOUS = 0
_CHALLENGER = 1


def apply_hysteresis(
    problem: SearchProblem, result: SearchResult, previous_plan_matrix: States
) -> tuple[SearchResult, float | None]:
    """Choose between the best plan of a search, the previous plan, and compromises.

    Args:
        problem: The problem of the search.
        result: Its result.
        previous_plan_matrix: [step, action] the previous plan. Actions that are now useless or infeasible are dropped.

    Returns:
        The result with the chosen plan, and that plan's gain in value over the previous one. The gain is None if the
        previous plan stays, or cannot be repaired.
    """
    space = problem.space
    previous_plan = space.encode_plan(previous_plan_matrix)
    new_plan = space.encode_plan(result.plan_matrices[0])
    if not space.repair_plan(previous_plan, problem.rng) or (previous_plan == new_plan).all():
        return result, None

    chosen_plan = new_plan
    gain = 0.0
    is_as_good = True  # Whether the chosen plan ties with the search's, so that a proof of optimality still holds.
    round_count = _MAX_ROUND_COUNT if problem.settings.change_penalty else 1
    for round_index in range(round_count):
        plans = np.stack((previous_plan, chosen_plan))
        if round_index < round_count - 1:
            plans = np.concatenate((plans, _build_compromises(problem, chosen_plan, previous_plan)))
        comparison, net_gains = _compare_plans(problem, result, plans)
        winner = int(net_gains.argmax()) if net_gains.max() > -np.inf else _CHALLENGER
        loss = comparison.gain[_CHALLENGER] - comparison.gain[winner]
        is_as_good &= bool(loss <= _SIGNIFICANCE_Z_SCORE * comparison.stderr[_CHALLENGER] + problem.objective.tolerance)
        chosen_plan = plans[winner]
        gain = float(comparison.gain[winner])
        if winner in (_PREVIOUS, _CHALLENGER) or problem.budget.is_past_time_fraction(1):
            break

    if (chosen_plan == new_plan).all():
        return result, gain
    plan_matrices = space.decode_plan(chosen_plan)[None]
    return result._replace(plan_matrices=plan_matrices, is_complete=result.is_complete and is_as_good), gain or None


def _compare_plans(problem: SearchProblem, result: SearchResult, plans: States) -> tuple[PlanComparison, Floats]:
    """Compare `plans` [plan, gene] with the previous plan, and return also each one's gain net of noise and penalty."""
    method: InferenceMethod = "exact" if result.method == "exact" else problem.settings.method
    max_sample_count = _MAX_EXACT_SAMPLE_COUNT if method == "exact" else MAX_MONTE_CARLO_SAMPLE_COUNT
    seconds = problem.budget.allocate_seconds(_COMPARISON_TIME_FRACTION)
    fidelity = problem.choose_fidelity(seconds, method, max_sample_count, len(plans))
    decoded_plans = problem.space.decode_plans(plans)
    comparison = problem.create_scorer(fidelity, seconds / len(plans)).compare_with_first(decoded_plans)

    plan_matrices = decoded_plans.plan_matrices
    change_counts = np.count_nonzero(plan_matrices != plan_matrices[_PREVIOUS], axis=(1, 2))
    net_gains = comparison.gain - _SIGNIFICANCE_Z_SCORE * comparison.stderr
    net_gains -= problem.settings.change_penalty * change_counts
    net_gains[change_counts > 0] -= problem.objective.tolerance
    if _should_prefer_challenger(problem, result, comparison):
        net_gains[_CHALLENGER] = np.inf
    scores = comparison.scores
    net_gains[scores.violation > scores.violation[_CHALLENGER] + ROUNDING_TOLERANCE] = -np.inf
    if scores.min_violation[_PREVIOUS] == np.inf:  # It contradicts the evidence.
        net_gains[_PREVIOUS] = -np.inf
    return comparison, net_gains


def _should_prefer_challenger(problem: SearchProblem, result: SearchResult, comparison: PlanComparison) -> bool:
    """Return whether the challenger wins without a significant gain.

    It does if the samples cannot resolve the success probability, which the search could. Without a change penalty, it
    also does if it is exactly as good as the previous plan and cheaper.
    """
    objective = problem.objective
    scores = comparison.scores
    stderr = comparison.stderr[_CHALLENGER]
    is_sampled_probability = objective.is_conjunctive and result.method != "exact"
    if is_sampled_probability and scores.mean[_PREVIOUS] <= _UNRESOLVED_Z_SCORE * stderr:
        return True
    is_tie = stderr <= ROUNDING_TOLERANCE and comparison.gain[_CHALLENGER] >= -objective.tolerance - ROUNDING_TOLERANCE
    challenger_size = (scores.cost[_CHALLENGER], scores.action_count[_CHALLENGER])
    previous_size = (scores.cost[_PREVIOUS], scores.action_count[_PREVIOUS])
    return bool(is_tie and challenger_size < previous_size and not problem.settings.change_penalty)


def _build_compromises(problem: SearchProblem, plan: States, previous_plan: States) -> States:
    """Return the feasible plans [plan, gene] that revert the changes to one action, or to all actions but one."""
    gene_actions = problem.space.constraints.action
    changed_actions = problem.rng.permutation(np.unique(gene_actions[plan != previous_plan]))
    belongs_to_action = gene_actions == changed_actions[:_MAX_REVERTED_ACTION_COUNT, None]  # [action, gene]
    is_reverted = np.concatenate((belongs_to_action, ~belongs_to_action))
    plans = np.ascontiguousarray(np.where(is_reverted, previous_plan, plan))
    feasible_plans: States = plans[problem.space.repair_plans(plans, problem.rng)]
    return feasible_plans
