// The server's HTTP routes, each as a stream of { text, sound, msr } updates.
import { byId } from "./elements.js";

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
      whole ||= Boolean(event.msr?.timings);
      signal.throwIfAborted();
      yield event;
    }
  }
  if (!whole) throw new Error("The connection to the server broke before the answer was complete.");
}

export async function models() {
  return (await (await call("models")).json()).data;
}

export async function* chat(model, messages, spoken, voice, signal) {
  const sound = spoken ? { modalities: ["text", "audio"], audio: { format: "pcm16", voice } } : {};
  const body = JSON.stringify({ model, messages, ...sound, stream: true, msr_details: true });
  for await (const { choices, msr } of events("chat/completions", body, signal)) {
    const { delta, finish_reason } = choices[0];
    const text = delta.content ?? delta.audio?.transcript;
    yield { text, sound: delta.audio?.data, msr, cut: finish_reason === "length" };
  }
}

export async function* speech(model, input, voice, signal) {
  const body = JSON.stringify({ model, input, voice, response_format: "pcm", stream_format: "sse", msr_details: true });
  for await (const { audio, msr } of events("audio/speech", body, signal)) yield { sound: audio, msr };
}

export async function* transcription(model, file, signal) {
  const form = new FormData();
  Object.entries({ model, file, stream: true, msr_details: true }).forEach((field) => form.append(...field));
  for await (const { delta, msr } of events("audio/transcriptions", form, signal)) yield { text: delta, msr };
}
