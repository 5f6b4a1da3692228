"""The size limits of the tabular engine. They count rows, not time, so that a refusal is the same on every machine."""

from stratagem.agent.errors import InvalidInput
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.cancellation import raise_if_cancelled

MAX_ROWS = 2**23  # Joint states that one expansion holds at a time.
MAX_CELLS = 2**27  # Rows × columns of that expansion.
MAX_JOINT_ACTIONS = 2**14
MAX_ENTRIES = 2**24  # Transition probabilities and rewards of a flat model, over all its distinct steps.
DEFAULT_MAX_WORK = 400_000_000  # In the unit of `Expansion.work`, which takes 10 to 20 ns.
WORK_PER_SECOND = 5e7


class NotTabularError(InvalidInput):
    """The mission is too large for the tabular engine, or has a feature that the engine lacks."""


class WorkMeter:
    """A counter of operations, in the unit of `Expansion.work`, that ends a computation at `max_work`.

    Attributes:
        work: The operations so far.
    """

    def __init__(self, max_work: float) -> None:
        self._max_work = max_work
        self.work = 0

    def check_work(self, additional_work: int) -> None:
        """Raise `NotTabularError` if `additional_work` would exceed the limit, or `Cancelled` on cancellation."""
        raise_if_cancelled()
        check_limit(self.work + additional_work, int(self._max_work), "operations")

    def add_work(self, additional_work: int) -> None:
        """Call `check_work`, and then count `additional_work`."""
        self.check_work(additional_work)
        self.work += additional_work


def find_unsupported_feature(model: CompiledMission) -> str | None:
    """Return the name of a feature of `model` that no part of the tabular engine supports, if there is one."""
    if model.parameters:
        return "priors"
    if model.evidence_actions:
        return "`as: evidence`"
    return None


def check_limit(count: int, max_count: int, quantity: str) -> None:
    """Raise `NotTabularError` if `count` exceeds `max_count`. `quantity` names what is counted, in the plural."""
    if count > max_count:
        message = f"enumerating the mission's states takes more than {max_count:,} {quantity}"
        raise NotTabularError(f"{message}; use fewer nodes, states or actions")
