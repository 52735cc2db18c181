"""A job lives on Cargo: an empty disk, a copied journal or a long sleep pays for nothing twice."""

import asyncio
import contextlib
import gzip
import json
import signal
import sqlite3
import time

import pytest

from cargo_prefect.agents import AgentSpec, apply_agent
from cargo_prefect.api.errors import BatchError
from cargo_prefect.batch.jobs import forget_job, show_job
from cargo_prefect.batch.journal.worker import Worker
from cargo_prefect.batch.options import Hooks
from cargo_prefect.batch.recovery import checkpoints
from cargo_prefect.emulator import Answer, Fault, Quirks, default_answer
from tests import short_lease
from tests.batch.helpers import UPLOAD, assert_answered_once, interrupt
from tests.support import (
    SCHEMA,
    SPEND,
    billed,
    companies,
    copy_journal,
    once_each,
    prompts,
    until,
)

pytestmark = pytest.mark.anyio


async def test_a_fresh_worker_pays_and_asks_only_for_the_new_rows(run, cargo, via, tmp_path):
    await run(companies(600), via="server", journal=tmp_path / "monday.db")
    await run(companies(700), via=via, journal=tmp_path / "tuesday.db")
    cargo.clear_requests()
    result = await run(companies(705), via=via, journal=tmp_path / "wednesday.db")

    assert_answered_once(result, cargo, 705)
    assert (result.sent, result.reused) == (5, 700)
    assert len(cargo.requests()) < 60


async def test_a_proxys_page_in_place_of_a_checkpoint_is_fetched_again(run, cargo, tmp_path):
    await run(companies(5), journal=tmp_path / "a.db")
    cargo.inject(Fault("garbage", "GET content/objects/{path}", when="after"))
    cargo.clear_requests()

    assert_answered_once(await run(companies(5), journal=tmp_path / "b.db"), cargo, 5)
    assert cargo.requests("GET ai/messages/list") == []


async def test_a_journal_in_postgres_is_filled_from_checkpoints_too(run, cargo, postgres, tmp_path):
    cargo.configure(responder=lambda question: "nul \x00, é 🦉")
    first = await run(companies(5), journal=postgres)
    second = await run(companies(6), journal=tmp_path / "b.db")
    third = await run(companies(6), journal=postgres)

    assert list(first.rows()) == list(second.rows())[:5]
    assert (list(third.rows()), len(cargo.ledger())) == (list(second.rows()), 6)


@pytest.mark.parametrize("route", [UPLOAD, "GET content/objects"])
async def test_a_cargo_that_refuses_checkpoints_is_named_and_nothing_is_paid_twice(
    run, cargo, via, route, tmp_path
):
    cargo.inject(Fault("status", route, status=403, times=None))
    notices = []
    for night, count in enumerate((15, 30, 30)):
        cargo.advance(100)
        hooks = Hooks(notice=notices.append)
        result = await run(companies(count), hooks, via=via, journal=tmp_path / f"{night}.db")

    assert_answered_once(result, cargo, 30)
    assert sum("does not keep this job's checkpoints" in notice for notice in notices) == 3


@pytest.mark.parametrize("which", [0, 1, slice(None)], ids=["first", "second", "all"])
async def test_checkpoints_that_someone_deleted_cost_only_requests(run, client, cargo, via, tmp_path, which):
    for count in (10, 20):
        await run(companies(count), via=via, journal=tmp_path / "a.db")
    files = sorted(await client.find_files(), key=lambda file: file.path)
    for file in files[which] if isinstance(which, slice) else files[which : which + 1]:
        await client.delete_file(file.uuid)

    cargo.advance(100)

    for journal in ("b.db", "c.db", "a.db"):
        assert_answered_once(await run(companies(25), via=via, journal=tmp_path / journal), cargo, 25)
    assert (await show_job(client, "scores", journal=tmp_path / "b.db")).credits == pytest.approx(
        cargo.spent()
    )


