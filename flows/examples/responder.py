"""A stand-in for a model on the emulator, which classifies by the words that a text shares with a definition.

    cargo-prefect emulator --responder flows/examples/responder.py:respond

It reads the agent's system prompt and knowledge, so editing those changes its answers. It is far simpler
than a model, and its accuracy says nothing of any model's.
"""

import re
from typing import Any

from cargo_prefect.emulator import Question, default_answer

STEM_LENGTH = 5
FILLER = "a an and are as for has is it no of on or our such that the to us we with you your"
CAPTION = re.compile(r"^\w+:", re.M)  # Such as "Company:", which every prompt has.


def respond(question: Question) -> dict[str, Any] | None:
    """For each choice in the schema, pick the option whose definition is closest to the prompt."""
    fields = (question.schema or {}).get("properties", {})
    texts = [question.system_prompt, *(file.decode(errors="replace") for file in question.knowledge.values())]
    lines = "\n".join(texts).splitlines()
    captions = re.compile(r"^\w+:", re.M)  # Such as "Company:", which every prompt has.
    words, picked = stems(captions.sub("", question.prompt)), {}
    for name, field in fields.items():
        definitions = {option: definition_of(str(option), lines) for option in field.get("enum", ())}
        if any(definitions.values()):
            shared = {option: len(words & its_words) for option, its_words in definitions.items()}
            picked[name] = max(shared, key=shared.__getitem__)
    # What it cannot read off a definition is left to the emulator, which makes up a valid value.
    return default_answer(question.prompt, question.schema) | picked if picked else None


def definition_of(option: str, lines: list[str]) -> set[str]:
    """The words of the lines that start with an option, as a row of a table or an item of a list does."""
    start = re.compile(rf"\W*{re.escape(option)}\W*[|:]", re.I)
    return stems(" ".join(line for line in lines if start.match(line)))


def stems(text: str) -> set[str]:
    words = set(re.findall("[a-z]+", text.lower())) - set(FILLER.split())
    return {word.removesuffix("s")[:STEM_LENGTH] for word in words}
