"""What the journal keeps about a record: a flight while it is under way, then an answer."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cargo_prefect.api.errors import InvalidAnswerError
from cargo_prefect.batch.request import BatchRequest
from cargo_prefect.chat.schema import OutputSchema

Stored = Literal[
    "answered",  # Whether it fits the schema is judged each time it is read.
    "error",
    "cancelled",
    "unknown",
    "interrupted",  # Cancelled with its run.
    "not_sent",  # For want of credits, or because no send landed.
    "refused",  # Cargo did not take it, so it cost nothing.
    "found",  # On Cargo, paid for under another journal, and not fetched yet.
]


def keyer(salt: str) -> Callable[[str], bytes]:
    """The identity of a prompt's answer. The salt stands for the agent's settings and the schema."""
    prefix = f"{salt}\n".encode()
    return lambda prompt: hashlib.sha256(prefix + prompt.encode("utf-8", "surrogatepass")).digest()[:16]


@dataclass(slots=True, frozen=True)
class Payer:
    """The run that sent a record, and what it sent it to."""

    id: str
    agent: str
    release: str
    salt: str


@dataclass(slots=True)
class Flight:
    key: bytes
    payer: Payer | None
    """None when its cost is already in the books."""
    phase: Literal["claimed", "sending", "sent"] = "claimed"
    chat: str | None = None
    chunk: str | None = None
    remote: str | None = None
    """The uuid of its reply, or of its batch."""
    sent_at: float | None = None
    """On Cargo's clock."""
    cancelled: bool = False
    prompt: str = ""
    """Never stored. A flight taken over from a dead run has none, and needs none."""
    left_at: float = 0.0
    """When this process began to send it, on the monotonic clock."""
    silent_for: float = 0.0
    """How long ago, at least, its last owner could have sent anything."""
    earlier: "Answer | None" = None


class Answer(NamedTuple):
    key: bytes
    status: Stored
    text: bytes | None
    error: bytes | None
    credits: float | None
    chat: str | None
    scope: str | None
    answered_at: float


@dataclass(slots=True)
class Outcome:
    flight: Flight
    status: Stored
    text: str | None = None
    error: str | None = None
    cost: float | None = None
    """None when Cargo does not say. On the server route it is a share of the batch's total."""


def pack(text: str | None) -> bytes | None:
    return None if text is None else text.encode("utf-8", "surrogatepass")


def unpack(data: bytes | None) -> str | None:
    return None if data is None else data.decode("utf-8", "surrogatepass")


class Policy:
    """Which stored answers a run keeps, and which it asks again."""

    def __init__(self, request: BatchRequest, schema: OutputSchema | None, started_at: float) -> None:
        self._request = request
        self._schema = schema
        self.started_at = started_at
        self.retry_failed = request.retry_failed

    def judge(self, text: str) -> tuple[Any, str | None]:
        """An answer's value, and why it is invalid if it is."""
        try:
            return (self._schema.parse_to_json(text) if self._schema else text), None
        except InvalidAnswerError as error:
            return text, str(error)

    def is_expired(self, answer: Answer) -> bool:
        max_age = self._request.max_age_seconds
        return max_age is not None and answer.answered_at < self.started_at - max_age

    def is_retry(self, flight: Flight) -> bool:
        """Whether it has failed before, so that failing again says little about the other records."""
        earlier = flight.earlier
        return bool(
            earlier and earlier.status not in ("interrupted", "not_sent") and not self.is_expired(earlier)
        )

    def needs(self, answer: Answer | None) -> Literal["send", "fetch"] | None:
        if answer is None or answer.status in ("interrupted", "not_sent") or self.is_expired(answer):
            return "send"
        if answer.status == "found":
            return "fetch"
        if answer.answered_at >= self.started_at:
            return None  # Once in a run is enough, however many rows or workers share the prompt.
        if answer.status == "unknown":
            again = self._request.resend_unknown
        elif answer.status == "answered":
            again = self.retry_failed and self.judge(unpack(answer.text) or "")[1] is not None
        else:
            again = self.retry_failed or answer.status == "refused"
        return "send" if again else None
