import re

COLOURS = ["red", "green", "dark_blue"]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": COLOURS}, "reason": {"type": "string"}},
    "required": ["colour", "reason"],
    "additionalProperties": False,
}
SOL = {"model": "gpt-6-sol"}


def labelled(count):
    return [{"text": f"Thing {number}", "truth": COLOURS[number % 3]} for number in range(count)]


class Model:
    """Knows each thing's colour, but as gpt-6-luna names the next one for every second thing."""

    def __init__(self):
        self.asked = []

    def __call__(self, question):
        self.asked.append(question)
        number = int(re.search(r"Thing (\d+)", question.prompt)[1])
        errs = question.model == "gpt-6-luna" and number % 2 and "careful" not in question.system_prompt
        return {"colour": COLOURS[(number + bool(errs)) % 3], "reason": f"Said of thing {number}."}
