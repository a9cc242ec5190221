// A control for each kind of field. Running leaves it as it is: only the user takes anything out of one.
import { button, element, picture } from "./elements.js";
import * as sound from "./sound.js";

const EXAMPLES = { options: '{"key": "value"}', messages: '[{"role": "user", "content": "Hello"}]', tokens: "[1, 2, 3]" };
const MEDIA = {
  audio: { accept: "audio/*,video/*", noun: "recording" },
  image: { accept: "image/*,.heic,.heif", noun: "picture" },
  images: { accept: "image/*,.heic,.heif", noun: "picture" },
};
let count = 0;

/** What is wrong with a field. It has `param`, as the server's errors have. */
export const fieldError = (param, problem) => Object.assign(new Error(`“${param}” ${problem}`), { param });

/**
 * Gives its `node`, the `input` that takes the focus, `isEmpty`, and `parts`, which resolves to the form's parts for it.
 * One for media also has `take`, `wants` and `finishRecording`. `act` makes a handler whose failure is shown.
 */
export function control(name, field, act) {
  const make = Object.hasOwn(MEDIA, field.kind) ? media : field.kind === "flag" && !field.list ? flag : typed;
  const { body, hint, ...own } = make(name, field, act);
  own.input.id = `field-${++count}`;
  const about = element("small", "", [field.required && "required", hint].filter(Boolean).join(" · "));
  about.id = `${own.input.id}-about`;
  own.input.setAttribute("aria-describedby", about.id);
  const label = Object.assign(element("label", "", name), { htmlFor: own.input.id });
  const node = element("div", "field", element("div", "about", label, about), body ?? own.input);
  node.dataset.field = name;
  return { node, ...own };
}

function flag() {
  const input = element("select", "", new Option("not given", ""), new Option("true"), new Option("false"));
  return { input, hint: "flag", isEmpty: () => !input.value, parts: () => (input.value ? [input.value] : []) };
}

function typed(name, { kind, list }) {
  const isText = kind === "text";
  const input = element("textarea", isText ? "" : "code");
  Object.assign(input, { rows: list ? 3 : 1, spellcheck: isText, placeholder: list || !Object.hasOwn(EXAMPLES, kind) ? "" : EXAMPLES[kind] });
  // A phone would otherwise capitalise `true`.
  if (!isText) input.autocapitalize = "none";
  const isEmpty = () => !input.value.trim();
  const check = (text, where) => {
    // For `data`, plain words are a string. What begins like JSON was meant as JSON.
    if (isText || (kind === "data" && !/^\s*[[{]/.test(text))) return text;
    try {
      JSON.parse(text);
    } catch (error) {
      throw fieldError(name, `is not valid JSON${where}: ${error.message}`);
    }
    // As it was typed, since JavaScript would round a long number.
    return text;
  };
  const parts = () => {
    if (isEmpty()) return [];
    if (!list) return [check(input.value, "")];
    const lines = input.value.split("\n").map((line, index) => line.trim() && check(line, ` in line ${index + 1}`));
    return (isText && listOfTexts(input.value)) || lines.filter(Boolean);
  };
  const what = isText ? "text" : kind === "data" ? "JSON or plain words" : `${kind}, as JSON`;
  return { input, hint: list ? `${what}, one item a line` : what, isEmpty, parts };
}

/** So that an item can have several lines. */
function listOfTexts(text) {
  try {
    const value = JSON.parse(text);
    return Array.isArray(value) && value.length && value.every((item) => typeof item === "string" && item) ? value : null;
  } catch {
    return null;
  }
}

function media(name, { kind, list }, act) {
  const { accept, noun } = MEDIA[kind];
  const several = list || kind === "images";
  const chooser = Object.assign(element("input", ""), { type: "file", accept, multiple: several, hidden: true });
  const input = button(() => chooser.click(), several ? "Add files" : "Choose a file");
  input.ariaLabel = `${input.textContent} for ${name}`;
  const recorder = Object.assign(button(act(toggleRecording), "Record"), { className: "record", hidden: kind !== "audio", ariaPressed: false });
  const shown = element("div", "files");
  let files = [];
  /** While it records: a promise of the function that ends the recording. */
  let recording = null;

  /** Even a field for one keeps all, since a recording exists nowhere else. `parts` then asks the user to choose. */
  function take(added) {
    for (const file of added) {
      const url = URL.createObjectURL(file);
      const preview = kind === "audio" ? Object.assign(element("audio", ""), { src: url, controls: true, ariaLabel: file.name }) : picture(url, "", "▣");
      const remover = Object.assign(button(remove, "×"), { ariaLabel: `Remove ${file.name}`, title: `Remove ${file.name}` });
      const entry = { file, remove, node: element("div", "file", preview, element("span", "", file.name), remover) };
      function remove() {
        files = files.filter((other) => other !== entry);
        entry.node.remove();
        URL.revokeObjectURL(url);
        input.focus();
      }
      // A file that was chosen is still on its disk.
      if (!several) files.filter((other) => !other.file.recorded).forEach((other) => added.length === 1 && other.remove());
      files.push(entry);
      shown.append(entry.node);
    }
  }

  function showRecording(now) {
    recording = now;
    Object.assign(recorder, { textContent: now ? "Finish" : "Record", ariaPressed: Boolean(now) });
  }

  async function toggleRecording() {
    if (recording) return finishRecording();
    showRecording(sound.record());
    await recording.catch((error) => {
      showRecording(null);
      throw error;
    });
  }

  async function finishRecording() {
    const opening = recording;
    showRecording(null);
    // The click that began it tells of a microphone that did not open.
    const end = await opening?.catch(() => null);
    if (end) take([Object.assign(await end(), { recorded: true })]);
  }

  async function parts() {
    await finishRecording();
    if (files.length > 1 && !several) throw fieldError(name, `takes one ${noun}. Remove the others.`);
    return files.map(({ file }) => file);
  }

  chooser.onchange = () => {
    take([...chooser.files]);
    chooser.value = "";
  };
  return {
    input,
    body: element("div", "", element("div", "actions", input, recorder, chooser), shown),
    hint: several ? `${noun}s` : `a ${noun}`,
    isEmpty: () => !files.length && !recording,
    wants: ({ type }) => !/^(image|audio|video)\//.test(type) || type.startsWith("image/") === (kind !== "audio"),
    parts,
    take,
    finishRecording,
  };
}
