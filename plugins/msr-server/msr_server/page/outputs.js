// Shows a terminal's chunks as they come, by its kind.
import { button, copy, element, save, setText } from "./elements.js";
import { duration, listed, owner } from "./panel.js";

// A longer value would make the page crawl. Copy and Save give all of it.
const [MOST_CHARACTERS, MOST_ROWS, MOST_COLUMNS, MOST_NUMBERS] = [20_000, 200, 6, 8];
const VIEWS = { text, audio, image: pictures, images: pictures, video, segments, tokens: tensor, embeds: tensor, hidden: tensor, codec: tensor };

/** Whether each of its chunks answers one item. They would be hard to tell apart if they were joined. */
export const isItemised = (name, { run, terminals, stages }) =>
  run.terminals[name].list || listed(terminals[name]).some((source) => Object.keys(stages[owner(source)].each).length);

/** Gives its `node`, and `add` for each chunk. */
export function output(name, topology) {
  const { kind } = topology.run.terminals[name];
  const view = (Object.hasOwn(VIEWS, kind) ? VIEWS[kind] : json)(name, isItemised(name, topology));
  const copier = button(() => copy(view.text(), copier), "Copy");
  const files = () => view.files?.() ?? [new File([view.text()], `${name}.${kind === "text" ? "txt" : "json"}`)];
  const tools = element("div", "tools", ...(view.text ? [copier] : []), button(() => files().forEach(save), "Save"));
  const node = element("section", "output", element("div", "about", element("h3", "", name), element("small", "", kind), tools), view.node);
  Object.assign(node, { ariaLabel: name, ariaBusy: true });
  node.dataset.terminal = name;
  return { node, add: view.add };
}

function text(name, itemised) {
  const chunks = [];
  const node = element(itemised ? "ol" : "p", "words");
  const add = (chunk) => {
    chunks.push(chunk);
    if (itemised) node.append(element("li", "", chunk));
    else if (node.firstChild) node.firstChild.appendData(chunk);
    else node.append(chunk);
  };
  return { node, add, text: () => chunks.join(itemised ? "\n" : "") };
}

function json(name, itemised) {
  const values = [];
  const node = element("ol", itemised ? "values" : "values single");
  const add = (value) => {
    if (values.push(value) > 1) node.classList.remove("single");
    node.append(element("li", "", tableOf(value) ?? element("pre", "", shortened(pretty(value)))));
  };
  return { node, add, text: () => JSON.stringify(itemised || values.length > 1 ? values : values[0], null, 2) };
}

/** What fits on a line stays on one. */
function pretty(value, indent = "") {
  if (typeof value === "number") return rounded(value);
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Object.entries(value).map(([key, item]) => (open === "{" ? `${JSON.stringify(key)}: ` : "") + pretty(item, `${indent}  `));
  const line = open + items.join(", ") + close;
  return line.length <= 72 ? line : `${open}\n${indent}  ${items.join(`,\n${indent}  `)}\n${indent}${close}`;
}

const rounded = (number) => String(Number(Math.abs(number) < 1 ? number.toPrecision(4) : number.toFixed(4)));
const shortened = (all) => (all.length > MOST_CHARACTERS ? `${all.slice(0, MOST_CHARACTERS)}\n… Copy or Save gives the rest.` : all);

/** For a short list of objects that all have the same few keys. */
function tableOf(rows) {
  const keysOf = (row) => (row && typeof row === "object" && !Array.isArray(row) ? Object.keys(row) : []);
  const keys = Array.isArray(rows) && rows.length <= MOST_ROWS ? keysOf(rows[0]) : [];
  const fits = (row) => keysOf(row).length === keys.length && keys.every((key) => Object.hasOwn(row, key));
  if (!keys.length || keys.length > MOST_COLUMNS || !rows.every(fits)) return null;
  const cell = (value) => (typeof value === "string" ? element("td", "", shortened(value)) : element("td", "code", shortened(pretty(value))));
  const head = element("tr", "", ...keys.map((key) => element("th", "", key)));
  return element("table", "", head, ...rows.map((row) => element("tr", "", ...keys.map((key) => cell(row[key])))));
}

