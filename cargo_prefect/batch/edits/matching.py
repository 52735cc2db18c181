"""Finding the answers that rows already have under another spelling, prompt or schema.

A row without an answer goes back through the job's versions, newest first, and takes the first answer that
it finds. It may do so only if the user chose `reuse` at every edit on the way that changed its prompt.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from cargo_prefect.batch.answers import Answer, Policy
from cargo_prefect.batch.definition import Definition, PromptVersion
from cargo_prefect.batch.edits.earlier import (
    EarlierPrompt,
    earlier_prompts,
    name_if_wholly_corrected,
    name_of_cells,
    names_as_given,
    unparsed_values,
)
from cargo_prefect.batch.edits.formats import Changes, FormatChanges
from cargo_prefect.batch.edits.history import RowHistory, RowPrompt
from cargo_prefect.batch.intake import Intake, Row
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.links import Link, Links, link_name
from cargo_prefect.batch.journal.row_answers import reuse_name
from cargo_prefect.batch.keys import keyer
from cargo_prefect.batch.options import OnChange
from cargo_prefect.batch.spool import Spool
from cargo_prefect.records import Prompt


@dataclass
class Matches:
    """What one pass over the input found, page by page. Nothing has been stored yet."""

    version: str = ""
    """The id of the prompt that the rows are asked with."""
    links: Spool[list[Link]] = field(default_factory=Spool)
    copies: Spool[dict[bytes, list[Answer]]] = field(default_factory=Spool)
    """By a row's key, the outcomes that its very question has under other keys."""
    reused: Spool[list[tuple[bytes, bytes, set[bytes]]]] = field(default_factory=Spool)
    """A row's standard key, its key, and the keys of the answers that it reuses."""
    ambiguous: set[bytes] = field(default_factory=set)
    """Standard keys that rows share although they were asked apart. No one old answer is right for all."""
    still_open: set[bytes] = field(default_factory=set)
    """The keys of records in flight that rows will take over."""
    waiting: set[bytes] = field(default_factory=set)
    """The keys of those rows."""
    rendering_changed: bool = False
    """Whether the same cells make another prompt, as a function or an earlier step's model was edited."""
    formatted: int = 0
    """Prompts that have an answer only under other number formats, about which the user has not decided."""
    reuses_formats: bool = False
    """Whether some take such an answer now."""
    unanswered: int = 0
    """Rows with no answer to any prompt."""
    unanswered_places: Spool[list[int]] = field(default_factory=Spool)
    at_stake: set[bytes] = field(default_factory=set)
    """Prompts whose row has an answer only to an earlier one, about which the user has not decided."""
    versions_at_stake: set[PromptVersion] = field(default_factory=set)

    def reuse_links(self) -> Iterator[list[Link]]:
        for page in self.reused:
            yield [
                (reuse_name(self.version, key), source)
                for name, key, sources in page
                for source in ([key] if name in self.ambiguous else sources)
            ]


@dataclass
class _Page:
    keys: list[bytes]
    names: list[bytes]
    """The keys of the prompts in standard spelling."""
    rows: list[Row]
    same: list[set[bytes]]
    """For each row, the keys that its very question may be filed under."""
    stored: dict[bytes, Answer] = field(default_factory=dict)
    new_links: set[Link] = field(default_factory=set)
    reused: dict[int, set[bytes]] = field(default_factory=dict)
    undecided: list[tuple[int, PromptVersion]] = field(default_factory=list)
    was_paid: defaultdict[int, dict[str, bool]] = field(default_factory=lambda: defaultdict(dict))
    """For each row, whether it has an answer under each version that is known to have a prompt for it."""


def match(
    job: Job, policy: Policy, definition: Definition, prompt: Prompt, intake: Intake, choice: OnChange
) -> Matches:
    """Match an input with a job's answers. `choice` decides about number formats that have changed."""
    formats = FormatChanges(job, policy, definition, prompt, intake)
    matcher = partial(_Matcher, job, policy, definition, prompt, intake, formats)
    matches = matcher(Changes()).match()
    changes = formats.find(matches.unanswered_places)
    if choice == "stop":
        matches.formatted = len(changes.replaced)
        return matches
    if choice == "reuse" and changes.reusable:
        matches = matcher(changes).match()
        matches.reuses_formats = True
    matches.links.append(changes.links(reused=choice == "reuse"))
    return matches


