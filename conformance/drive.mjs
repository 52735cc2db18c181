// The vendor's own client, taken through the emulator's routes. Started by drive.py.
import assert from "node:assert/strict";
import { buildApi } from "@cargo-ai/api";

const { CARGO_BASE_URL: baseUrl, CARGO_API_TOKEN: accessToken, CARGO_WORKSPACE_UUID: workspaceUuid } = process.env;
assert.equal(new URL(baseUrl).hostname, "127.0.0.1", "This script is only for the emulator.");

// Each request says which SDK method made it, and which key of its argument went into the path.
// The emulator records that, so nobody has to keep a table of routes and methods by hand.
let current;
function labelledFetch(url, init) {
  const segments = new URL(url).pathname.split("/");
  const { name, argument } = current;
  const entries = typeof argument === "object" ? Object.entries(argument) : [];
  const key = entries.find(([, value]) => segments.includes(value))?.[0] ?? "";
  return fetch(url, { ...init, headers: { ...init.headers, "x-cargo-origin": `sdk ${name} ${key}`.trim() } });
}
function labelled(target, path = []) {
  if (typeof target !== "function") {
    return Object.fromEntries(Object.entries(target).map(([key, value]) => [key, labelled(value, [...path, key])]));
  }
  return (argument) => {
    current = { name: path.join("."), argument };
    return target(argument);
  };
}
const api = labelled(buildApi({ baseUrl, accessToken, workspaceUuid, transport: { fetch: labelledFetch } }));
const { ai, content, orchestration } = api;
const { folder } = api.workspaceManagement;
const say = (text) => [{ type: "text", text }];

assert.equal((await api.workspaceManagement.workspace.getCurrent()).workspace.uuid, workspaceUuid);
assert.ok((await api.userManagement.user.getCurrent()).user.email);
assert.ok((await api.billing.subscription.get()).subscription.hasCredits);
const [connector] = (await api.connection.connector.list({ integrationSlug: "anthropic" })).connectors;
const [model] = (await api.connection.connector.getLanguageModels({ connectorUuid: connector.uuid })).languageModels;

// The SDK cannot write an object, so the file that it manages comes from a plain request.
const stored = await fetch(`${baseUrl}/v1/content/objects/kb/profile.md?indexMode=vectorStore`, {
  method: "PUT",
  headers: { authorization: `Bearer ${accessToken}`, "content-type": "application/octet-stream" },
  body: "We sell hats.",
});
const { file } = await stored.json();
assert.equal((await content.file.get(file.uuid)).file.size, 13);
assert.equal(await (await content.file.readBytes(file.uuid)).text(), "We sell hats.");
assert.equal((await content.file.update({ uuid: file.uuid, name: "hats.md" })).file.name, "hats.md");
assert.equal((await content.file.all({ folderUuid: file.folderUuid })).files.length, 1);

const source = { name: "Wiki", extractorSlug: "pages", config: {}, connectorUuid: connector.uuid };
const { library } = await content.library.create(source);
await content.library.update({ uuid: library.uuid, name: "Handbook" });
assert.equal((await content.library.get(library.uuid)).library.name, "Handbook");
assert.equal((await content.library.list()).libraries.length, 2);

const team = { name: "Team", emojiSlug: "robot", kind: "agent" };
const folderUuid = (await folder.create(team)).folder.uuid;
await assert.rejects(folder.create(team), /already exists/);
await folder.update({ uuid: folderUuid, name: "Sales" });
assert.equal((await folder.get(folderUuid)).folder.name, "Sales");
assert.equal((await folder.all()).folders.length, 2);

const { templates } = await ai.template.list({ kinds: ["agent"] });
assert.equal((await ai.template.get({ slug: templates[0].slug })).template.name, templates[0].name);

