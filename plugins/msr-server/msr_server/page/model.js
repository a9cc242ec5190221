// The server's models, what each can do, and which model and voice are chosen.
import * as api from "./api.js";
import { byId } from "./elements.js";

// The terminals that a chat shows, or has no need to.
const IN_A_CHAT = ["text", "audio", "transcript", "segments", "reasoning", "steps", "tool_calls"];
let models = [];
/** By model, whether the user has chosen the form. */
const choices = new Map();

/** `mode` is how the page uses it: for chat, speech or transcription. */
function describe({ id, msr: topology, voices = [] }) {
  const { fields, terminals, routes, limits } = topology;
  const serves = (route) => routes.includes(`/v1/${route}`);
  const transcribes = serves("audio/transcriptions");
  const mode = serves("chat/completions") ? "chat" : serves("audio/speech") ? "speech" : transcribes ? "transcription" : "chat";
  return {
    id,
    topology,
    voices,
    limits,
    mode,
    /** Whether it can be used in the chat at all, and whether that shows all that it gives. */
    chats: serves("chat/completions") || mode !== "chat",
    fitsChat: Object.keys(terminals).every((name) => IN_A_CHAT.includes(name)),
    transcribes,
    remembers: Boolean(fields.messages && terminals.text),
    speaks: Boolean(terminals.audio),
    talks: transcribes && serves("realtime"),
    /** How many it takes: pictures in a chat, and recordings in a message. */
    pictures: mode !== "chat" ? 0 : fields.images ? Infinity : fields.image ? 1 : 0,
    recordings: mode !== "speech" && fields.audio ? 1 : 0,
  };
}

/** Nothing until the server has listed them. */
export const chosen = () => models[byId("model").selectedIndex];
export const isInForm = (model = chosen()) => Boolean(model) && (!model.chats || (choices.get(model.id) ?? !model.fitsChat));
export const chooseView = (asForm) => choices.set(chosen().id, asForm);
export const isToSpeak = (model) => model.speaks && (model.mode === "speech" || byId("speak").checked);
/** Nothing for the default, which a topology without the field `speech` has too. */
export const voiceOf = (model) => model.voices.slice(1).find((name) => name === byId("voice").value);

/** Keeps the choice if the server still has that model, and tells whether it did. */
export async function loadModels() {
  const before = chosen()?.id;
  models = (await api.models()).map(describe);
  byId("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === before)));
  return chosen()?.id === before;
}

export function listVoices() {
  const before = byId("voice").value;
  byId("voice").replaceChildren(...chosen().voices.map((name) => new Option(name, name, false, name === before)));
}
