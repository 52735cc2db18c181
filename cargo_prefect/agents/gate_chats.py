"""Finding and removing what a gate has made on Cargo: its scratch agent and its chats.

Earlier versions opened a gate's chats on the agent itself, all under one name. Their answers are reused,
and they are deleted like the others: at once if they have a heartbeat, which would keep them spending.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable

from cargo_prefect.agents.diff import differing
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.base import JSON
from cargo_prefect.api.chats import Chat
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.concurrency import map_concurrently
from cargo_prefect.api.drafts import lock_agent
from cargo_prefect.api.errors import CargoError, UnavailableError
from cargo_prefect.api.lock import confirm_locks
from cargo_prefect.api.secrets import mask
from cargo_prefect.chat.handle import MessageHandle
from cargo_prefect.chat.outgoing import first_exchange
from cargo_prefect.chat.scratch import MESSAGE_LISTS, find_scratch_agents

CHAT_NAME = "cargo-prefect gate"

_ABANDONED_AFTER = 3600.0


class GateChats:
    """The chats of one agent's gate, whichever apply opened them."""

    def __init__(self, client: CargoClient, agent: Agent) -> None:
        self._client, self._agent = client, agent
        self._live = agent.deployed_release.to_json() if agent.deployed_release else {}
        self._beating: list[Chat] = []
        self.scratch_name = f"{CHAT_NAME} {agent.uuid}"
        self.opened: set[str] = set()
        """The chats that this apply has used, which Cargo may not list yet."""

    async def answers_on_agent(self, settings: JSON, harness: JSON | None) -> dict[str, list[MessageHandle]]:
        """By prompt, what the chats on the agent itself have already asked of this same candidate."""
        paid: dict[str, list[MessageHandle]] = defaultdict(list)
        asked = mask(settings)
        # A reply shows the lists that it used, and Cargo may have added the release's own to them.
        added = asked | {
            key: [*self._live[key], *(item for item in asked[key] if item not in self._live[key])]
            for key in MESSAGE_LISTS
            if self._live.get(key)
        }
        chats = await self._on_agent()
        self._beating = self._with_heartbeat(chats)
        # Those chats never had more of a harness than its slug.
        for chat in chats if len(harness or ()) <= 1 else ():
            question, reply = await first_exchange(self._client, chat) or (None, None)
            if question and reply and (reply.status == "success" or not reply.is_final):
                used = {key: reply.to_json().get(key) for key in asked}
                if not (differing(used, asked) and differing(used, added)):
                    handle = MessageHandle(
                        agent_name=self._agent.name,
                        agent_url=self._agent.url,
                        chat_uuid=chat.uuid,
                        question_uuid=question.uuid,
                        reply_uuid=reply.uuid,
                        opened_chat=True,
                        release_uuid=chat.release_uuid,
                    )
                    paid[question.text].append(handle)
        return paid

    async def end_heartbeats(self) -> None:
        """Delete those chats that `answers_on_agent` found with a heartbeat."""
        await self._delete(self._beating)

    async def remove(self) -> None:
        """Stop and delete all the chats, and the scratch agent. The caller holds the agent's lock."""
        await confirm_locks()
        scratch = find_scratch_agents(await self._client.list_agents(), self.scratch_name)
        await self._delete(await self._on_agent() + await self._on_scratch(scratch), self.opened)
        await map_concurrently(self._client.delete_agent, scratch)

    async def remove_if_abandoned(self, agents: list[Agent], *, has_gate: bool) -> None:
        """Remove what an interrupted gate left, once it is old. New chats may be a gate's that will go on.

        Args:
            agents: The workspace's agents, which the caller has already listed.
            has_gate: Whether the spec has a gate. If not, only a heartbeat is worth a request.
        """
        scratch = find_scratch_agents(agents, self.scratch_name)
        on_agent = await self._on_agent() if has_gate or self._live.get("heartbeat") else []
        await self._delete(self._with_heartbeat(on_agent))
        if await self._is_abandoned(on_agent, scratch):
            async with lock_agent(self._client, self._agent.uuid):
                scratch = find_scratch_agents(await self._client.list_agents(), self.scratch_name)
                if await self._is_abandoned(on_agent, scratch):
                    await self.remove()

    async def _is_abandoned(self, on_agent: list[Chat], scratch: list[Agent]) -> bool:
        made: list[Agent | Chat] = [*scratch, *on_agent, *await self._on_scratch(scratch)]
        ages = [self._client.now() - each.created_at.timestamp() for each in made if each.created_at]
        return min(ages, default=0) > _ABANDONED_AFTER

    async def _on_agent(self) -> list[Chat]:
        filters = {"agentUuid": self._agent.uuid, "name": CHAT_NAME}
        return [chat async for chat in self._client.iter_chats(filters)]

    async def _on_scratch(self, scratch: list[Agent]) -> list[Chat]:
        return [
            chat for agent in scratch async for chat in self._client.iter_chats({"agentUuid": agent.uuid})
        ]

    def _with_heartbeat(self, chats: list[Chat]) -> list[Chat]:
        return [chat for chat in chats if chat.heartbeat or self._live.get("heartbeat")]

    async def _delete(self, chats: list[Chat], also: Iterable[str] = ()) -> None:
        last = [chat.last_message for chat in chats if chat.last_message]
        with contextlib.suppress(CargoError):  # The chats must go in any case.
            await self._client.cancel_messages([message.uuid for message in last if not message.is_final])

        async def delete(uuid: str) -> str | None:
            try:
                await self._client.delete_chat(uuid)
            except CargoError as error:
                return f"{uuid} ({error})"
            return None

        uuids = sorted({chat.uuid for chat in chats} | set(also))
        if left := [failure for failure in await map_concurrently(delete, uuids) if failure]:
            raise UnavailableError(
                f"Could not delete {len(left)} of the gate's chats of agent {self._agent.name!r}, such as "
                f"{left[0]}. Apply again, or delete them in Cargo."
            )
