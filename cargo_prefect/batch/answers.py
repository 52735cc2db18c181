"""A prompt's stored outcomes, and the policy that says which of them stand and which are asked again."""

import json
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from cargo_prefect.api.errors import InvalidAnswerError
from cargo_prefect.batch.keys import is_trial
from cargo_prefect.batch.options import CLOCK_MARGIN, BatchRequest
from cargo_prefect.chat.schema import OutputSchema

Stored = Literal[
    "answered",  # Whether it fits the schema is judged each time it is read.
    "error",
    "cancelled",
    "unknown",
    "interrupted",  # Cancelled with its run.
    "not_sent",  # For want of credits, or because no send landed.
    "refused",  # Cargo did not take it, so it cost nothing.
    "unused",  # Its pack was paid for, and gave it no answer that counts.
]
RESUMED: tuple[Stored, ...] = ("interrupted", "not_sent", "refused", "unused")
"""These leave nothing to keep, so the next run sends the prompt again unasked."""

_OLDER_KEPT, _UNUSED_KEPT = 8, 24


def encode(text: str | None) -> bytes | None:
    """Text as the journal holds it. An agent can write a lone surrogate, which strict UTF-8 refuses."""
    return None if text is None else text.encode("utf-8", "surrogatepass")


def decode(data: bytes | None) -> str | None:
    return None if data is None else data.decode("utf-8", "surrogatepass")


class Answer(NamedTuple):
    """The newest outcome of a prompt. Older ones stay with it, in case it is the worse."""

    key: bytes
    status: Stored
    text: bytes | None
    error: bytes | None
    credits: float | None
    chat: str | None
    scope: str | None
    answered_at: float
    pack: str | None = None
    """Names the message that it shared with other rows, if it did."""
    pack_size: int | None = None
    details: str | None = None
    """JSON with its sources, tokens and score, as far as Cargo gave them."""
    older: bytes | None = None
    """As JSON; read them with `history`."""

    @property
    def is_unused(self) -> bool:
        """Whether it is a share of a pack that was paid for, and that gave the row nothing."""
        return self.status == "unused" or (self.status == "interrupted" and self.pack is not None)

    def history(self) -> list[Answer]:
        """This outcome and the older ones, newest first."""
        if self.older is None:
            return [self]
        older = [
            Answer(self.key, status, encode(text), encode(error), *rest)
            for status, text, error, *rest in json.loads(self.older)
        ]
        return [self._replace(older=None), *older]

    def with_older(self, older: Iterable[Answer]) -> Answer:
        rows = [(a.status, decode(a.text), decode(a.error), *a[4:-1]) for a in older]
        return self._replace(older=json.dumps(rows).encode() if rows else None)

    def unused_around(self, outcome: Answer | None) -> list[Answer]:
        """The unused asks that led to one of the outcomes. For None, those since the newest that counts."""
        spell: list[Answer] = []
        is_met = outcome is None
        for each in self.history():
            if each.is_unused:
                spell += [] if outcome and outcome.pack and each.pack == outcome.pack else [each]
            elif outcome and each[1:-1] == outcome[1:-1]:
                is_met = True
            elif each.status not in RESUMED:
                if is_met:
                    break
                spell = []
        return spell


def merge(key: bytes, answers: Iterable[Answer]) -> Answer:
    """One entry under `key` for several outcomes of the same question, each counted once."""
    outcomes: dict[Any, Answer] = {}
    every = (outcome for answer in answers for outcome in answer.history())
    for outcome in sorted(every, key=_age):
        outcomes.setdefault((outcome.chat, outcome.pack, outcome.status, outcome.text), outcome)
    newest, *older = outcomes.values()
    paid = [outcome for outcome in older if outcome.status not in RESUMED]
    kept = answers_to_keep(older) or (paid[:1] if newest.status in RESUMED else [])
    unused = [outcome for outcome in older if outcome.is_unused][:_UNUSED_KEPT]
    return newest._replace(key=key).with_older(sorted(kept + unused, key=_age))


