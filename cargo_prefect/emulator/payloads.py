"""The pieces that several routes' payloads share. A key that a payload does not list is refused."""

from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict

from pydantic import ConfigDict, Field, with_config

Object = dict[str, Any]
Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]


@with_config(ConfigDict(extra="forbid"))
class Empty(TypedDict):
    pass


class Paged(Empty, total=False):
    limit: Count
    offset: Annotated[int, Field(ge=0)]


class _Named(Empty):
    name: str | None
    slug: Name
    description: str | None


class _Action(_Named):
    isBulkAllowed: bool
    config: Object


class ToolAction(_Action):
    kind: Literal["tool"]
    toolUuid: str | None
    templateSlug: str | None
    waitUntilFinished: bool


class AgentAction(_Action):
    kind: Literal["agent"]
    agentUuid: str | None
    templateSlug: str | None
    waitUntilFinished: bool


class ConnectorAction(_Action):
    kind: Literal["connector"]
    integrationSlug: str
    connectorUuid: str | None
    actionSlug: str


class ModelResource(_Named):
    kind: Literal["model"]
    prompt: str | None
    integrationSlug: str | None
    modelUuid: str | None
    filter: Object | None
    selectedColumnSlugs: list[str] | None
    limit: int | None
    isReadOnly: bool


class FileItem(Empty):
    kind: Literal["file"]
    fileUuid: str


class FolderItem(Empty):
    kind: Literal["folder"]
    folderUuid: str


class FileResource(_Named):
    kind: Literal["file"]
    prompt: str | None
    items: list[Annotated[FileItem | FolderItem, Field(discriminator="kind")]]
    isReadOnly: NotRequired[bool]


class Capability(Empty):
    slug: Literal[
        "sandbox", "memory", "context", "app", "document", "webSearch", "action", "model", "file",
        "documentationSearch", "suggestedActions", "code", "fileSearch", "codeInterpreter",
    ]  # fmt: skip
    config: Object


class McpAuthentication(Empty, total=False):
    issuedAt: Required[str]
    accessToken: Required[str]
    expiresIn: float
    refreshToken: str
    scope: str
    tokenType: str
    clientId: str
    clientSecret: str


class _McpClient(Empty):
    name: str
    disabledToolSlugs: list[str]


class CustomMcpClient(_McpClient):
    kind: Literal["custom"]
    url: str
    authentication: McpAuthentication | None


class ConnectorMcpClient(_McpClient):
    kind: Literal["connector"]
    connectorUuid: str
    integrationSlug: str


class Slug(Empty):
    slug: str


class SuggestedAction(Empty):
    text: str
    actions: list[Slug]


class TextOutput(Empty):
    type: Literal["text"]


class SchemaOutput(Empty):
    type: Literal["jsonSchema"]
    jsonSchema: Object


class Heartbeat(Empty):
    intervalMinutes: Annotated[float, Field(gt=0)]
    maxMessages: Count
    prompt: str | None


class Evaluator(Empty):
    rubric: str
    threshold: float


Actions = list[Annotated[ToolAction | AgentAction | ConnectorAction, Field(discriminator="kind")]]
Resources = list[Annotated[ModelResource | FileResource, Field(discriminator="kind")]]
McpClient = Annotated[CustomMcpClient | ConnectorMcpClient, Field(discriminator="kind")]
Output = Annotated[TextOutput | SchemaOutput, Field(discriminator="type")]


class Equipment(Empty, total=False):
    actions: Actions
    resources: Resources
    capabilities: list[Capability]


class PublicVariable(Empty):
    key: str
    type: Literal["public"]
    value: str


class Encrypted(Empty):
    type: Literal["encryption"]
    isEncrypted: bool
    value: str


class SecretVariable(Empty):
    key: str
    type: Literal["secret"]
    secretValue: str | Encrypted


Variables = list[Annotated[PublicVariable | SecretVariable, Field(discriminator="type")]]


class Repository(Empty, total=False):
    connectorUuid: str | None
    repository: str
    defaultBranch: str | None
    rootDirectory: str | None
    env: Variables
    runAsUserUuid: str | None


class Harness(Empty, total=False):
    harnessSlug: Literal["claudeCode", "codex", "openCode", "deepAgents"] | None
    repository: Repository | None
    stateUuid: str | None
    envVars: Variables | None
    runAsUserUuid: str | None


class AgentSettings(Equipment, Harness, total=False):
    mcpClients: list[McpClient]
    systemPrompt: str
    withReasoning: bool
    temperature: float
    maxSteps: Count
    integrationSlug: str
    connectorUuid: str
    languageModelSlug: str


class OfAgent(Empty):
    agentUuid: str


class OfChat(Empty):
    chatUuid: str


class Refile(Empty, total=False):
    name: Name
    folderUuid: str | None
