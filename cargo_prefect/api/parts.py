"""What a user writes to equip an agent or an MCP server: Cargo's own shapes, with defaults filled in."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, model_validator
from pydantic.alias_generators import to_camel, to_snake
from pydantic_core import PydanticCustomError

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError, near_matches

Text = Annotated[str, Field(min_length=1)]

CAPABILITIES = (
    *("sandbox", "memory", "context", "app", "document", "webSearch", "action", "model", "file"),
    *("documentationSearch", "suggestedActions", "code", "fileSearch", "codeInterpreter"),
)


class FieldError(InputError):
    """A wrong field. `location` is its path, from which a file's reader finds the line."""

    def __init__(self, message: str, *, location: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.location = location

    @classmethod
    def of(cls, error: ValidationError) -> Self:
        first = error.errors(include_input=False)[0]
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        where = ".".join(map(str, first["loc"]))
        unknown = (first["ctx"]["field"],) if first["type"] == "unknown_field" else ()
        message = (f"{where}: " if where else "") + problem + ("" if problem.endswith(("?", "…")) else ".")
        return cls(message, location=(*first["loc"], *unknown))


class Part(BaseModel):
    """Base of a spec's parts. It takes fields in snake_case or camelCase, and refuses any other."""

    model_config = ConfigDict(
        extra="forbid",
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,
    )

    @classmethod
    def of(cls, value: Any) -> Self:
        """Validate a value as this part, or raise an `InputError` that names the wrong field.

        Args:
            value: The part itself, a mapping of its fields, or its short form.
        """
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise FieldError.of(error) from None

    @classmethod
    def _expand(cls, value: Any) -> Any:
        """The fields that a short form, such as a bare slug, stands for."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _name_fields(cls, value: Any) -> Any:
        value = cls._expand(value)
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise ValueError(f"Expected named fields ({', '.join(list(cls.model_fields)[:4])}, …)")
        fields: JSON = {}
        for key, item in value.items():
            name = to_snake(str(key))
            if name in fields:
                raise ValueError(f"{name} is given twice")
            if name not in cls.model_fields and cls.model_config["extra"] == "forbid":
                problem = f"Unknown field {str(key)[:60]!r}.{near_matches(name, cls.model_fields)}"
                raise PydanticCustomError("unknown_field", "{problem}", {"problem": problem, "field": key})
            fields[name if name in cls.model_fields else key] = item
        return fields

    def _json(self, *names: str) -> JSON:
        return {to_camel(name): getattr(self, name) for name in names}

    def _only(self, kind: str, *names: str) -> None:
        """Refuse the fields that do not go with this kind.

        A field that belongs to another kind would be dropped without a word.
        """
        if stray := [name for name in sorted(self.model_fields_set - {*names}) if getattr(self, name)]:
            raise ValueError(f"{kind} takes no {stray[0]}")


_ACTION_FIELDS = {
    "tool": ("tool_uuid", "template_slug", "wait_until_finished"),
    "agent": ("agent_uuid", "template_slug", "wait_until_finished"),
    "connector": ("integration_slug", "connector_uuid", "action_slug"),
}
_ACTION_COMMON = ("kind", "slug", "name", "description", "is_bulk_allowed", "config")


class Action(Part):
    """A tool, another agent, or a connector's action. The id that is given tells which.

    Attributes:
        slug: The name by which the agent calls it.
        tool_uuid: One of the workspace's tools.
        agent_uuid: Another agent.
        action_slug: A connector's action. It needs `integration_slug`.
        integration_slug: The service of that action, such as `hubspot`.
        connector_uuid: The connector to use, in place of that service's default one.
        template_slug: The template of a tool or agent, in place of its uuid. It needs `kind`.
        kind: Which of the three it is. The id that is given usually tells.
        name: Its name as Cargo shows it.
        description: Tells the agent when to use it.
        is_bulk_allowed: Whether the agent may run it over many records at once.
        wait_until_finished: Whether the agent waits for the tool's or the other agent's result.
        config: Its fixed inputs, in Cargo's form.
    """

    slug: Text
    tool_uuid: str | None = None
    agent_uuid: str | None = None
    action_slug: str | None = None
    integration_slug: str | None = None
    connector_uuid: str | None = None
    template_slug: str | None = None
    kind: Literal["tool", "agent", "connector"] | None = None
    name: str | None = None
    description: str | None = None
    is_bulk_allowed: bool = False
    wait_until_finished: bool = True
    config: JSON = {}

    @model_validator(mode="after")
    def _find_kind(self) -> Self:
        ids = {"tool": self.tool_uuid, "agent": self.agent_uuid, "connector": self.action_slug}
        self.kind = self.kind or next((kind for kind in ids if ids[kind]), None)  # type: ignore[misc]
        if not self.kind or not (ids[self.kind] or self.template_slug):
            raise ValueError("An action needs a tool_uuid, an agent_uuid or an action_slug")
        if self.kind == "connector" and not self.integration_slug:
            raise ValueError("A connector's action needs an integration_slug")
        self._only(f"An action of kind {self.kind}", *_ACTION_COMMON, *_ACTION_FIELDS[self.kind])
        return self

    def to_json(self) -> JSON:
        return self._json(*_ACTION_COMMON, *_ACTION_FIELDS[str(self.kind)])


class FileItem(Part):
    file_uuid: str | None = None
    folder_uuid: str | None = None
    kind: Literal["file", "folder"] | None = None

    @model_validator(mode="after")
    def _one_id(self) -> Self:
        if bool(self.file_uuid) == bool(self.folder_uuid):
            raise ValueError("An item needs either a file_uuid or a folder_uuid")
        return self

    def to_json(self) -> JSON:
        kind = "file" if self.file_uuid else "folder"
        return {"kind": kind, **self._json(f"{kind}_uuid")}


_RESOURCE_COMMON = ("slug", "name", "description", "prompt")
_MODEL_FIELDS = ("model_uuid", "integration_slug", "filter", "selected_column_slugs", "limit", "is_read_only")


class DataResource(Part):
    """One of Cargo's data models, or a set of its files and folders. Read-only unless it says otherwise.

    Attributes:
        slug: The name by which the agent knows it.
        model_uuid: One of Cargo's data models, which is a table of records.
        items: Files and folders, each `{"file_uuid": …}` or `{"folder_uuid": …}`, in place of a data
            model.
        name: Its name as Cargo shows it.
        description: What it holds.
        prompt: Tells the agent how to use it.
        is_read_only: Set it to False to let the agent write to it.
        integration_slug: The service whose data model it is. The spec's `data_models` then gives the uuid.
        filter: Which of the model's records the agent sees, in Cargo's form.
        selected_column_slugs: Which of the model's columns it sees.
        limit: The most records that it gets.
        kind: `model` or `file`. The other fields already tell.
    """

    slug: Text
    model_uuid: str | None = None
    items: list[FileItem] | None = None
    name: str | None = None
    description: str | None = None
    prompt: str | None = None
    is_read_only: bool = True
    integration_slug: str | None = None
    filter: JSON | None = None
    selected_column_slugs: list[str] | None = None
    limit: int | None = None
    kind: Literal["model", "file"] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.items is not None:
            self._only("A resource of files", *_RESOURCE_COMMON, "items", "is_read_only", "kind")
        elif not (self.model_uuid or self.integration_slug):
            raise ValueError("A resource needs a model_uuid, or items")
        return self

    def to_json(self) -> JSON:
        if self.items is None:
            return {"kind": "model", **self._json(*_RESOURCE_COMMON, *_MODEL_FIELDS)}
        files = {"kind": "file", **self._json(*_RESOURCE_COMMON), "items": [i.to_json() for i in self.items]}
        return files if self.is_read_only else files | {"isReadOnly": False}


class Capability(Part):
    """A built-in ability, such as `webSearch`. A bare slug stands for one.

    Attributes:
        slug: Which ability, such as `webSearch` or `memory`.
        config: Its settings, in Cargo's form. A bare slug keeps those that the agent has.
    """

    slug: Text
    config: JSON = {}

    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"slug": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _not_misspelt(self) -> Self:
        # Cargo adds capabilities often, so only what looks like a slip is refused.
        close = get_close_matches(self.slug.casefold(), [slug.casefold() for slug in CAPABILITIES], 1, 0.8)
        if close and self.slug not in CAPABILITIES:
            raise ValueError(f"Unknown capability {self.slug!r}.{near_matches(self.slug, CAPABILITIES)}")
        return self

    def to_json(self) -> JSON:
        return self._json("slug", "config")


class SecretRef(Part):
    """Where a secret is kept: in an environment variable, or in a Prefect Secret block.

    Attributes:
        from_env: The variable's name.
        from_block: The block's name.
    """

    from_env: Text | None = None
    from_block: Text | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.from_env is None) == (self.from_block is None):
            raise ValueError("A secret needs either from_env or from_block")
        return self


def as_secret(value: Any) -> SecretRef | SecretStr | None:
    """`value` as a secret, if it is one or is written as one."""
    if isinstance(value, Mapping) and {"from_env", "from_block"} & value.keys():
        return SecretRef.of(value)
    return value if isinstance(value, (SecretRef, SecretStr)) else None


class McpClient(Part):
    """An outside MCP server, by `url` or through one of the workspace's connectors.

    Attributes:
        name: What the agent knows it as.
        url: The server's address, as text or as a secret.
        token: Its token: `{"from_env": …}`, `{"from_block": …}` or a `SecretStr`. Without it, a login made
            on Cargo is kept while the url is the same.
        integration_slug: A service whose connector is the server, in place of `url`.
        connector_uuid: The connector to use, in place of that service's default one.
        disabled_tool_slugs: The server's tools that the agent may not call.
        kind: `custom` or `connector`. The other fields already tell.
    """

    name: Text
    url: Any = None
    token: Any = None
    integration_slug: str | None = None
    connector_uuid: str | None = None
    disabled_tool_slugs: list[str] = []
    kind: Literal["custom", "connector"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.url is None) == (self.integration_slug is None):
            raise ValueError("An MCP client needs either a url or an integration_slug")
        others = ("url", "token") if self.url else ("integration_slug", "connector_uuid")
        self._only("This MCP client", "name", "kind", "disabled_tool_slugs", *others)
        if self.url is not None and not as_secret(self.url) and not re.match(r"https?://\S+$", str(self.url)):
            raise ValueError("The url must start with https:// or http://")
        if self.token is not None and not as_secret(self.token):
            raise ValueError("The token must be {from_env: NAME}, {from_block: NAME} or a SecretStr")
        return self

    def to_json(self) -> JSON:
        """Cargo's shape, with the secrets still as references."""
        common = self._json("name", "disabled_tool_slugs")
        if self.url is None:
            return {"kind": "connector", **common, **self._json("integration_slug", "connector_uuid")}
        issued = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        authentication = None if self.token is None else {"issuedAt": issued, "accessToken": self.token}
        return {"kind": "custom", **common, "url": self.url, "authentication": authentication}
