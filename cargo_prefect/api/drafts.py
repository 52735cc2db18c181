"""An agent's draft and history, and deploying.

The functions here pass settings around as Cargo's own JSON, secrets included, because a deploy must send
the true values back. Nothing that they return may be logged or handed to a user.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from pydantic.alias_generators import to_snake

from cargo_prefect.api.agents import AgentRef, changes
from cargo_prefect.api.base import JSON, payload, segment
from cargo_prefect.api.chats import Chats
from cargo_prefect.api.errors import InputError, NotFoundError, near_matches
from cargo_prefect.api.lock import OnWait, confirm_locks, lock
from cargo_prefect.api.once import SETTLE, create_once
from cargo_prefect.api.releases import Release
from cargo_prefect.api.transport import Transport

LISTS = ("actions", "resources", "capabilities", "mcpClients", "suggestedActions")
NULLABLE = ("output", "heartbeat", "evaluator")
MODEL = ("languageModelSlug", "integrationSlug", "connectorUuid", "temperature", "maxSteps", "withReasoning")
HARNESS = ("harnessSlug", "repository", "stateUuid", "envVars", "runAsUserUuid")
SETTINGS = ("systemPrompt", *MODEL, *NULLABLE, *LISTS, *HARNESS)


def settings_of(release: Mapping[str, Any], also: Sequence[str] = ()) -> JSON:
    """The fields of a release that a deploy takes. Each generation of Cargo refuses the other's nulls."""
    fields = {key: release[key] for key in (*SETTINGS, *also) if release.get(key) is not None}
    return {key: [] for key in LISTS} | dict.fromkeys(NULLABLE) | fields


def lock_agent(
    client: Chats, agent_uuid: str, on_wait: OnWait | None = None
) -> AbstractAsyncContextManager[None]:
    """The lock that is held from reading an agent to writing its draft or deploying it."""
    return lock(client, f"agent {agent_uuid}", on_wait)


async def read_release(client: Transport, uuid: str) -> JSON:
    release: JSON = (await client.request("GET", f"ai/releases/{segment(uuid)}", expect="release"))["release"]
    return release


async def read_draft(client: Transport, agent_uuid: str) -> JSON:
    """Read an agent's draft, unmasked.

    Reading the draft also creates it, which an update and a deploy both need.
    """
    reply = await client.request(
        "GET", "ai/releases/draft", query={"agentUuid": agent_uuid}, expect="release"
    )
    draft: JSON = reply["release"]
    return draft


async def read_deployed(client: Transport, agent_uuid: str) -> JSON | None:
    try:
        query = {"agentUuid": agent_uuid}
        reply = await client.request("GET", "ai/releases/deployed", query=query, expect="release")
    except NotFoundError:
        return None
    release: JSON | None = reply["release"]
    return release


async def write_draft(client: Transport, agent_uuid: str, fields: JSON) -> Release:
    await confirm_locks()
    body = {**fields, "agentUuid": agent_uuid}
    reply = await client.request("PUT", "ai/releases/draft/update", body=body, expect="release")
    return Release.parse(reply["release"])


async def publish(
    client: Transport,
    agent_uuid: str,
    settings: JSON,
    *,
    replacing: JSON | None,
    description: str | None,
    settle: float,
) -> Release:
    """Deploy `settings` in place of the live release `replacing`, once even if the reply is lost."""
    body = {**settings, **payload(agent_uuid=agent_uuid, description=description)}

    async def deploy() -> JSON:
        await confirm_locks()
        reply = await client.request("POST", "ai/releases/draft/deploy", body=body, expect="release")
        release: JSON = reply["release"]
        return release

    async def look() -> JSON | None:
        live = await read_deployed(client, agent_uuid)
        is_new = live is not None and live["uuid"] != (replacing or {}).get("uuid")
        return live if live and is_new and description in (None, live.get("description")) else None

    return Release.parse(await create_once(deploy, look, settle))


class Drafts(Chats):
    async def list_releases(self, agent: AgentRef, *, statuses: Sequence[str] | None = None) -> list[Release]:
        """List an agent's releases in the order of their deploys, with the draft last.

        Args:
            agent: The agent's name or uuid, or an `Agent`.
            statuses: Only those with one of these statuses: `draft`, `deployed` or `archived`.
        """
        filters = payload(agent_uuid=await self._agent_uuid(agent), statuses=statuses)
        releases = await self._all(Release, "releases", "GET", "ai/releases/list", filters)
        return sorted(releases, key=_deploy_order)

    async def get_draft(self, agent: AgentRef) -> Release:
        """Read an agent's draft, which it shares with Cargo's web editor.

        Args:
            agent: The agent's name or uuid, or an `Agent`.
        """
        return Release.parse(await read_draft(self, await self._agent_uuid(agent)))

    async def get_deployed_release(self, agent: AgentRef) -> Release | None:
        """Read the release that answers, or None if the agent was never deployed.

        Args:
            agent: The agent's name or uuid, or an `Agent`.
        """
        release = await read_deployed(self, (await self.get_agent(agent)).uuid)
        return Release.parse(release) if release else None

    async def update_draft(self, /, agent: AgentRef, **fields: Any) -> Release:
        """Change an agent's draft. Nothing goes live until it is deployed.

        Args:
            agent: The agent's name or uuid, or an `Agent`.
            **fields: A release's fields, such as `system_prompt` or `temperature`, with values in Cargo's
                form. A list replaces the whole list.
        """
        known = [to_snake(key) for key in (*SETTINGS, "options", "parentUuid")]
        for name in fields:
            if to_snake(name) not in known:
                raise InputError(f"A draft has no field {name!r}.{near_matches(name, known)}")
        uuid = await self._agent_uuid(agent)
        async with lock_agent(self, uuid):
            await read_draft(self, uuid)
            return await write_draft(self, uuid, changes(**{to_snake(k): v for k, v in fields.items()}))

    async def deploy_draft(
        self, agent: AgentRef, *, description: str | None = None, settle: float = SETTLE
    ) -> Release:
        """Make a new release of the whole draft, even if nothing has changed.

        Args:
            agent: The agent's name or uuid, or an `Agent`.
            description: A note to keep with the release.
            settle: Seconds to look for the result after a lost reply, before the request is sent again.
        """
        uuid = await self._agent_uuid(agent)
        async with lock_agent(self, uuid):
            settings, live = settings_of(await read_draft(self, uuid)), await read_deployed(self, uuid)
            return await publish(self, uuid, settings, replacing=live, description=description, settle=settle)


def _deploy_order(release: Release) -> tuple[bool, bool, float]:
    moment = release.deployed_at or release.created_at
    return release.status == "draft", release.status == "deployed", moment.timestamp() if moment else 0
