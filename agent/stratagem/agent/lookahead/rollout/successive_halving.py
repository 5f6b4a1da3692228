"""Best-arm identification among policies, by successive halving with a reduction factor of 3.

The blocks are divided evenly among the rounds. In each round the surviving candidates and the incumbent are simulated
on common random numbers, and the best third of the candidates survive. As in racing, a candidate is also eliminated
early if it is clearly worse than the incumbent or than the best candidate.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.runtime.arrays import Bools, Floats, Ints
from stratagem.agent.runtime.budget import ComputeBudget

_REDUCTION_FACTOR = 3
_EXTRA_ROUND_BLOCK_COUNT = 4  # With more blocks than this for each candidate and round, there is one more round.
_MAX_CALL_SECONDS = 0.002  # Between two checks of the budget.
_MIN_BLOCKS_PER_CALL = 4
_FUTILITY_Z_SCORE = -1.5  # A candidate's gain over the incumbent must be above this many standard errors.
_DOMINANCE_Z_SCORE = 6.0  # Its confidence interval of this half-width must overlap that of the best candidate.


class BestCandidate(NamedTuple):
    """The winner's index among the candidates, and its gain over the incumbent, which may be negative."""

    candidate_index: int
    gain: PairedDifference[float]


def run_successive_halving(
    evaluator: PolicyEvaluator,
    incumbent: Ints,
    candidates: Sequence[Ints],
    total_block_count: float,
    budget: ComputeBudget,
) -> BestCandidate | None:
    """Return the candidate with the greatest estimated gain over `incumbent`, or None if none was simulated.

    Args:
        evaluator: Simulates the policies.
        incumbent: The policy that the gains refer to.
        candidates: The policies to choose from.
        total_block_count: The approximate number of blocks to simulate, over all policies and rounds.
        budget: Ends the search early if it is exhausted.
    """
    if not candidates:
        return None
    totals = _GainTotals(evaluator, incumbent, candidates)
    survivors = np.arange(len(candidates))
    remaining_rounds = _count_rounds(len(candidates), total_block_count)
    remaining_blocks = total_block_count
    while True:
        policy_count = len(survivors) + 1
        block_count = max(int(remaining_blocks / remaining_rounds / policy_count), 1)
        remaining_blocks -= block_count * policy_count
        remaining_rounds -= 1
        totals.simulate_round(survivors, block_count, budget)
        survivors, gains = totals.rank_candidates(survivors)
        if not len(survivors):
            return None
        is_promising = _find_promising(gains)
        if not remaining_rounds or budget.is_exhausted or not is_promising.any():
            return BestCandidate(survivors.item(0), PairedDifference(gains.mean.item(0), gains.stderr.item(0)))
        survivors = survivors[is_promising][: math.ceil(len(survivors) / _REDUCTION_FACTOR)]


def _count_rounds(candidate_count: int, total_block_count: float) -> int:
    """Return enough rounds to leave at most 3 candidates for the last, and one more if blocks are plentiful."""
    round_count = 1 + int(np.log(max(candidate_count - 1, 1)) / np.log(_REDUCTION_FACTOR))
    if candidate_count * round_count * _EXTRA_ROUND_BLOCK_COUNT < total_block_count:
        round_count += 1
    return round_count


def _find_promising(gains: PairedDifference[Floats]) -> Bools:
    """Return which candidates may still win, given their `gains` in descending order."""
    upper_limits = gains.mean + _DOMINANCE_Z_SCORE * gains.stderr
    best_lower_limit = gains.mean[0] - _DOMINANCE_Z_SCORE * gains.stderr[0]
    is_promising: Bools = gains.exceeds_z_score(_FUTILITY_Z_SCORE) & (upper_limits >= best_lower_limit)
    return is_promising


class _GainTotals:
    """The running totals of each candidate's paired differences from the incumbent, over all rounds."""

    def __init__(self, evaluator: PolicyEvaluator, incumbent: Ints, candidates: Sequence[Ints]) -> None:
        self._evaluator = evaluator
        self._incumbent = incumbent
        self._candidates = candidates
        self._sums = np.zeros(len(candidates))
        self._sums_of_squares = np.zeros(len(candidates))
        self._sample_counts = np.zeros(len(candidates))
        self._blocks_per_call = max(int(_MAX_CALL_SECONDS / evaluator.nominal_block_seconds), _MIN_BLOCKS_PER_CALL)

    def simulate_round(self, indices: Ints, block_count: int, budget: ComputeBudget) -> None:
        """Simulate `block_count` blocks of the candidates `indices`, in short calls, while `budget` lasts."""
        batch_size = min(len(indices), self._blocks_per_call)
        blocks_per_policy = max(self._blocks_per_call // (batch_size + 1), 1)
        for first_block in range(0, block_count, blocks_per_policy):
            call_block_count = min(blocks_per_policy, block_count - first_block)
            for start in range(0, len(indices), batch_size):
                if budget.is_exhausted:
                    return
                batch = indices[start : start + batch_size]
                policies = [self._incumbent, *(self._candidates[index] for index in batch)]
                scores = self._evaluator.sample_scores(policies, call_block_count, budget)
                differences = scores[1:] - scores[0]
                self._sums[batch] += differences.sum(axis=1)
                self._sums_of_squares[batch] += (differences**2).sum(axis=1)
                self._sample_counts[batch] += differences.shape[1]

    def rank_candidates(self, indices: Ints) -> tuple[Ints, PairedDifference[Floats]]:
        """Return those of `indices` that have been simulated, and their gains, in descending order of gain."""
        indices = indices[self._sample_counts[indices] > 0]
        gains = PairedDifference.from_sums(
            self._sums[indices], self._sums_of_squares[indices], self._sample_counts[indices]
        )
        order = (-gains.mean).argsort(kind="stable")
        return indices[order], PairedDifference(gains.mean[order], gains.stderr[order])
