"""Files in and out, and prompt rendering."""

from cargo_prefect.records.cells import MAX_RECORD_SIZE
from cargo_prefect.records.output import Output
from cargo_prefect.records.prompt import Prompt
from cargo_prefect.records.source import Records, Source

__all__ = ["MAX_RECORD_SIZE", "Output", "Prompt", "Records", "Source"]
