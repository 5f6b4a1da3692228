"""The result of an explanation of a run. Field names are also the names in JSON and in `runs.proto`."""

from stratagem.agent.responses import ResponseModel


class CandidateAction(ResponseModel):
    """A joint action for the current step, with the run's expected value if it is taken."""

    act: dict[str, str] = {}
    """The state of each action that is not idle, as in `Decision.act`."""
    is_advised: bool = False
    """Whether it is the `act` of the run's latest decision."""
    value: float
    """The expected value, in the units of `LookaheadSummary.value`."""
    stderr: float = 0
    """The standard error of `value`."""
    upper_bound: float | None = None
    """A value that no policy with this first action exceeds. None unless dynamic programming has bounded it."""
    gain: float = 0
    """`value` minus that of the advised action."""
    gain_stderr: float = 0
    """The standard error of `gain`."""
    violated: list[str] = []
    """The limits and constraints that the best plan found with this first action violates, as in `Plan.violated`."""


class RunExplanation(ResponseModel):
    """The expected value of each candidate action at a run's current step."""

    sequence: int
    """The sequence number of the explained decision."""
    step: int | None = None
    """The current step. None once the run has ended, and there are then no candidates."""
    method: str = ""
    """As in `LookaheadSummary`, or "open-loop" if each value is that of the best fixed plan found."""
    value_kind: str = ""
    """Either "forecast", if the run can expect each value, or "lower_bound", if it may do much better."""
    candidates: list[CandidateAction] = []
    """The candidates, in decreasing order of value. Those with violations are last."""
    is_complete: bool = False
    """Whether all feasible, legal joint actions are listed. Otherwise the list has the advised action, the no-op, and
    the best of the others that were evaluated."""