async def test_checkpoints_stay_few_private_and_free_of_secrets_and_go_with_the_job(
    run, client, cargo, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "_MOST_INCREMENTS", 3)
    for count in range(1, 10):
        await run(companies(count), journal=tmp_path / f"{count % 2}.db")
        files = await client.find_files()
        assert 0 < len(files) <= 4
    for request in cargo.requests(UPLOAD):
        assert (request.query["mirrorToContext"], request.query.get("indexMode")) == ("false", None)
    for file in files:
        content = gzip.decompress(await client.read_file(file.uuid)).decode()
        assert (cargo.token in content, "Company 1" in content) == (False, False)
    assert (await run(companies(9), journal=tmp_path / "fresh.db")).sent == 0
    await forget_job(client, "scores", journal=tmp_path / "elsewhere.db")

    assert await client.find_files() == []
    assert (await run(companies(3), journal=tmp_path / "1.db")).sent == 3


async def test_a_large_checkpoint_goes_in_parts(run, client, cargo, tmp_path, monkeypatch):
    monkeypatch.setattr("cargo_prefect.batch.journal.exchange._SLICE", 7)
    monkeypatch.setattr(checkpoints, "_ROWS_PER_FILE", 20)
    options = {"prompt": lambda row: f"Score {row['Company']}"}
    await run(companies(50), journal=tmp_path / "a.db", **options)
    cargo.clear_requests()
    result = await run(companies(50), journal=tmp_path / "b.db", **options)

    assert_answered_once(result, cargo, 50)
    assert (cargo.writes(), cargo.requests("GET ai/messages/list")) == ([], [])
    assert len(await client.find_files()) > 4


@pytest.mark.parametrize("checkpointed", [True, False])
async def test_a_fresh_worker_takes_over_from_a_killed_one_and_keeps_its_cap(
    run, worker, cargo, via, tmp_path, checkpointed
):
    cargo.configure(latency=0.3, credits_per_answer=0.99 if via == "server" else 1)
    if not checkpointed:
        cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    process = worker(100, "--via", via, "--concurrency", 10)
    await until(lambda: len(cargo.ledger()) >= 45)
    process.kill()
    killed_at, sends = time.monotonic(), len(cargo.requests(SPEND[via]))
    cargo.configure(latency=0)
    running = asyncio.create_task(run(companies(100), via=via, journal=tmp_path / "b.db", max_job_credits=90))
    await until(lambda: len(cargo.requests(SPEND[via])) > sends + 10 * (via == "chat"))

    assert time.monotonic() - killed_at < short_lease.LEASE_SECONDS + 0.5 + 8
    with pytest.raises(BatchError, match="spending cap"):
        await running
    assert cargo.spent() == pytest.approx(90)
    assert_answered_once(await run(companies(100), via=via, journal=tmp_path / "c.db"), cargo, 100)


async def test_a_killed_runs_failures_count_on_the_worker_that_reads_them_back(run, worker, cargo, tmp_path):
    def answer(question):
        return Answer(error="Bad") if question.prompt.endswith((" 0", " 1")) else Answer(latency=600)

    cargo.configure(responder=answer)
    process = worker(4)
    await until(lambda: len(cargo.ledger()) == 4 and len(cargo.requests(UPLOAD)) > 1)
    process.kill()
    cargo.advance(601)
    for journal in ("b.db", "c.db"):  # The flow run, and its retry.
        with pytest.raises(BatchError, match="2 of the 4 rows"):
            await run(companies(4), Hooks("tuesday"), journal=tmp_path / journal)

    assert (await run(companies(4), Hooks("wednesday"), journal=tmp_path / "d.db")).failed == 2
    assert len(cargo.ledger()) == 4


