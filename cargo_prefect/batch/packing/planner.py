"""What a packed run must send before its bulk: the audit's waves of packs, and their samples.

Each step is worked out from the journal alone. So a run that was killed goes on where it was, and workers
that share a job take the same steps.
"""

import math
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from cargo_prefect.batch.answers import Answer, Policy
from cargo_prefect.batch.budget import FailureRate
from cargo_prefect.batch.definition import Definition
from cargo_prefect.batch.intake import Intake, Page
from cargo_prefect.batch.journal.audits import Audits
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.keys import prefix_of, row_key, size_in, subject_start, trial_prefix
from cargo_prefect.batch.options import Packing
from cargo_prefect.batch.packing.agreement import Agreement
from cargo_prefect.batch.packing.audit import Audit, describe
from cargo_prefect.batch.packing.limits import Limits
from cargo_prefect.batch.packing.packer import Packer
from cargo_prefect.batch.packing.pending import PendingRows
from cargo_prefect.batch.packing.sizes import Sizes
from cargo_prefect.batch.packing.statistics import SAMPLE_PER_PACK
from cargo_prefect.batch.packing.verdict import Verdict
from cargo_prefect.batch.packing.wave import Wave
from cargo_prefect.batch.scheduler import Stop
from cargo_prefect.chat.handle import digest

# A wave is sent only if the rows make this share of the packs that it is meant to have.
_LEAST_OF_FIRST_WAVE, _LEAST_OF_LATER_WAVE = 0.9, 0.6
_NO_PROGRESS = Stop("error", "Cargo did not take some of the audit's records, or does not say how they are.")


class Step(NamedTuple):
    """Some prompts to get answered, and what to tell the user of it."""

    page: Page
    packer: Packer
    notice: str


class Passed(NamedTuple):
    """An audit whose answers are about to count, once Cargo has a note of that."""

    prefix: bytes


class Forecast(NamedTuple):
    """How new rows would be asked, if an audit that is due passes."""

    size: int
    sample: int = 0
    """How many it would still ask alone."""
    wave: int = 0
    """How many it would still pack, whose answers are dropped if it does not pass."""
    answered: int = 0
    """How many have an answer that waits for it."""


