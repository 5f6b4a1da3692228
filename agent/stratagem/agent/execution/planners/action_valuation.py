"""How a planner supplies the values (Q-values) of the current step's joint actions to an explanation.

A planner attaches an `ActionValuer` to its output. That is a deferred computation, which a decision never calls and
never stores. An explanation repeats the decision, and then calls it.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np

from stratagem.agent.runtime.arrays import Floats, States
from stratagem.agent.runtime.budget import ComputeBudget


class ActionEstimates(NamedTuple):
    """The value of each candidate action, followed by the planner's policy, in the units of a `PolicyValue`.

    Attributes:
        method: As in `LookaheadSummary`.
        means: [candidate] the expected values; NaN for a candidate that is infeasible or was not evaluated.
        stderrs: [candidate] their standard errors.
        difference_stderrs: [candidate] the standard error of the difference from the first candidate.
        upper_bounds: [candidate] values that no policy that begins with the candidate exceeds, if they are known.
        is_lower_bound: Whether a run may do much better than `means`, as `LookaheadSummary.value_kind` states.
    """

    method: str
    means: Floats
    stderrs: Floats
    difference_stderrs: Floats
    upper_bounds: Floats | None = None
    is_lower_bound: bool = False

    def transform_values(self, scale: float, offset: float, offset_stderr: float) -> Self:
        """Return the estimates of `offset + scale * value`, where `offset` has an independent standard error."""
        return self._replace(
            means=offset + scale * self.means,
            stderrs=np.hypot(offset_stderr, scale * self.stderrs),
            difference_stderrs=scale * self.difference_stderrs,
            upper_bounds=None if self.upper_bounds is None else offset + scale * self.upper_bounds,
        )


class ActionValuer(Protocol):
    """A function that evaluates joint actions in the belief of one decision."""

    def __call__(self, candidates: States, budget: ComputeBudget, /) -> ActionEstimates:
        """Evaluate `candidates` [candidate, action] within `budget`.

        Each is a row of a plan matrix for the current step, with the reported starts. The advised action is first.
        """


def shift_valuer(valuer: ActionValuer, offset: float) -> ActionValuer:
    """Return the valuer whose values and bounds are those of `valuer` plus `offset`."""

    def evaluate_shifted(candidates: States, budget: ComputeBudget) -> ActionEstimates:
        return valuer(candidates, budget).transform_values(1.0, offset, 0.0)

    return evaluate_shifted
