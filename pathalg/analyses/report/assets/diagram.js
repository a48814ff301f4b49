// The diagram of the paths that are listed. dagre lays it out afresh for each set of them.

const [THINNEST, THICKEST] = [1, 8];
const [LINE, PORT_WIDTH] = [14, 14];
const [MOST_DRAWN, FEW_DRAWN] = [12, 4]; // paths, until the reader asks for another number
const LOGITS = { name: "logits", port: "", at: null };
const placeOf = (step) => (known(step.at) ? `${step.name}@${step.at}` : step.name);

/** A path's edges. Each has a key that the same edge has in any other path. */
function edgesOf(path) {
  const steps = [...path.steps, LOGITS];
  return steps.slice(1).map((step, i) => {
    const [from, to] = [placeOf(steps[i]), placeOf(step)];
    return { from, to, port: step.port, key: `${from} ${to} ${step.port}` };
  });
}

/** A component with several ports has a row for their letters. A numbered position shows the chosen row's token. */
function nodeFor(step) {
  const ports = component(step.name)?.ports ?? [];
  const token = typeof step.at === "number" && step.at >= 0 && tokenAt(step.at)?.trim();
  const under = known(step.at) && `@${step.at}${token ? ` ${[...token].slice(0, 10).join("")}` : ""}`;
  const across = (text) =>
    sum([...(text || "")].map((letter) => (letter > "\u2e7f" ? 15 : /[mwMW@]/.test(letter) ? 12.5 : 8)));
  const width = Math.max(44, 1.1 * across(step.name) + 10, across(under) + 6, PORT_WIDTH * ports.length + 4);
  const rows = Boolean(under) + (ports.length > 1);
  return { step, under, ports: ports.length > 1 ? ports : [], width, height: 23 + LINE * rows };
}

/** Edges that differ only in their port share one course. */
function laidOut(paths) {
  const spacing = { nodesep: 10, edgesep: 7, ranksep: 34, marginx: 8, marginy: 8 };
  const graph = new dagre.graphlib.Graph().setGraph({ rankdir: "BT", ...spacing });
  const edges = new Map();
  for (const path of paths) {
    for (const step of [...path.steps, LOGITS]) graph.setNode(placeOf(step), nodeFor(step));
    for (const edge of edgesOf(path)) {
      edges.set(edge.key, { ...edge, value: path.value + (edges.get(edge.key)?.value ?? 0) });
      graph.setEdge(edge.from, edge.to, {});
    }
  }
  dagre.layout(graph);
  // dagre's own width leaves out an edge that passes outside every node.
  const across = graph.edges().flatMap((edge) => graph.edge(edge).points.map((point) => point.x));
  const [left, right] = [Math.min(8, ...across) - 8, Math.max(graph.graph().width - 8, ...across) + 8];
  const look = { "font-family": FONT, "font-size": LETTER_SIZE, "text-anchor": "middle" };
  const frame = shape("svg", { viewBox: `${left} 0 ${right - left} ${graph.graph().height}`, ...look });
  return { graph, edges, frame };
}

const layouts = new Map();

function layoutOf(paths) {
  const key = [state.cue, state.row, ...paths.map((path) => path.path)].join();
  if (!layouts.has(key)) layouts.set(key, { key, ...laidOut(paths) });
  return layouts.get(key);
}

/** As many as can be read whole. Where even a few are too tall, as many as are narrow enough. */
function countToDraw(listed) {
  const counts = listed
    .slice(0, MOST_DRAWN)
    .map((_, i) => i + 1)
    .reverse();
  const fitting = (fits) => (count) => fits(layoutOf(listed.slice(0, count)).frame);
  const enough = counts.filter((count) => count >= Math.min(FEW_DRAWN, listed.length));
  return enough.find(fitting(fitsWhole)) ?? counts.find(fitting(fitsAcross)) ?? 1;
}

const portOffset = ({ ports }, port) => ports.length && (ports.indexOf(port) - (ports.length - 1) / 2) * PORT_WIDTH;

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
    stroke: value < 0 ? data.colours.lowers : data.colours.raises,
    "stroke-width": (THINNEST + ((THICKEST - THINNEST) * Math.abs(value)) / widest).toFixed(2),
    "stroke-dasharray": value < 0 ? "7 3" : null,
    "stroke-opacity": 0.85,
  });
}

