"""`Table` and `Query`, which say where rows are. Neither connects until a run uses it.

They are plain classes with slots, so that Prefect finds no attributes to walk into or to store as a flow's
parameters: the connection may hold a password.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from cargo_prefect.api.errors import InputError


class Table:
    """A SQL table. As `records` it gives all its rows, and as `to` it takes the results, by key.

    Args:
        connection: A SQLAlchemy URL or engine, sync or async; a Secret block that holds a URL; or a
            `SqlAlchemyConnector` or `AsyncSqlAlchemyConnector` block.
        name: The table's name, or `schema.name`.
        key: The column, or columns, that identify a row. Writing needs it, and reading is in its order.
        columns: Maps each table column to write to the result column that fills it. Only existing rows are
            then updated. Without it, the key and all result columns go to a table that is created if missing.
        schema: The table's schema, or "" for the default one. With it, a dot in `name` is part of the name.
    """

    __slots__ = ("columns", "connection", "key", "name", "schema")

    def __init__(
        self,
        connection: Any,
        name: str,
        *,
        key: str | Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
        schema: str | None = None,
    ) -> None:
        if not _are_names([name]) or "://" in name:
            raise InputError("A Table takes a connection and then a name, as in Table(url, 'leads').")
        key = () if key is None else (key,) if isinstance(key, str) else key
        if not (isinstance(key, Sequence) and _are_names(key) and len(set(key)) == len(key)):
            raise InputError("A Table's `key` must be a column's name, or a list of different names.")
        if columns is not None and not (
            isinstance(columns, Mapping) and columns and _are_names([*columns, *columns.values()])
        ):
            raise InputError(
                "A Table's `columns` must map table columns to result columns, "
                "as in {'tier': 'cargo_answer.tier'}."
            )
        if schema is None:
            schema, _, name = name.rpartition(".")
        self.connection = connection
        self.name = name
        self.schema = schema or None
        self.key = tuple(key)
        self.columns = None if columns is None else dict(columns)

    @property
    def full_name(self) -> str:
        """The name, after the schema's if there is one."""
        return f"{self.schema}.{self.name}" if self.schema else self.name

    def __repr__(self) -> str:
        key = f", key={list(self.key)}" if self.key else ""
        columns = f", columns={self.columns}" if self.columns else ""
        return f"Table(…, {self.full_name!r}{key}{columns})"


class Query:
    """The rows of a SQL query, as `records`.

    Args:
        connection: As for `Table`.
        sql: One statement that returns rows, with `:name` for each parameter.
        parameters: The parameters' values, which are bound. A list can follow `IN`, as in `id IN :ids`.
    """

    __slots__ = ("connection", "parameters", "sql")

    def __init__(self, connection: Any, sql: str, *, parameters: Mapping[str, Any] | None = None) -> None:
        if not (isinstance(sql, str) and sql.strip()):
            raise InputError("A Query takes a connection and then SQL text, as in Query(url, 'SELECT …').")
        if parameters is not None and not isinstance(parameters, Mapping):
            raise InputError("A Query's `parameters` must be a mapping, with a value for each `:name`.")
        self.connection = connection
        self.sql = sql
        self.parameters = dict(parameters or {})

    def __repr__(self) -> str:
        return "Query(…)"


def _are_names(names: Sequence[Any]) -> bool:
    return all(isinstance(name, str) and name for name in names)
