"""The part of the journal that says how a job asks: its definition, and links between its keys.

A link leads from a name to a key. Links are only ever added, so two journals' links merge in any order.

| Name | Leads to |
|---|---|
| A prompt's key in standard spelling | Its keys as they were spelt |
| A digest of a row's cells | The standard key of what a prompt function made of them |
| The same in a chain, with earlier answers as the agent gave them | The standard key of the row's prompt |
| A digest of a chain row's name | A digest of the values that the agent gave in those earlier answers |
| A digest of a row's cells, once its reused answer is compared with others' | Its standard key |
| A digest of a row's key and its prompt's version | The keys whose answers it reuses |
| The same, with an earlier version that had another column | The row's name under that version |
| A digest of an earlier prompt's name | The standard keys of the rows that took over its answer |
| A digest of the name of a row's numbers as stored | Its names under the number formats that it has had |
| Digests of a reformatted row's name | The names that it replaced, and the keys whose answers it kept |
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from cargo_prefect.batch.definition import Definition
from cargo_prefect.batch.journal.bulk_insert import BulkInsert
from cargo_prefect.batch.journal.database import KEYS, by_keys, reconnecting
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.schema import links, runs

Link = tuple[bytes, bytes]

_ADD_LINKS = BulkInsert(links, ("job", "name", "key", "revision"))


class Links:
    """One job's definition and links."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._pairs = sa.select(links.c.name, links.c.key).where(links.c.job == job.id)
        self._is_unrecorded = (runs.c.job == job.id) & runs.c.unrecorded_way.is_not(None)

    @reconnecting
    def definition(self) -> Definition | None:
        with self._job.locked() as (_, row):
            return parse_definition(row.definition)

    @reconnecting
    def last_settings(self) -> tuple[str | None, str | None]:
        """The settings and generation of the last run of a job that has no definition."""
        with self._job.locked() as (_, row):
            return row.settings, row.generation

    @reconnecting
    def save_definition(self, new: Definition, replacing: Definition | None, agent_name: str) -> bool:
        """Store `new`, unless another run has stored one since `replacing` was read."""
        with self._job.locked() as (connection, row):
            if (stored := parse_definition(row.definition)) != replacing:
                return False
            connection.execute(
                self._job.update.values(definition=new.model_dump_json(), agent_name=agent_name)
            )
            if new != stored:
                self._job.revise(connection)
            return True

    @reconnecting
    def unrecorded_way(self) -> str | None:
        """How the newest run asked that has no checkpoint. That run has accounted for those before it."""
        query = sa.select(runs.c.unrecorded_way).where(self._is_unrecorded)
        with self._job.reading() as connection:
            way: str | None = connection.scalar(query.order_by(runs.c.began_at.desc()).limit(1))
        return way

    @reconnecting
    def clear_unrecorded_ways(self) -> None:
        with self._job.locked() as (connection, _):
            if connection.execute(sa.select(runs.c.id).where(self._is_unrecorded)).first():
                cleared = {"unrecorded_way": None, "revision": self._job.revise(connection)}
                connection.execute(runs.update().where(self._is_unrecorded).values(cleared))

    @reconnecting
    def exist(self) -> bool:
        with self._job.reading() as connection:
            return connection.execute(self._pairs.limit(1)).first() is not None

    def follow(self, names: Iterable[bytes]) -> defaultdict[bytes, set[bytes]]:
        """The keys that each name leads to."""
        found: defaultdict[bytes, set[bytes]] = defaultdict(set)
        for name, key in self._from(list(set(names))):
            found[name].add(key)
        return found

    def spread[T](self, found: dict[T, set[bytes]], steps: int) -> dict[T, set[bytes]]:
        """For each set of names, those names and every key that they lead to in so many steps."""
        for _ in range(steps):
            linked = self.follow(key for keys in found.values() for key in keys)
            found = {at: keys.union(*(linked[key] for key in keys)) for at, keys in found.items()}
        return found

    @reconnecting
    def add(self, pairs: Sequence[Link]) -> None:
        known = self.follow(name for name, _ in pairs) if pairs else {}
        if new := [(name, key) for name, key in pairs if key not in known[name]]:
            with self._job.locked() as (connection, _):
                insert_links(self._job, connection, new, self._job.revise(connection))

    def read(self, connection: sa.Connection, names: list[bytes]) -> list[Link]:
        return list(by_keys(connection, self._pairs.where(links.c.name.in_(KEYS)), names))

    @reconnecting
    def _from(self, names: list[bytes]) -> list[Link]:
        with self._job.reading() as connection:
            return self.read(connection, names)


def link_name(kind: str, version: str, about: bytes) -> bytes:
    return hashlib.sha256(f"{kind}\n{version}\n".encode() + about).digest()[:16]


def insert_links(job: Job, connection: sa.Connection, pairs: Sequence[Link], revision: int) -> None:
    _ADD_LINKS.run(connection, [(job.id, name, key, revision) for name, key in pairs])


def parse_definition(text: str | None) -> Definition | None:
    return Definition.model_validate_json(text) if text else None
