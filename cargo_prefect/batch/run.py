"""A bulk run from start to finish: check everything, work, then write the output."""

import asyncio
import contextlib
import random
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import sqlalchemy as sa
from pydantic import BaseModel

from cargo_prefect.api.agents import Agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import AgentChangedError, BatchError, InputError
from cargo_prefect.api.releases import Release
from cargo_prefect.batch.database import answers, flights, jobs
from cargo_prefect.batch.desk import Desk, open_desk
from cargo_prefect.batch.engine import Engine
from cargo_prefect.batch.entries import Payer, Policy, keyer
from cargo_prefect.batch.intake import Intake, Page, read_input
from cargo_prefect.batch.journal import Job, Worker
from cargo_prefect.batch.markers import Markers
from cargo_prefect.batch.request import BatchRequest, Hooks, check_number
from cargo_prefect.batch.result import BatchResult, Layout, join_answers
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.records import Output, Prompt, Source

_SHOWN_PROMPTS = 5
# Named one by one, so that a field which Cargo adds to every release does not look like a change.
_SHAPES_ANSWERS = [
    "systemPrompt",
    "integrationSlug",
    "languageModelSlug",
    "temperature",
    "maxSteps",
    "withReasoning",
    "output",
    "harnessSlug",
]
_SHAPING_LISTS = {
    "actions": "kind slug name description config toolUuid agentUuid connectorUuid actionSlug templateSlug",
    "resources": "kind slug name description prompt items modelUuid filter selectedColumnSlugs limit",
    "capabilities": "slug config",
    "mcpClients": "kind name url connectorUuid disabledToolSlugs",
}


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

    def summary(self) -> str:
        cost = "an unknown number of" if self.credits is None else f"about {self.credits:,.4g}"
        return (
            f"{self.new:,} of {self.rows:,} rows are still to send, for {cost} credits and about "
            f"{self.seconds:,.0f} s. "
            f"The sample of {self.sampled:,} cost {self.spent:,.4g} credits; {self.failed} failed."
        )


async def run_batch(client: CargoClient, request: BatchRequest, hooks: Hooks | None = None) -> BatchResult:
    started = time.monotonic()
    async with _prepare(client, request, hooks or Hooks()) as work:
        result = BatchResult(
            job=request.job,
            agent_name=work.agent.name,
            agent_url=work.agent.url,
            total=work.intake.total,
            column_prefix=request.column_prefix,
        )
        if request.dry_run:
            result.new, _ = await work.desk.do(work.survey, 0)
            result.prompts = next(iter(work.intake.prompts), ([], []))[1][:_SHOWN_PROMPTS]
            return result
        engine = await work.send(work.intake.prompts, work.intake.total)
        result.sent, result.credits, result.unpriced = (
            engine.run.sent,
            round(engine.books.spent, 9),
            engine.books.unpriced,
        )
        result.stopped, problem = engine.run.stopped or (None, None)
        if result.stopped == "cancelled":
            raise BatchError(f"Job {request.job!r}: {problem} Running it again resumes it.", result=result)
        await work.desk.do(
            join_answers, result, work.intake, work.layout, work.job, work.policy, work.scope, engine.paid_for
        )
    # A run that could not even begin has nothing to put in the place of an earlier output.
    if work.output and not (result.stopped == "error" and result.counts["not_sent"] == result.total):
        try:
            await asyncio.to_thread(result.write_to, work.output)
            result.output = work.output.label
        except Exception as error:  # Each of fsspec's stores has its own, and they can quote a signed URL.
            cause = getattr(error, "strerror", None) or type(error).__name__
            problem = f"The output could not be written ({cause}). The answers are kept; run the job again."
            result.stopped = "error"
    result.seconds = time.monotonic() - started
    if problem is None and result.counts["not_sent"]:
        result.stopped, problem = "error", "Cargo did not take some of the records. Run the job again."
    if problem is None and result.new_failures > request.max_failure_rate * result.total:
        problem = (
            f"{result.new_failures:,} of {result.total:,} rows failed, which is past max_failure_rate="
            f"{request.max_failure_rate:g}. See their {request.column_prefix}error. "
            "Set retry_failed to ask them again."
        )
    if problem:
        raise BatchError(f"Job {request.job!r}: {problem} {result.summary()}", result=result)
    return result


async def estimate_batch(
    client: CargoClient, request: BatchRequest, sample: int, hooks: Hooks | None = None
) -> Estimate:
    check_number("sample", sample, 1, whole=True)
    if request.dry_run:
        raise InputError("An estimate sends its sample, so it cannot be a dry run.")
    async with _prepare(client, request, hooks or Hooks()) as work:
        new, page = await work.desk.do(work.survey, sample)
        engine = await work.send([page], len(page[0]))
    if (stopped := engine.run.stopped) and stopped[0] != "cap":
        raise BatchError(f"Job {request.job!r}: {stopped[1]}")
    books, sampled = engine.books, engine.run.sent
    left, priced = max(0, new - sampled), sampled - books.unpriced
    price = books.spent / priced if priced > 0 and books.priced else None
    latency = sum(engine.latencies) / len(engine.latencies) if engine.latencies else 0.0
    return Estimate(
        rows=work.intake.total,
        new=left,
        sampled=sampled,
        failed=engine.failed,
        spent=round(books.spent, 9),
        credits_per_record=price,
        credits=0.0 if not left else None if price is None else round(price * left, 9),
        seconds=latency * max(1, left / request.concurrency_on(request.via)) if left else 0.0,
    )


