"""Nightly: classify the rows that are new or changed, under a spending cap."""

from typing import Any, Literal

from prefect import State, flow
from prefect.blocks.system import Secret
from prefect.states import Cancelled

from cargo_prefect import FAILURES, BatchError, BatchResult, CargoCredentials, ResultsFolder, approve_spend
from cargo_prefect.tasks import apply_agent, estimate_batch, run_batch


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
    retry_failed: bool = False,
    resend_unknown: bool = False,
    corrections: str | None = None,
    sheet: str | None = None,
) -> BatchResult | State:
    """Classify the leads that are new or changed, and write the whole table and its failed rows.

    Args:
        leads: Path or URL of a table with the columns Title, Company and Message.
        folder: Where classified.csv and failed.csv go.
        spec: Path of the agent's spec.
        credentials: Name of the Cargo Credentials block.
        job: Within one job, a lead is paid for once.
        approve_above: The run pauses for approval if its leads would cost more credits than this in all.
        max_credits: The most that this run may spend on leads, approved or not. None for no cap.
        pack: Up to this many leads share a message, if an audit shows that the answers stay the same.
        on_agent_change: What to do with earlier answers once the agent has changed.
        on_prompt_change: The same, once this flow's prompt has been edited.
        journal: Name of a Secret block that holds a PostgreSQL URL. Without it, SQLite on the worker.
        retry_failed: Ask again, and pay again, for the leads that failed in earlier runs.
        resend_unknown: The same for leads whose outcome is unknown, which may have been billed already.
        corrections: Path or URL of a table of rows from classified.csv, with their answers corrected.
        sheet: The name of the sheet that has the leads, if they are in a workbook with several.
    """
    cargo, files = CargoCredentials.load(credentials), ResultsFolder(folder)
    agent = apply_agent(cargo, spec)
    work: dict[str, Any] = {
        "prompt": "Title: {Title}\nCompany: {Company}\nMessage: {Message}",
        "job": job,
        "to": files / "classified.csv",
        "max_credits": max_credits,
        "pack": pack,
        "max_failure_rate": 0.05,
        "on_agent_change": on_agent_change,
        "on_prompt_change": on_prompt_change,
        "retry_failed": retry_failed,
        "resend_unknown": resend_unknown,
        "corrections": corrections or None,
        "sheet": sheet or None,
        "journal": Secret.load(journal) if journal else None,
    }
    estimate = estimate_batch(cargo, agent, leads, **work)
    if not approve_spend(estimate, above=approve_above, job=job, cap=max_credits):
        return Cancelled(
            message=f"The spend was declined, so {estimate.new:,} leads were not sent. The sample cost "
            f"{estimate.paid:g} credits, and its answers are kept. Start a new run to be asked again."
        )
    try:
        result: BatchResult = run_batch(cargo, agent, leads, **work)
    except BatchError as error:
        if error.result and error.result.output:
            error.result.write(files / "failed.csv", *FAILURES)
        raise
    result.write(files / "failed.csv", *FAILURES)
    return result
