"""Bringing into a journal all that other journals' runs have done, so that none of it is paid for again.

Checkpoints hold nearly everything. What came after the last one is read back from the job's chats and
batches, and is stored as open attempts, which a run then collects like those of any run that has died.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import JournalError
from cargo_prefect.api.polling import Polling
from cargo_prefect.batch.attempt import Attempt, RunIdentity
from cargo_prefect.batch.journal.async_journal import AsyncJournal
from cargo_prefect.batch.journal.exchange import Exchange, Knowledge
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.names import Names
from cargo_prefect.batch.options import CLOCK_MARGIN
from cargo_prefect.batch.recovery import lease as leases
from cargo_prefect.batch.recovery.checkpoints import Checkpoints
from cargo_prefect.batch.recovery.other_runs import OtherRuns
from cargo_prefect.batch.recovery.scan import (
    BatchScan,
    ChatScan,
    FoundLease,
    has_marker_after,
    markers_after,
    scan_chats,
    scan_starts,
)

_FORMAT_1_RESCAN = 10.0
_HIDDEN = (
    "Cargo hides the chats that an earlier run answered, or their text, and no checkpoint here has them all. "
    "Going on could pay for those twice, so nothing was sent. Use that run's journal on its own machine, or "
    "set resend_unknown."
)


@dataclass(frozen=True)
class Patience:
    """How a run waits for others."""

    batch_timeout: float
    """For a running batch that does not yet show whose it is."""
    resend_unknown: bool
    check_cancelled: Callable[[], Awaitable[None]]
    """Called while waiting. It raises to end the wait."""


class Recovery:
    """One job's state on Cargo, as one journal sees it."""

    def __init__(
        self,
        client: CargoClient,
        journal: AsyncJournal,
        job: Job,
        name: str,
        settle: float,
        notice: Callable[[str], None],
    ) -> None:
        self._client, self._journal, self._settle, self._notice = client, journal, settle, notice
        self._exchange = Exchange(job)
        self.names = Names(name)
        self.checkpoints = Checkpoints(client, journal, job, self.names, notice)
        self.others = OtherRuns(client, journal, self._exchange, self.names, settle)
        self.is_caught_up = False
        """Whether the last look left nothing to wait for, or to read."""
        self.unfinished: set[str] = set()
        """The attempts that the last look found still running on Cargo."""
        self.passed_over: list[str] = []
        """The running batches that may be the job's, but that the last look could not tell."""
        self._has_told = False

    async def look(self) -> None:
        """Take in what can be seen now."""
        before = await self._watch()
        # Nearly always there is no new marker, so that is asked while the checkpoints are read.
        asking = has_marker_after(self._client, self.names, before.read_through)
        known, marker = await asyncio.gather(self._download(), asking)
        is_quiet = not (marker or known.unread) and (known.read_through or 0) >= (before.read_through or 0)
        self.unfinished, self.passed_over = set(), []
        self.is_caught_up = is_quiet or await self._read_back(known, None)

    async def start_over(self) -> None:
        """Have the next `catch_up` look again, since others may have worked, or the journal been restored."""
        self.is_caught_up = False
        await self._watch()

    async def catch_up(self, patience: Patience) -> None:
        """Return once every other journal's run is over, and all that they did is in this journal."""
        while not self.is_caught_up:
            await self._wait(patience)
            known = await self._download()
            if not any(self.others.leases[run].name.term for run in self.others.still_working(known)):
                self.is_caught_up = await self._read_back(known, patience)

    async def _knowledge(self) -> Knowledge:
        return await self._journal.do(self._exchange.knowledge)

    async def _watch(self) -> Knowledge:
        await self._journal.do(self._exchange.watch)
        return await self.others.await_beats()

    async def _download(self) -> Knowledge:
        await self.checkpoints.download()
        await self.others.read(known := await self._knowledge())
        return known

    async def _wait(self, patience: Patience) -> None:
        """Wait until the runs that are known to be working are over, or there may be more to read."""
        others, was_live = self.others, None
        async for waited in Polling(pause=lambda waited: min(3.0, 0.2 + waited / 10)):
            live = await others.live()
            if not (working := others.still_working(await self._knowledge())):
                return
            # A run that has just ended has left a checkpoint, which saves waiting for its last requests.
            if waited > 0.1 and (live != was_live or not live):
                return
            # Only another scan shows whether a run of format 1 is still active.
            if waited > _FORMAT_1_RESCAN and not any(others.leases[run].name.term for run in working):
                return
            was_live = live
            if not self._has_told:
                self._has_told = True
                self._notice(
                    "Another run may still be working on this job. Waiting until it ends, or "
                    f"for up to {leases.LEASE_SECONDS + self._settle:g} s after it has died."
                )
            await patience.check_cancelled()
            if not live:
                left = min(map(others.last_landing, working)) - self._client.now()
                await asyncio.sleep(min(3.0, max(0.0, left / 4)))

    async def _read_back(self, known: Knowledge, patience: Patience | None) -> bool:
        """Adopt what was sent since `read_through`. Returns whether that is sure to be everything."""
        others = self.others
        markers = await markers_after(self._client, self.names, known.read_through)
        if not (since := scan_starts(markers, _starts_of_unread(known))):
            return True
        over_before, began_at = set(others.over), self._client.now()
        scan = await scan_chats(self._client, self.names, since, known.complete)
        others.take_in(scan, began_at)
        others.still_working(known := await self._knowledge())
        found = {run: lease for run, lease in others.leases.items() if run not in known.complete}
        senders = {run: lease.identity for run, lease in found.items()}
        senders |= {
            name: run.identity for name, run in known.unread.items() if run.identity.salt or name not in found
        }
        foreign = {run for run in senders if others.is_foreign(run, known)}
        unread = {run for run in senders if others.may_have_sent_more(run, known)}
        unsure = (unread & found.keys()) - over_before
        if unsure and patience:
            return False
        hidden = {run for run in unread & found.keys() if (term := found[run].name.term) and term.is_hidden}
        attempts = [each for sender in senders.values() for each in await scan.attempts(self._client, sender)]
        hidden |= scan.unreadable & unread
        if hidden and patience and not patience.resend_unknown:
            raise JournalError(_HIDDEN)
        attempts += await self._batches(senders, scan, known, since, patience)
        if not patience:
            unsure |= unread if self.passed_over else hidden
        if await self._adopt(attempts, found, senders.keys() - foreign):
            return False
        newest = max(found.values(), key=lambda lease: lease.order, default=None)
        is_new = newest is not None and newest.run not in known.unread and newest.run in foreign
        settings = (newest.name.settings, newest.name.generation) if newest and is_new else None
        # A marker with no lease after it may be that of a run which is just beginning.
        begun = [
            m.created_at.timestamp() for m in markers if newest and m.created_at <= newest.chat.created_at
        ]
        read_through = None if unsure else max(begun, default=None)
        await self._journal.do(self._exchange.mark_read, senders.keys() - unsure, read_through, settings)
        return not unsure

    async def _adopt(self, attempts: list[Attempt], found: dict[str, FoundLease], ours: set[str]) -> bool:
        """Store what was found. Returns whether a run of this journal did more than the journal knows."""
        for attempt in attempts:
            attempt.is_booked = attempt.sender.id in self.checkpoints.fully_booked
        rows = _rows_of_runs(found, attempts, self.others.active_at)
        new = await self._journal.do(self._exchange.adopt, rows, attempts, ours, self._client.now())
        if count := sum(len(attempt.keys) for attempt in new):
            self._notice(f"Found {count:,} records on Cargo that this journal does not have.")
        self.others.went_on |= (went_on := ours.intersection(attempt.sender.id for attempt in new))
        return bool(went_on)

    async def _batches(
        self,
        senders: dict[str, RunIdentity],
        chats: ChatScan,
        known: Knowledge,
        since: dict[str, float],
        patience: Patience | None,
    ) -> list[Attempt]:
        others = self.others

        def is_by_server(run: str) -> bool:
            unread = known.unread.get(run)
            return unread.via == "server" if unread else others.leases[run].name.route != "chat"

        def last_landing(run: str) -> float:
            has_term = run in others.over and run in others.leases and others.leases[run].name.term
            return others.last_landing(run) + CLOCK_MARGIN if has_term else math.inf

        by_server = {run: sender for run, sender in senders.items() if is_by_server(run)}
        # A batch that hides its records is waited for only if the journal may lack it.
        may_lack = any(others.may_have_sent_more(run, known) for run in by_server)
        seconds = patience.batch_timeout if patience and may_lack else 0.0
        generations = {run: lease.name.generation for run, lease in others.leases.items()}
        scan = BatchScan(self._client, by_server, chats.batches, generations, seconds)
        until = max(map(last_landing, by_server), default=0.0)
        agents = {sender.agent for sender in by_server.values()} & since.keys()
        attempts = [
            attempt for agent in agents for attempt in await scan.attempts(agent, since[agent], until)
        ]
        self.unfinished, self.passed_over = chats.unfinished | scan.unfinished, scan.passed_over * may_lack
        return attempts


