"""Bulk runs from a table and back."""

import pytest

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.runner import run_batch
from cargo_prefect.records import Query, Table

pytestmark = pytest.mark.anyio

SCHEMA = {"type": "object", "properties": {"tier": {"enum": ["A", "B"]}}, "required": ["tier"]}


@pytest.fixture
def run(client, cargo_emulator, tmp_path):
    cargo_emulator.add_agent("Scorer")

    async def run(records, to, **options):
        options |= {"prompt": "Score {company}", "job": "scores", "journal": tmp_path / "journal.db"}
        return await run_batch(client, BatchRequest("Scorer", records, to=to, settle=0.5, **options))

    return run


async def test_a_second_night_pays_for_and_writes_only_a_new_row(run, db):
    db.run(
        "CREATE TABLE leads (id integer PRIMARY KEY, company text, cargo_answer text, cargo_status text)",
        "INSERT INTO leads (id, company) VALUES (1, 'Acme'), (2, 'Bolt')",
    )
    leads = Table(
        db.url, "leads", key="id", columns={name: name for name in ("cargo_answer", "cargo_status")}
    )
    first = await run(leads, leads)
    db.run("INSERT INTO leads (id, company) VALUES (3, 'Core')")
    second = await run(leads, leads)

    assert [(night.sent, night.written) for night in (first, second)] == [(2, 2), (1, 1)]
    assert db.run("SELECT count(cargo_answer), max(cargo_status) FROM leads") == [(3, "success")]


async def test_a_query_fills_a_new_table_and_a_bad_table_costs_nothing(run, sqlite, cargo_emulator):
    sqlite.run("CREATE TABLE leads (id integer, company text)", "INSERT INTO leads VALUES (1, 'Acme')")
    query = Query(sqlite.url, "SELECT * FROM leads")
    with pytest.raises(InputError, match="no column 'tier'"):
        await run(query, Table(sqlite.url, "leads", key="id", columns={"tier": "cargo_answer"}))
    assert cargo_emulator.ledger() == []

    await run(query, Table(sqlite.url, "scores", key="id"), output_schema=SCHEMA)
    assert sqlite.run('SELECT id, cargo_status, length("cargo_answer.tier") FROM scores') == [
        (1, "success", 1)
    ]
