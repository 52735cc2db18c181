"""Reading a message that holds several prompts, and answering it as a careless model might."""

import json
from dataclasses import dataclass
from random import Random
from typing import Any

from .answers import default_answer

_TRIES_TO_ERR = 20


@dataclass(frozen=True)
class PackFaults:
    """How the model spoils its replies to packs. The same pack is always spoilt in the same way.

    Attributes:
        drop: The chance that an item is left out.
        repeat: The chance that an item comes twice, once with a wrong answer.
        invent: The chance that an item is followed by one whose id is in no pack.
        wrong: The chance that one other row of its pack makes an item's answer wrong, so large packs err
            more.
        cut: The chance that the reply ends part way.
        shuffle: Whether the items come in any order.
    """

    drop: float = 0.0
    repeat: float = 0.0
    invent: float = 0.0
    wrong: float = 0.0
    cut: float = 0.0
    shuffle: bool = False


def items_in(text: str) -> list[dict[str, str]]:
    """The `id` and `prompt` of each item in the JSON array on a message's last line, if it has one."""
    try:
        items = json.loads(text.rpartition("\n")[2]) if text.endswith("}]") else []
    except ValueError:
        return []
    is_pack = isinstance(items, list) and all(
        isinstance(i, dict) and i.keys() == {"id", "prompt"} for i in items
    )
    return items if is_pack else []


def item_schema(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    """The schema of one answer, if `schema` asks for a list of them with their ids."""
    try:
        fields = schema["properties"]["answers"]["items"]["properties"]  # type: ignore[index]
        return dict(fields["answer"]) if fields.keys() == {"id", "answer"} else None
    except LookupError, TypeError:
        return None


def reply_text(
    answers: list[tuple[str, Any]], schema: dict[str, Any], faults: PackFaults, chance: Random
) -> str:
    """The reply for some ids and their right answers."""
    errs = 1 - (1 - faults.wrong) ** (len(answers) - 1)
    items = []
    for name, right in answers:
        copies = [_wrong(right, schema, chance) if chance.random() < errs else right]
        if chance.random() < faults.repeat:
            copies.insert(chance.randrange(2), _wrong(right, schema, chance))
        if chance.random() >= faults.drop:
            items += [{"id": name, "answer": answer} for answer in copies]
        if chance.random() < faults.invent:
            items.append({"id": f"{chance.getrandbits(32):08x}", "answer": _wrong(right, schema, chance)})
    if faults.shuffle:
        chance.shuffle(items)
    text = json.dumps({"answers": items}, ensure_ascii=False)
    return text[: chance.randrange(1, len(text))] if chance.random() < faults.cut else text


def _wrong(right: Any, schema: dict[str, Any], chance: Random) -> Any:
    """Another answer that fits the schema, if there is one."""
    others = (default_answer(str(chance.random()), schema) for _ in range(_TRIES_TO_ERR))
    return next((other for other in others if other != right), right)
