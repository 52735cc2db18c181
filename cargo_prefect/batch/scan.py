"""Reading a job's work back from the names of its chats on Cargo, into the journal."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from cargo_prefect.api.chats import Chat
from cargo_prefect.batch.budget import Books
from cargo_prefect.batch.database import jobs, runs
from cargo_prefect.batch.entries import Answer
from cargo_prefect.batch.journal import Job
from cargo_prefect.chat.handle import digest


class Note(NamedTuple):
    via: str
    scope: str
    settings: str
    generation: str
    state: str
    """Becomes `ended` once the run will send nothing more and none of its sends is in doubt."""


class Names:
    """Part of the journal's format: later releases must go on reading these."""

    def __init__(self, job: str) -> None:
        self.tag = digest(job)[:16]
        self.marker = f"cargo-prefect job {job[:40].strip()} {self.tag}"

    def record(self, run: str, key: bytes) -> str:
        return f"cargo-prefect {self.tag} {run} {key.hex()}"

    def note(self, run: str, note: Note) -> str:
        return f"cargo-prefect {self.tag} {run} {' '.join(note)}"

    def parse(self, name: str | None) -> tuple[str, bytes | Note] | None:
        """The run that made a chat, and its record's key or its note. None if it is not this job's."""
        match (name or "").split(" "):
            case ["cargo-prefect", self.tag, run, key] if len(key) == 32 and not key.strip(
                "0123456789abcdef"
            ):
                return run, bytes.fromhex(key)
            case ["cargo-prefect", self.tag, run, *words] if len(words) == len(Note._fields):
                return run, Note(*words)
        return None


@dataclass
class Scan:
    """What other journals' runs have done since this journal last looked. Times are on Cargo's clock."""

    started_at: float
    newest_marker: float | None = None
    notes: dict[str, tuple[float, Note]] = field(default_factory=dict)
    ended: set[str] = field(default_factory=set)
    found: dict[bytes, tuple[float, str, str]] = field(default_factory=dict)
    books: defaultdict[str, Books] = field(default_factory=lambda: defaultdict(Books))
    active_at: dict[str, float] = field(default_factory=dict)

    def add(self, chat: Chat, run: str, what: bytes | Note, record_timeout: float) -> None:
        active_at, last, books = chat.created_at.timestamp(), chat.last_message, self.books[run]
        if isinstance(what, Note):
            self.notes[run] = active_at, what
            if what.state == "ended":
                self.ended.add(run)
        elif last:
            sent_at = last.created_at.timestamp()
            self.found[what] = max(self.found.get(what, (0.0, "", "")), (sent_at, chat.uuid, run))
            books.book(chat.credits_used_count or None, last.status == "success")
            if last.is_final:
                active_at = (last.finished_at or last.created_at).timestamp()
            else:
                active_at = min(max(self.started_at, sent_at), sent_at + record_timeout)
        self.active_at[run] = max(self.active_at.get(run, 0.0), active_at)

    def store(self, job: Job, cargo_now: float) -> None:
        with job.locked() as (connection, _):
            now = job.database.now(connection)
            known = set(connection.scalars(sa.select(runs.c.id).where(runs.c.job == job.id)))
            for run, (_, note) in sorted(self.notes.items(), key=lambda item: item[1]):
                books = self.books[run]
                totals = {"spent": books.spent, "priced": books.priced, "unpriced": books.unpriced}
                if run in known:
                    connection.execute(
                        runs.update().where(runs.c.job == job.id, runs.c.id == run).values(totals)
                    )
                    continue
                row = {"job": job.id, "id": run, "scope": note.scope, "via": note.via, "seen_at": now}
                connection.execute(
                    runs.insert().values(**row, **totals, ended=True, complete=True, elsewhere=True)
                )
                settings = {"settings": note.settings, "generation": note.generation}
                connection.execute(jobs.update().where(jobs.c.id == job.id).values(settings))
            stored = job.read_answers(connection, list(self.found))
            entries = []
            for key, (sent_at, chat, run) in self.found.items():
                # On our clock, which `max_age` is measured by. Cargo's reads up to a second slow.
                answered_at = sent_at + now - cargo_now - 1
                mine = stored.get(key)
                if not mine or (
                    mine.chat != chat and (mine.status != "answered" or mine.answered_at < answered_at)
                ):
                    scope = self.notes[run][1].scope if run in self.notes else None
                    entries.append(Answer(key, "found", None, None, None, chat, scope, answered_at))
            job.store_answers(connection, entries)


def just_before(moment: float | None) -> datetime | None:
    """Whether Cargo's `createdAfter` includes its own millisecond is not known."""
    return None if moment is None else datetime.fromtimestamp(moment - 0.002, UTC)
