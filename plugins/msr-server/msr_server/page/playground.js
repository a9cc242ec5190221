// Connects the controls to what they do, and keeps the page in step with the history and the chosen model.
import { ask, catchUp } from "./ask.js";
import * as draft from "./draft.js";
import { byId, copy, setText } from "./elements.js";
import * as form from "./form.js";
import * as handsFree from "./handsfree.js";
import * as history from "./history.js";
import * as log from "./log.js";
import { chooseView, chosen, isInForm, isToSpeak, listVoices, loadModels } from "./model.js";
import { clearFailure, keyWorks, needsKey, showFailure } from "./notice.js";
import { showModel } from "./panel.js";
import * as sound from "./sound.js";

const HINTS = {
  chat: "Ask something",
  speech: "Type something to be spoken",
  transcription: "Record or upload something to transcribe",
};
/** The work over HTTP that is in progress: its `controller`, and a promise that it is `over`. */
let running = null;
/** While the Record button has the microphone: a function that ends the recording and resolves to its file. */
let endRecording = null;
let microphoneIsOpening = false;

function show() {
  const [model, talk] = [chosen(), handsFree.talk()];
  if (!model) return;
  const asForm = isInForm();
  document.body.classList.toggle("in-form", asForm);
  for (const id of ["form", "outputs"]) byId(id).hidden = !asForm;
  for (const id of ["log", "composer", "copy", "clear"]) byId(id).hidden = asForm;
  byId("views").hidden = !model.chats;
  [byId("as-chat").ariaPressed, byId("as-form").ariaPressed] = [!asForm, asForm];
  // Not `disabled`, which would take the keyboard's place in the page away.
  byId("run").ariaDisabled = Boolean(running);
  byId("stop-run").disabled = !running;
  log.draw(history.given(model, Boolean(talk)), playAgain);
  byId("prompt").placeholder = byId("log").dataset.hint = HINTS[model.mode];
  byId("prompt").disabled = model.mode === "transcription";
  byId("hands-free").hidden = !model.talks;
  byId("hands-free").disabled = Boolean(endRecording) || microphoneIsOpening;
  byId("hands-free").className = talk ? "on" : "";
  setText(byId("hands-free"), talk ? "End hands-free" : "Hands-free");
  byId("record").hidden = !endRecording && (!model.recordings || Boolean(talk));
  byId("record").ariaPressed = Boolean(endRecording);
  setText(byId("record"), endRecording ? "Finish" : "Record");
  byId("upload").hidden = !(model.recordings || model.pictures) || Boolean(talk);
  byId("file").accept = [model.recordings && "audio/*", model.pictures && "image/*,.heic,.heif"].filter(Boolean).join();
  byId("file").multiple = model.pictures > 1;
  byId("speak-label").hidden = model.mode !== "chat" || !model.speaks;
  byId("voice-label").hidden = asForm || !isToSpeak(model) || model.voices.length < 2;
  byId("send").disabled = Boolean(running);
  byId("stop").disabled = !running && !endRecording && !sound.isPlaying() && (talk?.state ?? "listening") === "listening";
  setText(byId("stop"), endRecording ? "Cancel" : "Stop");
  handsFree.show();
}

/** A handler whose failure is shown, with an offer to do `retry`. */
function action(work, retry) {
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    try {
      await work(event);
    } catch (error) {
      showFailure(error, retry && action(retry, retry));
    }
    show();
  };
}

/** Runs work over HTTP, which Stop ends by way of the signal that it is given. */
async function stoppable(work) {
  const controller = new AbortController();
  const done = work(controller.signal).finally(() => (running = null));
  running = { controller, over: done.catch(() => {}) };
  show();
  await done.catch((error) => {
    if (!controller.signal.aborted) throw error;
  });
}

async function start() {
  const kept = await loadModels();
  keyWorks();
  if (kept) form.draw(chosen(), action);
  else await chooseModel();
  show();
  if (isInForm()) form.focus();
  else byId("prompt").focus();
}

/** The chat, the draft and an answer that is on its way all stay. */
function chooseModel() {
  clearFailure();
  handsFree.end();
  listVoices();
  showModel(chosen());
  form.draw(chosen(), action);
  return closeHiddenMicrophones();
}

function changeView(asForm) {
  chooseView(asForm);
  clearFailure();
  handsFree.end();
  return closeHiddenMicrophones();
}

/** No microphone stays open behind a button that is out of sight. What it has heard is kept. */
async function closeHiddenMicrophones() {
  if (endRecording && isInForm()) draft.attachRecording(await finishRecording());
  await form.finishRecordings();
}

