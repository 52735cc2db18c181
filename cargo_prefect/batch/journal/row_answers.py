"""What rows have been answered: a prompt's own outcomes, with those that it reuses from earlier prompts.

A reused answer is never copied under the new prompt's key, where it would pass for an answer to that text.
It stays under its own key, and a link that holds only for one version of the prompt leads there.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

import sqlalchemy as sa

from cargo_prefect.batch.answers import Answer, Policy, merge
from cargo_prefect.batch.definition import Definition
from cargo_prefect.batch.journal.database import reconnecting
from cargo_prefect.batch.journal.job import Job
from cargo_prefect.batch.journal.links import Link, Links, link_name


def reuse_name(version: str, key: bytes) -> bytes:
    """The name that leads to the keys whose answers a prompt reuses. If it leads to `key`, none is reused."""
    return link_name("reuses", version, key)


class RowAnswers:
    """Reads a job's answers as they stand under one definition."""

    def __init__(self, job: Job, definition: Definition | None) -> None:
        self.job = job
        self._version = definition.current.id if definition and definition.reuses else None

    @reconnecting
    def of(self, keys: Sequence[bytes], unstored: Iterable[Link] = ()) -> dict[bytes, Answer]:
        with self.job.reading() as connection:
            return self.with_reused(connection, keys, self.job.read_answers(connection, keys), unstored)

    @reconnecting
    def to_send(self, keys: Sequence[bytes], policy: Policy) -> dict[bytes, Answer | None]:
        """Those of the keys that need sending, each with its outcome so far."""
        with self.job.reading() as connection:
            unread = keys
            if policy.keeps_every_answer and self._version is None:  # Most need not be read in full.
                is_answered = self.job.read_answered(connection, keys)
                keys = [key for key in keys if not is_answered.get(key)]
                unread = [key for key in keys if key in is_answered]
            stored = self.with_reused(connection, unread, self.job.read_answers(connection, unread))
        return {key: earlier for key in keys if policy.needs_sending(earlier := stored.get(key))}

    def with_reused(
        self,
        connection: sa.Connection,
        keys: Sequence[bytes],
        own: dict[bytes, Answer],
        unstored: Iterable[Link] = (),
    ) -> dict[bytes, Answer]:
        """The keys' `own` outcomes, merged with those that they reuse."""
        if self._version is None:
            return own
        key_of = {reuse_name(self._version, key): key for key in keys}
        sources: defaultdict[bytes, set[bytes]] = defaultdict(set)
        for name, source in chain(Links(self.job).read(connection, list(key_of)), unstored):
            sources[key_of[name]].add(source)
        earlier = self.job.read_answers(connection, list(set().union(*sources.values())))
        merged = dict(own)
        for key, its_sources in sources.items():
            if key not in its_sources and (
                found := [earlier[each] for each in its_sources if each in earlier]
            ):
                found += [own[key]] if key in own else []
                merged[key] = merge(key, found) if len(found) > 1 else found[0]._replace(key=key)
        return merged