const triggers = [
  { type: "cron", name: "Daily", description: null, cron: "0 9 * * *", text: "Go" },
  { type: "connector", name: "PRs", description: null, connectorUuid: null, integrationSlug: "github", config: {} },
];
const icon = { color: "blue", face: "🎩" };
const agentUuid = (await ai.agent.create({ name: "Hatter", icon, folderUuid, triggers })).agent.uuid;
await ai.agent.update({ uuid: agentUuid, description: null, template: { isAvailable: true, scope: "private" } });
await assert.rejects(ai.release.getDeployed({ agentUuid }), /Deployed release not found/);

const named = (slug) => ({ slug, name: null, description: null });
const action = { isBulkAllowed: false, config: {} };
const equipment = {
  actions: [
    { ...named("enrich"), ...action, kind: "tool", toolUuid: null, templateSlug: "enrich", waitUntilFinished: true },
    { ...named("ask"), ...action, kind: "agent", agentUuid, templateSlug: null, waitUntilFinished: true },
  ],
  resources: [{ ...named("kb"), kind: "file", prompt: null, items: [{ kind: "file", fileUuid: file.uuid }] }],
  capabilities: [{ slug: "webSearch", config: {} }],
};
const authentication = { issuedAt: new Date().toISOString(), accessToken: "not-a-secret" };
const mcpClient = { kind: "custom", name: "Docs", url: "https://example.com", authentication, disabledToolSlugs: [] };
const output = { type: "jsonSchema", jsonSchema: { type: "object", properties: { score: { type: "integer" } } } };
const settings = {
  ...equipment,
  agentUuid,
  mcpClients: [mcpClient],
  suggestedActions: [{ text: "Enrich it", actions: [{ slug: "enrich" }] }],
  integrationSlug: "anthropic",
  connectorUuid: connector.uuid,
  languageModelSlug: model.slug,
  withReasoning: true,
  output,
  heartbeat: { intervalMinutes: 15, maxMessages: 10, prompt: null },
  evaluator: { rubric: "Is it right?", threshold: 0.5 },
};
await ai.release.getDraft({ agentUuid });
assert.equal((await ai.release.updateDraft(settings)).release.status, "draft");
const releaseUuid = (await ai.release.deployDraft({ ...settings, description: "First" })).release.uuid;
assert.equal((await ai.release.getDeployed({ agentUuid })).release.uuid, releaseUuid);
assert.equal((await ai.release.get(releaseUuid)).release.languageModelSlug, model.slug);
assert.equal((await ai.release.list({ agentUuid, statuses: ["deployed"], limit: 5 })).releases.length, 1);
assert.equal((await ai.agent.get(agentUuid)).agent.deployedRelease.uuid, releaseUuid);
assert.equal((await ai.agent.all()).agents.length, 1);

const chatUuid = (await ai.chat.create({ name: "A", agentUuid, releaseUuid, trigger: { type: "draft" } })).chat.uuid;
const { userMessage, assistantMessage } = await ai.message.create({ chatUuid, parts: say("Score Acme") });
const { message } = await ai.message.get(assistantMessage.uuid);
assert.equal(typeof JSON.parse(message.parts.at(-1).text).score, "number");
await ai.message.create({ chatUuid, parts: say("Fail"), output: { type: "text" }, temperature: 0 });
const slow = await ai.message.create({ chatUuid, parts: say("Take your time") });
assert.equal((await ai.chat.list({ agentUuid, messageStatuses: ["pending", "generating"] })).chats.length, 1);
await ai.message.create({ chatUuid, parts: say("And another") }).then(
  (queued) => assert.equal(queued.assistantMessage, undefined),
  (error) => assert.match(error.message, /has not finished/),
);
await ai.message.cancel({ uuids: [slow.assistantMessage.uuid] });
const statuses = (await ai.message.list({ chatUuid, limit: 20 })).messages.map((each) => each.status);
assert.deepEqual(new Set(statuses), new Set(["success", "error", "cancelled"]));
await ai.chat.update({ uuid: chatUuid, name: "B" });
assert.equal((await ai.chat.get(chatUuid)).chat.name, "B");
assert.equal((await ai.chat.list({ name: "B", createdAfter: new Date(0).toISOString() })).chats.length, 1);

