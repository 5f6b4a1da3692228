"""The PostgreSQL driver, for replicas that share a store: a connection pool, with an advisory lock for each log.

The table `stratagem_format` marks a database as a store and holds its format version. No error message repeats the
URL, which may contain a password.
"""

import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, cast, override
from zlib import crc32

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import CharacterNotInRepertoire, DiskFull, UntranslatableCharacter
from psycopg_pool import ConnectionPool

from stratagem.agent.errors import InvalidInput, StratagemError, Unavailable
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

_MAX_CONNECTION_COUNT = 16
_CONNECT_TIMEOUT_SECONDS = 5
_CONNECTION_OPTIONS: dict[str, Any] = {
    "autocommit": True,
    "cursor_factory": psycopg.RawCursor,
    "connect_timeout": _CONNECT_TIMEOUT_SECONDS,
    "client_encoding": "UTF8",  # Overrides the URL, PGCLIENTENCODING and the database's default.
}
# Server encodings that store every character. SQL_ASCII stores the client's UTF-8 bytes unconverted.
_LOSSLESS_ENCODINGS = ("UTF8", "SQL_ASCII")
# Marks text that is stored as a JSON string, because PostgreSQL's text type cannot hold NUL.
_ESCAPE_PREFIX = "\x01json:"
_DURABILITY_SETTINGS = """
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
SET default_transaction_isolation = 'read committed'
"""
# A replica that crashes in a transaction must not keep its run locked.
_POOL_SETTINGS = f"{_DURABILITY_SETTINGS}; SET idle_in_transaction_session_timeout = '30s'"
_STORE_FIELD = ("store",)


class _PostgresSession(Session):
    """A `Session` on one connection. It converts placeholders, and escapes text that contains NUL."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.connection = connection

    @override
    def execute_query(self, query: str, parameters: Row = ()) -> list[Any]:
        cursor = self.connection.execute(query.replace("?", "$"), _escape_row(parameters))
        return [_unescape_row(row) for row in cursor.fetchall()] if cursor.description else []

    @override
    def stream_rows(self, query: str) -> Generator[Row]:
        # An unfinished stream holds the connection's lock, which would block the rollback.
        with closing(cast(Generator[Row], self.connection.cursor().stream(query))) as rows:
            yield from map(_unescape_row, rows)

    @override
    def insert_rows(self, statement: str, rows: Iterable[Row]) -> None:
        self.connection.cursor().executemany(statement.replace("?", "$"), map(_escape_row, rows))


class PostgresDatabase(Database):
    """A `Database` on a PostgreSQL server.

    Args:
        url: A postgresql:// URL.
        must_exist: Whether to reject a database without a store, rather than create one in it.
        is_read_only: Whether the caller promises not to write. Any server encoding is then accepted.

    Raises:
        InvalidInput: The URL is malformed, or the database cannot hold a store.
        Unavailable: The connection failed.
    """

    def __init__(self, url: str, must_exist: bool, is_read_only: bool = False) -> None:
        with _translate_setup_errors(), _open_connection(url) as connection, connection.transaction():
            if not is_read_only:
                _validate_encoding(connection)
            _initialize_store(_PostgresSession(connection), must_exist)
        self._pool = ConnectionPool(
            url,
            kwargs=_CONNECTION_OPTIONS,
            min_size=1,
            max_size=_MAX_CONNECTION_COUNT,
            timeout=_CONNECT_TIMEOUT_SECONDS,
            configure=_configure_pooled_connection,
            open=True,
        )

    @override
    @contextmanager
    def open_session(self) -> Iterator[_PostgresSession]:
        try:
            with self._pool.connection() as connection:
                yield _PostgresSession(connection)
        except (psycopg.OperationalError, psycopg.InternalError) as error:
            self._pool.check()  # If the server dropped one connection, it has probably dropped them all.
            raise translate_database_error(error, isinstance(error, DiskFull)) from None
        except CharacterNotInRepertoire, UntranslatableCharacter:
            raise StratagemError("the store holds text that cannot be decoded; convert its database to UTF8") from None

    @override
    @contextmanager
    def begin_write(self, lock_key: Row) -> Iterator[Session]:
        with self.open_session() as session, session.connection.transaction():
            session.execute_query("SELECT pg_advisory_xact_lock(?1)", [crc32(ascii(lock_key).encode())])
            yield session

    @override
    @contextmanager
    def begin_snapshot(self) -> Iterator[Session]:
        with self.open_session() as session, session.connection.transaction():
            session.execute_query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield session

    @override
    def close(self) -> None:
        self._pool.close()


@contextmanager
def create_postgres_store(url: str) -> Iterator[Session]:
    """Create a store's schema, if there is none, in one transaction with the block's writes."""
    with _translate_setup_errors():
        connection = _open_connection(url)
    try:
        with connection:
            connection.execute(_DURABILITY_SETTINGS)
            with connection.transaction():
                session = _PostgresSession(connection)
                with _translate_setup_errors():
                    _validate_encoding(connection)
                    _initialize_store(session, must_exist=False)
                    session.execute_query("LOCK TABLE entries, attachments IN EXCLUSIVE MODE")
                yield session
    except psycopg.Error as error:
        raise translate_database_error(error, isinstance(error, DiskFull)) from None


def _escape_row(row: Row) -> Row:
    """Escape text that contains NUL. The mapping is injective, so distinct ids stay distinct."""
    return [
        _ESCAPE_PREFIX + json.dumps(value)
        if isinstance(value, str) and ("\0" in value or value.startswith(_ESCAPE_PREFIX))
        else value
        for value in row
    ]


def _unescape_row(row: Row) -> Row:
    """Invert `_escape_row`."""
    return [
        json.loads(value.removeprefix(_ESCAPE_PREFIX))
        if isinstance(value, str) and value.startswith(_ESCAPE_PREFIX)
        else value
        for value in row
    ]


def _open_connection(url: str) -> psycopg.Connection[Any]:
    """Open one connection. A malformed URL is rejected first, because the driver's error would quote it."""
    try:
        # An unescaped @ in the password moves the rest of the password into the host name.
        is_valid = "@" not in str(conninfo_to_dict(url).get("host"))
    except psycopg.ProgrammingError, UnicodeError:
        is_valid = False
    if not is_valid:
        message = (
            "malformed URL; write postgresql://user:password@host/name, and percent-encode the password (@ is %40)"
        )
        raise InvalidInput(message, _STORE_FIELD)
    return psycopg.connect(url, **_CONNECTION_OPTIONS)


