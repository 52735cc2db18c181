"""A bulk run's progress, summary and events."""

import time
from dataclasses import replace
from itertools import islice
from typing import Any

from cargo_prefect import markup
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.errors import BatchError, EvaluationError, first_few
from cargo_prefect.batch.estimate import Estimate
from cargo_prefect.batch.options import BatchRequest, Progress
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.evaluation.report import EvaluationReport
from cargo_prefect.markup import (
    cost,
    count,
    credits,
    first_rows,
    page,
    paragraph,
    readable,
    sample_size,
    section,
    table,
)
from cargo_prefect.records.cells import as_shown
from cargo_prefect.records.names import cell_in
from cargo_prefect.reporting.artifacts import Artifact, Log
from cargo_prefect.reporting.events import emit
from cargo_prefect.reporting.spending import Payment

_BAR = 10
_UNMATCHED = 10
_INPUT_COLUMNS, _ANSWER_COLUMNS = 2, 4
_FIRST_LOG_SECONDS, _LOG_SECONDS = 30.0, 60.0
_STOPS = {
    "cap": "Stopped at the spending cap.",
    "credits": "Stopped, as the workspace has no credits left.",
    "failures": "Stopped, as nearly every record was failing.",
    "cancelled": "Cancelled.",
    "error": "Stopped by an error.",
}
_RESUMES = "The answers so far are kept, and running the job again resumes it."


class BatchReport:
    """Shows one call of `run_batch` or `estimate_batch` in its run's artifacts, log and events.

    Its figures cover the job in the whole flow run, with an estimate's sample and earlier attempts.
    """

    def __init__(self, request: BatchRequest, log: Log, earlier_credits: float) -> None:
        agent = request.agent
        self._agent = agent.name if isinstance(agent, Agent) else str(agent)
        self._url = agent.url if isinstance(agent, Agent) else None
        self._job, self._log, self._earlier_credits = request.job, log, earlier_credits
        self._bar = Artifact(self._agent, "progress", "progress")
        self._shown: Progress | None = None
        self._started = time.monotonic()
        self._next_log = _FIRST_LOG_SECONDS
        self.job_total = Payment(request.job)
        self.flow_run_total: Payment | None = None
        """Both are set once the call has ended. This one is None outside a flow."""

    def progress(self, now: Progress) -> None:
        now = replace(now, credits=now.credits + self._earlier_credits)
        if now != self._shown:
            self._show_bar(now, wait=False)
        if (seconds := time.monotonic() - self._started) >= self._next_log:
            self._next_log = seconds + _LOG_SECONDS
            self._log.info("Job %r: %s.", self._job, ", ".join(_progress_lines(now, seconds)))

    def estimated(self, estimate: Estimate) -> None:
        self._log.info("%s", _sentences(estimate.summary(), self._total_line()))
        if estimate.new or estimate.sampled:
            link = markup.agent_link(self._agent, self._url)
            Artifact(self._agent, "estimate").show(
                lambda: (estimate_line(estimate), page(estimate_table(estimate), link))
            )

    def finished(self, result: BatchResult) -> None:
        self._show_result(result, "finished", result.about_failures())
        wrote = f"Wrote {result.output}." if result.output else ""
        line = _sentences(result.summary(), wrote, result.about_failures(), self._total_line())
        self._log.info("%s", line)

    def evaluated(self, report: EvaluationReport) -> None:
        """Show an evaluation, whether or not all of its candidates finished."""
        total = self._total_line()
        unfinished = f"Unfinished: {', '.join(report.unfinished)}. {cost(report.credits, report.unpriced)}."
        Artifact(report.agent_name, "evaluation").show(
            lambda: (
                report.verdict() or unfinished,
                page(report.page(sample=sample_size()), paragraph(total)),
            )
        )
        for result in report.candidates.values():
            self._log.info("%s: %s.", result.name, result.summary())
        self._log.info("%s", _sentences(report.summary(), total))
        scores = {"accuracy", "low", "high", "credits_per_row", "failed"}
        emit(
            "evaluation.failed" if report.unfinished else "evaluation.finished",
            "job",
            self._job,
            **report.model_dump(include={"job", "rows", "best", "sent", "credits", "unpriced"}),
            agent=report.agent_name,
            candidates={name: each.model_dump(include=scores) for name, each in report.candidates.items()},
            unfinished=list(report.unfinished),
            flow_run_credits=self.flow_run_total.credits if self.flow_run_total else None,
        )

    def failed(self, error: BaseException, *, cancelled: bool) -> None:
        if isinstance(error, EvaluationError) and not cancelled:
            self.evaluated(error.report)
            return
        result = error.result if isinstance(error, BatchError) else None
        is_cancelled = result.stopped == "cancelled" if result else cancelled
        if isinstance(result, BatchResult) and not is_cancelled:
            problem = str(error).removesuffix(result.summary())
            self._show_result(result, "cap-reached" if result.stopped == "cap" else "failed", problem)
            if line := _sentences(result.output and f"Wrote {result.output}.", self._total_line()):
                self._log.info("%s", line)
            return
        if is_cancelled or self._shown:
            self._show_cut_short("Cancelled." if is_cancelled else "Interrupted.")
        figures = _figures(result) if result else {"error": type(error).__name__}
        figures |= {"credits": self.job_total.credits, "unpriced": self.job_total.unpriced}
        self._emit("cancelled" if is_cancelled else "failed", self._agent, self._url, **figures)

    def _show_bar(self, now: Progress, *, wait: bool) -> None:
        self._shown, seconds = now, time.monotonic() - self._started
        self._bar.show(lambda: _bar(now, seconds), wait=wait)

    def _show_result(self, result: BatchResult, event: str, advice: str) -> None:
        total = self._total_line()
        Artifact(result.agent_name, "summary").show(
            lambda: (_headline(result), _summary(result, advice, total))
        )
        if result.unmatched_corrections:
            self._log.warning(
                "Job %r: %s Check that the prompt's columns are as in a row that is not skipped, at %s.",
                self._job,
                _unmatched(result),
                first_few(result.unmatched_corrections),
            )
        if result.new is not None:
            return
        if _has_rows(result):
            done, (_, _, paid) = result.total - result.counts["not_sent"], result.flow_run_figures()
            self._show_bar(Progress(done, result.total, result.failed, paid), wait=True)
        self._emit(event, result.agent_name, result.agent_url, **_figures(result))

    def _show_cut_short(self, headline: str) -> None:
        """Sum up a call whose rows were never joined with their answers."""
        if now := self._shown:
            self._show_bar(replace(now, credits=self.job_total.credits), wait=True)
        done = f"{now.done:,} of {count(now.total, 'row')} done, " if now else ""
        headline = f"{headline} {done}{self.job_total}."
        advice = _sentences(_RESUMES, "No output was written.", self._total_line())
        self._log.info("Job %r: %s %s", self._job, headline, advice)
        body = page(
            paragraph(f"Job {self._job}"), paragraph(advice), markup.agent_link(self._agent, self._url)
        )
        Artifact(self._agent, "summary").show(lambda: (headline, body))

    def _total_line(self) -> str:
        return f"In all, this flow run has paid {self.flow_run_total}." if self.flow_run_total else ""

    def _emit(self, event: str, agent: str, url: str | None, **payload: Any) -> None:
        payload["flow_run_credits"] = self.flow_run_total.credits if self.flow_run_total else None
        emit(f"batch.{event}", "job", self._job, job=self._job, agent=agent, agent_url=url, **payload)


