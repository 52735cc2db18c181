"""The shape that an answer must have: what Cargo is sent, and how the answer is checked."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import from_json

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError, InvalidAnswerError

SchemaLike = type[BaseModel] | Mapping[str, Any]

_MAX_NODES = 20_000
_FENCE = re.compile(r"\s*```(?:json)?\s*\n(.*)\n\s*```\s*", re.S)
# Keywords whose values are data, and those whose keys are names: neither can hold a `$ref` of their own.
_DATA = ("const", "default", "enum", "examples")
_NAMED = ("properties", "patternProperties", "dependentSchemas")
_SHAPING = ("type", "properties", "enum", "const", "anyOf", "oneOf", "allOf")


class OutputSchema:
    """A Pydantic model or a JSON Schema, checked, with every `$ref` inlined."""

    def __init__(self, source: SchemaLike) -> None:
        self.model = source if isinstance(source, type) and issubclass(source, BaseModel) else None
        if self.model is None and not isinstance(source, Mapping):
            raise InputError("output_schema must be a Pydantic model class, or a JSON Schema as a dict.")
        try:
            schema = json.loads(json.dumps(self.model.model_json_schema() if self.model else dict(source)))  # type: ignore[arg-type]
        except (PydanticUserError, TypeError, ValueError) as error:
            raise InputError(f"output_schema cannot be written as JSON Schema: {error}") from None
        self.json: JSON = _Inliner(schema).inline(schema)
        if not any(keyword in self.json for keyword in _SHAPING):
            raise InputError(
                "output_schema is not a JSON Schema, as it would accept any answer. "
                'Write it like {"type": "object", "properties": {"score": {"type": "integer"}}}.'
            )
        try:
            self._validator = jsonschema_rs.validator_for(self.json, retriever=_fetch_nothing)
        except jsonschema_rs.ValidationError as error:
            where = ".".join(map(str, error.instance_path)) or "its top level"
            raise InputError(
                f"output_schema is not a valid JSON Schema at {where}: {error.message}"
            ) from None

    @classmethod
    def of_output(cls, output: JSON | None) -> "OutputSchema | None":
        """The schema in a release's or a message's `output` setting, if it has one."""
        return cls(output["jsonSchema"]) if output and output.get("type") == "jsonSchema" else None

    @property
    def output(self) -> JSON:
        """Cargo's `output` setting for this schema."""
        return {"type": "jsonSchema", "jsonSchema": self.json}

    @property
    def fields(self) -> list[str]:
        return list(self.json.get("properties", ()))

    def parse(self, text: str) -> Any:
        """The answer, as a model instance or a JSON value. An error names the field, never its value."""
        body = fenced[1] if (fenced := _FENCE.fullmatch(text)) else text
        try:
            if self.model:
                return self.model.model_validate_json(body)
            value = from_json(body, allow_inf_nan=False)
            self._validator.validate(value)
            return value
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            problem = (
                "is not JSON" if first["type"] == "json_invalid" else _breaks(first["loc"], first["type"])
            )
        except jsonschema_rs.ValidationError as error:
            problem = _breaks(
                error.instance_path, str(error.schema_path[-1]) if error.schema_path else "false"
            )
        except Exception as error:  # A model's own validator can raise anything.
            unreadable = isinstance(error, ValueError)
            problem = "is not JSON" if unreadable else f"made the model raise {type(error).__name__}"
        raise InvalidAnswerError(f"The answer {problem}.", text=text)

    def parse_to_json(self, text: str) -> Any:
        value = self.parse(text)
        return value.model_dump(mode="json", by_alias=True) if self.model else value


def _fetch_nothing(uri: str) -> Any:
    raise ValueError("only references within the schema itself are followed")


def _breaks(path: Any, rule: str) -> str:
    return f"breaks the schema at {'.'.join(map(str, path)) or 'its top level'} ({rule})"


class _Inliner:
    def __init__(self, root: JSON) -> None:
        self._root = root
        self._nodes = 0

    def inline(self, node: Any, inside: tuple[str, ...] = ()) -> Any:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise InputError(f"output_schema has more than {_MAX_NODES:,} parts once its $refs are inlined.")
        if isinstance(node, list):
            return [self.inline(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        result: JSON = {}
        if (ref := node.get("$ref")) is not None:
            if ref in inside:
                raise InputError(f"output_schema refers to itself through {ref}, so it cannot be inlined.")
            result = self.inline(self._resolve(ref), (*inside, ref))
        for key, value in node.items():
            if key in _NAMED and isinstance(value, dict):
                result[key] = {name: self.inline(item, inside) for name, item in value.items()}
            elif key not in ("$ref", "$defs", "definitions", "discriminator"):
                result[key] = value if key in _DATA else self.inline(value, inside)
        return result

    def _resolve(self, ref: Any) -> JSON:
        node: Any = self._root if str(ref).startswith("#") else None
        for step in unquote(str(ref)).split("/")[1:]:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        if not isinstance(node, dict):
            raise InputError(f"output_schema has a $ref that is not within the schema itself: {ref}")
        return node
