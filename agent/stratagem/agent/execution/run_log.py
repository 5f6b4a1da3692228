"""The stored format of a run's log.

Entries come in pairs of an input and the decision that it caused:

    start, decision, (report | amendment), decision, (report | amendment), decision, ...

Decisions are stored because a search under a time limit cannot be repeated. A mission or a policy file is stored once
for all runs, as an attachment under its SHA-256 digest. The entry kinds and the aliases below are stored names, and
must not change.

In an ongoing run, some events carry a snapshot of the timeline, so that a replay never starts far from the end.
"""

from collections.abc import Sequence
from typing import Self

from pydantic import Field

from stratagem.agent.execution.change_detection import CusumState
from stratagem.agent.execution.entry_encoding import encode_entry
from stratagem.agent.execution.ongoing.snapshots import TimelineSnapshot
from stratagem.agent.execution.timeline import Intervention
from stratagem.agent.requests import Amendment, Line, Report, Settings
from stratagem.agent.responses import Decision, ResponseModel
from stratagem.agent.storage import LogEntry

START_KIND = "start"
REPORT_KIND = "report"
AMENDMENT_KIND = "amendment"
DECISION_KIND = "decision"
ENTRIES_PER_DECISION = 2

MISSION_LOG_NAME = ""
"""The name under which missions and policy files are attached. No run has it, so deleting a run never deletes one."""

_DECISION_TABLE_PATHS = (("plan", "goals"), ("plan", "constraints"), ("changes",), ("lost_goals",), ("risk_budgets",))

type _StoredCusumState = tuple[str, str, float, int, int, float]


class StartRecord(ResponseModel):
    """The first entry of a log."""

    original_digest: str = Field(alias="mission")
    """The digest of the mission as it was submitted."""
    initial_digest: str = Field(alias="narrowed")
    """The digest of the mission that the run started with, whose roster lacks the jobs that the advisor excluded."""
    settings: Settings = Field(alias="settings")
    """The run's settings."""
    instance_id: str = Field(alias="token")
    """A random id that distinguishes the run from deleted ones with the same run id."""
    policy_digest: str | None = Field(default=None, alias="policy_file", exclude_if=lambda digest: digest is None)
    """The digest of the policy file that the run started from, if any."""

    def to_entry(self) -> LogEntry:
        """Serialize the record."""
        return LogEntry(START_KIND, self.model_dump_json())


class EventRecord(ResponseModel):
    """A report or an amendment, with the parts of the resulting state that a replay of the events cannot recompute."""

    report: Report | None = Field(default=None, alias="report")
    """The event, if it is a report."""
    amendment: Amendment | None = Field(default=None, alias="amendment")
    """The event, if it is an amendment."""
    interventions: list[Intervention] = Field(default=[], alias="cuts")
    """The node name and step of every observation that is now treated as an intervention."""
    cusum_rows: list[_StoredCusumState] = Field(default=[], alias="doubts")
    """The change detector's state; see `read_cusum_states`."""
    snapshot: TimelineSnapshot | None = Field(default=None, alias="snapshot", exclude_if=lambda value: value is None)
    """The timeline of an ongoing run after the event, at intervals."""

    @classmethod
    def from_event(
        cls,
        event: Line,
        interventions: list[Intervention],
        cusum_states: Sequence[CusumState],
        snapshot: TimelineSnapshot | None,
    ) -> Self:
        """Return the record of `event`, given the run's state after it."""
        return cls(
            report=event if isinstance(event, Report) else None,
            amendment=event if isinstance(event, Amendment) else None,
            interventions=interventions,
            cusum_rows=[
                (cusum.node, cusum.state, cusum.score, cusum.start_step, cusum.observed_count, cusum.expected_count)
                for cusum in cusum_states
            ],
            snapshot=snapshot,
        )

    @property
    def event(self) -> Line:
        """The report or the amendment."""
        event = self.report or self.amendment
        assert event is not None
        return event

    def to_entry(self) -> LogEntry:
        """Serialize the record, under the event's idempotency key."""
        kind = REPORT_KIND if self.report else AMENDMENT_KIND
        return encode_entry(kind, self, self.event.request_id)

    def read_cusum_states(self) -> list[CusumState]:
        """Return `cusum_rows` as named values."""
        return [
            CusumState(
                node=node,
                state=state,
                score=score,
                start_step=start_step,
                observed_count=observed_count,
                expected_count=expected_count,
            )
            for node, state, score, start_step, observed_count, expected_count in self.cusum_rows
        ]


def encode_decision(decision: Decision) -> LogEntry:
    """Serialize a decision."""
    return encode_entry(DECISION_KIND, decision, table_paths=_DECISION_TABLE_PATHS)
