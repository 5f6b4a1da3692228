"""The abstract syntax of a decision list. It refers to nodes by name, so it holds for every window of a mission.

A *quantity* is a linear function of the belief's marginals, and a *command* is one way to start one action. A *family*
is a list of members, such as the pumps of a station, that have like-named actions and nodes. A `Feature` or an
`ActionTemplate` of a family has one quantity, or one list of commands, for each member.
"""

from dataclasses import dataclass
from typing import NamedTuple

MAX_CONDITION_COUNT = 3  # In one rule.
MEMBER_PLACEHOLDER = "<i>"
# A quantity exceeds a threshold only by more than this, so that a rounding error never decides a tie.
THRESHOLD_TOLERANCE = 2e-5
_RELATIVE_TOLERANCE = 1e-6  # Of a large threshold, which single precision resolves less finely.


def compute_tolerance(threshold: float) -> float:
    """Return the margin within which a quantity counts as equal to `threshold`."""
    return max(THRESHOLD_TOLERANCE, _RELATIVE_TOLERANCE * abs(threshold))


class Term(NamedTuple):
    """The expectation of a function of one node.

    Attributes:
        name: The node's name.
        lag: 1 for the node at the previous step, or 0 for one that precedes the current step's action.
        weights: [state] the function's values.
    """

    name: str
    lag: int
    weights: tuple[float, ...]


type Quantity = tuple[Term, ...]
"""A sum of terms. The empty one stands for the number of the current step."""


class Command(NamedTuple):
    """A start of the action `name` with `choice`: at the current step or, for a schedule, at all of its `steps`."""

    name: str
    choice: int
    steps: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Feature:
    """What a condition reads.

    Attributes:
        text: The expression.
        quantities: [member] its quantity, or a single one for all members.
        thresholds: The round numbers that it may be compared with, in ascending order.
        negated_text: For a feature that is true or false, the expression of its negation; otherwise empty.
        is_amount: Whether it is an integer node or a sum of them, which an integer action may follow.
    """

    text: str
    quantities: tuple[Quantity, ...]
    thresholds: tuple[float, ...]
    negated_text: str = ""
    is_amount: bool = False

    def get_quantity(self, member: int) -> Quantity:
        """Return the quantity for the member with this index."""
        return self.quantities[member if len(self.quantities) > 1 else 0]


@dataclass(frozen=True, eq=False)
class ActionTemplate:
    """What a rule starts.

    Attributes:
        text: The action with its state or schedule; for an integer action, only its name.
        commands: [member][amount] the commands. An action that is not an integer has a single one.
        members: The names of the family's members; empty for a single action.
        amounts: [amount] the ascending values of an integer action; otherwise empty.
    """

    text: str
    commands: tuple[tuple[Command, ...], ...]
    members: tuple[str, ...] = ()
    amounts: tuple[int, ...] = ()


class Condition(NamedTuple):
    """The test whether `feature` is above, or else at most, `feature.thresholds[threshold_index]`."""

    feature: Feature
    threshold_index: int
    is_above: bool

    @property
    def threshold(self) -> float:
        """The threshold's value."""
        return self.feature.thresholds[self.threshold_index]


class Priority(NamedTuple):
    """The order of a rule's members by the value of `feature`."""

    feature: Feature
    is_descending: bool


class Rule(NamedTuple):
    """For each member for which all conditions hold, start the action if the limits and `legal` allow that.

    Attributes:
        action: What to start.
        members: The indices of the members that the rule applies to, in order; (0,) for a single action.
        conditions: The conditions.
        priority: Reorders the members at each step. Ties keep the order of `members`.
        amount_index: For an integer action, its amount or, with a `level`, its greatest amount.
        level: The amount is the distance from the feature to the threshold, on the side where this condition holds.
            It gives base-stock policies, which order up to a level or draw down to one.
    """

    action: ActionTemplate
    members: tuple[int, ...]
    conditions: tuple[Condition, ...] = ()
    priority: Priority | None = None
    amount_index: int = 0
    level: Condition | None = None

    @property
    def complexity(self) -> int:
        """The number of parts that a reader must understand."""
        has_own_members = self.members != tuple(range(len(self.action.commands)))
        has_cap = self.level is not None and self.amount_index < len(self.action.amounts) - 1
        return 1 + len(self.conditions) + has_own_members + has_cap + (self.priority is not None)


type Rules = tuple[Rule, ...]
