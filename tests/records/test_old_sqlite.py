"""A SQLite that Prefect accepts, but that lacks syntax which we use."""

import sqlite3

import pytest

from cargo_prefect import InputError, Table
from cargo_prefect.batch.journal.database import Database
from cargo_prefect.records.sql.output import TableOutput


def test_a_journal_is_refused_before_its_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))

    with pytest.raises(InputError, match=r"needs SQLite 3\.35 or newer, and this Python has 3\.34\.1"):
        Database(tmp_path / "journal.db")
    assert list(tmp_path.iterdir()) == []


def test_a_table_is_refused_as_an_output(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))

    with pytest.raises(InputError, match=r"table needs SQLite 3\.33 or newer"):
        TableOutput(Table(f"sqlite:///{tmp_path}/crm.db", "leads", key="id"), source=[])
