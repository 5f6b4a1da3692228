"""Simple candidate plans for a search that has found no plan that surely meets the chance constraints.

The candidates are the cheapest plan and the incumbent, each also with one action taken at every opportunity; the
incumbent without one action; and the plan that takes all actions. Mean-field inference screens them.
"""

import numpy as np

from stratagem.agent.inference.fidelity import MEAN_SAMPLE_COUNT, Fidelity
from stratagem.agent.runtime.arrays import States
from stratagem.agent.search.problem import SearchProblem

_SCREENING_TIME_FRACTION = 0.1
_MIN_SCREENED_COUNT = 64
_SELECTED_COUNT = 3  # By each of the two orders.


def find_fallback_plans(problem: SearchProblem, incumbent: States) -> States:
    """Return a few feasible plans [plan, gene]: the safest candidates, and the best that meet the constraints.

    Args:
        problem: A search problem with chance constraints.
        incumbent: [gene] the best plan of the search.
    """
    fidelity = Fidelity("factored", MEAN_SAMPLE_COUNT)
    seconds = problem.budget.allocate_seconds(_SCREENING_TIME_FRACTION)
    max_count = max(int(seconds / problem.estimate_plan_seconds(fidelity)), _MIN_SCREENED_COUNT)
    plans = _build_candidates(problem, incumbent, max_count)
    plans = plans[problem.space.repair_plans(plans, problem.rng)]
    if not len(plans):
        return plans
    scorer = problem.create_scorer(fidelity)
    decoded_plans = problem.space.decode_plans(plans)
    scores = scorer.score_plans(decoded_plans)
    by_score = np.lexsort((-scores.score, scores.violation))
    by_safety = np.lexsort((-scores.score, scorer.compute_worst_signed_violation(decoded_plans)))
    return plans[np.union1d(by_score[:_SELECTED_COUNT], by_safety[:_SELECTED_COUNT])]


def _build_candidates(problem: SearchProblem, incumbent: States, max_count: int) -> States:
    """Return about `max_count` candidates [plan, gene] at most, for the actions' choices in random order."""
    space = problem.space
    constraints = space.constraints
    genes = space.gene_by_option
    cheapest_plan = space.cheapest_plan_batch[0]
    densest_plan = np.array(space.option_counts, np.int16) - 1
    plans = [cheapest_plan, incumbent, densest_plan]
    option_actions = constraints.action[genes]
    gene_values = np.arange(len(genes)) - constraints.option_offsets[genes]  # [option]
    action_choices = np.unique(np.column_stack((option_actions, constraints.choice)), axis=0)
    for action, choice in problem.rng.permutation(action_choices):
        if len(plans) >= max_count:
            break
        # In reverse, so that a gene with several such options takes its first.
        options = np.flatnonzero((option_actions == action) & (constraints.choice == choice))[::-1]
        base_plans = (cheapest_plan, incumbent) if choice else (incumbent,)
        for base_plan in base_plans:
            plan = base_plan.copy()
            plan[genes[options]] = gene_values[options]
            plans.append(plan)
    return np.array(plans, np.int16)
