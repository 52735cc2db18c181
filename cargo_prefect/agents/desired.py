"""Everything that a spec asks of Cargo, worked out by reading alone.

A `DesiredAgent` holds true secrets, so it never leaves this package. Only its `Plan` does.
"""

import hashlib
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cargo_prefect.agents.desired_fields import Translator
from cargo_prefect.agents.diff import differing
from cargo_prefect.agents.file_index import PENDING, FileIndex
from cargo_prefect.agents.knowledge import (
    KnowledgeState,
    check_overlap,
    compare_knowledge,
    output_resource,
    read_knowledge,
    read_stored,
    with_resource,
)
from cargo_prefect.agents.release_state import ReleaseState, read_state
from cargo_prefect.agents.spec import KNOWLEDGE_SLUG, OUTPUT_SLUG, AgentSpec, Harness, Knowledge, listed
from cargo_prefect.api.agents import Agent, agent_named, read_agents
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.concurrency import both
from cargo_prefect.api.content import File
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.models import LanguageModel
from cargo_prefect.api.prompts import render
from cargo_prefect.api.resolve_secrets import BlockResolver
from cargo_prefect.api.templates import read_template


@dataclass(frozen=True, repr=False)
class FoundAgent:
    """The agent that a spec names, if it exists."""

    agent: Agent | None
    raw: JSON
    """Unmasked, since a trigger's config is compared."""
    workspace_agents: Sequence[Agent] = ()
    is_new: bool = False
    """Whether this run has just created the agent."""


@dataclass(frozen=True, kw_only=True, repr=False)
class DesiredAgent:
    """A spec beside the agent as it was read. Folders and files that are missing have stand-in uuids."""

    spec: AgentSpec
    found: FoundAgent
    state: ReleaseState
    onto_draft: bool
    base: JSON
    """The settings that the spec is laid over."""
    fields: JSON
    """The release's fields that the spec sets, apart from its knowledge and its output folder."""
    model: LanguageModel | None
    fingerprint: str
    present_profile: JSON
    profile: JSON
    """The fields of the agent itself, such as its triggers, that the spec sets."""
    knowledge: KnowledgeState | None
    output_folder: str | None
    index: FileIndex
    notes: Sequence[str]

    @property
    def settings(self) -> JSON:
        """The whole release that the spec asks for."""
        settings = self.base | self.fields
        resources = settings["resources"]
        if self.knowledge:
            resources = with_resource(resources, KNOWLEDGE_SLUG, self.knowledge.resource())
        if self.spec.states("output_folder"):
            output = output_resource(self.output_folder) if self.output_folder else None
            resources = with_resource(resources, OUTPUT_SLUG, output)
        return settings | {"resources": resources}

    @property
    def changed(self) -> list[str]:
        """The release's fields that the spec changes."""
        return differing(self.base, self.settings, same_secrets=self.has_same_secrets)

    @property
    def changed_profile(self) -> list[str]:
        """The agent's own fields that the spec changes."""
        return differing(self.present_profile, self.profile)

    @property
    def deploys(self) -> bool:
        return self.state.live is None or bool(self.changed)

    @property
    def has_same_secrets(self) -> bool:
        """Whether the live release was given the secret values that the spec has now."""
        return bool(self.fingerprint) and self.fingerprint in str((self.state.live or {}).get("description"))


async def find_agent(client: CargoClient, spec: AgentSpec) -> FoundAgent:
    """Look for the spec's agent, by its uuid or else its name."""
    agents = await read_agents(client)
    parsed = [Agent.parse(agent) for agent in agents]
    key, value = ("uuid", spec.uuid.lower()) if spec.uuid else ("name", spec.name)
    matches = [agent for agent in agents if agent[key] == value] or [
        agent for agent in agents if visible_name(agent[key]) == visible_name(value)
    ]
    if matches:
        return FoundAgent(
            agent_named(matches[0]["name"], list(map(Agent.parse, matches))), matches[0], parsed
        )
    if spec.uuid:
        raise InputError(f"This workspace has no agent with the uuid {spec.uuid}.")
    return FoundAgent(None, {}, parsed)


async def read_desired(
    client: CargoClient,
    spec: AgentSpec,
    found: FoundAgent,
    resolve_block: BlockResolver | None,
    *,
    onto_draft: bool = False,
) -> DesiredAgent:
    """Read and check everything, so that bad input is refused before the first write.

    With `onto_draft`, the spec is laid over the draft, and not over the live release.
    """
    state = await read_state(client, found.agent.uuid, draft=onto_draft) if found.agent else ReleaseState()
    return await _work_out(client, spec, found, state, resolve_block, onto_draft=onto_draft)


