"""Looking after jobs, from any machine: showing, cancelling, forgetting and pruning them."""

import contextlib
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import (
    InputError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    near_matches,
)
from cargo_prefect.api.polling import Polling
from cargo_prefect.batch.cancel import cancel_attempts, interrupt
from cargo_prefect.batch.journal.async_journal import AsyncJournal, open_journal
from cargo_prefect.batch.journal.audits import Audits
from cargo_prefect.batch.journal.catalog import JobInfo, describe_job, drop_job, jobs_in, list_jobs
from cargo_prefect.batch.journal.database import Database
from cargo_prefect.batch.journal.exchange import Exchange
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.keys import prefix_of
from cargo_prefect.batch.names import Names
from cargo_prefect.batch.options import JournalLocation, check_job_name, scope_digest
from cargo_prefect.batch.recovery import lease
from cargo_prefect.batch.recovery.catch_up import Recovery
from cargo_prefect.batch.recovery.checkpoints import delete_files, list_files
from cargo_prefect.batch.recovery.scan import hidden_batch
from cargo_prefect.batch.scratch_agent import unless_evaluating
from cargo_prefect.batch.shared_budget import BudgetHold

# How much longer than between two renewals a live run may take to notice a cancellation and end.
_WIND_UP_SECONDS = 5.0


class _OpenJob(NamedTuple):
    journal: AsyncJournal
    job: Job
    recovery: Recovery


def no_such_job(database: Database, name: str, known: list[str]) -> InputError:
    return InputError(f"The journal {database.label} has no job {name!r}.{near_matches(name, known)}")


async def show_job(client: CargoClient, job: str, *, journal: JournalLocation = None) -> JobInfo:
    """A job's totals, with all that its runs on any machine have stored or sent so far."""
    async with _open(client, job, journal) as found:
        await found.recovery.look()
        info = await found.journal.do(describe_job, found.job)
        known = await found.journal.do(Exchange(found.job).knowledge)
        info.live_runs += len(await found.recovery.others.live() - known.alive)
    if info.is_unused:
        raise InputError(f"Job {job!r} has only had dry runs, or runs that were refused.")
    return info


async def cancel_job(client: CargoClient, job: str, *, journal: JournalLocation = None) -> int:
    """Stop a job's runs on any machine, and cancel its open records on Cargo. A rerun resumes them.

    Args:
        job: The job's name.
        journal: Where the job's runs keep their journal, if that is not the default.

    Returns:
        How many records were open.
    """
    async with _open(client, job, journal) as found:
        recovery, cancelled = found.recovery, dict[str, int]()

        async def cancel_what_is_open() -> None:
            marked = await found.journal.do(found.job.mark_cancelled)
            new = [
                a for a in marked if a.id not in cancelled and (not a.adopted or a.id in recovery.unfinished)
            ]
            cancelled.update((attempt.id, len(attempt.keys)) for attempt in new)
            await cancel_attempts(client, new)

        await client.create_chat(recovery.names.cancelled, repeatable=True)
        await cancel_what_is_open()
        await recovery.look()
        await cancel_what_is_open()
        if await recovery.others.live():  # They may have sent more, before they noticed.
            async for _ in Polling(lease.renewal_seconds() + _WIND_UP_SECONDS, lambda _: 0.5):
                if not await recovery.others.live():
                    break
            await recovery.look()
            await cancel_what_is_open()
    if recovery.passed_over:
        raise UnavailableError(
            f"{hidden_batch(recovery.passed_over[0])} If it is, cancel it with `cancel_batch`."
        )
    return sum(cancelled.values())


async def cancel_abandoned(client: CargoClient, job: str, journal: JournalLocation, scope: str) -> None:
    """Cancel what the ended runs of one `Hooks.scope` have left on Cargo. The job's live runs go on."""
    workspace = (await client.get_workspace()).uuid
    async with open_journal(journal) as opened:
        if found := (await opened.do(jobs_in, opened.database, workspace)).get(job):
            await interrupt(
                client, Names(job), await opened.do(partial(found.mark_cancelled, scope=scope_digest(scope)))
            )


async def forget_job(client: CargoClient, job: str, *, journal: JournalLocation = None) -> None:
    """Drop a job's answers from this journal and from Cargo. Other journals drop theirs when next used.

    Args:
        job: The job's name. Its next run pays for every row again.
        journal: Where the job's runs keep their journal, if that is not the default.
    """
    names = Names(job)
    async with _open(client, job, journal) as found, unless_evaluating(client, job):
        await found.recovery.look()
        if await found.recovery.others.working():
            raise InputError(f"Job {job!r} is running on another machine. Cancel it, or wait for it to end.")
        await found.journal.do(partial(drop_job, found.job, only_check=True))
        if found.recovery.unfinished:
            raise InputError(f"Job {job!r} has records open on Cargo. Run it to collect them, or cancel it.")
        await BudgetHold.settle_all(client, found.journal, found.job, job)
        audits = await found.journal.do(Audits(found.job).prefixes)
        audits |= set(map(prefix_of, await found.journal.do(found.job.open_keys))) - {b""}
        notes = (
            names.forgotten,
            names.cancelled,
            names.interrupted,
            names.reused,
            *map(names.passed, audits),
        )
        earlier = [chat for name in notes for chat in await client.list_chats(name=name)]
        await client.create_chat(names.forgotten, repeatable=True)
        # Oldest first, so that what is left after an interruption is still a whole, recent part.
        for chat in [*await client.list_chats(name=names.marker), *earlier]:
            await client.delete_chat(chat.uuid)
        await delete_files(client, names)
        await found.journal.do(drop_job, found.job)


def prune_jobs(database: Database, older_than: float) -> list[str]:
    """Free the space of jobs unused for so many seconds. A pruned job's answers come back from Cargo."""
    pruned = []
    for info in list_jobs(database):
        is_old = (datetime.now(UTC) - info.last_used).total_seconds() >= older_than
        if is_old and not (info.live_runs or info.in_flight):
            drop_job(jobs_in(database, info.workspace_uuid)[info.name])
            pruned.append(info.name)
    if pruned:
        database.compact()
    return pruned


@contextlib.asynccontextmanager
async def _open(client: CargoClient, name: str, location: JournalLocation) -> AsyncIterator[_OpenJob]:
    """A job that this journal has, or that only Cargo knows of."""
    check_job_name(name)
    workspace = (await client.get_workspace()).uuid
    async with open_journal(location) as journal:
        known = await journal.do(jobs_in, journal.database, workspace)
        if name not in known and not await _is_on_cargo(client, Names(name)):
            raise InputError(f"Neither Cargo nor the journal has a job {name!r}.{near_matches(name, known)}")
        job = known.get(name) or await journal.do(Job.open, journal.database, workspace, name)
        yield _OpenJob(journal, job, Recovery(client, journal, job, name, 0.0, lambda text: None))


async def _is_on_cargo(client: CargoClient, names: Names) -> bool:
    """Whether a job has a marker or a checkpoint. An evaluation's markers go with its scratch agent."""
    if await anext(client.iter_chats({"name": names.marker}), None):
        return True
    with contextlib.suppress(PermissionDeniedError, NotFoundError):
        return bool(await list_files(client, names))
    return False
