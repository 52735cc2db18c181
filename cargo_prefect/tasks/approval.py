"""Pausing a flow run until someone accepts what it is about to spend."""

from datetime import UTC, datetime, timedelta
from typing import Literal

from prefect import get_run_logger, pause_flow_run
from prefect.input import RunInput
from pydantic import Field

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.estimate import Estimate
from cargo_prefect.batch.options import check_number
from cargo_prefect.markup import cost, credits, page, paragraph
from cargo_prefect.reporting.batches import estimate_line, estimate_table
from cargo_prefect.reporting.events import emit


class Approval(RunInput):
    # With no default, so that a run cannot be resumed without a decision.
    decision: Literal["approve", "decline"] = Field(title="Decision")


def approve_spend(
    estimate: Estimate, *, above: float | None, job: str, cap: float | None = None, timeout: int = 12 * 3600
) -> bool:
    """Whether to go on. If the job would cost this flow run over `above` credits, a person decides in the UI.

    The estimate's sample counts, and so does what earlier attempts paid on the job. An unknown cost needs
    approval too, and a packed job whose audit is still to pass is judged by what it would cost unpacked.
    Call it from a sync flow.

    ```python
    if approve_spend(estimate_batch(cargo, agent, path, **work), above=20, job=work["job"]):
        run_batch(cargo, agent, path, **work)
    ```

    Args:
        estimate: What `estimate_batch` returned.
        above: The most credits that need no approval. With None, nobody is asked.
        job: The job's name, for the form and the event `cargo.approval.requested`.
        cap: The `max_credits` of both the estimate and the run. Nobody is asked if it settles the matter.
        timeout: Seconds after which the run fails, if no one has decided.
    """
    check_number("above", above, 0, optional=True)
    rest = estimate.credits_at_worst
    if above is None or not estimate.new or (rest is not None and estimate.paid + rest <= above):
        return True
    if estimate.own_key:
        raise InputError(
            f"Job {job!r} runs on a connector with your own key, whose use Cargo does not count in credits, "
            "so there is no figure to approve. Set the threshold to None, and a limit with your provider."
        )
    if cap is not None and (cap <= above or estimate.reached_cap):
        return True
    total = "an unknown number of credits" if rest is None else f"about {cost(estimate.paid + rest)}"
    deadline = datetime.now(UTC) + timedelta(seconds=timeout)
    question = f"Job {job} would cost this run {total}, and approval is needed above {credits(above)}."
    if cap is not None:
        question += f" The run stops at {credits(cap)} in any case."
    question += f" It fails if nobody decides by {deadline:%Y-%m-%d %H:%M} UTC."
    get_run_logger().warning("%s %s Resume this run to decide.", estimate_line(estimate), question)
    figures = {"rows": estimate.new, "credits": estimate.credits, "paid": estimate.paid, "above": above}
    emit(
        "approval.requested",
        "job",
        job,
        job=job,
        agent=estimate.agent_name,
        deadline=deadline.isoformat(),
        **figures,
    )
    form = Approval.with_initial_data(description=page(paragraph(question), estimate_table(estimate)))
    answer = pause_flow_run(wait_for_input=form, timeout=timeout, poll_interval=5)
    return isinstance(answer, Approval) and answer.decision == "approve"
