// Sound, as the server has it (16-bit mono samples at 24 kHz): its forms, the speaker and the microphone.
import { ServerError } from "./api.js";

const RATE = 24000;
const LEAD_SECONDS = 0.03;
const REFUSALS = {
  NotAllowedError: "The browser does not let this page use the microphone. Allow it in the site's settings, by the address bar.",
  NotFoundError: "No microphone was found. Connect one.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

const sources = new Set();
let context;
/** The turn whose sound was played last, and when each piece of that starts and ends, on the context's clock. */
let latest = null;
let spans = [];
/** For each turn, the furthest that an earlier playing of it got. */
const heardBefore = new WeakMap();

/** Fires "change" when playing starts or ends. */
export const events = new EventTarget();
const changed = () => events.dispatchEvent(new Event("change"));

const decode = (base64) => new Int16Array(Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)).buffer);

export const encode = (samples) => btoa(String.fromCharCode(...new Uint8Array(samples.buffer)));

export const secondsOf = (pieces) => pieces.reduce((sum, { length }) => sum + length, 0) / RATE;

export function wavFile(pieces, name) {
  const bytes = pieces.reduce((sum, { byteLength }) => sum + byteLength, 0);
  const [short, long] = [(...values) => new Uint16Array(values), (...values) => new Uint32Array(values)];
  const format = [short(1, 1), long(RATE, 2 * RATE), short(2, 16)];
  const header = ["RIFF", long(36 + bytes), "WAVEfmt ", long(16), ...format, "data", long(bytes)];
  return new File([...header, ...pieces], name, { type: "audio/wav" });
}

export const isPlaying = () => sources.size > 0;

/** Browsers let sound begin only in answer to a click or a key. */
export function unlock() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}

/** Adds a piece from the server to a turn, and plays it after those before. */
export function receive(base64, turn, { silently = false } = {}) {
  const samples = decode(base64);
  turn.addSound(samples, secondsOf([samples]));
  if (!silently) play(samples, turn);
}

/** From its start. Pieces that are yet to come follow on. */
export function playAgain(turn) {
  unlock();
  stop();
  turn.sound.forEach((samples) => play(samples, turn));
}

/** A piece of another turn cuts the playing one off. */
function play(samples, turn) {
  if (turn !== latest) stop();
  if (!samples.length) return;
  const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
  buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
  const source = new AudioBufferSourceNode(context, { buffer });
  source.connect(context.destination);
  source.onended = () => sources.delete(source) && !isPlaying() && changed();
  const freeAt = spans.at(-1)?.end ?? 0;
  const start = freeAt > context.currentTime ? freeAt : context.currentTime + LEAD_SECONDS;
  source.start(start);
  spans.push({ start, end: start + buffer.duration });
  latest = turn;
  if (sources.add(source).size === 1) changed();
}

/** How far into a turn's sound the speaker has ever got. Gaps between its pieces do not count. */
export function secondsHeard(turn) {
  const before = heardBefore.get(turn) ?? 0;
  if (turn !== latest) return before;
  const now = isPlaying() ? context.currentTime - (context.outputLatency ?? 0) : Infinity;
  return Math.max(before, spans.reduce((sum, { start, end }) => sum + Math.max(0, Math.min(now, end) - start), 0));
}

export function stop() {
  if (latest) heardBefore.set(latest, secondsHeard(latest));
  for (const source of sources) source.stop();
  sources.clear();
  [spans, latest] = [[], null];
  changed();
}

/** From 0 to 1. */
export const peakOf = (samples) => samples.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0) / 32768;

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers give a page the microphone only on localhost or over HTTPS.");
  // Without echo cancellation, a reply from open speakers would interrupt itself.
  const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true, channelCount: 1 };
  return navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(REFUSALS[error.name] ?? `The microphone cannot be opened: ${error.message}`);
  });
}

/** Starts recording. The function that it gives stops, and resolves to the file. */
export async function record() {
  const stream = await openMicrophone();
  const recorder = new MediaRecorder(stream);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  recorder.start();
  return async () => {
    recorder.stop();
    stream.getTracks().forEach((track) => track.stop());
    const data = await recorded;
    return new File([data], "Recording", { type: data.type });
  };
}

/** Calls `onSamples` with each piece, until `signal` aborts. Resolves to the track. */
export async function listen(onSamples, signal) {
  unlock();
  const stream = await openMicrophone();
  const [track] = stream.getAudioTracks();
  // The user may have given up while the browser asked for permission.
  if (signal.aborted) track.stop();
  signal.throwIfAborted();
  signal.addEventListener("abort", () => track.stop());
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url)).catch(() => {
    throw new ServerError({}, 0);
  });
  signal.throwIfAborted();
  const source = new MediaStreamAudioSourceNode(context, { mediaStream: stream });
  const capture = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });
  capture.port.onmessage = ({ data }) => signal.aborted || onSamples(data);
  source.connect(capture);
  signal.addEventListener("abort", () => {
    source.disconnect();
    capture.port.postMessage("end");
  });
  return track;
}
