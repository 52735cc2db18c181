"""The rows of an input that still need sending, as the audit draws on them."""

from collections.abc import Collection, Iterator

from cargo_prefect.batch.answers import Policy
from cargo_prefect.batch.intake import Intake
from cargo_prefect.batch.journal.row_answers import RowAnswers


class PendingRows:
    """Compares an input with its job's answers. Its methods read the journal."""

    def __init__(self, intake: Intake, answers: RowAnswers, policy: Policy) -> None:
        self._intake, self._answers, self._policy = intake, answers, policy

    def each(self, untried: bytes | None = None) -> Iterator[tuple[bytes, str]]:
        """Their keys and prompts, each once and in mixed order.

        Args:
            untried: Only those that may have a trial with this prefix.
        """
        job, policy = self._answers.job, self._policy
        in_flight, last = job.open_keys(), None
        for keys, prompts in self._intake.shuffled:
            due = self._answers.to_send(keys, policy)
            trials = job.answers([untried + key for key in due]) if untried else {}
            for key, prompt in zip(keys, prompts, strict=True):
                is_due = key != last and key not in in_flight and key in due
                if is_due and (not untried or policy.needs_sending(trials.get(untried + key))):
                    yield key, prompt
                last = key

    def count(self, untried: bytes | None = None) -> int:
        return sum(1 for _ in self.each(untried))

    def among(self, keys: list[bytes]) -> dict[bytes, str]:
        """The prompts of those of some keys that need sending, or are in flight."""
        return self.prompts_of(self._answers.to_send(keys, self._policy))

    def prompts_of(self, keys: Collection[bytes]) -> dict[bytes, str]:
        """The prompts of those keys that the input has."""
        pages = self._intake.prompts if keys else ()
        return {key: prompt for page in pages for key, prompt in zip(*page, strict=True) if key in keys}
