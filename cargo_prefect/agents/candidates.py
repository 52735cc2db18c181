"""Evaluating an agent beside variants of it, each described by the fields of a spec."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cargo_prefect.agents.desired import DesiredAgent, FoundAgent, find_agent, read_desired
from cargo_prefect.agents.events import Event
from cargo_prefect.agents.file_index import PENDING
from cargo_prefect.agents.knowledge import items_of, read_stored
from cargo_prefect.agents.knowledge_upload import INDEX_TIMEOUT, store_knowledge
from cargo_prefect.agents.overrides import as_overrides, settings_to_test
from cargo_prefect.agents.spec import KNOWLEDGE_SLUG, AgentSpec
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.api.releases import Release
from cargo_prefect.api.resolve_secrets import BlockResolver
from cargo_prefect.batch.definition import settings_digests
from cargo_prefect.batch.options import Hooks, Packing, check_name
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.scratch import harness_of, message_settings, taken_away, without_writes
from cargo_prefect.evaluation.options import Candidate, Evaluation, PromptLike
from cargo_prefect.evaluation.report import EvaluationReport
from cargo_prefect.evaluation.runner import evaluate

AgentOrSpec = str | Agent | AgentSpec | os.PathLike[str]
Changes = Mapping[str, Mapping[str, Any]]
"""By candidate, the fields in which it differs from the agent."""

_SPEC_FIELDS = (
    "model",
    "connector_uuid",
    "temperature",
    "max_steps",
    "with_reasoning",
    "system_prompt",
    "system_prompt_file",
    "output_schema",
    "knowledge",
    "resources",
    "capabilities",
)
# A candidate that gives a field does without those of the spec that go with it.
_REPLACES = {
    "system_prompt": "system_prompt_file",
    "system_prompt_file": "system_prompt",
    "model": "connector_uuid",
}
_SWITCHED_OFF = (
    "No candidate can write, so they answered without the agent's actions, MCP servers and whatever else "
    "can. With those, its accuracy and cost may differ."
)


async def evaluate_agent(
    client: CargoClient,
    agent: AgentOrSpec,
    evaluation: Evaluation,
    candidates: Changes | None = None,
    hooks: Hooks | None = None,
    resolve_block: BlockResolver | None = None,
) -> EvaluationReport:
    """Evaluate variants of an agent as it is deployed, or as a spec would make it. Nothing goes live."""
    hooks = hooks or Hooks()
    spec = await _spec_of(client, agent)
    changes = _checked({spec.name: {}} if candidates is None else candidates)
    found, made, notes = await find_agent(client, spec), [], []
    found = replace(found, raw=found.raw | {"isReadOnly": False})  # Nothing is written to it.
    for name, its in changes.items():
        try:
            desired = await read_desired(client, _changed(spec, its, evaluation), found, resolve_block)
            made.append(
                await candidate_of(
                    client,
                    desired,
                    name,
                    its.get("prompt", evaluation.prompt),
                    hooks,
                    pack=its.get("pack"),
                )
            )
        except InputError as error:
            raise InputError(f"The candidate {name!r}: {error}") from None
        if taken_away(desired.settings, without_writes(message_settings(desired.settings))):
            notes = [_SWITCHED_OFF]
    return await evaluate(client, evaluation, spec.name, made, hooks, notes)


async def candidate_of(
    client: CargoClient,
    desired: DesiredAgent,
    name: str,
    prompt: PromptLike,
    hooks: Hooks,
    *,
    pack: int | Packing | None = None,
    may_write: bool = False,
) -> Candidate:
    """The candidate that answers as `desired` would. This only reads from Cargo."""
    wanted = desired.settings
    schema = desired.spec.answer_schema() or OutputSchema.of_output(wanted["output"])
    size = None if pack is None else (pack if isinstance(pack, Packing) else Packing(pack)).size
    if harness_of(wanted):
        raise InputError("A coding agent cannot be evaluated, as it can always change its repository.")
    if not wanted.get("languageModelSlug"):
        raise InputError("It has no model yet. Give it a `model`.")
    if size and size > 1 and not schema:
        raise InputError("A pack's answers need a schema. Give output_schema, or give the agent one.")

    def tell(event: Event) -> None:
        hooks.notice(str(event))

    async def prepare(scratch_uuid: str) -> JSON:
        stored = desired
        if desired.knowledge:
            knowledge = await store_knowledge(client, scratch_uuid, desired.knowledge, INDEX_TIMEOUT, tell)
            stored = replace(desired, knowledge=knowledge)
        return await settings_to_test(client, stored.settings, schema, may_write=may_write)

    identity = await _identity(client, desired.found, as_overrides(wanted, schema, may_write))
    return Candidate(
        name, prompt, schema, wanted["languageModelSlug"], size if size != 1 else None, identity, prepare
    )


async def _identity(client: CargoClient, found: FoundAgent, settings: JSON) -> JSON:
    """What shapes the answers. Knowledge counts by its content, whether or not it is stored yet."""
    uuids = [
        uuid for each in settings["resources"] if each["slug"] == KNOWLEDGE_SLUG for _, uuid in items_of(each)
    ]
    stored = await read_stored(client, found.agent.uuid) if found.agent and uuids else {}
    names = {file.uuid: name for name, file in stored.items()}
    others = [each for each in settings["resources"] if each["slug"] != KNOWLEDGE_SLUG]
    return {
        "settings": settings_digests(Release.parse(settings | {"uuid": "", "resources": others}))[0],
        "knowledge": sorted(names.get(uuid, uuid.removeprefix(PENDING)) for uuid in uuids),
        "connector": settings.get("connectorUuid"),
    }


async def _spec_of(client: CargoClient, agent: AgentOrSpec) -> AgentSpec:
    """The spec that was given, or one that leaves a deployed agent as it is."""
    if isinstance(agent, os.PathLike) or (
        isinstance(agent, str) and agent.lower().endswith((".yaml", ".yml"))
    ):
        return AgentSpec.from_file(agent)
    if isinstance(agent, AgentSpec):
        return agent
    deployed = await client.get_agent(agent)
    deployed.live_release()
    return AgentSpec(name=deployed.name, uuid=deployed.uuid)


def _checked(candidates: Changes) -> Changes:
    if not (isinstance(candidates, Mapping) and candidates):
        raise InputError('`candidates` must be like {"now": {}, "sol": {"model": "gpt-6-sol"}}.')
    allowed = (*_SPEC_FIELDS, "prompt", "pack")
    for name, changes in candidates.items():
        check_name("A candidate's name", name)
        if not isinstance(changes, Mapping):
            raise InputError(f'The candidate {name!r} must be its changes, such as {{"model": "gpt-6-sol"}}.')
        for field in changes.keys() - allowed:
            raise InputError(
                f"The candidate {name!r} cannot change {field!r}.{near_matches(str(field), allowed)}"
            )
    return candidates


def _changed(spec: AgentSpec, changes: Mapping[str, Any], evaluation: Evaluation) -> AgentSpec:
    """A spec with a candidate's changes, and without what has no bearing on an answer."""
    own = {field: value for field, value in changes.items() if field in _SPEC_FIELDS}
    given: JSON = {} if evaluation.output_schema is None else {"output_schema": evaluation.output_schema}
    dropped = {"gate", "triggers", "output_folder", *(_REPLACES.get(field) for field in own)}
    return AgentSpec(
        **{field: getattr(spec, field) for field in spec.model_fields_set - dropped} | given | own
    )
