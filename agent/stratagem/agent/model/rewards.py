"""The factored reward function: a sum of functions of one chance node each, discounted geometrically.

A *term* is a line of the results. The mission's named `rewards` come first. Two unnamed terms follow:

- `cost_term` is minus `cost_weight` × the cost that is paid, if that is discounted or depends on the state.
- `conjunction_term` is 1 if all goals hold. It replaces `objective: all` where `cost_term` must be added to that.

A *factor* is one summand of a term. It takes the same memory for any horizon; `RewardModel.entries` unrolls it.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints, compute_offsets, concatenate_ranges, to_int_array

UNNAMED_TERM_COUNT = 2
# A value that must not be discounted is divided by the discount of its step. Above this the quotient stays finite.
MIN_STEP_DISCOUNT = 1e-100

type StateLookup = Callable[[int], int]  # From a variable to its state.


class RewardFactor(NamedTuple):
    """A reward that depends on the state of one chance node.

    Attributes:
        term: The index of the term that it belongs to.
        node: The node.
        values: [state] the undiscounted reward.
        steps: The steps at which it is earned, in ascending order.
        compute_exact_value: Set if the node is a stochastic rounding of the reward, which preserves only the mean.
            Given a step and the states of the variables, it returns the reward itself.
    """

    term: int
    node: int
    values: Floats
    steps: Sequence[int]
    compute_exact_value: Callable[[int, StateLookup], float] | None = None


class RewardEntries(NamedTuple):
    """The nonzero rewards of all steps, sorted by variable. An entry is earned if its variable is in its state.

    Attributes:
        term: [entry] the term's index.
        variable: [entry] the variable of the unrolled network.
        state: [entry] the state.
        weight: [entry] the discounted reward.
    """

    term: Ints
    variable: Ints
    state: Ints
    weight: Floats


_NO_ENTRIES = RewardEntries(to_int_array(()), to_int_array(()), to_int_array(()), np.zeros(0))


class _FactorTable(NamedTuple):
    """Some factors as arrays, with a row for each step of each.

    Attributes:
        factor: [row] the factor's index.
        node: [row] its node.
        step: [row] the step.
        value_offsets: [factor + 1] offsets into `state` and `value`.
        state: The states whose reward is not 0.
        value: Their undiscounted rewards.
        value_range: [factor] its largest reward minus its smallest.
    """

    factor: Ints
    node: Ints
    step: Ints
    value_offsets: Ints
    state: Ints
    value: Floats
    value_range: Floats


def _tabulate_factors(factors: Sequence[RewardFactor]) -> _FactorTable:
    """Concatenate `factors`. Each decision unrolls them, and NumPy calls for each factor would dominate its time."""
    row_factors = np.arange(len(factors)).repeat(to_int_array(len(factor.steps) for factor in factors))
    state_offsets = compute_offsets(len(factor.values) for factor in factors)
    values = np.concatenate([np.zeros(0), *(factor.values for factor in factors)])
    nonzero_indices = np.flatnonzero(values)
    value_offsets = nonzero_indices.searchsorted(state_offsets)
    first_states = state_offsets[:-1]
    return _FactorTable(
        factor=row_factors,
        node=to_int_array(factor.node for factor in factors)[row_factors],
        step=to_int_array(chain.from_iterable(factor.steps for factor in factors)),
        value_offsets=value_offsets,
        state=nonzero_indices - first_states.repeat(np.diff(value_offsets)),
        value=values[nonzero_indices],
        value_range=np.maximum.reduceat(values, first_states) - np.minimum.reduceat(values, first_states),
    )


@dataclass(frozen=True, eq=False)
class RewardModel:
    """The rewards of a mission. Without any, it has no factors and its constants are 0.

    Attributes:
        names: The names of the mission's `rewards`, in ascending order.
        factors: The state-dependent summands.
        constants: [term, step] the undiscounted summand that is independent of the state; 0 at step 0.
        node_count: The number of the network's nodes.
        discount: The discount factor.
        nominal_cost_weight: The value that is lost, apart from all rewards, per unit of a plan's nominal cost.
        cost_factors: If `cost_term` applies: the undiscounted cost that each action without schedules pays. They are
            no part of the return, and exist even if the mission's `cost_weight` is 0.
        first_step: The step whose reward has the weight 1. Earlier steps have no factors, and the weight 0.
    """

    names: tuple[str, ...]
    factors: tuple[RewardFactor, ...]
    constants: Floats
    node_count: int
    discount: float
    nominal_cost_weight: float
    cost_factors: tuple[RewardFactor, ...] = ()
    first_step: int = 1

    def select_steps(self, steps: range) -> Self:
        """Return the model whose `factors` and `cost_factors` apply only at those of their steps within `steps`."""

        def restrict_factors(factors: Sequence[RewardFactor]) -> tuple[RewardFactor, ...]:
            restricted = []
            for factor in factors:
                indices = slice(bisect_left(factor.steps, steps.start), bisect_left(factor.steps, steps.stop))
                restricted.append(factor._replace(steps=factor.steps[indices]))
            return tuple(restricted)

        return replace(self, factors=restrict_factors(self.factors), cost_factors=restrict_factors(self.cost_factors))

    def start_at(self, step: int) -> Self:
        """Return the rewards from `step` on, discounted from that step."""
        return replace(self.select_steps(range(step, self.constants.shape[1])), first_step=step)

    @property
    def term_count(self) -> int:
        """The number of terms, including the unnamed ones."""
        return len(self.names) + UNNAMED_TERM_COUNT

    @property
    def cost_term(self) -> int:
        """The index of the term that holds the weighted costs."""
        return len(self.names)

    @property
    def conjunction_term(self) -> int:
        """The index of the term that holds the conjunction of the goals."""
        return len(self.names) + 1

    @cached_property
    def is_empty(self) -> bool:
        """Whether the mission has no named reward and no unnamed one."""
        return not (self.names or self.factors)

    @cached_property
    def discounts(self) -> Floats:
        """[step] discount^(step − `first_step`), and 0 before that step."""
        exponents = np.arange(self.constants.shape[1]) - self.first_step
        return np.where(exponents < 0, 0.0, self.discount ** exponents.clip(0))

    @cached_property
    def discounted_constants(self) -> Floats:
        """[term, step] `constants` with the discount applied."""
        discounted: Floats = self.constants * self.discounts
        return discounted

    @cached_property
    def _factor_table(self) -> _FactorTable:
        return _tabulate_factors(self.factors)

    @cached_property
    def entries(self) -> RewardEntries:
        """The factors, unrolled over their steps and discounted."""
        return self.unroll_factors(self.factors, self.discounts)

    @cached_property
    def variables(self) -> Ints:
        """The distinct variables of `entries`, in ascending order. It does not unroll the states."""
        table = self._factor_table
        is_nonzero = np.diff(table.value_offsets)[table.factor] > 0
        variables = np.sort((table.step * self.node_count + table.node)[is_nonzero])
        return variables[np.diff(variables, prepend=-1) > 0]

    @cached_property
    def factor_ranges(self) -> Floats:
        """[factor] an upper bound on the difference between its discounted totals in two trajectories."""
        table = self._factor_table
        discount_sums: Floats = np.bincount(table.factor, self.discounts[table.step], len(self.factors))
        return table.value_range * discount_sums

    @cached_property
    def value_range(self) -> float:
        """An upper bound on the difference between the discounted rewards of two trajectories."""
        return float(self.factor_ranges.sum())

    def unroll_factors(self, factors: Sequence[RewardFactor], step_weights: Floats) -> RewardEntries:
        """Return the entries of `factors`, each multiplied by the weight [step] of its step."""
        if not factors:
            return _NO_ENTRIES
        table = self._factor_table if factors is self.factors else _tabulate_factors(factors)
        variables = table.step * self.node_count + table.node
        rows = variables.argsort(kind="stable")
        value_counts = np.diff(table.value_offsets)[table.factor[rows]]
        values = concatenate_ranges(table.value_offsets[table.factor[rows]], value_counts)
        rows = rows.repeat(value_counts)
        return RewardEntries(
            term=to_int_array(factor.term for factor in factors)[table.factor[rows]],
            variable=variables[rows],
            state=table.state[values],
            weight=step_weights[table.step[rows]] * table.value[values],
        )

    def compute_step_rewards(self, step: int, get_state: StateLookup) -> Floats:
        """Return the undiscounted reward [term] that a trajectory earns at `step`, given its variables' states."""
        rewards = self.constants[:, step].copy()
        for factor in self.factors:
            if step not in factor.steps:
                continue
            if factor.compute_exact_value:
                rewards[factor.term] += factor.compute_exact_value(step, get_state)
            else:
                rewards[factor.term] += factor.values[get_state(step * self.node_count + factor.node)]
        return rewards
