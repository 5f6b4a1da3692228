"""The prices of the coupling constraints, by subgradient descent on the Lagrangian dual.

The subgradient is the expected usage of the components' policies, less the capacity. Equal components change their
action at the same price, so it is discontinuous and the iterates oscillate. The descent therefore uses Adam (Kingma and
Ba, 2015) with a decreasing step size, and returns a moving average of the iterates. It works on the logarithm of each
price plus an offset, so that it needs no unit of value, and a price can still be 0.
"""

from collections.abc import Sequence
from functools import partial
from math import log
from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.decomposition.backups import BeliefPoints
from stratagem.agent.lookahead.decomposition.filtering import Beliefs
from stratagem.agent.lookahead.decomposition.subproblems import ComponentPolicy, RelaxedProblem, solve_subproblem
from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.budget import ComputeBudget

_INITIAL_STEP_SIZE = 2.0
_HALVING_ITERATION_COUNT = 4  # After this many iterations the step size has halved. It decreases harmonically.
# The weight of the past in each moving average.
_GRADIENT_DECAY = 0.5
_SQUARE_DECAY = 0.9
_ITERATE_DECAY = 0.85
# Relative to a slot's `compute_price_scales`.
_PRICE_OFFSET = 1e-4
_PROHIBITIVE_PRICE = 1e3
_MAX_POSITION = log(_PROHIBITIVE_PRICE / _PRICE_OFFSET)

_MIN_SWEEP_COUNT = 6  # A descent with fewer iterations would only add noise.

# The estimated time of one subproblem's backward and forward pass.
_SUBPROBLEM_MICROSECONDS = 100
_MICROSECONDS_PER_OPERATION = 4e-4
_OPERATIONS_PER_ENTRY = 12  # In addition to one for each point.


class Relaxation(NamedTuple):
    """A solution of the relaxed problem.

    Attributes:
        prices: [slot] the price of one unit.
        policies: [subproblem] the policies under those prices.
        iteration_count: The iterations of the descent that determine its next step size.
    """

    prices: Floats
    policies: tuple[ComponentPolicy, ...]
    iteration_count: int = 0


class _PriceDescent:
    """The iterates of one descent from `relaxation`. All arrays are [slot]."""

    def __init__(self, problem: RelaxedProblem, relaxation: Relaxation) -> None:
        scales = compute_price_scales(problem)
        self._offsets = np.maximum(_PRICE_OFFSET * scales, np.finfo(np.float64).tiny)
        self._position = np.log1p(relaxation.prices / self._offsets)
        self._first_iteration = relaxation.iteration_count
        self._update_count = 0
        self._gradient_sum = np.zeros(len(scales))
        self._square_sum = np.zeros(len(scales))
        self._position_sum = np.zeros(len(scales))

    @property
    def iteration_count(self) -> int:
        """The iterations so far, including those of earlier descents."""
        return self._first_iteration + self._update_count

    @property
    def average_prices(self) -> Floats:
        """The prices at the moving average of the iterates, after at least one update."""
        prices: Floats = self._offsets * np.expm1(self._position_sum / self._sum_weights(_ITERATE_DECAY))
        return prices

    def update_prices(self, excess_usage: Floats) -> Floats:
        """Return the next iterate's prices, given the subgradient `excess_usage` at the last ones."""
        self._update_count += 1
        self._gradient_sum = _GRADIENT_DECAY * self._gradient_sum + excess_usage
        self._square_sum = _SQUARE_DECAY * self._square_sum + excess_usage**2
        gradient = self._gradient_sum / self._sum_weights(_GRADIENT_DECAY)
        magnitude = np.sqrt(self._square_sum / self._sum_weights(_SQUARE_DECAY)) + np.finfo(np.float64).tiny
        step_size = _INITIAL_STEP_SIZE / (1 + self.iteration_count / _HALVING_ITERATION_COUNT)
        self._position = (self._position + step_size * gradient / magnitude).clip(0, _MAX_POSITION)
        self._position_sum = _ITERATE_DECAY * self._position_sum + self._position
        prices: Floats = self._offsets * np.expm1(self._position)
        return prices

    def _sum_weights(self, decay: float) -> float:
        """Return the total weight of the updates in a sum whose past decays by that factor."""
        return (1 - decay**self._update_count) / (1 - decay)


