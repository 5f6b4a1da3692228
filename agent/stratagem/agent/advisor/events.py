"""The events in an advisor's append-only log, and their stored form (format 1).

An entry's `kind` is the `KIND` of its event class, and its body is the event's JSON. Kinds and field names are
stored, and must not change. Large values are kept outside the log, as attachments, so that replaying it is cheap.
"""

from typing import ClassVar

from stratagem.agent.advisor.messages import Version
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.responses import ResponseModel
from stratagem.agent.storage import LogEntry


class RulesDeclared(ResponseModel):
    """The advisor was created with these rules, or its rules were replaced."""

    KIND: ClassVar[str] = "declared"

    rules: Rules


class DecisionsRecorded(ResponseModel):
    """A batch of decisions was recorded.

    Attributes:
        attachment: The key of the attachment that holds the serialized cases.
        keys: [case] The key of each decision. A later decision replaces an earlier one with the same key.
        picks: [case] The digest of each decision's choice.
    """

    KIND: ClassVar[str] = "decided"

    attachment: str
    keys: list[str]
    picks: list[str]


class ModelTrained(ResponseModel):
    """A model was trained.

    Attributes:
        attachment: The key of the attachment that holds the model file.
        version: Its number and metrics, and whether it was promoted.
    """

    KIND: ClassVar[str] = "trained"

    attachment: str
    version: Version


class ModelRestored(ResponseModel):
    """The version with this number was selected to serve."""

    KIND: ClassVar[str] = "restored"

    version: int


class RequestAnswered(ResponseModel):
    """A request with an idempotency key was applied. The entry has that key, and is atomic with the request's events.

    Attributes:
        reply: The serialized response, which a retry of the request receives.
    """

    KIND: ClassVar[str] = "answered"

    reply: str


AdvisorEvent = RulesDeclared | DecisionsRecorded | ModelTrained | ModelRestored | RequestAnswered

_EVENT_CLASS_BY_KIND: dict[str, type[AdvisorEvent]] = {
    event_class.KIND: event_class
    for event_class in (RulesDeclared, DecisionsRecorded, ModelTrained, ModelRestored, RequestAnswered)
}


def serialize_event(event: AdvisorEvent, request_id: str | None = None) -> LogEntry:
    """Return the log entry of `event`, with the idempotency key `request_id`."""
    return LogEntry(event.KIND, event.model_dump_json(), request_id)


def deserialize_event(entry: LogEntry) -> AdvisorEvent:
    """Return the event of a log entry."""
    return _EVENT_CLASS_BY_KIND[entry.kind].model_validate_json(entry.body)
