// A live talk: the Realtime protocol's events go into the history, and the server's items follow the history.
import { ServerError } from "./api.js";
import * as history from "./history.js";
import { Progress } from "./panel.js";
import * as sound from "./sound.js";

// A reply may end, or an old turn go, while an event about it is on its way.
const OVERTAKEN = /^(response_cancel_not_active|item_(retrieve|truncate|delete)_invalid_item_id)$/;
/** In place of an item's words. No turn has these, so the item is replaced. */
const UNKNOWN = Symbol();
const TRANSCRIPTION = "conversation.item.input_audio_transcription";

export class Talk {
  #model;
  #send;
  #count = 0;
  /**
   * The server's copy of each turn: its `id`, its `words` (null while the server is still at work on them), and
   * whether the server has `spoken` it.
   */
  #items = new Map();
  /** The ids of the server's items for each call that it ran, and the calls whose results have yet to come. */
  #callItems = new Map();
  #calling = [];
  #tape = new Tape();
  /** The turn that the user is speaking, and where it begins on the tape. */
  #speech = null;
  /** The questions whose reply has yet to start, and whether the user has said to stop since the last of them. */
  #unanswered = new Set();
  #declined = false;
  /** The typed message that is being answered: its `question`, the `tag` of its reply, and its promise's ends. */
  #typed = null;
  /** The response that is being written, and the latest one, which may still be playing. */
  #writing = null;
  #latest = null;
  /** The last spoken response that was cut off while it was being written. */
  #silenced = null;
  #progress = null;

