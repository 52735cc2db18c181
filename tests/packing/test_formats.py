"""Reading packs and their replies, and comparing answers."""

import json
import random
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from cargo_prefect import Packing
from cargo_prefect.batch.keys import item_ids, keyer, keys_in_pack, subject_start, trial_prefix
from cargo_prefect.batch.names import Names, PackName
from cargo_prefect.batch.packing.agreement import Agreement
from cargo_prefect.chat.pack import pack_text, prompts_in_pack, read_reply
from cargo_prefect.chat.schema import OutputSchema

PIECES = ['"', "\\", "\n", "\r", "}]", '{"id":"a"}', ",", " ", "é", "\u2028", "\x00", "\ud83d", "```", "x"]


def awkward(chance):
    return "".join(chance.choices(PIECES, k=chance.randrange(8)))


def test_any_prompts_come_back_out_of_their_pack():
    chance = random.Random(0)
    for _ in range(300):
        prompts = [awkward(chance) for _ in range(chance.randrange(1, 6))]
        assert prompts_in_pack(pack_text(dict(zip("abcde", prompts, strict=False)))) == prompts


def test_a_reply_cut_anywhere_gives_only_whole_right_answers():
    chance = random.Random(0)
    for _ in range(20):
        answers = {name: {"n": chance.randrange(10**4), "text": awkward(chance)} for name in "abcd"}
        items = [{"id": name, "answer": answer} for name, answer in answers.items()]
        text, counts = json.dumps({"answers": items}, indent=chance.choice([None, 1])), []
        for end in range(len(text) + 1):
            reply = read_reply(text[:end])
            assert all(json.loads(answer) == answers[name] for name, answer in reply.answers.items())
            assert reply.is_whole == (end == len(text))
            counts.append(len(reply.answers))
        assert counts == sorted(counts)
        assert set(counts) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        ('Sure!\n```json\n{"answers": [{"id": "a", "answer": 1}]}\n```', {"a": "1"}),
        ('[{"id": "a", "answer": 1}]', {"a": "1"}),
        (
            '{"answers": [{"id": "a", "answer": 1}, {"id": "a", "answer": 1}, {"id": "b", "answer": 2}]}',
            {"b": "2"},
        ),
        ('{"answers": [{"id": "a", "answer": 1, "answer": 2, "id": "b"}]}', {}),
        ('{"answers": [{"id": "a"}, {"id": ["b"], "answer": 2}, 3, null]}', {}),
        ('{"answers": {"a": 1}}', {}),
        ("[" * 100_000, {}),
    ],
    ids=["among prose", "a bare list", "repeated", "run together", "malformed", "no list", "too deep"],
)
def test_only_an_item_that_is_clearly_one_rows_counts(text, answers):
    assert read_reply(text).answers == answers


@pytest.mark.parametrize("depth", [10_000, 20_000, 30_000, 50_000, 100_000])
def test_an_answer_nested_at_any_depth_spares_the_item_before_it(depth):
    nested = '{"a":' * depth + "1" + "}" * depth
    reply = read_reply(f'{{"answers": [{{"id": "a", "answer": 1}}, {{"id": "b", "answer": {nested}}}]}}')
    assert reply.answers["a"] == "1"


def test_ids_grow_until_they_differ():
    keys = [bytes([first]) + b"same end of key" for first in range(3)]
    assert len(set(item_ids(keys))) == 3


def test_what_is_stored_on_cargo_keeps_its_form():
    prefix, names = trial_prefix(subject_start("0123456789abcdef"), 50), Names("job")
    (key,) = keys_in_pack('Any instruction\n[{"id":"x","prompt":"Hello"}]', "salt", prefix)
    assert key.hex() == "ffff012345670032" + keyer("salt")("Hello").hex()
    assert item_ids([key]) == ["du7yl"]
    name = names.pack("run", PackName(b"k" * 16, prefix, "salt"))
    assert name.endswith(f" run pack {'6b' * 16}ffff012345670032 salt")
    assert names.parse(name) == ("run", PackName(b"k" * 16, prefix, "salt"))


class Place(BaseModel):
    is_remote: bool
    city: str


class Lead(BaseModel):
    tier: Literal["A", "B"] | None = Field(default=None, serialization_alias="Tier")
    kind: Literal["lead"] = "lead"
    topics: list[Literal["x", "y"]]
    place: Place
    reason: str


LEAD = {"tier": None, "topics": ["x", "y"], "place": {"is_remote": True, "city": "Oslo"}, "reason": "Fits."}


@pytest.mark.parametrize(
    ("change", "agrees"),
    [
        (
            {"reason": "Other words.", "place": {"is_remote": True, "city": "Rome"}, "topics": ["y", "x"]},
            True,
        ),
        ({"tier": "A"}, False),
        ({"topics": ["x"]}, False),
        ({"place": {"is_remote": False, "city": "Oslo"}}, False),
    ],
    ids=repr,
)
def test_answers_agree_on_their_enums_and_booleans_at_any_depth(change, agrees):
    assert Agreement(Packing(5), OutputSchema(Lead))(json.dumps(LEAD), json.dumps(LEAD | change)) is agrees


def test_a_constant_is_nothing_to_compare_and_a_bare_enum_is():
    constant = {"type": "object", "properties": {"kind": {"const": "lead"}, "why": {"type": "string"}}}
    assert not Agreement(Packing(5), OutputSchema(constant)).can_compare
    bare = Agreement(Packing(5), OutputSchema({"enum": ["a", "b"]}))
    assert bare('{"answer_value": "a"}', '"a"')
    assert not bare('{"answer_value": "a"}', '{"answer_value": "b"}')


def test_labels_count_within_a_dict_and_a_mixed_union():
    class Review(BaseModel):
        aspects: dict[str, Literal["good", "bad"]]
        stars: Literal["none"] | int

    agree, review = Agreement(Packing(5), OutputSchema(Review)), {"aspects": {"food": "good"}, "stars": 3}
    changes = [{"stars": 4}, {"aspects": {"food": "bad"}}, {"aspects": {}}, {"stars": "none"}, {"stars": []}]
    assert [agree(json.dumps(review), json.dumps(review | each)) for each in changes] == [True, *[False] * 4]
