// The side panel: a model's stages, a request's route through them, and its timings.
import { byId, element } from "./elements.js";

const GUTTER = 40;
const REASONS = { off: "not on the route", skipped: "skipped", unknown: "no output seen" };
export const owner = (end) => end.split(":")[0];
export const duration = (s) => (s < 1 ? `${Math.round(s * 1000)} ms` : `${s.toFixed(2)} s`);
// An input or a terminal has one source or a list of them. A constant has none.
export const listed = (sources) => [sources ?? []].flat();
const short = (source) => source.replace(/^request:/, "");
const sourcesOf = ({ inputs, conditions }) =>
  [...Object.values(inputs), ...Object.values(conditions).map(({ from }) => from)].flatMap(listed);
let redraw = () => {};
new ResizeObserver(() => redraw()).observe(byId("stages"));
/** The request that the panel shows. */
let shown = null;

export function showModel({ topology }) {
  shown = null;
  drawStages(topology, () => "");
  drawTimings([], "");
}

/**
 * One request in the panel, until another or another model takes its place. The server reports on a request only if it
 * succeeds. Until then, and after any other end, the panel says no more than the page has seen for itself.
 */
export class Progress {
  #topology;
  #handsFree;
  #began = performance.now();
  #route = null;
  /** By terminal, the seconds to its first output. */
  #firsts = {};
  /** The last row of the timings. */
  #ending = null;

