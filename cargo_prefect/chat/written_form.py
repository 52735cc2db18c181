"""Answers in the form in which an output shows them, which is the form that people edit.

A model need not read what it writes: it may rename a field, leave one out, or scale a value. So a written
value is checked by the model where that is possible, and is never changed by it.
"""

import contextlib
import json
from typing import Any

from pydantic import AliasChoices, BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import from_json, to_jsonable_python

from cargo_prefect.api.base import JSON
from cargo_prefect.api.errors import InvalidAnswerError
from cargo_prefect.chat.closed_schema import without_titles
from cargo_prefect.chat.json_text import only_json_value
from cargo_prefect.chat.schema import OutputSchema, breaks
from cargo_prefect.chat.sets import in_set_order


class WrittenForm:
    """Checks and completes the written answers of one schema."""

    def __init__(self, schema: OutputSchema) -> None:
        self._schema, self.json = schema, schema.written
        asked, written = schema.json.get("properties", {}), self.json.get("properties", {})
        self._declared = {
            field.serialization_alias or name: (name, field)
            for name, field in (schema.model.model_fields.items() if schema.model else ())
        }
        self.fields: JSON = {
            name: its for name, its in written.items() if name in self._declared or not schema.model
        }
        """The schema of each written field, apart from those that a model computes."""
        self._asked_names = {name: name for name in self.fields} | {
            written_name: next((each for each in _input_names(pair[1]) if each in asked), pair[0])
            for written_name, pair in self._declared.items()
        }
        as_read = {self._asked_names[name]: its for name, its in self.fields.items()}
        self._reads_what_it_writes = without_titles({"properties": as_read}) == without_titles(
            {"properties": asked}
        )

    def completed(self, value: Any, answered: str | None) -> Any:
        """A written answer with its defaults and computed fields. The arguments are those of `instance`."""
        if not self._schema.model:
            self._schema.parse(json.dumps(value))
            return value
        if not self.fields:
            return self._schema.parse_to_json(json.dumps(value))
        return (self._dump(self.instance(value, answered)) or value) | self._given(value)

    def instance(self, value: Any, answered: str | None) -> Any:
        """The model's instance that is written as `value`. It may raise InvalidAnswerError.

        Args:
            answered: A valid answer that `value` is an edit of. Its unedited fields are read from this.
        """
        assert self._schema.model
        if not self.fields:
            return self._schema.parse(json.dumps(value))
        edits, said, unedited = self._given(value), {}, self._schema.model.model_construct()
        if answered is not None:
            said, unedited = self._json_in(answered), self._schema.parse(answered)
            before = self._dump(unedited)
            cleared = self._as_asked(dict.fromkeys(self.fields.keys() - edits))
            said = {name: part for name, part in said.items() if name not in cleared}
            edits = {name: part for name, part in edits.items() if before.get(name) != part}
        try:
            validated = self._schema.parse(json.dumps(said | self._as_asked(edits)))
            written = self._dump(validated)
            if all(self._is_written(name, part, written) for name, part in edits.items()):
                return validated
        except InvalidAnswerError:
            if self._reads_what_it_writes:
                raise
        declared = ((self._declared[name], part) for name, part in edits.items())
        return unedited.model_copy(update={name: _typed(field, part) for (name, field), part in declared})

    def check_fields(self, fields: JSON) -> None:
        """Raise InvalidAnswerError if a model refuses one of an answer's fields, whatever the others are."""
        asked = self._as_asked(fields)
        try:
            if self._schema.model and self._reads_what_it_writes:
                self._schema.model.model_validate_json(json.dumps(asked))
        except ValidationError as error:
            for each in error.errors(include_input=False):
                if each["loc"] and each["loc"][0] in asked:
                    raise InvalidAnswerError(f"The answer {breaks(each['loc'], each['type'])}.") from None
        except Exception:  # A validator of the whole model may need the other fields.
            return

    def mended(self, text: str, fields: JSON) -> tuple[str, JSON]:
        """An answer and its written form, with `fields` put in if it is invalid. Raises if it still is."""
        with contextlib.suppress(InvalidAnswerError):
            return text, self._schema.parse_to_json(text)
        with contextlib.suppress(ValueError, TypeError):
            text = json.dumps(self._json_in(text) | self._as_asked(fields))
        return text, self._schema.parse_to_json(text)

    def _dump(self, instance: BaseModel) -> Any:
        """An instance as it is written. Empty if a computed field fails, for want of one never written."""
        try:
            return self._schema.dump(instance, warnings=False)
        except Exception:
            return {}

    def _is_written(self, name: str, edit: Any, written: JSON) -> bool:
        """Whether a field is written as it was edited. A set's order does not count."""
        is_set = any(kind.get("uniqueItems") for kind in self.fields[name].get("anyOf", [self.fields[name]]))
        if is_set and isinstance(edit, list) and isinstance(written.get(name), list):
            return in_set_order(edit) == in_set_order(written[name])
        return name in written and bool(written[name] == edit)

    def _json_in(self, text: str) -> Any:
        return from_json(only_json_value(text, self._schema.json.get("properties", ())))

    def _given(self, value: JSON) -> JSON:
        return {name: part for name, part in value.items() if name in self.fields}

    def _as_asked(self, fields: JSON) -> JSON:
        return {self._asked_names[name]: part for name, part in fields.items()}


def _input_names(field: FieldInfo) -> list[Any]:
    alias = field.validation_alias
    return [
        each
        for each in (alias.choices if isinstance(alias, AliasChoices) else [alias])
        if isinstance(each, str)
    ]


def _typed(field: FieldInfo, value: Any) -> Any:
    """A written value in its field's type, unless that would change it."""
    with contextlib.suppress(Exception):
        typed = TypeAdapter[Any](field.annotation or Any).validate_json(json.dumps(value))
        if to_jsonable_python(typed, by_alias=True) == value:
            return typed
    return value
