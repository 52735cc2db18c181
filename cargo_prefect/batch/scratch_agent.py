"""The temporary agent on which an evaluation's job is answered, and the settings that it is asked with.

It is never deployed, and its draft has no actions or knowledge: each message carries all of its settings.
Its name and description are a stored format.
"""

import contextlib
import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from cargo_prefect.api.agents import Agent
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.concurrency import map_concurrently
from cargo_prefect.api.content import agent_folder
from cargo_prefect.api.errors import InputError, PermissionDeniedError
from cargo_prefect.api.lock import confirm_locks, is_locked_here, lock
from cargo_prefect.api.releases import Release
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.outgoing import Destination
from cargo_prefect.chat.scratch import find_scratch_agents, scratch_destination

VARIANT_MARK = "v"
"""Starts a variant's digest, which a deployed agent's, being hexadecimal, never does."""

_NAME = "cargo-prefect evaluation"
_PURPOSE = re.compile(r'Answers the evaluation job (".*"), and is removed when that is over\.')
_DELETED_AT_ONCE = 32


@dataclass(frozen=True, repr=False)
class Variant:
    """Settings that no release has, as a bulk run asks them of the scratch agent."""

    agent: Agent
    """The scratch agent, as if its draft were live and had the settings."""
    settings: JSON
    """What each message carries, secrets included."""
    digest: str
    """Variants with one digest share their answers."""
    began_at: float | None
    """When its evaluation began, on Cargo's clock, if a cancellation since then is to stop it."""


@dataclass(frozen=True)
class ScratchAgent:
    """One job's scratch agent. Whoever makes or removes it holds the lock on `name_for(job)`."""

    agent: Agent
    draft_uuid: str

    @classmethod
    async def open(cls, client: CargoClient, job: str, settle: float) -> ScratchAgent:
        """The job's scratch agent, which is created unless an interrupted run has left it."""
        purpose = f"Answers the evaluation job {json.dumps(job)}, and is removed when that is over."
        made: Destination = await scratch_destination(client, name_for(job), purpose, {}, None, settle)
        assert made.agent_uuid
        assert made.release_uuid
        return cls(await client.get_agent(made.agent_uuid), made.release_uuid)

    def variant(self, name: str, settings: JSON, identity: object, began_at: float | None = None) -> Variant:
        """
        Args:
            name: Of the agent that it is a variant of.
            identity: JSON that differs between any two variants whose answers may differ.
        """
        release = Release.parse({**settings, "uuid": self.draft_uuid})
        agent = self.agent.model_copy(update={"name": name, "deployed_release": release})
        return Variant(agent, settings, VARIANT_MARK + digest(identity)[:11], began_at)


def name_for(job: str) -> str:
    return f"{_NAME} {digest(job)[:16]}"


def job_of(agent: Agent) -> str | None:
    """The job whose scratch agent this is, if it is one."""
    if purpose := _PURPOSE.fullmatch(agent.description or ""):
        with contextlib.suppress(ValueError):
            job: str = json.loads(purpose[1])
            return job if agent.name == name_for(job) else None
    return None


@contextlib.asynccontextmanager
async def unless_evaluating(client: CargoClient, job: str) -> AsyncIterator[None]:
    """Keep evaluations away from a job, and then remove any scratch agent. Raises if one is under way."""

    async def refuse() -> None:
        raise InputError(f"Job {job!r} is being evaluated. Cancel it, or wait for it to end.")

    if not find_scratch_agents(await client.list_agents(), name_for(job)):
        yield
        return
    if is_locked_here(client, name_for(job)):
        await refuse()
    async with lock(client, name_for(job), refuse):
        yield
        await remove_scratch_agents(client, job)


async def remove_scratch_agents(client: CargoClient, job: str, known: Agent | None = None) -> None:
    """Delete a job's scratch agents, with their chats and files. `known` may not be listed yet."""
    listed = find_scratch_agents(await client.list_agents(), name_for(job))
    for uuid in dict.fromkeys(agent.uuid for agent in [*listed, *([known] if known else [])]):
        chats = [chat.uuid async for chat in client.iter_chats({"agentUuid": uuid})]
        await confirm_locks()
        await map_concurrently(client.delete_chat, chats, _DELETED_AT_ONCE)
        with contextlib.suppress(PermissionDeniedError):  # Such a token has stored no files.
            files = await client.find_files(agent_folder(uuid))
            await map_concurrently(client.delete_file, [file.uuid for file in files])
            folders = await client.list_folders("file")
            await map_concurrently(client.delete_folder, [each.uuid for each in folders if each.name == uuid])
        await confirm_locks()
        await client.delete_agent(uuid)  # Last, since it is what leads to the rest.
