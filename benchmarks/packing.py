"""Packing, with its audit's cost included: short messages, each given one of 77 labels."""

import contextlib
import csv
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import baselines, ours
from benchmarks.harness import Bench, Measure, bench
from benchmarks.report import line, run, verdict
from benchmarks.targets import SLOTS
from cargo_prefect.emulator import PackFaults, Quirks, default_answer

PACK = 50
BANKING77 = Path(__file__).parents[2] / "shared" / "data" / "banking77" / "test.csv"
"""Casanueva and others (2020), CC BY 4.0. It is used if it is beside the checkout."""

_THINGS = "card transfer top_up refund statement direct_debit cash_withdrawal exchange_rate account pin loan"
_TROUBLES = "not_arrived was_declined charged_twice still_pending fee_question how_to_cancel wrong_amount"
_OPENINGS = ("Why is it that my", "Please help, my", "I was wondering about this: my", "Hello, my")


class Data(NamedTuple):
    name: str
    texts: list[str]
    labels: list[str]

    @property
    def work(self) -> dict[str, Any]:
        fields = {"properties": {"intent": {"type": "string", "enum": self.labels}}, "required": ["intent"]}
        return {
            "prompt": "{text}",
            "output_schema": {"type": "object", **fields, "additionalProperties": False},
        }


def generated(count: int) -> Data:
    chance = random.Random(0)
    labels = list(map("_".join, itertools.product(_THINGS.split(), _TROUBLES.split())))
    texts = [
        f"{chance.choice(_OPENINGS)} {chance.choice(labels).replace('_', ' ')}? Reference {number}."
        for number in range(count)
    ]
    return Data(f"{count:,} generated rows", texts, labels)


def _inputs() -> Iterator[Data]:
    if BANKING77.exists():
        with BANKING77.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        yield Data("BANKING77", [row["text"] for row in rows], sorted({row["category"] for row in rows}))
    yield generated(3080)


@contextlib.contextmanager
def _classifier(data: Data, **options: Any) -> Iterator[Bench]:
    system_prompt = f"Give the intent of a bank customer's message. It is one of: {', '.join(data.labels)}."
    with bench(agent={"systemPrompt": system_prompt}, **options) as on:
        with (on.folder / "in.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["text"], *([text] for text in data.texts)])
        yield on


def _packed(on: Bench, data: Data, **options: Any) -> Measure:
    return run(on, len(data.texts), ours.batch, pack=PACK, **data.work, **options)


def _wrong_rows(on: Bench, data: Data, column: str) -> int:
    with (on.folder / "out.csv").open(newline="", encoding="utf-8") as file:
        got = [row[column] for row in csv.DictReader(file)]
    right = [default_answer(text, data.work["output_schema"])["intent"] for text in data.texts]
    return sum(map(str.__ne__, got, right, strict=True))


def credits() -> Iterator[str]:
    """Credits beside the script's, which sends one row a message; instant answers"""
    for data, target in [*((data, 7) for data in _inputs()), (generated(10_000), 10)]:
        for is_exact in (False, True):
            with _classifier(data, quirks=Quirks(exact_tokens=is_exact)) as on:
                us = _packed(on, data, concurrency=SLOTS)
                script = run(on, len(data.texts), baselines.script, SLOTS, **data.work)
            what = f"{data.name}, {'exact tokens' if is_exact else 'whole packages'}"
            what += f", {script.credits:.4g} against {us.credits:.4g} credits"
            fewer = script.credits / us.credits
            yield f"       {what}: {fewer:.3g}" if is_exact else verdict(what, fewer, target, at_least=True)


def packed() -> Iterator[str]:
    """10,000 rows, median 3 s and more for a pack, 50 requests allowed in any second"""
    data = generated(10_000)
    with _classifier(data, latency=3, rate_limit=50, sliding_rate_limit=True) as on:
        us = _packed(on, data, concurrency=SLOTS)
    yield line("packs of 50", 10_000, us)
    yield verdict("times as fast as the 400 s of two requests a row", 400 / us.seconds, 5, at_least=True)


def packed_server() -> Iterator[str]:
    """200,000 rows by server, packed and not; instant answers"""
    data = generated(200_000)
    with _classifier(data) as on:
        us = _packed(on, data, via="server")
        alone = run(on, 200_000, ours.batch, via="server", job="alone", **data.work)
    yield line("packs of 50", 200_000, us)
    yield line("unpacked", 200_000, alone)
    what = f"times fewer credits, {alone.credits:.4g} against {us.credits:.4g}"
    yield verdict(what, alone.credits / us.credits, 25, at_least=True)
    yield verdict("peak MB", us.peak_mb, 300)


def spoilt() -> Iterator[str]:
    """A model that drops 4% of a pack's items, repeats 3% and invents 3%"""
    for data in _inputs():
        with _classifier(data, pack_faults=PackFaults(drop=0.04, repeat=0.03, invent=0.03)) as on:
            us = _packed(on, data, concurrency=SLOTS)
            wrong = _wrong_rows(on, data, "cargo_answer.intent")
            yield verdict(f"{data.name}, {us.credits:.4g} credits, rows wrong or lost", wrong, 0)
            script = run(on, len(data.texts), baselines.packing_script, SLOTS, PACK, **data.work)
            wrong = _wrong_rows(on, data, "intent")
            yield f"       joined by position, {script.credits:.4g} credits, rows wrong or lost: {wrong:,}"
