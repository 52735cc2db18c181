"""A spec as Cargo's own fields: the model looked up, secrets read, and missing ids filled in."""

from typing import Any

from cargo_prefect.agents.spec import KNOWLEDGE_SLUG, OUTPUT_SLUG, AgentSpec, listed
from cargo_prefect.api.agents import without_schedule_id
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.drafts import HARNESS, LISTS, settings_of
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.api.models import Connector, LanguageModel, default_connector
from cargo_prefect.api.parts import Capability, McpClient
from cargo_prefect.api.resolve_secrets import BlockResolver, resolve_secrets

_SPEC_LISTS = {
    "actions": "actions",
    "resources": "resources",
    "capabilities": "capabilities",
    "mcpClients": "mcp_clients",
    "suggestedActions": "suggested_actions",
}
_IDS = ("connectorUuid", "modelUuid", "toolUuid", "agentUuid")


class Translator:
    """Turns a spec into Cargo's fields, which hold true secrets. It reads from Cargo, and never writes.

    `known_model` is the model that an earlier reading of the same spec found.
    """

    def __init__(
        self,
        client: CargoClient,
        spec: AgentSpec,
        resolve_block: BlockResolver | None,
        known_model: LanguageModel | None = None,
    ) -> None:
        self._client, self._spec, self._resolve_block = client, spec, resolve_block
        self._known_model = known_model
        self._connectors: list[Connector] | None = None

    async def settings(self, base: JSON, template: JSON | None) -> tuple[JSON, LanguageModel | None]:
        """The release fields that the spec sets on top of `template` and `base`, and the model it names."""
        spec = self._spec
        stated: JSON = await resolve_secrets(self._stated(base), self._resolve_block)
        fields = (settings_of(template) if template else {}) | stated
        for key in (key for key in LISTS if key in fields):
            fields[key] = [await self._complete(item, base[key]) for item in fields[key]]
            ours = (KNOWLEDGE_SLUG, OUTPUT_SLUG) if key == "resources" else ()
            named = {_name(item) for item in fields[key]}
            # A template adds to what is there; a list in the spec replaces it.
            fields[key] += [
                item
                for item in base[key]
                if _name(item) not in named and (key not in stated or _name(item) in ours)
            ]
        for key, value in fields.items():
            # Cargo fills in defaults, such as a repository's branch, which would otherwise read as drift.
            if key != "output" and isinstance(value, dict) and isinstance(base.get(key), dict):
                fields[key] = base[key] | value
        for old in base["mcpClients"]:
            self._keep_login(old, fields.get("mcpClients", []))
        for index, capability in enumerate(listed(Capability, spec.capabilities)):
            old = _twin(
                fields["capabilities"][index], base["capabilities"] + (template or {}).get("capabilities", [])
            )
            # A bare slug must not undo a setting such as isReadOnly.
            if old and "config" not in capability.model_fields_set:
                fields["capabilities"][index] = old
        model = await self._choose_model(fields, base)
        return fields, model

    async def profile(self, agent: JSON, template: JSON | None) -> tuple[JSON, JSON]:
        """The agent's own fields that the spec sets, apart from its folder: as they are, and as wanted."""
        spec = self._spec
        wanted: JSON = {"name": spec.name}
        if template and not agent:
            wanted |= {key: template[key] for key in ("description", "icon") if template.get(key)}
        if spec.states("description"):
            wanted["description"] = spec.description or None
        if spec.icon:
            wanted["icon"] = _json(spec.icon)
        present: JSON = {key: agent.get(key) or None for key in wanted}
        if spec.states("triggers"):
            present["triggers"] = [without_schedule_id(each) for each in agent.get("triggers") or ()]
            triggers = await resolve_secrets(_json(spec.triggers or []), self._resolve_block)
            wanted["triggers"] = [await self._complete(each, present["triggers"]) for each in triggers]
        return present, wanted

    def _stated(self, base: JSON) -> JSON:
        spec = self._spec
        fields: JSON = {
            key: _json(getattr(spec, field) or []) for key, field in _SPEC_LISTS.items() if spec.states(field)
        }
        fields |= {key: _json(getattr(spec, key)) for key in ("heartbeat", "evaluator") if spec.states(key)}
        if (prompt := spec.prompt()) is not None:
            fields["systemPrompt"] = prompt
        if spec.temperature is not None:
            fields["temperature"] = spec.temperature
        if spec.max_steps is not None:
            fields["maxSteps"] = spec.max_steps
        if spec.states("with_reasoning"):
            fields["withReasoning"] = bool(spec.with_reasoning)
        if spec.states("output_schema"):
            schema = spec.answer_schema()
            fields["output"] = schema.output if schema else None
        if spec.states("harness"):
            fields |= _json(spec.harness) or {key: None for key in HARNESS if key in base}
        return fields

    async def _choose_model(self, fields: JSON, base: JSON) -> LanguageModel | None:
        spec, merged = self._spec, base | fields
        name = spec.model or fields.get("languageModelSlug")
        if not name and not (spec.with_reasoning and (name := merged.get("languageModelSlug"))):
            return None
        preferred = spec.connector_uuid or base.get("connectorUuid")
        model = self._known_model
        if not (model and name in (model.slug, model.name) and preferred in (None, model.connector_uuid)):
            model = await self._client.find_model(name, connector_uuid=preferred)
        if spec.connector_uuid not in (None, model.connector_uuid):
            raise InputError(f"The connector {spec.connector_uuid} does not exist, or does not serve {name}.")
        fields["languageModelSlug"], fields["integrationSlug"] = model.slug, model.integration_slug
        fields["connectorUuid"] = model.connector_uuid
        if merged.get("withReasoning") and not model.is_reasoning:
            if spec.with_reasoning:
                raise InputError(
                    f"{model.slug} cannot reason. Set with_reasoning to false, or change the model."
                )
            fields["withReasoning"] = False
        return model

    async def _complete(self, item: JSON, present: list[JSON]) -> JSON:
        """`item` with its null ids filled in, and with any field that only Cargo knows of."""
        old = _twin(item, present) or {}
        item = {key: value for key, value in old.items() if key != "isReadOnly"} | item
        integration = str(item.get("integrationSlug"))
        bound = {"connectorUuid": self._spec.connectors, "modelUuid": self._spec.data_models}
        for key in (key for key in _IDS if item.get(key, "") is None):
            item[key] = bound.get(key, {}).get(integration) or old.get(key)
        if "connectorUuid" in item and item["connectorUuid"] != old.get("connectorUuid", ""):
            item["connectorUuid"] = await self._connector(integration, item["connectorUuid"], _name(item))
        if item.get("modelUuid", "") is None:
            raise InputError(
                f"The resource {_name(item)!r} needs one of your {integration} data models. Name it with "
                f"data_models={{{integration!r}: '<its uuid>'}}, or leave it out by listing the resources."
            )
        return item

    async def _connector(self, integration: str, uuid: str | None, user: str) -> str:
        if self._connectors is None:
            self._connectors = await self._client.list_connectors()
        candidates = [each for each in self._connectors if uuid in (None, each.uuid)]
        if connector := default_connector(candidates, integration):
            return connector.uuid
        hint = "" if uuid else near_matches(integration, (each.integration_slug for each in candidates))
        which = f" with the uuid {uuid}" if uuid else ""
        raise InputError(
            f"{user!r} needs a {integration} connector{which}, and the workspace has none.{hint}"
        )

    def _keep_login(self, old: JSON, clients: list[JSON]) -> None:
        """Keep a login made on Cargo, unless the spec gives a token or another url."""
        stated = {each.name: each.model_fields_set for each in listed(McpClient, self._spec.mcp_clients)}
        for new in clients:
            if new["name"] == old["name"] and new.get("url") == old.get("url") and old.get("authentication"):
                token = (new["authentication"] or {}).get("accessToken")
                if (
                    "token" not in stated.get(new["name"], ())
                    or token == old["authentication"]["accessToken"]
                ):
                    new["authentication"] = old["authentication"]


def _json(part: Any) -> Any:
    if isinstance(part, list):
        return [item.to_json() for item in part]
    return None if part is None else part.to_json()


def _name(item: JSON) -> str:
    return str(item.get("slug") or item.get("name") or item.get("text"))


def _twin(item: JSON, present: list[JSON]) -> JSON | None:
    """The present item that `item` is a new version of."""
    keys = ("kind", "type", "integrationSlug", "templateSlug")
    alike = (old for old in present if all(old.get(key) == item.get(key) for key in keys))
    return next((old for old in alike if _name(old) == _name(item)), None)
