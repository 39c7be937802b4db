// Gives the form of POST /infer the inputs of the model that is named above it.
// The OpenAPI document allows parts of any name, but Swagger UI shows only those that it lists.

import { ask } from "./api.js";

const FORM = "multipart/form-data";
const OPERATION = ["/infer", "post"];
const FILE = { type: "string", format: "binary" };

function fieldOf({ datatype, shape, takes_file: takesAnyFile }) {
  if (takesAnyFile) return FILE;
  const isOneValue = shape.at(-1) === 1 && shape.length <= 2;
  return isOneValue ? { type: "string", default: "", description: `${datatype}, as JSON.` } : { ...FILE, description: `A .npy file of ${datatype}.` };
}

async function wouldLoad(model) {
  const listed = await ask("models").then((reply) => reply.json()).catch(() => null);
  return listed?.models?.find(({ name }) => name === model)?.loaded !== true;
}

// Null if there is no such model.
async function fieldsOf(model) {
  // To describe a model loads it, and half of one name may be all of another.
  const field = document.activeElement;
  if (field.value === model && (await wouldLoad(model))) {
    if (field === document.activeElement) await new Promise((left) => field.addEventListener("blur", left, { once: true }));
    if (field.value !== model) return null;
  }
  const reply = await ask(`status/example?model=${encodeURIComponent(model)}`).catch(() => null);
  return reply?.ok ? (await reply.json()).inputs.map((input) => [input.name, fieldOf(input)]) : null;
}

export const withModelsInputs = (RequestBody, { React, Im, specSelectors }) => (props) => {
  const isOurs = props.contentType === FORM && props.specPath.get(1) === OPERATION[0];
  const model = isOurs && specSelectors.parameterWithMeta(OPERATION, "model", "query")?.get("value");
  const [fields, setFields] = React.useState(null);
  React.useEffect(() => {
    let isCurrent = true;
    if (model) fieldsOf(model).then((found) => isCurrent && setFields(found));
    return () => (isCurrent = false);
  }, [model]);
  if (!isOurs) return React.createElement(RequestBody, props);

  // A part that was filled in for another model would still be sent, so it stays in sight, as what it was.
  const filled = Im.Map.isMap(props.requestBodyValue) ? props.requestBodyValue.filter((part) => part?.get?.("value")) : Im.Map();
  const left = [...filled.entries()].map(([name, part]) => [name, typeof part.get("value") === "string" ? { type: "string" } : FILE]);
  const fits = ([name, field]) => left.every(([other, was]) => other !== name || was.format === field.format);
  const requestBody = props.requestBody
    .set("description", "Name the model above, to get a field for each of its inputs.")
    .updateIn(["content", FORM, "schema", "properties"], (listed) =>
      fields ? Im.OrderedMap([...left, ...fields.filter(fits)].map(([name, field]) => [name, Im.fromJS(field)])) : listed);
  // An input that is left empty is left out.
  const getComponent = (name, ...more) => (name === "ParameterIncludeEmpty" ? () => null : props.getComponent(name, ...more));
  return React.createElement(RequestBody, { ...props, requestBody, getComponent });
};

// Left to itself, Swagger UI resets the form to parts that the model lacks, and shows a form's inner state as JSON.
export const emptiesForm = {
  wrapSelectors: {
    selectDefaultRequestBodyValue: (original, { oas3Selectors }) => (state, ...operation) =>
      operation[0] === OPERATION[0] && oas3Selectors.requestContentType(...operation) === FORM ? "{}" : original(...operation),
  },
  wrapActions: {
    // It would merge the empty form into the filled one.
    setRequestBodyValue: (original) => ({ value, pathMethod }) => original({ value: value?.size === 0 ? undefined : value, pathMethod }),
    setRequestContentType: (original, { oas3Actions, oas3Selectors }) => ({ value, pathMethod }) => {
      const was = oas3Selectors.requestContentType(...pathMethod);
      if (was === FORM && value !== FORM) oas3Actions.setRequestBodyValue({ value: undefined, pathMethod });
      return original({ value, pathMethod });
    },
  },
};
