"""Which result column goes to which table column, and whether it can."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.sink import Column
from cargo_prefect.records.sql import catalog, schemas
from cargo_prefect.records.sql.converters import Converter, converter_for
from cargo_prefect.records.sql.table import Table


class Target(NamedTuple):
    """A table column, and the column of the rows that fills it."""

    name: str
    source: Column
    type: Any
    converter: Converter
    is_nullable: bool


@dataclass
class Plan:
    """The columns of one write."""

    key: list[Target]
    values: list[Target]
    inserts: bool
    """Whether a key that the table lacks gets a new row."""
    unplaced: list[str] = field(default_factory=list)
    """Result columns that should be written, and that the table lacks."""


def default_columns(columns: list[Column]) -> list[Column]:
    """The result columns that are written without `Table.columns`.

    An answer with named fields is written as its fields, and any other answer whole.
    """
    results = [column for column in columns if column.schema is not None]
    left_out: set[str] = set()
    for whole in results:
        fields = [column.name for column in results if column.name.startswith(f"{whole.name}.")]
        if fields and "." not in whole.name:
            left_out.update([whole.name] if schemas.has_properties(whole.schema or {}) else fields)
    return [column for column in results if column.name not in left_out]


def make_plan(
    table: Table, existing: catalog.Columns, columns: list[Column], dialect: str, inserts: bool, action: str
) -> Plan:
    """Match the columns of the rows with those of the table."""
    by_name = {column.name: column for column in columns}

    def target(name: str, source: str, owner: str) -> Target:
        name = catalog.require_column(name, existing, "the table", action)
        column = by_name[catalog.require_column(source, by_name, owner, action)]
        kind = existing[name]["type"]
        return Target(name, column, kind, converter_for(kind, dialect), existing[name]["nullable"])

    plan = Plan([target(name, name, "the input") for name in table.key], [], inserts)
    for name, source in (
        table.columns or {each.name: each.name for each in default_columns(columns)}
    ).items():
        if table.columns or catalog.find_column(name, existing):
            plan.values.append(target(name, source, "the result"))
        else:
            plan.unplaced.append(name)
    used = [each.name for each in (*plan.key, *plan.values)]
    if twice := [name for name in used if used.count(name) > 1]:
        raise InputError(
            f"Cannot {action}: its column {twice[0]!r} is named twice by `key` and the columns to write. "
            "Name it once."
        )
    return plan


def check_plan(plan: Plan, existing: catalog.Columns, action: str) -> None:
    """Refuse a table that is known not to hold the results."""
    if plan.unplaced:
        raise InputError(
            f"Cannot {action}: it has no column {', '.join(map(repr, plan.unplaced))}, and an existing table "
            "is never altered. Add what it lacks, or say what to write with `columns`."
        )
    for target in plan.values:
        if (schema := target.source.schema) is None:
            continue
        if not target.is_nullable and "null" in schemas.json_types(schema):
            raise InputError(
                f"Cannot {action}: its column {target.name!r} is NOT NULL, and {target.source.name} can be "
                "null. Allow NULL there, or write another column."
            )
        if objection := target.converter.objection(schema):
            raise InputError(
                f"Cannot {action}: its column {target.name!r} ({_type_name(target.type)}) cannot hold "
                f"{objection}, as {target.source.name} needs. Change the column's type, or the output schema."
            )
    written = {target.name for target in (*plan.key, *plan.values)}
    for name, column in existing.items():
        is_filled = column["nullable"] or any(map(column.get, ("default", "identity", "computed")))
        if plan.inserts and name not in written and not (is_filled or column.get("autoincrement") is True):
            raise InputError(
                f"Cannot {action}: a new row would have no value for its column {name!r}, which is NOT NULL. "
                "Give that a default, or set `columns` to update existing rows only."
            )


def _type_name(kind: Any) -> str:
    length = getattr(kind, "length", None)
    name = type(kind).__name__.upper().replace("NULLTYPE", "an unknown type")
    return f"{name}({length})" if length and not hasattr(kind, "enums") else name
