"""Which values a SQL column can hold, and the form in which each is loaded.

Values are tested here rather than by the database, where one bad value would fail the whole statement, or be
cut without a word.
"""

import json
import math
import re
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa

from cargo_prefect.records.cells import as_json, as_text, is_unicode
from cargo_prefect.records.sql import schemas

_ALL = frozenset({"any", "array", "boolean", "integer", "number", "object", "string"})
_STRING = frozenset({"string"})
_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,40})(\.0*)?\s*")
_NUL_IN_JSON = re.compile(r"(?<!\\)(\\\\)*\\u0000")
_INTEGER_BITS = {"TINY": 8, "SMALL": 16, "MEDIUM": 24, "BIG": 64, "HUGE": 128}


class UnfitError(Exception):
    """A column cannot hold a value. The message describes the value without quoting it."""


class Converter(NamedTuple):
    """The rules of one column type."""

    convert: Callable[[Any], Any]
    """Takes a value other than None, and returns it ready to load or raises `UnfitError`."""
    accepts: frozenset[str]
    """The JSON types that the column is suitable for."""
    length: int | None = None
    item: Converter | None = None
    is_json: bool = False

    def objection(self, schema: schemas.Schema) -> str | None:
        """What the schema allows and the column cannot hold, if anything is known to be so."""
        if refused := schemas.json_types(schema) - self.accepts - {"null", "any"}:
            return f"values of the type {min(refused)}"
        if not self.accepts:
            return "answers"
        if self.length and (longest := schemas.max_length(schema)) > self.length:
            return f"text of {longest:,} characters"
        for value in schemas.samples(schema):
            try:
                if value is not None:
                    self.convert(value)
            except UnfitError as error:
                return f"{value!r}, which is {error}"
        objections = (self.item.objection(items) for items in schemas.item_schemas(schema) if self.item)
        return next(filter(None, objections), None)


def converter_for(kind: Any, dialect: str) -> Converter:
    """The converter for a reflected column type."""
    if isinstance(kind, sa.Enum):
        return Converter(_label(frozenset(kind.enums)), _STRING)
    if isinstance(kind, sa.String):
        return Converter(_text(kind.length, dialect), _ALL, length=kind.length)
    if isinstance(kind, sa.JSON):
        return Converter(_json(dialect), _ALL, is_json=True)
    if isinstance(kind, sa.Boolean):
        return Converter(_boolean, frozenset({"boolean"}))
    if isinstance(kind, sa.Integer):
        return Converter(_integer(*_integer_range(kind, dialect)), frozenset({"integer", "boolean"}))
    if isinstance(kind, sa.Float):
        is_single = dialect != "sqlite" and isinstance(kind, sa.REAL)
        return Converter(_float(is_single), frozenset({"integer", "number"}))
    if isinstance(kind, sa.Numeric) and kind.precision and not kind.scale and dialect != "sqlite":
        return Converter(_integer(1 - 10**kind.precision, 10**kind.precision - 1), frozenset({"integer"}))
    if dialect == "sqlite":
        # SQLite keeps any value in a column of any other type, and calls one that it does not know NUMERIC.
        is_decimal = isinstance(kind, sa.Numeric) and kind.precision
        if is_decimal:
            return Converter(_sqlite_value, frozenset({"integer", "number"}))
        return Converter(_sqlite_numeric if isinstance(kind, sa.Numeric) else _sqlite_value, _ALL)
    if isinstance(kind, sa.Numeric):
        return Converter(_decimal(kind.precision, kind.scale), frozenset({"integer", "number"}))
    if isinstance(kind, sa.Uuid):
        return Converter(_uuid, _STRING)
    if isinstance(kind, sa.DateTime | sa.Date | sa.Time):
        return Converter(_moment(kind), _STRING)
    if isinstance(kind, sa.ARRAY):
        item = converter_for(kind.item_type, dialect)
        return Converter(_array(item), frozenset({"array"}), item=item)
    return Converter(_other(dialect), frozenset())


def _text(length: int | None, dialect: str) -> Callable[[Any], str]:
    refuses_nul = dialect == "postgresql"

    def convert(value: Any) -> str:
        text: str = value if type(value) is str else as_text(value)
        if length and len(text) > length:
            raise UnfitError(f"longer than {length:,} characters")
        if refuses_nul and "\0" in text:
            raise UnfitError("text with a NUL character")
        if not (text.isascii() or is_unicode(text)):
            raise UnfitError("text with a lone surrogate")
        return text

    return convert


def _label(labels: frozenset[str]) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if (text := as_text(value)) not in labels:
            raise UnfitError("not one of the enum's labels")
        return text

    return convert


