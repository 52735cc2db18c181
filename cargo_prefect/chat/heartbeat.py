"""Keeping one chat alive on Cargo's heartbeat, and reading each of its replies.

Cargo itself is the list of a monitor's chats: they all have one name from the moment they exist, so none
can be forgotten while it spends. A free chat with no agent marks a monitor as stopped. Only the cursors
are kept elsewhere, and a reply is handed over before its cursor moves or its chat is deleted.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from cargo_prefect.api.agents import Agent, AgentRef
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import (
    APIError,
    CargoError,
    InputError,
    NotFoundError,
    OutcomeUnknownError,
    UnavailableError,
)
from cargo_prefect.api.messages import Message
from cargo_prefect.api.once import SETTLE
from cargo_prefect.chat.replies import replies_after
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.send import MAX_SEND_ATTEMPTS
from cargo_prefect.chat.wait import DEFAULT_TIMEOUT, Reply, poll_pause

Action = Literal["watch", "stop", "start"]
Ending = Literal["exhausted", "stalled", "outdated", "duplicate", "stopped"]

# How late a beat may be.
_LEEWAY = 120.0


class HeartbeatResult(BaseModel):
    """What one look at a monitor found and did."""

    replies: list[Reply] = []
    """Those that no earlier run collected, oldest first. Failed ones have an `error`."""
    chat_uuid: str | None = None
    """The live chat. None while the monitor is stopped."""
    started: bool = False
    ended: dict[str, Ending] = {}
    """The chats that were deleted, and why."""

    def summary(self) -> str:
        state = "Stopped" if self.chat_uuid is None else "Started a chat" if self.started else "Running"
        ended = "".join(f" Deleted a chat: {why}." for why in self.ended.values())
        return f"New replies: {len(self.replies):,}. {state}.{ended}"


def check_monitor_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name)):
        raise InputError("A monitor's `name` is up to 60 lowercase letters, digits, dashes and underscores.")


def ending_of(chat: Chat, agent: Agent, messages: list[Message], now: float) -> Ending | None:
    """Why a chat that has messages should make way for a new one, if it should."""
    release, last = agent.live_release(), messages[-1]
    if chat.release_uuid != release.uuid or not release.heartbeat:
        return "outdated"
    interval, most = 60 * release.heartbeat["intervalMinutes"], release.heartbeat["maxMessages"]
    silence = now - (last.finished_at or last.created_at).timestamp()
    if last.type == "user" or not last.is_final:
        return "stalled" if silence > max(2 * interval, DEFAULT_TIMEOUT) else None
    if sum(message.type == "assistant" for message in messages) >= most:
        return "exhausted"
    # Whether questions count towards the limit is not known, so a missed beat has to confirm it.
    if len(messages) >= most and silence > interval + _LEEWAY:
        return "exhausted"
    return "stalled" if silence > 2 * interval + _LEEWAY else None


@dataclass
class Monitor:
    """One look at a monitor. Only one may be under way at a time; the caller sees to that."""

    client: CargoClient
    name: str
    cursors: dict[str, str]
    """By chat."""
    save: Callable[[dict[str, str]], Awaitable[None]]
    hand_over: Callable[[Chat, list[Reply], list[Reply]], Awaitable[None]]
    """Takes a chat, its new replies and all its replies. After a crash it may get the same ones again."""
    settle: float = SETTLE
    result: HeartbeatResult = field(default_factory=HeartbeatResult)

    @property
    def _title(self) -> str:
        return f"cargo-prefect heartbeat {self.name}"

    async def tend(self, agent: AgentRef, prompt: str, action: Action = "watch") -> HeartbeatResult:
        found = None if await self._is_stopped(action) else await self.client.get_agent(agent)
        chats = await self.client.list_chats(name=self._title)
        listed = {chat.uuid for chat in chats}
        self.cursors = {uuid: cursor for uuid, cursor in self.cursors.items() if uuid in listed}
        for chat in chats:
            with contextlib.suppress(NotFoundError):  # Someone has just deleted it.
                await self._visit(chat, found)
        if found and not self.result.chat_uuid:
            await self._start(found, prompt)
        return self.result

    async def _is_stopped(self, action: Action) -> bool:
        title = f"{self._title} is stopped"
        marks = await self.client.list_chats(name=title)
        if action == "stop" and not marks:
            marks = [await self.client.create_chat(title, repeatable=True)]
        while action == "start" and marks:
            await self.client.delete_chat(marks.pop().uuid)
        return bool(marks)

    async def _visit(self, chat: Chat, agent: Agent | None) -> None:
        messages = await self.client.list_messages(chat.uuid)
        if not messages and agent and not self.result.chat_uuid:
            # Its run died, and the first message may still be on its way.
            age = self.client.now() - chat.created_at.timestamp()
            messages = await self._poll(chat, bool, self.settle - age)
        ending: Ending | None
        if not messages:
            return await self.client.delete_chat(chat.uuid)
        if agent is None or self.result.chat_uuid:
            ending = "duplicate" if agent else "stopped"
        else:
            ending = ending_of(chat, agent, messages, self.client.now())
        if ending:
            await self._end(chat, ending)
        else:
            await self._collect(chat, messages)
            self.result.chat_uuid = chat.uuid

    async def _end(self, chat: Chat, why: Ending) -> None:
        """A reply that is being written is paid for, so it gets `settle` seconds to finish."""
        patience = 0 if why == "stalled" else self.settle
        messages = await self._poll(chat, lambda listed: all(each.is_final for each in listed), patience)
        await self.client.cancel_messages([message.uuid for message in messages if not message.is_final])
        # Until a look finds nothing new, since a beat can come while replies are being handed over.
        while await self._collect(
            chat, [m for m in await self.client.list_messages(chat.uuid) if m.is_final]
        ):
            pass
        await self.client.delete_chat(chat.uuid)
        self.result.ended[chat.uuid] = why

    async def _collect(self, chat: Chat, messages: list[Message]) -> bool:
        cursor = self.cursors.get(chat.uuid)
        if not replies_after(messages, cursor, None).replies:
            return False
        schema = None
        if chat.release_uuid:
            with contextlib.suppress(NotFoundError):
                schema = OutputSchema.of_output((await self.client.get_release(chat.release_uuid)).output)
        new = replies_after(messages, cursor, schema)
        await self.hand_over(chat, new.replies, replies_after(messages, None, schema).replies)
        self.cursors[chat.uuid] = str(new.cursor)
        await self.save(self.cursors)
        self.result.replies += new.replies
        return True

    async def _start(self, agent: Agent, prompt: str) -> None:
        release = agent.live_release()
        if not release.heartbeat:
            raise InputError(f"Agent {agent.name!r} has no heartbeat. Give its spec one, and apply it.")
        for _ in range(MAX_SEND_ATTEMPTS):
            chat = await self.client.create_chat(
                self._title, agent_uuid=agent.uuid, release_uuid=release.uuid, repeatable=True
            )
            try:
                await self.client.post_message(chat.uuid, prompt)
            except OutcomeUnknownError:
                if not await self._poll(chat, bool, self.settle):
                    await self.client.delete_chat(chat.uuid)  # Shuts out a request that lands later still.
                    continue
            except (APIError, UnavailableError):
                with contextlib.suppress(CargoError):
                    await self.client.delete_chat(chat.uuid)
                raise
            self.result.chat_uuid, self.result.started = chat.uuid, True
            return
        raise UnavailableError(f"Cargo did not accept the first message of monitor {self.name!r}.")

    async def _poll(
        self, chat: Chat, enough: Callable[[list[Message]], bool], seconds: float
    ) -> list[Message]:
        started = time.monotonic()
        while True:
            age = time.monotonic() - started
            if enough(messages := await self.client.list_messages(chat.uuid)) or age >= seconds:
                return messages
            await asyncio.sleep(min(poll_pause(age), seconds - age))
