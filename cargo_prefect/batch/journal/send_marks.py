"""When each unfinished run last sent, kept beside a journal's file so that restoring a backup leaves it.

A run that has sent later than the journal last saw it shows that the journal has been put back in time.
Marks only add to what Cargo shows, so one that cannot be written or read is done without.
"""

import contextlib
import os
from pathlib import Path

_ROUNDING = 0.001


class SendMarks:
    """An empty file for each run, dated to its last send. A journal that is no file has none."""

    def __init__(self, journal_path: str | None) -> None:
        self._journal_path = journal_path

    def set(self, run: str, sent_at: float) -> None:
        if path := self._path(run):
            with contextlib.suppress(OSError):
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
                os.utime(path, (sent_at, sent_at))

    def is_later(self, run: str, seen_at: float) -> bool:
        """Whether a run has sent since the journal last saw it."""
        if path := self._path(run):
            with contextlib.suppress(OSError):
                return path.stat().st_mtime > seen_at + _ROUNDING
        return False

    def remove(self, run: str) -> None:
        if path := self._path(run):
            with contextlib.suppress(OSError):
                path.unlink()

    def _path(self, run: str) -> Path | None:
        return Path(f"{self._journal_path}-sent-{run}") if self._journal_path and run.isalnum() else None