class _Matcher:
    """Matches an input with a job's answers, as its definition says."""

    def __init__(
        self,
        job: Job,
        policy: Policy,
        definition: Definition,
        prompt: Prompt,
        intake: Intake,
        formats: FormatChanges,
        reused_formats: Changes,
    ) -> None:
        self._formats, self._reused_formats = formats, reused_formats
        self._job, self._links, self._policy = job, Links(job), policy
        self._prompt, self._intake, self._current = prompt, intake, definition.current
        self._earlier, self._reuses = earlier_prompts(definition, intake.columns), definition.reuses
        alike = (version.salt for version in definition.earlier if version.answers_like(self._current))
        self._other_salts = set(alike) - {self._current.salt}
        self._open: set[bytes] = set()
        self._first_asked_as: dict[bytes, bytes] = {}
        self._first_reused: dict[bytes, tuple[bytes, ...]] = {}
        self._first_was_paid: dict[tuple[bytes, str], bool] = {}
        self._asked_apart: set[bytes] = set()
        self._answered_as: set[bytes] = set()
        self._matches = Matches(self._current.id)

    def match(self) -> Matches:
        intake = self._intake
        intake.use_salt(self._current.salt)
        is_plain = not (
            self._prompt.function or intake.has_earlier_answers or self._earlier or self._other_salts
        )
        if not is_plain or intake.has_other_spellings or intake.has_sheet_cells or self._links.exist():
            self._open = self._job.open_keys()
            for keys, texts, rows in intake.pages():
                page = self._find_same(keys, texts, rows)
                self._find_earlier(page)
                self._find_conflicting_reuse(page)
                self._keep_what_was_reused(page)
                self._record(page)
        return self._matches

    def _find_same(self, keys: list[bytes], shown: list[str], as_read: list[Row]) -> _Page:
        rows, texts = self._formats.plain(as_read), list(shown)
        respelt = [] if rows is as_read else [at for at, row in enumerate(rows) if row is not as_read[at]]
        for at in respelt:
            texts[at] = self._prompt.try_render(rows[at]) or shown[at]
        standard, key_of = (
            list(map(self._prompt.standardise, rows, texts, strict=True)),
            keyer(self._current.salt),
        )
        names = keys if standard == shown else list(map(key_of, standard))
        linked = self._links.follow(names)
        same = [{key, name, *linked[name]} for key, name in zip(keys, names, strict=True)]
        for at in respelt:
            same[at].add(key_of(texts[at]))
        page = _Page(keys, names, rows, same)
        page.new_links = {
            (name, key) for name, key in zip(names, keys, strict=True) if key not in {name, *linked[name]}
        }
        self._load(page, same)
        for other_key_of in map(keyer, self._other_salts):
            places = [at for at in range(len(keys)) if not self._is_paid(same[at], page)]
            starts = {at: {other_key_of(standard[at]), other_key_of(texts[at])} for at in places}
            for at, found in self._links.spread(starts, 1).items():
                same[at] |= found
            self._load(page, (same[at] for at in places))
        self._add_kept(page, dict(enumerate(names)), dict(enumerate(same)))
        page.new_links.update(self._formats.links_from_stored(rows, names))
        pairs = list(self._links_from_cells(rows, names))
        made = self._links.follow(name for name, _ in pairs) if pairs else {}
        new = {(name, key) for name, key in pairs if key not in made[name]}
        self._matches.rendering_changed |= any(made[name] for name, _ in new)
        page.new_links |= new
        if self._intake.has_earlier_answers:
            page.new_links.update(self._links_for_later_models(rows, names))
        return page

    def _links_from_cells(self, rows: list[Row], names: list[bytes]) -> Iterator[Link]:
        """Links to the prompts that could not be worked out again from the rows after an edit."""
        if self._prompt.function:
            yield from zip((name_of_cells(self._current, row) for row in rows), names, strict=True)
            yield from self._formats.stored_prompts(rows)
        if self._intake.has_earlier_answers:
            for row, name in zip(rows, names, strict=True):
                yield from ((given, name) for given in names_as_given(self._current, row))

    def _links_for_later_models(self, rows: list[Row], names: list[bytes]) -> Iterator[Link]:
        """Links that are read only after an earlier step's model, or this step's prompt, is edited."""
        version = self._current
        for row, name in zip(rows, names, strict=True):
            if if_whole := name_if_wholly_corrected(version, row):
                yield if_whole, name
            if values := unparsed_values(row, version.columns):
                yield _made_from(name if version.template else name_of_cells(version, row)), values

    def _add_kept(self, page: _Page, names: dict[int, bytes], found: Mapping[int, set[bytes]]) -> None:
        """To keys that have no answer, add those whose answers were kept when a number format changed."""
        if self._formats.applies:
            unpaid = {at: name for at, name in names.items() if not self._is_paid(found[at], page)}
            for at, keys in self._formats.kept(unpaid, self._reused_formats).items():
                found[at].update(keys)
            self._load(page, (found[at] for at in unpaid))

    def _find_earlier(self, page: _Page) -> None:
        """Take the rows that lack a usable answer back through the job's versions."""
        histories = {
            at: RowHistory([RowPrompt(self._current.id, keys, "reuse")])
            for at, keys in enumerate(page.same if self._earlier else ())
            if not any(not self._policy.is_expired(each) for each in self._valid(keys, page))
        }
        for earlier in self._earlier:
            if not histories:
                break
            named, found = self._find_rows(earlier, page, histories)
            for at, history in histories.items():
                history.go_back(earlier, found.get(at, set()))
            names = {at: name for at, name in named.items() if histories[at].choice != "ask_again"}
            paid = {
                at: {key for key in found[at] - page.same[at] if self._is_paid({key}, page)} for at in names
            }
            if earlier.lacked_columns:
                self._keep_for_first_takers(page, names, paid, histories)
            reusing = {at: name for at, name in names.items() if histories[at].choice == "reuse"}
            if earlier.has_another_column:
                self._find_ambiguous(earlier, page, reusing, paid)
            for at in reusing:
                if paid[at] or earlier.has_prompt_for(page.rows[at], found[at]):
                    page.was_paid[at][earlier.version.id] = bool(paid[at])
            for at, keys in paid.items():
                if keys and at in reusing:
                    page.reused.setdefault(at, set()).update(keys)
                elif any(key in self._open or not self._policy.is_expired(page.stored[key]) for key in keys):
                    page.undecided.append((at, earlier.version))
            histories = {
                at: history
                for at, history in histories.items()
                if history.first_choice != "ask_again" and not any(self._valid(page.reused.get(at, ()), page))
            }
        self._find_reused_before(page, {at: histories[at] for at in histories.keys() - page.reused})

    def _find_reused_before(self, page: _Page, histories: dict[int, RowHistory]) -> None:
        """Give rows that found no answer the one that they reused under an earlier version.

        The version that paid may not know a row that came later, or that an earlier step answered anew.
        """
        for earlier in (each for each in self._earlier if not each.lacked_columns):
            version = earlier.version
            steps = {at: step for at, each in histories.items() if (step := each.under(version.id))}
            names = {at: {reuse_name(version.id, key) for key in step.keys} for at, step in steps.items()}
            linked = self._links.spread(names, 1)
            self._load(page, linked.values())
            for at, step in steps.items():
                if step.choice == "ask_again" or at in page.reused or not linked[at].isdisjoint(step.keys):
                    continue
                if keys := {key for key in linked[at] if self._is_paid({key}, page)}:
                    if step.choice == "reuse":
                        page.reused[at] = keys
                    else:
                        page.undecided.append((at, version))

    def _find_rows(
        self, earlier: EarlierPrompt, page: _Page, histories: dict[int, RowHistory]
    ) -> tuple[dict[int, bytes], dict[int, set[bytes]]]:
        """Each row's name under an earlier prompt, and its keys there."""
        # A function's row leads to a standard key, which leads on as a template's does.
        steps = 1 if earlier.version.template else 2
        pairs = {
            at: pair for at in histories if earlier.can_be_matched and (pair := earlier.name(page.rows[at]))
        }
        names = {at: name for at, (name, _) in pairs.items()}
        found = self._links.spread({at: set(pair) for at, pair in pairs.items()}, steps)
        if self._intake.has_earlier_answers:
            # An earlier step's model may have shown the same answer in another way then.
            noted = self._asked_as_given(earlier, page, pairs)
            for at in self._only_look_alike(earlier, page, {at: names[at] for at in names.keys() - noted}):
                names[at], found[at] = earlier.names_as_given(page.rows[at])[0], set()
            names |= {at: min(its_names) for at, its_names in noted.items()}
            found |= self._links.spread(noted, steps)
        self._load(page, found.values())
        self._add_kept(page, names, found)
        if earlier.has_another_column:
            # That column may have changed or left the input, since a past run noted the row's name.
            # A version that lacked a column which this and today's both read did not tell those rows apart.
            shared = earlier.shared_columns
            too_vague = {each.version.id for each in self._earlier if each.lacked_columns & shared}
            notes = {
                at: {_asked_as(earlier, version, key) for version, key in history.keys_but(too_vague)}
                for at, history in histories.items()
                if not self._is_paid(found.get(at, set()), page)
            }
            noted = {at: led_to - notes[at] for at, led_to in self._links.spread(notes, 1).items()}
            noted = {at: its_names for at, its_names in noted.items() if len(its_names) == 1}
            names |= {at: min(its_names) for at, its_names in noted.items()}
            found |= self._links.spread(noted, steps)
            self._load(page, found.values())
        return names, found

    def _asked_as_given(
        self, earlier: EarlierPrompt, page: _Page, places: Iterable[int]
    ) -> dict[int, set[bytes]]:
        """The standard keys under `earlier` of those rows that it saw with the same earlier answers."""
        given = {at: earlier.names_as_given(page.rows[at]) for at in places}
        linked = self._links.follow(chain.from_iterable(given.values()))
        asked = {at: next(filter(None, map(linked.get, names)), None) for at, names in given.items()}
        return {at: keys for at, keys in asked.items() if keys}

    def _only_look_alike(self, earlier: EarlierPrompt, page: _Page, names: dict[int, bytes]) -> Iterator[int]:
        """The rows whose earlier answers show as others did then, although the agent wrote other values.

        With the same model, such values mean the same.
        """
        if earlier.version.upstream == self._current.upstream:
            return
        marks = {at: _made_from(name) for at, name in names.items()}
        known = self._links.follow(marks.values())
        for at, mark in marks.items():
            if known[mark] and earlier.unparsed_values(page.rows[at]) not in {None, *known[mark]}:
                yield at

    def _keep_for_first_takers(
        self,
        page: _Page,
        names: dict[int, bytes],
        paid: dict[int, set[bytes]],
        histories: dict[int, RowHistory],
    ) -> None:
        """Let an answer that never saw one of today's columns pass only to the rows that first took it.

        A later row that differs only in that column is another record.
        """
        marks = {at: link_name("taken", "", name) for at, name in names.items() if paid[at]}
        takers = self._links.follow(marks.values())
        for at, mark in marks.items():
            if takers[mark] and all(takers[mark].isdisjoint(keys) for _, keys, _ in histories[at].steps):
                paid[at] = set()
            elif histories[at].choice == "reuse":
                page.new_links.add((mark, page.names[at]))

    def _find_ambiguous(
        self, earlier: EarlierPrompt, page: _Page, names: dict[int, bytes], paid: dict[int, set[bytes]]
    ) -> None:
        """Find rows that share today's prompt and not the earlier one.

        Once an answer is reused, only a row with another answer of its own counts. Any other may be the
        same row, with a change in a column that no longer matters.
        """
        notes = {at: _asked_as(earlier, self._current.id, page.names[at]) for at in names}
        taken = {at: reuse_name(self._current.id, page.keys[at]) for at in names}
        noted = self._links.follow([*notes.values(), *taken.values()])
        self._load(page, (noted[name] for name in taken.values()))
        for at, note in notes.items():
            if self._first_asked_as.setdefault(note, names[at]) != names[at] and not noted[note]:
                self._asked_apart.add(note)
            if paid[at]:
                self._answered_as.add(note)
                page.new_links.add((note, names[at]))
            is_another = paid[at] and _answers_of(paid[at], page).isdisjoint(
                _answers_of(noted[taken[at]], page)
            )
            has_a_second_answer = is_another and noted[note] - {names[at]}
            if has_a_second_answer or (note in self._asked_apart and note in self._answered_as):
                self._matches.ambiguous.add(page.names[at])
                page.reused.setdefault(at, set())
                # With two names, the note leads no later version to one row's answer.
                page.new_links |= {(note, names[at]), (note, self._first_asked_as[note])}

    def _find_conflicting_reuse(self, page: _Page) -> None:
        """Find rows that share today's prompt, but would not all reuse the same answer.

        A function, or an earlier step's model, may show less of the same columns than it did. Each row is
        compared only once, since it may find a nearer answer later.
        """
        if not (self._reuses and (self._prompt.function or self._intake.has_earlier_answers)):
            return
        version = self._current
        marks = {
            at: link_name("compared", "", names_as_given(version, row)[0])
            for at, row in enumerate(page.rows)
            if at in page.reused or not self._is_paid(page.same[at], page)
        }
        compared = self._links.follow(marks.values())
        taken = {at: reuse_name(version.id, page.keys[at]) for at in marks if not compared[marks[at]]}
        linked = self._links.follow(taken.values())
        self._load(page, linked.values())
        for at in taken:
            name, keys = page.names[at], page.reused.get(at, set())
            if keys:
                page.new_links.add((marks[at], name))
            if already := linked[taken[at]]:  # A later row shares that answer, unless it has another.
                differs = bool(keys) and _answers_of(keys, page).isdisjoint(_answers_of(already, page))
            else:
                differs = bool(keys) and keys.isdisjoint(self._first_reused.setdefault(name, tuple(keys)))
                for earlier, is_paid in page.was_paid[at].items():
                    differs |= self._first_was_paid.setdefault((name, earlier), is_paid) != is_paid
            if differs:
                self._matches.ambiguous.add(name)

    def _keep_what_was_reused(self, page: _Page) -> None:
        """Leave a row with the answer that it reused before, though it may find a nearer one by now."""
        names = {at: reuse_name(self._current.id, page.keys[at]) for at in page.reused}
        linked = self._links.follow(names.values())
        self._load(page, linked.values())
        page.reused |= {
            at: linked[name] for at, name in names.items() if any(self._valid(linked[name], page))
        }

    def _record(self, page: _Page) -> None:
        matches, copies, unanswered = self._matches, {}, set()
        for at, own in enumerate(page.keys):
            every = page.same[at].union(page.reused.get(at, ()))
            if not self._is_paid(every, page):
                unanswered.add(at)
            if len(every) == 1:
                continue
            if found := [page.stored[key] for key in page.same[at] - {own} if key in page.stored]:
                copies[own] = found
            if own not in self._open and (in_flight := every & self._open):
                matches.still_open |= in_flight
                matches.waiting.add(own)
        matches.unanswered += len(unanswered)
        matches.unanswered_places.append(list(unanswered))
        for at, version in page.undecided:
            if at in unanswered:
                matches.at_stake.add(page.names[at])
                matches.versions_at_stake.add(version)
        matches.links.append(list(page.new_links))
        matches.copies.append(copies)
        matches.reused.append([(page.names[at], page.keys[at], keys) for at, keys in page.reused.items()])

    def _load(self, page: _Page, keys: Iterable[set[bytes]]) -> None:
        page.stored |= self._job.answers(list(set().union(*keys) - page.stored.keys()))

    def _valid(self, keys: Iterable[bytes], page: _Page) -> Iterator[Answer]:
        return filter(self._policy.is_valid, _outcomes(keys, page))

    def _is_paid(self, keys: set[bytes], page: _Page) -> bool:
        """Whether a key has an answer, or may have one. A failure is not worth keeping through an edit."""
        has_answer = any(each.status in ("answered", "unknown") for each in _outcomes(keys, page))
        return has_answer or not keys.isdisjoint(self._open)


def _outcomes(keys: Iterable[bytes], page: _Page) -> Iterator[Answer]:
    return (outcome for key in keys if key in page.stored for outcome in page.stored[key].history())


def _answers_of(keys: set[bytes], page: _Page) -> set[object]:
    """Tells some keys' answers from others, although one answer may be copied under several keys."""
    return {*keys, *((each.chat, each.text) for each in _outcomes(keys, page) if each.status == "answered")}


def _asked_as(earlier: EarlierPrompt, version: str, key: bytes) -> bytes:
    """The name of the link from a row's standard key under `version` to its name under `earlier`."""
    return link_name(f"asked as {earlier.version.id}", version, key)


def _made_from(name: bytes) -> bytes:
    """The name of the link from a row's name to its `unparsed_values`, under any version."""
    return link_name("made from", "", name)
