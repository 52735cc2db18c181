"""What a bulk run returns, and joining the answers back onto the input's rows."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, Field, PrivateAttr

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.answers import Answer, Policy, decode
from cargo_prefect.batch.intake import Intake, Row
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.packing.audit import Audit
from cargo_prefect.batch.scheduler import StopReason
from cargo_prefect.batch.spool import Spool
from cargo_prefect.batch.tally import Totals
from cargo_prefect.records import Output

Status = Literal["success", "error", "invalid", "cancelled", "not_sent", "unknown"]

FAILURES: tuple[Status, ...] = ("error", "invalid", "cancelled", "unknown")

_SHOWN: dict[str, Status] = {"interrupted": "cancelled", "refused": "error", "unused": "not_sent"}
_STILL_OPEN = "Its outcome has not been read from Cargo yet. Run the job again to pick it up."
_CAUSES = 10


class BatchResult(BaseModel):
    """The counts of a bulk run. Its rows stay on disk until `rows()` reads them."""

    job: str
    agent_name: str
    agent_url: str
    total: int = 0
    """Input rows."""
    counts: dict[Status, int] = Field(default_factory=lambda: dict.fromkeys(get_args(Status), 0))
    sent: int = 0
    """Prompts that this run paid for. With `pack`, one that was asked again counts again."""
    reused: int = 0
    """Rows served by an earlier run, another worker or an equal row."""
    credits: float = 0.0
    unpriced: int = 0
    """Records that `credits` leaves out, because Cargo did not say what they cost."""
    asked: int = 0
    """Rows that this flow run asked, in any of its tasks and attempts."""
    new_failures: int = 0
    """Those of them that failed."""
    stale: int = 0
    """Rows that show an answer older than `max_age`, since no newer one could be had."""
    causes: dict[str, int] = Field(default={}, repr=False)
    """The commonest errors, and how many rows have each."""
    pack_size: int | None = None
    """With `pack`, the most rows that the job puts in one message. 1 if they go alone after all."""
    audit: Audit | None = None
    """With `pack`, the job's audit, if it has had one."""
    asked_again: int = 0
    """How often these rows were paid for a second time, in any run: for the audit, or after a bad pack."""
    saved: float | None = None
    """What this run's rows would have cost alone, at the price that the audit found, less `credits`."""
    seconds: float = 0.0
    stopped: StopReason | None = None
    output: str | None = None
    column_prefix: str = Field(default="cargo_", repr=False)
    new: int | None = None
    """In a dry run, how many prompts a real one would send."""
    new_messages: int | None = None
    """In a dry run with `pack`, about how many messages they would take, if an audit that is due passes."""
    prompts: list[str] = Field(default=[], repr=False)
    """In a dry run, the first few."""

    _rows: Spool[list[Row]] | None = PrivateAttr(None)
    _layout: "Layout | None" = PrivateAttr(None)
    _unsent_refreshes: int = PrivateAttr(0)
    _paid_for: int = PrivateAttr(0)

    @property
    def failed(self) -> int:
        return sum(self.counts[status] for status in FAILURES)

    @property
    def is_complete(self) -> bool:
        """Whether every row that was due has been asked, with whatever outcome."""
        return not (self.stopped or self.counts["not_sent"] or self._unsent_refreshes)

    def compare_with(self, single_price: float) -> None:
        """Work out `saved`, from a row's price alone. A stopped run has paid for more than it shows."""
        if self.sent and not (self.unpriced or self.stopped):
            self.saved = round(single_price * self._paid_for - self.credits, 9)

    def rows(self, *statuses: Status) -> Iterator[Row]:
        """Each input row with its result columns, in input order; only those of `statuses`, if given."""
        column = f"{self.column_prefix}status"
        for page in self._spool():
            yield from (row for row in page if row[column] in statuses) if statuses else page

    def write(self, to: Any, *statuses: Status) -> None:
        """Write the rows, or those of `statuses`, to another file."""
        self.write_to(Output(to, source=()), *statuses)

    def write_to(self, output: Output, *statuses: Status) -> None:
        self._spool()
        assert self._layout
        output.write(self._layout.columns(output.nested), _Rows(self, self._layout, output.nested, statuses))

    def summary(self) -> str:
        if self.new is not None:
            packed = ""
            if self.new and self.new_messages:
                how = f"with packs of {self.pack_size}" if self.pack_size != 1 else "as they would go alone"
                packed = f" in about {self.new_messages:,} messages, {how}"
            return f"Dry run: {self.total:,} rows, {self.new:,} new prompts{packed}. Nothing was sent."
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items() if count)
        unpriced = f" and {self.unpriced:,} records of unknown cost" if self.unpriced else ""
        stale = f"; {self.stale:,} could not be refreshed" if self.stale else ""
        return (
            f"{self.total:,} rows{': ' if counts else ''}{counts}{stale}. "
            f"Sent {self.sent:,}, reused {self.reused:,}, {self.credits:,.6g} credits{unpriced}."
            + self._packing()
        )

    def _packing(self) -> str:
        if not (self.pack_size and self.sent):
            return ""
        facts = [self.audit.summary()] if self.audit else []
        if self.pack_size > 1:
            facts.append(f"Up to {self.pack_size} rows went in a message.")
        elif not self.stopped:
            facts.append(
                "Rows went alone."
                if self.audit
                else "Rows went alone: too few to repay an audit, or too long."
            )
        if self.asked_again:
            facts.append(f"Rows were asked again {self.asked_again:,} times.")
        if self.saved is not None:
            facts.append(
                f"Packing {'saved' if self.saved >= 0 else 'lost'} about {abs(self.saved):,.3g} credits."
            )
        return "".join(f" {fact}" for fact in facts)

    def _spool(self) -> Spool[list[Row]]:
        if self._rows is None:
            raise InputError("A stored result, or a dry run's, has only counts. Read the output file.")
        return self._rows


