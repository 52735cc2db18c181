"""A job's next definition, given how a run asks and what its user chose. There is no I/O here."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from cargo_prefect.batch.definition import Definition, PromptVersion
from cargo_prefect.batch.options import OnChange
from cargo_prefect.chat.handle import digest


def generation_for(stored: Definition, settings: str) -> str:
    """The generation in which to ask again: one that only these settings have answered under."""
    used = stored.generations
    for candidate in (generation for who, generation in reversed(used) if who == settings):
        if all(who == settings for who, generation in used if generation == candidate):
            return candidate
    is_taken = any(generation == settings for _, generation in used)
    return digest(settings, len(used))[:12] if is_taken else settings


def generation_to_reuse(stored: Definition, settings: str) -> str:
    """The generation that these settings last answered under, or else the job's present one."""
    own = (generation for who, generation in reversed(stored.generations) if who == settings)
    return next(own, stored.current.generation)


@dataclass(frozen=True)
class Asking:
    """How one run asks."""

    settings: str
    version: PromptVersion
    """With the salt that a new job would give it."""
    uses_agents_schema: bool
    input_columns: Sequence[str]
    on_prompt_change: OnChange
    reuses_agent: bool
    """The agent has changed, and its old answers are to be kept."""

    def revise(self, before: Definition, *, rendering_changed: bool = False) -> Definition:
        old, wanted, earlier = before.current, self.version, before.earlier
        both_use_agents_schema = before.uses_agents_schema and self.uses_agents_schema

        def ended(version: PromptVersion, successor: PromptVersion) -> PromptVersion:
            choice = self._choice_on_leaving(version, successor, both_use_agents_schema)
            return version.model_copy(update={"choice": choice})

        # An agent that is rolled back first resumes its last version. Any edit is then an edit of that.
        resumed = next((each for each in (old, *earlier) if each.generation == wanted.generation), old)
        if resumed is not old:
            old, earlier = resumed.model_copy(update={"was_matched": False}), (ended(old, resumed), *earlier)
        if both_use_agents_schema and old.generation == wanted.generation:
            old = old.model_copy(update={"shape": wanted.shape})  # That was a change of the agent.
        if old.answers_like(wanted) and self._is_prompt_of(old) and not rendering_changed:
            optional = tuple(sorted({*old.optional, *wanted.optional}))
            code = {"source": wanted.source, "upstream": wanted.upstream}
            current = old.model_copy(update={**code, "optional": optional, "choice": "stop"})
        else:
            earlier = (ended(old, wanted), *earlier)
            salt = next((version.salt for version in earlier if version.answers_like(wanted)), wanted.salt)
            current = wanted.model_copy(
                update={"id": digest(wanted.id, before.current.id, len(earlier))[:16], "salt": salt}
            )
        # An `ask_again` that only a trial of some rows has used does not speak for the others.
        earlier = tuple(
            ended(each, newer) if each.was_only_tried else each
            for each, newer in zip(earlier, (current, *earlier), strict=False)
        )
        choice: dict[str, Any] = {"choice": self.on_prompt_change}
        if self.on_prompt_change == "ask_again":
            choice["was_matched"] = False
        chosen = [each.model_copy(update=choice) if each.choice == "stop" else each for each in earlier]
        pair = (self.settings, wanted.generation)
        return before.model_copy(
            update={
                "settings": self.settings,
                "uses_agents_schema": self.uses_agents_schema,
                "generations": before.generations + (() if pair in before.generations else (pair,)),
                "current": current,
                "earlier": _without_repeats(chosen),
            }
        )

    def _is_prompt_of(self, old: PromptVersion) -> bool:
        wanted = self.version
        if (old.source, old.upstream) != (wanted.source, wanted.upstream) and self.on_prompt_change != "stop":
            return False  # The choice is kept, although no row may show the edit yet.
        if old.template or wanted.template:
            return old.template == wanted.template
        lost = old.lost_from([*self.input_columns, *wanted.columns])
        return not (wanted.columns_not_in(old.columns) or lost)

    def _choice_on_leaving(self, old: PromptVersion, new: PromptVersion, use_agents_schema: bool) -> OnChange:
        """What `on_agent_change` has settled about the answers to a version that ends."""
        if old.generation == new.generation:
            return "stop"
        if not self.reuses_agent:
            return "ask_again"
        same_prompt = (old.template, old.source) == (new.template, new.source)
        return "reuse" if same_prompt and (use_agents_schema or old.shape == new.shape) else "stop"


def _without_repeats(versions: list[PromptVersion]) -> tuple[PromptVersion, ...]:
    """Leave out versions that began and ended with `ask_again`, if a newer one asked in just their way.

    They hold nothing that is needed, and two prompts that take turns would add one with every run.
    """
    kept, met = [], set()
    for version, older in zip_longest(versions, versions[1:]):
        way = (version.template, version.source, version.columns, version.salt)
        if not (way in met and older and version.choice == older.choice == "ask_again"):
            kept.append(version)
        met.add(way)
    return tuple(kept)
