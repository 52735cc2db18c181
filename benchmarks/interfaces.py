"""Each feature through each way in, and each file format. There are no targets, only gaps to see."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks import ours
from benchmarks.data import PROMPT, SCHEMA, records, write_input
from benchmarks.harness import AGENT, bench
from benchmarks.targets import write_spec
from cargo_prefect.records import Output

WAYS = ("sync", "async", "command")


def ways() -> Iterator[str]:
    """Seconds for a whole flow run with one task, or for a whole command with its start-up"""
    with bench(prefect=True) as on:
        (on.folder / "schema.json").write_text(json.dumps(SCHEMA))

        def seconds(
            way: str, task: str, arguments: list[Any], options: dict[str, Any], words: list[str]
        ) -> str:
            if way == "command":
                return f"{on.measure(ours.command, *words).seconds:9.2f}"
            contender = ours.sync_task if way == "sync" else ours.async_task
            return f"{on.measure(contender, task, *arguments, **options).seconds:9.2f}"

        yield f"{'':<34}" + "".join(f"{way:>9}" for way in WAYS)
        yield f"{'--version':<52}{on.measure(ours.command, '--version').seconds:9.2f}"
        asks = (seconds(way, "ask", [AGENT, "Hello"], {}, ["ask", "--agent", AGENT, "Hello"]) for way in WAYS)
        yield f"{'ask':<34}{''.join(asks)}"
        for files in (1, 200):
            specs = {way: write_spec(on, f"{way}{files}", files) for way in WAYS}
            for label, verb in (
                ("plan, new", "plan"),
                ("apply, new", "apply"),
                ("apply, unchanged", "apply"),
            ):
                times = (seconds(way, f"{verb}_agent", [specs[way]], {}, [verb, specs[way]]) for way in WAYS)
                yield f"{f'{label}, {files} files':<34}{''.join(times)}"
        for via, count in (("chat", 7), ("chat", 1500), ("server", 7), ("server", 60_000)):
            write_input(on.folder / "in.csv", count)
            for label in ("run", "rerun"):
                line = f"{f'{label}, {count:,} rows by {via}':<34}"
                for way in WAYS:
                    job = f"{way} {via} {count}"
                    words = [
                        "run",
                        "in.csv",
                        "--agent",
                        AGENT,
                        "--prompt",
                        PROMPT,
                        "--job",
                        job,
                        "--via",
                        via,
                    ]
                    words += ["--to", "out.csv", "--output-schema", "schema.json"]
                    line += seconds(
                        way, "run_batch", [AGENT, "in.csv"], ours.BATCH | {"job": job, "via": via}, words
                    )
                yield line


def formats() -> Iterator[str]:
    """Rerun of a finished job of 60,000 rows, read from and written to each format"""
    rows = list(records(60_000))
    with bench() as on:
        write_input(on.folder / "in.csv", len(rows))
        on.measure(ours.batch, via="server")
        (on.folder / "rows.json").write_text(json.dumps(rows))
        for suffix in ("csv", "tsv", "jsonl", "json", "parquet", "xlsx"):
            if suffix != "json":
                Output(on.folder / f"rows.{suffix}", source=()).write(list(rows[0]), rows)
            to = f"out.{'jsonl' if suffix == 'json' else suffix}"
            measure = on.measure(ours.batch, f"rows.{suffix}", via="server", to=to)
            if measure.writes:
                raise RuntimeError(f"The rows read from {suffix} are not those read from CSV.")
            yield f"{suffix:<9}{measure.seconds:6.2f} s{measure.peak_mb:6.0f} MB"
