"""Evaluations and corrections."""

import csv
import json
from collections.abc import Iterator
from itertools import islice
from random import Random

from benchmarks import ours
from benchmarks.data import PROMPT, SCHEMA, records, write_input
from benchmarks.harness import AGENT, bench
from benchmarks.packing import BANKING77, Data
from cargo_prefect import EvaluationReport
from cargo_prefect.records import Output

ACCURACY = {"gpt-6-luna": 0.8, "gpt-6-sol": 0.95}
CANDIDATES = {name: {"model": name} for name in ACCURACY}
FLAGS = [
    "--agent",
    AGENT,
    "--output-schema",
    "schema.json",
    *(f"--candidate={m}:model={m}" for m in ACCURACY),
]


def accuracy() -> Iterator[str]:
    """BANKING77, with two responders that are right on each row with a chance of 80% and 95%"""
    if not BANKING77.exists():
        yield "BANKING77 is not beside the checkout."
        return
    with BANKING77.open(newline="", encoding="utf-8") as file:
        truth = {row["text"]: row["category"] for row in csv.DictReader(file)}
    labels = sorted(set(truth.values()))

    def respond(question):
        right, chance = truth[question.prompt], Random(question.model + question.prompt)
        wrong = chance.choice([label for label in labels if label != right])
        return {"intent": right if chance.random() < ACCURACY[question.model] else wrong}

    with bench(responder=respond) as on:
        (on.folder / "schema.json").write_text(json.dumps(Data("", [], labels).work["output_schema"]))
        words = [
            "eval",
            str(BANKING77),
            *FLAGS,
            "--prompt={text}",
            "--expected=intent=category",
            "--job=eval",
        ]
        for name, more in (("Run", []), ("Rerun", []), ("Rerun on an empty disk", ["--journal=new.db"])):
            measure = on.measure(ours.command, *words, *more, "--concurrency=256", "--json")
            yield f"{name}: {measure.seconds:.1f} s, {measure.requests:,} requests, {measure.credits:g} paid"
            report = EvaluationReport.model_validate_json(measure.value)
            yield from (f"  {each.name}: {each.summary()}" for each in report.candidates.values())
            yield f"  p = {report.differences[0].p_value:.2g}"


def evaluating() -> Iterator[str]:
    """Seconds to evaluate two candidates: as a sync task, as an async one, and as a command"""
    work = {"prompt": PROMPT, "output_schema": SCHEMA, "candidates": CANDIDATES}
    with bench(prefect=True) as on:
        (on.folder / "schema.json").write_text(json.dumps(SCHEMA))
        for count in (7, 750):
            rows = [row | {"segment": "small"} for row in records(count)]
            Output(on.folder / "in.csv", source=()).write(list(rows[0]), rows)
            for label in ("run", "rerun"):
                measures = [
                    on.measure(way, "evaluate_agent", AGENT, "in.csv", job=f"{way.__name__} {count}", **work)
                    for way in (ours.sync_task, ours.async_task)
                ]
                words = ["eval", "in.csv", *FLAGS, "--prompt", PROMPT, "--job", f"command {count}"]
                measures.append(on.measure(ours.command, *words))
                times = "".join(f"{measure.seconds:8.2f}" for measure in measures)
                yield f"{f'{label}, {count} rows':<18}{times}{measures[-1].requests:8,} requests"


def correcting() -> Iterator[str]:
    """Rerun of a finished job of 60,000 rows, with some of its output's rows as corrections"""
    with bench() as on:
        write_input(on.folder / "in.csv", 60_000)
        on.measure(ours.batch, via="server", to="first.csv")
        for count in (None, 3, 6000):
            with (on.folder / "first.csv").open() as output:
                (on.folder / "fixes.csv").write_text("".join(islice(output, (count or 0) + 1)))
            measure = on.measure(ours.batch, via="server", corrections=count and "fixes.csv")
            yield f"{count or 'none':<6}{measure.seconds:6.2f} s{measure.peak_mb:6.0f} MB"
