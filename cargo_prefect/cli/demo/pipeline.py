"""The demo's flow and its invented data."""

from pathlib import Path
from typing import Literal

import click
from prefect import flow
from prefect.testing.utilities import prefect_test_harness
from pydantic import BaseModel, Field
from rich.console import Console
from rich.table import Table

from cargo_prefect.batch.result import BatchResult
from cargo_prefect.blocks import CargoCredentials
from cargo_prefect.emulator import Emulator
from cargo_prefect.tasks import (
    attach_knowledge,
    create_agent_from_template,
    deploy_agent,
    run_batch,
    send_message,
    wait_for_reply,
)

COMPANIES = """\
Company,Website,Employees
Brindle Freight,brindle-freight.example,420
Oxbow Dental Labs,oxbow-labs.example,35
Quillwort Analytics,quillwort.example,120
Tarn & Fell Outfitters,tarn-fell.example,18
Halyard Grid Systems,halyard-grid.example,5200
Marram Payroll,marram-payroll.example,260
Sedgemoor Robotics,sedgemoor.example,900
Kittiwake Insurance,kittiwake.example,11000
"""
PROFILE = "Our best customers have 100 to 1,000 employees and a data team of their own.\n"


class Fit(BaseModel):
    segment: Literal["small business", "mid-market", "enterprise"]
    score: int = Field(ge=0, le=100)


@flow
def score_accounts(folder: Path) -> tuple[str, BatchResult]:
    cargo = CargoCredentials.load("demo")
    assert isinstance(cargo, CargoCredentials)
    agent = create_agent_from_template(
        cargo,
        "master_agent",
        name="Account scorer",
        model="gpt-6-luna",
        system_prompt="Score each company against our customer profile.",
    )
    attach_knowledge(cargo, agent, [folder / "profile.md"])
    agent = deploy_agent(cargo, agent)
    handle = send_message(cargo, agent, "Who is our ideal customer?", idempotency_key="demo")
    reply = wait_for_reply(cargo, handle)
    result = run_batch(
        cargo,
        agent,
        folder / "companies.csv",
        prompt="Score {Company} ({Website}), which has {Employees} employees.",
        output_schema=Fit,
        job="demo",
        to=folder / "scored.csv",
        journal=folder / "journal.db",
    )
    return reply.text, result


def show(folder: Path) -> None:
    (folder / "companies.csv").write_text(COMPANIES)
    (folder / "profile.md").write_text(PROFILE)
    with Emulator(latency=0.3, indexing_delay=0.2) as cargo, prefect_test_harness(server_startup_timeout=120):
        CargoCredentials.model_validate({"api_token": cargo.token, "base_url": cargo.url}).save("demo")
        click.echo("Running the flow: template, knowledge, deploy, message, poll, batch.\n")
        text, result = score_accounts(folder)
        click.echo(f"Asked who our ideal customer is, the agent said: {text}\n")
        table = Table("Company", "Segment", "Score", "Status", "Credits", title="Emulated results")
        for row in result.rows():
            fit = row["cargo_answer"]
            table.add_row(
                row["Company"],
                fit["segment"],
                str(fit["score"]),
                row["cargo_status"],
                f"{row['cargo_credits']:g}",
            )
        Console().print(table)
        click.echo(f"First run:  {result.summary()}")
        cargo.clear_requests()
        _, again = score_accounts(folder)
        click.echo(f"Second run: {again.summary()} Writes to Cargo: {len(cargo.writes())}.")