def _starts_of_unread(known: Knowledge) -> list[tuple[str, float]]:
    """The agent of each run that the journal may not have in full, and from when."""
    return [
        (run.identity.agent, max((run.began_at or 0) - CLOCK_MARGIN, known.read_through or 0))
        for run in known.unread.values()
    ]


def _rows_of_runs(
    found: dict[str, FoundLease], attempts: list[Attempt], active_at: dict[str, float]
) -> list[dict[str, Any]]:
    salts = {attempt.sender.id: attempt.sender.salt for attempt in attempts if attempt.sender.salt}
    reported = [lease.order for lease in found.values() if lease.name.is_reported]
    return [
        {
            "id": run,
            "scope": lease.name.scope,
            "agent": lease.chat.agent_uuid,
            "release": lease.chat.release_uuid,
            "lease": lease.chat.uuid,
            "via": "chat" if lease.name.route == "chat" else "server",
            "salt": salts.get(run, lease.name.salt),
            "began_at": lease.chat.created_at.timestamp(),
            "seen_at": active_at.get(run, lease.chat.created_at.timestamp()),
            "unrecorded_way": lease.name.way or None,
            "hidden": bool(lease.name.term and lease.name.term.is_hidden),
            # The first run to end after a killed one has reported its failures.
            "reported_by": lease.name.scope if reported and lease.order <= max(reported) else None,
        }
        for run, lease in found.items()
    ]
