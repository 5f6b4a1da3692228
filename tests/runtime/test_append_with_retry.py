"""The compare-and-set retry loop."""

import pytest

from stratagem.agent import Conflict
from stratagem.agent.storage import (
    MAX_APPEND_ATTEMPTS,
    LogEntry,
    LogVersion,
    MemoryStore,
    PendingAppend,
    append_with_retry,
)

ENTRY = LogEntry("report", "{}")
CONCURRENT_ENTRY = LogEntry("amendment", "{}")


@pytest.fixture
def logs():
    return MemoryStore().get_collection("runs")


def append_with_conflicts(logs, conflict_count):
    """Append `ENTRY` while another writer wins the first attempts. The result is the length that it was based on."""

    def prepare_append():
        version = logs.get_version("a")
        if version.length < conflict_count:
            logs.append("a", version, [CONCURRENT_ENTRY])
        return PendingAppend(version, [ENTRY], version.length)

    return append_with_retry(logs, "a", prepare_append)


def test_write_is_recomputed_after_each_conflict(logs):
    assert append_with_conflicts(logs, 2) == (2, logs.get_version("a"))
    assert logs.read_entries("a") == [CONCURRENT_ENTRY, CONCURRENT_ENTRY, ENTRY]


def test_persistent_conflicts_raise(logs):
    with pytest.raises(Conflict):
        append_with_conflicts(logs, MAX_APPEND_ATTEMPTS)
    assert ENTRY not in logs.read_entries("a")


def test_write_without_entries_creates_no_log(logs):
    assert append_with_retry(logs, "a", lambda: PendingAppend(LogVersion(), [], "result")) == ("result", LogVersion())
    assert logs.count_logs() == 0