function nodeBox(node, usedPorts) {
  const { step, x, y, width, height } = node;
  const { names, input, ink, muted } = data.colours;
  const [top, label, about] = [y - height / 2, own(data.labels, step.name), component(step.name)];
  const fill = label ? names[nameColour(label)] : (about?.fill ?? input);
  const text = (words, dx, dy, look) => shape("text", { x: x + dx, y: top + dy, fill: ink, ...look }, words);
  const box = shape(
    "g",
    { class: "node", "data-name": step.name },
    shape("rect", { x: x - width / 2, y: top, width, height, rx: 6, fill, stroke: muted }),
    text(step.name, 0, 16, { "font-weight": "bold" }),
    node.under && text(node.under, 0, 16 + LINE),
    node.ports.filter((port) => port && usedPorts.includes(port)).map((p) => text(p, portOffset(node, p), height - 6)),
  );
  if (step === LOGITS) return box;
  const at = known(step.at) ? String(step.at) : null;
  const action = () => goDown({ path: null, search: `through ${step.name}`, node: step.name, at, part: null });
  const name = `${placeOf(step)}: ${about.about}${label ? `, ${label}` : ""}`;
  return pressable(box, name, `box ${placeOf(step)}`, action);
}

/** A chosen path is drawn over the rest in its own sign and width, not in those of the sums along its edges. */
function drawPaths(listed) {
  const chosen = chosenPath();
  if (!listed.length && !chosen) {
    showLegend(null);
    return showPicture(note("There are no paths to draw."));
  }
  const names = [...new Set(listed.flatMap((path) => path.steps.map((step) => own(data.labels, step.name))))];
  showLegend({
    brief: chosen ? "The lit path has its own sign." : "Width is the sum of the paths.",
    names: present(names),
  });
  const count = Math.min(listed.length, state.drawn ?? countToDraw(listed));
  const paths = [...new Set([...listed.slice(0, count), ...(chosen ? [chosen] : [])])];
  Object.assign(byId("drawn"), { max: Math.max(1, listed.length), value: count });
  byId("drawn-count").textContent = `${count} of ${listed.length}`;

  const { key, graph, edges, frame } = layoutOf(paths);
  const widest = Math.max(...[...edges.values(), ...paths].map(({ value }) => Math.abs(value))) || 1;
  const [places, taken] = chosen
    ? [[...chosen.steps, LOGITS].map(placeOf), edgesOf(chosen).map((e) => e.key)]
    : [[], []];
  const lines = [...edges.values()]
    .filter((edge) => !taken.includes(edge.key))
    .map((edge) => {
      const title = shape("title", {}, `${edge.from} → ${edge.to}: ${signed(edge.value)} in the paths drawn`);
      return shape("g", { class: "edge" }, title, edgeLine(course(graph, edge), edge.value, widest));
    });
  const lit = taken.map((one) => edgeLine(course(graph, edges.get(one)), chosen.value, widest));
  const portsInto = (place) => [...edges.values()].filter((edge) => edge.to === place).map((edge) => edge.port);
  const boxes = new Map(graph.nodes().map((place) => [place, nodeBox(graph.node(place), portsInto(place))]));
  if (chosen) lines.forEach(fade);
  for (const [place, box] of boxes) {
    if (box.dataset.name === state.node) embolden(box);
    else if (chosen && !places.includes(place)) fade(box);
  }
  showPicture(filled(frame.cloneNode(), {}, [lines, shape("g", { class: "lit" }, lit), [...boxes.values()]]), key);
  bringIntoSight(chosen ? places.map((place) => boxes.get(place)) : [...stage.querySelectorAll(".chosen")]);

  const of = present([setName() ?? (ranking.pattern && `'${ranking.pattern}'`), state.search && `'${state.search}'`]);
  const drawn = `${counted(paths.length, "path")}${of.length ? ` of ${of.join(", ")}` : ""}, with ${signed(sumOf(paths))}.`;
  legend.shows = drawn + (chosen ? ` Lit: ${chosen.path}, ${signed(chosen.value)}` : "");
  legend.more = data.rule === "contrast" && portKey([...edges.values()].map((edge) => edge.port));
}
