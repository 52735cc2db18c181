"""Removing an evaluation's scratch agent, once nothing that was paid for is only in its chats."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from datetime import UTC, datetime

from cargo_prefect.api.agents import Agent
from cargo_prefect.api.base import payload
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError
from cargo_prefect.api.lock import lock
from cargo_prefect.batch.options import BatchRequest, Hooks
from cargo_prefect.batch.scratch_agent import ScratchAgent, job_of, name_for, remove_scratch_agents
from cargo_prefect.batch.session import open_session

_ABANDONED_AFTER = 3600.0
# Prefect kills a cancelled run's process soon after it has signalled it.
_SECONDS_AFTER_CANCEL = 10.0


@contextlib.asynccontextmanager
async def scratch_agent(
    client: CargoClient, request: BatchRequest, hooks: Hooks
) -> AsyncIterator[ScratchAgent]:
    """Have the job and its scratch agent to oneself, and remove that afterwards.

    After a signal alone it stays, with any open messages, for the job's next run to pick up.
    """

    async def tell_of_wait() -> None:
        hooks.notice(
            f"Another run is evaluating in job {request.job!r}. Waiting until it ends, or goes silent."
        )

    async with lock(client, name_for(request.job), tell_of_wait):
        scratch = await ScratchAgent.open(client, request.job, request.settle)
        try:
            yield scratch
        except Exception:
            await _remove(client, request, hooks, scratch)
            raise
        except BaseException:
            try:
                async with asyncio.timeout(_SECONDS_AFTER_CANCEL):
                    if await hooks.is_cancelled(True):
                        await _remove(client, request, hooks, scratch)
                    else:
                        hooks.notice(_kept(scratch.agent, request.job, "The evaluation was interrupted."))
            except TimeoutError:
                hooks.notice(_kept(scratch.agent, request.job, "There was no time left to remove it."))
            raise
        await _remove(client, request, hooks, scratch)


async def remove_abandoned(
    client: CargoClient, agents: Iterable[Agent], like: BatchRequest, hooks: Hooks
) -> None:
    """Remove those of `agents` that killed evaluations left, and that have been silent for an hour.

    Args:
        like: Gives the journal and the timeouts with which their open messages are collected.
    """
    since = datetime.fromtimestamp(client.now() - _ABANDONED_AFTER, UTC)
    for agent in agents:
        if (job := job_of(agent)) is None or not (agent.created_at and agent.created_at < since):
            continue
        if not await anext(client.iter_chats(payload(agent_uuid=agent.uuid, created_after=since)), None):
            async with scratch_agent(client, replace(like, job=job), hooks):
                pass


async def _remove(client: CargoClient, request: BatchRequest, hooks: Hooks, scratch: ScratchAgent) -> None:
    """Remove the scratch agent, or else say why it stays. The evaluation's own outcome matters more."""
    try:
        has_chats = await anext(client.iter_chats({"agentUuid": scratch.agent.uuid}), None)
        if not (reason := has_chats and await _store_answers(client, request, hooks, scratch)):
            return await remove_scratch_agents(client, request.job, scratch.agent)
    except CargoError as error:
        reason = str(error)
    return hooks.notice(_kept(scratch.agent, request.job, reason))


async def _store_answers(
    client: CargoClient, request: BatchRequest, hooks: Hooks, scratch: ScratchAgent
) -> str | None:
    """Collect whatever any run of the job has left open, and store it on Cargo. Returns why not, if not."""
    nothing = BatchRequest(
        scratch.agent,
        [],
        prompt="{prompt}",
        job=request.job,
        record_timeout=request.record_timeout,
        settle=request.settle,
        on_agent_change="ask_again",
        journal=request.journal,
    )
    quiet = Hooks(hooks.scope, notice=hooks.notice, paid=hooks.paid)  # It goes on after a cancel.
    variant = scratch.variant(scratch.agent.name, {"output": {"type": "text"}}, None)
    async with open_session(client, nothing, quiet, variant=variant) as session:
        if stop := (await session.collect()).stop:
            return stop.message
        if await session.journal.do(session.job.open_keys):
            return "Some of its answers cannot be read yet."
        if not await session.recovery.checkpoints.upload():
            return "Its chats are the only copy of the answers that other workers can find."
    return None


def _kept(agent: Agent, job: str, reason: str) -> str:
    return (
        f"The temporary agent {agent.name!r} stays on Cargo for now. {reason} A later evaluation removes it, "
        f"and so does forgetting the job {job!r}."
    )
