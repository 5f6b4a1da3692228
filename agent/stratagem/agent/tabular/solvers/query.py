"""The question that a solver answers, and its answer: the value of each action in one belief."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.tabular.solvers.problem import DecisionProblem, SparseBelief

_RELATIVE_TOLERANCE = 1e-9  # Of the optimal value.
_CANCELLATION_ERROR = 1e-13  # Of the largest reward, in a value whose terms cancel.


class Query(NamedTuple):
    """A belief at a step.

    Attributes:
        step: The index of the step to decide, from 0.
        belief: The distribution of the state before that step.
        action_offsets: [action] a bonus for taking the action at this step only. Minus infinity rules it out, and that
            of at least one allowed action is finite.
    """

    step: int
    belief: SparseBelief
    action_offsets: Floats

    def exclude_illegal_actions(self, problem: DecisionProblem) -> Query:
        """Return the query with only the actions that `Transitions.select_actions` leaves."""
        transitions = problem.get_stage(self.step).transitions
        is_selected = transitions.select_actions(self.belief.states, np.isfinite(self.action_offsets))
        return self._replace(action_offsets=np.where(is_selected, self.action_offsets, -np.inf))


class Root(NamedTuple):
    """One of the queries with which a policy may start, and its probability. All have the same step."""

    probability: float
    query: Query


@dataclass(frozen=True, eq=False)
class ActionValues:
    """Bounds on the value of taking each action and acting optimally afterwards, discounted to the query's step.

    Attributes:
        lower: [action] the value of a policy that begins with the action.
        upper: [action] a value that no such policy exceeds.
        offsets: [action] the query's offsets, which `lower` and `upper` do not include.
        reward_magnitude: The problem's largest absolute reward.
    """

    lower: Floats
    upper: Floats
    offsets: Floats
    reward_magnitude: float

    @cached_property
    def best_lower(self) -> float:
        """The highest lower bound, including its action's offset."""
        return float((self.lower + self.offsets).max())

    @cached_property
    def gap(self) -> float:
        """The most by which an optimal policy can exceed `best_lower`."""
        return float((self.upper + self.offsets).max()) - self.best_lower

    @property
    def tolerance(self) -> float:
        """The difference up to which two values count as equal."""
        return _RELATIVE_TOLERANCE * abs(self.best_lower) + _CANCELLATION_ERROR * self.reward_magnitude

    @property
    def is_exact(self) -> bool:
        """Whether the bounds have met."""
        return self.gap <= self.tolerance

    def select_action(self, tie_tolerance: float = 0.0) -> int:
        """Return the first action whose lower bound is the highest, up to `tolerance` plus `tie_tolerance`."""
        return int((self.lower + self.offsets >= self.best_lower - self.tolerance - tie_tolerance).argmax())
