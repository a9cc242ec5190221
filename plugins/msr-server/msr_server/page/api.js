// The server's routes, each as a stream of { text, sound, msr } updates.
import { byId } from "./elements.js";

export async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const response = await fetch(`v1/${path}`, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* events(path, body, signal) {
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let whole = false;
  for (let read; !(read = await reader.read()).done; ) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((text) => text !== "data: [DONE]")) {
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      whole ||= Boolean(event.msr?.timings);
      yield event;
    }
  }
  if (!whole) throw new Error("The answer was cut off.");
}

export async function* chat(model, messages, spoken, signal) {
  const voice = spoken ? { modalities: ["text", "audio"], audio: { format: "pcm16" } } : {};
  const body = JSON.stringify({ model, messages, ...voice, stream: true, msr_details: true });
  for await (const { choices, msr } of events("chat/completions", body, signal)) {
    const { delta, finish_reason } = choices[0];
    const text = delta.content ?? delta.audio?.transcript;
    yield { text, sound: delta.audio?.data, msr, cut: finish_reason === "length" };
  }
}

export async function* speech(model, input, signal) {
  const body = JSON.stringify({ model, input, response_format: "pcm", stream_format: "sse", msr_details: true });
  for await (const { audio, msr } of events("audio/speech", body, signal)) yield { sound: audio, msr };
}

export async function* transcription(model, file, signal) {
  const form = new FormData();
  Object.entries({ model, file, stream: true, msr_details: true }).forEach((field) => form.append(...field));
  for await (const { delta, msr } of events("audio/transcriptions", form, signal)) yield { text: delta, msr };
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
