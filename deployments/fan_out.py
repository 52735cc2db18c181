"""One large job, shared by several runs on a work pool.

Nothing is split up. Every run has the same job and input, and the PostgreSQL journal hands each record to
one of them. If a run dies, the others take over its records.
"""

from typing import Any

from prefect import flow
from prefect.blocks.system import Secret
from prefect.deployments import run_deployment

from cargo_prefect import BatchResult, CargoCredentials
from cargo_prefect.tasks import apply_agent, run_batch


@flow(name="fan-out-share")
def share(
    agent: str,
    leads: str,
    job: str,
    max_job_credits: float,
    credentials: str,
    journal: str,
    to: str | None = None,
    retry_failed: bool = False,
    resend_unknown: bool = False,
) -> BatchResult:
    """Work on a job until all of it is done, by this run or by others. `fan-out` starts these."""
    secret: Any = Secret.load(journal)
    return run_batch(
        CargoCredentials.load(credentials),
        agent,
        leads,
        prompt="Title: {Title}\nCompany: {Company}\nMessage: {Message}",
        job=job,
        to=to,
        max_job_credits=max_job_credits,
        max_failure_rate=0.05,
        retry_failed=retry_failed,
        resend_unknown=resend_unknown,
        journal=secret,
    )


@flow(name="fan-out")
def fan_out(
    leads: str,
    to: str,
    job: str = "lead-backfill",
    workers: int = 4,
    max_job_credits: float = 500,
    spec: str = "blocks/agents/classifier.yaml",
    credentials: str = "cargo",
    journal: str = "cargo-journal",
    retry_failed: bool = False,
    resend_unknown: bool = False,
) -> BatchResult:
    """Classify a large table of leads on several workers at once.

    Args:
        leads: Path or URL of the table. Every worker must be able to read it.
        to: Path or URL of the output.
        job: Within one job, a lead is paid for once.
        workers: How many runs share the work, this one included.
        max_job_credits: The most that all of them together may ever spend on this job.
        spec: Path of the agent's spec.
        credentials: Name of the Cargo Credentials block.
        journal: Name of a Secret block that holds a PostgreSQL URL.
        retry_failed: Ask again, and pay again, for the leads that failed in earlier runs.
        resend_unknown: The same for leads whose outcome is unknown, which may have been billed already.
    """
    Secret.load(journal)  # If it is missing, fail here and not on every worker.
    agent = apply_agent(CargoCredentials.load(credentials), spec)
    work: dict[str, Any] = {
        "agent": agent.name,
        "leads": leads,
        "job": job,
        "max_job_credits": max_job_credits,
        "credentials": credentials,
        "journal": journal,
        "retry_failed": retry_failed,
        "resend_unknown": resend_unknown,
    }
    for _ in range(workers - 1):
        run_deployment("fan-out-share/worker", parameters=work, timeout=0)
    # This run works too, so the job ends even if the pool has no room for the others. It alone writes.
    return share.fn(**work, to=to)
