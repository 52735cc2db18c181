"""Listing, finding and dropping the jobs in a journal."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.answers import RESUMED, decode
from cargo_prefect.batch.attempt import Phase
from cargo_prefect.batch.journal.database import Database, reconnecting
from cargo_prefect.batch.journal.job import IS_ROW, Job, is_alive
from cargo_prefect.batch.journal.schema import JOB_TABLES, answers, attempt_rows, attempts, jobs, runs
from cargo_prefect.batch.options import Paid

_CAUSES = 10
_FAILED = ("answered", "error", "refused", "cancelled", "unknown")
_IS_ON_CARGO = attempts.c.phase != Phase.CLAIMED.value


class JobInfo(BaseModel):
    """A job's totals."""

    name: str
    workspace_uuid: str
    agent_name: str | None
    last_used: datetime
    records: dict[str, int]
    """How many prompts are in each stored state. One whose answer broke the schema is `invalid`."""
    causes: dict[str, int]
    """The commonest reasons why prompts failed, and how many have each."""
    in_flight: int
    live_runs: int
    credits: float
    unpriced: int

    @property
    def is_unused(self) -> bool:
        """Whether it has only had dry runs, or runs that were refused."""
        return not (self.agent_name or self.records or self.in_flight or self.live_runs or self.credits)


@reconnecting
def list_jobs(database: Database) -> list[JobInfo]:
    """Every job, the most recently used first."""
    with database.transaction(write=False) as connection:
        rows = connection.execute(sa.select(jobs).order_by(jobs.c.used_at.desc())).all()
        return [_describe(database, connection, row) for row in rows]


@reconnecting
def describe_job(job: Job) -> JobInfo:
    with job.locked() as (connection, row):
        return _describe(job.database, connection, row)


@reconnecting
def jobs_in(database: Database, workspace: str) -> dict[str, Job]:
    """A workspace's jobs, by name."""
    with database.transaction(write=False) as connection:
        rows = connection.execute(sa.select(jobs.c.name, jobs.c.id).where(jobs.c.workspace == workspace))
        return {row.name: Job(database, row.id) for row in rows}


@reconnecting
def spending_by_run(job: Job, scope: str) -> dict[str, Paid]:
    """What each run of a scope has paid."""
    unbooked = sa.select(attempts.c.sender, sa.func.sum(attempts.c.size))
    unbooked = unbooked.where(attempts.c.job == job.id, _IS_ON_CARGO, ~attempts.c.is_booked)
    with job.reading() as connection:
        left = {row[0]: row[1] for row in connection.execute(unbooked.group_by(attempts.c.sender))}
        its_runs = connection.execute(sa.select(runs).where(runs.c.job == job.id, runs.c.scope == scope))
        return {run.id: Paid(run.spent, run.unpriced + left.get(run.id, 0)) for run in its_runs}


@reconnecting
def count_paid(job: Job, scope: str) -> int:
    """How many prompts have an outcome that a scope has paid for."""
    is_paid = (answers.c.scope == scope) & answers.c.status.not_in(RESUMED)
    with job.reading() as connection:
        return (
            connection.scalar(sa.select(sa.func.count()).where(answers.c.job == job.id, IS_ROW, is_paid)) or 0
        )


@reconnecting
def drop_job(job: Job, *, only_check: bool = False) -> None:
    """Delete a job's rows, unless a run is working on it or it has records open on Cargo."""
    with job.locked() as (connection, row):
        if _describe(job.database, connection, row).live_runs:
            raise InputError(f"Job {row.name!r} is running. Cancel it, or wait for it to end.")
        uncancelled = (attempts.c.job == job.id, _IS_ON_CARGO, ~attempts.c.cancelled, ~attempts.c.adopted)
        if connection.scalar(sa.select(sa.func.count()).where(*uncancelled)):
            raise InputError(
                f"Job {row.name!r} has records open on Cargo. Run it to collect them, or cancel it."
            )
        if not only_check:
            _empty(job, connection)
            connection.execute(jobs.delete().where(jobs.c.id == job.id))


@reconnecting
def reset_job(job: Job) -> None:
    """Make a job as new, since it was forgotten from another journal."""
    with job.locked() as (connection, _):
        _empty(job, connection)
        blank = dict.fromkeys(("settings", "generation", "read_through", "definition", "files"))
        connection.execute(job.update.values(**blank, checkpointed=jobs.c.revision))


def _empty(job: Job, connection: sa.Connection) -> None:
    for table in JOB_TABLES:
        connection.execute(table.delete().where(table.c.job == job.id))


def _describe(database: Database, connection: sa.Connection, job: Any) -> JobInfo:
    its_rows, count = (answers.c.job == job.id) & IS_ROW, sa.func.count()
    has_error = answers.c.error.is_not(None)
    states = (
        sa.select(answers.c.status, has_error, count).where(its_rows).group_by(answers.c.status, has_error)
    )
    records: Counter[str] = Counter()
    for status, failed, prompts in connection.execute(states):
        records["invalid" if status == "answered" and failed else status] += prompts
    errors = sa.select(answers.c.error, count).where(its_rows, has_error, answers.c.status.in_(_FAILED))
    errors = errors.group_by(answers.c.error).order_by(count.desc()).limit(_CAUSES)
    its_runs = connection.execute(sa.select(runs).where(runs.c.job == job.id)).all()
    on_cargo = sa.select(attempts.c.id).where(attempts.c.job == job.id, _IS_ON_CARGO)
    sent = sa.select(sa.func.count()).where(
        attempt_rows.c.job == job.id, attempt_rows.c.attempt.in_(on_cargo)
    )
    now = database.now(connection)
    return JobInfo(
        name=job.name,
        workspace_uuid=job.workspace,
        agent_name=job.agent_name,
        last_used=datetime.fromtimestamp(max([job.used_at, *(run.seen_at for run in its_runs)]), UTC),
        records=records,
        causes={str(decode(row[0])): row[1] for row in connection.execute(errors)},
        in_flight=connection.scalar(sent) or 0,
        live_runs=sum(is_alive(database, run, now) for run in its_runs),
        credits=round(sum(run.spent for run in its_runs), 9),
        unpriced=sum(run.unpriced for run in its_runs),
    )
