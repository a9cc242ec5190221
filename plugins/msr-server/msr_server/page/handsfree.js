// Hands-free mode: joins the microphone, the line and the talk, and shows their state.
import { byId } from "./elements.js";
import * as history from "./history.js";
import { connect } from "./line.js";
import * as log from "./log.js";
import { listen } from "./microphone.js";
import { hasField, model, serves, speaks, voices } from "./model.js";
import { clearFailure, NO_MODEL, showFailure } from "./notice.js";
import { encode } from "./pcm.js";
import * as player from "./player.js";
import { Talk } from "./talk.js";

const STATES = {
  connecting: ["Connecting", "Allow the microphone if the browser asks"],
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

/** While it is on: what ends it and, once they are open, the microphone's track, `send` and the talk. */
let live = null;

export const isOffered = () => serves("realtime") && hasField("audio") && Boolean(model().msr.terminals.transcript);
export const isOn = () => Boolean(live);
export const talk = () => live?.talk;
const replies = () => hasField("messages") && Boolean(model().msr.terminals.text);

/** Resolves once the user has ended it, and rejects if anything else does. */
export async function run(onChange) {
  const own = (live = { ending: new AbortController() });
  const { signal } = own.ending;
  const ended = new Promise((resolve) => signal.addEventListener("abort", resolve));
  let last;
  const receive = (event) => {
    last = event;
    if (event.type === "response.created") clearFailure();
    try {
      own.talk.receive(event);
    } catch (error) {
      showFailure(error);
    }
    if (!event.delta || byId("live").dataset.state !== own.talk.state) onChange();
  };
  const fail = (text) => {
    own.failure ??= new Error(text);
    own.ending.abort();
  };
  // The server gives its reason in an error just before it hangs up.
  const lost = () => signal.aborted || fail(ENDINGS[last?.error?.code] ?? LOST);
  onChange();
  try {
    await Promise.race([open(own, receive, lost), ended]);
    if (own.track) own.track.onended = () => fail("The microphone has gone. Connect it again.");
    onChange();
    await ended;
  } finally {
    own.ending.abort();
    own.talk?.end();
    player.stop();
    if (live === own) live = null;
  }
  if (own.failure) throw own.failure;
}

async function open(own, receive, lost) {
  const { signal } = own.ending;
  // What is said while the line opens is sent once it has.
  const early = [];
  own.send = (event) => early.push(event);
  own.talk = new Talk((event) => own.send(event), replies());
  configure();
  if (replies()) carryOver(own.talk);
  const hear = (samples) => {
    own.send({ type: "input_audio_buffer.append", audio: encode(samples) });
    showLevel(samples);
  };
  const track = await listen(player.unlock(), hear, signal);
  own.send = await connect({ model: model().id }, receive, lost, signal);
  early.splice(0).forEach(own.send);
  own.track = track;
}

function carryOver(talk) {
  const turns = history.remembered();
  turns.filter(({ text }) => text).forEach((turn) => talk.add(turn));
  if (turns.some(({ pictures }) => pictures.length)) log.note("In hands-free mode the model sees the chat's words, but not its pictures.");
}

/** Tells the server whether to speak, and in which voice. */
export function configure() {
  if (!live || !replies()) return;
  const audio = voices().length > 1 ? { output: { voice: byId("voice").value } } : undefined;
  live.send({ type: "session.update", session: { type: "realtime", output_modalities: [speaks() ? "audio" : "text"], audio } });
}

export function toggleMute() {
  live.track.enabled = !live.track.enabled;
}

export function end() {
  live?.ending.abort();
  live = null;
}

export function show() {
  byId("live").hidden = !live;
  byId("hands-free").hidden = !isOffered();
  byId("hands-free").textContent = live ? "End hands-free" : "Hands-free";
  byId("hands-free").className = live ? "on" : "";
  if (!live) return;
  const muted = live.track?.enabled === false;
  const own = live.track ? live.talk.state : "connecting";
  const state = muted && own === "listening" ? "muted" : own;
  byId("mute").disabled = !live.track;
  byId("mute").textContent = muted ? "Unmute" : "Mute";
  // A screen reader would announce it anew.
  if (byId("live").dataset.state === state) return;
  byId("live").dataset.state = state;
  [byId("state").textContent, byId("advice").textContent] = STATES[state];
}

function showLevel(samples) {
  const peak = samples.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0);
  byId("level").style.setProperty("--level", Math.sqrt(peak / 32768).toFixed(1));
}
