// The conversation and its controls.
import * as api from "./api.js";
import { byId, element } from "./elements.js";
import { Player, record } from "./sound.js";
import { showTopology } from "./topology.js";

const HINTS = {
  chat: "Ask something",
  speech: "Type something to be spoken",
  transcription: "Record or upload something to transcribe",
};
const player = new Player(showStop);
let models = [];
let history = [];
let attached = {};
let running = null;
let stopRecording = null;
let following = true;
let scrolling = 0;

const model = () => models[byId("model").selectedIndex];
const takes = (kind) => mode() !== "speech" && model()?.msr.fields[kind] === kind;

function mode() {
  const routes = model()?.msr.routes ?? [];
  if (routes.includes("/v1/audio/speech") && !routes.includes("/v1/chat/completions")) return "speech";
  return routes[0] === "/v1/audio/transcriptions" ? "transcription" : "chat";
}

function showControls() {
  byId("prompt").placeholder = byId("log").dataset.hint = HINTS[mode()];
  byId("prompt").disabled = mode() === "transcription";
  byId("record").hidden = !takes("audio");
  byId("record").textContent = stopRecording ? "Finish and send" : "Record";
  byId("record").ariaPressed = Boolean(stopRecording);
  byId("upload").hidden = !takes("audio") && !takes("image");
  byId("file").accept = ["audio", "image"].filter(takes).map((kind) => `${kind}/*`).join();
  byId("speak-label").hidden = mode() !== "chat" || !model()?.msr.terminals.audio;
  byId("send").disabled = Boolean(running) || !model();
  byId("attachments").replaceChildren(...Object.keys(attached).map(attachmentChip));
  showStop();
}

function showStop() {
  byId("stop").disabled = !running && !player.playing;
}

function attachmentChip(kind) {
  const chip = element("button", "", `${attached[kind].name} ×`);
  chip.type = "button";
  chip.title = "Remove";
  chip.onclick = () => {
    delete attached[kind];
    showControls();
  };
  return chip;
}