await ai.vote.upsert({ chatUuid, messageUuid: message.uuid, isUpvoted: true });
assert.equal((await ai.vote.list({ chatUuid })).votes[0].isUpvoted, true);
assert.ok((await ai.suggestedAction.generate({ messageUuid: message.uuid, ...equipment })).suggestedActions.length);
assert.ok((await ai.prompt.optimize({ prompt: "Score it" })).prompt);
assert.ok((await ai.prompt.evaluate({ prompt: "Read {{resources.kb}}", ...equipment })).prompt);
assert.ok((await ai.prompt.evaluate({ prompt: "Read {{nothing}}", ...equipment })).errorMessage);
assert.ok((await ai.prompt.generateJsonSchema({ prompt: "A score" })).jsonSchema);
assert.ok((await ai.mcpClient.connect({ mcpClient })).tools.length);

const [{ mem0Id }] = (await ai.memory.list({ scope: "user" })).memories;
await ai.memory.update({ mem0Id, scope: "user", content: "Changed" });
await ai.memory.remove({ mem0Id, scope: "user" });
await assert.rejects(ai.memory.remove({ mem0Id, scope: "agent", agentUuid }), /Memory not found/);

const note = { uuid: crypto.randomUUID(), kind: "text", title: "Note" };
const { createdAt } = (await ai.document.create({ ...note, content: "One" })).document;
await ai.document.create({ ...note, content: "Two" });
assert.equal((await ai.document.list({ uuid: note.uuid })).documents.length, 2);
await ai.document.reset({ uuid: note.uuid, createdAt });
assert.equal((await ai.document.get(note.uuid)).document.content, "One");

const { mcpServer } = await ai.mcpServer.create({ name: "Tools", actions: equipment.actions, resources: [] });
await ai.mcpServer.update({ uuid: mcpServer.uuid, resources: equipment.resources });
assert.equal((await ai.mcpServer.get(mcpServer.uuid)).mcpServer.resources.length, 1);
assert.equal((await ai.mcpServer.all()).mcpServers.length, 1);

const actions = [
  { kind: "agent", agentUuid, releaseUuid, config: {} },
  { kind: "tool", toolUuid: crypto.randomUUID(), config: {} },
  { kind: "connector", integrationSlug: "anthropic", connectorUuid: connector.uuid, actionSlug: "ask", config: {} },
];
for (const each of actions) {
  const records = [{ prompt: "Score Acme", output }, { prompt: "Fail" }];
  const { uuid, workflowUuid } = (await orchestration.action.executeBatch({ action: each, records })).batch;
  assert.equal((await orchestration.batch.get(uuid)).batch.status, "success");
  for (const run of (await orchestration.run.list({ workflowUuid, batchUuid: uuid })).runs) {
    assert.ok((await orchestration.run.get(run.uuid)).runComputedConfigs.action.prompt);
  }
  const outputs = await orchestration.run.downloadOutputs({ workflowUuid, batchUuid: uuid, format: "json" });
  assert.equal((await (await fetch(outputs.url)).json()).length, 2);
  const table = await orchestration.batch.download({ uuid });
  assert.match(await (await fetch(table.url)).text(), /cargo_answer/);
}
const { batch } = await orchestration.action.executeBatch({ action: actions[0], records: [{ prompt: "Take your time" }] });
await orchestration.batch.cancel(batch.uuid);
assert.equal((await orchestration.batch.list({ statuses: ["cancelled"], isFinished: true })).batches.length, 1);

await ai.message.remove(userMessage.uuid);
await ai.chat.remove(chatUuid);
await assert.rejects(ai.chat.get(chatUuid), /Chat not found/);
await ai.mcpServer.remove(mcpServer.uuid);
await ai.agent.remove(agentUuid);
await content.library.remove(library.uuid);
await content.file.remove(file.uuid);
await folder.remove(folderUuid);
assert.deepEqual((await ai.agent.all()).agents, []);
