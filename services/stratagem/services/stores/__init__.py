"""Durable implementations of the `Store` protocol. A write is on disk before it returns.

`sql` holds the schema and the queries, `sqlite` and `postgres` are the drivers, and `backup` copies a store.
"""

from importlib import import_module
from pathlib import Path

from stratagem.agent import InvalidInput
from stratagem.services.stores.sql import Database, SqlStore
from stratagem.services.stores.sqlite import SqliteDatabase


def is_url(location: str | Path) -> bool:
    """Return whether a store's `location` is a URL rather than a file path."""
    return "://" in str(location)


def open_store(location: str | Path, must_exist: bool = False) -> SqlStore:
    """Open a store, as the unnamed tenant.

    Args:
        location: The path of an SQLite file, or a postgresql:// URL.
        must_exist: Whether to reject a location without a store, rather than create one there.

    Raises:
        InvalidInput: The location holds something else, or a store of a newer format.
        Unavailable: The connection to PostgreSQL failed.
    """
    return SqlStore(open_database(location, must_exist))


def open_database(location: str | Path, must_exist: bool, is_read_only: bool = False) -> Database:
    """Open the database behind a store. `is_read_only` promises that the caller will not write to it."""
    if not is_url(location):
        return SqliteDatabase(Path(location), must_exist)
    validate_postgres_url(str(location))
    from stratagem.services.stores.postgres import PostgresDatabase  # The driver is an optional dependency.

    return PostgresDatabase(str(location), must_exist, is_read_only)


def validate_postgres_url(url: str) -> None:
    """Raise `InvalidInput` unless the URL is PostgreSQL's and its driver is installed."""
    if not url.startswith(("postgresql://", "postgres://")):
        raise InvalidInput(
            "unsupported URL scheme; give a file path, or a URL that starts with postgresql://", ("store",)
        )
    try:
        import_module("stratagem.services.stores.postgres")
    except ImportError:
        raise InvalidInput("the PostgreSQL driver is not installed; install `.[postgres]`", ("store",)) from None
