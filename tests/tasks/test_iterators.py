"""A caller's iterator is read on the caller's thread."""

import asyncio
import contextlib
import sqlite3

import pytest
from prefect import flow

from cargo_prefect import tasks
from cargo_prefect.tasks import aio

pytestmark = pytest.mark.usefixtures("prefect_server")
JOB = {"prompt": "Score {Company}", "job": "scores"}


@pytest.fixture
def cursor():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        yield database.execute("select 'Ash' as Company union all select 'Elm' union all select 'Oak'")


def test_a_generator_over_a_sqlite_cursor_is_read_no_further_than_the_limit(cargo, cursor):
    score = flow(lambda: tasks.run_batch(cargo, "Scorer", (dict(row) for row in cursor), limit=2, **JOB))
    assert score().counts["success"] == 2
    assert [row["Company"] for row in cursor] == ["Oak"]


def test_an_async_flow_may_pass_a_cursor(cargo, cursor):
    @flow
    async def score():
        return await aio.run_batch(cargo, "Scorer", cursor, **JOB)

    assert asyncio.run(score()).counts["success"] == 3


def test_an_error_in_a_generator_reaches_the_caller_before_any_spending(cargo, cargo_emulator):
    def records():
        yield {"Company": "Ash"}
        raise KeyError("ours")

    with pytest.raises(KeyError, match="ours"):
        flow(lambda: tasks.run_batch(cargo, "Scorer", records(), **JOB))()
    assert not cargo_emulator.ledger()
