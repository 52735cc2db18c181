"""What a job asks and of which agent settings, kept so that the next run can tell what was edited."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from cargo_prefect.api.errors import InputError
from cargo_prefect.api.releases import Release
from cargo_prefect.batch.options import OnChange
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.records import names
from cargo_prefect.records.prompt_function import source_of

# Named one by one, so that a field which Cargo adds to every release does not look like a change.
_SHAPES_ANSWERS = [
    "systemPrompt",
    "integrationSlug",
    "languageModelSlug",
    "temperature",
    "maxSteps",
    "withReasoning",
    "output",
    "harnessSlug",
]
_SHAPING_LISTS = {
    "actions": "kind slug name description config toolUuid agentUuid connectorUuid actionSlug templateSlug",
    "resources": "kind slug name description prompt items modelUuid filter selectedColumnSlugs limit",
    "capabilities": "slug config",
    "mcpClients": "kind name url connectorUuid disabledToolSlugs",
}


class PromptVersion(BaseModel, frozen=True):
    """One way in which a job has asked: a prompt, a schema and a generation of the agent's settings."""

    id: str
    """Names the links that hold only for this version."""
    template: str | None
    """None for a function."""
    source: str | None = None
    """A digest of a function's own code, which need not change when its prompts do."""
    upstream: str | None = None
    """In a chain, a digest of the models of the answers that it reads, which need not change a prompt."""
    columns: tuple[str, ...]
    """What the prompt depends on."""
    optional: tuple[str, ...] = ()
    """Those of a function's columns that some rows have lacked."""
    shape: str | None
    """Of its schema."""
    generation: str
    salt: str
    """Of its answers' keys."""
    choice: OnChange = "stop"
    """For an earlier version, what the user chose at the edit that ended it. `stop` is no choice yet."""
    was_matched: bool = False
    """For an earlier version, whether a run of a whole input has gone by that choice."""

    @property
    def way(self) -> str:
        """A digest of its prompt and schema, which is short enough for a lease's name."""
        return digest(self.template, self.source, self.shape)[:8]

    @property
    def was_only_tried(self) -> bool:
        """Whether its answers were given up only by a trial of some rows."""
        return self.choice == "ask_again" and not self.was_matched

    def columns_not_in(self, present: Sequence[str]) -> list[str]:
        return [column for column in self.columns if not names.alike(column, present)]

    def lost_from(self, present: Sequence[str]) -> list[str]:
        """The columns that every row used to have, and that are not `present`."""
        return [column for column in self.columns_not_in(present) if column not in self.optional]

    def answers_like(self, other: PromptVersion) -> bool:
        """Whether the same text is the same question under both."""
        return (self.generation, self.shape) == (other.generation, other.shape)


class Definition(BaseModel, frozen=True):
    """A job's settings and prompts. It is part of the journal's format."""

    revision: int = 0
    """Milliseconds on Cargo's clock. Of two definitions, the later stands."""
    settings: str
    """A digest of the agent's settings."""
    generations: tuple[tuple[str, str], ...] = ()
    """Each digest of settings with a generation that it has answered under, oldest first.

    Settings whose answers are reused share a generation with the next.
    """
    uses_agents_schema: bool
    current: PromptVersion
    earlier: tuple[PromptVersion, ...] = ()
    """Newest first."""
    unverified_before: float | None = None
    """The job had answers before this time, under a prompt that is only assumed to have been `current`."""
    unjudged_before: float | None = None
    """Its answers from before this time do not say whether they were invalid when they arrived."""

    @property
    def ended_by_agent_trials(self) -> set[str]:
        """The ids of the versions whose answers were given up only by a trial of other settings."""
        pairs = zip(self.earlier, (self.current, *self.earlier), strict=False)
        return {old.id for old, new in pairs if old.was_only_tried and old.generation != new.generation}

    def changing(self, ids: Collection[str], **changes: Any) -> Definition:
        """A copy in which some of the earlier versions have other values."""
        earlier = (each.model_copy(update=changes) if each.id in ids else each for each in self.earlier)
        return self.model_copy(update={"earlier": tuple(earlier)})

    @property
    def reuses(self) -> bool:
        """Whether the user has chosen `reuse` at any edit."""
        return any(version.choice == "reuse" for version in self.earlier)


def salt_for(generation: str, schema: OutputSchema | None) -> str:
    """The salt of a job's first keys, and of those after a change of schema or generation."""
    return digest(generation, schema and schema.json)


def shape_of(schema: OutputSchema | None) -> str | None:
    return schema.shape if schema else None


def model_digest(schema: OutputSchema | None) -> str:
    """A digest of what decides how an answer is shown: its schema, and its model's own code."""
    code = _code_in(schema.model.__pydantic_core_schema__) if schema and schema.model else ()
    return digest(schema and schema.written, sorted(set(code)))


def _code_in(part: Any) -> Iterator[str]:
    """The source of each of the user's classes and functions in a part of Pydantic's core schema."""
    if isinstance(part, dict | list | tuple):
        for each in part.values() if isinstance(part, dict) else part:
            yield from _code_in(each)
    elif callable(part) and not str(getattr(part, "__module__", "")).startswith("pydantic"):
        yield source_of(part)


def settings_digests(release: Release) -> tuple[str, str]:
    """A digest of what shapes a release's answers, and format 1's, in which a schema's titles count."""
    fields = release.to_json()
    shaping = {name: fields.get(name) for name in _SHAPES_ANSWERS}
    if shaping["output"] == {"type": "text"}:
        shaping["output"] = None
    for name, kept in _SHAPING_LISTS.items():
        items = fields.get(name) or []
        shaping[name] = sorted(digest({key: item.get(key) for key in kept.split()}) for item in items)
    in_format_1 = digest(shaping)[:12]
    with contextlib.suppress(InputError):  # The job may bring a schema of its own in place of this one.
        if schema := OutputSchema.of_output(release.output):
            shaping["output"] = schema.shape
    return digest(shaping)[:12], in_format_1
