"""Running SQL on a user's database, through a sync or an async driver."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import sqlalchemy as sa
lazy from anyio.from_thread import start_blocking_portal
lazy from sqlalchemy.util import greenlet_spawn

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.sql import address
from cargo_prefect.records.sql.failures import describe_failure

_CONNECT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "pysqlite": {"timeout": 60},
    "aiosqlite": {"timeout": 60},
    # Behind PgBouncer the next transaction gets another connection, which lacks a prepared statement.
    "psycopg": {"connect_timeout": 15, "prepare_threshold": None},
}
_END: Any = object()


class Database:
    """A user's database. It is connected only during a call, and every failure is a safe `InputError`."""

    def __init__(self, connection: Any) -> None:
        self._origin = address.resolve(connection)
        self.url = self._origin if isinstance(self._origin, sa.URL) else self._origin.url
        self.label = address.label_of(self.url)
        self.file = address.file_of(self.url)

    @property
    def is_missing(self) -> bool:
        """Whether it is a file that does not exist, and that connecting would create."""
        return self.file is not None and not self.file.exists()

    @property
    def identity(self) -> object:
        """Equal for two that are known to be the same database."""
        if self.file or not self.url.database or address.is_in_memory(self.url):
            return self.file or self._origin
        return self.url.get_backend_name(), self.url.host, self.url.port, self.url.database

    def run[T](self, work: Callable[[sa.Connection], T], action: str) -> T:
        """Call `work` with a connection. Whatever it does not commit is rolled back.

        `action` completes "Cannot …" in an error.
        """
        (result,) = self.stream(lambda connection: iter([work(connection)]), action)
        return result

    def stream[T](self, work: Callable[[sa.Connection], Iterator[T]], action: str) -> Generator[T]:
        """As `run`, for work that yields. Closing the generator gives up the connection."""
        engine = self._engine(action)
        steps = self._steps(engine, work)
        with _caller(engine) as call:
            try:
                while (item := self._guard(lambda: call(next, steps, _END), action)) is not _END:
                    yield item
            finally:
                with contextlib.suppress(Exception):
                    call(steps.close)

    def _guard[T](self, step: Callable[[], T], action: str) -> T:
        try:
            return step()
        except InputError:
            raise
        except Exception as error:  # Async drivers raise their own classes, which SQLAlchemy does not wrap.
            cause = describe_failure(error, self.url)
        # Raised out here, so that the driver's error is not even its context.
        raise InputError(f"Cannot {action}: {cause}. Check the database and the connection's settings.")

    def _engine(self, action: str) -> sa.Engine:
        if isinstance(self._origin, sa.Engine):
            return self._origin
        return self._guard(lambda: _create_engine(self.url), action)

    def _steps[T](self, engine: sa.Engine, work: Callable[[sa.Connection], Iterator[T]]) -> Generator[T]:
        with contextlib.ExitStack() as stack:
            if engine is not self._origin:
                connection = engine.connect()
            elif engine.dialect.is_async and not isinstance(engine.pool, sa.StaticPool):
                # The connections in the user's pool belong to the user's event loop.
                pool = engine.pool.recreate()
                stack.callback(pool.dispose)
                connection = sa.Connection(engine, pool.connect())
            else:
                connection = _live_connection(engine)
            with connection:
                if engine.dialect.name == "postgresql" and _is_autocommit(connection):
                    connection.execution_options(isolation_level="READ COMMITTED")
                yield from work(connection)


@contextlib.contextmanager
def write_transaction(connection: sa.Connection, *, commit: bool) -> Iterator[None]:
    """One transaction that covers DDL too. It is rolled back unless `commit` is set and nothing fails."""
    connection.rollback()
    is_done = False
    transaction = connection.begin()
    is_sqlite = connection.dialect.name == "sqlite"
    # Python's sqlite3 begins a transaction only before DML, and in its autocommit mode never ends one.
    if is_sqlite and not getattr(connection.connection.driver_connection, "in_transaction", False):
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    try:
        yield
        is_done = commit
    finally:
        if is_sqlite and _is_autocommit(connection):
            connection.exec_driver_sql("COMMIT" if is_done else "ROLLBACK")
        if is_done:
            transaction.commit()
        else:
            transaction.rollback()


def _is_autocommit(connection: sa.Connection) -> bool:
    return getattr(connection.connection.dbapi_connection, "autocommit", None) is True


def _create_engine(url: sa.URL) -> sa.Engine:
    try:
        defaults = _CONNECT_ARGUMENTS.get(url.get_driver_name(), {})
        arguments = {name: value for name, value in defaults.items() if name not in url.query}
        return sa.create_engine(url, poolclass=sa.NullPool, connect_args=arguments, hide_parameters=True)
    except ImportError, sa.exc.NoSuchModuleError:
        is_ours = url.drivername == "postgresql+psycopg"
    needed = "the `postgres` extra of cargo-prefect" if is_ours else "its SQLAlchemy dialect and driver"
    raise InputError(f"Nothing here can connect to {url.drivername[:40]}://. Install {needed}.")


def _live_connection(engine: sa.Engine) -> sa.Connection:
    """A connection from a user's pool, where they may have died while the agents were answering."""
    connection = engine.connect()
    try:
        connection.execute(sa.select(sa.literal_column("1"))).close()
        connection.rollback()
    except sa.exc.DBAPIError:
        connection.close()
        return engine.connect()
    return connection


@contextlib.contextmanager
def _caller(engine: sa.Engine) -> Iterator[Callable[..., Any]]:
    """Gives a function that calls sync SQLAlchemy code; for an async driver, on an event loop of its own."""
    if not engine.dialect.is_async:
        yield lambda function, *arguments: function(*arguments)
        return
    with start_blocking_portal() as portal:
        yield lambda function, *arguments: portal.call(greenlet_spawn, function, *arguments)
