"""MCP servers that the workspace publishes, and outside ones that its agents use."""

from collections.abc import Mapping, Sequence
from typing import Any

from cargo_prefect.api.agents import KEEP, UUID, Keep, changes
from cargo_prefect.api.base import JSON, Model, payload
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.api.models import Models, default_connector
from cargo_prefect.api.once import SETTLE, create_once
from cargo_prefect.api.parts import Action, Capability, DataResource, McpClient
from cargo_prefect.api.resolve_secrets import resolve_secrets

Actions = Sequence[Action | Mapping[str, Any]]
Resources = Sequence[DataResource | Mapping[str, Any]]
Capabilities = Sequence[Capability | Mapping[str, Any] | str]

_SERVERS = "ai/mcpServers"
_PARTS: dict[str, type[Action | DataResource | Capability]] = {
    "actions": Action,
    "resources": DataResource,
    "capabilities": Capability,
}


class McpServer(Model):
    """An MCP server that the workspace publishes.

    Attributes:
        uuid: Its id. It is served at `/v1/ai/mcpServers/<uuid>/mcp`.
        name: Its name.
        description: What it is for.
        folder_uuid: The folder that holds it.
        actions: The tools and agents that it offers, in Cargo's form.
        resources: The data that it offers, in Cargo's form.
        capabilities: The built-in abilities that it offers, in Cargo's form.
    """

    uuid: str
    name: str
    description: str | None = None
    folder_uuid: str | None = None
    actions: list[JSON] = []
    resources: list[JSON] = []
    capabilities: list[JSON] = []


class McpTool(Model):
    """A tool that an outside MCP server offers.

    Attributes:
        slug: Its name, as `disabled_tool_slugs` takes it.
        description: What the server says that it does.
        config: Its inputs, in Cargo's form.
    """

    slug: str
    description: str | None = None
    config: JSON = {}


McpServerRef = str | McpServer


async def equipment(**lists: Sequence[Any] | Keep) -> dict[str, list[JSON]]:
    """Actions, resources and capabilities as Cargo takes them."""
    given = {key: [items] if isinstance(items, str) else items for key, items in lists.items()}
    shaped = {
        key: [_PARTS[key].of(item).to_json() for item in items]
        for key, items in given.items()
        if items is not KEEP
    }
    revealed: dict[str, list[JSON]] = await resolve_secrets(shaped)
    return revealed


