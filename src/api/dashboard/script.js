// Asks the HTTP API once a second, and draws what it says. Text from the server only ever becomes text nodes.

/**
 * @typedef {{stage: string, node_id: ?string, span_id: ?string, tables: string[], since: string}} Blocker
 * @typedef {{rows: number, estimated_rows: number, tables: number, tables_done: number, time_left_ms: ?number}} Copy
 * @typedef {{id: string, state: string, table_count: number, checkpoint_tso: string, checkpoint_lag_ms: number,
 *   changes_delivered: number, retained_bytes: ?number, blocked_by: ?Blocker, copy: ?Copy}} Changefeed
 * @typedef {{id: string, span_count: number, input_rate: number, output_rate: number, utilization: number,
 *   memory_bytes: number, disk_bytes: number, draining: boolean, objection: ?string}} Capture
 * @typedef {{node_id: string, changefeed: string, stage: string, span_count: number, input_rate: number,
 *   backlog_bytes: number, behind_ms: ?number}} Subscription
 * @typedef {{id: string, changefeed: string, kind: string, tables: string[], from: string[], to: string[], reason: string,
 *   step: string, deadline: ?string, began: string, took_ms: ?number, outcome: ?string, outcome_reason: ?string}} Move
 * @typedef {{time: string, checkpoint_lag_ms: number, changes_per_second: number}} Sample
 * @typedef {{time: string, changefeed: string, node_id: ?string, response: string, count: number, message: string}} Fault
 * @typedef {{time: string, kind: string, changefeed: ?string, node_id: ?string, reason: string}} Decision
 * @typedef {{id: string, node_id: string, tables: string[]}} Span
 * @typedef {{state: string, blocked_by: ?Blocker, findings: string[], advice: string, command: string}} Explanation
 * @typedef {{id: string, samples: Sample[]}} Series
 * @typedef {Node | string | null | false} Child
 */
/** @template T @typedef {{total: number, items: T[]}} List */

const SERVER = `${location.origin}${location.pathname.replace(/\/$/, "")}`;
const API = `${SERVER}/api/v2/`;
const ROWS = { changefeeds: 20, charted: 6, subscriptions: 5, moves: 10, log: 6 };
const SVG = new Set(["svg", "rect", "line", "text", "polyline"]);
/** @type {Record<string, string>} */
const TONES = {
  normal: "good", warning: "warn", failed: "bad", done: "good", "rolled-back": "bad", refused: "warn", interrupted: "warn",
  retry: "warn", rebuild: "warn", relocate: "warn", restart: "bad", halt: "bad", chosen: "good",
};

/** The changefeed that was clicked, and the ones that are charted, which have a colour each. */
let selected = "";
/** @type {string[]} */
let charted = [];
/** How far the server's clock is ahead, if that is more than its Date header can miss. */
let skew = 0;

/** @template T @param {string} path @param {object} [body] Makes it a POST. @returns {Promise<T>} */
async function call(path, body) {
  const options = body ? { method: "POST", body: JSON.stringify(body) } : { signal: AbortSignal.timeout(10_000) };
  const response = await fetch(API + path, options);
  const ahead = Date.parse(response.headers.get("date") ?? "") - Date.now();
  skew = Math.abs(ahead) > 3000 ? ahead : 0;
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error_msg);
  return reply;
}

/** @template T @param {string} path @param {number} limit @returns {Promise<List<T>>} */
const list = (path, limit) => call(`${path}?limit=${limit}`);

// Elements

/** @param {string} tag With its classes, as `td.prose`. @param {Record<string, string | number>} attributes @param {...Child} children */
function element(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = SVG.has(name) ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name);
  if (classes.length > 0) made.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, String(value));
  made.append(...children.filter((child) => child !== null && child !== false));
  return made;
}

/** @param {string} tag @param {...Child} children */
const h = (tag, ...children) => element(tag, {}, ...children);

/** @template {Element} T @param {string} selector @param {new () => T} type @returns {T} */
function find(selector, type) {
  const found = document.querySelector(selector);
  if (!(found instanceof type)) throw new Error(`the page has no ${selector}`);
  return found;
}

