"""Agents, and finding one by its name."""

import re
from datetime import datetime

from cargo_prefect.api.base import JSON, Model, Resource, segment
from cargo_prefect.api.errors import InputError, NotFoundError, near_matches
from cargo_prefect.api.releases import Release

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


class Agent(Model):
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
        return await self._many(Agent, "agents", "GET", "ai/agents/list")

    async def get_agent(self, agent: AgentRef) -> Agent:
        """The agent as it is now, given its name, its uuid or an older copy."""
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


def agent_named(name: str, agents: list[Agent]) -> Agent | None:
    """Names are not unique on Cargo, and picking one of two would spend on the wrong agent."""
    matches = [agent for agent in agents if agent.name == name]
    if len(matches) > 1:
        uuids = ", ".join(agent.uuid for agent in matches)
        raise InputError(f"{len(matches)} agents are named {name!r}: {uuids}. Use a uuid, or rename them.")
    return matches[0] if matches else None
