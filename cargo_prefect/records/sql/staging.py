"""The temporary table that rows are loaded into, and the statements that merge it into the user's."""

import json
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from cargo_prefect.records.sql import catalog
from cargo_prefect.records.sql.encode import Page
from cargo_prefect.records.sql.plan import Plan, Target
from cargo_prefect.records.sql.table import Table

_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Comparison(NamedTuple):
    """How the staged rows compare with the table's."""

    missing: int
    """Staged rows whose key the table lacks."""
    different: int
    """Rows of the table that an update would change."""
    is_ambiguous: bool
    """Whether a key matches several rows of the table."""


class _CreateTemporaryTable(sa.Executable, sa.ClauseElement):
    inherit_cache = False

    def __init__(self, name: str, query: sa.Select[Any]) -> None:
        self.name, self.query = name, query


@compiles(_CreateTemporaryTable)
def _compile_create(element: _CreateTemporaryTable, compiler: Any, **options: Any) -> str:
    query = compiler.process(element.query, **options)
    return f"CREATE TEMPORARY TABLE {compiler.preparer.quote(element.name)} AS {query}"


class Staging:
    """A temporary table with the columns that `Encoder` describes. Making one creates it.

    Its columns copy the types of the user's, so a value is rounded or padded before the two are compared.
    """

    def __init__(self, connection: sa.Connection, table: Table, plan: Plan) -> None:
        self._connection, self._plan, self._dialect = connection, plan, connection.dialect.name
        self._table = catalog.clause(connection, table, [each.name for each in (*plan.key, *plan.values)])
        self._targets = {f"k{at}": each for at, each in enumerate(plan.key)}
        self._targets |= {f"v{at}": each for at, each in enumerate(plan.values)}
        copies = [self._table.c[each.name].label(name) for name, each in self._targets.items()]
        integers = ["n", *(f"keep{at}" for at in range(len(plan.values)))]
        shape = sa.select(*copies, *(sa.cast(sa.null(), sa.Integer).label(name) for name in integers))
        self._name = f"cargo_prefect_staging_{uuid.uuid4().hex[:12]}"
        connection.execute(_CreateTemporaryTable(self._name, shape.where(sa.false())))
        self._staged = sa.table(self._name, *map(sa.column, [*self._targets, *integers]))
        self._key = [self._staged.c[f"k{at}"] for at in range(len(plan.key))]
        pairs = zip(plan.key, self._key, strict=True)
        self._same_key = sa.and_(*(self._table.c[each.name] == staged for each, staged in pairs))
        self._joined = self._staged.outerjoin(self._table, self._same_key)
        self._is_missing = self._table.c[plan.key[0].name].is_(None)
        self.count = 0
        """How many rows have been loaded."""

    def load(self, pages: Iterable[Page]) -> None:
        """Add rows, with one statement for each page."""
        from_json = self._insert_from_json()
        for page in pages:
            if self._dialect != "postgresql":
                self._serialise_json_columns(page)
            if from_json is not None:
                self._connection.execute(from_json, {"page": _to_json(page)})
            else:
                blank = dict.fromkeys(self._staged.c.keys())
                self._connection.execute(self._staged.insert(), [blank | row for row in page])
            self.count += len(page)
        if self._dialect == "postgresql":  # It gathers no statistics on a temporary table by itself.
            self._connection.execute(
                sa.text(f"ANALYZE {self._name} ({', '.join(c.name for c in self._key)})")
            )

    def duplicate(self) -> tuple[int, int] | None:
        """The positions of two rows that have the same key, as the database compares keys."""
        first, last = sa.func.min(self._staged.c.n), sa.func.max(self._staged.c.n)
        query = sa.select(first, last).group_by(*self._key).having(first < last).order_by(first).limit(1)
        found = self._connection.execute(query).first()
        return (found[0], found[1]) if found else None

    def compare(self) -> Comparison:
        """Count what a merge would do."""
        one: Any = sa.literal_column("1")
        missing = sa.func.count(sa.case((self._is_missing, one)))
        different = sa.func.count(sa.case((~self._is_missing & self._differs(), one)))
        query = sa.select(missing, different, sa.func.count()).select_from(self._joined)
        counts = self._connection.execute(query).one()
        return Comparison(counts[0], counts[1], counts[2] > self.count)

    def update(self) -> int:
        """Update the rows that differ. Returns the driver's count, which is negative if it has none."""
        values = {
            self._table.c[each.name]: sa.case(
                (self._is_given(at), self._staged.c[f"v{at}"]), else_=self._table.c[each.name]
            )
            for at, each in enumerate(self._plan.values)
        }
        statement = self._table.update().where(self._same_key, self._differs()).values(values)
        return self._connection.execute(statement).rowcount

    def insert(self) -> None:
        """Insert the rows whose key the table lacks, except those with no value for a NOT NULL column."""
        required = [self._is_given(at) for at, each in enumerate(self._plan.values) if not each.is_nullable]
        rows = sa.select(*(self._staged.c[name] for name in self._targets)).select_from(self._joined)
        self._connection.execute(
            self._table.insert().from_select(list(self._table.c), rows.where(self._is_missing, *required))
        )

    def drop(self) -> None:
        """Remove the temporary table, which would otherwise last as long as a pooled connection."""
        self._connection.execute(sa.text(f"DROP TABLE {self._name}"))

    def _is_given(self, at: int) -> sa.ColumnElement[bool]:
        return self._staged.c[f"keep{at}"].is_(None)

    def _differs(self) -> sa.ColumnElement[bool]:
        tests = []
        for at, each in enumerate(self._plan.values):
            # SQLite takes the collation of the left side, and the user's column may ignore case.
            new, old = (
                self._exact(side, each) for side in (self._staged.c[f"v{at}"], self._table.c[each.name])
            )
            tests.append(self._is_given(at) & new.is_distinct_from(old))
        return sa.or_(sa.false(), *tests)

    def _exact(self, column: sa.ColumnElement[Any], target: Target) -> sa.ColumnElement[Any]:
        """The column in a form whose equality is exact: `json` has none, and text's may ignore case."""
        is_textual = target.converter.is_json or isinstance(target.type, sa.String)
        if self._dialect == "postgresql" and (is_textual or target.converter.item):
            return sa.cast(column, sa.Text).collate("C")
        if self._dialect == "duckdb" and is_textual:
            return sa.func.encode(sa.cast(column, sa.Text))
        return column

    def _insert_from_json(self) -> sa.TextClause | None:
        """An INSERT that takes a page as one JSON parameter, where that is much quicker than executemany.

        Only names that this class made up are in its text.
        """
        if self._dialect == "postgresql":
            rows = f"* FROM json_populate_recordset(NULL::{self._name}, CAST(CAST(:page AS text) AS json))"
        elif self._dialect == "duckdb":
            lists = {name for name, each in self._targets.items() if each.converter.item}
            cells = (
                f"r{'->' if column.name in lists else '->>'}'{column.name}'" for column in self._staged.c
            )
            rows = f"{', '.join(cells)} FROM (SELECT unnest(CAST(CAST(:page AS JSON) AS JSON[])) AS r)"
        else:
            return None
        return sa.text(f"INSERT INTO {self._name} SELECT {rows}")

    def _serialise_json_columns(self, page: Page) -> None:
        for name in (name for name, each in self._targets.items() if each.converter.is_json):
            for row in page:
                if name in row:
                    row[name] = _to_json(row[name])
