"""Every kind of fault at once, and `kill -9` at random moments. `make chaos` runs the long form."""

import asyncio
import json
import os
import random
import subprocess
import time
from functools import partial

import pytest

from cargo_prefect.emulator import Fault, default_answer
from tests.support import (
    SCHEMA,
    SPEND,
    billed,
    companies,
    once_each,
    prompts,
    start,
    until,
    wait_until,
    write_csv,
)

LONG = os.environ.get("CARGO_PREFECT_CHAOS") == "long"
RECORDS, KILLS = (5000, 20) if LONG else (400, 3)
SEED = int(os.environ.get("CARGO_PREFECT_CHAOS_SEED", "1"))
FAULT_RATE = 0.1
FAULTS = [
    {"kind": "status", "status": 429},
    {"kind": "status", "status": 503},
    {"kind": "status", "status": 502, "when": "after"},
    {"kind": "drop"},
    {"kind": "drop", "when": "after"},
    {"kind": "garbage", "when": "after"},
    {"kind": "slow", "seconds": 0.5},
    {"kind": "late", "seconds": 0.5},
]


def test_no_record_is_billed_twice_lost_or_misplaced(cargo, via, tmp_path):
    chance = random.Random(SEED)
    cargo.configure(latency=0.2, latency_sigma=0.5, seed=SEED)
    # The first fault that fires has the request, so this many make up FAULT_RATE together.
    rate = 1 - (1 - FAULT_RATE) ** (1 / len(FAULTS))
    for fault in FAULTS:
        cargo.inject(Fault(times=None, rate=rate, **fault))
    cargo.inject(Fault("drop", "GET download", times=None, rate=FAULT_RATE))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    arguments = [
        *("run", write_csv(tmp_path / "in.csv", companies(RECORDS)), "--to", tmp_path / "out.jsonl"),
        *("--agent", "Scorer", "--prompt", "Score {Company}", "--job", "chaos", "--via", via),
        *("--output-schema", tmp_path / "schema.json", "--settle", 2, "--concurrency", 40),
    ]

    def has_got_to(progress, process, earlier_sends):
        is_sending = len(cargo.requests(SPEND[via])) > earlier_sends
        return process.poll() is not None or (is_sending and len(cargo.ledger()) >= progress)

    killed = 0
    for progress in sorted(chance.sample(range(1, RECORDS * 9 // 10), KILLS)):
        sends = len(cargo.requests(SPEND[via]))
        with start(*arguments, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(partial(has_got_to, progress, process, sends), seconds=240)
                time.sleep(chance.choice([0, chance.random() / 10]))
                killed += process.poll() is None
            finally:
                process.kill()
    with start(*arguments) as process:
        output, _ = process.communicate()

    assert process.returncode == 0, output
    assert killed == KILLS
    assert billed(cargo) == once_each(prompts(RECORDS))
    answers = [json.loads(line)["cargo_answer"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert answers == [default_answer(text, SCHEMA) for text in prompts(RECORDS)]
    requests = cargo.requests()
    failed = sum(not 200 <= request.status < 300 for request in requests)
    print(
        f"\n{via}: {RECORDS} records, {killed} kills, {len(requests)} requests of which {failed} got an error"
    )


@pytest.mark.anyio
async def test_a_spell_of_429s_slows_everyone_down_and_fails_nothing(run, cargo):
    cargo.configure(latency=0.2)
    running = asyncio.create_task(run(companies(100)))
    await until(lambda: len(cargo.ledger()) > 20)
    cargo.inject(Fault("status", status=429, times=None))
    await asyncio.sleep(60 if LONG else 3)
    cargo.clear_faults()

    assert (await running).counts["success"] == 100
    assert billed(cargo) == once_each(prompts(100))
    assert sum(request.status == 429 for request in cargo.requests()) <= 64 + 20
