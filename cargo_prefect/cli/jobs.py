"""`cargo-prefect jobs`"""

import contextlib
import os

import click

from cargo_prefect import markup
from cargo_prefect.cli.common import (
    Duration,
    credential_options,
    journal_location,
    journal_options,
    printable,
    run_with_client,
)
lazy from cargo_prefect.batch.budget_files import BudgetFiles
lazy from cargo_prefect.batch.jobs import cancel_job, forget_job, no_such_job, prune_jobs, show_job
lazy from cargo_prefect.batch.journal.catalog import list_jobs
lazy from cargo_prefect.batch.journal.database import Database

_STATES = {
    "answered": "stored answers, including any that an edit has superseded",
    "invalid": "answered in a way that breaks the schema",
    "error": "failed",
    "refused": "refused by Cargo, free",
    "cancelled": "cancelled",
    "interrupted": "cancelled with their run",
    "not_sent": "not run, for want of credits or in an outage",
    "unused": "to ask again, as their pack gave no answer",
    "unknown": "of unknown outcome",
}


def _open(journal: str | None, block: str | None) -> contextlib.closing[Database]:
    return contextlib.closing(Database(journal_location(journal, block), create=journal is None))


@click.group()
def jobs() -> None:
    """List, show, cancel, forget and prune jobs, and look after their budgets."""


@jobs.command("list")
@journal_options
def list_(journal: str | None, journal_block: str | None) -> None:
    """One line for each job, the most recently used first."""
    with _open(journal, journal_block) as database:
        found = [job for job in list_jobs(database) if not job.is_unused]
    if not found:
        click.echo(f"The journal {database.label} has no jobs.")
        return
    lines = [("JOB", "AGENT", "ANSWERS", "IN FLIGHT", "CREDITS", "LAST USED (UTC)")]
    for job in found:
        counts = f"{job.records.get('answered', 0):,}", f"{job.in_flight:,}", markup.credits(job.credits)
        lines.append((job.name, job.agent_name or "", *counts, f"{job.last_used:%Y-%m-%d %H:%M}"))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo(printable("  ".join(map(str.ljust, line, widths, strict=True)).rstrip()))


@jobs.command()
@click.argument("job")
@journal_options
@credential_options
def show(job: str, journal: str | None, journal_block: str | None, block: str | None) -> None:
    """The state of JOB's records, and what it has cost. With credentials, on every machine."""
    if block or os.environ.get("CARGO_API_TOKEN"):
        location = journal_location(journal, journal_block)
        matches = [run_with_client(block, lambda client: show_job(client, job, journal=location))]
    else:
        with _open(journal, journal_block) as database:
            known = [info for info in list_jobs(database) if not info.is_unused]
        if not (matches := [info for info in known if info.name == job]):
            raise no_such_job(database, job, [info.name for info in known])
    for info in matches:
        click.echo(
            printable(f"Job {info.name!r}, agent {info.agent_name!r}, workspace {info.workspace_uuid}")
        )
        click.echo(f"Last used {info.last_used:%Y-%m-%d %H:%M} UTC; runs working on it now: {info.live_runs}")
        for state, label in _STATES.items():
            if count := info.records.get(state):
                click.echo(f"{count:>12,} {label}")
        click.echo(f"{info.in_flight:>12,} in flight")
        click.echo(f"Paid {markup.cost(info.credits, info.unpriced)}.")
        if info.causes:
            click.echo("Failures by cause:")
        for cause, count in info.causes.items():
            click.echo(f"{count:>12,} {printable(markup.plain(cause))}")


@jobs.command()
@click.argument("job")
@journal_options
@credential_options
def cancel(job: str, journal: str | None, journal_block: str | None, block: str | None) -> None:
    """Stop JOB's runs and cancel its open records on Cargo. Running it again resumes it."""
    location = journal_location(journal, journal_block)
    count = run_with_client(block, lambda client: cancel_job(client, job, journal=location))
    click.echo(f"Cancelled {count:,} open records.")


@jobs.command()
@click.argument("job")
@click.confirmation_option(
    prompt="The job's answers will be dropped, and a rerun will pay for them again. Go on?"
)
@journal_options
@credential_options
def forget(job: str, journal: str | None, journal_block: str | None, block: str | None) -> None:
    """Drop JOB's answers for good, so that running it again asks afresh."""
    location = journal_location(journal, journal_block)
    run_with_client(block, lambda client: forget_job(client, job, journal=location))
    click.echo(f"Forgot job {job!r}.")


@jobs.command()
@click.argument("name")
@click.option("--reset", is_flag=True, help="Forget what has been spent, so that all can be spent again.")
@click.option("--yes", is_flag=True, help="Reset without asking.")
@credential_options
def budget(name: str, reset: bool, yes: bool, block: str | None) -> None:
    """What each job has spent from the budget NAME."""
    info = run_with_client(block, lambda client: BudgetFiles(client, name).describe())
    held = f", and {info.held:,.6g} more are held for open records" if info.held else ""
    click.echo(f"Budget {name!r}: {info.spent:,.6g} of {info.credits:,.6g} credits are spent{held}.")
    for job, credits in info.jobs.items():
        click.echo(printable(f"{credits:>12,.6g} {job}"))
    if reset and (yes or click.confirm("Reset it to nothing spent?", abort=True)):
        run_with_client(block, lambda client: BudgetFiles(client, name).reset())
        click.echo(f"Reset budget {name!r}.")


@jobs.command()
@click.option("--older-than", type=Duration(), required=True, help="Unused for this long, such as 90d.")
@journal_options
def prune(older_than: float, journal: str | None, journal_block: str | None) -> None:
    """Drop old jobs from the journal. Their answers come back from Cargo when they next run."""
    with _open(journal, journal_block) as database:
        pruned = prune_jobs(database, older_than)
    click.echo(f"Pruned {', '.join(map(repr, pruned)) or 'no jobs'}.")
