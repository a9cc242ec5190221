// Hands-free mode: joins the microphone, the line and the talk, and shows their state.
import { Line } from "./api.js";
import { catchUp } from "./ask.js";
import { byId } from "./elements.js";
import * as history from "./history.js";
import { isToSpeak } from "./model.js";
import { clearFailure, NO_MODEL, showFailure } from "./notice.js";
import * as sound from "./sound.js";
import { Talk } from "./talk.js";

const STATES = {
  connecting: ["Connecting", "Allow the microphone if the browser asks"],
  waiting: ["Waiting for the server", "It has not answered for some seconds"],
  listening: ["Listening", "Speak whenever you like"],
  muted: ["Muted", "The microphone is off"],
  thinking: ["Thinking", "Go on speaking to add to it"],
  speaking: ["Speaking", "Speak over it to interrupt"],
};
const ENDINGS = {
  idle: "Hands-free has ended, because nothing was said for a long time.",
  rate_limit_exceeded: "The server has no room for another talk at the moment.",
  model_not_found: NO_MODEL,
};
const LOST = "The line to the server was lost. The chat so far is kept.";

/** While it is on: its `model`, `line` and `talk`, what will `end` it and, once it is open, the microphone's `track`. */
let live = null;

history.events.addEventListener("change", () => live?.talk.follow());

export const talk = () => live?.talk;
export const end = () => live?.end();

/** Resolves once the user has ended it, and rejects if anything else does. */
export function run(model, onChange) {
  return new Promise((resolve, reject) => {
    const ending = new AbortController();
    const { signal } = ending;
    const own = { model, talk: new Talk(model, (event) => own.line.send(event)) };
    own.end = (failure) => {
      if (signal.aborted) return;
      live = null;
      ending.abort();
      own.talk.end(failure);
      if (failure) reject(failure);
      else resolve();
    };
    let last;
    const onEvent = (event) => {
      last = event;
      if (event.type === "response.created") clearFailure();
      try {
        own.talk.receive(event);
      } catch (error) {
        showFailure(error);
      }
      onChange();
    };
    // The server gives its reason in an error just before it hangs up.
    const onLost = (error) => own.end(error ?? new Error(ENDINGS[last?.error?.code] ?? LOST));
    own.line = new Line(model, { onEvent, onLost, onChange }, signal);
    live = own;
    // Only the plain kind ends a turn at every pause, also in mid-sentence.
    own.line.send({ type: "session.update", session: { audio: { input: { turn_detection: { type: "semantic_vad" } } } } });
    configure();
    own.talk.follow();
    catchUp(model, signal).catch((error) => signal.aborted || showFailure(error));
    listen(own, signal).then(onChange, own.end);
    onChange();
  });
}

async function listen(own, signal) {
  const hear = (samples) => {
    own.talk.hear(samples);
    byId("level").style.setProperty("--level", Math.sqrt(sound.peakOf(samples)).toFixed(1));
  };
  own.track = await sound.listen(hear, signal);
  own.track.onended = () => own.end(new Error("The microphone has gone. Connect it again."));
}

/** Tells the server whether to speak, and in which voice. */
export function configure() {
  if (!live?.model.remembers) return;
  const audio = live.model.voices.length > 1 ? { output: { voice: byId("voice").value } } : undefined;
  live.line.send({ type: "session.update", session: { type: "realtime", output_modalities: [isToSpeak(live.model) ? "audio" : "text"], audio } });
}

export function toggleMute() {
  live.track.enabled = !live.track.enabled;
}

export function show() {
  byId("live").hidden = !live;
  if (!live) return;
  const muted = live.track?.enabled === false;
  const own = live.line.isDoubtful ? "waiting" : live.track && live.line.isOpen ? live.talk.state : "connecting";
  const state = muted && own === "listening" ? "muted" : own;
  byId("mute").disabled = !live.track;
  byId("mute").textContent = muted ? "Unmute" : "Mute";
  // A screen reader would announce it anew.
  if (byId("live").dataset.state === state) return;
  byId("live").dataset.state = state;
  [byId("state").textContent, byId("advice").textContent] = STATES[state];
}
