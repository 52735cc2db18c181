"""Nightly: classify a table's leads, research those that want to buy, and draft a reply to each."""

import csv
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa
from prefect import flow
from prefect.blocks.system import Secret
from prefect.runtime import flow_run

from cargo_prefect import BatchResult, Budget, CargoCredentials, Table
from cargo_prefect.tasks import apply_agent, run_batch

EXAMPLE_DATABASE = Path("output/enrichment.db")


@flow(name="lead-enrichment")
def enrichment(
    database: str | None = None,
    table: str = "leads",
    specs: str = "blocks/agents",
    credentials: str = "cargo",
    job: str = "lead-enrichment",
    monthly_credits: float | None = 100,
    pack: int | None = None,
    on_agent_change: Literal["stop", "reuse", "ask_again"] = "stop",
    on_prompt_change: Literal["stop", "reuse", "ask_again"] = "stop",
    journal: str | None = None,
    retry_failed: bool = False,
    resend_unknown: bool = False,
) -> BatchResult:
    """Fill in the intent, brief and opener of the leads that are new or changed.

    Args:
        database: Name of a Secret block that holds the database's URL. Without it, an example in SQLite.
        table: It has the columns id, title, company and message, and for the answers intent, brief, opener.
        specs: The folder with classifier.yaml, researcher.yaml and writer.yaml.
        credentials: Name of the Cargo Credentials block.
        job: Starts the names of the three jobs and of their budget.
        monthly_credits: The most that all three steps may spend in a calendar month. None for no cap.
        pack: Up to this many leads share a message when they are classified, if an audit allows it.
        on_agent_change: What to do with earlier answers once an agent has changed.
        on_prompt_change: The same, once one of this flow's prompts has been edited.
        journal: Name of a Secret block that holds a PostgreSQL URL. Without it, SQLite on the worker.
        retry_failed: Ask again, and pay again, for the leads that failed in earlier runs.
        resend_unknown: The same for leads whose outcome is unknown, which may have been billed already.
    """
    cargo = CargoCredentials.load(credentials)
    connection = Secret.load(database) if database else example_database()
    classifier, researcher, writer = (
        apply_agent(cargo, f"{specs.strip()}/{name}.yaml") for name in ("classifier", "researcher", "writer")
    )
    month = f"{flow_run.scheduled_start_time:%Y-%m}"
    shared: dict[str, Any] = {
        "budget": None if monthly_credits is None else Budget(f"{job}-{month}", credits=monthly_credits),
        "max_failure_rate": 0.05,
        "on_agent_change": on_agent_change,
        "on_prompt_change": on_prompt_change,
        "retry_failed": retry_failed,
        "resend_unknown": resend_unknown,
        "journal": Secret.load(journal) if journal else None,
    }

    def leads(**columns: str) -> Table:
        return Table(connection, table, key="id", columns=columns or None)

    # Each step writes its own column, so the table has what was paid for even if a later step stops.
    classified = run_batch(
        cargo,
        classifier,
        leads(),
        prompt="Title: {title}\nCompany: {company}\nMessage: {message}",
        job=f"{job}-intent",
        column_prefix="intent_",
        pack=pack,
        to=leads(intent="intent_answer.intent"),
        **shared,
    )
    researched = run_batch(
        cargo,
        researcher,
        classified,
        where=lambda row: row["intent_answer"]["intent"] == "buy",
        prompt="Write a brief on {company}.",
        job=f"{job}-brief",
        column_prefix="brief_",
        to=leads(brief="brief_answer.brief"),
        **shared,
    )
    opened: BatchResult = run_batch(
        cargo,
        writer,
        researched,
        prompt="From: {title} at {company}\nMessage: {message}\nBrief: {brief_answer.brief}",
        job=f"{job}-opener",
        column_prefix="opener_",
        to=leads(opener="opener_answer"),
        **shared,
    )
    return opened


def example_database() -> str:
    """The URL of a SQLite database, which is given the example leads the first time."""
    EXAMPLE_DATABASE.parent.mkdir(exist_ok=True)
    engine = sa.create_engine(url := f"sqlite:///{EXAMPLE_DATABASE.absolute()}", poolclass=sa.NullPool)
    texts = (
        sa.Column(name, sa.Text) for name in ("title", "company", "message", "intent", "brief", "opener")
    )
    leads = sa.Table("leads", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), *texts)
    with engine.begin() as connection, (Path(__file__).parent / "examples/leads.csv").open() as file:
        leads.create(connection, checkfirst=True)
        if not connection.scalar(sa.select(sa.func.count()).select_from(leads)):
            rows = [{name.lower(): cell for name, cell in row.items()} for row in csv.DictReader(file)]
            connection.execute(leads.insert(), rows)
    return url
