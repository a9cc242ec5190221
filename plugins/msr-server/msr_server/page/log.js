// Draws the history: each turn, with whatever the model is not given faded, and the reasons for that.
import { button, byId, copy, element, picture, save, setChildren, setText } from "./elements.js";
import { wavFile } from "./sound.js";

const log = byId("log");
/** For each turn, its node and the function that brings that up to date. */
const views = new WeakMap();
const note = element("p", "note");
let following = true;
let lastTop = 0;
let scrolling = 0;

// Only scrolling back leaves the end. The browser scrolls too, when the lines are wrapped anew.
log.onscroll = () => {
  following = log.scrollHeight - log.scrollTop - log.clientHeight < 80 || (following && log.scrollTop >= lastTop);
  lastTop = log.scrollTop;
};
// The end also moves when the box below grows, and when a picture has loaded.
new ResizeObserver(follow).observe(log);
log.addEventListener("load", follow, true);

/** Keeps the end in view, unless the reader has scrolled away. Once a frame, since scrolling costs a layout. */
function follow() {
  if (!following) return;
  cancelAnimationFrame(scrolling);
  scrolling = requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
}

/** `given` comes from the history. `onPlay` gets the turn that is to be played again. */
export function draw(given, onPlay) {
  for (const entry of given) {
    if (!views.has(entry.turn)) {
      views.set(entry.turn, view(entry.turn, onPlay));
      following = true;
    }
    views.get(entry.turn).update(entry);
  }
  // These turns may be far above, out of sight.
  const reasons = new Set(given.flatMap(({ lacks }) => [lacks.turn, lacks.pictures]).filter(Boolean));
  setText(note, [...reasons].join("\n"));
  setChildren(log, [...given.map(({ turn }) => views.get(turn).node), ...(reasons.size ? [note] : [])]);
  follow();
}

/** Each makes one part of a turn, as a node and a function that is called with what the model is given. */
const PARTS = [pictures, recording, thought, calls, words, remark, tools];

function view(turn, onPlay) {
  const parts = PARTS.map((part) => part(turn, onPlay));
  const node = element("div", `turn ${turn.role}`, ...parts.map(([part]) => part));
  const update = (entry) => {
    node.classList.toggle("forgotten", Boolean(entry.lacks.turn));
    node.ariaBusy = turn.busy;
    parts.forEach(([, updatePart]) => updatePart(entry));
  };
  return { node, update };
}

function pictures(turn) {
  const figures = turn.pictures.map(({ url, name }) => {
    const instead = element("span", "tile", name, element("small", "", "This browser cannot show it"));
    return element("figure", "", picture(url, name, instead), element("figcaption", "", "The model does not see this"));
  });
  const update = (given) =>
    figures.forEach((figure, index) => figure.classList.toggle("unseen", !given.pictures.includes(turn.pictures[index])));
  return [element("div", "pictures", ...figures), update];
}

function recording(turn) {
  const node = element("small", "recording");
  return [node, ({ lacks }) => setText(node, turn.recording ? [`♪ ${turn.recording.name}`, lacks.recording].filter(Boolean).join(" · ") : "")];
}

function thought(turn) {
  const [summary, text] = [element("summary", ""), element("p", "")];
  const node = element("details", "thought", summary, text, element("small", "", "The model is not given its thought again."));
  // It would otherwise be read out at every word.
  node.ariaLive = "off";
  const update = () => {
    node.hidden = !turn.thought;
    setText(summary, `${turn.busy && !turn.text ? "Thinking" : "Thought"} · ${turn.thought.length.toLocaleString()} characters`);
    setText(text, turn.thought);
  };
  return [node, update];
}

function calls(turn) {
  const node = element("div", "calls");
  const line = ({ call: { function: called }, result }) =>
    element("details", "thought", element("summary", "", `${called.name} ${called.arguments}`), element("p", "", result));
  return [node, () => node.append(...turn.rounds.flat().slice(node.children.length).map(line))];
}

function words(turn) {
  const [transcript, kept, unheard] = ["heard", "words", "unheard"].map((name) => element("p", name));
  unheard.title = "Not heard, so the model does not remember it";
  const update = () => {
    const cut = turn.heard?.characters ?? turn.text.length;
    setText(transcript, turn.transcript);
    setText(kept, turn.text.slice(0, cut));
    setText(unheard, turn.text.slice(cut));
  };
  return [element("div", "", transcript, kept, unheard), update];
}

function remark(turn) {
  const node = element("small", "remark");
  return [node, () => setText(node, turn.remark)];
}

function tools(turn, onPlay) {
  const copier = button(() => copy(turn.words, copier), "Copy");
  const player = button(() => onPlay(turn));
  const saver = button(() => save(turn.recording?.file ?? wavFile(turn.sound, "speech.wav")), "Save");
  const node = element("div", "tools");
  const update = () => {
    const hasWords = turn.transcript || (turn.role === "assistant" && turn.text);
    // A recording without words is the only trace of what was said.
    const isKept = turn.seconds || (turn.recording && !turn.transcript && !turn.busy && !turn.asking);
    setText(player, `▶ Play again · ${turn.seconds.toFixed(1)} s`);
    setChildren(node, [hasWords && copier, turn.seconds && player, isKept && saver].filter(Boolean));
  };
  return [node, update];
}
