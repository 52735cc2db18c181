"""What a run needs of the place where its results go."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Column(NamedTuple):
    """One column of a result."""

    name: str
    schema: Mapping[str, Any] | None = None
    """The JSON Schema of its values, with no `$ref`. None for a column of the input."""


Rows = Iterable[Mapping[str, Any]]
"""They can be iterated more than once."""
