"""A stand-in for a model on the emulator, which classifies by the words that a text shares with a definition.

    cargo-prefect emulator --responder flows/examples/responder.py:respond

It reads the agent's system prompt and knowledge, so editing those changes its answers. It is far simpler
than a model, and its accuracy says nothing of any model's. A choice such as `billing` is defined by a line
`- billing: words`, by a table's row `| billing | words |`, or by the text under a heading `## Billing`.
"""

import functools
import logging
import re
from typing import Any

from cargo_prefect.emulator import Question, default_answer

STEM_LENGTH = 5
FILLER = "a an and are as for has is it no of on or our such that the to us we with you your"
CAPTION = re.compile(r"^\w+:", re.M)  # Such as "Company:", which every prompt has.
BEFORE_HEADING = re.compile(r"^(?=#+ )", re.M)

logger = logging.getLogger("responder")


def respond(question: Question) -> dict[str, Any] | None:
    """For each choice in the schema, pick the option whose definition is closest to the prompt."""
    fields = (question.schema or {}).get("properties", {})
    texts = [
        question.system_prompt,
        *(file.decode("utf-8-sig", "replace") for file in question.knowledge.values()),
    ]
    words, picked = stems(CAPTION.sub("", question.prompt)), {}
    for name, field in fields.items():
        definitions = {option: definition_of(str(option), texts) for option in field.get("enum", ())}
        if undefined := [option for option, its_words in definitions.items() if option and not its_words]:
            warn_once(name, *undefined)
        if any(definitions.values()):
            shared = {option: len(words & its_words) for option, its_words in definitions.items()}
            picked[name] = max(shared, key=shared.__getitem__)
    # What it cannot read off a definition is left to the emulator, which makes up a valid value.
    return default_answer(question.prompt, question.schema) | picked if picked else None


def definition_of(option: str, texts: list[str]) -> set[str]:
    """The words of the table rows, list items and headed sections that start with an option."""
    name = "[ _-]".join(map(re.escape, re.split("[ _-]", option)))
    item = re.compile(rf"\W*{name}\W*[|:]", re.I)
    heading = re.compile(rf"#+ [\d. *`]*{name}[ *`#\r]*[:\n]", re.I)
    lines = [line for text in texts for line in text.splitlines() if item.match(line)]
    sections = [part for text in texts for part in BEFORE_HEADING.split(text) if heading.match(part)]
    return stems(" ".join(lines + sections))


@functools.cache
def warn_once(field: str, *options: object) -> None:
    logger.warning(
        f"The responder found no definition of {', '.join(map(repr, options))} in the agent's system prompt "
        f"or knowledge, so its answers for {field!r} may be arbitrary. Define each choice in a line such as "
        f"'- {options[0]}: words that such a row has', in a table's row, or under a heading of its name."
    )


def stems(text: str) -> set[str]:
    words = set(re.findall("[a-z]+", text.lower())) - set(FILLER.split())
    return {word.removesuffix("s")[:STEM_LENGTH] for word in words}
