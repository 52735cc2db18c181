"""Files and tables in and out, and prompt rendering."""

from typing import TYPE_CHECKING, Any

from cargo_prefect.records.cells import MAX_RECORD_SIZE
from cargo_prefect.records.output import Output
from cargo_prefect.records.prompt import Prompt
from cargo_prefect.records.reader import Links
from cargo_prefect.records.source import Records, Source
from cargo_prefect.records.sql.table import Query, Table

if TYPE_CHECKING:
    from cargo_prefect.records.sql.output import TableOutput, Written

__all__ = [
    "MAX_RECORD_SIZE",
    "Links",
    "Output",
    "Prompt",
    "Query",
    "Records",
    "Source",
    "Table",
    "TableOutput",
    "Written",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import SQLAlchemy only when a table is written."""
        if name in ("TableOutput", "Written"):
            from cargo_prefect.records.sql import output

            return getattr(output, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
