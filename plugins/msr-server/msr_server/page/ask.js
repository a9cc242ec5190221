// One message and its answer, over HTTP.
import * as api from "./api.js";
import { dataUrl } from "./draft.js";
import * as history from "./history.js";
import { isToSpeak, voiceOf } from "./model.js";
import { Progress } from "./panel.js";
import * as sound from "./sound.js";

// Shares of the model's context: what an answer should have room for, and what the chat is cut to when it has not.
const [ROOM, CUT_TO] = [0.25, 0.5];
// Where the context is not known, an answer that is cut off this early has met its end: no topology asks for so few.
const FEW_TOKENS = 32;
const CUTS = { length: "Cut off at the token limit", loop: "Cut off, because it kept repeating itself" };
/** The part of a turn that each terminal of text fills. */
const PARTS = { text: "text", reasoning: "thought", transcript: "transcript" };
const ASK = { chat, speech, transcription };

/** A message that is stopped stays in the history. If this throws, the model knows what it knew before. */
export async function ask(model, message, signal) {
  const question = history.add("user", model, { ...message, asking: true });
  // A transcript is the user's own words, as it is in a chat.
  const answer = model.mode === "transcription" ? question : history.add("assistant", model);
  const exchange = { model, question, answer: answer.set({ busy: true }), progress: new Progress(model), signal };
  try {
    await ASK[model.mode](exchange);
    if (model.transcribes) question.set({ transcribed: true });
    if (!answer.words && !answer.seconds && !answer.remark) answer.set({ remark: "No words" });
  } catch (error) {
    exchange.progress.end(signal.aborted ? "Stopped" : "Failed");
    if (signal.aborted) return answer.set({ remark: "Stopped" });
    history.withdraw(question, answer);
    throw error;
  } finally {
    question.set({ asking: false });
    answer.set({ busy: false });
  }
}

function speech(exchange) {
  const { model, question, signal } = exchange;
  return receive(api.speech(model, question.text, voiceOf(model), signal), exchange);
}

async function transcription(exchange) {
  const { model, question, signal } = exchange;
  // If the user stops it, a later chat must not start it again.
  question.set({ transcribed: true });
  await receive(api.transcription(model, question.recording.file, signal), exchange).catch((error) => {
    throw error.param === "file" ? blame(error, question.recording) : error;
  });
}

async function chat(exchange) {
  const { model, question, answer, signal } = exchange;
  await catchUp(model, signal);
  const forgotten = [];
  const makeRoom = () => forgotten.length < forgotten.push(...history.forgetOldest(model, 1 / 3));
  for (;;) {
    const [messages, files] = await messagesFor(model);
    try {
      const { cut, ...ending } = await receive(api.chat(model, messages, isToSpeak(model), voiceOf(model), signal), exchange);
      // The tokens of several rounds are summed, and so say nothing of the chat's size.
      const usage = answer.rounds.length ? null : ending.usage;
      if (!(cut === "length" && hadNoRoom(model, usage) && makeRoom())) {
        answer.set({ remark: CUTS[cut] ?? "" });
        return keepRoom(model, usage);
      }
      sound.stop();
    } catch (error) {
      if (signal.aborted) throw error;
      const [, message, part] = error.param?.match(/^messages\[(\d+)]\.content\[(\d+)]/) ?? [];
      const file = files.get(messages[message]?.content[part]);
      const tooLong = error.code === "context_length_exceeded" || error.status === 413;
      if (file?.url && !question.pictures.includes(file)) {
        // Its own message was stopped before the server could refuse it.
        file.refused = `“${file.name}” could not be used, so the model does not see it.`;
      } else if (!tooLong || !makeRoom()) {
        // A message that can never fit costs the chat nothing.
        history.setForgotten(model, forgotten, false);
        throw file ? blame(error, file) : error;
      }
    }
    // Tools that have run stay in the history, so that they are not run again. They follow the question's words.
    question.set(answer.rounds.length ? { asking: false } : { transcript: "" });
    answer.set({ text: "", thought: "", sound: [], seconds: 0 });
    exchange.progress.restart();
  }
}

