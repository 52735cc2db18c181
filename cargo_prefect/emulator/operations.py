"""What the control methods do to a world. They are plain functions so that a pipe can carry their names."""

from dataclasses import replace
from random import Random

from .catalog import MODELS, default_connector
from .faults import ArmedFault, Fault
from .quirks import Quirks
from .routes import agents
from .routing import Call, check_route_name, validate
from .state import EmulatorState
from .world import Charge, Json, Refusal, RequestRecord, find, iso, new_uuid

_AGENT_FIELDS = ("icon", "description", "triggers", "folderUuid")


def configure(world: EmulatorState, changes: Json) -> None:
    if "quirks" in changes and changes["quirks"] is None:
        changes = changes | {"quirks": Quirks.from_env()}
    world.settings = replace(world.settings, **changes)
    if "seed" in changes:
        world.random = Random(changes["seed"])


def get_quirks(world: EmulatorState) -> Quirks:
    return world.quirks


def set_token_revoked(world: EmulatorState, revoked: bool) -> None:
    world.token_revoked = revoked


def add_agent(world: EmulatorState, name: str, deploy: bool, fields: Json) -> Json:
    own = {"name": name, "icon": {"color": "blue", "face": "🤖"}} | {
        k: fields[k] for k in _AGENT_FIELDS if k in fields
    }
    settings = {key: value for key, value in fields.items() if key not in _AGENT_FIELDS}
    if model := MODELS.get(settings.get("languageModelSlug", "")):
        connector = default_connector(world, model.integration)
        settings = {"integrationSlug": model.integration, "connectorUuid": connector} | settings
    uuid = None
    try:
        validate(agents.CreateAgent, own)
        validate(agents.UpdateDraft, settings | {"agentUuid": ""})
        uuid = agents.create_agent(world, Call("", {}, own))["agent"]["uuid"]
        target = {"agentUuid": uuid}
        if settings or deploy:
            agents.get_draft(world, Call("", target, {}))
            draft = agents.update_draft(world, Call("", {}, settings | target))["release"]
        if deploy:
            body = {key: value for key, value in draft.items() if key not in ("version", "description")}
            agents.deploy_draft(world, Call("", {}, body))
    except Refusal as refusal:
        if uuid is not None:
            agents.delete_agent(world, Call(uuid, {}, {}))
        raise ValueError(f"Cannot add the agent {name!r}: {refusal.message or refusal.reason}") from None
    return agents.agent_view(world, world.agents[uuid])


def add_memory(world: EmulatorState, content: str, agent_uuid: str | None) -> Json:
    now = iso(world.now)
    memory: Json = {"mem0Id": new_uuid(), "content": content, "createdAt": now, "updatedAt": now}
    if agent_uuid is None:
        memory.update(scope="user", userUuid=world.user_uuid)
    else:
        find(world.agents, agent_uuid, "agent")
        memory.update(scope="agent", agentUuid=agent_uuid, workspaceUuid=world.workspace_uuid)
    world.memories[memory["mem0Id"]] = memory
    return memory


def inject(world: EmulatorState, fault: Fault) -> None:
    check_route_name(fault.route)
    world.faults.append(ArmedFault(fault))


def clear_faults(world: EmulatorState) -> None:
    world.faults.clear()


def requests(world: EmulatorState, route: str | None) -> list[RequestRecord]:
    check_route_name(route)
    return [each for each in world.requests if route in (None, each.route)]


def writes(world: EmulatorState) -> list[str]:
    return list(world.writes)


def clear_requests(world: EmulatorState) -> None:
    world.requests.clear()
    world.writes.clear()


def ledger(world: EmulatorState) -> list[Charge]:
    return [charge for billed in world.billed for charge in billed.charges(world.now)]


def spent(world: EmulatorState) -> float:
    return round(world.spent, 9)


def advance(world: EmulatorState, seconds: float) -> None:
    if seconds < 0:
        raise ValueError("The emulator's clock only moves forward.")
    world.epoch += seconds
    world.was_advanced = True
    world.tick()
