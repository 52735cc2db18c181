"""The limits that OpenAI's strict mode puts on a JSON Schema."""

from collections.abc import Iterator
from typing import Any

_REFUSED_KEYWORDS = ("oneOf", "allOf", "not", "if", "uniqueItems", "prefixItems", "patternProperties")
_TYPING_KEYWORDS = ("type", "enum", "const", "anyOf", "$ref")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


def strict_mode_error(schema: dict[str, Any]) -> str | None:
    """The error that a provider in strict mode gives for `schema`, or None if it takes it."""
    if schema.get("type") != "object" or "anyOf" in schema:
        problem: str | None = "the root must be of type 'object'"
    else:
        problem = next(_problems(schema, ()), None)
    return problem and f"Invalid schema for response_format 'response': {problem}."


def _problems(node: Any, path: tuple[str, ...]) -> Iterator[str]:
    yield from (f"In context={path}, {problem}" for problem in _own_problems(node))
    if not isinstance(node, dict):
        return
    for keyword in ("properties", "$defs", "definitions"):
        for name, child in node.get(keyword, {}).items():
            yield from _problems(child, (*path, keyword, name))
    for index, branch in enumerate(node.get("anyOf", ())):
        yield from _problems(branch, (*path, "anyOf", str(index)))
    if "items" in node:
        yield from _problems(node["items"], (*path, "items"))


def _own_problems(node: Any) -> Iterator[str]:
    if not isinstance(node, dict):
        yield "a schema must be an object"
        return
    yield from (f"{keyword!r} is not permitted" for keyword in _REFUSED_KEYWORDS if keyword in node)
    if not any(keyword in node for keyword in _TYPING_KEYWORDS):
        yield "a schema must have a 'type' key"
    if "format" in node and node["format"] not in _FORMATS:
        yield f"{node['format']!r} is not a valid format"
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "array" in types and "items" not in node:
        yield "an array must have 'items'"
    if "object" in types:
        if node.get("additionalProperties") is not False:
            yield "'additionalProperties' must be given, and be false"
        for name in sorted(set(node.get("properties", ())) ^ set(node.get("required", ()))):
            yield f"'required' must list exactly the keys of 'properties', and differs in {name!r}"
