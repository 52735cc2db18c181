"""Refusing a SQLite library that is too old, before its syntax errors would."""

import sqlite3

from cargo_prefect.api.errors import InputError


def require_sqlite(oldest: tuple[int, int], purpose: str, alternative: str) -> None:
    """Raise unless Python's SQLite library is at least version `oldest`.

    Args:
        oldest: The major and minor version that is needed.
        purpose: What needs it, as the start of a sentence.
        alternative: What the user can do instead of upgrading.
    """
    if sqlite3.sqlite_version_info < oldest:
        raise InputError(
            f"{purpose} needs SQLite {oldest[0]}.{oldest[1]} or newer, and this Python has "
            f"{'.'.join(map(str, sqlite3.sqlite_version_info))}. Use a Python with a newer SQLite, such as "
            f"the one in Prefect's Docker image, or {alternative}."
        )
