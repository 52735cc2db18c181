"""Weekly: a brief with sources for each account, and what changed since the last run."""

from typing import Any

from prefect import flow

from cargo_prefect import CargoCredentials, RunHistory
from cargo_prefect.tasks import apply_agent, run_batch

# The tasks are retried, and not the flow: they know that a cap or a missing column needs a person.
RETRIES: dict[str, Any] = {"retries": 2, "retry_delay_seconds": 120}


@flow(name="account-research")
def research(
    accounts: str,
    folder: str = "output/research",
    spec: str = "blocks/agents/researcher.yaml",
    credentials: str = "cargo",
    max_credits: float | None = 200,
    sheet: str | None = None,
) -> list[dict[str, Any]]:
    """Write a brief with sources for each account, and report what changed since the last run.

    Args:
        accounts: Path or URL of a table with the columns Company and Domain.
        folder: Where each run's briefs and changes go. It must outlast the run.
        spec: Path of the agent's spec.
        credentials: Name of the Cargo Credentials block.
        max_credits: The most that this run may spend on briefs, retries included. None for no cap.
        sheet: The name of the sheet that has the accounts, if they are in a workbook with several.
    """
    cargo = CargoCredentials.load(credentials)
    agent = apply_agent.with_options(**RETRIES)(cargo, spec)
    history = RunHistory(folder, "research")
    run_batch.with_options(**RETRIES)(
        cargo,
        agent,
        accounts,
        prompt="Write this week's brief on {Company} ({Domain}).",
        job=history.job,
        to=history.output,
        sheet=sheet or None,
        max_credits=max_credits,
        max_failure_rate=0.1,
        # A retry keeps what it has paid for, even if the spec or this flow has changed since.
        on_agent_change="reuse",
        on_prompt_change="reuse",
    )
    return history.report_changes(key="{Domain}", fields=["fit", "headcount", "funding", "signals"])
