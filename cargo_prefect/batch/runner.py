"""A bulk run from start to finish: check everything, get the answers, then write the output."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

from pydantic import BaseModel

from cargo_prefect.api.batches import RECORD_FEE
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import BatchError, CargoError, JournalError
from cargo_prefect.batch.intake import Page
from cargo_prefect.batch.join import join_answers
from cargo_prefect.batch.options import BatchRequest, Hooks, scope_digest
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.rows import ResultRows
from cargo_prefect.batch.scratch_agent import Variant
from cargo_prefect.batch.session import Session, open_session
from cargo_prefect.batch.tally import Totals

_SHOWN_PROMPTS = 5


async def run_batch[AnswerT: BaseModel = Any](
    client: CargoClient,
    request: BatchRequest[AnswerT],
    hooks: Hooks | None = None,
    variant: Variant | None = None,
) -> BatchResult[AnswerT]:
    """Get an answer for each row that lacks one, and write all rows to the output.

    Args:
        variant: For an evaluation, what answers in place of the request's agent.

    Raises:
        InputError: Something is wrong with the request, and nothing was spent.
        BatchError: The run stopped early, or too many rows failed. It has the `result`.
    """
    started = time.monotonic()
    async with open_session(client, request, hooks or Hooks(), variant=variant) as session:
        intake, agent = session.intake, session.agent
        result: BatchResult[AnswerT] = BatchResult(
            job=request.job,
            agent_name=agent.name,
            agent_url=agent.url,
            total=intake.total + intake.total_skipped,
            column_prefix=request.column_prefix,
            unmatched_corrections=session.corrections.unmatched,
        )
        result.counts["skipped"] = session.whole_intake.total_skipped
        if request.dry_run:
            review = await session.edits.review(intake)
            result.new, _ = await session.journal.do(session.survey, 0, review)
            result.prompts = list(
                islice((text for _, texts in intake.prompts for text in texts), _SHOWN_PROMPTS)
            )
            if planner := await session.planner_for(review.definition, request.packing):
                size, sample, _, answered = await session.journal.do(planner.forecast, result.new)
                result.pack_size, result.new_messages = (
                    size,
                    sample + math.ceil((result.new - answered) / size),
                )
                result.audit, _ = await session.journal.do(planner.audit)
            return result

        async def prompts() -> tuple[Iterable[Page], int]:
            # A cap must learn prices from the whole input, and a file's neighbours must not share a pack.
            if request.is_capped or request.packing:
                return await asyncio.to_thread(lambda: intake.shuffled), intake.total
            return intake.prompts, intake.total

        problem = await _fill_in(result, session, await session.answer(prompts, audits=True))
    unwritten = await asyncio.to_thread(session.destination.write, result, is_failure=bool(problem))
    if not result.is_complete:
        result.stopped = result.stopped or "error"
    result.seconds = time.monotonic() - started
    if problem or unwritten:
        said = " ".join(filter(None, (problem, unwritten, result.summary())))
        raise BatchError(f"Job {request.job!r}: {said}", result=result)
    return result


async def _fill_in(result: BatchResult, session: Session, totals: Totals) -> str | None:
    """Give `result` its totals and rows. Returns why the run is no success, if it is not."""
    request, job = session.request, session.job
    result.sent, result.unpriced = totals.sent, totals.spend.unpriced + totals.left_open
    result.credits = round(totals.spend.spent, 9)
    result.earlier_sent, result.earlier_credits = totals.earlier_sent, totals.earlier_credits
    result.stopped, problem = totals.stop or (None, None)
    if result.stopped == "cancelled":
        raise BatchError(f"Job {request.job!r}: {problem} Running it again resumes it.", result=result)
    try:
        if totals.journal_failed:
            raise JournalError(str(problem))
        scopes = await session.journal.do(job.answer_for_killed_runs, scope_digest(session.hooks.scope))
        result.job_credits = await session.journal.do(job.credits)
        await asyncio.to_thread(session.whole_intake.use_salt, session.intake.salt)
        paid_for = await session.journal.do(
            join_answers,
            result,
            ResultRows(session.layout, session.schema, session.destination.origin),
            session.whole_intake,
            session.answers,
            session.corrections,
            session.policy,
            scopes,
            totals,
            (session.definition.unjudged_before if session.definition else None) or 0.0,
        )
        if planner := session.planner:
            result.pack_size = (await session.journal.do(planner.packer)).size
            result.audit, price = await session.journal.do(planner.audit)
            # A run that stopped may have paid for more than it shows.
            if price is not None and result.sent and not (result.unpriced or result.stopped):
                alone = price + RECORD_FEE * (request.via == "server")
                result.saved = round(alone * paid_for - result.credits, 9)
    except JournalError as error:
        result.stopped = "error"
        raise BatchError(f"Job {request.job!r}: {error} No output was written.", result=result) from None
    if len(scopes) > 1 and result.stopped != "error":
        with contextlib.suppress(CargoError):  # Then the next run counts those failures once more.
            await session.recovery.checkpoints.upload()
    if problem is None and not result.is_complete:
        return "Cargo did not take some of the records. Run the job again."
    if problem is None and result.new_failures > request.max_failure_rate * result.asked:
        return (
            f"{result.new_failures:,} of the {result.asked:,} rows that were asked failed, which is past "
            f"max_failure_rate={request.max_failure_rate:g}.{totals.commonest_cause()} "
            f"{result.about_failures()}"
        )
    if problem is None and result._no_longer_valid > request.max_failure_rate * result.total:
        return (
            f"{result._no_longer_valid:,} rows have an answer that no longer fits the schema, which is "
            f"past max_failure_rate={request.max_failure_rate:g}. Loosen the schema or its validators, or "
            "set retry_failed to pay for those rows again."
        )
    return problem
