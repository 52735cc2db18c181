"""What an agent, or the token's user, has had Cargo remember."""

from datetime import datetime

from pydantic import Field

from cargo_prefect.api.agents import AgentRef, Agents
from cargo_prefect.api.base import JSON, Model, segment
from cargo_prefect.api.errors import InputError


class Memory(Model):
    """Something that Cargo remembers between chats.

    Attributes:
        mem0_id: Its id.
        content: What is remembered.
        scope: Whose it is: `agent` or `user`.
        agent_uuid: The agent, if it is an agent's.
        created_at: When it was created.
    """

    mem0_id: str = Field(alias="mem0Id")
    content: str
    scope: str
    agent_uuid: str | None = None
    created_at: datetime | None = None


class Memories(Agents):
    async def list_memories(self, agent: AgentRef | None = None) -> list[Memory]:
        """List what an agent, or the token's user, has had Cargo remember.

        Args:
            agent: The agent's name or uuid. Without it, the user's memories are listed.
        """
        return await self._many(Memory, "memories", "GET", "ai/memories/list", query=await self._scope(agent))

    async def update_memory(self, mem0_id: str, content: str, *, agent: AgentRef | None = None) -> None:
        """Rewrite a memory.

        Args:
            mem0_id: The memory's id, from `list_memories`.
            content: Its new text.
            agent: The name or uuid of the agent whose memory it is. Leave it out for one of the user's.
        """
        body = {**await self._scope(agent), "content": content}
        await self.request("PUT", f"ai/memories/{segment(mem0_id)}", body=body)

    async def delete_memory(self, mem0_id: str, *, agent: AgentRef | None = None) -> None:
        """Forget a memory. One that is not in this scope is an error, as it may live on in another.

        Args:
            mem0_id: The memory's id, from `list_memories`.
            agent: The name or uuid of the agent whose memory it is. Leave it out for one of the user's.
        """
        scope = await self._scope(agent)
        known = await self._many(Memory, "memories", "GET", "ai/memories/list", query=scope)
        if mem0_id not in (memory.mem0_id for memory in known):
            owner = "This agent" if agent else "The user"
            raise InputError(f"{owner} has no memory {mem0_id!r}. An agent's memory needs its `agent`.")
        await self._delete(f"ai/memories/{segment(mem0_id)}", query=scope)

    async def _scope(self, agent: AgentRef | None) -> JSON:
        if agent is None:
            return {"scope": "user"}
        return {"scope": "agent", "agentUuid": await self._agent_uuid(agent)}
