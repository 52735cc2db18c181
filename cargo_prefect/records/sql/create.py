"""Creating a table for results."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.types import TypeEngine

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.cells import tolerant
from cargo_prefect.records.sink import Column, Rows
from cargo_prefect.records.sql import catalog, schemas
from cargo_prefect.records.sql.database import Database
from cargo_prefect.records.sql.table import Table

# MySQL cannot index TEXT.
_TEXT_KEY = sa.Text().with_variant(sa.String(255), "mysql", "mariadb")
_POSTGRES_NAME_BYTES = 63


def create_table(
    connection: sa.Connection, table: Table, key: Mapping[str, TypeEngine[Any]], results: list[Column]
) -> sa.Table:
    """Create the table, with the key as its primary key."""
    dialect = connection.dialect.name
    types = {**key, **{column.name: _result_type(column.schema or {}, dialect) for column in results}}
    for name in (table.name, *types):
        if dialect == "postgresql" and len(name.encode()) > _POSTGRES_NAME_BYTES:
            raise InputError(
                f"Cannot create the table {table.full_name}: PostgreSQL would cut the name {name!r} to "
                f"{_POSTGRES_NAME_BYTES} bytes. Shorten it, or make the table yourself and set `columns`."
            )
    columns = (
        sa.Column(catalog.identifier(connection, name), kind, primary_key=name in key, autoincrement=False)
        for name, kind in types.items()
    )
    named = catalog.clause(connection, table)
    created = sa.Table(named.name, sa.MetaData(), *columns, schema=named.schema)
    created.create(connection)
    return created


def key_types(key: list[str], source: object, rows: Rows, dialect: str) -> list[TypeEngine[Any]]:
    """A type for each of these input columns: like the source table's, or else one that holds the values."""
    declared: catalog.Columns = {}
    is_loose = False
    if isinstance(source, Table) and not (database := Database(source.connection)).is_missing:
        action = f"read the table {source.full_name} in {database.label}"
        declared = database.run(lambda connection: catalog.reflect(connection, source) or {}, action)
        is_loose = database.url.get_backend_name() == "sqlite"
    found = (_like(declared[name]["type"], is_loose, dialect) if name in declared else None for name in key)
    return [kind or _holding(name, rows) for name, kind in zip(key, found, strict=True)]


def _like(kind: TypeEngine[Any], is_loose: bool, dialect: str) -> TypeEngine[Any] | None:
    if isinstance(kind, sa.Integer):
        return sa.BigInteger()
    if isinstance(kind, sa.String):
        return _TEXT_KEY
    if is_loose or dialect == "sqlite":
        return None
    if isinstance(kind, sa.Uuid):
        return sa.Uuid()
    return kind.as_generic() if isinstance(kind, sa.Date | sa.DateTime | sa.Numeric) else None


def _holding(name: str, rows: Rows) -> TypeEngine[Any]:
    kind: TypeEngine[Any] = _TEXT_KEY
    for row in rows:
        value = tolerant(row.get(name))
        if isinstance(value, bytes):
            return sa.LargeBinary()
        if type(value) is not int or value.bit_length() > 63:
            return _TEXT_KEY
        kind = sa.BigInteger()
    return kind


def _result_type(schema: schemas.Schema, dialect: str) -> TypeEngine[Any]:
    types = schemas.json_types(schema) - {"null"}
    if types <= {"string"}:
        return sa.Text()
    if types == {"boolean"}:
        return sa.Boolean()
    if types == {"integer"}:
        return sa.BigInteger()
    if types <= {"integer", "number"}:
        return sa.Double()
    return JSONB() if dialect == "postgresql" else sa.JSON()
