// The explanation's figure. Graphviz drew it, with the ids g0, g1, … for groups and a0, a1, … for arrows.

const groupName = (index) => explanation.groups[index].name;
const routeName = (route) => route.groups.map(groupName).join(" → ") || "no group";
const arrowName = ({ from, to }) =>
  `${known(from) ? groupName(from) : "the input"} → ${known(to) ? groupName(to) : "the logits"}`;

function parsedFigure() {
  const parsed = new DOMParser().parseFromString(explanation.figure, "image/svg+xml");
  const svg = document.importNode(parsed.documentElement, true);
  for (const title of svg.querySelectorAll("title")) title.remove();
  explanation.groups.forEach((group, i) => {
    pressable(svg.getElementById(`g${i}`), `Group ${group.name}: ${group.description}`, () => choose({ group: i }));
  });
  explanation.arrows.forEach((arrow, i) => {
    const line = svg.getElementById(`a${i}`);
    if (line) pressable(line, `${arrowName(arrow)}: ${signed(arrow.value)}`, () => choose({ arrow: i }));
  });
  return svg;
}

/** Whether a route's paths can take an arrow. They go from each of its groups to the next, and so to the logits. */
function isOnRoute({ from, to }, route) {
  const stops = [null, ...route.groups, null];
  return stops.slice(1).some((stop, i) => stops[i] === from && stop === to);
}

let figure = null;

function drawFigure() {
  if (!explanation?.figure) {
    show(byId("legend"));
    return showPicture(notice(explanation?.undrawn ?? "There is no explanation to draw."));
  }
  figure ??= parsedFigure();
  const [route, group, arrow] = [chosenRoute(), chosenGroup(), chosenArrow()];
  const litGroups = route?.groups ?? (group ? [state.group] : arrow && [arrow.from, arrow.to]);
  const isLit = (one) =>
    route ? isOnRoute(one, route) : group ? [one.from, one.to].includes(state.group) : one === arrow;
  explanation.groups.forEach((_, i) => {
    const { classList } = figure.getElementById(`g${i}`);
    classList.toggle("faded", Boolean(litGroups) && !litGroups.includes(i));
    classList.toggle("chosen", i === state.group);
  });
  explanation.arrows.forEach((one, i) => {
    figure.getElementById(`a${i}`)?.classList.toggle("faded", Boolean(litGroups) && !isLit(one));
  });
  showPicture(figure);
  bringIntoSight((litGroups ?? []).filter(known).map((i) => figure.getElementById(`g${i}`)));
  show(
    byId("legend"),
    "Read upward.",
    signKey("adds to the effect", "takes from it"),
    " An arrow is all that goes from one group to the next, also by way of parts that are not shown.",
    " It enters by a query (q), key (k) or value (v).",
  );
}

const signKey = (positive, negative) => [
  element("span", { class: "swatch" }),
  positive,
  element("span", { class: "swatch dashed" }),
  `${negative}.`,
];
