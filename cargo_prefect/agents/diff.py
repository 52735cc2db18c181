"""Comparing two sets of settings. True values are compared, and only masked ones are kept."""

import contextlib
import difflib
import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.alias_generators import to_snake

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError
from cargo_prefect.api.secrets import mask
from cargo_prefect.chat.closed_schema import without_titles
from cargo_prefect.chat.schema import OutputSchema

_SPEC_NAMES = {"languageModelSlug": "model", "output": "output_schema", "harnessSlug": "harness"}
_WIDTH = 100


class Change(BaseModel):
    """One difference between what an agent has and what it should have.

    Attributes:
        field: The spec's field that differs.
        old: Its present value, with secrets masked. None for something that is added.
        new: Its wanted value, with secrets masked. None for something that is removed.
    """

    field: str
    old: Any = None
    new: Any = None

    def __str__(self) -> str:
        sign = "+" if self.old is None else "-" if self.new is None else "~"
        sides = (self.old, self.new)
        if all(isinstance(side, str | None) for side in sides) and any(map(_is_long, sides)):
            before, after = (str(side).split("\n") if side else list[str]() for side in sides)
            lines = difflib.unified_diff(before, after, n=1, lineterm="")
            body = ["…" if line.startswith("@@") else f"{line[0]} {line[1:]}" for line in list(lines)[3:]]
            return "\n    ".join([f"{sign} {self.field}:", *body])
        return f"{sign} {self.field}: " + " -> ".join(_show(side) for side in sides if side is not None)


def _is_long(text: str | None) -> bool:
    return text is not None and ("\n" in text or len(text) > _WIDTH)


def _show(value: Any) -> str:
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item not in (None, {}, [])}
    return json.dumps(value, ensure_ascii=False)


def field_name(key: str) -> str:
    """A release's field, as a spec calls it."""
    return _SPEC_NAMES.get(key) or to_snake(key)


def diff(old: JSON, new: JSON, *, same_secrets: bool = False) -> list[Change]:
    """What makes `new` of `old`.

    A value that Cargo has encrypted cannot be compared with a plain one; `same_secrets` vouches for them.
    """

    def walk(field: str, before: Any, after: Any, shown_before: Any, shown_after: Any) -> Iterator[Change]:
        if before == after:
            return
        sides = (before, after, shown_before, shown_after)
        if same_secrets and _encrypted(before) is True and _encrypted(after) is False:
            return
        if all(isinstance(side, list) for side in sides) and ".jsonSchema" not in field:
            sides = tuple(map(_by_name, sides))  # type: ignore[assignment]
        if all(isinstance(side, dict) for side in sides):
            for key in {**sides[1], **sides[0]}:
                yield from walk(f"{field}.{key}", *(side.get(key) for side in sides))
        else:
            yield Change(field=field, old=shown_before, new=shown_after)

    old, new = _plain(old), _plain(new)
    sides = (old, new, mask(old), mask(new))
    return [
        change
        for key in {**new, **old}
        for change in walk(field_name(key), *(side.get(key) for side in sides))
    ]


def differing(old: JSON, new: JSON, *, same_secrets: bool = False) -> list[str]:
    """The keys, as Cargo names them, whose values differ."""
    return [
        key
        for key in {**new, **old}
        if diff({key: old.get(key)}, {key: new.get(key)}, same_secrets=same_secrets)
    ]


def _encrypted(value: Any) -> bool | None:
    return value.get("isEncrypted") if isinstance(value, dict) and value.get("type") == "encryption" else None


def _by_name(items: list[Any]) -> JSON | None:
    """Key a list's items by name if each has its own, so that their order does not count."""
    for key in ("slug", "name", "key"):
        named = {str(item[key]): item for item in items if isinstance(item, dict) and item.get(key)}
        if len(named) == len(items):
            return named
    return None


def _plain(settings: JSON) -> JSON:
    """One spelling for what Cargo can say in two ways. A schema is compared closed, without titles."""
    plain = {**settings, "systemPrompt": settings.get("systemPrompt") or None}
    if (settings.get("output") or {}).get("type") == "text":
        plain["output"] = None
    with contextlib.suppress(
        InputError
    ):  # A schema that was written on Cargo may be one that we cannot read.
        if schema := OutputSchema.of_output(plain.get("output")):
            plain["output"] = schema.output | {"jsonSchema": without_titles(schema.output["jsonSchema"])}
    if settings.get("resources"):
        plain["resources"] = [
            {**each, "isReadOnly": None} if each.get("kind") == "file" and each.get("isReadOnly") else each
            for each in settings["resources"]
        ]
    return plain