@contextmanager
def _translate_setup_errors() -> Iterator[None]:
    """Convert the driver's errors while connecting and creating the schema."""
    try:
        yield
    except psycopg.OperationalError:
        message = "cannot connect to PostgreSQL; check its host, port, database, user, password and encoding"
        raise Unavailable(message, _STORE_FIELD) from None
    except psycopg.Error as error:
        message = f"cannot create the schema ({error.diag.message_primary}); choose another database"
        raise InvalidInput(message, _STORE_FIELD) from None


def _validate_encoding(connection: psycopg.Connection[Any]) -> None:
    """Reject a database whose encoding cannot store every character."""
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in _LOSSLESS_ENCODINGS:
        raise InvalidInput(
            f"the database's encoding is {encoding}, which cannot store every character; create one with "
            "`createdb --encoding UTF8 --template template0`, and move any data to it with `stratagem backup`",
            _STORE_FIELD,
        )


def _configure_pooled_connection(connection: psycopg.Connection[Any]) -> None:
    connection.execute(_POOL_SETTINGS)


def _initialize_store(session: Session, must_exist: bool) -> None:
    """Validate the database's store, or create one. The caller provides the transaction."""
    session.execute_query("SELECT pg_advisory_xact_lock(0)")  # Replicas may start at the same time.
    ((has_store, has_conflicting_table),) = session.execute_query(
        "SELECT to_regclass('stratagem_format'), coalesce(to_regclass('entries'), to_regclass('attachments'))"
    )
    if has_store:
        ((format_version,),) = session.execute_query("SELECT max(version) FROM stratagem_format")
        validate_format_version(format_version, "store")
        return
    if must_exist:
        raise make_missing_store_error("the database")
    if has_conflicting_table:
        raise InvalidInput("is another program's database; choose another", _STORE_FIELD)
    for statement in SCHEMA:
        session.execute_query(statement.format(key='TEXT COLLATE "C"'))
    session.execute_query(f"CREATE TABLE stratagem_format AS SELECT {FORMAT_VERSION} AS version")
