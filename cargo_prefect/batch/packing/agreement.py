"""Whether a row's packed answer agrees with its single one."""

import json
from collections.abc import Callable
from typing import Any

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError
from cargo_prefect.batch.options import Packing
from cargo_prefect.chat.closed_schema import WRAPPER
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.json_text import only_json_value
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.records.prompt_function import place_of, source_of

_Pick = Callable[[Any], Any]
"""Gives the parts of a value that are compared."""


class Agreement:
    """Compares two valid answers: by the user's function, or else on their enum and boolean fields."""

    def __init__(self, packing: Packing, schema: OutputSchema) -> None:
        self._function, self._schema = packing.agrees, schema
        self._closed: JSON = schema.output["jsonSchema"]
        self._pick = _picker(self._closed)
        self.name = digest(source_of(packing.agrees))[:12] if packing.agrees else "fields"
        """Changes when the way of comparing does."""

    @property
    def can_compare(self) -> bool:
        return bool(self._function or self._pick)

    def __call__(self, packed: str, single: str) -> bool:
        if self._function is None:
            return bool(self._picked(packed) == self._picked(single))
        try:
            return bool(self._function(self._schema.parse(packed), self._schema.parse(single)))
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


def _picker(schema: Any) -> _Pick | None:
    """How to pick the enums and booleans out of a closed schema's values. None if it has none."""
    branches = [each for each in _branches(schema) if each.get("type") != "null"]
    choices = [each.get("enum") or [each["const"]] for each in branches if each.keys() & {"enum", "const"}]
    booleans = sum(
        each.get("type") in ("boolean", ["boolean", "null"], ["null", "boolean"]) for each in branches
    )
    if len(choices) + booleans == len(branches) and (booleans or sum(map(len, choices)) > 1):
        return lambda value: value
    names = {name for each in branches for name in each.get("properties", ())}
    fields = {
        name: pick
        for name in sorted(names)
        if (
            pick := _picker(
                {"anyOf": [b["properties"][name] for b in branches if name in b.get("properties", ())]}
            )
        )
    }
    items = _picker({"anyOf": kinds}) if (kinds := [b["items"] for b in branches if "items" in b]) else None

    def pick_parts(value: Any) -> Any:
        if isinstance(value, dict):
            return [pick(value.get(name)) for name, pick in fields.items()]
        # The order of a list of labels says nothing.
        return sorted(map(items, value), key=repr) if items and isinstance(value, list) else None

    return pick_parts if fields or items else None


def _branches(schema: Any) -> list[JSON]:
    if not isinstance(schema, dict):
        return [{}]
    return (
        [each for branch in schema["anyOf"] for each in _branches(branch)] if "anyOf" in schema else [schema]
    )