  constructor({ topology }, { handsFree = false } = {}) {
    [this.#topology, this.#handsFree] = [topology, handsFree];
    shown = this;
    this.#draw();
  }

  saw(terminal) {
    if (this.#ending || terminal in this.#firsts) return;
    this.#firsts[terminal] = this.#seconds;
    this.#draw();
  }

  /** Takes what the server tells: in a chat the route, and at the end what was skipped and the timings. */
  report({ route, skipped, timings }) {
    this.#route = route;
    if (!timings) return this.#draw();
    if (shown !== this) return;
    // A stage that is only called or used is on no route, and has run if it, or its user, was busy.
    const hasRun = (id) => id in timings.busy || Object.keys(timings.busy).some((other) => this.#topology.stages[other].uses === id);
    const state = (id) => (skipped.includes(id) ? "skipped" : route?.stages.includes(id) || hasRun(id) ? "on" : "off");
    drawStages(this.#topology, state, route, timings.busy);
    drawTimings([["Queued", timings.queued], ...firstRows(timings.first_chunk), ["Done", timings.total]], "from the request's start");
    drawShares(timings);
  }

  /** The request is made anew. */
  restart() {
    [this.#route, this.#firsts] = [null, {}];
    this.#draw();
  }

  end(how) {
    this.#ending ??= [how, this.#seconds];
    this.#draw();
  }

  get #seconds() {
    return (performance.now() - this.#began) / 1000;
  }

  #draw() {
    if (shown !== this) return;
    const ran = this.#ran();
    const state = (id) => {
      const serves = Object.values(this.#topology.stages).some(({ uses, calls }) => uses === id || calls.includes(id));
      if (this.#route && !this.#route.stages.includes(id)) return serves ? "" : "off";
      return ran.has(id) ? "on" : this.#ending && this.#ending[0] !== "Done" ? "unknown" : "";
    };
    // A talk makes several requests for a turn, and tells of no routes.
    drawStages(this.#topology, this.#handsFree ? () => "" : state, this.#route);
    drawTimings([...firstRows(this.#firsts), ...(this.#ending ? [this.#ending] : [])], this.#handsFree ? "from the end of your turn" : "as the page saw them");
  }

  /** The stages that the output so far must have come from. Where a stage may be skipped, only the last is certain. */
  #ran() {
    const { stages, terminals } = this.#topology;
    const branches = Object.values(stages).some(({ conditions }) => Object.keys(conditions).length);
    const ran = new Set(Object.keys(this.#firsts).map((name) => listed(terminals[name])).filter(({ length }) => length === 1).flat().map(owner));
    for (const id of branches ? [] : ran) this.#route?.edges.forEach(([from, to]) => owner(to) === id && ran.add(owner(from)));
    return ran;
  }
}

/** `stateOf` gives "on" for a stage that has run, a key of REASONS, or "" if there is nothing to say. */
function drawStages(topology, stateOf, route, busy) {
  const cards = new Map([...producersFirst(topology.stages)].map((id) => [id, card(topology, id, stateOf(id), busy?.[id])]));
  const edges = Object.entries(topology.stages).flatMap(([id, stage]) =>
    [...sourcesOf(stage), ...stage.calls]
      .filter((source) => cards.has(owner(source)))
      .map((source) => {
        const ends = [owner(source), id].map(stateOf);
        const planned = !route || stage.calls.includes(source) || route.edges.some(([from, to]) => from === source && owner(to) === id);
        const state = !planned || ends.some((end) => end in REASONS) ? "off" : ends.includes("") ? "" : "on";
        return { from: owner(source), to: id, state };
      }),
  );
  byId("label").textContent = topology.label;
  byId("stages").replaceChildren(...cards.values());
  redraw = () => drawEdges(cards, edges);
  redraw();
}

function producersFirst(stages) {
  const order = new Set();
  const visit = (id) => {
    if (!Object.hasOwn(stages, id) || order.has(id)) return;
    sourcesOf(stages[id]).map(owner).forEach(visit);
    order.add(id);
    stages[id].calls.forEach(visit);
  };
  Object.keys(stages).forEach(visit);
  return order;
}

function card(topology, id, state, busy) {
  const stage = topology.stages[id];
  const reads = Object.keys(stage.inputs).map((name) => inputLine(stage, name));
  const terminals = Object.keys(topology.terminals).filter((name) =>
    listed(topology.terminals[name]).map(owner).includes(id),
  );
  const badges = terminals.map((name) => element("span", "terminal", `→ ${name}`));
  const note = REASONS[state] ?? (busy === undefined ? "" : `busy ${duration(busy)}`);
  const node = element(
    "li",
    state in REASONS ? `off ${state}` : state,
    element("div", "", element("b", "", id), element("code", "", stage.runner), element("span", "busy", note)),
    ...Object.entries({ uses: listed(stage.uses), reads, calls: stage.calls })
      .filter(([, names]) => names.length)
      .map(([verb, names]) => element("div", "", `${verb} ${names.join(", ")}`)),
    ...Object.entries(stage.conditions).map(conditionLine),
    element("div", "", `on lane ${stage.lane}`, element("span", "terminals", ...badges)),
  );
  node.dataset.stage = id;
  return node;
}

function inputLine({ inputs, each, templates }, name) {
  const [sources, items] = [inputs[name], Object.hasOwn(each, name) ? each[name] : null].map((some) => listed(some).map(short));
  const item = items.length ? [`each of ${items.join(" or ")}`] : [];
  if (!templates.includes(name)) return item[0] ?? (sources.join(" or ") || "a constant");
  return `a template of ${[...item, ...sources.slice(items.length)].join(" and ") || "fixed words"}`;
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
    const bow = x - Math.min(30, 18 * (Math.abs(ids.indexOf(to) - ids.indexOf(from)) - 1));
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

const firstRows = (firsts) => Object.entries(firsts).map(([terminal, seconds]) => [`First ${terminal}`, seconds]);

/** Each row is a name and its seconds. */
function drawTimings(rows, since) {
  const longest = Math.max(...rows.map(([, seconds]) => seconds));
  const cells = rows.flatMap(([name, seconds]) => {
    const bar = element("dd", "bar");
    bar.style.width = `${(100 * seconds) / longest}%`;
    return [element("dt", "", name), bar, element("dd", "", duration(seconds))];
  });
  byId("timings").replaceChildren(...cells);
  byId("since").textContent = since;
  byId("spent").hidden = true;
}

/** Each bar begins where the one above ends, since together they are the request's whole time. */
function drawShares({ stages, outside, total }) {
  const rows = Object.entries(stages).sort(([, a], [, b]) => a.start - b.start);
  if (outside > 0.01 * total) rows.push(["in no stage", { wait: outside, work: 0 }]);
  const piece = (kind, seconds) => {
    const node = element("i", kind);
    node.style.width = `${(100 * seconds) / total}%`;
    return node;
  };
  let before = 0;
  const lines = rows.map(([id, { wait, work, held }]) => {
    const bar = element("div", "", piece("", before), piece("wait", wait), piece("work", work));
    before += wait + work;
    const note = held > 0.01 * total ? [element("small", "", `held back ${duration(held)}`)] : [];
    const name = Object.assign(element("th", "", id, ...note), { scope: "row" });
    return element("tr", "", name, element("td", "share", bar), element("td", "", duration(wait)), element("td", "", duration(work)));
  });
  const heads = ["", "", "waited", "worked"].map((name) => element(name ? "th" : "td", name, name));
  byId("shares").replaceChildren(element("tr", "", ...heads), ...lines);
  byId("spent").hidden = false;
}
