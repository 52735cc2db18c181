"""The loop of one run: it feeds the scheduler, claims what that offers, and keeps the run's leases alive."""

import asyncio
import contextlib
import json
import time
from collections.abc import Coroutine, Iterable, Iterator
from functools import partial
from typing import Any

from cargo_prefect.api.errors import CargoError, InputError, JournalError
from cargo_prefect.api.polling import Polling
from cargo_prefect.batch.attempt import Attempt
from cargo_prefect.batch.budget import Limit
from cargo_prefect.batch.cancel import Cancellations, interrupt
from cargo_prefect.batch.dispatcher import Dispatcher
from cargo_prefect.batch.intake import Page
from cargo_prefect.batch.journal.async_journal import AsyncJournal, Commits
from cargo_prefect.batch.journal.exchange import Exchange
from cargo_prefect.batch.journal.worker import BEAT_SECONDS, Candidates, Changes, TakenOverError, Worker
from cargo_prefect.batch.options import Hooks, Progress, Via
from cargo_prefect.batch.packing.packer import Packer
from cargo_prefect.batch.recovery.catch_up import Recovery
from cargo_prefect.batch.recovery.lease import Lease, LeaseLostError, renewal_seconds
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.routes.base import Delivery, Finding, Route, RouteContext
from cargo_prefect.batch.routes.chat import ChatRoute
from cargo_prefect.batch.routes.server import CHUNK_SIZE, ServerRoute
from cargo_prefect.batch.scheduler import Lane, Scheduler, Stop
from cargo_prefect.batch.shared_budget import BudgetHold
from cargo_prefect.batch.tally import Tally, Totals

CHECKPOINT_SECONDS = 30.0

_RECHECK_SECONDS = 0.5
_LOOK_AHEAD = 200
# So many of another run's attempts are collected at once.
_INHERITED_MESSAGES, _INHERITED_ROWS = 512, 20_000
_SEND_GRACE, _CANCEL_SECONDS, _LAST_CHECKPOINT_SECONDS = 3.0, 15.0, 3.0
_CAP_REMEDIES = {
    "max_credits": "Start a new run to go on, or raise the cap. A retry of this run would share it.",
    "max_job_credits": "Raise the cap to go on.",
}
FLOW_CANCELLED = Stop("cancelled", "The flow run was cancelled.")
JOB_CANCELLED = Stop("cancelled", "The job was cancelled.")