@pytest.mark.parametrize("other", ["a.db", "b.db"])
async def test_a_run_that_wakes_after_another_has_finished_the_job_sends_nothing(
    run, worker, cargo, via, tmp_path, other
):
    process = worker(60, "--via", via, "--concurrency", 10)
    cargo.inject(Fault("status", SPEND[via], status=429, skip=2, times=None, retry_after=1))
    await until(lambda: any(request.status == 429 for request in cargo.requests()))
    # Not in the middle of a transaction, or SQLite's lock would freeze with it.
    with contextlib.closing(sqlite3.connect(tmp_path / "a.db", timeout=30)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        process.send_signal(signal.SIGSTOP)
    cargo.clear_faults()
    assert_answered_once(await run(companies(60), via=via, journal=tmp_path / other), cargo, 60)
    process.send_signal(signal.SIGCONT)
    output, _ = await asyncio.to_thread(process.communicate)

    assert (process.returncode, billed(cargo)) == (0, once_each(prompts(60))), output
    rows = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    assert [row["cargo_answer"] for row in rows] == [default_answer(text) for text in prompts(60)]


@pytest.mark.parametrize("journal", ["another", "a copy"])
async def test_a_live_run_that_is_silent_on_cargo_is_not_taken_for_dead(
    run, client, cargo, via, tmp_path, quick, journal
):
    client.patience = 0
    slow = short_lease.LEASE_SECONDS + 2
    cargo.configure(responder=lambda question: Answer(latency=slow * question.prompt.endswith(" 0")))
    first = asyncio.create_task(run(companies(12), via=via, journal=tmp_path / "a.db", concurrency=1))
    await until(cargo.ledger)
    if journal == "a copy":
        copy_journal(tmp_path / "a.db", tmp_path / "b.db")
    second = await run(companies(12), via=via, journal=tmp_path / "b.db")

    assert ((await first).sent, second.sent) == (12, 0)
    assert_answered_once(second, cargo, 12)


@pytest.mark.parametrize("defect", ["renames_answered_chats", "list_omits_last_message"])
async def test_a_cargo_that_hides_answered_chats_costs_nothing_after_a_run_that_ended(
    run, cargo, tmp_path, defect
):
    cargo.configure(quirks=Quirks.from_env(**{defect: True}))
    notices = []
    await run(companies(60), Hooks(notice=notices.append), journal=tmp_path / "a.db")

    assert_answered_once(await run(companies(61), journal=tmp_path / "b.db"), cargo, 61)
    assert any("could pay twice" in notice for notice in notices)


async def test_a_cargo_that_hides_answered_chats_stops_the_worker_after_a_killed_one(
    run, stopped, worker, cargo, tmp_path
):
    cargo.configure(quirks=Quirks.from_env(renames_answered_chats=True), latency=0.2)
    process = worker(200, "--concurrency", 4)
    await until(lambda: len(cargo.ledger()) >= 20)
    process.kill()
    cargo.advance(100)
    paid = len(cargo.ledger())
    await stopped(companies(200), "hides the chats", journal=tmp_path / "b.db")
    assert len(cargo.ledger()) <= paid + 4

    cargo.configure(latency=0)
    assert_answered_once(await run(companies(200), journal=tmp_path / "a.db"), cargo, 200)


async def test_a_cargo_that_hides_chats_and_refuses_checkpoints_stops_the_run(stopped, cargo):
    cargo.configure(quirks=Quirks.from_env(renames_answered_chats=True))
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    result = await stopped(companies(500), "renames", concurrency=8)

    assert result.counts["success"] == len(cargo.ledger()) < 50


async def test_two_workers_whose_polls_are_refused_both_end(run, cargo, journal):
    cargo.configure(latency=0.3)
    cargo.inject(Fault("status", "GET ai/messages/{uuid}", status=400, times=None))
    runs = (run(companies(12), journal=journal, concurrency=2, output_schema=SCHEMA) for _ in "ab")
    errors = await asyncio.wait_for(asyncio.gather(*runs, return_exceptions=True), 30)
    assert [type(error) for error in errors] == [BatchError] * 2
    cargo.clear_faults()

    assert (await run(companies(12), journal=journal, output_schema=SCHEMA)).counts["success"] == 12
    assert billed(cargo) == once_each(prompts(12))


async def test_a_run_that_has_yet_to_take_its_lease_is_not_written_off(run, client, cargo, tmp_path, quick):
    cargo.configure(latency=600)
    first = asyncio.create_task(run(companies(10), via="server", journal=tmp_path / "a.db"))
    await until(lambda: len(cargo.ledger()) == 10)
    await interrupt(first)
    cargo.configure(latency=0.2)
    collecting = asyncio.create_task(
        run(companies(30), via="server", journal=tmp_path / "a.db", concurrency=10)
    )
    await asyncio.sleep(0.5)
    copy_journal(tmp_path / "a.db", tmp_path / "b.db")
    await show_job(client, "scores", journal=tmp_path / "b.db")
    cargo.advance(601)
    await until(lambda: len(cargo.ledger()) > 10)

    assert_answered_once(await run(companies(30), via="server", journal=tmp_path / "b.db"), cargo, 30)
    await collecting


async def test_a_journal_copied_between_a_batchs_claim_and_its_submission_does_not_send_it_again(
    run, cargo, tmp_path, monkeypatch
):
    def claim_and_copy(worker, *arguments):
        claim = claim_alone(worker, *arguments)
        if claim.attempts and cargo.ledger():
            cargo.configure(latency=600)
            copy_journal(tmp_path / "a.db", tmp_path / "b.db")
        return claim

    claim_alone = Worker.claim
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "claim", claim_and_copy)
        first = asyncio.create_task(run(companies(40), via="server", journal=tmp_path / "a.db"))
        await until(lambda: len(cargo.ledger()) == 40)
        await interrupt(first)
    cargo.advance(601)

    assert_answered_once(await run(companies(40), via="server", journal=tmp_path / "b.db"), cargo, 40)


