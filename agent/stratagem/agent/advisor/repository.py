"""The event-sourced state of one advisor: its rules, decisions and model versions, as a fold over its log.

Writes use optimistic concurrency control. A write computes its events from the current state and appends them by
compare-and-set; if another process appended first, it replays the new entries and computes its events again.
"""

import uuid
from collections.abc import Callable, Iterator
from threading import Lock, RLock
from typing import NamedTuple

from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.events import (
    AdvisorEvent,
    DecisionsRecorded,
    ModelRestored,
    ModelTrained,
    RequestAnswered,
    RulesDeclared,
    deserialize_event,
    serialize_event,
)
from stratagem.agent.advisor.messages import Receipt, Version
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.advisor.scorer import Scorer, build_declared_scorer
from stratagem.agent.advisor.serialization import StoredBatch, serialize_choice_sets
from stratagem.agent.errors import Contradiction, InvalidInput, NotFound
from stratagem.agent.storage import LogCollection, LogVersion, PendingAppend, append_with_retry

# Distinguishes the attachments of events from stored rankings, whose keys are ranking ids.
EVENT_ATTACHMENT_PREFIX = "."
MAX_QUOTED_CHARACTERS = 100  # Of a caller's name or id, in an error message.


class DecisionBatch(NamedTuple):
    """Decisions to record.

    Attributes:
        decisions: The cases with their choices.
        keys: [case] The key of each decision: a ranking id, a fingerprint, or an id from a run.
        choice_digests: [case] The digest of each decision's choice.
    """

    decisions: ChoiceSets
    keys: list[str]
    choice_digests: list[str]


class Transaction(NamedTuple):
    """The outcome of one request: the events to append atomically, and its serialized response."""

    events: list[AdvisorEvent]
    response: str = ""


def make_not_found_error(name: str) -> NotFound:
    """Return the error for an advisor that does not exist."""
    return NotFound(f"there is no advisor {name[:MAX_QUOTED_CHARACTERS]!r}; create it first", ("advisor",))


