"""One call on a job: its checked input, its journal, and as many runs as it takes to answer its prompts."""

import asyncio
import contextlib
import random
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from cargo_prefect.api.agents import Agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError, InputError, JournalError, PermissionDeniedError
from cargo_prefect.api.polling import Polling, search_pause
from cargo_prefect.batch.answers import Policy, merge
from cargo_prefect.batch.attempt import RunIdentity
from cargo_prefect.batch.cancel import Cancellations
from cargo_prefect.batch.corrections import Corrections, read_corrections
from cargo_prefect.batch.definition import Definition, model_digest, settings_digests
from cargo_prefect.batch.edits.matching import Matches
from cargo_prefect.batch.edits.review import Edits, Review
from cargo_prefect.batch.engine import FLOW_CANCELLED, JOB_CANCELLED, Engine
from cargo_prefect.batch.inputs import open_input
from cargo_prefect.batch.intake import Intake, Page, read_input
from cargo_prefect.batch.journal.async_journal import AsyncJournal, open_journal
from cargo_prefect.batch.journal.catalog import count_paid, spending_by_run
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.links import Links
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.journal.worker import Worker
from cargo_prefect.batch.keys import prefix_of
from cargo_prefect.batch.layout import DETAILS, MESSAGE_DETAILS, Layout, Step
from cargo_prefect.batch.names import LeaseName
from cargo_prefect.batch.options import BatchRequest, Hooks, Packing, Paid, Progress, scope_digest
from cargo_prefect.batch.output import Destination, destination_for
from cargo_prefect.batch.packing.agreement import Agreement
from cargo_prefect.batch.packing.leftovers import Leftovers
from cargo_prefect.batch.packing.limits import find_limits, why_not_packable
from cargo_prefect.batch.packing.packer import Packer
from cargo_prefect.batch.packing.planner import Passed, Planner
from cargo_prefect.batch.recovery.catch_up import Patience, Recovery
from cargo_prefect.batch.recovery.lease import Lease, renewal_seconds
from cargo_prefect.batch.routes.base import RouteContext
from cargo_prefect.batch.scheduler import Stop
from cargo_prefect.batch.scratch_agent import Variant
from cargo_prefect.batch.selection import Selection
from cargo_prefect.batch.tally import Totals
from cargo_prefect.chat.schema import OutputSchema

# A run starts again when it gives way to another journal's, or wakes from a stall.
_RESTARTS_WITHOUT_SENDING = 20
_UNCOLLECTED = (
    "Records that were sent with an earlier prompt cannot be read from Cargo yet. Run the job again."
)


class _StoppedError(Exception):
    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class _RestartError(Exception):
    """Another run may have worked on the job meanwhile, so the rest needs a catch-up and a new run."""


