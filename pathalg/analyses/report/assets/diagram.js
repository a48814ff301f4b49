// The diagram of the paths that are shown. dagre lays it out afresh for each set of them.

const [THINNEST, THICKEST] = [1, 8];
const PORT_ROW = 14; // the height of a head's q, k and v
const FILLS = { head: "#ffffff", source: "#fff6d9", logits: "#fff6d9" };
const LOGITS = { name: "logits", port: "", at: null };
const LABELS = [...new Set(Object.values(data.labels))];
const labelColour = (label) => data.colours.groups[LABELS.indexOf(label) % data.colours.groups.length];
const placeOf = (step) => (known(step.at) ? `${step.name}@${step.at}` : step.name);

/** A path's edges. Each has a key that the same edge has in any other path. */
function edgesOf(path) {
  const steps = [...path.steps, LOGITS];
  return steps.slice(1).map((step, i) => {
    const [from, to] = [placeOf(steps[i]), placeOf(step)];
    return { from, to, port: step.port, key: `${from} ${to} ${step.port}` };
  });
}

function nodeFor(step) {
  const kind = step === LOGITS ? "logits" : component(step.name).kind;
  const token = known(step.at) && question.rows === 1 ? tokenAt(step.at)?.trim() : null;
  const under = !known(step.at)
    ? null
    : `@${step.at}${token && typeof step.at === "number" ? ` ${[...token].slice(0, 10).join("")}` : ""}`;
  const hasPorts = kind === "head" && question.rule === "contrast";
  const wide = [...(under ?? "")].map((letter) => (letter > "\u2e7f" ? 13 : 7.2));
  const width = Math.max(44, 8 * step.name.length + 10, sum(wide) + 8);
  return { step, kind, under, hasPorts, width, height: 24 + (under ? 14 : 0) + (hasPorts ? PORT_ROW - 2 : 0) };
}

/** Edges that differ only in their port share one course. */
function laidOut(paths) {
  const graph = new dagre.graphlib.Graph().setGraph({
    rankdir: "BT",
    nodesep: 10,
    edgesep: 7,
    ranksep: 42,
    marginx: 8,
    marginy: 8,
  });
  const edges = new Map();
  for (const path of paths) {
    for (const step of [...path.steps, LOGITS]) graph.setNode(placeOf(step), nodeFor(step));
    for (const edge of edgesOf(path)) {
      edges.set(edge.key, { ...edge, value: path.value + (edges.get(edge.key)?.value ?? 0) });
      graph.setEdge(edge.from, edge.to, {});
    }
  }
  dagre.layout(graph);
  return { graph, edges };
}

const portOffset = (node, port) => (node.hasPorts ? ("qkv".indexOf(port) - 1) * 14 : 0);

/** Upright at each node and beside each row of nodes, and bending only in the gaps between rows. */
function course(graph, edge) {
  const [from, to] = [graph.node(edge.from), graph.node(edge.to)];
  const besideRows = graph
    .edge(edge.from, edge.to)
    .points.slice(1, -1)
    .filter((_, i) => i % 2);
  const reach = Math.max(from.height, to.height) / 2 - 4;
  let [x, y] = [from.x, from.y - from.height / 2];
  let text = `M${x},${y}`;
  const bendTo = (nextX, nextY) => {
    text += `C${x},${(y + nextY) / 2} ${nextX},${(y + nextY) / 2} ${nextX},${nextY}`;
    [x, y] = [nextX, nextY];
  };
  for (const point of besideRows) {
    bendTo(point.x, point.y + reach);
    text += `V${(y = point.y - reach)}`;
  }
  bendTo(to.x + portOffset(to, edge.port), to.y + to.height / 2);
  return text;
}

function edgeLine(d, value, widest) {
  return shape("path", {
    d,
    fill: "none",
    stroke: value < 0 ? data.colours.negative : data.colours.positive,
    "stroke-width": (THINNEST + ((THICKEST - THINNEST) * Math.abs(value)) / widest).toFixed(2),
    "stroke-dasharray": value < 0 ? "7 3" : null,
    "stroke-opacity": 0.85,
  });
}

