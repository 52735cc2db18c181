"""What a result column's JSON Schema says about its values."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def json_types(schema: Schema) -> set[str]:
    """The JSON types that a value may have, "null" included. It has "any" if the schema does not say."""
    found: set[str] = set()
    for choice in _choices(schema):
        if labels := _labels(choice):
            found.update(_TYPES.get(type(label), "any") for label in labels)
        else:
            declared = choice.get("type", "object" if "properties" in choice else "any")
            found.update([declared] if isinstance(declared, str) else declared)
    return found


def samples(schema: Schema) -> Iterator[Any]:
    """Values that the schema names as possible: its labels, and the ends of its range."""
    for choice in _choices(schema):
        yield from _labels(choice)
        yield from (choice[end] for end in ("minimum", "maximum") if end in choice)


def max_length(schema: Schema) -> int:
    """The greatest `maxLength` that the schema declares, or 0."""
    return max((choice.get("maxLength", 0) for choice in _choices(schema)), default=0)


def item_schemas(schema: Schema) -> list[Schema]:
    """The schemas of an array's items."""
    return [choice["items"] for choice in _choices(schema) if isinstance(choice.get("items"), Mapping)]


def has_properties(schema: Schema) -> bool:
    """Whether the schema is of an object with named fields."""
    return any(choice.get("properties") for choice in _choices(schema))


def _labels(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _choices(schema: Any) -> Iterator[Schema]:
    if not isinstance(schema, Mapping):
        yield {}
    elif "type" not in schema and (
        branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]
    ):
        for branch in branches:
            yield from _choices(branch)
    else:
        yield schema
