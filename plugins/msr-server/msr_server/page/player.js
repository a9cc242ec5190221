// The speaker. It plays pieces of sound end to end as they arrive, and knows how much of them was heard.
import { RATE } from "./pcm.js";

const LEAD_SECONDS = 0.03;
const sources = new Set();
let context;
/** When each piece of the latest sound starts and ends, on the context's clock. */
let spans = [];
let latest = null;
/** For each owner that was cut off, the seconds that had been heard. */
const heardBefore = new WeakMap();

/** Fires "change" when playing starts or ends. */
export const events = new EventTarget();
const changed = () => events.dispatchEvent(new Event("change"));

export const isPlaying = () => sources.size > 0;

/** Browsers let sound begin only in answer to a click or a key. */
export function unlock() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
  return context;
}

/** `owner` is whatever the piece belongs to. A piece of another owner cuts the playing one off. */
export function play(samples, owner) {
  if (owner !== latest) stop();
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
  latest = owner;
  if (sources.add(source).size === 1) changed();
}

/** The seconds of the owner's sound that have left the speaker. Gaps between its pieces do not count. */
export function secondsHeard(owner) {
  const before = heardBefore.get(owner) ?? 0;
  if (owner !== latest) return before;
  const now = context.currentTime - (isPlaying() ? (context.outputLatency ?? 0) : 0);
  return spans.reduce((sum, { start, end }) => sum + Math.max(0, Math.min(now, end) - start), before);
}

export function stop() {
  if (latest) heardBefore.set(latest, secondsHeard(latest));
  for (const source of sources) source.stop();
  sources.clear();
  [spans, latest] = [[], null];
  changed();
}
