"""Keeping one chat alive on Cargo's heartbeat, and reading each of its replies.

Cargo itself is the list of a monitor's chats: they all have one name from the moment they exist, so none
can be forgotten while it spends. A free chat with no agent marks a monitor as stopped. Only the cursors
are kept elsewhere, and a reply is handed over, or backed up, before its cursor moves or its chat is deleted.

That rests on assumptions about Cargo. A look that finds one to be false ends the monitor's chats and marks
it as halted, since going on would open one more spending chat at each look.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from pydantic import BaseModel

from cargo_prefect.api.agents import Agent, AgentRef
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import (
    CargoError,
    InputError,
    NotFoundError,
    ProtocolError,
    UnavailableError,
)
from cargo_prefect.api.messages import Message
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.polling import Polling, poll_until
from cargo_prefect.chat.heartbeat_backup import ChatBackup, read_backups
from cargo_prefect.chat.outgoing import first_exchange
from cargo_prefect.chat.post import (
    MAX_SENDS,
    FailedPost,
    discard_chat,
    post_and_look_up,
)
from cargo_prefect.chat.replies import replies_after
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.wait import DEFAULT_TIMEOUT, Reply

MonitorAction = Literal["watch", "stop", "start"]
Ending = Literal["exhausted", "stalled", "outdated", "duplicate", "stopped"]

# How late a beat may be.
_LEEWAY = 120.0
_PREFIX = "cargo-prefect heartbeat "
_ADVICE = "Run `cargo-prefect doctor --spend` to check your workspace."


class HeartbeatResult(BaseModel):
    """What one look at a monitor found and did.

    Attributes:
        replies: The replies that no earlier run collected, oldest first. Failed ones have an `error`.
        chat_uuid: The live chat, or None while the monitor is stopped.
        started: Whether this look started a new chat.
        ended: The chats that were deleted, and why.
    """

    replies: list[Reply] = []
    chat_uuid: str | None = None
    started: bool = False
    ended: dict[str, Ending] = {}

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


def _beats_after_deletion(chat: Chat, now: float) -> bool:
    if not (chat.deleted_at and chat.last_message and chat.heartbeat):
        return False
    last = chat.last_message.created_at
    is_recent: bool = now - last.timestamp() < 2 * 60 * chat.heartbeat["intervalMinutes"] + _LEEWAY
    return last > chat.deleted_at and is_recent


async def running_monitors(client: CargoClient) -> list[str]:
    """The names of the monitors that have a chat with an agent that has a heartbeat."""
    agents = [
        each
        for each in await client.list_agents()
        if each.deployed_release and each.deployed_release.heartbeat
    ]
    titles = {chat.name or "" for agent in agents for chat in await client.list_chats(agent)}
    return sorted(title.removeprefix(_PREFIX) for title in titles if title.startswith(_PREFIX))


@dataclass
class Monitor:
    """One look at a monitor. Only one may be under way at a time; the caller sees to that."""

    client: CargoClient
    name: str
    cursors: dict[str, str]
    """By chat, from its creation on. A chat that has had no reply collected has an empty one."""
    save: Callable[[dict[str, str]], Awaitable[None]]
    hand_over: Callable[[Chat, list[Reply], list[Reply]], Awaitable[None]]
    """Takes a chat, its new replies and all its replies. After a crash it may get the same ones again."""
    settle: float = SETTLE
    has_run: bool = False
    """Whether the caller has a record of this monitor, which may have no chat at the moment."""
    result: HeartbeatResult = field(default_factory=HeartbeatResult)
    _errors: list[Exception] = field(default_factory=list)
    """Raised at the end of the look, so that none keeps a chat from being ended."""

    @property
    def _title(self) -> str:
        return f"{_PREFIX}{self.name}"

    async def tend(self, agent: AgentRef, prompt: str, action: MonitorAction = "watch") -> HeartbeatResult:
        """Collect new replies, end the chats that must end, and start one unless the monitor is stopped."""
        chats, doubt = await self._find_chats()
        if doubt and action != "stop":
            await self._halt(doubt)
            stopped = True
        else:
            stopped = await self._is_stopped(action, known=bool(chats or doubt or self.has_run))
        found = None if stopped else await self.client.get_agent(agent)
        for chat in chats:
            try:
                await self._visit(chat, found)
            except NotFoundError:  # Someone has just deleted it.
                continue
            except Exception as error:
                if found:
                    raise
                self._errors.append(error)
        if not self._errors:
            await self._collect_backups()
            if found and not self.result.chat_uuid:
                await self._start(found, prompt)
        if self._errors:
            raise self._errors[0]
        return self.result

    async def _find_chats(self) -> tuple[list[Chat], str | None]:
        """The monitor's chats, oldest first, and a reason to halt if they show one."""
        listed = [chat async for chat in self.client.iter_chats({"name": self._title}, with_deleted=True)]
        chats, doubt = [chat for chat in listed if not chat.deleted_at], None
        for uuid in self.cursors.keys() - {chat.uuid for chat in listed}:
            with contextlib.suppress(NotFoundError):
                if not (chat := await self.client.get_chat(uuid)).deleted_at:
                    chats.append(chat)
                    if chat.name != self._title:
                        doubt = f"Chat {uuid} was renamed, so it could not be found by its name."
        if undead := [chat.uuid for chat in listed if _beats_after_deletion(chat, self.client.now())]:
            self._errors.append(  # Its successor is kept, since deleting that would only lose its replies.
                ProtocolError(
                    f"Chat {undead[0]} was deleted, but Cargo goes on waking it until it holds max_messages. "
                    f"Monitor {self.name!r} starts no other chat until then. {_ADVICE}"
                )
            )
        self.cursors = {chat.uuid: self.cursors[chat.uuid] for chat in chats if chat.uuid in self.cursors}
        return sorted(chats, key=lambda chat: chat.created_at), doubt

    async def _is_stopped(self, action: MonitorAction, *, known: bool) -> bool:
        """Set or clear the marks as `action` asks, and return whether one is left."""
        stops = await self.client.list_chats(name=f"{self._title} is stopped")
        halts = await self.client.list_chats(name=f"{self._title} is halted")
        if action == "start":
            for mark in (*stops, *halts):
                await self.client.delete_chat(mark.uuid)
            return False
        if action == "stop" and not stops:
            if not (known or halts):
                running = ", ".join(map(repr, await running_monitors(self.client))) or "none"
                raise InputError(
                    f"There is no monitor {self.name!r}, so nothing was stopped. Running: {running}."
                )
            await self._mark("stopped")
        elif halts and not stops:
            self._errors.append(self._halted("An earlier run found that Cargo does not behave as assumed."))
        return bool(action == "stop" or stops or halts)

    async def _mark(self, state: str) -> None:
        try:
            await self.client.create_chat(f"{self._title} is {state}", repeatable=True)
        except CargoError as error:
            self._errors.append(
                CargoError(
                    f"Monitor {self.name!r} could not be marked as {state}, so pause its schedule: {error}"
                )
            )

    async def _halt(self, why: str) -> None:
        self._errors.append(self._halted(why))
        if not await self.client.list_chats(name=f"{self._title} is halted"):
            await self._mark("halted")

    def _halted(self, why: str) -> ProtocolError:
        return ProtocolError(
            f'{why} Monitor {self.name!r} is halted until a run with action="start". {_ADVICE}'
        )

    async def _visit(self, chat: Chat, agent: Agent | None) -> None:
        messages = await self.client.list_messages(chat.uuid)
        if not messages and agent and not self.result.chat_uuid:
            # Its run died, and the first message may still be on its way.
            age = self.client.now() - chat.created_at.timestamp()
            messages = await self._messages(chat, bool, self.settle - age)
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
        """Collect a chat's last replies, and delete it.

        A reply that is being written is paid for, so it gets `settle` seconds to finish.
        """
        patience = 0 if why == "stalled" else self.settle
        messages = await self._messages(chat, lambda listed: all(each.is_final for each in listed), patience)
        with contextlib.suppress(CargoError):  # The deletion matters more.
            await self.client.cancel_messages([message.uuid for message in messages if not message.is_final])
        failure = None
        while True:  # Until a look finds nothing new, since a beat can come while replies are handed over.
            finished = [each for each in await self.client.list_messages(chat.uuid) if each.is_final]
            try:
                if not await self._collect(chat, finished):
                    break
            except Exception as cause:
                failure = await self._back_up(chat, cause)
                break
        await self.client.delete_chat(chat.uuid)
        self.result.ended[chat.uuid] = why
        if failure:
            self._errors.append(failure)

    async def _back_up(self, chat: Chat, cause: Exception) -> CargoError:
        """Copy a chat whose replies could not be handed over. Returns the error for when it is deleted."""
        messages = [each for each in await self.client.list_messages(chat.uuid) if each.is_final]
        backup = ChatBackup(
            monitor=self.name, chat=chat, messages=messages, cursor=self.cursors.get(chat.uuid)
        )
        detail = cause if isinstance(cause, CargoError) else type(cause).__name__
        return CargoError(
            f"Chat {chat.uuid} of monitor {self.name!r} was deleted and no longer spends, but its replies "
            f"could not be handed over ({detail}). {await backup.store(self.client)}"
        )

    async def _collect_backups(self) -> None:
        for backup in await read_backups(self.client, self.name):
            if (
                backup.chat.uuid not in self.result.ended
            ):  # Or else its deletion had failed, and it was just read.
                self.cursors.setdefault(backup.chat.uuid, backup.cursor or "")
                await self._collect(backup.chat, backup.messages)
            await backup.delete(self.client)
        self.result.replies.sort(key=lambda reply: reply.created_at)

    async def _collect(self, chat: Chat, messages: list[Message]) -> bool:
        cursor = self.cursors.get(chat.uuid) or None
        if not replies_after(messages, cursor, None).replies:
            return False
        schema = None
        if chat.release_uuid:
            with contextlib.suppress(NotFoundError):
                schema = OutputSchema.of_output((await self.client.get_release(chat.release_uuid)).output)
        new = replies_after(messages, cursor, schema)
        await self.hand_over(chat, new.replies, replies_after(messages, None, schema).replies)
        await self._save_cursor(chat, str(new.cursor))
        self.result.replies += new.replies
        return True

    async def _save_cursor(self, chat: Chat, cursor: str) -> None:
        await self.save(self.cursors | {chat.uuid: cursor})
        self.cursors[chat.uuid] = cursor

    async def _start(self, agent: Agent, prompt: str) -> None:
        release = agent.live_release()
        if not release.heartbeat:
            raise InputError(f"Agent {agent.name!r} has no heartbeat. Give its spec one, and apply it.")
        schema = OutputSchema.of_output(release.output)
        # A release from before schemas were closed may hold an open one, which a strict provider refuses.
        settings = {"output": schema.output} if schema and schema.output != release.output else None
        for _ in range(MAX_SENDS):
            chat = await self.client.create_chat(
                self._title, agent_uuid=agent.uuid, release_uuid=release.uuid, repeatable=True
            )
            try:
                await self._check_new_chat(chat, release.uuid)
                await self._save_cursor(chat, "")
            except CargoError:
                await discard_chat(self.client, chat.uuid)
                raise
            read = partial(first_exchange, self.client, chat)
            sent = await post_and_look_up(
                self.client, chat.uuid, prompt, settings, read=read, settle=self.settle
            )
            if isinstance(sent, FailedPost):
                if sent.kind != "unknown":
                    await discard_chat(self.client, chat.uuid)
                    raise sent.error
                # This must succeed, or a request that lands later still would start a second heartbeat.
                await self.client.delete_chat(chat.uuid)
                continue
            if not await self._messages(chat, bool, self.settle):
                await self._halt(f"Cargo does not list the message that it accepted in chat {chat.uuid}.")
            elif not await self._is_listed(chat):
                await self._halt(f"Chat {chat.uuid} was renamed, so it could not be found by its name.")
            else:
                self.result.chat_uuid, self.result.started = chat.uuid, True
                return
            return await self._end(chat, "stopped")
        raise UnavailableError(f"Cargo did not accept the first message of monitor {self.name!r}.")

    async def _check_new_chat(self, chat: Chat, release: str) -> None:
        """Raise, while the chat is still free, if the next look would not find it or would replace it."""
        if chat.release_uuid != release:
            problem = "puts a new chat on another release than it was asked to"
        elif not await poll_until(lambda: self._is_listed(chat), Polling(self.settle)):
            problem = f"does not list a new chat by its name within {self.settle:g} s"
        else:
            return
        raise ProtocolError(f"Cargo {problem}, so monitor {self.name!r} was not started. {_ADVICE}")

    async def _is_listed(self, chat: Chat) -> bool:
        return any(each.uuid == chat.uuid for each in await self.client.list_chats(name=self._title))

    async def _messages(
        self, chat: Chat, enough: Callable[[list[Message]], bool], seconds: float
    ) -> list[Message]:
        return await poll_until(lambda: self.client.list_messages(chat.uuid), Polling(seconds), enough)
