"""Agents, and finding one by its name."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import Enum
from typing import Any

from pydantic.alias_generators import to_camel

from cargo_prefect.api.base import JSON, Model, Resource, payload, segment
from cargo_prefect.api.errors import InputError, NotFoundError, near_matches
from cargo_prefect.api.once import SETTLE, create_once
from cargo_prefect.api.releases import Release

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
DEFAULT_ICON = {"color": "blue", "face": "🤖"}


class Keep(Enum):
    """The default of an update's field, since None clears it."""

    KEEP = "keep"


KEEP = Keep.KEEP


def changes(**fields: Any) -> JSON:
    """An update's body in Cargo's spelling. Unlike `payload`, it sends None."""
    return {to_camel(name): value for name, value in fields.items() if value is not KEEP}


class Agent(Model):
    """An agent on Cargo. Its prompt, model and equipment are in its releases.

    Attributes:
        uuid: Its id, which survives a rename.
        workspace_uuid: The workspace that it belongs to.
        name: Its name. Cargo lets two agents share one.
        description: What Cargo shows under its name.
        icon: Its `face`, an emoji, and `color`.
        folder_uuid: The folder that holds it, or None at the top.
        triggers: The schedules and connector events that start it, in Cargo's form.
        deployed_release: The release that answers, or None if it was never deployed.
        created_at: When it was created.
    """

    uuid: str
    workspace_uuid: str
    name: str
    description: str | None = None
    icon: JSON | None = None
    folder_uuid: str | None = None
    triggers: list[JSON] = []
    deployed_release: Release | None = None
    created_at: datetime | None = None

    @property
    def url(self) -> str:
        """The agent's page in Cargo."""
        return (
            f"https://app.getcargo.io/workspaces/{segment(self.workspace_uuid)}/agents/{segment(self.uuid)}"
        )

    def live_release(self) -> Release:
        if self.deployed_release is None:
            raise InputError(f"Agent {self.name!r} has no deployed release. Deploy it first.")
        return self.deployed_release


AgentRef = str | Agent


class Agents(Resource):
    async def list_agents(self) -> list[Agent]:
        """Every agent of the workspace."""
        return [Agent.parse(agent) for agent in await read_agents(self)]

    async def get_agent(self, agent: AgentRef) -> Agent:
        """Read an agent as it is now.

        Args:
            agent: The agent's name or uuid, or an older copy of it. A name that two agents share is an
                error.
        """
        wanted = agent.uuid if isinstance(agent, Agent) else str(agent)
        if UUID.fullmatch(wanted):
            try:
                return await self._one(Agent, "agent", "GET", f"ai/agents/{wanted.lower()}")
            except NotFoundError:
                raise InputError(f"This workspace has no agent with the uuid {wanted}.") from None
        agents = await self.list_agents()
        if found := agent_named(wanted, agents):
            return found
        raise InputError(f"No agent is named {wanted!r}.{near_matches(wanted, (a.name for a in agents))}")

    async def create_agent(
        self,
        name: str,
        *,
        description: str | None = None,
        icon: Mapping[str, str] | None = None,
        folder_uuid: str | None = None,
        triggers: Sequence[Mapping[str, Any]] | None = None,
        settle: float = SETTLE,
    ) -> Agent:
        """Create an empty agent, once even if the reply is lost. `apply_agent` also sets it up and deploys
        it.

        Args:
            name: The agent's name. Cargo lets two agents share one, so this does not find an existing
                agent.
            description: What Cargo shows under its name.
            icon: Such as `{"color": "blue", "face": "🤖"}`, which is the default.
            folder_uuid: A folder of the kind `agent` to put it in.
            triggers: Schedules or connector events that start it, in Cargo's form.
            settle: Seconds to look for the result after a lost reply, before the request is sent again.
        """
        body = payload(
            name=name, description=description, icon=icon, folder_uuid=folder_uuid, triggers=triggers
        )
        return await post_agent(self, body, await self.list_agents(), settle)

    async def update_agent(
        self,
        agent: AgentRef,
        *,
        name: str | Keep = KEEP,
        description: str | Keep | None = KEEP,
        icon: Mapping[str, str] | Keep = KEEP,
        folder_uuid: str | Keep | None = KEEP,
        triggers: Sequence[Mapping[str, Any]] | Keep = KEEP,
    ) -> Agent:
        """Change an agent's own fields. Those that are left out stay, and no release is made.

        Args:
            agent: The agent's name or uuid, or an `Agent`.
            name: Its new name.
            description: Its new description. None clears it.
            icon: Such as `{"color": "blue", "face": "🤖"}`.
            folder_uuid: The folder to move it to. None moves it to the top.
            triggers: All of its triggers, in Cargo's form. They replace the present ones.
        """
        body = changes(name=name, description=description, icon=icon, folder_uuid=folder_uuid)
        if triggers is not KEEP:
            body["triggers"] = [without_schedule_id(trigger) for trigger in triggers]
        return await self._one(Agent, "agent", "PUT", f"ai/agents/{await self._agent_uuid(agent)}", body=body)

    async def delete_agent(self, agent: AgentRef) -> None:
        """Delete an agent. Its stored knowledge files stay.

        Args:
            agent: The agent's name or uuid, or an `Agent`.
        """
        await self._delete(f"ai/agents/{await self._agent_uuid(agent)}")

    async def _agent_uuid(self, agent: AgentRef) -> str:
        """An agent's uuid. That takes a request only for a name."""
        wanted = agent.uuid if isinstance(agent, Agent) else str(agent)
        return wanted.lower() if UUID.fullmatch(wanted) else (await self.get_agent(wanted)).uuid


async def read_agents(client: Agents) -> list[JSON]:
    """Read every agent of the workspace, unmasked."""
    agents: list[JSON] = (await client.request("GET", "ai/agents/list", expect="agents"))["agents"]
    # They show whose workspace the token reaches, so the first write need not ask.
    if client.workspace_uuid and {a.get("workspaceUuid") for a in agents} == {client.workspace_uuid.lower()}:
        client._workspace_checked = True
    return agents


async def post_agent(client: Agents, fields: JSON, existing: Sequence[Agent], settle: float) -> Agent:
    """Create an agent, once even if the reply is lost. `existing` are the agents as just listed."""
    body = fields | {"icon": fields.get("icon") or DEFAULT_ICON}
    before = {agent.uuid for agent in existing}

    async def create() -> Agent:
        return Agent.parse((await client.request("POST", "ai/agents", body=body, expect="agent"))["agent"])

    async def look() -> Agent | None:
        agents = await client.list_agents()
        return next((a for a in agents if a.name == body["name"] and a.uuid not in before), None)

    return await create_once(create, look, settle)


def without_schedule_id(trigger: Mapping[str, Any]) -> JSON:
    """A trigger without its schedule's id.

    Cargo adds this id to a cron trigger, and does not take it back.
    """
    return {key: value for key, value in trigger.items() if key != "temporalScheduleWorkflowId"}


def agent_named(name: str, agents: list[Agent]) -> Agent | None:
    """The agent of this name, if there is one. Raises if there are more.

    Names are not unique on Cargo, and picking one of two would spend on the wrong agent.
    """
    matches = [agent for agent in agents if agent.name == name]
    if len(matches) > 1:
        uuids = ", ".join(agent.uuid for agent in matches)
        raise InputError(f"{len(matches)} agents are named {name!r}: {uuids}. Use a uuid, or rename them.")
    return matches[0] if matches else None
