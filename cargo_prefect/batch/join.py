"""Joining a job's answers back onto the input's rows, each row by its own key."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cargo_prefect.api.errors import InvalidAnswerError
from cargo_prefect.batch.answers import Answer, Policy, decode
from cargo_prefect.batch.copied_rows import WHOLE
from cargo_prefect.batch.corrections import Correction, Corrections
from cargo_prefect.batch.intake import Intake
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.layout import FAILURES, Status
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.rows import AS_GIVEN, GivenAnswer, ResultRows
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
    corrections: Corrections,
    policy: Policy,
    scopes: set[str],
    totals: Totals,
    unjudged_before: float,
) -> int:
    """Fill in `result` and its `rows` from the journal. Failures of `scopes` count as new.

    Args:
        unjudged_before: As in `Definition`.

    Returns:
        How many of the rows' answers this call paid for.
    """
    join = _Join(
        result, policy, corrections, scopes, answers.job.open_keys(), set(totals.tried), unjudged_before
    )
    step, keeps_texts = rows.layout.steps[-1], rows.schema is not None
    status_column, answer_column, error_column = step.status, step.answer, step.error
    credits_column, chat_column, correction_of = step.credits, step.chat, corrections.by_prompt.get
    replaced = step.clashes(intake.columns)
    for (keys, prompts, page), skipped in zip(intake.pages(), intake.skipped, strict=True):
        stored, texts = answers.of(keys), []
        for row in [*page, *(row for _, row, _ in skipped)] if replaced else ():
            for column in replaced:
                row.pop(column, None)
        for key, prompt, row in zip(keys, prompts, page, strict=True):
            newest = stored.get(key)
            status, value, error, paid, is_corrected, basis = join.outcome(key, newest, correction_of(prompt))
            row[status_column], row[answer_column], row[error_column] = status, value, error
            credits, row[chat_column] = (paid.credits, paid.chat) if paid else (None, None)
            if newest and (newest.older or newest.is_unused):
                credits = join.credits_with_unused(newest, paid)
            row[credits_column] = credits and round(credits, 9)
            if step.corrected:
                row[step.corrected] = is_corrected
            if step.details:
                _add_details(row, step.details, paid)
            if isinstance(value, dict):
                step.note_fields(value)
            if keeps_texts:
                texts.append(basis if is_corrected else decode(paid.text) if paid else None)
                if is_corrected:
                    changes_it = not basis or value != policy.judge(basis)[0]
                    fields = corrections.by_prompt[prompt].fields
                    given = GivenAnswer.corrected(prompt, fields, basis, changes_it=changes_it)
                    row[AS_GIVEN] = row.get(AS_GIVEN, {}) | {answer_column: given}
        for place, row, reason in skipped:
            page.insert(
                place, row | dict.fromkeys(step.added) | {status_column: "skipped", error_column: reason}
            )
            texts.insert(place, None)
        rows.as_given.append([row.pop(AS_GIVEN, None) for row in page])
        rows.pages.append(page)
        if keeps_texts:
            rows.texts.append(texts)
    paid_for = totals.paid_for + len(totals.tried) - len(join.tried)
    result.causes = dict(join.causes.most_common(_CAUSES))
    result.reused, result.asked_again = max(0, join.served - paid_for), sum(join.asked_again.values())
    rows.is_from_excel = intake.is_from_excel
    result._rows = rows
    return paid_for


@dataclass
class _Join:
    """Picks each row's outcome, and counts it."""

    result: BatchResult[Any]
    policy: Policy
    corrections: Corrections
    scopes: set[str]
    still_open: set[bytes]
    tried: set[bytes]
    """The rows that this call paid for only as trials, until each is met with an answer."""
    unjudged_before: float
    served: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    asked_again: dict[bytes, int] = field(default_factory=dict)

    def outcome(self, key: bytes, newest: Answer | None, correction: Correction | None) -> _Shown:
        result, policy, is_open = self.result, self.policy, key in self.still_open
        if correction and not correction.lacking:
            best = newest and policy.best(newest)
            if not _is_copied_failure(correction, best):
                result.counts["success"] += 1
                result.corrected += 1
                value, text = self.corrections.over(
                    correction, best if best and policy.is_valid(best) else None
                )
                return _Shown("success", value, None, best, True, text)
            correction = None
        shown = latest = _read(newest, is_open, policy)
        if latest.status != "success" and newest and (kept := _fall_back(newest, latest, policy)):
            # The newest outcome is worse than an older one, which the row goes on showing.
            shown = kept
            result.stale += shown.status == "success" and shown.error is not None
            result._unsent_refreshes += latest.status == "not_sent" and policy.needs_sending(newest)
        is_spoilt = False
        if correction:
            before, shown = shown, self._corrected(correction, shown)
            is_spoilt = before.status == "success" != shown.status
            latest = shown if before is latest or is_spoilt else latest
        status, error, paid = shown.status, shown.error, shown.paid
        result.counts[status] += 1
        is_amiss = status != "success" or error is not None
        if is_spoilt or (is_amiss if is_open else newest and newest.scope in self.scopes):
            result.asked += latest.status != "not_sent"
            result.new_failures += latest.status in FAILURES
        elif status == "invalid" and paid and paid.error is None:  # It was valid when it arrived.
            result._no_longer_valid += paid.answered_at >= self.unjudged_before
        if paid is not None and paid.status != "refused":
            self.served += 1
            self.tried.discard(key)
        if status in FAILURES:
            self.causes[(error or status)[:200] if len(self.causes) < 10_000 else status] += 1
        return shown

    def _corrected(self, correction: Correction, shown: _Shown) -> _Shown:
        """An outcome with a correction in place of some of its fields."""
        if not (shown.paid and shown.status in ("success", "invalid")):
            waits = f"The correction at {correction.place} is not used, as it leaves fields to the agent."
            return shown._replace(error=f"{shown.error or ''} {waits}".lstrip())
        try:
            value, basis = self.corrections.over(correction, shown.paid)
        except InvalidAnswerError as problem:
            error = f"The correction at {correction.place} does not fit the rest of its answer. {problem}"
            return shown._replace(status="invalid", value=decode(shown.paid.text), error=error)
        self.result.corrected += 1
        return _Shown(
            "success", value, shown.error if shown.status == "success" else None, shown.paid, True, basis
        )

    def credits_with_unused(self, newest: Answer, paid: Answer | None) -> float | None:
        """What a row's outcome cost, with its shares of the packs that gave it none."""
        if unused := newest.unused_around(paid):
            self.asked_again[newest.key] = len(unused) - (paid is None)
        costs = [each.credits for each in ([paid, *unused] if paid else unused) if each.credits is not None]
        return sum(costs) if costs else None


def _add_details(row: Row, columns: dict[str, str], paid: Answer | None) -> None:
    details = json.loads(paid.details) if paid and paid.details else {}
    row.update((column, details.get(name)) for name, column in columns.items())


class _Shown(NamedTuple):
    status: Status
    value: Any = None
    error: str | None = None
    paid: Answer | None = None
    is_corrected: bool = False
    basis: str | None = None
    """If it is, the valid answer that the correction is laid over, if there is one."""


def _is_copied_failure(correction: Correction, outcome: Answer | None) -> bool:
    """Whether a correction is only the text that a failed message left in the output."""
    is_failure = outcome and outcome.status != "answered" and outcome.text
    return bool(outcome and is_failure and correction.fields.get(WHOLE) == decode(outcome.text))


def _read(answer: Answer | None, is_open: bool, policy: Policy) -> _Shown:
    if is_open:
        return _Shown("unknown", error=_STILL_OPEN)
    return _Shown("not_sent") if answer is None or policy.is_expired(answer) else _show(answer, policy)


def _show(answer: Answer, policy: Policy) -> _Shown:
    if answer.status == "answered":
        value, problem = policy.judge_stored(answer)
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
