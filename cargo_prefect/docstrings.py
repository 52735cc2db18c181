"""Making `help()` complete for a task whose parameters are described somewhere else."""

import inspect
import re
from textwrap import dedent, indent
from typing import Any

_ARGS = re.compile(r"^Args:\n((?: .*(?:\n|$))+)", re.M)
_AFTER_ARGS = re.compile(r"^(?:Returns|Raises):$", re.M)
_MODULE = re.compile(r"\b(?:cargo_prefect|collections|datetime|os|pydantic|typing)\.(?:\w+\.)*")


def described_args(documented: Any) -> str:
    """The entries under `Args:` in an object's own docstring, unindented. Empty if it has none."""
    found = _ARGS.search(inspect.cleandoc(documented.__doc__ or ""))
    return dedent(found[1]).rstrip() if found else ""


def with_args(docstring: str | None, *entries: str) -> str:
    """A Google-style docstring with `entries` first under `Args:`. The section is added if it is missing."""
    text = inspect.cleandoc(docstring or "")
    section = "Args:\n" + indent("\n".join(filter(None, entries)), "    ")
    if found := _ARGS.search(text):
        return f"{text[: found.start()]}{section}\n{text[found.start(1) :]}"
    if found := _AFTER_ARGS.search(text):
        return f"{text[: found.start()]}{section}\n\n{text[found.start() :]}"
    return f"{text}\n\n{section}"


class ReadableSignature(inspect.Signature):
    """A signature that prints types without their modules."""

    def format(self, **options: Any) -> str:
        return _MODULE.sub("", super().format(**options))
