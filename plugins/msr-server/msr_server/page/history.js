// The turns that the model remembers, and the messages that they make.
import * as log from "./log.js";

let turns = [];

export const remembered = () => turns;
export const remember = (...added) => (turns = [...turns, ...added]);
export const remove = (turn) => (turns = turns.filter((other) => other !== turn));
export const clear = () => (turns = []);

/** They stay on screen, faded. */
export function forget(dropped) {
  if (!dropped.length) return;
  turns = turns.filter((turn) => !dropped.includes(turn));
  dropped.forEach(({ node }) => node.classList.add("forgotten"));
  log.note("The chat grew too long for the model, so it no longer sees the oldest turns. They are faded above.");
}

/** The latest two thirds, from a question on. After each cut the model reads all the rest again, so cuts are large. */
export function shortened(earlier) {
  const first = earlier.findIndex(({ role }, index) => role === "user" && index >= earlier.length / 3);
  return first < 0 ? [] : earlier.slice(first);
}

export const picturePart = ({ url }) => ({ type: "image_url", image_url: { url } });
export const textParts = (text) => (text ? [{ type: "text", text }] : []);

/**
 * The messages of these turns, and then of a question with those parts. A recording is sent as its words, so that it
 * is not uploaded and transcribed on every turn.
 */
export function messages(earlier, parts, withPictures) {
  const partsOf = ({ pictures, text }) => [...(withPictures ? pictures.map(picturePart) : []), ...textParts(text)];
  const all = [...earlier.map((turn) => ({ role: turn.role, content: partsOf(turn) })), { role: "user", content: parts }];
  const joined = [];
  for (const { role, content } of all.filter(({ content }) => content.length)) {
    // An interruption can leave a question without a reply, and some chat templates insist that the roles alternate.
    if (joined.at(-1)?.role === role) joined.at(-1).content.push(...content);
    else joined.push({ role, content: [...content] });
  }
  return joined;
}
