"""Projecting what a job will cost from a sample of its new rows, whose answers are kept."""

import math
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from cargo_prefect import markup
from cargo_prefect.api.batches import RECORD_FEE
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import BatchError, InputError
from cargo_prefect.batch.intake import Page
from cargo_prefect.batch.options import BatchRequest, Hooks, Packing, check_number
from cargo_prefect.batch.packing.limits import why_not_packable
from cargo_prefect.batch.packing.projection import SingleRow, packed_price
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.scheduler import Stop
from cargo_prefect.batch.session import Session, open_session
from cargo_prefect.batch.tally import Totals

_CAUSES = 10
_SUGGESTED_PACK = 50
# The waves of an audit that fails at every size cost about this many times the first.
_SIZES_TRIED = 3
# With fewer rows no audit repays itself, so there is no need to ask for the model's price.
_FEWEST_TO_SUGGEST = 300


class Estimate(BaseModel):
    """What finishing a job would take, projected from a sample whose answers are kept.

    Args:
        job: The job's name.
        agent_name: Its agent's.
        rows: Input rows.
        new: Prompts still to send, after the sample.
        sampled: Prompts in the sample.
        failed: Those of the sample that failed.
        spent: Credits that the sample cost.
        credits_per_record: The price that `credits` assumes.
        credits: For the prompts still to send. None when Cargo does not say what the sample cost.
        seconds: For the prompts still to send.
        own_key: The model is billed by the customer's own provider, so its cost cannot be told in credits.
        earlier_credits: What else the flow run has paid on the job, or collected from a run that was killed.
        reached_cap: A spending cap cut the sample short, so a run under that cap can send no more.
        pack_size: The size of the packs that `credits` assumes, or that `packed_credits` does.
        credits_if_audit_fails: With `pack` and an audit that is due, what the rest costs if that fails.
        packed_credits: Without `pack`, what the rest would cost with it and its audit, if under half.
    """

    job: str = ""
    agent_name: str = ""
    rows: int
    new: int
    sampled: int
    failed: int
    spent: float
    credits_per_record: float | None
    credits: float | None
    seconds: float
    own_key: bool = False
    earlier_credits: float = 0.0
    reached_cap: bool = False
    pack_size: int | None = None
    credits_if_audit_fails: float | None = None
    packed_credits: float | None = None

    @property
    def paid(self) -> float:
        """What the flow run has paid on the job so far."""
        return round(self.spent + self.earlier_credits, 9)

    @property
    def credits_at_worst(self) -> float | None:
        """`credits`, unless that depends on an audit."""
        return self.credits_if_audit_fails or self.credits

    def about_packing(self) -> str:
        """What packing saves or would save. Empty if there is nothing to say."""
        if self.packed_credits is not None:
            cost = f"about {markup.cost(self.packed_credits)}"
            return f"With pack={self.pack_size} it would be {cost}, if its audit passes."
        if self.credits_if_audit_fails is not None:
            cost = f"about {markup.cost(self.credits_if_audit_fails)}"
            return f"That is in packs of {self.pack_size}; if their audit fails, it is {cost}."
        return f"That is in packs of {self.pack_size}." if self.pack_size else ""

    def summary(self) -> str:
        """The rest's cost and time, and what has been paid."""
        cost = (
            "an unknown number of credits" if self.credits is None else f"about {markup.cost(self.credits)}"
        )
        time = f"about {self.seconds:,.0f} s"
        rest = f"{self.new:,} of {self.rows:,} rows are still to send, for {cost} and {time}."
        sample = f"The sample of {self.sampled:,} cost {markup.cost(self.spent)}; {self.failed} failed."
        earlier = f"Earlier tries had paid {markup.cost(self.earlier_credits)} on the job."
        parts = (
            rest if self.new else "No rows are left to send.",
            self.about_packing(),
            self.sampled and sample,
            self.earlier_credits and earlier,
        )
        return " ".join(part for part in parts if part)


async def estimate_batch(
    client: CargoClient, request: BatchRequest, sample: int, hooks: Hooks | None = None
) -> Estimate:
    """Answer up to `sample` of the new rows, drawn from the whole input, and project the rest.

    Raises:
        BatchError: The sample gave no answer to project from. Its `result` has only the totals.
    """
    check_number("sample", sample, 1, whole=True)
    if request.dry_run:
        raise InputError("An estimate sends its sample, so it cannot be a dry run.")
    async with open_session(client, request, hooks or Hooks(), is_sample=True) as session:
        new, size = 0, 1
        drawn: list[Page] = []

        async def draw() -> tuple[list[Page], int]:
            nonlocal new, size
            if not drawn:
                size = (await session.journal.do(session.planner.packer)).size if session.planner else 1
                new, page = await session.journal.do(session.survey, math.ceil(sample / size) * size)
                drawn.append(page)
            return drawn, len(drawn[0][0])

        totals = await session.answer(draw, audits=False)
        if stop := _why_no_estimate(totals, new):
            raise _failure(session, totals, stop)
        estimate = _project(session, totals, new, size, own_key=bool(new) and await session.uses_own_key())
        if estimate.new and (price := estimate.credits_per_record):
            if size == 1:
                await _allow_for_packing(estimate, session, drawn[0], price)
            else:
                await _allow_for_larger_packs(estimate, session, price)
    return estimate


