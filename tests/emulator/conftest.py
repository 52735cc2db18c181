import httpx
import pytest

from cargo_prefect.emulator import Emulator, Quirks


class Wire(httpx.Client):
    """Plain HTTP to an emulator, so that these tests do not depend on the package's own client."""

    def __init__(self, emulator):
        headers = {"Authorization": f"Bearer {emulator.token}"}
        super().__init__(base_url=f"{emulator.url}/v1/", headers=headers, verify=False, trust_env=False)

    def ok(self, route, body=None, **query):
        response = self.request(*route.split(), json=body, params=query)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def refusal(self, route, body=None, **query):
        response = self.request(*route.split(), json=body, params=query)
        assert response.is_error, response.text
        return response.json().get("reason", response.status_code)

    def chat(self, agent, **fields):
        body = {"agentUuid": agent["uuid"], "trigger": {"type": "draft"}, **fields}
        return self.ok("POST ai/chats", body)["chat"]["uuid"]

    def say(self, chat, text="Hello", **fields):
        return self.post(
            "ai/messages", json={"chatUuid": chat, "parts": [{"type": "text", "text": text}], **fields}
        )

    def reply(self, sent):
        return self.ok(f"GET ai/messages/{sent.json()['assistantMessage']['uuid']}")["message"]

    def draft(self, agent):
        return self.ok("GET ai/releases/draft", agentUuid=agent["uuid"])["release"]

    def deploy(self, agent, **fields):
        self.draft(agent)
        arrays = {
            key: [] for key in ("actions", "mcpClients", "resources", "capabilities", "suggestedActions")
        }
        model = {"integrationSlug": "openAi", "languageModelSlug": "gpt-6-luna"}
        return self.post(
            "ai/releases/draft/deploy", json={"agentUuid": agent["uuid"], **arrays, **model, **fields}
        )

    def store(self, path, content=b"text", **query):
        headers = {"Content-Type": "application/octet-stream"}
        return self.put(f"content/objects/{path}", content=content, params=query, headers=headers)

    def download(self, url):
        return self.send(httpx.Request("GET", url))


@pytest.fixture
def wire():
    return Wire


@pytest.fixture
def cargo():
    with Emulator(quirks=Quirks()) as emulator:
        yield emulator


@pytest.fixture
def http(cargo):
    with Wire(cargo) as client:
        yield client


@pytest.fixture
def agent(cargo):
    return cargo.add_agent("Scorer", systemPrompt="Score it.")
