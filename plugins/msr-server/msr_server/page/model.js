// The chosen model and voice, and what that model can do.
import * as api from "./api.js";
import { byId } from "./elements.js";

let models = [];

export const model = () => models[byId("model").selectedIndex];
export const serves = (route) => Boolean(model()?.msr.routes.includes(`/v1/${route}`));
export const hasField = (name) => Boolean(model()?.msr.fields[name]);
export const canSpeak = () => Boolean(model()?.msr.terminals.audio);
export const speaks = () => canSpeak() && (mode() === "speech" || byId("speak").checked);
export const voices = () => model()?.voices ?? [];
/** Nothing for the default, which a topology without the field `speech` has too. */
export const voice = () => (byId("voice").selectedIndex > 0 ? byId("voice").value : undefined);

export function mode() {
  if (serves("chat/completions")) return "chat";
  if (serves("audio/speech")) return "speech";
  return serves("audio/transcriptions") ? "transcription" : "chat";
}

export function takes(kind) {
  const fields = kind === "image" ? ["image", "images"] : ["audio"];
  return mode() !== "speech" && fields.some(hasField);
}

/** Keeps the choice if the server still has that model, and tells whether it did. */
export async function loadModels() {
  const before = model()?.id;
  models = await api.models();
  byId("unlock").hidden = true;
  byId("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === before)));
  return model()?.id === before;
}

export function listVoices() {
  const before = byId("voice").value;
  byId("voice").replaceChildren(...voices().map((name) => new Option(name, name, false, name === before)));
}
