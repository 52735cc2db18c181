"""Every kind of fault at once, with runs killed, suspended and doubled, and journals lost or copied.

`make chaos` runs the long form.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import time
from collections import defaultdict

import pytest

from cargo_prefect.emulator import Fault, default_answer
from tests.packing.helpers import LABELS, assert_right_and_accounted_for, label_it, right_answer
from tests.support import (
    SCHEMA,
    billed,
    companies,
    copy_journal,
    once_each,
    prompts,
    start,
    until,
    wait_until,
    write_csv,
)

LONG = os.environ.get("CARGO_PREFECT_CHAOS") == "long"
RECORDS, UPSETS = (5000, 20) if LONG else (400, 3)
SEEDS = [
    int(seed) for seed in os.environ.get("CARGO_PREFECT_CHAOS_SEEDS", "1 2 3 4 5" if LONG else "1").split()
]
KINDS = ["kill", "lose the journal", "go on from a copy", "restore a backup", "suspend", "second machine"]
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


class Machines:
    """The processes that run the job, and the journal that the next one gets."""

    def __init__(self, folder, arguments, chance, stack):
        self._folder, self._arguments, self._chance, self._stack = folder, arguments, chance, stack
        self._names = (folder / f"{number}.db" for number in itertools.count())
        self.journal = next(self._names)
        self.running, self.suspended = [], []

    def start(self, journal=None):
        arguments = [*self._arguments, "--journal", journal or self.journal]
        with (self._folder / "log").open("a") as log:
            process = self._stack.enter_context(start(*arguments, short_lease=True, stdout=log))
        self._stack.callback(process.kill)
        self.running.append(process)
        return process

    def assert_none_failed(self):
        assert not any(process.poll() for process in self.running), (self._folder / "log").read_text()[-1500:]

    def wait_for_charges(self, cargo, count):
        wait_until(lambda: self.assert_none_failed() or len(cargo.ledger()) >= count, 240, 0.02 + 0.08 * LONG)

    def upset(self, kind):
        self.wake()
        time.sleep(self._chance.choice([0, self._chance.random() / 10]))
        if kind in ("go on from a copy", "restore a backup", "second machine"):
            copy_journal(self.journal, copy := next(self._names))
            time.sleep(self._chance.random() / 3)
        if kind == "second machine":  # On a copy or on an empty disk, while the first goes on.
            self.start(self._chance.choice([copy, next(self._names)]))
            return
        for process in self.running:
            if kind == "suspend":
                process.send_signal(signal.SIGSTOP)
                self.suspended.append(process)
            else:
                process.kill()
                process.wait()
        self.running = []
        if kind == "restore a backup":
            copy_journal(copy, self.journal)
        elif kind != "kill":
            self.journal = copy if kind == "go on from a copy" else next(self._names)

    def wake(self):
        for process in self.suspended:
            process.send_signal(signal.SIGCONT)
        if self.suspended:
            time.sleep(0.5)
        self.running, self.suspended = self.running + self.suspended, []


def run_through_chaos(cargo, tmp_path, seed, via, rows, messages, options):
    """Run a job of so many rows, in about so many messages, to its end. Returns the last journal."""
    chance = random.Random(f"{seed} {via}")
    cargo.configure(latency=0.2, latency_sigma=0.5, seed=seed)
    # The first fault that fires has the request, so this many make up FAULT_RATE together.
    rate = 1 - (1 - FAULT_RATE) ** (1 / len(FAULTS))
    for fault in FAULTS:
        cargo.inject(Fault(times=None, rate=rate, **fault))
    cargo.inject(Fault("drop", "GET download", times=None, rate=FAULT_RATE))
    arguments = [
        *("run", write_csv(tmp_path / "in.csv", companies(rows)), "--to", tmp_path / "out.jsonl"),
        *("--agent", "Scorer", "--prompt", "Score {Company}", "--job", "scores", "--via", via),
        *("--output-schema", tmp_path / "schema.json", "--settle", 2, *options),
    ]
    kinds = chance.sample(KINDS * (1 + UPSETS // len(KINDS)), UPSETS)
    moments = sorted(chance.sample(range(1, messages * 6 // 10), UPSETS))

    with contextlib.ExitStack() as stack:
        machines = Machines(tmp_path, arguments, chance, stack)
        for kind, moment in zip(kinds, moments, strict=True):
            wanted = max(moment, len(cargo.ledger()) + 1)
            assert wanted < messages, "the job ended before all of the upsets"
            if not machines.running:
                machines.start()
            machines.wait_for_charges(cargo, wanted)
            machines.upset(kind)
        machines.start().wait()
        machines.wake()
        for process in machines.running:
            process.wait()
        machines.assert_none_failed()

    requests = cargo.requests()
    failed = sum(not 200 <= request.status < 300 for request in requests)
    print(f"\n{via}, seed {seed}: {failed} of {len(requests)} requests failed")
    return machines.journal


def answers_in(folder):
    return [json.loads(line)["cargo_answer"] for line in (folder / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_record_is_billed_twice_lost_or_misplaced(cargo, via, tmp_path, seed):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    run_through_chaos(cargo, tmp_path, seed, via, RECORDS, RECORDS, ["--concurrency", 40])

    assert billed(cargo) == once_each(prompts(RECORDS))
    assert answers_in(tmp_path) == [default_answer(text, SCHEMA) for text in prompts(RECORDS)]


@pytest.mark.skipif(not LONG, reason="only `make chaos` runs it")
@pytest.mark.anyio
@pytest.mark.parametrize("seed", SEEDS)
async def test_a_packed_row_is_billed_again_only_as_the_run_reports(run, cargo, via, tmp_path, seed):
    def is_spoilt(prompt):
        return prompt.endswith("77")

    cargo.configure(responder=lambda q: "?" if q.pack_size > 1 and is_spoilt(q.prompt) else label_it(q))
    (tmp_path / "schema.json").write_text(json.dumps(LABELS))
    options = ["--concurrency", 8, "--pack", 5]
    journal = run_through_chaos(cargo, tmp_path, seed, via, RECORDS, RECORDS // 5, options)
    cargo.clear_faults()
    result = await run(companies(RECORDS), output_schema=LABELS, pack=5, via=via, journal=journal)

    assert answers_in(tmp_path) == list(map(right_answer, prompts(RECORDS)))
    assert_right_and_accounted_for(result, cargo, RECORDS)
    asked_in = defaultdict(list)
    for charge in cargo.ledger():
        for prompt in charge.prompts:
            asked_in[prompt].append(len(charge.prompts))
    twice = [sizes for prompt, sizes in asked_in.items() if len(sizes) > 1 and not is_spoilt(prompt)]
    assert (len(twice), {sizes[1] for sizes in twice}) == (result.audit.sample, {1})
    # A run that resumes the audit may put a row that its wave failed in another of the wave's packs.
    after_waves = (sizes[max(0, sizes.count(5) - 1) :] for sizes in asked_in.values())
    assert all(sizes == sorted(set(sizes), reverse=True) for sizes in after_waves)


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
