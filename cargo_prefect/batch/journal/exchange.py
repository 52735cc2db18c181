"""What leaves a journal in a checkpoint, and what enters it from checkpoints and from reading Cargo back."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from cargo_prefect.batch.answers import Answer, merge
from cargo_prefect.batch.attempt import Attempt, Phase, RunIdentity
from cargo_prefect.batch.definition import Definition
from cargo_prefect.batch.journal import send_marks
from cargo_prefect.batch.journal.audits import insert_findings, read_findings
from cargo_prefect.batch.journal.database import by_keys, reconnecting
from cargo_prefect.batch.journal.job import Job, identity_of, is_alive
from cargo_prefect.batch.journal.links import Link, insert_links, parse_definition
from cargo_prefect.batch.journal.schema import answers, attempts, links, runs
from cargo_prefect.batch.options import CLOCK_MARGIN

_SLICE = 5000
_SLICE_BYTES = 2_000_000
_RUN_FACTS = ("id", "scope", "via", "agent", "release", "salt", "seen_at", "began_at", "lease")
_RUN_TOTALS = ("spent", "priced", "unpriced", "dearest")
_RUN_NOTES = ("batches", "reported_by", "hidden", "unrecorded_way")


@dataclass
class Snapshot:
    """A job's state apart from its answers and links."""

    definition: Definition | None
    runs: list[dict[str, Any]]
    read_through: float | None
    """On Cargo's clock. Whatever the job put on Cargo before this has its outcome in the checkpoints."""
    audits: list[dict[str, Any]]
    revision: int = 0


@dataclass
class Cursor:
    """How far an export has got."""

    since: int
    """Only rows of a later revision are exported."""
    answer: tuple[Any, ...] | None = None
    link: tuple[Any, ...] | None = None


class Slice(NamedTuple):
    answers: list[Answer]
    links: list[Link]
    snapshot: Snapshot
    is_last: bool
    """Then the slices so far hold everything up to the snapshot's revision."""


class UnreadRun(NamedTuple):
    """A run that has taken a lease, and may have sent something which the journal lacks."""

    identity: RunIdentity
    via: str
    lease: str | None
    """None for a run of format 1."""
    began_at: float | None
    silent_for: float


@dataclass
class Knowledge:
    """How much of what the job has on Cargo the journal knows."""

    read_through: float | None
    complete: set[str] = field(default_factory=set)
    unread: dict[str, UnreadRun] = field(default_factory=dict)
    ours: set[str] = field(default_factory=set)
    """The runs of this very journal that are not complete."""
    unconfirmed: set[str] = field(default_factory=set)
    """Those of `ours` that may have sent more than it shows, if it has been put back in time."""
    alive: set[str] = field(default_factory=set)
    """The runs that are still beating here."""