/** Changes only what differs, so that focus, selections and half-made clicks outlive a refresh.
 * @param {Node} old @param {Node} wanted */
function patch(old, wanted) {
  const children = [...wanted.childNodes];
  for (const extra of [...old.childNodes].slice(children.length)) extra.remove();
  children.forEach((child, index) => {
    const present = old.childNodes[index];
    if (!present) old.appendChild(child);
    else if (present.cloneNode().isEqualNode(child.cloneNode())) patch(present, child);
    else present.replaceWith(child);
  });
}

/** @param {string} id @param {...Child} children */
const draw = (id, ...children) => patch(find(`#${id}`, HTMLElement), h("div", ...children));

/** @param {string} word @param {string} [tone] */
const pill = (word, tone = TONES[word] ?? "calm") => h(`span.pill.${tone}`, word.replace("-", " "));

/** @param {string} label @param {string} path Posted to when it is clicked. */
const action = (label, path) => element("button", { "data-post": path }, label);

/** @param {string} tone @param {number} share @param {number} [start] */
const bar = (tone, share, start = 0) =>
  h("svg.bar", element(`rect.${tone}`, { x: `${start * 100}%`, width: `${share * 100}%`, height: "100%", rx: 4 }));

/** @param {string[]} heading @param {Child[][]} rows @param {string} none */
function table(heading, rows, none) {
  const cell = (/** @type {Child} */ content) => (content instanceof HTMLTableCellElement ? content : h("td", content));
  const body = rows.map((row) => h("tr", ...row.map(cell)));
  return rows.length === 0 ? h("p.empty", none) : h("table", h("tr", ...heading.map((title) => h("th", title))), ...body);
}

/** @param {number} shown @param {number} total */
const more = (shown, total) => total > shown && h("p.faint", `and ${count(total - shown)} more`);

// Quantities

/** @param {number} value */
const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value >= 1e5 ? 1 : 0, notation: value >= 1e5 ? "compact" : "standard" });

