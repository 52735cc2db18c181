"""Values that satisfy a JSON Schema.

Each value depends only on a seed and its own place in the document, so neither the order of a
schema's keys nor inlining its references changes the result.
"""

import re
import string
from collections.abc import Callable, Iterable
from hashlib import blake2b
from importlib import import_module
from math import ceil, floor
from typing import Any
from uuid import UUID

Schema = dict[str, Any]

_SPAN = 1_000_000
# Below this depth optional parts are left out, which ends a recursive schema.
_SHALLOW = 6
_DEEPEST = 64
_FORMATS: dict[str, Callable[[int], str]] = {
    "date": lambda n: f"{2000 + n % 25}-{1 + n // 25 % 12:02}-{1 + n // 300 % 28:02}",
    "time": lambda n: f"{n % 24:02}:{n // 24 % 60:02}:{n // 1440 % 60:02}Z",
    "date-time": lambda n: f"{_FORMATS['date'](n)}T{_FORMATS['time'](n >> 16)}",
    "duration": lambda n: f"PT{n % _SPAN}S",
    "email": lambda n: f"emulated-{n:x}@example.com",
    "hostname": lambda n: f"emulated-{n:x}.example.com",
    "uri": lambda n: f"https://example.com/emulated/{n:x}",
    "uuid": lambda n: str(UUID(int=n << 64 | n, version=4)),
    "uuid4": lambda n: _FORMATS["uuid"](n),
    "ipv4": lambda n: f"192.0.2.{n % 256}",
    "ipv6": lambda n: f"2001:db8::{n % 65536:x}",
}
_CLASSES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}


def draw(text: str) -> int:
    """A stable 64-bit number for `text`."""
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


def sample(schema: Schema, seed: str) -> Any:
    return _value(schema, schema, seed, 0)


def _prefers_null(place: str, depth: int) -> bool:
    """Whether a value that may be null is null: one time in four, and always deep in a document."""
    return depth >= _SHALLOW or (depth > 0 and draw(place + "?") % 4 == 0)


def _flatten(schema: Schema | bool, root: Schema, place: str, depth: int) -> Schema:
    """Follows references, and settles on one branch of each choice."""
    if not isinstance(schema, dict):
        return {}
    if "$ref" in schema:
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[step.replace("~1", "/").replace("~0", "~")]
        keyword, branches = "$ref", [target]
    elif "allOf" in schema:
        keyword, branches = "allOf", schema["allOf"]
    elif "anyOf" in schema or "oneOf" in schema:
        keyword = "anyOf" if "anyOf" in schema else "oneOf"
        nulls = [b for b in schema[keyword] if isinstance(b, dict) and b.get("type") == "null"]
        others = [b for b in schema[keyword] if b not in nulls]
        if {"type": "string"} in others and any(
            isinstance(b, dict) and b.get("type") == "number" for b in others
        ):
            # Pydantic writes a Decimal this way, and not every string is one.
            others.remove({"type": "string"})
        choices = (nulls or others) if _prefers_null(place, depth) else (others or nulls)
        branches = [choices[draw(place + "|") % len(choices)]]
    else:
        return schema
    merged = _flatten({k: v for k, v in schema.items() if k != keyword}, root, place, depth)
    for branch in branches:
        part = _flatten(branch, root, place, depth)
        both = merged | part
        if "properties" in merged and "properties" in part:
            both["properties"] = merged["properties"] | part["properties"]
        if "required" in merged and "required" in part:
            both["required"] = [*merged["required"], *part["required"]]
        merged = both
    return merged


def _value(given: Schema | bool, root: Schema, place: str, depth: int) -> Any:
    if depth > _DEEPEST:
        raise ValueError("the schema has no finite value")
    schema = _flatten(given, root, place, depth)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][draw(place) % len(schema["enum"])]
    kind = schema.get("type") or (
        "object" if "properties" in schema else "array" if "items" in schema else "string"
    )
    if isinstance(kind, list):
        others = [each for each in kind if each != "null"]
        kind = "null" if not others or ("null" in kind and _prefers_null(place, depth)) else others[0]
    match kind:
        case "object":
            return _object(schema, root, place, depth + 1)
        case "array":
            return _array(schema, root, place, depth + 1)
        case "integer" | "number":
            return _number(schema, draw(place), whole=kind == "integer")
        case "boolean":
            return draw(place) % 2 == 1
        case "null":
            return None
    return _string(schema, place)