function nodeBox(node, usedPorts) {
  const { step, x, y, width, height } = node;
  const top = y - height / 2;
  const label = Object.hasOwn(data.labels, step.name) ? data.labels[step.name] : null;
  const fill = label ? labelColour(label) : (FILLS[node.kind] ?? "#eceff2");
  const text = (words, dx, dy, look) => shape("text", { x: x + dx, y: top + dy, ...look }, words);
  const box = shape(
    "g",
    { class: "node", "data-name": step.name },
    shape("rect", { x: x - width / 2, y: top, width, height, rx: 6, fill, stroke: "#656d76" }),
    text(step.name, 0, 16.5, { "font-weight": "bold" }),
    node.under && text(node.under, 0, 31, { "font-size": 12 }),
    node.hasPorts && usedPorts.map((port) => text(port, portOffset(node, port), height - 5, { "font-size": 12 })),
  );
  if (step === LOGITS) return box;
  const action = () =>
    update({
      ...NO_NODE,
      path: null,
      through: step.name,
      node: step.name,
      at: known(step.at) ? String(step.at) : null,
    });
  return pressable(box, `${placeOf(step)}: ${described(step.name)}${label ? `, ${label}` : ""}`, action);
}

function diagramOf(paths) {
  const { graph, edges } = laidOut(paths);
  const widest = Math.max(...[...edges.values(), ...paths].map(({ value }) => Math.abs(value))) || 1;
  const lines = [...edges.values()].map((edge) => {
    edge.course = course(graph, edge);
    const title = shape("title", {}, `${edge.from} → ${edge.to}: ${signed(edge.value)} in the paths drawn`);
    return shape("g", { class: "edge", "data-key": edge.key }, title, edgeLine(edge.course, edge.value, widest));
  });
  const portsInto = (place) => [...new Set([...edges.values()].filter((e) => e.to === place).map((e) => e.port))];
  const boxes = new Map(graph.nodes().map((place) => [place, nodeBox(graph.node(place), portsInto(place))]));
  // dagre's own width leaves out an edge that passes outside every node.
  const across = graph.edges().flatMap((edge) => graph.edge(edge).points.map((point) => point.x));
  const [left, right] = [Math.min(8, ...across) - 8, Math.max(graph.graph().width - 8, ...across) + 8];
  const lit = shape("g", { class: "lit" });
  const look = { "font-family": "Helvetica, Arial, sans-serif", "font-size": LETTER_SIZE, "text-anchor": "middle" };
  const svg = shape(
    "svg",
    { viewBox: `${left} 0 ${right - left} ${graph.graph().height}`, fill: "#1f2328", ...look },
    lines,
    lit,
    [...boxes.values()],
  );
  return { svg, edges, lines, boxes, lit, widest };
}

let diagram = null;

/** A chosen path is drawn over the rest in its own sign and width, not in those of the sums along its edges. */
function drawPaths(listed) {
  const count = Math.min(listed.length, state.drawn ?? (innerWidth < 700 ? 6 : 12));
  const chosen = chosenPath();
  const paths = [...new Set([...listed.slice(0, count), ...(chosen ? [chosen] : [])])];
  Object.assign(byId("drawn"), { max: Math.max(1, listed.length), value: count });
  byId("drawn-count").textContent = `${count} of ${listed.length}`;
  if (!paths.length) {
    show(byId("legend"));
    return showPicture(note("There are no paths to draw."));
  }
  const key = paths.map((path) => path.path).join();
  if (diagram?.key !== key) diagram = { key, ...diagramOf(paths) };
  const { svg, edges, lines, boxes, lit, widest } = diagram;
  const places = chosen ? [...chosen.steps, LOGITS].map(placeOf) : [];
  const own = chosen ? edgesOf(chosen).map((edge) => edge.key) : [];
  for (const line of lines) {
    line.classList.toggle("faded", Boolean(chosen));
    line.setAttribute("visibility", own.includes(line.dataset.key) ? "hidden" : "visible");
  }
  for (const [place, box] of boxes) {
    box.classList.toggle("faded", Boolean(chosen) && !places.includes(place));
    box.classList.toggle("chosen", [state.node, state.through].includes(box.dataset.name));
  }
  show(
    lit,
    own.map((key) => edgeLine(edges.get(key).course, chosen.value, widest)),
  );
  showPicture(svg);
  bringIntoSight(chosen ? places.map((place) => boxes.get(place)) : [...svg.querySelectorAll(".chosen")]);
  const labels = new Set(paths.flatMap((path) => path.steps.map((step) => data.labels[step.name])).filter(Boolean));
  show(
    byId("legend"),
    "Read upward.",
    signKey("raises", "lowers"),
    chosen ? " The chosen path has its own sign and width." : " Width is the sum of the drawn paths.",
    [...labels].map((label) => [
      " ",
      element("span", { class: "label", style: `background:${labelColour(label)}` }, label),
    ]),
  );
}