class Mcp(Models):
    async def list_mcp_servers(self) -> list[McpServer]:
        """The MCP servers that the workspace publishes, each at `/v1/ai/mcpServers/<uuid>/mcp`."""
        return await self._many(McpServer, "mcpServers", "GET", f"{_SERVERS}/list")

    async def get_mcp_server(self, server: McpServerRef) -> McpServer:
        """Read one of the MCP servers that the workspace publishes.

        Args:
            server: The server's name or uuid, or an `McpServer`.
        """
        return await self._one(McpServer, "mcpServer", "GET", await self._server_path(server))

    async def create_mcp_server(
        self,
        name: str,
        *,
        actions: Actions = (),
        resources: Resources = (),
        capabilities: Capabilities = (),
        description: str | None = None,
        folder_uuid: str | None = None,
        settle: float = SETTLE,
    ) -> McpServer:
        """Publish an MCP server, once even if the reply is lost.

        Args:
            name: The server's name.
            actions: The tools and agents that it offers, written as in an `AgentSpec`.
            resources: The data models and files that it offers, written as in an `AgentSpec`.
            capabilities: The built-in abilities that it offers, such as `webSearch`.
            description: What it is for.
            folder_uuid: A folder of the kind `mcpServer` to put it in.
            settle: Seconds to look for the result after a lost reply, before the request is sent again.
        """
        lists = await equipment(actions=actions, resources=resources, capabilities=capabilities or KEEP)
        body = payload(name=name, description=description, folder_uuid=folder_uuid, **lists)
        before = {server.uuid for server in await self.list_mcp_servers()}

        async def look() -> McpServer | None:
            servers = await self.list_mcp_servers()
            return next((each for each in servers if each.name == name and each.uuid not in before), None)

        return await create_once(
            lambda: self._one(McpServer, "mcpServer", "POST", _SERVERS, body=body), look, settle
        )

    async def update_mcp_server(
        self,
        server: McpServerRef,
        *,
        name: str | Keep = KEEP,
        description: str | Keep | None = KEEP,
        folder_uuid: str | Keep | None = KEEP,
        actions: Actions | Keep = KEEP,
        resources: Resources | Keep = KEEP,
        capabilities: Capabilities | Keep = KEEP,
    ) -> McpServer:
        """Change an MCP server. Fields that are left out stay as they are.

        Args:
            server: The server's name or uuid, or an `McpServer`.
            name: Its new name.
            description: Its new description. None clears it.
            folder_uuid: The folder to move it to. None moves it to the top.
            actions: Replaces all of its actions. To keep the others, use `add_to_mcp_server`.
            resources: Replaces all of its resources.
            capabilities: Replaces all of its capabilities.
        """
        lists = await equipment(actions=actions, resources=resources, capabilities=capabilities)
        body = changes(name=name, description=description, folder_uuid=folder_uuid, **lists)
        return await self._one(McpServer, "mcpServer", "PUT", await self._server_path(server), body=body)

    async def add_to_mcp_server(
        self,
        server: McpServerRef,
        *,
        actions: Actions = (),
        resources: Resources = (),
        capabilities: Capabilities = (),
    ) -> McpServer:
        """Add to a server and keep what it has. An item replaces the one with its slug.

        Args:
            server: The server's name or uuid, or an `McpServer`.
            actions: Tools and agents to add, written as in an `AgentSpec`.
            resources: Data models and files to add, written as in an `AgentSpec`.
            capabilities: Built-in abilities to add, such as `webSearch`.
        """
        added = await equipment(actions=actions, resources=resources, capabilities=capabilities)
        path, current = await self._read_server(server)
        lists = {
            key: list({item["slug"]: item for item in (*current.get(key, ()), *items)}.values())
            for key, items in added.items()
        }
        return await self._replace_lists(path, current, lists)

    async def remove_from_mcp_server(
        self,
        server: McpServerRef,
        *,
        actions: Sequence[str] = (),
        resources: Sequence[str] = (),
        capabilities: Sequence[str] = (),
    ) -> McpServer:
        """Take items off an MCP server and keep the rest. A slug that it does not have is ignored.

        Args:
            server: The server's name or uuid, or an `McpServer`.
            actions: The slugs of the actions to remove.
            resources: The slugs of the resources to remove.
            capabilities: The slugs of the capabilities to remove.
        """
        path, current = await self._read_server(server)
        lists = {}
        for key, slugs in {"actions": actions, "resources": resources, "capabilities": capabilities}.items():
            dropped = {slugs} if isinstance(slugs, str) else set(slugs)
            lists[key] = [item for item in current.get(key, ()) if item["slug"] not in dropped]
        return await self._replace_lists(path, current, lists)

    async def delete_mcp_server(self, server: McpServerRef) -> None:
        """Stop publishing an MCP server.

        Args:
            server: The server's name or uuid, or an `McpServer`.
        """
        await self._delete(await self._server_path(server))

    async def connect_mcp_client(self, mcp_client: McpClient | Mapping[str, Any]) -> list[McpTool]:
        """List the tools of an outside MCP server. This stores nothing: to use it, put it in an agent's spec.

        Args:
            mcp_client: `{"name", "url", "token"}` or `{"name", "integration_slug"}`, as in a spec's
                `mcp_clients`.
        """
        wanted = await resolve_secrets(McpClient.of(mcp_client).to_json())
        if wanted["kind"] == "connector" and not wanted["connectorUuid"]:
            connector = default_connector(await self.list_connectors(), wanted["integrationSlug"])
            if connector is None:
                raise InputError(f"This workspace has no {wanted['integrationSlug']} connector.")
            wanted["connectorUuid"] = connector.uuid
        body = {"mcpClient": wanted}
        return await self._many(McpTool, "tools", "POST", "ai/mcpClients/connect", body=body, safe=True)

    async def _server_path(self, server: McpServerRef) -> str:
        wanted = server.uuid if isinstance(server, McpServer) else server
        if UUID.fullmatch(wanted):
            return f"{_SERVERS}/{wanted}"
        servers = await self.list_mcp_servers()
        uuids = [each.uuid for each in servers if each.name == wanted]
        if len(uuids) > 1:
            raise InputError(
                f"{len(uuids)} MCP servers are named {wanted!r}: {', '.join(uuids)}. Use a uuid."
            )
        if not uuids:
            names = (each.name for each in servers)
            raise InputError(f"No MCP server is named {wanted!r}.{near_matches(wanted, names)}")
        return f"{_SERVERS}/{uuids[0]}"

    async def _read_server(self, server: McpServerRef) -> tuple[str, JSON]:
        """Read a server unmasked, since the items that stay are sent back."""
        path = await self._server_path(server)
        return path, (await self.request("GET", path, expect="mcpServer"))["mcpServer"]

    async def _replace_lists(self, path: str, current: JSON, lists: dict[str, list[JSON]]) -> McpServer:
        if body := {key: items for key, items in lists.items() if items != current.get(key, [])}:
            return await self._one(McpServer, "mcpServer", "PUT", path, body=body)
        return McpServer.parse(current)