/** @param {?number} value */
function bytes(value) {
  if (value === null) return "–";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${(value / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} ms */
function duration(ms) {
  const seconds = Math.max(0, ms) / 1000;
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const [large, small, units] = seconds < 3600 ? [seconds / 60, seconds % 60, ["min", "s"]] : [seconds / 3600, (seconds / 60) % 60, ["h", "min"]];
  return `${Math.floor(large)} ${units[0]}${small >= 1 ? ` ${Math.floor(small)} ${units[1]}` : ""}`;
}

/** @param {string} time */
const age = (time) => Date.now() + skew - Date.parse(time);

/** @param {string} id */
const colour = (id) => (charted.includes(id) ? `c${charted.indexOf(id)}` : "calm");

// Panels

/** @param {Changefeed | Explanation} it */
const isTroubled = (it) => it.blocked_by !== null || it.state === "warning";

/** @param {Changefeed} changefeed */
function holdUp({ blocked_by: blocker, copy }) {
  if (!blocker) return h("span.faint", "–");
  if (copy) {
    const left = copy.time_left_ms === null ? "" : `, ${duration(copy.time_left_ms)} left`;
    const figures = `copy: ${count(copy.rows)} of ${count(copy.estimated_rows)} rows, ${copy.tables_done} of ${copy.tables} tables${left}`;
    return h("div", figures, bar("busy", copy.rows / Math.max(1, copy.estimated_rows)));
  }
  const place = [blocker.tables[0], blocker.span_id, blocker.node_id && `on ${blocker.node_id}`].filter(Boolean).join(" ");
  return h("span", pill(blocker.stage, "warn"), ` ${place} for ${duration(age(blocker.since))}`);
}

/** @param {Changefeed[]} shown @param {number} total */
function drawChangefeeds(shown, total) {
  const rows = shown.map((it) => {
    const runs = it.state === "normal" || it.state === "warning";
    return [
      element(`button.name.dot.${colour(it.id)}`, { "data-explain": it.id, title: "Explain" }, it.id),
      pill(it.state),
      h(it.blocked_by ? "b.toned.warn" : "span", duration(it.checkpoint_lag_ms)),
      it.checkpoint_tso,
      count(it.table_count),
      count(it.changes_delivered),
      bytes(it.retained_bytes),
      h("td.prose", holdUp(it)),
      h("span", runs && element("button", { "data-move": it.id }, "Move…"),
        action(runs ? "Pause" : "Resume", `changefeeds/${it.id}/${runs ? "pause" : "resume"}`)),
    ];
  });
  const heading = ["Id", "State", "Lag", "Checkpoint", "Tables", "Delivered", "Source log kept", "Blocked by", ""];
  draw("changefeeds", table(heading, rows, "None. Make one with: tidemill changefeed create"), more(shown.length, total));
}

/** @param {?Explanation} why */
function drawExplanation(why) {
  const tone = why?.state === "failed" ? "bad" : why && isTroubled(why) ? "warn" : "good";
  draw("why", why && h(`div.note.${tone}`, ...why.findings.map((finding, index) => h("p", index === 0 ? h("b", finding) : finding)),
    h("p.next", `${why.advice}: `, h("code", /^tidemill (changefeed|node|move) /.test(why.command) ? `${why.command} --server ${SERVER}` : why.command))));
}

/** @param {string} id @param {Series[]} all @param {(sample: Sample) => number} read @param {(value: number) => string} format
 * @param {(most: number) => number[]} choose The grid's values, which stand at even distances. */
function drawChart(id, all, read, format, choose) {
  const samples = all.flatMap((series) => series.samples);
  const grid = choose(Math.max(0, ...samples.map(read)));
  const window = Math.max(20_000, ...samples.map((sample) => age(sample.time)));
  const height = (/** @type {number} */ value) => {
    const above = Math.max(1, grid.findIndex((line) => line >= value));
    return 100 - (100 * (above - 1 + (value - grid[above - 1]) / (grid[above] - grid[above - 1]))) / (grid.length - 1);
  };
  const lines = all.map((series) => element(`polyline.${colour(series.id)}`, {
    points: series.samples.map((sample) => `${100 - (100 * Math.max(0, age(sample.time))) / window},${height(read(sample))}`).join(" "),
  }));
  const rules = grid.flatMap((value) => {
    const y = `${height(value)}%`;
    return [element("line", { x2: "100%", y1: y, y2: y }), element("text", { x: -8, y, dy: 3, "text-anchor": "end" }, format(value))];
  });
  const times = [`${duration(window)} ago`, "now"].map((label, index) =>
    element("text", { x: `${index * 100}%`, y: "100%", dy: 15, "text-anchor": index ? "end" : "start" }, label));
  const legend = all.map(({ id, samples }) =>
    h(`span.dot.${colour(id)}`, `${id} `, h("b", samples.length > 0 ? format(read(samples[samples.length - 1])) : "")));
  const plot = element("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, ...lines);
  draw(id, h("div.plot", h("svg.chart", ...rules, ...times, plot)), h("p.legend", ...legend));
}

/** Lags of a second and of hours must both show. @param {number} most */
function lagGrid(most) {
  const steps = [0, 1000, 10_000, 60_000, 3_600_000, 86_400_000, Math.max(most, 604_800_000)];
  return steps.slice(0, Math.max(1, steps.findIndex((step) => step >= most)) + 1);
}

/** @param {number} most */
function rateGrid(most) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(most, 2) / 2));
  const half = Math.ceil(Math.max(most, 2) / 2 / unit) * unit;
  return [0, half, 2 * half];
}

