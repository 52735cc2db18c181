"""Pages for Prefect's Markdown artifacts and for notebooks, in which other people's text stays text.

Each block is one line of HTML, inside which Markdown is not read. Markdown's own escapes would not do:
the UI links a bare address even when it is escaped, and a pipe can end a table's cell inside a code span.
"""

import html
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

_CELL = 200
_LISTING = 20_000
# Controls, which PostgreSQL or a browser would drop; overrides that reverse text; lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: Any, limit: int = _CELL) -> str:
    """A value as one short line."""
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False, default=str)
    return _clip(" ".join(value[: 10 * limit].split()), limit)


def readable(value: Any) -> str:
    """A JSON value in words, without its brackets and quotes."""
    if isinstance(value, dict):
        return "; ".join(f"{key}: {readable(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(readable, value)) or "none"
    return value if isinstance(value, str) else plain(value)


def _clip(text: str, limit: int) -> str:
    return _UNPRINTABLE.sub("\ufffd", text if len(text) <= limit else f"{text[: limit - 1]}…")


def _element(tag: str, value: Any, limit: int = _CELL) -> str:
    return f"<{tag}>{html.escape(plain(value, limit))}</{tag}>"


def heading(text: str) -> str:
    return _element("h3", text)


def title(text: str) -> str:
    return f"<p>{_element('strong', text)}</p>"


def paragraph(text: str) -> str:
    return _element("p", text, 1000)


def listing(text: str) -> str:
    return f"<pre>{html.escape(_clip(text, _LISTING))}</pre>".replace("\n", "&#10;")


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]], limit: int = _CELL) -> str:
    head = "".join(_element("th", column) for column in columns)
    body = "".join(f"<tr>{''.join(_element('td', cell, limit) for cell in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else ""


def first_rows(
    columns: Sequence[str], rows: Sequence[Sequence[Any]], most: int, whole: str, limit: int = _CELL
) -> str:
    """A table of at most `most` rows, which says how many more there are in `whole`."""
    more = paragraph(f"{len(rows) - most:,} more in {whole}") if len(rows) > most else ""
    return page(table(columns, rows[:most], limit), more)


def agent_link(name: str, url: str | None) -> str:
    return f'<p><a href="{html.escape(url)}">Open {html.escape(plain(name))} in Cargo</a></p>' if url else ""


def section(title: str, block: str) -> str:
    return page(heading(title), block) if block else ""


def page(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def credits(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"{amount:,.{2 if amount >= 1 else 6}f}".rstrip("0").rstrip(".")


def cost(amount: float, unpriced: int = 0) -> str:
    """Credits, and how many messages they leave out."""
    unknown = f", plus {count(unpriced, 'message')} of unknown cost" if unpriced else ""
    return f"{credits(amount)} {'credit' if amount == 1 else 'credits'}{unknown}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def count(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