async def read_again(
    client: CargoClient,
    seen: DesiredAgent,
    agent_uuid: str,
    resolve_block: BlockResolver | None,
    *,
    is_new: bool,
) -> tuple[DesiredAgent, Agent]:
    """Repeat `read_desired` with the agent as it now stands.

    The caller holds the agent's lock, so its parts agree with each other although they are read at once.
    """

    async def stored_files() -> dict[str, File] | None:
        return await read_stored(client, agent_uuid) if seen.knowledge and seen.knowledge.items() else None

    state, (reply, stored) = await both(
        read_state(client, agent_uuid, draft=seen.onto_draft or seen.deploys, is_new=is_new),
        both(client.request("GET", f"ai/agents/{agent_uuid}", expect="agent"), stored_files()),
    )
    agent = Agent.parse(reply["agent"])
    found = FoundAgent(agent, reply["agent"], seen.found.workspace_agents, is_new)
    desired = await _work_out(
        client,
        seen.spec,
        found,
        state,
        resolve_block,
        onto_draft=seen.onto_draft,
        model=seen.model,
        stored=stored,
    )
    return desired, agent


async def _work_out(
    client: CargoClient,
    spec: AgentSpec,
    found: FoundAgent,
    state: ReleaseState,
    resolve_block: BlockResolver | None,
    *,
    onto_draft: bool,
    model: LanguageModel | None = None,
    stored: Mapping[str, File] | None = None,
) -> DesiredAgent:
    """Lay the spec over `state`. Its `model` and the agent's `stored` files are read unless given."""
    raw, notes = found.raw, []
    also = list(Harness.of(spec.harness).to_json()) if spec.harness else []
    base = state.drafted(also) if onto_draft else state.settled(also)
    template = await read_template(client, spec.template) if spec.template else None
    started = onto_draft and "systemPrompt" in differing(state.settled(), state.drafted())
    if template and (state.live or started):
        if spec.prompt() is None and template.get("systemPrompt") != base.get("systemPrompt"):
            notes.append(
                f"The live prompt is not that of {spec.template}; a template only starts a new agent."
            )
        template = None
    translator, index = Translator(client, spec, resolve_block, model), FileIndex(client)
    fields, model = await translator.settings(base, template)
    present, profile = await translator.profile(raw, template)
    if spec.states("folder"):
        folder = spec.folder and await index.find_folder(spec.folder, "agent", may_create=True)
        present["folderUuid"], profile["folderUuid"] = raw.get("folderUuid"), folder
    knowledge = output_folder = None
    if spec.states("knowledge"):
        named = listed(Knowledge, spec.knowledge)
        sources, adding = (
            await read_knowledge(client, index, named, spec.base_dir),
            onto_draft and bool(named),
        )
        knowledge = await compare_knowledge(
            client, sources, raw.get("uuid"), base["resources"], adding=adding, listed=stored
        )
    if spec.output_folder:
        output_folder = await index.find_folder(spec.output_folder, "file", may_create=True)
    desired = DesiredAgent(
        spec=spec,
        found=found,
        state=state,
        onto_draft=onto_draft,
        base=base,
        fields=fields,
        model=model,
        fingerprint=_fingerprint(fields, spec.name),
        present_profile=present,
        profile=profile,
        knowledge=knowledge,
        output_folder=output_folder,
        index=index,
        notes=notes,
    )
    await _check(client, desired)
    return desired


async def _check(client: CargoClient, desired: DesiredAgent) -> None:
    settings, changed = desired.settings, desired.changed
    if "resources" in changed:
        await check_overlap(desired.index, settings["resources"])
    if changed and "{{" in settings.get("systemPrompt", ""):
        resources = [_without_pending(resource) for resource in settings["resources"]]
        await render(client, settings["systemPrompt"], settings | {"resources": resources})
    if desired.found.raw.get("isReadOnly") and (changed or desired.changed_profile):
        raise InputError(f"Agent {desired.spec.name!r} is read-only on Cargo. Use another name.")


def visible_name(name: str) -> str:
    """A name without differences that nobody can see, which must not make a second agent."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _without_pending(resource: JSON) -> JSON:
    if "items" not in resource:
        return resource
    items = [item for item in resource["items"] if not any(v.startswith(PENDING) for v in item.values())]
    return resource | {"items": items}


def _fingerprint(fields: JSON, salt: str) -> str:
    """A digest of the secret values in `fields`, for the release's description.

    Cargo may keep only their ciphertext. The digest is slow and short, so it is of no use in guessing them.
    """
    if not (values := sorted(_plain_secrets(fields, ""))):
        return ""
    digest = hashlib.scrypt(json.dumps(values).encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=4)
    return f" (secrets {digest.hex()})"


def _plain_secrets(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value.get("type") == "encryption":
        yield from [] if value.get("isEncrypted") else [(path, str(value.get("value")))]
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _plain_secrets(item, f"{path}/{key}")
