"""Every error that the package raises.

CargoError
├── InputError                  the request is wrong, and nothing was spent
│   ├── AgentChangedError       a job's agent no longer has the settings that answered it
│   └── PromptChangedError      a job's prompt or schema is no longer the one that was answered
├── APIError                    Cargo refused; has `status` and `reason`
│   ├── AuthenticationError     the token is not accepted
│   ├── PermissionDeniedError   the token may not do this
│   ├── NotFoundError
│   └── OutOfCreditsError       top up, then run again
├── UnavailableError            Cargo did not act on the request; try again later
├── OutcomeUnknownError         Cargo may have acted on the request; look before repeating it
├── ProtocolError               Cargo's reply contradicts what we assume of it
├── ReplyError                  the agent's message failed or was cancelled; has `text` and `credits`
│   ├── InvalidAnswerError      the answer breaks the schema
│   └── ReplyTimeoutError
├── DraftConflictError          the draft holds someone's unfinished edits
├── GateError                   a candidate release failed its test cases
├── EvaluationError             an evaluation could not finish some candidate; has `report`
├── JournalError                the journal cannot be read or written
└── BatchError                  a bulk run stopped early or had too many failures; has `result`
"""

from collections.abc import Iterable
from datetime import datetime
from difflib import get_close_matches
from typing import Any


class CargoError(Exception):
    """Base of every error. A subclass's extra fields are keyword-only, so that it pickles."""


class InputError(CargoError):
    """The request is wrong, and nothing was spent. The message says what to change."""


class AgentChangedError(InputError):
    """A job's agent has changed since it answered. Choose with `on_agent_change`."""


class PromptChangedError(InputError):
    """A job's prompt or schema has changed since it was answered. Choose with `on_prompt_change`."""


class APIError(CargoError):
    """Cargo refused a request.

    Args:
        message: What was refused, and what to do.
        status: The HTTP status.
        reason: Cargo's own code for it, such as `notEnoughCredits`, if it gave one.
    """

    def __init__(self, message: str, *, status: int = 0, reason: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


class AuthenticationError(APIError):
    """Cargo does not accept the token."""


class PermissionDeniedError(APIError):
    """The token may not do this."""


class NotFoundError(APIError):
    """Cargo does not have what was asked for."""


class OutOfCreditsError(APIError):
    """The workspace has too few credits. Add some, and run again."""


class UnavailableError(CargoError):
    """Cargo did not act on the request, so it is safe to try again later."""


class OutcomeUnknownError(CargoError):
    """Cargo may have acted on the request. Look before you repeat it."""


class ProtocolError(CargoError):
    """Cargo's reply contradicts what we assume of it. `cargo-prefect doctor` tries those assumptions."""


class ReplyError(CargoError):
    """An agent's message failed or was cancelled.

    Args:
        message: What went wrong.
        text: Whatever the agent had written.
        credits: What the message cost, or None if Cargo does not say.
        created_at: When the agent began it, if that is known.
    """

    def __init__(
        self,
        message: str,
        *,
        text: str = "",
        credits: float | None = None,
        created_at: datetime | None = None,
    ) -> None:
        super().__init__(message)
        self.created_at = created_at
        self.text = text
        self.credits = credits


class InvalidAnswerError(ReplyError):
    """An answer does not fit the schema. It was paid for, and is in `text`."""


class ReplyTimeoutError(ReplyError):
    """The wait ran out. The work goes on, and can be waited for again."""


class DraftConflictError(CargoError):
    """An agent's draft holds someone's unfinished edits. `force=True` discards them."""


class GateError(CargoError):
    """A changed agent failed its test cases, so it was not deployed.

    Args:
        message: Which cases failed.
        report: The `GateReport`, with each case's result.
    """

    def __init__(self, message: str, *, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class EvaluationError(CargoError):
    """An evaluation could not finish some of its candidates. What it paid for is kept.

    Args:
        message: Why each is unfinished.
        report: The `EvaluationReport` of the others.
    """

    def __init__(self, message: str, *, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class JournalError(CargoError):
    """The journal cannot be read or written."""


class BatchError(CargoError):
    """A bulk run stopped early, or had too many failures. What it paid for is kept.

    Args:
        message: Why, and what to do next.
        result: The `BatchResult` so far. Its `stopped` says why the run ended.
    """

    def __init__(self, message: str, *, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def near_matches(wanted: str, known: Iterable[str]) -> str:
    """The sentence that ends a "not found" message: close names if there are some, or else a few of all."""
    names = {name.casefold(): name for name in known}
    if close := get_close_matches(wanted.casefold(), names, n=3):
        return f" Did you mean {' or '.join(repr(names[name]) for name in close)}?"
    if not names:
        return ""
    shown = ", ".join(repr(name[:60]) for name in list(names.values())[:10])
    return f" Known: {shown}{', …' if len(names) > 10 else '.'}"


def first_few(names: Iterable[str]) -> str:
    """Up to five names for a message, and how many more there are."""
    every = list(names)
    return ", ".join(every[:5]) + (f" and {len(every) - 5:,} more" if len(every) > 5 else "")
