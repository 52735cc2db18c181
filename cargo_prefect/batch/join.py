"""Joining a job's answers back onto the input's rows, each row by its own key."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cargo_prefect.batch.answers import Answer, Policy, decode
from cargo_prefect.batch.intake import Intake
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.layout import DETAILS, FAILURES, Status
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.rows import ResultRows
from cargo_prefect.batch.tally import Totals
from cargo_prefect.records.cells import Row

_SHOWN: dict[str, Status] = {"interrupted": "cancelled", "refused": "error", "unused": "not_sent"}
_STILL_OPEN = "Its outcome has not been read from Cargo yet. Run the job again to pick it up."
_CAUSES = 10


def join_answers(
    result: BatchResult[Any],
    rows: ResultRows,
    intake: Intake,
    answers: RowAnswers,
    policy: Policy,
    scopes: set[str],
    totals: Totals,
) -> int:
    """Fill in `result` and its `rows` from the journal. Failures of `scopes` count as new.

    Returns:
        How many of the rows' answers this call paid for.
    """
    join = _Join(result, policy, scopes, answers.job.open_keys(), set(totals.tried))
    step, keeps_texts = rows.layout.steps[-1], bool(rows.schema and rows.schema.model)
    status_column, answer_column, error_column, credits_column, chat_column, *details = step.added
    replaced = step.clashes(intake.columns)
    for (keys, _, page), skipped in zip(intake.pages(), intake.skipped, strict=True):
        stored, texts = answers.of(keys), []
        for row in [*page, *(row for _, row, _ in skipped)] if replaced else ():
            for column in replaced:
                row.pop(column, None)
        for key, row in zip(keys, page, strict=True):
            status, value, error, paid = join.outcome(key, newest := stored.get(key))
            row[status_column], row[answer_column], row[error_column] = status, value, error
            row[credits_column], row[chat_column] = (paid.credits, paid.chat) if paid else (None, None)
            if newest and (newest.older or newest.is_unused):
                row[credits_column] = join.credits_with_unused(newest, paid)
            if details:
                _add_details(row, details, paid)
            if isinstance(value, dict):
                step.note_fields(value)
            if keeps_texts:
                texts.append(decode(paid.text) if paid and status == "success" else None)
        for place, row, reason in skipped:
            page.insert(
                place, row | dict.fromkeys(step.added) | {status_column: "skipped", error_column: reason}
            )
            texts.insert(place, None)
        rows.pages.append(page)
        if keeps_texts:
            rows.texts.append(texts)
    paid_for = totals.paid_for + len(totals.tried) - len(join.tried)
    result.causes = dict(join.causes.most_common(_CAUSES))
    result.reused, result.asked_again = max(0, join.served - paid_for), sum(join.asked_again.values())
    result._rows = rows
    return paid_for


@dataclass
class _Join:
    """Picks each row's outcome, and counts it."""

    result: BatchResult[Any]
    policy: Policy
    scopes: set[str]
    still_open: set[bytes]
    tried: set[bytes]
    """The rows that this call paid for only as trials, until each is met with an answer."""
    served: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    asked_again: dict[bytes, int] = field(default_factory=dict)

    def outcome(self, key: bytes, newest: Answer | None) -> "_Shown":
        result, policy, is_open = self.result, self.policy, key in self.still_open
        shown = latest = _read(newest, is_open, policy)
        if latest.status != "success" and newest and (kept := _fall_back(newest, latest, policy)):
            # The newest outcome is worse than an older one, which the row goes on showing.
            shown = kept
            result.stale += shown.status == "success" and shown.error is not None
            result._unsent_refreshes += latest.status == "not_sent" and policy.needs_sending(newest)
        status, _, error, paid = shown
        result.counts[status] += 1
        if (status != "success" or error is not None) if is_open else newest and newest.scope in self.scopes:
            result.asked += latest.status != "not_sent"
            result.new_failures += latest.status in FAILURES
        if paid is not None and paid.status != "refused":
            self.served += 1
            self.tried.discard(key)
        if status in FAILURES:
            self.causes[(error or status)[:200] if len(self.causes) < 10_000 else status] += 1
        return shown

    def credits_with_unused(self, newest: Answer, paid: Answer | None) -> float | None:
        """What a row's outcome cost, with its shares of the packs that gave it none."""
        if unused := newest.unused_around(paid):
            self.asked_again[newest.key] = len(unused) - (paid is None)
        costs = [each.credits for each in ([paid, *unused] if paid else unused) if each.credits is not None]
        return sum(costs) if costs else None


def _add_details(row: Row, columns: list[str], paid: Answer | None) -> None:
    details = json.loads(paid.details) if paid and paid.details else {}
    row.update(zip(columns, map(details.get, DETAILS), strict=True))


class _Shown(NamedTuple):
    status: Status
    value: Any = None
    error: str | None = None
    paid: Answer | None = None


def _read(answer: Answer | None, is_open: bool, policy: Policy) -> _Shown:
    if is_open:
        return _Shown("unknown", error=_STILL_OPEN)
    return _Shown("not_sent") if answer is None or policy.is_expired(answer) else _show(answer, policy)


def _show(answer: Answer, policy: Policy) -> _Shown:
    if answer.status == "answered":
        value, problem = policy.judge(decode(answer.text) or "")
        return _Shown("invalid" if problem else "success", value, problem, answer)
    status: Any = _SHOWN.get(answer.status, answer.status)
    return _Shown(status, decode(answer.text), decode(answer.error), None if status == "not_sent" else answer)


def _fall_back(newest: Answer, latest: _Shown, policy: Policy) -> _Shown | None:
    """An older outcome that is better than the latest, if there is one."""
    if not (newest.older or latest.status == "unknown" or policy.is_expired(newest)):
        return None
    kept = _show(best := policy.best(newest), policy)
    if not policy.is_expired(best):
        return kept if kept.status == "success" or latest.status == "not_sent" else None
    if kept.status != "success":
        return None
    why = "was not sent." if latest.status == "not_sent" else f"failed: {latest.error}"
    return kept._replace(error=f"This answer is older than max_age. Its refresh {why}")
