"""Anytime point-based value iteration with lower and upper bounds, from a given belief.

A *trial* follows paths of beliefs from the root, and backs them up in reverse order. Two kinds share the work: those
of `heuristic_trials` make the bounds converge, and those of `policy_trials` improve the policy quickly.
"""

from math import inf

import numpy as np

from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.heuristic_trials import run_heuristic_trial
from stratagem.agent.tabular.solvers.policy_trials import STEP_MICROSECONDS, PolicyTrials, compute_sampled_fraction
from stratagem.agent.tabular.solvers.problem import DecisionProblem
from stratagem.agent.tabular.solvers.query import ActionValues, Query
from stratagem.agent.tabular.solvers.search_state import (
    SearchState,
    compute_survival_probabilities,
    estimate_full_backup_microseconds,
    get_remaining_microseconds,
)
from stratagem.agent.tabular.solvers.value_bounds import PointBasedSolution

_MAX_HEURISTIC_FRACTION = 0.5  # Of the work, for HSVI.
_MAX_NARROW_BRANCH_COUNT = 20  # With more successors of a belief, that fraction falls in proportion.
_RESERVED_EVALUATION_COUNT = 2  # Of the root: one for the result, and one for a trial's last backup.
_TYPICAL_VECTOR_COUNT = 40  # Of a block, early in a search.
_MAX_COPY_FRACTION = 0.5  # Of the remaining budget. A search that would need more to copy the bounds does not start.


def estimate_trial_seconds(problem: DecisionProblem, solution: PointBasedSolution) -> float:
    """Return about how long one policy trial takes while the bounds are small, through blocks of the mean size."""
    full_microseconds = estimate_full_backup_microseconds(problem, solution.partition, _TYPICAL_VECTOR_COUNT)
    depth = compute_survival_probabilities(problem, 0).sum()
    step_microseconds = STEP_MICROSECONDS + compute_sampled_fraction(problem) * full_microseconds
    return float((1 + _RESERVED_EVALUATION_COUNT) * full_microseconds + depth * step_microseconds) / 1e6


class PointBasedSearch:
    """A search from beliefs at one step.

    Args:
        state: The bounds to improve.
        root_step: The step of the queries.
        rng: The random generator.
    """

    def __init__(self, state: SearchState, root_step: int, rng: np.random.Generator) -> None:
        self._state = state
        self._policy_trials = PolicyTrials(state, root_step, rng)
        # HSVI improves one path at a time, which helps only if the tree of beliefs is narrow or shallow.
        fraction = max(_MAX_NARROW_BRANCH_COUNT / _count_branches(state, root_step), 1 / self._policy_trials.mean_depth)
        self._heuristic_fraction = _MAX_HEURISTIC_FRACTION * min(fraction, 1.0)
        self._heuristic_credit = 0.0  # The microseconds by which HSVI is below its fraction.

    def improve_bounds(self, query: Query, budget: ComputeBudget, max_trial_count: float = inf) -> ActionValues:
        """Run trials until the bounds of `query` meet or a limit is reached, and return those bounds.

        The budget's evaluations are microseconds of estimated work.
        """
        state = self._state
        root = state.create_root(query)
        trial_count = 0
        while True:
            start_progress = budget.progress
            start_work = budget.evaluation_count
            values = state.evaluate_root(root, query.action_offsets, budget)
            progress = budget.progress
            end_progress = 1 - _RESERVED_EVALUATION_COUNT * (progress - start_progress)
            max_copy_microseconds = _MAX_COPY_FRACTION * get_remaining_microseconds(budget)
            is_too_large = state.estimate_copy_microseconds(query.step + 1) > max_copy_microseconds
            if values.is_exact or progress >= end_progress or is_too_large or trial_count >= max_trial_count:
                return values
            trial_count += 1
            trial_budget = budget.create_sub_budget((end_progress - progress) / (1 - progress))
            is_heuristic = self._heuristic_credit > 0
            if is_heuristic:
                run_heuristic_trial(state, query.step, values, trial_budget)
            else:
                self._policy_trials.run_trial(values, trial_budget)
            self._heuristic_credit += (self._heuristic_fraction - is_heuristic) * (budget.evaluation_count - start_work)


def _count_branches(state: SearchState, step: int) -> int:
    """Return the number of pairs of an action and an observation in the largest block, at `step`."""
    blocks = state.partition.blocks
    transitions = state.problem.get_stage(step).transitions
    first_state = blocks.states.item(blocks.offsets.item(np.diff(blocks.offsets).argmax()))
    branches = transitions.outcome_table.branch[state.partition.get_block_outcomes(transitions, first_state)]
    return 1 + int(np.count_nonzero(np.diff(branches)))
