"""Releases: the versions of an agent's settings."""

from datetime import datetime

from cargo_prefect.api.base import JSON, Model, Resource, segment


class Release(Model):
    """One version of an agent's settings. Its lists and objects are in Cargo's form.

    Attributes:
        uuid: Its id.
        agent_uuid: The agent that it belongs to.
        status: `draft`, `deployed` or `archived`.
        version: Such as `1.0.3`, which `rollback_agent` takes.
        description: The note that it was deployed with.
        system_prompt: The agent's standing instructions.
        integration_slug: The model's provider.
        connector_uuid: The connector that serves the model.
        language_model_slug: The model.
        temperature: How much its answers vary.
        max_steps: The most steps, such as tool calls, for one reply.
        with_reasoning: Whether the model reasons before it answers.
        actions: The tools, agents and connector actions that it may call.
        resources: The data models and files that it may use, its knowledge among them.
        capabilities: Its built-in abilities, such as `webSearch`.
        mcp_clients: The outside MCP servers that it may call.
        suggested_actions: The questions offered to people who open a chat.
        output: The format of its answers, with their schema.
        heartbeat: How often Cargo wakes each of its chats.
        evaluator: The rubric by which Cargo scores its replies.
        created_at: When it was created.
        deployed_at: When it went live.
    """

    uuid: str
    agent_uuid: str | None = None
    status: str | None = None
    version: str | None = None
    description: str | None = None
    system_prompt: str | None = None
    integration_slug: str | None = None
    connector_uuid: str | None = None
    language_model_slug: str | None = None
    temperature: float | None = None
    max_steps: int | None = None
    with_reasoning: bool | None = None
    actions: list[JSON] = []
    resources: list[JSON] = []
    capabilities: list[JSON] = []
    mcp_clients: list[JSON] = []
    suggested_actions: list[JSON] = []
    output: JSON | None = None
    heartbeat: JSON | None = None
    evaluator: JSON | None = None
    created_at: datetime | None = None
    deployed_at: datetime | None = None


class Releases(Resource):
    async def get_release(self, uuid: str) -> Release:
        """Read one release, with its secrets masked.

        Args:
            uuid: The release's uuid, from `list_releases`.
        """
        return await self._one(Release, "release", "GET", f"ai/releases/{segment(uuid)}")
