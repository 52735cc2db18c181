import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    Field,
    HttpUrl,
    PlainSerializer,
    RootModel,
    computed_field,
    create_model,
    field_serializer,
)

from cargo_prefect.api.errors import InputError, InvalidAnswerError
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.written_form import WrittenForm
from tests.support import SCHEMA


class Size(StrEnum):
    SMALL = "small"


class Office(BaseModel):
    size: Size
    definitions: str = ""


class Company(BaseModel):
    offices: list[Office]


class Tree(BaseModel):
    children: list[Tree]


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


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    lives: int | None = 1


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    note: str = "none"
    owner: str | None = "someone"
    site: HttpUrl | None = None
    tags: set[str] = set()
    size: tuple[int, str] = (0, "m")


def parts(node):
    yield node
    for part in [*node.get("properties", {}).values(), *node.get("anyOf", ())]:
        yield from parts(part)
    if "items" in node:
        yield from parts(node["items"])


@pytest.mark.parametrize("source", [Home, Company, SCHEMA, RootModel[list[Cat]], {"enum": ["a", "b"]}])
def test_the_closed_form_goes_out_and_closing_it_again_changes_nothing(source):
    schema = OutputSchema(source)
    sent = schema.output["jsonSchema"]

    assert (sent["type"], schema.open_fields) == ("object", [])
    for node in parts(sent):
        assert not node.keys() & {"oneOf", "default", "uniqueItems", "prefixItems"}
        assert node.get("format") != "uri"
        if node.get("type") == "object":
            assert (node["additionalProperties"], node["required"]) == (False, list(node["properties"]))
    again = OutputSchema.of_output(schema.output)
    assert (again.output, again.shape) == (schema.output, schema.shape)


def test_optional_fields_defaults_and_unions_come_back_as_the_model_means_them():
    pets = [{"kind": "cat", "lives": None}, {"kind": "dog", "lives": None}]
    text = json.dumps(dict.fromkeys(Home.model_fields) | {"pets": pets})

    assert OutputSchema(Home).parse(text) == Home(pets=[Cat(), Dog(lives=None)], owner=None)
    assert OutputSchema(Home.model_json_schema()).parse(text) == {
        "pets": [{"kind": "cat"}, pets[1]],
        "owner": None,
        "site": None,
    }


def test_a_rule_that_cannot_be_sent_is_still_checked():
    schema = OutputSchema({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    [key] = schema.output["jsonSchema"]["properties"]

    for each in (schema, OutputSchema.of_output(schema.output)):
        assert each.parse(json.dumps({key: [1, 2]})) == each.parse("[1, 2]") == [1, 2]
    with pytest.raises(InvalidAnswerError, match="uniqueItems"):
        schema.parse(json.dumps({key: [1, 1]}))


def test_what_cannot_be_closed_is_sent_as_it_is_and_named():
    inner = create_model("Inner", extra=(Any, ...))
    schema = OutputSchema(create_model("Loose", counts=(dict[str, int], ...), inner=(list[inner], ...)))

    assert schema.open_fields == ["counts", "inner.extra"]
    assert schema.output["jsonSchema"]["properties"]["counts"] == schema.json["properties"]["counts"]
    assert "'counts', 'inner.extra'" in schema.explain("Refused.")
    assert OutputSchema(Home).explain("Refused.") == "Refused."


def test_titles_are_no_part_of_a_schemas_shape_but_a_field_named_title_is():
    def shape(name, **fields):
        return OutputSchema(create_model(name, **fields)).shape

    assert shape("Fit", title=(str, ...)) == shape("Match", title=(str, Field(title="Heading")))
    assert shape("Fit", a=(int, ...), b=(int, ...)) == shape("Fit", b=(int, ...), a=(int, ...))
    assert shape("Fit", title=(str, ...)) != shape("Fit", title=(int, ...))
    assert shape("Fit", a=(int, ...)) != shape("Fit", a=(int, Field(description="From 1 to 5")))


ANSWER = '{"score": 1, "note": "a } or ``` in text"}'


@pytest.mark.parametrize(
    "text",
    [
        f"```JSON\n{ANSWER}\n```",
        f"```json {ANSWER}```",
        f"Here is the result:\r\n\r\n```json\r\n{ANSWER}\r\n```\r\nAnything else?",
        f"See [the site](https://example.com) and {{this}}. {ANSWER}",
        f"\ufeff{ANSWER}",
        f"According to [1], here it is:\n```json\n{ANSWER}\n```",
    ],
)
def test_the_only_json_value_in_a_text_is_its_answer(text):
    assert OutputSchema(SCHEMA).parse(text) == json.loads(ANSWER)


@pytest.mark.parametrize(
    "text",
    [
        f"{ANSWER} or perhaps {ANSWER}",
        f'{{"example": {ANSWER}, "score": ',
        f"{{draft: {ANSWER}}}",
        f'{ANSWER} No, rather {{"score": 2, "note": "cut o',
        f"{ANSWER} No, rather {{'score': 2, 'note': ''}}",
    ],
)
def test_one_of_two_values_or_a_part_of_a_broken_one_is_no_answer(text):
    with pytest.raises(InvalidAnswerError):
        OutputSchema(SCHEMA).parse(text)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (Cat, 'I could not finish: {"error": "rate limited"}.'),
        (RootModel[list[int]], "I cannot tell from [1]."),
    ],
)
def test_json_that_a_refusal_quotes_is_no_answer(source, text):
    with pytest.raises(InvalidAnswerError):
        OutputSchema(source).parse(text)