class AdvisorRepository:
    """The state of one advisor, as of the last `replay_log`. Threads may share it, and other processes may write.

    Attributes:
        name: The name of the advisor and of its log.
        lock: Guards the state. Hold it to read several attributes consistently.
        training_lock: Is held while this process trains a model for the advisor.
        log_version: The version of the log that the state reflects.
        rules: The current rules.
        serving_version: The number of the version that is serving. 0 is the declared weights.
        choice_digests: The digest of the current choice of each decision, by key and in the order of recording.
        last_training_decision_count: The number of decisions at the last attempt to train.
        training_error: The error message of the last background training in this process, if it failed.
    """

    def __init__(self, collection: LogCollection, name: str) -> None:
        """Create the state of an empty log. Nothing is read before `replay_log`."""
        self.name = name
        self.lock = RLock()
        self.training_lock = Lock()
        self._collection = collection
        self._reset_state()

    def _reset_state(self) -> None:
        self.log_version = LogVersion()
        self.rules = Rules()
        self.serving_version = 0
        self.choice_digests: dict[str, str] = {}
        self.last_training_decision_count = 0
        self.training_error = ""
        self._decision_events: list[DecisionsRecorded] = []
        self._training_events: list[ModelTrained] = []
        self._serving_scorer: Scorer | None = None

    @property
    def exists(self) -> bool:
        """Whether the advisor has been created and not deleted."""
        return self.log_version.length > 0

    @property
    def decision_count(self) -> int:
        """The number of distinct decisions."""
        return len(self.choice_digests)

    def replay_log(self) -> bool:
        """Apply the entries that were appended since the last call, and return whether the advisor exists."""
        with self.lock:
            current_version = self._collection.get_version(self.name)
            if current_version.generation != self.log_version.generation:
                self._reset_state()  # The log was deleted, and may have been created again.
            new_entry_count = current_version.length - self.log_version.length
            if new_entry_count:
                for entry in self._collection.read_entries(self.name, self.log_version.length, new_entry_count):
                    self._apply_event(deserialize_event(entry))
            self.log_version = current_version
            return self.exists

    def find_response(self, request_id: str | None) -> str | None:
        """Return the stored response to the request with this idempotency key, or None if it has not been applied."""
        entries = self._collection.find_request(self.name, request_id) if request_id else []
        return RequestAnswered.model_validate_json(entries[0].body).reply if entries else None

    def commit_transaction(self, build_transaction: Callable[[], Transaction], request_id: str | None = None) -> str:
        """Append the events of a request atomically, and return its serialized response.

        Args:
            build_transaction: Computes the events from the current state. It is called again after each conflict.
            request_id: An idempotency key. If it has been applied, the stored response is returned instead.

        Raises:
            NotFound: If the advisor does not exist and the transaction does not create it.
            Conflict: If every attempt conflicted with another writer.
        """

        def prepare_append() -> PendingAppend[str]:
            self.replay_log()
            stored_response = self.find_response(request_id)
            if stored_response is not None:
                return PendingAppend(self.log_version, [], stored_response)
            events, response = build_transaction()
            creates_advisor = bool(events) and isinstance(events[0], RulesDeclared)
            if not (self.exists or creates_advisor):
                raise make_not_found_error(self.name)
            entries = [serialize_event(event) for event in events]
            if request_id:
                entries.append(serialize_event(RequestAnswered(reply=response), request_id))
            return PendingAppend(self.log_version, entries, response)

        with self.lock:
            response, _ = append_with_retry(self._collection, self.name, prepare_append)
            self.replay_log()
            return response

    def record_decisions(
        self, batches: list[DecisionBatch], allows_corrections: bool, request_id: str | None
    ) -> Receipt:
        """Store each batch that has a new or changed decision, and return the counts.

        Args:
            batches: The decisions.
            allows_corrections: Whether a decision may replace a different choice with the same key.
            request_id: An idempotency key.

        Raises:
            Contradiction: If a choice differs from the recorded one and `allows_corrections` is false.
        """
        response = self.commit_transaction(
            lambda: self._build_decision_transaction(batches, allows_corrections), request_id
        )
        return Receipt.model_validate_json(response)

    def record_training_failure(self, decision_count: int, message: str) -> None:
        """Remember, in memory only, that a background training on `decision_count` decisions failed."""
        self.last_training_decision_count = decision_count
        self.training_error = message

    def store_attachment(self, body: str) -> str:
        """Store `body` under a new key for an event to refer to, and return the key."""
        key = EVENT_ATTACHMENT_PREFIX + uuid.uuid4().hex
        self._collection.put_attachments(self.name, {key: body})
        return key

    def iterate_decision_batches(self) -> Iterator[StoredBatch]:
        """Return an iterator over the batches recorded up to now, the oldest first. It reads each one lazily."""
        events = self._decision_events.copy()
        return (StoredBatch(event.keys, self._read_attachment(event.attachment)) for event in events)

    def list_versions(self) -> list[Version]:
        """Return all model versions, indexed by their number."""
        declared_version = Version(number=0, summary=build_declared_scorer(self.rules).summary)
        return [declared_version, *(event.version for event in self._training_events)]

    @property
    def serving_scorer(self) -> Scorer:
        """The model that is serving. It is loaded on first use, and then cached."""
        with self.lock:
            if self._serving_scorer is None:
                self._serving_scorer = self.load_scorer(self.serving_version)
            return self._serving_scorer

    def load_scorer(self, version: int) -> Scorer:
        """Load the model with the number `version`.

        Raises:
            InvalidInput: If there is no such version.
        """
        latest_version = len(self._training_events)
        if not 0 <= version <= latest_version:
            raise InvalidInput(f"must be from 0 to {latest_version}, got {version}", ("version",))
        if version == 0:
            return build_declared_scorer(self.rules)
        return Scorer.parse_text(self._read_attachment(self._training_events[version - 1].attachment))

    def _read_attachment(self, key: str) -> str:
        return self._collection.get_attachment(self.name, key) or ""

    def _build_decision_transaction(self, batches: list[DecisionBatch], allows_corrections: bool) -> Transaction:
        """Classify each decision as added, corrected or repeated, and store the batches that change the state."""
        events: list[AdvisorEvent] = []
        changed_count = 0
        corrected_count = 0
        for batch in batches:
            changed_keys = [
                key
                for key, digest in zip(batch.keys, batch.choice_digests, strict=True)
                if self.choice_digests.get(key) != digest
            ]
            changed_count += len(changed_keys)
            corrected_count += sum(key in self.choice_digests for key in changed_keys)
            if corrected_count and not allows_corrections:
                message = "a different choice is already recorded; to replace it, set `correct` (the flag --correct)"
                raise Contradiction(message, ("ranking_id",))
            if changed_keys:
                attachment = self.store_attachment(serialize_choice_sets(batch.decisions))
                events.append(DecisionsRecorded(attachment=attachment, keys=batch.keys, picks=batch.choice_digests))
        all_keys = [key for batch in batches for key in batch.keys]
        new_keys = {key for key in all_keys if key not in self.choice_digests}
        receipt = Receipt(
            added=changed_count - corrected_count,
            corrected=corrected_count,
            repeated=len(all_keys) - changed_count,
            decisions=self.decision_count + len(new_keys),
        )
        return Transaction(events, receipt.model_dump_json())

    def _apply_event(self, event: AdvisorEvent) -> None:
        """Update the state for one event of the log."""
        previous_serving_version = self.serving_version
        match event:
            case RulesDeclared(rules=rules):
                if not rules.has_same_features(self.rules):
                    self.serving_version = 0
                self.rules = rules
                self._serving_scorer = None
            case DecisionsRecorded():
                self.choice_digests.update(zip(event.keys, event.picks, strict=True))
                self._decision_events.append(event)
            case ModelTrained(version=version):
                self._training_events.append(event)
                self.last_training_decision_count = version.last + version.tested_on
                self.training_error = ""
                if version.promoted:
                    self.serving_version = version.number
            case ModelRestored():
                self.serving_version = event.version
        if self.serving_version != previous_serving_version:
            self._serving_scorer = None
