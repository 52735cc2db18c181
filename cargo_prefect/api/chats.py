"""Chats. Creating one is free; its messages are what spend."""

from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from pydantic.alias_generators import to_camel

from cargo_prefect.api.agents import AgentRef, Agents
from cargo_prefect.api.base import JSON, Model, payload, segment
from cargo_prefect.api.errors import InputError, ProtocolError
from cargo_prefect.api.messages import Message
from cargo_prefect.api.resolve_secrets import resolve_secrets

HarnessLike = str | Mapping[str, Any]
"""A coding harness's slug, or `{"slug": …}` with other fields, such as `repository`."""

renamed_on_request: deque[str] = deque(maxlen=10_000)
"""The chats that this process has renamed, which tells its renames from Cargo's own."""


def harness_fields(harness: HarnessLike | None) -> JSON:
    """A harness as the fields that a new chat or a release takes."""
    if not harness:
        return {}
    fields = dict(harness) if isinstance(harness, Mapping) else {"slug": harness}
    fields = {to_camel(key) if "_" in key else key: value for key, value in fields.items()}
    if not isinstance(slug := fields.pop("slug", None) or fields.get("harnessSlug"), str):
        raise InputError("A harness is a slug such as 'codex', or a dict with a 'slug' and other fields.")
    return fields | {"harnessSlug": slug}


class Chat(Model):
    """A conversation with an agent.

    Attributes:
        uuid: Its id. Pass it to `ask` as `chat` to go on with it.
        name: Its name. Those that this package makes start with `cargo-prefect`.
        agent_uuid: The agent that answers in it.
        release_uuid: The release that it was opened with.
        heartbeat: Its heartbeat, in Cargo's form, if Cargo wakes it on a timer.
        credits_used_count: What its messages have cost so far, if Cargo says.
        last_message: Its latest message, without the text.
        created_at: When it was created.
        deleted_at: When it was deleted, if it was.
    """

    uuid: str
    name: str | None = None
    agent_uuid: str | None = None
    release_uuid: str | None = None
    heartbeat: JSON | None = None
    credits_used_count: float | None = None
    last_message: Message | None = None
    created_at: datetime
    deleted_at: datetime | None = None


class Chats(Agents):
    async def create_chat(
        self,
        name: str | None = None,
        *,
        agent_uuid: str | None = None,
        release_uuid: str | None = None,
        harness: HarnessLike | None = None,
        repeatable: bool = False,
    ) -> Chat:
        """Open an empty chat, which is free. `ask` and `send_message` open their own.

        Args:
            name: A name by which `list_chats` can find it.
            agent_uuid: The agent that will answer in it.
            release_uuid: The release that should answer.
            harness: For a coding agent, the harness's slug, or `{"slug": …}` with other fields such as
                `repository`.
            repeatable: Whether to send the request again after a lost reply, which may leave a second,
                empty chat.
        """
        body = await resolve_secrets(harness_fields(harness)) if harness else {}
        body |= payload(
            name=name, agent_uuid=agent_uuid, release_uuid=release_uuid, trigger={"type": "draft"}
        )
        chat = await self._one(Chat, "chat", "POST", "ai/chats", body=body, safe=repeatable)
        if chat.credits_used_count:
            raise ProtocolError(f"Cargo charged {chat.credits_used_count:g} credits for an empty chat.")
        if name and chat.name != name.strip() and chat.name != name:
            raise ProtocolError("Cargo changed a new chat's name, so a retry could not find the chat again.")
        return chat

    async def get_chat(self, uuid: str) -> Chat:
        """Read one chat, with its cost so far and the state of its last message.

        Args:
            uuid: The chat's uuid, such as a reply's `chat_uuid` or a result row's `cargo_chat`.
        """
        return await self._one(Chat, "chat", "GET", f"ai/chats/{segment(uuid)}")

    async def list_chats(
        self,
        agent: AgentRef | None = None,
        *,
        name: str | None = None,
        release_uuid: str | None = None,
        trigger_type: str | None = None,
        message_statuses: Sequence[str] | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
    ) -> list[Chat]:
        """List the chats that match every filter given, oldest first.

        Args:
            agent: Only this agent's, by its name or uuid.
            name: Only those with exactly this name.
            release_uuid: Only those of this release.
            trigger_type: Only those that were started in this way. This package's chats have the type
                `draft`.
            message_statuses: Only those with a message in one of these states, such as `generating` or
                `error`. Cargo may look only at a chat's last message.
            created_after: Only those opened after this time.
            created_before: Only those opened before this time.
        """
        filters = payload(
            agent_uuid=(await self.get_agent(agent)).uuid if agent else None,
            name=name,
            release_uuid=release_uuid,
            trigger_type=trigger_type,
            message_statuses=message_statuses,
            created_after=created_after,
            created_before=created_before,
        )
        return sorted([chat async for chat in self.iter_chats(filters)], key=lambda chat: chat.created_at)

    async def iter_chats(self, filters: JSON, *, with_deleted: bool = False) -> AsyncIterator[Chat]:
        """Yield the chats that match, in Cargo's order, a page at a time.

        Args:
            filters: The query, in Cargo's spelling.
            with_deleted: Whether to keep deleted chats, if Cargo lists them.
        """
        async for item in self._pages("chats", "GET", "ai/chats/list", filters):
            # Cargo may match a name by substring.
            if (with_deleted or not item.get("deletedAt")) and filters.get("name") in (
                None,
                item.get("name"),
            ):
                yield Chat.parse(item)

    async def rename_chat(self, uuid: str, name: str | None) -> Chat:
        """Rename a chat. A chat that this package named can no longer be found by a retry.

        Args:
            uuid: The chat's uuid.
            name: Its new name. None clears it.
        """
        renamed_on_request.append(uuid)
        return await self._one(Chat, "chat", "PUT", f"ai/chats/{segment(uuid)}", body={"name": name})

    async def delete_chat(self, uuid: str) -> None:
        """Delete a chat, which also ends its heartbeat.

        Args:
            uuid: The chat's uuid. A chat that is already gone is no error.
        """
        await self._delete(f"ai/chats/{segment(uuid)}")
