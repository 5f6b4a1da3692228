"""The bounding function of branch and bound: optimistic scores for all completions of a partial plan.

Variable elimination maximizes over each undecided action where it would sum over a random variable. That lets the
action depend on some random outcomes (an information relaxation). The undecided actions' costs and resources are
ignored, except that an action that no longer fits the cost budget keeps its default.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.exact.upper_bound import UpperBound, build_upper_bound
from stratagem.agent.inference.parameters.sampling import ParameterSamples
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States
from stratagem.agent.search.problem import SearchProblem

BOUND_Z_SCORE = 3.0
"""The number of standard errors by which the search raises a bound that comes from sampled parameters."""


class NodeBounds(NamedTuple):
    """Bounds [node] on all feasible completions of some partial plans, in the units of a `ScoreTable`."""

    max_score: Floats
    min_violation: Floats
    min_cost: Floats
    min_action_count: Floats

    def select_nodes(self, indices: Ints) -> NodeBounds:
        """Return the bounds of the nodes at `indices`."""
        return NodeBounds._make(bound[indices] for bound in self)


class Relaxation:
    """Bounds the completions of partial plans. Construct it with `build_relaxation`.

    Args:
        problem: The search problem.
        upper_bound: Bounds the outputs of the scoring query, followed by the negation of each constraint's
            probability that has an upper limit.
    """

    def __init__(self, problem: SearchProblem, upper_bound: UpperBound) -> None:
        self._problem = problem
        self._upper_bound = upper_bound
        space = problem.space
        constraints = space.constraints
        options = constraints.compute_step_options()
        genes = space.gene_by_option[options]
        entries = constraints.step * len(constraints.max_starts) + constraints.action[genes]
        # For each entry of a flattened plan matrix: the gene that decides it, and the least cost of changing it.
        self._gene_by_entry = np.full(space.plan_matrix_size, UNKNOWN)
        self._gene_by_entry[entries] = genes
        extra_costs = constraints.cost[options] - constraints.cost[constraints.option_offsets[genes]]
        extra_costs[np.isin(genes, constraints.mandatory_groups)] = 0.0
        self._min_extra_cost = np.full(space.plan_matrix_size, np.inf)
        np.minimum.at(self._min_extra_cost, entries, extra_costs)

    def estimate_bound_seconds(self, sample_count: int) -> float:
        """Return the estimated time to bound one node on `sample_count` parameter samples."""
        return self._upper_bound.estimate_plan_seconds(sample_count)

    def compute_bounds(self, plans: States, depth: int, samples: ParameterSamples, z_score: float = 0.0) -> NodeBounds:
        """Bound the completions of `plans` [node, gene].

        Args:
            plans: Partial plans, whose genes from `depth` on have their defaults.
            depth: The number of decided genes.
            samples: The parameter samples to average over.
            z_score: The number of standard errors to add to each bound on a mean.
        """
        objective = self._problem.objective
        constraints = self._problem.space.constraints
        decoded = self._problem.space.decode_plans(plans)
        flat_matrices = decoded.plan_matrices.reshape(len(plans), -1)
        is_affordable = self._min_extra_cost <= constraints.cost_budget - decoded.costs[:, None]
        flat_matrices[(self._gene_by_entry >= depth) & is_affordable] = UNKNOWN
        summary = self._upper_bound(flat_matrices, samples)
        max_means = summary.mean + z_score * summary.stderr

        max_scores = objective.criterion.compute_upper_bound(
            max_means[:, objective.criterion_outputs], objective.criterion_weights
        )
        first_negated_output = len(self._problem.query.constant)
        min_violations = objective.constraint_bounds.compute_min_total_violation(
            max_means[:, objective.constraint_outputs], -max_means[:, first_negated_output:]
        )
        # A more expensive option of a mandatory group may have fewer starts than its default.
        has_mandatory_groups = len(constraints.mandatory_groups) > 0
        return NodeBounds(
            max_score=max_scores - objective.cost_weight * decoded.costs,
            min_violation=min_violations,
            min_cost=decoded.costs,
            min_action_count=np.zeros(len(plans)) if has_mandatory_groups else decoded.action_counts,
        )


def build_relaxation(problem: SearchProblem, seconds: float = np.inf) -> Relaxation | None:
    """Return the relaxation of `problem`; None if exact inference cannot give one, or would exceed `seconds`."""
    objective = problem.objective
    negated_outputs = objective.constraint_outputs.start + objective.constraint_bounds.upper_bounded_indices
    upper_bound = build_upper_bound(problem.engine, problem.query, negated_outputs.tolist(), seconds)
    return Relaxation(problem, upper_bound) if upper_bound else None
