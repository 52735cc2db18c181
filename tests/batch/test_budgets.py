"""One cap for several jobs, runs and machines."""

import asyncio

import pytest
from click.testing import CliRunner

from cargo_prefect import BatchError, Budget, InputError
from cargo_prefect.batch.budget_files import BudgetFiles, Entry
from cargo_prefect.batch.jobs import forget_job
from cargo_prefect.cli import main
from cargo_prefect.emulator import Answer, Fault
from tests.batch.helpers import UPLOAD, interrupt
from tests.support import billed, companies, until

pytestmark = pytest.mark.anyio

BUDGET = Budget("january", credits=30)


@pytest.fixture(autouse=True)
def _one_credit_each(cargo):
    cargo.configure(credits_per_answer=1)


@pytest.fixture
def spend(run, tmp_path):
    """Runs a job on an empty disk. Gives its result, also if it stops."""
    disks = (tmp_path / f"disk{number}.db" for number in range(100))

    async def spend(job, rows, **options):
        try:
            usual = {"prompt": job + " {Company}", "job": job, "budget": BUDGET, "journal": next(disks)}
            return await run(companies(rows), **usual | options)
        except BatchError as error:
            spend.message = str(error)
            return error.result

    return spend


async def describe(client):
    return await BudgetFiles(client, BUDGET.name).describe()


async def test_jobs_and_nights_share_it_until_it_is_raised(spend, client, cargo, via):
    assert (await spend("a", 20, via=via)).stopped is None
    for _ in range(2):
        assert (await spend("b", 20, via=via)).stopped == "cap"
        assert "Budget 'january' has too little left of its 30 credits" in spend.message
        assert 28.9 < cargo.spent() <= 30
    assert (await spend("a", 20, via=via)).stopped is None, "it needs nothing"
    assert (await spend("b", 20, via=via, budget=Budget("january", credits=41))).stopped is None

    info = await describe(client)
    assert (info.credits, info.spent, info.held) == (41, pytest.approx(cargo.spent()), 0)
    assert info.jobs == pytest.approx({"a": cargo.spent() / 2, "b": cargo.spent() / 2})
    assert set(billed(cargo).values()) == {1}


@pytest.mark.parametrize(("rows", "stops"), [(30, True), (9, False)], ids=["too little", "just enough"])
async def test_jobs_at_once_use_all_of_it_and_no_more(spend, cargo, via, rows, stops):
    for job in "abc":  # So that each has a price.
        await spend(job, 1, via=via)
    cargo.configure(latency=0.03, latency_sigma=0.5)
    results = await asyncio.gather(*(spend(job, rows, via=via) for job in "abc"))

    assert {result.stopped for result in results} == {"cap" if stops else None}
    assert len(cargo.ledger()) == (27 if not stops else 30 if via == "chat" else 29)


async def test_workers_of_one_job_share_it(spend, cargo, journal):
    cargo.configure(latency=0.03)
    await asyncio.gather(*(spend("a", 60, journal=journal, concurrency=4) for _ in range(3)))

    assert cargo.spent() == len(billed(cargo)) == 30


async def test_a_killed_run_counts_in_full_and_its_hold_returns_when_its_job_runs(
    spend, worker, client, cargo, via
):
    cargo.configure(latency=0.1)
    process = worker(25, "--via", via, "--budget", "january", "--budget-credits", 30)
    await until(lambda: len(cargo.ledger()) >= 5)
    process.kill()
    process.wait()
    cargo.advance(200)

    assert (await spend("other", 40, via=via)).stopped == "cap"
    assert "held for what job 'scores' left open" in spend.message
    assert cargo.spent() <= 30
    await spend("scores", 25, via=via, prompt="Score {Company}")
    await spend("other", 40, via=via)

    assert 28.9 < cargo.spent() <= 30
    assert ((info := await describe(client)).spent, info.held) == (pytest.approx(cargo.spent()), 0)
    assert set(billed(cargo).values()) == {1}


