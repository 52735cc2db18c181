"""Chains, `where` and corrections on a table that people edit too."""

import asyncio
import contextlib
import sqlite3
from typing import Literal

import pytest
from pydantic import BaseModel

from cargo_prefect.api.errors import BatchError, InputError
from cargo_prefect.emulator import Answer
from cargo_prefect.records import Table
from tests.support import billed, companies, once_each, prompts, until

pytestmark = pytest.mark.anyio


class Fit(BaseModel):
    tier: Literal["A", "B", "C"]
    reason: str


FIT = {"output_schema": Fit, "column_prefix": "fit_"}
OPENER = {"job": "opener", "prompt": "Write to {Company}"}
CORRECTION = {"Company": "Company 1", "tier": "C"}


@pytest.fixture
def sql(tmp_path, cargo):
    """Runs a statement on a database of three leads. The agent gives each tier A, or B if asked again."""

    def answer(question):
        tier = "B" if question.prompt.startswith("Again") else "A"
        return {"tier": tier, "reason": "Large"} if question.schema else "Hello"

    cargo.configure(responder=answer, credits_per_answer=1)
    with contextlib.closing(sqlite3.connect(tmp_path / "crm.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE leads (id INTEGER PRIMARY KEY, Company TEXT, tier TEXT, opener TEXT)")
        database.executemany("INSERT INTO leads (Company) VALUES (:Company)", companies(3))
        yield lambda statement: [row[0] for row in database.execute(statement)]


@pytest.fixture
def leads(tmp_path, sql):
    return lambda **columns: Table(f"sqlite:///{tmp_path}/crm.db", "leads", key="id", columns=columns or None)


async def test_an_edit_made_during_a_run_is_not_undone_by_an_old_answer(run, cargo, sql, leads):
    table = leads(tier="fit_answer.tier")
    await run(table, to=table, **FIT)
    sql("INSERT INTO leads (Company) VALUES ('New')")
    cargo.configure(latency=600)
    running = asyncio.ensure_future(run(table, to=table, **FIT))
    await until(lambda: len(cargo.ledger()) == 4)
    sql("UPDATE leads SET tier = 'C' WHERE id = 2")
    cargo.advance(600)
    await running

    assert sql("SELECT tier FROM leads") == ["A", "C", "A", "A"]


async def test_the_later_of_two_steps_that_write_one_column_stands_every_night(run, sql, leads):
    for _night in range(2):
        first = await run(leads(), to=leads(tier="fit_answer.tier"), **FIT)
        await run(
            first,
            job="again",
            prompt="Again {Company}",
            output_schema=Fit,
            to=leads(tier="cargo_answer.tier"),
        )
        assert sql("SELECT tier FROM leads") == ["B"] * 3


async def test_a_row_that_is_half_done_is_not_skipped_by_the_next_run(run, cargo, sql, leads):
    table = leads(tier="fit_answer.tier", opener="cargo_answer")

    async def night(**options):
        fit = await run(table, where=lambda row: row["tier"] is None, **FIT)
        await run(fit, to=table, **OPENER, **options)

    with pytest.raises(BatchError, match="spending cap"):
        await night(max_credits=1)
    await night()

    assert (sql("SELECT tier || opener FROM leads"), cargo.spent()) == (["AHello"] * 3, 6)


async def test_a_later_steps_output_cannot_be_an_earlier_steps_corrections(run, leads):
    table = leads(tier="fit_answer.tier")
    fit = await run(table, corrections=table, **FIT)
    with pytest.raises(InputError, match="`corrections` is the output"):
        await run(fit, to=table, **OPENER)


async def test_a_correction_of_a_skipped_row_is_reported(run, leads):
    result = await run(leads(), where=lambda row: row["id"] != 2, corrections=[CORRECTION], **FIT)

    assert (result.corrected, len(result.unmatched_corrections)) == (0, 1)


async def test_corrections_can_come_and_go_on_a_created_table(run, sql, tmp_path):
    results = Table(f"sqlite:///{tmp_path}/crm.db", "results", key="Company")
    for corrections, marks in ((None, [0, 0, 0]), ([CORRECTION], [0, 1, 0]), (None, [0, 0, 0])):
        await run(companies(3), to=results, corrections=corrections, **FIT)
        assert sql("SELECT fit_corrected FROM results ORDER BY Company") == marks


async def test_an_invalid_answer_that_a_correction_mends_stands(run, cargo):
    cargo.configure(responder=lambda question: {"tier": "Z", "reason": "Large"})
    job = {"corrections": [CORRECTION], "max_failure_rate": 1, **FIT}
    for _night in range(2):
        await run(companies(1, start=1), retry_failed=True, **job)
    assert billed(cargo) == once_each(prompts(1, start=1))
    cargo.configure(responder=lambda question: Answer(error="Down."))
    result = await run(companies(1, start=1), max_age=0, **job)

    assert ([row["fit_answer"] for row in result.rows()], result.stale) == (
        [{"tier": "C", "reason": "Large"}],
        1,
    )


async def test_a_chain_over_an_empty_list_has_nothing_to_write(run, leads):
    result = await run(await run([], **FIT), to=leads(opener="cargo_answer"), **OPENER)

    assert (result.total, result.written) == (0, None)
