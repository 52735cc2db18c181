"""What a database says about a table, and how the table is named in a statement."""

import warnings
from collections.abc import Collection, Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import DOMAIN, OID
from sqlalchemy.engine.interfaces import ReflectedColumn
from sqlalchemy.types import TypeEngine

from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.records import names
from cargo_prefect.records.sql.database import Database
from cargo_prefect.records.sql.table import Query, Table

TESTED_DIALECTS = ("sqlite", "postgresql", "duckdb")

Columns = dict[str, ReflectedColumn]


def identifier(connection: sa.Connection, name: str) -> str:
    """A name that is always quoted, since SQLAlchemy does not know every reserved word.

    Other dialects are left to decide: to some, a lower-case name stands for an upper-case one.
    """
    return sa.quoted_name(name, True) if connection.dialect.name in TESTED_DIALECTS else name


def clause(connection: sa.Connection, table: Table, columns: Iterable[str] = ()) -> sa.TableClause:
    """The table for use in a statement. Its columns have no types, so values pass as the driver has them."""
    return sa.table(
        identifier(connection, table.name),
        *(sa.column(identifier(connection, name)) for name in columns),
        schema=table.schema and identifier(connection, table.schema),
    )


def reflect(connection: sa.Connection, table: Table) -> Columns | None:
    """The table's columns by name, or None if there is no such table."""
    inspector = sa.inspect(connection)
    if not inspector.has_table(table.name, table.schema):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Did not recognize type|Could not instantiate type")
        columns = {column["name"]: column for column in inspector.get_columns(table.name, table.schema)}
    for name, column in columns.items():
        if isinstance(column["type"], DOMAIN):
            column["type"] = _base_type(connection, table, name, column["type"])
    return columns


def _base_type(connection: sa.Connection, table: Table, column: str, domain: DOMAIN) -> TypeEngine[Any]:
    """The type under a PostgreSQL domain, with the length or precision that reflection leaves out."""
    query = sa.text(
        "SELECT character_maximum_length, numeric_precision, numeric_scale FROM information_schema.columns "
        "WHERE table_schema = coalesce(:schema, current_schema()) AND table_name = :table "
        "AND column_name = :column"
    )
    sizes = connection.execute(query, {"schema": table.schema, "table": table.name, "column": column}).first()
    length, precision, scale = sizes or (None, None, None)
    if length:
        return sa.VARCHAR(length)
    return sa.NUMERIC(precision, scale) if isinstance(domain.data_type, sa.NUMERIC) else domain.data_type


def no_such_table(connection: sa.Connection, table: Table, action: str) -> InputError:
    """The error for a missing table, with the names that are like its own."""
    known = sa.inspect(connection).get_table_names(table.schema)
    return InputError(
        f"Cannot {action}: there is no such table. Check its name.{near_matches(table.name, known)}"
    )


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column with this name, or else the only one that differs from it just in case or spaces."""
    if name in columns:
        return name
    alike = names.alike(name, columns)
    return alike[0] if len(alike) == 1 else None


def require_column(name: str, columns: Collection[str], owner: str, action: str) -> str:
    """As `find_column`, but `owner` must have it."""
    if (found := find_column(name, columns)) is None:
        raise InputError(f"Cannot {action}: {owner} has no column {name!r}.{near_matches(name, columns)}")
    return found


def is_same_table(one: Table, other: Table) -> bool:
    """Whether two are the same table, however each spells its address and name."""
    if one.name.casefold() != other.name.casefold():
        return False
    return _identity(one) == _identity(other)


def may_show(source: object, table: Table) -> bool:
    """Whether `source` is a query or a view in the database of `table`, and so may show its columns."""
    if not isinstance(source, Table | Query):
        return False
    database = Database(source.connection)
    ours = Database(table.connection)
    # One server can have many addresses, but a database's name is the same under each.
    if database.is_missing or (database.file or database.url.database) != (ours.file or ours.url.database):
        return False
    if isinstance(source, Query):
        return True
    name, schema = source.name.casefold(), source.schema
    views = database.run(lambda each: sa.inspect(each).get_view_names(schema), f"read {database.label}")
    return name in map(str.casefold, views)


def _identity(table: Table) -> object:
    database = Database(table.connection)

    def ask(connection: sa.Connection) -> object:
        if connection.dialect.name == "postgresql":
            name = connection.dialect.identifier_preparer.format_table(clause(connection, table))
            if connection.dialect.paramstyle in ("format", "pyformat"):
                name = name.replace("%%", "%")
            oid = sa.cast(sa.func.to_regclass(name), OID)
            started = sa.extract("epoch", sa.func.pg_postmaster_start_time())
            return tuple(connection.execute(sa.select(started, sa.func.current_database(), oid)).one())
        schema = table.schema or connection.dialect.default_schema_name or "main"
        return database.identity, schema.casefold()

    if database.is_missing:
        return database.identity
    return database.run(ask, f"find the table {table.full_name} in {database.label}")
