// Turns the edited text and the chosen files into a request, both for fetch and for curl.

import { urlOf } from "./api.js";

// A text part with one of these names sets that field, and is no input.
const FIELDS = ["model", "version", "outputs", "parameters", "timeout_ms", "id"];
const LONGEST_ARGUMENT = 20000; // characters; Linux allows 128 KiB

// Keeps the digits of numbers, which JavaScript would round above 2^53.
const parseExactly = (text) =>
  JSON.parse(text, (_, value, found) => (typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(found.source) : value));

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

// `files` maps inputs' names to files. Throws a SyntaxError if files must join a text that is no JSON object.
// The result has `body()` for fetch, and `options` for curl.
export function buildRequest(text, files, model) {
  if (!files.size) {
    const body = async () => text;
    if (text.length > LONGEST_ARGUMENT || text.startsWith("@")) return { body, ...fromInput(text, "'JSON'") };
    return { body, options: [`-d ${quote(text)}`] };
  }
  const parsed = parseExactly(text);
  if (parsed?.constructor !== Object) throw new SyntaxError("it must be an object");
  const { inputs = {}, ...fields } = parsed;
  const others = Object.entries(inputs ?? {}).filter(([name]) => !files.has(name));
  const isText = (name) => model.inputs.find((input) => input.name === name)?.datatype === "BYTES";
  // A form holds one string for a BYTES input, and browsers rewrite its line ends.
  const fitsForm = ([name, value]) =>
    !FIELDS.includes(name) && (!isText(name) || (typeof value === "string" && !/[\r\n]/.test(value)));
  const plainName = (name) => /^[\w.:/-]+$/.test(name);
  const names = [...files.keys(), ...others.map(([name]) => name)];
  if (!others.every(fitsForm) || !names.every(plainName) || text.length > LONGEST_ARGUMENT) {
    return asBase64(fields, others, files);
  }
  return asForm(files, [
    ...Object.entries(fields).map(([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value)]),
    ...others.map(([name, value]) => [name, isText(name) ? value : JSON.stringify(value)]),
  ]);
}

function asForm(files, texts) {
  const form = new FormData();
  for (const [name, value] of [...texts, ...files]) form.append(name, value);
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
