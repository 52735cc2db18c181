"""One run's transactions: showing that it lives, claiming keys, and storing what becomes of its attempts."""

import contextlib
import json
import math
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from cargo_prefect.api.errors import JournalError
from cargo_prefect.batch.answers import RESUMED, Answer, Policy, answers_to_keep, encode, merge
from cargo_prefect.batch.attempt import Attempt, Outcome, Phase, RunIdentity, is_pack
from cargo_prefect.batch.budget import Cap, Demand, Limit, Ramp, Spend, allowance
from cargo_prefect.batch.journal import send_marks
from cargo_prefect.batch.journal.database import KEYS, by_keys, reconnecting
from cargo_prefect.batch.journal.job import LEASE_ON_THIS_HOST, is_alive
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.journal.schema import attempt_rows, attempts, runs
from cargo_prefect.batch.options import CLOCK_MARGIN, Via

BEAT_SECONDS = 0.5

_SPARE_KEYS = 20
_IS_CLAIMED = attempts.c.phase == Phase.CLAIMED.value


class TakenOverError(JournalError):
    """The journal no longer has this run as it left it, so the run must not go on."""


class Candidates(NamedTuple):
    """Keys that a run would send next, all by one route and in packs of up to one size."""

    keys: Sequence[bytes]
    route: Via
    size: int
    rows: int
    """How many go in each message, which is fewer while packs are failing."""
    size_for: Callable[[Answer | None], int]
    """The size that a key's outcomes allow. Another worker may have asked it in a pack meanwhile."""
    group: Callable[[list[bytes]], list[list[bytes]]]
    """Makes messages of the keys that are free."""


@dataclass
class Claim:
    """What the journal made of some candidate keys."""

    attempts: list[Attempt] = field(default_factory=list)
    done: list[bytes] = field(default_factory=list)
    busy: list[bytes] = field(default_factory=list)
    stuck: list[bytes] = field(default_factory=list)
    limit: Limit | None = None
    demand: Demand | None = None


class Settlement(NamedTuple):
    attempt: Attempt
    outcomes: list[Outcome]
    """In the order of the attempt's keys."""
    age: float
    """Seconds since it was sent."""


@dataclass
class Changes:
    """What is waiting for the next commit."""

    added: list[Attempt] = field(default_factory=list)
    saved: dict[str, dict[str, Any]] = field(default_factory=dict)
    settled: list[Settlement] = field(default_factory=list)
    released: list[Attempt] = field(default_factory=list)
    stuck: list[str] = field(default_factory=list)

    def save(self, attempt: Attempt) -> None:
        """Note an attempt's state as it is now, since the commit runs on another thread."""
        state = {"phase": attempt.phase.value, "chat": attempt.chat, "remote": attempt.remote}
        self.saved[attempt.id] = {"attempt": attempt.id, "sent_at": attempt.sent_at, **state}