def compute_price_scales(problem: RelaxedProblem) -> Floats:
    """Return a price [slot] above which no component would use the slot, or 0 if none can."""
    scales = np.zeros(len(problem.capacity))
    for component_class in problem.decomposition.classes:
        later_ranges = np.ptp(component_class.dynamics.rewards, axis=(1, 2))[::-1].cumsum()[::-1]  # [step]
        amounts = np.where(component_class.usage > 0, component_class.usage, np.inf).min(axis=1)  # [step, slot]
        scales = np.maximum(scales, (later_ranges[:, None] / amounts).max(axis=0))
    return scales


def solve_subproblems(problem: RelaxedProblem, points: Sequence[BeliefPoints], prices: Floats) -> Relaxation:
    """Solve each subproblem on its `points` [subproblem], under `prices` [slot]."""
    pairs = zip(problem.subproblems, points, strict=True)
    return Relaxation(prices, tuple(solve_subproblem(*pair, prices, problem.step) for pair in pairs))


def transfer_relaxation(problem: RelaxedProblem, relaxation: Relaxation, budget: ComputeBudget) -> Relaxation:
    """Return the `relaxation` of an earlier decision with a policy for each subproblem of `problem`.

    A subproblem with new pins or bans is solved again. Once the time is used up, it takes another policy of its class.
    """
    later_steps = slice(problem.step + 1, None)
    policy_by_class = {policy.component_class: policy for policy in relaxation.policies}
    policy_by_mask = {
        (policy.component_class, policy.is_allowed[later_steps].tobytes()): policy for policy in relaxation.policies
    }
    policies = []
    for subproblem in problem.subproblems:
        policy = policy_by_mask.get((subproblem.component_class, subproblem.is_allowed[later_steps].tobytes()))
        if policy is None:
            policy = policy_by_class[subproblem.component_class]
            if budget.get_remaining_seconds():
                policy = solve_subproblem(subproblem, policy.points, relaxation.prices, problem.step)
        policies.append(policy)
    return relaxation._replace(policies=tuple(policies))


def estimate_sweep_microseconds(problem: RelaxedProblem, points: Sequence[BeliefPoints]) -> float:
    """Return the time of one iteration of `improve_prices` on `points` [subproblem], from a count of its operations."""
    operation_count = 0.0
    for subproblem, subproblem_points in zip(problem.subproblems, points, strict=True):
        dynamics = subproblem.component_class.dynamics
        step_count, state_count, action_count = dynamics.rewards.shape
        entries_per_state = len(dynamics.probability) / len(dynamics.row_offsets) / state_count
        entry_count = np.count_nonzero(subproblem_points.beliefs) * entries_per_state
        scan_count = action_count * (2 * state_count + len(subproblem.component_class.flat.observations))
        operations_per_point = _OPERATIONS_PER_ENTRY * (scan_count + state_count * entries_per_state / action_count)
        vector_count = np.diff(subproblem_points.offsets).max()
        step_operations = entry_count * (vector_count + _OPERATIONS_PER_ENTRY)
        step_operations += len(subproblem_points.beliefs) * operations_per_point
        operation_count += (step_count - problem.step) * step_operations + subproblem.usage.size
    return _SUBPROBLEM_MICROSECONDS * len(points) + _MICROSECONDS_PER_OPERATION * operation_count


