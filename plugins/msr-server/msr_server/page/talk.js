// A live talk: the Realtime protocol's events as turns on screen and sound, and interruption.
import { ServerError } from "./api.js";
import * as history from "./history.js";
import { decode } from "./pcm.js";
import * as player from "./player.js";
import { showTimings } from "./topology.js";
import { Turn } from "./turn.js";

// A reply may end, or an old turn go, while an event about it is on its way.
const OVERTAKEN = ["no_reply", "unknown_id"];

export class Talk {
  #send;
  #replies;
  /** By item id. */
  #turns = new Map();
  #userSpeaks = false;
  #untranscribed = new Set();
  #awaitsReply = false;
  /** The response that is being written, and the latest one, which may still be playing. */
  #writing = null;
  #latest = null;
  #timings = null;

  /** `replies` is false for a model that only transcribes. */
  constructor(send, replies) {
    [this.#send, this.#replies] = [send, replies];
  }

  get state() {
    if (this.#userSpeaks) return "listening";
    // A pause between two sentences is not worth a change.
    if (player.isPlaying() || this.#writing?.turn?.seconds) return "speaking";
    return this.#writing || this.#awaitsReply || this.#untranscribed.size ? "thinking" : "listening";
  }

  /** Tells the server of a turn that was typed, or is from before the talk. */
  add(turn) {
    const id = `page_${this.#turns.size}_${Date.now()}`;
    const content = [{ type: turn.role === "user" ? "input_text" : "output_text", text: turn.text }];
    this.#turns.set(id, turn);
    this.#send({ type: "conversation.item.create", item: { id, type: "message", role: turn.role, content } });
  }

  type(text) {
    this.stop();
    const turn = new Turn("user", { text }).show();
    history.remember(turn);
    this.add(turn);
    this.#send({ type: "response.create" });
    this.#timings = { since: performance.now(), rows: {} };
  }

  stop() {
    if (this.#writing) this.#send({ type: "response.cancel", response_id: this.#writing.id });
    this.#cutReply();
  }

  /** Once the line has gone. */
  end() {
    for (const turn of this.#turns.values()) {
      turn.busy = false;
      if (!turn.text && !turn.seconds) discard(turn);
    }
  }

  /** Throws what the user should be told. The talk can go on after that. */
  receive(event) {
    const turn = this.#turns.get(event.item_id ?? event.item?.id);
    const reply = this.#writing?.id === (event.response_id ?? event.response?.id) ? this.#writing : null;
    if (reply) return this.#receiveReply(event, reply);
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        this.#userSpeaks = true;
        this.#cutReply();
        return this.#begin("user", event.item_id);
      case "input_audio_buffer.speech_stopped":
        this.#userSpeaks = false;
        this.#timings = { since: performance.now(), rows: {} };
        return this.#untranscribed.add(event.item_id);
      case "conversation.item.input_audio_transcription.completed":
      case "conversation.item.input_audio_transcription.failed":
        this.#untranscribed.delete(event.item_id);
        return this.#transcribed(turn, event);
      case "response.created":
        this.#awaitsReply = false;
        return (this.#writing = this.#latest = { id: event.response.id });
      case "conversation.item.retrieved":
        return turn?.cut(event.item.content[0].transcript ?? "");
      case "conversation.item.deleted":
        return this.#deleted(turn, event.item_id);
      case "error":
        if (!OVERTAKEN.includes(event.error.code)) throw new ServerError(event.error, 400);
    }
  }

  #receiveReply({ type, item, delta, response }, reply) {
    switch (type) {
      case "response.output_item.added":
        return Object.assign(reply, { itemId: item.id, turn: this.#begin("assistant", item.id) });
      case "response.output_audio_transcript.delta":
        reply.spoken = true;
      // falls through
      case "response.output_text.delta":
        this.#time("First text");
        return reply.turn.write(delta);
      case "response.output_audio.delta":
        reply.spoken = true;
        this.#time("First audio");
        return reply.turn.play(decode(delta));
      case "response.done":
        this.#writing = null;
        this.#time("Done");
        if (reply.turn) reply.turn.busy = false;
        if (response.status === "incomplete") reply.turn?.remark("Cut off at the token limit");
        if (response.status === "failed") throw new ServerError(response.status_details.error, 500);
    }
  }

  /** Silences the reply, and has the server keep only what has really left the speaker. */
  #cutReply() {
    const { turn, itemId: item_id, spoken } = this.#latest ?? {};
    const [heard, unfinished] = [turn && player.secondsHeard(turn), Boolean(this.#writing)];
    player.stop();
    // What is still on its way for this reply is then passed over.
    this.#writing = this.#latest = null;
    if (!turn || !(unfinished || heard < turn.seconds - 0.001)) return;
    turn.busy = false;
    turn.remark("Interrupted");
    if (!spoken) return;
    this.#send({ type: "conversation.item.truncate", item_id, content_index: 0, audio_end_ms: Math.round(1000 * heard) });
    this.#send({ type: "conversation.item.retrieve", item_id });
  }

  #begin(role, id) {
    const turn = new Turn(role).show();
    turn.busy = true;
    this.#turns.set(id, turn);
    history.remember(turn);
    return turn;
  }

  #transcribed(turn, { transcript, error }) {
    this.#time("First transcript");
    if (turn) turn.busy = false;
    this.#awaitsReply ||= this.#replies && Boolean(transcript) && !this.#writing;
    // A cough has no words.
    if (transcript) turn?.hear(transcript);
    else if (turn) discard(turn);
    if (error) throw new Error(`What you said could not be transcribed: ${error.message}`);
  }

  #deleted(turn, id) {
    this.#turns.delete(id);
    if (!turn) return;
    // The latest turn goes only if it does not fit by itself, and its failed reply says so.
    if (turn === history.remembered().at(-1)) history.remove(turn);
    else history.forget([turn]);
  }

  #time(name) {
    if (!this.#timings || name in this.#timings.rows) return;
    this.#timings.rows[name] = (performance.now() - this.#timings.since) / 1000;
    showTimings(Object.entries(this.#timings.rows), "from the end of your turn");
  }
}

function discard(turn) {
  history.remove(turn);
  turn.node.remove();
}
