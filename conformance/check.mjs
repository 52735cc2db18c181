// Judges recorded exchanges by the vendor's SDK: node check.mjs TESTS_RECORDING SDK_RECORDING
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { buildApi } from "@cargo-ai/api";
import { newer, objects } from "./newer.mjs";
import { complaints } from "./types.mjs";

const OURS = "cargo-prefect";
const problems = new Set();

function load(folder) {
  const names = existsSync(folder) ? readdirSync(folder).filter((name) => name.endsWith(".jsonl")) : [];
  const lines = names.flatMap((name) => readFileSync(join(folder, name), "utf8").split("\n").filter(Boolean));
  return lines.map((line) => JSON.parse(line));
}

const exchanges = process.argv.slice(2).flatMap(load);
for (const exchange of exchanges) for (const { undo } of newer) undo?.(exchange);
const ours = exchanges.filter(({ origin }) => origin === OURS);
if (ours.length === 0) {
  console.error(`${process.argv[2]} holds no request from our client. Run the tests with CARGO_EMULATOR_RECORD set to it.`);
  process.exit(1);
}

// For each route, the SDK method that drove it and the key of its argument that goes into the path.
const methods = new Map();
for (const { origin, route, status } of exchanges) {
  const [who, name, pathKey] = origin.split(" ");
  if (who === "sdk" && status !== undefined) methods.set(route, { name: name.split("."), pathKey });
}
const isNewer = (route) => newer.some(({ routes }) => routes?.test(route));
const typeOf = (route) => `Api${methods.get(route).name.map((part) => `["${part}"]`).join("")}`;

/** What a caller of the SDK would pass to send this request. A query's text gets its types back. */
function argumentOf({ route, path, query, body }) {
  const typed = Object.entries(query).map(([key, text]) => {
    if (/^(limit|offset)$/.test(key) && /^\d+$/.test(text)) return [key, Number(text)];
    return [key, /^(is|has)[A-Z]/.test(key) && /^(true|false)$/.test(text) ? text === "true" : text];
  });
  const fields = { ...Object.fromEntries(typed), ...body };
  const position = route.split("/").findIndex((segment) => segment.startsWith("{"));
  const id = path.split("/").slice(2)[position];
  const { pathKey } = methods.get(route);
  if (position < 0) return fields;
  return pathKey ? { ...fields, [pathKey]: id } : id;
}

/** How the request differs from the one that the SDK makes of the same argument. Nothing is sent. */
async function difference(exchange) {
  let theirs;
  const capture = async (address, { method, body }) => {
    const url = new URL(address);
    const query = {};
    for (const [key, value] of url.searchParams) {
      if (key.endsWith("[]")) (query[key.slice(0, -2)] ??= []).push(value);
      else query[key] = value;
    }
    theirs = { method, path: decodeURIComponent(url.pathname), query, body: JSON.parse(body ?? "{}") };
    throw new Error("captured");
  };
  const api = buildApi({ baseUrl: "http://127.0.0.1:9", accessToken: "none", transport: { fetch: capture } });
  const method = methods.get(exchange.route).name.reduce((scope, part) => scope[part], api);
  await method(argumentOf(exchange)).catch(() => {});
  const mine = { method: exchange.method, path: exchange.path, query: exchange.query, body: exchange.body ?? {} };
  if (!isDeepStrictEqual(mine, theirs)) return `we send ${JSON.stringify(mine)}, the SDK ${JSON.stringify(theirs)}`;
}

const requests = [];
for (const exchange of ours) {
  const { route } = exchange;
  if (!methods.has(route)) {
    if (!isNewer(route)) problems.add(`${route}: our client uses it, but drive.mjs does not and newer.mjs does not list it.`);
    continue;
  }
  const different = await difference(exchange);
  if (different) problems.add(`${route}: ${different}`);
  const value = argumentOf(exchange);
  requests.push({ route, type: `Payload<${typeOf(route)}>`, value });
}

const replies = [];
for (const { route, status, reply } of exchanges) {
  if (status === undefined) continue;
  if (methods.has(route)) replies.push({ route, type: `Reply<${typeOf(route)}>`, value: reply, isReply: true });
  else if (!isNewer(route)) problems.add(`${route}: the emulator serves it, but drive.mjs does not drive it.`);
  else {
    const files = objects(reply).filter((each) => "file" in each);
    replies.push(...files.map(({ file }) => ({ route, type: "Content.File", value: file, isReply: true })));
  }
}

// The check must be able to fail: on every route, a renamed field on either side has to be caught.
function renamed(cases, pick) {
  const byRoute = new Map();
  for (const each of cases) {
    if (byRoute.has(each.route)) continue;
    const value = structuredClone(each.value);
    const [target, key] = pick(value) ?? [];
    if (key === undefined) continue;
    target[`${key}Renamed`] = target[key];
    delete target[key];
    byRoute.set(each.route, { ...each, value, key });
  }
  return [...byRoute.values()];
}
const field = (key, test = () => true) => (value) => {
  const target = objects(value).find((each) => key in each && test(each));
  return target && [target, key];
};
const firstKey = (value) => objects(value).map((each) => [each, Object.keys(each)[0]])[0];
const link = (value) => value?.url && [value, "url"];
const partText = field("text", ({ type }) => type === "text");
const sabotaged = [
  ...[firstKey, partText].flatMap((pick) => renamed(requests, pick)),
  ...[field("createdAt"), link, partText].flatMap((pick) => renamed(replies, pick)),
];
if (!sabotaged.some(({ isReply }) => isReply) || sabotaged.every(({ isReply }) => isReply)) {
  problems.add("Self-check: the recording is too thin to rename a field on both sides.");
}
const sample = ours.find(({ route }) => methods.has(route));
for (const change of sample ? [{ method: "HEAD" }, { path: sample.path.replace("/v1/", "/v2/") }] : []) {
  if (!(await difference({ ...sample, ...change }))) problems.add(`Self-check: ${JSON.stringify(change)} was not caught.`);
}

const cases = [...requests, ...replies, ...sabotaged];
complaints(cases).forEach((complaint, index) => {
  const { route, isReply, key } = cases[index];
  const side = isReply ? "the emulator's reply" : "our request";
  if (key === undefined && complaint) problems.add(`${route}: ${side} ${complaint.slice(0, 700)}`);
  if (key !== undefined && !complaint) problems.add(`Self-check: renaming ${key} in ${side} on ${route} was not caught.`);
});

for (const problem of problems) console.error(`✗ ${problem}\n`);
console.log(`The vendor's client drove ${methods.size} routes of the emulator.`);
console.log(`Checked ${requests.length} requests of ours, on ${new Set(requests.map(({ route }) => route)).size} routes.`);
console.log(`Checked ${replies.length} replies of the emulator.`);
console.log(`Self-check: ${sabotaged.length} renamed fields, a wrong method and a wrong path must each fail.`);
console.log("Newer than the SDK:");
for (const { what, reason } of newer) console.log(`  - ${what}. ${reason}`);
console.log(problems.size ? `Conformance failed: ${problems.size} problems.` : "Conformance passed.");
process.exitCode = problems.size ? 1 : 0;
