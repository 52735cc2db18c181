"""What an agent should be. A field that is left out stays as it is on Cargo, and None clears it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from cargo_prefect.agents.spec_file import read_text, read_yaml
from cargo_prefect.api.base import JSON
from cargo_prefect.api.chats import harness_fields
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.parts import Action, Capability, DataResource, FieldError, McpClient, Part, Text
from cargo_prefect.chat.schema import OutputSchema

KNOWLEDGE_SLUG = "synced_knowledge"
OUTPUT_SLUG = "output_folder"


def as_list(value: Any) -> Any:
    """A list of one may be written without its brackets."""
    return [value] if isinstance(value, (str, os.PathLike, Mapping, Part)) else value


def listed[P: Part](kind: type[P], value: Any) -> list[P]:
    """`value`, in any of its short forms, as a list of parts."""
    return [kind.of(item) for item in as_list(value or [])]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Expected a number")
    return value


T = TypeVar("T")
if TYPE_CHECKING:
    # Validation turns the short forms into parts; type checkers must let users write them.
    Short = Mapping[str, Any] | Sequence[Any]
    Many = Sequence[T | Mapping[str, Any] | str | os.PathLike[str]] | str | os.PathLike[str]
else:
    Short = None
    Many = Annotated[list[T], BeforeValidator(as_list)]

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Number = Annotated[float, BeforeValidator(_not_a_flag)]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]


class Knowledge(Part):
    """One source of an agent's knowledge. Give exactly one kind; a bare string or path stands for `path`.

    Attributes:
        path: A local file, folder or glob.
        text: The content itself. It needs a `name`.
        name: What the agent sees it as, such as `pricing.md`. By default a file's relative path.
        cargo_file: A file that is already on Cargo, by path or uuid.
        cargo_folder: A folder that is already on Cargo, by path or uuid.
        cargo_library: A library, by name or uuid. The files that it holds at each apply are attached.
    """

    path: Text | None = None
    text: Text | None = None
    name: Name | None = None
    cargo_file: Text | None = None
    cargo_folder: Text | None = None
    cargo_library: Text | None = None

    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, (str, os.PathLike)) else value

    @field_validator("path", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (
            sum(map(bool, (self.path, self.text, self.cargo_file, self.cargo_folder, self.cargo_library)))
            != 1
        ):
            raise ValueError("Give exactly one of path, text, cargo_file, cargo_folder and cargo_library")
        if self.text and not self.name:
            raise ValueError("A text needs a name, such as 'pricing.md'")
        if self.name and not (self.path or self.text):
            raise ValueError("What is already on Cargo keeps its own name")
        return self


class Icon(Part):
    """An agent's icon in Cargo. A bare emoji stands for `face`.

    Attributes:
        face: An emoji.
        color: Its background.
    """

    face: Text
    color: Literal["grey", "green", "purple", "yellow", "blue", "red"] = "blue"

    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"face": value} if isinstance(value, str) else value

    def to_json(self) -> JSON:
        return self._json("color", "face")


class Heartbeat(Part):
    """Has Cargo wake each of the agent's chats on a timer. Every beat spends credits.

    Attributes:
        interval_minutes: The time between two beats.
        max_messages: A chat is no longer woken once it holds this many messages.
        prompt: What the agent is told at each beat.
    """

    interval_minutes: Annotated[int | float, BeforeValidator(_not_a_flag), Field(gt=0)]
    max_messages: Count
    prompt: str | None = None

    def to_json(self) -> JSON:
        return self._json("interval_minutes", "max_messages", "prompt")


class Evaluator(Part):
    """Has Cargo score each of the agent's replies.

    Attributes:
        rubric: What a good reply is.
        threshold: The score that counts as a pass.
    """

    rubric: Text
    threshold: Annotated[Number, Field(ge=0)]

    def to_json(self) -> JSON:
        return self._json("rubric", "threshold")


class SuggestedAction(Part):
    """A question that Cargo offers to people who open a chat. A bare string stands for `text`.

    Attributes:
        text: The question.
        actions: The slugs of the agent's actions that it uses.
    """

    text: Text
    actions: list[str] = []

    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str) else value

    def to_json(self) -> JSON:
        return {"text": self.text, "actions": [{"slug": slug} for slug in self.actions]}


_CRON_LIMITS = (59, 23, 31, 12, 7)


class Trigger(Part):
    """A `cron` schedule that sends `text`, or the events of an integration's connector.

    Attributes:
        name: Its name, which must be unique within the agent.
        cron: A schedule of five fields, such as `0 9 * * 1-5`.
        text: The message that a schedule sends.
        integration_slug: The service whose events start the agent, in place of `cron`.
        connector_uuid: The connector to use, in place of that service's default one.
        config: Which of its events count, in Cargo's form.
        description: What it is for.
        type: `cron` or `connector`. The other fields already tell.
    """

    name: Text
    cron: Name | None = None
    text: Text | None = None
    integration_slug: str | None = None
    connector_uuid: str | None = None
    config: JSON = {}
    description: str | None = None
    type: Literal["cron", "connector"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.cron:
            if not self.integration_slug:
                raise ValueError("A trigger needs a cron and a text, or an integration_slug")
            if self.text:
                raise ValueError("A connector's trigger takes no text")
            if self.config.get("maxCheckFixAttempts", 1) not in range(1, 11):
                raise ValueError("maxCheckFixAttempts must be from 1 to 10")
            return self
        self._only("A cron trigger", "name", "cron", "text", "description", "type")
        if not self.text:
            raise ValueError("A cron trigger needs the text that it sends")
        fields = self.cron.split()
        fits = len(fields) == 5 and all(
            re.fullmatch(r"[\w*?,/#-]+", field) and all(int(n) <= limit for n in re.findall(r"\d+", field))
            for field, limit in zip(fields, _CRON_LIMITS, strict=True)
        )
        if not fits and not self.cron.startswith("@"):
            raise ValueError("A cron is minute, hour, day, month and weekday, such as '0 9 * * 1-5'")
        return self

    def to_json(self) -> JSON:
        fields = ("cron", "text") if self.cron else ("integration_slug", "connector_uuid", "config")
        return {"type": "cron" if self.cron else "connector", **self._json("name", "description", *fields)}


class Harness(Part):
    """A coding agent. Any field besides `slug`, such as `repository`, goes to Cargo as it is given.

    Attributes:
        slug: Which coding agent runs it.
    """

    model_config = ConfigDict(extra="allow")

    slug: Literal["claudeCode", "codex", "openCode", "deepAgents"]

    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"slug": value} if isinstance(value, str) else value

    def to_json(self) -> JSON:
        return harness_fields({**(self.model_extra or {}), "slug": self.slug})


class Case(Part):
    """One test of a candidate release. It passes if all that it states holds.

    Attributes:
        prompt: The message to send.
        name: What the report calls it.
        expect: Fields of the structured answer, by name or dotted path, and their values.
        contains: Words that the answer's text must hold, in any letter case.
        check: A function that takes the `Reply` and returns True, or its place: 'checks.py:is_polite'.
    """

    prompt: Name
    name: str | None = None
    expect: JSON = {}
    contains: Annotated[list[Text], BeforeValidator(as_list)] = []
    check: Any = None

    @model_validator(mode="after")
    def _tests_something(self) -> Self:
        if not (self.expect or self.contains or self.check):
            raise ValueError("A case needs expect, contains or check, or it could not fail")
        if not (self.check is None or callable(self.check) or re.fullmatch(r".+:\w+", str(self.check))):
            raise ValueError("A check is a function, or its place, such as 'checks.py:is_polite'")
        return self


class Gate(Part):
    """What a changed release must pass before it goes live: cases, a labelled table, or both.

    A bare list stands for `cases`.

    Attributes:
        cases: The tests. Each is one paid message.
        pass_rate: The share of them that must pass.
        table: Labelled rows, such as a file of corrections. A path is relative to the spec.
        prompt: For the table, text with `{Column name}` fields, or a function of the row.
        expected: The column that holds each field's label, as for `evaluate_agent`.
        min_accuracy: The share of the table's rows that must be right.
        sample: How many of its rows to ask, if not all.
        max_credits: The most that one flow run, or one command, may spend on them.
        actions: Whether the candidate may use its actions and MCP clients, and write, during the test.
        timeout: Seconds to wait for one answer.
    """

    cases: Many[Case] = []
    pass_rate: Annotated[Number, Field(gt=0, le=1)] = 1.0
    table: Any = None
    prompt: Any = None
    expected: dict[str, str] | str | None = None
    min_accuracy: Annotated[Number, Field(gt=0, le=1)] = 1.0
    sample: Count | None = None
    max_credits: Annotated[Number, Field(ge=0)] | None = None
    actions: bool = False
    timeout: Annotated[Number, Field(gt=0)] = 600.0

    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"cases": value} if isinstance(value, (list, tuple)) else value

    @model_validator(mode="after")
    def _tests_something(self) -> Self:
        if self.table is None:
            if self.prompt or self.expected or self.sample or self.max_credits or self.min_accuracy != 1:
                raise ValueError("prompt, expected, min_accuracy, sample and max_credits need a table")
            if not self.cases:
                raise ValueError("A gate needs cases or a table, or it could not fail")
        elif not self.prompt:
            raise ValueError(
                "A gate's table needs the prompt that is made of each row, such as 'Score {Company}'"
            )
        elif not self.cases and self.pass_rate != 1:
            raise ValueError("pass_rate is for cases. For a table, set min_accuracy")
        return self


class AgentSpec(Part):
    """An agent as code. A field that is left out stays as it is on Cargo, and None clears it.

    ```python
    AgentSpec(name="Account scorer", model="gpt-6-luna", knowledge=["docs/profile.md"])
    ```

    Attributes:
        name: The agent's name, by which it is found. It is created if there is none.
        uuid: The agent's uuid. Give it to rename the agent, or if two share the name.
        template: The slug of a template. It only starts an agent that was never deployed.
        description: What Cargo shows under its name.
        icon: An emoji, or `{face, color}`.
        folder: Its folder on Cargo: a uuid, or a path that is created if missing.
        system_prompt: Its standing instructions. Cargo evaluates anything between `{{` and `}}`.
        system_prompt_file: A file that holds them, in place of `system_prompt`.
        model: A model's slug or name, such as `gpt-6-luna`. `list_models` gives them with their prices.
        connector_uuid: The connector that serves `model`. By default it keeps its own, or gets the default
            one.
        temperature: From 0 to 2. Use 0 to classify, so that equal rows get equal answers.
        max_steps: The most steps, such as tool calls, for one reply.
        with_reasoning: Whether the model reasons before it answers. Not every model can.
        output_schema: The shape of its answers: a Pydantic model, a JSON Schema, or the path of one in
            JSON or YAML.
        heartbeat: `{interval_minutes, max_messages, prompt}`. Every chat of the agent then goes on
            spending.
        evaluator: `{rubric, threshold}`, by which Cargo scores each reply.
        capabilities: Built-in abilities, such as `webSearch`. Like each list here, it replaces the whole
            list.
        actions: The tools, agents and connector actions that it may call; see `agents.Action`.
        resources: The data models and files on Cargo that it may use; see `agents.DataResource`.
        knowledge: Local files, folders, globs or texts to store and attach; see `agents.Knowledge`.
        output_folder: A folder on Cargo that it may write to. It cannot overlap the knowledge.
        mcp_clients: The outside MCP servers that it may call; see `agents.McpClient`.
        suggested_actions: Questions that Cargo offers to people who open a chat.
        triggers: Schedules and connector events that start it; see `agents.Trigger`.
        harness: Makes it a coding agent: `claudeCode`, `codex`, `openCode` or `deepAgents`, or `{slug,
            …}`.
        connectors: By integration, the connector for whatever names none, in place of the default one.
        data_models: By integration, the data model for the template's resources.
        gate: Test cases that a changed release must pass before it goes live; see `agents.Gate`.
        base_dir: What relative paths start from. `from_file` sets it.
    """

    name: Name
    uuid: str | None = None
    template: Text | None = None
    description: str | None = None
    icon: Icon | Short | None = None
    folder: Name | None = None
    system_prompt: str | None = None
    system_prompt_file: Path | None = None
    model: Name | None = None
    connector_uuid: Text | None = None
    temperature: Annotated[Number, Field(ge=0, le=2)] | None = None
    max_steps: Count | None = None
    with_reasoning: bool | None = None
    output_schema: Any = None
    heartbeat: Heartbeat | Short | None = None
    evaluator: Evaluator | Short | None = None
    capabilities: Many[Capability] | None = None
    actions: Many[Action] | None = None
    resources: Many[DataResource] | None = None
    knowledge: Many[Knowledge] | None = None
    output_folder: Name | None = None
    mcp_clients: Many[McpClient] | None = None
    suggested_actions: Many[SuggestedAction] | None = None
    triggers: Many[Trigger] | None = None
    harness: Harness | Short | None = None
    connectors: dict[str, str] = {}
    data_models: dict[str, str] = {}
    gate: Gate | Short | None = None
    base_dir: Path | None = None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML spec.

        Args:
            path: The file. The paths in it are relative to its folder.
        """
        file = Path(path).expanduser()
        document = read_yaml(file)
        if not isinstance(document.value, dict):
            raise InputError(f"{file} must hold an agent's fields, such as 'name: Account scorer'.")
        base_dir = file.absolute().parent / str(document.value.get("base_dir") or "")
        try:
            return cls.model_validate({**document.value, "base_dir": base_dir})
        except FieldError as error:
            raise InputError(f"{document.place(error.location)}: {error}") from None

    @field_validator("name", "folder", "output_folder")
    @classmethod
    def _one_line(cls, value: str | None) -> str | None:
        if value and re.search(r"[\x00-\x1f\x7f]", value):
            raise ValueError("A name cannot hold a line break, a tab or another control character")
        return value

    @field_validator("icon", "model", "temperature", "max_steps", "connector_uuid")
    @classmethod
    def _cannot_be_cleared(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("An agent always has one. Give a value, or leave the field out to keep it")
        return value

    @field_validator("capabilities", "actions", "resources", "mcp_clients", "triggers")
    @classmethod
    def _distinct(cls, items: Any) -> Any:
        names = [getattr(item, "slug", None) or item.name for item in items or ()]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"{name!r} is listed twice")
        return items

    @field_validator("resources")
    @classmethod
    def _not_ours(cls, items: Any) -> Any:
        if {item.slug for item in items or ()} & {KNOWLEDGE_SLUG, OUTPUT_SLUG}:
            raise ValueError(f"{KNOWLEDGE_SLUG} and {OUTPUT_SLUG} come from knowledge and output_folder")
        return items

    @model_validator(mode="wrap")
    @classmethod
    def _one_clear_error(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            spec = validate(value)
        except ValidationError as error:
            if not isinstance(value, Mapping):
                raise  # So that a flow's parameter can be an `AgentSpec | str`.
            raise FieldError.of(error) from None
        if spec.system_prompt_file and spec.states("system_prompt"):
            raise FieldError(
                "Give system_prompt or system_prompt_file, not both.", location=("system_prompt",)
            )
        if spec.connector_uuid and not spec.model:
            raise FieldError("connector_uuid needs the model that it serves.", location=("connector_uuid",))
        readers: dict[str, Callable[[], object]] = {
            "output_schema": spec.answer_schema,
            "system_prompt_file": spec.prompt,
        }
        for field, read in readers.items():
            try:
                read()
            except InputError as error:
                raise FieldError(str(error), location=(field,)) from None
        return spec

    def states(self, field: str) -> bool:
        """Whether the spec gives the field, if only as None.

        Args:
            field: The field's name.
        """
        return field in self.model_fields_set

    def locate(self, path: str | os.PathLike[str]) -> Path:
        """Resolve a path that the spec gives.

        Args:
            path: An absolute path, or one that is relative to `base_dir`.
        """
        return locate(path, self.base_dir)

    def prompt(self) -> str | None:
        """The system prompt, or None if the spec leaves it as it is."""
        if self.system_prompt_file:
            return read_text(self.locate(self.system_prompt_file))
        return (self.system_prompt or "") if self.states("system_prompt") else None

    def answer_schema(self) -> OutputSchema | None:
        source = self.output_schema
        if isinstance(source, (str, os.PathLike)):
            source = read_yaml(self.locate(source)).value or {}
        return None if source is None else OutputSchema(source)


def locate(path: str | os.PathLike[str], base_dir: Path | None) -> Path:
    """Resolve a path that the spec gives.

    Backslashes count as separators, so that a spec written on Windows means the same elsewhere.
    """
    return (base_dir or Path()) / os.path.expanduser(os.fspath(path).replace("\\", "/"))
