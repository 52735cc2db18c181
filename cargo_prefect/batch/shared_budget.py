"""A run's hold on a budget that it shares with runs of any job, on any machine.

A run writes down what it wants to hold, and then reads what the others hold. It may spend only what fits
beside that. Of two runs, the later to write sees the other's figure, so their holds never pass the budget.
A killed run's hold stays until its job has collected its records.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Iterator
from functools import partial

from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError, NotFoundError, PermissionDeniedError, UnavailableError
from cargo_prefect.batch.budget import FIRST_HOLD, ROUNDING, Demand
from cargo_prefect.batch.budget_files import BudgetFiles, Entry, budgets_held_by, job_digest
from cargo_prefect.batch.journal.async_journal import AsyncJournal
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.options import Budget
from cargo_prefect.batch.recovery.lease import renewal_seconds
from cargo_prefect.batch.scheduler import Stop

# A run asks for this many times what its records in flight need, so that it need not ask often.
_AHEAD = 3
_PAUSE = 0.5


class BudgetHold:
    """The part of a budget that one run may spend."""

    def __init__(
        self,
        client: CargoClient,
        journal: AsyncJournal,
        job: Job,
        budget: Budget,
        job_name: str,
        run: str,
        notice: Callable[[str], None],
    ) -> None:
        self._client, self._journal, self._job, self._budget = client, journal, job, budget
        self._job_name, self._run, self._notice = job_name, run, notice
        self._files = BudgetFiles(client, budget.name)
        self.credits = 0.0
        """What the run may spend in all, so far."""
        self.runs: frozenset[str] = frozenset()
        """Those that have drawn on the budget, as far as this one has seen."""
        self._demand = Demand()
        self._written: Entry | None = None
        self._ask_again_at = 0.0
        self._has_told = False
        self._turn = asyncio.Lock()

    async def meet(self, demand: Demand) -> bool:
        """Hold more if the run wants more. Returns whether it got any."""
        self._demand, before = demand, self.credits
        if self._written and demand.used > self._written.held + ROUNDING:  # A record cost more than expected.
            async with self._turn:
                await self._write(self.credits)
        if demand.wanted <= before + ROUNDING or time.monotonic() < self._ask_again_at:
            return False
        async with self._turn:
            wanted = demand.used + _AHEAD * (demand.wanted - demand.used)
            # Half is left for others, unless that would hold the run up.
            free = await self._free()
            wanted = min(wanted, free, max(demand.least, (free + demand.used) / 2))
            if wanted > before + ROUNDING and wanted >= demand.least - ROUNDING:
                await self._write(wanted)
                self.credits = max(before, min(wanted, await self._free()))
                if self.credits < wanted:
                    await self._write(self.credits)
        if self.credits < demand.wanted:
            self._ask_again_at = time.monotonic() + _PAUSE * (0.5 + random.random())
        return self.credits > before

    async def wait_or_stop(self) -> Stop | None:
        """For a run that has nothing in flight and cannot send: stop, unless others may give some back."""
        async with self._turn:
            others = await self._others()
            if self._budget.credits - sum(entry.held for entry in others) >= self._demand.least - ROUNDING:
                self._ask_again_at = min(self._ask_again_at, time.monotonic() + _PAUSE * random.random())
                return None
            if self.credits > self._demand.used:  # Too little for this run may be enough with another's.
                self.credits = self._demand.used
                await self._write(self.credits)
        unspent = [entry for entry in others if entry.held > entry.spent + ROUNDING]
        if any(entry.is_live(self._client.now()) for entry in unspent):
            if not self._has_told:
                self._has_told = True
                self._notice(f"Waiting for other runs, which hold the rest of budget {self._budget.name!r}.")
            await asyncio.sleep(_PAUSE * (1 + random.random()))
            return None
        return Stop("cap", await self._explain(unspent))

    async def keep(self) -> None:
        """Show for ever that the run lives, so that others wait for what it does not spend."""
        while True:
            await asyncio.sleep(renewal_seconds())
            async with self._turn:
                if self._written:
                    await self._write(self.credits)

    async def close(self, seconds: float | None) -> None:
        """Give back what the run did not spend, once it has ended in its journal."""
        try:
            async with asyncio.timeout(seconds):
                entries = await self._settle_ended(await self._files.read())
                if self._run in entries and entries[self._run].state != "final":
                    costs = await self._journal.do(
                        partial(self._job.final_costs, [self._run], estimating=True)
                    )
                    await self._write(costs.get(self._run) or self.credits, "left")
        except CargoError, TimeoutError:
            if self._written:
                self._notice(
                    f"This run's hold on budget {self._budget.name!r} stays until its job next runs."
                )

    @classmethod
    async def settle_all(cls, client: CargoClient, journal: AsyncJournal, job: Job, job_name: str) -> None:
        """End all holds of a job that has no live run, and whose open records will never be collected."""
        for name, credits in (await budgets_held_by(client, job_name)).items():
            hold = cls(client, journal, job, Budget(name, credits=credits), job_name, "", lambda text: None)
            await hold._settle_ended(await hold._files.read(), estimating=True)

    async def _free(self) -> float:
        """What others do not hold. Records of unknown price go one at a time, as each may cost it all."""
        others, now = await self._others(), self._client.now()
        unpriced = sum(
            entry.is_live(now) and ROUNDING < entry.held - entry.spent < 10 * FIRST_HOLD for entry in others
        )
        price = self._demand.least - self._demand.used
        if unpriced and price < 2 * FIRST_HOLD:
            return 0.0
        return self._budget.credits - sum(entry.held for entry in others) - unpriced * price

    async def _others(self) -> list[Entry]:
        with self._refusal_explained():
            entries = await self._settle_ended(await self._files.read())
        self.runs = frozenset(entries)
        return [entry for run, entry in entries.items() if run != self._run]

    async def _settle_ended(self, entries: dict[str, Entry], *, estimating: bool = False) -> dict[str, Entry]:
        """Replace the holds of this job's ended runs with what they cost, where the journal knows that."""
        ours = job_digest(self._job_name)
        unsettled = {run for run, entry in entries.items() if entry.job == ours and entry.state != "final"}
        costs = await self._journal.do(partial(self._job.final_costs, unsettled, estimating=estimating))
        for run, cost in costs.items():
            entries[run] = Entry(ours, run, self._now(), cost, cost, "final")
            await self._files.write(entries[run], self._job_name, self._budget.credits)
        return entries

    async def _write(self, held: float, state: str = "live") -> None:
        spent = self._demand.used
        self._written = Entry(
            job_digest(self._job_name), self._run, self._now(), spent, max(held, spent), state
        )
        with self._refusal_explained():
            await self._files.write(self._written, self._job_name, self._budget.credits)

    def _now(self) -> int:
        """Later than this run's last entry, although our reading of Cargo's clock can step back."""
        return max(int(self._client.now() * 1000), self._written.written_at + 1 if self._written else 0)

    async def _explain(self, unspent: list[Entry]) -> str:
        name, credits = self._budget.name, self._budget.credits
        message = f"Budget {name!r} has too little left of its {credits:g} credits. The rest was not sent."
        for entry in {entry.job: entry for entry in unspent}.values():
            with contextlib.suppress(NotFoundError):
                job, _ = await self._files.about(entry)
                held = sum(each.held - each.spent for each in unspent if each.job == entry.job)
                message += f" {held:.4g} are held for what job {job!r} left open, until it runs again."
        return f"{message} Raise its credits, or use `cargo-prefect jobs budget --reset`."

    @contextlib.contextmanager
    def _refusal_explained(self) -> Iterator[None]:
        try:
            yield
        except (PermissionDeniedError, NotFoundError) as error:
            raise UnavailableError(f"A budget is kept in files on Cargo, which it refuses. {error}") from None
