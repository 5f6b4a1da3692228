"""Stochastic hill climbing on the true scores, which works with any inference method and any evidence."""

from collections.abc import Iterator

import numpy as np

from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.problem import SearchProblem
from stratagem.agent.search.scoring.score_table import concatenate_scored_plans, rank_plans
from stratagem.agent.search.scoring.session import ScoringSession

_STALLED_NEIGHBORS_PER_OPTION = 24  # The climb ends after this many neighbors for each option without improvement.
_MAX_BATCH_SIZE = 64


def run_hill_climbing(
    problem: SearchProblem, session: ScoringSession, start_plan: States, budget: ComputeBudget
) -> Iterator[None]:
    """Move to the best of a batch of random neighbors while that improves the plan, yielding after each batch.

    Args:
        problem: The search problem.
        session: Scores and archives the plans.
        start_plan: [gene] a feasible plan.
        budget: The budget of the climb, which is charged in addition to the session's.
    """
    space = problem.space
    current = session.score_plans(start_plan[None])
    move_state = space.create_move_state(problem.rng)
    batch_size = min(_MAX_BATCH_SIZE, session.batch_size)
    visited_hashes = {hash(start_plan.tobytes())}
    max_stalled_count = _STALLED_NEIGHBORS_PER_OPTION * sum(space.option_counts)
    stalled_count = 0
    while stalled_count < max_stalled_count and not budget.is_exhausted and not session.is_over:
        neighbors = space.sample_neighbors(move_state, current.plans[0], batch_size)
        stalled_count += batch_size
        neighbor_by_hash = {hash(neighbor.tobytes()): neighbor for neighbor in neighbors}
        new_neighbors = [neighbor for key, neighbor in neighbor_by_hash.items() if key not in visited_hashes]
        visited_hashes.update(neighbor_by_hash)
        if new_neighbors:
            plans = np.array(new_neighbors)
            # Incremental inference reuses the steps before a change, so plans with a common prefix go together.
            first_changed_genes = (plans != current.plans).argmax(axis=1)
            scored_neighbors = session.score_plans(plans[first_changed_genes.argsort()])
            budget.record_evaluations(len(scored_neighbors.plans))
            candidates = concatenate_scored_plans([current, scored_neighbors])
            best_index = rank_plans(candidates.scores)[0]
            if best_index != 0:
                current = candidates.select_plans(slice(best_index, best_index + 1))
                stalled_count = 0
        yield
