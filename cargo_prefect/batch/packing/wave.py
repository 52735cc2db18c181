"""The packs that the audit of one size has had back, and their sample. There is no I/O here."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from statistics import fmean

from cargo_prefect.api.batches import RECORD_FEE
from cargo_prefect.batch.answers import RESUMED, Answer, Policy, decode
from cargo_prefect.batch.journal.audits import ComparedPack, Findings, Pair
from cargo_prefect.batch.keys import row_key
from cargo_prefect.batch.packing.statistics import SAMPLE_PER_PACK


class Wave:
    """One size's trials, by pack."""

    def __init__(self, trials: Iterable[Answer], policy: Policy) -> None:
        self._policy = policy
        packs: defaultdict[str, list[Answer]] = defaultdict(list)
        self._credits = 0.0
        for trial in trials:
            self._credits += sum(each.credits or 0 for each in trial.history())
            if trial.status not in ("interrupted", "not_sent", "refused") and not policy.is_expired(trial):
                packs[trial.pack or ""].append(trial)
        usable = {name: [each for each in pack if each.status == "answered"] for name, pack in packs.items()}
        self._usable = {name: answered for name, answered in usable.items() if answered}
        # Those that failed before this call may have met an outage, so they are not held against the size.
        failed = [
            p for name, p in packs.items() if not usable[name] and p[0].answered_at >= policy.started_at
        ]
        self.failed_packs = len(failed)
        self.samples = [list(map(_row, _sample(pack))) for pack in self._usable.values()]
        """For each pack that has usable answers, the rows that are asked alone too."""
        self.rows_to_ask = [key for sample in self.samples for key in sample]
        """Those, and a few of each failed pack, which show whether its rows fail alone as well."""
        self.rows_to_ask += [_row(trial) for pack in failed for trial in _sample(pack)]

    def findings(
        self, prefix: bytes, rank: int, rows: Mapping[bytes, Answer], known: Findings | None, now: float
    ) -> Findings:
        """What is `known` of the audit, with what can be compared now that `rows` have these outcomes."""
        packs = {pack.name: pack for pack in known.packs} if known else {}
        for new in self._compare(rows):
            # A refresh may have replaced some of a known pack's single answers.
            if len(new.pairs) >= len(packs.get(new.name, new).pairs):
                packs[new.name] = new
        credits, price = self._sample_costs(rows)
        if known:
            credits, price = max(credits, known.sample_credits), price or known.price
        return Findings(prefix.hex(), rank, list(packs.values()), credits, self._credits, price, now)

    def count_comparable(self, findings: Findings, due: Collection[bytes]) -> int:
        """How many packs have been compared, or will be once the `due` rows are asked.

        Another worker's pack may hold only rows that this one's input lacks.
        """
        compared = {bytes.fromhex(pair.key) for pack in findings.packs for pair in pack.pairs}
        waiting = (sample for sample in self.samples if compared.isdisjoint(sample))
        return len(findings.packs) + sum(any(key in due for key in sample) for sample in waiting)

    def _compare(self, rows: Mapping[bytes, Answer]) -> list[ComparedPack]:
        """Pair the sampled trials with what their rows got alone, as far as they have been asked."""
        compared = []
        for name, usable in self._usable.items():
            pairs = [
                Pair(
                    _row(trial).hex(),
                    decode(trial.text) or "",
                    decode(single.text) if single.status == "answered" else None,
                )
                for trial in _sample(usable)
                if (single := self._single(trial, rows))
            ]
            if pairs:
                compared.append(ComparedPack(name, usable[0].pack_size or len(usable), len(usable), pairs))
        return compared

    def _sample_costs(self, rows: Mapping[bytes, Answer]) -> tuple[float, float | None]:
        """What the single answers cost, and the price of one without the server route's fee."""
        singles = (self._single(trial, rows) for usable in self._usable.values() for trial in _sample(usable))
        paid = [(each, each.credits) for each in singles if each and each.credits is not None]
        prices = [cost - RECORD_FEE * (not each.chat) for each, cost in paid if each.status == "answered"]
        return sum(cost for _, cost in paid), max(0.0, fmean(prices)) if prices else None

    def _single(self, trial: Answer, rows: Mapping[bytes, Answer]) -> Answer | None:
        """The row's newest outcome alone. A failure that its trial has replaced is stored as unused."""
        history = row.history() if (row := rows.get(_row(trial))) else []
        alone = (each for each in history if each.pack is None and not self._policy.is_expired(each))
        return next((each for each in alone if each.status == "unused" or each.status not in RESUMED), None)


def _row(trial: Answer) -> bytes:
    return row_key(trial.key)


def _sample(trials: list[Answer]) -> list[Answer]:
    """A uniform sample, alike on all workers. It goes by the keys' ends, as their starts set the order."""
    return sorted(trials, key=lambda trial: trial.key[::-1])[:SAMPLE_PER_PACK]
