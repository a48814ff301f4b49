// What is chosen. It is kept in the address, so that a reload, a link and the Back button all find it again.

const OPENING = {
  view: data.accounts[0].explanation && !data.accounts[0].ranking.pattern ? "explanation" : "paths",
  cue: 0, // which account is shown
  row: 0,
  route: null, // these three are indices into the explanation's lists
  group: null,
  arrow: null,
  path: null, // as it is printed
  node: null, // a component that is open
  at: null, // the position that an open head attends from
  part: null, // a neuron, expert or feature of the open component, with its position
  search: "",
  sort: null, // a column, with "-" before it for descending
  drawn: null,
};
const NO_NODE = { node: null, at: null, part: null };
const NOTHING_CHOSEN = { route: null, group: null, arrow: null, path: null, ...NO_NODE };

let state, account, explanation, ranking;
let trail = []; // the states that led down to this one, each with what had the focus

function adopt(next) {
  state = next;
  account = data.accounts[state.cue];
  ({ explanation, ranking } = account);
}

const component = (name) => own(account.components, name);
const chosenRow = () => account.rows[state.row];
const rowNumber = () => state.row + 1;
const chosenRoute = () => explanation?.routes[state.route];
const chosenGroup = () => explanation?.groups[state.group];
const chosenArrow = () => explanation?.arrows[state.arrow];
const chosenSet = () => chosenRoute() ?? chosenGroup() ?? chosenArrow();
const chosenPath = () => own(account.paths, state.path);
const pathsOf = (set) => set.paths.map((text) => account.paths[text]);
const isChoosing = () => Object.keys(NOTHING_CHOSEN).some((name) => known(state[name]));

/** An address may be old or mistyped, so whatever this page lacks is dropped. */
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const index = (name, list) => (/^\d+$/.test(given.get(name)) && list?.[+given.get(name)] ? +given.get(name) : null);
  const cue = index("cue", data.accounts) ?? 0;
  const { explanation: lists, rows, paths, components } = data.accounts[cue];
  const key = (name, table) => (own(table, given.get(name)) ? given.get(name) : null);
  trail = history.state ?? [];
  adopt({
    view: ["explanation", "paths"].includes(given.get("view")) ? given.get("view") : OPENING.view,
    cue,
    row: index("row", rows) ?? 0,
    route: index("route", lists?.routes),
    group: index("group", lists?.groups),
    arrow: index("arrow", lists?.arrows),
    path: key("path", paths),
    node: key("node", components),
    at: given.get("at"),
    part: given.get("part"),
    search: given.get("search") ?? "",
    sort: given.get("sort"),
    drawn: Math.max(0, parseInt(given.get("drawn"))) || null,
  });
}

/** A choice is a step in the history. `inPlace` is for what changes with every key, such as a search. */
function update(changes, inPlace = false, focus = undefined) {
  adopt({ ...state, ...changes });
  const entries = Object.entries(state).filter(([name, value]) => value !== OPENING[name]);
  const address = `#${new URLSearchParams(entries)}`;
  if (location.protocol !== "about:" && address !== (location.hash || "#")) {
    history[inPlace ? "replaceState" : "pushState"](trail, "", address);
  }
  render(focus);
}

/** Choose something in place of all that is chosen. */
function choose(changes, inPlace) {
  trail = [];
  update({ ...NOTHING_CHOSEN, ...changes }, inPlace);
}

/** Go down from what is shown, in a way that `goUp` undoes. */
function goDown(changes) {
  trail = [...trail, { state, focus: document.activeElement.dataset?.focus }];
  update(changes);
}

function goUp() {
  const last = trail.at(-1);
  trail = trail.slice(0, -1);
  if (last) update({ ...last.state, row: state.row }, false, last.focus);
  else if (state.part) update({ part: null });
  else if (state.node) update(NO_NODE);
  else if (state.path) update({ path: null });
  else choose({ search: "" });
}

const openNode = (node, at = null) => goDown({ node, at: known(at) ? String(at) : null, part: null });
const chooseCue = (cue) => choose({ ...OPENING, view: state.view, cue });
const startAgain = () => choose(OPENING);
