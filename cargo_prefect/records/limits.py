"""How far an input may grow in reading, so that a small file cannot exhaust memory or disk."""

from cargo_prefect.api.errors import InputError

MAX_COLUMNS = 16_384
MAX_LATE_KEYS = 2_000
"""The most keys that later records may add to those of the first."""

HELD_BYTES = 100_000_000
"""What any file may unpack to in memory."""
STREAMED_BYTES = 1_000_000_000
"""What any file may unpack to, a little at a time."""
_RATIO = 100
"""Past those sizes, how many times its own size. Real data packs by 5 to 20 times."""

_ANY_SPAN = 4_000_000
_SPAN_PER_VALUE = 20


def check_unpacked(name: str, packed: int, unpacked: int, allowed: int) -> None:
    """Refuse a file, or a part of one, that unpacks to more than `allowed` and out of all proportion."""
    if unpacked > max(allowed, _RATIO * packed):
        raise InputError(
            f"Cannot read {name}: it unpacks to over {allowed // 10**6:,} MB and over {_RATIO} times its "
            "size, which is the limit. Look for a huge cell, or save it as plain CSV or JSON Lines."
        )


def check_span(name: str, rows: int, columns: int, values: int) -> None:
    """Refuse a large sheet that is nearly empty, since its empty cells take memory too."""
    if rows * columns > max(_ANY_SPAN, _SPAN_PER_VALUE * values):
        raise InputError(
            f"Cannot read {name}: it spans too many cells, {rows:,} rows by {columns:,} columns for "
            f"{values:,} values. Delete the stray cell far from the table, or set `sheet` to another sheet."
        )
