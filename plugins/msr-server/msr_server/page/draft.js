// The message that is being written: its text, pictures and recording.
import { button, byId, element, picture } from "./elements.js";
import { hasField, mode, model, takes } from "./model.js";

// The server's limit for a whole request. A much larger file would stall the page while it is read.
const MAX_MIB = 100;
let attachments = [];

export async function attach(file) {
  const kind = kindOf(file);
  if (!takes(kind)) throw new Error(`${model().id} takes no ${kind === "image" ? "pictures" : "recordings"}.`);
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`“${file.name}” is too large. The server takes ${MAX_MIB} MiB at most.`);
  const url = await dataUrl(file);
  const several = kind === "image" && hasField("images");
  const others = attachments.filter((other) => several || other.kind !== kind);
  set([...others, { kind, file, url, name: file.name }]);
}

/** Attaches all of them, or refuses a choice of which only the last would stay. */
export async function attachAll(files) {
  const count = (kind) => files.filter((file) => kindOf(file) === kind).length;
  if (takes("audio") && count("audio") > 1) throw new Error("A message can hold one recording.");
  if (takes("image") && count("image") > 1 && !hasField("images")) throw new Error(`${model().id} takes one picture at a time.`);
  for (const file of files) await attach(file);
}

/** Empties the box and gives what it held, or nothing if there is nothing to send. */
export function take() {
  const text = mode() === "transcription" ? "" : byId("prompt").value.trim();
  const [pictures, recordings] = ["image", "audio"].map((kind) => attachments.filter((one) => one.kind === kind));
  if (!text && !attachments.length) return null;
  if (recordings.length > 1) throw new Error("A message can hold one recording. Remove the others.");
  byId("prompt").value = "";
  set([]);
  return { text, pictures, recordings };
}

/** In front of whatever has been typed or attached since. */
export function putBack({ text, pictures, recordings }) {
  byId("prompt").value = [text, byId("prompt").value].filter(Boolean).join("\n");
  set([...pictures, ...recordings, ...attachments]);
}

export const dropAttachments = () => set([]);
export const hasAttachments = () => attachments.length > 0;

function set(list) {
  attachments = list;
  byId("attachments").replaceChildren(...attachments.map(chip));
}

function chip(attachment) {
  const remove = () => {
    set(attachments.filter((other) => other !== attachment));
    byId("prompt").focus();
  };
  const icon = attachment.kind === "image" ? picture({ url: attachment.url, name: "" }) : "♪";
  const node = button(remove, icon, element("span", "", attachment.name), "×");
  node.ariaLabel = node.title = `Remove ${attachment.name}`;
  return node;
}

/** A file of no known type is left for the server to judge. */
function kindOf({ type }) {
  if (type.startsWith("image/")) return "image";
  return /^(audio|video)\//.test(type) || takes("audio") ? "audio" : "image";
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`“${file.name}” could not be read.`));
    reader.readAsDataURL(file);
  });
}
