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
from difflib import get_close_matches
from typing import Any


class CargoError(Exception):
    """Base of every error. A subclass's extra fields are keyword-only, so that it pickles."""


class InputError(CargoError):
    pass


class AgentChangedError(InputError):
    pass


class PromptChangedError(InputError):
    pass


class APIError(CargoError):
    def __init__(self, message: str, *, status: int = 0, reason: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


class AuthenticationError(APIError):
    pass


class PermissionDeniedError(APIError):
    pass


class NotFoundError(APIError):
    pass


class OutOfCreditsError(APIError):
    pass


class UnavailableError(CargoError):
    pass


class OutcomeUnknownError(CargoError):
    pass


class ProtocolError(CargoError):
    pass


class ReplyError(CargoError):
    def __init__(self, message: str, *, text: str = "", credits: float | None = None) -> None:
        super().__init__(message)
        self.text = text
        self.credits = credits


class InvalidAnswerError(ReplyError):
    pass


class ReplyTimeoutError(ReplyError):
    pass


class DraftConflictError(CargoError):
    pass


class GateError(CargoError):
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
    pass


class BatchError(CargoError):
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
