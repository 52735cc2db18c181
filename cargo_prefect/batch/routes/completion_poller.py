"""Knowing which of many open messages are worth fetching, from a list of the chats still answering."""

import asyncio
import contextlib
import math
import statistics
import time
from collections import deque
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice

from cargo_prefect.api.base import JSON, PAGE_SIZE, payload
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError
from cargo_prefect.api.messages import OPEN_STATUSES
from cargo_prefect.api.polling import message_pause

# The list is read this often, as a share of the usual latency; an answer waits half that on average.
_SHARE = 0.048
# Past this latency the share shrinks, as the list then costs little beside what the records themselves do.
_SLOW = 3.0
_SHORTEST, _LONGEST = 0.03, 5.0
# A message is fetched this often whatever the list says, in case the list is stale.
_TRUST = 60.0


@dataclass(slots=True)
class _Waiter:
    woken: asyncio.Future[None]
    opened_at: datetime
    not_before: float
    since: float


class CompletionPoller:
    """Wakes the waiters whose messages seem to have finished. Only the message itself says that it has."""

    def __init__(self, client: CargoClient, agent: str) -> None:
        self._client, self._agent = client, agent
        self._waiters: dict[str, _Waiter] = {}
        self._latencies: deque[float] = deque(maxlen=101)
        self._page_size = 0

    def learn(self, latency: float) -> None:
        self._latencies.append(latency)

    @property
    def answers_are_instant(self) -> bool:
        """Then a message is ready by the time that a fetch reaches it, and a hint would only delay that."""
        return len(self._latencies) >= 5 and max(islice(reversed(self._latencies), 5)) < _SHORTEST

    async def wait(self, chat: str, opened_at: datetime, age: float, misled: bool, at_most: float) -> None:
        """Return when the chat's message may have finished. After a wrong hint, not at once."""
        if self.answers_are_instant and not misled:
            return
        now = time.monotonic()
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[chat] = _Waiter(
            woken, opened_at, now + message_pause(age) if misled else now, now - age
        )
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(at_most, _TRUST)):
                    await woken
        finally:
            self._waiters.pop(chat, None)

    async def serve(self) -> None:
        while True:
            started = time.monotonic()
            # For one message, fetching it is as cheap as asking about it.
            alone = len(self._waiters) == 1
            if due := {chat: w for chat, w in self._waiters.items() if alone or w.not_before <= started}:
                answering = set() if alone else await self._answering(due)
                for chat, waiter in due.items():
                    if chat not in answering and not waiter.woken.done():
                        waiter.woken.set_result(None)
            await asyncio.sleep(max(0.0, started + self._interval() - time.monotonic()))

    def _interval(self) -> float:
        if not self._waiters:
            return _SHORTEST
        # The first answers are the quick ones, so until there are enough, the wait so far says more.
        usual = statistics.median(self._latencies) if self._latencies else 0.0
        if len(self._latencies) < 20:
            usual = max(usual, time.monotonic() - min(waiter.since for waiter in self._waiters.values()))
        return min(_LONGEST, max(_SHORTEST, _SHARE * usual * min(1.0, math.sqrt(_SLOW / (usual or 1)))))

    async def _answering(self, due: dict[str, _Waiter]) -> set[str]:
        since = min(waiter.opened_at for waiter in due.values()) - timedelta(seconds=1)
        filters = payload(
            agent_uuid=self._agent, message_statuses=OPEN_STATUSES, created_after=since, limit=PAGE_SIZE
        )
        # Pages are read together and overlap, since the list shifts as messages start and finish.
        size = self._page_size
        step = max(1, size * 9 // 10)
        pages = 1 + max(0, math.ceil((len(self._waiters) - size) / step)) if size > 1 else 1
        budget = max(1, len(due) // 2)
        offsets = [page * step for page in range(min(pages, budget))]
        answering: set[str] = set()
        while offsets:
            results = await asyncio.gather(*(self._page(filters, offset) for offset in offsets))
            answering.update(*results)
            self._page_size = max(self._page_size, *map(len, results))
            budget -= len(offsets)
            last = len(results[-1])
            # A page as long as any yet may be cut off by Cargo's own cap, unless it holds all that we expect.
            more = last == self._page_size > 0 and budget > 0 and not due.keys() <= answering
            offsets = [offsets[-1] + last] if more else []
        return answering

    async def _page(self, filters: JSON, offset: int) -> list[str]:
        try:
            async with asyncio.timeout(_TRUST):
                query = {**filters, "offset": offset}
                reply = await self._client.request("GET", "ai/chats/list", query=query, expect="chats")
        except CargoError, TimeoutError:
            return []
        return [chat["uuid"] for chat in reply["chats"]]
