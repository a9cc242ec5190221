// The side panel: a model's stages, a request's route through them, and its timings.
import { byId, element } from "./elements.js";

const GUTTER = 40;
const owner = (end) => end.split(":")[0];
const duration = (s) => (s < 1 ? `${Math.round(s * 1000)} ms` : `${s.toFixed(2)} s`);
// An input or a terminal has one source or a list of them. A constant has none.
const listed = (sources) => [sources ?? []].flat();
const short = (source) => source.replace(/^request:/, "");
const sourcesOf = ({ inputs, conditions }) =>
  [...Object.values(inputs), ...Object.values(conditions).map(({ from }) => from)].flatMap(listed);
let redraw = () => {};
new ResizeObserver(() => redraw()).observe(byId("stages"));

export function showTopology(topology, { route, skipped = [], timings } = {}) {
  const state = (on) => (route ? (on ? "on" : "off") : "");
  const cards = new Map();
  for (const id of producersFirst(topology.stages)) {
    const own = skipped.includes(id) ? "off skipped" : state(route?.stages.includes(id));
    cards.set(id, card(topology, id, own, timings?.busy[id]));
  }
  const edges = Object.entries(topology.stages).flatMap(([id, stage]) =>
    sourcesOf(stage)
      .filter((source) => cards.has(owner(source)))
      .map((source) => {
        const taken = route?.edges.some(([from, to]) => from === source && owner(to) === id);
        return { from: owner(source), to: id, state: state(taken && !skipped.includes(id) && !skipped.includes(owner(source))) };
      }),
  );
  byId("label").textContent = topology.label;
  byId("stages").replaceChildren(...cards.values());
  showTimings(timings ? requestRows(timings) : [], "from the request's start");
  redraw = () => drawEdges(cards, edges);
  redraw();
}

function producersFirst(stages) {
  const order = new Set();
  const visit = (id) => {
    if (!Object.hasOwn(stages, id) || order.has(id)) return;
    sourcesOf(stages[id]).map(owner).forEach(visit);
    order.add(id);
  };
  Object.keys(stages).forEach(visit);
  return order;
}

function card(topology, id, state, busy) {
  const stage = topology.stages[id];
  const reads = Object.values(stage.inputs).map((sources) => listed(sources).map(short).join(" or ") || "a constant");
  const terminals = Object.keys(topology.terminals).filter((name) =>
    listed(topology.terminals[name]).map(owner).includes(id),
  );
  const badges = terminals.map((name) => element("span", "terminal", `→ ${name}`));
  const reasons = { off: "not on the route", "off skipped": "skipped" };
  const note = reasons[state] ?? (busy === undefined ? "" : `busy ${duration(busy)}`);
  const node = element(
    "li",
    state,
    element("div", "", element("b", "", id), element("code", "", stage.runner), element("span", "busy", note)),
    element("div", "", `reads ${reads.join(", ")}`),
    ...Object.entries(stage.conditions).map(conditionLine),
    element("div", "", `on lane ${stage.lane}`, element("span", "terminals", ...badges)),
  );
  node.dataset.stage = id;
  return node;
}

function conditionLine([key, { from, equals }]) {
  const texts = listed(equals).map((text) => JSON.stringify(text));
  return element("div", "condition", `runs ${key} ${short(from)}${texts.length ? ` equals ${texts.join(" or ")}` : ""}`);
}

function drawEdges(cards, edges) {
  const svg = byId("edges");
  const list = byId("stages").getBoundingClientRect();
  const ids = [...cards.keys()];
  const x = GUTTER - 15;
  const y = (id) => cards.get(id).getBoundingClientRect().top - list.top + 20;
  const lines = edges.map(({ from, to, state }) => {
    // An edge that passes other stages bows out around them.
    const bow = x - Math.min(30, 18 * (ids.indexOf(to) - ids.indexOf(from) - 1));
    const d = `M${x} ${y(from)} C${bow} ${y(from)} ${bow} ${y(to)} ${x} ${y(to)}`;
    return shape("path", { d, class: state });
  });
  const dots = ids.map((id) => shape("circle", { cx: x, cy: y(id), r: 5, class: cards.get(id).className }));
  svg.setAttribute("width", GUTTER);
  svg.setAttribute("height", y(ids.at(-1)) + 10);
  svg.replaceChildren(...lines, ...dots);
}

function shape(tag, attributes) {
  const node = document.createElementNS(byId("edges").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function requestRows({ queued, first_chunk, total }) {
  const firsts = Object.entries(first_chunk).map(([terminal, seconds]) => [`First ${terminal}`, seconds]);
  return [["Queued", queued], ...firsts, ["Done", total]];
}

/** Each row is a name and its seconds. */
export function showTimings(rows, since) {
  const longest = Math.max(...rows.map(([, seconds]) => seconds));
  const cells = rows.flatMap(([name, seconds]) => {
    const bar = element("dd", "bar");
    bar.style.width = `${(100 * seconds) / longest}%`;
    return [element("dt", "", name), bar, element("dd", "", duration(seconds))];
  });
  byId("timings").replaceChildren(...cells);
  byId("since").textContent = since;
}
