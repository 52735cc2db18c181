"""The demo's flows. They use the example classifier, its invented leads and the example responder."""

import csv
import logging
from itertools import cycle, islice
from pathlib import Path

import click
from prefect import flow
from prefect.testing.utilities import prefect_test_harness

from cargo_prefect.agents.candidates import Changes
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.blocks import CargoCredentials
from cargo_prefect.cli.init.project import SOURCE
from cargo_prefect.emulator import Emulator
from cargo_prefect.evaluation import display
from cargo_prefect.evaluation.report import EvaluationReport
from cargo_prefect.loading import load_function
from cargo_prefect.tasks import apply_agent, evaluate_agent, run_batch

SPEC = SOURCE / "blocks/agents/classifier.yaml"
LABELLED = SOURCE / "blocks/agents/labelled-leads.csv"
PROMPT = "Title: {Title}\nCompany: {Company}\nMessage: {Message}"
LEADS = 4000


@flow
def choose(cargo: CargoCredentials) -> EvaluationReport:
    candidates: Changes = {
        "sol": {"model": "gpt-6-sol"},
        "luna": {},
        "no-knowledge": {"knowledge": None},
        "packed": {"pack": 24},
    }
    return evaluate_agent(cargo, SPEC, LABELLED, prompt=PROMPT, job="trials", candidates=candidates)


@flow
def classify(cargo: CargoCredentials, folder: Path) -> BatchResult:
    agent = apply_agent(cargo, SPEC)
    return run_batch(
        cargo, agent, folder / "leads.csv", prompt=PROMPT, job="leads", pack=50, to=folder / "out.csv"
    )


def show(folder: Path) -> None:
    """Run the flows with their files in `folder`, and print what each did."""
    _write_leads(folder / "leads.csv")
    respond = load_function(f"{SOURCE}/flows/examples/responder.py:respond", "the example responder")
    logging.getLogger("responder").setLevel(logging.ERROR)  # One candidate lacks its knowledge on purpose.
    with Emulator(respond, latency=0.1) as emulator, prefect_test_harness(server_startup_timeout=120):
        cargo = CargoCredentials.model_validate({"api_token": emulator.token, "base_url": emulator.url})
        click.secho("\n1. Which way of asking is the cheapest that is good enough? (emulated)\n", bold=True)
        report = choose(cargo)
        results = report.cheapest_first()
        for block in (display.overview(results), display.chart(results), report.summary()):
            click.echo(f"{display.as_text(block)}\n")
        click.secho(f"2. Classify {LEADS:,} leads, 50 to a message (emulated)\n", bold=True)
        click.echo(f"{classify(cargo, folder).summary()}\n")
        click.secho("3. Run it again (emulated)\n", bold=True)
        emulator.clear_requests()
        again = classify(cargo, folder)
        click.echo(f"Second run: {again.summary()} Writes to Cargo: {len(emulator.writes())}.")


def _write_leads(path: Path) -> None:
    """Write a long table, in which the labelled leads' messages come from ever new companies."""
    with LABELLED.open(encoding="utf-8", newline="") as file:
        examples = islice(cycle(list(csv.DictReader(file))), LEADS)
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = ((f"Firm {number}", row["Title"], row["Message"]) for number, row in enumerate(examples, 1))
        csv.writer(file).writerows([("Company", "Title", "Message"), *rows])
