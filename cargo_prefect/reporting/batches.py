"""A bulk run's progress, summary and events."""

import time
from itertools import islice
from typing import Any

from cargo_prefect import markup
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.errors import BatchError
from cargo_prefect.batch.estimate import Estimate
from cargo_prefect.batch.options import BatchRequest, Progress
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.markup import count, credits, page, paragraph, section, table
from cargo_prefect.reporting.artifacts import Artifact, sample_size
from cargo_prefect.reporting.events import emit

_BAR = 10
_INPUT_COLUMNS, _ANSWER_COLUMNS = 2, 4
_STOPS = {
    "cap": "Stopped at the spending cap.",
    "credits": "Stopped, as the workspace has no credits left.",
    "failures": "Stopped, as nearly every record was failing.",
    "cancelled": "Cancelled. Running the job again resumes it.",
    "error": "Stopped by an error, which the log names.",
}


class BatchReport:
    def __init__(self, request: BatchRequest) -> None:
        agent = request.agent
        self._agent = agent.name if isinstance(agent, Agent) else str(agent)
        self._url = agent.url if isinstance(agent, Agent) else None
        self._job = request.job
        self._bar = Artifact(self._agent, "progress", "progress")
        self._shown: Progress | None = None
        self._started = time.monotonic()

    def progress(self, now: Progress, *, last: bool = False) -> None:
        if now != self._shown or last:
            self._shown = now
            seconds = time.monotonic() - self._started
            self._bar.show(lambda: _bar(now, seconds), wait=last)

    def estimated(self, estimate: Estimate) -> None:
        if estimate.new or estimate.sampled:
            link = markup.agent_link(self._agent, self._url)
            Artifact(self._agent, "estimate").show(
                lambda: (estimate_line(estimate), page(estimate_table(estimate), link))
            )

    def finished(self, result: BatchResult, event: str = "finished") -> None:
        Artifact(result.agent_name, "summary").show(lambda: (_headline(result), _summary(result)))
        if result.new is not None:
            return
        if result.stopped != "cancelled":
            done = result.total - result.counts["not_sent"]
            self.progress(Progress(done, result.total, result.failed, result.credits), last=True)
        numbers = {"total", "counts", "sent", "reused", "credits", "unpriced", "seconds", "stopped"}
        numbers |= {"pack_size", "asked_again", "saved"} if result.pack_size else set()
        self._emit(event, result.agent_name, result.agent_url, **result.model_dump(include=numbers))

    def failed(self, error: BaseException, *, cancelled: bool) -> None:
        result = error.result if isinstance(error, BatchError) else None
        if isinstance(result, BatchResult):
            ending = {"cap": "cap-reached", "cancelled": "cancelled"}.get(result.stopped or "", "failed")
            self.finished(result, ending)
        else:
            ending = "cancelled" if cancelled else "failed"
            self._emit(ending, self._agent, self._url, error=type(error).__name__)

    def _emit(self, event: str, agent: str, url: str | None, **payload: Any) -> None:
        emit(f"batch.{event}", "job", self._job, job=self._job, agent=agent, agent_url=url, **payload)


def _bar(now: Progress, seconds: float) -> tuple[str, float]:
    """Draw progress as text.

    The run's page shows only an artifact's description, so the bar is drawn there.
    """
    percent = 100 * now.done // now.total if now.total else 100
    bar = ("█" * (percent * _BAR // 100)).ljust(_BAR, "░")
    facts = (
        f"{now.done:,} of {count(now.total, 'row')}, {now.failed:,} failed, {credits(now.credits)} credits"
    )
    return f"{bar} {percent}% · {facts}, {markup.duration(seconds)}", float(percent)


def estimate_line(estimate: Estimate) -> str:
    cost = "an unknown number of" if estimate.credits is None else f"about {credits(estimate.credits)}"
    return f"{count(estimate.new, 'row')} to send, for {cost} credits. {estimate.about_packing()}".rstrip()


def estimate_table(estimate: Estimate) -> str:
    sample = f"{count(estimate.sampled, 'row')}, {estimate.failed} failed, {credits(estimate.spent)} credits"
    facts = [
        ("Rows to send", f"{estimate.new:,} of {estimate.rows:,}"),
        ("Credits", credits(estimate.credits)),
        ("Time", markup.duration(estimate.seconds)),
        ("Sample, already paid", sample),
    ]
    return table(["Estimate", ""], facts)


def _headline(result: BatchResult) -> str:
    if result.new is not None:
        return result.summary()
    if result.stopped == "cancelled":
        return _STOPS["cancelled"]
    answered = f"{result.counts['success']:,} answered"
    facts = f"{answered}, {result.failed:,} failed, {credits(result.credits)} credits."
    return f"{_STOPS[result.stopped]} {facts}" if result.stopped else facts


def _summary(result: BatchResult) -> str:
    top = page(paragraph(f"Job {result.job}"), markup.agent_link(result.agent_name, result.agent_url))
    if result.new is not None:
        prompts = [[prompt] for prompt in result.prompts[: sample_size()]]
        return page(top, table(["First prompts"], prompts, 1000))
    facts = {"Rows": f"{result.total:,}"}
    facts |= {name.replace("_", " ").capitalize(): f"{n:,}" for name, n in result.counts.items() if n}
    facts |= {"Sent": f"{result.sent:,}", "Reused": f"{result.reused:,}", "Credits": credits(result.credits)}
    facts |= {"Of unknown cost": f"{result.unpriced:,}"} if result.unpriced else {}
    if result.stopped == "cancelled":  # Its rows were never joined to their answers.
        del facts["Reused"]
        return page(top, table(list(facts), [list(facts.values())]))
    facts |= {} if result.written is None else {"Rows written": f"{result.written:,}"}
    facts["Time"] = markup.duration(result.seconds)
    causes = [(f"{rows:,}", cause) for cause, rows in result.causes.items()]
    if others := result.failed - sum(result.causes.values()):
        causes.append((f"{others:,}", "Other causes"))
    return page(
        top,
        table(list(facts), [list(facts.values())]),
        section("Packing", _packing(result)),
        section("Failures by cause", table(["Rows", "Cause"], causes)),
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
    rows = list(islice(result.rows("success"), min(sample_size(), result.counts["success"])))
    if not rows:
        return ""
    column = f"{result.column_prefix}answer"
    answers = [row[column] if isinstance(row[column], dict) else {"Answer": row[column]} for row in rows]
    inputs = result.stored_rows().layout.inputs[:_INPUT_COLUMNS]
    fields = list(dict.fromkeys(field for answer in answers for field in answer))[:_ANSWER_COLUMNS]
    cells = [
        [*map(row.get, inputs), *map(answer.get, fields)] for row, answer in zip(rows, answers, strict=True)
    ]
    return table([*inputs, *fields], cells, 120)
