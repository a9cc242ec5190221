// The list of turns on screen, and its scrolling.
import { byId, element } from "./elements.js";

const log = byId("log");
const turns = new WeakMap();
let following = true;
let scrolling = 0;

log.onscroll = () => (following = log.scrollHeight - log.scrollTop - log.clientHeight < 80);
// The end also moves when the box below grows, and when a picture has loaded.
new ResizeObserver(follow).observe(log);
log.addEventListener("load", follow, true);

export function addTurn(turn) {
  turns.set(turn.node, turn);
  add(turn.node);
}

export const shownTurns = () => [...log.children].flatMap((node) => turns.get(node) ?? []);

function add(node) {
  log.append(node);
  following = true;
  follow();
}

/** Keeps the end in view, unless the reader has scrolled away. Once a frame, since scrolling costs a layout. */
export function follow() {
  if (!following) return;
  cancelAnimationFrame(scrolling);
  scrolling = requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
}

/** A line from the page itself. It is not repeated while it is the last one. */
export function note(text) {
  if (log.lastChild?.textContent !== text) add(element("p", "note", text));
}

export const clear = () => log.replaceChildren();
