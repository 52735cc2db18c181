"""One job's answers, attempts and runs in the journal.

Every write first locks the job, so workers that share a journal need no other coordination.
"""

import contextlib
import socket
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from cargo_prefect.api.errors import JournalError
from cargo_prefect.batch.answers import Answer, merge
from cargo_prefect.batch.attempt import Attempt, Phase, RunIdentity
from cargo_prefect.batch.journal.bulk_insert import BulkInsert
from cargo_prefect.batch.journal.database import KEYS, Database, by_keys, reconnecting
from cargo_prefect.batch.journal.rollback import RollbackWatch
from cargo_prefect.batch.journal.schema import answers, attempt_rows, attempts, jobs, runs
from cargo_prefect.batch.keys import KEY_BYTES
from cargo_prefect.batch.options import CLOCK_MARGIN

# How long a run may miss its beats before it counts as dead. A network adds reasons to be late.
LEASE_ON_THIS_HOST = 4.0
LEASE_ELSEWHERE = 30.0

Batches = dict[str, float]
"""The credits that are booked for each of a run's batches, by its attempt."""

_ATTEMPT_FIELDS = ("chat", "remote", "sent_at", "cancelled", "adopted", "is_booked")
IS_ROW = sa.func.length(answers.c.key) == KEY_BYTES
"""Whether an outcome is a row's, and not that of one of the audit's trials."""
_IS_ON_CARGO = attempts.c.phase != Phase.CLAIMED.value
_IS_ONLY_ANSWERED = (answers.c.status == "answered") & answers.c.older.is_(None)


def _replace_answer(insert: Any) -> Any:
    changes = {name: insert.excluded[name] for name in Answer._fields[1:]}
    # What comes from a checkpoint must not hide a change here that no checkpoint has yet.
    later = insert.excluded.revision > answers.c.revision
    changes["revision"] = sa.case((later, insert.excluded.revision), else_=answers.c.revision)
    return insert.on_conflict_do_update(index_elements=["job", "key"], set_=changes)


_STORE_ANSWERS = BulkInsert(answers, (*Answer._fields, "job", "revision"), _replace_answer)
_ADD_ATTEMPTS = BulkInsert(
    attempts,
    ("job", "owner", "sender", "stuck", "phase", "id", "route", "claimed_at", "size", *_ATTEMPT_FIELDS),
)
_ADD_ROWS = BulkInsert(attempt_rows, ("job", "key", "attempt", "pack"))


def is_alive(database: Database, run: Any, now: float) -> bool:
    """Whether a row of `runs` is working with this very journal."""
    lease = LEASE_ON_THIS_HOST if run.host == socket.gethostname() else LEASE_ELSEWHERE
    return not run.ended and run.journal in (None, database.identity) and now - run.seen_at < lease


def identity_of(run: Any) -> RunIdentity:
    return RunIdentity(run.id, run.scope, run.agent or "", run.release, run.salt)


