"""The statistics that a plan's evaluation reports about rewards: each term's total, the paid cost and the trajectory.

They are further sums of the query that gives the plan's value, so they come from the same samples.
"""

import numpy as np

from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.inference.query import Query, append_sums, build_entry_query
from stratagem.agent.inference.statistics import OutputSummary
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.objective import Objective
from stratagem.agent.model.reward_bounds import compute_reward_bounds
from stratagem.agent.model.rewards import RewardEntries, RewardModel
from stratagem.agent.responses import RewardTrajectory
from stratagem.agent.runtime.arrays import Ints, States, to_int_array


class RewardOutputs:
    """The outputs of a query that describe the rewards.

    Args:
        rewards: The rewards of the objective.
        first_output: The index of the first of these outputs in the query.
        has_trajectory: Whether to add an output for the named rewards of each step.

    Attributes:
        terms: The output of each named reward's discounted total.
    """

    def __init__(self, rewards: RewardModel, first_output: int, has_trajectory: bool) -> None:
        self._rewards = rewards
        step_count = rewards.constants.shape[1] - 1
        self.terms = range(first_output, first_output + len(rewards.names))
        self._paid_costs = range(self.terms.stop, self.terms.stop + bool(rewards.cost_factors))
        trajectory_length = step_count if has_trajectory and rewards.names else 0
        self._trajectory = slice(self._paid_costs.stop, self._paid_costs.stop + trajectory_length)
        self._has_trajectory = trajectory_length > 0
        self._unit_weights = np.ones(step_count + 1)
        self._cost_entries = rewards.unroll_factors(rewards.cost_factors, self._unit_weights)

    @property
    def variables(self) -> Ints:
        """The variables of the rewards and of the paid costs, with repetitions."""
        return np.append(self._rewards.variables, self._cost_entries.variable)

    def extend_query(self, query: Query, pruned: PrunedGraph) -> Query:
        """Return `query`, which has `first_output` outputs on the graph of `pruned`, followed by these."""
        rewards = self._rewards
        named_terms = slice(len(rewards.names))
        if self.terms:
            entries = self._select_named_entries(rewards.entries)
            constants = rewards.discounted_constants[named_terms].sum(axis=1)
            query = append_sums(query, build_entry_query(pruned, entries, entries.term, constants))
        if self._paid_costs:
            outputs = np.zeros_like(self._cost_entries.term)
            query = append_sums(query, build_entry_query(pruned, self._cost_entries, outputs, np.zeros(1)))
        if self._has_trajectory:
            entries = self._select_named_entries(rewards.unroll_factors(rewards.factors, self._unit_weights))
            steps, _ = pruned.model.split_variable(entries.variable)
            constants = rewards.constants[named_terms, 1:].sum(axis=0)
            query = append_sums(query, build_entry_query(pruned, entries, steps - 1, constants))
        return query

    def get_totals(self, summary: OutputSummary) -> dict[str, float]:
        """Return each named reward's expected discounted total, given the `summary` of one plan."""
        return dict(zip(self._rewards.names, summary.mean[0, self.terms].tolist(), strict=True))

    def compute_stderrs(self, summary: OutputSummary, belief_error: float) -> dict[str, float]:
        """Return the positive standard errors of the totals. `belief_error` is that of a probability."""
        rewards = self._rewards
        factor_terms = to_int_array(factor.term for factor in rewards.factors)
        ranges = np.bincount(factor_terms, rewards.factor_ranges, rewards.term_count)
        stderrs = np.hypot(summary.stderr[0, self.terms], belief_error * ranges[: len(self.terms)]).tolist()
        return {name: stderr for name, stderr in zip(rewards.names, stderrs, strict=True) if stderr}

    def compute_paid_cost(self, summary: OutputSummary, model: CompiledMission, plan_matrix: States) -> float:
        """Return the expected cost that `plan_matrix` [step, action] pays; with `cost_factors`, at their steps."""
        if not self._paid_costs:
            return model.actions.compute_cost(plan_matrix)
        return compute_schedule_cost(model, plan_matrix) + max(summary.mean.item(0, self._paid_costs.start), 0.0)

    def describe_trajectory(self, summary: OutputSummary) -> RewardTrajectory | None:
        """Return the reward at each step; None if the query does not have it."""
        if not self._has_trajectory:
            return None
        return RewardTrajectory(
            mean=summary.mean[0, self._trajectory].tolist(), std=summary.std[0, self._trajectory].tolist()
        )

    def _select_named_entries(self, entries: RewardEntries) -> RewardEntries:
        is_named = entries.term < len(self._rewards.names)
        return RewardEntries._make(column[is_named] for column in entries)


def compute_schedule_cost(model: CompiledMission, plan_matrix: States) -> float:
    """Return the cost of a plan's schedules, which is paid up front, and which `RewardModel.cost_factors` omit."""
    is_scheduled = np.array([bool(spec.schedules) for spec in model.actions.specs], np.bool_)
    return model.actions.compute_cost(plan_matrix * is_scheduled)


def compute_truncation_bounds(model: CompiledMission, objective: Objective) -> list[float]:
    """Return a lower and an upper bound on the value of the steps after an ongoing mission's window; else nothing.

    They sum the geometric series of the worst and of the best reward that any step of the window can have.
    """
    if not model.mission.is_ongoing or objective.is_conjunctive:
        return []
    rewards = objective.rewards
    bounds = compute_reward_bounds(rewards)
    for goal, weight in zip(objective.goals, objective.undiscounted_weights, strict=True):
        bounds[int(weight > 0), goal.step] += weight
    lower_bounds, upper_bounds = bounds[:, rewards.first_step :]
    series = rewards.discounts.item(-1) * rewards.discount / (1 - rewards.discount)
    return [series * float(lower_bounds.min()), series * float(upper_bounds.max())]
