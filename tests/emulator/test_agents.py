import pytest

from cargo_prefect.emulator import Quirks

ICON = {"color": "red", "face": "🦊"}
UPDATE = "PUT ai/releases/draft/update"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"name": "A"}, "icon"),
        ({"name": "A", "icon": ICON, "colour": "red"}, "colour"),
        ({"name": "A", "icon": ICON | {"size": 1}}, "icon.size"),
        ({"name": "A", "icon": ICON, "description": None}, "description"),
        ({"name": 7, "icon": ICON}, "name"),
    ],
)
def test_a_body_of_the_wrong_shape_is_refused_by_name(cargo, http, body, named):
    response = http.post("ai/agents", json=body)
    assert (response.status_code, cargo.writes()) == (400, [])
    assert response.json()["errorMessage"].startswith(f"{named}:")


def test_a_query_of_the_wrong_shape_is_refused(http):
    assert http.ok("GET ai/releases/list", **{"statuses[]": "draft"}) == {"releases": []}
    assert http.refusal("GET ai/releases/list", statuses="draft") == 400
    assert http.refusal("GET ai/releases/list", agent_uuid="x") == 400


def test_token_and_workspace_are_checked(cargo, http):
    assert http.get("ai/agents/list", headers={"Authorization": "Bearer other"}).status_code == 401
    assert http.get("ai/agents/list", headers={"selected-workspace-uuid": "other"}).status_code == 403
    cargo.revoke_token()
    assert http.get("ai/agents/list").status_code == 401
    cargo.restore_token()
    assert http.get("ai/agents/list", headers={"selected-workspace-uuid": cargo.workspace_uuid}).is_success


def test_a_limited_token_reads_but_neither_writes_nor_sees_the_balance(cargo, http):
    cargo.configure(quirks=Quirks(token_read_only=True, token_not_admin=True))
    assert http.ok("POST ai/templates/list", {"kinds": ["agent"]})["templates"]
    assert http.refusal("POST ai/agents", {"name": "A", "icon": ICON}) == 403
    assert http.refusal("GET billing/subscriptions") == 403


def test_a_new_agent_has_no_draft_until_it_is_fetched(http):
    agent = http.ok("POST ai/agents", {"name": "A", "icon": ICON})["agent"]
    change = {"agentUuid": agent["uuid"], "maxSteps": 3}
    assert agent["deployedRelease"] is None
    assert http.refusal(UPDATE, change) == "draftReleaseNotFound"
    http.draft(agent)
    assert http.ok(UPDATE, change)["release"]["maxSteps"] == 3


@pytest.mark.parametrize(("resets", "prompt"), [(False, "Score it."), (True, "")])
def test_a_deploy_wipes_arrays_and_may_reset_what_it_omits(cargo, http, resets, prompt):
    cargo.configure(quirks=Quirks(deploy_resets_omitted=resets))
    agent = cargo.add_agent("A", systemPrompt="Score it.", capabilities=[{"slug": "memory", "config": {}}])
    release = http.deploy(agent).json()["release"]
    assert (release["capabilities"], release["systemPrompt"]) == ([], prompt)
    assert http.ok(f"GET ai/releases/{agent['deployedRelease']['uuid']}")["release"]["status"] == "archived"


@pytest.mark.parametrize(("survives", "status"), [(True, 200), (False, 404)])
def test_a_draft_may_not_survive_a_deploy(cargo, http, agent, survives, status):
    cargo.configure(quirks=Quirks(draft_survives_deploy=survives))
    http.deploy(agent)
    assert http.put("ai/releases/draft/update", json={"agentUuid": agent["uuid"]}).status_code == status


def test_a_model_needs_its_own_connector(http, agent):
    model = {"integrationSlug": "anthropic", "languageModelSlug": "claude-sonnet-5"}
    (connector,) = http.ok("GET connection/connectors/list", integrationSlug="anthropic")["connectors"]
    assert http.deploy(agent, **model).json()["reason"] == "languageModelNotFound"
    assert http.deploy(agent, **model, connectorUuid=connector["uuid"]).is_success


