"""The event-sourced repository of runs.

The log in the store is the source of truth (see `run_log`). An LRU cache holds a snapshot of each recent run, which is
valid while the log's version is unchanged. On a miss, the snapshot is rebuilt by replaying the log, so any process can
take a run over. The replay of an ongoing run starts from the last timeline that its log holds.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from itertools import batched
from typing import NamedTuple

from stratagem.agent.errors import Conflict, Exhausted, InvalidInput, NotFound
from stratagem.agent.execution.entry_encoding import decode_entry
from stratagem.agent.execution.event_logs import create_timeline
from stratagem.agent.execution.ongoing.sliding_timeline import SlidingTimeline
from stratagem.agent.execution.ongoing.snapshots import TimelineSnapshot, list_source_models
from stratagem.agent.execution.run_log import (
    DECISION_KIND,
    ENTRIES_PER_DECISION,
    MISSION_LOG_NAME,
    START_KIND,
    EventRecord,
    StartRecord,
)
from stratagem.agent.execution.run_state import RunState
from stratagem.agent.execution.timeline import Timeline
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.lowering.compiler import compile_canonical_json
from stratagem.agent.policy.loading import LoadedPolicy, load_policy
from stratagem.agent.requests import Line
from stratagem.agent.responses import Decision, Run, Update
from stratagem.agent.runtime.lru_cache import WeightedLruCache
from stratagem.agent.storage import LogEntry, LogVersion, PendingAppend, Store, append_with_retry

_SNAPSHOT_CACHE_BYTES = 100 * 2**20
_EVENTS_PER_STORED_TIMELINE = 32
_MAX_UPDATES_PER_READ = 100
_STARTS_PER_RECOUNT = 1000  # Other replicas start runs too, so the count must be refreshed.
_MAX_QUOTED_ID_LENGTH = 100
# Runs share flat models and policies. If one counted as more than the capacity, they would evict each other.
_MAX_COUNTED_SHARED_BYTES = _SNAPSHOT_CACHE_BYTES // 4

# Estimates of memory use.
_SNAPSHOT_BYTES = 800
_STATE_BYTES = 2500
_STATE_BYTES_PER_HISTORY_BYTE = 4
_MODEL_BYTES = 20_000
_MODEL_BYTES_PER_JSON_CHARACTER = 40


class RunSnapshot(NamedTuple):
    """A run as of one version of its log.

    Attributes:
        original_model: The mission as it was submitted, before any amendment.
        instance_id: A random id that distinguishes the run from deleted ones with the same run id.
        state: The input of the next decision.
        decision_entry: The latest decision as it is stored. Each caller parses a copy of its own.
        version: The version of the log. In a snapshot that is not stored yet, the version that it was computed from.
        memo_key: A hash of the mission, the settings and all events, while every decision so far was proved optimal.
    """

    original_model: CompiledMission
    instance_id: str
    state: RunState
    decision_entry: LogEntry = LogEntry(DECISION_KIND, "")
    version: LogVersion = LogVersion()
    memo_key: bytes | None = None

    def read_decision(self) -> Decision:
        """Return a new copy of the latest decision."""
        return decode_entry(self.decision_entry, Decision)

    def estimate_bytes_by_object(self) -> dict[Hashable, int]:
        """Return the size of each object that the snapshot keeps alive, by its `id`. Snapshots share most of them."""
        models, histories = zip(*self.state.timeline.list_retained_steps(), strict=True)
        history_bytes = sum(history.observations.nbytes + history.executed_actions.nbytes for history in histories)
        checkpoints = {history.checkpoint for history in histories if history.checkpoint}
        bytes_by_object: dict[Hashable, int] = {
            id(self): _SNAPSHOT_BYTES + len(self.decision_entry.body),
            id(self.state): _STATE_BYTES * len(histories) + _STATE_BYTES_PER_HISTORY_BYTE * history_bytes,
        }
        for checkpoint in checkpoints:
            bytes_by_object[id(checkpoint)] = sum(
                factor.log_values.nbytes for factor in checkpoint.message.conditionals
            )
        for model in (self.original_model, *models):
            bytes_by_object[id(model)] = _MODEL_BYTES + _MODEL_BYTES_PER_JSON_CHARACTER * len(model.canonical_json)
        if saved_policy := self.state.saved_policy:
            bytes_by_object[id(saved_policy)] = min(saved_policy.byte_count, _MAX_COUNTED_SHARED_BYTES)
        warm_start = self.state.warm_start
        if warm_start.rollout_model:
            bytes_by_object[id(warm_start.rollout_model)] = warm_start.rollout_model.byte_count
        bytes_by_object |= {id(part): part.byte_count for part in (warm_start.circuit, warm_start.learner) if part}
        if warm_start.belief_tree:
            bytes_by_object[id(warm_start.belief_tree.stages)] = warm_start.belief_tree.byte_count
        if factored := warm_start.factored_solution:
            bytes_by_object[id(factored.model)] = factored.model.byte_count
            bytes_by_object |= {id(layer): factored.layer_byte_count for layer in factored.layers.values()}
        if solution := warm_start.flat_solution:
            flat = solution.flat  # Its copies for other windows share `state_index` and all other arrays.
            bytes_by_object[id(flat.state_index)] = min(flat.byte_count, _MAX_COUNTED_SHARED_BYTES)
            bytes_by_object[id(solution.solver)] = solution.solver.byte_count
            if solution.hidden_state:
                bytes_by_object[id(solution.hidden_state.solver)] = solution.hidden_state.solver.byte_count
            if solution.restricted:
                bytes_by_object[id(solution.restricted.solver)] = solution.restricted.solver.byte_count
        return bytes_by_object


class EventResult(NamedTuple):
    """The outcome of `RunRepository.append_event`.

    Attributes:
        decision: The decision after the event.
        snapshot: The run directly after the event. None for a `what_if`, and for a repeated request that later events
            have followed.
    """

    decision: Decision
    snapshot: RunSnapshot | None


class RunRepository:
    """Stores and loads the runs of one tenant. It is thread-safe, and other processes may write to the same store.

    A method that takes the `run_id` of an existing run raises `NotFound` if there is none.

    Args:
        store: The tenant's store.
        max_runs: The quota of stored runs.
    """

    def __init__(self, store: Store, max_runs: float = math.inf) -> None:
        self._logs = store.get_collection("runs")
        self._snapshots: WeightedLruCache[str, RunSnapshot] = WeightedLruCache(_SNAPSHOT_CACHE_BYTES)
        self._max_runs = max_runs
        self._starts_until_recount = 0.0

    def get_version(self, run_id: str) -> LogVersion:
        """Return the version of a run's log, whose length is 0 if there is no such run."""
        return self._logs.get_version(run_id)

    def list_run_ids(self, after: str, max_count: int) -> list[str]:
        """Return the first `max_count` run ids that are greater than `after`, in ascending order."""
        return self._logs.list_names(after, max_count)

    def reserve_quota(self) -> None:
        """Count one new run against the quota. The stored runs are recounted only at intervals.

        Raises:
            Exhausted: The quota is reached.
        """
        if self._starts_until_recount <= 0:
            self._starts_until_recount = min(self._max_runs - self._logs.count_logs(), _STARTS_PER_RECOUNT)
        if self._starts_until_recount <= 0:
            raise Exhausted(f"the quota of {self._max_runs:,} stored runs is reached; delete some")
        self._starts_until_recount -= 1

    def create_run(self, run_id: str, snapshot: RunSnapshot) -> None:
        """Store a new run with its first decision, unless another caller has created `run_id` in the meantime."""
        models = (snapshot.original_model, snapshot.state.model)
        self._logs.put_attachments(MISSION_LOG_NAME, {model.digest: model.canonical_json for model in models})
        saved_policy = snapshot.state.saved_policy
        if saved_policy:
            self._logs.put_attachments(MISSION_LOG_NAME, {saved_policy.digest: saved_policy.content.decode()})
        record = StartRecord(
            original_digest=snapshot.original_model.digest,
            initial_digest=snapshot.state.model.digest,
            settings=snapshot.state.settings,
            instance_id=snapshot.instance_id,
            policy_digest=saved_policy.digest if saved_policy else None,
        )
        entries = [record.to_entry(), snapshot.decision_entry]
        with suppress(Conflict):
            version = self._logs.append(run_id, LogVersion(), entries)
            self._cache_snapshot(run_id, snapshot._replace(version=version))

    def append_event(
        self, run_id: str, event: Line, decide: Callable[[RunSnapshot], tuple[RunSnapshot, Decision]]
    ) -> EventResult:
        """Store `event` with its decision, exactly once for each `request_id`. A `what_if` is decided but not stored.

        Args:
            run_id: The run.
            event: The report or amendment.
            decide: Maps the current snapshot to the next one and its decision. It is called again after each conflict
                with another writer, and not at all for a repeated request.

        Raises:
            InvalidInput: A different event has used the same `request_id`.
            Conflict: Other writers came first in every attempt.
        """

        def prepare_append() -> PendingAppend[EventResult]:
            snapshot = self.load_snapshot(run_id)
            repeated_result = self._find_repeated_request(run_id, event, snapshot)
            if repeated_result is not None:
                return PendingAppend(snapshot.version, [], repeated_result)
            next_snapshot, decision = decide(snapshot)
            if event.what_if:
                return PendingAppend(snapshot.version, [], EventResult(decision, None))
            state = next_snapshot.state
            stored_timeline = self._prepare_stored_timeline(run_id, next_snapshot)
            interventions = state.timeline.list_interventions()
            record = EventRecord.from_event(event, interventions, state.cusum_states, stored_timeline)
            entries = [record.to_entry(), next_snapshot.decision_entry]
            return PendingAppend(snapshot.version, entries, EventResult(decision, next_snapshot))

        result, version = append_with_retry(self._logs, run_id, prepare_append)
        if result.snapshot is not None and result.snapshot.version != version:
            self._cache_snapshot(run_id, result.snapshot._replace(version=version))
        return result

    def delete_run(self, run_id: str, request_id: str | None) -> None:
        """Delete a run. A repeated request with the same `request_id` succeeds, and deletes nothing."""
        if not self._logs.delete(run_id, request_id):
            raise _make_not_found_error(run_id)
        self._snapshots.remove_entry(run_id)

    def load_snapshot(self, run_id: str) -> RunSnapshot:
        """Return a run's current snapshot, from the cache or by replaying its log."""
        snapshot = self._snapshots.get(run_id)
        version = self._logs.get_version(run_id)
        if snapshot is None or snapshot.version != version:
            snapshot = self._replay_log(run_id, version)
            self._cache_snapshot(run_id, snapshot)
        return snapshot

    def read_run(self, run_id: str) -> Run:
        """Return a run with its latest decision. This needs no belief, so it never replays the log."""
        snapshot = self._snapshots.get(run_id)
        version = self._logs.get_version(run_id)
        if not version.length:
            raise _make_not_found_error(run_id)
        if snapshot is not None and snapshot.version == version:
            model = snapshot.original_model
            decision_entry = snapshot.decision_entry
        else:
            start_record = decode_entry(self._read_entry(run_id, 0), StartRecord)
            decision_entry = self._read_entry(run_id, version.length - 1)
            model = self._load_model(run_id, start_record.original_digest)
        decision = decode_entry(decision_entry, Decision)
        return Run(id=run_id, mission=model.mission.name, sequence=version.length, decision=decision)

    def read_updates(self, run_id: str, generation: int, after: int) -> list[Update]:
        """Return the next batch of decisions whose sequence number is greater than `after`, each with its event.

        Raises:
            NotFound: The run with this `generation` was deleted, even if a newer one has its id.
        """
        version = self._logs.get_version(run_id)
        if not version.length or version.generation != generation:
            raise _make_not_found_error(run_id)
        sequence = after - after % ENTRIES_PER_DECISION
        if sequence >= version.length:
            return []
        entries = self._logs.read_entries(run_id, sequence, _MAX_UPDATES_PER_READ * ENTRIES_PER_DECISION)
        updates = []
        for input_entry, decision_entry in batched(entries, ENTRIES_PER_DECISION, strict=True):
            sequence += ENTRIES_PER_DECISION
            is_start = input_entry.kind == START_KIND
            record = EventRecord() if is_start else decode_entry(input_entry, EventRecord)
            decision = decode_entry(decision_entry, Decision)
            updates.append(
                Update(sequence=sequence, report=record.report, amendment=record.amendment, decision=decision)
            )
        return updates

    def find_first_decision(self, run_id: str, version: LogVersion, step: int) -> Decision:
        """Return the first decision for `step` or a later step by binary search, or else the last as of `version`."""

        def read_decision(index: int) -> Decision:
            return decode_entry(self._read_entry(run_id, ENTRIES_PER_DECISION * index + 1), Decision)

        last_index = version.length // ENTRIES_PER_DECISION - 1
        # A decision after the last step has no step, and must not sort before `step`.
        return read_decision(bisect_left(range(last_index), step, key=lambda index: read_decision(index).step or step))

    def _find_repeated_request(self, run_id: str, event: Line, snapshot: RunSnapshot) -> EventResult | None:
        """Return the stored result of `event`, or None if its `request_id` is new. `snapshot` is the current one."""
        entries = self._logs.find_request(run_id, event.request_id) if event.request_id else []
        if not entries:
            return None
        event_entry, decision_entry = entries
        if decode_entry(event_entry, EventRecord).event != event:
            message = f"{event.request_id!r} was already used for a different request; choose a new id"
            raise InvalidInput(message, ("request_id",))
        is_latest = decision_entry.body == snapshot.decision_entry.body
        return EventResult(decode_entry(decision_entry, Decision), snapshot if is_latest else None)

    def _prepare_stored_timeline(self, run_id: str, snapshot: RunSnapshot) -> TimelineSnapshot | None:
        """Return the timeline to store with the event before `snapshot`, if one is due. Attach its missions."""
        timeline = snapshot.state.timeline
        event_count = snapshot.version.length // ENTRIES_PER_DECISION
        if not isinstance(timeline, SlidingTimeline) or event_count % _EVENTS_PER_STORED_TIMELINE:
            return None
        amended_missions = {
            model.digest: model.canonical_json
            for model in list_source_models(timeline)
            if model.digest != snapshot.original_model.digest
        }
        if amended_missions:
            self._logs.put_attachments(run_id, amended_missions)
        return TimelineSnapshot.from_timeline(timeline)

    def _replay_log(self, run_id: str, version: LogVersion) -> RunSnapshot:
        """Rebuild the snapshot at `version`, by applying the stored events to the stored mission or timeline."""
        if not version.length:
            raise _make_not_found_error(run_id)
        start_record = decode_entry(self._read_entry(run_id, 0), StartRecord)
        original_model = self._load_model(run_id, start_record.original_digest)
        records = self._read_replayed_records(run_id, version)
        cusum_states = records[-1].read_cusum_states() if records else []
        timeline: Timeline
        if records and (stored_timeline := records[0].snapshot):
            timeline = stored_timeline.to_timeline(cache(partial(self._load_model, run_id)))
            del records[0]
        else:
            timeline = create_timeline(self._load_model(run_id, start_record.initial_digest))
        for record in records:
            timeline = timeline.apply_event(record.event).with_interventions(record.interventions)
        decision_entry = self._read_entry(run_id, version.length - 1)
        decision = decode_entry(decision_entry, Decision)
        saved_policy = self._load_policy(run_id, original_model, start_record.policy_digest)
        state = RunState.restore_from(timeline, start_record.settings, decision, cusum_states, saved_policy)
        return RunSnapshot(original_model, start_record.instance_id, state, decision_entry, version)

    def _read_replayed_records(self, run_id: str, version: LogVersion) -> list[EventRecord]:
        """Return the events up to `version`, from the last one that has a stored timeline, or else from the first."""
        records: list[EventRecord] = []
        batch_length = _EVENTS_PER_STORED_TIMELINE * ENTRIES_PER_DECISION
        for end in range(version.length, ENTRIES_PER_DECISION, -batch_length):
            start = max(end - batch_length, ENTRIES_PER_DECISION)
            for entry in reversed(self._logs.read_entries(run_id, start, end - start)[::ENTRIES_PER_DECISION]):
                records.append(decode_entry(entry, EventRecord))
                if records[-1].snapshot:
                    return records[::-1]
        return records[::-1]

    def _read_entry(self, run_id: str, index: int) -> LogEntry:
        """Return one entry. It is missing only if the run was deleted since its version was read."""
        entries = self._logs.read_entries(run_id, index, 1)
        if not entries:
            raise _make_not_found_error(run_id)
        return entries[0]

    def _load_model(self, run_id: str, digest: str) -> CompiledMission:
        """Return a mission that is shared by all runs or, if an amendment made it, attached to this run."""
        canonical_json = self._logs.get_attachment(MISSION_LOG_NAME, digest) or self._logs.get_attachment(
            run_id, digest
        )
        if canonical_json is None:
            raise _make_not_found_error(run_id)
        return compile_canonical_json(canonical_json)

    def _load_policy(self, run_id: str, model: CompiledMission, digest: str | None) -> LoadedPolicy | None:
        """Return the policy for `model` whose file has `digest`, or None for a run without one."""
        if digest is None:
            return None
        content = self._logs.get_attachment(MISSION_LOG_NAME, digest)
        if content is None:
            raise _make_not_found_error(run_id)
        return load_policy(model, content.encode())

    def _cache_snapshot(self, run_id: str, snapshot: RunSnapshot) -> None:
        self._snapshots.put(run_id, snapshot, snapshot.estimate_bytes_by_object())


def _make_not_found_error(run_id: str) -> NotFound:
    return NotFound(f"no run {run_id[:_MAX_QUOTED_ID_LENGTH]!r}; start it, or list the existing runs", ("run_id",))
