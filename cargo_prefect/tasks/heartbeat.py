"""The heartbeat task: `chat/heartbeat.py`, with its cursors in a Prefect variable and findings as events."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from typing import get_args

from prefect import get_client, get_run_logger
from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate
from prefect.exceptions import ObjectAlreadyExists
from prefect.variables import Variable

from cargo_prefect.api.agents import Agent, AgentRef
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.api.once import SETTLE
from cargo_prefect.batch.options import check_number
from cargo_prefect.chat.heartbeat import HeartbeatResult, Monitor, MonitorAction, check_monitor_name
from cargo_prefect.chat.wait import Reply
from cargo_prefect.reporting import events
from cargo_prefect.reporting.heartbeats import headline, show_heartbeat
from cargo_prefect.tasks.folders import ResultsFolder
from cargo_prefect.tasks.payments import add_payments, payment
from cargo_prefect.tasks.slots import holding_slots

_LEASE_SECONDS = 60


async def watch_heartbeat(
    client: CargoClient,
    agent: AgentRef,
    prompt: str,
    *,
    name: str,
    to: str | os.PathLike[str] | None = None,
    is_finding: Callable[[Reply], object] | None = None,
    action: MonitorAction = "watch",
    settle: float = SETTLE,
) -> HeartbeatResult:
    """Collect the new replies of a monitor's chat, and start one with `prompt` if none is alive.

    ```python
    watch_heartbeat(cargo, "Monitor", "Watch Acme.", name="acme", is_finding=lambda r: "ALERT" in r.text)
    ```

    Args:
        agent: The name, uuid or `Agent` of an agent that has a heartbeat.
        prompt: The first message of each new chat.
        name: Names the monitor, in lowercase letters, digits, `-` and `_`. Runs with one name share a chat.
        to: A folder, or its URL, in which each chat's replies are kept as JSON Lines.
        is_finding: Says whether a reply deserves the event `cargo.heartbeat.finding`. If it returns a list
            of dicts, the run's page shows each as a row.
        action: `"watch"` collects. `"stop"` also deletes the monitor's chats, and holds until `"start"`.
        settle: Seconds to look for the result of a request that got no reply, before it is sent again.
    """
    check_monitor_name(name)
    check_number("settle", settle, 0)
    if action not in get_args(MonitorAction):
        raise InputError(
            f"`action` cannot be {action!r}.{near_matches(str(action), get_args(MonitorAction))}"
        )
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError("The prompt must be text, and not blank.")
    if to is not None and action != "stop":  # Before spending; but nothing may stand in the way of a stop.
        await asyncio.to_thread(ResultsFolder, to)
    variable = f"cargo-heartbeat-{name}-{(await client.get_workspace()).uuid[:8]}"
    findings: dict[str, object] = {}

    async def hand_over(chat: Chat, new: list[Reply], every: list[Reply]) -> None:
        if to is not None:  # The whole chat each time, so that a repeat adds no line.
            file = f"{name}-{chat.created_at:%Y-%m-%dT%H%M%S}-{chat.uuid[:8]}.jsonl"
            rows = [reply.model_dump(mode="json") for reply in every]
            folder = await asyncio.to_thread(ResultsFolder, to)
            await asyncio.to_thread(folder.write, file, Reply.model_fields, [*rows])
        findings.update(
            (reply.message_uuid, found) for reply in new if (found := _finding(is_finding, reply))
        )
        await events.deliver(
            [
                events.unique(
                    "heartbeat.failed" if reply.error else "heartbeat.finding",
                    "monitor",
                    name,
                    reply.message_uuid,
                    monitor=name,
                    chat=chat.uuid,
                    message=reply.message_uuid,
                    written_at=reply.created_at.isoformat(),
                )
                for reply in new
                if reply.error or reply.message_uuid in findings
            ]
        )

    async def save(cursors: dict[str, str]) -> None:
        await Variable.aset(variable, dict(cursors), tags=["cargo"], overwrite=True)

    async with _alone(variable):
        stored = await Variable.aget(variable)
        cursors = stored if isinstance(stored, dict) else {}
        monitor = Monitor(client, name, cursors, save, hand_over, settle, has_run=stored is not None)
        try:
            await monitor.tend(agent, prompt, action)
        finally:
            what, replies = f"Replies collected from monitor {name}", monitor.result.replies
            await add_payments({reply.message_uuid: payment(what, reply.credits) for reply in replies})
            show_heartbeat(name, monitor.result, findings, agent if isinstance(agent, Agent) else None)
    get_run_logger().info("%s", headline(monitor.result, findings))
    return monitor.result


def _finding(judge: Callable[[Reply], object] | None, reply: Reply) -> object:
    """What `judge` finds in a reply, or None."""
    try:
        return (judge(reply) or None) if judge and not reply.error else None
    except Exception as error:  # Raising would leave the chat spending, with its cursor stuck at this reply.
        get_run_logger().warning("is_finding raised %s, so the reply counts as one.", type(error).__name__)
        return True


@contextlib.asynccontextmanager
async def _alone(name: str) -> AsyncIterator[None]:
    """Exclude the other runs of a monitor, with a concurrency limit.

    A variable has no lock of its own. The lease of a worker that died runs out.
    """
    async with get_client() as prefect:
        with contextlib.suppress(ObjectAlreadyExists):
            await prefect.create_global_concurrency_limit(GlobalConcurrencyLimitCreate(name=name, limit=1))
    async with holding_slots(name, lease=_LEASE_SECONDS):
        yield
