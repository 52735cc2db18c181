// Everything that we use and that is newer than the SDK. Nothing else is excused.
// `routes` have no SDK method. `undo` takes the novelty out of an exchange, so that the rest is still checked.

const HARNESS = ["harnessSlug", "repository", "stateUuid", "envVars", "runAsUserUuid"];
const CAPABILITIES = ["action", "model", "file"];

export const newer = [
  {
    what: "the content/objects routes",
    reason: "They store a file by path; the SDK's only upload also commits the file to git.",
    routes: /^\w+ content\/objects(\/\{path\})?$/,
  },
  {
    what: "a 202 reply with no assistantMessage",
    reason: "A send to a busy chat is queued; the SDK knows only the refusal.",
    undo: ({ status, reply }) => status === 202 && (reply.assistantMessage = reply.userMessage),
  },
  {
    what: `the harness fields (${HARNESS.join(", ")})`,
    reason: "They set up a coding agent on a release or a chat; the SDK has a `code` capability instead.",
    undo: (exchange) => {
      if (!/ ai\/(agents|releases|chats|messages)/.test(exchange.route)) return;
      const entities = objects(exchange.reply).filter((each) => "createdAt" in each);
      for (const each of [exchange.body ?? {}, ...entities]) for (const key of HARNESS) delete each[key];
    },
  },
  {
    what: `the capabilities ${CAPABILITIES.join(", ")}`,
    reason: "The service has added them since the SDK's union was written.",
    undo: (exchange) => {
      for (const each of under(exchange, "capabilities")) if (CAPABILITIES.includes(each.slug)) each.slug = "memory";
    },
  },
  {
    what: "a file resource's isReadOnly",
    reason: "It marks an agent's output folder; in the SDK only model resources have it.",
    undo: (exchange) => {
      for (const each of under(exchange, "resources")) if (each.kind === "file") delete each.isReadOnly;
    },
  },
  {
    what: "an MCP server's capabilities",
    reason: "The service takes them; the SDK gives a server only actions and resources.",
    undo: ({ route, body, reply }) => {
      if (route.includes(" ai/mcpServers")) for (const each of objects([body, reply])) delete each.capabilities;
    },
  },
  {
    what: "a null openAiFileId",
    reason: "A file that is not indexed has none; the SDK types it as a string.",
    undo: ({ reply }) => {
      for (const each of objects(reply)) if (each.openAiFileId === null) each.openAiFileId = "";
    },
  },
];

/** Every object within a JSON value. */
export function objects(value) {
  if (value === null || typeof value !== "object") return [];
  return [...(Array.isArray(value) ? [] : [value]), ...Object.values(value).flatMap(objects)];
}

function under({ body, reply }, key) {
  return objects([body, reply]).flatMap((each) => (Array.isArray(each[key]) ? objects(each[key]) : []));
}
