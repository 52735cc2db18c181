"""Telling a run that died from one that went on after this journal was copied, as in a restored backup."""

from collections.abc import AsyncIterator
from typing import Any

import sqlalchemy as sa

from cargo_prefect.api.base import payload
from cargo_prefect.api.client import CargoClient
from cargo_prefect.batch import evidence
from cargo_prefect.batch.database import jobs, runs
from cargo_prefect.batch.desk import Desk
from cargo_prefect.batch.entries import keyer
from cargo_prefect.batch.journal import Job, is_alive
from cargo_prefect.batch.scan import Names, just_before

# Chats are created a little ahead of their turn.
_LOOK_BACK = 30.0


async def audit_dead_runs(client: CargoClient, desk: Desk, job: Job, names: Names) -> None:
    """A run that paid for anything that the journal lacks is from then on treated as another journal's."""
    for run, silent_for in await desk.do(_dead_runs, job):
        keys = [key async for key in _paid_for(client, names, run, client.now() - silent_for - _LOOK_BACK)]
        await desk.do(_judge, job, run.id, keys)


def _dead_runs(job: Job) -> list[tuple[Any, float]]:
    with job.database.transaction(write=False) as connection:
        now = job.database.now(connection)
        unsure = connection.execute(sa.select(runs).where(runs.c.job == job.id, ~runs.c.complete))
        return [(run, now - run.seen_at) for run in unsure if not is_alive(run, now)]


async def _paid_for(client: CargoClient, names: Names, run: Any, since: float) -> AsyncIterator[bytes]:
    """The keys of the run's last messages, and one key of each of its last batches."""
    async for chat in client.iter_chats(payload(agent_uuid=run.agent, created_after=just_before(since))):
        made_by, what = names.parse(chat.name) or (None, None)
        if made_by == run.id and isinstance(what, bytes) and chat.last_message:
            yield what
    if run.via == "server":
        for batch in await evidence.recent_batches(client, run.agent, since):
            record = await evidence.sample_record(client, batch)
            if str(record.get(evidence.NONCE_COLUMN)).startswith(run.id) and record.get("prompt"):
                yield keyer(run.salt)(record["prompt"])


def _judge(job: Job, run: str, keys: list[bytes]) -> None:
    with job.locked() as (connection, _):
        known = {flight.key for flight in job.read_open_flights(connection)}
        is_stale = bool(set(keys) - known - job.read_answers(connection, keys).keys())
        this_run = runs.update().where(runs.c.job == job.id, runs.c.id == run)
        connection.execute(this_run.values(complete=True, elsewhere=runs.c.elsewhere | is_stale))
        if is_stale:
            connection.execute(jobs.update().where(jobs.c.id == job.id).values(markers_seen=None))