@dataclass
class _Work:
    client: CargoClient
    request: BatchRequest
    hooks: Hooks
    desk: Desk
    job: Job
    markers: Markers
    agent: Agent
    payer: Payer
    scope: str
    settings: str
    generation: str
    schema: OutputSchema | None
    policy: Policy
    intake: Intake
    layout: Layout
    output: Output | None

    async def send(self, pages: Iterable[Page], total: int) -> Engine:
        worker = Worker(self.job, self.payer, self.scope, self.policy)
        announce = partial(self.markers.announce, self.payer, self.scope, self.settings, self.generation)
        engine = Engine(
            self.client,
            self.request,
            self.hooks,
            self.desk,
            worker,
            self.policy,
            self.schema,
            announce,
            self.markers.sign_off,
        )
        await engine.work(pages, total)
        return engine

    def survey(self, size: int) -> tuple[int, Page]:
        """How many prompts a run would send, and an even sample of them."""
        chance, sample, count = random.Random(0), {}, 0
        for count, (key, prompt) in enumerate(self._unsent(), 1):
            if (slot := count - 1 if count <= size else chance.randrange(count)) < size:
                sample[slot] = key, prompt
        return count, ([key for key, _ in sample.values()], [prompt for _, prompt in sample.values()])

    def _unsent(self) -> Iterator[tuple[bytes, str]]:
        met = {flight.key for flight in self.job.open_flights()}
        for keys, prompts in self.intake.prompts:
            stored = self.job.answers(keys)
            for key, prompt in zip(keys, prompts, strict=True):
                if key not in met and self.policy.needs(stored.get(key)) == "send":
                    met.add(key)
                    yield key, prompt


@contextlib.asynccontextmanager
async def _prepare(client: CargoClient, request: BatchRequest, hooks: Hooks) -> AsyncIterator[_Work]:
    prompt = Prompt(request.prompt)
    source = Source(request.records, encoding=request.encoding, fields=prompt.fields)
    schema = None if request.output_schema is None else OutputSchema(request.output_schema)
    output = (
        None if request.to is None else await asyncio.to_thread(Output, request.to, source=request.records)
    )
    agent = await client.get_agent(request.agent)
    release = agent.live_release()
    if release.heartbeat:
        raise InputError(
            f"Agent {agent.name!r} has a heartbeat, so each record's chat would go on spending. "
            "Use an agent without one."
        )
    schema = schema or OutputSchema.of_output(release.output)
    async with open_desk(request.journal) as desk:
        job = await desk.do(Job.open, desk.database, agent.workspace_uuid, request.job)
        policy = Policy(request, schema, await desk.do(job.now))
        markers = Markers(client, desk, job, request, hooks.notice)
        await markers.recover()
        settings = settings_digest(release)
        generation = await desk.do(_generation, job, request, agent, settings, False)
        salt = digest(generation, schema and schema.json)
        intake = await asyncio.to_thread(read_input, source, prompt, keyer(salt), request.limit)
        layout = Layout(intake.columns, request.column_prefix, schema.fields if schema else [])
        if output:
            output.check(intake.total, layout.columns(output.nested))
        if not request.dry_run and generation != await desk.do(
            _generation, job, request, agent, settings, True
        ):
            raise AgentChangedError(
                f"Another run has just changed the agent of job {request.job!r}. Run it again."
            )
        payer = Payer(uuid.uuid4().hex[:12], agent.uuid, release.uuid, salt)
        scope = digest(hooks.scope)[:12]
        yield _Work(
            client, request, hooks, desk, job, markers, agent, payer, scope, settings, generation,
            schema, policy, intake, layout, output,
        )  # fmt: skip


def settings_digest(release: Release) -> str:
    """Stands for what shapes a release's answers. Its secrets are already masked."""
    fields = release.to_json()
    shaping = {name: fields.get(name) for name in _SHAPES_ANSWERS}
    if shaping["output"] == {"type": "text"}:
        shaping["output"] = None
    for name, kept in _SHAPING_LISTS.items():
        items = fields.get(name) or []
        shaping[name] = sorted(digest({key: item.get(key) for key in kept.split()}) for item in items)
    return digest(shaping)[:12]


def _generation(job: Job, request: BatchRequest, agent: Agent, settings: str, store: bool) -> str:
    """The settings that this run's answers are filed under: the agent's, unless older ones are reused."""
    with job.locked() as (connection, row):
        generation: str = row.generation if row.settings == settings else settings
        if row.settings not in (None, settings) and request.on_agent_change != "ask_again":
            begun = any(
                connection.scalar(sa.select(table.c.job).where(table.c.job == job.id).limit(1))
                for table in (answers, flights)
            )
            if begun and request.on_agent_change == "stop":
                raise AgentChangedError(
                    f"Agent {agent.name!r} has other settings than those that answered job {request.job!r}. "
                    "Nothing was spent. Set on_agent_change to 'reuse' to keep the old answers, or to "
                    "'ask_again' to pay for new ones."
                )
            generation = row.generation if begun else settings
        if store:
            values = {"settings": settings, "generation": generation, "agent_name": agent.name}
            connection.execute(jobs.update().where(jobs.c.id == job.id).values(values))
        return generation
