"""A shared budget's record on Cargo: a small, private file for each run that has drawn on it.

A file's name has its figures, so one list shows the whole budget. A run never changes a file: it writes a
newer one, and deletes the older. The names are a stored format.
"""

import asyncio
import contextlib
import json
import re
from typing import NamedTuple

from pydantic import BaseModel

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError, NotFoundError, PermissionDeniedError
from cargo_prefect.batch.options import check_name
from cargo_prefect.batch.recovery import lease
from cargo_prefect.chat.handle import digest

_NAME = re.compile(r"(\w+)-(\w+)-(\d+)-(\d+)-(\d+)-(live|left|final)\.json")
_ROOT = "cargo-prefect/budgets/"
_UNITS = 10**9


class Entry(NamedTuple):
    """What one run has taken from a budget."""

    job: str
    """A digest of its job's name."""
    run: str
    written_at: int
    """Milliseconds on Cargo's clock."""
    spent: float
    held: float
    """The most that it may have spent."""
    state: str
    """`live`; `left`, if it ended with records open; or `final`, when `held` is what it cost."""

    @property
    def file_name(self) -> str:
        amounts = "-".join(str(round(credits * _UNITS)) for credits in (self.spent, self.held))
        return f"{self.job}-{self.run}-{self.written_at}-{amounts}-{self.state}.json"

    def is_live(self, now: float) -> bool:
        return self.state == "live" and now - self.written_at / 1000 < lease.LEASE_SECONDS


class BudgetInfo(BaseModel):
    """Where a budget stands."""

    name: str
    credits: float
    """The cap, as the last run gave it."""
    spent: float
    held: float
    """Set aside beyond that, by runs that are working or have left records open."""
    jobs: dict[str, float]
    """What each has spent or holds."""


def job_digest(job: str) -> str:
    return digest(job)[:12]


async def budgets_held_by(client: CargoClient, job: str) -> dict[str, float]:
    """The name and cap of each budget in which a job has an entry that is not final."""
    files = []
    with contextlib.suppress(PermissionDeniedError, NotFoundError):
        files = await client.find_files(_ROOT)
    held = (
        file
        for file in files
        if (m := _NAME.fullmatch(file.name)) and m[1] == job_digest(job) and m[6] != "final"
    )
    contents = [json.loads(await client.read_file(file.uuid, signature=b"{")) for file in held]
    return {content["budget"]: content["credits"] for content in contents}


class BudgetFiles:
    """Reads and writes one budget's entries."""

    def __init__(self, client: CargoClient, name: str) -> None:
        check_name("A budget's `name`", name)
        self._client, self._name = client, name
        self._folder = f"{_ROOT}{digest(name)[:16]}/"
        self._known: set[Entry] = set()

    async def read(self) -> dict[str, Entry]:
        """The entry that stands for each run."""
        matches = [_NAME.fullmatch(file.name) for file in await self._client.find_files(self._folder)]
        self._known = {
            Entry(m[1], m[2], int(m[3]), int(m[4]) / _UNITS, int(m[5]) / _UNITS, m[6]) for m in matches if m
        }
        # A run that wakes from sleep may write once more, after another has found its final cost.
        in_order = sorted(self._known, key=lambda entry: (entry.state == "final", entry.written_at))
        return {entry.run: entry for entry in in_order}

    async def write(self, entry: Entry, job: str, credits: float) -> None:
        """Store an entry, and delete those that it replaces."""
        content = json.dumps({"budget": self._name, "credits": credits, "job": job})
        await self._client.upload_file(self._folder + entry.file_name, content, index=False)
        older = [each for each in self._known if each.run == entry.run and each.state != "final"]
        self._known.add(entry)
        await asyncio.gather(*(self._delete(each) for each in older if each.file_name != entry.file_name))

    async def about(self, entry: Entry) -> tuple[str, float]:
        """The name of an entry's job, and the cap that its run was given."""
        content = json.loads(await self._client.read_file(self._folder + entry.file_name, signature=b"{"))
        return content["job"], content["credits"]

    async def describe(self) -> BudgetInfo:
        while True:
            entries = await self._existing()
            newest = {entry.job: entry for entry in sorted(entries, key=lambda entry: entry.written_at)}
            with contextlib.suppress(NotFoundError):  # A live run has just replaced its file.
                about = {job: await self.about(entry) for job, entry in newest.items()}
                break
        jobs = {name: sum(e.held for e in entries if e.job == job) for job, (name, _) in about.items()}
        spent = sum(entry.spent for entry in entries)
        return BudgetInfo(
            name=self._name,
            credits=about[max(entries, key=lambda entry: entry.written_at).job][1],
            spent=round(spent, 9),
            held=round(sum(entry.held - entry.spent for entry in entries), 9),
            jobs={job: round(credits, 9) for job, credits in sorted(jobs.items())},
        )

    async def reset(self) -> None:
        """Forget what has been spent."""
        if any(entry.is_live(self._client.now()) for entry in await self._existing()):
            raise InputError(
                f"A run is spending from budget {self._name!r}. Cancel it, or wait for it to end."
            )
        await asyncio.gather(*map(self._delete, list(self._known)))

    async def _existing(self) -> list[Entry]:
        if not (entries := await self.read()):
            raise InputError(f"Nothing has been spent from a budget named {self._name!r}.")
        return list(entries.values())

    async def _delete(self, entry: Entry) -> None:
        await self._client.delete_file(self._folder + entry.file_name)
        self._known.discard(entry)
