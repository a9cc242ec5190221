// The form: any topology, by its own fields and terminals, through /v1/run.
import * as api from "./api.js";
import { byId, element, setChildren } from "./elements.js";
import { control, fieldError } from "./fields.js";
import { isItemised, output } from "./outputs.js";
import { Progress } from "./panel.js";

// Seldom needed, unless the topology has nothing else.
const FOLDED = ["options", "tools", "tool_calls", "messages", "tokens", "embeds", "hidden", "codec"];
/** By model and field, so that what was typed outlasts a change of model and a new listing. */
const controls = new Map();
/** By model: its `fields` as controls, the `boxes` that choose terminals, and the `outputs` of its last run. */
const forms = new Map();
let current = null;

export const isEmpty = () => [...controls.values()].every((one) => one.isEmpty());
export const focus = () => byId("fields").querySelector("textarea, select, button")?.focus();
export const finishRecordings = () => Promise.all([...controls.values()].map((one) => one.finishRecording?.()));

/** `act` makes a handler whose failure is shown. */
export function draw({ id, topology }, act) {
  const declared = Object.entries(topology.run.fields);
  const fields = declared.map(([name, field]) => {
    const key = JSON.stringify([id, name, field]);
    if (!controls.has(key)) controls.set(key, control(name, field, act));
    return { name, folded: !field.required && FOLDED.includes(field.kind), ...controls.get(key) };
  });
  const before = forms.get(id);
  const boxes = Object.keys(topology.run.terminals).map(
    (name) => before?.boxes.find(({ value }) => value === name) ?? Object.assign(element("input", ""), { type: "checkbox", value: name }),
  );
  forms.set(id, (current = Object.assign(before ?? { outputs: [], status: "" }, { fields, boxes })));
  const folded = fields.every((field) => field.folded) ? [] : fields.filter((field) => field.folded);
  setChildren(byId("fields"), fields.filter((field) => !folded.includes(field)).map(({ node }) => node));
  setChildren(byId("more-fields"), folded.map(({ node }) => node));
  byId("terminals").replaceChildren(...boxes.map((box) => element("label", "", box, box.value)));
  byId("choices").hidden = boxes.length < 2 || Object.hasOwn(topology.run.fields, "outputs");
  byId("more").hidden = !folded.length && byId("choices").hidden;
  byId("more").open = folded.some((field) => !field.isEmpty()) || boxes.some(({ checked }) => checked);
  byId("more").firstElementChild.textContent = [...folded.map(({ name }) => name), ...(byId("choices").hidden ? [] : ["which outputs"])].join(", ");
  drawOutputs();
}

function drawOutputs() {
  setChildren(byId("outputs"), current.outputs.map(({ node }) => node));
  byId("run-status").textContent = current.status;
}

/** Pasted or dropped files go to the field that they were put on, or else to the first that takes their kind. */
export function attach(files, target) {
  const takers = current.fields.filter(({ take }) => take).sort((a, b) => b.node.contains(target) - a.node.contains(target));
  const takerOf = (file) => takers.find(({ wants }) => wants(file));
  for (const taker of takers) taker.take(files.filter((file) => takerOf(file) === taker));
  const left = files.filter((file) => !takerOf(file)).map(({ name }) => `“${name}”`);
  if (left.length) throw new Error(`No field of this model takes ${left.join(" or ")}.`);
}

export async function run(model, signal) {
  const form = current;
  form.fields.forEach(({ input }) => (input.ariaInvalid = null));
  try {
    await receive(model, form, await bodyOf(model, form), signal);
  } catch (error) {
    const field = form.fields.find(({ name }) => name === error.param?.replace(/[.[].*/, ""));
    if (field) {
      field.input.ariaInvalid = true;
      byId("more").open ||= byId("more").contains(field.node);
      field.input.focus();
    }
    throw error;
  }
}

async function bodyOf({ topology, limits }, { fields, boxes }) {
  const body = new FormData();
  for (const { name, parts } of fields) {
    const own = await parts();
    if (!own.length && topology.run.fields[name].required) throw fieldError(name, "is required.");
    own.forEach((part) => body.append(name, part));
  }
  // A browser tells of an upload that the server breaks off only as a lost connection.
  if ([...body.values()].reduce((sum, { size = 0 }) => sum + size, 0) > limits.upload_bytes) throw new api.ServerError({}, 413);
  boxes.filter(({ checked }) => checked).forEach(({ value }) => body.append("outputs", value));
  return body;
}

async function receive(model, form, body, signal) {
  const progress = new Progress(model);
  const { terminals } = model.topology.run;
  const views = new Map();
  const change = (status = form.status) => {
    form.status = status;
    // In the topology's order, whichever speaks first.
    form.outputs = Object.keys(terminals).filter((name) => views.has(name)).map((name) => views.get(name));
    if (form === current) drawOutputs();
  };
  const viewOf = (name) => {
    if (!views.has(name)) {
      views.set(name, output(name, model.topology));
      change();
      if (views.size === 1) views.get(name).node.scrollIntoView({ block: "nearest" });
    }
    return views.get(name);
  };
  change("Running");
  try {
    for await (const event of api.run(model, body, signal)) {
      if (event.ok) {
        progress.report(event);
        const silent = Object.keys(event.terminal_reasons).filter((name) => !views.has(name));
        const cut = Object.keys(event.usage).filter((id) => ["length", "loop"].includes(event.usage[id].stop_reason));
        const remarks = [cut.length && `The text of ${cut.join(" and ")} was cut off`, silent.length && `Nothing came from ${silent.join(", ")}`];
        change(["Done", ...remarks.filter(Boolean)].join(". "));
      } else if (event.chunk !== "" || views.has(event.terminal) || isItemised(event.terminal, model.topology)) {
        viewOf(event.terminal).add(event.chunk);
        progress.saw(event.terminal);
      }
    }
  } catch (error) {
    const how = signal.aborted ? "Stopped" : "Failed";
    progress.end(how);
    change(views.size ? `${how}, so these outputs are not complete` : how);
    throw error;
  } finally {
    views.forEach(({ node }) => (node.ariaBusy = false));
  }
}
