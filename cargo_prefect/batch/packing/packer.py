"""Which rows share a message in one run. There is no I/O here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from cargo_prefect.batch.answers import Answer
from cargo_prefect.batch.attempt import Attempt, Outcome
from cargo_prefect.chat.pack import INSTRUCTION, ITEM_CHARACTERS

# So many packs in a row that fail as a whole halve the size, and so many that do not double it again.
_FAILURES_TO_SHRINK, _SUCCESSES_TO_GROW = 3, 30


class Packer:
    """Groups rows into messages. With a size of 1, each row goes alone."""

    def __init__(self, size: int = 1, characters: int = 0, *, is_audit: bool = False) -> None:
        self.size, self._characters, self._is_audit = size, characters, is_audit
        self._working_size = size
        self._failures = self._successes = 0

    def size_for(self, earlier: Answer | None) -> int:
        """The largest pack in which a row may be asked, given how it has fared."""
        if earlier is None or self.size == 1 or self._is_audit:
            return self.size
        failed = (each for each in earlier.unused_around(None) if each.status == "unused" and each.pack_size)
        return min(map(self._size_after, failed), default=self.size)

    def _size_after(self, unused: Answer | Outcome) -> int:
        """The size for a row whose pack gave it no answer: at most half of that pack, and in the end 1."""
        size = self.size
        while size > max(1, (unused.pack_size or 0) // 2):
            size //= 2
        return size

    def rows_in_message(self, size: int) -> int:
        """How many rows a message gets now, of those that may go in packs of `size`."""
        return min(size, self._working_size)

    def group(
        self, keys: Sequence[bytes], prompts: Mapping[bytes, str], size: int, *, is_last: bool
    ) -> list[list[bytes]]:
        """The keys of each message. Unless `is_last`, rows that do not fill a pack are left out."""
        if size == 1:
            return [[key] for key in keys]
        packs: list[list[bytes]] = [[]]
        length = 0
        for key in keys:
            length += (more := len(prompts[key]) + ITEM_CHARACTERS)
            if packs[-1] and (len(packs[-1]) == size or length > self._characters):
                packs.append([])
                length = more
            packs[-1].append(key)
        is_full = len(packs[-1]) == size or length > self._characters
        return packs if packs[-1] and (is_full or is_last) else packs[:-1]

    def lengths(self, prompts: Iterable[str], size: int) -> Iterator[int]:
        """About how long each of the next messages is."""
        if size == 1:
            return map(len, prompts)
        packs = groupby(enumerate(prompts), lambda pair: pair[0] // size)
        return (len(INSTRUCTION) + sum(len(text) + ITEM_CHARACTERS for _, text in pack) for _, pack in packs)

    def take_in(self, attempt: Attempt, outcomes: list[Outcome]) -> dict[bytes, int]:
        """Learn from one of the run's own attempts. Returns the rows to ask again, each with its size."""
        if not attempt.packs or self._is_audit:
            return {}
        self._adjust(outcomes)
        rows = zip(attempt.keys, outcomes, strict=True)
        return {key: self._size_after(outcome) for key, outcome in rows if outcome.status == "unused"}

    def _adjust(self, outcomes: list[Outcome]) -> None:
        """Send smaller packs while those of the present size are cut off, refused or not JSON."""
        for _, rows in groupby(outcomes, lambda outcome: outcome.pack):
            *_, last = rows
            if not self._working_size // 2 < (last.pack_size or 0) <= self._working_size:
                continue
            self._failures = self._failures + 1 if last.pack_failed else 0
            self._successes = 0 if last.pack_failed else self._successes + 1
            if self._failures == _FAILURES_TO_SHRINK:
                self._working_size, self._failures = max(2, self._working_size // 2), 0
            elif self._successes == _SUCCESSES_TO_GROW:
                self._working_size, self._successes = min(self.size, 2 * self._working_size + 1), 0
