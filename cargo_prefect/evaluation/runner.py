"""An evaluation from start to finish: check the labels, get each candidate's answers, and score them.

All candidates share one job of the bulk engine, in which each has answers of its own.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import BatchError, CargoError, EvaluationError, InputError
from cargo_prefect.batch.options import Hooks, Packing, Paid, Progress
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.rows import Repeatable
from cargo_prefect.batch.runner import run_batch
from cargo_prefect.batch.scratch_agent import ScratchAgent
from cargo_prefect.evaluation import scoring
from cargo_prefect.evaluation.cleanup import remove_abandoned, scratch_agent
from cargo_prefect.evaluation.labelled import Labelled, read_labelled
from cargo_prefect.evaluation.options import Candidate, Evaluation
from cargo_prefect.evaluation.report import EvaluationReport
from cargo_prefect.records import Output

# A candidate that fails this share of its rows is out of order, rather than inaccurate.
_OUT_OF_ORDER = 0.9
_WELL_FILLED = 0.75


async def evaluate(
    client: CargoClient,
    evaluation: Evaluation,
    agent_name: str,
    candidates: Sequence[Candidate],
    hooks: Hooks,
    notes: Sequence[str] = (),
) -> EvaluationReport:
    """Get each candidate's answer to each labelled row, unless the job has it, and compare them.

    Raises:
        InputError: Something is wrong with the request, and nothing was spent.
        EvaluationError: Some candidate is unfinished. It has the `report` of the others.
    """
    started, began_at = time.monotonic(), client.now()
    labelled = await asyncio.to_thread(read_labelled, evaluation, candidates)
    output = None
    if evaluation.wrong_to is not None:
        output = await asyncio.to_thread(partial(Output, evaluation.wrong_to, source=labelled.origin))
    report = EvaluationReport(
        job=evaluation.job,
        agent_name=agent_name,
        labels=list(labelled.label_columns.values()),
        rows=len(labelled.rows),
        unlabelled=labelled.unlabelled,
        repeated=labelled.repeated,
        not_sampled=labelled.not_sampled,
        notes=list(notes),
    )
    if labelled.not_compared:
        columns = ", ".join(map(repr, labelled.not_compared))
        report.notes.append(f"Not compared, for holding sentences: {columns}. `expected` chooses the fields.")
    run = _Run(client, evaluation, labelled, report, hooks, len(candidates), began_at)
    async with scratch_agent(client, evaluation.as_batch(), run.hooks) as scratch:
        for number, candidate in enumerate(candidates):
            await run.ask(number, candidate, scratch)
    with contextlib.suppress(CargoError):  # It is only housekeeping, and the next evaluation tries again.
        await remove_abandoned(client, await client.list_agents(), evaluation.as_batch(), hooks)
    problem = await asyncio.to_thread(run.finish, candidates, output)
    report.seconds = time.monotonic() - started
    if problem:
        raise EvaluationError(f"Evaluation {evaluation.job!r}: {problem} {report.basis()}", report=report)
    return report


class _Run:
    """Asks the candidates one after another, and fills in the report."""

    def __init__(
        self,
        client: CargoClient,
        evaluation: Evaluation,
        labelled: Labelled,
        report: EvaluationReport,
        hooks: Hooks,
        candidate_count: int,
        began_at: float,
    ) -> None:
        self._client, self._evaluation, self._labelled = client, evaluation, labelled
        self._report, self._hooks, self._total = report, hooks, candidate_count * report.rows
        self._marked: dict[int, list[scoring.Marked]] = {}
        self._began_at, self._failed = began_at, 0
        self._must_stop = False
        self._asked: set[object] = set()
        self._paid: dict[str, Paid] = {}
        self.hooks = replace(hooks, paid=self._note_payments)

    def _note_payments(self, by_run: Mapping[str, Paid]) -> None:
        self._paid |= by_run
        self._hooks.paid(by_run)

    async def ask(self, number: int, candidate: Candidate, scratch: ScratchAgent) -> None:
        """Get one candidate's answers and mark them, or else note why it is unfinished."""
        report = self._report
        if self._must_stop:
            report.unfinished[candidate.name] = "The evaluation had stopped."
            return
        try:
            result, problem = await self._answers(number, candidate, scratch), None
        except BatchError as error:
            result, problem = error.result, str(error).removeprefix(f"Job {report.job!r}: ")
        except CargoError as error:
            if not (report.sent or self._marked):
                raise
            report.unfinished[candidate.name], self._must_stop = str(error), True
            return
        if number == 0:
            report.earlier_credits = result.earlier_credits
        report.sent += result.sent
        report.credits, self._failed = round(report.credits + result.credits, 9), self._failed + result.failed
        self._must_stop = result.stopped in ("cancelled", "error")
        cause = "".join(f" The commonest cause: {cause}" for cause in list(result.causes)[:1])
        if not result.is_complete:
            report.unfinished[candidate.name] = str(problem).removesuffix(result.summary()).strip()
        elif result.failed >= _OUT_OF_ORDER * result.total:
            report.unfinished[candidate.name] = (
                f"{result.failed:,} of its {result.total:,} rows failed.{cause}"
                + ("" if self._evaluation.retry_failed else " Set retry_failed to ask them again.")
            )
        else:
            self._marked[number] = await asyncio.to_thread(
                scoring.mark, self._labelled, number, result.rows()
            )
            if result.failed:
                report.notes.append(
                    f"{candidate.name} failed {result.failed:,} rows, which count as wrong.{cause}"
                )

    def finish(self, candidates: Sequence[Candidate], output: Output | None) -> str:
        """Score and compare the candidates, and write their wrong rows. Returns any problem."""
        report, labelled = self._report, self._labelled
        named = [(number, candidates[number], marked) for number, marked in self._marked.items()]
        report.candidates = {each.name: scoring.score(labelled, n, each, marked) for n, each, marked in named}
        # With what was collected after a candidate had stopped.
        paid = sum(each.credits for each in self._paid.values()) - report.earlier_credits
        report.credits = max(report.credits, round(paid, 9))
        report.unpriced = sum(each.unpriced for each in self._paid.values())
        report.notes += (
            f"{each.name} had {each.rows_per_message:.3g} rows in a message on average, as there were few to "
            "pack at a time, or some were asked again. Full packs cost less, and may be less accurate."
            for each in report.candidates.values()
            if each.pack and each.rows_per_message < _WELL_FILLED * each.pack
        )
        report.differences = scoring.compare(
            {each.name: [not row.wrong for row in marked] for _, each, marked in named}
        )
        if report.unfinished:
            return " ".join(f"{name!r} is unfinished. {why}" for name, why in report.unfinished.items())
        report.best = scoring.choose_best(report.candidates, report.differences)
        if output:
            rows = Repeatable(
                lambda: (
                    row for n, each, its in named for row in scoring.wrong_rows(labelled, n, each.name, its)
                )
            )
            try:
                output.write(scoring.wrong_columns(labelled), rows, for_excel=labelled.is_from_excel)
            except (InputError, OSError) as error:
                cause = getattr(error, "strerror", None) or type(error).__name__
                return f"{output.label} could not be written ({cause}). The answers are kept; run it again."
            report.output = output.label
        return ""

    async def _answers(self, number: int, candidate: Candidate, scratch: ScratchAgent) -> BatchResult:
        report, schema = self._report, candidate.schema
        settings = await candidate.prepare(scratch.agent.uuid)
        variant = scratch.variant(
            report.agent_name, settings, [candidate.identity, candidate.pack], self._began_at
        )
        prompts = tuple(row.prompts[number] for row in self._labelled.rows)
        is_twin = (variant.digest, prompts) in self._asked
        self._asked.add((variant.digest, prompts))
        request = self._evaluation.as_batch(
            agent=scratch.agent,
            # Rendered here, so that the job never takes one candidate's prompt for an edit of another's.
            records=[{"prompt": text} for text in prompts],
            prompt="{prompt}",
            output_schema=schema and schema.source,
            # The labels judge the packs, so they need no audit.
            pack=candidate.pack and Packing(candidate.pack, min_agreement=0),
            on_agent_change="ask_again",
            on_prompt_change="ask_again",
            max_failure_rate=_OUT_OF_ORDER,
            retry_failed=self._evaluation.retry_failed and not is_twin,
            resend_unknown=self._evaluation.resend_unknown and not is_twin,
            **dict.fromkeys(("encoding", "quoted", "sheet", "links")),
        )

        def show(now: Progress) -> None:
            done, failed = number * report.rows + now.done, self._failed + now.failed
            self._hooks.progress(Progress(done, self._total, failed, report.credits + now.credits))

        return await run_batch(self._client, request, replace(self.hooks, progress=show), variant)
