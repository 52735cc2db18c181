"""Cancelling a job's open attempts on Cargo, and telling its runs on other machines."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import APIError, NotFoundError
from cargo_prefect.batch.attempt import Attempt
from cargo_prefect.batch.names import Names
from cargo_prefect.batch.routes.batch_results import Search


class Cancellations:
    """The dated, empty chats that each cancellation of a job's work leaves on Cargo."""

    def __init__(self, client: CargoClient, names: Names, began_at: float | None = None) -> None:
        self._client, self._names = client, names
        # Our reading of Cargo's clock is up to a second slow, and an earlier cancellation must not count.
        self.since = (began_at or client.now()) + 1
        """A cancellation of the job after this stops the call that made this object."""
        self._latest, self._asked_at = 0.0, 0.0
        self._turn = asyncio.Lock()

    async def stops_job(self) -> bool:
        """Whether `jobs cancel` has been run since."""
        if self._client.now() + 1 <= self.since:
            return False
        return await self._latest_of(self._names.cancelled, self.since) > self.since

    async def came_after(self, moment: float) -> bool:
        """Whether any run's work, or the job, was cancelled after a time on Cargo's clock."""
        wanted_at = time.monotonic()
        async with self._turn:
            if self._latest <= moment and self._asked_at < wanted_at:
                self._asked_at = time.monotonic()
                names = (self._names.cancelled, self._names.interrupted)
                self._latest = max(await asyncio.gather(*(self._latest_of(name, 0) for name in names)))
        return self._latest > moment

    async def _latest_of(self, name: str, since: float) -> float:
        after = datetime.fromtimestamp(since, UTC) if since else None
        chats = await self._client.list_chats(name=name, created_after=after)
        return chats[-1].created_at.timestamp() if chats else 0.0


async def interrupt(client: CargoClient, names: Names, attempts: list[Attempt]) -> None:
    """Cancel some runs' attempts, so that their rows resume on any worker."""
    if attempts:
        with contextlib.suppress(APIError):  # They must be cancelled all the same.
            await client.create_chat(names.interrupted, repeatable=True)
        await cancel_attempts(client, attempts)


async def cancel_attempts(client: CargoClient, attempts: list[Attempt]) -> None:
    """Cancel attempts. They stay in the journal, and the next run learns which of them were answered."""
    results = await asyncio.gather(
        client.cancel_messages([each.remote for each in attempts if each.chat and each.remote]),
        *(_cancel_in_chat(client, each.chat) for each in attempts if each.chat and not each.remote),
        *(_cancel_batch(client, each) for each in attempts if each.route == "server"),
        return_exceptions=True,  # One failure must not keep the rest from being cancelled.
    )
    for result in results:
        if isinstance(result, BaseException):
            raise result


async def _cancel_in_chat(client: CargoClient, chat: str) -> None:
    with contextlib.suppress(NotFoundError):
        messages = await client.list_messages(chat)
        await client.cancel_messages([message.uuid for message in messages if not message.is_final])


async def _cancel_batch(client: CargoClient, attempt: Attempt) -> None:
    if (uuid := attempt.remote) is None and (batch := (await Search(client, attempt).look())[1]):
        uuid = batch.uuid
    if uuid:
        with contextlib.suppress(NotFoundError):
            await client.cancel_batch(uuid)
