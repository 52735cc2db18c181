"""Finding the JSON in a model's answer, which may have a code fence or a sentence around it."""

import json
import re
from collections.abc import Collection

_FENCE = re.compile(r"```(?:json5?|jsonc)?(.*)```", re.S | re.I)
_BRACKET = re.compile(r"[\[{]")
# Such as the text of a Markdown link. With a colon, braces may be a second answer in broken JSON.
_PROSE = re.compile(r"\[[^\[\]{}]*\]|\{[^\[\]{}:]*\}")
_decoder = json.JSONDecoder()


def only_json_value(text: str, keys: Collection[str]) -> str:
    """The one JSON value in `text`. Where there is none, or it is not clear which, this is not JSON.

    Among sentences only an object that has one of `keys` counts, since a refusal may quote other JSON.
    """
    text = text.lstrip("\ufeff").strip()
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1].strip()
    if text[:1] + text[-1:] in ("{}", "[]", '""'):
        return text
    found, position = [], 0
    while bracket := _BRACKET.search(text, position):
        try:
            value, position = _decoder.raw_decode(text, bracket.start())
        except ValueError, RecursionError:
            # What is inside a value that is broken or cut off must not be taken for the answer.
            if not (prose := _PROSE.match(text, bracket.start())):
                return text
            position = prose.end()
            continue
        if isinstance(value, dict) and not (keys and value.keys().isdisjoint(keys)):
            found.append(text[bracket.start() : position])
    return found[0] if len(found) == 1 else text