@pytest.mark.parametrize("broken", [False, True])
def test_options_bind_the_null_ids_of_a_template(cargo, http, agent, broken):
    cargo.configure(quirks=Quirks(options_do_not_bind=broken))
    template = http.ok("GET ai/templates/extension_agent")["template"]
    uuid = cargo.add_connector("hubspot")["uuid"]
    options = {
        "connectorUuidsByIntegrationSlug": {"hubspot": uuid},
        "modelUuidsByIntegrationSlug": {"hubspot": "m"},
    }
    deployed = http.deploy(
        agent, actions=template["actions"], resources=template["resources"], options=options
    )
    release = deployed.json()["release"]
    bound = (release["actions"][0]["connectorUuid"], release["resources"][0]["modelUuid"])
    assert bound == ((None, None) if broken else (uuid, "m"))


@pytest.mark.parametrize("generation", ["repository", "state"])
def test_each_harness_generation_refuses_the_keys_of_the_other(cargo, http, agent, generation):
    cargo.configure(quirks=Quirks(harness_generation=generation))
    keys = {"repository": {"repository": {"repository": "a/b"}}, "state": {"stateUuid": "s", "envVars": []}}
    for name, fields in keys.items():
        assert http.deploy(agent, harnessSlug="codex", **fields).status_code == (
            200 if name == generation else 400
        )


def test_mcp_secrets_come_back_in_agents_releases_and_messages(cargo, http):
    authentication = {"issuedAt": "now", "accessToken": "hunter2"}
    client = {
        "kind": "custom",
        "name": "n",
        "url": "u",
        "authentication": authentication,
        "disabledToolSlugs": [],
    }
    agent = cargo.add_agent("A", mcpClients=[client])
    for response in (http.get("ai/agents/list"), http.get("ai/releases/list"), http.say(http.chat(agent))):
        assert "hunter2" in response.text


def test_a_bad_agent_is_a_clear_error_and_leaves_nothing(cargo, http):
    with pytest.raises(ValueError, match="system_prompt"):
        cargo.add_agent("A", system_prompt="x")
    with pytest.raises(ValueError, match="languageModelNotFound"):
        cargo.add_agent("A", languageModelSlug="none")
    assert http.ok("GET ai/agents/list") == {"agents": []}


def test_memories_stay_in_their_scope(cargo, http, agent):
    mine, its = cargo.add_memory("mine"), cargo.add_memory("its", agent_uuid=agent["uuid"])
    assert http.refusal(f"DELETE ai/memories/{its['mem0Id']}", scope="user") == "memoryNotFound"
    http.ok(f"PUT ai/memories/{mine['mem0Id']}", {"scope": "user", "content": "new"})
    assert [each["content"] for each in http.ok("GET ai/memories/list", scope="user")["memories"]] == ["new"]


def test_resetting_a_document_deletes_its_later_versions(http):
    fields = {"uuid": "d", "kind": "text", "title": "T"}
    versions = [http.ok("POST ai/documents", fields | {"content": text})["document"] for text in "abc"]
    http.ok("POST ai/documents/reset", {"uuid": "d", "createdAt": versions[1]["createdAt"]})
    assert [each["content"] for each in http.ok("GET ai/documents/list", uuid="d")["documents"]] == ["b", "a"]


def test_a_reference_renders_only_if_it_is_attached(http):
    body = {"prompt": "Use {{capabilities.memory}}", "actions": [], "resources": [], "capabilities": []}
    assert "not defined" in http.ok("POST ai/prompts/evaluate", body)["errorMessage"]
    body["capabilities"] = [{"slug": "memory", "config": {}}]
    assert "{{" not in http.ok("POST ai/prompts/evaluate", body)["prompt"]