@dataclass
class Session:
    """Everything has been checked by the time that one exists, and nothing has been spent."""

    client: CargoClient
    request: BatchRequest
    hooks: Hooks
    journal: AsyncJournal
    job: Job
    recovery: Recovery
    cancellations: Cancellations
    agent: Agent
    schema: OutputSchema | None
    policy: Policy
    edits: Edits
    intake: Intake
    """The rows to ask."""
    whole_intake: Intake
    """With those that corrections answer."""
    corrections: Corrections
    layout: Layout
    destination: Destination
    variant: Variant | None
    planner: Planner | None = None
    """For a packed call, once it has caught up."""
    _totals: Totals = field(default_factory=Totals)
    _runs: set[str] = field(default_factory=set)
    definition: Definition | None = None
    _asked_cargo_at: float = field(default_factory=time.monotonic)
    _own_key: bool | None = None

    @property
    def answers(self) -> RowAnswers:
        return RowAnswers(self.job, self.definition)

    async def answer(
        self, prompts: Callable[[], Awaitable[tuple[Iterable[Page], int]]], *, audits: bool
    ) -> Totals:
        """Catch up with other journals, and get some prompts answered.

        Args:
            prompts: Gives the pages and how many rows they have. It is called for each run.
            audits: Whether to audit packing if that is due. If not, rows are packed as far as verdicts allow.
        """
        totals, restarts, request = self._totals, 0, self.request
        patience = Patience(request.record_timeout, request.resend_unknown, self._check_cancelled)
        leftovers = Leftovers(self.client, self.journal, self.job, self.recovery.names, self.policy)
        try:
            while restarts < _RESTARTS_WITHOUT_SENDING:
                sent_before = totals.sent
                with contextlib.suppress(_RestartError):
                    await self.recovery.catch_up(patience)
                    await leftovers.use_passed(await self._collect_trials())
                    await self._take_over_answers()
                    if self.definition:
                        self.planner = await self.planner_for(self.definition, request.packing)
                    if audits:
                        await self._audit(leftovers)
                    await leftovers.drop_unproven()
                    packer = await self.journal.do(self.planner.packer) if self.planner else Packer()
                    await self._run(*await prompts(), packer)
                    break
                await self.recovery.start_over()
                restarts = restarts + 1 if totals.sent == sent_before else 0
                await asyncio.sleep(random.random() * min(restarts, 10) / 10)
        except _StoppedError as stopped:
            totals.stop = stopped.stop
        except InputError:
            raise
        except CargoError as error:
            totals.stop = Stop("error", str(error))
        finally:
            await self._add_up_spending()
        return totals

    async def collect(self) -> Totals:
        """Read back whatever the job's runs have left on Cargo, once they are over, and send nothing."""

        async def no_prompts() -> tuple[list[Page], int]:
            await self._wait_for_live_runs(lambda: bool(self.job.open_keys()))
            return [], 0

        return await self.answer(no_prompts, audits=False)

    async def _add_up_spending(self) -> None:
        """Tell the hooks what the scope has paid on the job, and note how much of that other calls paid."""
        totals, scope = self._totals, scope_digest(self.hooks.scope)
        by_run = {run: Paid(spend.spent, spend.unpriced) for run, spend in totals.by_run.items()}
        if not totals.journal_failed:
            with contextlib.suppress(JournalError):
                by_run = await self.journal.do(spending_by_run, self.job, scope)
                own = (by_run[run].unpriced for run in self._runs & by_run.keys())
                totals.left_open = max(0, sum(own) - totals.own_spend.unpriced)
                # A call that repeats a finished one stands alone, as that has shown its own figures.
                if by_run.keys() - self._runs and not self.hooks.refreshes_own:
                    prompts = await self.journal.do(count_paid, self.job, scope)
                    credits = sum(paid.credits for paid in by_run.values())
                    totals.earlier_sent = max(0, prompts - totals.paid_for)
                    totals.earlier_credits = max(0.0, round(credits - totals.spend.spent, 9))
        self.hooks.paid(by_run)

    async def planner_for(self, definition: Definition, packing: Packing | None) -> Planner | None:
        """The planner of a job's packs. None if `packing` is."""
        if not (packing and self.schema):
            return None
        release, intake = self.agent.live_release(), self.intake
        usual_length = intake.characters / (intake.total or 1)
        limits = await find_limits(self.client, release, self.schema, packing.size, usual_length)
        return Planner(
            packing, limits, Agreement(packing, self.schema), self.job, definition, self.policy, intake
        )

    async def uses_own_key(self) -> bool:
        """Whether the agent's model is billed by the customer's own provider."""
        if self._own_key is None:
            connector, own_key = self.agent.live_release().connector_uuid, False
            with contextlib.suppress(PermissionDeniedError):  # Answers that cost nothing then stop a cap.
                connectors = await self.client.list_connectors()
                own_key = any(each.uuid == connector and not each.use_credits for each in connectors)
            self._own_key = own_key
        return self._own_key

    def survey(self, size: int, unstored: Review | None = None) -> tuple[int, Page]:
        """How many prompts a run would send, and an even sample of them."""
        chance, sample, count = random.Random(0), {}, 0
        for count, (key, prompt) in enumerate(self._unsent(unstored), 1):
            if (slot := count - 1 if count <= size else chance.randrange(count)) < size:
                sample[slot] = key, prompt
        return count, ([key for key, _ in sample.values()], [prompt for _, prompt in sample.values()])

    def _unsent(self, unstored: Review | None) -> Iterator[tuple[bytes, str]]:
        matches = unstored.matches if unstored else Matches()
        answers = RowAnswers(self.job, unstored.definition) if unstored else self.answers
        met = self.job.open_keys() | matches.waiting
        copies, links = iter(matches.copies), matches.reuse_links()
        for keys, prompts in self.intake.prompts:
            stored = answers.of(keys, next(links, []))
            for key, more in next(copies, {}).items():
                stored[key] = merge(key, [stored[key], *more] if key in stored else more)
            for key, prompt in zip(keys, prompts, strict=True):
                if key not in met and self.policy.needs_sending(stored.get(key)):
                    met.add(key)
                    yield key, prompt

    async def _collect_trials(self) -> set[bytes]:
        """Collect what ended runs left open, if an audit's trials are among it. Returns their prefixes."""
        prefixes = set(map(prefix_of, await self.journal.do(self.job.open_keys))) - {b""}
        if prefixes:
            await self._run([], 0, Packer(), is_last=False)
        return prefixes

    async def _audit(self, leftovers: Leftovers) -> None:
        """Take the audit's steps, if any are due."""
        while self.planner and (step := await self.journal.do(self.planner.next_step, leftovers.noted)):
            if isinstance(step, Stop):
                raise _StoppedError(step)
            if isinstance(step, Passed):
                await leftovers.note_pass(step.prefix)
                continue
            self.hooks.notice(step.notice)
            await self._run([step.page], len(step.page[0]), step.packer, is_last=False)
            self.planner.took(step)

    async def _run(self, pages: Iterable[Page], rows: int, packer: Packer, *, is_last: bool = True) -> None:
        """Make one run. Raises if it must start again, or has stopped.

        Args:
            is_last: False if it only prepares the run that answers the rows.
        """

        def show_spending(now: Progress) -> None:
            self.hooks.progress(replace(now, done=0, total=self.intake.total))

        release, names = self.agent.live_release(), self.recovery.names
        asked = self.definition
        settings, generation = (asked.settings, asked.current.generation) if asked else ("", "")
        scope = scope_digest(self.hooks.scope)
        identity = RunIdentity(uuid.uuid4().hex[:12], scope, self.agent.uuid, release.uuid, self.intake.salt)
        self._runs.add(identity.id)
        output = self.schema.output if self.schema and self.schema.output != release.output else None
        context = RouteContext(
            self.client,
            self.request,
            identity,
            names,
            self.policy,
            self.schema,
            output,
            self.uses_own_key,
            self.variant.settings if self.variant else {},
        )
        route = self.intake.salt if self.request.via == "server" else "chat"
        lease = Lease(
            self.client,
            names,
            identity,
            LeaseName(route, scope, settings, generation, "", asked.current.way if asked else ""),
            self.request.settle,
        )
        worker = Worker(self.answers, identity, self.policy)
        engine = Engine(
            context,
            self.hooks if is_last else replace(self.hooks, progress=show_spending),
            self.journal,
            worker,
            self.recovery,
            lease,
            self.cancellations,
            self._totals,
            rows,
            packer,
        )
        await engine.work(pages, is_last=is_last)
        if engine.must_restart:
            raise _RestartError
        if self._totals.stop:
            raise _StoppedError(self._totals.stop)

    async def _take_over_answers(self) -> None:
        """Give rows the answers that they have under another spelling, or under a prompt that is reused."""
        if not self.intake.total:
            return
        await self._check_cancelled()
        review = await self.edits.review(self.intake)
        if review.is_edit and review.matches.unanswered:
            # A run that still asks the old way is answering rows that look new from here.
            stored = review.stored
            if await self._wait_for_live_runs(lambda: Links(self.job).definition() == stored):
                review = await self.edits.review(self.intake)
        if in_flight := await self._accept(review):
            await self._wait_for_live_runs(lambda: not in_flight.isdisjoint(self.job.open_keys()))
            await self._run([], 0, Packer(), is_last=False)
            if await self._accept(await self.edits.review(self.intake)):
                raise _StoppedError(Stop("error", _UNCOLLECTED))

    async def _accept(self, review: Review) -> set[bytes]:
        """Store a review. Returns the keys in flight whose answers rows are still to take over."""
        while not await self.edits.accept(review):
            review = await self.edits.review(self.intake)
        self.definition = review.definition
        return review.matches.still_open

    async def _wait_for_live_runs(self, still_matters: Callable[[], bool]) -> bool:
        """Wait for this journal's other runs, for as long as that matters. Returns whether it waited."""
        has_waited = False
        async for _ in Polling(pause=lambda waited: min(2.0, search_pause(waited))):
            if not await self.journal.do(lambda: self.job.has_live_runs() and still_matters()):
                break
            await self._check_cancelled()
            if not has_waited:
                has_waited = True
                self.hooks.notice("Waiting for a run that asks this job's rows in another way.")
        return has_waited

    async def _check_cancelled(self) -> None:
        if await self.hooks.is_cancelled(False):
            raise _StoppedError(FLOW_CANCELLED)
        if time.monotonic() - self._asked_cargo_at > renewal_seconds():
            self._asked_cargo_at = time.monotonic()
            if await self.cancellations.stops_job():
                raise _StoppedError(JOB_CANCELLED)


