"""The `ActionValuer` of dynamic programming on a flat model.

A point-based search tightens only the bounds of the actions that may be optimal. Each candidate whose bounds have not
met therefore gets a search of its own, in which it is the only allowed action.
"""

from dataclasses import dataclass

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionEstimates
from stratagem.agent.execution.planners.joint_action_decision import find_joint_actions
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.query import Query
from stratagem.agent.tabular.solvers.solver import TabularSolver

_JOINT_SEARCH_FRACTION = 0.2  # Of the budget, for the search that ranks all candidates.
_MAX_SEPARATE_SEARCH_COUNT = 32


@dataclass(frozen=True)
class FlatActionValuer:
    """Bounds the values of joint actions in the belief of one decision.

    Attributes:
        solver: The decision's solver.
        query: The decision's query.
        joint_actions: [joint action, action] the choices of the solver's actions.
        is_model_exact: Whether the solver's problem is the run's. Otherwise its bounds do not hold for the run.
        microseconds_per_evaluation: The solver's work for one evaluation of a budget.
        rng: The random generator.
    """

    solver: TabularSolver
    query: Query
    joint_actions: States
    is_model_exact: bool
    microseconds_per_evaluation: float
    rng: np.random.Generator

    def __call__(self, candidates: States, budget: ComputeBudget, /) -> ActionEstimates:
        """Return the bounds of `candidates` [candidate, action]. Their means are the lower bounds."""
        microseconds = self.microseconds_per_evaluation * budget.max_evaluations
        budget = budget.create_stage_budget(budget.get_remaining_seconds(), microseconds)
        actions = find_joint_actions(self.joint_actions, candidates)
        is_valid = (actions != UNKNOWN) & np.isfinite(self.query.action_offsets[actions])
        zeros = np.zeros(len(candidates))
        if not is_valid.any():
            return ActionEstimates("approximate", zeros + np.nan, zeros, zeros)

        joint_budget = budget.create_sub_budget(_JOINT_SEARCH_FRACTION)
        solver, values = self.solver.evaluate_actions(self._restrict_query(actions[is_valid]), joint_budget, self.rng)
        is_valid &= np.isfinite(values.offsets[actions])
        lower = np.where(is_valid, values.lower[actions], np.nan)
        upper = np.where(is_valid, values.upper[actions], np.nan)
        ranking = np.append(0, 1 + np.argsort(-lower[1:], kind="stable"))
        unresolved = ranking[(upper - lower > values.tolerance)[ranking]][:_MAX_SEPARATE_SEARCH_COUNT]
        for position, index in enumerate(unresolved.tolist()):
            search_budget = budget.create_sub_budget(1 / (len(unresolved) - position))
            solver, own_values = solver.evaluate_actions(
                self._restrict_query(actions[[index]]), search_budget, self.rng
            )
            lower[index] = max(lower[index], own_values.lower[actions[index]])
            upper[index] = min(upper[index], own_values.upper[actions[index]])

        if not self.is_model_exact:
            return ActionEstimates("approximate", lower, zeros, zeros)
        has_gap = upper - lower > values.tolerance
        method = "bounded" if has_gap.any() else "exact"
        return ActionEstimates(method, lower, zeros, zeros, np.where(has_gap, upper, lower), bool(has_gap.any()))

    def _restrict_query(self, actions: Ints) -> Query:
        """Return the query in which only the joint `actions` are allowed, without change penalties."""
        offsets = np.full(len(self.joint_actions), -np.inf)
        offsets[actions] = 0
        return self.query._replace(action_offsets=offsets)
