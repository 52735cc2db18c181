"""When each unfinished run on this machine last sent, kept in memory so that no backup holds it.

A mark shows whether the journal has all of a run's sends, or has been put back in time. Where there is
none, as after a reboot or on a system without this folder, the next run waits and then asks Cargo.
"""

import contextlib
import os
from pathlib import Path

_FOLDER = Path("/dev/shm")
# A file's time is rounded, so a mark is dated a little before its send.
_ROUNDING = 0.001


def mark(run: str, sent_at: float) -> None:
    """Date a run's empty file to a time on the journal's clock."""
    with contextlib.suppress(OSError):
        os.close(os.open(_path(run), os.O_CREAT | os.O_WRONLY, 0o600))
        os.utime(_path(run), (sent_at - _ROUNDING,) * 2)


def last_send(run: str) -> float | None:
    with contextlib.suppress(OSError):
        return _path(run).stat().st_mtime
    return None


def remove(run: str) -> None:
    with contextlib.suppress(OSError):
        _path(run).unlink()


def _path(run: str) -> Path:
    return _FOLDER / f"cargo-prefect-{run.encode().hex()}"
