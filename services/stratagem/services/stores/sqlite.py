"""The SQLite driver: one file in write-ahead-log mode, accessed through one connection under a lock.

The file header's `application_id` marks the file as a store, and its `user_version` holds the format version.
"""

import os
import sqlite3
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any, override

from stratagem.agent.errors import InvalidInput, StratagemError
from stratagem.agent.storage import FORMAT_VERSION
from stratagem.services.stores.sql import (
    SCHEMA,
    Database,
    Row,
    Session,
    make_missing_store_error,
    translate_database_error,
    validate_format_version,
)

_APPLICATION_ID = 0x53545247  # "STRG"
_OWNER_ONLY_MODE = 0o600
# This script leaves its transaction open.
_CREATE_SCHEMA = f"""
BEGIN IMMEDIATE; {";".join(SCHEMA).format(key="TEXT")};
PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};
"""
_SELECT_HEADER = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
# A damaged page may also be read as rows of NULL, which the target of a backup rejects.
_CORRUPTION_ERROR_NAMES = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_CONSTRAINT_NOTNULL")
_DISK_FULL_ERROR_NAMES = ("SQLITE_FULL", "SQLITE_IOERR")


class _SqliteSession(Session):
    """A `Session` on one connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    @override
    def execute_query(self, query: str, parameters: Row = ()) -> list[Any]:
        return self._connection.execute(query, parameters).fetchall()

    @override
    def stream_rows(self, query: str) -> Generator[Row]:
        yield from self._connection.execute(query)

    @override
    def insert_rows(self, statement: str, rows: Iterable[Row]) -> None:
        self._connection.executemany(statement, rows)


class SqliteDatabase(Database):
    """A `Database` in one SQLite file. Threads take turns on a single connection.

    Args:
        path: The file.
        must_exist: Whether to reject a missing or empty file, rather than create a store in it.

    Raises:
        InvalidInput: The file cannot be opened, belongs to another application or has a newer format.
    """

    def __init__(self, path: Path, must_exist: bool) -> None:
        if must_exist and not path.is_file():
            raise InvalidInput("no such file; check the path of the store", source=str(path))
        with suppress(OSError):  # Either the file exists, or connecting reports the cause.
            _create_private_file(path)
        try:
            self._connection = _open_connection(path)
            _initialize_store(self._connection, str(path), must_exist)
        except sqlite3.Error as error:
            message = f"cannot be opened as a store ({error}); choose another file"
            raise InvalidInput(message, source=str(path)) from None
        self._session = _SqliteSession(self._connection)
        self._lock = Lock()

    @override
    @contextmanager
    def open_session(self) -> Iterator[Session]:
        with self._lock, _translate_errors():
            yield self._session

    @override
    @contextmanager
    def begin_write(self, lock_key: Row) -> Iterator[Session]:
        # SQLite has one write lock for the whole file, so `lock_key` is not needed.
        with self.open_session() as session, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield session

    @override
    @contextmanager
    def begin_snapshot(self) -> Iterator[Session]:
        with self.open_session() as session, self._connection:
            self._connection.execute("BEGIN")
            yield session

    @override
    def close(self) -> None:
        with self._lock:
            self._connection.close()


@contextmanager
def create_sqlite_store(path: Path) -> Iterator[Session]:
    """Create a store in a new file, with its schema and the block's writes in one transaction.

    The transaction uses a rollback journal, so the file alone holds every row after the commit. With a write-ahead
    log, a checkpoint that fails on closing raises no error and leaves rows in a second file.
    """
    _create_private_file(path)
    with _translate_errors():
        with closing(_open_connection(path)) as connection:
            connection.executescript(f"PRAGMA synchronous = FULL; {_CREATE_SCHEMA}")
            yield _SqliteSession(connection)
            connection.execute("COMMIT")
            connection.execute("PRAGMA journal_mode = WAL")
        with closing(_open_connection(path)) as connection:
            (result,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if result != "ok":
        raise StratagemError(f"the new file failed SQLite's integrity check ({result}); check its disk")


def _initialize_store(connection: sqlite3.Connection, source: str, must_exist: bool) -> None:
    """Validate the file's header, make commits durable, and create the schema if the file is empty."""
    ((application_id, format_version, object_count),) = connection.execute(_SELECT_HEADER).fetchall()
    is_empty = object_count == 0
    if not is_empty and application_id != _APPLICATION_ID:
        raise InvalidInput("is another program's database; choose another file", source=source)
    if is_empty and must_exist:
        raise make_missing_store_error(source)
    validate_format_version(format_version, source)
    connection.execute("PRAGMA synchronous = FULL")
    if is_empty:
        connection.executescript(f"PRAGMA journal_mode = WAL; {_CREATE_SCHEMA} COMMIT;")


def _create_private_file(path: Path) -> None:
    """Create an empty file that only its owner can read, since a store holds every tenant's data."""
    os.close(os.open(path, os.O_CREAT | os.O_EXCL, _OWNER_ONLY_MODE))


def _open_connection(path: Path) -> sqlite3.Connection:
    """Open a connection in autocommit mode that any thread may use."""
    # The path is absolute so that `:memory:` and the empty name cannot select a temporary database.
    return sqlite3.connect(path.absolute(), isolation_level=None, check_same_thread=False)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert SQLite's corruption and I/O errors to `StratagemError`."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        error_name = getattr(error, "sqlite_errorname", "")  # Errors that the Python module raises itself have none.
        if error_name.startswith(_CORRUPTION_ERROR_NAMES):
            raise StratagemError("the store's file is corrupt; restore it from a backup") from None
        if isinstance(error, sqlite3.OperationalError):
            raise translate_database_error(error, error_name.startswith(_DISK_FULL_ERROR_NAMES)) from None
        raise