/** Whether an answer was cut off early by the end of the context, rather than by a limit on its own length. */
function hadNoRoom({ limits: { context_tokens: context } }, usage) {
  if (!usage) return false;
  if (!context) return usage.completion_tokens < FEW_TOKENS;
  return usage.prompt_tokens > (1 - ROOM) * context && usage.total_tokens >= context - 1;
}

/** Ahead of time, so that the next answer seldom has to begin again. */
function keepRoom(model, usage) {
  const context = model.limits.context_tokens;
  if (context && usage?.total_tokens > (1 - ROOM) * context) history.forgetOldest(model, 1 - (CUT_TO * context) / usage.total_tokens);
}

/** The history as messages, and the file behind each of their parts that has one. */
async function messagesFor(model) {
  const [messages, files] = [[], new Map()];
  for (const { turn, words, rounds, pictures, recording } of history.given(model)) {
    for (const round of rounds) {
      messages.push({ role: "assistant", content: [], tool_calls: round.map(({ call }) => call) });
      messages.push(...round.map(({ call, result }) => ({ role: "tool", tool_call_id: call.id, content: result })));
    }
    const content = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    if (recording) content.push({ type: "input_audio", input_audio: { data: (await dataUrl(recording.file)).split(";base64,")[1] ?? "" } });
    content.forEach((part, index) => files.set(part, pictures[index] ?? recording));
    if (words) content.push({ type: "text", text: words });
    // A question may have had no reply, and a remote model's template may insist that the roles alternate.
    if (messages.at(-1)?.role === turn.role) messages.at(-1).content.push(...content);
    else if (content.length) messages.push({ role: turn.role, content });
  }
  return [messages, files];
}

/** The server names a place in the request. The user knows the file by its name. */
const blame = (error, { name }) => Object.assign(error, { file: name, message: error.message.replace(`'${error.param}': `, "") });

/** Resolves to how the answer ended: its `cut` and `usage`. */
async function receive(updates, { question, answer, progress }) {
  const ending = {};
  for await (const update of updates) {
    for (const [terminal, part] of Object.entries(PARTS).filter(([terminal]) => update[terminal])) {
      (terminal === "transcript" ? question : answer).write(part, update[terminal]);
      progress.saw(terminal);
    }
    if (update.steps) answer.addRound(callsIn(update.steps));
    if (update.audio) {
      sound.receive(update.audio, answer);
      progress.saw("audio");
    }
    if (update.msr?.route) progress.report(update.msr);
    ending.cut ||= update.cut;
    ending.usage ??= update.usage;
  }
  return ending;
}

function callsIn(steps) {
  const resultOf = ({ id }) => steps.find(({ tool_call_id }) => tool_call_id === id).content;
  return steps.flatMap(({ tool_calls }) => tool_calls ?? []).map((call) => ({ call, result: resultOf(call) }));
}

/** Gets the words of the recordings whose own request or talk ended before they came. */
export async function catchUp(model, signal) {
  if (!model.transcribes) return;
  for (const { turn, lacks } of history.given(model)) {
    if (!turn.recording || turn.transcribed || turn.asking || lacks.turn) continue;
    turn.set({ busy: true });
    try {
      let transcript = "";
      for await (const update of api.transcription(model, turn.recording.file, signal)) transcript += update.transcript ?? "";
      turn.set({ transcript: transcript.trim(), transcribed: true });
    } catch (error) {
      // One recording that cannot be read must not stand in the way of every later message.
      if (signal.aborted || ![400, 413, 500].includes(error.status)) throw error;
      turn.set({ transcribed: true, remark: `It could not be transcribed: ${error.message}` });
    } finally {
      turn.set({ busy: false });
    }
  }
}
