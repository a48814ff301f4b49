// What is chosen. It is kept in the address, so that a reload, a link and the Back button all find it again.

const OPENING = {
  view: explanation && !ranking.pattern ? "explanation" : "paths",
  route: null, // these three are indices into the explanation's lists
  group: null,
  arrow: null,
  path: null, // as it is printed
  through: null, // a component that the listed paths must cross
  node: null, // a component that is open
  at: null, // the position that an open head attends from
  part: null, // a neuron or feature of the open component, with its position
  row: 0,
  search: "",
  sort: null, // a column, with "-" before it for descending
  drawn: null,
};
const NOTHING_CHOSEN = Object.fromEntries(
  ["route", "group", "arrow", "path", "through", "node", "at", "part"].map((name) => [name, null]),
);
const NO_NODE = { node: null, at: null, part: null };
let state = { ...OPENING };

const component = (name) => (Object.hasOwn(data.components, name) ? data.components[name] : null);
const chosenRoute = () => explanation?.routes[state.route];
const chosenGroup = () => explanation?.groups[state.group];
const chosenArrow = () => explanation?.arrows[state.arrow];
const pathsInScope = () => (chosenRoute() ?? ranking).paths;
const chosenPath = () => pathsInScope().find((path) => path.path === state.path);
const isChoosing = () => Object.keys(NOTHING_CHOSEN).some((name) => known(state[name]));

/** An address may be old or mistyped, so whatever this page lacks is dropped. */
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const index = (name, list) => (/^\d+$/.test(given.get(name)) && list?.[+given.get(name)] ? +given.get(name) : null);
  const named = (name) => (component(given.get(name)) ? given.get(name) : null);
  state = {
    view: ["explanation", "paths"].includes(given.get("view")) ? given.get("view") : OPENING.view,
    route: index("route", explanation?.routes),
    group: index("group", explanation?.groups),
    arrow: index("arrow", explanation?.arrows),
    path: given.get("path"),
    through: named("through"),
    node: named("node"),
    at: given.get("at"),
    part: given.get("part"),
    row: index("row", data.rows) ?? 0,
    search: given.get("search") ?? "",
    sort: given.get("sort"),
    drawn: Math.max(0, parseInt(given.get("drawn"))) || null,
  };
  if (!chosenPath()) state.path = null;
}

/** A choice is a step in the history. `inPlace` is for what changes with every key, such as a search. */
function update(changes, inPlace = false) {
  state = { ...state, ...changes };
  const entries = Object.entries(state).filter(([name, value]) => value !== OPENING[name]);
  const address = `#${new URLSearchParams(entries)}`;
  if (location.protocol !== "about:" && address !== (location.hash || "#")) {
    history[inPlace ? "replaceState" : "pushState"](null, "", address);
  }
  render();
}

const choose = (changes, inPlace) => update({ ...NOTHING_CHOSEN, ...changes }, inPlace);
const openNode = (node, at = null) => update({ node, at: known(at) ? String(at) : null, part: null });
const showEverything = () => choose({ search: "", sort: null, drawn: null });

/** Undo the last step down. */
function goUp() {
  if (state.part) update({ part: null });
  else if (state.node && state.node !== state.through) update(NO_NODE);
  else if (state.path) update({ path: null, ...NO_NODE });
  else if (state.through) update({ through: null, ...NO_NODE });
  else if (state.view === "paths" && chosenRoute()) update({ view: "explanation", search: "" });
  else showEverything();
}
