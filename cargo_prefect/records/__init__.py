"""Files and tables in and out, and prompt rendering."""

from cargo_prefect.records.cells import MAX_RECORD_SIZE
from cargo_prefect.records.output import Output
from cargo_prefect.records.prompt import Prompt
from cargo_prefect.records.reader import Links
from cargo_prefect.records.source import Records, Source
from cargo_prefect.records.sql.table import Query, Table
lazy from cargo_prefect.records.sql.output import TableOutput, Written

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