def _object(schema: Schema, root: Schema, place: str, depth: int) -> dict[str, Any]:
    properties, required = schema.get("properties", {}), schema.get("required", ())
    others = schema.get("additionalProperties", True)
    names = [*(properties if depth < _SHALLOW else ()), *required]
    least = schema.get("minProperties", int(not properties and others is not False and depth < _SHALLOW))
    names += [f"emulated_{index}" for index in range(least - len(set(names)))]
    return {
        name: _value(properties.get(name, others), root, f"{place}.{name}", depth)
        for name in dict.fromkeys(names)
    }


def _array(schema: Schema, root: Schema, place: str, depth: int) -> list[Any]:
    first, rest = schema.get("prefixItems", []), schema.get("items", True)
    if isinstance(rest, list):
        first, rest = rest, True
    least = schema.get("minItems", 0)
    wanted = len(first) or (1 + draw(place) % 3 if depth < _SHALLOW else 0)
    count = min(max(least, wanted), schema.get("maxItems", _SPAN))
    items: list[Any] = []
    for attempt in range(count * 50):
        item = _value(
            first[len(items)] if len(items) < len(first) else rest, root, f"{place}[{attempt}", depth
        )
        if not (schema.get("uniqueItems") and item in items):
            items.append(item)
        if len(items) == count:
            break
    return items


def _number(schema: Schema, number: int, *, whole: bool) -> float:
    lows = [schema[key] for key in ("minimum", "exclusiveMinimum") if key in schema]
    highs = [schema[key] for key in ("maximum", "exclusiveMaximum") if key in schema]
    low = max(lows) if lows else 0 if not highs or min(highs) > 0 else min(highs) - _SPAN
    high = min(highs) if highs else low + _SPAN
    step = schema.get("multipleOf", 1 if whole else None)
    if step is None:
        exact: float = low + (high - low) * (1 + number % 9998) / 10000
        return round(exact, 4) if low < round(exact, 4) < high else exact
    if whole and step != int(step):
        step = step.as_integer_ratio()[0] if step > 1 else 1
    first, last = ceil(low / step), floor(high / step)
    first += first * step == schema.get("exclusiveMinimum")
    last -= last * step == schema.get("exclusiveMaximum")
    count = max(1, last - first + 1)
    # Validators divide in floating point, where some true multiples of 0.1 leave a remainder.
    multiples = ((first + (number + shift) % count) * step for shift in range(min(count, 100)))
    value: float = next((m for m in multiples if (m / step).is_integer()), first * step)
    return int(value) if whole else value


def _string(schema: Schema, place: str) -> str:
    number = draw(place)
    if schema.get("format") in _FORMATS:
        return _FORMATS[schema["format"]](number)
    least, most = schema.get("minLength", 0), schema.get("maxLength", _SPAN)
    text = f"emulated {number >> 16:012x}".ljust(least, ".")
    if len(text) > most:
        text = text[len(text) - most :]
    if "pattern" not in schema or re.search(schema["pattern"], text):
        return text
    # The standard library has no public way to take a pattern apart.
    parsed = import_module("re._parser").parse(schema["pattern"])
    for attempt in range(200):
        text = _spell(parsed, f"{place}~{attempt}", 3 + attempt // 4)
        if least <= len(text) <= most and re.search(schema["pattern"], text):
            break
    return text


def _spell(nodes: Iterable[tuple[Any, Any]], place: str, stretch: int) -> str:
    text = ""
    for index, (operator, argument) in enumerate(nodes):
        here = f"{place}.{index}"
        match str(operator):
            case "LITERAL":
                text += chr(argument)
            case "SUBPATTERN":
                text += _spell(argument[3], here, stretch)
            case "BRANCH":
                text += _spell(argument[1][draw(here) % len(argument[1])], here, stretch)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = argument
                count = min(most, least + draw(here) % stretch)
                text += "".join(_spell(body, f"{here}*{turn}", stretch) for turn in range(count))
            case "IN" | "ANY" | "NOT_LITERAL":
                members = argument if str(operator) == "IN" else [("RANGE", (97, 122))]
                letters = _letters(members)
                text += letters[draw(here) % len(letters)]
    return text


def _letters(members: list[tuple[Any, Any]]) -> str:
    visible = string.ascii_letters + string.digits + string.punctuation + " "
    letters = ""
    for operator, argument in members:
        if str(operator) == "LITERAL":
            letters += chr(argument)
        elif str(operator) == "RANGE":
            letters += "".join(map(chr, range(argument[0], min(argument[1], argument[0] + 99) + 1)))
        elif str(operator) == "CATEGORY":
            escape = _CLASSES[str(argument).rpartition("_")[2]]
            letters += "".join(re.findall(escape.upper() if "NOT" in str(argument) else escape, visible))
    if str(members[0][0]) == "NEGATE":
        return "".join(letter for letter in visible if letter not in letters)
    return letters