def answers_to_keep(older: Iterable[Answer]) -> list[Answer]:
    """A bounded number of the answers among some outcomes, which come newest first."""
    answered = [outcome for outcome in older if outcome.status == "answered"]
    if len(answered) > _OLDER_KEPT:  # The oldest is the likeliest to have been kept for being valid.
        answered[_OLDER_KEPT - 1 :] = answered[-1:]
    return answered


def _age(outcome: Answer) -> float:
    """Sorts the newest first. An unused ask goes behind the ask that followed it, whatever the clocks say."""
    return CLOCK_MARGIN * outcome.is_unused - outcome.answered_at


class Policy:
    """Which stored answers a run keeps, and which it asks again."""

    def __init__(
        self,
        request: BatchRequest,
        schema: OutputSchema | None,
        started_at: float,
        lasting_scope: str | None,
        estimate_age: float = 0.0,
        *,
        keeps_invalid: bool = False,
    ) -> None:
        self._lasting_scope = lasting_scope
        self._request = request
        self._schema = schema
        self.started_at = started_at
        self._estimated_at = started_at - estimate_age
        self.retry_failed = request.retry_failed
        self._keeps_invalid = keeps_invalid
        self.is_packed = request.packing is not None
        self.is_mended: Callable[[Answer], bool] = lambda answer: False
        """Whether a person's correction makes an invalid answer valid."""

    @property
    def keeps_every_answer(self) -> bool:
        """Whether a prompt whose only outcome is an answer never needs sending."""
        return not self._retries_invalid and self._request.max_age_seconds is None

    @property
    def _retries_invalid(self) -> bool:
        return self.retry_failed and not self._keeps_invalid

    def judge(self, text: str) -> tuple[Any, str | None]:
        """An answer's value, and why it is invalid if it is."""
        try:
            return (self._schema.parse_to_json(text) if self._schema else text), None
        except InvalidAnswerError as error:
            return text, str(error)

    def judge_stored(self, answer: Answer) -> tuple[Any, str | None]:
        """`judge` for a row's answer, which is also valid if its correction makes it so."""
        value, problem = self.judge(decode(answer.text) or "")
        return value, None if problem and self.is_mended(answer) else problem

    def is_valid(self, answer: Answer) -> bool:
        return answer.status == "answered" and self.judge_stored(answer)[1] is None

    def is_expired(self, answer: Answer) -> bool:
        max_age = self._request.max_age_seconds
        if max_age is None or (self._lasting_scope and answer.scope == self._lasting_scope):
            return False
        return answer.answered_at < self.started_at - max_age

    def is_retry(self, earlier: Answer | None) -> bool:
        """Whether a prompt has failed before, so that failing again says little about the others."""
        if earlier and earlier.status == "unused":
            earlier = next((each for each in earlier.history() if each.status != "unused"), None)
        return bool(
            earlier and earlier.status not in ("interrupted", "not_sent") and not self.is_expired(earlier)
        )

    def has_answer(self, answer: Answer | None) -> bool:
        """Whether a prompt has a valid answer that has not expired."""
        return answer is not None and self.is_valid(best := self.best(answer)) and not self.is_expired(best)

    def best(self, answer: Answer) -> Answer:
        """The outcome that stands: the newest valid one, or else the newest that was paid for."""
        if not answer.older:
            return answer
        history = answer.history()
        paid = (outcome for outcome in history if outcome.status not in RESUMED)
        return next(filter(self.is_valid, history), None) or next(paid, history[0])

    def needs_sending(self, answer: Answer | None) -> bool:
        if answer is None:
            return True
        if answer.status == "unused":
            # A row is asked again at once, and a trial only by a later run.
            return (
                answer.answered_at < self.started_at if is_trial(answer.key) else not self.has_answer(answer)
            )
        deciding = answer if self.is_expired(best := self.best(answer)) else best
        if deciding.status in ("interrupted", "not_sent") or self.is_expired(deciding):
            return True
        if answer.answered_at >= self.started_at:
            return False  # Once in a run is enough, however many rows or workers share the prompt.
        if answer.answered_at >= self._estimated_at and answer.status != "refused":
            return False
        if deciding.status == "unknown":
            return self._request.resend_unknown
        if deciding.status == "answered":
            return self._retries_invalid and not self.is_valid(deciding)
        return self.retry_failed or deciding.status == "refused"
