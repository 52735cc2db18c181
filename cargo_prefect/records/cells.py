"""What a cell may hold, and how it is spelt as text and as JSON.

A prompt identifies a paid answer, so a value must be spelt the same way in every process.
"""

import base64
import dataclasses
import json
import math
import re
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from json.encoder import encode_basestring
from typing import Any, Self

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.sheet_cells import Formatted

MAX_RECORD_SIZE = 1_000_000
"""The most characters in one record, and in one prompt."""
MAX_DEPTH = 100
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_SIZE:,} characters"
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep"

Row = dict[str, Any]

# With one zero only: `1.000` is a thousand in much of the world.
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})\.0")


class Number(float):
    """A JSON number that Python would respell, such as `1.10` or `1e5`. It prints as it was typed."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.text,)


_PLAIN = frozenset({str, int, bool, type(None), Number, bytes, date})


def plain(value: Any, depth: int = 0) -> Any:
    """The value in the standard library's types, with every kind of "missing" as None."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is float:
        return value if value == value else None
    if isinstance(value, Formatted):
        return value.exported
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {as_text(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, Set):
        return sorted((plain(item, depth + 1) for item in value), key=as_json)
    if kind.__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Decimal):
        return None if value.is_nan() else value
    if hasattr(value, "to_pydatetime") and not getattr(value, "nanosecond", 1):
        return value.to_pydatetime()
    if hasattr(value, "to_pytimedelta") and not getattr(value, "nanoseconds", 1):
        return value.to_pytimedelta()
    if isinstance(value, date | time | timedelta):
        return value
    return plain(_unwrap(value), depth + 1)


def _unwrap(value: Any) -> Any:
    kind = type(value)
    if kind.__module__ == "numpy":
        if value.ndim:
            return list(value)
        if value.dtype.kind == "f":
            return float(str(value))  # Widening a float32 would turn 0.1 into 0.10000000149.
        if value.dtype.kind in "mM" and isinstance(value.item(), int):
            coarse = value.astype(f"{value.dtype.kind}8[us]")
            return coarse.item() if coarse == value and not isinstance(coarse.item(), int) else str(value)
        return value.item()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if hasattr(kind, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    text = "".join(str(value))
    if not isinstance(value, str) and f"{id(value):x}>" in text.lower():
        # Its text is a memory address, which would make a new prompt, and a new bill, on every run.
        raise InputError(f"a cell holds a {kind.__name__} object, which has no text form")
    return text


def tolerant(value: Any) -> Any:
    """As `plain`, for values that have been paid for, which are never refused."""
    try:
        return plain(value)
    except InputError:
        return str(value)


def as_text(value: Any) -> str:
    kind = type(value)
    if kind is str:
        return value  # type: ignore[no-any-return]
    if value is None:
        return ""
    if kind is bool:
        return "true" if value else "false"
    if kind is int or kind is float or kind is Number:
        return repr(value) if value == value else ""
    if isinstance(value, dict | list):
        return as_json(value)
    value = tolerant(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, timedelta) else as_text(value)


def as_shown(value: Any) -> str:
    """The cell's text in a prompt, where a sheet's number has its format."""
    return repr(value) if isinstance(value, Formatted) else as_text(value)


def as_json(value: Any, depth: int = 0) -> str:
    """Write a value as JSON.

    `json.dumps` cannot write a number as it was typed, or a Decimal as a number.
    """
    kind = type(value)
    if kind is str:
        return encode_basestring(value)
    if value is None:
        return "null"
    if kind is int or kind is Number or (kind is float and math.isfinite(value)):
        return repr(value)
    if kind is bool:
        return as_text(value)
    if depth > MAX_DEPTH + 1:
        return json.dumps(value, ensure_ascii=False, default=as_text)
    if isinstance(value, dict):
        pairs = [
            f"{encode_basestring(key if type(key) is str else as_text(key))}: "
            f"{encode_basestring(item) if type(item) is str else as_json(item, depth + 1)}"
            for key, item in value.items()
        ]
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join([as_json(item, depth + 1) for item in value])}]"
    value = tolerant(value)
    if isinstance(value, Decimal) and value.is_finite():
        return as_text(value)
    if isinstance(value, date | time | timedelta | bytes | Decimal) or value in (math.inf, -math.inf):
        return encode_basestring(as_text(value))
    return as_json(value, depth)


def standard_spelling(value: Any) -> Any:
    """The cell with line feeds for its line ends, or `2` for `2.0`. These vary between programs."""
    if isinstance(value, str):
        return value[:-2] if _WHOLE_NUMBER.fullmatch(value) else with_line_feeds(value)
    if isinstance(value, float | Decimal) and not isinstance(value, Formatted):
        return int(value) if _WHOLE_NUMBER.fullmatch(as_text(value)) else value
    if isinstance(value, dict):
        return {key: standard_spelling(item) for key, item in value.items()}
    return [standard_spelling(item) for item in value] if isinstance(value, list) else value


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_unicode(text: str) -> bool:
    """Whether the text is free of lone surrogates, which no encoding can carry."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def encodable(text: str) -> str:
    """The text with each lone surrogate spelt out, as in `\\ud83d`."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