class Worker:
    """One run's hold on a job."""

    def __init__(self, answers: RowAnswers, identity: RunIdentity, policy: Policy) -> None:
        self.answers, job = answers, answers.job
        self.job, self.identity, self._policy = job, identity, policy
        self.told_to_cancel = False
        self.runs_of_budget: Collection[str] = ()
        """Those whose dearest record counts however old they are, as they share this run's budget."""
        self._confirmed_at = self._confirmed_on_wall = self._beat_at = self._touched_at = 0.0
        self._server_started_at: datetime | None = None
        self._unfinished_claim: str | None = None
        self._handed_over: set[str] = set()
        self._may_have_inherited = False
        self._ramps: defaultdict[int, Ramp] = defaultdict(Ramp)
        """By the size of the packs, since the price of one size says little of another's."""
        self._in_job = attempts.c.job == job.id
        self._mine = attempts.c.owner == identity.id
        self._me = runs.update().where(runs.c.job == job.id, runs.c.id == identity.id)
        is_current = runs.c.seen_at >= sa.bindparam("last")  # Or the journal has been put back in time.
        self._touch = self._me.where(~runs.c.ended, is_current).values(seen_at=sa.bindparam("now"))
        self._touch = self._touch.returning(runs.c.told_to_cancel)
        self._holders = job.holders_query()
        self._save = attempts.update().where(self._in_job, attempts.c.id == sa.bindparam("attempt"))
        ending = attempts.delete().where(self._in_job, self._mine, attempts.c.id.in_(KEYS))
        self._remove = ending.returning(attempts.c.id, attempts.c.cancelled)
        self._remove_rows = attempt_rows.delete().where(
            attempt_rows.c.job == job.id,
            attempt_rows.c.key.in_(KEYS),
            ~sa.exists().where(self._in_job, attempts.c.id == attempt_rows.c.attempt),
        )
        totals = {
            name: runs.c[name] + sa.bindparam(f"more_{name}") for name in ("spent", "priced", "unpriced")
        }
        dearest: sa.BindParameter[float] = sa.bindparam("its_dearest")
        totals["dearest"] = sa.case((runs.c.dearest > dearest, runs.c.dearest), else_=dearest)
        self._add_spending = (
            runs.update().where(runs.c.job == job.id, runs.c.id == sa.bindparam("run")).values(totals)
        )

    @property
    def is_fresh(self) -> bool:
        """Whether no other run of this journal can have counted this one as dead yet."""
        # The monotonic clock stands still while the machine sleeps.
        age = max(time.monotonic() - self._confirmed_at, time.time() - self._confirmed_on_wall)
        return age < LEASE_ON_THIS_HOST * 0.75

    @reconnecting
    def begin(self, via: Via, cargo_now: float) -> None:
        who, database = self.identity, self.job.database
        with self.job.locked() as (connection, _):
            self.job.watch.begin(connection)
            self._beat_at = database.now(connection)
            self._server_started_at = database.server_started_at(connection)
            row = {"job": self.job.id, "id": who.id, "scope": who.scope, "via": via, "began_at": cargo_now}
            row |= {"agent": who.agent, "release": who.release, "salt": who.salt, "seen_at": self._beat_at}
            row |= {"host": socket.gethostname(), "journal": database.identity}
            insert = database.insert(runs).values(row)
            connection.execute(insert.on_conflict_do_update(index_elements=["job", "id"], set_=row))
        send_marks.mark(who.id, self._beat_at)

    @reconnecting
    def note(self, **fields: Any) -> None:
        """Store this run's `lease`, which is "" while it is being created, or whether it is `hidden`."""
        with self._locked() as (connection, _):
            connection.execute(self._me.values(**fields, revision=self.job.revise(connection)))

    @reconnecting
    def end(self, read_through: float | None, *, is_reported: bool) -> None:
        """Hand over whatever is still open.

        Args:
            read_through: As for `beat`.
            is_reported: False if nobody will hear of its failures, so that the next run must count them.
        """
        with self._locked() as (connection, _):
            if self._is_on_same_server(connection):
                self.job.advance(connection, read_through)
            state: dict[str, Any] = {
                "ended": True,
                "complete": True,
                "seen_at": self.job.database.now(connection),
            }
            state["reported_by"] = self.identity.scope if is_reported else None
            if connection.execute(self._me.values(state).returning(runs.c.lease)).scalar():
                connection.execute(self._me.values(revision=self.job.revise(connection)))
            self.job.delete_attempts(connection, self._mine & _IS_CLAIMED)
            earlier = (runs.c.job == self.job.id) & (runs.c.scope == self.identity.scope) & runs.c.complete
            earlier &= runs.c.reported_by.is_(None) & runs.c.lease.is_not(None)
            if is_reported and connection.execute(sa.select(runs.c.id).where(earlier)).first():
                reported = {"reported_by": self.identity.scope, "revision": self.job.revise(connection)}
                connection.execute(runs.update().where(earlier).values(reported))
        send_marks.remove(self.identity.id)

    @reconnecting
    def beat(self, read_through: float | None) -> list[Attempt]:
        """Show that this run lives. Returns the attempts that it has taken over from runs that do not.

        Args:
            read_through: If this run holds the lease on Cargo, a time on Cargo's clock before which no
                other journal's run can have sent anything unnoticed.
        """
        with self._locked() as (connection, now):
            self._require_same_server(connection)
            # After a stall of our own, the others may only have been waiting for the same lock.
            punctual, self._beat_at = now - self._beat_at < LEASE_ON_THIS_HOST / 2, now
            self.job.advance(connection, read_through)
            owners = sa.select(attempts.c.owner).where(self._in_job, ~self._mine).distinct()
            silences: dict[str, float] = {}
            for owner in connection.scalars(owners).all():
                silences |= self._take_over(connection, owner, now, punctual)
            if not self._may_have_inherited:
                return []
            taken = self.job.read_attempts(connection, self._mine & (attempts.c.sender != self.identity.id))
            elsewhere = runs.c.host.is_(None) | (runs.c.journal != self.job.database.identity)
            others = sa.select(runs.c.id).where(runs.c.job == self.job.id, elsewhere)
            has_other_journals = connection.execute(others.limit(1)).first() is not None
        self._may_have_inherited = False
        taken = [attempt for attempt in taken if attempt.id not in self._handed_over]
        for attempt in taken:
            self._handed_over.add(attempt.id)
            attempt.silent_for = silences.get(attempt.id, 0.0)
            attempt.may_be_released_elsewhere = has_other_journals
        return taken

    @reconnecting
    def claim(self, candidates: Candidates, room: int, caps: Mapping[Limit, float], now: float) -> Claim:
        """Make up to `room` messages of keys that nobody has answered or taken, as far as caps allow."""
        claim, name = Claim(), f"{self.identity.id}-{uuid.uuid4().hex[:12]}"
        route, ramp = candidates.route, self._ramps[candidates.rows]
        with self._locked() as (connection, _):
            self._require_same_server(connection)
            if self._unfinished_claim:  # It may have been committed just as the connection broke.
                self.job.delete_attempts(connection, attempts.c.id.startswith(self._unfinished_claim))
            self._unfinished_claim = name
            demand = None
            if caps:
                queued = math.ceil(len(candidates.keys) / candidates.rows)
                room, claim.limit, demand = self._allowed(connection, caps, room, queued, ramp)
            free, stored = self._sort_out(connection, candidates, room * candidates.rows, claim)
            messages, claim.demand = candidates.group(free)[:room], demand if free else None
            claim.attempts = [
                Attempt.of(f"{name}-{number}", route, its_messages, self.identity, now)
                for number, its_messages in enumerate(_by_attempt(messages, route))
            ]
            self.job.insert_attempts(connection, claim.attempts, self.identity.id)
        self._unfinished_claim = None
        for attempt in claim.attempts:
            attempt.earlier = stored
            ramp.start(attempt.id, attempt.size)
        return claim

    @reconnecting
    def commit(self, changes: Changes) -> None:
        with self._locked() as (connection, now):
            self.job.insert_attempts(connection, changes.added, self.identity.id)
            if changes.saved:
                connection.execute(self._save, list(changes.saved.values()))
            if changes.stuck:
                connection.execute(self._save, [{"attempt": name, "stuck": True} for name in changes.stuck])
            ended = [*changes.released, *(each.attempt for each in changes.settled)]
            was_cancelled = dict(by_keys(connection, self._remove, [attempt.id for attempt in ended]))
            list(by_keys(connection, self._remove_rows, [key for attempt in ended for key in attempt.keys]))
            # An attempt that is gone already was settled by a commit whose reply was lost.
            if settled := [each for each in changes.settled if each.attempt.id in was_cancelled]:
                self._settle(connection, settled, was_cancelled, now)
        if any(state["phase"] == Phase.SENDING.value for state in changes.saved.values()):
            send_marks.mark(self.identity.id, now)
        for ramp in self._ramps.values():
            for attempt in ended:
                ramp.end(attempt.id, (half.id for half in changes.added if half.id[:-1] == attempt.id))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[tuple[sa.Connection, float]]:
        """A transaction on the job that also renews this run's hold on it, and the journal's time."""
        with self.job.locked() as (connection, _):
            confirmed, now = (time.monotonic(), time.time()), self.job.database.now(connection)
            if (
                row := connection.execute(self._touch, {"now": now, "last": self._touched_at}).first()
            ) is None:
                raise TakenOverError(
                    "Another run has taken over this one's work, or its journal was restored."
                )
            self.told_to_cancel = row.told_to_cancel
            yield connection, now
        (self._confirmed_at, self._confirmed_on_wall), self._touched_at = confirmed, now

    def _is_on_same_server(self, connection: sa.Connection) -> bool:
        """A standby may lack another worker's last claims, although it has all of this one's."""
        return self.job.database.server_started_at(connection) == self._server_started_at

    def _require_same_server(self, connection: sa.Connection) -> None:
        if not self._is_on_same_server(connection):
            raise TakenOverError("The journal's server has restarted.")

    def _take_over(
        self, connection: sa.Connection, owner: str, now: float, punctual: bool
    ) -> dict[str, float]:
        """Take an owner's attempts if it has ended or died. Returns how long ago each could last be sent."""
        its_run = (runs.c.job == self.job.id) & (runs.c.id == owner)
        last_send = 0.0
        if run := connection.execute(sa.select(runs).where(its_run)).first():
            if not run.ended and (not punctual or is_alive(self.job.database, run, now)):
                return {}
            if run.journal == self.job.database.identity and not (run.ended or run.complete):
                has_all = self.job.watch.has_all_sends(connection, run)
                if has_all is False or (has_all is None and run.lease):
                    raise TakenOverError("The journal may not have all that another of its runs has sent.")
            last_send = self.job.end_run(connection, run, now)
        theirs = attempts.c.owner == owner
        self.job.delete_attempts(connection, theirs & _IS_CLAIMED)
        self._may_have_inherited = True
        taking = attempts.update().where(self._in_job, theirs).values(owner=self.identity.id, stuck=False)
        return dict.fromkeys(connection.scalars(taking.returning(attempts.c.id)), max(0.0, now - last_send))

    def _allowed(
        self, connection: sa.Connection, caps: Mapping[Limit, float], room: int, queued: int, ramp: Ramp
    ) -> tuple[int, Limit | None, Demand | None]:
        """How many messages the caps allow now, the cap that was reached, and the demand on a budget."""
        mine, scope, job = self._spending(connection)
        counted: dict[Limit, Spend] = {"max_credits": scope, "max_job_credits": job, "budget": mine}
        every = [Cap(name, credits, counted[name]) for name, credits in caps.items()]
        allowed, limit = allowance(every, mine, job, ramp)
        demand = None
        if "budget" in caps:
            otherwise, _ = allowance([cap for cap in every if cap.name != "budget"], mine, job, ramp)
            demand = Demand.of(mine, job, min(otherwise, room, queued))
        return min(room, int(allowed)), limit, demand

    def _sort_out(
        self, connection: sa.Connection, candidates: Candidates, wanted: int, claim: Claim
    ) -> tuple[list[bytes], dict[bytes, Answer]]:
        """Go through the keys until more than `wanted` are free. Returns those, and their stored outcomes."""
        free: list[bytes] = []
        stored: dict[bytes, Answer] = {}
        for start in range(0, len(candidates.keys), step := wanted + _SPARE_KEYS):
            keys = candidates.keys[start : start + step]
            holders = {row.key: row.stuck for row in by_keys(connection, self._holders, keys)}
            stored |= (own := self.job.read_answers(connection, keys))
            standing = self.answers.with_reused(connection, keys, own)
            for key in keys:
                if key in holders:
                    (claim.stuck if holders[key] else claim.busy).append(key)
                elif not self._policy.needs_sending(earlier := standing.get(key)):
                    claim.done.append(key)
                else:
                    (free if candidates.size_for(earlier) >= candidates.size else claim.busy).append(key)
            if len(free) > wanted:
                break
        return free, stored

    def _spending(self, connection: sa.Connection) -> tuple[Spend, Spend, Spend]:
        """This run's spending, its scope's, and the job's."""
        unbooked = sa.select(attempts.c.sender, sa.func.sum(attempts.c.size)).where(
            self._in_job, ~attempts.c.is_booked
        )
        in_flight = {row[0]: row[1] for row in connection.execute(unbooked.group_by(attempts.c.sender))}
        mine, scope, job = Spend(), Spend(), Spend()
        for run in connection.execute(sa.select(runs).where(runs.c.job == self.job.id)):
            # One dear answer of an earlier night must not hold back every later one.
            is_recent = run.scope == self.identity.scope or run.seen_at >= self._policy.started_at
            is_recent |= run.id in self.runs_of_budget
            spend = Spend(
                run.spent, run.priced, run.unpriced, in_flight.get(run.id, 0), run.dearest * is_recent
            )
            job.add(spend)
            if run.scope == self.identity.scope:
                scope.add(spend)
            if run.id == self.identity.id:
                mine = spend
        return mine, scope, job

    def _settle(
        self, connection: sa.Connection, settled: list[Settlement], was_cancelled: dict[str, bool], now: float
    ) -> None:
        unseen: list[list[Outcome]] = []
        inherited = [each.attempt for each in settled if each.attempt.sender is not self.identity]
        stored = self.job.read_answers(connection, [key for attempt in inherited for key in attempt.keys])
        entries: dict[bytes, Answer] = {}
        for attempt, outcomes, age in settled:
            is_own = attempt.sender is self.identity
            scope = attempt.sender.scope if attempt.adopted else self.identity.scope
            answered_at = now - age if attempt.adopted else now
            # A batch's total is all that Cargo says of its cost. Only packs make a row's share worth showing.
            shows_cost = attempt.route == "chat" or bool(attempt.packs) or self._policy.is_packed
            unseen.append([])
            for key, outcome in zip(attempt.keys, outcomes, strict=True):
                status, text, error, cost, _, pack, pack_size, _, details = outcome
                if status == "cancelled" and was_cancelled[attempt.id]:
                    status = "interrupted"
                elif status == "answered":  # For `jobs show`, which has no schema. A run judges afresh.
                    error = self._policy.judge(text or "")[1]
                chat = None if status in ("refused", "not_sent") else attempt.chat
                credits = cost if shows_cost else None
                rest = pack, pack_size, json.dumps(details, separators=(",", ":")) if details else None
                entry = Answer(
                    key, status, encode(text), encode(error), credits, chat, scope, answered_at, *rest
                )
                earlier = entries.get(key) or (attempt.earlier if is_own else stored).get(key)
                if not is_own and earlier and _has_outcome(earlier, entry, now - age):
                    continue  # Another journal has collected it, and a checkpoint has brought it here.
                unseen[-1].append(outcome)
                if earlier:
                    entry = self._after(earlier, entry) if is_own else self._beside(earlier, entry, now - age)
                entries[key] = entry
        revision = self.job.revise(connection)
        self.job.store_answers(connection, list(entries.values()), revision)
        self._book(connection, settled, unseen, revision)

    def _book(
        self, connection: sa.Connection, settled: list[Settlement], unseen: list[list[Outcome]], revision: int
    ) -> None:
        """Add to their runs' totals what these attempts cost, unless another journal has done so.

        Args:
            unseen: For each attempt, the outcomes that were not stored yet. That tells for a chat. Two
                batches can give a row the same outcome, so each run lists those that are booked.
        """
        spending: defaultdict[str, Spend] = defaultdict(Spend)
        batches = self.job.booked_batches(connection, (each.attempt for each in settled))
        for (attempt, outcomes, _), new_outcomes in zip(settled, unseen, strict=True):
            if attempt.is_booked:
                continue
            spend, booked = Spend(), batches.get(attempt.sender.id)
            if booked is None or attempt.route == "chat" or attempt.remote is None:
                spend.book_rows(new_outcomes)
            elif attempt.id not in booked:
                spend.book_rows(outcomes)
                booked[attempt.id] = spend.spent
            spending[attempt.sender.id].add(spend)
        for run, more in spending.items():
            values: dict[str, Any] = {"run": run, "revision": revision, "its_dearest": more.dearest}
            values |= {"more_spent": more.spent, "more_priced": more.priced, "more_unpriced": more.unpriced}
            connection.execute(
                self._add_spending, values | ({"batches": batches[run]} if run in batches else {})
            )

    def _after(self, earlier: Answer, entry: Answer) -> Answer:
        """What to store when a prompt that was asked again gets its new outcome."""
        best = self._policy.best(earlier)._replace(older=None)
        kept = earlier.unused_around(None)
        if best.status not in RESUMED:
            kept += [best, *(each for each in earlier.unused_around(best) if each not in kept)]
        if not self._policy.is_valid(best):  # Any of them may be valid under another schema.
            kept += answers_to_keep(each for each in earlier.history() if each != best)
        return entry.with_older(kept)

    def _beside(self, earlier: Answer, entry: Answer, sent_at: float) -> Answer:
        """What to store for another run's attempt, which may be older than what the prompt has."""
        if (
            earlier.answered_at > sent_at - CLOCK_MARGIN
            and entry.text is None
            and not entry.is_unused
            and self._policy.is_valid(earlier)
        ):
            return earlier
        if earlier.answered_at > sent_at + CLOCK_MARGIN:
            entry = entry._replace(answered_at=sent_at)
        return merge(entry.key, [entry, earlier])


def _has_outcome(stored: Answer, entry: Answer, sent_at: float) -> bool:
    """Whether `stored` holds the very outcome that `entry` does."""
    if entry.pack:
        return any(old.pack == entry.pack and old.status != "unknown" for old in stored.history())
    if entry.chat:
        return any(old.chat == entry.chat and old.status != "unknown" for old in stored.history())
    is_later = stored.answered_at > sent_at - CLOCK_MARGIN
    is_same = stored.text == entry.text and (entry.status == "answered" or stored.error == entry.error)
    return is_later and is_same and (stored.chat, stored.pack) == (None, None)


def _by_attempt(messages: list[list[bytes]], route: Via) -> list[list[list[bytes]]]:
    """The messages of each attempt. A batch's records share a schema, so its packs and lone rows go apart."""
    if route == "chat":
        return [[message] for message in messages]
    packs, alone = (
        [each for each in messages if is_pack(each)],
        [each for each in messages if not is_pack(each)],
    )
    return [batch for batch in (packs, alone) if batch]
