"""Backward elimination: tries the best plan without each of its actions, so that it keeps none that adds nothing."""

from collections.abc import Iterator

import numpy as np

from stratagem.agent.search.problem import SearchProblem
from stratagem.agent.search.scoring.scorer import PlanScorer
from stratagem.agent.search.scoring.session import ScoringSession


def remove_redundant_actions(
    problem: SearchProblem, session: ScoringSession, mean_field_scorer: PlanScorer | None = None
) -> Iterator[None]:
    """Score the incumbent without each active gene in turn, yielding after each. The archive prefers a cheaper tie.

    Args:
        problem: The search problem.
        session: The session that holds the incumbent.
        mean_field_scorer: If given, an action stays if this scorer finds a gain that the scenarios may have missed.
    """
    incumbent = session.incumbent
    if incumbent is None:
        return
    for gene in problem.rng.permutation(np.flatnonzero(incumbent)):
        if session.is_over:
            return
        reduced_plan = incumbent.copy()
        reduced_plan[gene] = 0
        if not problem.space.repair_plan(reduced_plan, problem.rng) or (reduced_plan == incumbent).all():
            continue
        if mean_field_scorer:
            plans = problem.space.decode_plans(np.stack((incumbent, reduced_plan)))
            incumbent_score, reduced_score = mean_field_scorer.score_plans(plans).score
            if reduced_score < incumbent_score - problem.objective.tolerance:
                continue
        session.score_plans(reduced_plan[None])
        incumbent = session.archive.select_best().plans[0]
        yield
