"""Opening a journal in SQLite or PostgreSQL, and its transactions."""

import contextlib
import functools
import importlib
import os
import re
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from tenacity import (
    Retrying,
    retry_if_exception_message,
    retry_if_exception_type,
    stop_after_delay,
    wait_random,
)

from cargo_prefect.api.errors import InputError, JournalError
from cargo_prefect.batch.journal.migrations import prepare
from cargo_prefect.batch.journal.schema import FORMAT_VERSION
from cargo_prefect.batch.options import JournalLocation
from cargo_prefect.chat.handle import digest
from cargo_prefect.records.sqlite_version import require_sqlite

KEYS: sa.BindParameter[Any] = sa.bindparam("keys", expanding=True)
"""The list in a statement that `by_keys` runs."""

LOCK_SECONDS = 60.0
# For RETURNING and DROP COLUMN. Prefect itself runs on older ones.
_OLDEST_SQLITE = (3, 35)
_RECONNECT_SECONDS = 30.0
_KEYS_PER_QUERY = 5000
# A connection string of keywords, a URL that has lost a slash, or one that has lost its scheme.
_MISTYPED_ADDRESS = re.compile(
    r"(^|[\s;])(host|hostaddr|server|dbname|database|user|password|pwd|service)\s*=|^\s*[\w+]{2,}:|:[^/\\]*@",
    re.IGNORECASE,
)


class _DisconnectedError(JournalError):
    """The database went away, perhaps just after it committed."""


def reconnecting[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """Repeat a method while PostgreSQL restarts. It must do no harm if its last try did commit."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.suppress(_DisconnectedError):
            return method(*args, **kwargs)
        again = retry_if_exception_type(_DisconnectedError)
        stop = stop_after_delay(_RECONNECT_SECONDS)
        return Retrying(retry=again, wait=wait_random(0.1, 0.3), stop=stop, reraise=True)(
            method, *args, **kwargs
        )

    return call


def by_keys(connection: sa.Connection, statement: Any, keys: Sequence[Any]) -> Iterator[Any]:
    """The rows of a statement that has `KEYS`, for any number of them."""
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        result = connection.execute(statement, {"keys": keys[start : start + _KEYS_PER_QUERY]})
        yield from result.all() if result.returns_rows else ()


def insert_into(table: sa.Table, dialect: str) -> Any:
    """An INSERT that has the `on_conflict_…` methods."""
    return importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)


def default_location() -> str:
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect")
    return os.environ.get("CARGO_PREFECT_JOURNAL") or str(home / "cargo-prefect" / "journal.db")


class Database:
    """An open journal. Use it from one thread at a time."""

    def __init__(self, location: JournalLocation, *, create: bool = True) -> None:
        if location is not None and not isinstance(location, (str, os.PathLike)):
            location = location.get() if hasattr(location, "get") else None
            if not isinstance(location, str):
                raise InputError(
                    "`journal` must be a path, a PostgreSQL URL, or a Secret block that holds one."
                )
        url = _url(os.fspath(location or default_location()).strip("\r\n"))
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.label = url.database if self.is_sqlite else f"{url.host or 'localhost'}/{url.database}"
        if self.is_sqlite and not create and not os.path.exists(str(url.database)):
            raise InputError(f"There is no journal at {self.label}.")
        try:
            self._engine = _sqlite(url) if self.is_sqlite else _postgres(url)
            self._prepare(url)
        except OSError as error:
            raise InputError(f"Cannot open the journal {self.label}: {error.strerror}.") from None
        except JournalError as error:
            self.close()
            raise InputError(str(error)) from None

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if write and self.is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                elif write:
                    # A worker that freezes with a job's lock must not hold up the others for ever. This is
                    # set for each transaction, since a pooler lends the connection to other clients.
                    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '20s'")
                yield connection
        except sa.exc.DBAPIError as error:
            # Only the driver's first line: SQLAlchemy's own message quotes the rows.
            cause = (str(error.orig).strip().splitlines() or [type(error.orig).__name__])[0]
            if cause == "database is locked":
                cause = (
                    f"another process has held its lock for {LOCK_SECONDS:g} s. If that is a run that "
                    "was stopped, as by Ctrl-Z, resume it or end it."
                )
            is_away = not self.is_sqlite and (error.connection_invalidated or error.statement is None)
            kind = _DisconnectedError if is_away else JournalError
            raise kind(f"Cannot use the journal {self.label}: {cause}") from None

    def now(self, connection: sa.Connection) -> float:
        """One clock for all workers."""
        if self.is_sqlite:
            return time.time()
        return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())

    def server_started_at(self, connection: sa.Connection) -> datetime | None:
        """A time that changes when PostgreSQL restarts, or when a standby takes its place."""
        return None if self.is_sqlite else connection.scalar(sa.select(sa.func.pg_postmaster_start_time()))

    def compact(self) -> None:
        """Give deleted rows' space back. PostgreSQL does that by itself."""
        if self.is_sqlite:
            with self.transaction(write=False) as connection:
                connection.exec_driver_sql("VACUUM")

    def insert(self, table: sa.Table) -> Any:
        return insert_into(table, self._engine.dialect.name)

    def _prepare(self, url: sa.URL) -> None:
        with self.transaction() as connection:
            if self.is_sqlite:
                place: Any = socket.gethostname(), os.path.realpath(str(url.database))
                place += (os.stat(place[1]).st_ino,)
            else:  # Workers start together, and only one may create the tables.
                connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('cargo_prefect'))")
            found = prepare(connection)
            if not self.is_sqlite:
                # A table that is restored from a dump gets a new oid.
                table = "SELECT current_database(), 'cargo_prefect_format'::regclass::oid"
                place = tuple(connection.exec_driver_sql(table).one())
        self.identity = digest(place)[:12]
        """The same for all who share this journal, and different in a copy of it."""
        if found != FORMAT_VERSION:
            raise JournalError(
                f"The journal {self.label} has format version {found}, and this release reads "
                f"version {FORMAT_VERSION}. Upgrade cargo-prefect."
            )


