// Runs the cells that child_kernels.py sends, in this process's global scope.
"use strict";

const { spawnSync } = require("node:child_process");
const inspector = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const path = require("node:path");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

const { parse, stringify } = JSON;
const INTERRUPTED = { error: { ename: "Interrupted", evalue: "The cell was interrupted", traceback: [] } };

// Packages and relative paths are found from the context's folder.
const filename = path.join(process.cwd(), "cell.js");
const importModuleDynamically = vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER;
const own = { import: vm.runInThisContext("(name, how) => import(name, how)", { filename, importModuleDynamically }) };
Object.defineProperty(globalThis, "__ortet", { value: own });
globalThis.require = createRequire(filename);

function withoutTypes(code) {
  const settings = stringify({ compilerOptions: { verbatimModuleSyntax: true } });
  const flags = ["--loader=ts", "--target=node20", "--color=false", "--log-level=error", `--tsconfig-raw=${settings}`];
  const ran = spawnSync("/usr/bin/esbuild", flags, { input: code, encoding: "utf8", maxBuffer: Infinity });
  if (ran.status !== 0) throw ran.error ?? new SyntaxError(ran.stderr.trim());
  return ran.stdout;
}

function importAsStatement({ specifiers, source }) {
  const module = `await __ortet.import(${source.raw})`;
  const binding = ({ type, local, imported }) => {
    if (type === "ImportNamespaceSpecifier") return `${local.name} = ${module}`;
    return `{ ${imported ? (imported.raw ?? imported.name) : "default"}: ${local.name} } = ${module}`;
  };
  return specifiers.length ? `var ${specifiers.map(binding).join(", ")};` : `void ${module};`;
}

// A script may not have `import` or `export` statements.
function withoutModuleSyntax(code) {
  if (!/\b(import|export)\b/.test(code)) return code;
  const edits = [];
  const replace = (start, end, text) => edits.push({ start, end, text });
  const unexport = ({ start, end, declaration }) => replace(start, declaration?.start ?? end, "");
  let tree;
  try {
    const options = { ecmaVersion: "latest", allowImportExportEverywhere: true, allowAwaitOutsideFunction: true };
    tree = require("acorn").parse(code, options);
  } catch (error) {
    // Node's own message is the one that users know.
    if (error instanceof SyntaxError) return code;
    throw error;
  }
  require("acorn-walk").simple(tree, {
    ImportDeclaration: (node) => replace(node.start, node.end, importAsStatement(node)),
    ImportExpression: ({ start }) => replace(start, start, "__ortet."),
    ExportNamedDeclaration: unexport,
    ExportDefaultDeclaration: unexport,
  });
  edits.sort((one, other) => other.start - one.start);
  return edits.reduce((all, { start, end, text }) => all.slice(0, start) + text + all.slice(end), code);
}

const session = new inspector.Session();
session.connect();

function post(method, parameters) {
  return new Promise((resolve, reject) => {
    session.post(method, parameters, (error, answer) => (error ? reject(error) : resolve(answer)));
  });
}

// The inspector's mode for consoles allows `await` at the top level, and declaring a name again.
async function evaluate(code) {
  const expression = `${code}\n//# sourceURL=cell`;
  own.begin = () => post("Runtime.evaluate", { expression, replMode: true, awaitPromise: true, objectGroup: "cell" });
  const { result, exceptionDetails } = await vm.runInThisContext("__ortet.begin()", {
    breakOnSigint: true,
    displayErrors: false,
  });
  const { result: holder } = await post("Runtime.evaluate", { expression: "__ortet", objectGroup: "cell" });
  const { value, unserializableValue, objectId } = exceptionDetails?.exception ?? result;
  await post("Runtime.callFunctionOn", {
    objectId: holder.objectId,
    functionDeclaration: "function (value) { this.value = value }",
    arguments: [{ value, unserializableValue, objectId }],
  });
  await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  if (exceptionDetails) throw own.value;
  return own.value;
}

function asResult(value) {
  if (value === undefined) return {};
  const result = { "text/plain": util.inspect(value, { depth: 8, maxArrayLength: null, maxStringLength: null }) };
  if (Array.isArray(value) || value?.constructor === Object) {
    try {
      result["application/json"] = parse(stringify(value));
    } catch {
      // It has a cycle or a BigInt, and so only its text.
    }
  }
  return { result };
}

function asError(thrown) {
  if (thrown?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED") return INTERRUPTED;
  if (!(thrown instanceof Error)) return { error: { ename: "Error", evalue: util.format("%s", thrown), traceback: [] } };
  const isUsers = (line) => !/^\s+at .*(javascript\.js|node:(inspector|vm|events|internal)|evalmachine|new Promise)/.test(line);
  const traceback = String(thrown.stack).split("\n").filter(isUsers);
  return { error: { ename: String(thrown.name), evalue: String(thrown.message), traceback } };
}

async function run({ code, env, isTyped }) {
  for (const [name, value] of Object.entries(env)) {
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
  return asResult(await evaluate(withoutModuleSyntax(isTyped ? withoutTypes(code) : code)));
}

let interrupt = () => {};
process.on("SIGINT", () => interrupt(INTERRUPTED));
process.on("uncaughtException", (error) => console.error("Uncaught", error));
// Otherwise a cell could end before its output is written.
for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking(true);

const channel = new net.Socket({ fd: Number(process.argv[2]) });
channel.on("close", () => process.exit());
readline.createInterface({ input: channel }).on("line", async (line) => {
  const interrupted = new Promise((resolve) => (interrupt = resolve));
  const reply = await Promise.race([interrupted, run(parse(line)).catch(asError)]);
  // What the cell has queued without a delay still belongs to it.
  setImmediate(() => channel.write(`${stringify(reply, wellFormed)}\n`));
});

function wellFormed(_, value) {
  return typeof value === "string" ? value.toWellFormed() : value;
}
