"""Finding the answers that rows got under number formats which said something else, such as `15%` for `0.15`.

Such a row is linked, by its numbers as stored, to the name that it was asked under. So any later format
finds it, and so does none. A format that only respells a number, as `1,200` does, is not dealt with here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import NamedTuple

from cargo_prefect.batch.answers import Policy
from cargo_prefect.batch.definition import Definition
from cargo_prefect.batch.edits.earlier import earlier_prompts, name_of_cells
from cargo_prefect.batch.intake import Intake, Row
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.links import Link, Links, link_name
from cargo_prefect.batch.journal.row_answers import reuse_name
from cargo_prefect.batch.keys import keyer
from cargo_prefect.batch.spool import Spool
from cargo_prefect.records import Prompt
from cargo_prefect.records.names import alike
from cargo_prefect.records.sheet_cells import as_exported, as_stored, without_links, without_respelling

_HAS_FORMATS = link_name("has formats", "", b"")
"""Leads to itself in a job that has links from stored numbers. Other jobs are spared the search."""


class _Version(NamedTuple):
    id: str
    name: Callable[[Row], tuple[bytes, bytes] | None]
    """Gives a row's name under this version of the prompt, and its key as it is spelt."""


class _Reformatted(NamedTuple):
    """A row that has no answer under its name, and has some under other formats."""

    name: bytes
    shown: set[bytes]
    """That name, and the one that it has with all its formats. Other rows may share either."""
    stored: frozenset[bytes]
    """The names of its numbers without their formats."""
    sources: dict[bytes, set[bytes]]
    """The other names that it may have been answered under, each with the keys of those answers."""


@dataclass
class Changes:
    """The prompts that have an answer only under other formats, by name."""

    replaced: dict[bytes, set[bytes]] = field(default_factory=dict)
    """The names that each had before."""
    reusable: dict[bytes, set[bytes]] = field(default_factory=dict)
    """The keys of its old answer, if one answer is that of all its rows."""

    def links(self, *, reused: bool) -> list[Link]:
        """What records the user's choice."""
        links = [(_replaces(name), old) for name, names in self.replaced.items() for old in names]
        if reused:
            links += [(_keeps(name), key) for name, keys in self.reusable.items() for key in keys]
        return links


