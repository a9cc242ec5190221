// The server: its HTTP routes, each as a stream of updates, and the live line.
import { byId } from "./elements.js";

// The line is checked on this beat. After so many beats with no word from the server it is in doubt, and then given up.
const [BEAT_MS, DOUBTFUL, DEAD] = [2000, 3, 8];

export const key = () => byId("key").value.trim();

/** What the server refused or failed to do. `status` is 0 if it could not be reached. */
export class ServerError extends Error {
  constructor({ message, code, param }, status) {
    super(message);
    Object.assign(this, { code, param, status });
  }
}

async function call(path, options = {}) {
  // `fetch` cannot send such a key, and would fail just as it does for a server that is down.
  if (/[^ -~]/.test(key())) throw new ServerError({}, 401);
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch(() => {
    throw new ServerError({}, 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ServerError(body.error ?? { message: `it answered with status ${response.status}` }, response.status);
}

async function* events(path, body, signal) {
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let whole = false;
  for (let read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((text) => text !== "data: [DONE]")) {
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new ServerError(event.error, event.error.type === "server_error" ? 500 : 400);
      whole ||= Boolean(event.msr?.timings ?? event.timings);
      signal.throwIfAborted();
      yield event;
    }
  }
  if (!whole) throw new Error("The connection to the server broke before the answer was complete.");
}

export async function models() {
  return (await (await call("models")).json()).data;
}

/** An update has any of the terminals `text`, `reasoning`, `transcript`, `steps` and `audio`, and `msr`, `usage` and `cut`. */
export async function* chat(model, messages, spoken, voice, signal) {
  const sound = spoken ? { modalities: ["text", "audio"], audio: { format: "pcm16", voice } } : {};
  const options = { stream: true, stream_options: { include_usage: true }, msr_details: true };
  const body = JSON.stringify({ model: model.id, messages, ...sound, ...options });
  if (new Blob([body]).size > model.limits.body_bytes) throw new ServerError({}, 413);
  for await (const { choices, msr, usage } of events("chat/completions", body, signal)) {
    const { delta = {}, finish_reason, stop_reason } = choices[0] ?? {};
    const words = { text: delta.content ?? delta.audio?.transcript, reasoning: delta.reasoning_content, transcript: msr?.transcript_delta };
    yield { ...words, steps: msr?.steps_delta, audio: delta.audio?.data, msr, usage, cut: finish_reason === "length" && (stop_reason ?? "length") };
  }
}

export async function* speech(model, input, voice, signal) {
  const body = JSON.stringify({ model: model.id, input, voice, response_format: "pcm", stream_format: "sse", msr_details: true });
  for await (const { audio, msr } of events("audio/speech", body, signal)) yield { audio, msr };
}

export async function* transcription(model, file, signal) {
  const form = new FormData();
  Object.entries({ model: model.id, file, stream: true, msr_details: true }).forEach((field) => form.append(...field));
  for await (const { delta, msr } of events("audio/transcriptions", form, signal)) yield { transcript: delta, msr };
}

/** Gives each `terminal` and `chunk`, and last the response, which has `ok`. */
export async function* run({ id, topology }, form, signal) {
  const path = `run/${encodeURIComponent(id)}`;
  // A topology's own field of that name leaves no way to ask for a stream.
  if (!Object.hasOwn(topology.run.fields, "stream")) {
    form.append("stream", true);
    return yield* events(path, form, signal);
  }
  const { outputs, ...response } = await (await call(path, { method: "POST", body: form, signal })).json();
  for (const [terminal, value] of Object.entries(outputs).filter(([, value]) => value !== null)) {
    for (const chunk of topology.run.terminals[terminal].list ? value : [value]) yield { terminal, chunk };
  }
  yield response;
}

/** The socket of /v1/realtime. It stays open until `signal` aborts, which the caller has it do after `onLost`. */
export class Line {
  #socket;
  /** What is sent while it opens. */
  #early = [];
  #quietBeats = 0;

  /** `onLost` gets an error, unless an open line has simply closed. */
  constructor(model, { onEvent, onLost, onChange }, signal) {
    const url = new URL(`v1/realtime?${new URLSearchParams({ model: model.id })}`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    // A page cannot set a socket's headers, and a subprotocol cannot hold every character.
    const secret = encodeURIComponent(key()).replaceAll("(", "%28").replaceAll(")", "%29");
    const socket = (this.#socket = new WebSocket(url, ["realtime", ...(secret ? [`openai-insecure-api-key.${secret}`] : [])]));
    socket.onopen = () => {
      this.#early.splice(0).forEach((text) => socket.send(text));
      socket.onclose = () => onLost();
    };
    socket.onclose = async () => onLost(await whyNotOpened());
    socket.onmessage = ({ data }) => {
      this.#quietBeats = 0;
      onEvent(JSON.parse(data));
    };
    // Beats are counted, not seconds, so that a tab that has slept does not blame the server.
    const timer = setInterval(() => {
      if (++this.#quietBeats >= DEAD) return onLost(new Error("The server does not answer. The chat so far is kept."));
      // A page cannot send a ping. This is answered at once, and does not keep an idle talk open.
      if (this.isOpen) this.send({ type: "conversation.item.retrieve", item_id: "ping" });
      onChange();
    }, BEAT_MS);
    signal.addEventListener("abort", () => {
      clearInterval(timer);
      socket.onopen = socket.onclose = socket.onmessage = null;
      socket.close();
    });
  }

  get isOpen() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  get isDoubtful() {
    return this.#quietBeats >= DOUBTFUL;
  }

  send(event) {
    if (this.isOpen) this.#socket.send(JSON.stringify(event));
    else this.#early.push(JSON.stringify(event));
  }
}

/** A browser does not say why a socket failed. A request meets the same cause, and is told. */
function whyNotOpened() {
  const blocked = new Error("The server answers, but a live line to it cannot be opened. A proxy in between may not pass WebSockets.");
  return models().then(() => blocked, (error) => error);
}
