"""Nightly: classify the rows that are new or changed, under a spending cap."""

from typing import Literal

from prefect import State, flow
from prefect.blocks.system import Secret
from prefect.states import Cancelled

from cargo_prefect import BatchError, BatchResult, CargoCredentials
from cargo_prefect.batch.result import FAILURES
from cargo_prefect.tasks import apply_agent, estimate_batch, run_batch
from cargo_prefect.tasks.approval import approve_spend
from cargo_prefect.tasks.folders import ResultsFolder


@flow(name="lead-classification")
def classification(
    leads: str,
    folder: str = "output/classification",
    spec: str = "blocks/agents/classifier.yaml",
    credentials: str = "cargo",
    job: str = "lead-classification",
    approve_above: float | None = 10,
    max_credits: float | None = 50,
    pack: int | None = None,
    on_agent_change: Literal["stop", "reuse", "ask_again"] = "stop",
    on_prompt_change: Literal["stop", "reuse", "ask_again"] = "stop",
    journal: str | None = None,
) -> BatchResult | State:
    """Classify the leads that are new or changed, and write the whole table and its failed rows.

    Args:
        leads: Path or URL of a table with the columns Title, Company and Message.
        folder: Where classified.csv and failed.csv go.
        spec: Path of the agent's spec.
        credentials: Name of the Cargo Credentials block.
        job: Within one job, a lead is paid for once.
        approve_above: The run pauses for approval if it would cost more credits than this. None never does.
        max_credits: The most that this run may spend on leads, approved or not. None for no cap.
        pack: Up to this many leads share a message, if an audit shows that the answers stay the same.
        on_agent_change: What to do with earlier answers once the agent has changed.
        on_prompt_change: The same, once this flow's prompt has been edited.
        journal: Name of a Secret block that holds a PostgreSQL URL. Without it, SQLite on the worker.
    """
    cargo, files = CargoCredentials.load(credentials), ResultsFolder(folder)
    agent = apply_agent(cargo, spec)
    work = {
        "prompt": "Title: {Title}\nCompany: {Company}\nMessage: {Message}",
        "job": job,
        "to": files / "classified.csv",
        "max_credits": max_credits,
        "pack": pack,
        "max_failure_rate": 0.05,
        "on_agent_change": on_agent_change,
        "on_prompt_change": on_prompt_change,
        "journal": Secret.load(journal) if journal else None,
    }
    estimate = estimate_batch(cargo, agent, leads, **work)
    if not approve_spend(estimate, above=approve_above, job=job, cap=max_credits):
        return Cancelled(message="The spend was declined. Only the estimate's sample was paid for.")
    try:
        result = run_batch(cargo, agent, leads, **work)
    except BatchError as error:
        if error.result and error.result.output:
            error.result.write(files / "failed.csv", *FAILURES)
        raise
    result.write(files / "failed.csv", *FAILURES)
    return result
