import pickle

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prefect.utilities.collections import visit_collection
from pydantic import BaseModel

from cargo_prefect.agents import AgentSpec
from cargo_prefect.api.errors import InputError


class Fit(BaseModel):
    score: int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: A\nsystem_promt: x", "line 2: Unknown field 'system_promt'. Did you mean 'system_prompt'"),
        ("name: A\nheartbeat:\n  max_messages: 2\n  intervall: 3", "line 4: heartbeat: Unknown field"),
        ("name: A\nmodel: a\nmodel: b", "line 3: 'model' is given twice"),
        ('{"name": "A",\n"name": "B"}', "line 2: 'name' is given twice"),
        ("name: A\ntemperature: 0,2", "line 2: temperature: Input should be a valid number"),
        ("name: A\ntemperature: true", "line 2: temperature: Expected a number"),
        ("name: A\ntemperature:", "line 2: temperature: An agent always has one"),
        ("name: A\ncapabilities:\n- memory\n- websearch", "line 4: capabilities.1: Unknown capability"),
        ("name: A\ncapabilities: [memory, memory]", "'memory' is listed twice"),
        ("name: A\nsystem_prompt: Rule: be brief", "line 2: mapping values are not allowed here. Put quotes"),
        ("name: A\nknowledge: [*.md]", "Put quotes"),
        ("name: A\nsystem_prompt: Score lead #1 first", "line 2: the text is cut short at ' #1'"),
        ("name: A\nknowledge:\n\t- a.md", "line 3: YAML is indented with spaces"),
        ("name: A\n---\nname: B", "line 2: a second document"),
        ("name: A\noutput_schema: gone.json", "line 2: Cannot read"),
        ("name: A\noutput_schema: {score: integer}", "line 2: output_schema is not a JSON Schema"),
        ("name: A\ngate:\n- prompt: Hi", "line 3: gate.cases.0: A case needs expect, contains or check"),
        ("name: A\ngate: {cases: []}", "needs cases or a table"),
        ("name: A\ntriggers: {name: T, cron: 0 25 * * *, text: Go}", "A cron is minute, hour"),
        ("name: A\nactions: {slug: a, tool_uuid: t, agent_uuid: u}", "kind tool takes no agent_uuid"),
        ("name: A\nmcp_clients: {name: M, url: 'https://m.test', token: hunter2}", "must be {from_env"),
        ("name: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("name: A\nx: &a [*a]", "levels deep"),
        (
            "a: &a [1,1,1,1,1,1,1,1]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "more than 100,000 values",
        ),
        ("name:\xa0A\nmodel: a", "no-break space"),
        ('name: "A\\nB"', "line 1: name: A name cannot hold a line break"),
        ("- name: A", "must hold an agent's fields"),
        ("", "must hold an agent's fields"),
        ("model: a", "name: Field required"),
        ("name: Café".encode("cp1252"), "is not UTF-8"),
    ],
)
def test_a_bad_spec_gets_one_message_with_its_place(write, text, message):
    with pytest.raises(InputError) as error:
        AgentSpec.from_file(write("agent.yaml", text))
    assert "agent.yaml" in str(error.value)
    assert message in str(error.value)
    assert "hunter2" not in str(error.value)


def test_a_bad_spec_in_python_is_an_input_error_that_pickles():
    with pytest.raises(InputError, match="Did you mean 'knowledge'") as error:
        AgentSpec(name="A", knowlege=["a.md"])
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def test_yaml_keeps_text_as_it_was_typed(write):
    text = "name: 1.10\ngate:\n- prompt: Hi\n"
    text += "  expect: {country: NO, zip: 00501, at: 12:30, day: 2027-01-02, n: 3}"
    spec = AgentSpec.from_file(write("a.yaml", text))
    assert spec.name == "1.10"
    assert spec.gate.cases[0].expect == {
        "country": "NO",
        "zip": "00501",
        "at": "12:30",
        "day": "2027-01-02",
        "n": 3,
    }


def test_a_file_saved_on_windows_means_the_same(write):
    text = "name: Café\nsystemPrompt: |\n  One\n  Two\n"
    clean = AgentSpec.from_file(write("a.yaml", text))
    assert AgentSpec.from_file(write("b.yaml", "\ufeff" + text.replace("\n", "\r\n"))) == clean
    assert clean.system_prompt == "One\nTwo\n"


def test_paths_are_relative_to_the_file(write, monkeypatch):
    write("agents/fit.json", '{\n\t"type": "object",\n\t"properties": {"score": {"maximum": 1e2}}\n}')
    write("agents/prompts/p.md", "Be brief.\r\n")
    write("agents/a.yaml", "name: A\noutput_schema: fit.json\nsystem_prompt_file: prompts\\p.md")
    spec = AgentSpec.from_file("agents/a.yaml")
    monkeypatch.chdir("/")
    assert spec.answer_schema().json["properties"] == {"score": {"maximum": 100}}
    assert spec.prompt() == "Be brief.\n"


def test_a_spec_that_prefect_has_copied_still_knows_what_it_states():
    spec = AgentSpec(
        name="A",
        heartbeat=None,
        output_schema=Fit,
        capabilities="memory",
        harness={"slug": "codex", "stateUuid": "A"},
    )
    copy = visit_collection(spec, lambda value: "B" if value == "A" else value, return_data=True)
    assert (copy.name, copy.output_schema, copy.model_fields_set) == ("B", Fit, spec.model_fields_set)
    assert copy.capabilities[0].model_fields_set == {"slug"}
    assert "stateUuid" in copy.harness.to_json()


KEYS = st.sampled_from(
    [*AgentSpec.model_fields, "slug", "text", "cases", "prompt", "url", "from_env", "cron", "config"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS | st.integers(), inner, max_size=3),
    max_leaves=6,
)


@settings(
    derandomize=True, max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.dictionaries(KEYS, VALUES, max_size=2).map(lambda fields: yaml.dump({**fields, "name": "A"}))
    | st.text()
)
def test_any_file_is_a_spec_or_an_input_error(write, text):
    try:
        outcome = AgentSpec.from_file(write("a.yaml", text)).name
    except InputError as error:
        outcome = str(error)
    assert outcome == "A" or "a.yaml" in outcome
