"""Projecting what a job will cost from a sample of its new rows, whose answers are kept."""

import math
from statistics import fmean

from pydantic import BaseModel

from cargo_prefect.api.batches import RECORD_FEE
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import BatchError, InputError
from cargo_prefect.batch.intake import Page
from cargo_prefect.batch.options import BatchRequest, Hooks, Packing, check_number
from cargo_prefect.batch.packing.limits import why_not_packable
from cargo_prefect.batch.packing.projection import SingleRow, packed_price
from cargo_prefect.batch.session import Session, open_session
from cargo_prefect.batch.tally import Totals

_SUGGESTED_PACK = 50
# The waves of an audit that fails at every size cost about this many times the first.
_SIZES_TRIED = 3
# With fewer rows no audit repays itself, so there is no need to ask for the model's price.
_FEWEST_TO_SUGGEST = 300


class Estimate(BaseModel):
    """What finishing a job would take, projected from a sample whose answers are kept."""

    rows: int
    new: int
    """Prompts still to send, after the sample."""
    sampled: int
    failed: int
    """Of the sample."""
    spent: float
    """On the sample."""
    credits_per_record: float | None
    credits: float | None
    """For the prompts still to send. None when Cargo does not say what the sample cost."""
    seconds: float
    own_key: bool = False
    """The model is billed by the customer's own provider, so its cost cannot be told in credits."""

    pack_size: int | None = None
    """The size of the packs that `credits` assumes, or that `packed_credits` does."""
    credits_if_audit_fails: float | None = None
    """With `pack` and an audit that is due: what the rest costs if that does not pass."""
    packed_credits: float | None = None
    """Without `pack`: what the rest would cost with it and its audit, if that is less than half."""

    @property
    def credits_at_worst(self) -> float | None:
        """`credits`, unless that depends on an audit."""
        return self.credits_if_audit_fails or self.credits

    def about_packing(self) -> str:
        """What packing saves or would save. Empty if there is nothing to say."""
        if self.packed_credits is not None:
            cost = f"about {self.packed_credits:,.3g} credits"
            return f"With pack={self.pack_size} it would be {cost}, if its audit passes."
        if self.credits_if_audit_fails is not None:
            cost = f"about {self.credits_if_audit_fails:,.4g} credits"
            return f"That is in packs of {self.pack_size}; if their audit fails, it is {cost}."
        return f"That is in packs of {self.pack_size}." if self.pack_size else ""

    def summary(self) -> str:
        cost = "an unknown number of" if self.credits is None else f"about {self.credits:,.4g}"
        return (
            f"{self.new:,} of {self.rows:,} rows are still to send, for {cost} credits and about "
            f"{self.seconds:,.0f} s. {self.about_packing()}{' ' * bool(self.pack_size)}"
            f"The sample of {self.sampled:,} cost {self.spent:,.4g} credits; {self.failed} failed."
        )


async def estimate_batch(
    client: CargoClient, request: BatchRequest, sample: int, hooks: Hooks | None = None
) -> Estimate:
    """Answer up to `sample` of the new rows, drawn from the whole input, and project the rest."""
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
        if totals.stop and totals.stop.reason != "cap":
            raise BatchError(f"Job {request.job!r}: {totals.stop.message}")
        estimate = _project(session, totals, new, size, own_key=bool(new) and await session.uses_own_key())
        if estimate.new and (price := estimate.credits_per_record):
            if size == 1:
                await _allow_for_packing(estimate, session, drawn[0], price)
            else:
                await _allow_for_larger_packs(estimate, session, price)
    return estimate


def _project(session: Session, totals: Totals, new: int, size: int, *, own_key: bool) -> Estimate:
    """The estimate for rows that go as the sample went, `size` in each message."""
    spend, latencies, request = totals.own_spend, totals.latencies, session.request
    sampled = totals.sent - totals.unused
    left, priced = max(0, new - sampled), sampled - spend.unpriced * size
    price = spend.spent / priced if priced > 0 and spend.priced and not own_key else None
    rounds = max(1, left / size / request.concurrency_on(request.via))
    return Estimate(
        rows=session.intake.total + session.intake.total_skipped,
        new=left,
        sampled=sampled,
        failed=totals.failed,
        spent=round(totals.spend.spent, 9),
        own_key=own_key,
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
