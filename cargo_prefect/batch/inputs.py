"""Opening a request's records, whether they are a source's or the rows of a chain's earlier step."""

import os
from typing import NamedTuple, cast

from cargo_prefect.batch.layout import Layout
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.result import BatchResult
from cargo_prefect.batch.rows import AS_GIVEN, EarlierRows
from cargo_prefect.records import Prompt, Query, Records, Source, Table


class Input(NamedTuple):
    """A request's prompt, and the reader of its records."""

    prompt: Prompt
    source: Source | EarlierRows
    origin: Records
    """The file or table that their chain began with, or else nothing."""
    earlier: Layout | None
    """The columns of the chain's earlier steps."""


def open_input(request: BatchRequest) -> Input:
    if isinstance(request.records, BatchResult):
        rows = request.records.stored_rows()
        # A function of the whole row would make a new prompt whenever an earlier step asked again.
        hidden = {name for step in rows.layout.steps for name in step.bookkeeping}
        prompt = Prompt(request.prompt, {*hidden, AS_GIVEN})
        prompt.check((earlier := EarlierRows(rows)).columns)
        return Input(prompt, earlier, rows.origin, rows.layout)
    prompt, records = Prompt(request.prompt), cast(Records, request.records)
    origin = records if isinstance(records, str | os.PathLike | Table | Query) else ()
    source = Source(
        records,
        encoding=request.encoding,
        quoted=request.quoted,
        sheet=request.sheet,
        links=request.links,
        fields=prompt.fields,
    )
    return Input(prompt, source, origin, None)
