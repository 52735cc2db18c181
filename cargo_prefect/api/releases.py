"""Releases: the versions of an agent's settings."""

from datetime import datetime

from cargo_prefect.api.base import JSON, Model, Resource, segment


class Release(Model):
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
        """One release, with its secrets masked."""
        return await self._one(Release, "release", "GET", f"ai/releases/{segment(uuid)}")
