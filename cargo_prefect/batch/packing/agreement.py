"""Whether a row's packed answer agrees with its single one."""

import json
from collections.abc import Callable
from typing import Any

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError, InvalidAnswerError
from cargo_prefect.batch.options import Packing
from cargo_prefect.chat.closed_schema import WRAPPER
from cargo_prefect.chat.json_text import only_json_value
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.schema_parts import branches_of, choices_of, parts_of
from cargo_prefect.records.prompt_function import place_of

_Pick = Callable[[Any], Any]
"""Gives the parts of a value that are compared."""


class Agreement:
    """Compares two answers: by the user's function, or else on their enum and boolean fields."""

    def __init__(self, packing: Packing, schema: OutputSchema) -> None:
        self._function, self._schema = packing.agrees, schema
        self._closed: JSON = schema.output["jsonSchema"]
        self._pick = _picker([self._closed])

    @property
    def can_compare(self) -> bool:
        return bool(self._function or self._pick)

    def __call__(self, packed: str, single: str) -> bool:
        try:
            answers = self._schema.parse(packed), self._schema.parse(single)
        except InvalidAnswerError:
            return False
        if self._function is None:
            return bool(self._picked(packed) == self._picked(single))
        try:
            return bool(self._function(*answers))
        except Exception as error:
            raise InputError(
                f"The `agrees` function raised {type(error).__name__}{place_of(error)}. Mend it and run the "
                "job again; the audit goes on with the answers that it has."
            ) from None

    def _picked(self, text: str) -> Any:
        assert self._pick
        fields = self._closed.get("properties", ())
        value = json.loads(only_json_value(text, fields))
        if list(fields) == [WRAPPER] and not (isinstance(value, dict) and WRAPPER in value):
            value = {WRAPPER: value}
        return self._pick(value)


def _picker(schemas: list[Any]) -> _Pick | None:
    """How to pick the enums and booleans out of a value that fits any of `schemas`, if they have any."""
    branches = [branch for schema in schemas for branch in branches_of(schema)]
    choices = [choice for each in branches for choice in choices_of(each)]
    is_choice = len(choices) > 1 or bool(choices and sum(each.get("type") != "null" for each in branches) > 1)
    named = [each["properties"] for each in branches if "properties" in each]
    picks = {
        name: _picker([each[name] for each in named if name in each]) for fields in named for name in fields
    }
    others = _picker(kinds) if (kinds := parts_of(branches, "additionalProperties")) else None
    items = _picker(kinds) if (kinds := parts_of(branches, "items")) else None

    def pick(value: Any) -> Any:
        if isinstance(value, dict):
            picked = ((name, its(part)) for name, part in value.items() if (its := picks.get(name, others)))
            return sorted(pair for pair in picked if pair[1] is not None)
        if isinstance(value, list):  # The order of a list of labels says nothing.
            return sorted(map(items, value), key=repr) if items else None
        return value if is_choice and value in choices else None

    return pick if is_choice or any(picks.values()) or others or items else None
