"""A journal that is put back in time, by a backup or by a standby, pays for nothing twice."""

import asyncio
import contextlib
import signal
import time

import pytest

from cargo_prefect.batch.attempt import RunIdentity
from cargo_prefect.batch.intake import read_input
from cargo_prefect.batch.journal import send_marks
from cargo_prefect.batch.journal.database import Database
from cargo_prefect.batch.journal.exchange import Exchange
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.journal.schema import JOB_TABLES, jobs, runs
from cargo_prefect.batch.journal.worker import Worker
from cargo_prefect.batch.options import Hooks
from cargo_prefect.emulator import Fault, Quirks
from tests.batch.helpers import UPLOAD, assert_answered_once, interrupt
from tests.support import SPEND, companies, copy_journal, until, wait_until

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


def kill(process):
    process.kill()
    process.wait()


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
    kill(process)
    cargo.configure(latency=0)
    if has_rebooted:
        reboot(journal)
    notices = []
    running = run(companies(12), Hooks(notice=notices.append), journal=journal)
    result = await skip_the_wait(cargo, asyncio.create_task(running), notices)

    assert_answered_once(result, cargo, 12)
    assert has_waited(notices) == has_rebooted


@pytest.mark.parametrize("has_rebooted", [False, True])
async def test_a_restored_journal_stops_if_cargo_hides_chats(stopped, worker, cargo, tmp_path, has_rebooted):
    journal = tmp_path / "a.db"
    cargo.configure(latency=0.3, quirks=Quirks.from_env(renames_answered_chats=True))
    process = worker(60, "--concurrency", 2)
    await until(lambda: len(cargo.ledger()) >= 6)
    backup, paid = back_up(journal), len(cargo.ledger())
    await until(lambda: len(cargo.ledger()) >= paid + 6)
    kill(process)
    cargo.advance(100)
    restore(journal, backup)
    if has_rebooted:
        reboot(journal)

    assert (await stopped(companies(60), "Cargo hides the chats", journal=journal)).sent == 0


async def test_a_restored_journal_waits_for_a_batch_that_does_not_show_whose_it_is(
    run, worker, cargo, tmp_path
):
    journal = tmp_path / "a.db"
    cargo.configure(latency=1, quirks=Quirks.from_env(export_drops_extra_columns=True))
    cargo.inject(Fault("slow", SPEND["server"], when="after", skip=1, seconds=5))
    process = worker(15, "--via", "server", "--concurrency", 10)
    await until(lambda: len(cargo.ledger()) == 10)
    backup = back_up(journal)
    cargo.configure(latency=150)
    await until(lambda: len(cargo.ledger()) == 15)
    kill(process)
    cargo.configure(latency=0)
    restore(journal, backup)
    reboot(journal)
    cargo.advance(60)
    running = asyncio.create_task(run(companies(15), via="server", journal=journal))
    await asyncio.wait([running], timeout=4)
    cargo.advance(100)

    assert_answered_once(await running, cargo, 15)


@pytest.mark.parametrize("machines", ["one machine", "two machines"])
async def test_a_restore_while_a_run_reads_its_input_is_noticed(
    run, worker, cargo, tmp_path, monkeypatch, request, machines
):
    def read_slowly(*arguments):
        backup, paid = back_up(journal), len(cargo.ledger())
        wait_until(lambda: len(cargo.ledger()) >= paid + 4)
        kill(process)
        restore(journal, backup)
        cargo.configure(latency=0)
        return read_input(*arguments)

    if machines == "two machines":
        request.getfixturevalue("other_machines")
    monkeypatch.setattr("cargo_prefect.batch.session.read_input", read_slowly)
    cargo.configure(latency=0.3)
    cargo.inject(Fault("status", UPLOAD, status=403, times=None))
    journal, process = tmp_path / "a.db", worker(40, "--concurrency", 2)
    await until(cargo.ledger)

    assert_answered_once(await run(companies(40), journal=journal), cargo, 40)


