"""Reads a table or a query, a page at a time."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import sqlalchemy as sa

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.read_objects import read_tuples
from cargo_prefect.records.reader import Numbered, Reading
from cargo_prefect.records.sql import catalog
from cargo_prefect.records.sql.database import Database
from cargo_prefect.records.sql.table import Query, Table

_PAGE_ROWS = 1000


def read_sql(records: Table | Query, reading: Reading) -> Numbered:
    """Yield the rows, with values as the driver gives them, so a table and a query make the same prompts."""
    database = Database(records.connection)
    reading.name = f"the table {records.full_name}" if isinstance(records, Table) else "the query"
    action = f"read {reading.name} in {database.label}"
    if database.is_missing:
        raise InputError(f"Cannot {action}: there is no such file. Check the path.")

    def header_and_pages(connection: sa.Connection) -> Iterator[Sequence[Any]]:
        statement = _select(connection, records, action) if isinstance(records, Table) else _text(records)
        options = {"stream_results": True, "max_row_buffer": _PAGE_ROWS}
        with connection.execute(statement, execution_options=options) as result:
            if not result.returns_rows:
                raise InputError(f"Cannot {action}: it is not a statement that returns rows. Use a SELECT.")
            yield list(result.keys())
            yield from result.partitions(_PAGE_ROWS)

    with contextlib.closing(database.stream(header_and_pages, action)) as pages:
        yield from read_tuples(next(pages), chain.from_iterable(map(_in_utc, pages)), reading)


def _select(connection: sa.Connection, table: Table, action: str) -> sa.Executable:
    if (columns := catalog.reflect(connection, table)) is None:
        raise catalog.no_such_table(connection, table, action)
    key = [catalog.require_column(name, columns, "it", action) for name in table.key]
    source = catalog.clause(connection, table, key)
    return sa.select(sa.text("*")).select_from(source).order_by(*source.columns)


def _text(query: Query) -> sa.Executable:
    statement = sa.text(query.sql)
    used = statement.compile().params
    if lacking := [name for name in used if name not in query.parameters]:
        raise InputError(
            f"The query has a parameter :{lacking[0]}, which `parameters` lacks. Give it a value, or write a "
            "colon that is only text as \\:."
        )
    after_in = re.findall(r"\bIN\s+:(\w+)", query.sql, re.IGNORECASE)
    return statement.bindparams(
        *(sa.bindparam(name, query.parameters[name], expanding=name in after_in) for name in used)
    )


def _in_utc(page: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
    """Times with a zone in UTC. Drivers give them in the session's zone, which would change the prompt."""
    if datetime not in set(map(type, chain.from_iterable(page))):
        return page
    return [
        [cell.astimezone(UTC) if type(cell) is datetime and cell.tzinfo else cell for cell in row]
        for row in page
    ]
