"""What a packed run must send before its bulk: the audit's waves of packs, and their samples.

Each step is worked out from the journal alone. So a run that was killed goes on where it was, and workers
that share a job take the same steps.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from cargo_prefect.batch.answers import RESUMED, Answer, Policy
from cargo_prefect.batch.budget import FailureRate
from cargo_prefect.batch.definition import Definition
from cargo_prefect.batch.intake import Intake, Page
from cargo_prefect.batch.journal.audits import Audits, Verdict
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.row_answers import RowAnswers
from cargo_prefect.batch.keys import is_trial, prefix_of, row_key, size_tried, trial_prefix
from cargo_prefect.batch.options import Packing
from cargo_prefect.batch.packing.agreement import Agreement
from cargo_prefect.batch.packing.audit import Audit, describe
from cargo_prefect.batch.packing.limits import Limits
from cargo_prefect.batch.packing.packer import Packer
from cargo_prefect.batch.packing.sizes import Sizes
from cargo_prefect.batch.packing.statistics import SAMPLE_PER_PACK, decide, first_wave, lower_bound
from cargo_prefect.batch.packing.wave import Comparison, Wave
from cargo_prefect.batch.scheduler import Stop
from cargo_prefect.chat.handle import digest

_NO_PROGRESS = Stop("error", "Cargo did not take some of the audit's records, or does not say how they are.")


class Step(NamedTuple):
    """Some prompts to get answered, and what to tell the user of it."""

    page: Page
    packer: Packer
    notice: str


class Forecast(NamedTuple):
    """How new rows would be asked."""

    size: int
    sample: int
    """How many an audit would ask alone first. 0 if none is due."""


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
        self._subject = digest(definition.settings, asked.template or asked.id, asked.shape)
        self._last_keys: list[bytes] = []

    def packer(self) -> Packer:
        """For the rows that are left once there is no further step."""
        return Packer(self._sizes().allowed, self.limits.characters)

    def forecast(self, rows: int) -> Forecast:
        sizes = self._sizes()
        size = (rows and self._resumed(sizes, self._waves())) or sizes.to_audit(rows)
        if not size:
            return Forecast(sizes.allowed, 0)
        return Forecast(size, SAMPLE_PER_PACK * first_wave(self._target, sizes.risk(size)))

    def audit(self) -> tuple[Audit | None, float | None]:
        """The audit so far, and the price of a single row that it found."""
        if (verdict := (sizes := self._sizes()).shown) is None:
            return None, None
        examples = self._prompts_of({bytes.fromhex(key) for key, *_ in verdict.disagreements})
        return describe(sizes, examples), verdict.price

    def next_step(self) -> Step | Stop | None:
        """What the audit needs next, or None once it needs nothing. Verdicts are stored on the way."""
        step = self._plan() if self._target else None
        is_repeat = isinstance(step, Step) and step.page[0] == self._last_keys
        return _NO_PROGRESS if is_repeat else step

    def took(self, step: Step) -> None:
        """Note that a run has seen a step to its end."""
        self._last_keys = step.page[0]

    def _plan(self) -> Step | Stop | None:
        if step := self._trials_in_flight():
            return step
        waves = self._waves()
        # Another worker may have decided before all of these trials were back.
        for verdict in (sizes := self._sizes()).applying:
            if wave := waves.get(verdict.size):
                self._audits.file(wave.trials, sizes.allows(verdict), verdict.decided_at, self._policy)
        while sizes.allowed < sizes.limit and (rows := sum(1 for _ in self._unsent())):
            if (size := self._resumed(sizes, waves) or sizes.to_audit(rows)) is None:
                break
            if next_step := self._advance(size, waves.get(size) or Wave([], self._policy), sizes.risk(size)):
                return next_step
            sizes = self._sizes()
        return None

    def _resumed(self, sizes: Sizes, waves: dict[int, Wave]) -> int | None:
        """A size whose audit was cut short, or whose answers would pass as this run compares them."""
        decided = {verdict.size for verdict in sizes.verdicts}
        for size in filter(sizes.is_open, sorted(waves, reverse=True)):
            if size not in decided:
                return size
            if lower_bound(self._compare(waves[size]).scores, sizes.risk(size)) >= self._target:
                return size
        return None

    def _advance(self, size: int, wave: Wave, risk: float) -> Step | Stop | None:
        """The next step in the audit of one size. None once its verdict is stored."""
        if step := self._more_packs(size, first_wave(self._target, risk) - wave.packs):
            return step
        if next_step := self._sample_step(wave):
            return next_step
        found = self._compare(wave)
        outcome, more_packs = decide(found.scores, self._target, risk)
        if outcome != "passed" and 2 * len(found.scores) <= wave.packs:
            outcome = "undecided"  # Failing packs may be an outage, which says nothing of the model.
        elif step := self._more_packs(size, more_packs):
            return step
        self._conclude(size, wave, found, outcome, lower_bound(found.scores, risk))
        return None

    def _conclude(
        self,
        size: int,
        wave: Wave,
        found: Comparison,
        outcome: Literal["passed", "failed", "undecided"],
        bound: float,
    ) -> None:
        extra = found.singles if outcome == "passed" else found.singles + wave.trials
        verdict = Verdict(
            subject=self._subject,
            size=size,
            comparison=self._agreement.name,
            target=self._target,
            outcome=outcome,
            sample=found.sample,
            agreed=found.agreed,
            bound=bound,
            credits=sum(each.credits or 0 for each in extra),
            price=found.price,
            disagreements=found.disagreements,
            decided_at=self._job.now(),
        )
        self._audits.file(wave.trials, outcome == "passed", verdict.decided_at, self._policy)
        self._audits.add(verdict)

    def _trials_in_flight(self) -> Step | None:
        """Those of one size. They are waited for, so that no verdict goes by the quicker packs alone."""
        trials = [key for key in self._job.open_keys() if is_trial(key)]
        ours = [key for key in trials if prefix_of(key) == trial_prefix(self._subject, size_tried(key))]
        prompts = self._prompts_of(set(map(row_key, ours)))
        if not (ours := [key for key in ours if row_key(key) in prompts]):
            return None
        size = max(map(size_tried, ours))
        return self._wave_step(
            size, sorted((row_key(k), prompts[row_key(k)]) for k in ours if size_tried(k) == size)
        )

    def _more_packs(self, size: int, packs: int) -> Step | None:
        rows = list(islice(self._unsent(trial_prefix(self._subject, size)), max(0, packs) * size))
        return self._wave_step(size, rows) if rows else None

    def _wave_step(self, size: int, rows: list[tuple[bytes, str]]) -> Step:
        prefix, packer = (
            trial_prefix(self._subject, size),
            Packer(size, self.limits.characters, is_audit=True),
        )
        page = [prefix + key for key, _ in rows], [prompt for _, prompt in rows]
        return Step(page, packer, f"Auditing packs of {size}: a wave of {len(rows):,} rows.")

    def _sample_step(self, wave: Wave) -> Step | Stop | None:
        policy, rows = self._policy, self._answers.of(wave.sample)
        if due := self._prompts_of({key for key in wave.sample if policy.needs_sending(rows.get(key))}):
            notice = f"Asking {len(due):,} of the wave's rows alone, to compare the answers."
            return Step((list(due), list(due.values())), Packer(), notice)
        failures = FailureRate(len(rows) or 1)
        for row in rows.values():
            failures.add(row.answered_at >= policy.started_at and not policy.has_answer(row))
        if failures.is_past(0):
            return Stop("failures", f"{failures} records failed, so no more were sent.")
        return None

    def _compare(self, wave: Wave) -> Comparison:
        return wave.compare(self._answers.of(wave.sample), self._agreement)

    def _sizes(self) -> Sizes:
        return Sizes(
            self._audits.verdicts(self._subject), self.limits.rows, self._agreement.name, self._target
        )

    def _waves(self) -> dict[int, Wave]:
        by_size: defaultdict[int, list[Answer]] = defaultdict(list)
        for trial in self._audits.trials(self._subject):
            by_size[size_tried(trial.key)].append(trial)
        return {size: Wave(trials, self._policy) for size, trials in by_size.items()}

    def _unsent(self, untried: bytes | None = None) -> Iterator[tuple[bytes, str]]:
        """The rows that need sending, each once and in mixed order.

        Args:
            untried: Only those that have had no trial with this prefix.
        """
        in_flight, last = self._job.open_keys(), None
        for keys, prompts in self._intake.shuffled:
            stored = self._answers.of(keys)
            trials = self._job.answers([untried + key for key in keys]) if untried else {}
            for key, prompt in zip(keys, prompts, strict=True):
                is_due = key != last and key not in in_flight and self._policy.needs_sending(stored.get(key))
                if is_due and not (untried and self._was_tried(trials.get(untried + key))):
                    yield key, prompt
                last = key

    def _was_tried(self, trial: Answer | None) -> bool:
        if trial is None or self._policy.is_expired(trial):
            return False
        return trial.status not in RESUMED or not self._policy.needs_sending(trial)

    def _prompts_of(self, keys: Collection[bytes]) -> dict[bytes, str]:
        """The prompts of those keys that the input has."""
        pages: Iterable[Page] = self._intake.prompts if keys else ()
        return {key: prompt for page in pages for key, prompt in zip(*page, strict=True) if key in keys}
