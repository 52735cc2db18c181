"""The trials of audits that the journal has no findings for, whether or not this run packs.

An audit that passes leaves a note on Cargo, so that its wave counts even where no checkpoint has come.
"""

from functools import partial

from cargo_prefect.api.client import CargoClient
from cargo_prefect.batch.answers import Policy
from cargo_prefect.batch.journal.async_journal import AsyncJournal
from cargo_prefect.batch.journal.audits import Audits
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.names import Names


class Leftovers:
    """Files such trials under their rows' keys."""

    def __init__(
        self, client: CargoClient, journal: AsyncJournal, job: Job, names: Names, policy: Policy
    ) -> None:
        self._client, self._journal, self._names, self._policy = client, journal, names, policy
        self._audits = Audits(job)
        self.noted: set[bytes] = set()
        """The prefixes of the audits that are known to have a note."""

    async def note_pass(self, prefix: bytes) -> None:
        await self._client.create_chat(self._names.passed(prefix), repeatable=True)
        self.noted.add(prefix)

    async def use_passed(self, collected: set[bytes]) -> None:
        """Give rows the answers of audits that have a note, with those that were just `collected`."""
        for prefix in collected | await self._journal.do(self._audits.without_findings):
            if await self._client.list_chats(name=self._names.passed(prefix)):
                self.noted.add(prefix)
                await self._journal.do(partial(self._audits.file, prefix, self._policy, passed=True))

    async def drop_unproven(self) -> None:
        """Count the other trials as unused, since their rows are about to be asked again."""
        for prefix in await self._journal.do(self._audits.without_findings) - self.noted:
            await self._journal.do(partial(self._audits.file, prefix, self._policy, passed=False))
