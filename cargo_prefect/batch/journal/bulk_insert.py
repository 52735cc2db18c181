"""Inserting many rows, without SQLAlchemy's work for each, which is a tenth of a large run's CPU."""

from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import Any

import sqlalchemy as sa

from cargo_prefect.batch.journal.database import insert_into

_Row = tuple[Any, ...]


class BulkInsert:
    """An INSERT that is compiled once for each kind of database. Values go to the driver as they are.

    Args:
        columns: What each row holds, in its order.
        on_conflict: Gives the statement its clause for a row that exists. By default the old row stays.
    """

    def __init__(
        self,
        table: sa.Table,
        columns: Sequence[str],
        on_conflict: Callable[[Any], Any] = methodcaller("on_conflict_do_nothing"),
    ) -> None:
        self._table, self._columns, self._on_conflict = table, columns, on_conflict
        self._compiled: dict[str, tuple[str, Callable[[_Row], Any]]] = {}

    def run(self, connection: sa.Connection, rows: Sequence[_Row]) -> None:
        if rows:
            dialect = connection.dialect
            if dialect.name not in self._compiled:
                self._compiled[dialect.name] = self._compile(dialect)
            sql, parameters_of = self._compiled[dialect.name]
            connection.exec_driver_sql(sql, list(map(parameters_of, rows)))

    def _compile(self, dialect: sa.Dialect) -> tuple[str, Callable[[_Row], Any]]:
        """The statement's text, and the function that gives a row the form that the driver takes."""
        statement = self._on_conflict(insert_into(self._table, dialect.name))
        compiled = statement.compile(dialect=dialect, column_keys=list(self._columns))
        if compiled.positional:
            return str(compiled), itemgetter(*map(self._columns.index, compiled.positiontup))
        return str(compiled), lambda row: dict(zip(self._columns, row, strict=True))
