"""What a run does about a changed agent, prompt or schema: stop, reuse the old answers, or ask again."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain, takewhile

from cargo_prefect.api.agents import Agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import AgentChangedError, InputError, PermissionDeniedError, PromptChangedError
from cargo_prefect.api.releases import Release
from cargo_prefect.batch.answers import Policy
from cargo_prefect.batch.definition import Definition, PromptVersion, salt_for, settings_digests, shape_of
from cargo_prefect.batch.edits.earlier import earlier_prompts
from cargo_prefect.batch.edits.matching import Matches, match
from cargo_prefect.batch.edits.revision import Asking, generation_for, generation_to_reuse
from cargo_prefect.batch.edits.upgrade import OldAnswers
from cargo_prefect.batch.intake import Intake
from cargo_prefect.batch.journal.async_journal import AsyncJournal
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.links import Links
from cargo_prefect.batch.layout import Step
from cargo_prefect.batch.names import Names
from cargo_prefect.batch.options import BatchRequest, OnChange
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.scratch_agent import VARIANT_MARK
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.records import Prompt
from cargo_prefect.records.names import is_within

_CHOICES = "Set {option} to 'reuse' to keep the old answers, or to 'ask_again' to pay for new ones."


@dataclass
class Review:
    """How a run differs from its job, and the answers that its rows already have."""

    stored: Definition | None
    definition: Definition
    matches: Matches

    @property
    def is_edit(self) -> bool:
        """Whether the run asks in a new way, while answers to the last way still count."""
        last = self.stored and self.stored.current.id
        return any(
            version.id == last and version.choice != "ask_again" for version in self.definition.earlier
        )


@dataclass
class Edits:
    """Compares one run with its job's definition. Only `accept` changes the job."""

    client: CargoClient
    journal: AsyncJournal
    job: Job
    request: BatchRequest
    agent: Agent
    digests: tuple[str, str]
    """Of the settings that answer, as `settings_digests` gives them."""
    prompt: Prompt
    schema: OutputSchema | None
    policy: Policy
    notice: Callable[[str], None]
    is_sample: bool
    is_cut_short: bool = False
    """Whether `limit` hides some of the input, here or in an earlier step."""

    @property
    def is_trial(self) -> bool:
        return self.is_sample or self.is_cut_short

    @property
    def _earlier_steps(self) -> list[Step]:
        records = self.request.records
        return records.stored_rows().layout.steps if isinstance(records, BatchResult) else []

    def __post_init__(self) -> None:
        self._links = Links(self.job)
        self._reuse_note = Names(self.request.job).reused

    async def likely_salt(self) -> str:
        """The salt that this run's keys have unless it is an edit. Raises if a changed agent stops it."""
        stored = await self.journal.do(self._links.definition)
        generation, _ = await self._generation(stored)
        return stored.current.salt if stored else salt_for(generation, self.schema)

    async def review(self, intake: Intake) -> Review:
        """Match the input with the job's answers, and give its rows their keys. An edit may raise."""
        stored = await self.journal.do(self._links.definition)
        asking = self._asking(intake, *await self._generation(stored))
        before = await self._verify(stored or await self._first_definition(asking), asking, intake)
        definition = asking.revise(before)
        matches = await self._match(definition, intake)
        if renders_anew := matches.rendering_changed:
            definition = asking.revise(before, rendering_changed=True)
            matches = await self._match(definition, intake)
        tried = {version.id for version in before.earlier if version.was_only_tried}
        await self._refuse_to_pay_again(definition, matches, intake, tried)
        if matches.reuses_formats and self.is_cut_short:
            raise PromptChangedError(
                f"Job {self.request.job!r} was asked with other number formats, and only its whole input "
                "shows whose those answers are. Nothing was spent. Run it once without `limit`."
            )
        undecided = await self._undecided_agents(definition, intake)
        undecided |= {each.id for each in definition.earlier if each.id in tried and each.choice == "stop"}
        definition = definition.changing(undecided, choice="ask_again")  # They stay as their trial left them.
        if not stored:
            await self._refuse_if_reuse_is_unrecorded()
        else:
            await self._refuse_if_last_run_is_unrecorded(
                stored, definition, renders_anew and matches.unanswered > 0
            )
        is_reusing = asking.reuses_agent or self.request.on_prompt_change == "reuse"
        if is_reusing and stored and stored.current.shape != definition.current.shape:
            # Any that are invalid from now on are taken to have been made so by this.
            definition = definition.model_copy(update={"unjudged_before": None})
        if not self.is_trial:
            decided = {version.id for version in definition.earlier} - undecided
            definition = definition.changing(decided, was_matched=True)
        reuses = definition.earlier and definition.earlier[0].choice == "reuse"
        if self.request.on_prompt_change == "ask_again" and reuses:
            self.notice(
                "The prompt is as it was, so answers that were reused stay. `max_age` asks them again."
            )
        return Review(stored, definition, matches)

    async def accept(self, review: Review) -> bool:
        """Store what a review found. False if another run has changed the job since."""
        definition = review.definition
        if definition != review.stored:
            revision = max(definition.revision + 1, int(self.client.now() * 1000))
            definition = definition.model_copy(update={"revision": revision})
        if definition.reuses and not (review.stored and review.stored.reuses):
            await self.client.create_chat(self._reuse_note, agent_uuid=self.agent.uuid, repeatable=True)

        def store() -> bool:
            if not self._links.save_definition(definition, review.stored, self.agent.name):
                return False
            for copies in filter(None, review.matches.copies):
                self.job.add_answers(copies)
            for pairs in chain(review.matches.links, review.matches.reuse_links()):
                self._links.add(pairs)
            # A trial records a template for all rows, but not a function or a choice to ask again.
            if not self.is_trial or (self.prompt.template and self.request.on_prompt_change != "ask_again"):
                self._links.clear_unrecorded_ways()
            return True

        return await self.journal.do(store)

    async def _match(self, definition: Definition, intake: Intake, choice: OnChange | None = None) -> Matches:
        choice = choice or self.request.on_prompt_change
        return await self.journal.do(match, self.job, self.policy, definition, self.prompt, intake, choice)

    async def _generation(self, stored: Definition | None) -> tuple[str, bool]:
        """The generation of this run's answers, and whether it keeps those of changed settings."""
        settings = self.digests[0]
        old, generation = (
            (stored.settings, stored.current.generation)
            if stored
            else await self.journal.do(self._links.last_settings)
        )
        if not (old and generation):
            return settings, False
        if old.startswith(VARIANT_MARK) != settings.startswith(VARIANT_MARK):
            kind = "an evaluation" if old.startswith(VARIANT_MARK) else "a bulk run"
            raise InputError(f"Job {self.request.job!r} is that of {kind}. Give this one a name of its own.")
        reuses_after_trial = (
            stored and stored.ended_by_agent_trials and self.request.on_agent_change == "reuse"
        )
        if (old in self.digests and not reuses_after_trial) or (
            not stored and await self._was_only_closed(old)
        ):
            return generation, False
        choice = self.request.on_agent_change if await self.journal.do(self.job.has_answers) else "ask_again"
        if choice == "stop":
            raise self._agent_changed()
        if choice == "reuse":
            return generation_to_reuse(stored, settings) if stored else generation, True
        return generation_for(stored, settings) if stored else settings, False

    def _agent_changed(self) -> AgentChangedError:
        return AgentChangedError(
            f"Agent {self.agent.name!r} has other settings than those that answered job "
            f"{self.request.job!r}. No row was sent. " + _CHOICES.format(option="on_agent_change")
        )

    async def _undecided_agents(self, definition: Definition, intake: Intake) -> set[str]:
        """The versions that only trials of other settings ended. Stops before paying for their rows."""
        tried = definition.ended_by_agent_trials
        if not (
            tried and self.request.on_agent_change == "stop" and await self.journal.do(self.job.has_answers)
        ):
            return set()
        reopened = definition.changing(tried, choice="stop")
        try:
            await self._refuse_to_pay_again(
                reopened, await self._match(reopened, intake, "stop"), intake, tried
            )
        except PromptChangedError:
            raise self._agent_changed() from None
        return tried

    async def _release_with(self, old_digest: str) -> Release | None:
        """A release of the agent whose settings have this digest, in either format."""
        with contextlib.suppress(PermissionDeniedError):
            releases = await self.client.list_releases(self.agent)
            return next((each for each in releases if old_digest in settings_digests(each)), None)
        return None

    async def _was_only_closed(self, old: str) -> bool:
        """Whether settings of format 1 differ from today's only in the form of the agent's schema."""
        release = await self._release_with(old) if self.agent.live_release().output else None
        return release is not None and settings_digests(release)[0] == self.digests[0]

    def _asking(self, intake: Intake, generation: str, reuses_agent: bool) -> Asking:
        prompt, salt = self.prompt, salt_for(generation, self.schema)
        models = [
            step.model
            for step in self._earlier_steps
            if any(is_within(column, step.answer) for column in prompt.columns)
        ]
        version = PromptVersion(
            id=digest(prompt.template, prompt.columns, salt)[:16],
            template=prompt.template,
            source=digest(prompt.function.source)[:16] if prompt.function else None,
            upstream=digest(models)[:16] if models else None,
            columns=prompt.columns,
            optional=tuple(sorted(intake.sparse_columns.intersection(prompt.columns))),
            shape=shape_of(self.schema),
            generation=generation,
            salt=salt,
        )
        own_schema, choice = self.request.output_schema is None, self.request.on_prompt_change
        return Asking(self.digests[0], version, own_schema, intake.columns, choice, reuses_agent)

    async def _first_definition(self, asking: Asking) -> Definition:
        """The definition of a job that is new, or whose answers are older than its definition."""
        settings, generation = await self.journal.do(self._links.last_settings)
        has_old_answers = generation == asking.version.generation and await self.journal.do(
            self.job.has_answers
        )
        earlier = await self._before_trial(asking, settings, generation)
        old_before = await self.journal.do(self.job.now) if has_old_answers or earlier else None
        return Definition(
            settings=asking.settings,
            generations=((settings, generation),)
            if settings and generation and settings not in self.digests
            else (),
            uses_agents_schema=asking.uses_agents_schema,
            current=asking.version,
            earlier=earlier,
            unverified_before=None if earlier else old_before,
            unjudged_before=old_before,
        )

    async def _before_trial(
        self, asking: Asking, settings: str | None, generation: str | None
    ) -> tuple[PromptVersion, ...]:
        """If a job with no definition is trying other settings, its old ones with today's prompt."""
        if not (self.is_trial and settings and generation) or generation == asking.version.generation:
            return ()
        schema = self.schema
        if asking.uses_agents_schema:
            if not (release := await self._release_with(settings)):
                return ()
            schema = OutputSchema.of_output(release.output)
        salt = salt_for(generation, schema)
        old = {"id": digest(salt)[:16], "generation": generation, "salt": salt, "shape": shape_of(schema)}
        return (asking.version.model_copy(update=old | {"choice": "ask_again"}),)

    async def _verify(self, before: Definition, asking: Asking, intake: Intake) -> Definition:
        """Check an assumed prompt against the answers that are older than the job's definition."""
        if before.unverified_before is None:
            return before
        verified = before.model_copy(update={"unverified_before": None})
        old_answers = OldAnswers(
            self.client, self.journal, self.job, before.unverified_before, self.prompt, intake
        )
        if asking.version.generation != before.current.generation:
            return verified
        verdict = await old_answers.judge(before.current)
        if verdict.old:
            is_no_edit = verdict.old.shape == before.current.shape or (
                asking.uses_agents_schema and asking.reuses_agent
            )
            shape = before.current.shape if is_no_edit else verdict.old.shape
            old = verdict.old.model_copy(update={"id": digest(verdict.old.id)[:16], "shape": shape})
            return verified.model_copy(update={"earlier": (*before.earlier, old)})
        if verdict.is_edited and self.request.on_prompt_change != "ask_again":
            count = await self.journal.do(self.job.count_answers)
            raise PromptChangedError(
                f"Job {self.request.job!r} seems to have been asked with another prompt or schema, which is "
                f"not recorded, so its {_answers(count)} cannot be matched with rows. Nothing was spent. Run "
                "the job once as it was, or set on_prompt_change to 'ask_again' to pay for new ones."
            )
        return verified if verdict.is_verified or (verdict.is_edited and not self.is_trial) else before

    async def _refuse_to_pay_again(
        self, definition: Definition, matches: Matches, intake: Intake, tried: Collection[str]
    ) -> None:
        """Stop if rows have answers that the user has not given up.

        Args:
            tried: The versions that a trial has ended, so that its own rows no longer look new.
        """
        if matches.at_stake:
            what = self._what_changed(matches.versions_at_stake, definition.current)
            raise PromptChangedError(
                f"{what}, and would pay again for {_answers(len(matches.at_stake))}. Nothing was spent. "
                + _CHOICES.format(option="on_prompt_change")
            )
        if matches.formatted:
            raise PromptChangedError(
                f"Job {self.request.job!r} was asked with other number formats or links than its input has "
                f"now, such as 0.15 for 15%, and would pay again for {_answers(matches.formatted)}. "
                "Nothing was spent. " + _CHOICES.format(option="on_prompt_change")
            )
        await self._refuse_if_unmatched(definition, matches, intake, tried)

    async def _refuse_if_unmatched(
        self, definition: Definition, matches: Matches, intake: Intake, tried: Collection[str]
    ) -> None:
        """Stop if rows that look new may be old ones that an earlier prompt cannot be applied to."""
        if self.request.on_prompt_change == "ask_again" or not matches.unanswered:
            return
        prompts = earlier_prompts(definition, intake.columns)
        for earlier in takewhile(lambda each: each.version.choice != "ask_again", prompts):
            if (version := earlier.version).was_matched:
                continue
            most_look_new = 2 * matches.unanswered > intake.total
            if version.choice == "reuse":
                is_unsafe = not earlier.can_be_matched
            else:
                is_unsafe = bool(earlier.lost_columns) and (most_look_new or version.id in tried)
            if is_unsafe and (count := await self.journal.do(self.job.count_answers)):
                remedy = (
                    "If it was only renamed," if earlier.can_be_matched else "Put that back for one run and"
                )
                raise PromptChangedError(
                    f"{self._what_changed({version}, definition.current)}, and the input no longer has "
                    f"{', '.join(map(repr, earlier.lost_columns))}, so its {_answers(count)} cannot be "
                    f"matched with rows. Nothing was spent. {remedy} set on_prompt_change to 'reuse'. Or "
                    "set it to 'ask_again' to pay for new ones."
                )

    async def _refuse_if_reuse_is_unrecorded(self) -> None:
        """Stop if a job that has no definition here has reused answers, since their rows would look new."""
        if self.request.on_prompt_change == "ask_again" or not await self.journal.do(self.job.has_answers):
            return
        if await self.client.list_chats(name=self._reuse_note):
            raise PromptChangedError(
                f"Job {self.request.job!r} has reused answers after an edit, and Cargo has no checkpoint "
                "that says which. Nothing was spent. Run it with the journal that it had then, or set "
                "on_prompt_change to 'ask_again' to pay for the rows that lack an answer to today's prompt."
            )

    async def _refuse_if_last_run_is_unrecorded(
        self, stored: Definition, definition: Definition, may_look_new: bool
    ) -> None:
        """Stop if answers that no checkpoint has were asked in a way that cannot be applied to rows now.

        Args:
            may_look_new: Whether old rows may be among the unanswered, although `way` is the same.
        """
        way = await self.journal.do(self._links.unrecorded_way)
        if way is None or self.request.on_prompt_change == "ask_again":
            return
        # Only the links that the run made could lead to an earlier function's prompts.
        known = {version.way for version in (stored.current, *definition.earlier) if version.template}
        if way not in known | {definition.current.way} or may_look_new:
            raise PromptChangedError(
                f"Job {self.request.job!r} was last asked with another prompt or schema, and Cargo has no "
                "checkpoint of that run, so its answers cannot be matched with rows. Nothing was spent. Run "
                "the job once as it was then, or set on_prompt_change to 'ask_again' to pay for new ones."
            )

    def _what_changed(self, versions: Collection[PromptVersion], current: PromptVersion) -> str:
        parts = []
        if current.template is None:
            # A function is blamed unless the schema explains the change.
            if any(old.source != current.source or old.shape == current.shape for old in versions):
                parts.append("its prompt function")
        elif any(old.template != current.template for old in versions):
            parts.append("its template")
        if any(old.shape != current.shape for old in versions):
            parts.append("its output_schema")
        if not parts:
            parts.append(
                "how an earlier step's answers are shown" if self._earlier_steps else "its output_schema"
            )
        return f"Job {self.request.job!r} has changed {' and '.join(parts)}"


def _answers(count: int) -> str:
    return f"{count:,} answer{'' if count == 1 else 's'}"
