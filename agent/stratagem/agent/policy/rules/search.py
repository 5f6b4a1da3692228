"""Direct policy search: stochastic hill climbing, in which each proposal is raced against the incumbent.

A race uses common random numbers, and has tiers that each have four times the episodes of the last. The scenarios are
renewed at intervals, so that the list does not overfit them. The score is the mean return less a small penalty for
each part of the list.
"""

import numpy as np

from stratagem.agent.lookahead.value_learning.vectors import LANE_COUNT
from stratagem.agent.policy.rules.kernel import RuleProgram
from stratagem.agent.policy.rules.language import Rules
from stratagem.agent.policy.rules.mutation import RuleMutator, iterate_simplifications
from stratagem.agent.policy.rules.simulator import RuleSimulator
from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.budget import ComputeBudget

_TIER_FACTOR = 4
_FIRST_TIER_Z_SCORE = -0.5  # The gain, in standard errors, that passes the first tier. Later ones need a gain.
_ACCEPTANCE_Z_SCORE = 1.3  # After the last tier.
_EARLY_ACCEPTANCE_Z_SCORE = 4.0  # After a tier from `_MIN_ACCEPTANCE_BATCH_COUNT` on.
_MIN_ACCEPTANCE_BATCH_COUNT = 4
_PROPOSALS_PER_RENEWAL = 200
# The penalty for one part of a list, relative to the incumbent's returns.
_PENALTY_PER_STD = 2e-3
_PENALTY_PER_MEAN = 1e-5
_MIN_PENALTY = 1e-12


class RuleSearch:
    """One chain of the search. Only one thread may use an instance at a time.

    Args:
        simulator: The chain's own simulator.
        mutator: The chain's own source of proposals.
        rules: The first incumbent.

    Attributes:
        rules: The incumbent.
    """

    def __init__(self, simulator: RuleSimulator, mutator: RuleMutator, rules: Rules) -> None:
        self._simulator = simulator
        self._mutator = mutator
        self.rules = rules
        self._program = simulator.compile_rules(rules)
        self._returns: Floats = np.empty((0, LANE_COUNT))  # [batch, lane] of the incumbent, as far as they are known.

    def improve_rules(self, max_batch_count: int, budget: ComputeBudget) -> None:
        """Race random proposals on up to `max_batch_count` batches each, until `budget` ends."""
        while not budget.is_exhausted:
            self._renew_scenarios()
            rejected = set()
            for _ in range(_PROPOSALS_PER_RENEWAL):
                proposal = self._mutator.mutate_rules(self.rules)
                budget.record_attempts(1)
                if budget.is_exhausted:
                    break
                if proposal not in rejected and not self._race_proposal(proposal, max_batch_count, budget):
                    rejected.add(proposal)

    def simplify_rules(self, max_batch_count: int, budget: ComputeBudget) -> None:
        """Remove the parts of the incumbent that do not earn their penalty, while `budget` lasts."""
        self._renew_scenarios()
        while any(
            not budget.is_exhausted and self._race_proposal(proposal, max_batch_count, budget)
            for proposal in iterate_simplifications(self.rules)
        ):
            pass

    def _renew_scenarios(self) -> None:
        self._simulator.renew_scenarios()
        self._returns = self._returns[:0]

    def _race_proposal(self, proposal: Rules, max_batch_count: int, budget: ComputeBudget) -> bool:
        """Make `proposal` the incumbent if it wins the race, and return whether it did."""
        program = self._simulator.compile_rules(proposal)
        added_complexity = sum(rule.complexity for rule in proposal) - sum(rule.complexity for rule in self.rules)
        returns = self._returns[:0]
        batch_count = 1
        while True:
            returns = self._extend_returns(program, returns, batch_count, budget)
            self._returns = self._extend_returns(self._program, self._returns, batch_count, budget)
            differences = returns - self._returns[:batch_count]
            gain = differences.mean() - added_complexity * self._compute_penalty()
            stderr = differences.std() / differences.size**0.5
            is_last_tier = batch_count >= max_batch_count
            if gain <= (_FIRST_TIER_Z_SCORE * stderr if batch_count == 1 else 0.0):
                return False
            if is_last_tier or batch_count >= _MIN_ACCEPTANCE_BATCH_COUNT:
                z_score = _ACCEPTANCE_Z_SCORE * (added_complexity >= 0) if is_last_tier else _EARLY_ACCEPTANCE_Z_SCORE
                if gain > z_score * stderr:
                    break
            if is_last_tier or budget.is_exhausted:
                return False
            batch_count = min(_TIER_FACTOR * batch_count, max_batch_count)
        self.rules = proposal
        self._program = program
        self._returns = returns
        return True

    def _extend_returns(self, program: RuleProgram, returns: Floats, batch_count: int, budget: ComputeBudget) -> Floats:
        """Return the known `returns` [batch, lane] of `program`, extended to at least `batch_count` batches."""
        if len(returns) >= batch_count:
            return returns
        budget.record_evaluations(batch_count - len(returns))
        return np.vstack((returns, self._simulator.sample_returns(program, range(len(returns), batch_count))))

    def _compute_penalty(self) -> float:
        returns = self._returns[:_MIN_ACCEPTANCE_BATCH_COUNT]
        return float(_PENALTY_PER_STD * returns.std() + _PENALTY_PER_MEAN * abs(returns.mean()) + _MIN_PENALTY)
