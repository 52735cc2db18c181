"""The shape that an answer must have: what Cargo is sent, and how the answer is checked."""

import contextlib
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import from_json, to_json

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InputError, InvalidAnswerError
from cargo_prefect.chat.closed_schema import ClosedSchema, reopened, unwrapped, without_titles
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.json_text import only_json_value
from cargo_prefect.chat.sets import SetSorter

type SchemaLike = type[BaseModel] | Mapping[str, Any]
type SchemaOf[AnswerT: BaseModel] = type[AnswerT] | Mapping[str, Any]
"""A `SchemaLike` from which a type checker learns the answer's type."""

_MAX_NODES = 20_000
# Keywords whose values are data, and those whose keys are names: neither can hold a `$ref` of their own.
_DATA = ("const", "default", "enum", "examples")
_NAMED = ("properties", "patternProperties", "dependentSchemas")
_SHAPING = ("type", "properties", "enum", "const", "anyOf", "oneOf", "allOf")


class OutputSchema:
    """A Pydantic model or a JSON Schema, checked, with every `$ref` inlined."""

    def __init__(self, source: SchemaLike) -> None:
        self.source = source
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
        self._closed = ClosedSchema(self.json)

    @classmethod
    def of_output(cls, output: JSON | None) -> OutputSchema | None:
        """The schema in a release's or a message's `output` setting, if it has one."""
        if not output or output.get("type") != "jsonSchema":
            return None
        schema = cls(unwrapped(output["jsonSchema"]))
        # Closing made its optional fields required, but an answer from before they were added still fits.
        schema._validator = jsonschema_rs.validator_for(reopened(schema.json), retriever=_fetch_nothing)
        return schema

    @property
    def output(self) -> JSON:
        """Cargo's `output` setting for this schema, in the closed form that strict providers demand."""
        return {"type": "jsonSchema", "jsonSchema": self._closed.json}

    @property
    def shape(self) -> str:
        """A digest of what the schema asks for. Titles, and whether it was written closed, do not count."""
        return digest(without_titles(self._closed.json))

    @property
    def open_fields(self) -> list[str]:
        """The fields that cannot be closed, which a strict provider refuses."""
        return self._closed.open_fields

    @property
    def written(self) -> JSON:
        """The schema of an answer as `parse_to_json` gives it."""
        if self.model:
            with contextlib.suppress(PydanticUserError, InputError):  # Its answers then show their own keys.
                schema = self.model.model_json_schema(mode="serialization")
                return dict(_Inliner(schema).inline(schema))
        return self.json

    @property
    def fields(self) -> list[str]:
        return list(self.written.get("properties", ()))

    def explain(self, error: str) -> str:
        """A failure's text, and the fields that may have caused it by not being closed."""
        if not self.open_fields:
            return error
        return (
            f"{error} The schema cannot be closed at {', '.join(map(repr, self.open_fields))}, and a model "
            "in strict mode refuses that. Name each key there, or use a list of objects."
        )

    def parse(self, text: str) -> Any:
        """The answer, as a model instance or a JSON value. An error names the field, never its value."""
        return self._read(text, dump=False)

    def parse_to_json(self, text: str) -> Any:
        """The answer, as the JSON value that goes into an output."""
        return self._read(text, dump=True)

    def dump(self, answer: BaseModel, *, warnings: bool = True) -> Any:
        """A model's instance as JSON, with its sets sorted."""
        written = answer.model_dump(mode="json", by_alias=True, warnings=warnings)
        if self._set_sorter:
            self._set_sorter.sort(answer, written)
        return written

    @cached_property
    def _set_sorter(self) -> SetSorter | None:
        return SetSorter(self.model) if self.model and '"uniqueItems"' in json.dumps(self.written) else None

    def _read(self, text: str, *, dump: bool) -> Any:
        try:
            body = only_json_value(text, self._closed.json.get("properties", ()))
            value = None
            if self._closed.restore or not self.model:
                value = from_json(body, allow_inf_nan=bool(self.model))
        except ValueError, TypeError:  # The second for a lone surrogate.
            raise InvalidAnswerError("The answer is not JSON.", text=text) from None
        try:
            restored = self._closed.restore(value) if self._closed.restore else value
            if not self.model:
                self._validator.validate(restored)
                return restored
            answer = self.model.model_validate_json(body if restored == value else to_json(restored))
            return self.dump(answer) if dump else answer
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            problem = (
                "is not JSON" if first["type"] == "json_invalid" else breaks(first["loc"], first["type"])
            )
        except jsonschema_rs.ValidationError as error:
            problem = breaks(
                error.instance_path, str(error.schema_path[-1]) if error.schema_path else "false"
            )
        except Exception as error:  # A model's own validators and computed fields can raise anything.
            problem = f"made the model raise {type(error).__name__}"
        raise InvalidAnswerError(f"The answer {problem}.", text=text)


def _fetch_nothing(uri: str) -> Any:
    raise ValueError("only references within the schema itself are followed")


def breaks(path: Any, rule: str) -> str:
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
