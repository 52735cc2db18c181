import json
from enum import StrEnum

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from cargo_prefect.api.errors import InputError, InvalidAnswerError
from cargo_prefect.chat.schema import OutputSchema
from tests.support import SCHEMA


class Size(StrEnum):
    SMALL = "small"


class Office(BaseModel):
    size: Size
    definitions: str = ""


class Company(BaseModel):
    offices: list[Office]


class Tree(BaseModel):
    children: list["Tree"]


def test_references_are_inlined_and_fields_named_like_keywords_are_kept():
    schema = OutputSchema(Company).json
    office = schema["properties"]["offices"]["items"]["properties"]

    assert "$" not in json.dumps(schema)
    assert (office["size"]["enum"], list(office)) == (["small"], ["size", "definitions"])


def doubling(depth):
    def node(level):
        return {"type": "object", "properties": {name: {"$ref": f"#/$defs/{level + 1}"} for name in "ab"}}

    return node(-1) | {"$defs": {str(level): node(level) for level in range(depth)} | {str(depth): {}}}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (Tree, "refers to itself"),
        ({"type": "object", "$ref": "http://127.0.0.1:9/schema.json"}, "not within the schema"),
        (doubling(40), "more than 20,000 parts"),
        (Office(size="small"), "model class"),
        ({"type": "object", "required": "score"}, "at required"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        OutputSchema(source)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**9), st.text(), st.booleans())
def test_a_valid_answer_is_read_back_exactly_with_or_without_a_fence(score, note, fenced):
    text = json.dumps(answer := {"score": score, "note": note})

    assert OutputSchema(SCHEMA).parse(f"```json\n{text}\n```" if fenced else text) == answer


@settings(derandomize=True, deadline=None, database=None)
@given(st.text() | st.sampled_from(['{"score": NaN, "note": ""}', "[" * 5000, '{"score": 1.5, "note": ""}']))
def test_anything_else_is_invalid_and_keeps_its_text(text):
    with pytest.raises(InvalidAnswerError) as caught:
        OutputSchema(SCHEMA).parse(text)

    assert caught.value.text == text