def _sentences(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))


def _figures(result: BatchResult) -> dict[str, Any]:
    """A result's part of an event's payload."""
    names = {"total", "counts", "unpriced", "seconds", "stopped", "output"}
    names |= {"pack_size", "asked_again", "saved"} if result.pack_size else set()
    sent, reused, paid = result.flow_run_figures()
    return result.model_dump(include=names) | {"sent": sent, "reused": reused, "credits": paid}


def _has_rows(result: BatchResult) -> bool:
    """Whether its rows were joined with their answers, which those of a failed estimate are not."""
    return sum(result.counts.values()) == result.total


def _progress_lines(now: Progress, seconds: float) -> tuple[str, str]:
    done = f"{now.done:,} of {count(now.total, 'row')}, {now.failed:,} failed"
    return done, f"{cost(now.credits)}, {markup.duration(seconds)}"


def _bar(now: Progress, seconds: float) -> tuple[str, float]:
    """Draw progress as text.

    The run's page shows only an artifact's description, so the bar is drawn there.
    """
    percent = 100 * now.done // now.total if now.total else 100
    bar = ("█" * (percent * _BAR // 100)).ljust(_BAR, "░")
    return "\n".join((f"{bar} {percent}%", *_progress_lines(now, seconds))), float(percent)


def estimate_line(estimate: Estimate) -> str:
    paid = f"{cost(estimate.paid)} paid so far."
    if not estimate.new:
        return f"No rows left to send; {paid}"
    rest = "an unknown number of credits" if estimate.credits is None else f"about {cost(estimate.credits)}"
    return f"{count(estimate.new, 'row')} to send, for {rest}; {paid} {estimate.about_packing()}".rstrip()


def estimate_table(estimate: Estimate) -> str:
    sample = f"{count(estimate.sampled, 'row')}, {estimate.failed} failed, {cost(estimate.spent)}"
    facts = {
        "Job": estimate.job,
        "Agent": estimate.agent_name,
        "Rows to send": f"{estimate.new:,} of {estimate.rows:,}",
        "Credits for them": credits(estimate.credits),
        "Time for them": markup.duration(estimate.seconds),
        "Sample, already paid": sample,
    }
    if estimate.earlier_credits:
        facts["Paid by earlier tries"] = cost(estimate.earlier_credits)
    return table(["Estimate", ""], facts.items())


def _headline(result: BatchResult) -> str:
    if result.new is not None:
        return result.summary()
    sent, _, paid = result.flow_run_figures()
    facts = (
        f"{result.counts['success']:,} answered, {result.failed:,} failed"
        if _has_rows(result)
        else f"{sent:,} sent"
    )
    stop = _STOPS.get(result.stopped or "")
    return _sentences(stop, f"{facts}, {cost(paid, result.unpriced)}.", _unmatched(result))


def _unmatched(result: BatchResult) -> str:
    places = result.unmatched_corrections
    return f"{count(len(places), 'correction')} matched no row." if places else ""


def _summary(result: BatchResult, advice: str, flow_run_total: str) -> str:
    link = markup.agent_link(result.agent_name, result.agent_url)
    if result.new is not None:
        prompts = [[prompt] for prompt in result.prompts[: sample_size()]]
        return page(paragraph(f"Job {result.job}"), link, table(["First prompts"], prompts, 1000))
    sent, reused, paid = result.flow_run_figures()
    facts = {"Rows": f"{result.total:,}"}
    facts |= {name.replace("_", " ").capitalize(): f"{n:,}" for name, n in result.counts.items() if n}
    facts |= {"Corrected": f"{result.corrected:,}"} if result.corrected else {}
    facts |= {"Sent": f"{sent:,}", "Reused": f"{reused:,}", "Credits": credits(paid)}
    facts |= {"Of unknown cost": f"{result.unpriced:,}"} if result.unpriced else {}
    facts |= {} if result.written is None else {"Rows written": f"{result.written:,}"}
    if _has_rows(result):
        facts["Time"] = markup.duration(result.seconds)
    else:
        del facts["Reused"]
    earlier = (
        f"Of these credits, {credits(result.earlier_credits)} were paid by an estimate or an earlier try."
    )
    causes = [(f"{rows:,}", cause) for cause, rows in result.causes.items()]
    if (others := result.failed - sum(result.causes.values())) > 0:
        causes.append((f"{others:,}", "Other causes"))
    unmatched = [[place] for place in result.unmatched_corrections]
    return page(
        paragraph(
            f"Job {result.job}. "
            + (f"Output: {result.output}" if result.output else "No output was written.")
        ),
        advice and paragraph(advice),
        table(list(facts), [list(facts.values())]),
        paragraph(_sentences(earlier if result.earlier_credits else "", flow_run_total)),
        link,
        section("Packing", _packing(result)),
        section("Failures by cause", table(["Rows", "Cause"], causes)),
        section(
            "Corrections that match no row",
            first_rows(["Place"], unmatched, _UNMATCHED, "the result's unmatched_corrections"),
        ),
        section("Sample of results", _sample(result)),
    )


def _packing(result: BatchResult) -> str:
    if result.pack_size is None:
        return ""
    facts, audit = {"Rows a message": f"{result.pack_size:,}"}, result.audit
    if audit:
        facts |= {
            "Audit": f"{'Passed' if audit.passed else 'Did not pass'} {audit.size}",
            "Agreement": f"{audit.agreement:.1%} of {audit.sample:,}",
            "At least (95%)": f"{audit.bound:.1%}",
            "Audit's credits": credits(audit.credits),
        }
    facts["Asked again"] = f"{result.asked_again:,}"
    if result.saved is not None:
        facts["Credits saved" if result.saved >= 0 else "Credits lost"] = credits(abs(result.saved))
    examples = [(each.prompt, each.packed, each.single) for each in (audit.disagreements if audit else ())]
    return page(
        table(list(facts), [list(facts.values())]),
        table(["Disagreed", "In a pack", "Alone"], examples[: sample_size()], 200),
    )


def _sample(result: BatchResult) -> str:
    if not (size := min(sample_size(), result.counts["success"])):
        return ""
    rows = list(islice(result.rows("success"), size))
    column = f"{result.column_prefix}answer"
    answers = [row[column] if isinstance(row[column], dict) else {"Answer": row[column]} for row in rows]
    layout = result.stored_rows().layout
    inputs = list(layout.steps[-1].reads or layout.inputs)[:_INPUT_COLUMNS]
    fields = list(dict.fromkeys(field for answer in answers for field in answer))[:_ANSWER_COLUMNS]
    cells = [
        [*(as_shown(cell_in(row, name)) for name in inputs), *map(readable, map(answer.get, fields))]
        for row, answer in zip(rows, answers, strict=True)
    ]
    return table([*inputs, *fields], cells, 120)