/** @param {Capture} node @param {Subscription[]} subscriptions */
function nodeCard(node, subscriptions) {
  const [state, tone] = node.draining ? ["draining", "warn"] : node.objection ? ["takes no spans", "bad"] : ["ready", "good"];
  const figures = Object.entries({
    Busy: `${Math.round(node.utilization * 100)}%`, Spans: count(node.span_count), In: `${bytes(node.input_rate)}/s`,
    Out: `${bytes(node.output_rate)}/s`, Memory: bytes(node.memory_bytes), Disk: bytes(node.disk_bytes),
  });
  const rows = subscriptions.slice(0, ROWS.subscriptions).map((it) => [
    h(`span.dot.${colour(it.changefeed)}`, it.changefeed),
    it.stage === "live" ? "live" : h("td.toned.warn", it.behind_ms === null ? it.stage : `${duration(it.behind_ms)} behind`),
    count(it.span_count),
    `${bytes(it.input_rate)}/s`,
    bytes(it.backlog_bytes),
  ]);
  return h(`article.card.node.${tone}`,
    h("h3", node.id, pill(state, tone), action(node.draining ? "Undrain" : "Drain", `captures/${node.id}/${node.draining ? "undrain" : "drain"}`)),
    bar(tone === "good" ? "c0" : tone, node.utilization),
    h("dl", ...figures.map(([label, value]) => h("div", h("dt", label), h("dd", value)))),
    h("div.scroll", table(["Changefeed", "Stage", "Spans", "In", "Backlog"], rows, "No subscriptions"), more(rows.length, subscriptions.length)),
    node.objection && h("p.note", node.objection));
}

/** @param {List<Move>} moves */
function drawMoves({ items, total }) {
  const window = Math.max(20_000, ...items.map((move) => age(move.began)));
  const nodes = (/** @type {string[]} */ all) => [...new Set(all)].join("+") || "?";
  const rows = items.map((move) => {
    const took = move.took_ms ?? (move.outcome ? 0 : age(move.began));
    const [tone, share] = [move.outcome ? (TONES[move.outcome] ?? "calm") : "busy", Math.max(0.02, took / window)];
    const deadline = move.deadline ? `, ${duration(-age(move.deadline))} to its deadline` : "";
    return [
      h("span.faint", move.id),
      h(`span.dot.${colour(move.changefeed)}`, `${move.changefeed} ${move.kind} ${move.tables[0] ?? ""}`),
      `${nodes(move.from)} → ${nodes(move.to)}`,
      bar(tone, share, Math.min(1 - share, 1 - age(move.began) / window)),
      pill(move.outcome ?? move.step, tone),
      duration(took),
      h("td.prose", `${move.outcome_reason ?? move.reason}${deadline}`),
      !move.outcome && action("Cancel", `moves/${move.id}/cancel`),
    ];
  });
  const heading = ["Id", "What", "Nodes", `The last ${duration(window)}`, "Step or outcome", "Took", "Why", ""];
  draw("moves", table(heading, rows, "No span has moved."), more(rows.length, total));
}

/** @template {{time: string}} T @param {string} id @param {List<T>} entries @param {(entry: T) => (?string)[]} read
 * Gives its kind, what it concerns, and its text. */
function drawLog(id, { items, total }, read) {
  const lines = items.map((entry) => {
    const [kind, ...subjects] = read(entry);
    const text = subjects.pop() ?? "";
    return h("li", h("span.faint", duration(age(entry.time))), pill(kind ?? ""), h("span", h("b", subjects.filter(Boolean).join(" ")), ` ${text}`));
  });
  draw(id, lines.length > 0 ? h("ul.log", ...lines) : h("p.empty", "None."), more(lines.length, total));
}

