"""Reading a YAML or JSON file as it was meant, and finding the line of a field in it."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic.alias_generators import to_snake

from cargo_prefect.api.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 64

_TAG = "tag:yaml.org,2002:"
_HASH_IN_TEXT = re.compile(r" #\w{1,20}")


class _Loader(yaml.SafeLoader):
    """A YAML loader that gives only JSON's types.

    YAML 1.1 would read the country NO as false, and the postcode 00501 as 321.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        # To YAML the rest of "Rank the #1 lead first" is a comment. A meant comment has a space after its #.
        is_prose = isinstance(node, yaml.ScalarNode) and node.style is None and " " in node.value
        if is_prose and (cut := _HASH_IN_TEXT.match(self._text, node.end_mark.index)):
            problem = f"the text is cut short at {cut[0]!r}. Put it in quotes, or a space after the #"
            raise yaml.MarkedYAMLError(None, None, problem, node.end_mark)
        return super().construct_scalar(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        seen: set[str] = set()
        for key in keys:
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Decimal(float):
    """A number that keeps its spelling, for a field that wants text, where 1.10 is not 1.1."""

    text: str

    def __str__(self) -> str:
        return self.text


def _decimal(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    number = _Decimal(loader.construct_yaml_float(node))
    number.text = node.value
    return number


_Loader.add_constructor(_TAG + "float", _decimal)
for _name, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]{0,17})",
    "float": r"-?(0|[1-9][0-9]*)?\.[0-9]+([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)


@dataclass
class SpecDocument:
    file: Path
    value: Any
    root: yaml.Node | None = None

    def place(self, location: tuple[str | int, ...]) -> str:
        """The file, and the line of as much of `location` as is written in it."""
        node, line = self.root, None
        for step in location:
            if isinstance(node, yaml.MappingNode):
                for key, child in node.value:
                    if to_snake(str(key.value)) == to_snake(str(step)):
                        node, line = child, key.start_mark.line
                        break
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                line = node.start_mark.line
        return str(self.file) if line is None else f"{self.file}, line {line + 1}"


def read_text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {str(file)[:300]}: {error.strerror}.") from None
    except ValueError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    if len(text) > MAX_BYTES:
        raise InputError(f"{file} is over 1 MB. Long texts belong in knowledge files.")
    return text


def read_yaml(file: Path) -> SpecDocument:
    file = Path(str(file).strip("\r\n"))
    text = read_text(file)
    try:
        # JSON is not quite YAML: it may be indented with tabs, and writes an emoji as two escapes.
        with contextlib.suppress(ValueError):
            return SpecDocument(file, json.loads(text, object_pairs_hook=_distinct))
        loader = _Loader(text)
        root = loader.get_single_node()
        _check_size(file, root)
        return SpecDocument(file, root and loader.construct_document(root), root)
    except yaml.MarkedYAMLError as error:
        # Not the error's own text, which quotes the line, and the line may hold a secret.
        mark = error.problem_mark or error.context_mark
        place = f"{file}, line {mark.line + 1}" if mark else str(file)
        lines = text.split("\n")[max(mark.line - 1, 0) : mark.line + 1] if mark else []
        raise InputError(f"{place}: {_explain(error, lines)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{file}, line {line}: remove the control character there.") from None
    except RecursionError, ValueError:
        raise InputError(f"{file} is nested too deeply, or has a value that does not fit its tag.") from None


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("The YAML reader names the line of a repeated key.")
    return dict(pairs)


def _check_size(file: Path, root: yaml.Node | None) -> None:
    """Refuse a document that is too large once expanded.

    Aliases let a short file stand for a huge or an endless one.
    """
    level, count = [root], 0
    for _ in range(MAX_DEPTH):
        parents, level = level, []
        for node in parents:
            if isinstance(node, yaml.CollectionNode):
                if (count := count + len(node.value)) > MAX_VALUES:
                    raise InputError(f"{file} holds more than {MAX_VALUES:,} values.")
                is_mapping = isinstance(node, yaml.MappingNode)
                level += [part for pair in node.value for part in pair] if is_mapping else node.value
    if level:
        raise InputError(f"{file} is nested more than {MAX_DEPTH} levels deep.")


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    problem = error.problem or "this is not YAML"
    if any(re.search(r"(^ *|[:-])\xa0", line) for line in lines):
        return "this line or the one above has a no-break space, as web pages do. Type a plain one."
    if any(line.startswith("```") for line in lines):
        return "remove the ``` lines of the Markdown fence."
    if "\\t" in problem:
        return "YAML is indented with spaces, not tabs."
    if "another document" in problem:
        return "a second document starts here. Keep one to a file."
    if re.search(
        "mapping values|unhashable|alias|alphabetic|cannot start any token", problem + str(error.context)
    ):
        return f"{problem}. Put quotes around text that holds ': ' or starts with a sign such as {{, * or @."
    return f"{problem}."
