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

const shareColumn = hasShares ? [{ title: "share", cell: ({ value }) => known(value) && shareOfEffect(value) }] : [];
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

const routeCell = (route) => [route.groups.length ? route.groups.map(chip) : "no group", extraFigures(route)];

function explanationLists() {
  if (!explanation) return [element("h2", {}, "There is no explanation"), notice(data.unexplained)];
  const { routes, groups, remainder } = explanation;
  const arrow = chosenArrow();
  const groupCell = (group) => [
    group.description,
    element("span", { class: "note" }, group.members.map((m) => m.name).join(" ")),
  ];
  return [
    explanation.notes.map((text) => notice(text)),
    element("h2", {}, "Routes"),
    note("A route is all the paths that cross each of its groups, and no other. Routes add up to the effect."),
    table(
      "routes",
      [{ title: "route", class: "words", cell: routeCell }, ...shareColumn, valueColumn(routes)],
      routes,
      (route, i) => ({
        key: i,
        open: (inPlace) => choose({ route: i }, inPlace),
        chosen: i === state.route,
        related: arrow ? isOnRoute(arrow, route) : route.groups.includes(state.group),
      }),
      { route: "all other routes", share: shareOfEffect(remainder), value: signed(remainder) },
    ),
    element("h2", {}, "Groups"),
    table(
      "groups",
      [
        { title: "", cell: (_, i) => chip(i) },
        { title: "what it is", class: "words", cell: groupCell },
        valueColumn(groups),
      ],
      groups,
      (_, i) => ({
        key: i,
        open: (inPlace) => choose({ group: i }, inPlace),
        chosen: i === state.group,
        related: chosenRoute()?.groups.includes(i),
      }),
    ),
  ];
}

/** Whether a step is a component, or a neuron or feature of it. */
const isIn = (step, name) => step.name === name || (/^[mf]\d+$/.test(name) && step.name.startsWith(`${name}.`));

/** A word finds a step by its whole name, so that 9.1 does not find 9.10, or by its token or its group's name. */
function isFound(word, step) {
  const [, name, port, at] = word.match(/^([^:@]*)(?::([^@]*))?(?:@(.*))?$/);
  const named = !name || isIn(step, name.replace(/\.$/, "")) || (name.endsWith(".") && step.name.startsWith(name));
  const words = [data.labels[step.name], known(step.at) && tokenAt(step.at)].filter(Boolean);
  const spoken = !/^[a-z]*[\d.]+$/.test(word) && words.some((text) => text.toLowerCase().includes(word.toLowerCase()));
  return spoken || (named && (!port || port === step.port) && (!at || at === String(step.at)));
}

/** Largest first. */
function pathsListed() {
  const words = state.search.split(/\s+/).filter(Boolean);
  return pathsInScope()
    .filter((path) => !state.through || path.steps.some((step) => isIn(step, state.through)))
    .filter((path) => words.every((word) => path.steps.some((step) => isFound(word, step))));
}

const pathCell = (path) => [
  element(
    "span",
    { class: "path" },
    path.path.split(/(@\S+)/).map((part, i) => (i % 2 ? element("i", {}, part) : part)),
  ),
  extraFigures(path),
];

function pathTable(listed) {
  const all = pathsInScope();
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
  const route = chosenRoute();
  const whole = route ? route.value : ranking.total;
  const of = route ? "the route's" : ranking.pattern ? "the set's" : "the total of";
  return [
    element(
      "h2",
      {},
      route ? `Paths of route ${routeName(route)}` : "The largest paths",
      state.through && ` through ${state.through}`,
    ),
    ranking.pattern && note("Of the set ", code(ranking.pattern)),
    listed.length
      ? [
          element(
            "p",
            { class: "note", id: "coverage" },
            `${counted(listed.length, "path")}, with ${signed(sumOf(listed))} of ${of} ${signed(whole)}.`,
          ),
          pathTable(listed),
        ]
      : notice(
          ranking.paths.length
            ? ["None of the ranked paths fits. ", link("Show everything", showEverything)]
            : ["There are no paths. ", ranking.notes],
        ),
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
