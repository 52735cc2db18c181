"""A job's earlier prompts, applied to today's rows."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.definition import Definition, PromptVersion
from cargo_prefect.batch.intake import Row
from cargo_prefect.batch.journal.links import link_name
from cargo_prefect.batch.keys import keyer
from cargo_prefect.batch.rows import AS_GIVEN, GivenAnswer
from cargo_prefect.chat.json_text import only_json_value
from cargo_prefect.records import Prompt
from cargo_prefect.records.cells import as_json, as_shown, standard_spelling
from cargo_prefect.records.names import alike, cell_in, is_within
from cargo_prefect.records.sheet_cells import Formatted


def earlier_prompts(definition: Definition, columns: list[str]) -> list[EarlierPrompt]:
    """Newest first, as far back as one whose answers may still count. `columns` are the input's."""
    versions = list(definition.earlier)
    while versions and versions[-1].choice == "ask_again":
        versions.pop()
    prompts: list[EarlierPrompt] = []
    for version, newer in zip(versions, (definition.current, *versions), strict=False):
        renamed = prompts[-1].renamed if prompts else {}
        prompts.append(EarlierPrompt(version, newer, definition.current, columns, renamed))
    return prompts


def name_of_cells(version: PromptVersion, row: Row) -> bytes:
    """The name of the link from a row to what a prompt function made of it."""
    return _name("cells", version, [row.get(column) for column in version.columns])


def names_as_given(version: PromptVersion, row: Row, columns: Sequence[str] | None = None) -> list[bytes]:
    """The names of the links from a chain's row to its prompt. An edit of an earlier step's model keeps them.

    There is one, or two if an answer has two identities. The more exact comes first.

    Args:
        columns: Today's names of the version's columns, if they have others.
    """
    read = _read_as_given(version, row, columns or version.columns)
    places = (0, -1) if any(len(each.identities) > 1 for each in read) else (0,)
    return [_name("as given", version, [each.identities[place] for each in read]) for place in places]


def name_if_wholly_corrected(version: PromptVersion, row: Row) -> bytes | None:
    """One of the `names_as_given` that a corrected row will have if no other field is left to the agent."""
    if not any(each.identity_if_whole for each in row.get(AS_GIVEN, {}).values()):
        return None
    read = _read_as_given(version, row, version.columns)
    return _name("as given", version, [each.identity_if_whole or each.identities[-1] for each in read])


def unparsed_values(row: Row, columns: Sequence[str]) -> bytes | None:
    """A digest of what the agent wrote in the earlier answers that `columns` read, if that is known."""
    values = []
    for answer, given in row.get(AS_GIVEN, {}).items():
        if fields := [column for column in columns if is_within(column, answer)]:
            try:
                written = {answer: from_json(only_json_value(given.text or "", ()))}
            except ValueError, TypeError:
                return None
            values += [cell_in(written, field) for field in fields]
    if not values or None in values:  # The model may have renamed or computed the field.
        return None
    return link_name("unparsed", "", json.dumps(standard_spelling(values), sort_keys=True).encode())


def _read_as_given(version: PromptVersion, row: Row, columns: Sequence[str]) -> list[GivenAnswer]:
    """For each column, the earlier answer that it is in. Any other cell is its own identity."""
    given = row.get(AS_GIVEN, {}).items()
    return [
        next((each for answer, each in given if is_within(column, answer)), None)
        or GivenAnswer((cell_in(row, column) if version.template else row.get(column),))
        for column in columns
    ]


def _name(kind: str, version: PromptVersion, read: list[Any]) -> bytes:
    cells = [as_shown(standard_spelling(cell)) for cell in read]
    cells += (repr(cell.stored) for cell in read if isinstance(cell, Formatted) and cell.is_rounded)
    return link_name(kind, version.id, as_json(cells).encode("utf-8", "surrogatepass"))


class EarlierPrompt:
    """One earlier version, with how its columns differ from today's."""

    def __init__(
        self,
        version: PromptVersion,
        newer: PromptVersion,
        current: PromptVersion,
        columns: list[str],
        renamed_since: Mapping[str, str],
    ) -> None:
        self.version = version
        self._template = Prompt(version.template) if version.template else None
        self._key_of = keyer(version.salt)
        present = [*columns, *current.columns]
        self.lost_columns = version.lost_from([*present, *renamed_since])
        self.renamed = dict(renamed_since)
        """Today's name of each column that this or a newer version knew by another."""
        for old, new in self._successors(newer).items():
            if alike(self._today(new), present):
                self.renamed[old] = self._today(new)
        self.can_be_matched = all(column in self.renamed for column in self.lost_columns)
        self._todays_columns = tuple(map(self._today, version.columns))
        today = version.model_copy(update={"columns": self._todays_columns})
        self.lacked_columns = set(current.columns_not_in(today.columns))
        """Those of today's prompt that it did not read."""
        self.shared_columns = {
            column
            for column in current.columns
            if any(is_within(column, own) or is_within(own, column) for own in today.columns)
        }
        """Those that it read, if only in part."""
        self.has_another_column = bool(today.columns_not_in(current.columns))
        self.was_only_widened = bool(
            version.source
            and version.source == newer.source
            and version.answers_like(newer)
            and newer.columns_not_in(version.columns)
            and not version.lost_from([*newer.columns, *columns])
        )
        """The next version is the same function, which a row had led to read another column."""
        self.ended_with_its_agent = version.generation != newer.generation

    def name(self, row: Row) -> tuple[bytes, bytes] | None:
        """The name that the row had under this prompt, and its key if that can be worked out."""
        row = row | {old: cell_in(row, new) for old, new in self.renamed.items()}
        if self._template is None:
            return (name := name_of_cells(self.version, row)), name
        try:
            text = self._template.render(row)
        except InputError:
            return None
        return self._key_of(self._template.standardise(row, text)), self._key_of(text)

    def has_prompt_for(self, row: Row, keys: set[bytes]) -> bool:
        """Whether the row's `keys` here are those of a prompt. A function that never saw it left none."""
        return self._template is not None or keys != set(self.name(row) or ())

    def names_as_given(self, row: Row) -> list[bytes]:
        return names_as_given(self.version, row, self._todays_columns)

    def unparsed_values(self, row: Row) -> bytes | None:
        return unparsed_values(row, self._todays_columns)

    def _today(self, column: str) -> str:
        return next((self.renamed[old] for old in alike(column, self.renamed)), column)

    def _successors(self, newer: PromptVersion) -> dict[str, str]:
        """What the next version called each lost column, where that is clear."""
        lost, added = self.lost_columns, newer.columns_not_in(self.version.columns)
        if self._template and newer.template and self._template.is_renaming_of(Prompt(newer.template)):
            return {
                old: new for old, new in zip(self.version.columns, newer.columns, strict=True) if old in lost
            }
        return {lost[0]: added[0]} if len(lost) == len(added) == 1 else {}
