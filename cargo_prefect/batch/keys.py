"""The keys of rows, of the audit's trials, and of packs. They are a stored format.

A trial is a row in one of the audit's packs. Its key is the row's behind a prefix, so that its answer is
stored like any other, and is not the row's answer until the audit has passed.
"""

import base64
import hashlib
from collections.abc import Callable, Iterable, Sequence

from cargo_prefect.chat.pack import prompts_in_pack

KEY_BYTES, PREFIX_BYTES = 16, 8
TRIAL_MARK = b"\xff\xff"
"""Starts every prefix, so that trials sort behind nearly all rows."""

_SUBJECT_BYTES, _SIZE_BYTES = 4, 2
_ID_LENGTH = 5


def keyer(salt: str) -> Callable[[str], bytes]:
    """The function that gives a prompt's key. The salt stands for the agent's settings and the schema."""
    prefix = f"{salt}\n".encode()
    return lambda prompt: hashlib.sha256(prefix + prompt.encode("utf-8", "surrogatepass")).digest()[
        :KEY_BYTES
    ]


def subject_start(subject: str) -> bytes:
    """How the prefixes start in the audits of `subject`, a digest of the settings, prompt and schema."""
    return TRIAL_MARK + bytes.fromhex(subject)[:_SUBJECT_BYTES]


def trial_prefix(start: bytes, size: int) -> bytes:
    return start + size.to_bytes(_SIZE_BYTES)


def size_in(prefix: bytes) -> int:
    return int.from_bytes(prefix[-_SIZE_BYTES:])


def is_trial(key: bytes) -> bool:
    return len(key) > KEY_BYTES


def prefix_of(key: bytes) -> bytes:
    """Empty, unless the key is a trial's."""
    return key[:-KEY_BYTES]


def row_key(key: bytes) -> bytes:
    return key[-KEY_BYTES:]


def pack_key(keys: Iterable[bytes]) -> bytes:
    """The key of the message that holds these rows."""
    return hashlib.sha256(b"".join(sorted(keys))).digest()[:KEY_BYTES]


def keys_in_pack(text: str, salt: str, prefix: bytes) -> list[bytes]:
    """The keys of the rows in a pack's message, as Cargo shows it."""
    key_of = keyer(salt)
    return [prefix + key_of(prompt) for prompt in prompts_in_pack(text)]


def item_ids(keys: Sequence[bytes]) -> list[str]:
    """The ids that rows have in their pack: the ends of their keys, as short as tells them apart.

    So any worker can read a reply, and no row's text can name another row.
    """
    spelt = [base64.b32encode(row_key(key)[::-1]).decode().lower() for key in keys]
    length = _ID_LENGTH
    while len({text[:length] for text in spelt}) < len(set(spelt)):
        length += 1
    return [text[:length] for text in spelt]
