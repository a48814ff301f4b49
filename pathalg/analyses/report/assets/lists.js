// The tables: routes, groups and paths, and the small ones in the detail pane.

/**
 * A column is {title, cell, class, sortBy}, and a row's `options` are {key, open, chosen, related}.
 * The second click of a double click is ignored, since the first may have put another row under the pointer.
 */
function table(id, columns, records, options, foot) {
  const rows = records.map((record, i) => {
    const { key, open, chosen, related } = options(record, i);
    const cells = columns.map((column) => element("td", { class: column.class }, column.cell(record, i)));
    const row = element("tr", { class: related ? "related" : null, "data-focus": `${id} ${key}` }, cells);
    row.open = open;
    const click = (event) => event.detail < 2 && open(false);
    return open ? filled(row, { tabindex: -1, "aria-selected": Boolean(chosen), click }, []) : row;
  });
  const first = rows.find((row) => row.getAttribute("aria-selected") === "true") ?? rows.find((row) => row.open);
  if (first) first.tabIndex = 0;
  return element(
    "table",
    { id, role: first ? "grid" : null },
    element("thead", {}, element("tr", {}, columns.map(columnHeading))),
    element("tbody", {}, rows),
    foot &&
      element(
        "tfoot",
        {},
        element(
          "tr",
          {},
          columns.map((c) => element("td", { class: c.class }, foot[c.title])),
        ),
      ),
  );
}

function columnHeading({ title, class: kind, sortBy }) {
  const meaning = GLOSSARY.find(([word]) => word === title)?.[1];
  const attributes = { class: kind?.includes("words") ? "words" : null, title: meaning };
  if (!sortBy) return element("th", attributes, title);
  const order = { [title]: "ascending", [`-${title}`]: "descending" }[state.sort];
  const click = () => update({ sort: order === "ascending" ? `-${title}` : title }, true);
  return element(
    "th",
    { ...attributes, "aria-sort": order },
    element("button", { click, "data-focus": `sort ${title}` }, title),
  );
}

/** Values, each over a bar of its size. */
function valueColumn(records) {
  const largest = Math.max(...records.map((record) => Math.abs(record.value))) || 1;
  const bar = (value) => element("span", { class: "bar", style: `width:${(100 * Math.abs(value)) / largest}%` });
  const cell = ({ value }) => known(value) && element("span", { class: tone(value) }, signed(value), bar(value));
  return { title: "value", class: "value", cell };
}

const chip = (index) => element("span", { class: "chip" }, groupName(index));

/** The figures that only some results have. They go under a row's name, which leaves that room on a phone. */
function extraFigures({ standard_error: error, patch_effect: patch, restore_effect: restore }) {
  const figures = present([
    known(error) && `s.e.\u00a0${unsigned(error)}`,
    known(patch) && `patch\u00a0${signed(patch)}`,
    known(restore) && `restore\u00a0${signed(restore)}`,
  ]);
  return figures.length > 0 && element("span", { class: "note" }, figures.join(", "));
}

function groupTable() {
  const groupCell = (group, i) => [
    chip(i),
    " ",
    element("span", { class: "description" }, groupWords(i).description),
    element("span", { class: "note" }, group.members.map((member) => member.name).join(" ")),
  ];
  const patched = (group) => shareOfEffect(group.patched) ?? signed(group.patched);
  const sized = (group) => element("span", { class: tone(group.value) }, shareOfEffect(group.value));
  const columns = [
    { title: "group", class: "words", cell: groupCell },
    explanation.has_shares ? { title: "share", class: "share", cell: sized } : valueColumn(explanation.groups),
    { title: "patched", class: "patched", cell: patched },
  ];
  return table("groups", columns, explanation.groups, (_, i) => ({
    key: i,
    open: (inPlace) => choose({ group: i }, inPlace),
    chosen: i === state.group,
    related: chosenRoute()?.groups.includes(i),
  }));
}

function routeTable() {
  const [{ routes, remainder }, arrow] = [explanation, chosenArrow()];
  const routeCell = (route) => [route.groups.length ? route.groups.map(chip) : "no group", extraFigures(route)];
  const share = { title: "share", class: "share", cell: (route) => shareOfEffect(route.value) };
  const columns = present([
    { title: "route", class: "words", cell: routeCell },
    explanation.has_shares && share,
    valueColumn(routes),
  ]);
  const options = (route, i) => ({
    key: i,
    open: (inPlace) => choose({ route: i }, inPlace),
    chosen: i === state.route,
    related: arrow ? isOnRoute(arrow, route) : route.groups.includes(state.group),
  });
  const foot = { route: "all other routes", share: shareOfEffect(remainder), value: signed(remainder) };
  return table("routes", columns, routes, options, foot);
}

