"""An agent's live release and its draft, unmasked, and the one way in which a release goes live."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cargo_prefect.agents.diff import Change, diff, differing
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.concurrency import both
from cargo_prefect.api.drafts import (
    HARNESS,
    MODEL,
    publish,
    read_deployed,
    read_draft,
    settings_of,
    write_draft,
)
from cargo_prefect.api.errors import DraftConflictError


@dataclass(frozen=True, repr=False)
class ReleaseState:
    """An agent's releases as they were read. An agent that does not exist yet has none."""

    live: JSON | None = None
    draft: JSON | None = None
    untouched: JSON | None = None
    """The draft, if nobody has edited it since Cargo made it."""

    def drafted(self, also: Sequence[str] = ()) -> JSON:
        return settings_of(self.draft or {}, also)

    def settled(self, also: Sequence[str] = ()) -> JSON:
        """The settings apart from anyone's unfinished edits.

        Before the first deploy these are a new draft's. Once that draft has been edited, Cargo's default
        model settings can no longer be told from chosen ones, so they stand.
        """
        if release := self.live or self.untouched:
            return settings_of(release, also)
        blank = {"systemPrompt": ""} if self.draft else {}
        return settings_of(blank | {key: value for key, value in self.drafted().items() if key in MODEL})


async def read_state(
    client: CargoClient, agent_uuid: str, *, draft: bool, is_new: bool = False
) -> ReleaseState:
    """Read the live release, and the draft if that is asked for or nothing is live."""
    if draft:
        live, read = await both(read_deployed(client, agent_uuid), read_draft(client, agent_uuid))
    elif (live := await read_deployed(client, agent_uuid)) is not None:
        return ReleaseState(live)
    else:
        read = await read_draft(client, agent_uuid)
    is_untouched = (is_new and live is None) or read.get("updatedAt") == read.get("createdAt")
    return ReleaseState(live, read, read if is_untouched else None)


async def current_agent(client: CargoClient, agent: Agent, state: ReleaseState) -> Agent:
    """`agent`, read again if another run deployed it before `state` was read."""
    known = agent.deployed_release.uuid if agent.deployed_release else None
    return agent if known == (state.live or {}).get("uuid") else await client.get_agent(agent)


async def go_live(
    client: CargoClient,
    agent: Agent,
    expected: ReleaseState,
    settings: JSON,
    description: str | None,
    *,
    force: bool,
    settle: float,
) -> Agent:
    """Deploy `settings` whole. Both releases are read again first, as a gate may have taken minutes."""
    live, draft = await both(read_deployed(client, agent.uuid), read_draft(client, agent.uuid))
    if (live or {}).get("uuid") != (expected.live or {}).get("uuid"):
        if live and not differing(settings_of(live, list(settings)), settings):
            return await client.get_agent(agent)
        raise DraftConflictError(f"Someone deployed agent {agent.name!r} meanwhile. Run again.")
    state = replace(expected, live=live, draft=draft)
    before = state.drafted(list(settings))
    if not force:
        refuse(agent.name, edits(state, settings))
    # A field that is left out may keep the draft's value, so what must go is cleared by name.
    cleared = {key: None for key in HARNESS if key in before or key in state.settled()}
    await publish(
        client, agent.uuid, cleared | settings, replacing=live, description=description, settle=settle
    )
    # A draft that outlives the deploy unchanged would look like someone's edits next time.
    if stale := differing(before, settings):
        deployed, draft = await both(client.get_agent(agent), read_draft(client, agent.uuid))
        if differing(before, settings_of(draft, list(settings))):
            return deployed
        await write_draft(client, agent.uuid, {key: settings.get(key) for key in stale})
    return await client.get_agent(agent)


def edits(state: ReleaseState, wanted: JSON, keys: Sequence[str] | None = None) -> list[Change]:
    """The draft's fields that differ from both the deployed and the wanted value."""
    if state.draft is None:
        return []
    settled, drafted = state.settled(list(wanted)), state.drafted(list(wanted))
    edited = set(differing(settled, drafted)) & set(differing(wanted, drafted))
    chosen = [key for key in {**drafted, **settled} if key in edited and (keys is None or key in keys)]
    return diff({key: settled.get(key) for key in chosen}, {key: drafted.get(key) for key in chosen})


def refuse(agent_name: str, conflicts: list[Change]) -> None:
    """Raise if the draft has edits that a write would discard."""
    if conflicts:
        fields = ", ".join(dict.fromkeys(change.field.split(".")[0] for change in conflicts))
        raise DraftConflictError(
            f"The draft of agent {agent_name!r} has unfinished edits to: {fields}. Deploy or undo them in "
            "Cargo, or put them in the spec, or discard them with force=True (--force)."
        )
