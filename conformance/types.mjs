// Asks the TypeScript compiler whether JSON values have the vendor's types.
import { fileURLToPath } from "node:url";
import ts from "typescript";

const FILE = fileURLToPath(new URL("cases.ts", import.meta.url)).replaceAll("\\", "/");
const PRELUDE = [
  'import type { Api, Content } from "@cargo-ai/api";',
  "type Method = (...args: any[]) => Promise<any>;",
  "type Payload<M extends Method> = Parameters<M> extends [] ? Record<string, never> : Parameters<M>[0];",
  "type Reply<M extends Method> = Awaited<ReturnType<M>> extends void | Blob ? unknown : Awaited<ReturnType<M>>;",
];
// The SDK's result types map over the `ai` package's recursive JSON type (a part's provider metadata), which
// the compiler gives up on. That says nothing of the value; the self-check shows that parts are still checked.
const TOO_DEEP = 2589;
const OPTIONS = {
  strict: true,
  noEmit: true,
  skipLibCheck: true,
  types: [],
  target: ts.ScriptTarget.ES2022,
  module: ts.ModuleKind.NodeNext,
};

/** A literal, because only a literal's excess keys are errors. */
function literal(value, nullText) {
  if (value === null || value === undefined) return value === null ? nullText : "undefined";
  if (Array.isArray(value)) return `[${value.map((item) => literal(item, nullText)).join(",")}]`;
  if (typeof value !== "object") return quote(value);
  const fields = Object.entries(value).map(([key, item]) => {
    // A schema is the user's own, and may use keywords that are newer than the `jsonschema` package.
    const opaque = key === "jsonSchema" && item?.constructor === Object;
    return `${quote(key)}:${opaque ? "{}" : literal(item, nullText)}`;
  });
  return `{${fields.join(",")}}`;
}

/** ASCII only: TypeScript counts some other characters as line breaks, and a line is a case. */
function quote(value) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[^ -~]/g, escape);
}

/** For each `{ type, value, isReply }`, the compiler's first complaint, or undefined. */
export function complaints(cases) {
  // The SDK turns a reply's nulls into undefined, and its result types say so.
  const lines = cases.map(({ type, value, isReply }, index) => {
    return `const case${index}: ${type} = ${literal(value, isReply ? "undefined" : "null")};`;
  });
  const text = [...PRELUDE, ...lines].join("\n");
  const host = ts.createCompilerHost(OPTIONS);
  const { readFile } = host;
  host.readFile = (name) => (name === FILE ? text : readFile(name));
  const program = ts.createProgram([FILE], OPTIONS, host);
  const found = cases.map(() => undefined);
  for (const { code, file, start, messageText } of ts.getPreEmitDiagnostics(program)) {
    if (code === TOO_DEEP) continue;
    const message = ts.flattenDiagnosticMessageText(messageText, "\n");
    const index = file?.fileName === FILE ? file.getLineAndCharacterOfPosition(start).line - PRELUDE.length : -1;
    if (index < 0) throw new Error(`The vendor's types did not load: ${message}`);
    found[index] ??= `at \`${text.slice(start, start + 60).split("\n")[0]}\`: ${message}`;
  }
  return found;
}
