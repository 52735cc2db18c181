"""A journal that is put back in time, by a backup or by a standby, pays for nothing twice."""

import asyncio
import contextlib
import signal
import time

import pytest

from cargo_prefect.batch.journal import send_marks
from cargo_prefect.batch.journal.database import Database
from cargo_prefect.batch.journal.schema import JOB_TABLES, jobs, runs
from cargo_prefect.batch.options import Hooks
from cargo_prefect.emulator import Fault, Quirks
from tests.batch.helpers import UPLOAD, assert_answered_once
from tests.support import SPEND, companies, copy_journal, until

pytestmark = pytest.mark.anyio


def back_up(journal):
    """The rows of each of a journal's tables."""
    with contextlib.closing(Database(journal)) as database, database.transaction() as connection:
        connection.execute(jobs.select().with_for_update())
        return {table: connection.execute(table.select()).mappings().all() for table in (jobs, *JOB_TABLES)}


def restore(journal, backup):
    with contextlib.closing(Database(journal)) as database, database.transaction() as connection:
        for table, rows in backup.items():
            connection.execute(table.delete())
            if rows:
                connection.execute(table.insert(), list(map(dict, rows)))


def reboot(journal):
    for row in back_up(journal)[runs]:
        send_marks.remove(row["id"])


def has_waited(notices):
    return any("may still be working" in text for text in notices)


async def skip_the_wait(cargo, running, notices):
    """Once a run waits for another, or has ended without, let that one's lease end and its requests land."""
    await until(lambda: has_waited(notices) or running.done())
    cargo.advance(90)
    return await running


@pytest.fixture
def other_machines(monkeypatch, tmp_path):
    """No run sees another's mark."""
    monkeypatch.setattr(send_marks, "_FOLDER", tmp_path / "absent")


async def test_a_backup_that_is_restored_in_place_does_not_pay_again_for_the_rest(run, cargo, via, tmp_path):
    cargo.configure(latency=0.1)
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    running = asyncio.create_task(run(companies(40), via=via, journal=tmp_path / "a.db", concurrency=10))
    await until(lambda: len(cargo.ledger()) >= 5)
    copy_journal(tmp_path / "a.db", tmp_path / "backup.db")
    await running
    copy_journal(tmp_path / "backup.db", tmp_path / "a.db")

    assert_answered_once(await run(companies(40), via=via, journal=tmp_path / "a.db"), cargo, 40)


async def test_a_journal_that_is_put_back_in_time_under_a_live_run_costs_nothing(
    run, cargo, via, tmp_path, quick
):
    cargo.configure(latency=0.1)
    running = asyncio.create_task(run(companies(60), via=via, journal=tmp_path / "a.db", concurrency=10))
    await until(lambda: len(cargo.ledger()) >= 5)
    copy_journal(tmp_path / "a.db", tmp_path / "backup.db")
    await until(lambda: len(cargo.ledger()) >= 30)
    copy_journal(tmp_path / "backup.db", tmp_path / "a.db")

    assert_answered_once(await running, cargo, 60)


@pytest.mark.parametrize("ending", ["a kill", "a kill and a reboot", "Ctrl-C"])
async def test_a_backup_that_is_restored_at_once_waits_for_a_late_request(
    run, worker, cargo, via, journal, ending
):
    cargo.configure(latency=1)
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    first, count = (1, 2) if via == "chat" else (10, 15)
    cargo.inject(Fault("late", SPEND[via], skip=1, seconds=50))
    process = worker(count, "--via", via, "--journal", journal, "--concurrency", first, "--settle", 60)
    await until(lambda: len(cargo.ledger()) == first)
    backup = back_up(journal)
    cargo.configure(latency=0)
    await until(lambda: len(cargo.requests(SPEND[via])) == 2)
    process.send_signal(signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
    process.wait()
    restore(journal, backup)
    if "reboot" in ending:
        reboot(journal)
    notices = []
    running = run(companies(count), Hooks(notice=notices.append), via=via, journal=journal)
    result = await skip_the_wait(cargo, asyncio.create_task(running), notices)

    assert_answered_once(result, cargo, count)


@pytest.mark.parametrize("has_rebooted", [False, True])
async def test_after_a_kill_only_a_run_that_finds_no_mark_waits_for_the_lease(
    run, worker, cargo, journal, has_rebooted
):
    cargo.configure(latency=0.3)
    process = worker(12, "--journal", journal, "--concurrency", 2, "--settle", 60)
    await until(lambda: len(cargo.ledger()) >= 4)
    process.kill()
    process.wait()
    cargo.configure(latency=0)
    if has_rebooted:
        reboot(journal)
    notices = []
    running = run(companies(12), Hooks(notice=notices.append), journal=journal)
    result = await skip_the_wait(cargo, asyncio.create_task(running), notices)

    assert_answered_once(result, cargo, 12)
    assert has_waited(notices) == has_rebooted


async def test_a_journal_is_enough_after_a_reboot_even_if_cargo_hides_its_chats(run, worker, cargo, tmp_path):
    cargo.configure(latency=0.3, quirks=Quirks.from_env(renames_answered_chats=True))
    process = worker(12, "--concurrency", 2)
    await until(lambda: len(cargo.ledger()) >= 6)
    process.kill()
    process.wait()
    cargo.configure(latency=0)
    reboot(tmp_path / "a.db")

    assert_answered_once(await run(companies(12), journal=tmp_path / "a.db"), cargo, 12)


async def test_a_worker_on_another_machine_joins_a_live_run_at_once(run, cargo, postgres, other_machines):
    cargo.configure(latency=0.5)
    notices = []
    first = asyncio.create_task(run(companies(30), journal=postgres, concurrency=2))
    await until(cargo.ledger)
    second = await run(companies(30), Hooks(notice=notices.append), journal=postgres)

    assert_answered_once(await first, cargo, 30)
    assert (second.sent > 0, notices) == (True, [])


async def test_a_standby_that_lacks_one_workers_last_claim_does_not_give_it_to_another(
    run, worker, cargo, postgres, other_machines
):
    import psycopg

    def start_server(admin):
        """The test's server cannot be restarted, so this database gets a start time of its own."""
        admin.execute(
            "CREATE OR REPLACE FUNCTION public.pg_postmaster_start_time() RETURNS timestamptz "
            f"RETURN to_timestamp({time.time()})"
        )

    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {postgres.rsplit('/')[-1]} SET search_path = public, pg_catalog")
        start_server(admin)
        cargo.configure(latency=40)
        cargo.inject(Fault("late", SPEND["chat"], skip=1, seconds=50))
        notices = []
        other = run(companies(4), Hooks(notice=notices.append), journal=postgres, concurrency=1)
        other = asyncio.create_task(other)
        await until(lambda: cargo.requests(SPEND["chat"]))
        cargo.configure(latency=0)
        read_through = admin.execute("SELECT read_through FROM cargo_prefect_jobs").fetchone()
        process = worker(4, "--journal", postgres, "--settle", 60)  # The other has claimed three rows.
        await until(lambda: len(cargo.requests(SPEND["chat"])) == 2)
        process.kill()
        process.wait()
        with admin.transaction():
            admin.execute("UPDATE cargo_prefect_jobs SET read_through = %s", read_through)
            start_server(admin)
            lost = admin.execute("DELETE FROM cargo_prefect_attempts WHERE phase = 'sending' RETURNING id")
            admin.execute("DELETE FROM cargo_prefect_attempt_rows WHERE attempt = %s", lost.fetchone())
    result = await skip_the_wait(cargo, other, notices)

    assert_answered_once(result, cargo, 4)