  constructor(model, send) {
    [this.#model, this.#send] = [model, send];
  }

  get state() {
    if (this.#speech) return "listening";
    // A pause between two sentences is not worth a change.
    if (sound.isPlaying() || this.#writing?.turn?.seconds) return "speaking";
    return this.#writing || this.#unanswered.size ? "thinking" : "listening";
  }

  /** Makes the server's items say what the history says. */
  follow() {
    if (!this.#model.remembers) return;
    const given = history.given(this.#model, true);
    const wanted = new Map(given.map(({ turn, words }) => [turn, words]));
    const calls = new Set(given.flatMap(({ rounds }) => rounds.flat()));
    for (const [ran, ids] of [...this.#callItems].filter(([ran]) => !calls.has(ran))) {
      this.#callItems.delete(ran);
      ids.forEach((item_id) => this.#send({ type: "conversation.item.delete", item_id }));
    }
    for (const [turn, { id, words }] of this.#items) {
      if (words === null || words === (wanted.get(turn) ?? "")) continue;
      this.#items.delete(turn);
      this.#send({ type: "conversation.item.delete", item_id: id });
    }
    let previous_item_id = "root";
    for (const { turn, words, rounds } of given) {
      for (const ran of rounds.flat()) {
        if (!this.#callItems.has(ran)) this.#createCall(ran, previous_item_id);
        previous_item_id = this.#callItems.get(ran)[1];
      }
      if (words && !this.#items.has(turn)) {
        const id = `page_${++this.#count}`;
        const content = [{ type: turn.role === "user" ? "input_text" : "output_text", text: words }];
        this.#items.set(turn, { id, words });
        this.#send({ type: "conversation.item.create", event_id: id, previous_item_id, item: { id, type: "message", role: turn.role, content } });
      }
      previous_item_id = this.#items.get(turn)?.id ?? previous_item_id;
    }
  }

  #createCall(ran, previous_item_id) {
    const [id, resultId] = [`page_${++this.#count}`, `page_${++this.#count}`];
    const create = (item, after) => this.#send({ type: "conversation.item.create", previous_item_id: after, item: { ...item, call_id: id } });
    this.#callItems.set(ran, [id, resultId]);
    create({ id, type: "function_call", ...ran.call.function }, previous_item_id);
    create({ id: resultId, type: "function_call_output", output: ran.result }, id);
  }

  /** The server tells of all the calls of a round, and then of their results. */
  #toolItem({ id, type, call_id, name, arguments: given, output }) {
    if (id.startsWith("page_")) return;
    if (type === "function_call") this.#calling.push({ ids: [id], call: { id: call_id, type: "function", function: { name, arguments: given } } });
    if (type !== "function_call_output") return;
    const entry = this.#calling.find(({ call }) => call.id === call_id);
    Object.assign(entry, { result: output, ids: [...entry.ids, id] });
    if (this.#calling.some(({ ids }) => ids.length < 2)) return;
    const round = this.#calling.splice(0);
    round.forEach((ran) => this.#callItems.set(ran, ran.ids));
    // A tool's effect stays, also if its reply has just been stopped.
    const turn = this.#writing ? this.#turnOf(this.#writing) : history.add("assistant", this.#model);
    turn.addRound(round);
  }

  #turnOf(reply) {
    return (reply.turn ??= history.add("assistant", this.#model, { busy: true }));
  }

  hear(samples) {
    this.#tape.add(samples, this.#speech?.from);
    this.#send({ type: "input_audio_buffer.append", audio: sound.encode(samples) });
  }

  /** As `ask`: it ends when the reply does or is stopped, and if it fails, the message has left the history. */
  type(message) {
    this.stop();
    const [question, tag] = [history.add("user", this.#model, message), `reply_${++this.#count}`];
    this.follow();
    this.#send({ type: "response.create", event_id: tag, response: { metadata: { tag } } });
    this.#awaitReply(question);
    return new Promise((resolve, reject) => (this.#typed = { question, tag, resolve, reject }));
  }

  /** Stops the reply, also one that has yet to start. The question stays in the history. */
  stop() {
    this.#declined ||= this.#unanswered.size > 0;
    if (this.#writing || this.#unanswered.size) this.#progress?.end("Stopped");
    this.#unanswered.clear();
    // With no id, since a reply may have started of which the page has not heard yet.
    if (this.#model.remembers) this.#send({ type: "response.cancel" });
    this.#cutReply("Interrupted");
  }

  /** A turn that is played again takes the speaker from any other reply, which is then as good as interrupted. */
  makeWayFor(turn) {
    if (this.#latest?.turn?.seconds && this.#latest.turn !== turn) this.stop();
  }

  /** As the line goes. What has been said and has no words yet stays in the history, as a recording. */
  end(failure) {
    if (this.#writing || this.#unanswered.size) this.#progress?.end(failure ? "Failed" : "Stopped");
    if (failure && this.#typed && !this.#writing?.turn) this.#failTyped(failure);
    this.#cutReply(failure ? "Cut off when the line was lost" : "Cut off when hands-free ended");
    if (this.#speech) this.#speech.turn.set({ recording: this.#tape.take(this.#speech.from), busy: false });
    else if (failure && this.#tape.hasUnjudgedSound) history.add("user", this.#model, { recording: this.#tape.takeUnjudged() });
    for (const turn of this.#items.keys()) turn.set({ busy: false });
  }

  /** Throws what the user should be told. The talk can go on after that. */
  receive(event) {
    this.#tape.markJudged();
    const responseId = event.response_id ?? event.response?.id ?? null;
    if (responseId === this.#writing?.id) return this.#receiveReply(event, this.#writing);
    if (responseId === this.#silenced?.id) return receiveSilenced(event, this.#silenced.turn);
    const [turn, item] = this.#find(event.item_id ?? event.item?.id ?? event.error?.event_id);
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        this.#cutReply("Interrupted");
        this.#speech = { turn: history.add("user", this.#model, { busy: true }), from: event.audio_start_ms / 1000 };
        return;
      case "input_audio_buffer.speech_stopped":
        return this.#spoken(event);
      case `${TRANSCRIPTION}.completed`:
      case `${TRANSCRIPTION}.failed`:
        return turn && this.#transcribed(turn, item, event);
      case "response.created":
        return this.#replyStarts(event.response);
      case "response.output_item.added":
        // Of a reply that was stopped before any of it was shown.
        return this.#send({ type: "conversation.item.delete", item_id: event.item.id });
      case "conversation.item.added":
        return this.#toolItem(event.item);
      case "conversation.item.retrieved":
        return turn && this.#truncated(turn, item, (event.item.content[0].transcript ?? "").trim());
      case "conversation.item.deleted":
        return turn && this.#lose(turn);
      case "error":
        return this.#refused(turn, event.error);
    }
  }

  #find(id) {
    return [...this.#items].find(([, item]) => item.id === id) ?? [];
  }

  #awaitReply(question) {
    this.#unanswered.add(question);
    this.#declined = false;
    this.#progress = new Progress(this.#model, { handsFree: true });
  }

  #spoken({ item_id: id, audio_end_ms }) {
    const { turn, from } = this.#speech;
    this.#speech = null;
    this.#items.set(turn, { id, words: null });
    // The server adds it only now, so it comes after whatever was typed in the meantime.
    history.moveToEnd(turn.set({ recording: this.#tape.take(from, audio_end_ms / 1000) }));
    this.#awaitReply(turn);
  }

  #transcribed(turn, item, { transcript = "", error }) {
    this.#progress?.saw("transcript");
    item.words = turn.set({ transcript, busy: false }).words;
    if (!transcript || !this.#model.remembers) this.#unanswered.delete(turn);
    if (error) throw new Error(`What you said could not be transcribed: ${error.message}`);
    // A cough has no words.
    if (transcript) turn.set({ recording: null });
    else history.remove(turn);
  }

  #replyStarts({ id, metadata }) {
    const isWanted = this.#typed ? metadata?.tag === this.#typed.tag : !this.#declined && !metadata?.tag;
    if (!isWanted) return this.#send({ type: "response.cancel", response_id: id });
    this.#unanswered.clear();
    this.#writing = this.#latest = { id };
  }

  #receiveReply({ type, item, delta, response }, reply) {
    switch (type) {
      case "response.output_item.added":
        return this.#items.set(this.#turnOf(reply), { id: item.id, words: null });
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta":
        this.#items.get(reply.turn).spoken ||= type.includes("audio");
        this.#progress?.saw("text");
        return reply.turn.write("text", delta);
      case "response.output_audio.delta":
        this.#items.get(reply.turn).spoken = true;
        this.#progress?.saw("audio");
        return sound.receive(delta, reply.turn);
      case "response.done":
        return this.#replyEnds(reply.turn, response);
    }
  }

  #replyEnds(turn, response) {
    const { status, status_details } = response;
    this.#writing = null;
    this.#progress?.end(status === "failed" ? "Failed" : "Done");
    const remarks = { incomplete: "Cut off at the token limit", failed: "Broke off", cancelled: "Broke off" };
    turn?.set({ busy: false, voiced: wordsOf(response).length, remark: remarks[status] ?? "" });
    if (this.#items.has(turn)) this.#items.get(turn).words = wordsOf(response);
    if (status !== "failed") return this.#settleTyped();
    const error = new ServerError(status_details.error, status_details.error.type === "server_error" ? 500 : 400);
    if (!this.#typed) throw error;
    this.#failTyped(error, turn);
  }

  /** Silences the reply, and keeps only what has really left the speaker. */
  #cutReply(remark) {
    const [turn, unfinished] = [this.#latest?.turn, Boolean(this.#writing)];
    const seconds = turn && sound.secondsHeard(turn);
    sound.stop();
    this.#settleTyped();
    if (unfinished && this.#items.get(turn)?.spoken) this.#silenced = this.#writing;
    this.#writing = this.#latest = null;
    if (!turn || !(unfinished || seconds < turn.seconds - 0.001)) return;
    const item = this.#items.get(turn);
    turn.set({ busy: false, remark });
    if (item?.spoken || turn.seconds) turn.hearOnly(seconds);
    if (item?.spoken) {
      // The server knows where each sentence lies in the sound, so its answer replaces the estimate.
      item.words = null;
      this.#send({ type: "conversation.item.truncate", item_id: item.id, content_index: 0, audio_end_ms: Math.round(1000 * seconds) });
      this.#send({ type: "conversation.item.retrieve", item_id: item.id });
    } else if (item && unfinished) {
      // The server may have written more than was shown.
      item.words = UNKNOWN;
    }
  }

  #truncated(turn, item, words) {
    item.words = words;
    turn.set({ heard: turn.heard && { ...turn.heard, characters: words.length } });
  }

  /** The server has no room for it. */
  #lose(turn) {
    this.#items.delete(turn);
    history.setForgotten(this.#model, [turn], true);
  }

  #refused(turn, refusal) {
    if (OVERTAKEN.test(refusal.code)) return;
    const error = new ServerError(refusal, 400);
    if (this.#typed && (turn === this.#typed.question || refusal.event_id === this.#typed.tag)) return this.#failTyped(error);
    if (turn) this.#lose(turn);
    throw error;
  }

  #settleTyped() {
    this.#unanswered.delete(this.#typed?.question);
    this.#typed?.resolve();
    this.#typed = null;
  }

  #failTyped(error, answer) {
    history.withdraw(this.#typed.question, answer);
    this.#typed.reject(error);
    this.#settleTyped();
  }
}

/** Of a spoken response that ended early, these are the words whose sound was sent. */
function wordsOf({ output }) {
  const { text, transcript } = output[0]?.content[0] ?? {};
  return (text ?? transcript ?? "").trim();
}

/** What was already on its way is kept, so that it is known which words Play again says. */
function receiveSilenced({ type, delta, response }, turn) {
  if (type === "response.output_audio_transcript.delta") turn.write("text", delta);
  if (type === "response.output_audio.delta") sound.receive(delta, turn, { silently: true });
  if (type === "response.done") turn.set({ voiced: wordsOf(response).length });
}

/** The microphone's latest sound, kept until the server has turned it into words. Times are the server's, in seconds. */
class Tape {
  /** The longest that the server may take to say that speech has begun, and what it usually takes at most. */
  static #KEPT = 60;
  static #LAG = 1;
  /** A voice is at least this loud, for at least this long. */
  static #PEAK = 0.1;
  static #SECONDS = 0.25;
  #pieces = [];
  #end = 0;
  #judged = 0;

  add(samples, neededFrom = Infinity) {
    this.#end += sound.secondsOf([samples]);
    this.#pieces.push({ samples, end: this.#end });
    while (this.#pieces[0].end < Math.min(neededFrom, this.#end - Tape.#KEPT)) this.#pieces.shift();
  }

  /** The server is alive, so it would have told of any speech before this. */
  markJudged() {
    this.#judged = this.#end - Tape.#LAG;
  }

  get hasUnjudgedSound() {
    return sound.secondsOf(this.#between(this.#judged).filter((samples) => sound.peakOf(samples) > Tape.#PEAK)) > Tape.#SECONDS;
  }

  takeUnjudged() {
    return this.take(this.#judged);
  }

  /** As a turn's recording. All before its end is let go. */
  take(from, to = Infinity) {
    const file = sound.wavFile(this.#between(from, to), "spoken.wav");
    this.#pieces = this.#pieces.filter(({ end }) => end > to);
    return { file, name: "Spoken" };
  }

  #between(from, to = Infinity) {
    return this.#pieces.filter(({ end }) => end > from && end <= to).map(({ samples }) => samples);
  }
}
