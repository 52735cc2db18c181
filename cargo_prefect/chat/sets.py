"""Writing a model's sets in one order, since Python's differs from process to process."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel, RootModel


def in_set_order(items: list[Any]) -> list[Any]:
    """JSON values in the order in which a set of them is written."""
    return sorted(
        items, key=lambda item: (item, "") if isinstance(item, int | float) else (0, json.dumps(item))
    )


class SetSorter:
    """Sorts the lists that a model's sets are written as."""

    def __init__(self, model: type[BaseModel]) -> None:
        found = set(_set_fields(model.__pydantic_core_schema__))
        # Where two models use one name, sorting wins: only that gives one order in every process.
        self._ordered_by_user = {name for name, _ in found if (name, False) not in found}

    def sort(self, answer: BaseModel, written: Any) -> None:
        """Sort `written`, which is `answer` as JSON, in place."""
        try:
            value: Any = answer.model_dump(by_alias=True, warnings=False)
        except TypeError:  # A set of models cannot be dumped as a set.
            value = answer
        self._sort(value, written)

    def _sort(self, value: Any, written: Any) -> None:
        if isinstance(value, RootModel):
            self._sort(value.root, written)
        elif isinstance(value, BaseModel) and isinstance(written, dict):
            keys = {name: field.serialization_alias for name, field in type(value).model_fields.items()}
            keys |= {name: field.alias for name, field in type(value).model_computed_fields.items()}
            parts = {key or name: getattr(value, name, None) for name, key in keys.items()}
            self._sort({key: parts.get(key) for key in written}, written)
        elif is_dataclass(value):
            self._sort({field.name: getattr(value, field.name) for field in fields(value)}, written)
        elif isinstance(value, set | frozenset) and isinstance(written, list):
            self._sort(list(value), written)
            if not all(map(_has_fixed_hash, value)):
                written[:] = in_set_order(written)
        elif isinstance(value, dict) and isinstance(written, dict):
            for (key, part), in_order in zip(written.items(), value.values(), strict=False):
                if key not in self._ordered_by_user:
                    self._sort(value.get(key, in_order), part)  # JSON spells a key such as 1 otherwise.
        elif isinstance(value, list | tuple | deque) and isinstance(written, list):
            for pair in zip(value, written, strict=False):
                self._sort(*pair)


def _has_fixed_hash(item: Any) -> bool:
    """Whether a set of such items has one order in every process. Paid prompts may show it, so it is kept."""
    if isinstance(item, tuple):
        return all(map(_has_fixed_hash, item))
    return isinstance(item, int | float | Decimal | UUID)


def _set_fields(schema: Any, field: str = "", is_ordered: bool = False) -> Iterator[tuple[str, bool]]:
    """For each set in a core schema, its field's written name, and whether the user's function writes it.

    Only a plain serializer for JSON alone counts. `model_dump` shows what any other makes of the set.
    """
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _set_fields(part, field, is_ordered)
    elif isinstance(schema, dict):
        match schema:
            case {"serialization": {"type": "function-plain", "when_used": "json" | "json-unless-none"}}:
                is_ordered = True
        if schema.get("type") in ("set", "frozenset"):
            yield field, is_ordered
        for key, part in schema.items():
            is_field = isinstance(part, dict) and str(part.get("type")).endswith("-field")
            name = (part.get("serialization_alias") or key) if is_field else field
            yield from _set_fields(part, name, is_ordered)
