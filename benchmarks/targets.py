"""The speed targets, each with its baselines on the same emulator. A case yields the lines of a report."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks import baselines, ours
from benchmarks.data import PROMPT, floor, write_input
from benchmarks.harness import AGENT, Bench, Measure, bench
from benchmarks.report import line, run, verdict
from cargo_prefect.api.once import SETTLE

SLOTS = 256


def _three_ways(on: Bench, count: int) -> tuple[list[Measure], list[str]]:
    write_input(on.folder / "in.csv", count)
    measures = [
        run(on, count, ours.sync_task, "run_batch", AGENT, "in.csv", concurrency=SLOTS, **ours.BATCH),
        run(on, count, baselines.script, SLOTS),
        run(on, count, baselines.mapped, SLOTS),
    ]
    return measures, [
        line(n, count, m) for n, m in zip(("chat route", "script", "map"), measures, strict=True)
    ]


def cpu() -> Iterator[str]:
    """2,000 records, instant answers, inside a flow"""
    with bench(prefect=True) as on:
        (us, _, mapped), lines = _three_ways(on, 2000)
    yield from lines
    yield verdict("share of map's CPU", us.cpu / mapped.cpu, 0.1)


def latency() -> Iterator[str]:
    """2,000 records, median 3 s, 256 at once"""
    with bench(prefect=True, latency=3) as on:
        (us, _, _), lines = _three_ways(on, 2000)
    yield from lines
    yield verdict(
        f"times the floor of {floor(2000, 3, SLOTS):.1f} s", us.seconds / floor(2000, 3, SLOTS), 1.12
    )
    yield verdict("requests a record", us.requests / 2000, 3.5)


def slow() -> Iterator[str]:
    """1,000 records, median 15 s, 256 at once"""
    with bench(prefect=True, latency=15) as on:
        (us, *others), lines = _three_ways(on, 1000)
    yield from lines
    yield verdict(
        "share of the better baseline's requests", us.requests / min(m.requests for m in others), 0.5
    )
    yield verdict("share of the better baseline's time", us.seconds / min(m.seconds for m in others), 1)


def limited() -> Iterator[str]:
    """3,000 records, median 3 s, 50 requests/s allowed and not announced, counted in two ways"""
    for kind in ("sliding second", "token bucket"):
        with bench(latency=3, rate_limit=50, sliding_rate_limit=kind == "sliding second") as on:
            write_input(on.folder / "in.csv", 3000)
            us = run(on, 3000, ours.batch, concurrency=SLOTS)
            yield f"{line(kind, 3000, us)}, {us.refused / us.requests:.1%} refused"
            yield verdict("times the three-request floor of 180 s", us.seconds / 180, 1.1)
            yield verdict("share of requests refused", us.refused / us.requests, 0.015)
            script = run(on, 3000, baselines.script, SLOTS)
            yield f"{line('script', 3000, script)}, {script.refused / script.requests:.1%} refused"


def server() -> Iterator[str]:
    """100,000 and 1,000,000 records from a file, instant answers, and a rerun"""
    with bench() as on:
        write_input(on.folder / "in.csv", 100_000)
        us = run(on, 100_000, ours.batch, via="server")
        yield line("server route", 100_000, us)
        rerun = run(on, 100_000, ours.batch, via="server")
        yield line("rerun", 100_000, rerun)
        yield line("server batch script", 100_000, run(on, 100_000, baselines.server_script))
        script = run(on, 100_000, baselines.script, SLOTS)
        yield line("script", 100_000, script)
    with bench() as on:
        write_input(on.folder / "in.csv", 1_000_000)
        million = run(on, 1_000_000, ours.batch, via="server")
        yield line("server route, 1M", 1_000_000, million)
    yield verdict("times the script's records a second", script.seconds / us.seconds, 5, at_least=True)
    yield verdict("ms of CPU a record", us.cpu / 100, 0.3)
    yield verdict("requests", us.requests, 199)
    yield verdict("rerun's seconds", rerun.seconds, 5)
    yield verdict("rerun's requests", rerun.requests, 9)
    yield verdict("peak MB for 1,000,000", million.peak_mb, 300)
    yield verdict("time for 1,000,000 over time for 100,000", million.seconds / us.seconds, 12)


def fresh() -> Iterator[str]:
    """A worker with an empty disk, 100,000 answered rows and 100 new ones"""
    for via in ("chat", "server"):
        with bench() as on:
            write_input(on.folder / "in.csv", 100_000)
            run(
                on,
                100_000,
                ours.batch,
                via=via,
                journal="first.db",
                concurrency=SLOTS if via == "chat" else None,
            )
            write_input(on.folder / "in.csv", 100_100)
            us = run(on, 100_100, ours.batch, via=via, journal="fresh.db")
            yield line(f"by {via}", 100_100, us)
            yield verdict("requests", us.requests, 499)
            yield verdict("seconds", us.seconds, 15)
            yield verdict("rows billed", len(on.cargo.ledger()) - 100_000, 100)


def killed() -> Iterator[str]:
    """A worker with an empty disk, just after another was killed; answers of about 3 s"""
    job = ["--agent", AGENT, "--prompt", PROMPT, "--job", "bench", "--to", "out.csv", "--concurrency", "256"]
    for via in ("chat", "server"):
        with bench(latency=3) as on:
            write_input(on.folder / "in.csv", 5000)
            command = [sys.executable, "-m", "cargo_prefect", "run", "in.csv", *job, "--via", via]
            for journal, rows in (("first.db", 2000), ("fresh.db", 1)):
                started, billed = time.monotonic(), len(on.cargo.ledger())
                with subprocess.Popen(
                    [*command, "--journal", journal], cwd=on.folder, stderr=subprocess.DEVNULL
                ) as worker:
                    while worker.poll() is None and len(on.cargo.ledger()) < billed + rows:
                        time.sleep(0.5)
                    seconds = time.monotonic() - started
                    worker.kill()
                time.sleep(0.5)  # For its last requests to land.
            charges = [charge.prompt for charge in on.cargo.ledger()]
            yield verdict(f"seconds from the kill to its first send, by {via}", seconds + 0.5, SETTLE + 60)
            yield verdict("rows billed twice", len(charges) - len(set(charges)), 0)


def ask() -> Iterator[str]:
    """One ask; the worst of several latencies within 10% of each figure"""
    chance = random.Random(0)
    with bench(prefect=True) as on:
        for median, tries in ((0.3, 5), (3, 5), (30, 3)):
            worst = (0.0, 0.0, 0.0)
            for _ in range(tries):
                seconds = median * chance.uniform(0.9, 1.1)
                on.cargo.configure(latency=seconds, latency_sigma=0)
                lag, allowed = on.measure(ours.one_ask, "Hello", seconds).value, max(0.25, 0.15 * seconds)
                worst = max(worst, (lag / allowed, lag, allowed))
            yield verdict(f"seconds late at {median:g} s", worst[1], round(worst[2], 2))


def write_spec(on: Bench, name: str, files: int) -> str:
    (on.folder / name).mkdir()
    for number in range(files):
        (on.folder / name / f"{number}.md").write_text(f"Fact {number}. " * 500)
    (on.folder / f"{name}.yaml").write_text(f"name: {name}\nmodel: gpt-6-luna\nknowledge: [{name}]\n")
    return f"{name}.yaml"


def apply() -> Iterator[str]:
    """An unchanged spec with 200 knowledge files"""
    with bench() as on:
        spec = write_spec(on, "large", 200)
        on.measure(ours.command, "apply", spec)
        again = on.measure(ours.command, "apply", spec)
    yield verdict("writes", again.writes, 0)
    yield verdict("requests", again.requests, 9)
