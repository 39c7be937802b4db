// Turns the edited text and the chosen files into a request, both for fetch and for curl.

import { urlOf } from "./api.js";

// A text part with one of these names sets that field, and is no input.
const FIELDS = ["model", "version", "outputs", "parameters", "timeout_ms", "id"];
const LONGEST_ARGUMENT = 20000; // characters; Linux allows 128 KiB

// Keeps the digits of numbers, which JavaScript would round above 2^53.
const parseExactly = (text) =>
  JSON.parse(text, (_, value, found) => {
    if (typeof value !== "number") return value;
    if (JSON.rawJSON) return JSON.rawJSON(found.source);
    if (Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
    throw new Unsendable(`Beside a file, this browser would round ${value}. Use a newer one.`);
  });

// Indents objects, and leaves lists of values on one line. It changes only the spaces between tokens.
export function indent(json) {
  const open = []; // for each open bracket, whether its members get lines of their own
  const newLine = () => `\n${"  ".repeat(open.filter(Boolean).length)}`;
  // A long answer may be cut inside a string, so the closing quote is optional.
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"?|\{\}|[{}[\],:]/g, (token) => {
    if (token === "{" || token === "[") {
      open.push(token === "{" && open.at(-1) !== false);
      return token + (open.at(-1) ? newLine() : "");
    }
    if (token === "}" || token === "]") return (open.pop() ? newLine() : "") + token;
    if (token === ",") return `,${open.at(-1) ? newLine() : " "}`;
    return token === ":" ? ": " : token;
  });
}

const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const inForm = (text) => `"${text.replace(/["\\]/g, "\\$&")}"`;

// Its message is for the user.
export class Unsendable extends Error {}

// A browser will not read a file that has changed since it was chosen. To fetch, that is a lost connection.
export async function checkReadable(files) {
  for (const file of files.values()) {
    await file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Unsendable(`${file.name} has changed or gone since you chose it. Choose it again.`);
    });
  }
}

function parseObject(text) {
  try {
    const parsed = parseExactly(text);
    if (parsed?.constructor !== Object) throw new SyntaxError("it must be an object");
    return parsed;
  } catch (error) {
    throw error instanceof Unsendable ? error : new Unsendable(`The request is not valid JSON: ${error.message}`);
  }
}

// `files` maps inputs' names to files. Throws an Unsendable if they cannot join the text.
// The result has `body()` for fetch, and `options` for curl.
export function buildRequest(text, files, model) {
  if (!files.size) {
    const body = async () => text;
    if (text.length > LONGEST_ARGUMENT || text.startsWith("@")) return { body, ...fromInput(text, "'JSON'") };
    return { body, options: [`-d ${quote(text)}`] };
  }
  const { inputs = {}, ...fields } = parseObject(text);
  const others = Object.entries(inputs ?? {}).filter(([name]) => !files.has(name));
  const specOf = (name) => model.inputs.find((input) => input.name === name);
  const isText = (name) => specOf(name)?.datatype === "BYTES";
  // A form holds one string for a BYTES input.
  const [misfit] = others.find(([name, value]) => FIELDS.includes(name) || (isText(name) && typeof value !== "string")) ?? [];
  // The gateway reads a file as an array only in a form.
  if ([...files].some(([name, file]) => !specOf(name).takes_file || file.name.endsWith(".npy"))) {
    if (misfit != null) {
      const fix = FIELDS.includes(misfit) ? "a file too" : "one string, or a file too";
      throw new Unsendable(`Beside a .npy file, the input ${misfit} must be ${fix}.`);
    }
  } else {
    const plainName = (name) => /^[\w.:/-]+$/.test(name);
    const names = [...files.keys(), ...others.map(([name]) => name)];
    const hasReturn = others.some(([, value]) => typeof value === "string" && value.includes("\r")); // lost in a paste
    if (misfit != null || hasReturn || !names.every(plainName) || text.length > LONGEST_ARGUMENT) {
      return asBase64(fields, others, files);
    }
  }
  return asForm(files, isText, [
    ...Object.entries(fields).map(([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value)]),
    ...others.map(([name, value]) => [name, isText(name) ? value : JSON.stringify(value)]),
  ]);
}

function asForm(files, isText, texts) {
  const form = new FormData();
  // Browsers rewrite the line ends of a text part, but not those of a file.
  for (const [name, value] of texts) form.append(name, isText(name) && !FIELDS.includes(name) ? new Blob([value]) : value);
  for (const [name, file] of files) form.append(name, file);
  const options = [
    ...texts.map(([name, value]) => `--form-string ${quote(`${name}=${value}`)}`),
    ...[...files].map(([name, file]) => `-F ${quote(`${name}=@${inForm(file.name)}`)}`),
  ];
  return { body: async () => form, options };
}

function asBase64(fields, others, files) {
  const mark = `file-${Math.random()}-`;
  const chosen = [...files.values()];
  const marked = [...files.keys()].map((name, n) => [name, { b64: `${mark}${n}` }]);
  const text = JSON.stringify({ ...fields, inputs: Object.fromEntries([...others, ...marked]) });
  const fill = (json, values) => json.replace(new RegExp(`${mark}(\\d+)`, "g"), (_, n) => values[n]);
  const commands = chosen.map((file) => `$(base64 < ${quote(file.name)} | tr -d '\\n')`);
  return {
    body: async () => fill(text, await Promise.all(chosen.map(base64))),
    ...fromInput(fill(text.replace(/[\\$`]/g, "\\$&"), commands), "JSON"),
  };
}

function fromInput(text, word) {
  let end = "JSON";
  while (text.split("\n").includes(end)) end += "_";
  return { options: [`--data-binary @- <<${word.replace("JSON", end)}\n${text}\n${end}`] };
}

// A .npy file of zeros. `dtype` is numpy's, such as "<f4".
export function zerosFile({ name, dtype, shape }) {
  const fields = `{'descr': '${dtype}', 'fortran_order': False, 'shape': (${shape.join(", ")},), }`;
  const header = `${fields.padEnd(Math.ceil((fields.length + 11) / 64) * 64 - 11)}\n`;
  const size = shape.reduce((product, length) => product * length, Number(dtype.slice(2)));
  const parts = [Uint8Array.of(0x93), "NUMPY\x01\x00", Uint16Array.of(header.length), header, new ArrayBuffer(size)];
  return new File(parts, `${name.replace(/\W/g, "_")}.npy`);
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").at(-1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// `key` is null if none is needed, and empty to take it from the shell's $KEY.
export function curlCommand(request, streams, key) {
  const words = [
    `curl ${streams ? "-N " : ""}${quote(urlOf("infer"))}`,
    key != null && `-H ${key ? quote(`Authorization: Bearer ${key}`) : '"Authorization: Bearer $KEY"'}`,
    streams && "-H 'Accept: text/event-stream'",
    ...request.options,
  ];
  return words.filter(Boolean).join(" \\\n  ");
}