def test_a_fenced_scalar_is_read():
    assert OutputSchema({"enum": ["a", "b"]}).parse('\ufeff```Json\n"a"\n```') == "a"


class Ratio(BaseModel):
    parts: int = Field(serialization_alias="Parts")

    @computed_field
    @property
    def share(self) -> float:
        return 1 / self.parts


def test_fields_are_those_that_an_answer_is_written_with():
    schema = OutputSchema(Ratio)

    assert schema.fields == list(schema.parse_to_json('{"parts": 2}')) == ["Parts", "share"]


def test_an_answer_that_a_computed_field_chokes_on_is_invalid():
    with pytest.raises(InvalidAnswerError, match="made the model raise"):
        OutputSchema(Ratio).parse_to_json('{"parts": 0}')


def test_a_set_is_written_in_one_order_and_a_list_in_its_own():
    class Part(BaseModel, frozen=True):
        size: int

    class Tagged(BaseModel):
        tags: set[str]
        steps: list[str]
        parts: set[Part]
        words: dict[str, frozenset[str]]
        ranked: set[str]

        @field_serializer("ranked", when_used="json")
        def from_the_top(self, ranked):
            return sorted(ranked, reverse=True)

    letters = list("qwertyuiop")
    parts = [{"size": size} for size in range(8)]
    given = {
        "tags": letters,
        "steps": letters,
        "ranked": letters,
        "parts": parts,
        "words": {"a": letters},
    }

    assert OutputSchema(Tagged).parse_to_json(json.dumps(given)) == given | {
        "tags": sorted(letters),
        "ranked": sorted(letters, reverse=True),
        "words": {"a": sorted(letters)},
    }


def test_a_set_is_sorted_wherever_a_model_holds_it():
    @dataclass
    class Inner:
        tags: set[str]

    class Tagged(BaseModel):
        inner: Inner
        wrapped: set[str]
        ranked: Annotated[set[str], PlainSerializer(lambda tags: sorted(tags, reverse=True))] | None

        @computed_field
        def upper(self) -> set[str]:
            return set(map(str.upper, self.wrapped))

        @field_serializer("wrapped", mode="wrap")
        def passed_on(self, value, handler):
            return handler(value)

    letters = list("qwertyuiop")
    given = {"inner": {"tags": letters}, "wrapped": letters, "ranked": letters}

    assert OutputSchema(Tagged).parse_to_json(json.dumps(given)) == {
        "inner": {"tags": sorted(letters)},
        "wrapped": sorted(letters),
        "ranked": sorted(letters, reverse=True),
        "upper": sorted("QWERTYUIOP"),
    }


def test_a_serializer_of_one_field_does_not_leave_its_namesake_unsorted():
    class Inner(BaseModel):
        tags: Annotated[set[str], PlainSerializer(sorted, when_used="json")]

    class Outer(BaseModel):
        tags: set[frozenset[str]]
        inner: Inner

    letters = list("qwertyuiop")
    written = OutputSchema(Outer).parse_to_json(json.dumps({"tags": [letters], "inner": {"tags": letters}}))

    assert written == {"tags": [sorted(letters)], "inner": {"tags": sorted(letters)}}


def test_a_set_of_numbers_is_written_as_the_first_release_wrote_it():
    class Funded(BaseModel):
        years: set[int]

    assert OutputSchema(Funded).parse_to_json('{"years": [2015, 2018, 2025]}') == {
        "years": [2025, 2018, 2015]
    }


def test_a_corrected_set_is_the_same_in_any_order():
    class Tagged(BaseModel):
        tags: set[str]

        @computed_field
        def is_hot(self) -> bool:
            return bool(self.tags & {"hot"})

    corrected = WrittenForm(OutputSchema(Tagged)).completed({"tags": [*"qwerty", "hot"]}, '{"tags": []}')

    assert corrected["is_hot"] is True
