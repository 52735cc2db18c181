"""The conversation tasks: `chat/`, with keys and cancellation taken from the Prefect run."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from cargo_prefect.api.agents import AgentRef
from cargo_prefect.api.chats import HarnessLike
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import (
    CargoError,
    NotFoundError,
    OutcomeUnknownError,
    ReplyError,
    ReplyTimeoutError,
)
from cargo_prefect.api.once import SETTLE
from cargo_prefect.chat import wait
from cargo_prefect.chat.handle import MessageHandle, digest, pair_replies
from cargo_prefect.chat.schema import SchemaLike, SchemaOf
from cargo_prefect.chat.send import send_once
from cargo_prefect.chat.wait import DEFAULT_TIMEOUT, Reply
from cargo_prefect.reporting.replies import tally_for
from cargo_prefect.tasks.ancestry import unseen_attempts
from cargo_prefect.tasks.calls import call_key
from cargo_prefect.tasks.payments import add_message
from cargo_prefect.tasks.scope import TaskScope, task_scope


async def send_message(
    client: CargoClient,
    agent: AgentRef,
    text: str,
    *,
    chat: str | None = None,
    output_schema: SchemaLike | None = None,
    idempotency_key: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    harness: HarnessLike | None = None,
    settle: float = SETTLE,
    allow_heartbeat: bool = False,
) -> MessageHandle:
    """Send a message once, however often the task or its flow is retried.

    ```python
    handle = send_message(cargo, "Researcher", "What does Acme sell?")
    ```

    Args:
        agent: The agent's name, its uuid or an `Agent`.
        text: The message.
        chat: The `chat_uuid` of an earlier reply, to go on with that conversation. Without it, a new chat.
        output_schema: A Pydantic model or a JSON Schema that the answer must fit, in place of the agent's.
        idempotency_key: Calls with the same key and arguments share one message, even across flow runs.
        overrides: Settings for this message alone, such as `model`, `system_prompt` or `temperature`.
        harness: For a new chat with a coding agent, its harness: a slug, or a dict as in a spec.
        settle: Seconds to look for the result of a request that got no reply, before it is sent again.
        allow_heartbeat: Whether to open a chat with an agent that has a heartbeat, which goes on spending.
    """
    marker = ""
    unseen: dict[str, int] = {}

    @functools.cache  # Each look-up of a key counts as another call.
    def key(call: str) -> str:
        nonlocal marker
        chosen = idempotency_key or call_key(scope, call, unseen)
        marker = f"cargo-prefect message {digest(chosen, call)}"
        return chosen

    async def send() -> MessageHandle:
        if not idempotency_key:
            unseen.update(await unseen_attempts(scope.attempts))
        is_first_try = all(each.is_first for each in scope.attempts) and max(unseen.values(), default=1) <= 1
        try:
            handle = await send_once(
                client,
                agent,
                text,
                chat=chat,
                output_schema=output_schema,
                key=key,
                key_is_new=is_first_try and not idempotency_key,
                overrides=overrides,
                harness=harness,
                settle=settle,
                allow_heartbeat=allow_heartbeat,
            )
        except OutcomeUnknownError, asyncio.CancelledError:
            if marker:
                scope.track(repr(marker), lambda client: _cancel_unconfirmed(client, marker, chat, text))
            raise
        scope.untrack(repr(marker))
        _track(scope, handle)
        await _add_payment(client, handle, None)
        return handle

    async with task_scope(client) as scope:
        # A send that is under way gets time to land, since only then can it be cancelled.
        return await scope.unless_stopped(send(), grace=5.0)


async def wait_for_reply[AnswerT: BaseModel = Any](
    client: CargoClient,
    handle: MessageHandle,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    output_schema: SchemaOf[AnswerT] | None = None,
) -> Reply[AnswerT]:
    """Poll until the agent has answered.

    ```python
    print(wait_for_reply(cargo, handle, timeout=300).text)
    ```

    Args:
        handle: What `send_message` returned.
        timeout: Seconds to wait. After that, `ReplyTimeoutError` is raised and the agent goes on answering.
        output_schema: The message's Pydantic model, to get `data` as an instance of it.
    """
    async with task_scope(client) as scope:
        name = _track(scope, handle)
        waiting = wait.wait_for_reply(client, handle, timeout=timeout, output_schema=output_schema)
        try:
            reply = await scope.unless_stopped(waiting)
        except CargoError as error:
            if isinstance(error, ReplyError) and not isinstance(error, ReplyTimeoutError):
                scope.untrack(name)
            await _report(client, handle, error)
            raise
        scope.untrack(name)
    await _report(client, handle, reply)
    return reply


async def ask[AnswerT: BaseModel = Any](
    client: CargoClient,
    agent: AgentRef,
    text: str,
    *,
    chat: str | None = None,
    output_schema: SchemaOf[AnswerT] | None = None,
    idempotency_key: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    harness: HarnessLike | None = None,
    settle: float = SETTLE,
    allow_heartbeat: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Reply[AnswerT]:
    """Send a message once, and wait for its answer.

    ```python
    fit = ask(cargo, "Account scorer", "Score Acme", output_schema=Fit).data
    ```

    Args:
        agent: The agent's name, its uuid or an `Agent`.
        text: The message.
        chat: The `chat_uuid` of an earlier reply, to go on with that conversation. Without it, a new chat.
        output_schema: A Pydantic model or a JSON Schema that the answer must fit, in place of the agent's.
        idempotency_key: Calls with the same key and arguments share one message, even across flow runs.
        overrides: Settings for this message alone, such as `model`, `system_prompt` or `temperature`.
        harness: For a new chat with a coding agent, its harness: a slug, or a dict as in a spec.
        settle: Seconds to look for the result of a request that got no reply, before it is sent again.
        allow_heartbeat: Whether to open a chat with an agent that has a heartbeat, which goes on spending.
        timeout: Seconds to wait. After that, `ReplyTimeoutError` is raised and the agent goes on answering.
    """
    handle = await send_message(
        client,
        agent,
        text,
        chat=chat,
        output_schema=output_schema,
        idempotency_key=idempotency_key,
        overrides=overrides,
        harness=harness,
        settle=settle,
        allow_heartbeat=allow_heartbeat,
    )
    return await wait_for_reply(client, handle, timeout=timeout, output_schema=output_schema)


async def _report(client: CargoClient, handle: MessageHandle, outcome: Reply | CargoError) -> None:
    tally_for(handle).add(handle, outcome, await _add_payment(client, handle, outcome))


async def _add_payment(
    client: CargoClient, handle: MessageHandle, outcome: Reply | CargoError | None
) -> float | None:
    return await add_message(client, f"Messages to {handle.agent_name}", handle, outcome)


def _track(scope: TaskScope, handle: MessageHandle) -> str:
    name = f"message {handle.question_uuid} in chat {handle.chat_uuid}"
    scope.track(name, lambda client: wait.cancel_reply(client, handle))
    return name


async def _cancel_unconfirmed(client: CargoClient, marker: str, chat: str | None, text: str) -> None:
    """Cancel the reply to a send that returned no handle. `marker` names the chat made just before it."""
    for made in await client.list_chats(name=marker):
        with contextlib.suppress(NotFoundError):
            messages = await client.list_messages(chat or made.uuid)
            asked = [
                m for m in messages if m.created_at >= made.created_at and m.text.strip() == text.strip()
            ]
            replies = map(pair_replies(messages).get, (message.uuid for message in asked))
            await client.cancel_messages([reply.uuid for reply in replies if reply and not reply.is_final])