async def test_a_worker_on_another_machine_joins_a_live_run_at_once(run, cargo, postgres, other_machines):
    cargo.configure(latency=0.5)
    notices = []
    first = asyncio.create_task(run(companies(30), journal=postgres, concurrency=2))
    await until(cargo.ledger)
    second = await run(companies(30), Hooks(notice=notices.append), journal=postgres)

    assert_answered_once(await first, cargo, 30)
    assert (second.sent > 0, notices) == (True, [])


@pytest.fixture
def restart(postgres):
    """The test's server cannot be restarted, so this gives its database a start time of its own."""
    import psycopg

    def restart(*lost_commits):
        with psycopg.connect(postgres) as admin:
            admin.execute(f"ALTER DATABASE {postgres.rsplit('/')[-1]} SET search_path = public, pg_catalog")
            for statement in lost_commits:
                admin.execute(statement)
            admin.execute(
                "CREATE OR REPLACE FUNCTION public.pg_postmaster_start_time() RETURNS timestamptz "
                f"RETURN to_timestamp({time.time()})"
            )

    restart()
    return restart


async def test_a_standby_that_lacks_one_workers_last_claim_does_not_give_it_to_another(
    run, worker, cargo, via, postgres, other_machines, restart
):
    count = 4 if via == "chat" else 2  # The first run has claimed all but the last.
    options = {"via": via, "journal": postgres, "concurrency": 1}
    cargo.configure(latency=40)
    cargo.inject(Fault("late", SPEND[via], skip=1, seconds=50))
    notices = []
    other = asyncio.create_task(run(companies(count), Hooks(notice=notices.append), **options))
    await until(lambda: cargo.requests(SPEND[via]))
    cargo.configure(latency=0)
    read_through = back_up(postgres)[jobs][0]["read_through"]
    process = worker(count, "--via", via, "--journal", postgres, "--settle", 60)
    await until(lambda: len(cargo.requests(SPEND[via])) == 2)
    kill(process)
    is_lost = "IN (SELECT id FROM cargo_prefect_attempts WHERE phase = 'sending')"
    restart(
        f"UPDATE cargo_prefect_jobs SET read_through = {read_through or 'NULL'}",
        f"DELETE FROM cargo_prefect_attempt_rows WHERE attempt {is_lost}",
        f"DELETE FROM cargo_prefect_attempts WHERE id {is_lost}",
    )

    assert_answered_once(await skip_the_wait(cargo, other, notices), cargo, count)


def test_a_run_that_outlives_its_server_vouches_for_no_other(postgres, other_machines, restart):
    with contextlib.closing(Database(postgres)) as database:
        survivor, other = (
            Worker(
                RowAnswers(Job.open(database, "w", "j"), None), RunIdentity(name, "", "", None, None), None
            )
            for name in ("survivor", "other")
        )
        for each in (survivor, other):
            each.begin("server", 0.0)
        restart()
        survivor.end(time.time(), is_reported=False)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cargo_prefect.batch.journal.job.is_alive", lambda *_: False)
            assert survivor.job.final_costs(["survivor", "other"]).keys() == {"survivor"}
        assert Exchange(survivor.job).knowledge().read_through is None


async def test_a_restart_while_answers_to_an_earlier_prompt_are_collected_is_ridden_out(
    run, cargo, postgres, restart
):
    cargo.configure(latency=30)
    first = asyncio.create_task(run(companies(4), journal=postgres))
    await until(lambda: len(cargo.ledger()) == 4)
    await interrupt(first)
    notices = []
    options = {"prompt": "Rate {Company}", "on_prompt_change": "reuse", "journal": postgres}
    second = asyncio.create_task(run(companies(4), Hooks(notice=notices.append), **options))
    await until(lambda: any("Picking up" in text for text in notices))
    restart()
    await until(lambda: second.done() or sum("Picking up" in text for text in notices) == 2)
    cargo.advance(31)

    assert_answered_once(await second, cargo, 4)
