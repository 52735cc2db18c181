"""The prompts that one row has had, and what the user chose at the edits between them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cargo_prefect.batch.edits.earlier import EarlierPrompt
from cargo_prefect.batch.options import OnChange

_STRICTNESS: tuple[OnChange, ...] = ("reuse", "stop", "ask_again")


class RowPrompt(NamedTuple):
    """A row's prompt under one version."""

    version: str
    keys: set[bytes]
    choice: OnChange
    """The strictest choice at the edits between it and today's prompt."""


@dataclass
class RowHistory:
    """The prompts that one row has had, from today's back to some version."""

    steps: list[RowPrompt]
    first_choice: OnChange | None = None
    """What `on_prompt_change` said at the edit that gave the row today's prompt."""

    @property
    def choice(self) -> OnChange:
        return self.steps[-1].choice

    def go_back(self, earlier: EarlierPrompt, keys: set[bytes]) -> None:
        version = earlier.version
        if earlier.was_only_widened and len(keys) <= 1:  # It never saw the row, so it has only a name.
            return
        # If the row had this prompt again later, the edits in between were undone.
        choice = next((step.choice for step in self.steps if not keys.isdisjoint(step.keys)), None)
        if choice is None:
            choice = max(self.choice, version.choice, key=_STRICTNESS.index)
            self.first_choice = self.first_choice or (
                "stop" if earlier.ended_with_its_agent else version.choice
            )
        self.steps.append(RowPrompt(version.id, keys, choice))

    def under(self, version: str) -> RowPrompt | None:
        return next((step for step in self.steps if step.version == version), None)

    def keys_but(self, versions: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """The row's keys, each with the id of its version, except under `versions`."""
        for step in self.steps:
            if step.version not in versions:
                yield from ((step.version, key) for key in step.keys)
