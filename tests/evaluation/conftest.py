import re

import pytest

from cargo_prefect.agents.candidates import evaluate_agent
from cargo_prefect.evaluation.options import Evaluation
from tests.batch.conftest import quick  # noqa: F401
from tests.evaluation.helpers import SCHEMA, Model, labelled


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def cargo(cargo_emulator, model):
    output = {"type": "jsonSchema", "jsonSchema": SCHEMA}
    cargo_emulator.add_agent("Sorter", systemPrompt="Sort it.", languageModelSlug="gpt-6-luna", output=output)
    cargo_emulator.configure(responder=model)
    return cargo_emulator


@pytest.fixture
def evaluate(client, cargo):
    async def evaluate(records=20, candidates=None, *, agent="Sorter", hooks=None, **options):
        records = labelled(records) if isinstance(records, int) else records
        options = {
            "prompt": "{text}",
            "job": "eval",
            "expected": {"colour": "truth"},
            "settle": 0.5,
        } | options
        return await evaluate_agent(client, agent, Evaluation(records, **options), candidates, hooks)

    return evaluate


@pytest.fixture
def left_on_cargo(client):
    """Whatever is on Cargo apart from the agent itself and what jobs and budgets keep."""

    async def left_on_cargo():
        files = [
            file.path
            for file in await client.find_files()
            if not re.match("cargo-prefect/(jobs|budgets)/", file.path)
        ]
        agents = [agent.name for agent in await client.list_agents() if agent.name != "Sorter"]
        folders = [folder.name for folder in await client.list_folders() if len(folder.name) == 36]
        chats = [chat.name for chat in await client.list_chats() if " interrupt " not in chat.name]
        return [*agents, *files, *folders, *chats]

    return left_on_cargo
