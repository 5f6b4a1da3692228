"""The `Store` protocol on two SQL tables, with the same statements for SQLite and PostgreSQL.

`entries` has a row for each log entry, and `attachments` one for each attachment. Both are keyed by tenant, collection
and log name. The column names are part of the stored format:

    shelf: The collection, "runs" or "advisors".
    sequence: The entry's position in its log, from 1.
    birth: The log's generation, which is random.

A database driver supplies connections and transactions through the `Database` and `Session` protocols.
"""

import logging
import secrets
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, override

from stratagem.agent.errors import Exhausted, InvalidInput, StratagemError, Unavailable
from stratagem.agent.storage import (
    ALL_ENTRIES,
    FORMAT_VERSION,
    CollectionName,
    LogCollection,
    LogEntry,
    LogVersion,
    validate_log_version,
)

Row = Sequence[Any]

SCHEMA = (
    """CREATE TABLE IF NOT EXISTS entries (
        tenant {key} NOT NULL, shelf {key} NOT NULL, name {key} NOT NULL, sequence BIGINT NOT NULL,
        birth BIGINT NOT NULL, kind TEXT NOT NULL, body TEXT NOT NULL, request_id TEXT, version INTEGER NOT NULL,
        PRIMARY KEY (tenant, shelf, name, sequence))""",
    """CREATE UNIQUE INDEX IF NOT EXISTS requests ON entries (tenant, shelf, name, request_id)
        WHERE request_id IS NOT NULL""",
    "CREATE INDEX IF NOT EXISTS firsts ON entries (tenant, shelf, name) WHERE sequence = 1",
    """CREATE TABLE IF NOT EXISTS attachments (
        tenant {key} NOT NULL, shelf {key} NOT NULL, name {key} NOT NULL, key {key} NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (tenant, shelf, name, key))""",
)
"""The statements that create a store. `{key}` stands for a text type that sorts by code point."""

INSERT_BY_TABLE = {
    "entries": "INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)",
    "attachments": "INSERT INTO attachments VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO NOTHING",
}

_WHERE_COLLECTION = "WHERE tenant = ?1 AND shelf = ?2"
_WHERE_LOG = f"{_WHERE_COLLECTION} AND name = ?3"
_SELECT_ENTRIES = f"SELECT kind, body, request_id, version FROM entries {_WHERE_LOG}"
_SELECT_ENTRY_RANGE = f"{_SELECT_ENTRIES} AND sequence > ?4 ORDER BY sequence LIMIT ?5"
_SELECT_REQUEST_SEQUENCE = f"SELECT sequence FROM entries {_WHERE_LOG} AND request_id = ?4"
_SELECT_REQUEST = f"{_SELECT_ENTRIES} AND sequence >= ({_SELECT_REQUEST_SEQUENCE}) ORDER BY sequence LIMIT 2"
_SELECT_VERSION = f"SELECT sequence, birth FROM entries {_WHERE_LOG} ORDER BY sequence DESC LIMIT 1"
_SELECT_NAMES = f"SELECT name FROM entries {_WHERE_COLLECTION} AND name > ?3 AND sequence = 1 ORDER BY name LIMIT ?4"
_SELECT_LOG_COUNT = f"SELECT count(*) FROM entries {_WHERE_COLLECTION} AND sequence = 1"
_SELECT_ATTACHMENT = f"SELECT body FROM attachments {_WHERE_LOG} AND key = ?4"

# No log can have this name. Its attachment keys are the ids of the requests that deleted a log.
_TOMBSTONE_LOG_NAME = "\x7f"
_GENERATION_BITS = 62  # Fits a signed BIGINT.

_logger = logging.getLogger("stratagem")


class Session(Protocol):
    """A database connection. Statements write their placeholders as ?1, ?2 and so on."""

    def execute_query(self, query: str, parameters: Row = ()) -> list[Any]:
        """Execute one statement and return all of its rows."""

    def stream_rows(self, query: str) -> Generator[Row]:
        """Yield a query's rows one at a time. The caller must close the generator before its next statement."""

    def insert_rows(self, statement: str, rows: Iterable[Row]) -> None:
        """Execute an INSERT statement once for each row."""


class Database(Protocol):
    """A thread-safe source of sessions, which translates the driver's errors to `StratagemError`."""

    def open_session(self) -> AbstractContextManager[Session]:
        """Return a session in autocommit mode, for a single query."""

    def begin_write(self, lock_key: Row) -> AbstractContextManager[Session]:
        """Return a transaction that commits when its block completes. Those with equal `lock_key` are serialized."""

    def begin_snapshot(self) -> AbstractContextManager[Session]:
        """Return a read-only transaction in which all queries see the same state."""

    def close(self) -> None:
        """Close all connections."""


def translate_database_error(error: Exception, is_disk_full: bool) -> StratagemError:
    """Log a driver's error, and return one for the caller without its text, which may name a host or a file."""
    _logger.error("The store failed: %s", error)
    if is_disk_full:
        return Exhausted("cannot write to the store; check that its disk is not full, then retry the request")
    return Unavailable("the store is unreachable; retry the request")


