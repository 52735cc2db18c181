"""The journal's tables. docs/journal.md describes them; a change to them is a new format."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

FORMAT_VERSION = 2

metadata = sa.MetaData()


class _Bytes(LargeBinary):
    """Both drivers take and give `bytes`. Wrapping each value would cost a tenth of a run's CPU."""

    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> None:
        return None

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> None:
        return None


def _table(name: str, *parts: Any, **options: Any) -> sa.Table:
    return sa.Table(f"cargo_prefect_{name}", metadata, *parts, **options)


def _flag(name: str) -> Column[bool]:
    return Column(name, Boolean, nullable=False, default=False, server_default=sa.false())


def _revision(name: str = "revision", default: int = 0) -> Column[int]:
    """The job's revision when a row was last written, or 0 for a row that came from a checkpoint."""
    return Column(name, BigInteger, nullable=False, server_default=str(default))


version = _table("format", Column("version", Integer, nullable=False))
jobs = _table(
    "jobs",
    Column("id", Integer, primary_key=True),
    Column("workspace", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("agent_name", Text),
    # Those of its last run, for a job that has no definition.
    Column("settings", Text),
    Column("generation", Text),
    # On Cargo's clock. Whatever the job put on Cargo before this is in the journal.
    Column("read_through", Double),
    Column("used_at", Double, nullable=False),
    Column("definition", Text),
    # Counts the transactions that changed something which a checkpoint holds.
    _revision(),
    _revision("checkpointed"),
    # The checkpoint files whose content is here, one on a line.
    Column("files", Text),
    sa.UniqueConstraint("workspace", "name"),
    sqlite_autoincrement=True,  # A forgotten job's id must not pass to another while a run still holds it.
)
runs = _table(
    "runs",
    Column("job", Integer, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("host", Text),
    Column("via", Text, nullable=False),
    Column("agent", Text),
    Column("release", Text),
    Column("salt", Text),
    Column("seen_at", Double, nullable=False),
    _flag("ended"),
    _flag("complete"),  # It is known to have sent nothing that this journal lacks.
    _flag("told_to_cancel"),
    Column("spent", Double, nullable=False, default=0.0),
    Column("priced", BigInteger, nullable=False, default=0),
    Column("unpriced", BigInteger, nullable=False, default=0),
    Column("dearest", Double, nullable=False, default=0.0, server_default="0"),
    # What each of its batches has added to `spent`, by attempt. Format 1 kept no such list.
    Column("batches", sa.JSON(none_as_null=True), default=dict),
    # Which journal it ran with. In a copy of that journal it is another journal's run.
    Column("journal", Text),
    Column("began_at", Double),  # On Cargo's clock.
    Column("lease", Text),  # The uuid of its lease's chat.
    Column("reported_by", Text),  # The scope that has judged its failures: its own, unless it was killed.
    # How it asked, if it left no checkpoint and no later run has accounted for that.
    Column("unrecorded_way", Text),
    _flag("hidden"),  # Cargo hides its answered chats from other workers.
    _revision(),
)
attempts = _table(
    "attempts",
    Column("job", Integer, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("sender", Text, nullable=False),
    Column("route", Text, nullable=False),
    Column("phase", Text, nullable=False),
    Column("size", Integer, nullable=False),  # In messages.
    Column("chat", Text),
    Column("remote", Text),
    Column("claimed_at", Double, nullable=False),
    Column("sent_at", Double),
    _flag("cancelled"),
    _flag("adopted"),
    _flag("is_booked"),
    _flag("stuck"),  # Its owner has given up on it, so other live runs need not wait.
    sqlite_with_rowid=False,
)
attempt_rows = _table(
    "attempt_rows",
    Column("job", Integer, primary_key=True),
    Column("key", _Bytes, primary_key=True),
    Column("attempt", Text, primary_key=True),
    Column("pack", Integer),  # For a row that shares a message, which of the attempt's messages that is.
    sqlite_with_rowid=False,
)
answers = _table(
    "answers",
    Column("job", Integer, primary_key=True),
    Column("key", _Bytes, primary_key=True),
    Column("status", Text, nullable=False),
    # Bytes, because an agent can write NUL and lone surrogates, which PostgreSQL's text refuses.
    Column("text", _Bytes),
    Column("error", _Bytes),
    Column("credits", Double),
    Column("chat", Text),
    Column("scope", Text),
    Column("answered_at", Double, nullable=False),
    Column("older", _Bytes),
    Column("details", Text),  # JSON with its sources, tokens and score, as far as Cargo gave them.
    Column("pack", Text),
    Column("pack_size", Integer),
    _revision(default=1),
    sa.Index("cargo_prefect_answers_by_revision", "job", "revision", "key"),
)
links = _table(
    "links",
    Column("job", Integer, primary_key=True),
    Column("name", _Bytes, primary_key=True),
    Column("key", _Bytes, primary_key=True),
    _revision(),
    sa.Index("cargo_prefect_links_by_revision", "job", "revision", "name", "key"),
    sqlite_with_rowid=False,
)
audits = _table(
    "audits",
    Column("job", Integer, primary_key=True),
    Column("prefix", Text, primary_key=True),  # Of its trials' keys.
    Column("stored_at", Double, nullable=False),
    Column("findings", Text, nullable=False),
    _revision(),
)

JOB_TABLES = (answers, attempts, attempt_rows, links, audits, runs)
"""Those that hold one job's rows."""
