"""Pausing a flow run until someone accepts what it is about to spend."""

from typing import Literal

from prefect import get_run_logger, pause_flow_run
from prefect.input import RunInput
from pydantic import Field

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.estimate import Estimate
from cargo_prefect.batch.options import check_number
from cargo_prefect.markup import credits, page, paragraph
from cargo_prefect.reporting.batches import estimate_line, estimate_table
from cargo_prefect.reporting.events import emit


class Approval(RunInput):
    # With no default, so that a run cannot be resumed without a decision.
    decision: Literal["approve", "decline"] = Field(title="Decision")


def approve_spend(
    estimate: Estimate, *, above: float | None, job: str, cap: float | None = None, timeout: int = 12 * 3600
) -> bool:
    """Whether to go on. If the estimate is over `above` credits, or unknown, a person decides in the UI.

    A packed job whose audit is still to pass is judged by what it would cost unpacked.
    With `above=None` nobody is asked. Call it from a sync flow.
    The run fails if no one has decided after `timeout` seconds.

    ```python
    if approve_spend(estimate_batch(cargo, agent, path, **work), above=20, job=work["job"]):
        run_batch(cargo, agent, path, **work)
    ```
    """
    check_number("above", above, 0, optional=True)
    if above is None or (estimate.credits_at_worst is not None and estimate.credits_at_worst <= above):
        return True
    if estimate.own_key:
        raise InputError(
            f"Job {job!r} runs on a connector with your own key, whose use Cargo does not count in credits, "
            "so there is no figure to approve. Set the threshold to None, and a limit with your provider."
        )
    question = f"{estimate_line(estimate)} Approval is needed above {credits(above)} credits."
    if cap is not None:
        question += f" This run stops at {credits(cap)} in any case."
    get_run_logger().warning("%s Resume this run to decide.", question)
    emit("approval.requested", "job", job, job=job, rows=estimate.new, credits=estimate.credits, above=above)
    form = Approval.with_initial_data(description=page(paragraph(question), estimate_table(estimate)))
    answer = pause_flow_run(wait_for_input=form, timeout=timeout, poll_interval=5)
    return isinstance(answer, Approval) and answer.decision == "approve"