class Engine:
    """One run of a job, with one identity in the journal and one lease on Cargo."""

    def __init__(
        self,
        context: RouteContext,
        hooks: Hooks,
        journal: AsyncJournal,
        worker: Worker,
        recovery: Recovery,
        lease: Lease,
        cancellations: Cancellations,
        totals: Totals,
        rows: int,
        packer: Packer,
    ) -> None:
        self._context, self._hooks, self._journal, self._worker = context, hooks, journal, worker
        self._recovery, self._lease, self._totals, self._rows = recovery, lease, totals, rows
        self._cancellations, self._packer = cancellations, packer
        budget = context.request.budget
        self._hold = budget and BudgetHold(
            context.client,
            journal,
            worker.job,
            budget,
            context.request.job,
            context.identity.id,
            hooks.notice,
        )
        self._chat = ChatRoute(context)
        self._routes: dict[Via, Route] = {"chat": self._chat, "server": ServerRoute(context)}
        # Cargo would evaluate {{ }} in the schema of a batch's records.
        main: Via = "chat" if "{{" in json.dumps(context.output, indent=0) else context.request.via
        self._queue_target = min(self._routes[main].capacity * packer.size, CHUNK_SIZE)
        # The lanes' part-filled packs come to less than this, so one of them is full.
        self._queue_target = max(self._queue_target, 2 * packer.size - 1)
        self._scheduler = Scheduler(context.identity.id, rows, main)
        self._tally = Tally(context, totals, max(50, self._routes[main].capacity), hooks.notice)
        self._commits = Commits(journal, worker, self._committed)
        self._dispatcher = Dispatcher(context, self._scheduler, self._commits, cancellations, self._may_spend)
        self.must_restart = False
        """Another run may have worked on the job meanwhile, so the rest needs a catch-up and a new run."""
        self._carried: set[Attempt] = set()
        self._look_ahead = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def work(self, pages: Iterable[Page], *, is_last: bool) -> None:
        """Get the pages' prompts answered. Afterwards the totals say why it ended early, if it did.

        Args:
            is_last: Whether the user hears of the call's failures next, unless it must restart.
        """
        await self._journal.do(self._worker.begin, self._context.request.via, self._context.client.now())
        interrupted = False
        try:
            await self._beat()
            for service in (
                self._commits.serve(),
                self._chat.poller.serve(),
                self._keep_alive(),
                self._watch_for_cancel(),
            ):
                self._spawn(service)
            await self._heed_hooks()
            self._spawn(self._feed(iter(pages)))
            while not self._ended.done():
                await asyncio.wait([self._ended], timeout=0.2)
                await self._heed_hooks()
            self._ended.result()
        except CargoError as error:
            self._fail(error)
        except asyncio.CancelledError:
            interrupted = True
            raise
        finally:
            await self._wind_up(interrupted, is_last)
            self._totals.sent += self._dispatcher.sent
            self._totals.stop = self._scheduler.stop

    async def _heed_hooks(self) -> None:
        self._report()
        if await self._hooks.is_cancelled(False):
            self._end(FLOW_CANCELLED)

    def _report(self) -> None:
        if not self._scheduler.stop:
            totals = self._totals
            self._hooks.progress(
                Progress(self._scheduler.done, self._rows, totals.failed, totals.spend.spent)
            )

    def _end(self, stop: Stop | None = None) -> None:
        if stop:
            self._scheduler.stop_for(stop)
        if not self._ended.done():
            self._ended.set_result(None)

    def _fail(self, error: BaseException) -> None:
        self.must_restart |= isinstance(error, LeaseLostError | TakenOverError) and not self._scheduler.stop
        self._totals.journal_failed |= isinstance(error, JournalError) and not isinstance(
            error, TakenOverError
        )
        self._scheduler.stop_for(Stop("error", str(error)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._changed.set()
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)
            if not self._ended.done():
                self._ended.set_exception(error)

    async def _feed(self, pages: Iterator[Page]) -> None:
        scheduler, checked_at = self._scheduler, time.monotonic()
        while True:
            self._changed.clear()
            moved = self._start_inherited()
            while scheduler.wants_rows(self._queue_target):
                keys, prompts = next(pages)
                scheduler.offer(keys, prompts, await self._journal.do(self._sizes_for, keys))
                moved = True
            if time.monotonic() - checked_at > _RECHECK_SECONDS or not (
                self._carried or scheduler.has_queued
            ):
                if keys := scheduler.to_check():
                    scheduler.checked(keys, await self._journal.do(self._sizes_for, keys))
                checked_at = time.monotonic()
            limit = None
            for lane in scheduler.lanes() if not self._tally.failing else ():
                claimed, its_limit = await self._claim(lane)
                moved, limit = moved or claimed, limit or its_limit
            if not moved and not self._carried and not scheduler.open_attempts:
                if scheduler.has_queued and (stop := await self._why_stuck(limit)):
                    scheduler.stop_for(stop)
                if scheduler.is_over:
                    return self._end()
            if not moved:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RECHECK_SECONDS / 2):
                        await self._changed.wait()

    def _sizes_for(self, keys: list[bytes]) -> list[int]:
        """The largest pack that each key may go in, or 0 if it needs no sending."""
        due = self._worker.answers.to_send(keys, self._context.policy)
        return [self._packer.size_for(due[key]) if key in due else 0 for key in keys]

    async def _claim(self, lane: Lane) -> tuple[bool, Limit | None]:
        """Claim as many queued keys as a route has room for. Returns whether any left the queue for good."""
        scheduler, packer = self._scheduler, self._packer
        size = packer.rows_in_message(lane.size)
        room = self._routes[lane.route].room(packer.lengths(scheduler.queued_prompts(lane), size), size)
        if not (room := min(room, not self._carried) if self._tally.schema_is_untried else room):
            return False, None
        if not self._lease.is_held and not scheduler.stop:
            await self._acquire_lease()
        if not (prompts := scheduler.candidates(lane, room * size + self._look_ahead * min(size, 10))):
            return False, None
        group = partial(
            packer.group, prompts=prompts, size=size, is_last=scheduler.is_last(lane, len(prompts))
        )
        candidates = Candidates(list(prompts), lane.route, lane.size, size, packer.size_for, group)
        claim = await self._journal.do(
            self._worker.claim, candidates, room, self._caps(), self._context.client.now()
        )
        self._look_ahead = _LOOK_AHEAD if claim.done or claim.busy else 0
        scheduler.claimed(claim.attempts, claim.done, claim.busy, claim.stuck)
        for attempt in claim.attempts:
            self._carry(attempt)
        more_behind = bool(claim.busy) and scheduler.has_queued
        has_more_credit = bool(self._hold and claim.demand and await self._hold.meet(claim.demand))
        self._worker.runs_of_budget = self._hold.runs if self._hold else ()
        moved = claim.attempts or claim.done or claim.stuck or more_behind or has_more_credit
        return bool(moved), claim.limit

    def _caps(self) -> dict[Limit, float]:
        request = self._context.request
        caps: dict[Limit, float | None] = {
            "max_credits": request.max_credits,
            "max_job_credits": request.max_job_credits,
            "budget": self._hold.credits if self._hold else None,
        }
        return {name: credits for name, credits in caps.items() if credits is not None}

    async def _acquire_lease(self) -> None:
        context, lease = self._context, self._lease
        if context.request.is_capped and await context.uses_own_key():
            raise InputError(
                "Its agent runs on a connector with your own key, whose use Cargo does not count in credits, "
                "so a cap cannot be kept. Nothing was sent. Leave out max_credits, max_job_credits and "
                "budget, and set a limit with your provider."
            )
        # After an edit, a function's or a chain's answers are found only if a checkpoint names their run.
        needs_links = callable(context.request.prompt) or isinstance(context.request.records, BatchResult)
        checkpoint_is_due = needs_links or await self._recovery.checkpoints.is_behind()
        lease.is_hidden = await self._journal.do(Exchange(self._worker.job).were_chats_hidden)
        await self._journal.do(partial(self._worker.note, lease="", hidden=lease.is_hidden))
        chat, is_cancelled = await asyncio.gather(lease.create(), self._cancellations.stops_job())
        self._spawn(lease.keep())
        await self._journal.do(partial(self._worker.note, lease=chat.uuid))
        assert lease.marker
        self._cancellations.since = min(self._cancellations.since, lease.marker.created_at.timestamp())
        if is_cancelled:
            return self._end(JOB_CANCELLED)
        if await self._recovery.others.has_rival(chat, lease.marker):
            raise LeaseLostError("Another run began first.")
        lease.is_held = True
        if self._hold:
            self._spawn(self._hold.keep())
        return self._spawn(self._keep_checkpointing(at_once=checkpoint_is_due))

    async def _why_stuck(self, limit: Limit | None) -> Stop | None:
        request = self._context.request
        if failing := self._tally.failing:
            return failing
        if limit == "unknown_cost":
            return Stop("error", "Cargo shows no cost for these records, so a spending cap cannot be kept.")
        if limit == "budget" and self._hold:
            return await self._hold.wait_or_stop()
        if limit:
            cap = f"{limit}={getattr(request, limit):g}"
            remedy = _CAP_REMEDIES[limit]
            return Stop("cap", f"The spending cap was reached ({cap}), so the rest was not sent. {remedy}")
        if self._scheduler.has_abandoned and request.is_capped:  # The cap is waiting to learn their cost.
            return Stop("error", self._dispatcher.last_refusal or "Cargo does not say how some records are.")
        return None

    def _start_inherited(self) -> bool:
        started = False
        inherited = [each for each in self._carried if each.sender is not self._context.identity]
        count, rows = len(inherited), sum(len(each.keys) for each in inherited)
        while (
            count < _INHERITED_MESSAGES
            and rows < _INHERITED_ROWS
            and (attempt := self._scheduler.next_inherited())
        ):
            self._carry(attempt)
            count, rows, started = count + 1, rows + len(attempt.keys), True
        return started

    def _carry(self, attempt: Attempt) -> None:
        self._carried.add(attempt)
        self._spawn(self._see_through(attempt, self._routes[attempt.route].deliver(attempt)))

    async def _see_through(self, attempt: Attempt, delivery: Delivery) -> None:
        try:
            result = await self._dispatcher.carry(attempt, delivery)
            if isinstance(result, Finding):
                await self._heed(result)
            for half in result if isinstance(result, list) else ():
                self._carry(half)
        finally:
            delivery.close()
            self._carried.discard(attempt)

    async def _heed(self, finding: Finding) -> None:
        stop, lease = finding.stop, self._lease
        if finding.hides_chats is not None and finding.hides_chats != lease.is_hidden:
            lease.is_hidden = finding.hides_chats
            lease.hurry()
            await self._journal.do(partial(self._worker.note, hidden=lease.is_hidden))
        if stop and finding.hides_chats and await self._recovery.checkpoints.upload():
            self._hooks.notice(f"{stop.message} Checkpoints cover this run, unless it is killed.")
        elif stop and (stop.reason != "failures" or self._scheduler.has_queued or self._scheduler.unread):
            self._scheduler.stop_for(stop)

    def _committed(self, changes: Changes) -> None:
        if self._worker.told_to_cancel:  # Before the sends that were waiting for this commit.
            self._end(JOB_CANCELLED)
        for attempt in changes.added:
            self._scheduler.opened(attempt)
        for attempt in changes.released:
            self._scheduler.ended(attempt, has_outcomes=False)
        for settlement in changes.settled:
            is_own = settlement.attempt.sender is self._context.identity
            again = self._packer.take_in(settlement.attempt, settlement.outcomes) if is_own else None
            self._scheduler.ended(settlement.attempt, has_outcomes=True, again=again)
            if stop := self._tally.add(settlement):
                self._scheduler.stop_for(stop)
            if is_own and any(outcome.status == "interrupted" for outcome in settlement.outcomes):
                self._end(JOB_CANCELLED)  # Only `jobs cancel` cancels the work of a run that lives.
        self._changed.set()

    def _may_spend(self) -> bool:
        if not self._lease.is_fresh:
            self._lease.hurry()
            return False
        return self._worker.is_fresh

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            await self._beat()

    async def _beat(self) -> None:
        taken = await self._journal.do(self._worker.beat, self._lease.read_through)
        if self._worker.told_to_cancel:
            self._end(JOB_CANCELLED)
        if rows := sum(len(attempt.keys) for attempt in taken if not attempt.adopted):
            self._hooks.notice(f"Picking up {rows:,} records that an earlier run left on Cargo.")
        self._scheduler.took_over(taken)

    async def _watch_for_cancel(self) -> None:
        while True:
            await asyncio.sleep(renewal_seconds())
            if await self._cancellations.stops_job():
                return self._end(JOB_CANCELLED)

    async def _keep_checkpointing(self, *, at_once: bool) -> None:
        await asyncio.sleep(0 if at_once else CHECKPOINT_SECONDS)
        while True:
            await self._recovery.checkpoints.upload()
            await asyncio.sleep(CHECKPOINT_SECONDS)

    async def _wind_up(self, interrupted: bool, is_last: bool) -> None:
        if interrupted:
            self._scheduler.stop_for(Stop("error", "The run was interrupted."))
            if await self._hooks.is_cancelled(True):
                self._scheduler.stop_for(FLOW_CANCELLED)
        # A send that gets its reply now spares the next run a wait, and can be cancelled.
        async for _ in Polling(_SEND_GRACE, lambda _: 0.02):
            if not self._dispatcher.sending:
                break
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        stop = self._scheduler.stop
        if self._totals.journal_failed:  # Others take over once the leases have run out.
            return
        try:
            await self._commits.flush()
            if stop and stop.reason == "cancelled":
                await self._cancel_open_work()
        except CargoError as error:
            self._fail(error)
        is_cut_short = interrupted or bool(stop and stop.reason in ("cancelled", "error"))
        with contextlib.suppress(CargoError):
            is_reported = (is_last or bool(stop)) and not (interrupted or self.must_restart)
            end = partial(self._worker.end, self._lease.read_through, is_reported=is_reported)
            await self._journal.do(end)
            if self._hold:
                await self._hold.close(_LAST_CHECKPOINT_SECONDS if is_cut_short else None)
            if not self.must_restart:
                await self._last_checkpoint(_LAST_CHECKPOINT_SECONDS if is_cut_short else None)
            await self._lease.release(is_reported=is_reported)
        self._report()

    async def _cancel_open_work(self) -> None:
        attempts = await self._journal.do(
            partial(self._worker.job.mark_cancelled, owner=self._context.identity.id)
        )
        try:
            async with asyncio.timeout(_CANCEL_SECONDS):
                await interrupt(self._context.client, self._context.names, attempts)
        except (CargoError, TimeoutError) as error:
            self._hooks.notice(f"Some work may still be running; use `cargo-prefect jobs cancel`. {error}")

    async def _last_checkpoint(self, seconds: float | None) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._recovery.checkpoints.upload()
        except CargoError, TimeoutError:
            self._hooks.notice(
                "The job's last checkpoint was not stored. Its next run will make up for that."
            )
