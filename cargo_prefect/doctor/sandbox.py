"""The throwaway agent and all that the checks make with it. Every write goes through here, to be undone."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from cargo_prefect.api.base import JSON, PAGE_SIZE, payload
from cargo_prefect.api.batches import Batch
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.drafts import publish, read_draft, settings_of
from cargo_prefect.api.errors import CargoError
from cargo_prefect.api.messages import Message
from cargo_prefect.api.models import LanguageModel
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.polling import (
    Polling,
    poll_until,
)
from cargo_prefect.api.releases import Release
from cargo_prefect.batch.options import JournalLocation
from cargo_prefect.chat.post import (
    Exchange,
    FailedPost,
    later_exchange,
    look_up,
    post,
)
from cargo_prefect.doctor.verdicts import NotTried


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    spend: bool = False
    model: str | None = None
    journal: JournalLocation = None
    heartbeat_interval: float = 60.0
    timeout: float = 180.0
    """Seconds allowed for an answer, a batch or an index."""
    settle: float = SETTLE
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep


class Sandbox:
    model: LanguageModel
    release: Release

    def __init__(self, client: CargoClient, options: DoctorOptions) -> None:
        self.client, self.options = client, options
        self.name = f"cargo-prefect-doctor-{uuid.uuid4().hex[:8]}"
        self.agent_uuid = ""
        self.opening_balance: float | None = None
        self.chats: set[str] = set()
        self.open_messages: set[str] = set()
        self.batches: set[str] = set()
        self.attempted: set[str] = set()
        """The kinds of thing that were asked for. A request whose reply was lost may have made one."""
        self.writes: list[asyncio.Task[Any]] = []
        self.costs: dict[str, float] = {}
        self._questions: set[str] = set()
        self._results: dict[object, Any] = {}

    async def write[T](self, kind: str, request: Coroutine[Any, Any, T]) -> T:
        """An interruption lets the request finish, or what it makes could appear after the clean-up."""
        self.attempted.add(kind)
        self.writes.append(task := asyncio.create_task(request))
        return await asyncio.shield(task)

    async def once[T](self, experiment: Callable[[Sandbox], Awaitable[T]]) -> T:
        """The result of an experiment that several checks read. It is paid for once, even if it fails."""
        if experiment not in self._results:
            self._results[experiment] = NotTried("It shares an experiment that broke off above.")
            try:
                self._results[experiment] = await experiment(self)
            except NotTried as why:
                self._results[experiment] = why
        result: T = self._results[experiment]
        if isinstance(result, NotTried):
            raise result
        return result

    async def until[T](self, look: Callable[[], Awaitable[T | None]], limit: float) -> T | None:
        """Repeat `look` until it finds something, or for `limit` seconds."""
        polling = Polling(limit, lambda waited: min(5.0, max(0.25, waited / 3)), sleep=self.options.sleep)
        return await poll_until(look, polling)

    async def balance(self) -> float | None:
        with contextlib.suppress(CargoError):
            return await self.client.get_balance()
        return None

    async def deploy(self, *, omit: str = "", **changes: Any) -> Release:
        """A release on the chosen model with no tool unless `changes` give it one."""
        blank = settings_of(await read_draft(self.client, self.agent_uuid)) | settings_of({})
        settings = blank | payload(
            system_prompt="You are part of a connection test. Do exactly as asked, and add nothing.",
            language_model_slug=self.model.slug,
            integration_slug=self.model.integration_slug,
            connector_uuid=self.model.connector_uuid,
            with_reasoning=False,
            **changes,
        )
        settings.pop(omit, None)
        live = {"uuid": self.release.uuid} if self.is_ready else None
        deploy = publish(
            self.client,
            self.agent_uuid,
            settings,
            replacing=live,
            description=None,
            settle=self.options.settle,
        )
        self.release = await self.write("release", deploy)
        return self.release

    @property
    def is_ready(self) -> bool:
        return hasattr(self, "release")

    async def open_chat(self, label: str | None, *, length: int = 0) -> Chat:
        """A chat on the live release, or with no agent if it has no `label`."""
        name = f"{self.name} {label}".ljust(length, "x") if label else self.name
        target = payload(agent_uuid=self.agent_uuid, release_uuid=self.release.uuid) if label else {}

        async def create() -> Chat:
            # Not `create_chat`, which raises at a charge and so would hide every other answer.
            body = {"name": name, "trigger": {"type": "draft"}, **target}
            chat = Chat.parse(
                (await self.client.request("POST", "ai/chats", body=body, expect="chat"))["chat"]
            )
            self.chats.add(chat.uuid)
            return chat

        return await self.write("chat", create())

    async def delete_chat(self, chat: str) -> None:
        with contextlib.suppress(CargoError):
            found = await self.client.get_chat(chat)
            self.record_cost(chat, found.credits_used_count)
            # A heartbeat's reply, or one that was queued, is known only to its chat.
            if found.last_message and not found.last_message.is_final:
                await self.client.cancel_messages([found.last_message.uuid])
        await self.client.delete_chat(chat)
        self.chats.discard(chat)

    async def page(self, **filters: Any) -> list[Chat]:
        """One page of chats as Cargo gives it, without the client's own filtering."""
        query = payload(**{"limit": PAGE_SIZE, **filters})
        reply = await self.client.request("GET", "ai/chats/list", query=query, expect="chats")
        return [Chat.parse(item) for item in reply["chats"]]

    async def listed(self, chat: Chat, **filters: Any) -> Chat | None:
        page = await self.page(**{"name": chat.name, "agent_uuid": chat.agent_uuid, **filters})
        return next((each for each in page if each.uuid == chat.uuid), None)

    async def send(self, chat: Chat, text: str, **settings: Any) -> Exchange:
        """Post a message, and look it up if the reply is lost. It is never posted again."""

        def note(exchange: Exchange) -> Exchange:
            self._questions.add(exchange.question.uuid)
            self.open_messages.update([exchange.reply.uuid] if exchange.reply else [])
            return exchange

        async def post_and_note() -> Exchange | FailedPost:
            sent = await post(self.client, chat.uuid, text, settings)
            return note(sent) if isinstance(sent, Exchange) else sent

        async def read() -> Exchange | None:
            messages = await self.client.list_messages(chat.uuid)
            return later_exchange(messages, text, lambda question: question.uuid not in self._questions)

        if isinstance(sent := await self.write("message", post_and_note()), Exchange):
            return sent
        # Outside `write`, so that an interruption does not wait for it.
        if sent.kind == "unknown" and (found := await look_up(read, self.options.settle)):
            return note(found)
        raise sent.error

    async def finished(self, reply: Message, limit: float) -> Message | None:
        async def look() -> Message | None:
            message = await self.client.get_message(reply.uuid)
            return message if message.is_final else None

        if message := await self.until(look, limit):
            self.open_messages.discard(message.uuid)
            self.record_cost(message.chat_uuid, message.model_credits)
        return message

    async def ask(self, chat: Chat, text: str, **settings: Any) -> tuple[Message, Message]:
        question, reply = await self.send(chat, text, **settings)
        if not (reply and (reply := await self.finished(reply, self.options.timeout))):
            raise CargoError(f"No answer came within {self.options.timeout:g} s.")
        return question, reply

    async def run_batch(self, records: list[JSON]) -> Batch:
        async def start() -> Batch:
            action = {"kind": "agent", "agentUuid": self.agent_uuid, "releaseUuid": self.release.uuid}
            batch = await self.client.start_batch(action, records)
            self.batches.add(batch.uuid)
            return batch

        async def look() -> Batch | None:
            batch = await self.client.get_batch(started.uuid)
            return batch if batch.is_final else None

        started = await self.write("batch", start())
        if not (ended := await self.until(look, self.options.timeout)):
            raise CargoError(f"The batch did not end within {self.options.timeout:g} s.")
        return ended

    def record_cost(self, uuid: str, credits: float | None) -> None:
        self.costs[uuid] = max(self.costs.get(uuid, 0.0), credits or 0.0)