class Exchange:
    """Copies one job's state out of its journal, and other journals' into it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._its_runs = runs.c.job == job.id

    @reconnecting
    def watch(self) -> None:
        """Begin the job's `RollbackWatch` anew."""
        with self._job.reading() as connection:
            self._job.watch.begin(connection)

    @reconnecting
    def checkpoint_state(self) -> tuple[set[str], int | None]:
        """The files whose content is here, and the revision that they reach if there is anything newer."""
        with self._job.locked() as (_, row):
            return set(
                (row.files or "").splitlines()
            ), row.checkpointed if row.revision > row.checkpointed else None

    @reconnecting
    def were_chats_hidden(self) -> bool:
        """Whether Cargo hid the answered chats of the job's last run."""
        query = sa.select(runs.c.hidden).where(self._its_runs, runs.c.priced + runs.c.unpriced > 0)
        with self._job.reading() as connection:
            return bool(connection.scalar(query.order_by(runs.c.seen_at.desc()).limit(1)))

    @reconnecting
    def export(self, cursor: Cursor) -> Slice:
        """The next rows in order of revision. Moves `cursor` past them."""
        with self._job.locked() as (connection, row):
            columns = [answers.c[name] for name in Answer._fields]
            order = (answers.c.revision, answers.c.key)
            found, has_more = self._after(connection, answers, columns, order, cursor.since, cursor.answer)
            order_of_links = (links.c.revision, links.c.name, links.c.key)
            pairs, has_more_links = self._after(
                connection, links, order_of_links[1:], order_of_links, cursor.since, cursor.link
            )
            snapshot = self._snapshot(connection, row, cursor.since)
        cursor.answer = (found[-1][0], found[-1][1]) if found else cursor.answer
        cursor.link = tuple(pairs[-1]) if pairs else cursor.link
        exported = [Answer._make(each[1:]) for each in found]
        return Slice(
            exported, [(each[1], each[2]) for each in pairs], snapshot, not (has_more or has_more_links)
        )

    @reconnecting
    def note_files(self, present: Iterable[str], gone: Iterable[str], revision: int = 0) -> None:
        """Note which files' content is here, and that they hold everything up to `revision`."""
        with self._job.locked() as (connection, row):
            files = "\n".join(sorted({*(row.files or "").splitlines(), *present}.difference(gone)))
            connection.execute(
                self._job.update.values(files=files, checkpointed=max(revision, row.checkpointed))
            )

    @reconnecting
    def import_rows(self, entries: Sequence[Answer], pairs: Sequence[Link]) -> None:
        with self._job.locked() as (connection, _):
            stored = self._job.read_answers(connection, [entry.key for entry in entries])
            merged: dict[bytes, Answer] = {}
            for entry in entries:
                if (old := merged.get(entry.key) or stored.get(entry.key)) != entry:
                    merged[entry.key] = merge(entry.key, [old, entry]) if old else entry
            self._job.store_answers(connection, list(merged.values()), 0)
            insert_links(self._job, connection, pairs, 0)

    @reconnecting
    def import_snapshot(self, snapshot: Snapshot) -> None:
        """Take in a checkpoint's snapshot, once all of the rows that it vouches for are here."""
        with self._job.locked() as (connection, row):
            ours, theirs = parse_definition(row.definition), snapshot.definition
            if theirs and (ours is None or ours.revision < theirs.revision):
                connection.execute(self._job.update.values(definition=theirs.model_dump_json()))
            self._job.advance(connection, snapshot.read_through)
            self._merge_runs(connection, snapshot.runs)
            insert_findings(self._job, connection, snapshot.audits, 0)
            over = [run for run in snapshot.runs if run["complete"]]
            complete = attempts.c.sender.in_([run["id"] for run in over])
            self._job.delete_attempts(connection, complete & (attempts.c.owner == "") & ~attempts.c.is_booked)
            # Another journal has collected what this one's runs left open, and its totals include that.
            collected = attempts.c.sender.in_([run["id"] for run in over if not run["hidden"]])
            connection.execute(
                attempts.update().where(attempts.c.job == self._job.id, collected).values(is_booked=True)
            )

    @reconnecting
    def knowledge(self) -> Knowledge:
        database = self._job.database
        with self._job.locked() as (connection, row):
            now = database.now(connection)
            # A copy of this journal has no chat for an attempt that was only claimed.
            known = Knowledge(self._before_attempts(connection, row, attempts.c.phase == Phase.CLAIMED.value))
            for run in connection.execute(sa.select(runs).where(self._its_runs)):
                if run.complete:
                    known.complete.add(run.id)
                    continue
                is_ours = run.journal == database.identity or (run.journal is None and run.host is not None)
                has_all = is_ours and self._job.watch.has_all_sends(connection, run)
                if has_all is not False:  # In a restored backup, it counts as another journal's run.
                    known.ours.add(run.id)
                    if has_all is None:
                        known.unconfirmed.add(run.id)
                    if is_alive(database, run, now):
                        known.alive.add(run.id)
                if _may_have_sent(run):
                    facts = identity_of(run), run.via, run.lease, run.began_at
                    known.unread[run.id] = UnreadRun(*facts, now - run.seen_at)
        return known

    @reconnecting
    def adopt(
        self,
        found_runs: list[dict[str, Any]],
        found: Sequence[Attempt],
        ours: Collection[str],
        cargo_now: float,
    ) -> list[Attempt]:
        """Store runs and attempts that were found on Cargo. Returns the attempts that were new.

        A row's outcome does not name its batch. So only a batch that a run of `ours` has settled here counts
        as known. Any other is collected again, and the outcomes are then compared.
        """
        with self._job.locked() as (connection, _):
            shift = (now := self._job.database.now(connection)) - cargo_now
            # `cargo_now` can be a second slow, which must not put a run that has just ended in the future.
            seen = [run | {"seen_at": min(now, run["seen_at"] + shift)} for run in found_runs]
            self._merge_runs(connection, seen)
            # A copy of a journal may have been made between a batch's claim and its submission.
            batches = attempts.c.id.in_([attempt.id for attempt in found if attempt.route == "server"])
            self._job.delete_attempts(connection, batches & (attempts.c.phase == Phase.CLAIMED.value))
            keys = [key for attempt in found for key in attempt.keys]
            stored = self._job.read_answers(connection, keys)
            held = {name for row in by_keys(connection, self._job.holders_query(), keys) for name in row[2:]}
            booked = self._job.booked_batches(connection, found)

            def is_known(attempt: Attempt) -> bool:
                if (attempt.chat or attempt.id) in held:
                    return True
                if not all(key in stored for key in attempt.keys):
                    return False
                if attempt.packs:
                    packs = zip(attempt.packs, attempt.pack_names, strict=True)
                    return all(
                        name in (old.pack for old in stored[keys[0]].history()) for keys, name in packs
                    )
                its_batches = booked.get(attempt.sender.id)  # None for a run of format 1.
                if attempt.sender.id in ours and (its_batches is None or attempt.id in its_batches):
                    since = attempt.claimed_at + shift - CLOCK_MARGIN
                    if all(stored[key].answered_at > since and not stored[key].pack for key in attempt.keys):
                        return True
                return bool(attempt.chat) and attempt.chat in (
                    old.chat for old in stored[attempt.keys[0]].history()
                )

            new = [attempt for attempt in found if not is_known(attempt)]
            self._job.insert_attempts(connection, new, "")
            return new

    @reconnecting
    def mark_read(
        self, over: Collection[str], read_through: float | None, settings: tuple[str, str] | None
    ) -> None:
        """Note that these runs are over, and that all they sent has been adopted."""
        with self._job.locked() as (connection, _):
            now = self._job.database.now(connection)
            for run in connection.execute(sa.select(runs).where(self._its_runs, runs.c.id.in_(over))).all():
                is_working = is_alive(self._job.database, run, now)
                if not (is_working and self._job.watch.has_all_sends(connection, run)):
                    # If it has only stalled, it must start anew.
                    self._job.end_run(
                        connection, run, now, complete=True, revision=self._job.revise(connection)
                    )
                    send_marks.remove(run.id)
            if settings:
                connection.execute(self._job.update.values(settings=settings[0], generation=settings[1]))
            self._job.advance(connection, read_through)

    def _after(
        self,
        connection: sa.Connection,
        table: sa.Table,
        columns: Sequence[Any],
        order: Sequence[Any],
        since: int,
        last: tuple[Any, ...] | None,
    ) -> tuple[list[Any], bool]:
        """A slice of a table's rows, each with its revision first, and whether there may be more."""
        query = sa.select(table.c.revision, *columns).where(table.c.job == self._job.id)
        later = sa.tuple_(*order) > sa.tuple_(*map(sa.literal, last)) if last else table.c.revision > since
        rows: list[Any] = []
        size = 0
        with connection.execute(query.where(later).order_by(*order).limit(_SLICE)) as result:
            for part in result.partitions(100):
                rows += part
                if (
                    table is answers
                    and (size := size + sum(len(row.text or b"") for row in part)) > _SLICE_BYTES
                ):
                    return rows, True
        return rows, len(rows) == _SLICE

    def _snapshot(self, connection: sa.Connection, row: Any, since: int) -> Snapshot:
        has_open = set(connection.scalars(sa.select(attempts.c.sender).where(attempts.c.job == self._job.id)))
        wanted = (runs.c.revision > since) | ~runs.c.complete | runs.c.id.in_(has_open)
        exported = [
            {name: getattr(run, name) for name in (*_RUN_FACTS, *_RUN_TOTALS, *_RUN_NOTES)}
            | {"complete": run.complete and run.id not in has_open}
            for run in connection.execute(sa.select(runs).where(self._its_runs, wanted))
            if _may_have_sent(run)
        ]
        read_through = self._before_attempts(connection, row, sa.true())
        audits = read_findings(self._job, connection, since)
        return Snapshot(parse_definition(row.definition), exported, read_through, audits, row.revision)

    def _before_attempts(
        self, connection: sa.Connection, row: Any, which: sa.ColumnElement[bool]
    ) -> float | None:
        """The job's `read_through`, or a time before the oldest of some attempts if that is earlier."""
        query = sa.select(sa.func.min(attempts.c.claimed_at)).where(attempts.c.job == self._job.id, which)
        oldest, through = connection.scalar(query), row.read_through
        return through if None in (oldest, through) else min(through, oldest - CLOCK_MARGIN)  # type: ignore[no-any-return]

    def _merge_runs(self, connection: sa.Connection, others: list[dict[str, Any]]) -> None:
        """Add other journals' runs. A run's totals and flags only ever grow, so the greater is the later."""
        known = {run.id: run for run in connection.execute(sa.select(runs).where(self._its_runs))}
        for run in others:
            if (old := known.get(run["id"])) is None:
                connection.execute(runs.insert().values(job=self._job.id, ended=True, **run))
                continue
            changes = {name: run[name] for name in _RUN_TOTALS if run.get(name, 0) > getattr(old, name)}
            if "batches" in run:  # It comes from a checkpoint.
                changes |= _with_both_batches(old._mapping, run)
                changes["unrecorded_way"] = run.get("unrecorded_way") and old.unrecorded_way
            if "hidden" in run and not old.complete and old.journal != self._job.database.identity:
                changes["hidden"] = run["hidden"]
            for name in ("lease", "salt", "reported_by", "complete"):
                if run.get(name) and not getattr(old, name):
                    changes[name] = run[name]
            if changes:
                connection.execute(runs.update().where(self._its_runs, runs.c.id == old.id).values(changes))


def _with_both_batches(one: Mapping[Any, Any], other: Mapping[Any, Any]) -> dict[str, Any]:
    """A run's `batches` and `spent`, from two journals that may have booked different batches."""
    if one["batches"] is None or other["batches"] is None:
        return {"batches": None}
    both = one["batches"] | other["batches"]
    spent = max(
        run["spent"] + sum(credits for name, credits in both.items() if name not in run["batches"])
        for run in (one, other)
    )
    return {"batches": both, "spent": spent}


def _may_have_sent(run: Any) -> bool:
    """Whether a run has taken a lease, or is of format 1. Any other leaves a marker before it sends."""
    return bool(run.lease) or run.began_at is None