def _json(dialect: str) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        text = as_json(value)
        if not is_unicode(text):
            raise UnfitError("text with a lone surrogate")
        if dialect == "postgresql" and "\\u0000" in text and _NUL_IN_JSON.search(text):
            raise UnfitError("text with a NUL character")
        return json.loads(text, parse_float=_float(is_single=False))

    return convert


def _boolean(value: Any) -> bool:
    if (text := as_text(value).lower()) not in ("true", "false", "1", "0"):
        raise UnfitError("not true or false")
    return text in ("true", "1")


def _integer_range(kind: Any, dialect: str) -> tuple[int, int]:
    name = type(kind).__name__.upper()
    bits = next((bits for size, bits in _INTEGER_BITS.items() if size in name), 32)
    if dialect == "sqlite":
        bits = 64
    if name.startswith("U") or getattr(kind, "unsigned", False):
        return 0, 2**bits - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def _integer(least: int, greatest: int) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if type(value) is not int:
            if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
                value = int(value)
            elif whole := _WHOLE_NUMBER.fullmatch(as_text(value)):
                value = int(whole[1])
            else:
                raise UnfitError("not a whole number")
        if not least <= value <= greatest:
            raise UnfitError("out of range")
        return value  # type: ignore[no-any-return]

    return convert


def _float(is_single: bool) -> Callable[[Any], float]:
    def convert(value: Any) -> float:
        try:
            number = float(value)
        except OverflowError:
            raise UnfitError("out of range") from None
        except TypeError, ValueError:
            raise UnfitError("not a number") from None
        if not math.isfinite(number) or (is_single and number and not 1.5e-45 < abs(number) < 3.4e38):
            raise UnfitError("out of range")
        return number

    return convert


def _decimal(precision: int | None, scale: int | None) -> Callable[[Any], str]:
    # The least value that rounds to one digit too many, such as 99.995 for NUMERIC(4, 2).
    limit = Decimal(f"{'9' * precision}5e{-(scale or 0) - 1}") if precision else Decimal("1e1000")

    def convert(value: Any) -> str:
        try:
            number = Decimal(as_text(value))
        except ArithmeticError:
            raise UnfitError("not a number") from None
        if not number.is_finite() or number.copy_abs() >= limit or number.adjusted() < -1000:
            raise UnfitError("out of range")
        return format(number, "f")

    return convert


def _uuid(value: Any) -> str:
    try:
        return str(uuid.UUID(as_text(value).strip()))
    except ValueError:
        raise UnfitError("not a UUID") from None


def _moment(kind: Any) -> Callable[[Any], str]:
    parser = datetime if isinstance(kind, sa.DateTime) else date if isinstance(kind, sa.Date) else time

    def convert(value: Any) -> str:
        try:
            moment = parser.fromisoformat(as_text(value))
            if isinstance(moment, datetime) and moment.tzinfo:
                # A column with no zone would drop the offset, and keep the hour.
                moment = moment.astimezone(UTC).replace(tzinfo=UTC if kind.timezone else None)
        except ValueError, OverflowError:
            raise UnfitError(f"not an ISO 8601 {parser.__name__}") from None
        return moment.isoformat()

    return convert


def _array(item: Converter) -> Callable[[Any], list[Any]]:
    def convert(value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise UnfitError("not a list")
        return [None if each is None else item.convert(each) for each in value]

    return convert


_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_PLAIN_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}|-?(0|[1-9]\d{0,6})\.\d{0,7}[1-9]")
_sqlite_text, _sqlite_integer = _text(None, "sqlite"), _integer(-(2**63), 2**63 - 1)


def _sqlite_value(value: Any) -> Any:
    if isinstance(value, int):
        return _sqlite_integer(value)
    return value if isinstance(value, float | bytes) else _sqlite_text(value)


def _sqlite_numeric(value: Any) -> Any:
    """Such a column stores text that reads as a number as that number."""
    if isinstance(value, str) and _NUMBER.fullmatch(value) and not _PLAIN_NUMBER.fullmatch(value):
        raise UnfitError("text that SQLite would turn into a number; declare the column as TEXT")
    return _sqlite_value(value)


def _other(dialect: str) -> Callable[[Any], Any]:
    """For a key of a type that only the database can parse."""
    text = _text(None, dialect)

    def convert(value: Any) -> Any:
        if not isinstance(value, bytes):
            return text(value)
        if dialect == "duckdb":
            return "".join(f"\\x{byte:02X}" for byte in value)
        return f"\\x{value.hex()}" if dialect == "postgresql" else value

    return convert
