"""The conversation tasks: `chat/`, with keys and cancellation taken from the Prefect run."""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from cargo_prefect.api.agents import AgentRef
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError
from cargo_prefect.api.once import SETTLE
from cargo_prefect.chat import wait
from cargo_prefect.chat.handle import MessageHandle
from cargo_prefect.chat.schema import SchemaLike
from cargo_prefect.chat.send import send_once
from cargo_prefect.chat.wait import DEFAULT_TIMEOUT, Reply
from cargo_prefect.reporting.replies import tally_for
from cargo_prefect.tasks.runs import RunWatch, call_number, current_watch, logger

T = TypeVar("T")


async def send_message(
    client: CargoClient,
    agent: AgentRef,
    text: str,
    *,
    chat: str | None = None,
    output_schema: SchemaLike | None = None,
    idempotency_key: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    harness: str | None = None,
    settle: float = SETTLE,
    allow_heartbeat: bool = False,
) -> MessageHandle:
    """Send a message once, however often the task or its flow is retried.

    ```python
    handle = send_message(cargo, "Researcher", "What does Acme sell?")
    ```
    """
    watch = current_watch()
    root = await watch.root_id()

    async def send() -> MessageHandle:
        handle = await send_once(
            client,
            agent,
            text,
            chat=chat,
            output_schema=output_schema,
            key=idempotency_key or (lambda call: f"{root} {call_number(root, call)}"),
            overrides=overrides,
            harness=harness,
            settle=settle,
            allow_heartbeat=allow_heartbeat,
        )
        watch.open(handle.question_uuid, lambda: asyncio.run(_cancel(client.twin(), handle)))
        return handle

    # A send that is under way gets time to return its handle, without which it could not be cancelled.
    return await _unless_cancelled(watch, send(), grace=5.0)


async def wait_for_reply(
    client: CargoClient,
    handle: MessageHandle,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    output_schema: SchemaLike | None = None,
) -> Reply:
    """Poll until the agent has answered. Pass the Pydantic model again to get `data` as an instance of it.

    ```python
    print(wait_for_reply(cargo, handle, timeout=300).text)
    ```
    """
    watch = current_watch()
    watch.open(handle.question_uuid, lambda: asyncio.run(_cancel(client.twin(), handle)))
    waiting = wait.wait_for_reply(client, handle, timeout=timeout, output_schema=output_schema)
    try:
        reply = await _unless_cancelled(watch, waiting)
    except CargoError as error:
        tally_for(handle).add(handle, error)
        raise
    watch.close(handle.question_uuid)
    tally_for(handle).add(handle, reply)
    return reply


async def ask(
    client: CargoClient,
    agent: AgentRef,
    text: str,
    *,
    chat: str | None = None,
    output_schema: SchemaLike | None = None,
    idempotency_key: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    harness: str | None = None,
    settle: float = SETTLE,
    allow_heartbeat: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Reply:
    """Send a message once, and wait for its answer.

    ```python
    fit = ask(cargo, "Account scorer", "Score Acme", output_schema=Fit).data
    ```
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


async def _unless_cancelled(watch: RunWatch, work: Coroutine[Any, Any, T], grace: float = 0.0) -> T:
    """Do `work`. If the flow run is cancelled meanwhile, cancel all its open messages and raise."""
    task = asyncio.ensure_future(work)
    interrupted = True
    try:
        if not watch.cancelled:
            with watch.watching():
                while not task.done() and not watch.cancelled:
                    await asyncio.wait([task], timeout=0.2)
        else:
            task.cancel()
        interrupted = False
    finally:
        if await watch.is_cancelled(interrupted):
            await asyncio.wait([task], timeout=grace)
            await asyncio.to_thread(watch.cancel_open_work)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    watch.raise_if_cancelled()
    return task.result()


async def _cancel(client: CargoClient, handle: MessageHandle) -> None:
    try:
        async with client:
            await wait.cancel_reply(client, handle)
    except CargoError as error:
        logger.warning("Could not cancel the message in chat %s: %s", handle.chat_uuid, error)
