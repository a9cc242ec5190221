// The message that is being written: its text, pictures and recording. Only the user takes anything out of it.
import { button, byId, element, picture } from "./elements.js";

const NOUNS = { pictures: "picture", recordings: "recording" };
const box = byId("prompt");
/** Each has its `kind`, which is a key of NOUNS, its `file` and `name`, and for a picture its `url`. */
let attachments = [];

box.addEventListener("input", fit);
addEventListener("resize", fit);

/** The style sheet limits how far it grows. */
function fit() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

export const isEmpty = () => !box.value.trim() && !attachments.length;
export const hasAttachments = () => attachments.length > 0;

/** Attaches those that the model could take, and throws what stands in the way of any. */
export async function attach(files, model) {
  const problems = [];
  for (const file of files) {
    const attachment = { kind: kindOf(file, model), file, name: file.name };
    const problem = problemWith([attachment], model);
    if (problem) problems.push(`“${file.name}” was not attached. ${problem}`);
    else add({ ...attachment, url: attachment.kind === "pictures" ? await dataUrl(file) : null });
  }
  const problem = problems.join(" ") || problemWith(forThe(model), model);
  if (problem) throw new Error(problem);
}

/** It exists nowhere else, so it is kept whatever the model can take. */
export const attachRecording = (file) => add({ kind: "recordings", file, name: file.name });

/** Takes a message for this model out of the box. Gives nothing if there is none, and throws if it cannot be sent. */
export function take(model) {
  const text = model.mode === "transcription" ? "" : box.value.trim();
  const taken = forThe(model);
  if (!text && !taken.length) return null;
  const problem = problemWith(taken, model);
  if (problem) throw new Error(problem);
  if (text) write("");
  set(attachments.filter((attachment) => !taken.includes(attachment)));
  return { text, pictures: ofKind(taken, "pictures"), recording: ofKind(taken, "recordings")[0] ?? null };
}

/** In front of whatever has been typed or attached since. */
export function putBack({ text, pictures, recording }) {
  write([text, box.value].filter(Boolean).join("\n"));
  set([...pictures, recording, ...attachments].filter(Boolean));
}

const ofKind = (list, wanted) => list.filter(({ kind }) => kind === wanted);

/** A question may be about its files, so a chat gets all or nothing. A voice or a transcriber leaves what is not for it. */
const forThe = (model) => attachments.filter(({ kind }) => model.mode === "chat" || model[kind]);

function problemWith(list, model) {
  for (const [kind, noun] of Object.entries(NOUNS)) {
    if (ofKind(list, kind).length <= model[kind]) continue;
    return model[kind] ? `${model.id} takes one ${noun} in a message. Remove the others.` : `${model.id} takes no ${kind}.`;
  }
  // In a chat, files travel in base64, which is a third larger.
  const most = model.mode === "transcription" ? model.limits.upload_bytes : 0.75 * model.limits.body_bytes;
  const bytes = list.reduce((sum, { file }) => sum + file.size, 0);
  return bytes > most ? `That is ${mebibytes(bytes)}, and the server takes ${mebibytes(most)} of files in a message.` : null;
}

const mebibytes = (bytes) => `${Number((bytes / 2 ** 20).toFixed(1))} MiB`;

function write(text) {
  box.value = text;
  fit();
}

const add = (attachment) => set([...attachments, attachment]);

function set(list) {
  attachments = list;
  byId("attachments").replaceChildren(...attachments.map(chip));
}

function chip(attachment) {
  const remove = () => {
    set(attachments.filter((other) => other !== attachment));
    box.focus();
  };
  const icon = attachment.url ? picture(attachment.url, "", "▣") : "♪";
  const node = button(remove, icon, element("span", "", attachment.name), "×");
  node.ariaLabel = node.title = `Remove ${attachment.name}`;
  return node;
}

/** A file of no known type is left for the server to judge. Some systems know no type for a phone's photos. */
function kindOf({ type, name }, model) {
  if (type.startsWith("image/") || /\.hei[cf]$/i.test(name)) return "pictures";
  return /^(audio|video)\//.test(type) || model.recordings ? "recordings" : "pictures";
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`“${file.name}” could not be read.`));
    reader.readAsDataURL(file);
  });
}
