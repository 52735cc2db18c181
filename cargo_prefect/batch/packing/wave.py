"""Comparing the audit's packed answers with single ones. There is no I/O here."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from cargo_prefect.api.batches import RECORD_FEE
from cargo_prefect.batch.answers import RESUMED, Answer, Policy, decode
from cargo_prefect.batch.keys import row_key
from cargo_prefect.batch.packing.statistics import SAMPLE_PER_PACK, PackScore

_EXAMPLES, _EXAMPLE_CHARACTERS = 5, 500


@dataclass
class Comparison:
    """How the sample's packed answers compare with its single ones."""

    scores: list[PackScore] = field(default_factory=list)
    sample: int = 0
    agreed: int = 0
    singles: list[Answer] = field(default_factory=list)
    disagreements: list[list[str]] = field(default_factory=list)

    @property
    def price(self) -> float | None:
        """Of a row that is asked alone, without the server route's fee."""
        costs = [
            each.credits - RECORD_FEE * (not each.chat) for each in self.singles if each.credits is not None
        ]
        return max(0.0, fmean(costs)) if costs else None


class Wave:
    """The packs that the audit of one size has had back, and the rows of each that are asked alone too."""

    def __init__(self, trials: Iterable[Answer], policy: Policy) -> None:
        self._policy = policy
        self.trials = [each for each in trials if each.status not in RESUMED and not policy.is_expired(each)]
        packs: defaultdict[str | None, list[Answer]] = defaultdict(list)
        for trial in self.trials:
            packs[trial.pack].append(trial)
        self.packs = len(packs)
        self._largest = max(map(len, packs.values()), default=1)
        self._usable = [[each for each in pack if each.status == "answered"] for pack in packs.values()]
        # A pack with no usable answer is sampled too, which shows whether its rows fail alone as well.
        self._sampled = [
            _sample(usable or pack) for usable, pack in zip(self._usable, packs.values(), strict=True)
        ]
        self.sample = [row_key(trial.key) for sampled in self._sampled for trial in sampled]

    def compare(self, rows: Mapping[bytes, Answer], agree: Callable[[str, str], bool]) -> Comparison:
        """Compare the sampled trials with the answers that their rows got alone."""
        found = Comparison()
        for usable, sampled in zip(self._usable, self._sampled, strict=True):
            agreed = []
            for trial in sampled if usable else ():
                if single := self._single(rows.get(row_key(trial.key))):
                    texts = [decode(trial.text) or "", decode(single.text) or ""]
                    agreed.append(agree(*texts))
                    found.singles.append(single)
                    if not agreed[-1] and len(found.disagreements) < _EXAMPLES:
                        found.disagreements.append(
                            [single.key.hex(), *(t[:_EXAMPLE_CHARACTERS] for t in texts)]
                        )
            if agreed:
                found.scores.append(PackScore(fmean(agreed), len(usable) / self._largest))
                found.sample, found.agreed = found.sample + len(agreed), found.agreed + sum(agreed)
        return found

    def _single(self, row: Answer | None) -> Answer | None:
        alone = (each for each in (row.history() if row else ()) if each.pack is None)
        return next((each for each in alone if self._policy.has_answer(each)), None)


def _sample(trials: list[Answer]) -> list[Answer]:
    """A uniform sample, alike on all workers. It goes by the keys' ends, as their starts set the order."""
    return sorted(trials, key=lambda trial: trial.key[::-1])[:SAMPLE_PER_PACK]
