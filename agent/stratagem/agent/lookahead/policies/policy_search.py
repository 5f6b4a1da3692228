"""Stochastic local search over decision lists, with Monte Carlo evaluation.

Each iteration samples a batch of mutations and screens it in three rounds. Every round uses new scenarios, so the
policy cannot overfit a fixed sample. The number of scenarios grows whenever a batch brings no improvement.
"""

import numpy as np

from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.policies.mutation import Mutation, PolicyMutator
from stratagem.agent.lookahead.resolution import MIN_PROBABILITY
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cost_model import SECONDS_PER_POLICY_MUTATION

_MAX_BATCH_SIZE = 54  # Mutations.
_MIN_BATCH_SIZE = 6
# The cost of a batch, in units of one policy's evaluation in the first round.
_FIXED_BATCH_COST = 12
_COST_PER_MUTATION = 2.3
_BLOCK_COUNT_GROWTH = 1.3
_MAX_BLOCK_COUNT = 64  # For each policy in the first round.
# The search ends after this many failed mutations for each ground action and rule, counting some extra rules.
_STALLED_MUTATIONS_PER_ITEM = 12
_EXTRA_RULE_COUNT = 10

_SURVIVOR_DIVISOR = 3  # A third of the mutations reach the second round.
_SECOND_ROUND_BLOCK_FACTOR = 2
_SECOND_ROUND_WEIGHT = 4  # Of its gain, against 1 for that of the first round.
_THIRD_ROUND_BLOCK_FACTOR = 4
_COMBINATION_SIZES = (1, 2, 4, 8)  # The third round applies this many of the best mutations together, and all of them.
_ACCEPTANCE_Z_SCORE = 1.0
_MIN_RELATIVE_GAIN = MIN_PROBABILITY / 100  # Of the objective's range.


def optimize_policy(evaluator: PolicyEvaluator, policy: Ints, budget: ComputeBudget, rng: np.random.Generator) -> Ints:
    """Return `policy` after local search. The search ends when `budget` is used up, or when it has stalled."""
    mutator = PolicyMutator(evaluator, rng)
    if not mutator.ground_actions:
        return policy
    # It is not worth less time to evaluate a mutation than to generate it.
    initial_block_count = SECONDS_PER_POLICY_MUTATION / evaluator.nominal_block_seconds
    block_count = float(np.clip(initial_block_count, 1, _MAX_BLOCK_COUNT))
    stalled_count = 0
    while not budget.is_exhausted:
        item_count = len(mutator.ground_actions) + len(policy) + _EXTRA_RULE_COUNT
        batch_size = _choose_batch_size(evaluator, int(block_count), budget)
        if stalled_count >= _STALLED_MUTATIONS_PER_ITEM * item_count or batch_size < _MIN_BATCH_SIZE:
            break
        mutations = [mutator.sample_mutation(policy) for _ in range(batch_size)]
        improved_policy = _screen_mutations(evaluator, policy, mutations, int(block_count), budget)
        if improved_policy is None:
            block_count = min(block_count * _BLOCK_COUNT_GROWTH, _MAX_BLOCK_COUNT)
            stalled_count += batch_size
        else:
            policy = improved_policy
            stalled_count = 0
    return policy


def _choose_batch_size(evaluator: PolicyEvaluator, block_count: int, budget: ComputeBudget) -> int:
    """Return the number of mutations whose three rounds fit the rest of `budget`."""
    policy_seconds = evaluator.estimate_block_seconds() * block_count
    affordable_cost = min(
        budget.get_remaining_seconds() / (policy_seconds + SECONDS_PER_POLICY_MUTATION),
        budget.get_remaining_evaluations() / block_count,
    )
    return int(min(_MAX_BATCH_SIZE, (affordable_cost - _FIXED_BATCH_COST) / _COST_PER_MUTATION))


def _screen_mutations(
    evaluator: PolicyEvaluator, policy: Ints, mutations: list[Mutation], block_count: int, budget: ComputeBudget
) -> Ints | None:
    """Rank `mutations` in two rounds, and test combinations of the best in a third. Return a better policy, or None."""

    def sample_gains(candidates: list[Ints], block_factor: int) -> Floats:
        scores = evaluator.sample_scores([policy, *candidates], block_factor * block_count, budget)
        gains: Floats = scores[1:] - scores[0]
        return gains

    mutants = [mutation.apply_to(policy) for mutation in mutations]
    first_gains = sample_gains(mutants, 1).mean(axis=1)
    survivor_count = min(len(mutations) // _SURVIVOR_DIVISOR, np.count_nonzero(first_gains > 0))
    survivors = (-first_gains).argsort()[:survivor_count]
    if not len(survivors) or budget.is_exhausted:
        return None

    second_gains = sample_gains([mutants[index] for index in survivors], _SECOND_ROUND_BLOCK_FACTOR).mean(axis=1)
    order = (-first_gains[survivors] - _SECOND_ROUND_WEIGHT * second_gains).argsort()
    best_mutations = [mutations[survivors[index]] for index in order if second_gains[index] > 0]
    if not best_mutations or budget.is_exhausted:
        return None

    combinations = _combine_mutations(policy, best_mutations)
    third_gains = PairedDifference.from_samples(sample_gains(combinations, _THIRD_ROUND_BLOCK_FACTOR))
    best_index = int(third_gains.mean.argmax())
    min_gain = _MIN_RELATIVE_GAIN * evaluator.objective.value_range
    return combinations[best_index] if third_gains.exceeds_z_score(_ACCEPTANCE_Z_SCORE, min_gain)[best_index] else None


def _combine_mutations(policy: Ints, mutations: list[Mutation]) -> list[Ints]:
    """Return `policy` after several prefixes of `mutations`. A second mutation of the same rule is skipped."""
    combinations = []
    removed_ranks: set[int] = set()
    for count, mutation in enumerate(mutations, 1):
        if removed_ranks.isdisjoint(mutation.removed_ranks):
            policy = mutation.apply_to(policy)
            removed_ranks.update(mutation.removed_ranks)
        if count in _COMBINATION_SIZES or count == len(mutations):
            combinations.append(policy)
    return combinations