function notify(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

/** A handler whose failure is shown. */
const action = (work) => async (event) => {
  event?.preventDefault();
  notify("");
  try {
    await work();
  } catch (error) {
    notify(error.message);
  }
  showControls();
};

async function loadModels() {
  try {
    models = (await (await api.call("models")).json()).data;
  } catch (error) {
    if (error.status !== 401) throw error;
    byId("unlock").hidden = false;
    throw new Error(byId("key").value ? "That key is wrong." : "This server needs its API key.");
  }
  byId("unlock").hidden = true;
  byId("model").replaceChildren(...models.map(({ id }) => new Option(id)));
  newChat();
}

function newChat() {
  stop();
  stopRecording?.();
  [history, attached, stopRecording] = [[], {}, null];
  byId("log").replaceChildren();
  if (model()) showTopology(model().msr);
}

function stop() {
  running?.abort();
  player.stop();
}

function addTurn(role, text) {
  const node = element("div", `turn ${role}`, element("p", "words", text));
  byId("log").append(node);
  following = true;
  follow();
  return node;
}

/** Keeps the end in view, unless the reader has scrolled away. Once a frame, since scrolling costs a layout. */
function follow() {
  cancelAnimationFrame(scrolling);
  scrolling = requestAnimationFrame(() => following && (byId("log").scrollTop = byId("log").scrollHeight));
}

async function send() {
  const text = mode() === "transcription" ? "" : byId("prompt").value.trim();
  const files = attached;
  if (running || !(text || files.audio || files.image)) return;
  player.stop();
  player.unlock();
  const { signal } = (running = new AbortController());
  [attached, byId("prompt").value] = [{}, ""];
  showControls();
  const [question, answer] = [addTurn("user", text), addTurn("assistant", "")];
  const heard = element("p", "heard");
  if (files.audio) question.prepend(element("small", "", `♪ ${files.audio.name}`), heard);
  answer.ariaBusy = true;
  try {
    await ask(text, files, { question, heard, answer }, signal);
  } catch (error) {
    answer.append(signal.aborted ? element("small", "", "Stopped") : element("p", "error", error.message));
  }
  answer.ariaBusy = false;
  running = null;
}

async function ask(text, files, nodes, signal) {
  const { id, msr } = model();
  if (mode() === "speech") return show(api.speech(id, text, signal), nodes, signal);
  if (mode() === "transcription") return show(api.transcription(id, files.audio, signal), nodes, signal);
  const parts = await contentParts(text, files, nodes.question);
  // A model reads one picture, so a new one takes the place of the last.
  const earlier = files.image ? history.map(withoutImage).filter(({ content }) => content.length) : history;
  const messages = [...(msr.fields.messages ? earlier : []), { role: "user", content: parts }];
  const spoken = Boolean(msr.terminals.audio) && byId("speak").checked;
  try {
    await show(api.chat(id, messages, spoken, signal), nodes, signal);
  } finally {
    const reply = nodes.answer.querySelector(".words").textContent;
    // A recording is kept as its words, so that it is not uploaded and transcribed on every turn.
    const asWords = (part) => (part.input_audio ? { type: "text", text: nodes.heard.textContent } : part);
    if (reply && nodes.answer.isConnected) {
      history = [...earlier, { role: "user", content: parts.map(asWords) }, { role: "assistant", content: reply }];
    }
  }
}

function withoutImage({ role, content }) {
  return { role, content: role === "user" ? content.filter((part) => !part.image_url) : content };
}

async function contentParts(text, { image, audio }, question) {
  const parts = [];
  if (image) {
    const url = await api.dataUrl(image);
    question.prepend(Object.assign(element("img", ""), { src: url, alt: image.name }));
    parts.push({ type: "image_url", image_url: { url } });
  }
  if (audio) {
    const data = (await api.dataUrl(audio)).split(";base64,")[1] ?? "";
    parts.push({ type: "input_audio", input_audio: { data } });
  }
  return text ? [...parts, { type: "text", text }] : parts;
}

async function show(updates, { heard, answer }, signal) {
  const [words, topology, sounds] = [answer.querySelector(".words"), model().msr, []];
  const written = words.appendChild(new Text());
  const replay = element("button", "");
  replay.onclick = () => {
    player.stop();
    sounds.forEach((buffer) => player.play(buffer));
  };
  for await (const { text, sound, msr, cut } of updates) {
    signal.throwIfAborted();
    if (text) written.appendData(text);
    if (msr?.transcript_delta) heard.append(msr.transcript_delta);
    if (msr?.route) showTopology(topology, msr);
    if (cut) words.after(element("small", "", "Cut off at the token limit"));
    if (sound) {
      sounds.push(player.decode(sound));
      player.play(sounds.at(-1));
      replay.textContent = `▶ Play again · ${sounds.reduce((sum, { duration }) => sum + duration, 0).toFixed(1)} s`;
      if (!replay.isConnected) answer.append(replay);
    }
    follow();
  }
  if (!words.textContent && mode() !== "speech") answer.replaceChildren(words, element("small", "", "No words"));
}

async function toggleRecording() {
  if (!stopRecording) {
    stop();
    // A second click while the browser asks for permission would leave the microphone open.
    byId("record").disabled = true;
    stopRecording = await record().finally(() => (byId("record").disabled = false));
    return;
  }
  const finish = stopRecording;
  stopRecording = null;
  attached.audio = await finish();
  await send();
}

function attach() {
  const [file] = byId("file").files;
  byId("file").value = "";
  if (!file) return;
  const kind = file.type.startsWith("image/") ? "image" : "audio";
  if (!takes(kind)) throw new Error(`${model().id} takes no ${kind}.`);
  attached[kind] = file;
}

byId("composer").onsubmit = action(send);
byId("unlock").onsubmit = action(loadModels);
byId("model").onchange = byId("clear").onclick = action(newChat);
byId("stop").onclick = action(stop);
byId("record").onclick = action(toggleRecording);
byId("file").onchange = action(attach);
byId("upload").onclick = () => byId("file").click();
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) action(send)(event);
};
byId("log").onscroll = ({ target }) => {
  following = target.scrollHeight - target.scrollTop - target.clientHeight < 80;
};
action(loadModels)();