class FormatChanges:
    """Links an input's formatted rows to their stored numbers, and finds those whose formats have changed."""

    def __init__(
        self, job: Job, policy: Policy, definition: Definition, prompt: Prompt, intake: Intake
    ) -> None:
        self._job, self._links, self._policy = job, Links(job), policy
        self._prompt, self._intake, self._current = prompt, intake, definition.current
        self._key_of = keyer(self._current.salt)
        earlier = earlier_prompts(definition, intake.columns)
        counting = takewhile(lambda each: each.version.choice != "ask_again", earlier)
        self._versions = [
            _Version(self._current.id, self._name_today),
            *(_Version(each.version.id, each.name) for each in counting if each.can_be_matched),
        ]
        self._has_other_columns = any(each.lacked_columns or not each.can_be_matched for each in earlier)
        used_earlier = ([*each.version.columns, *each.renamed.values()] for each in earlier)
        used = chain(prompt.columns, self._current.columns, *used_earlier)
        self._columns = {column for name in set(used) for column in alike(name, intake.columns)}
        self.applies = intake.has_sheet_cells or bool(self._links.follow([_HAS_FORMATS]))
        """Whether the input, or any earlier one of the job, has formats or links."""
        self._open: set[bytes] = set()

    def plain(self, rows: list[Row]) -> list[Row]:
        """The rows without the formats that only respell a number. A row that has none is not copied."""
        if not self._intake.has_sheet_cells:
            return rows
        return [without_respelling(row, self._columns) for row in rows]

    def links_from_stored(self, rows: list[Row], names: list[bytes]) -> Iterator[Link]:
        """The links by which `plain` rows, which have these names today, are found under another format."""
        for row, name in zip(rows, names, strict=True) if self._intake.has_sheet_cells else ():
            for form in self._stored_forms(row):
                if form is not row and (pair := self._name_today(form)) and pair[0] != name:
                    yield _HAS_FORMATS, _HAS_FORMATS
                    yield _shown_as(pair[0]), name
                    # Once a function is edited, only their cells can name its rows.
                    if self._prompt.function and len(form) == len(row):
                        yield _shown_as(name_of_cells(self._current, form)), name_of_cells(self._current, row)

    def stored_prompts(self, rows: list[Row]) -> Iterator[Link]:
        """What a function makes of `plain` rows without their formats, so that these cannot hide its edit."""
        for row in rows if self._intake.has_sheet_cells else ():
            for form in self._stored_forms(row):
                if form is not row and len(form) == len(row) and (pair := self._name_today(form)):
                    yield name_of_cells(self._current, form), pair[0]

    def kept(self, names: Mapping[int, bytes], unstored: Changes) -> dict[int, set[bytes]]:
        """For rows with these names, the keys of the answers that the user kept at a change of format."""
        linked = self._links.follow(map(_keeps, names.values()))
        return {at: unstored.reusable.get(name) or linked[_keeps(name)] for at, name in names.items()}

    def find(self, unanswered: Spool[list[int]]) -> Changes:
        """Find the rows that have an answer under other formats. `unanswered` has their places, by page."""
        changes = Changes()
        if not (self.applies and self._job.has_answers() and any(unanswered)):
            return changes
        self._open = self._job.open_keys()
        found: defaultdict[_Version, list[_Reformatted]] = defaultdict(list)
        for places, page in zip(unanswered, self._intake.rows, strict=True):
            rows = [page[at] for at in places]
            for version in self._versions:
                reformatted, rows = self._look_under(version, rows)
                found[version] += reformatted
        for version, reformatted in found.items():
            if reformatted:
                self._add_changes(changes, version, reformatted)
        return changes

    def _look_under(self, version: _Version, rows: list[Row]) -> tuple[list[_Reformatted], list[Row]]:
        """The rows that were reformatted since they were answered under a version, and those it never saw."""
        own = {at: pair for at, row in enumerate(self.plain(rows)) if (pair := version.name(row))}
        stored = {at: self._stored_names(version, rows[at]) for at in own}
        shown = self._links.follow(_shown_as(name) for names in stored.values() for name in names)
        others = {
            at: set(names).union(*(shown[_shown_as(name)] for name in names)) - {own[at][0]}
            for at, names in stored.items()
        }
        starts = {name: {name} for names in others.values() for name in names}
        for name, key in chain(own.values(), *(names.items() for names in stored.values())):
            starts.setdefault(name, {name}).add(key)
        # A function's cells lead to a standard key, and that to a key as spelt.
        found = self._links.spread(starts, 2)
        paid = answered = self._paid(found)
        if self._has_other_columns:  # Rows can then reach the answers that they reuse only by their links.
            reusing = {name: {reuse_name(version.id, key) for key in keys} for name, keys in found.items()}
            paid = self._paid(
                {name: found[name] | keys for name, keys in self._links.spread(reusing, 1).items()}
            )
        # A choice is recorded by the prompt's standard key, to which a function's cells lead.
        aliases = self._links.spread({name: {name} for name in paid}, 1)
        replaced = self._links.follow(map(_replaces, chain.from_iterable(aliases.values())))
        reformatted, met = [], set()
        for at, (name, _) in own.items():
            if name in answered:
                met.add(at)
            elif name not in paid and (names := others[at] & paid.keys()):
                met.add(at)
                older = {
                    old for each in names for alias in aliases[each] for old in replaced[_replaces(alias)]
                }
                newest = {each for each in names if older.isdisjoint(aliases[each])} or names
                sources = {each: paid[each] for each in newest}
                looks = self._shown_names(version, rows[at])
                reformatted.append(_Reformatted(name, looks, frozenset(stored[at]), sources))
        return reformatted, [row for at, row in enumerate(rows) if at not in met]

    def _paid(self, found: dict[bytes, set[bytes]]) -> dict[bytes, set[bytes]]:
        """The names whose keys lead to an answer that is worth keeping, each with the keys that have one."""
        answered = self._open | {
            key
            for key, answer in self._job.answers(list(set().union(*found.values()))).items()
            if any(
                each.status in ("answered", "unknown") and not self._policy.is_expired(each)
                for each in answer.history()
            )
        }
        return {name: paid for name, keys in found.items() if (paid := keys & answered)}

    def _add_changes(self, changes: Changes, version: _Version, reformatted: list[_Reformatted]) -> None:
        """Compare reformatted rows with all of today's, which may own their answers or share a prompt."""
        wanted = {name for row in reformatted for name in (*row.shown, *row.sources)}
        today = self._numbers_of(version, chain.from_iterable(self._intake.rows), wanted)
        skipped = self._numbers_of(
            version, (row for page in self._intake.skipped for _, row, _ in page), wanted
        )
        sources: defaultdict[bytes, dict[bytes, set[bytes]]] = defaultdict(dict)
        numbers: defaultdict[bytes, set[frozenset[bytes]]] = defaultdict(set)
        sharing: defaultdict[bytes, set[frozenset[bytes]]] = defaultdict(set)
        for name, shown, stored, candidates in reformatted:
            sharing[name].update(*(today[each] for each in shown))
            for source, keys in candidates.items():
                # A row that is still there owns its answer, and `€5` beside it is a new row. Only one that
                # shared a prompt with other numbers, as rounded ones do, may have had this answer too.
                owners = today[source] if source in stored else today[source] | skipped[source]
                if not any(source in stored or stored & others for others in owners):
                    sources[name][source] = keys
                    numbers[name].add(stored)
        for name, found in sources.items():
            changes.replaced[name] = set(found)
            if len(found) == 1 and numbers[name] == sharing[name]:
                (changes.reusable[name],) = found.values()

    def _numbers_of(
        self, version: _Version, rows: Iterable[Row], names: set[bytes]
    ) -> defaultdict[bytes, set[frozenset[bytes]]]:
        """For each of some names, the stored names of those rows that are shown so."""
        found: defaultdict[bytes, set[frozenset[bytes]]] = defaultdict(set)
        for row in rows:
            for name in self._shown_names(version, row) & names:
                found[name].add(frozenset(self._stored_names(version, row)))
        return found

    def _shown_names(self, version: _Version, row: Row) -> set[bytes]:
        """A row's names with and without the formats that only respell a number."""
        (plain,) = self.plain([row])
        return {pair[0] for pair in map(version.name, [row] if plain is row else [row, plain]) if pair}

    def _stored_names(self, version: _Version, row: Row) -> dict[bytes, bytes]:
        """The names of a row's numbers without their formats, each with its key as it is spelt."""
        return dict(filter(None, map(version.name, self._stored_forms(row))))

    def _stored_forms(self, row: Row) -> list[Row]:
        """The row as release 0.1.0 read it, and as an output holds it. A plain row is its own only form."""
        stored, exported = as_stored(row, self._columns), as_exported(row, self._columns)
        forms = [stored] if stored == exported else [stored, exported]
        if self._prompt.function and len(unlinked := without_links(stored)) < len(stored):
            forms.append(unlinked)
        return forms

    def _name_today(self, row: Row) -> tuple[bytes, bytes] | None:
        text = self._prompt.try_render(row)
        return (self._key_of(self._prompt.standardise(row, text)), self._key_of(text)) if text else None


def _shown_as(stored: bytes) -> bytes:
    return link_name("shown as", "", stored)


def _replaces(name: bytes) -> bytes:
    return link_name("replaces format", "", name)


def _keeps(name: bytes) -> bytes:
    return link_name("keeps through format", "", name)
