"""Remembering where each attached file came from, so that another file of its name does not replace it.

A file's name leaves out the start of an absolute path, so it cannot tell an edited file from a different
one. The record is one small file beside the agent's knowledge. It holds digests, and never a path.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cargo_prefect.agents.sources import LocalFile, Origin, name_of
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import InputError, UnavailableError
from cargo_prefect.api.polling import Polling, search_pause

FILE_NAME = "origins.json"


@dataclass(frozen=True)
class Origins:
    """The origins of one agent's stored files."""

    places: Mapping[str, list[str]] = field(default_factory=dict)
    """By stored name."""

    def is_in_doubt(self, stored_name: str, replacing: list[Origin]) -> bool:
        """Whether it is not known that a stored file is an older version of what replaces it.

        Raises if it is known to have come from somewhere else.
        """
        if any(origin.is_named for origin in replacing):
            return False
        if (places := self.places.get(stored_name)) is None:
            return all(origin.is_absolute for origin in replacing)
        if any(origin.places.intersection(places) for origin in replacing):
            return False
        given, label = replacing[0].given, replacing[0].label
        raise InputError(
            f"Attaching {given} would detach {name_of(stored_name)}, which came from another place. To "
            f"replace it, attach { {'path': given, 'name': label}!r}. To keep both, give another 'name'."
        )


async def read_origins(client: CargoClient, folder: str) -> Origins:
    """Read the record in an agent's `folder`. One that someone has overwritten counts as empty.

    Anything else that arrives in its place, such as a proxy's page, is told by its size and fetched again.
    """
    path = f"{folder}{FILE_NAME}"
    async for _ in Polling(client.patience, search_pause):
        content = await client.read_file(path)
        if (origins := _parse(content)) is not None:
            return origins
        if len(content) == (await client.get_file(path)).size:
            return Origins()
    raise UnavailableError(
        f"Cargo's reply is not the file {path}, so nothing was attached. Try again later. "
        "If someone has overwritten that file, delete it."
    )


async def write_origins(
    client: CargoClient, folder: str, known: Origins, files: list[LocalFile], kept: Iterable[str]
) -> None:
    """Record the origins of `files`, and forget all others but those of the stored names in `kept`."""
    places = {name: known.places[name] for name in kept if name in known.places}
    places |= {file.stored_name: sorted(file.origin.places) for file in files}
    if places != known.places:
        await client.upload_file(f"{folder}{FILE_NAME}", json.dumps(places), index=False)


def _parse(content: bytes) -> Origins | None:
    """The record that `content` holds, if it is one."""
    try:
        places = json.loads(content)
    except ValueError:
        return None
    is_record = isinstance(places, dict) and all(isinstance(each, list) for each in places.values())
    # An empty object could be anyone's reply.
    return Origins(places) if is_record and places else None
