"""Backups are atomic and verified, and PostgreSQL's encodings lose no text."""

import errno
import os
import signal
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from stratagem.agent import InvalidInput, LocalAgent, NotFound, StratagemError
from stratagem.agent.storage import LogEntry, LogVersion
from stratagem.cli.main import main
from stratagem.services.stores import backup, open_store
from stratagem.services.stores.backup import back_up_store

TEXT = "é € 日本 🙂"
REQUEST_IDS = ["a\0", "a\ufffd", "a", '\x01json:"a\\u0000"', TEXT]
ENTRIES = [LogEntry("report", f'"{TEXT}"', request_id) for request_id in REQUEST_IDS]
FILLER_ENTRIES = [LogEntry("report", "x" * 1000)] * 300
INTERRUPTED_ROW_INDEX = 200

SIGNAL_DURING_BACKUP = f"""
import os, sys
from stratagem.cli.main import main
from stratagem.services.stores.backup import TableChecksum

def add_row(checksum, row, add_row=TableChecksum.add_row):
    if checksum.row_count == {INTERRUPTED_ROW_INDEX}:
        os.kill(os.getpid(), int(sys.argv[1]))
    add_row(checksum, row)

TableChecksum.add_row = add_row
sys.exit(main(["backup", *sys.argv[2:]]))
"""


def fill_store(location):
    with closing(open_store(location)) as store:
        runs = store.for_tenant(TEXT).get_collection("runs")
        runs.append(TEXT, LogVersion(), ENTRIES)
        runs.put_attachments(TEXT, {"key\0": TEXT})
        runs.append("filler", LogVersion(), FILLER_ENTRIES)
    return str(location)


def assert_store_is_complete(location):
    with closing(open_store(location, must_exist=True)) as store:
        runs = store.for_tenant(TEXT).get_collection("runs")
        assert runs.list_names("", 10) == ["filler", TEXT]
        assert runs.read_entries(TEXT) == ENTRIES
        assert [runs.find_request(TEXT, request_id)[0] for request_id in REQUEST_IDS] == ENTRIES
        assert runs.get_attachment(TEXT, "key\0") == TEXT
        assert runs.read_entries("filler") == FILLER_ENTRIES


def assert_target_is_absent(target):
    if "://" not in target:
        assert list(Path(target).parent.iterdir()) == []
        return
    with psycopg.connect(target, client_encoding="UTF8") as connection:
        assert connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall() == []


def call_during_copy(monkeypatch, function):
    """Make a backup call `function` partway through its rows."""
    add_row = backup.TableChecksum.add_row

    def add_row_and_call(checksum, row):
        if checksum.row_count == INTERRUPTED_ROW_INDEX:
            function()
        add_row(checksum, row)

    monkeypatch.setattr(backup.TableChecksum, "add_row", add_row_and_call)


@pytest.fixture
def create_database(postgres):
    """Return a function that creates a database with a server encoding and returns its URL."""
    names = []
    with psycopg.connect(postgres, autocommit=True) as connection:

        def create_with_encoding(encoding):
            name = f"test_{uuid.uuid4().hex}"
            names.append(name)
            connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
            return f"{postgres}&dbname={name}"

        yield create_with_encoding
        for name in names:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def source_file(tmp_path):
    return fill_store(tmp_path / "source.db")


@pytest.fixture
def target_file(tmp_path):
    (tmp_path / "backups").mkdir()
    return str(tmp_path / "backups/copy.db")


@pytest.fixture(params=["sqlite", "postgres"])
def source(request):
    if request.param == "sqlite":
        return request.getfixturevalue("source_file")
    return fill_store(request.getfixturevalue("create_database")("UTF8"))


@pytest.fixture(params=["target_file", "postgres"])
def target(request):
    return request.getfixturevalue(request.param)


def test_run_survives_backup_and_restore_under_its_tenant(target, tmp_path, seaport):
    original_path = str(tmp_path / "original.db")
    restored_path = str(tmp_path / "restored.db")
    with closing(open_store(original_path)) as store:
        run = LocalAgent(store.for_tenant("north")).start_run(seaport)
        assert main(["backup", original_path, target]) == 0
    assert main(["backup", target, restored_path]) == 0
    with closing(open_store(restored_path)) as store:
        assert LocalAgent(store.for_tenant("north")).get_run(run.id) == run
        with pytest.raises(NotFound):
            LocalAgent(store).get_run(run.id)


def test_target_with_data_is_rejected(source_file, target):
    fill_store(target)
    assert main(["backup", source_file, target]) == 2


def test_missing_source_is_rejected(tmp_path, target_file, capsys):
    assert main(["backup", str(tmp_path / "missing.db"), target_file]) == 2
    assert "no such file" in capsys.readouterr().err


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_empty_source_is_rejected(request, tmp_path, target_file, capsys, database):
    empty_file = tmp_path / "empty.db"
    empty_file.touch()
    empty_source = str(empty_file) if database == "sqlite" else request.getfixturevalue("postgres")
    assert main(["backup", empty_source, target_file]) == 2
    assert "is not a Stratagem store" in capsys.readouterr().err
    assert_target_is_absent(target_file)


