// Asks the TypeScript compiler whether JSON values have the vendor's types.
import { mkdtempDisposableSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { API, ModuleKind, ScriptTarget } from "typescript/sync";

const PRELUDE = [
  'import type { Api, Content } from "@cargo-ai/api";',
  "type Method = (...args: any[]) => Promise<any>;",
  "type Payload<M extends Method> = Parameters<M> extends [] ? Record<string, never> : Parameters<M>[0];",
  "type Reply<M extends Method> = Awaited<ReturnType<M>> extends void | Blob ? unknown : Awaited<ReturnType<M>>;",
];
// The SDK's result types map over the `ai` package's recursive JSON type (a part's provider metadata), which
// the compiler gives up on. That says nothing of the value; the self-check shows that parts are still checked.
const SEEMS_CIRCULAR = 5114;
const OPTIONS = {
  strict: true,
  noEmit: true,
  skipLibCheck: true,
  types: [],
  target: ScriptTarget.ESNext,
  module: ModuleKind.NodeNext,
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
  // Inside this package, so that the compiler finds the SDK.
  using folder = mkdtempDisposableSync(join(import.meta.dirname, ".cases-"));
  const file = join(folder.path, "cases.ts");
  writeFileSync(file, text);
  const found = cases.map(() => undefined);
  for (const diagnostic of diagnostics(file)) {
    const { code, fileName, pos, startPosition } = diagnostic;
    if (code === SEEMS_CIRCULAR) continue;
    const index = fileName && resolve(fileName) === file ? startPosition.line - PRELUDE.length : -1;
    if (index < 0) throw new Error(`The vendor's types did not load: ${message(diagnostic)}`);
    found[index] ??= `at \`${text.slice(pos, pos + 60).split("\n")[0]}\`: ${message(diagnostic)}`;
  }
  return found;
}

/** Everything that the compiler reports when it checks a file. */
function diagnostics(file) {
  using api = new API();
  const program = api.createProgram([file], OPTIONS);
  return [
    ...program.getProgramDiagnostics(),
    ...program.getSyntacticDiagnostics(),
    ...program.getGlobalDiagnostics(),
    ...program.getSemanticDiagnostics(),
  ];
}

/** A diagnostic's text, with its reasons on the lines below. */
function message({ text, messageChain = [] }) {
  return [text, ...messageChain.map(message)].join("\n");
}
