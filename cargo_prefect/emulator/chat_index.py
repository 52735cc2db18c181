"""Look-ups over many chats, so that `chats/list` does not visit them all."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Protocol

FINAL = frozenset({"success", "error", "cancelled"})
_CREATED = attrgetter("created_ms")
_POSITION = attrgetter("position")


class Indexed(Protocol):
    """What the index needs of a chat."""

    uuid: str
    name: str | None
    position: int
    created_ms: int

    @property
    def busy(self) -> bool: ...

    def status(self, now: float) -> str | None: ...


class ChatIndex[C: Indexed]:
    def __init__(self) -> None:
        self.by_uuid: dict[str, C] = {}
        self.deleted: dict[str, C] = {}
        self._all: list[C] = []
        self._folded_names: list[str] = []
        self._by_name: dict[str | None, list[C]] = {}
        self._by_substring: dict[str, tuple[int, list[C]]] = {}
        self._open: set[C] = set()
        self._failed: set[C] = set()

    def add(self, chat: C) -> None:
        chat.position = len(self._all)
        self.by_uuid[chat.uuid] = chat
        self._all.append(chat)
        self._folded_names.append((chat.name or "").lower())
        self._by_name.setdefault(chat.name, []).append(chat)

    def rename(self, chat: C, name: str | None) -> None:
        self._by_name[chat.name].remove(chat)
        chat.name = name
        self._by_name[name] = sorted([*self._by_name.get(name, []), chat], key=_POSITION)
        self._folded_names[chat.position] = (name or "").lower()
        self._by_substring.clear()

    def stir(self, chat: C) -> None:
        """Notes that the chat has a new last message."""
        self._open.add(chat)
        self._failed.discard(chat)

    def candidates(
        self,
        now: float,
        name: str | None,
        substring: bool,
        statuses: list[str] | None,
        after_ms: int | None,
        before_ms: int | None,
    ) -> list[C]:
        """Chats with that name and age, oldest first. The caller checks status and deletion."""
        if statuses and "success" not in statuses and (name is None or substring):
            needle = (name or "").lower()
            unsuccessful = self._unsuccessful(now, with_failed=not FINAL.isdisjoint(statuses))
            chats = sorted(
                (c for c in unsuccessful if needle in self._folded_names[c.position]), key=_POSITION
            )
        elif name is None:
            chats = self._all
        else:
            chats = self._containing(name.lower()) if substring else self._by_name.get(name, [])
        start = 0 if after_ms is None else bisect_right(chats, after_ms, key=_CREATED)
        end = len(chats) if before_ms is None else bisect_left(chats, before_ms, key=_CREATED)
        return chats if end - start == len(chats) else chats[start:end]

    def _unsuccessful(self, now: float, *, with_failed: bool) -> set[C]:
        for chat in list(self._open):
            status = chat.status(now)
            if status in FINAL and not chat.busy:
                self._open.remove(chat)
                if status != "success":
                    self._failed.add(chat)
        return self._open | self._failed if with_failed else self._open

    def _containing(self, needle: str) -> list[C]:
        if len(self._by_substring) > 1000:
            self._by_substring.clear()
        searched, found = self._by_substring.get(needle, (0, []))
        names = enumerate(self._folded_names[searched:], searched)
        found += [self._all[position] for position, name in names if needle in name]
        self._by_substring[needle] = (len(self._all), found)
        return found
