"""An apply reads nothing twice that its lock does not protect."""

from collections import Counter

import pytest

from cargo_prefect.agents import AgentSpec, apply_agent

pytestmark = pytest.mark.anyio


async def test_a_new_agents_model_is_looked_up_once(client, cargo_emulator):
    await apply_agent(client, AgentSpec(name="Scorer", model="gpt-6-luna"))

    routes = Counter(request.route for request in cargo_emulator.requests())
    assert (routes["GET connection/connectors/list"], routes["GET ai/agents/list"]) == (1, 2)