class Layout:
    """The output's columns."""

    def __init__(self, inputs: list[str], prefix: str, fields: list[str]) -> None:
        self.inputs = inputs
        self.added = [prefix + name for name in ("status", "answer", "error", "credits", "chat")]
        self.answer = self.added[1]
        self.fields = {field: f"{self.answer}.{field}" for field in fields}
        taken = {name.casefold() for name in self.added}
        for column in inputs:
            if column.casefold() in taken or column.casefold().startswith(f"{self.answer.casefold()}."):
                raise InputError(
                    f"The input already has a column {column!r}, which the results would overwrite. "
                    "Set `column_prefix` to something else."
                )

    def columns(self, nested: bool) -> list[str]:
        return [*self.inputs, *self.added[:2], *([] if nested else self.fields.values()), *self.added[2:]]

    def flatten(self, row: Row) -> Row:
        if isinstance(answer := row[self.answer], dict):
            row[self.answer] = None
            for field, value in answer.items():
                row[self.fields[field]] = value
        return row


class _Rows:
    def __init__(
        self, result: BatchResult, layout: Layout, nested: bool, statuses: tuple[Status, ...]
    ) -> None:
        self._result, self._layout, self._nested, self._statuses = result, layout, nested, statuses

    def __iter__(self) -> Iterator[Row]:
        rows = self._result.rows(*self._statuses)
        return rows if self._nested else map(self._layout.flatten, rows)


def join_answers(
    result: BatchResult,
    intake: Intake,
    layout: Layout,
    answers: RowAnswers,
    policy: Policy,
    scopes: set[str],
    totals: Totals,
) -> None:
    """Fill in `result` from the journal, each row by its own key. Failures of `scopes` count as new."""
    spool: Spool[list[Row]] = Spool()
    still_open = answers.job.open_keys()
    causes: Counter[str] = Counter()
    served, tried, asked_again = 0, set(totals.tried), dict[bytes, int]()
    status_column, answer_column, error_column, credits_column, chat_column = layout.added
    for keys, _, rows in intake.pages():
        stored = answers.of(keys)
        for key, row in zip(keys, rows, strict=True):
            newest = stored.get(key)
            status, value, error, paid = latest = _read(newest, key in still_open, policy)
            is_new = key in still_open or (newest is not None and newest.scope in scopes)
            if status != "success" and newest and (kept := _fall_back(newest, latest, policy)):
                # The newest outcome is worse than an older one, which the row goes on showing.
                status, value, error, paid = kept
                result.stale += status == "success" and error is not None
                result._unsent_refreshes += latest.status == "not_sent" and policy.needs_sending(newest)
            row[status_column], row[answer_column], row[error_column] = status, value, error
            row[credits_column], row[chat_column] = (paid.credits, paid.chat) if paid else (None, None)
            if newest and (newest.older or newest.is_unused) and (unused := newest.unused_around(paid)):
                costs = [
                    each.credits for each in ([paid, *unused] if paid else unused) if each.credits is not None
                ]
                row[credits_column], asked_again[key] = (
                    sum(costs) if costs else None,
                    len(unused) - (not paid),
                )
            result.counts[status] += 1
            is_new = is_new and not (key in still_open and status == "success" and error is None)
            result.asked += is_new and latest.status != "not_sent"
            result.new_failures += is_new and latest.status in FAILURES
            if paid is not None and paid.status != "refused":
                served += 1
                tried.discard(key)
            if status in FAILURES:
                causes[(error or status)[:200] if len(causes) < 10_000 else status] += 1
            elif isinstance(value, dict) and not value.keys() <= layout.fields.keys():
                layout.fields |= {field: f"{answer_column}.{field}" for field in value}
        spool.append(rows)
    result.causes = dict(causes.most_common(_CAUSES))
    result._paid_for = totals.paid_for + len(totals.tried) - len(tried)
    result.reused, result.asked_again = max(0, served - result._paid_for), sum(asked_again.values())
    result._rows, result._layout = spool, layout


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


BatchResult.model_rebuild()
