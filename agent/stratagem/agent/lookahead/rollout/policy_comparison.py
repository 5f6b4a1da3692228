"""Paired comparisons of policies, with as many scenarios as a compute budget allows."""

from collections.abc import Sequence

import numpy as np

from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.rollout.bernoulli_pool import PARAMETER_SAMPLE_COUNT
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.runtime.budget import ComputeBudget

# The gain, in standard errors, at which one policy counts as better than another.
SIGNIFICANT_Z_SCORE = 2.5
PROBABLE_Z_SCORE = 0.8
TIE_BREAKING_Z_SCORE = 0.5

MAX_BLOCKS_PER_POLICY = 256  # More would exceed the precision of the Bernoulli pool.
_MAX_VALUE_BLOCK_COUNT = 64  # For a reported value.
_BUDGET_USE_FRACTION = 0.7  # Of a budget, for one call that cannot be interrupted.


def estimate_gains(
    evaluator: PolicyEvaluator, policy: Ints, baselines: Sequence[Ints], budget: ComputeBudget
) -> list[PairedDifference[float]]:
    """Return the gain of `policy` over each of `baselines`, from at least one block.

    The standard errors also cover the sampling of the parameters and of the initial states.
    """
    policies = [policy, *baselines]
    affordable_count = _BUDGET_USE_FRACTION * evaluator.count_affordable_blocks(budget) / len(policies)
    block_count = int(np.clip(affordable_count, 1, MAX_BLOCKS_PER_POLICY))
    scores = evaluator.sample_scores(policies, block_count, budget)
    gains = PairedDifference.from_clustered_samples(scores[0] - scores[1:], PARAMETER_SAMPLE_COUNT)
    return gains.split_alternatives()


def estimate_gain(
    evaluator: PolicyEvaluator, policy: Ints, baseline: Ints, budget: ComputeBudget
) -> PairedDifference[float]:
    """Return the gain of `policy` over a single `baseline`, as `estimate_gains` does."""
    return estimate_gains(evaluator, policy, [baseline], budget)[0]


def estimate_value(evaluator: PolicyEvaluator, policy: Ints, budget: ComputeBudget) -> PairedDifference[float]:
    """Return the expected reward of `policy` up to the horizon, from at least one block."""
    affordable_count = _BUDGET_USE_FRACTION * evaluator.count_affordable_blocks(budget)
    return evaluator.estimate_value(policy, int(np.clip(affordable_count, 1, _MAX_VALUE_BLOCK_COUNT)), budget)
