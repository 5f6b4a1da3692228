"""The results of `solve`. Field names are also the names in JSON and in protobuf messages."""

from collections.abc import Callable
from numbers import Integral
from operator import not_
from pathlib import Path

from pydantic import Field

from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.input_files import compress_for_file
from stratagem.agent.policy.rules.messages import MAX_RULE_COUNT, DecisionList
from stratagem.agent.responses import ResponseModel

DEFAULT_SOLVE_SECONDS = 10.0


class SolutionValue(ResponseModel):
    """The mission's expected value under a policy."""

    mean: float
    """The value: exact, or the mean over episodes that were not used to optimize the policy."""
    stderr: float
    """The standard error of `mean`; 0 if nothing was sampled."""


class SolveProgress(ResponseModel):
    """The state of a `solve` that has not ended."""

    seconds: float
    """The time so far."""
    method: str
    """The method that is running."""
    value: float | None = None
    """A rough estimate of the value of that method's best policy so far, if there is one."""
    upper_bound: float | None = None
    """A value that no policy exceeds, if one is known."""


class Solution(ResponseModel):
    """A policy that was optimized offline, with its value."""

    value: SolutionValue
    """The value of a run that always follows the policy."""
    upper_bound: float | None = None
    """A value that no policy exceeds, if one is known."""
    method: str
    """The method that produced the policy. With "open-loop", the policy is a fixed plan that ignores observations."""
    seconds: float
    """The computation time."""
    episodes: int = Field(0, exclude_if=not_)
    """The number of simulated episodes that `value` is based on; 0 if it was computed by inference."""
    steps: int | None = Field(None, exclude_if=not_)
    """For an ongoing mission, the number of steps that `value` covers; None if it covers all."""
    truncation_bounds: list[float] = Field(default_factory=list, exclude_if=not_)
    """A lower and an upper bound on the discounted value that `value` omits after `steps`."""
    violated: list[str] = Field(default_factory=list, exclude_if=not_)
    """The field paths of the limits and constraints that the policy violates, because no plan was found within them."""
    rules: DecisionList | None = Field(None, exclude_if=not_)
    """A short decision list with its own value, if one was requested."""
    policy_file: bytes = Field(exclude=True, repr=False)
    """The content of the policy file, which is JSON in UTF-8."""

    def save(self, path: str | Path) -> None:
        """Write the policy file. It is gzipped if `path` ends in `.gz`."""
        Path(path).write_bytes(compress_for_file(self.policy_file, path))


type SolveProgressCallback = Callable[[SolveProgress], None]


def validate_rule_count(rules: int) -> None:
    """Raise `InvalidInput` unless `rules` is a valid argument of `Agent.solve`."""
    if isinstance(rules, bool) or not isinstance(rules, Integral) or not 1 <= rules <= MAX_RULE_COUNT:
        raise InvalidInput(f"must be an integer from 1 to {MAX_RULE_COUNT}, got {rules!r}", ("rules",))