async def test_a_run_that_has_ended_is_given_time_for_its_work_to_be_listed(run, cargo, via, tmp_path):
    cargo.configure(quirks=Quirks.from_env(chat_listing_lag=0.7, batch_listing_lag=0.7))
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    for count, journal in ((60, "a.db"), (61, "b.db")):
        result = await run(companies(count), via=via, journal=tmp_path / journal, settle=1, concurrency=16)

    assert_answered_once(result, cargo, 61)


async def test_a_job_whose_chats_cargo_hid_last_night_is_not_resumed_blindly_after_an_early_stop(
    run, stopped, cargo, tmp_path
):
    cargo.configure(quirks=Quirks.from_env(renames_answered_chats=True))
    await run(companies(2), journal=tmp_path / "a.db")
    cargo.configure(latency=600)
    second = asyncio.create_task(run(companies(6), journal=tmp_path / "b.db"))
    await until(lambda: len(cargo.ledger()) == 6)
    await interrupt(second)
    cargo.advance(601)
    await stopped(companies(6), "hides the chats", journal=tmp_path / "c.db")

    assert len(cargo.ledger()) == 6


async def test_an_interrupted_runs_failures_count_on_a_fresh_worker(run, stopped, cargo, via, tmp_path):
    cargo.configure(
        responder=lambda q: Answer(error="Bad") if q.prompt.endswith(" 0") else Answer(latency=600)
    )
    first = asyncio.create_task(run(companies(3), via=via, journal=tmp_path / "a.db"))
    await until(lambda: len(cargo.ledger()) == 3)
    await interrupt(first)
    cargo.advance(601)

    await stopped(companies(3), "1 of the 3 rows", via=via, journal=tmp_path / "b.db")


async def test_half_a_checkpoint_books_nothing_twice(run, client, cargo, via, tmp_path, monkeypatch):
    monkeypatch.setattr("cargo_prefect.batch.journal.exchange._SLICE", 5)
    monkeypatch.setattr(checkpoints, "_ROWS_PER_FILE", 5)
    cargo.inject(Fault("status", UPLOAD, status=403, skip=3, times=None))
    await run(companies(30), via=via, journal=tmp_path / "a.db")
    cargo.clear_faults()
    cargo.advance(100)

    assert_answered_once(await run(companies(30), via=via, journal=tmp_path / "b.db"), cargo, 30)
    assert (await show_job(client, "scores", journal=tmp_path / "b.db")).credits == pytest.approx(
        cargo.spent()
    )


