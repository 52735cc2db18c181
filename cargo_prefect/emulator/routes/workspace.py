"""Identity, balance, connectors and their models."""

from ..catalog import language_models
from ..payloads import Empty
from ..routing import Call, route
from ..world import Json, Refusal, World, find, iso, matching

_MONTH = 30 * 86400


class ListConnectors(Empty, total=False):
    integrationSlug: str


def _dates(world: World) -> Json:
    return {"createdAt": iso(world.born), "updatedAt": iso(world.born)}


@route("GET workspaceManagement/workspaces/current")
def get_workspace(world: World, call: Call) -> Json:
    unset = (
        "temporalTaskQueuePrefix",
        "openAiVectorStoreId",
        "logoUrl",
        "metadata",
        "chromeExtensionMasterAgentUuid",
        "chromeExtensionAvailableAgentUuids",
        "defaultRoleUuid",
        "allowedLoginProviders",
        "ssoIdentifier",
    )
    workspace = {
        "uuid": world.workspace_uuid,
        "name": "Emulated workspace",
        "allowedEmailDomains": [],
        "syncs": [],
        "temporalNamespace": "emulator",
        "maxConcurrentRuns": 1000,
        "quotaBuckets": {},
    }
    return {"workspace": workspace | dict.fromkeys(unset) | _dates(world)}


@route("GET userManagement/users/current")
def get_user(world: World, call: Call) -> Json:
    unset = ("firstName", "lastName", "picture", "lastSignInAt", "webExtensionData")
    user = {"uuid": world.user_uuid, "email": "emulator@example.com"}
    return {"user": user | dict.fromkeys(unset) | _dates(world)}


@route("GET billing/subscriptions")
def get_subscription(world: World, call: Call) -> Json:
    if world.quirks.token_not_admin:
        raise Refusal(403, message="Only an admin may read the subscription.")
    # Split over both pools, so that a reader who forgets one of them gets the wrong balance.
    granted = round(world.settings.credits + world.spent, 6)
    subscription = {
        "uuid": world.subscription_uuid,
        "workspaceUuid": world.workspace_uuid,
        "provider": "orb",
        "customerOrbId": "emulated",
        "customerStripeId": "emulated",
        "subscriptionStatus": "active",
        "subscriptionStripeId": None,
        "subscriptionAvailableCreditsCount": granted / 2,
        "additionalAvailableCreditsCount": granted / 2,
        "subscriptionCreditsUsedCount": round(world.spent, 9),
        "creditsOverageBehaviors": [{"unit": "billing.credits", "action": "deny"}],
        "creditsConsumptionBehaviors": [],
        "plan": "self-serve",
        "cadence": "monthly",
        "fixedPrice": 0,
        "conversionRate": 0,
        "startAt": iso(world.born),
        "resetAt": iso(world.born + _MONTH),
        "endAt": None,
        "hasPendingChange": False,
        "hasCredits": world.has_credits,
        "futureChange": None,
        "topup": None,
    }
    return {"subscription": subscription | _dates(world)}


@route("GET connection/connectors/list", query=ListConnectors)
def list_connectors(world: World, call: Call) -> Json:
    return {"connectors": matching(world.connectors.values(), call.query, "integrationSlug")}


@route("GET connection/connectors/{uuid}/languageModels")
def list_language_models(world: World, call: Call) -> Json:
    models = language_models(find(world.connectors, call.id, "connector")["integrationSlug"])
    if not models:
        raise Refusal(400, "languageModelsNotSupported")
    return {"languageModels": models}