@contextlib.asynccontextmanager
async def open_session(
    client: CargoClient,
    request: BatchRequest,
    hooks: Hooks,
    *,
    is_sample: bool = False,
    variant: Variant | None = None,
) -> AsyncIterator[Session]:
    """Check the options, the output, the agent and the whole input, and open the job.

    Args:
        variant: For an evaluation, what answers in place of the request's agent.
    """
    prompt, source, origin, earlier = open_input(request)
    schema = None if request.output_schema is None else OutputSchema(request.output_schema)
    destination = await asyncio.to_thread(destination_for, request, origin)
    agent = variant.agent if variant else await client.get_agent(request.agent)
    release = agent.live_release()
    if release.heartbeat:
        raise InputError(
            f"Agent {agent.name!r} has a heartbeat, so each record's chat would go on spending. "
            "Use an agent without one."
        )
    schema = schema or OutputSchema.of_output(release.output)
    if request.packing and (reason := why_not_packable(request.packing, agent, schema)):
        raise InputError(f"`pack` cannot be used: {reason}")
    async with open_journal(request.journal) as journal:
        job = await journal.do(Job.open, journal.database, agent.workspace_uuid, request.job)
        now = await journal.do(job.now)
        estimate_age = 0.0 if hooks.estimated_at is None else time.monotonic() - hooks.estimated_at
        policy = Policy(
            request, schema, now, hooks.lasting_scope, estimate_age, keeps_invalid=hooks.keeps_invalid
        )
        recovery = Recovery(client, journal, job, request.job, request.settle, hooks.notice)
        cancellations = Cancellations(client, recovery.names, variant.began_at if variant else None)
        await recovery.look()
        digests = (variant.digest, variant.digest) if variant else settings_digests(release)
        edits = Edits(
            client, journal, job, request, agent, digests, prompt, schema, policy, hooks.notice, is_sample
        )
        salt = await edits.likely_salt()
        selection = Selection(prompt, request.where, earlier.steps if earlier else [])
        intake = await asyncio.to_thread(read_input, source, prompt, selection, salt, request.limit)
        corrections = await asyncio.to_thread(
            read_corrections, request, schema, prompt, intake, earlier, hooks.notice
        )
        step = Step(
            request.column_prefix,
            schema.written if schema else None,
            prompt.columns,
            details=MESSAGE_DETAILS if variant else DETAILS if request.details else {},
            corrections=request.corrections,
            filters_on=selection.columns,
            limit=request.limit if intake.total + intake.total_skipped == request.limit else None,
            model=await asyncio.to_thread(model_digest, schema),
        )
        layout = await asyncio.to_thread(destination.lay_out, earlier or Layout(intake.columns), step, intake)
        edits.is_cut_short = any(each.limit is not None for each in layout.steps)
        to_ask = await asyncio.to_thread(corrections.still_to_ask, intake)
        policy.is_mended = lambda answer: corrections.mends(answer, to_ask.salt)
        yield Session(
            client, request, hooks, journal, job, recovery, cancellations, agent, schema, policy,
            edits, to_ask, intake, corrections, layout,
            destination, variant,
        )  # fmt: skip