def _url(location: str) -> sa.URL:
    scheme, is_url, rest = location.partition("://")
    if not re.fullmatch(r"[\w+]+", scheme) if is_url else _MISTYPED_ADDRESS.search(location):
        # It is not quoted, and no file is named after it, since it may hold a password.
        raise InputError(
            "`journal` looks like a database address, but not like postgresql://user:password@host/database. "
            "Write it that way, or give the path of a file."
        )
    if not is_url or scheme == "sqlite":
        path = Path(rest[1:] if is_url else location).expanduser().absolute()
        return sa.URL.create("sqlite", database=str(path))
    if scheme.split("+")[0] not in ("postgresql", "postgres"):
        raise InputError(f"A journal is a local file or a postgresql:// URL, not {scheme[:20]}://.")
    try:
        return sa.make_url(f"postgresql+psycopg://{rest}")
    except sa.exc.ArgumentError, ValueError:
        raise InputError(
            "The journal's PostgreSQL URL cannot be read. Percent-encode its password."
        ) from None


def _sqlite(url: sa.URL) -> sa.Engine:
    require_sqlite(_OLDEST_SQLITE, "A journal in a file", "give `journal` a postgresql:// URL")
    path = Path(str(url.database))
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(0o600)

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        # Switching to WAL ignores the timeout when two runs create the file together.
        locked = retry_if_exception_message(match=".*locked")
        retrying = Retrying(retry=locked, wait=wait_random(0, 0.1), stop=stop_after_delay(30), reraise=True)
        try:
            retrying(connection.execute, "PRAGMA journal_mode = WAL")
        except sqlite3.Error:
            connection.close()
            raise
        # An intent that a power cut undid would be paid for again. Commits are grouped, so this is cheap.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA cache_size = -40000")
        connection.execute("PRAGMA wal_autocheckpoint = 16000")
        return connection

    return sa.create_engine(url, creator=connect, poolclass=sa.StaticPool)


def _postgres(url: sa.URL) -> sa.Engine:
    # Behind PgBouncer the next transaction gets another connection, which lacks a prepared statement.
    options = {"connect_timeout": 15, "prepare_threshold": None}
    try:
        return sa.create_engine(url, pool_size=1, pool_pre_ping=True, connect_args=options)
    except ImportError:
        raise InputError("A PostgreSQL journal needs the `postgres` extra of cargo-prefect.") from None
