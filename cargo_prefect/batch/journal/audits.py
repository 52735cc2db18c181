"""The audit's part of the journal: its trials' answers, its verdicts, and filing the first by the second."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import sqlalchemy as sa

from cargo_prefect.batch.answers import RESUMED, Answer, Policy, encode, merge
from cargo_prefect.batch.journal.database import reconnecting
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.schema import answers, verdicts
from cargo_prefect.batch.keys import is_trial, row_key, trial_range

_DROPPED = encode("Its packed answer was part of the audit, and was not used.")


@dataclass(frozen=True)
class Verdict:
    """What the audit of one pack size found. It is part of the journal's format."""

    subject: str
    """A digest of the agent's settings, the prompt and the schema."""
    size: int
    comparison: str
    """How answers were compared."""
    target: float
    outcome: Literal["passed", "failed", "undecided"]
    """Undecided if the rows ran out first, or most packs gave nothing to compare."""
    sample: int
    agreed: int
    bound: float
    credits: float
    """Of its single answers, and of its packs unless it passed."""
    price: float | None
    """Of a row that is asked alone, without the server route's fee."""
    disagreements: list[list[str]]
    """A few, each a row's key and its packed and single answers."""
    decided_at: float


class Audits:
    """One job's audits."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @reconnecting
    def verdicts(self, subject: str) -> list[Verdict]:
        """Oldest first."""
        query = sa.select(verdicts.c.verdict).where(
            verdicts.c.job == self._job.id, verdicts.c.subject == subject
        )
        with self._job.reading() as connection:
            found = [Verdict(**json.loads(text)) for text in connection.scalars(query)]
        return sorted(found, key=lambda verdict: verdict.decided_at)

    @reconnecting
    def trials(self, subject: str) -> list[Answer]:
        """The newest outcome of each of a subject's trials."""
        query = sa.select(*(answers.c[name] for name in Answer._fields)).where(
            answers.c.job == self._job.id, answers.c.key.between(*trial_range(subject))
        )
        with self._job.reading() as connection:
            return [
                Answer._make(row)._replace(older=None)
                for row in connection.execute(query)
                if is_trial(row.key)
            ]

    @reconnecting
    def add(self, verdict: Verdict) -> None:
        """Store a verdict, unless another run has stored one on the same question."""
        with self._job.locked() as (connection, _):
            insert_verdicts(self._job, connection, [asdict(verdict)], self._job.revise(connection))

    @reconnecting
    def file(self, trials: list[Answer], passed: bool, decided_at: float, policy: Policy) -> None:
        """File an audit's trials under their rows' keys. Doing this again changes nothing.

        If it passed, a trial's answer becomes that of a row which has none. Every other trial is filed as
        unused, which keeps its cost with the row.
        """
        with self._job.locked() as (connection, _):
            stored = self._job.read_answers(connection, [row_key(trial.key) for trial in trials])
            changed = []
            for trial in trials:
                own = stored.get(row_key(trial.key))
                history = own.history() if own else []
                if passed and trial.status == "answered" and not policy.has_answer(own):
                    changed.append(_as_answer(trial, history))
                elif not any(each.pack == trial.pack or each.answered_at > decided_at for each in history):
                    unused = trial._replace(status="unused", text=None, error=trial.error or _DROPPED)
                    changed.append(merge(row_key(trial.key), [unused, *history]))
            if changed:
                self._job.store_answers(connection, changed, self._job.revise(connection))


def read_verdicts(job: Job, connection: sa.Connection, since: int) -> list[dict[str, Any]]:
    query = sa.select(verdicts.c.verdict).where(verdicts.c.job == job.id, verdicts.c.revision > since)
    return [json.loads(text) for text in connection.scalars(query)]


def insert_verdicts(
    job: Job, connection: sa.Connection, found: Iterable[dict[str, Any]], revision: int
) -> None:
    for verdict in found:
        row = {
            "job": job.id,
            "subject": verdict["subject"],
            "pack_size": verdict["size"],
            "revision": revision,
        }
        row |= {"criterion": f"{verdict['comparison']} {verdict['target']}", "verdict": json.dumps(verdict)}
        connection.execute(job.database.insert(verdicts).values(row).on_conflict_do_nothing())


def _as_answer(trial: Answer, history: list[Answer]) -> Answer:
    """A row's outcomes with its trial's answer as the newest. The row may since have failed alone."""
    replaced = [
        each._replace(status="unused")
        if each.answered_at > trial.answered_at and each.status not in RESUMED
        else each
        for each in history
    ]
    latest = max(each.answered_at for each in [trial, *history])
    return merge(row_key(trial.key), [trial._replace(answered_at=latest), *replaced])