def _why_no_estimate(totals: Totals, new: int) -> Stop | None:
    """Why the sample cannot stand for the rest of `new` prompts, if it cannot."""
    sampled, stop = totals.sent - totals.unused, totals.stop
    if stop and (stop.reason != "cap" or not sampled):
        return stop
    if totals.failed and sampled <= totals.failed < new:
        return Stop(
            "failures",
            f"All {totals.failed:,} rows of the estimate's sample failed, so the other "
            f"{new - totals.failed:,} were not sent.{totals.commonest_cause()} "
            "Mend that, then run again with retry_failed.",
        )
    return None


def _failure(session: Session, totals: Totals, stop: Stop) -> BatchError:
    result: BatchResult[Any] = BatchResult(
        job=session.request.job,
        agent_name=session.agent.name,
        agent_url=session.agent.url,
        total=session.intake.total + session.intake.total_skipped,
        sent=totals.sent,
        credits=round(totals.spend.spent, 9),
        unpriced=totals.spend.unpriced + totals.left_open,
        earlier_sent=totals.earlier_sent,
        earlier_credits=totals.earlier_credits,
        causes=dict(totals.causes.most_common(_CAUSES)),
        stopped=stop.reason,
    )
    paid = markup.cost(result.credits + result.earlier_credits, result.unpriced)
    return BatchError(
        f"Job {result.job!r}: {stop.message} This run has paid {paid} on the job.", result=result
    )


def _project(session: Session, totals: Totals, new: int, size: int, *, own_key: bool) -> Estimate:
    """The estimate for rows that go as the sample went, `size` in each message."""
    spend, latencies, request = totals.own_spend, totals.latencies, session.request
    sampled = totals.sent - totals.unused
    left, costed, price = max(0, new - sampled), sampled - spend.unpriced * size, None
    if costed > 0 and spend.priced and not own_key:
        # Failures may be free, and the rest may not fail. If they were billed, the dearest record shows it.
        by_answers = min(spend.spent / spend.priced, spend.dearest) / size
        price = max(spend.spent / costed, by_answers)
    rounds = max(1, left / size / request.concurrency_on(request.via))
    return Estimate(
        job=request.job,
        agent_name=session.agent.name,
        rows=session.intake.total + session.intake.total_skipped,
        new=left,
        sampled=sampled,
        failed=totals.failed,
        spent=round(spend.spent, 9),
        own_key=own_key,
        earlier_credits=round(totals.earlier_credits + totals.spend.spent - spend.spent, 9),
        reached_cap=totals.stop is not None,
        credits_per_record=price,
        credits=0.0 if not left else None if price is None else round(price * left, 9),
        seconds=fmean(latencies) * rounds if left and latencies else 0.0,
        pack_size=size if size > 1 else None,
    )


async def _allow_for_packing(estimate: Estimate, session: Session, sample: Page, alone: float) -> None:
    """Add what an audit would make of the rest: the one that is due, or one that the user could ask for.

    Args:
        alone: What each row of the sample cost.
    """
    asked, planner = session.request.packing, session.planner
    if not asked and estimate.new >= _FEWEST_TO_SUGGEST and session.definition:
        suggested = Packing(_SUGGESTED_PACK)
        if not why_not_packable(suggested, session.agent, session.schema):
            planner = await session.planner_for(session.definition, suggested)
    if not (planner and planner.limits.price):
        return
    forecast = await session.journal.do(planner.forecast, estimate.new)
    answers = await session.journal.do(session.answers.of, sample[0])
    lengths = [len(answer.text) for answer in answers.values() if answer.text]
    if forecast.size == 1 or not lengths:
        return
    row = SingleRow(
        credits=alone,
        fee=RECORD_FEE * (session.request.via == "server"),
        system_prompt=len(session.agent.live_release().system_prompt or ""),
        prompt=session.intake.characters / session.intake.total,
        answer=fmean(lengths),
    )
    price = packed_price(row, forecast.size, planner.limits.price)
    packed = round(price * (estimate.new - forecast.answered) + alone * forecast.sample, 9)
    if asked:
        estimate.pack_size = forecast.size
        estimate.credits_if_audit_fails = round(
            alone * estimate.new + _SIZES_TRIED * price * forecast.wave, 9
        )
        estimate.credits, estimate.credits_per_record = packed, packed / estimate.new
    elif 2 * packed < alone * estimate.new:
        estimate.pack_size, estimate.packed_credits = forecast.size, packed


async def _allow_for_larger_packs(estimate: Estimate, session: Session, packed: float) -> None:
    """Add the cost of auditing a larger size, if that is due. Each row of the sample cost `packed`."""
    assert session.planner
    forecast = await session.journal.do(session.planner.forecast, estimate.new)
    _, alone = await session.journal.do(session.planner.audit)
    if forecast.sample:
        fee = RECORD_FEE * (session.request.via == "server")
        estimate.credits = round(packed * estimate.new + ((alone or 0) + fee) * forecast.sample, 9)
        estimate.credits_if_audit_fails = round(estimate.credits + packed * forecast.wave, 9)