async def test_an_interrupted_run_holds_what_it_left_open(spend, client, cargo):
    await spend("a", 2)
    cargo.configure(latency=300)
    running = asyncio.create_task(spend("a", 9))
    await until(lambda: len(cargo.ledger()) > 2)
    await interrupt(running)
    info = await describe(client)
    assert info.spent + info.held == len(cargo.ledger())

    cargo.configure(latency=0)
    cargo.advance(400)
    await spend("a", 9)
    assert ((info := await describe(client)).spent, info.held) == (9, 0)


async def test_lost_replies_about_its_files_lose_no_spending(spend, client, cargo):
    for route in (UPLOAD, "DELETE content/objects/{path}", "GET content/objects"):
        cargo.inject(Fault("drop", route, when="after", times=None, rate=0.2))
    await spend("a", 20)
    await spend("b", 20)

    assert cargo.spent() == (await describe(client)).spent == 30


async def test_nothing_is_spent_if_it_cannot_be_kept(spend, cargo):
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))

    assert (await spend("a", 5)).stopped == "error"
    assert "A budget is kept in files on Cargo" in spend.message
    assert not cargo.ledger()


async def test_jobs_shows_and_resets_it_and_forgetting_gives_nothing_back(spend, client, cargo):
    async def command(*arguments):
        return await asyncio.to_thread(CliRunner().invoke, main, ["jobs", "budget", *arguments])

    await spend("a", 30)
    await forget_job(client, "a")
    assert (await spend("b", 1)).stopped == "cap"
    assert (await command("january")).output.split() == [
        "Budget",
        "'january':",
        "30",
        "of",
        "30",
        "credits",
        "are",
        "spent.",
        "30",
        "a",
    ]
    assert (await command("january", "--reset")).exit_code == 1
    assert (await command("jan")).exit_code == 2
    assert (await command("january", "--reset", "--yes")).exit_code == 0

    cargo.configure(latency=300)
    running = asyncio.create_task(spend("b", 1))
    await until(lambda: len(cargo.ledger()) == 31)
    with pytest.raises(InputError, match="A run is spending"):
        await BudgetFiles(client, "january").reset()
    await interrupt(running)


async def test_its_files_keep_their_names(spend, client):
    assert Entry("job", "run", 7, 0.5, 2, "live").file_name == "job-run-7-500000000-2000000000-live.json"
    await spend("a", 3)
    (file,) = await client.find_files("cargo-prefect/budgets/")
    assert file.name.endswith("-3000000000-3000000000-final.json")
    assert not file.is_searchable


async def test_forgetting_a_job_ends_its_hold(spend, client, cargo):
    await spend("a", 2)
    cargo.configure(latency=300)
    running = asyncio.create_task(spend("a", 9))
    await until(lambda: len(cargo.ledger()) > 2)
    await interrupt(running)
    cargo.advance(400)
    await forget_job(client, "a")

    assert ((info := await describe(client)).spent, info.held) == (cargo.spent(), 0)


async def test_a_restart_at_once_after_a_kill_gets_the_hold_back(spend, worker, client, cargo, tmp_path):
    cargo.configure(latency=0.3)
    process = worker(28, "--budget", "january", "--budget-credits", 30)
    await until(lambda: len(cargo.ledger()) >= 5)
    process.kill()
    result = await spend("scores", 28, prompt="Score {Company}", journal=tmp_path / "a.db")

    assert (result.stopped, cargo.spent()) == (None, 28)
    assert ((info := await describe(client)).spent, info.held) == (28, 0)


async def test_a_dear_record_is_remembered_by_later_runs(spend, cargo):
    prices = iter([1, 1, 1, 1, 20])
    cargo.configure(responder=lambda question: Answer(credits=next(prices, 20)))
    await spend("a", 5)
    cargo.advance(5)

    assert (await spend("a", 9)).stopped == "cap"
    assert cargo.spent() == 24


async def test_new_jobs_learn_their_prices_one_at_a_time(spend, cargo):
    cargo.configure(latency=0.1)
    await asyncio.gather(*(spend(job, 3, budget=Budget("tiny", credits=0.1)) for job in "abcd"))

    assert cargo.spent() == 1
