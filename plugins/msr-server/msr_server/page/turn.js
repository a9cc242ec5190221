// One turn on screen: its words, pictures and sound, with buttons to copy, play and save them.
import { button, element, picture } from "./elements.js";
import { copy, save } from "./keep.js";
import * as log from "./log.js";
import { secondsOf, wavFile } from "./pcm.js";
import * as player from "./player.js";

export class Turn {
  /** The pictures that the model is shown with it. */
  pictures = [];
  #sound = [];
  #heard = element("p", "heard");
  #words = element("p", "words");
  #unheard = element("p", "unheard");
  #tools = element("div", "tools");
  #copy = button(() => copy(this.text, this.#copy), "Copy");
  #replay = button(() => this.#playAgain());
  #save = button(() => save(wavFile(this.#sound), "speech.wav"), "Save");

  /** A message has `text`, `pictures` and `recordings`. Its turn is shown with `show`. */
  constructor(role, { text = "", pictures = [], recordings = [] } = {}) {
    Object.assign(this, { role, pictures });
    const names = recordings.map(({ name }) => element("small", "", `♪ ${name}`));
    const photos = pictures.length ? [element("div", "pictures", ...pictures.map(picture))] : [];
    this.node = element("div", `turn ${role}`, ...photos, ...names, this.#heard, this.#words, this.#unheard, this.#tools);
    this.#words.append(text);
    this.#heard.append("");
  }

  /** A recording's words, and then those that were written. */
  get text() {
    return [this.#heard.textContent.trim(), this.#words.textContent].filter(Boolean).join("\n");
  }

  get seconds() {
    return secondsOf(this.#sound);
  }

  set busy(busy) {
    this.node.ariaBusy = busy;
  }

  show() {
    log.addTurn(this);
    return this;
  }

  write(text) {
    const words = this.#words.firstChild;
    words.appendData(words.length ? text : text.trimStart());
    if (this.role === "assistant") this.#offer(this.#copy);
  }

  /** Adds to the words of its recording. */
  hear(text) {
    this.#heard.firstChild.appendData(text);
    this.#offer(this.#copy);
  }

  forgetHeard() {
    this.#heard.firstChild.data = "";
  }

  play(samples) {
    this.#sound.push(samples);
    player.play(samples, this);
    this.#replay.textContent = `▶ Play again · ${this.seconds.toFixed(1)} s`;
    this.#offer(this.#replay, this.#save);
  }

  /** Keeps these first words, and shows the rest as not heard. */
  cut(heard) {
    const kept = heard.trimStart();
    const all = this.#words.textContent + this.#unheard.textContent;
    this.#words.firstChild.data = kept;
    this.#unheard.textContent = all.slice(all.indexOf(kept) + kept.length);
    this.#unheard.title = "Not heard, so the model does not remember it";
  }

  remark(text) {
    this.#tools.before(element("small", "", text));
    log.follow();
  }

  #offer(...buttons) {
    this.#tools.append(...buttons.filter((node) => !node.parentNode));
    log.follow();
  }

  #playAgain() {
    const owner = {};
    player.unlock();
    this.#sound.forEach((samples) => player.play(samples, owner));
  }
}
