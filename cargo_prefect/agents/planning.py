"""Describing a `DesiredAgent` to its user, by names and without secrets."""

from dataclasses import replace

from cargo_prefect.agents.desired import DesiredAgent
from cargo_prefect.agents.diff import Change, diff
from cargo_prefect.agents.events import Plan
from cargo_prefect.agents.knowledge import items_of, knowledge_changes, unsearchable_notes, with_resource
from cargo_prefect.agents.release_state import edits
from cargo_prefect.agents.spec import KNOWLEDGE_SLUG, OUTPUT_SLUG, Case, Gate, listed
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.drafts import read_draft
from cargo_prefect.api.parts import McpClient, as_secret
from cargo_prefect.api.secrets import MASK

SIGNATURE = "cargo-prefect"
"""Starts the description of each release that comes from a spec."""

# Cargo's list of models does not mark them.
_DEPRECATED_MODELS = ("claude-3-5-sonnet-latest",)


async def make_plan(client: CargoClient, desired: DesiredAgent) -> Plan:
    """What an apply would change, and which of the draft's edits stand in its way."""
    spec, agent, state, model = desired.spec, desired.found.agent, desired.state, desired.model
    live, deploys, notes = state.live, desired.deploys, list(desired.notes)
    if deploys and agent and state.draft is None:
        state = replace(state, draft=await read_draft(client, agent.uuid))
    if live and desired.changed and not str(live.get("description")).startswith(SIGNATURE):
        notes.append(f"The live release, {live.get('version') or live['uuid']}, did not come from a spec.")
    if (slug := desired.settings.get("languageModelSlug")) in _DEPRECATED_MODELS:
        notes.append(f"{slug} is deprecated, and may stop answering. Choose another model.")
    if desired.knowledge:
        notes += await unsearchable_notes(desired.index, desired.knowledge.sources)
    return Plan(
        agent_name=spec.name,
        agent_uuid=agent.uuid if agent else None,
        changes=await list_changes(desired),
        deploys=deploys,
        conflicts=edits(state, desired.settings) if deploys else [],
        model=model.slug if model else None,
        price=model.price if model else None,
        gate_cases=len(listed(Case, Gate.of(spec.gate).cases)) if spec.gate and deploys else 0,
        notes=notes,
    )


def release_description(desired: DesiredAgent, plan: Plan) -> str:
    """The description of the release that carries out `plan`."""
    fields = ", ".join(dict.fromkeys(change.field.split(".")[0] for change in plan.changes))
    return f"{SIGNATURE}: {fields or 'first release'}{desired.fingerprint}"


async def list_changes(desired: DesiredAgent) -> list[Change]:
    """The differences, with files and folders by name instead of uuid."""
    index = desired.index
    knowledge = await knowledge_changes(index, desired.knowledge) if desired.knowledge else []
    sides = []
    for side in (desired.present_profile | desired.base, desired.profile | desired.settings):
        if folder := side.pop("folderUuid", None):
            side["folder"] = "/".join(await index.folder_path(folder))
        if knowledge:
            side["resources"] = with_resource(side["resources"], KNOWLEDGE_SLUG, None)
        output = next((each for each in side["resources"] if each["slug"] == OUTPUT_SLUG), None)
        if output and desired.spec.states("output_folder"):
            paths = [await index.folder_path(uuid) for _, uuid in items_of(output)]
            side["outputFolder"] = ", ".join("/".join(path) or "a deleted folder" for path in paths)
        sides.append(side)
    if sides[0].get("outputFolder") != sides[1].get("outputFolder"):
        for side in sides:
            side["resources"] = with_resource(side["resources"], OUTPUT_SLUG, None)
    changes = diff(*sides, same_secrets=desired.has_same_secrets)
    for client in listed(McpClient, desired.spec.mcp_clients):
        if as_secret(client.url):
            _hide_url(changes, f"mcp_clients.{client.name}")
    return changes + knowledge


def _hide_url(changes: list[Change], field: str) -> None:
    """Hide all of a url that was given as a secret. Masking would leave its host and plain words."""
    for change in changes:
        if change.field == f"{field}.url":
            change.old, change.new = change.old and MASK, MASK
        elif change.field == field:
            change.new = change.new | {"url": MASK}
