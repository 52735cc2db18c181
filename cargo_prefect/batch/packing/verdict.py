"""Judging an audit's findings by one run's target and comparison."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median_high

from cargo_prefect.batch.journal.audits import Findings, Pair
from cargo_prefect.batch.keys import size_in
from cargo_prefect.batch.packing.statistics import Decision, PackScore, decide, lower_bound, risk_of


@dataclass(frozen=True)
class Verdict:
    """Where the audit of one pack size stands."""

    findings: Findings
    decision: Decision
    bound: float
    sample: int
    disagreements: list[Pair]

    @classmethod
    def of(cls, findings: Findings, target: float, agree: Callable[[str, str], bool]) -> Verdict:
        """A row that failed alone counts as a disagreement, since such rows may be the hard ones.

        But it may have met an outage, so a size fails only if it also does without those rows.
        """
        largest = max((pack.size for pack in findings.packs), default=1)
        strict, lenient, disagreements = [], [], []
        for pack in findings.packs:
            agreed = {
                pair: pair.single is not None and agree(pair.packed, pair.single) for pair in pack.pairs
            }
            disagreements += [pair for pair in pack.pairs if not agreed[pair]]
            strict.append(PackScore(fmean(agreed.values()), pack.usable / largest))
            if answered := [agreed[pair] for pair in pack.pairs if pair.single is not None]:
                lenient.append(PackScore(fmean(answered), pack.usable / largest))
        risk = risk_of(findings.rank)
        decision = decide(strict, target, risk)
        if decision.outcome == "failed" and (
            not lenient or decide(lenient, target, risk).outcome != "failed"
        ):
            decision = Decision("undecided")
        sample = sum(len(pack.pairs) for pack in findings.packs)
        return cls(findings, decision, lower_bound(strict, risk), sample, disagreements)

    @property
    def prefix(self) -> bytes:
        return bytes.fromhex(self.findings.prefix)

    @property
    def size(self) -> int:
        """The size that was asked for."""
        return size_in(self.prefix)

    @property
    def size_shown(self) -> int:
        """The usual size of the packs that were compared, which long rows can make smaller."""
        return median_high([pack.size for pack in self.findings.packs] or [self.size])

    @property
    def passed(self) -> bool:
        return self.decision.outcome == "passed"
