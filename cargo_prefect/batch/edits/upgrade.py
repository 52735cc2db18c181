"""Noticing an edit in a job whose answers are older than its definition, as those of format 1 are.

If none of the input's rows has such an answer, they may all be new, or the prompt may have been edited. A
few questions that were paid for, read back from Cargo, tell which.
"""

import contextlib
import re
from dataclasses import dataclass
from typing import NamedTuple

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError, NotFoundError
from cargo_prefect.batch.definition import PromptVersion, salt_for, shape_of
from cargo_prefect.batch.intake import Intake
from cargo_prefect.batch.journal.async_journal import AsyncJournal
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.keys import keyer, row_key
from cargo_prefect.batch.recovery.scan import schema_of_batch
from cargo_prefect.batch.routes import batch_results
from cargo_prefect.chat.pack import item_output, prompts_in_pack
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.records import Prompt
from cargo_prefect.records.cells import as_text
from cargo_prefect.records.names import cell_in
from cargo_prefect.records.sheet_cells import as_stored, without_links

_QUESTIONS = 5
_BATCHES_EXAMINED = 20
# With fewer questions than this to go by, a row's cell must be long enough not to be there by chance.
_ENOUGH_QUESTIONS, _TELLING_LENGTH = 3, 8


class Verdict(NamedTuple):
    """What the job's old answers say of today's prompt."""

    is_verified: bool = False
    is_edited: bool = False
    old: PromptVersion | None = None
    """Today's prompt with the schema and salt of those answers, if they have another."""


class _Questions(NamedTuple):
    texts: list[str]
    salt: str | None
    """None if it cannot be worked out."""
    shape: str | None


@dataclass
class OldAnswers:
    """A job's answers from before a time, and today's input."""

    client: CargoClient
    journal: AsyncJournal
    job: Job
    before: float
    prompt: Prompt
    intake: Intake

    async def judge(self, assumed: PromptVersion) -> Verdict:
        """Whether `assumed`, which is how the job asks today, is how they were asked."""
        if await self.journal.do(self._any_row_was_asked, assumed.salt):
            return Verdict(is_verified=True)
        if (asked := await self._last_messages(assumed) or await self._last_records()) is None:
            return Verdict(is_verified=True)  # There is nothing to lose, or nothing to go by.
        if asked.salt is None:
            return Verdict(is_edited=True)
        old = assumed.model_copy(update={"salt": asked.salt, "shape": asked.shape})
        if asked.salt != assumed.salt and await self.journal.do(self._any_row_was_asked, asked.salt):
            return Verdict(is_verified=True, old=old)
        return Verdict(is_edited=await self.journal.do(self._were_asked_otherwise, asked.texts))

    def _any_row_was_asked(self, salt: str) -> bool:
        in_flight, key_of = set(map(row_key, self.job.open_keys() | self.job.tried_keys())), keyer(salt)
        for _, texts, rows in self.intake.pages():
            if self.intake.has_sheet_cells:  # Release 0.1.0 read neither formats nor links.
                as_read = (without_links(as_stored(row, row)) for row in rows)
                texts += filter(None, map(self.prompt.try_render, as_read))
            keys = list(map(key_of, texts))
            times = (
                outcome.answered_at for each in self.job.answers(keys).values() for outcome in each.history()
            )
            if not in_flight.isdisjoint(keys) or any(at < self.before for at in times):
                return True
        return False

    async def _last_messages(self, assumed: PromptVersion) -> _Questions | None:
        found = None
        for key, chat in await self.journal.do(self.job.newest_chats, self.before, _QUESTIONS):
            with contextlib.suppress(NotFoundError, InputError):
                if messages := await self.client.list_messages(chat):
                    texts, output = [messages[0].text], messages[:2][-1].output
                    if packed := prompts_in_pack(texts[0]):
                        texts, output = packed, item_output(output)
                    schema = OutputSchema.of_output(output)
                    salts = (assumed.salt, salt_for(assumed.generation, schema))
                    asked = ((s, text) for s in salts for text in texts if keyer(s)(text) == row_key(key))
                    salt, text = next(asked, (None, texts[0]))
                    found = found or _Questions([], salt, shape_of(schema))
                    found.texts.append(text)
        return found

    async def _last_records(self) -> _Questions | None:
        if (newest := await self.journal.do(self.job.newest_server_run, self.before)) is None:
            return None
        (run, seen_at), client = newest, self.client
        # A run may have lasted long after its last batch began.
        batches = await batch_results.recent_batches(client, run.agent, seen_at - 24 * 3600)
        batches.sort(key=lambda batch: abs(batch.created_at.timestamp() - seen_at))
        for batch in batches[:_BATCHES_EXAMINED]:
            if batch_results.attempt_in(await batch_results.sample_record(client, batch)).startswith(run.id):
                runs = await batch_results.first_runs(client, batch, _QUESTIONS)
                texts = batch_results.prompts_in(
                    [each.input for each in await client.fetch_runs([r.uuid for r in runs])]
                )
                texts = {(prompts_in_pack(text) or [text])[0] for text in texts}
                return _Questions(
                    sorted(texts), run.salt, shape_of(await schema_of_batch(client, batch, run.release))
                )
        return None

    def _were_asked_otherwise(self, texts: list[str]) -> bool:
        """Whether the prompt cannot have made these texts, or most of them are about rows of the input."""
        if not self.prompt.could_render(texts[0]):
            return True
        shortest = 3 if len(texts) >= _ENOUGH_QUESTIONS else _TELLING_LENGTH
        # For each text, a cell that is in it and in none of the others.
        named: dict[str, str] = {}
        for _, _, rows in self.intake.pages():
            cells = {as_text(cell_in(row, column)) for row in rows for column in self.prompt.columns}
            for cell in (
                cell for cell in cells if len(cell) >= shortest and any(cell in text for text in texts)
            ):
                word = re.compile(rf"(?<![\w.]){re.escape(cell)}(?!\w)")
                if len(holders := [text for text in texts if word.search(text)]) == 1:
                    named[holders[0]] = max(cell, named.get(holders[0], ""), key=len)
        return 2 * len(named) > len(texts) and not all(cell.isdigit() for cell in named.values())
