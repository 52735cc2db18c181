"""A lock that holds across threads, processes and machines.

Its holder is the winner of an election. A claim counts for `LEASE` seconds, and the holder keeps making
new ones, so the lock of a run that was killed becomes free by itself.
"""

import asyncio
import contextlib
import hashlib
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from datetime import datetime, timedelta
from weakref import WeakValueDictionary

from cargo_prefect.api.chats import Chat, Chats
from cargo_prefect.api.election import wins_election
from cargo_prefect.api.errors import CargoError, UnavailableError
from cargo_prefect.api.polling import (
    Polling,
    write_pause,
)

LEASE = 30.0

OnWait = Callable[[], Awaitable[None]]

# Cargo may list deleted chats, so a look at all the claims ever made would grow with every use.
_LOOK_BACK = timedelta(days=1)
_RELEASE_TIMEOUT = 5.0

_held: ContextVar[tuple[_Lease, ...]] = ContextVar("held_locks", default=())
_process_locks: WeakValueDictionary[tuple[str, ...], threading.Lock] = WeakValueDictionary()
_process_locks_guard = threading.Lock()


@contextlib.asynccontextmanager
async def process_lock(*names: str, timeout: float = math.inf) -> AsyncIterator[None]:
    """Exclude the other threads and event loops of this process. After `timeout`, enter without the lock."""
    with _process_locks_guard:
        shared = _process_locks.setdefault(names, threading.Lock())
    async for _ in Polling(timeout, lambda _: 0.02):
        if acquired := shared.acquire(blocking=False):
            break
    try:
        yield
    finally:
        if acquired:
            shared.release()


@contextlib.asynccontextmanager
async def lock(client: Chats, subject: str, on_wait: OnWait | None = None) -> AsyncIterator[None]:
    """Exclude everyone else in the workspace who locks `subject`. Code inside may lock it again.

    `on_wait` is called once, if another process has the lock.
    """
    name = _name_of(subject)
    if any(lease.name == name and lease.is_held for lease in _held.get()):
        yield
        return
    lease = _Lease(client, name)
    async with process_lock(client.base_url, name):
        token = _held.set((*_held.get(), lease))
        try:
            await lease.acquire(on_wait)
            yield
        finally:
            _held.reset(token)
            await asyncio.shield(lease.release())


def is_locked_here(client: Chats, subject: str) -> bool:
    """Whether this process has a lock or is waiting for it, in which case `lock` would wait in silence."""
    with _process_locks_guard:
        shared = _process_locks.get((client.base_url, _name_of(subject)))
    return bool(shared and shared.locked())


def _name_of(subject: str) -> str:
    return f"cargo-prefect lock {hashlib.sha256(subject.encode()).hexdigest()[:32]}"


async def confirm_locks() -> None:
    """Raise if a lock that the caller is inside has been taken over. Call it just before a write."""
    for lease in _held.get():
        if lease.is_held:
            await lease.renew_if_due()


class _Lease:
    """One caller's claims on a lock."""

    def __init__(self, client: Chats, name: str) -> None:
        self._client, self.name = client, name
        self.is_held = False
        self._claims: list[Chat] = []
        self._expired: set[str] = set()
        self._valid_claim, self._valid_from = "", _now()
        self._is_lost = False
        self._renewing = asyncio.Lock()
        self._renewer: asyncio.Task[None] | None = None

    async def acquire(self, on_wait: OnWait | None) -> None:
        while True:
            asked_at = _now()
            if await self._wins(claim := await self._claim()):
                break
            lost_at = time.monotonic()
            await self._client.delete_chat(claim.uuid)
            self._claims.clear()
            async for _ in Polling(pause=write_pause):
                now = claim.created_at + timedelta(seconds=time.monotonic() - lost_at)
                if not any(self._is_rival(chat, now) for chat in await self._listed(claim)):
                    break
                if on_wait:
                    await on_wait()
                    on_wait = None
        # A holder that was only stalled learns from this that it has lost the lock.
        for uuid in self._expired:
            await self._client.delete_chat(uuid)
        self.is_held, self._valid_claim, self._valid_from = True, claim.uuid, asked_at
        self._renewer = asyncio.create_task(self._keep_renewing())

    async def renew_if_due(self) -> None:
        async with self._renewing:
            if not self._is_lost and _seconds_since(self._valid_from) >= LEASE / 3:
                await self._renew()
        if self._is_lost:
            raise UnavailableError(
                "This run was out of touch with Cargo for too long, and another one took over the change "
                "that it was making. Run again."
            )

    async def release(self) -> None:
        """Delete the claims. One that cannot be deleted expires by itself."""
        self.is_held = False
        try:
            with contextlib.suppress(CargoError, TimeoutError):
                async with asyncio.timeout(_RELEASE_TIMEOUT), self._renewing:
                    while self._claims:
                        await self._client.delete_chat(self._claims.pop().uuid)
        finally:
            if self._renewer:
                self._renewer.cancel()

    async def _renew(self) -> None:
        asked_at = _now()
        claim = await self._claim()
        if _seconds_since(self._valid_from) >= LEASE / 2:  # Others may have seen the lock as free.
            listed = await self._listed(claim) if await self._wins(claim) else []
            self._is_lost = all(chat.uuid != self._valid_claim for chat in listed)
        self._valid_claim, self._valid_from = claim.uuid, asked_at
        # The last few stay, in case Cargo lists the new one late.
        if len(self._claims) > 3:
            await self._client.delete_chat(self._claims[0].uuid)
            del self._claims[0]

    async def _keep_renewing(self) -> None:
        while not self._is_lost:
            await asyncio.sleep(LEASE / 30)
            if self.is_held:
                with contextlib.suppress(CargoError):  # `confirm_locks` raises, if it comes to matter.
                    await self.renew_if_due()

    async def _claim(self) -> Chat:
        # With no agent, since a chat on a release that has a heartbeat would spend.
        claim = await self._client.create_chat(self.name, repeatable=True)
        self._claims.append(claim)
        return claim

    async def _wins(self, claim: Chat) -> bool:
        return await wins_election(
            self._client,
            claim,
            lambda chat: self._is_rival(chat, claim.created_at),
            settle=LEASE / 2,
            since=claim.created_at - _LOOK_BACK,
        )

    async def _listed(self, newest: Chat) -> list[Chat]:
        return await self._client.list_chats(name=self.name, created_after=newest.created_at - _LOOK_BACK)

    def _is_rival(self, chat: Chat, now: datetime) -> bool:
        """Whether `chat` is another caller's live claim. `now` is on Cargo's clock, as ours may be wrong."""
        if any(chat.uuid == claim.uuid for claim in self._claims):
            return False
        if now - chat.created_at < timedelta(seconds=LEASE):
            return True
        self._expired.add(chat.uuid)
        return False


def _now() -> tuple[float, float]:
    """The time on both clocks, since the monotonic one stands still while a machine is suspended."""
    return time.monotonic(), time.time()


def _seconds_since(moment: tuple[float, float]) -> float:
    return max(now - then for now, then in zip(_now(), moment, strict=True))
