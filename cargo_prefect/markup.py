"""Pages for Prefect's Markdown artifacts and for notebooks, in which other people's text stays text.

Each block is one line of HTML, inside which Markdown is not read. Markdown's own escapes would not do:
the UI links a bare address even when it is escaped, and a pipe can end a table's cell inside a code span.
"""

import html
import json
import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

_CELL = 200
_LISTING = 20_000
# In characters, in a window of 1,280 px. Prefect's UI strips styles, cuts off a card's longer lines, and
# prints a longer word over what is beside it.
_CARD_WIDTH, _PARAGRAPH_WIDTH, _TABLE_WIDTH = 30, 60, 76
_NARROWEST_COLUMN, _COLUMN_GAP = 10, 2
# Controls, which PostgreSQL or a browser would drop; overrides that reverse text; lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def sample_size() -> int:
    """How many records and answers an artifact or a log may show. At 0, none reaches Prefect."""
    return max(0, int(os.environ.get("CARGO_PREFECT_SAMPLE_ROWS") or 10))


def plain(value: Any, limit: int = _CELL) -> str:
    """A value as one short line."""
    if isinstance(value, dict | list | tuple | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    return _clip(" ".join(text[: 10 * limit].split()), limit)


def readable(value: Any) -> str:
    """A JSON value in words, without its brackets and quotes."""
    if isinstance(value, dict):
        return "; ".join(f"{key}: {readable(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(readable, value)) or "none"
    return value if isinstance(value, str) else plain(value)


def _clip(text: str, limit: int) -> str:
    return _UNPRINTABLE.sub("\ufffd", text if len(text) <= limit else f"{text[: limit - 1]}…")


def _element(tag: str, text: str, width: int | None) -> str:
    """An element with a line of text, whose words are broken if they are longer than `width`."""
    words = (textwrap.wrap(word, width or len(word)) for word in text.split())
    return f"<{tag}>{' '.join('<br>'.join(map(html.escape, word)) for word in words)}</{tag}>"


def heading(text: str) -> str:
    return _element("h3", plain(text), _PARAGRAPH_WIDTH)


def title(text: str) -> str:
    return f"<p>{_element('strong', plain(text), _PARAGRAPH_WIDTH)}</p>"


def paragraph(text: str) -> str:
    return _element("p", plain(text, 1000), _PARAGRAPH_WIDTH)


def card(title: str, text: str) -> str:
    """An artifact's description, in lines that fit its card on the run's page."""

    def lines(text: str) -> str:
        wrapped = (textwrap.wrap(plain(line, 1000), _CARD_WIDTH) for line in text.splitlines())
        return " <br>".join(map(html.escape, chain.from_iterable(wrapped)))

    return (f"<p><strong>{lines(title)}</strong></p>" if title else "") + f"<p>{lines(text)}</p>"


def listing(text: str) -> str:
    return f"<pre>{html.escape(_clip(text, _LISTING))}</pre>".replace("\n", "&#10;")


def table(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], limit: int = _CELL, *, fit: bool = True
) -> str:
    """A table whose cells show up to `limit` characters. With `fit`, long words are broken to fit the UI."""
    names, cells = [plain(name) for name in columns], [[plain(cell, limit) for cell in row] for row in rows]
    width = _longest_word_that_fits([names, *cells]) if fit else None
    head = "".join(_element("th", name, width) for name in names)
    body = "".join(f"<tr>{''.join(_element('td', cell, width) for cell in row)}</tr>" for row in cells)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else ""


def _longest_word_that_fits(rows: list[list[str]]) -> int:
    longest = [max(map(len, " ".join(column).split()), default=0) for column in zip(*rows, strict=False)]
    for width in range(_TABLE_WIDTH, _NARROWEST_COLUMN, -1):
        if sum(min(length, width) + _COLUMN_GAP for length in longest) <= _TABLE_WIDTH:
            return width
    return _NARROWEST_COLUMN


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
