"""Writes one example of each shape of exchange, for the conformance check to type-check."""

import json
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from .world import Json

# The values of these keys are enums or discriminators, so each new value is a new shape.
_LITERALS = frozenset(
    {
        "kind",
        "kinds",
        "type",
        "slug",
        "status",
        "statuses",
        "messageStatuses",
        "triggerType",
        "scope",
        "color",
        "format",
    }
)
_seen: set[Hashable] = set()


def _reduce(value: Any, key: str = "") -> tuple[Hashable, Any]:
    """The value's shape, and the value with one item left of each shape in its arrays."""
    if isinstance(value, dict):
        fields = {name: _reduce(item, name) for name, item in value.items()}
        shape = frozenset((name, field[0]) for name, field in fields.items())
        return ("object", shape), {name: field[1] for name, field in fields.items()}
    if isinstance(value, list):
        items = dict(_reduce(item, key) for item in value[:100])
        return ("array", frozenset(items)), list(items.values())
    if isinstance(value, str):
        return (value if key in _LITERALS else ""), value[:200]
    return type(value).__name__, value


def record(folder: str, exchange: Json) -> None:
    shape, example = _reduce(exchange)
    identity = (folder, exchange["route"], exchange["origin"], shape)
    if identity not in _seen:
        _seen.add(identity)
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, f"{os.getpid()}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(example | {"path": exchange["path"]}) + "\n")
