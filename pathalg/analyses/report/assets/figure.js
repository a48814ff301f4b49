// The explanation's figure. Graphviz drew it, with the ids g0, g1, … for groups and a0, a1, … for arrows.

const groupName = (index) => explanation.groups[index].name;
const groupWords = (index) => chosenRow().groups[index];
const routeName = (route) => route.groups.map(groupName).join(" → ") || "no group";
const arrowName = ({ from, to }) =>
  `${known(from) ? groupName(from) : "the input"} → ${known(to) ? groupName(to) : "the logits"}`;

/** The route, group or arrow that is chosen, in words. */
function setName() {
  if (chosenRoute()) return `route ${routeName(chosenRoute())}`;
  return chosenGroup() ? `group ${groupName(state.group)}` : chosenArrow() && `arrow ${arrowName(chosenArrow())}`;
}

/** A route's paths go from each of its groups to the next, and so to the logits. */
function hopsOf(route) {
  const stops = [null, ...route.groups, null];
  return stops.slice(1).map((to, i) => ({ from: stops[i], to }));
}

const joinsTheSame = (a, b) => a.from === b.from && a.to === b.to;
const isOnRoute = (arrow, route) => hopsOf(route).some((hop) => joinsTheSame(hop, arrow));
const parsedSvg = (text) =>
  document.importNode(new DOMParser().parseFromString(text, "image/svg+xml").documentElement, true);

/** The first form that can be read whole, or else the first that is narrow enough, or else the narrowest. */
function bestForm() {
  const forms = chosenRow().figures.map(parsedSvg);
  const narrowest = [...forms].sort((a, b) => a.viewBox.baseVal.width - b.viewBox.baseVal.width)[0];
  return forms.find(fitsWhole) ?? forms.find(fitsAcross) ?? narrowest;
}

/** Graphviz placed the words for the font that it had, which may not be the reader's. */
function centreWords(box) {
  const { x, width } = outlines(box)[0].getBBox();
  for (const text of box.querySelectorAll("text")) filled(text, { x: x + width / 2, "text-anchor": "middle" }, []);
}

/** For a hop that has no arrow of its own. It bows to the left, behind the boxes. */
function dottedLine(from, to) {
  const [[a, b], { ink }] = [[from, to].map((box) => box.getBBox()), data.colours];
  const [side, start, end] = [Math.max(2, Math.min(a.x, b.x) - 45), a.y + a.height / 2, b.y + b.height / 2];
  const look = { fill: "none", stroke: ink, "stroke-width": 2, "stroke-dasharray": "1 5", "stroke-linecap": "round" };
  return shape("path", { class: "hop", d: `M${a.x},${start}C${side},${start} ${side},${end} ${b.x},${end}`, ...look });
}

function sharesInWords() {
  if (!explanation.has_shares) return `Percentages are of ${signed(explanation.scale)}, not of the effect.`;
  return `Percentages are shares of the ${account.effect < 0 ? "negative " : ""}${account.n_rows > 1 ? "mean " : ""}effect.`;
}

function drawFigure() {
  if (!chosenRow().figures) {
    showLegend(null);
    return showPicture(notice(chosenRow().undrawn ?? "There is no explanation to draw."));
  }
  const [route, group, arrow, set] = [chosenRoute(), chosenGroup(), chosenArrow(), chosenSet()];
  showLegend({
    brief: sharesInWords(),
    shows: set ? `Lit: ${setName()}, ${signed(set.value)}` : `The groups of its explanation (${explanation.verdict})`,
    more: [
      "An arrow is all that goes from one group to the next, also by parts that are not shown.",
      route && "A dotted line is one that is too small to draw.",
      portKey(explanation.arrows.map((one) => one.port)),
      "↑ ↓: the tokens that a group raises and lowers.",
    ],
    names: [],
  });
  const figure = bestForm();
  showPicture(figure, `figure ${state.cue}`);
  const boxOf = (index, end) => figure.getElementById(known(index) ? `g${index}` : end);
  for (const box of figure.querySelectorAll(".node[id^=g], #input, #output")) centreWords(box);

  const lit = route?.groups ?? (group ? [state.group] : arrow && [arrow.from, arrow.to].filter(known));
  explanation.groups.forEach(({ name }, i) => {
    pressable(boxOf(i), `Group ${name}: ${groupWords(i).description}`, `box ${i}`, () => choose({ group: i }));
    if (lit) (lit.includes(i) ? embolden : fade)(boxOf(i));
  });
  const isLit = (one) =>
    route ? isOnRoute(one, route) : group ? [one.from, one.to].includes(state.group) : one === arrow;
  explanation.arrows.forEach((one, i) => {
    const line = figure.getElementById(`a${i}`);
    pressable(line, `${arrowName(one)}: ${signed(one.value)}`, `arrow ${i}`, () => choose({ arrow: i }));
    if (lit && !isLit(one)) fade(line);
  });
  for (const hop of route ? hopsOf(route) : []) {
    if (explanation.arrows.some((one) => joinsTheSame(one, hop))) continue;
    boxOf(null, "input").before(dottedLine(boxOf(hop.from, "input"), boxOf(hop.to, "output")));
  }
  bringIntoSight((lit ?? []).map((i) => boxOf(i)));
}
