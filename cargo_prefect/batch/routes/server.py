"""The server route: chunks of records, each run by Cargo as one batch."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from itertools import islice

from cargo_prefect.api.batches import RECORD_FEE, Batch, Run
from cargo_prefect.api.concurrency import both
from cargo_prefect.api.connections import Guard
from cargo_prefect.api.errors import (
    APIError,
    NotFoundError,
    OutcomeUnknownError,
    OutOfCreditsError,
    ProtocolError,
    UnavailableError,
)
from cargo_prefect.api.polling import Polling, batch_pause, search_pause
from cargo_prefect.api.secrets import scrub
from cargo_prefect.api.transport import means_out_of_credits
from cargo_prefect.batch.attempt import Attempt, Outcome, Phase
from cargo_prefect.batch.names import BatchName
from cargo_prefect.batch.options import DEFAULT_CONCURRENCY
from cargo_prefect.batch.routes import batch_results
from cargo_prefect.batch.routes.base import (
    OUT_OF_CREDITS,
    Delivery,
    Finding,
    Finished,
    InDoubt,
    Landed,
    NotLanded,
    NotTaken,
    Route,
    RouteContext,
    TooLarge,
)
from cargo_prefect.batch.routes.batch_results import RunRow, Search
from cargo_prefect.batch.scheduler import Stop
from cargo_prefect.chat.release_check import check_release
from cargo_prefect.chat.wait import NO_ANSWER

PILOT_SIZE = 10
CHUNK_SIZE = 5000
CHUNK_CHARACTERS = 4_000_000

_FIRST_WINDOW = 1000
# A batch's answers arrive in one piece, and prompts are held until they are answered. These bound both.
_CHUNK_ANSWER_CHARACTERS = 8_000_000
_READS_AT_ONCE = 4
_HELD_CHARACTERS = 64_000_000
# A cap needs the dearest record, which a total hides. So many of each batch's runs are read for it.
_PRICED_RUNS = 100
_SMALLEST_LEARNT_CHUNK = 50
_CANCEL_GRACE = 120.0
_NOT_LISTED = "Cargo does not list the pilot's batch, so a lost one could be paid for twice. Use via='chat'."
_NO_NONCE = "Cargo drops a record's extra columns, so a lost batch could be paid for twice. Use via='chat'."
_STRANGE_PROMPT = "Cargo's batch ran with another prompt than the one that was sent. Use via='chat'."


class ServerRoute(Route):
    """Sends a pilot, and then chunks within a window that opens as answers arrive."""

    def __init__(self, context: RouteContext) -> None:
        self.context = context
        self.capacity = context.request.concurrency_on("server")
        self.chunk_size = CHUNK_SIZE
        self.in_flight = self.unsubmitted = self.tried = self.answered = 0
        self.submitting = asyncio.Lock()
        """Held from a submission until Cargo is known to have it, or not to."""
        self.reading = asyncio.Semaphore(_READS_AT_ONCE)
        """Held from reading a batch's answers until they are stored."""
        self.held_characters = 0
        self.answer_length = 0
        """The mean in the last batch that had answers."""
        self._fee_is_extra: bool | None = None
        self._runs_hide_costs = self.runs_show_nonce = False

    def room(self, lengths: Iterator[int], rows: int) -> int:
        if self.unsubmitted or self.held_characters >= _HELD_CHARACTERS:
            return 0
        if not self.answered:
            room = 0 if self.in_flight else min(PILOT_SIZE, self.capacity)
        else:
            # Packs are held to the rows that the route would have in flight without them.
            most = min(self.capacity, max(self.capacity, DEFAULT_CONCURRENCY["server"]) // rows)
            window = min(most, max(_FIRST_WINDOW, 4 * self.answered))
            chunk = min(self.chunk_size, CHUNK_SIZE // rows)
            chunk = min(chunk, max(1, _CHUNK_ANSWER_CHARACTERS // max(1, self.answer_length)))
            if 2 * (room := min(chunk, window - self.in_flight)) < min(chunk, window):
                return 0
        size, overhead = 0, len(json.dumps(self.context.output_for(rows > 1))) + 80
        for count, length in enumerate(islice(lengths, room)):
            if (size := size + length + overhead) > CHUNK_CHARACTERS:
                return max(1, count)
        return room

    def deliver(self, attempt: Attempt) -> Delivery:
        return _Chunk(self, attempt)

    async def cost(self, batch: Batch, billed: list[Outcome], runs: list[Run]) -> float | None:
        """What a batch cost, with the fee for its records. None if Cargo does not say."""
        total, fee = batch.credits_used_count or 0.0, RECORD_FEE * min(len(billed), batch.runs_count)
        if total and self._fee_is_extra is None and not self._runs_hide_costs:
            is_extra = await batch_results.total_leaves_out_fee(self.context.client, batch, runs)
            if batch.status == "success":  # The runs of any other may not show all that they cost.
                self._fee_is_extra = is_extra
                self._runs_hide_costs = is_extra is None and not batch.failed_runs_count
        else:
            is_extra = self._fee_is_extra
        if total and is_extra is not None:
            return total + fee * is_extra
        nothing_ran = all(outcome.status == "error" for outcome in billed)
        if total <= fee * 1.001 and (nothing_ran or await self.context.uses_own_key()):
            return fee
        return total + fee if total else None


class _Chunk(Delivery):
    def __init__(self, route: ServerRoute, attempt: Attempt) -> None:
        self._route, self._attempt, self._context = route, attempt, route.context
        self._client, self._request = route.context.client, route.context.request
        self._batch: Batch | None = None
        self._runs: list[Run] = []
        """The batch's first few."""
        self._is_unsubmitted, self._has_turn = attempt.phase is not Phase.SENT, False
        self._is_reading, self._characters = False, sum(map(len, attempt.prompts))
        route.held_characters += self._characters
        route.in_flight += attempt.size
        route.unsubmitted += self._is_unsubmitted

    async def prepare(self) -> None:
        await self._take_turn()

    async def send(self, guard: Guard) -> Landed | InDoubt | NotTaken | TooLarge | Finished:
        attempt, run = self._attempt, self._context.identity
        output = self._context.output_for(bool(attempt.packs))
        if attempt.size > self._route.chunk_size:
            return TooLarge()
        extra = {
            batch_results.NONCE_COLUMN: batch_results.nonce_of(attempt),
            **({"output": output} if output else {}),
        }
        action = {"kind": "agent", "agentUuid": run.agent, "releaseUuid": run.release}
        records = [{"prompt": prompt, **extra} for prompt in attempt.texts()]
        try:
            return Landed((await self._client.submit_batch(action, records, guard)).uuid)
        except OutcomeUnknownError:
            return InDoubt()
        except OutOfCreditsError:
            return NotTaken(OUT_OF_CREDITS)
        except (APIError, UnavailableError) as error:
            if isinstance(error, APIError) and _may_be_one_record_or_the_size(error):
                return self._refused(error)
            return NotTaken(error)

    async def look_up(self) -> Landed | NotLanded | Finished:
        await self._take_turn()
        settle, search = self._request.settle, Search(self._client, self._attempt)
        began = min(self._attempt.silent_for, settle)
        async for waited in Polling(settle + self._request.record_timeout, search_pause, waited=began):
            verdict, batch = await search.look()
            if batch:
                return Landed(batch.uuid)
            if waited >= settle and verdict == "not ours":
                return NotLanded()
            if waited >= settle and verdict == "cannot tell":
                break
        return self._unknown("The reply to its batch was lost, and Cargo does not say whether it ran.")

    async def collect(self) -> Finished:
        self._end_turn()
        try:
            _, (batch, timed_out) = await asyncio.gather(self._leave_note(), self._follow())
        except NotFoundError:
            return self._unknown("Its batch is gone from Cargo, so its answer cannot be read.")
        self._batch, sender, keys = batch, self._attempt.sender, self._attempt.message_keys
        self._is_reading = await self._route.reading.acquire()
        rows, strangers = await batch_results.read_runs(
            self._client, batch, self._attempt.message_keyer(), set(keys), self._request.settle
        )
        # A record with no run was never begun only if every run that there is has been accounted for.
        absent = _STRANGE_PROMPT if strangers else None
        if not absent and (batch.status == "success" or len(rows) < batch.runs_count):
            absent = f"Batch {batch.uuid} returned no result for it."
        outcomes = [self._outcome(rows.get(key), batch, absent, timed_out) for key in keys]
        if lengths := [len(outcome.text) for outcome in outcomes if outcome.text]:
            self._route.answer_length = sum(lengths) // len(lengths)
        stop = Stop("error", _STRANGE_PROMPT) if strangers else None
        runs = self._runs = await batch_results.first_runs(
            self._client, batch, _PRICED_RUNS if self._request.is_capped else PILOT_SIZE
        )
        try:
            if sender.release:
                check_release(batch_results.answering_release(runs), sender.release)
        except ProtocolError as wrong:
            stop, spoilt = Stop("error", str(wrong)), {"status": "error", "error": str(wrong)}
            outcomes = [o._replace(**spoilt) if o.status == "answered" else o for o in outcomes]  # type: ignore[arg-type]
        if any(outcome.status == "not_sent" for outcome in outcomes):
            stop = stop or OUT_OF_CREDITS
        dearest = max(map(batch_results.cost_of, runs), default=0.0) + RECORD_FEE
        return Finished(await self._priced(outcomes, batch, dearest), stop)

    async def review(self, finished: Finished) -> Finding | None:
        """Judge the pilot: the rest is sent only if an answer parses, and a lost batch could be found."""
        route, policy, attempt = self._route, self._context.policy, self._attempt
        answered = [outcome for outcome in finished.outcomes if outcome.status == "answered"]
        if attempt.packs:
            answered = list({outcome.pack: outcome for outcome in answered}.values())
        texts = [outcome.text or "" for outcome in answered]
        if route.answered:
            route.answered += len(texts)
            return None
        if self._batch and (problem := await self._why_not_findable(self._batch)):
            return Finding(Stop("error", problem))
        if not attempt.packs:  # The rows of a pack that fails are tried alone in the end.
            route.tried += sum(not policy.is_retry(attempt.earlier.get(key)) for key in attempt.keys)
        route.answered = sum(policy.judge(text)[1] is None for text in texts)
        if not route.answered and route.tried >= PILOT_SIZE and route.in_flight == attempt.size:
            message = f"None of the pilot's {route.tried} records got a usable answer, so no more were sent."
            return Finding(Stop("failures", message))
        return None

    async def discard(self) -> None:
        return

    def close(self) -> None:
        self._end_turn()
        self._route.in_flight -= self._attempt.size
        self._route.held_characters -= self._characters
        if self._is_reading:
            self._route.reading.release()

    async def _take_turn(self) -> None:
        if not self._has_turn:
            await self._route.submitting.acquire()
            self._has_turn = True

    def _end_turn(self) -> None:
        if self._has_turn:
            self._route.submitting.release()
        self._route.unsubmitted -= self._is_unsubmitted
        self._has_turn = self._is_unsubmitted = False

    def _refused(self, error: APIError) -> TooLarge | Finished:
        """One bad record refuses a whole chunk, as does a size past Cargo's unpublished limit."""
        route, size = self._route, self._attempt.size
        if error.status == 413 or error.reason is None:
            route.chunk_size = max(_SMALLEST_LEARNT_CHUNK, min(route.chunk_size, size // 2))
        if len(self._attempt.keys) > 1:
            return TooLarge()
        return Finished([Outcome("refused", error=str(error), cost=0.0)])

    def _unknown(self, error: str) -> Finished:
        return Finished([Outcome("unknown", error=error)] * self._attempt.size)

    async def _why_not_findable(self, batch: Batch) -> str | None:
        is_listed, record = await both(
            Search(self._client, self._attempt).would_find(batch, self._request.settle),
            batch_results.first_input(self._client, batch, self._runs),
        )
        if not is_listed:
            return _NOT_LISTED
        self._route.runs_show_nonce = bool(batch_results.attempt_in(record))
        record = (
            record if self._route.runs_show_nonce else await batch_results.sample_record(self._client, batch)
        )
        return _NO_NONCE if record and not batch_results.attempt_in(record) else None

    async def _leave_note(self) -> None:
        """Name the batch in a chat, unless its runs show a worker without the journal whose it is."""
        attempt, run = self._attempt, self._context.identity
        if attempt.sender is run and not self._route.runs_show_nonce:
            name = self._context.names.batch(
                run.id, BatchName(attempt.id, str(attempt.remote), batch_results.contents_of(attempt))
            )
            with contextlib.suppress(APIError, UnavailableError):  # That worker then waits for it to end.
                await self._client.create_chat(
                    name, agent_uuid=run.agent, release_uuid=run.release, repeatable=True
                )

    async def _follow(self) -> tuple[Batch, bool]:
        """The batch once it has ended, and whether it was cancelled for taking too long.

        Cargo shows no record's own clock, so the timeout is for the batch to finish one more.
        """
        uuid, timeout = self._attempt.remote, self._request.record_timeout
        assert uuid
        progress, progressed_at = None, 0.0
        async for waited in Polling(pause=lambda waited: min(timeout, batch_pause(waited))):
            if (batch := await self._context.read(self._client.get_batch, uuid)).is_final:
                return batch, False
            if (counts := (batch.executed_runs_count, batch.failed_runs_count)) != progress:
                progress, progressed_at = counts, waited
            if self._attempt.cancelled or waited - progressed_at >= timeout:
                break
        await self._client.cancel_batch(uuid)
        async for _ in Polling(_CANCEL_GRACE, batch_pause):
            if (batch := await self._context.read(self._client.get_batch, uuid)).is_final:
                return batch, not self._attempt.cancelled
        raise UnavailableError(f"Batch {uuid} goes on although it was cancelled.")

    def _outcome(self, row: RunRow | None, batch: Batch, absent: str | None, timed_out: bool) -> Outcome:
        if row is None and absent:
            return Outcome("unknown", error=absent)
        error = (row.error if row else batch.error_message) or ""
        if error and means_out_of_credits(error := scrub(error)):
            return Outcome("not_sent", error=error)
        if (row.status if row else batch.status) == "cancelled":
            if timed_out:
                return Outcome("cancelled", error=self._context.timeout_error)
            lasted = ((batch.finished_at or batch.created_at) - batch.created_at).total_seconds()
            with_its_run = self._context.was_cancelled_with_its_run(self._attempt, lasted)
            return Outcome("interrupted" if with_its_run else "cancelled", error="Its batch was cancelled.")
        if row is None:
            return Outcome("refused", error=error or f"Its batch ended as {batch.status!r} before it.")
        if row.status != "success":
            return Outcome("error", error=error or f"Its run ended with the status {row.status!r}.")
        if row.answer in (None, ""):
            return Outcome("error", error=NO_ANSWER)
        schema = self._context.schema
        is_json_string = (
            schema is not None and schema.json.get("type") == "string" and not self._attempt.packs
        )
        return Outcome("answered", batch_results.answer_text(row.answer, is_json_string))

    async def _priced(self, outcomes: list[Outcome], batch: Batch, dearest: float) -> list[Outcome]:
        """The outcomes, with the batch's total shared among those that were billed."""
        billed = [outcome for outcome in outcomes if outcome.is_billed]
        total = await self._route.cost(batch, billed, self._runs)
        share = None if total is None else total / len(billed or outcomes)
        return [Outcome(*o[:3], share if o.is_billed or not billed else 0.0, dearest) for o in outcomes]


def _may_be_one_record_or_the_size(error: APIError) -> bool:
    return error.status == 413 or (
        error.status in (400, 422) and error.reason in (None, "invalidData", "dataError")
    )
