// Connects the controls to what they do, and shows those that apply.
import { ask } from "./ask.js";
import * as draft from "./draft.js";
import { byId } from "./elements.js";
import * as handsFree from "./handsfree.js";
import * as history from "./history.js";
import { copy } from "./keep.js";
import * as log from "./log.js";
import { record } from "./microphone.js";
import { canSpeak, hasField, listVoices, loadModels, mode, model, speaks, takes, voices } from "./model.js";
import { clearFailure, showFailure } from "./notice.js";
import * as player from "./player.js";
import { showTopology } from "./topology.js";

const HINTS = {
  chat: "Ask something",
  speech: "Type something to be spoken",
  transcription: "Record or upload something to transcribe",
};
let running = null;
let answered = null;
let stopRecording = null;

function showControls() {
  byId("prompt").placeholder = byId("log").dataset.hint = HINTS[mode()];
  byId("prompt").disabled = mode() === "transcription";
  byId("record").hidden = !takes("audio") || handsFree.isOn();
  byId("record").textContent = stopRecording ? "Finish and send" : "Record";
  byId("record").ariaPressed = Boolean(stopRecording);
  byId("upload").hidden = (!takes("audio") && !takes("image")) || handsFree.isOn();
  byId("file").accept = ["audio", "image"].filter(takes).map((kind) => `${kind}/*`).join();
  byId("file").multiple = hasField("images");
  byId("speak-label").hidden = mode() !== "chat" || !canSpeak();
  byId("voice-label").hidden = !speaks() || voices().length < 2;
  byId("send").disabled = Boolean(running) || !model();
  byId("stop").disabled = !running && !player.isPlaying() && (handsFree.talk()?.state ?? "listening") === "listening";
  byId("hands-free").disabled = Boolean(stopRecording) || byId("record").disabled;
  handsFree.show();
}

/** A handler whose failure is shown, with an offer to do `retry`. */
function action(work, retry) {
  return async (event) => {
    event?.preventDefault();
    clearFailure();
    try {
      await work(event);
    } catch (error) {
      showFailure(error, retry && action(retry, retry));
    }
    showControls();
  };
}

async function start() {
  if (!(await loadModels())) chooseModel();
  byId("prompt").focus();
}

function chooseModel() {
  listVoices();
  newChat();
}

function newChat() {
  handsFree.end();
  stop();
  stopRecording?.();
  stopRecording = null;
  history.clear();
  draft.dropAttachments();
  log.clear();
  if (model()) showTopology(model().msr);
}

function stop() {
  running?.abort();
  handsFree.talk()?.stop();
  player.stop();
}

async function send() {
  if (handsFree.isOn() && draft.hasAttachments()) throw new Error("End hands-free to send a file, or remove it.");
  const message = !running && model() && draft.take();
  if (!message) return;
  if (handsFree.isOn()) return handsFree.talk().type(message.text);
  player.stop();
  player.unlock();
  running = new AbortController();
  showControls();
  try {
    const asking = ask(message, running.signal);
    answered = asking.catch(() => {});
    await asking;
    byId("unlock").hidden = true;
  } catch (error) {
    draft.putBack(message);
    throw error;
  } finally {
    running = null;
  }
}

async function talkHandsFree() {
  if (handsFree.isOn()) return handsFree.end();
  stop();
  player.unlock();
  // The answer that was stopped joins the history first.
  await answered;
  showTopology(model().msr);
  await handsFree.run(showControls);
}

async function startRecording() {
  stop();
  // A second click while the browser asks for permission would leave the microphone open.
  byId("record").disabled = true;
  showControls();
  stopRecording = await record().finally(() => (byId("record").disabled = false));
  byId("record").focus();
}

async function finishRecording() {
  const finish = stopRecording;
  stopRecording = null;
  await draft.attach(await finish());
  await send();
}

function attachChosen() {
  const files = [...byId("file").files];
  byId("file").value = "";
  return draft.attachAll(files);
}

function copyChat() {
  const lines = log.shownTurns().filter(({ text }) => text).map(({ role, text }) => `${role === "user" ? "You" : model().id}: ${text}`);
  copy(lines.join("\n\n"), byId("copy"));
}

byId("composer").onsubmit = action(send, send);
byId("unlock").onsubmit = action(start, start);
byId("model").onchange = action(chooseModel);
byId("clear").onclick = action(newChat);
byId("copy").onclick = copyChat;
byId("stop").onclick = stop;
byId("speak").onchange = byId("voice").onchange = action(handsFree.configure);
byId("hands-free").onclick = action(talkHandsFree, talkHandsFree);
byId("mute").onclick = action(handsFree.toggleMute);
byId("record").onclick = (event) => (stopRecording ? action(finishRecording, send) : action(startRecording, startRecording))(event);
byId("file").onchange = action(attachChosen);
byId("upload").onclick = () => byId("file").click();
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) action(send, send)(event);
};
document.addEventListener("keydown", ({ key }) => key === "Escape" && stop());
player.events.addEventListener("change", showControls);
action(start, start)();
