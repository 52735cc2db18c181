"""Taking each attempt through its route's steps, and storing every change of its phase."""

import time
from collections.abc import Callable
from functools import partial

from cargo_prefect.api.errors import CargoError, UnavailableError
from cargo_prefect.api.polling import Polling
from cargo_prefect.batch.attempt import Attempt, Outcome, Phase
from cargo_prefect.batch.cancel import Cancellations
from cargo_prefect.batch.journal.async_journal import Commits
from cargo_prefect.batch.journal.worker import Settlement
from cargo_prefect.batch.packing.unpack import unpack
from cargo_prefect.batch.routes.base import (
    Delivery,
    Finding,
    Finished,
    InDoubt,
    Landed,
    NotLanded,
    NotTaken,
    RouteContext,
    TooLarge,
)
from cargo_prefect.batch.scheduler import Scheduler, Stop
from cargo_prefect.chat.post import MAX_SENDS

_NEVER_LANDED = Outcome(
    "not_sent", error=f"Cargo failed {MAX_SENDS} times to take this record. It was not billed.", cost=0.0
)


class _StoppedError(CargoError):
    """The run stopped while a request was waiting to be tried."""


class Dispatcher:
    """The one place that moves attempts from phase to phase, for every route."""

    def __init__(
        self,
        context: RouteContext,
        scheduler: Scheduler,
        commits: Commits,
        cancellations: Cancellations,
        may_spend: Callable[[], bool],
    ) -> None:
        self._context, self._scheduler, self._commits, self._may_spend = (
            context,
            scheduler,
            commits,
            may_spend,
        )
        self._cancellations = cancellations
        self.sent = 0
        """Rows of this run's that Cargo has taken and bills."""
        self.sending = 0
        """Requests that spend, and are waiting for their reply."""
        self._progressed_at = time.monotonic()
        self.last_refusal = ""
        """Why an attempt was last abandoned."""

    async def carry(self, attempt: Attempt, delivery: Delivery) -> Finding | list[Attempt] | None:
        """See an attempt to its end. Returns what it showed about the run, or the halves that replace it."""
        try:
            step = await self._first_step(attempt, delivery)
            if isinstance(step, InDoubt):
                step = await delivery.look_up()
                if not isinstance(step, Landed):
                    await self._until_fresh(attempt)
            if isinstance(step, Landed):
                self._land(attempt, step.remote)
                step = await delivery.collect()
        except UnavailableError as error:
            await self._abandon(attempt, error)
            return None
        match step:
            case Finished():
                return await self._settle(attempt, delivery, step)
            case TooLarge():
                halves = attempt.split()
                await self._commits.release(attempt, halves).wait()
                await delivery.discard()
                return halves
            case NotLanded():
                await self._not_landed(attempt, delivery)
            case NotTaken():
                await self._not_taken(attempt, step.cause)
        return None

    async def _first_step(
        self, attempt: Attempt, delivery: Delivery
    ) -> Landed | InDoubt | NotLanded | NotTaken | TooLarge | Finished:
        if attempt.phase is not Phase.CLAIMED:
            return InDoubt() if attempt.phase is Phase.SENDING else Landed(attempt.remote)
        chat = await delivery.prepare()
        if stop := self._scheduler.stop:
            return NotTaken(stop)
        attempt.begin_sending(chat, self._context.client.now())
        await self._commits.save(attempt).wait()
        self.sending += 1
        try:
            return await delivery.send(self._guard)
        except _StoppedError:
            assert self._scheduler.stop
            return NotTaken(self._scheduler.stop)
        finally:
            self.sending -= 1

    def _guard(self) -> None:
        if self._scheduler.stop:
            raise _StoppedError
        if not self._may_spend():  # The request is tried again, once the leases have been renewed.
            raise UnavailableError("This run could not renew its hold on the job.")

    async def _until_fresh(self, attempt: Attempt) -> None:
        """After a stall, an absence may be the doing of a run that took over. This run then ends first."""
        if self._is_own(attempt):
            async for _ in Polling():
                if self._may_spend():
                    return

    def _land(self, attempt: Attempt, remote: str | None) -> None:
        if attempt.phase is Phase.SENDING:
            self.sent += len(attempt.keys) * self._is_own(attempt)
            attempt.land(remote)
            self._commits.save(attempt)

    async def _settle(self, attempt: Attempt, delivery: Delivery, finished: Finished) -> Finding | None:
        is_own = self._is_own(attempt)
        rows = unpack(
            attempt, finished.outcomes, partial(self._why_invalid, attempt), self._context.timeout_error
        )
        finished = finished._replace(outcomes=rows)
        if is_own and attempt.phase is Phase.SENT:
            self.sent -= sum(not outcome.is_billed for outcome in finished.outcomes)
        if is_own and finished.stop:
            self._scheduler.stop_for(finished.stop)
        finished = await self._resume_if_interrupted(attempt, finished)
        attempt.settle()
        age = max(0.0, self._context.client.now() - (attempt.sent_at or attempt.claimed_at))
        await self._commits.settle(Settlement(attempt, finished.outcomes, age)).wait()
        self._progressed_at = time.monotonic()
        return await delivery.review(finished) if is_own else None

    def _why_invalid(self, attempt: Attempt, text: str) -> str | None:
        """An answer to an earlier schema is not asked again for failing this one."""
        is_current = attempt.sender.salt in (None, self._context.identity.salt)
        return self._context.policy.judge(text)[1] if is_current else None

    async def _resume_if_interrupted(self, attempt: Attempt, finished: Finished) -> Finished:
        """Rows that were cancelled with their run or job, from whichever machine, have not failed."""

        def was_cancelled(outcome: Outcome) -> bool:
            return outcome.status == "cancelled" and outcome.error != self._context.timeout_error

        if any(map(was_cancelled, finished.outcomes)) and await self._cancellations.came_after(
            attempt.sent_at or 0
        ):
            resumed = [o._replace(status="interrupted") if was_cancelled(o) else o for o in finished.outcomes]
            return finished._replace(outcomes=resumed)
        return finished

    async def _not_landed(self, attempt: Attempt, delivery: Delivery) -> None:
        if self._is_own(attempt) and not self._scheduler.may_send_again(attempt):
            attempt.settle()
            stored = self._commits.settle(Settlement(attempt, [_NEVER_LANDED] * len(attempt.keys), 0.0))
        else:
            attempt.release()
            stored = self._commits.release(attempt, [])
        await stored.wait()
        await delivery.discard()

    async def _not_taken(self, attempt: Attempt, cause: Stop | CargoError) -> None:
        attempt.release()
        stored = self._commits.release(attempt, [])
        if isinstance(cause, CargoError):
            raise cause
        self._scheduler.stop_for(cause)
        await stored.wait()

    async def _abandon(self, attempt: Attempt, error: UnavailableError) -> None:
        """Leave an attempt for a later run, since Cargo will not say how it is."""
        is_outage = time.monotonic() - self._progressed_at > self._context.client.patience
        if attempt.phase is Phase.CLAIMED or is_outage:
            raise error
        self.last_refusal = str(error)
        await self._commits.mark_stuck(attempt).wait()
        self._scheduler.abandoned(attempt)

    def _is_own(self, attempt: Attempt) -> bool:
        return attempt.sender is self._context.identity
