// The detail pane: whatever is chosen, in words and figures, and what it opens into.

const heading = (...words) => element("h2", {}, words);
const subheading = (...words) => element("h3", {}, words);
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** A command on this page's question, in the language that the page was asked for in. */
function command(verb, pattern, options = {}) {
  const entries = Object.entries(options);
  if (data.command) {
    const flags = entries.map(([name, value]) => ` --${name} ${value}`).join("");
    const { model, question: asked } = data.command;
    return copyable(`pathalg ${verb} ${model}${pattern ? ` ${shellQuoted(pattern)}` : ""}${flags} ${asked}`, "command");
  }
  const keywords = entries.map(([name, value]) => `, ${name}=${JSON.stringify(value)}`).join("");
  return copyable(`pa.${verb}(run${pattern ? `, ${JSON.stringify(pattern)}` : ""}${keywords})`, "command");
}

const asPattern = (pattern) => [subheading("As a pattern"), copyable(pattern, "pattern")];

function mainFigure({ value, standard_error: error }) {
  return paragraph(
    element("span", { class: `figure ${tone(value)}` }, signed(value)),
    known(error) && ` ± ${unsigned(error)} (s.e.)`,
    hasShares && ` is ${shareOfEffect(value)} of the effect`,
  );
}

function experiments({ patch_effect: patch, restore_effect: restore }) {
  if (!known(patch)) return null;
  return [
    paragraph(`Patching moves the output by ${signed(patch)}, and restoring by ${signed(restore)}.`),
    note(VALUE_AND_PATCH),
  ];
}

function overview() {
  const dictionaries = Object.keys(data.components).filter((name) => component(name).kind === "dictionary");
  const explained = state.view === "explanation" && explanation;
  return [
    heading("How to read this"),
    paragraph(
      "A ",
      element("b", {}, "path"),
      " is one way from the input to the logits, through some heads and MLPs. Its ",
      element("b", {}, "value"),
      " is its exact share of the output.",
    ),
    explained
      ? [
          paragraph(
            "Single paths are small, so heads and MLPs that do one job are put in ",
            element("b", {}, "groups"),
            ", and paths are added up by the groups that they cross.",
          ),
          element(
            "ul",
            {},
            element("li", {}, "Choose a route to see its largest paths."),
            element("li", {}, "Choose a group to see its heads or MLPs."),
            element("li", {}, "Open a head for its attention, and an MLP for its neurons."),
          ),
        ]
      : [
          paragraph(
            "Choose a path to follow it step by step, or a box in the diagram to keep only the paths through it.",
          ),
          ranking.paths.length > 0 && note(`The set has ${ranking.size}. `, ranking.notes.join(" ")),
          ranking.paths.some((path) => known(path.patch_effect)) && note(VALUE_AND_PATCH),
        ],
    paragraph(
      "Escape goes back up, and the ",
      link("glossary", () => byId("glossary").showModal()),
      " has every word and symbol.",
    ),
    !explanation && state.view === "paths" && notice("There is no explanation. ", data.unexplained),
    question.notes.map((text) => notice(text)),
    dictionaries.length > 0 && [
      subheading("Dictionaries"),
      paragraph(dictionaries.map((name) => [link(name, () => openNode(name)), " "])),
    ],
    element(
      "details",
      {},
      element("summary", {}, "The question in full"),
      question.lines.map((line) => note(line)),
    ),
  ];
}

function routeDetail(route) {
  const covered = sumOf(route.paths);
  const open = (path) => () => update({ view: "paths", path: path.path, search: "", through: null });
  const group = (i) =>
    element(
      "div",
      {},
      chip(i),
      link(explanation.groups[i].description, () => choose({ view: "explanation", group: i })),
    );
  const source = `the ${ranking.paths.length} largest${ranking.pattern ? ` in '${ranking.pattern}'` : ""}`;
  return [
    heading(`Route ${routeName(route)}`),
    mainFigure(route),
    experiments(route),
    route.groups.length ? route.groups.map(group) : paragraph("These are the paths that cross none of the groups."),
    subheading("Its largest paths"),
    element(
      "p",
      { class: "note", id: "route-coverage" },
      route.paths.length
        ? `These are its ${counted(route.paths.length, "path")} among ${source}. They carry ${signed(covered)}, or ${percent(covered, route.value)} of the route.`
        : `None of its paths is among ${source}.`,
    ),
    route.paths.length > 0 &&
      state.view === "explanation" &&
      table(
        "route-paths",
        [{ title: "path", class: "words code", cell: pathCell }, valueColumn(route.paths)],
        route.paths,
        (path) => ({ key: path.path, open: open(path) }),
      ),
    subheading("To list more"),
    command("rank", route.pattern, { top: 40 }),
    asPattern(route.pattern),
  ];
}

function groupDetail(group) {
  const name = (member) => [code(member.name), " ", described(member.name)];
  return [
    heading(`Group ${group.name}: ${group.description}`),
    mainFigure(group),
    group.lines.length > 0 &&
      element(
        "ul",
        {},
        group.lines.map((line) => element("li", {}, line)),
      ),
    group.lines.some((line) => line.includes(" / ")) && note("Attention is given in the prompt / in the baseline."),
    group.lines.length > 0 && question.rows > 1 && note("The tokens named here are those of row 0."),
    subheading("Its members"),
    table(
      "members",
      [{ title: "member", class: "words", cell: name }, valueColumn(group.members)],
      group.members,
      (member) => ({
        key: member.name,
        open: () => openNode(member.name, member.at),
      }),
    ),
    note("A path that crosses two members counts for both, so these need not add up to the group."),
    asPattern(group.pattern),
  ];
}