async function run() {
  if (needsKey()) await start();
  if (running || !isInForm()) return;
  clearFailure();
  await stoppable((signal) => form.run(chosen(), signal));
}

function newChat() {
  clearFailure();
  handsFree.end();
  stop();
  history.clear();
  if (chosen()) showModel(chosen());
}

function stop() {
  running?.controller.abort();
  handsFree.talk()?.stop();
  sound.stop();
}

function stopOrCancel() {
  if (endRecording) finishRecording();
  else stop();
  show();
}

async function send() {
  if (!chosen() || needsKey()) await start();
  if (endRecording) draft.attachRecording(await finishRecording());
  const [model, talk] = [chosen(), handsFree.talk()];
  if (talk && !model.remembers) throw new Error("End hands-free to send a message to this model.");
  if (talk && draft.hasAttachments()) throw new Error("End hands-free to send a file, or remove it.");
  const message = !running && draft.take(model);
  if (!message) return;
  clearFailure();
  sound.unlock();
  try {
    if (talk) return await talk.type(message);
    sound.stop();
    await stoppable((signal) => ask(model, message, signal));
  } catch (error) {
    draft.putBack(message);
    // A talk that has ended tells of that itself.
    if (!talk || talk === handsFree.talk()) throw error;
  }
}

async function toggleHandsFree() {
  if (handsFree.talk()) return handsFree.end();
  if (needsKey()) await start();
  clearFailure();
  stop();
  sound.unlock();
  await running?.over;
  const model = chosen();
  if (handsFree.talk() || !model.talks) return;
  showModel(model);
  await handsFree.run(model, show);
  if (!running) await stoppable((signal) => catchUp(model, signal));
}

async function startRecording() {
  // A second click while the browser asks for permission would leave the microphone open.
  if (microphoneIsOpening) return;
  clearFailure();
  stop();
  microphoneIsOpening = true;
  show();
  endRecording = await sound.record().finally(() => (microphoneIsOpening = false));
}

function finishRecording() {
  const file = endRecording();
  endRecording = null;
  return file;
}

function playAgain(turn) {
  handsFree.talk()?.makeWayFor(turn);
  sound.playAgain(turn);
}

/** Words that were struck out count again once they have been played. */
function noteHeard() {
  for (const turn of history.all()) {
    if (turn.heard && sound.secondsHeard(turn) > turn.heard.seconds + 0.1) turn.hearOnly(sound.secondsHeard(turn));
  }
  show();
}

/** `files` is a live list, which the browser empties once the event is over. */
async function attach([...files], target) {
  if (!files.length) return;
  if (!chosen()) await start();
  clearFailure();
  if (isInForm()) form.attach(files, target);
  else await draft.attach(files, chosen());
}

function copyChat() {
  const lines = history.all().filter(({ words }) => words).map(({ role, by, words }) => `${role === "user" ? "You" : by}: ${words}`);
  copy(lines.join("\n\n"), byId("copy"));
}

byId("composer").onsubmit = action(send, send);
byId("form").onsubmit = action(run, run);
byId("form").onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  action(run, run)();
};
byId("stop-run").onclick = () => {
  stop();
  byId("run").focus();
};
byId("as-chat").onclick = action(() => changeView(false));
byId("as-form").onclick = action(() => changeView(true));
byId("unlock").onsubmit = action(start, start);
byId("model").onchange = action(chooseModel);
byId("clear").onclick = action(newChat);
byId("copy").onclick = copyChat;
byId("stop").onclick = stopOrCancel;
byId("speak").onchange = byId("voice").onchange = action(handsFree.configure);
byId("hands-free").onclick = action(toggleHandsFree, toggleHandsFree);
byId("mute").onclick = action(handsFree.toggleMute);
byId("record").onclick = () => (endRecording ? action(send, send) : action(startRecording, startRecording))();
byId("upload").onclick = () => byId("file").click();
byId("file").onchange = action(({ target }) => {
  const attached = attach(target.files);
  target.value = "";
  return attached;
});
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  action(send, send)();
};
document.addEventListener("keydown", ({ key }) => key === "Escape" && stopOrCancel());
document.addEventListener("paste", action(({ clipboardData, target }) => attach(clipboardData.files, target)));
// Left alone, the browser would open a dropped file in place of the page.
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
document.addEventListener("drop", action(({ dataTransfer, target }) => attach(dataTransfer.files, target)));
// The chat and the forms are kept nowhere else.
addEventListener("beforeunload", (event) => (history.all().length || !draft.isEmpty() || !form.isEmpty()) && event.preventDefault());
history.events.addEventListener("change", show);
sound.events.addEventListener("change", noteHeard);
action(start, start)();
