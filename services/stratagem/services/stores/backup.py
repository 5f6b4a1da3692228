"""Online backup: an atomic, verified copy of one snapshot of a store.

The rows of both tables are streamed from a snapshot of the source into one transaction on the target, then read back
and compared by checksum. A PostgreSQL target becomes visible when that transaction commits. A file is written in a
temporary directory, and gets its final name only when it is complete.
"""

import errno
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from stratagem.agent.errors import Exhausted, InvalidInput, StratagemError
from stratagem.services.stores import is_url, open_database, validate_postgres_url
from stratagem.services.stores.sql import INSERT_BY_TABLE, Row, Session
from stratagem.services.stores.sqlite import create_sqlite_store

_TEMPORARY_PREFIX = ".stratagem-backup-"
_JOURNAL_SUFFIXES = ("-wal", "-journal")  # SQLite applies such a file to whichever database has the matching name.
_UNSUPPORTED_OPERATION_ERRNOS = (errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class TableChecksum:
    """A row count, and a sum of row hashes that does not depend on the order of the rows."""

    row_count: int = 0
    hash_sum: int = 0

    def add_row(self, row: Row) -> None:
        """Include `row` in the count and the sum."""
        self.row_count += 1
        self.hash_sum += int.from_bytes(hashlib.sha256(repr(tuple(row)).encode()).digest())


def back_up_store(source: str, target: str) -> None:
    """Copy one snapshot of every tenant's data, while other processes may write to the source.

    On return the copy is verified and durable. If the process fails or is killed, the target is unchanged or complete.

    Args:
        source: The path or PostgreSQL URL of an existing store.
        target: The path of a new file, or the URL of a database without stored data.

    Raises:
        InvalidInput: The source is not a store, or the target is in use or cannot be written.
        Exhausted: The target's disk is full.
        StratagemError: The source is corrupt, or the copy differs from it.
    """
    with (
        closing(open_database(source, must_exist=True, is_read_only=True)) as database,
        _create_target(target) as target_session,
    ):
        if any(target_session.execute_query(f"SELECT 1 FROM {table} LIMIT 1") for table in INSERT_BY_TABLE):
            raise InvalidInput("the target already holds data; choose a new file or an empty database")
        with database.begin_snapshot() as source_session:
            checksums = {table: _copy_table(source_session, target_session, table) for table in INSERT_BY_TABLE}
        for table, checksum in checksums.items():
            if _compute_checksum(target_session, table) != checksum:
                raise StratagemError(f"the copy of table {table} differs from the source; check the target's storage")


def _copy_table(source: Session, target: Session, table: str) -> TableChecksum:
    """Copy a table's rows, and return their checksum as read from the source."""
    checksum = TableChecksum()

    def record_rows(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if all(value is None for value in row):  # SQLite may read a damaged page as rows of NULL.
                raise StratagemError(f"the source is corrupt: table {table} has an empty row; restore it from a backup")
            checksum.add_row(row)
            yield row

    with closing(source.stream_rows(f"SELECT * FROM {table}")) as rows:
        target.insert_rows(INSERT_BY_TABLE[table], record_rows(rows))
    ((row_count,),) = source.execute_query(f"SELECT count(*) FROM {table}")
    if checksum.row_count != row_count:
        raise StratagemError(
            f"read {checksum.row_count:,} of the {row_count:,} rows in table {table}; check the source for corruption"
        )
    return checksum


def _compute_checksum(session: Session, table: str) -> TableChecksum:
    """Read a table and return its checksum."""
    checksum = TableChecksum()
    with closing(session.stream_rows(f"SELECT * FROM {table}")) as rows:
        for row in rows:
            checksum.add_row(row)
    return checksum


def _create_target(target: str) -> AbstractContextManager[Session]:
    """Return a transaction on the target that takes effect only if its block completes."""
    if not is_url(target):
        return _create_target_file(Path(target))
    validate_postgres_url(target)
    from stratagem.services.stores.postgres import create_postgres_store

    return create_postgres_store(target)


@contextmanager
def _create_target_file(path: Path) -> Iterator[Session]:
    """Return a transaction on a temporary file, which becomes `path` if the block completes."""
    try:
        _validate_path_is_unused(path)
        with TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=path.parent) as directory:
            temporary_path = Path(directory, "partial")
            with create_sqlite_store(temporary_path) as session:
                yield session
            _publish_file(temporary_path, path)
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            raise Exhausted(f"cannot be written ({error.strerror}); free disk space", source=str(path)) from None
        raise InvalidInput(f"cannot be written ({error.strerror}); choose another file", source=str(path)) from None


def _validate_path_is_unused(path: Path) -> None:
    """Reject a path that exists, or that has an SQLite journal beside it."""
    if os.path.lexists(path):
        raise InvalidInput("already exists; choose a new file name", source=str(path))
    for suffix in _JOURNAL_SUFFIXES:
        journal_path = f"{path}{suffix}"
        if os.path.lexists(journal_path):
            message = "is another database's journal and would corrupt the copy; move it, or choose another file"
            raise InvalidInput(message, source=journal_path)


def _publish_file(temporary_path: Path, path: Path) -> None:
    """Give a complete, synchronized file its final name, durably and without replacing another file."""
    _validate_path_is_unused(path)
    try:
        path.hardlink_to(temporary_path)  # Unlike a rename, this fails if the name was taken since the check.
    except OSError as error:
        if error.errno not in _UNSUPPORTED_OPERATION_ERRNOS:
            raise
        temporary_path.rename(path)  # The file system has no hard links.
    try:
        _sync_directory(path.parent)
    except OSError:
        path.unlink()
        raise


def _sync_directory(directory: Path) -> None:
    """Make the directory's entries durable, where the platform and the file system support that."""
    if os.name == "nt":  # Windows cannot open a directory.
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_OPERATION_ERRNOS:
            raise
    finally:
        os.close(descriptor)