def improve_prices(
    problem: RelaxedProblem, beliefs: Sequence[Beliefs], relaxation: Relaxation, max_count: int, budget: ComputeBudget
) -> Relaxation:
    """Run at most `max_count` iterations of the descent, and solve the subproblems under the average prices.

    Args:
        problem: The problem.
        beliefs: [subproblem] the beliefs of its members at the current step.
        relaxation: The starting point. It is returned unless the descent lowers its Lagrangian.
        max_count: The limit on the iterations.
        budget: Its evaluations are microseconds of estimated work.
    """
    points = [policy.points for policy in relaxation.policies]
    microseconds = int(estimate_sweep_microseconds(problem, points))
    sweep_seconds = microseconds * 1e-6

    def has_time_for(sweep_count: int) -> bool:
        has_evaluations = budget.get_remaining_evaluations() >= sweep_count * microseconds
        return has_evaluations and budget.get_remaining_seconds() >= sweep_count * sweep_seconds

    if not has_time_for(_MIN_SWEEP_COUNT):
        return relaxation
    excess_usage = _compute_excess_usage(problem, beliefs, relaxation)
    if not ((excess_usage > 0) | ((excess_usage < 0) & (relaxation.prices > 0))).any():
        return relaxation
    descent = _PriceDescent(problem, relaxation)
    prices = descent.update_prices(excess_usage)
    for _ in range(max_count - 1):
        if not has_time_for(2):
            break
        start_seconds = budget.elapsed_seconds
        prices = descent.update_prices(
            _compute_excess_usage(problem, beliefs, solve_subproblems(problem, points, prices))
        )
        budget.record_evaluations(microseconds)
        sweep_seconds = budget.elapsed_seconds - start_seconds
    budget.record_evaluations(microseconds)
    averaged = solve_subproblems(problem, points, descent.average_prices)
    best = min(relaxation, averaged, key=partial(compute_dual_value, problem, beliefs))
    return best._replace(iteration_count=descent.iteration_count)


def _compute_excess_usage(problem: RelaxedProblem, beliefs: Sequence[Beliefs], relaxation: Relaxation) -> Floats:
    """Return the policies' expected usage [slot] from `beliefs` [subproblem], less the capacity; 0 for a past slot."""
    usage = np.zeros(len(problem.capacity))
    for subproblem, policy, member_beliefs in zip(problem.subproblems, relaxation.policies, beliefs, strict=True):
        usage += np.einsum("ta,tas->s", policy.compute_action_counts(problem.step, member_beliefs), subproblem.usage)
    return np.where(problem.decomposition.coupling.last_steps >= problem.step, usage - problem.capacity, 0.0)


def compute_dual_value(problem: RelaxedProblem, beliefs: Sequence[Beliefs], relaxation: Relaxation) -> float:
    """Return the Lagrangian of the policies in `beliefs` [subproblem]. It bounds the optimum if they are optimal."""
    return _sum_component_values(problem, beliefs, relaxation) + price_capacity(problem, relaxation.prices)


def compute_passive_value(problem: RelaxedProblem, beliefs: Sequence[Beliefs], points: Sequence[BeliefPoints]) -> float:
    """Return the value if the components use no shared resource that they can do without."""
    relaxation = solve_subproblems(problem, points, _PROHIBITIVE_PRICE * compute_price_scales(problem))
    return _sum_component_values(problem, beliefs, relaxation) + sum_constant_rewards(problem)


def _sum_component_values(problem: RelaxedProblem, beliefs: Sequence[Beliefs], relaxation: Relaxation) -> float:
    """Return the sum of the components' values in `beliefs` [subproblem], net of the prices."""
    pairs = zip(relaxation.policies, beliefs, strict=True)
    return sum(float(policy.evaluate_nodes(problem.step, entry).max(axis=1).sum()) for policy, entry in pairs)


def price_capacity(problem: RelaxedProblem, prices: Floats) -> float:
    """Return the term of the Lagrangian that depends on no component: the priced capacity and the constant rewards."""
    is_open = problem.decomposition.coupling.last_steps >= problem.step
    return float(prices[is_open] @ problem.capacity[is_open]) + sum_constant_rewards(problem)


def sum_constant_rewards(problem: RelaxedProblem) -> float:
    """Return the rewards of the remaining steps that depend on no node."""
    return float(problem.decomposition.model.objective.rewards.discounted_constants[:, problem.step :].sum())