def validate_format_version(version: int, source: str) -> None:
    """Raise `InvalidInput` if the store at `source` has a newer format than this release can read."""
    if version > FORMAT_VERSION:
        message = f"has format version {version}, which is newer than the supported {FORMAT_VERSION}; upgrade Stratagem"
        raise InvalidInput(message, source=source)


def make_missing_store_error(source: str) -> InvalidInput:
    """Return the error for a file or database that was expected to hold a store."""
    return InvalidInput("is not a Stratagem store; check the path or URL", source=source)


class SqlStore:
    """A `Store` that holds one tenant's data in an SQL database.

    Args:
        database: The database, which all tenants share.
        tenant: The tenant's name. Data that is stored without authentication belongs to "".
    """

    def __init__(self, database: Database, tenant: str = "") -> None:
        self._database = database
        self._tenant = tenant

    def for_tenant(self, tenant: str) -> SqlStore:
        """Return another tenant's store in the same database."""
        return SqlStore(self._database, tenant)

    def get_collection(self, name: CollectionName) -> LogCollection:
        """Return the logs of the runs or of the advisors."""
        return _SqlCollection(self._database, self._tenant, name)

    def close(self) -> None:
        """Close the database, for all tenants."""
        self._database.close()


class _SqlCollection(LogCollection):
    """The rows of one tenant and one collection."""

    def __init__(self, database: Database, tenant: str, name: CollectionName) -> None:
        self._database = database
        self._key = (tenant, name)

    @override
    def get_version(self, name: str) -> LogVersion:
        with self._database.open_session() as session:
            return _read_version(session, (*self._key, name))

    @override
    def append(self, name: str, expected_version: LogVersion, entries: Sequence[LogEntry]) -> LogVersion:
        log_key = (*self._key, name)
        generation = expected_version.generation or secrets.randbits(_GENERATION_BITS) + 1
        rows = [
            (*log_key, sequence, generation, entry.kind, entry.body, entry.request_id, entry.version)
            for sequence, entry in enumerate(entries, start=expected_version.length + 1)
        ]
        with self._database.begin_write(log_key) as session:
            validate_log_version(name, expected_version, _read_version(session, log_key))
            session.insert_rows(INSERT_BY_TABLE["entries"], rows)
        return LogVersion(expected_version.length + len(entries), generation)

    @override
    def read_entries(self, name: str, start: int = 0, max_count: int = ALL_ENTRIES) -> list[LogEntry]:
        return _convert_to_entries(self._execute_query(_SELECT_ENTRY_RANGE, name, start, max_count))

    @override
    def find_request(self, name: str, request_id: str) -> list[LogEntry]:
        return _convert_to_entries(self._execute_query(_SELECT_REQUEST, name, request_id))

    @override
    def list_names(self, after: str, max_count: int) -> list[str]:
        return [name for (name,) in self._execute_query(_SELECT_NAMES, after, max_count)]

    @override
    def count_logs(self) -> int:
        ((log_count,),) = self._execute_query(_SELECT_LOG_COUNT)
        return int(log_count)

    @override
    def delete(self, name: str, request_id: str | None = None) -> bool:
        log_key = (*self._key, name)
        tombstone_key = (*self._key, _TOMBSTONE_LOG_NAME, request_id)
        with self._database.begin_write(log_key) as session:
            if request_id and session.execute_query(_SELECT_ATTACHMENT, tombstone_key):
                return True
            if not _read_version(session, log_key).length:
                return False
            for table in INSERT_BY_TABLE:
                session.execute_query(f"DELETE FROM {table} {_WHERE_LOG}", log_key)
            if request_id:
                session.insert_rows(INSERT_BY_TABLE["attachments"], [(*tombstone_key, "")])
            return True

    @override
    def put_attachments(self, name: str, body_by_key: Mapping[str, str]) -> None:
        log_key = (*self._key, name)
        rows = [(*log_key, key, body) for key, body in body_by_key.items()]
        with self._database.begin_write(log_key) as session:
            session.insert_rows(INSERT_BY_TABLE["attachments"], rows)

    @override
    def get_attachment(self, name: str, key: str) -> str | None:
        rows = self._execute_query(_SELECT_ATTACHMENT, name, key)
        return str(rows[0][0]) if rows else None

    def _execute_query(self, query: str, *parameters: object) -> list[Any]:
        """Run a query whose first two placeholders are the tenant and the collection."""
        with self._database.open_session() as session:
            return session.execute_query(query, (*self._key, *parameters))


def _read_version(session: Session, log_key: Row) -> LogVersion:
    """Return the version of the log with the key (tenant, collection, name)."""
    rows = session.execute_query(_SELECT_VERSION, log_key)
    if not rows:
        return LogVersion()
    ((last_sequence, generation),) = rows
    return LogVersion(length=last_sequence, generation=generation)


def _convert_to_entries(rows: list[Any]) -> list[LogEntry]:
    """Convert the rows of `_SELECT_ENTRIES`."""
    return [
        LogEntry(kind=kind, body=body, request_id=request_id, version=version)
        for kind, body, request_id, version in rows
    ]