class Job:
    """A job's part of the journal. Methods that take a connection are for the other modules here."""

    def __init__(self, database: Database, job_id: int) -> None:
        self.database = database
        self.id = job_id
        self.watch = RollbackWatch(database)
        self.update = jobs.update().where(jobs.c.id == job_id)
        self._lock = sa.select(jobs).where(jobs.c.id == job_id).with_for_update()
        self._revise = self.update.values(revision=jobs.c.revision + 1).returning(jobs.c.revision)
        wanted = answers.c.job == job_id, answers.c.key.in_(KEYS)
        self._answers = sa.select(*(answers.c[name] for name in Answer._fields)).where(*wanted)
        self._answered = sa.select(answers.c.key, _IS_ONLY_ANSWERED).where(*wanted)

    @classmethod
    @reconnecting
    def open(cls, database: Database, workspace: str, name: str) -> Job:
        """The job with this name, which is created if it is new."""
        with database.transaction() as connection:
            now = database.now(connection)
            insert = database.insert(jobs).values(workspace=workspace, name=name, used_at=now)
            upsert = insert.on_conflict_do_update(index_elements=["workspace", "name"], set_={"used_at": now})
            return cls(database, connection.scalar(upsert.returning(jobs.c.id)))

    @contextlib.contextmanager
    def locked(self) -> Iterator[tuple[sa.Connection, Any]]:
        """A transaction that has the job to itself, and the job's row."""
        with self.database.transaction() as connection:
            if (row := connection.execute(self._lock).first()) is None:
                raise JournalError("The job was forgotten while it was running.")
            yield connection, row

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self.database.transaction(write=False)

    def revise(self, connection: sa.Connection) -> int:
        """Note that this transaction changes what a checkpoint holds. Returns the job's new revision."""
        revision: int = connection.execute(self._revise).scalar_one()
        return revision

    def advance(self, connection: sa.Connection, read_through: float | None) -> None:
        """Move the job's `read_through` forward."""
        if read_through is not None:
            # A worker that is creating its lease has left a marker, and nothing here leads to it yet.
            recent = runs.c.seen_at > self.database.now(connection) - LEASE_ELSEWHERE
            taking = (runs.c.job == self.id) & (runs.c.lease == "") & ~runs.c.ended & recent
            if (
                began := connection.scalar(sa.select(sa.func.min(runs.c.began_at)).where(taking))
            ) is not None:
                read_through = min(read_through, began - CLOCK_MARGIN)
            is_later = sa.func.coalesce(jobs.c.read_through, 0) < read_through
            connection.execute(self.update.where(is_later).values(read_through=read_through))

    def end_run(self, connection: sa.Connection, run: Any, now: float, **more: Any) -> float:
        """End another run. Returns when it could last send: by itself, or until its hold here ran out."""
        last_send: float = run.seen_at if run.ended else min(now, run.seen_at + LEASE_ELSEWHERE)
        its_row = runs.update().where(runs.c.job == self.id, runs.c.id == run.id)
        connection.execute(its_row.values(ended=True, seen_at=last_send, **more))
        return last_send

    def booked_batches(self, connection: sa.Connection, found: Iterable[Attempt]) -> dict[str, Batches]:
        """`runs.batches` for the senders of some attempts, apart from runs of format 1."""
        senders = {attempt.sender.id for attempt in found if attempt.route == "server"}
        if not senders:
            return {}
        query = sa.select(runs.c.id, runs.c.batches).where(runs.c.job == self.id, runs.c.id.in_(senders))
        return {run.id: run.batches for run in connection.execute(query) if run.batches is not None}

    @reconnecting
    def now(self) -> float:
        with self.reading() as connection:
            return self.database.now(connection)

    @reconnecting
    def answers(self, keys: Sequence[bytes]) -> dict[bytes, Answer]:
        with self.reading() as connection:
            return self.read_answers(connection, keys)

    def read_answers(self, connection: sa.Connection, keys: Sequence[bytes]) -> dict[bytes, Answer]:
        return {row[0]: Answer._make(row) for row in by_keys(connection, self._answers, keys)}

    def read_answered(self, connection: sa.Connection, keys: Sequence[bytes]) -> dict[bytes, bool]:
        """For each key that has an outcome, whether that is an answer, and its only outcome."""
        return dict(by_keys(connection, self._answered, keys))

    def store_answers(self, connection: sa.Connection, entries: Sequence[Answer], revision: int) -> None:
        _STORE_ANSWERS.run(connection, [(*entry, self.id, revision) for entry in entries])

    @reconnecting
    def add_answers(self, more: Mapping[bytes, Sequence[Answer]]) -> None:
        """Merge other outcomes into those that each key has."""
        with self.locked() as (connection, _):
            stored = self.read_answers(connection, list(more))
            merged = [merge(key, [stored[key], *new] if key in stored else new) for key, new in more.items()]
            if changed := [answer for answer in merged if answer != stored.get(answer.key)]:
                self.store_answers(connection, changed, self.revise(connection))

    @reconnecting
    def has_answers(self) -> bool:
        """Whether anything has been asked, with whatever outcome."""
        with self.reading() as connection:
            firsts = (sa.select(t.c.job).where(t.c.job == self.id).limit(1) for t in (answers, attempts))
            return any(connection.scalar(first) for first in firsts)

    @reconnecting
    def count_answers(self) -> int:
        """How many prompts have an answer, or may get one from an open attempt."""
        answered = (answers.c.status == "answered") | answers.c.older.is_not(None)
        answered &= IS_ROW
        with self.reading() as connection:
            count = connection.scalar(sa.select(sa.func.count()).where(answers.c.job == self.id, answered))
        return (count or 0) + len(self.open_keys())

    @reconnecting
    def credits(self) -> float:
        """What the job's runs have spent."""
        with self.reading() as connection:
            return round(
                connection.scalar(sa.select(sa.func.sum(runs.c.spent)).where(runs.c.job == self.id)) or 0.0, 9
            )

    @reconnecting
    def final_costs(self, names: Collection[str], *, estimating: bool = False) -> dict[str, float]:
        """What those of some runs cost that are over, and all of whose attempts have been collected.

        Args:
            estimating: Also for those with open attempts, whose messages then count at the dearest price.
        """
        if not names:
            return {}
        sizes = sa.select(attempts.c.sender, sa.func.sum(attempts.c.size))
        with self.locked() as (connection, _):
            sizes = sizes.where(attempts.c.job == self.id).group_by(attempts.c.sender)
            still_open = {row[0]: row[1] for row in connection.execute(sizes)}
            every = connection.execute(sa.select(runs).where(runs.c.job == self.id)).all()
            now, over = self.database.now(connection), []
            for run in (run for run in every if run.id in names and (estimating or run.id not in still_open)):
                is_silent = run.journal == self.database.identity and not is_alive(self.database, run, now)
                is_known = is_silent and self.watch.has_all_sends(connection, run)
                if is_known and not run.ended:  # If it has only stalled, it must start anew.
                    self.end_run(connection, run, now)
                over += [run] if run.complete or is_known or estimating else []
        priced, dearest = sum(run.priced for run in every), max((run.dearest for run in every), default=0.0)
        price = sum(run.spent for run in every) / priced if priced else 0.0
        return {
            run.id: run.spent + run.unpriced * price + still_open.get(run.id, 0) * dearest for run in over
        }

    @reconnecting
    def tried_keys(self) -> set[bytes]:
        """The keys of the audit's trials that have an outcome."""
        with self.reading() as connection:
            return set(connection.scalars(sa.select(answers.c.key).where(answers.c.job == self.id, ~IS_ROW)))

    @reconnecting
    def newest_chats(self, before: float, count: int) -> list[tuple[bytes, str]]:
        """The keys and chats of the latest messages before a time that were answered, or may have been."""
        answered = sa.select(answers.c.key, answers.c.chat).where(
            answers.c.job == self.id, answers.c.chat.is_not(None)
        )
        answered = answered.where(answers.c.status == "answered", answers.c.answered_at < before)
        sent = self._rows_of_attempts(attempts.c.chat).where(
            attempts.c.phase == "sent", attempts.c.route == "chat"
        )
        with self.reading() as connection:
            queries = (
                answered.order_by(answers.c.answered_at.desc()),
                sent.order_by(attempts.c.sent_at.desc()),
            )
            return [
                (row.key, row.chat) for query in queries for row in connection.execute(query.limit(count))
            ][:count]

    @reconnecting
    def newest_server_run(self, before: float) -> tuple[RunIdentity, float] | None:
        """The latest run before a time that paid for a batch, and when it was last seen."""
        has_attempts = runs.c.id.in_(sa.select(attempts.c.sender).where(attempts.c.job == self.id))
        paid = has_attempts | (runs.c.priced + runs.c.unpriced > 0)
        query = sa.select(runs).where(
            runs.c.job == self.id, runs.c.via == "server", runs.c.seen_at < before, paid
        )
        with self.reading() as connection:
            run = connection.execute(query.order_by(runs.c.seen_at.desc()).limit(1)).first()
        return (identity_of(run), run.seen_at) if run else None

    @reconnecting
    def has_live_runs(self) -> bool:
        with self.reading() as connection:
            now = self.database.now(connection)
            unended = connection.execute(sa.select(runs).where(runs.c.job == self.id, ~runs.c.ended))
            return any(is_alive(self.database, run, now) for run in unended)

    @reconnecting
    def answer_for_killed_runs(self, scope: str) -> set[str]:
        """The scopes whose failures count as `scope`'s: itself, and those of runs that never reported."""
        with self.locked() as (connection, _):
            paid = runs.c.spent + runs.c.priced + runs.c.unpriced > 0
            over = (runs.c.job == self.id) & (runs.c.ended | runs.c.complete)
            unreported = over & runs.c.reported_by.is_(None) & (paid | runs.c.lease.is_not(None))
            if connection.execute(sa.select(runs.c.id).where(unreported)).first():
                revision = self.revise(connection)
                connection.execute(
                    runs.update().where(unreported).values(reported_by=scope, revision=revision)
                )
            return {
                scope,
                *connection.scalars(sa.select(runs.c.scope).where(over, runs.c.reported_by == scope)),
            }

    @reconnecting
    def open_keys(self) -> set[bytes]:
        """The keys that may be on Cargo and have no outcome here yet."""
        with self.reading() as connection:
            return set(connection.scalars(self._rows_of_attempts().where(_IS_ON_CARGO)))

    def holders_query(self) -> Any:
        """For `by_keys`: each key that is in an attempt, with that attempt's `stuck`, `id` and `chat`."""
        query = self._rows_of_attempts(attempts.c.stuck, attempts.c.id, attempts.c.chat)
        return query.where(attempt_rows.c.key.in_(KEYS))

    def read_attempts(self, connection: sa.Connection, where: sa.ColumnElement[bool]) -> list[Attempt]:
        rows = connection.execute(sa.select(attempts).where(attempts.c.job == self.id, where)).all()
        if not rows:
            return []
        messages: defaultdict[str, defaultdict[int | None, list[bytes]]] = defaultdict(
            lambda: defaultdict(list)
        )
        its_rows = self._rows_of_attempts(attempts.c.id, attempt_rows.c.pack).where(where)
        for key, attempt, pack in connection.execute(its_rows):
            messages[attempt][pack].append(key)
        named = sa.select(runs).where(runs.c.job == self.id, runs.c.id.in_({row.sender for row in rows}))
        senders = {run.id: identity_of(run) for run in connection.execute(named)}
        return [
            Attempt(
                row.id,
                row.route,
                [key for keys in messages[row.id].values() for key in keys],
                senders.get(row.sender) or RunIdentity(row.sender, "", "", None, None),
                row.claimed_at,
                Phase(row.phase),
                packs=None if None in messages[row.id] else list(messages[row.id].values()),
                **{name: getattr(row, name) for name in _ATTEMPT_FIELDS},
            )
            for row in rows
        ]

    def insert_attempts(self, connection: sa.Connection, new: Sequence[Attempt], owner: str) -> None:
        fields_of = attrgetter("id", "route", "claimed_at", "size", *_ATTEMPT_FIELDS)
        heads = [(self.id, owner, each.sender.id, False, each.phase.value, *fields_of(each)) for each in new]
        _ADD_ATTEMPTS.run(connection, heads)
        rows = [
            (self.id, key, each.id, number if each.packs else None)
            for each in new
            for number, keys in enumerate(each.packs or [each.keys])
            for key in keys
        ]
        _ADD_ROWS.run(connection, rows)

    def delete_attempts(self, connection: sa.Connection, where: sa.ColumnElement[bool]) -> None:
        chosen = sa.select(attempts.c.id).where(attempts.c.job == self.id, where)
        in_job = attempt_rows.c.job == self.id
        connection.execute(attempt_rows.delete().where(in_job, attempt_rows.c.attempt.in_(chosen)))
        connection.execute(attempts.delete().where(attempts.c.job == self.id, where))

    @reconnecting
    def mark_cancelled(self, *, owner: str | None = None, scope: str | None = None) -> list[Attempt]:
        """Note that attempts are about to be cancelled, so that their rows resume. Returns those on Cargo.

        Args:
            owner: Only this run's attempts.
            scope: Only those that this scope's ended runs have left. With neither, all of the job's, and
                its live runs are told to stop.
        """
        with self.locked() as (connection, _):
            whose: sa.ColumnElement[bool] = sa.true()
            if owner:
                whose = attempts.c.owner == owner
            elif scope:
                now = self.database.now(connection)
                its_runs = connection.execute(
                    sa.select(runs).where(runs.c.job == self.id, runs.c.scope == scope)
                )
                whose = attempts.c.owner.in_(
                    [run.id for run in its_runs if not is_alive(self.database, run, now)]
                )
            else:
                live = runs.update().where(runs.c.job == self.id, ~runs.c.ended)
                connection.execute(live.values(told_to_cancel=True))
            connection.execute(
                attempts.update().where(attempts.c.job == self.id, whose).values(cancelled=True)
            )
            return self.read_attempts(connection, whose & _IS_ON_CARGO)

    def _rows_of_attempts(self, *columns: Any) -> Any:
        its_attempt = (attempts.c.job == attempt_rows.c.job) & (attempts.c.id == attempt_rows.c.attempt)
        query = sa.select(attempt_rows.c.key, *columns).join_from(attempt_rows, attempts, its_attempt)
        return query.where(attempt_rows.c.job == self.id)
