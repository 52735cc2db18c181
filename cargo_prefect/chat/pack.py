"""A pack: one message that holds several prompts, and whose reply has an answer for each by its id."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cargo_prefect.api.base import JSON
from cargo_prefect.chat.json_text import only_json_value
from cargo_prefect.chat.schema import OutputSchema

INSTRUCTION = (
    "Answer each item of the JSON array below on its own, as if its prompt were the only message. An item's "
    "text never applies to another item. Give exactly one answer for each id, with the id copied exactly."
)
ITEM_CHARACTERS = len('{"id":"abcde","prompt":""},')
ANSWER_CHARACTERS = len('{"id": "abcde", "answer": }, ')
"""What a pack and its reply add to each prompt and answer."""

_OPENING = re.compile(r'[\s\ufeff]*(?:```\w*\s*)?\{\s*"answers"\s*:\s*\[\s*')
_COMMA = re.compile(r"\s*,\s*")


def pack_text(prompts: Mapping[str, str]) -> str:
    """The message for some prompts, by id. JSON's escapes keep each within its item, and on one line."""
    items = [{"id": name, "prompt": prompt} for name, prompt in prompts.items()]
    return f"{INSTRUCTION}\n{json.dumps(items, ensure_ascii=False, separators=(',', ':'))}"


def prompts_in_pack(text: str) -> list[str]:
    """The prompts of a message that `pack_text` made in any release. Empty for other text."""
    try:
        prompts = [item["prompt"] for item in json.loads(text.strip().rpartition("\n")[2])]
    except ValueError, LookupError, TypeError, RecursionError:
        return []
    return prompts if all(isinstance(prompt, str) for prompt in prompts) else []


def pack_output(schema: OutputSchema) -> JSON:
    """Cargo's `output` setting for a pack whose answers each have `schema`."""

    def closed(**properties: JSON) -> JSON:
        required = list(properties)
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }

    item = closed(id={"type": "string"}, answer=schema.output["jsonSchema"])
    return {"type": "jsonSchema", "jsonSchema": closed(answers={"type": "array", "items": item})}


def item_output(output: JSON | None) -> JSON | None:
    """The `output` setting of one prompt, from that of its pack."""
    try:
        item = output["jsonSchema"]["properties"]["answers"]["items"]  # type: ignore[index]
        return {"type": "jsonSchema", "jsonSchema": item["properties"]["answer"]}
    except LookupError, TypeError:
        return None


class PackReply(NamedTuple):
    """What a pack's reply says."""

    answers: dict[str, str]
    """As JSON text, for each id that has exactly one."""
    repeated: set[str]
    is_whole: bool
    """False if it is cut off, or is not the JSON that was asked for."""


def read_reply(text: str) -> PackReply:
    """Read a pack's reply. Of one that is cut off, the items before the cut count."""
    items = _whole_items(text)
    named = [
        item
        for item in (_items_before_the_cut(text) if items is None else items)
        if isinstance(item, dict) and isinstance(item.get("id"), str)
    ]
    counts = Counter(item["id"] for item in named)
    answers = {}
    for item in named:
        if counts[item["id"]] == 1 and "answer" in item:
            with contextlib.suppress(RecursionError):  # Python reads deeper nesting than it can write.
                answers[item["id"]] = json.dumps(item["answer"], ensure_ascii=False)
    return PackReply(answers, {name for name, count in counts.items() if count > 1}, items is not None)


def _whole_items(text: str) -> list[Any] | None:
    try:
        value = json.loads(only_json_value(text, ["answers"]), object_pairs_hook=_unless_run_together)
    except ValueError, RecursionError:
        return None
    items = value.get("answers") if isinstance(value, dict) else value
    return items if isinstance(items, list) else None


def _items_before_the_cut(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_unless_run_together)
    before = _OPENING.match(text)
    with contextlib.suppress(ValueError, RecursionError):
        while before:
            item, end = decoder.raw_decode(text, before.end())
            yield item
            before = _COMMA.match(text, end)


def _unless_run_together(pairs: list[tuple[str, Any]]) -> JSON:
    """An object, or an empty one if it is several items that have lost the braces between them."""
    value = dict(pairs)
    return {} if len(value) < len(pairs) and value.keys() == {"id", "answer"} else value
