"""Which pack size a job may use, and which is worth auditing next. There is no I/O here."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from cargo_prefect.batch.packing.statistics import SAMPLE_PER_PACK, first_wave, risk_of
from cargo_prefect.batch.packing.verdict import Verdict

# The rows must make this many times the first wave's packs, so that an audit can take a second wave.
_SPARE_PACKS = 1.3
# An audit must save this many times the messages that its sample takes.
_RETURN = 2


@dataclass(frozen=True)
class Sizes:
    """A job's verdicts, as they bear on one run."""

    verdicts: dict[int, Verdict]
    """By size, oldest first."""
    limit: int
    """The largest size that the user and the model allow."""
    target: float

    @property
    def best(self) -> Verdict | None:
        """The verdict on the largest packs that have been shown to meet the target."""
        passed = (verdict for verdict in self.verdicts.values() if verdict.passed)
        return max(passed, key=lambda verdict: verdict.size_shown, default=None)

    @property
    def shown(self) -> Verdict | None:
        """The verdict that explains the size which is allowed."""
        return self.best or next(reversed(self.verdicts.values()), None)

    @property
    def allowed(self) -> int:
        """The largest size that needs no further audit."""
        return self.limit if not self.target else min(self.limit, self.best.size_shown if self.best else 1)

    def is_open(self, size: int) -> bool:
        """Whether a size is larger than the one allowed, and neither has passed nor is ruled out."""
        has_passed = size in self.verdicts and self.verdicts[size].passed
        return self.allowed < size and not has_passed and all(size < failed for failed in self._failed)

    def rank(self, size: int | None = None) -> int:
        """How many sizes were looked at before this one, or before a new one."""
        looked_at = {each: verdict.findings.rank for each, verdict in self.verdicts.items() if verdict.sample}
        return looked_at.get(size or 0, len(looked_at))

    def first_wave(self, size: int | None = None) -> int:
        return first_wave(self.target, risk_of(self.rank(size)))

    def repays(self, size: int, rows: int, packs: int) -> bool:
        """Whether packing `rows` at a size saves enough to sample so many more packs."""
        return rows * (1 / self.allowed - 1 / size) >= _RETURN * SAMPLE_PER_PACK * packs

    def to_audit(self, rows: int, spent: Collection[int]) -> int | None:
        """The largest new size for which `rows` make enough packs, if its audit would repay itself.

        Args:
            spent: Sizes whose audit can go no further now. They leave open half the size, or twice it.
        """
        if not self.target:
            return None
        packs = self.first_wave()
        size = min(self.limit, rows // math.ceil(_SPARE_PACKS * packs), *(each // 2 for each in self._failed))
        for other in sorted({*spent, *self.verdicts}, reverse=True):
            if other > self.allowed and other // 2 < size < 2 * other:
                size = other // 2
        is_a_gain = size > self.allowed and size >= min(self.limit, 2 * self.allowed)
        return size if is_a_gain and self.repays(size, rows, packs) else None

    @property
    def _failed(self) -> list[int]:
        failed = (size for size, verdict in self.verdicts.items() if verdict.decision.outcome == "failed")
        return [size for size in failed if size > self.allowed]