@pytest.mark.parametrize(
    ("server_encoding", "client_encoding"),
    [("SQL_ASCII", None), ("SQL_ASCII", "LATIN1"), ("UTF8", "SQL_ASCII"), ("UTF8", "WIN1252")],
)
def test_text_survives_backup_to_and_from_postgres(
    create_database, source_file, target_file, monkeypatch, server_encoding, client_encoding
):
    url = create_database(server_encoding)
    if client_encoding:
        monkeypatch.setenv("PGCLIENTENCODING", client_encoding)
        monkeypatch.setenv("PGOPTIONS", f"-c client_encoding={client_encoding}")
        url += f"&client_encoding={client_encoding}"
    back_up_store(source_file, url)
    assert_store_is_complete(url)
    back_up_store(url, target_file)
    assert_store_is_complete(target_file)


@pytest.mark.parametrize("encoding", ["LATIN1", "WIN1252", "EUC_JP"])
def test_lossy_server_encoding_is_rejected_before_any_write(create_database, source_file, encoding):
    url = create_database(encoding)
    with pytest.raises(InvalidInput, match=f"encoding is {encoding}"):
        open_store(url)
    with pytest.raises(InvalidInput, match=f"encoding is {encoding}"):
        back_up_store(source_file, url)
    assert_target_is_absent(url)


def test_existing_store_in_lossy_encoding_can_be_backed_up(create_database, target_file, monkeypatch):
    url = create_database("WIN1252")
    entries = [LogEntry("start", '"é €"')]
    with monkeypatch.context() as patch:
        patch.setattr("stratagem.services.stores.postgres._LOSSLESS_ENCODINGS", ["WIN1252"])
        with closing(open_store(url)) as store:
            store.get_collection("runs").append("é", LogVersion(), entries)
    back_up_store(url, target_file)
    with closing(open_store(target_file)) as store:
        assert store.get_collection("runs").read_entries("é") == entries


def test_undecodable_text_fails_backup(create_database, target_file):
    url = fill_store(create_database("SQL_ASCII"))
    with psycopg.connect(url) as connection:
        connection.execute(r"UPDATE attachments SET body = E'\xe9'")
    with pytest.raises(StratagemError, match="cannot be decoded"):
        back_up_store(url, target_file)
    assert_target_is_absent(target_file)


def test_interrupted_backup_leaves_no_target_and_can_be_repeated(source, target, monkeypatch):
    with monkeypatch.context() as patch:
        call_during_copy(patch, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit, match="143"):
            main(["backup", source, target])
    assert_target_is_absent(target)
    assert main(["backup", source, target]) == 0
    assert_store_is_complete(target)


@pytest.mark.slow
def test_killed_backup_leaves_no_target(source_file, target):
    command = [sys.executable, "-c", SIGNAL_DURING_BACKUP, str(signal.SIGKILL.value), source_file, target]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    with pytest.raises(InvalidInput, match=r"no such file|is not a Stratagem store"):
        open_store(target, must_exist=True)
    assert not Path(target).exists()
    back_up_store(source_file, target)
    assert_store_is_complete(target)


def test_full_disk_leaves_no_target(source, target_file, monkeypatch, capsys):
    connect = sqlite3.connect

    def connect_with_size_limit(path, **options):
        connection = connect(path, **options)
        if Path(path).is_relative_to(Path(target_file).parent):
            connection.execute("PRAGMA max_page_count = 20")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_size_limit)
    assert main(["backup", source, target_file]) == 1
    assert "disk is not full" in capsys.readouterr().err
    assert_target_is_absent(target_file)


def test_failed_directory_sync_leaves_no_target(source_file, target_file, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(InvalidInput, match="cannot be written"):
        back_up_store(source_file, target_file)
    assert_target_is_absent(target_file)


def test_copy_that_differs_from_source_is_discarded(source_file, target, monkeypatch):
    statement = "INSERT INTO attachments VALUES (?1, ?2, ?3, ?4, substr(?5, 2))"
    monkeypatch.setitem(backup.INSERT_BY_TABLE, "attachments", statement)
    with pytest.raises(StratagemError, match="attachments differs"):
        back_up_store(source_file, target)
    assert_target_is_absent(target)


def test_corrupt_source_fails_backup(source_file, target):
    with Path(source_file).open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(50_000))
    with pytest.raises(StratagemError, match="corrupt"):
        back_up_store(source_file, target)
    assert_target_is_absent(target)


def test_null_row_in_source_is_reported_as_corruption(source_file, target):
    with closing(sqlite3.connect(source_file)) as connection:
        connection.executescript(
            """
            CREATE TABLE unconstrained AS SELECT * FROM entries;
            DROP TABLE entries;
            ALTER TABLE unconstrained RENAME TO entries;
            INSERT INTO entries DEFAULT VALUES;
            """
        )
    with pytest.raises(StratagemError, match="corrupt"):
        back_up_store(source_file, target)


def test_file_created_during_backup_is_not_replaced(source_file, target_file, monkeypatch):
    call_during_copy(monkeypatch, lambda: Path(target_file).write_text("other data"))
    with pytest.raises(InvalidInput, match="already exists"):
        back_up_store(source_file, target_file)
    assert Path(target_file).read_text() == "other data"


def test_stale_journal_beside_target_is_rejected(source_file, target_file):
    Path(f"{target_file}-wal").write_text("other data")
    with pytest.raises(InvalidInput, match="journal"):
        back_up_store(source_file, target_file)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_backup_is_one_private_file_in_wal_mode(source_file, target_file, monkeypatch, has_hard_links):
    def fail_link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", fail_link)
    back_up_store(source_file, target_file)
    path = Path(target_file)
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_mode & 0o777 == 0o600
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert_store_is_complete(path)
