"""A table as the place for a run's results."""

import logging
import os
import tempfile
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from cargo_prefect.api.errors import InputError
from cargo_prefect.records.sink import Column, Rows
from cargo_prefect.records.sql import catalog
from cargo_prefect.records.sql.create import create_table, key_types
from cargo_prefect.records.sql.database import Database, write_transaction
from cargo_prefect.records.sql.encode import Encoder
from cargo_prefect.records.sql.plan import Plan, check_plan, default_columns, make_plan
from cargo_prefect.records.sql.staging import Comparison, Staging
from cargo_prefect.records.sql.table import Table
from cargo_prefect.records.sqlite_version import require_sqlite

logger = logging.getLogger("prefect.cargo")


class Written(NamedTuple):
    """What a write did."""

    changed: int
    """Rows that were updated or inserted."""
    problems: list[str]
    """A sentence for each kind of value that could not be written. All else was."""
    missing: int = 0
    """Rows that a table which is only updated does not have, as when they were deleted meanwhile."""


class TableOutput:
    """Checks that a table can take a run's results, and writes them. Every call blocks.

    Args:
        table: Where the results go.
        source: The records that the rows came from. If that is a table, a new table copies its key's type.
    """

    def __init__(self, table: Table, *, source: object) -> None:
        self._table, self._source = table, source
        self._database = Database(table.connection)
        self.label = f"table {table.full_name} in {self._database.label}"
        self._action = f"write the {self.label}"
        if self._database.url.get_backend_name() == "sqlite":  # For UPDATE … FROM.
            require_sqlite((3, 33), "Writing to a SQLite table", "write to a file or another database")
        if not table.key:
            raise InputError(
                f"Cannot {self._action}: it has no `key`. Name the identifying column, as in key='id'."
            )
        self.is_source = isinstance(source, Table) and catalog.is_same_table(source, table)
        """Whether the rows were read from this very table."""
        self.feeds_source = self.is_source or catalog.may_show(source, table)
        """Whether what is written may be read back as the next run's input."""
        self.rows_show_table = self.is_source
        """Whether the rows show its cells as they were before any of their results were written."""
        self._inserts = not (table.columns or self.is_source)

    def written_columns(self, columns: list[Column]) -> dict[str, str]:
        """For each of the table's columns that is written, as it spells them, the result's column."""
        wanted = self._table.columns or {column.name: column.name for column in default_columns(columns)}
        known = [column.name for column in columns]
        written = {}
        for name, source in wanted.items():
            in_table = catalog.find_column(name, self._existing or ()) or name
            written[in_table] = catalog.find_column(source, known) or source
        return written

    def those_taken(self, names: Iterable[str]) -> list[str]:
        """Those of some optional result columns that the table has, or would be created with."""
        if self._table.columns:
            return []
        return [name for name in names if self._existing is None or catalog.find_column(name, self._existing)]

    @cached_property
    def _existing(self) -> catalog.Columns | None:
        if self._database.is_missing:
            return None
        return self._database.run(lambda each: catalog.reflect(each, self._table), self._action)

    def check(self, columns: list[Column], rows: Rows) -> None:
        """Refuse a write that is known to fail, by rehearsing it in a transaction that is rolled back.

        Args:
            columns: Every column of the result.
            rows: The input rows.
        """
        if not self._is_new_file():
            self._database.run(lambda connection: self._check(connection, columns, rows), self._action)
            return
        with tempfile.TemporaryDirectory() as folder:
            stand_in = Database(sa.URL.create(self._database.url.drivername, database=f"{folder}/trial.db"))
            stand_in.run(lambda connection: self._check(connection, columns, rows), self._action)

    def write(self, columns: list[Column], rows: Rows) -> Written:
        """Write the rows by key, in one transaction.

        Args:
            columns: Every column of the result.
            rows: The result's rows. A column that a row lacks is left as it is, and None is NULL.
        """
        self._is_new_file()
        return self._database.run(lambda connection: self._write(connection, columns, rows), self._action)

    def _is_new_file(self) -> bool:
        """Whether the database is a file that is yet to be made. One that cannot be is refused."""
        if not (self._database.file and self._database.is_missing):
            return False
        if not self._inserts:
            raise InputError(f"Cannot {self._action}: there is no such file. Check the path.")
        if not os.access(self._database.file.parent, os.W_OK):
            raise InputError(f"Cannot {self._action}: its folder is missing or read-only. Check the path.")
        return True

    def _check(self, connection: sa.Connection, columns: list[Column], rows: Rows) -> None:
        new_key = self._new_key(connection, columns, rows)
        with write_transaction(connection, commit=False):
            existing, created = self._find_or_create(connection, columns, new_key)
            try:
                plan = self._plan(connection, existing, columns)
                check_plan(plan, existing, self._action)
                self._rehearse(Staging(connection, self._table, plan), plan, rows)
            finally:
                # Not every database can roll back a CREATE TABLE.
                if created is not None and connection.dialect.name not in catalog.TESTED_DIALECTS:
                    created.drop(connection)

    def _rehearse(self, staging: Staging, plan: Plan, rows: Rows) -> None:
        staging.update()  # With nothing staged, these only prove the right to run them.
        if plan.inserts:
            staging.insert()
        encoder = Encoder(plan, self._action)
        staging.load(encoder.pages(rows, inputs_only=True))
        for (column, cause), count in encoder.unfit.items():
            raise InputError(
                f"Cannot {self._action}: its column {column!r} cannot hold {_count(count, 'value')} of the "
                f"input ({cause}). Correct the input, or the column's type."
            )
        missing = self._compare(staging).missing
        staging.drop()
        if missing and not (plan.inserts or self.is_source):
            if missing == staging.count:
                raise InputError(
                    f"Cannot {self._action}: it has none of the input's keys, and with `columns` only "
                    "existing rows are updated. Check `key`, or leave out `columns` to insert rows."
                )
            logger.warning(
                "The %s lacks the key of %s, whose answers will not be written there.",
                self.label,
                _count(missing, "input row"),
            )

    def _write(self, connection: sa.Connection, columns: list[Column], rows: Rows) -> Written:
        new_key = self._new_key(connection, columns, rows)
        with write_transaction(connection, commit=True):
            existing, _ = self._find_or_create(connection, columns, new_key)
            plan = self._plan(connection, existing, columns)
            if not plan.values:
                check_plan(plan, existing, self._action)
            staging, encoder = Staging(connection, self._table, plan), Encoder(plan, self._action)
            staging.load(encoder.pages(rows, shows_table=self.rows_show_table))
            written = self._merge(staging, plan)
            staging.drop()
        unfit = [
            f"{_count(count, 'value')} could not be written to the column {column!r} of the {self.label}: "
            f"{cause}."
            for (column, cause), count in encoder.unfit.items()
        ]
        unplaced = [
            f"{_count(count, 'value')} could not be written: the {self.label} has no column {column!r}."
            for column in plan.unplaced
            if (count := sum(row.get(column) is not None for row in rows))
        ]
        return written._replace(problems=[*unfit, *unplaced, *written.problems])

    def _merge(self, staging: Staging, plan: Plan) -> Written:
        before = self._compare(staging)
        changed, problems = before.different, []
        if before.different and 0 <= (updated := staging.update()) < before.different:
            # Either they were deleted in that instant, or the database passed over them without an error.
            changed = updated
            if ignored := min(staging.compare().different, before.different - updated):
                problems.append(
                    f"The {self.label} ignored the update of {_count(ignored, 'row')}. "
                    "Check its row security policies and triggers."
                )
        if not plan.inserts:
            return Written(changed, problems, before.missing)
        if before.missing:
            staging.insert()
            left = staging.compare().missing
            changed += max(0, before.missing - left)
            if left:
                problems.append(
                    f"{_count(left, 'row')} could not be added to the {self.label}, as happens when a row "
                    "has no value for a NOT NULL column."
                )
        return Written(changed, problems)

    def _compare(self, staging: Staging) -> Comparison:
        """Compare the staged rows with the table's, and refuse keys that do not identify one row."""
        if twins := staging.duplicate():
            raise InputError(
                f"Cannot {self._action}: rows {twins[0]:,} and {twins[1]:,} of the input have the same key. "
                "Remove one, or add a column to `key`."
            )
        comparison = staging.compare()
        if comparison.is_ambiguous:
            raise InputError(
                f"Cannot {self._action}: a key of the input matches several of its rows. "
                "Set `key` to columns that are unique there."
            )
        return comparison

    def _new_key(self, connection: sa.Connection, columns: list[Column], rows: Rows) -> dict[str, Any]:
        """The key's columns and their types, if the table is to be created.

        It is asked before the transaction, whose lock could keep the source from being read.
        """
        if not self._inserts or sa.inspect(connection).has_table(self._table.name, self._table.schema):
            return {}
        known = [column.name for column in columns]
        key = [catalog.require_column(name, known, "the input", self._action) for name in self._table.key]
        connection.rollback()
        types = key_types(key, self._source, rows, connection.dialect.name)
        return dict(zip(self._table.key, types, strict=True))

    def _find_or_create(
        self, connection: sa.Connection, columns: list[Column], new_key: dict[str, Any]
    ) -> tuple[catalog.Columns, sa.Table | None]:
        """The table's columns, and the table itself if this call created it."""
        if connection.dialect.name == "postgresql":
            # Workers that finish together would create the table twice, insert a key twice, or deadlock.
            lock = sa.func.hashtext(f"cargo_prefect {self._table.name}")
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(lock)))
        if (existing := catalog.reflect(connection, self._table)) is not None:
            return existing, None
        if not new_key:
            raise catalog.no_such_table(connection, self._table, self._action)
        created = create_table(connection, self._table, new_key, default_columns(columns))
        return catalog.reflect(connection, self._table) or {}, created

    def _plan(self, connection: sa.Connection, existing: catalog.Columns, columns: list[Column]) -> Plan:
        return make_plan(self._table, existing, columns, connection.dialect.name, self._inserts, self._action)


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
