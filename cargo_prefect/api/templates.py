"""Templates: ready-made settings for an agent."""

from cargo_prefect.api.base import JSON, Model, Resource
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.api.transport import Transport


class Template(Model):
    """Ready-made settings from which an agent or an MCP server can start.

    Attributes:
        slug: What `create_agent_from_template` and a spec's `template` take.
        kind: `agent` or `mcpServer`.
        name: Its name as Cargo shows it.
        scope: Whether it is public or the workspace's own.
        description: What it is for.
        icon: Its `face` and `color`.
        system_prompt: The instructions that it starts with.
        language_model_slug: The model that it starts with.
        actions: Its actions, in Cargo's form.
        resources: Its resources, in Cargo's form.
        capabilities: Its capabilities, in Cargo's form.
    """

    slug: str
    kind: str = "agent"
    name: str = ""
    scope: str | None = None
    description: str | None = None
    icon: JSON | None = None
    system_prompt: str | None = None
    language_model_slug: str | None = None
    actions: list[JSON] = []
    resources: list[JSON] = []
    capabilities: list[JSON] = []


async def read_template(client: Transport, slug: str, kind: str = "agent") -> JSON:
    """A template as Cargo's own JSON, unmasked, for copying into a draft."""
    body = {"kinds": [kind]}
    reply = await client.request("POST", "ai/templates/list", body=body, safe=True, expect="templates")
    templates: dict[str, JSON] = {template["slug"]: template for template in reply["templates"]}
    if slug not in templates:
        raise InputError(f"No template has the slug {slug!r}.{near_matches(slug, templates)}")
    return templates[slug]


class Templates(Resource):
    async def list_templates(self, kind: str = "agent") -> list[Template]:
        """List the public templates and the workspace's own.

        Args:
            kind: What they are templates of: `agent` or `mcpServer`.
        """
        body = {"kinds": [kind]}
        return await self._many(Template, "templates", "POST", "ai/templates/list", body=body, safe=True)

    async def get_template(self, slug: str, kind: str = "agent") -> Template:
        """Read one template.

        Args:
            slug: The template's slug, such as `master_agent`.
            kind: What it is a template of: `agent` or `mcpServer`.
        """
        return Template.parse(await read_template(self, slug, kind))