@pytest.mark.parametrize("journal_is", ["kept", "lost"])
async def test_a_batch_that_repeats_an_answer_at_once_is_still_counted(run, cargo, tmp_path, journal_is):
    options = {"via": "server", "journal": tmp_path / "a.db"}
    await run(companies(5), **options)
    cargo.configure(latency=30)
    refresh = asyncio.create_task(run(companies(5), max_age=0.001, **options))
    await until(lambda: len(cargo.requests(SPEND["server"])) == 2)
    await interrupt(refresh)
    cargo.advance(31)
    options["journal"] = tmp_path / ("a.db" if journal_is == "kept" else "b.db")
    result = await run(companies(5), **options)

    assert len(cargo.ledger()) == 10
    assert result.job_credits == pytest.approx(cargo.spent())


async def test_records_that_another_worker_collected_and_retried_are_not_counted_again(
    run, cargo, via, tmp_path
):
    cargo.configure(responder=lambda question: Answer(error="Down", latency=30, credits=1))
    running = asyncio.create_task(run(companies(3), via=via, journal=tmp_path / "a.db"))
    await until(lambda: len(cargo.ledger()) == 3)
    await interrupt(running)
    cargo.advance(1000)
    cargo.configure(responder=lambda question: Answer(text="ok", credits=1))
    await run(companies(3), via=via, journal=tmp_path / "b.db", retry_failed=True)
    result = await run(companies(3), via=via, journal=tmp_path / "a.db")

    assert (result.counts["success"], result.credits) == (3, 0)
    assert result.job_credits == pytest.approx(cargo.spent())


async def test_a_killed_run_does_not_stop_an_edit_of_the_agents_own_schema(
    run, worker, client, cargo, tmp_path
):
    await apply_agent(client, AgentSpec(name="Scorer", output_schema=SCHEMA))
    await run(companies(3), journal=tmp_path / "first.db")
    cargo.configure(latency=0.3)
    cargo.inject(Fault("status", UPLOAD, status=503, times=None))
    process = worker(20, "--concurrency", 2)
    await until(lambda: len(cargo.ledger()) >= 5)
    process.kill()
    cargo.clear_faults()
    cargo.configure(latency=0)
    cargo.advance(100)
    wider = SCHEMA | {"properties": SCHEMA["properties"] | {"remark": {"type": "string"}}}
    await apply_agent(client, AgentSpec(name="Scorer", output_schema=wider))
    for limit in (2, None):
        await run(companies(20), journal=tmp_path / "b.db", on_agent_change="reuse", limit=limit)

    assert billed(cargo) == once_each(prompts(20))


async def test_a_run_of_a_function_is_in_a_checkpoint_from_its_start(run, stopped, cargo, tmp_path):
    def prompt(row):
        return f"Score {row['Company']}"

    cargo.configure(credits_per_answer=1)
    await stopped(companies(9), prompt=prompt, max_credits=3, journal=tmp_path / "a.db")
    cargo.configure(latency=30)
    cargo.clear_requests()
    resumed = asyncio.create_task(run(companies(9), prompt=prompt, journal=tmp_path / "b.db"))
    await until(
        lambda: UPLOAD in cargo.writes() and cargo.requests(SPEND["chat"]),
        20,
    )
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    await interrupt(resumed)
    cargo.clear_faults()
    cargo.configure(latency=0)
    cargo.advance(100)
    options = {"on_prompt_change": "reuse", "journal": tmp_path / "c.db"}
    await run(companies(9), prompt=lambda row: f"Rate {row['Company']}", **options)

    assert len(cargo.ledger()) == 9
