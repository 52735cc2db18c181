"""The audit's part of the journal: its trials, what it found, and filing trials under their rows' keys."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from cargo_prefect.batch.answers import RESUMED, Answer, Policy, encode, merge
from cargo_prefect.batch.journal.database import reconnecting
from cargo_prefect.batch.journal.job import IS_ROW, Job
from cargo_prefect.batch.journal.schema import answers, audits
from cargo_prefect.batch.keys import PREFIX_BYTES, TRIAL_MARK, prefix_of, row_key

_DROPPED = encode("Its packed answer was part of an audit, and was not used.")


class Pair(NamedTuple):
    """A sampled row's two answers."""

    key: str
    packed: str
    single: str | None
    """None if it failed alone."""


class ComparedPack(NamedTuple):
    name: str
    size: int
    usable: int
    """How many of its rows got a valid answer."""
    pairs: list[Pair]


@dataclass(frozen=True)
class Findings:
    """What the audit of one pack size has to go by. It is part of the journal's format.

    It holds answers rather than a verdict, so that each run can judge them by its own target and comparison.
    """

    prefix: str
    """Of its trials' keys."""
    rank: int
    """How many sizes were looked at before it."""
    packs: list[ComparedPack]
    sample_credits: float
    wave_credits: float
    price: float | None
    """Of a row that is asked alone, without the server route's fee."""
    stored_at: float

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Findings:
        packs = [
            ComparedPack._make([*facts, list(map(Pair._make, pairs))]) for *facts, pairs in fields["packs"]
        ]
        return replace(cls(**fields), packs=packs)


class Audits:
    """One job's audits, each known by the prefix of its trials' keys."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @reconnecting
    def prefixes(self) -> set[bytes]:
        """Those of the audits that have a trial's outcome."""
        trials = answers.c.job == self._job.id, answers.c.key > TRIAL_MARK, ~IS_ROW
        query = sa.select(sa.func.substr(answers.c.key, 1, PREFIX_BYTES)).where(*trials).distinct()
        with self._job.reading() as connection:
            return set(connection.scalars(query))

    @reconnecting
    def without_findings(self) -> set[bytes]:
        """The prefixes of the audits that were cut short, or whose findings this journal never got."""
        if not (prefixes := self.prefixes()):
            return prefixes
        with self._job.reading() as connection:
            judged = connection.scalars(sa.select(audits.c.prefix).where(audits.c.job == self._job.id))
            return prefixes - set(map(bytes.fromhex, judged))

    @reconnecting
    def findings(self, start: bytes) -> list[Findings]:
        """The latest of each audit whose prefix has this start, oldest first."""
        query = sa.select(audits.c.findings).where(
            audits.c.job == self._job.id, audits.c.prefix.startswith(start.hex())
        )
        with self._job.reading() as connection:
            found = [Findings.from_json(json.loads(text)) for text in connection.scalars(query)]
        return sorted(found, key=lambda each: each.stored_at)

    @reconnecting
    def trials(self, prefix: bytes) -> list[Answer]:
        query = sa.select(*(answers.c[name] for name in Answer._fields)).where(
            answers.c.job == self._job.id, answers.c.key.between(prefix, prefix + b"\xff" * 17)
        )
        with self._job.reading() as connection:
            return [Answer._make(row) for row in connection.execute(query) if prefix_of(row.key) == prefix]

    @reconnecting
    def store(self, findings: Findings) -> None:
        with self._job.locked() as (connection, _):
            insert_findings(self._job, connection, [asdict(findings)], self._job.revise(connection))

    @reconnecting
    def file(self, prefix: bytes, policy: Policy, *, passed: bool) -> None:
        """File an audit's trials under their rows' keys. Doing this again changes nothing.

        If it passed, a trial's answer becomes that of a row which has none. Whatever else was paid for is
        filed as unused, which keeps its cost with the row.
        """
        trials = [trial for trial in self.trials(prefix) if not policy.is_expired(trial)]
        with self._job.locked() as (connection, _):
            stored = self._job.read_answers(connection, [row_key(trial.key) for trial in trials])
            changed = []
            for trial in trials:
                own = stored.get(key := row_key(trial.key))
                history = own.history() if own else []
                unfiled = [_unused(each) for each in trial.history() if _is_unfiled(each, history)]
                if passed and trial.status == "answered" and not policy.has_answer(own):
                    earlier = [each for each in unfiled if each.pack != trial.pack]
                    changed.append(merge(key, [*_as_answer(trial._replace(older=None), history), *earlier]))
                elif unfiled:
                    changed.append(merge(key, [*unfiled, *history]))
            if changed:
                self._job.store_answers(connection, changed, self._job.revise(connection))


def read_findings(job: Job, connection: sa.Connection, since: int) -> list[dict[str, Any]]:
    query = sa.select(audits.c.findings).where(audits.c.job == job.id, audits.c.revision > since)
    return [json.loads(text) for text in connection.scalars(query)]


def insert_findings(
    job: Job, connection: sa.Connection, found: Iterable[dict[str, Any]], revision: int
) -> None:
    """Store findings, each unless its audit has later ones."""
    for each in found:
        row = {"stored_at": each["stored_at"], "findings": json.dumps(each), "revision": revision}
        insert = job.database.insert(audits).values(job=job.id, prefix=each["prefix"], **row)
        is_later = audits.c.stored_at < each["stored_at"]
        connection.execute(
            insert.on_conflict_do_update(index_elements=["job", "prefix"], set_=row, where=is_later)
        )


def _is_unfiled(trial: Answer, history: list[Answer]) -> bool:
    """Whether a trial was paid for and its row lacks it. A row that was refreshed since has let it go."""
    later = sum(each.status not in RESUMED and each.answered_at > trial.answered_at for each in history)
    is_known = any(each.pack == trial.pack for each in history)
    return trial.status not in ("not_sent", "refused") and not is_known and later < 2


def _unused(trial: Answer) -> Answer:
    """Only a pack that failed the row holds it to a smaller one."""
    size = trial.pack_size if trial.status == "unused" else None
    return trial._replace(status="unused", text=None, error=trial.error or _DROPPED, pack_size=size)


def _as_answer(trial: Answer, history: list[Answer]) -> list[Answer]:
    """A row's outcomes with its trial's answer as the newest. The row may since have failed alone."""
    latest = max(each.answered_at for each in [trial, *history])
    failed = [each for each in history if each.answered_at > trial.answered_at and each.status not in RESUMED]
    rest = [each._replace(status="unused") if each in failed else each for each in history]
    return [trial._replace(answered_at=latest), *rest]