function explanationLists() {
  if (!explanation) return [heading("There is no explanation"), notice(data.unexplained)];
  return [
    explanation.notes.map((text) => notice(text)),
    changeTables(),
    heading("Groups"),
    groupTable(),
    heading("Routes"),
    note("A route is all the paths that cross each of its groups, and no other. Routes add up to the effect."),
    routeTable(),
    explanation.outside.map((line) => note(line)),
    sameBy(explanation.command, "the tables above"),
  ];
}

/** Components, each of which opens. */
function nodeTable(id, title, records, last) {
  const name = (record) => [code(record.node), element("span", { class: "note" }, component(record.node).about)];
  const columns = [{ title, class: "words", cell: name }, valueColumn(records), last];
  return table(id, columns, records, ({ node }) => ({
    key: node,
    open: (inPlace) => choose({ node }, inPlace),
    chosen: node === state.node,
  }));
}

/** Where the baseline is another model, paths start at each component that differs. */
function changeTables() {
  const { sources, repair } = explanation;
  const figure = (key) => ({ title: key, class: key, cell: (record) => known(record[key]) && signed(record[key]) });
  return [
    sources.length > 0 && [
      heading("Where the paths start"),
      nodeTable("sources", "source", sources, figure("patched")),
    ],
    repair && [
      heading("How the rest responds"),
      note(
        `What was taken out wrote ${signed(repair.lost)} straight to the logits. With the responses, that comes to ${signed(repair.total)}.`,
      ),
      nodeTable("responders", "through", repair.responders, figure("direct")),
    ],
  ];
}

/** The command that gives what is just above it. */
const sameBy = (command, what = "the table above. With a larger top, it lists more") => [
  note(`This command gives ${what}.`),
  copyable(command, "command"),
];

const unsearched = ({ command }) =>
  command && [note("The page lists none. This searches for them."), copyable(command, "command")];

const pathCell = (path) => [
  element(
    "span",
    { class: "path" },
    path.path.split(/(@\S+)/).map((part, i) => (i % 2 ? element("i", {}, part) : part)),
  ),
  extraFigures(path),
];

function pathTable(listed, all) {
  const columns = [
    { title: "#", cell: (path) => all.indexOf(path) + 1, sortBy: (path) => all.indexOf(path) },
    { title: "path", class: "words code", cell: pathCell, sortBy: (path) => path.path },
    { title: "order", cell: (path) => path.order, sortBy: (path) => path.order },
    { ...valueColumn(all), sortBy: (path) => path.value },
  ];
  const sortBy = columns.find(({ title }) => title === state.sort?.replace(/^-/, ""))?.sortBy ?? columns[0].sortBy;
  const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  const direction = state.sort?.startsWith("-") ? -1 : 1;
  const sorted = [...listed].sort((a, b) => direction * compare(sortBy(a), sortBy(b)));
  return table("paths", columns, sorted, (path) => ({
    key: path.path,
    open: (inPlace) => update({ path: path.path, ...NO_NODE }, inPlace),
    chosen: path.path === state.path,
  }));
}

function pathLists(listed) {
  const set = chosenSet() ?? ranking;
  const [all, searching] = [pathsOf(set), Boolean(state.search.trim())];
  const title = heading(set === ranking ? "The largest paths" : `The largest paths of ${setName()}`);
  if (!all.length && !searching && (set !== ranking || !ranking.notes)) return [title, unsearched(set)];
  if (!listed.length) {
    const again = link("List them all", () => choose({ search: "" }), "all");
    return [
      title,
      notice(searching ? ["None of the page's paths fits. ", again] : ["There are no paths. ", ranking.notes]),
    ];
  }
  const isOwn = all.includes(listed[0]);
  const coverage = isOwn
    ? `${counted(listed.length, "path")}${searching ? ` of the largest ${all.length}` : ""}, with ${signed(sumOf(listed))} of the total of ${signed(set.once ?? set.value)}.`
    : `None of the largest ${all.length} fits. These are from the page's other lists, which tell positions apart.`;
  return [
    title,
    set === ranking && isOwn && ranking.pattern && note("Of the set ", code(ranking.pattern)),
    element("p", { class: "note", id: "coverage" }, coverage),
    pathTable(listed, isOwn ? all : listed),
    !searching && sameBy(set.command),
  ];
}

/** In the main lists the arrow keys choose as they go. In the detail pane they only move, and Enter opens. */
function moveThroughRows(event) {
  const focused = document.activeElement.closest("tr[tabindex]");
  const rows = [...(focused?.closest("section") ?? byId("lists")).querySelectorAll("tr[tabindex]")];
  const from = rows.indexOf(focused ?? rows.find((row) => row.getAttribute("aria-selected") === "true"));
  const to = { ArrowDown: from + 1, ArrowUp: from - 1, Home: 0, End: rows.length - 1 }[event.key];
  const row = rows[Math.max(0, Math.min(rows.length - 1, to))];
  if (!row) return;
  event.preventDefault();
  row.focus();
  if (row.closest("#lists")) row.open(true);
}
