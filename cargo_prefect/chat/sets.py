"""Writing a model's sets in one order, since Python's differs from process to process."""

import json
from typing import Any

from pydantic import BaseModel, PlainSerializer, RootModel, WrapSerializer
from pydantic_core import to_jsonable_python


def in_set_order(items: list[Any]) -> list[Any]:
    """JSON values in the order in which a set of them is written."""
    return sorted(
        items, key=lambda item: (item, "") if isinstance(item, int | float) else (0, json.dumps(item))
    )


def sort_sets(value: Any, written: Any) -> None:
    """Sort the lists in `written` that are the sets in `value`, unless the user's serializer wrote them."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if _has_serializer(type(value), name):
                continue
            if isinstance(value, RootModel):
                sort_sets(value.root, written)
            elif isinstance(written, dict):
                sort_sets(getattr(value, name, None), written.get(field.serialization_alias or name))
    elif isinstance(value, set | frozenset) and isinstance(written, list):
        if written == to_jsonable_python(value, by_alias=True, serialize_unknown=True):
            written[:] = in_set_order(written)
    elif isinstance(value, dict) and isinstance(written, dict) and len(value) == len(written):
        sort_sets(list(value.values()), list(written.values()))
    elif isinstance(value, list | tuple) and isinstance(written, list):
        for pair in zip(value, written, strict=False):
            sort_sets(*pair)


def _has_serializer(model: type[BaseModel], name: str) -> bool:
    decorated = (each.info.fields for each in model.__pydantic_decorators__.field_serializers.values())
    return any(name in fields or "*" in fields for fields in decorated) or any(
        isinstance(each, PlainSerializer | WrapSerializer) for each in model.model_fields[name].metadata
    )
