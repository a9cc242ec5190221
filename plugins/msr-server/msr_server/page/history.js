// The one history. The screen, every request and the live line are all drawn from `given`.

// For a reply of which it is not known how far its sound has got.
const CHARACTERS_PER_SECOND = 15;
// What a picture and a message's wrapping count for beside the characters, when room is made.
const [PICTURE_SIZE, TURN_SIZE] = [1000, 20];

let turns = [];
let announced = false;

/** Fires "change" once for all the changes that are made together. */
export const events = new EventTarget();

function changed() {
  if (announced) return;
  announced = true;
  queueMicrotask(() => {
    announced = false;
    events.dispatchEvent(new Event("change"));
  });
}

/** What one side said. Change it only through its methods, which announce the change. */
class Turn {
  /** What was typed, or what the model wrote. */
  text = "";
  pictures = [];
  recording = null;
  /** The recording's words, and whether there are no more to come. */
  transcript = "";
  transcribed = false;
  thought = "";
  /** The tools that the server ran for a reply, by round: each with its `call`, in OpenAI's form, and its `result`. */
  rounds = [];
  /** A reply's speech, in pieces, and how many of its characters that says, once that is known. */
  sound = [];
  seconds = 0;
  voiced = null;
  /** For a spoken reply that was cut off: the seconds and the characters that were heard. */
  heard = null;
  remark = "";
  busy = false;
  /** It is the question of the request in progress. */
  asking = false;
  /** Its request failed, and its message is back in the box. */
  withdrawn = false;
  /** The models that have no room for it. */
  tooOldFor = new Set();

  /** What a model is told of it, apart from pictures. */
  get words() {
    return [this.transcript.trim(), this.text.slice(0, this.heard?.characters).trimEnd()].filter(Boolean).join("\n");
  }

  set(values) {
    changed();
    return Object.assign(this, values);
  }

  /** Adds to `text`, `transcript` or `thought`. */
  write(part, more) {
    this.set({ [part]: this[part] ? this[part] + more : more.trimStart() });
  }

  addRound(calls) {
    this.set({ rounds: [...this.rounds, calls] });
  }

  addSound(samples, seconds) {
    this.sound.push(samples);
    this.set({ seconds: this.seconds + seconds });
  }

  /** Keeps the words in these first seconds of its speech, by estimate. What was heard once stays heard. */
  hearOnly(seconds) {
    const voiced = this.voiced ?? Math.min(this.text.length, this.seconds * CHARACTERS_PER_SECOND);
    const share = seconds && (seconds > this.seconds - 0.05 ? 1 : seconds / this.seconds);
    const word = new Intl.Segmenter([], { granularity: "word" }).segment(this.text).containing(voiced * share);
    this.set({ heard: { seconds, characters: Math.max(word?.index ?? this.text.length, this.heard?.characters ?? 0) } });
  }
}

export const all = () => turns;

/** `by` is the name of the model that it was said to, or that said it. */
export function add(role, model, values) {
  const turn = new Turn().set({ role, by: model.id, ...values });
  turns = [...turns.filter(({ withdrawn }) => !withdrawn), turn];
  return turn;
}

export function remove(...gone) {
  turns = turns.filter((turn) => !gone.includes(turn));
  changed();
}

export function moveToEnd(turn) {
  remove(turn);
  turns.push(turn);
}

export const clear = () => remove(...turns);

/** Takes back a message that failed. What there is of its answer stays in view until the next turn. */
export function withdraw(question, answer) {
  if (!answer || !(answer.words || answer.thought || answer.seconds || answer.rounds.length)) return remove(question, answer);
  question.set({ withdrawn: true });
  answer.set({ withdrawn: true, remark: "Broke off" });
}

/**
 * For each turn, what this model is given of it: `words`, `rounds`, `pictures` and `recording`. Where that is not all that the
 * turn holds, `lacks` gives the reason, for the `turn` as a whole or for its `pictures` or `recording`.
 */
export function given(model, handsFree = false) {
  const question = turns.findLastIndex(({ role }) => role === "user");
  const reasons = turns.map((turn, index) => whyLeftOut(turn, model, index >= question));
  const usable = turns.flatMap((turn, index) => (reasons[index] ? [] : turn.pictures)).filter(({ refused }) => !refused);
  const [room, whyNoRoom] = roomForPictures(model, handsFree);
  const shown = usable.slice(Math.max(0, usable.length - room));
  return turns.map((turn, index) => {
    if (reasons[index]) return { turn, words: "", rounds: [], pictures: [], lacks: { turn: reasons[index] } };
    const pictures = turn.pictures.filter((picture) => shown.includes(picture));
    const missing = turn.pictures.find((picture) => !pictures.includes(picture));
    const lacks = { pictures: missing && (missing.refused ?? whyNoRoom), recording: whyUnheard(turn, model) };
    // Later it goes as its words, so that it is not uploaded and transcribed on every turn.
    const recording = turn.asking ? turn.recording : null;
    return { turn, words: recording ? turn.text : turn.words, rounds: model.topology.fields.tools ? turn.rounds : [], pictures, recording, lacks };
  });
}

function whyLeftOut(turn, model, isLatest) {
  if (turn.withdrawn) return "The faded message failed, so it is back in the box and the model does not remember it.";
  if (turn.tooOldFor.has(model.id)) return "The chat grew too long for the model, so it no longer sees the oldest turns. They are faded.";
  // Nobody expects a voice or a transcriber to remember, so its own results stay easy to read.
  if (model.remembers || (turn.by === model.id && (isLatest || model.mode !== "chat"))) return null;
  return `${model.id} takes each message by itself, so it does not see the faded turns.`;
}

function roomForPictures(model, handsFree) {
  if (handsFree) return [0, "In hands-free mode the model sees the chat's words, but not its pictures."];
  return [model.pictures, model.pictures ? `${model.id} takes one picture, so it sees only the latest.` : `${model.id} takes no pictures.`];
}

function whyUnheard({ recording, transcript, transcribed, asking, busy }, model) {
  if (!recording || asking || busy) return null;
  if (transcribed) return transcript ? null : "The model has no words from this recording.";
  if (model.transcribes) return transcript ? null : "Not transcribed yet, so the model does not have it.";
  return transcript ? "The model has only these words of it." : `${model.id} does not hear this recording with later messages.`;
}

/**
 * Leaves out this model's oldest exchanges, to about that share of the chat but never the latest, and gives their turns.
 * After each cut the model reads all the rest again, so callers make their cuts large.
 */
export function forgetOldest(model, share) {
  const known = given(model).filter(({ lacks }) => !lacks.turn);
  const sizes = known.map(({ words, rounds, pictures }) => TURN_SIZE + words.length + sizeOf(rounds) + PICTURE_SIZE * pictures.length);
  let wanted = share * sizes.reduce((sum, size) => sum + size, 0);
  let count = 0;
  for (const [index, { turn }] of known.entries()) {
    if (turn.role === "user") count = index;
    if (turn.role === "user" && wanted <= 0) break;
    wanted -= sizes[index];
  }
  const oldest = known.slice(0, count).map(({ turn }) => turn);
  setForgotten(model, oldest, true);
  return oldest;
}

const sizeOf = (rounds) => rounds.flat().reduce((sum, { call, result }) => sum + 2 * TURN_SIZE + call.function.arguments.length + result.length, 0);

export function setForgotten(model, some, forgotten) {
  for (const { tooOldFor } of some) tooOldFor[forgotten ? "add" : "delete"](model.id);
  changed();
}
