"""What a packed run must send before its bulk: the audit's waves of packs, and their samples.

Each step is worked out from the journal alone. So a run that was killed goes on where it was, and workers
that share a job take the same steps.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from cargo_prefect.batch.answers import Answer, Policy
from cargo_prefect.batch.budget import FailureRate
from cargo_prefect.batch.definition import Definition
from cargo_prefect.batch.intake import Intake, Page
from cargo_prefect.batch.journal.audits import Audits, Findings
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.keys import prefix_of, row_key, size_in, subject_start, trial_prefix
from cargo_prefect.batch.options import Packing
from cargo_prefect.batch.packing.agreement import Agreement
from cargo_prefect.batch.packing.audit import Audit, describe
from cargo_prefect.batch.packing.limits import Limits
from cargo_prefect.batch.packing.packer import Packer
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
        self._job, self._policy, self._intake = job, policy, intake
        self._answers, self._audits = RowAnswers(job, definition), Audits(job)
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
            wave = self._wave(size)
            packs = max(0, sizes.first_wave(size) - len(wave.samples))
            due = sum(
                self._policy.needs_sending(row)
                for row in map(self._answers.of(wave.rows_to_ask).get, wave.rows_to_ask)
            )
            answered = min(rows, rows - sum(1 for _ in self._unsent(self._prefix(size))))
            if size not in sizes.verdicts and rows - answered >= _LEAST_OF_FIRST_WAVE * packs * size:
                return Forecast(
                    min(size, sizes.limit), due + SAMPLE_PER_PACK * packs, packs * size, max(0, answered)
                )
        if size := sizes.to_audit(rows, ()) or 0:
            return Forecast(size, SAMPLE_PER_PACK * sizes.first_wave(), size * sizes.first_wave())
        return Forecast(sizes.allowed)

    def audit(self) -> tuple[Audit | None, float | None]:
        """The audit so far, and the price of a single row that it found."""
        sizes = self._sizes()
        return describe(sizes, self._prompts_of), sizes.shown.findings.price if sizes.shown else None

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
        while (
            begun := [size for size in self._begun(sizes) if size not in spent]
        ) or sizes.allowed < sizes.limit:
            rows = sum(1 for _ in self._unsent())
            if not (size := begun[0] if begun else sizes.to_audit(rows, spent)):
                break
            if step := self._advance(size, sizes, rows, noted):
                return step
            sizes = self._sizes()
            spent.add(size)
        return None

    def _begun(self, sizes: Sizes) -> list[int]:
        """The sizes whose audit may go on, largest first. One above the limit is only judged, once."""
        begun = map(size_in, filter(self._is_ours, self._audits.prefixes() if self._target else ()))
        wanted = (size for size in begun if size <= sizes.limit or size not in sizes.verdicts)
        return sorted(filter(sizes.is_open, wanted), reverse=True)

    def _advance(
        self, size: int, sizes: Sizes, rows: int, noted: Collection[bytes]
    ) -> Step | Passed | Stop | None:
        """The next step in the audit of one size. None if it can go no further."""
        wave, first_wave = self._wave(size), sizes.first_wave(size)
        singles = self._answers.of(wave.rows_to_ask)
        due = self._prompts_of(
            {key for key in wave.rows_to_ask if self._policy.needs_sending(singles.get(key))}
        )
        verdict = self._judge(size, sizes, wave, singles)
        # A pack counts if it has been compared or can be. Another worker's may hold rows that this one lacks.
        compared = {pair.key for pack in verdict.findings.packs for pair in pack.pairs}
        packs = len(verdict.findings.packs) + sum(
            not due.keys().isdisjoint(sample) and compared.isdisjoint(key.hex() for key in sample)
            for sample in wave.samples
        )

        def more_packs(count: int, least: float) -> Step | None:
            is_useful = count > 0 and size <= sizes.limit and wave.failed_packs < max(first_wave, packs)
            if not (is_useful and sizes.repays(size, rows, count)):
                return None
            untried = list(islice(self._unsent(self._prefix(size)), count * size))
            return self._wave_step(size, untried) if math.ceil(len(untried) / size) >= max(1, least) else None

        missing = first_wave - packs
        slack = (1 - _LEAST_OF_FIRST_WAVE) * first_wave
        # Before packs that failed are made up for, the sample shows whether every message is failing.
        if not (due and wave.failed_packs) and (step := more_packs(missing, missing - slack)):
            return step
        if due and (wave.failed_packs or missing <= slack):
            notice = f"Asking {len(due):,} of the wave's rows alone, to compare the answers."
            return Step((list(due), list(due.values())), Packer(), notice)
        if stop := self._outage(singles):
            return stop
        if step := more_packs(count := verdict.decision.more_packs, _LEAST_OF_LATER_WAVE * count):
            return step
        if verdict.passed and verdict.prefix not in noted:
            return Passed(verdict.prefix)
        self._audits.file(verdict.prefix, self._policy, passed=verdict.passed)
        known = sizes.verdicts.get(size)
        if (missing <= slack or wave.failed_packs) and not (
            known and known.findings.packs == verdict.findings.packs
        ):
            self._audits.store(verdict.findings)
        return None

    def _judge(self, size: int, sizes: Sizes, wave: Wave, singles: dict[bytes, Answer]) -> Verdict:
        """The verdict on a size's stored findings, with what has been compared since."""
        known = sizes.verdicts[size].findings if size in sizes.verdicts else None
        packs = {pack.name: pack for pack in known.packs} if known else {}
        packs |= {
            new.name: new
            for new in wave.compare(singles)
            if len(new.pairs) >= len(packs.get(new.name, new).pairs)
        }
        credits, price = wave.sample_costs(singles)
        findings = Findings(
            self._prefix(size).hex(),
            sizes.rank(size),
            list(packs.values()),
            credits,
            wave.credits,
            price,
            self._job.now(),
        )
        if known:  # Its single answers may have been refreshed since.
            findings = replace(
                findings, sample_credits=max(credits, known.sample_credits), price=price or known.price
            )
        return Verdict.of(findings, self._target, self._agreement)

    def _outage(self, singles: dict[bytes, Answer]) -> Stop | None:
        failures = FailureRate(len(singles) or 1)
        for row in singles.values():
            if row.answered_at >= self._policy.started_at:
                failures.add(not self._policy.has_answer(row))
        return (
            Stop("failures", f"{failures} records failed, so no more were sent.")
            if failures.is_past(0)
            else None
        )

    def _trials_in_flight(self) -> Step | None:
        """Those of one size. They are waited for, so that no verdict goes by the quicker packs alone."""
        ours = [key for key in self._job.open_keys() if self._is_ours(prefix_of(key))]
        prompts = self._prompts_of(set(map(row_key, ours)))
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

    def _unsent(self, untried: bytes | None = None) -> Iterator[tuple[bytes, str]]:
        """The rows that need sending, each once and in mixed order.

        Args:
            untried: Only those that may have a trial with this prefix.
        """
        in_flight, last, policy = self._job.open_keys(), None, self._policy
        for keys, prompts in self._intake.shuffled:
            stored = self._answers.of(keys)
            trials = self._job.answers([untried + key for key in keys]) if untried else {}
            for key, prompt in zip(keys, prompts, strict=True):
                is_due = key != last and key not in in_flight and policy.needs_sending(stored.get(key))
                if is_due and (not untried or policy.needs_sending(trials.get(untried + key))):
                    yield key, prompt
                last = key

    def _prompts_of(self, keys: Collection[bytes]) -> dict[bytes, str]:
        """The prompts of those keys that the input has."""
        pages: Iterable[Page] = self._intake.prompts if keys else ()
        return {key: prompt for page in pages for key, prompt in zip(*page, strict=True) if key in keys}
