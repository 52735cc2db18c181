"""Sending a message exactly once.

Before each send, a free chat is created under a name made from the send's key. For a new conversation
it is the chat that gets the message; for an existing one it only marks the time. A retry looks that
name up, from any machine, and so finds the message that was already paid for.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic.alias_generators import to_camel

from cargo_prefect.api.agents import Agent, AgentRef
from cargo_prefect.api.base import JSON
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import (
    APIError,
    CargoError,
    InputError,
    NotFoundError,
    OutcomeUnknownError,
    ProtocolError,
    UnavailableError,
    near_matches,
)
from cargo_prefect.api.messages import Message
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.secrets import mask
from cargo_prefect.api.transport import REQUEST_TIMEOUT
from cargo_prefect.chat.handle import MessageHandle, digest, pair_replies
from cargo_prefect.chat.schema import OutputSchema, SchemaLike
from cargo_prefect.chat.wait import DEFAULT_TIMEOUT, poll_pause, ran_out_of_credits

MAX_SEND_ATTEMPTS = 5

OVERRIDES = [
    "model",
    "system_prompt",
    "temperature",
    "max_steps",
    "with_reasoning",
    "actions",
    "resources",
    "capabilities",
    "mcp_clients",
    "integration_slug",
    "connector_uuid",
    "language_model_slug",
    "output",
]


async def send_once(
    client: CargoClient,
    agent: AgentRef,
    text: str,
    *,
    chat: str | None = None,
    output_schema: SchemaLike | None = None,
    key: str | Callable[[str], str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    harness: str | None = None,
    settle: float = SETTLE,
    allow_heartbeat: bool = False,
) -> MessageHandle:
    """Send `text`, unless a call with the same `key` and the same arguments already has.

    A callable `key` is given a digest of those arguments.
    """
    if not isinstance(text, str) or not text.strip():
        raise InputError("The message must be text, and not blank.")
    if chat and harness:
        raise InputError("A harness is chosen when a chat is opened, so it cannot be given with `chat`.")
    settings = await _settings(client, overrides or {}, output_schema)
    found = await client.get_agent(agent)
    if chat:
        await _check_chat(client, chat, found)
    elif found.live_release().heartbeat and not allow_heartbeat:
        raise InputError(
            f"Agent {found.name!r} has a heartbeat, so a new chat would go on spending until it is "
            "deleted. Pass allow_heartbeat=True if that is what you want."
        )
    call = digest(found.uuid, chat, text, mask(settings))
    name = f"cargo-prefect message {digest(key(call) if callable(key) else key or uuid.uuid4(), call)}"
    send = _Send(client, found, text, chat, settings, harness, name, settle)
    return (await send.find_earlier() if key else None) or await send.perform()


@dataclass
class _Send:
    client: CargoClient
    agent: Agent
    text: str
    chat: str | None
    settings: JSON
    harness: str | None
    name: str
    settle: float

    async def find_earlier(self) -> MessageHandle | None:
        doubtful = []
        for marker in await self.client.list_chats(name=self.name):
            landed, handle = await self._look(marker)
            if handle:
                return handle
            age = self.client.now() - marker.created_at.timestamp()
            if not landed and age < self.settle + self.client.patience + REQUEST_TIMEOUT:
                doubtful.append(marker)
        return await self._settle(doubtful) if doubtful else None

    async def perform(self) -> MessageHandle:
        failures = 0
        deadline = time.monotonic() + DEFAULT_TIMEOUT
        refused_as_busy = False
        while True:
            if self.chat:
                await self._wait_for_turn(self.chat, deadline, until_idle=refused_as_busy)
            marker = await self._mark()
            try:
                question, reply = await self.client.post_message(
                    self.chat or marker.uuid, self.text, self.settings
                )
            except OutcomeUnknownError as error:
                if handle := await self._settle([marker]):
                    return handle
                if (failures := failures + 1) == MAX_SEND_ATTEMPTS:
                    raise UnavailableError(
                        f"{error} The message was not accepted; try again later."
                    ) from None
            except (APIError, UnavailableError) as error:
                await self._unmark(marker)
                refused_as_busy = isinstance(error, APIError) and error.reason == "lastMessageNotFinished"
                if not (refused_as_busy and self.chat and time.monotonic() < deadline):
                    raise
                await asyncio.sleep(0.1)
            else:
                if reply and marker.release_uuid and not self.chat:
                    check_release(reply.release_uuid, marker.release_uuid)
                return self._handle(question, reply)

    async def _mark(self) -> Chat:
        if self.chat:  # With no agent, since a chat on a release that has a heartbeat would spend.
            return await self.client.create_chat(self.name, repeatable=True)
        return await self.client.create_chat(
            self.name,
            agent_uuid=self.agent.uuid,
            release_uuid=self.agent.live_release().uuid,
            harness=self.harness,
            repeatable=True,
        )

    async def _unmark(self, marker: Chat) -> None:
        """Spares a retry the wait. In a new chat it also shuts out a request that lands later still."""
        with contextlib.suppress(CargoError):
            await self.client.delete_chat(marker.uuid)

    async def _settle(self, markers: list[Chat]) -> MessageHandle | None:
        """A request can land late, so only a look that starts after `settle` seconds proves absence."""
        started = time.monotonic()
        while True:
            age = time.monotonic() - started
            for marker in markers:
                if handle := (await self._look(marker))[1]:
                    return handle
            if age >= self.settle:
                break
            await asyncio.sleep(min(poll_pause(age), self.settle - age))
        for marker in markers:
            await self._unmark(marker)
        return None

    async def _look(self, marker: Chat) -> tuple[bool, MessageHandle | None]:
        """Whether the send after `marker` landed, and its handle unless it failed for want of credits."""
        try:
            messages = await self.client.list_messages(self.chat or marker.uuid)
        except NotFoundError:
            raise OutcomeUnknownError(
                f"The chat of a message to {self.agent.name!r} is gone, so it may have been billed."
            ) from None
        for question in (message for message in messages if message.created_at >= marker.created_at):
            if question.type == "user" and (not self.chat or question.text.strip() == self.text.strip()):
                reply = pair_replies(messages)[question.uuid]
                if reply and ran_out_of_credits(reply):
                    return True, None
                return True, self._handle(question, reply)
        return False, None

    async def _wait_for_turn(self, chat: str, deadline: float, *, until_idle: bool) -> None:
        """Queue behind a reply, but not behind another question: order is all that matches the replies."""
        started = time.monotonic()
        while messages := await self.client.list_messages(chat):
            if messages[-1].type == "assistant" and messages[-1].is_final:
                return
            if not until_idle and None not in pair_replies(messages).values():
                return
            if time.monotonic() > deadline:
                raise UnavailableError(f"Chat {chat} is still busy, so the message was not sent.")
            await asyncio.sleep(poll_pause(time.monotonic() - started))

    def _handle(self, question: Message, reply: Message | None) -> MessageHandle:
        output = self.settings.get("output") or {}
        return MessageHandle(
            agent_name=self.agent.name,
            agent_url=self.agent.url,
            chat_uuid=question.chat_uuid,
            question_uuid=question.uuid,
            reply_uuid=reply.uuid if reply else None,
            opened_chat=not self.chat,
            output_schema=output.get("jsonSchema"),
        )


def check_release(answering: str | None, release_uuid: str) -> None:
    if answering not in (None, release_uuid):
        raise ProtocolError(
            f"Cargo answered from release {answering}, not from {release_uuid} as it was asked to. "
            "The agent may have been deployed meanwhile; run again."
        )


async def _check_chat(client: CargoClient, chat: str, agent: Agent) -> None:
    try:
        owner = (await client.get_chat(chat)).agent_uuid
    except NotFoundError:
        raise InputError(f"There is no chat {chat!r}. Pass the chat_uuid of an earlier reply.") from None
    if owner not in (None, agent.uuid):
        raise InputError(f"Chat {chat} belongs to another agent than {agent.name!r}.")


async def _settings(client: CargoClient, overrides: Mapping[str, Any], schema: SchemaLike | None) -> JSON:
    """The per-message fields, as Cargo names them."""
    known = {to_camel(name) for name in OVERRIDES}
    settings: JSON = {}
    for name, value in overrides.items():
        if name not in known and name not in OVERRIDES:
            raise InputError(f"A message cannot override {name!r}.{near_matches(name, OVERRIDES)}")
        if value is not None:
            settings[name if name in known else to_camel(name)] = value
    if "model" in settings:
        model = await client.find_model(settings.pop("model"))
        settings |= {
            "languageModelSlug": model.slug,
            "integrationSlug": model.integration_slug,
            "connectorUuid": model.connector_uuid,
        }
    if "capabilities" in settings:
        settings["capabilities"] = [
            {"slug": item, "config": {}} if isinstance(item, str) else item
            for item in settings["capabilities"]
        ]
    if schema is not None:
        settings["output"] = OutputSchema(schema).output
    return settings