async function refresh() {
  /** @type {[List<Changefeed>, List<Capture>, List<Subscription>, List<Move>, List<Fault>, List<Decision>]} */
  const [feeds, nodes, subscriptions, moves, faults, decisions] = await Promise.all([
    call("changefeeds?limit=10000"), call("captures"), call("subscriptions?limit=10000"),
    call(`moves?limit=${ROWS.moves}`), call(`faults?limit=${ROWS.log}`), call(`decisions?limit=${ROWS.log}`),
  ]);
  const matching = feeds.items.filter((it) => it.id.includes(find("#filter", HTMLInputElement).value.trim()));
  const urgency = (/** @type {Changefeed} */ it) =>
    it.id === selected ? 4 : it.state === "failed" ? 3 : !isTroubled(it) ? 0 : it.state === "stopped" ? 1 : 2;
  const urgent = matching.toSorted((a, b) => urgency(b) - urgency(a));
  const first = (/** @type {number} */ most) => matching.filter((it) => urgent.slice(0, most).includes(it));
  const subject = urgent.find((it) => urgency(it) > 0);
  // One may have been removed meanwhile.
  const history = (/** @type {Changefeed} */ { id }) =>
    list(`changefeeds/${id}/history`, 1000).then(({ items }) => ({ id, samples: items }), () => ({ id, samples: [] }));
  /** @type {[?Explanation, ...Series[]]} */
  const [why, ...series] = await Promise.all([
    subject ? call(`changefeeds/${subject.id}/explain`).catch(() => null) : null, ...first(ROWS.charted).map(history),
  ]);

  charted = series.map((it) => it.id);
  const lagging = feeds.items.filter(isTroubled).length;
  const unfit = nodes.items.filter((it) => it.objection).length;
  draw("overview", `Changefeeds keeping up: ${feeds.total - lagging} of ${feeds.total} · Nodes ready: ${nodes.total - unfit} of ${nodes.total}`);
  drawChangefeeds(first(ROWS.changefeeds), matching.length);
  drawExplanation(why);
  drawChart("lag", series, (sample) => sample.checkpoint_lag_ms, duration, lagGrid);
  drawChart("throughput", series, (sample) => sample.changes_per_second, count, rateGrid);
  draw("nodes", ...nodes.items.map((node) => nodeCard(node, subscriptions.items.filter((it) => it.node_id === node.id))));
  draw("destinations", ...nodes.items.map((node) => h("option", node.id)));
  drawMoves(moves);
  drawLog("faults", faults, (it) => [it.response, it.changefeed, it.node_id, it.count > 1 ? `×${it.count}` : null, it.message]);
  drawLog("decisions", decisions, (it) => [it.kind, it.changefeed, it.kind === "chosen" ? `to ${it.node_id}` : null, it.reason]);
}

// Actions

/** @param {unknown} error */
const describe = (error) => (error instanceof Error ? error.message : String(error));

async function update() {
  const trouble = await refresh().then(() => null, describe);
  draw("connection", trouble ? pill(`No answer, so this is out of date: ${trouble}`, "bad") : h("span.dot.good.faint", "Live"));
}

/** Shows its error, if it fails. @param {Promise<unknown>} request */
async function attempt(request) {
  const trouble = await request.then(() => null, describe);
  find("#outcome", HTMLElement).hidden = !trouble;
  draw("outcome", h("span.note.bad", trouble));
  await update();
}

/** @param {string} id */
async function offerMove(id) {
  /** @type {List<Span>} */
  const { items } = await list(`changefeeds/${id}/spans`, 1000);
  const [dialog, form] = [find("#mover", HTMLDialogElement), find("#mover form", HTMLFormElement)];
  const options = items.map((span) => element("option", { value: span.id }, `${span.tables[0]} on ${span.node_id}`));
  const tables = [...new Set(items.flatMap((span) => span.tables))].slice(0, 1000);
  draw("subjects", ...tables.map((value) => element("option", { value })), ...options);
  draw("mover-changefeed", id);
  form.reset();
  dialog.returnValue = "";
  dialog.onclose = () => {
    const given = new FormData(form);
    const subject = String(given.get("subject")).trim();
    const body = { [/^s\d+$/.test(subject) ? "span_id" : "table"]: subject, target_node_id: given.get("node"), force: given.has("force") };
    if (dialog.returnValue) attempt(call(`changefeeds/${id}/move_table`, body));
  };
  dialog.showModal();
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement)) return;
  const { post, move, explain } = target.dataset;
  if (target.closest("#outcome")) find("#outcome", HTMLElement).hidden = true;
  if (post) attempt(call(post, {}));
  if (move) attempt(offerMove(move));
  if (explain) {
    selected = selected === explain ? "" : explain;
    update();
  }
});

for (;;) {
  if (!document.hidden) await update();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
