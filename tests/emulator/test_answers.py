import statistics
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from typing import Literal
from uuid import UUID

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, HttpUrl

from cargo_prefect.emulator import answer_latency, default_answer


class Tier(Enum):
    LOW = "low"
    HIGH = "high"


class Team(BaseModel):
    name: str = Field(max_length=5)
    teams: list[Team]
    parent: Team | None


class Company(BaseModel):
    tier: Tier
    kind: Literal["company"]
    score: int = Field(gt=0, lt=10)
    share: float = Field(ge=0, le=1)
    price: Decimal
    code: str = Field(pattern=r"^[A-Z]{2}-\d{3,5}(x|[^a-z])?$")
    founded: date
    seen: datetime
    id: UUID
    site: HttpUrl
    tags: set[Literal["a", "b", "c"]] = Field(min_length=3)
    point: tuple[int, str]
    counts: dict[str, int]
    team: Team


def test_answers_fit_a_rich_pydantic_model():
    schema = Company.model_json_schema()
    for index in range(20):
        answer = default_answer(f"row {index}", schema)
        jsonschema.validate(answer, schema)
        Company.model_validate(answer)


def bounded(kind, low, span, exclusive, step):
    names = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
    return {"type": kind, names[0]: low, names[1]: low + span} | ({"multipleOf": step} if step else {})


leaves = st.one_of(
    st.builds(
        bounded,
        st.sampled_from(["integer", "number"]),
        st.integers(-1000, 1000),
        st.integers(11, 1000),
        st.booleans(),
        st.sampled_from([None, 5, 0.5, 0.1]),
    ),
    st.builds(
        lambda n, more: {"type": "string", "minLength": n, "maxLength": n + more}, *[st.integers(0, 40)] * 2
    ),
    st.sampled_from(
        [{"type": "boolean"}, {"type": ["null", "integer"], "maximum": -3}, {"enum": [1, "a", None]}, {}]
    ),
)
schemas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(
            lambda item, n: {"type": "array", "items": item, "minItems": n, "maxItems": n},
            inner,
            st.integers(0, 3),
        ),
        st.lists(inner, min_size=1, max_size=3).map(lambda branches: {"anyOf": branches}),
        st.dictionaries(st.text("abc", max_size=2), inner, max_size=3).map(
            lambda p: {"type": "object", "properties": p, "required": list(p), "additionalProperties": False}
        ),
    ),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(schemas, st.text(max_size=10))
def test_answers_fit_any_schema(schema, prompt):
    jsonschema.Draft202012Validator(schema).validate(default_answer(prompt, schema))


@pytest.mark.parametrize("schema", [None, {"type": "object", "properties": {"why": {"type": "string"}}}])
def test_each_prompt_has_its_own_answer_which_says_it_is_emulated(schema):
    answers = {str(default_answer(f"row {index}", schema)) for index in range(2000)}
    assert len(answers) == 2000
    assert all("emulated" in answer.lower() for answer in answers)


def test_inlining_references_and_reordering_keys_change_nothing():
    tier, score = {"enum": list(range(50))}, {"type": "integer"}
    referring = {"$defs": {"T": tier}, "properties": {"tier": {"$ref": "#/$defs/T"}, "score": score}}
    assert default_answer("x", referring) == default_answer(
        "x", {"properties": {"score": score, "tier": tier}}
    )


def test_another_process_gives_the_same_answer():
    code = "from cargo_prefect.emulator import default_answer; print(default_answer('x'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == default_answer("x")


def test_latencies_are_log_normal_and_follow_the_seed():
    latencies = [answer_latency(str(index), 3, 0.5, 0) for index in range(4000)]
    assert statistics.median(latencies) == pytest.approx(3, rel=0.05)
    assert statistics.quantiles(latencies, n=100)[83] == pytest.approx(3 * 1.644, rel=0.05)
    assert answer_latency("0", 3, 0.5, 0) == latencies[0] != answer_latency("0", 3, 0.5, 1)
