"""Giving each row of a pack its own outcome, by its id."""

from collections.abc import Callable

from cargo_prefect.batch.attempt import Attempt, Outcome
from cargo_prefect.batch.keys import item_ids
from cargo_prefect.chat.pack import read_reply

Judge = Callable[[str], str | None]
"""Says why an answer is invalid, if it is."""


def unpack(attempt: Attempt, outcomes: list[Outcome], judge: Judge, timeout_error: str) -> list[Outcome]:
    """An outcome for each of an attempt's rows, from one for each of its messages."""
    if not attempt.packs:
        return outcomes
    rows: list[Outcome] = []
    for keys, name, outcome in zip(attempt.packs, attempt.pack_names, outcomes, strict=True):
        share = None if outcome.cost is None else outcome.cost / len(keys)
        each = outcome._replace(text=None, cost=share, pack=name, pack_size=len(keys))
        # A pack's sources and score are not those of any one row.
        seconds = (outcome.details or {}).get("seconds")
        details = {} if seconds is None else {"seconds": seconds, "rows": len(keys)}
        if tokens := (outcome.details or {}).get("tokens"):
            details["tokens"] = round(tokens / len(keys))
        each = each._replace(details=details or None)
        if outcome.status == "answered":
            rows += _items(keys, outcome.text or "", each, judge)
        elif outcome.status == "error" or outcome.error == timeout_error:
            rows += [each._replace(status="unused", pack_failed=True)] * len(keys)
        else:
            rows += [each] * len(keys)
    return rows


def _items(keys: list[bytes], text: str, each: Outcome, judge: Judge) -> list[Outcome]:
    reply = read_reply(text)
    each = each._replace(pack_failed=not reply.is_whole)
    rows = []
    for name in item_ids(keys):
        if (answer := reply.answers.get(name)) is not None:
            error = judge(answer)
        elif name in reply.repeated:
            error = "Its pack's reply had more than one answer for it."
        elif reply.is_whole:
            error = "Its pack's reply had no answer for it."
        else:
            error = "Its pack's reply was cut off, or was not JSON."
        rows.append(each._replace(status="unused" if error else "answered", text=answer, error=error))
    return rows