function segments() {
  const all = [];
  const node = element("table", "segments");
  const add = (chunk) => {
    for (const segment of chunk) {
      all.push(segment);
      const speaker = segment.speaker === undefined ? [] : [element("b", "", `${segment.speaker} `)];
      const times = element("td", "code", `${clock(segment.start)}–${clock(segment.end)}`);
      node.append(element("tr", "", times, element("td", "", ...speaker, segment.text.trim())));
    }
  };
  return { node, add, text: () => JSON.stringify(all, null, 2) };
}

function clock(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

/** Its chunks join along the first axis. */
function tensor() {
  const chunks = [];
  const [node, first] = [element("pre", ""), []];
  let rows = 0;
  const add = (chunk) => {
    chunks.push((chunk = [chunk].flat()));
    rows += chunk.length;
    if (first.length <= MOST_NUMBERS) first.push(...chunk.flat(Infinity).slice(0, MOST_NUMBERS + 1));
    const shape = [rows];
    for (let inner = chunk[0]; Array.isArray(inner); inner = inner[0]) shape.push(inner.length);
    const numbers = first.slice(0, MOST_NUMBERS).map((number) => pretty(number));
    setText(node, `shape ${shape.join(" × ")}\n${numbers.join(", ")}${first.length > MOST_NUMBERS ? ", …" : ""}`);
  };
  return { node, add, text: () => JSON.stringify(chunks.flat()) };
}

function bytesOf(url) {
  const raw = atob(url.slice(url.indexOf(",") + 1));
  const bytes = new Uint8Array(raw.length);
  for (let index = 0; index < raw.length; index++) bytes[index] = raw.charCodeAt(index);
  return bytes;
}

/** Numbered, as are the items of another terminal that may say what each one shows. */
function gallery(name, suffix, make) {
  const urls = [];
  const node = element("div", "gallery");
  const add = (chunk) => {
    for (const url of listed(chunk)) {
      const number = urls.push(url);
      node.append(element("figure", "", make(url, `${name} ${number}`), element("figcaption", "", `${number}`)));
    }
  };
  return { node, add, files: () => urls.map((url, index) => new File([bytesOf(url)], `${name}-${index + 1}.${suffix}`)) };
}

function pictures(name) {
  return gallery(name, "png", (src, alt) => Object.assign(element("img", ""), { src, alt }));
}

function video(name) {
  return gallery(name, "mp4", (src, ariaLabel) => Object.assign(element("video", ""), { src, ariaLabel, controls: true, playsInline: true }));
}

/** Each chunk is a WAV file. They are joined, and can be played while more are on their way. */
function audio(name) {
  const player = Object.assign(element("audio", ""), { controls: true, ariaLabel: name });
  const length = element("small", "");
  const pieces = [];
  let [format, loaded, seconds] = [null, 0, 0];
  const file = () => {
    const size = pieces.reduce((sum, piece) => sum + piece.length, 0);
    const long = (value) => new Uint32Array([value]);
    return new File(["RIFF", long(20 + format.length + size), "WAVEfmt ", long(format.length), format, "data", long(size), ...pieces], `${name}.wav`, { type: "audio/wav" });
  };
  // A new source would cut into the playing, so that waits for a pause or for the end of what was loaded.
  const refresh = () => {
    if (loaded === pieces.length || !player.paused) return;
    const [at, hasEnded] = [player.currentTime, player.ended];
    URL.revokeObjectURL(player.src);
    [player.src, loaded] = [URL.createObjectURL(file()), pieces.length];
    player.currentTime = at;
    if (hasEnded) player.play().catch(() => {});
  };
  player.onpause = refresh;
  const add = (url) => {
    const { "fmt ": own, data } = wavParts(bytesOf(url));
    format ??= own;
    if (own.join() !== format.join()) throw new Error(`The pieces of “${name}” have different rates, so they cannot be joined.`);
    pieces.push(data);
    seconds += data.length / new DataView(own.buffer, own.byteOffset).getUint32(8, true);
    setText(length, duration(seconds));
    refresh();
  };
  return { node: element("div", "sound", player, length), add, files: () => [file()] };
}

function wavParts(bytes) {
  const [parts, view] = [{}, new DataView(bytes.buffer)];
  for (let at = 12, size; at + 8 <= bytes.length; at += 8 + size + (size % 2)) {
    size = view.getUint32(at + 4, true);
    parts[String.fromCharCode(...bytes.subarray(at, at + 4))] = bytes.subarray(at + 8, at + 8 + size);
  }
  return parts;
}
