"""What a new workspace starts with: language models, connectors and templates."""

from typing import NamedTuple

from .world import Json, Refusal, World, iso

PACKAGE_TOKENS = 1000
OUTPUT_TOKENS = 32_000


class Model(NamedTuple):
    integration: str
    price: float
    """Credits for 1,000 tokens."""
    reasons: bool


MODELS = {
    "gpt-6-luna": Model("openAi", 0.003, False),
    "gpt-6-sol": Model("openAi", 0.1, True),
    "claude-sonnet-5": Model("anthropic", 0.2, True),
    "claude-opus-5-5": Model("anthropic", 1.6, True),
    "claude-fable-5-1": Model("anthropic", 4.0, True),
    "claude-3-5-sonnet-latest": Model("anthropic", 0.2, False),
    "gemini-2.5-flash": Model("gemini", 0.03, False),
    "gemini-2.5-pro": Model("gemini", 0.15, True),
}

_BLANK: Json = {
    "actions": [],
    "resources": [],
    "capabilities": [],
    "suggestedActions": [],
    "systemPrompt": "",
    "withReasoning": False,
    "temperature": 0.2,
    "maxSteps": 8,
    "integrationSlug": "openAi",
    "languageModelSlug": "gpt-6-luna",
    "output": None,
    "heartbeat": None,
    "evaluator": None,
}

_TEMPLATES: dict[str, Json] = {
    "master_agent": {"capabilities": [{"slug": "webSearch", "config": {}}]},
    "documentation_agent": {"capabilities": [{"slug": "documentationSearch", "config": {}}]},
    "context_agent": {"capabilities": [{"slug": "context", "config": {"isReadOnly": True}}]},
    "extension_agent": {
        "actions": [
            {
                "kind": "connector",
                "name": "Search the CRM",
                "slug": "search_crm",
                "description": None,
                "isBulkAllowed": False,
                "config": {},
                "integrationSlug": "hubspot",
                "connectorUuid": None,
                "actionSlug": "searchRecords",
            }
        ],
        "resources": [
            {
                "kind": "model",
                "name": "Companies",
                "slug": "companies",
                "description": None,
                "prompt": None,
                "integrationSlug": "hubspot",
                "modelUuid": None,
                "filter": None,
                "selectedColumnSlugs": None,
                "limit": None,
                "isReadOnly": True,
            }
        ],
    },
}


def furnish(world: World) -> None:
    for integration in ("openAi", "anthropic", "gemini", "hubspot", "github"):
        add_connector(world, integration)
    for slug, fields in _TEMPLATES.items():
        add_template(world, slug, fields | {"scope": "public", "workspaceUuid": None, "isPreset": True})
    library = world.entity(
        uuid=world.library_uuid,
        kind="native",
        name="Files",
        extractorSlug="upload",
        config={},
        folderUuid=None,
        lastSyncedAt=None,
    )
    world.libraries[world.library_uuid] = library


def add_connector(world: World, integration: str, use_credits: bool = True) -> Json:
    siblings = sum(each["integrationSlug"] == integration for each in world.connectors.values())
    connector = world.entity(
        userUuid=world.user_uuid,
        name=f"Emulated {integration}",
        slug=f"{integration.lower()}_{siblings + 1}",
        rateLimit=None,
        cacheTtlMilliseconds=None,
        integrationSlug=integration,
        isDefault=not siblings,
        playsCount=0,
        toolsCount=0,
        modelsCount=0,
        useCredits=use_credits,
        config=None if use_credits else {"apiKey": "emulated-provider-key"},
    )
    world.connectors[connector["uuid"]] = connector
    return connector


def add_template(world: World, slug: str, fields: Json) -> Json:
    name = slug.replace("_", " ").capitalize()
    world.templates[slug] = {
        **_BLANK,
        "kind": "agent",
        "slug": slug,
        "workspaceUuid": world.workspace_uuid,
        "scope": "private",
        "name": name,
        "description": f"An emulated stand-in for the {slug} template.",
        "isPreset": False,
        "categories": ["ops"],
        "author": {"name": "Emulator", "title": "", "company": {"name": "", "url": "https://example.com"}},
        "icon": {"color": "purple", "face": "🤖"},
        "systemPrompt": f"You are the emulated {name.lower()}.",
        "createdAt": iso(world.now),
        "updatedAt": iso(world.now),
        "deletedAt": None,
        **fields,
    }
    return world.templates[slug]


def default_connector(world: World, integration: str) -> str:
    return next(uuid for uuid, each in world.connectors.items() if each["integrationSlug"] == integration)


def uses_own_key(world: World, release: Json) -> bool:
    """Whether the release's model is billed by the customer's own provider, and not in credits."""
    return not world.connectors[release["connectorUuid"]]["useCredits"]


def blank_release(world: World) -> Json:
    """The settings of a new agent's draft."""
    return _BLANK | {"mcpClients": [], "connectorUuid": default_connector(world, "openAi")}


def check_model(world: World, release: Json) -> None:
    model = MODELS.get(release["languageModelSlug"])
    connector = world.connectors.get(release["connectorUuid"])
    if connector is None:
        raise Refusal(400, "invalidConnector")
    if model is None or not model.integration == release["integrationSlug"] == connector["integrationSlug"]:
        raise Refusal(400, "languageModelNotFound")
    if release["withReasoning"] and not model.reasons:
        raise Refusal(400, message=f"{release['languageModelSlug']} is not a reasoning model.")


def language_models(integration: str) -> list[Json]:
    return [
        {
            "name": slug,
            "slug": slug,
            "description": "An emulated model.",
            "contextWindowTokensLimit": 200_000,
            "outputTokensLimit": OUTPUT_TOKENS,
            "isReasoning": model.reasons,
            "credits": {
                "cost": {
                    "type": "package",
                    "unit": "token",
                    "unitsCount": PACKAGE_TOKENS,
                    "cost": model.price,
                }
            },
        }
        for slug, model in MODELS.items()
        if model.integration == integration
    ]
