"""One checkpoint file: some of a job's answers and links, and a snapshot of the rest of it.

It is gzipped JSON Lines. Each line but the last holds a slice of the rows, so that only one slice is in
memory at a time. Times in the file are on the clock of the journal that wrote it.
"""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any

from cargo_prefect.api.errors import JournalError
from cargo_prefect.batch.answers import Answer, decode, encode
from cargo_prefect.batch.definition import Definition
from cargo_prefect.batch.journal.exchange import Snapshot
from cargo_prefect.batch.journal.links import Link
from cargo_prefect.batch.options import CLOCK_MARGIN

GZIP_SIGNATURE = b"\x1f\x8b"

_FORMAT = 1
_GZIP_WBITS = 16 + zlib.MAX_WBITS
_TEXTS = ("text", "error", "older")


class CheckpointWriter:
    """Builds a file, slice by slice."""

    def __init__(self) -> None:
        self.rows = self.size = 0
        self._compressor = zlib.compressobj(level=1, wbits=_GZIP_WBITS)
        self._compressed: list[bytes] = []

    def add(self, answers: list[Answer], links: list[Link]) -> None:
        columns: dict[str, Any] = dict(zip(Answer._fields, zip(*answers, strict=True), strict=False))
        if answers:
            columns["key"] = [key.hex() for key in columns["key"]]
            columns |= {name: list(map(decode, columns[name])) for name in _TEXTS}
        self._write({"answers": columns, "links": [(name.hex(), key.hex()) for name, key in links]})
        self.rows += len(answers) + len(links)

    def finish(self, snapshot: Snapshot, builds_on: list[str] | None, clock_offset: float) -> bytes:
        """The file's content.

        Args:
            builds_on: The other files that the snapshot vouches for. None if more of this checkpoint follow.
            clock_offset: How many seconds the journal's clock is behind Cargo's.
        """
        self._write(
            {
                "format": _FORMAT,
                "builds_on": builds_on,
                "clock_offset": clock_offset,
                "read_through": snapshot.read_through,
                "definition": snapshot.definition and snapshot.definition.model_dump(mode="json"),
                "runs": snapshot.runs,
                "audits": snapshot.audits,
            }
        )
        return b"".join([*self._compressed, self._compressor.flush()])

    def _write(self, content: dict[str, Any]) -> None:
        line = json.dumps(content, separators=(",", ":")).encode() + b"\n"
        self._compressed.append(self._compressor.compress(line))
        self.size += len(line)


class CheckpointReader:
    """Reads a file for a journal whose clock is `clock_offset` seconds behind Cargo's."""

    def __init__(self, path: str, data: bytes, clock_offset: float) -> None:
        self._path = path
        with self._explained():
            *self._slices, last = gzip.GzipFile(fileobj=io.BytesIO(data))
            if (content := json.loads(last))["format"] != _FORMAT:
                raise ValueError
            shift = content["clock_offset"] - clock_offset
            self._shift = shift if abs(shift) > CLOCK_MARGIN else 0.0  # Less is an error of reading.
            runs = [run | {"seen_at": run["seen_at"] + self._shift} for run in content["runs"]]
            definition = content["definition"] and Definition.model_validate(content["definition"])
            audits = [each | {"stored_at": each["stored_at"] + self._shift} for each in content["audits"]]
            self.snapshot = Snapshot(definition, runs, content["read_through"], audits)
            self.builds_on: list[str] | None = content["builds_on"]

    def slices(self) -> Iterator[tuple[list[Answer], list[Link]]]:
        for line in self._slices:
            with self._explained():
                content = json.loads(line)
                links = [(bytes.fromhex(name), bytes.fromhex(key)) for name, key in content["links"]]
                answers = self._answers(content["answers"]) if content["answers"] else []
            yield answers, links

    def _answers(self, columns: dict[str, Any]) -> list[Answer]:
        columns["key"] = map(bytes.fromhex, columns["key"])
        columns |= {name: map(encode, columns[name]) for name in _TEXTS}
        answers = list(map(Answer._make, zip(*(columns[name] for name in Answer._fields), strict=True)))
        return [_shifted(answer, self._shift) for answer in answers] if self._shift else answers

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ValueError, LookupError, TypeError, OSError, EOFError, zlib.error:
            raise JournalError(
                f"The job's file {self._path} on Cargo is damaged, or was written by a newer release. "
                "Upgrade cargo-prefect, or delete the file."
            ) from None


def _shifted(answer: Answer, seconds: float) -> Answer:
    newest, *older = (each._replace(answered_at=each.answered_at + seconds) for each in answer.history())
    return newest.with_older(older)
