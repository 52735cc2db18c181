"""Finding work that was paid for under another journal, or under one that is gone.

Before a run sends anything it creates two free, empty chats. The marker's name depends only on the job,
so one look-up tells whether anyone has worked on it. The note's name says who, and how. Each record's
chat is named for its job, key and run. From these names the journal can be rebuilt.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

import sqlalchemy as sa

from cargo_prefect.api.base import payload
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import JournalError, ProtocolError
from cargo_prefect.batch.budget import Books
from cargo_prefect.batch.database import jobs, runs
from cargo_prefect.batch.desk import Desk
from cargo_prefect.batch.entries import Answer, Payer
from cargo_prefect.batch.evidence import CLOCK_MARGIN
from cargo_prefect.batch.journal import Job
from cargo_prefect.batch.request import BatchRequest
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.wait import poll_pause


class Names:
    def __init__(self, job: str) -> None:
        self.tag = digest(job)[:16]
        self.marker = f"cargo-prefect job {job[:40].strip()} {self.tag}"

    def record(self, run: str, key: bytes) -> str:
        return f"cargo-prefect {self.tag} {run} {key.hex()}"

    def note(self, run: str, via: str, scope: str, settings: str, generation: str) -> str:
        return f"cargo-prefect {self.tag} {run} {via} {scope} {settings} {generation}"

    def parse(self, name: str | None) -> list[str]:
        """The run and what follows it, or nothing if the chat is not this job's."""
        words = (name or "").split(" ")
        return words[2:] if words[:2] == ["cargo-prefect", self.tag] and len(words) in (4, 7) else []


@dataclass
class _Note:
    created_at: float
    via: str
    scope: str
    settings: str
    generation: str


@dataclass
class _Scan:
    """What other journals' runs have done since this journal last looked."""

    newest_marker: float | None = None
    notes: dict[str, _Note] = field(default_factory=dict)
    found: dict[bytes, tuple[float, str, str]] = field(default_factory=dict)
    books: defaultdict[str, Books] = field(default_factory=lambda: defaultdict(Books))
    active_at: float = 0.0


