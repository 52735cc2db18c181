"""Adding what a task paid to its flow run's total."""

import time
from collections.abc import Mapping
from datetime import datetime

from prefect.client.schemas.objects import FlowRun

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError
from cargo_prefect.batch.options import CLOCK_MARGIN
from cargo_prefect.chat.handle import MessageHandle
from cargo_prefect.chat.wait import Reply
from cargo_prefect.reporting.artifacts import delivered
from cargo_prefect.reporting.spending import Payment, spending_of
from cargo_prefect.tasks.scope import enclosing_attempts


async def add_payments(payments: Mapping[str, Payment], *, wait: bool = True) -> Payment | None:
    """Add to the total that the outermost flow run shows on its page, in its log and in its events.

    ```python
    total = await add_payments({message.uuid: Payment("Questions to Scorer", credits=0.25)})
    ```

    Args:
        payments: By a key that names what was paid for, in every attempt and process. A key counts once,
            with the largest figure that it was given.
        wait: Whether to give Prefect a moment to show the total, and to tell of other processes' payments.

    Returns:
        What the flow run has paid so far. None outside a flow, or without `wait`.
    """
    if not (flow_run := await _outermost_flow_run()):
        return None
    spending = spending_of(flow_run.id)
    async with delivered():
        spending.add(payments, wait=wait)
    return spending.total() if wait else None


async def paid_so_far(what: str) -> Payment:
    """What the flow run has paid for one thing, in this attempt and in earlier ones."""
    if not (flow_run := await _outermost_flow_run()):
        return Payment(what)
    if flow_run.run_count > 1:
        await add_payments({})
    return spending_of(flow_run.id).total(what)


def payment(what: str, credits: float | None, messages: int = 1) -> Payment:
    """The payment for some messages, whose cost is None if Cargo has not told it."""
    return Payment(what, unpriced=messages) if credits is None else Payment(what, credits)


async def add_message(
    client: CargoClient, what: str, handle: MessageHandle, outcome: Reply | CargoError | None
) -> float | None:
    """Add a message to the total. Returns what this flow run paid for it, or None if that is not known.

    Args:
        outcome: None if it has only been sent.
    """
    credits, created_at = (getattr(outcome, name, None) for name in ("credits", "created_at"))
    if created_at and await predates_flow_run(client, created_at):
        credits = 0.0
    await add_payments({handle.question_uuid: payment(what, credits)}, wait=False)
    return credits


async def predates_flow_run(client: CargoClient, created_at: datetime) -> bool:
    """Whether something on Cargo is older than the flow run, which therefore did not pay for it."""
    if not ((flow_run := await _outermost_flow_run()) and flow_run.start_time):
        return False
    flow_run_age = time.time() - flow_run.start_time.timestamp()
    return client.now() - created_at.timestamp() > flow_run_age + CLOCK_MARGIN


async def _outermost_flow_run() -> FlowRun | None:
    attempts = await enclosing_attempts()
    return next((each.run for each in reversed(attempts) if isinstance(each.run, FlowRun)), None)
