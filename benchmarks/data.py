"""Invented records, the same for every contender."""

import csv
import heapq
import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import SIGMA
from cargo_prefect.emulator import answer_latency

PROMPT = "Score {Company} ({Website}), a {Industry} firm of {Employees} people."
SCHEMA = {
    "type": "object",
    "properties": {
        "segment": {"enum": ["small", "mid-market", "enterprise"]},
        "score": {"type": "integer", "minimum": 0, "maximum": 100},
    },
    "required": ["segment", "score"],
}


def records(count: int) -> Iterator[dict[str, str]]:
    chance = random.Random(0)
    for number in range(count):
        yield {
            "Company": f"Company {number}",
            "Website": f"company-{number}.example",
            "Industry": chance.choice(["logistics", "software", "retail", "insurance"]),
            "Employees": str(chance.randrange(5, 20_000)),
        }


def write_input(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(next(records(1))))
        writer.writeheader()
        writer.writerows(records(count))


def floor(count: int, median: float, slots: int) -> float:
    """The time that the same latencies take, in input order on so many slots, with no overhead."""
    free_at = [0.0] * slots
    for record in records(count):
        heapq.heapreplace(free_at, free_at[0] + answer_latency(PROMPT.format_map(record), median, SIGMA))
    return max(free_at)
