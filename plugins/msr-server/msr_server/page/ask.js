// One message and its answer, over HTTP.
import * as api from "./api.js";
import * as history from "./history.js";
import * as log from "./log.js";
import { hasField, mode, model, speaks, voice } from "./model.js";
import { decode } from "./pcm.js";
import { showTopology } from "./topology.js";
import { Turn } from "./turn.js";

/** The turns of an answer that broke off. They stay in view until the next message. */
let broken = [];

/** If it throws, the chat is as it was before. */
export async function ask(message, signal) {
  broken.splice(0).forEach(({ node }) => node.remove());
  const turns = { question: new Turn("user", message).show(), answer: new Turn("assistant").show() };
  const { question, answer } = turns;
  answer.busy = true;
  try {
    await ASK[mode()](message, turns, signal);
    if (!answer.text && mode() !== "speech") answer.remark("No words");
  } catch (error) {
    if (signal.aborted) return answer.remark("Stopped");
    answer.remark("Broke off");
    if (answer.text || answer.seconds) broken = [question, answer];
    else [question, answer].forEach(({ node }) => node.remove());
    throw error;
  } finally {
    answer.busy = false;
  }
}

const ASK = {
  chat,
  speech: ({ text }, turns, signal) => show(api.speech(model().id, text, voice(), signal), turns),
  transcription: ({ recordings: [{ file, name }] }, turns, signal) =>
    show(api.transcription(model().id, file, signal), turns).catch((error) => {
      throw error.param === "file" ? blame(error, name) : error;
    }),
};

async function chat(message, turns, signal) {
  const { text, pictures, recordings } = message;
  const parts = [...pictures.map(history.picturePart), ...recordings.map(recordingPart), ...history.textParts(text)];
  const all = hasField("messages") ? history.remembered() : [];
  const replaces = pictures.length > 0 && !hasField("images");
  let earlier = all;
  for (;;) {
    const messages = history.messages(earlier, parts, !replaces);
    try {
      await show(api.chat(model().id, messages, speaks(), voice(), signal), turns);
      break;
    } catch (error) {
      if (signal.aborted) {
        if (turns.answer.text && turns.answer.node.isConnected) keep(turns, all, earlier, replaces);
        throw error;
      }
      const tooLong = error.code === "context_length_exceeded" || error.status === 413;
      if (!tooLong || !earlier.length || turns.answer.text) throw withFile(error, messages, parts, message);
      earlier = history.shortened(earlier);
      turns.question.forgetHeard();
    }
  }
  if (turns.answer.text) keep(turns, all, earlier, replaces);
}

/** Turns are dropped for good only now, so that a message that can never fit costs the chat nothing. */
function keep({ question, answer }, all, earlier, replaces) {
  history.forget(all.filter((turn) => !earlier.includes(turn)));
  if (replaces && earlier.some(({ pictures }) => pictures.length)) {
    earlier.forEach((turn) => (turn.pictures = []));
    log.note("This model takes one picture, so it no longer sees the earlier one.");
  }
  history.remember(question, answer);
}

const recordingPart = ({ url }) => ({ type: "input_audio", input_audio: { data: url.split(";base64,")[1] ?? "" } });

/** The server names a place in the request. The user knows the file by its name. */
function withFile(error, messages, parts, { pictures, recordings }) {
  const [, turn, place] = error.param?.match(/^messages\[(\d+)]\.content\[(\d+)]/) ?? [];
  const file = [...pictures, ...recordings][parts.indexOf(messages[turn]?.content[place])];
  return file ? blame(error, file.name) : error;
}

function blame(error, file) {
  return Object.assign(error, { file, message: error.message.replace(`'${error.param}': `, "") });
}

async function show(updates, { question, answer }) {
  const topology = model().msr;
  for await (const { text, sound, msr, cut } of updates) {
    if (text) answer.write(text);
    if (sound) answer.play(decode(sound));
    if (msr?.transcript_delta) question.hear(msr.transcript_delta);
    if (msr?.route) showTopology(topology, msr);
    if (cut) answer.remark("Cut off at the token limit");
  }
}