function arrowDetail(arrow) {
  const entered = arrow.port ? `, which they enter by a ${PORTS[arrow.port]}` : "";
  return [
    heading(arrowName(arrow)),
    mainFigure(arrow),
    paragraph(`This is the sum of the paths that go from the one to the other${entered}, with no group between.`),
  ];
}

function formulaOf(path) {
  const pieces = path.formula.split(/(\^\{.*?\}|_[A-Za-z]+)/).map((piece) => {
    if (piece.startsWith("^")) return element("sup", {}, piece.slice(2, -1));
    return piece.startsWith("_") ? element("sub", {}, piece.slice(1)) : piece;
  });
  return element("p", { class: "formula" }, pieces);
}

function pathDetail(path) {
  const step = ({ name, port, at, shown_at: shownAt }) =>
    element(
      "li",
      {},
      link(code(name), () => openNode(name, shownAt)),
      ` ${described(name)}`,
      port && `, by its ${PORTS[port]}`,
      known(at) && `, at ${placeInWords(at)}`,
    );
  return [
    heading(`A path of order ${path.order}`),
    copyable(path.path, "pattern"),
    mainFigure(path),
    path.by_row && element("p", { id: "in-row" }, `In row ${state.row} it is ${signed(path.by_row[state.row])}.`),
    experiments(path),
    element("ol", {}, path.steps.map(step)),
    attentionAlong(path),
    subheading("Formula"),
    formulaOf(path),
    note(LETTERS),
  ];
}

function partTable(parts, title, options) {
  const name = (part) => [code(part.node), known(tokenAt(part.at)) && ` at ${quoted(tokenAt(part.at))}`];
  return table("parts", [{ title, class: "words", cell: name }, valueColumn(parts)], parts, (part) => ({
    key: part.node,
    ...options(part),
  }));
}

function headDetail(name, { positions, parts }) {
  const at = positions.find((position) => String(position) === state.at) ?? positions[0];
  const change = (event) => update({ at: event.target.value });
  const option = (position) =>
    element(
      "option",
      { value: position, selected: position === at ? "" : null },
      `@${position}: ${placeInWords(position)}`,
    );
  return [
    positions.length > 1 &&
      paragraph(
        element("label", {}, "From ", element("select", { change, "data-focus": "at" }, positions.map(option))),
      ),
    known(at) && attentionFrom(name, at),
    subheading("Where paths enter it"),
    partTable(parts, "through", () => ({})),
  ];
}

function unitsDetail(name, { kind, parts }) {
  const unit = kind === "mlp" ? "neuron" : "feature";
  return [
    subheading(`Its largest ${unit}s`),
    partTable(parts, unit, (part) => ({ open: () => update({ part: part.node }), chosen: part.node === state.part })),
    subheading("To list more"),
    command("nodes", null, { split: name, top: 200 }),
  ];
}

function nodeDetail(name) {
  const node = component(name);
  const part = node.parts.find((one) => one.node === state.part);
  if (part) {
    return [
      heading(code(part.node)),
      mainFigure(part),
      paragraph("This is the sum of all paths through it", known(part.at) && ` at ${placeInWords(part.at)}`, "."),
      subheading("To see what it raises and lowers"),
      command("decode", `through ${part.node}`),
      asPattern(`through ${part.node}`),
    ];
  }
  const crossing = ranking.paths.filter((path) => path.steps.some((step) => isIn(step, name)));
  const showPaths = () => choose({ view: "paths", through: name, node: name, at: state.at, search: "" });
  return [
    heading(code(name), `: ${described(name)}`),
    mainFigure(node),
    note(
      `This is the sum of all the model's paths through ${node.kind === "dictionary" ? "its features" : "it"}, at any position. `,
      crossing.length > 0 &&
        state.through !== name &&
        link(`Show the ${counted(crossing.length, "ranked path")}`, showPaths),
    ),
    node.kind === "head" && headDetail(name, node),
    ["mlp", "dictionary"].includes(node.kind) && node.parts.length > 0 && unitsDetail(name, node),
    asPattern(`through ${name}${node.kind === "dictionary" ? "._" : ""}`),
  ];
}

function detail() {
  if (!isChoosing()) return overview();
  const [path, route, group, arrow] = [chosenPath(), chosenRoute(), chosenGroup(), chosenArrow()];
  const node = state.node ?? (path ? null : state.through);
  const trail = present([
    route && `route ${routeName(route)}`,
    group && `group ${group.name}`,
    path && "path",
    node,
    state.part,
  ]);
  return [
    element(
      "div",
      { class: "trail" },
      element("span", { class: "note" }, trail.join(" › ")),
      element("button", { click: goUp, "data-focus": "back" }, "Back"),
    ),
    node
      ? nodeDetail(node)
      : path
        ? pathDetail(path)
        : route
          ? routeDetail(route)
          : group
            ? groupDetail(group)
            : arrow && arrowDetail(arrow),
  ];
}
