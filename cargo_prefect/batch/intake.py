"""Reading and checking the whole input before anything is spent."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.spool import Spool
from cargo_prefect.records import Prompt, Source

Row = dict[str, Any]
Page = tuple[list[bytes], list[str]]

_PAGE_ROWS = 2000
_PAGE_CHARACTERS = 4_000_000


@dataclass
class Intake:
    """The input, in pages: each row's key and prompt, and apart from those its cells."""

    prompts: Spool[Page] = field(default_factory=Spool)
    rows: Spool[tuple[list[bytes], list[Row]]] = field(default_factory=Spool)
    columns: list[str] = field(default_factory=list)
    total: int = 0


def read_input(source: Source, prompt: Prompt, key_of: Callable[[str], bytes], limit: int | None) -> Intake:
    intake = Intake()
    records = islice(source, limit)
    while True:
        rows: list[Row] = []
        prompts: list[str] = []
        size = 0
        for where, row in records:
            try:
                prompts.append(text := prompt.render(row))
            except InputError as error:
                raise InputError(f"At {source.describe(where)}: {error}") from error.__cause__
            rows.append(row)
            if (size := size + len(text)) > _PAGE_CHARACTERS or len(rows) == _PAGE_ROWS:
                break
        if not rows:
            break
        keys = [key_of(text) for text in prompts]
        try:
            intake.prompts.append((keys, prompts))
            intake.rows.append((keys, rows))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"A record holds a value that is not plain data: {error}") from None
        except OSError as error:
            raise InputError(f"Cannot copy the input to the temporary folder: {error.strerror}.") from None
        intake.total += len(rows)
    intake.columns = source.columns
    prompt.check(intake.columns)
    return intake
