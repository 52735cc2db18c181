"""Checking a message's arguments, and working out its name and its destination."""

import contextlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from pydantic.alias_generators import to_camel, to_snake

from cargo_prefect.api.agents import Agent, AgentRef
from cargo_prefect.api.base import JSON
from cargo_prefect.api.chats import Chat, HarnessLike, harness_fields
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.drafts import read_release
from cargo_prefect.api.errors import InputError, NotFoundError, near_matches
from cargo_prefect.api.lock import lock
from cargo_prefect.api.once import SETTLE
from cargo_prefect.api.releases import Release
from cargo_prefect.api.resolve_secrets import resolve_secrets
from cargo_prefect.api.secrets import mask
from cargo_prefect.chat.chat_names import unless_chats_are_renamed
from cargo_prefect.chat.handle import MessageHandle, digest
from cargo_prefect.chat.outgoing import Destination, OutgoingMessage
from cargo_prefect.chat.schema import OutputSchema, SchemaLike
from cargo_prefect.chat.scratch import (
    harness_of,
    message_settings,
    scratch_destination,
    taken_away,
    without_writes,
)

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
    key_is_new: bool = False,
    overrides: Mapping[str, Any] | None = None,
    harness: HarnessLike | None = None,
    settle: float = SETTLE,
    allow_heartbeat: bool = False,
) -> MessageHandle:
    """Send `text`, unless a call with the same `key` and the same arguments has, or is about to.

    A callable `key` is given a digest of those arguments. With a schema it is called twice: first for the
    name that earlier versions gave the message, and then for the one that it gets now.

    `key_is_new` says that no earlier call can have had the key, which spares a look for its message. If one
    had, the election before the send still finds that message, unless it has an earlier version's name.
    """
    if not isinstance(text, str) or not text.strip():
        raise InputError("The message must be text, and not blank.")
    if chat and harness:
        raise InputError("A harness is chosen when a chat is opened, so it cannot be given with `chat`.")
    coding = await resolve_secrets(harness_fields(harness))
    settings = await _settings(client, overrides or {})
    if output_schema is not None:
        settings["output"] = {"type": "jsonSchema", "jsonSchema": OutputSchema(output_schema).json}
    found = await client.get_agent(agent)
    opened = await _read_chat(client, chat, found) if chat else None
    if not opened and found.live_release().heartbeat and not allow_heartbeat:
        raise InputError(
            f"Agent {found.name!r} has a heartbeat, so a new chat would go on spending until it is "
            "deleted. Pass allow_heartbeat=True if that is what you want."
        )
    release = await _answering_release(client, found, opened)
    output = settings.get("output") or (release.output if release else None)
    schema = OutputSchema.of_output(output) if output_schema is None else OutputSchema(output_schema)

    def name_for(arguments: JSON) -> str:
        call = digest(found.uuid, chat, text, mask(arguments))
        return f"cargo-prefect message {digest(key(call) if callable(key) else key or uuid.uuid4(), call)}"

    # A harness's slug alone has never been part of the name.
    arguments = settings | (coding if len(coding) > 1 else {})
    own_schema = schema if "output" in settings else None
    older_names = [name_for(arguments)] if own_schema else []
    name = name_for(arguments | ({"output": own_schema.shape} if own_schema else {}))
    message = OutgoingMessage(client, found, text, name, settle, opened, schema)
    # Ahead of its election, a later turn waits for its chat, and a chat with a heartbeat may spend.
    is_free_to_claim = not opened and not found.live_release().heartbeat
    if key and not (key_is_new and is_free_to_claim) and (handle := await message.find(*older_names)):
        if own_schema or opened or handle.release_uuid == found.live_release().uuid:
            return handle
        return handle.model_copy(update={"output_schema": None})  # The reply shows that release's schema.
    if schema and (own_schema or schema.output != output):
        settings["output"] = schema.output
    destination = await _destination(client, found, opened, release, settings, coding, settle)
    async with unless_chats_are_renamed(client, found) if key and not opened else contextlib.nullcontext():
        return await message.send(destination, elect=bool(key))


def _scratch_name(agent: Agent) -> str:
    return f"cargo-prefect overrides {agent.uuid}"


def _is_on_scratch_agent(chat: Chat | None, agent: Agent) -> bool:
    return chat is not None and chat.agent_uuid not in (None, agent.uuid)


async def _read_chat(client: CargoClient, uuid: str, agent: Agent) -> Chat:
    try:
        chat = await client.get_chat(uuid)
    except NotFoundError:
        raise InputError(f"There is no chat {uuid!r}. Pass the chat_uuid of an earlier reply.") from None
    if _is_on_scratch_agent(chat, agent):
        names = {each.uuid: each.name for each in await client.list_agents()}
        if names.get(str(chat.agent_uuid)) != _scratch_name(agent):
            raise InputError(f"Chat {uuid} belongs to another agent than {agent.name!r}.")
    return chat


async def _answering_release(client: CargoClient, agent: Agent, chat: Chat | None) -> Release | None:
    """The release whose settings a message starts from."""
    live = agent.deployed_release
    if chat is None or _is_on_scratch_agent(chat, agent):
        return agent.live_release()
    if chat.release_uuid and not (live and live.uuid == chat.release_uuid):
        with contextlib.suppress(NotFoundError):
            return await client.get_release(chat.release_uuid)
    return live


async def _destination(
    client: CargoClient,
    agent: Agent,
    chat: Chat | None,
    release: Release | None,
    settings: JSON,
    harness: JSON,
    settle: float,
) -> Destination:
    """The agent itself, or its scratch agent if the overrides take something away from its release."""
    if release is None:
        return Destination(settings)
    missing = taken_away(release.to_json(), mask(settings))
    if chat and not _is_on_scratch_agent(chat, agent):
        if writing := [to_snake(key) for key in taken_away(missing, without_writes(missing))]:
            raise InputError(
                f"The overrides take away {' and '.join(writing)} that chat {chat.uuid} began with, and "
                "Cargo might use them all the same. Give these overrides to the first message of a new chat."
            )
        return Destination(settings)
    if not (chat or missing):
        return Destination(settings, agent.uuid, release.uuid, harness)
    unmasked = await read_release(client, release.uuid)
    settings = message_settings(unmasked) | settings
    if chat:
        return Destination(settings)
    name = _scratch_name(agent)
    purpose = (
        f"Answers those messages to {agent.name} whose overrides take away some of its tools or knowledge."
    )
    async with lock(client, name):
        harness = (harness_of(unmasked) or {}) | harness
        return await scratch_destination(client, name, purpose, settings, harness, settle)


async def _settings(client: CargoClient, overrides: Mapping[str, Any]) -> JSON:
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
    return settings
