"""The example responder, on knowledge as people write it."""

from types import SimpleNamespace

import pytest

from cargo_prefect.agents import AgentSpec, apply_agent
from cargo_prefect.loading import load_function
from tests.test_docs import ROOT, lay_out

RESPONDER = f"{ROOT}/flows/examples/responder.py:respond"
SCHEMA = {"type": "object", "properties": {"queue": {"enum": ["billing", "late_parcel"]}}}


def queues(knowledge, *prompts):
    respond = load_function(RESPONDER, "the responder")
    agent = {"schema": SCHEMA, "system_prompt": "Sort it.", "knowledge": {"queues.md": knowledge.encode()}}
    answers = [respond(SimpleNamespace(prompt=prompt, **agent)) for prompt in prompts]
    return [answer and answer["queue"] for answer in answers]


@pytest.mark.parametrize(
    "knowledge",
    [
        "- billing: A refund.\n- late_parcel: The courier.",
        "| billing | A refund. |\n| late_parcel | The courier. |",
        "# Queues\n\n## Billing\n\nCards.\nA refund.\n\n## Late parcel\n\nThe courier.\n",
        "\ufeff## 1. **Billing**\r\nA refund.\r\n## 2. Late parcel: delays\r\nThe courier.\r\n",
    ],
)
def test_a_choice_is_defined_by_an_item_a_row_or_a_section(knowledge, caplog):
    assert queues(knowledge, "Refund me", "No courier came") == ["billing", "late_parcel"]
    assert caplog.messages == []


def test_a_choice_with_no_definition_is_named_once(caplog):
    queues("- billing: A refund.\n\nLate parcels go elsewhere.", "Refund me", "No courier came")

    [warning] = caplog.messages
    assert "no definition of 'late_parcel' in" in warning


@pytest.mark.anyio
async def test_the_agent_in_getting_started_passes_its_gate(client, cargo_emulator, tmp_path):
    lay_out(ROOT / "docs/getting-started.md", tmp_path)
    cargo_emulator.configure(responder=load_function(RESPONDER, "the responder"))
    events = []

    await apply_agent(client, AgentSpec.from_file(tmp_path / "classifier.yaml"), on_event=events.append)

    assert any("2 of 2 labelled rows were right" in str(event) for event in events)
