"""The chat route: one named chat and one message for each record, or for each pack."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any, Literal

from cargo_prefect.api.chats import Chat
from cargo_prefect.api.connections import Guard
from cargo_prefect.api.errors import (
    APIError,
    NotFoundError,
    OutOfCreditsError,
    ProtocolError,
    UnavailableError,
)
from cargo_prefect.api.messages import Message
from cargo_prefect.api.polling import Polling, message_pause, search_pause
from cargo_prefect.batch.answers import Stored
from cargo_prefect.batch.attempt import Attempt, Outcome
from cargo_prefect.batch.keys import prefix_of
from cargo_prefect.batch.names import PackName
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
from cargo_prefect.batch.routes.completion_poller import CompletionPoller
from cargo_prefect.batch.routes.read_back import find_defect
from cargo_prefect.batch.scheduler import Stop
from cargo_prefect.chat.post import (
    Exchange,
    discard_chat,
    look_up,
    opening_exchange,
    post,
)
from cargo_prefect.chat.release_check import check_release
from cargo_prefect.chat.wait import credits_of, failure_of, ran_out_of_credits

# Records whose sends are in doubt do not hold up the rest, until there are this many.
_MAX_IN_DOUBT = 256
_CANCEL_GRACE = 30.0
_GONE = Finished([Outcome("unknown", error="Its chat is gone from Cargo, so its answer cannot be read.")])


class ChatRoute(Route):
    """Keeps `capacity` messages open, with a few more chats ready for their turn."""

    def __init__(self, context: RouteContext) -> None:
        self.context = context
        self.capacity = context.request.concurrency_on("chat")
        context.client.allow_requests(self.capacity)
        self.slots = asyncio.Semaphore(self.capacity)
        self.poller = CompletionPoller(context.client, context.identity.agent)
        self.active = self.in_doubt = 0
        self.read_back: Literal["due", "under way", "done"] = "due"

    def room(self, lengths: Iterator[int], rows: int) -> int:
        if self.read_back == "under way":
            return 0
        # These get their chats ahead of their turn, so that a free slot is used at once.
        ahead = max(2, self.capacity if self.poller.answers_are_instant else self.capacity // 4)
        room = self.capacity + ahead + min(self.in_doubt, _MAX_IN_DOUBT) - self.active
        return room if room >= max(1, self.capacity // 8) else 0  # Fewer, larger claims.

    def deliver(self, attempt: Attempt) -> Delivery:
        return _Message(self, attempt)


class _Message(Delivery):
    def __init__(self, route: ChatRoute, attempt: Attempt) -> None:
        self._route, self._attempt, self._context = route, attempt, route.context
        self._client, self._request = route.context.client, route.context.request
        self._chat: Chat | None = None
        """Only if this run opened it."""
        self._reply: Message | None = None
        self._has_slot = False
        route.active += 1

    async def prepare(self) -> str:
        run, names, attempt = self._context.identity, self._context.names, self._attempt
        if attempt.packs:
            name = names.pack(
                run.id, PackName(attempt.message_keys[0], prefix_of(attempt.keys[0]), run.salt or "")
            )
        else:
            name = names.record(run.id, attempt.keys[0])
        self._chat = await self._client.create_chat(
            name, agent_uuid=run.agent, release_uuid=run.release, repeatable=True
        )
        await self._take_slot()
        return self._chat.uuid

    async def send(self, guard: Guard) -> Landed | InDoubt | NotTaken | TooLarge | Finished:
        output = self._context.output_for(bool(self._attempt.packs))
        settings = self._context.overrides | ({"output": output} if output else {})
        sent = await post(self._client, self._chat_uuid, self._attempt.texts()[0], settings, guard=guard)
        if isinstance(sent, Exchange):
            return self._landed(sent)
        if sent.kind == "unknown":
            return InDoubt()
        if sent.kind == "not taken":
            return NotTaken(OUT_OF_CREDITS if isinstance(sent.error, OutOfCreditsError) else sent.error)
        with contextlib.suppress(APIError):  # A refusal is only assumed to be free.
            if await self._client.has_messages(self._chat_uuid):
                return Landed(None)
        if len(self._attempt.keys) > 1:
            return TooLarge()
        return Finished([Outcome("refused", error=str(sent.error), cost=0.0)])

    async def look_up(self) -> Landed | NotLanded | Finished:
        self._give_slot()
        self._route.in_doubt += 1
        try:
            settle, waited = self._request.settle, self._attempt.silent_for
            found = await look_up(self._read_chat, settle, search_pause, waited=waited)
            return self._landed(found) if found else NotLanded()
        except NotFoundError:
            return NotLanded() if self._attempt.may_be_released_elsewhere else _GONE
        finally:
            self._route.in_doubt -= 1

    async def collect(self) -> Finished:
        try:
            if (reply := self._reply or await self._find_reply()) is None:
                return Finished([Outcome("unknown", error="Cargo took the message but began no reply.")])
            is_direct = self._has_slot and self._chat is not None
            if not reply.is_final:
                if self._attempt.cancelled:  # It landed after its run had cancelled the rest.
                    await self._client.cancel_messages([reply.uuid])
                await self._take_slot()
                reply = await self._follow(reply, self._chat if is_direct else None)
            if timed_out := not reply.is_final:
                reply = await self._cancel(reply)
            finished = await self._read(reply, timed_out)
        except NotFoundError:
            return _GONE
        # The whole job may have been cancelled. The next send then waits until `close`, when that is known.
        if reply.status != "cancelled":
            self._give_slot()
        return finished

    async def review(self, finished: Finished) -> Finding | None:
        """Hold back new records while the run's first answer is read back as another worker would."""
        is_answered = any(outcome.status == "answered" for outcome in finished.outcomes)
        if not (self._chat and is_answered and self._route.read_back == "due"):
            return None
        self._route.read_back = "under way"
        try:
            defect = await find_defect(self._client, self._chat, self._request.settle)
        except APIError, UnavailableError:  # That says nothing either way.
            return None
        finally:
            self._route.read_back = "done"
        if defect is None:
            return Finding(None, hides_chats=False)
        who = "a worker that lacks this journal" if defect.only_from_others else "a run that loses a reply"
        message = f"{defect.description}, so {who} could pay twice. Run `cargo-prefect doctor --spend`."
        return Finding(Stop("error", message), defect.only_from_others or None)

    async def discard(self) -> None:
        await discard_chat(self._client, self._chat_uuid)

    def close(self) -> None:
        self._give_slot()
        self._route.active -= 1

    @property
    def _chat_uuid(self) -> str:
        assert self._attempt.chat
        return self._attempt.chat

    async def _take_slot(self) -> None:
        if not self._has_slot:
            await self._route.slots.acquire()
            self._has_slot = True

    def _give_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._route.slots.release()

    def _landed(self, exchange: Exchange) -> Landed:
        self._reply = exchange.reply
        return Landed(self._reply.uuid if self._reply else None)

    async def _read_chat(self) -> Exchange | None:
        return opening_exchange(await self._context.read(self._client.list_messages, self._chat_uuid))

    async def _find_reply(self) -> Message | None:
        if self._attempt.remote:
            return await self._context.read(self._client.get_message, self._attempt.remote)
        async for _ in Polling(max(self._request.record_timeout, self._request.settle), search_pause):
            if (found := await self._read_chat()) and found.reply:
                return found.reply
        return None

    async def _follow(self, reply: Message, chat: Chat | None) -> Message:
        """The reply once it has finished, or as it is at the record timeout.

        The poller watches `chat`, if that is given, and says when the reply is worth fetching.
        """
        timeout, poller = self._request.record_timeout, self._route.poller
        if chat is None:
            age = max(0.0, self._client.now() - reply.created_at.timestamp())
            async for _ in Polling(timeout, message_pause, waited=age):
                if (reply := await self._context.read(self._client.get_message, reply.uuid)).is_final:
                    break
            return reply
        sent_at, age, fetched = time.monotonic(), 0.0, False
        while not reply.is_final and not (fetched and age >= timeout):
            await poller.wait(chat.uuid, chat.created_at, age, fetched, timeout - age)
            age = time.monotonic() - sent_at
            reply, fetched = await self._context.read(self._client.get_message, reply.uuid), True
        if reply.is_final:
            poller.learn(_duration(reply) if reply.finished_at else age)
        return reply

    async def _cancel(self, reply: Message) -> Message:
        """Cancel a reply. The answer can still win the race, and is then kept."""
        await self._client.cancel_messages([reply.uuid])
        async for _ in Polling(min(_CANCEL_GRACE, self._request.settle)):
            if (reply := await self._context.read(self._client.get_message, reply.uuid)).is_final:
                break
        return reply

    async def _read(self, reply: Message, timed_out: bool) -> Finished:
        attempt, error, stop = self._attempt, failure_of(reply), None
        status: Stored = "answered" if error is None else "error"
        if not reply.is_final:
            status, error = "unknown", f"Still {reply.status!r} after the record timeout and a cancellation."
        elif timed_out and reply.status == "cancelled":
            status, error = "cancelled", self._context.timeout_error
        elif reply.status == "cancelled":
            with_its_run = self._context.was_cancelled_with_its_run(attempt, _duration(reply))
            status = "interrupted" if with_its_run else "cancelled"
        elif ran_out_of_credits(reply):
            return Finished(
                [Outcome("not_sent", error=error, cost=reply.model_credits or 0.0)], OUT_OF_CREDITS
            )
        elif attempt.sender.release:
            try:
                check_release(reply.release_uuid, attempt.sender.release)
            except ProtocolError as wrong:
                status, error, stop = "error", str(wrong), Stop("error", str(wrong))
        cost = await credits_of(self._client, reply, only_reply=True) if reply.is_final else None
        details = _details(reply)
        if self._context.overrides and reply.finished_at:
            details["seconds"] = _duration(reply)
        return Finished([Outcome(status, reply.text or None, error, cost, details=details)], stop)


def _details(reply: Message) -> dict[str, Any]:
    tokens, score = (reply.usage or {}).get("tokensUsedCount"), (reply.evaluation or {}).get("score")
    found = {"sources": reply.sources or None, "tokens": tokens, "score": score}
    return {name: value for name, value in found.items() if value is not None}


def _duration(reply: Message) -> float:
    return ((reply.finished_at or reply.created_at) - reply.created_at).total_seconds()
