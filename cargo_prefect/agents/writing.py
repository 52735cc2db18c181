"""The steps that write a `DesiredAgent` to Cargo, apart from its release."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from cargo_prefect.agents.desired import DesiredAgent, find_agent, read_again, visible_name
from cargo_prefect.agents.diff import differing
from cargo_prefect.agents.events import OnEvent, waiting_notice
from cargo_prefect.agents.knowledge_upload import record_origins, store_knowledge
from cargo_prefect.api.agents import Agent, post_agent
from cargo_prefect.api.base import JSON, payload
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.drafts import lock_agent
from cargo_prefect.api.lock import confirm_locks, lock
from cargo_prefect.api.resolve_secrets import BlockResolver


@contextlib.asynccontextmanager
async def locked(
    client: CargoClient,
    seen: DesiredAgent,
    resolve_block: BlockResolver | None,
    settle: float,
    on_event: OnEvent | None,
) -> AsyncIterator[tuple[DesiredAgent, Agent]]:
    """Create the agent if it is missing, take its lock, and read it again as it now stands."""
    spec, is_new = seen.spec, False
    on_wait = waiting_notice(on_event, spec.name)
    if (agent := seen.found.agent) is None:
        async with lock(client, f"agent named {visible_name(spec.name)}", on_wait):
            found = await find_agent(client, spec)
            if (agent := found.agent) is None:
                agent, is_new = await _create_agent(client, seen, found.workspace_agents, settle), True
    async with lock_agent(client, agent.uuid, on_wait):
        yield await read_again(client, seen, agent.uuid, resolve_block, is_new=is_new)


async def store_files(
    client: CargoClient,
    agent: Agent,
    desired: DesiredAgent,
    settle: float,
    index_timeout: float,
    on_event: OnEvent | None,
) -> DesiredAgent:
    """Create the agent's output folder and files, and return `desired` with their true uuids.

    None of this changes what a live agent does.
    """
    folder, knowledge = desired.output_folder, desired.knowledge
    if folder:
        folder = await desired.index.ensure_folder(folder, "file", settle)
    if knowledge:
        knowledge = await store_knowledge(client, agent.uuid, knowledge, index_timeout, on_event)
        await record_origins(client, agent.uuid, knowledge, on_event)
    return replace(desired, output_folder=folder, knowledge=knowledge)


async def update_profile(client: CargoClient, agent: Agent, desired: DesiredAgent, settle: float) -> Agent:
    """Write those of the agent's own fields that the spec changes."""
    if not desired.changed_profile:
        return agent
    profile = await _profile_with_folder(desired, settle)
    await confirm_locks()
    body = {key: profile[key] for key in differing(desired.present_profile, profile)}
    reply = await client.request("PUT", f"ai/agents/{agent.uuid}", body=body, expect="agent")
    return Agent.parse(reply["agent"])


async def _create_agent(
    client: CargoClient, desired: DesiredAgent, existing: Sequence[Agent], settle: float
) -> Agent:
    """Create the agent without its triggers, which would fire before it has passed its gate."""
    profile = await _profile_with_folder(desired, settle)
    await confirm_locks()
    fields = payload(
        name=desired.spec.name,
        description=profile.get("description"),
        icon=profile.get("icon"),
        folder_uuid=profile.get("folderUuid"),
    )
    return await post_agent(client, fields, existing, settle)


async def _profile_with_folder(desired: DesiredAgent, settle: float) -> JSON:
    """The desired profile, once the folder that it names exists."""
    if not (folder := desired.profile.get("folderUuid")):
        return desired.profile
    return desired.profile | {"folderUuid": await desired.index.ensure_folder(folder, "agent", settle)}
