"""Cargo's helpers for writing prompts. Those that ask a model may spend, so none of them is repeated."""

from cargo_prefect.api.agents import KEEP, AgentRef, Agents
from cargo_prefect.api.base import JSON, Model, payload
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.mcp import Actions, Capabilities, Resources, equipment
from cargo_prefect.api.transport import Transport


class Suggestion(Model):
    """A follow-up question that Cargo suggests.

    Attributes:
        text: The question.
        actions: The actions that answering it would use, in Cargo's form.
    """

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
        """Have Cargo rewrite a prompt, and return the new text. This may spend credits.

        Args:
            prompt: The text to improve.
        """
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
        """Render a system prompt's `{{…}}` references as Cargo would. Nothing is scored.

        Args:
            prompt: The system prompt.
            actions: The actions that it may refer to, written as in an `AgentSpec`.
            resources: The resources that it may refer to.
            capabilities: The capabilities that it may refer to.
        """
        lists = await equipment(actions=actions, resources=resources, capabilities=capabilities)
        return await render(self, prompt, lists)

    async def generate_json_schema(self, prompt: str, *, system_prompt: str | None = None) -> JSON:
        """Have Cargo write a JSON Schema for an answer. This may spend credits.

        Args:
            prompt: A description of the answer that you want.
            system_prompt: The system prompt of the agent that will answer, as context.
        """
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
        """Have Cargo suggest follow-up questions for an agent, a reply or a prompt. This may spend credits.

        Args:
            agent: The name or uuid of the agent that they are for.
            message_uuid: A reply that they should follow.
            system_prompt: A system prompt that they should suit.
            context_prompt: Other text that they should take into account.
            actions: The actions that they may use, written as in an `AgentSpec`.
            resources: The resources that they may use.
            capabilities: The capabilities that they may use.
            cache_key: Passed to Cargo as its `cacheKey`.
        """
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
