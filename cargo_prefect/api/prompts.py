"""Cargo's helpers for writing prompts. Those that ask a model may spend, so none of them is repeated."""

from cargo_prefect.api.agents import KEEP, AgentRef, Agents
from cargo_prefect.api.base import JSON, Model, payload
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.mcp import Actions, Capabilities, Resources, equipment
from cargo_prefect.api.transport import Transport


class Suggestion(Model):
    text: str
    actions: list[JSON] = []


async def render(client: Transport, prompt: str, equipped: JSON) -> str:
    """`prompt` with its references filled in from the actions, resources and capabilities in `equipped`."""
    body = {"prompt": prompt, **{key: equipped[key] for key in ("actions", "resources", "capabilities")}}
    reply = await client.request("POST", "ai/prompts/evaluate", body=body, safe=True) or {}
    if reply.get("errorMessage") or not isinstance(reply.get("prompt"), str):
        raise InputError(
            f"Cargo cannot render the system prompt ({str(reply.get('errorMessage'))[:300]}). "
            "It evaluates everything between {{ and }}."
        )
    return str(reply["prompt"])


class Prompts(Agents):
    async def optimize_prompt(self, prompt: str) -> str:
        """Cargo's rewrite of a prompt."""
        reply = await self.request("POST", "ai/prompts/optimize", body={"prompt": prompt}, expect="prompt")
        return str(reply["prompt"])

    async def evaluate_prompt(
        self,
        prompt: str,
        *,
        actions: Actions = (),
        resources: Resources = (),
        capabilities: Capabilities = (),
    ) -> str:
        """A system prompt with its `{{…}}` references rendered. Nothing is scored."""
        lists = await equipment(actions=actions, resources=resources, capabilities=capabilities)
        return await render(self, prompt, lists)

    async def generate_json_schema(self, prompt: str, *, system_prompt: str | None = None) -> JSON:
        """A JSON Schema for the answer that `prompt` describes."""
        body = payload(prompt=prompt, system_prompt=system_prompt)
        reply = await self.request("POST", "ai/prompts/generateJsonSchema", body=body, expect="jsonSchema")
        return dict(reply["jsonSchema"])

    async def generate_suggested_actions(
        self,
        agent: AgentRef | None = None,
        *,
        message_uuid: str | None = None,
        system_prompt: str | None = None,
        context_prompt: str | None = None,
        actions: Actions = (),
        resources: Resources = (),
        capabilities: Capabilities = (),
        cache_key: str | None = None,
    ) -> list[Suggestion]:
        """Follow-up questions for an agent, a reply or a prompt."""
        body = payload(
            agent_uuid=await self._agent_uuid(agent) if agent else None,
            message_uuid=message_uuid,
            system_prompt=system_prompt,
            context_prompt=context_prompt,
            cache_key=cache_key,
        ) | await equipment(
            actions=actions or KEEP, resources=resources or KEEP, capabilities=capabilities or KEEP
        )
        path = "ai/suggestedActions/generate"
        return await self._many(Suggestion, "suggestedActions", "POST", path, body=body)
