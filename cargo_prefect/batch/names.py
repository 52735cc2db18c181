"""The names of a job's chats and files on Cargo. They are a stored format: later releases must read them."""

import re
from typing import NamedTuple

from cargo_prefect.chat.handle import digest

_TERM = re.compile(r"([teTE])([0-9a-f]+)\+([0-9]+)")


class Term(NamedTuple):
    """Until when a run may send, on Cargo's clock."""

    until: int
    settle: int
    """How long after that its last requests may still land."""
    is_reported: bool = False
    """It has ended, and told its user of its failures."""
    is_hidden: bool = False
    """Cargo hides its answered chats from other workers, or did so in the job's last run."""

    def __str__(self) -> str:
        letter = "e" if self.is_reported else "t"
        return f"{letter.upper() if self.is_hidden else letter}{self.until:x}+{min(self.settle, 9999)}"


class LeaseName(NamedTuple):
    """What a lease's chat says of its run."""

    route: str
    """`chat`, or for a run by server the salt of its keys. Format 1 wrote `server`."""
    scope: str
    settings: str
    generation: str
    state: str
    """A `Term`. Format 1 wrote `begun` or `ended`."""
    way: str = ""
    """As in `PromptVersion`. Format 1 wrote none."""

    @property
    def term(self) -> Term | None:
        if not (match := _TERM.fullmatch(self.state)):
            return None
        return Term(int(match[2], 16), int(match[3]), match[1] in "eE", match[1].isupper())

    @property
    def is_reported(self) -> bool:
        return term.is_reported if (term := self.term) else self.state == "ended"

    @property
    def salt(self) -> str | None:
        return None if self.route in ("chat", "server") else self.route


class BatchName(NamedTuple):
    """What a run's note says of a batch whose records do not show whose they are."""

    attempt: str
    uuid: str
    contents: str


class PackName(NamedTuple):
    """What a pack's chat is named for. Its rows' keys follow from this and from its message."""

    key: bytes
    prefix: bytes
    """Of its rows' keys, if they are the audit's trials."""
    salt: str


class Names:
    """Makes and reads one job's names."""

    def __init__(self, job: str) -> None:
        self._tag = digest(job)[:16]
        self.marker = f"cargo-prefect job {job[:40].strip()} {self._tag}"
        """Each run that sends leaves a chat of this name, so one look-up tells whether any has."""
        self.cancelled = f"cargo-prefect cancel {self._tag}"
        """Left by `jobs cancel`, which every run of the job heeds."""
        self.interrupted = f"cargo-prefect interrupt {self._tag}"
        """Left by a run that cancels its own work, so that the rows resume on any worker."""
        self.reused = f"cargo-prefect reuse {self._tag}"
        """Left at the job's first `reuse`, for a worker that finds no checkpoint to say what was reused."""
        self.forgotten = f"cargo-prefect forgotten {self._tag}"
        self.folder = f"cargo-prefect/jobs/{self._tag}/"

    def passed(self, prefix: bytes) -> str:
        """Left by an audit that has passed, for a worker that finds no checkpoint to say so."""
        return f"cargo-prefect passed {self._tag} {prefix.hex()}"

    def record(self, run: str, key: bytes) -> str:
        return f"cargo-prefect {self._tag} {run} {key.hex()}"

    def pack(self, run: str, pack: PackName) -> str:
        return f"cargo-prefect {self._tag} {run} pack {pack.key.hex()}{pack.prefix.hex()} {pack.salt}"

    def lease(self, run: str, lease: LeaseName) -> str:
        return f"cargo-prefect {self._tag} {run} {' '.join(lease)}".rstrip()

    def batch(self, run: str, batch: BatchName) -> str:
        return f"cargo-prefect {self._tag} {run} {' '.join(batch)}"

    def parse(self, name: str | None) -> tuple[str, bytes | PackName | LeaseName | BatchName] | None:
        """The run that made a chat, and its record's key, pack, lease or batch. None for another job's."""
        match (name or "").split(" "):
            case ["cargo-prefect", self._tag, run, key] if re.fullmatch("[0-9a-f]{32}", key):
                return run, bytes.fromhex(key)
            case ["cargo-prefect", self._tag, run, "pack", keys, salt] if re.fullmatch(
                "([0-9a-f]{2}){16,}", keys
            ):
                return run, PackName(bytes.fromhex(keys[:32]), bytes.fromhex(keys[32:]), salt)
            case ["cargo-prefect", self._tag, run, *words] if len(words) in (5, 6):
                return run, LeaseName(*words)
            case ["cargo-prefect", self._tag, run, *words] if len(words) == len(BatchName._fields):
                return run, BatchName(*words)
        return None
