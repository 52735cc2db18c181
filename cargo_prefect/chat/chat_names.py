"""Noticing that Cargo renames a chat that it answers, which would hide the chat from a retry.

A process reads back the first chat that it opens with each agent: once after the send, and once after the
answer, unless the first read showed it. If the name has changed, it is put back, and no more such chats are
opened.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from enum import IntEnum

from cargo_prefect.api.agents import Agent
from cargo_prefect.api.base import segment
from cargo_prefect.api.chats import renamed_on_request
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError, ProtocolError
from cargo_prefect.api.lock import process_lock
from cargo_prefect.api.request_log import logger
from cargo_prefect.chat.handle import MessageHandle

_TIMEOUT = 4.0
_RENAMES = "Cargo renames the chats that agent {!r} answers, so a retry could pay for a message again."


class _Finding(IntEnum):
    """What is known of an agent's chats. A higher value replaces a lower one."""

    NOTHING = 0
    KEPT_WHEN_SENT = 1
    KEPT_WHEN_ANSWERED = 2
    RENAMED = 3


_findings: dict[tuple[str, str], _Finding] = {}


@contextlib.asynccontextmanager
async def unless_chats_are_renamed(client: CargoClient, agent: Agent) -> AsyncIterator[None]:
    """Enter to open a chat that must be found by its name. Others wait briefly for the first one's check."""
    key = client.base_url, agent.url
    async with contextlib.AsyncExitStack() as first:
        if key not in _findings:
            await first.enter_async_context(process_lock(*key, timeout=_TIMEOUT))
        if key in _findings:
            await first.aclose()
        if _findings.get(key) == _Finding.RENAMED:
            raise ProtocolError(
                f"{_RENAMES.format(agent.name)} This message was not sent. Pass it a `chat` made with "
                "create_chat, which does not depend on its name, and run `cargo-prefect doctor --spend`."
            )
        yield


def is_check_due(client: CargoClient, handle: MessageHandle, *, answered: bool) -> bool:
    """Whether `check_chat_name` would make a request."""
    if not handle.chat_name or handle.chat_uuid in renamed_on_request:
        return False
    known = _findings.get((client.base_url, handle.agent_url), _Finding.NOTHING)
    return known == _Finding.RENAMED or known < _kept(answered)


async def check_chat_name(client: CargoClient, handle: MessageHandle, *, answered: bool) -> None:
    """Read back a chat's name, and restore it if it has changed. Never raises, as the message is paid for."""
    if not is_check_due(client, handle, answered=answered):
        return
    key = client.base_url, handle.agent_url
    with contextlib.suppress(CargoError, TimeoutError):
        async with asyncio.timeout(_TIMEOUT):
            chat = await client.get_chat(handle.chat_uuid)
            last = chat.last_message
            found = _kept(answered or bool(last and last.type == "assistant" and last.status == "success"))
            if renamed := chat.name != handle.chat_name and handle.chat_uuid not in renamed_on_request:
                found = _Finding.RENAMED
            _findings[key] = max(found, _findings.get(key, found))
            if renamed:
                logger.warning("%s This chat's name is being put back.", _RENAMES.format(handle.agent_name))
                path = f"ai/chats/{segment(handle.chat_uuid)}"
                await client.request("PUT", path, body={"name": handle.chat_name})


def _kept(answered: bool) -> _Finding:
    return _Finding.KEPT_WHEN_ANSWERED if answered else _Finding.KEPT_WHEN_SENT