class Planner:
    """One call's packing. Its methods read the journal, so they run on the journal's thread."""

    def __init__(
        self,
        packing: Packing,
        limits: Limits,
        agreement: Agreement,
        job: Job,
        definition: Definition,
        policy: Policy,
        intake: Intake,
    ) -> None:
        self._target, self.limits, self._agreement = packing.min_agreement, limits, agreement
        self._job, self._policy = job, policy
        self._answers, self._audits = RowAnswers(job, definition), Audits(job)
        self._pending = PendingRows(intake, self._answers, policy)
        asked = definition.current
        prompt = asked.template or (asked.id, asked.source)
        self._start = subject_start(digest(definition.settings, prompt, asked.shape))
        self._last_keys: list[bytes] = []

    def packer(self) -> Packer:
        """For the rows that are left once there is no further step."""
        return Packer(self._sizes().allowed, self.limits.characters)

    def forecast(self, rows: int) -> Forecast:
        sizes = self._sizes()
        for size in self._begun(sizes) if rows else ():
            wave, untried = self._wave(size), min(rows, self._pending.count(self._prefix(size)))
            packs = max(0, sizes.first_wave(size) - len(wave.samples))
            if size not in sizes.verdicts and untried >= _LEAST_OF_FIRST_WAVE * packs * size:
                sample = len(self._pending.among(wave.rows_to_ask)) + SAMPLE_PER_PACK * packs
                return Forecast(min(size, sizes.limit), sample, packs * size, rows - untried)
        if new := sizes.to_audit(rows, ()):
            return Forecast(new, SAMPLE_PER_PACK * sizes.first_wave(), new * sizes.first_wave())
        return Forecast(sizes.allowed)

    def audit(self) -> tuple[Audit | None, float | None]:
        """The audit so far, and the price of a single row that it found."""
        sizes = self._sizes()
        return describe(sizes, self._pending.prompts_of), sizes.shown.findings.price if sizes.shown else None

    def next_step(self, noted: Collection[bytes]) -> Step | Passed | Stop | None:
        """What the audit needs next, or None once it needs nothing. Findings are stored on the way.

        Args:
            noted: The prefixes of the audits whose pass Cargo has a note of.
        """
        step = self._trials_in_flight() or (
            self._plan(noted) if self._target else self._accept_unaudited(noted)
        )
        is_repeat = isinstance(step, Step) and step.page[0] == self._last_keys
        return _NO_PROGRESS if is_repeat else step

    def took(self, step: Step) -> None:
        """Note that a run has seen a step to its end."""
        self._last_keys = step.page[0]

    def _accept_unaudited(self, noted: Collection[bytes]) -> Passed | None:
        """With no target, a wave that was cut short is as good as any other pack."""
        for prefix in filter(self._is_ours, self._audits.without_findings()):
            if prefix not in noted:
                return Passed(prefix)
            self._audits.file(prefix, self._policy, passed=True)
        return None

    def _plan(self, noted: Collection[bytes]) -> Step | Passed | Stop | None:
        # Another worker may have decided before all of the trials were back, or by another target.
        for verdict in (sizes := self._sizes()).verdicts.values():
            self._audits.file(verdict.prefix, self._policy, passed=verdict.passed)
        spent: set[int] = set()
        while True:
            begun = [size for size in self._begun(sizes) if size not in spent]
            rows = self._pending.count() if begun or sizes.allowed < sizes.limit else 0
            if not (size := begun[0] if begun else sizes.to_audit(rows, spent)):
                return None
            if step := self._advance(size, sizes, rows, noted):
                return step
            sizes = self._sizes()
            spent.add(size)

    def _begun(self, sizes: Sizes) -> list[int]:
        """The sizes whose audit may go on, largest first. One above the limit is only judged, once."""
        begun = map(size_in, filter(self._is_ours, self._audits.prefixes() if self._target else ()))
        wanted = (size for size in begun if size <= sizes.limit or size not in sizes.verdicts)
        return sorted(filter(sizes.is_open, wanted), reverse=True)

    def _advance(
        self, size: int, sizes: Sizes, rows: int, noted: Collection[bytes]
    ) -> Step | Passed | Stop | None:
        """The next step in the audit of one size. None if it can go no further."""
        wave, known = self._wave(size), sizes.verdicts[size].findings if size in sizes.verdicts else None
        singles, due = self._answers.of(wave.rows_to_ask), self._pending.among(wave.rows_to_ask)
        findings = wave.findings(self._prefix(size), sizes.rank(size), singles, known, self._job.now())
        verdict = Verdict.of(findings, self._target, self._agreement)
        first_wave, packs = sizes.first_wave(size), wave.count_comparable(findings, due)
        lacking = _LEAST_OF_FIRST_WAVE * first_wave - packs
        may_grow = size <= sizes.limit and wave.failed_packs < max(first_wave, packs)

        def more_packs(count: int, least: float) -> Step | None:
            if not (may_grow and count > 0 and sizes.repays(size, rows, count)):
                return None
            untried = list(islice(self._pending.each(self._prefix(size)), count * size))
            return self._wave_step(size, untried) if math.ceil(len(untried) / size) >= max(1, least) else None

        # Before packs that failed are made up for, the sample shows whether every message is failing.
        if not (due and wave.failed_packs) and (step := more_packs(first_wave - packs, lacking)):
            return step
        is_worth_judging = lacking <= 0 or wave.failed_packs or verdict.passed
        if due and is_worth_judging:
            notice = f"Asking {len(due):,} of the wave's rows alone, to compare the answers."
            return Step((list(due), list(due.values())), Packer(), notice)
        if stop := self._outage(singles):
            return stop
        if step := more_packs(count := verdict.decision.more_packs, _LEAST_OF_LATER_WAVE * count):
            return step
        if verdict.passed and verdict.prefix not in noted:
            return Passed(verdict.prefix)
        self._audits.file(verdict.prefix, self._policy, passed=verdict.passed)
        if is_worth_judging and not (known and known.packs == findings.packs):
            self._audits.store(findings)
        return None

    def _outage(self, singles: dict[bytes, Answer]) -> Stop | None:
        """The reason to stop, if nearly all of the rows that this call asked alone have failed."""
        failures = FailureRate(len(singles) or 1)
        for row in singles.values():
            if row.answered_at >= self._policy.started_at:
                failures.add(not self._policy.has_answer(row))
        if failures.is_past(0):
            return Stop("failures", f"{failures} records failed, so no more were sent.")
        return None

    def _trials_in_flight(self) -> Step | None:
        """Those of one size. They are waited for, so that no verdict goes by the quicker packs alone."""
        ours = [key for key in self._job.open_keys() if self._is_ours(prefix_of(key))]
        prompts = self._pending.prompts_of(set(map(row_key, ours)))
        if not (ours := [key for key in ours if row_key(key) in prompts]):
            return None
        prefix = max(map(prefix_of, ours))
        keys = sorted(row_key(key) for key in ours if prefix_of(key) == prefix)
        return self._wave_step(size_in(prefix), [(key, prompts[key]) for key in keys])

    def _wave_step(self, size: int, rows: list[tuple[bytes, str]]) -> Step:
        page = [self._prefix(size) + key for key, _ in rows], [prompt for _, prompt in rows]
        packer = Packer(size, self.limits.characters, is_audit=True)
        return Step(page, packer, f"Auditing packs of {size}: a wave of {len(rows):,} rows.")

    def _sizes(self) -> Sizes:
        found = self._audits.findings(self._start) if self._target else []
        verdicts = (Verdict.of(findings, self._target, self._agreement) for findings in found)
        return Sizes({verdict.size: verdict for verdict in verdicts}, self.limits.rows, self._target)

    def _wave(self, size: int) -> Wave:
        return Wave(self._audits.trials(self._prefix(size)), self._policy)

    def _prefix(self, size: int) -> bytes:
        return trial_prefix(self._start, size)

    def _is_ours(self, prefix: bytes) -> bool:
        return prefix.startswith(self._start)
