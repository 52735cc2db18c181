"""An attempt: one message or one batch, the rows that it carries, and how far it has got.

```text
claimed ──begin_sending──▶ sending ──land──▶ sent
   │                        │   │              │
   └───────release──────────┘   └───settle─────┘
              ▼                        ▼
          released                  settled
```

Only the methods here change a phase, and each refuses a step that the diagram does not have.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from cargo_prefect.batch.answers import Answer, Stored
from cargo_prefect.batch.keys import is_trial, item_ids, keyer, keys_in_pack, pack_key, prefix_of
from cargo_prefect.batch.options import Via
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.pack import pack_text


class Phase(StrEnum):
    CLAIMED = "claimed"
    """Its rows are reserved, and nothing that spends has been sent."""
    SENDING = "sending"
    """Its request may have reached Cargo."""
    SENT = "sent"
    """Cargo has it."""
    SETTLED = "settled"
    """Each of its rows has an outcome."""
    RELEASED = "released"
    """It is known not to be on Cargo, so its rows may be claimed again."""


@dataclass(frozen=True, slots=True)
class RunIdentity:
    """A run of a job, and what it sends to."""

    id: str
    scope: str
    agent: str
    release: str | None
    salt: str | None
    """Of its keys. None for another journal's unpacked run by chat, whose chats' names hold the keys."""


class Outcome(NamedTuple):
    """What one message of an attempt came to, or one row of a message."""

    status: Stored
    text: str | None = None
    error: str | None = None
    cost: float | None = None
    """None when Cargo does not say. On the server route it is a share of the batch's total."""
    dearest: float = 0.0
    """The most that one message of its batch is known to have cost."""
    pack: str | None = None
    """For a row that shared its message, that message's name."""
    pack_size: int | None = None
    pack_failed: bool = False
    """Its pack failed, or was cut off or not JSON."""
    details: dict[str, Any] | None = None
    """Its sources, tokens and score, as far as Cargo gives them."""

    @property
    def is_billed(self) -> bool:
        return self.status not in ("not_sent", "refused")


@dataclass(slots=True, eq=False)
class Attempt:
    """One request that spends, from its claim to its outcomes."""

    id: str
    """Starts with its sender's id. A batch's records carry it, so that the batch can be found again."""
    route: Via
    keys: list[bytes]
    sender: RunIdentity
    claimed_at: float
    """On Cargo's clock."""
    _phase: Phase = Phase.CLAIMED
    chat: str | None = None
    remote: str | None = None
    """The uuid of its reply, or of its batch."""
    sent_at: float | None = None
    """On Cargo's clock."""
    cancelled: bool = False
    """Its run was cancelled, so that being cancelled on Cargo is no failure of its rows."""
    adopted: bool = False
    """It was found on Cargo, where a run with another journal left it."""
    is_booked: bool = False
    """Its cost is already in its sender's total."""
    packs: list[list[bytes]] | None = None
    """The same keys, by the message that holds them. None if each row is a message of its own."""
    prompts: list[str] = field(default_factory=list)
    """One for each key, and never stored. An attempt that is taken over needs none."""
    earlier: dict[bytes, Answer] = field(default_factory=dict)
    """What its rows had come to before it was claimed."""
    left_at: float = 0.0
    """When this process began to send it, on the monotonic clock."""
    silent_for: float = 0.0
    """For how long, at least, its last owner has been unable to send it."""
    may_be_released_elsewhere: bool = False
    """A copy of the journal may have had it too, and deleted its chat on finding that empty."""

    @classmethod
    def of(
        cls, name: str, route: Via, messages: list[list[bytes]], sender: RunIdentity, now: float
    ) -> Attempt:
        """A claimed attempt with these messages, each given as the keys of its rows."""
        keys = [key for message in messages for key in message]
        return cls(name, route, keys, sender, now, packs=messages if any(map(is_pack, messages)) else None)

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def size(self) -> int:
        """How many messages it has. By server, each is one record."""
        return len(self.packs or self.keys)

    @property
    def message_keys(self) -> list[bytes]:
        return list(map(pack_key, self.packs)) if self.packs else self.keys

    @property
    def pack_names(self) -> list[str]:
        """A name for each pack that differs from that of any other ask of the same rows."""
        return [digest(self.chat or self.id, key.hex())[:16] for key in self.message_keys]

    def message_keyer(self) -> Callable[[str], bytes]:
        """The function that gives a message's key from its text, as Cargo shows that."""
        salt = self.sender.salt or ""
        if not self.packs:
            return keyer(salt)
        return lambda text: pack_key(keys_in_pack(text, salt, prefix_of(self.keys[0])))

    def texts(self) -> list[str]:
        """What each of its messages says."""
        if not self.packs:
            return self.prompts
        prompt_of = dict(zip(self.keys, self.prompts, strict=True))
        return [
            pack_text(dict(zip(item_ids(keys), map(prompt_of.__getitem__, keys), strict=True)))
            for keys in self.packs
        ]

    def begin_sending(self, chat: str | None, now: float) -> None:
        """Note that its request is about to go. The journal must have this before it does."""
        self._move(Phase.SENDING, Phase.CLAIMED)
        self.chat, self.sent_at, self.left_at = chat, now, time.monotonic()

    def land(self, remote: str | None) -> None:
        """Note that Cargo has it. A message's reply may not have begun yet, and is then noted later."""
        self._move(Phase.SENT, Phase.SENDING, Phase.SENT)
        self.remote = remote

    def settle(self) -> None:
        """End it with an outcome for each row."""
        self._move(Phase.SETTLED, Phase.SENDING, Phase.SENT)

    def release(self) -> None:
        """End it, once it is known not to be on Cargo."""
        self._move(Phase.RELEASED, Phase.CLAIMED, Phase.SENDING)

    def split(self) -> list[Attempt]:
        """Release it in favour of two claimed halves: of its messages, or of the rows in its only one."""
        self.release()
        messages = self.packs or [[key] for key in self.keys]
        if len(messages) > 1:
            halves = [messages[: len(messages) // 2], messages[len(messages) // 2 :]]
        else:
            halves = [[self.keys[: len(self.keys) // 2]], [self.keys[len(self.keys) // 2 :]]]
        prompt_of = dict(zip(self.keys, self.prompts, strict=False))
        parts = [
            Attempt.of(self.id + letter, self.route, half, self.sender, self.claimed_at)
            for letter, half in zip("ab", halves, strict=True)
        ]
        for part in parts:
            part.prompts, part.earlier = [prompt_of.get(key, "") for key in part.keys], self.earlier
        return parts

    def _move(self, to: Phase, *allowed_from: Phase) -> None:
        if self._phase not in allowed_from:
            raise RuntimeError(f"An attempt that is {self._phase} cannot become {to}.")
        self._phase = to


def is_pack(keys: list[bytes]) -> bool:
    """Whether a message with these rows has a pack's form. A trial always has, even if it is alone."""
    return len(keys) > 1 or is_trial(keys[0])
