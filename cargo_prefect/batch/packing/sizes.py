"""Which pack size a job may use, and which is worth auditing next. There is no I/O here."""

import math
from dataclasses import dataclass

from cargo_prefect.batch.journal.audits import Verdict
from cargo_prefect.batch.packing.statistics import SAMPLE_PER_PACK, first_wave, risk_of

# The rows must make this many times the first wave's packs, so that an audit can take a second wave.
_SPARE_PACKS = 1.3
# An audit must save this many times the messages that its sample takes.
_RETURN = 2


@dataclass(frozen=True)
class Sizes:
    """A job's verdicts, as they bear on one run."""

    verdicts: list[Verdict]
    limit: int
    """The largest size that the user and the model allow."""
    comparison: str
    target: float

    @property
    def best(self) -> Verdict | None:
        """The verdict on the largest size that has been shown to meet the target."""
        return max(filter(self.allows, self.applying), key=lambda verdict: verdict.size, default=None)

    @property
    def allowed(self) -> int:
        """The largest size that needs no further audit."""
        return self.limit if not self.target else min(self.limit, self.best.size if self.best else 1)

    @property
    def applying(self) -> list[Verdict]:
        """Those that compared as this run does, and that its target does not put in doubt."""
        alike = (verdict for verdict in self.verdicts if verdict.comparison == self.comparison)
        return [v for v in alike if self.allows(v) or (v.outcome != "passed" and v.target <= self.target)]

    @property
    def shown(self) -> Verdict | None:
        """The verdict that explains the size which is allowed."""
        return (self.best or next(reversed(self.applying), None)) if self.target else None

    def is_open(self, size: int) -> bool:
        """Whether a size could be used if it passed, and no verdict speaks against it."""
        return self.allowed < size <= self.limit and self._after_refusals(size) == size

    def risk(self, size: int | None = None) -> float:
        """A size's share of the chance of a false pass, by how many were tried before it."""
        tried = list(dict.fromkeys(verdict.size for verdict in self.verdicts))
        return risk_of(tried.index(size) if size in tried else len(tried))

    def to_audit(self, rows: int) -> int | None:
        """The largest open size for which `rows` make enough packs, if its audit would repay itself."""
        if not self.target:
            return None
        packs = first_wave(self.target, self.risk())
        size = self._after_refusals(min(self.limit, rows // math.ceil(_SPARE_PACKS * packs)))
        saved = rows * (1 / self.allowed - 1 / size) if size else 0
        is_worth_it = size >= min(self.limit, 2 * self.allowed) and saved >= _RETURN * SAMPLE_PER_PACK * packs
        return size if is_worth_it else None

    def allows(self, verdict: Verdict) -> bool:
        return verdict.bound >= self.target or (verdict.outcome == "passed" and verdict.target >= self.target)

    def _after_refusals(self, size: int) -> int:
        """`size`, or half of a size that has not passed. An undecided one leaves far larger ones open."""
        for verdict in sorted(self.applying, key=lambda verdict: -verdict.size):
            if verdict.size > self.allowed and (verdict.outcome == "failed" or size < 2 * verdict.size):
                size = min(size, verdict.size // 2)
        return size
