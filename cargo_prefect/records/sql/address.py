"""Turning what a user gave as `connection` into a SQLAlchemy URL or engine."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa

from cargo_prefect.api.errors import InputError

_EMBEDDED = ("sqlite", "duckdb")
_PASSWORD = re.compile(r"(password|pwd)\s*=", re.IGNORECASE)


def resolve(connection: Any) -> sa.URL | sa.Engine:
    """The URL or engine behind a connection. Blocks are known by their methods."""
    kind = type(connection).__name__
    if hasattr(connection, "get_engine"):
        connection = _engine_of_block(connection)
    elif hasattr(connection, "value") and hasattr(connection, "get"):
        connection = connection.get()
    if hasattr(connection, "get_secret_value"):
        connection = connection.get_secret_value()
    connection = getattr(connection, "sync_engine", connection)
    if isinstance(connection, str):
        connection = _parse(connection.strip("\r\n"))
    if isinstance(connection, sa.URL):
        if connection.drivername in ("postgres", "postgresql"):
            return connection.set(drivername="postgresql+psycopg")
        is_lost = is_in_memory(connection)
    elif isinstance(connection, sa.Engine):
        is_lost = is_in_memory(connection.url) and isinstance(connection.pool, sa.SingletonThreadPool)
    else:
        raise InputError(
            "`connection` must be a SQLAlchemy URL or engine, a Secret block that holds a URL, or a "
            f"SqlAlchemyConnector block, not {kind}."
        )
    if is_lost:
        raise InputError(
            "A database in memory is empty for each new connection and thread. Use a file, "
            "as in sqlite:///leads.db."
        )
    return connection  # type: ignore[no-any-return]


def is_in_memory(url: sa.URL) -> bool:
    """Whether the URL is of an embedded database that has no file."""
    return url.get_backend_name() in _EMBEDDED and (
        ":memory:" in (url.database or ":memory:") or url.query.get("mode") == "memory"
    )


def file_of(url: sa.URL) -> Path | None:
    """The file of an embedded database, whether or not it exists."""
    if url.get_backend_name() not in _EMBEDDED or is_in_memory(url):
        return None
    name = str(url.database)
    if "uri" in url.query and name.startswith("file:"):
        name = unquote(re.sub(r"^file:(//[^/]*)?", "", name))
    return None if re.match(r"\w{2,}:", name) else Path(os.path.realpath(name))


def label_of(url: sa.URL) -> str:
    """A name for the database that has no credentials."""
    if url.get_backend_name() in _EMBEDDED:
        return (url.database or "memory").partition("?")[0]
    return "/".join(filter(None, (url.host, url.database))) or url.get_backend_name()


def _parse(text: str) -> sa.URL:
    try:
        url = sa.make_url(text.strip())
    except sa.exc.ArgumentError, ValueError:
        url = None
    # After a bare @ in a password, the rest of the password would be taken for the host, and shown.
    # So would a `password=` that is not in the query, or whose value has one.
    if url is None or _shows_a_password(url, text):
        raise InputError(
            "`connection` is not a URL like postgresql://user:password@host/database or sqlite:///leads.db. "
            "Write it that way, with an @ in the password as %40, and options after a ?."
        )
    return url


def _shows_a_password(url: sa.URL, text: str) -> bool:
    if url.get_backend_name() in _EMBEDDED:
        return False
    has_bare_at = url.password is not None and text.split(":", 2)[2].count("@") > 1
    return has_bare_at or any(
        _PASSWORD.search(part or "") for part in (url.username, url.password, url.host, url.database)
    )


def _engine_of_block(block: Any) -> Any:
    try:
        return block.get_engine()
    except Exception as error:
        cause = f"no module named {error.name!r}" if isinstance(error, ImportError) else type(error).__name__
    raise InputError(
        f"The {type(block).__name__} block cannot make an engine ({cause}). Check its driver and settings."
    )
