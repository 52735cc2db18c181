"""Reads a JSON array of objects, or objects one after another (JSON Lines), without holding the file."""

import json
import math
import re
from typing import Any, TextIO

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.cells import (
    MAX_DEPTH,
    MAX_RECORD_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    Number,
    Row,
    is_unicode,
    plain,
)
from cargo_prefect.records.reader import Numbered, Reading

# Files that were joined with `cat` have a BOM at the start of each part.
_TOKEN = re.compile(r"[^ \t\r\n\ufeff]")
_LOOKAHEAD = MAX_RECORD_SIZE + 100
_NOT_A_RECORD = {
    "": "the file ends early",
    "]": "a comma follows the last record",
    "`": "the records are inside a Markdown code fence. Remove the ``` lines",
    **dict.fromkeys("/#", "JSON has no comments. Remove this one"),
}


def _float(text: str) -> float:
    value = float(text)
    return value if repr(value) == text else Number(text)


def _int(text: str) -> int | Number:
    return Number(text) if text == "-0" or len(text) > 300 else int(text)


def _object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise InputError("an object has a duplicate key")
    return row


_DECODER = json.JSONDecoder(
    parse_float=_float,
    parse_int=_int,
    parse_constant={"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}.get,
    object_pairs_hook=_object,
)


def read_json(path: str, reading: Reading) -> Numbered:
    with reading.open_text(path, newline=None) as file:
        scanner = _Scanner(file, reading)
        if scanner.peek() == "[":
            yield from _array(scanner, reading)
            return
        alone = reading.suffix == ".json"
        while scanner.peek():
            line, row = scanner.record()
            if alone and not scanner.peek() and any(isinstance(cell, dict | list) for cell in row.values()):
                # Likely {"data": [...]} or a frame saved by column, which would be billed as one record.
                raise reading.error(line, "the file holds one object. Save the records as a top-level array")
            alone = False
            yield line, row


def _array(scanner: _Scanner, reading: Reading) -> Numbered:
    reading.may_be_empty = scanner.take("[")
    if not scanner.take("]"):
        yield scanner.record()
        while scanner.take(","):
            yield scanner.record()
        if not scanner.take("]"):
            cause = "expected ',' or ']'" if scanner.peek() else "the file ends before the array's ']'"
            raise reading.error(scanner.line, f"invalid JSON: {cause}")
    if scanner.peek():
        raise reading.error(scanner.line, "invalid JSON: there is more after the array's ']'")


class _Scanner:
    """A window on the file that holds all of the next record, unless that is over the limit."""

    def __init__(self, file: TextIO, reading: Reading) -> None:
        self._file, self._reading = file, reading
        self._text, self._at, self._ended = "", 0, False
        self.line = 1

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> None:
        more = self._file.read(_LOOKAHEAD)
        self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more
        if not is_unicode(more) or "\0" in self._text[:2]:
            bad = re.search("[\ud800-\udfff]", self._text)
            self._advance(bad.start() if bad else 0)
            raise self._reading.error(self.line, self._reading.wrong_encoding)

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            token = _TOKEN.search(self._text, self._at)
            self._advance(token.start() if token else len(self._text))
            if self._ended or len(self._text) - self._at >= _LOOKAHEAD:
                return token[0] if token else ""
            self._refill()

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def record(self) -> tuple[int, Row]:
        if not self._text.startswith("{", self._at) and (mark := self.peek()) != "{":
            cause = _NOT_A_RECORD.get(mark, "expected a record, which is an object in braces")
            raise self._reading.error(self.line, f"invalid JSON: {cause}")
        if not self._ended and len(self._text) - self._at < _LOOKAHEAD:
            self._refill()
        text, start, line = self._text, self._at, self.line
        try:
            row, end = _DECODER.raw_decode(text, start)
            if end - start > MAX_RECORD_SIZE:
                raise InputError(TOO_LARGE)
            if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
                plain(row)
        except json.JSONDecodeError as error:
            raise self._invalid(error) from None
        except RecursionError:
            raise self._reading.error(line, TOO_DEEP) from None
        except InputError as error:
            raise self._reading.error(line, str(error)) from None
        self._advance(end)
        self._reading.add_columns(row, line)
        return line, row

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        cut_off = error.msg.startswith("Unterminated string") and not self._ended
        if cut_off or error.pos - self._at > MAX_RECORD_SIZE:
            return self._reading.error(self.line, TOO_LARGE)
        line = self.line + self._text.count("\n", self._at, error.pos)
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        place = f" on line {line}" if line != self.line else ""
        return self._reading.error(self.line, f"invalid JSON: {cause[0].lower()}{cause[1:]}{place}")