class Markers:
    def __init__(
        self, client: CargoClient, desk: Desk, job: Job, request: BatchRequest, notice: Callable[[str], None]
    ) -> None:
        self._client, self._desk, self._job, self._request, self._notice = client, desk, job, request, notice
        self.names = Names(request.job)
        self._scan = _Scan()

    async def recover(self) -> None:
        """Bring other journals' work into this one."""
        self._scan = scan = await self._look()
        if scan.found:
            self._notice(f"Found {len(scan.found):,} records on Cargo that this journal does not have.")
        quiet = self._quiet_in(max(scan.active_at, scan.newest_marker or 0)) <= 0
        if scan.newest_marker and quiet and not self._lost_server_run():
            await self._desk.do(self._mark_seen, scan.newest_marker)

    async def announce(self, payer: Payer, scope: str, settings: str, generation: str) -> None:
        """Return once it is safe to send: other journals' runs are over, and ours can be found."""
        client = self._client
        while True:
            self._refuse_lost_server_run()
            if (wait := self._quiet_in(self._scan.active_at)) > 0:
                self._notice(
                    f"A run with another journal was working on this job just now. Waiting {wait:.0f} s "
                    "to be sure that it has ended."
                )
                await asyncio.sleep(max(wait, 0.2))
                self._scan = await self._look()
                continue
            target = {"agent_uuid": payer.agent, "release_uuid": payer.release}
            began = client.now()
            marker = await client.create_chat(self.names.marker, **target, harness=None, repeatable=True)
            if not began - CLOCK_MARGIN < marker.created_at.timestamp() < client.now() + CLOCK_MARGIN:
                raise ProtocolError(
                    "Cargo's timestamps disagree with its Date header, or with this machine's clock, so "
                    "a lost request could not be looked up. Nothing was sent. Run `cargo-prefect doctor`."
                )
            name = self.names.note(payer.id, self._request.via, scope, settings, generation)
            note = await client.create_chat(name, **target, harness=None, repeatable=True)
            await self._until_listed(marker)
            # Of two runs that start together, the later note sees the earlier one and gives way.
            self._scan = await self._look(note)
            if self._quiet_in(self._scan.active_at) <= 0:
                self._refuse_lost_server_run()
                await self._desk.do(self._mark_seen, self._scan.newest_marker)
                return

    async def _until_listed(self, marker: Chat) -> None:
        """Once ours is listed, so is every marker that came before it."""
        started = time.monotonic()
        filters = payload(name=marker.name, created_after=_just_before(marker.created_at.timestamp()))
        while True:
            waited = time.monotonic() - started
            async for chat in self._client.iter_chats(filters):
                if chat.uuid == marker.uuid:
                    return
            if waited >= self._request.settle:
                raise ProtocolError(
                    "Cargo does not list a chat that it has just created, so another run's work could be "
                    "missed. Nothing was sent. Run `cargo-prefect doctor`."
                )
            await asyncio.sleep(2 * poll_pause(waited))

    def _quiet_in(self, active_at: float) -> float:
        # Never less than the time between two looks, or two runs that start together could both go on.
        return active_at + max(self._request.settle, 2.0) - self._client.now()

    def _lost_server_run(self) -> bool:
        return any(note.via == "server" for note in self._scan.notes.values())

    def _refuse_lost_server_run(self) -> None:
        if self._lost_server_run() and not self._request.resend_unknown:
            raise JournalError(
                f"Job {self._request.job!r} has run via the server under a journal that is not this one. "
                "Cargo cannot list what a job's batches answered, so going on could pay twice. Use that "
                "journal, or set resend_unknown to pay for the missing records again."
            )

    async def _look(self, my_note: Chat | None = None) -> _Scan:
        seen, _ = await self._desk.do(self._what_is_known)
        markers = await self._client.list_chats(name=self.names.marker, created_after=_just_before(seen))
        markers = [marker for marker in markers if marker.created_at.timestamp() > (seen or 0)]
        scan = _Scan(markers[-1].created_at.timestamp() if markers else None)
        if my_note and len(markers) == 1:
            return scan  # Only our own.
        # Nothing older than its markers counts, which is how deleting them makes a job be forgotten.
        since = {marker.agent_uuid: marker.created_at.timestamp() for marker in reversed(markers)}
        _, ours = await self._desk.do(self._what_is_known)
        for agent, start in since.items():
            filters = payload(agent_uuid=agent, created_after=_just_before(start))
            async for chat in self._client.iter_chats(filters):
                words = self.names.parse(chat.name)
                if not words or chat.created_at.timestamp() < start or words[0] in ours:
                    continue
                if words[0] not in scan.books:  # A worker of this journal may have begun since.
                    _, ours = await self._desk.do(self._what_is_known)
                later = my_note and (chat.created_at, chat.name or "") > (
                    my_note.created_at,
                    my_note.name or "",
                )
                if words[0] not in ours and not (later and len(words) > 2):
                    self._add(scan, chat, words)
        if scan.books:
            await self._desk.do(self._store, scan)
        return scan

    def _add(self, scan: _Scan, chat: Chat, words: list[str]) -> None:
        run, created_at, last = words[0], chat.created_at.timestamp(), chat.last_message
        books = scan.books[run]
        scan.active_at = max(scan.active_at, created_at)
        if len(words) > 2:
            scan.notes[run] = _Note(created_at, *words[1:])
        elif last:
            sent_at, key = last.created_at.timestamp(), bytes.fromhex(words[1])
            scan.found[key] = max(scan.found.get(key, (0.0, "", "")), (sent_at, chat.uuid, run))
            books.book(chat.credits_used_count or None, last.status == "success")
            if last.is_final:
                ended_at = (last.finished_at or last.created_at).timestamp()
            else:
                ended_at = min(self._client.now(), sent_at + self._request.record_timeout)
            scan.active_at = max(scan.active_at, ended_at)

    def _what_is_known(self) -> tuple[float | None, set[str]]:
        with self._job.database.transaction(write=False) as connection:
            seen = connection.scalar(sa.select(jobs.c.markers_seen).where(jobs.c.id == self._job.id))
            ours = sa.select(runs.c.id).where(runs.c.job == self._job.id, ~runs.c.elsewhere)
            return seen, set(connection.scalars(ours))

    def _mark_seen(self, newest: float | None) -> None:
        with self._job.locked() as (connection, row):
            if (newest or 0) > (row.markers_seen or 0):
                connection.execute(jobs.update().where(jobs.c.id == row.id).values(markers_seen=newest))

    def _store(self, scan: _Scan) -> None:
        job = self._job
        with job.locked() as (connection, _):
            now = job.database.now(connection)
            known = set(connection.scalars(sa.select(runs.c.id).where(runs.c.job == job.id)))
            for run, note in sorted(scan.notes.items(), key=lambda item: item[1].created_at):
                books = scan.books[run]
                totals = {"spent": books.spent, "priced": books.priced, "unpriced": books.unpriced}
                if run in known:
                    connection.execute(
                        runs.update().where(runs.c.job == job.id, runs.c.id == run).values(totals)
                    )
                    continue
                row = {"job": job.id, "id": run, "scope": note.scope, "seen_at": now}
                connection.execute(runs.insert().values(**row, **totals, ended=True, elsewhere=True))
                settings = {"settings": note.settings, "generation": note.generation}
                connection.execute(jobs.update().where(jobs.c.id == job.id).values(settings))
            stored = job.read_answers(connection, list(scan.found))
            skew = now - self._client.now()
            entries = []
            for key, (sent_at, chat, run) in scan.found.items():
                # On our clock, which `max_age` is measured by. Cargo's reads up to a second slow.
                answered_at = sent_at + skew - 1
                mine = stored.get(key)
                if not mine or (
                    mine.chat != chat and (mine.status != "answered" or mine.answered_at < answered_at)
                ):
                    scope = scan.notes[run].scope if run in scan.notes else None
                    entries.append(Answer(key, "found", None, None, None, chat, scope, answered_at))
            job.store_answers(connection, entries)


def _just_before(moment: float | None) -> datetime | None:
    """Whether Cargo's `createdAfter` includes its own millisecond is not known."""
    return None if moment is None else datetime.fromtimestamp(moment - 0.002, UTC)
