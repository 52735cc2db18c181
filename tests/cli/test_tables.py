"""`cargo-prefect run` from a database and back."""

import contextlib
import sqlite3

import pytest
from click.testing import CliRunner

from cargo_prefect.cli import main
from cargo_prefect.emulator import default_answer

BACK = ["--to-table", "leads", "--key", "id", "--column", "note=cargo_answer"]


@pytest.fixture
def crm(cargo_emulator, tmp_path, monkeypatch):
    cargo_emulator.add_agent("Scorer")
    monkeypatch.setenv("CARGO_PREFECT_DATABASE", f"sqlite:///{tmp_path}/crm.db")
    with contextlib.closing(sqlite3.connect(tmp_path / "crm.db")) as crm:
        crm.executescript(
            "CREATE TABLE leads (id INTEGER, company TEXT, note TEXT);"
            "INSERT INTO leads VALUES (1, 'Acme', NULL)"
        )
        yield crm


def run(*options, prompt="Score {company}"):
    return CliRunner().invoke(
        main, ["run", "--agent", "Scorer", "--prompt", prompt, "--job", "notes", *options]
    )


def test_a_table_is_read_and_written_night_after_night(crm):
    assert "Wrote 1 rows of table leads" in run("--from-table", "leads", *BACK).output
    assert "Sent 0, reused 1, 0 credits. Wrote 0 rows" in run("--from-table", "leads", *BACK).output
    assert crm.execute("SELECT note FROM leads").fetchall() == [(default_answer("Score Acme"),)]


def test_rows_that_the_table_lacks_are_counted(crm):
    query = "SELECT id, company FROM leads UNION SELECT 2, 'Gone'"
    assert "The table lacks 1 of the rows." in run("--query", query, *BACK).output


@pytest.mark.parametrize(
    ("options", "prompt", "words"),
    [
        (["--from-table", "leads", *BACK], "Improve {company}: {Note}", "paid for on every run"),
        (["in.csv", "--from-table", "leads", *BACK], "{company}", "Give one of INPUT"),
        (["--from-table", "leads", *BACK[:-1], "note"], "{company}", "is written like"),
        (["--from-table", "leads", *BACK, "--budget", "b"], "{company}", "go together"),
    ],
    ids=["feedback", "two inputs", "column", "budget"],
)
def test_bad_options_spend_nothing(crm, cargo_emulator, options, prompt, words):
    ran = run(*options, prompt=prompt)

    assert (ran.exit_code, words in ran.output, cargo_emulator.ledger()) == (2, True, [])
