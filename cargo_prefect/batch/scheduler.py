"""Which of a run's keys are waiting, under way or left to others. It does no I/O and has no clock.

The journal decides who may send a key. This table makes sure that one run asks for each key until it has
an outcome or is given up, and never while it already has an attempt at it.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from itertools import islice
from typing import Literal, NamedTuple

from cargo_prefect.batch.attempt import Attempt
from cargo_prefect.batch.options import Via
from cargo_prefect.chat.post import MAX_SENDS

StopReason = Literal["cap", "credits", "failures", "cancelled", "error"]

_QUEUED_KEYS = 20_000
_QUEUED_CHARACTERS = 16_000_000


class Stop(NamedTuple):
    """Why a run starts nothing more. What is under way is still collected, unless it was cancelled."""

    reason: StopReason
    message: str


class Lane(NamedTuple):
    """The queue of the keys that go by one route, in packs of up to one size."""

    size: int
    route: Via


_lane = cache(Lane)


class State(Enum):
    QUEUED = auto()
    """Waiting to be claimed."""
    OPEN = auto()
    """In an attempt that this run holds."""
    TO_CHECK = auto()
    """Another run has it, or an attempt has just left it. The journal will say whether it needs sending."""
    ABANDONED = auto()
    """In an attempt that Cargo will not report on, which is left for a later run."""


@dataclass(slots=True)
class _Entry:
    state: State
    prompt: str
    """Empty for a key that was taken over, until its row is met."""
    attempts: int = 0
    """More than one only where a run with another journal asked it again."""
    lane: Lane | None = None
    """While it is queued."""


class Scheduler:
    """One table from a key to its state. A key with nothing left to do is not in it."""

    def __init__(self, run: str, total: int, main_route: Via) -> None:
        self._run, self._main_route, self._total = run, main_route, total
        self.unread = total
        """Rows of the input that have not been offered yet."""
        self.stop: Stop | None = None
        self._table: dict[bytes, _Entry] = {}
        # Indexes of the table, which only `_set` writes.
        self._queues: defaultdict[Lane, OrderedDict[bytes, str]] = defaultdict(OrderedDict)
        self._to_check: dict[bytes, str] = {}
        self._queued_characters = self._abandoned = 0
        self._attempts: dict[str, int] = {}
        """The most rows in a message of each open attempt."""
        self._inherited: deque[Attempt] = deque()
        self._sends: Counter[bytes] = Counter()

    def state_of(self, key: bytes) -> State | None:
        return entry.state if (entry := self._table.get(key)) else None

    @property
    def open_attempts(self) -> int:
        return len(self._attempts)

    @property
    def has_queued(self) -> bool:
        return any(self._queues.values())

    @property
    def has_abandoned(self) -> bool:
        return self._abandoned > 0

    @property
    def is_over(self) -> bool:
        """Whether the run has nothing more to wait for."""
        waiting = self.unread or self.has_queued or self._to_check
        return not self._attempts and bool(self.stop or not waiting)

    @property
    def done(self) -> int:
        """Roughly how many rows need nothing more."""
        return max(0, self._total - self.unread - len(self._table) + self._abandoned)

    def stop_for(self, stop: Stop) -> None:
        """Start nothing more. The first reason stands, except that a cancellation overrides any other."""
        if self.stop is None or stop.reason == "cancelled":
            self.stop = stop

    def wants_rows(self, wanted: int) -> bool:
        """Whether to read on: the main route has fewer than `wanted` queued, and memory allows."""
        queued = sum(len(queue) for lane, queue in self._queues.items() if lane.route == self._main_route)
        return bool(self.unread) and not (self.stop or self._is_full) and queued < wanted

    @property
    def _is_full(self) -> bool:
        queued = sum(map(len, self._queues.values()))
        return queued >= _QUEUED_KEYS or self._queued_characters >= _QUEUED_CHARACTERS

    def offer(self, keys: list[bytes], prompts: list[str], sizes: Sequence[int]) -> None:
        """Take in a page of the input.

        Args:
            sizes: For each key, the largest pack that it may go in. 0 if the journal has a usable outcome.
        """
        self.unread -= len(keys)
        for key, prompt, size in zip(keys, prompts, sizes, strict=True):
            if (entry := self._table.get(key)) is not None:
                entry.prompt = prompt
            elif size:
                self._set(key, State.QUEUED, prompt, size)

    def to_check(self) -> list[bytes]:
        return list(self._to_check)

    def checked(self, keys: list[bytes], sizes: Sequence[int]) -> None:
        """Queue those of `to_check` that still need sending, and drop the others. See `offer`."""
        for key, size in zip(keys, sizes, strict=True):
            if (prompt := self._to_check.get(key)) is not None:
                self._set(key, State.QUEUED if size else None, prompt, size)

    def lanes(self) -> list[Lane]:
        """Those that have keys to claim. Smaller packs go first, so that rows which fail are soon alone."""
        return [] if self.stop else sorted(lane for lane, queue in self._queues.items() if queue)

    def queued_prompts(self, lane: Lane) -> Iterable[str]:
        return self._queues[lane].values()

    def candidates(self, lane: Lane, count: int) -> dict[bytes, str]:
        """The next keys to claim from a lane, with their prompts."""
        return {} if self.stop else dict(islice(self._queues[lane].items(), count))

    def is_last(self, lane: Lane, count: int) -> bool:
        """Whether `count` keys are all that a lane will get, so that a pack need not wait to be filled."""
        if count < len(self._queues[lane]):
            return False
        has_larger = any(other.size > lane.size and queue for other, queue in self._queues.items())
        may_get_more = (
            self.unread or has_larger or any(size >= 2 * lane.size for size in self._attempts.values())
        )
        return self._is_full or not may_get_more

    def claimed(
        self, attempts: list[Attempt], done: Iterable[bytes], busy: Iterable[bytes], stuck: Iterable[bytes]
    ) -> None:
        """Take in what the journal made of some candidates, and give each new attempt its prompts."""
        for keys, state in ((done, None), (busy, State.TO_CHECK), (stuck, State.ABANDONED)):
            for key in keys:
                if (entry := self._table.get(key)) and entry.state is State.QUEUED:
                    self._set(key, state, entry.prompt)
        for attempt in attempts:
            attempt.prompts = [self._table[key].prompt for key in attempt.keys]
            self.opened(attempt)

    def opened(self, attempt: Attempt) -> None:
        self._attempts[attempt.id] = max(map(len, attempt.packs or ()), default=1)
        for key in attempt.keys:
            entry = self._table.get(key)
            self._set(key, State.OPEN, entry.prompt if entry else "").attempts += 1

    def took_over(self, attempts: Iterable[Attempt]) -> None:
        """Take in the attempts of runs that have ended. They wait for `next_inherited`."""
        for attempt in attempts:
            self.opened(attempt)
            self._inherited.append(attempt)

    def next_inherited(self) -> Attempt | None:
        return self._inherited.popleft() if self._inherited else None

    def may_send_again(self, attempt: Attempt) -> bool:
        """Count a request that did not land. False once one of its keys has had `MAX_SENDS` of them."""
        self._sends.update(attempt.keys)
        return all(self._sends[key] < MAX_SENDS for key in attempt.keys)

    def ended(
        self, attempt: Attempt, *, has_outcomes: bool, again: Mapping[bytes, int] | None = None
    ) -> None:
        """Take in an attempt's end, once the journal has it.

        The outcomes of this run's own attempts are final, apart from the keys to ask `again` in packs of
        these sizes. Another run's outcomes may be failures to ask again.
        """
        is_final = has_outcomes and attempt.sender.id == self._run
        self._close(attempt, None if is_final else State.TO_CHECK)
        if is_final and again:
            prompt_of = dict(zip(attempt.keys, attempt.prompts, strict=True))
            for key in again.keys() - self._table.keys():
                self._set(key, State.QUEUED, prompt_of[key], again[key])

    def abandoned(self, attempt: Attempt) -> None:
        self._close(attempt, State.ABANDONED)

    def _close(self, attempt: Attempt, state: State | None) -> None:
        del self._attempts[attempt.id]
        for key in attempt.keys:
            entry = self._table[key]
            entry.attempts -= 1
            if not entry.attempts:
                self._set(key, state if entry.prompt or state is State.ABANDONED else None, entry.prompt)

    def _lane_of(self, prompt: str, size: int) -> Lane:
        # Cargo evaluates {{ }} in a batch's records, and there is no escape for it.
        return _lane(size, "chat" if "{{" in prompt else self._main_route)

    def _set(self, key: bytes, state: State | None, prompt: str, size: int = 1) -> _Entry:
        """Move a key to `state`, or out of the table. `size` is that of its lane, if it is queued."""
        entry = self._table.get(key)
        if entry is None:
            entry = self._table[key] = _Entry(State.OPEN, prompt)
        elif entry.state is State.QUEUED and entry.lane:
            self._queued_characters -= len(self._queues[entry.lane].pop(key))
        elif entry.state is State.TO_CHECK:
            del self._to_check[key]
        elif entry.state is State.ABANDONED:
            self._abandoned -= 1
        if state is None:
            return self._table.pop(key)
        entry.state = state
        if state is State.QUEUED:
            entry.lane = self._lane_of(prompt, size)
            self._queues[entry.lane][key] = prompt
            self._queued_characters += len(prompt)
        elif state is State.TO_CHECK:
            self._to_check[key] = prompt
        elif state is State.ABANDONED:
            self._abandoned += 1
        return entry
