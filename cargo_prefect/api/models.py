"""Language models with their prices, and the connectors that serve them."""

from cargo_prefect.api.base import JSON, Model, Resource, payload, segment
from cargo_prefect.api.errors import InputError, near_matches

MODEL_INTEGRATIONS = {"openAi": "gpt", "anthropic": "claude", "gemini": "gemini"}
"""The integrations that serve language models, and how the names of their models usually start."""


class Connector(Model):
    """The workspace's connection to another service, such as a model provider or a CRM.

    Attributes:
        uuid: Its id.
        name: Its name.
        integration_slug: The service, such as `openAi` or `hubspot`.
        is_default: Whether it is the one that is used for that service when none is named.
        use_credits: False if the connector has the customer's own key, whose use Cargo does not bill.
    """

    uuid: str
    name: str = ""
    integration_slug: str
    is_default: bool = False
    use_credits: bool = True


class LanguageModel(Model):
    """A model that the workspace's agents can use. `price` gives its credits for 1,000 tokens.

    Attributes:
        slug: What a spec's `model` takes, such as `gpt-6-luna`.
        name: Its name as Cargo shows it.
        integration_slug: Its provider, such as `openAi`.
        connector_uuid: The connector that serves it.
        is_reasoning: Whether it can reason before it answers.
        context_window_tokens_limit: The most tokens that it can read at once.
        output_tokens_limit: The most tokens that it can write in one reply.
        credits: Its price, in Cargo's form.
    """

    slug: str
    name: str = ""
    integration_slug: str
    connector_uuid: str
    is_reasoning: bool = False
    context_window_tokens_limit: int | None = None
    output_tokens_limit: int | None = None
    credits: JSON | None = None

    @property
    def price(self) -> float | None:
        """Credits for 1,000 tokens, or None if Cargo states no price by the token."""
        cost = (self.credits or {}).get("cost") or {}
        if "token" not in str(cost.get("unit")).lower() or cost.get("cost") is None:
            return None
        return float(cost["cost"] * (1000 / (cost.get("unitsCount") or 1)))


class Models(Resource):
    async def list_connectors(self, integration_slug: str | None = None) -> list[Connector]:
        """List the workspace's connectors, without their `config`, which holds other services' keys.

        Args:
            integration_slug: Only those of this service, such as `openAi` or `hubspot`.
        """
        query = payload(integration_slug=integration_slug)
        reply = await self.request("GET", "connection/connectors/list", query=query, expect="connectors")
        return [Connector.parse({**item, "config": None}) for item in reply["connectors"]]

    async def list_models(self, *, connector_uuid: str | None = None) -> list[LanguageModel]:
        """List every language model that the workspace can use, with its price.

        Args:
            connector_uuid: A connector to use for its provider's models, in place of that provider's
                default one.
        """
        connectors = _serving(await self.list_connectors(), connector_uuid)
        return [model for connector in connectors for model in await self._models(connector)]

    async def find_model(self, name: str, *, connector_uuid: str | None = None) -> LanguageModel:
        """Look up one language model, with its price. An unknown name is an error that suggests others.

        Args:
            name: The model's slug or name, in any letter case.
            connector_uuid: A connector to use if it serves that model, in place of the provider's default
                one.
        """
        connectors = _serving(await self.list_connectors(), connector_uuid)
        # The likely integration first, which saves a request.
        likely = [slug for slug, start in MODEL_INTEGRATIONS.items() if name.casefold().startswith(start)]
        connectors.sort(key=lambda each: each.integration_slug not in likely)
        known: list[str] = []
        for connector in connectors:
            for model in await self._models(connector):
                if name.casefold() in (model.slug.casefold(), model.name.casefold()):
                    return model
                known.append(model.slug)
        raise InputError(f"This workspace has no model named {name!r}.{near_matches(name, known)}")

    async def _models(self, connector: Connector) -> list[LanguageModel]:
        path = f"connection/connectors/{segment(connector.uuid)}/languageModels"
        reply = await self.request("GET", path, expect="languageModels")
        origin = payload(integration_slug=connector.integration_slug, connector_uuid=connector.uuid)
        return [LanguageModel.parse(item | origin) for item in reply["languageModels"]]


def default_connector(connectors: list[Connector], integration_slug: str) -> Connector | None:
    """The integration's default connector. Among equals, the same one in whatever order they are listed."""
    candidates = (each for each in connectors if each.integration_slug == integration_slug)
    return min(candidates, key=lambda each: (not each.is_default, each.uuid), default=None)


def _serving(connectors: list[Connector], preferred: str | None) -> list[Connector]:
    chosen = {each.integration_slug: each for each in connectors if each.uuid == preferred}
    for slug in MODEL_INTEGRATIONS:
        if connector := default_connector(connectors, slug):
            chosen.setdefault(slug, connector)
    return list(chosen.values())
