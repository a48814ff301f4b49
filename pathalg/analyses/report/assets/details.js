// The detail pane: whatever is chosen, in words and figures, and what it opens into.

const asPattern = (pattern) => [subheading("As a pattern"), copyable(pattern, "pattern")];
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

function mainFigure({ value, standard_error: error }) {
  return paragraph(
    element("span", { class: `figure ${tone(value)}` }, signed(value)),
    known(error) && ` ± ${unsigned(error)} (s.e.)`,
    explanation?.has_shares && ` is ${shareOfEffect(value)} of the effect`,
  );
}

function experiments({ patch_effect: patch, restore_effect: restore, patched }) {
  if (!known(patch)) return null;
  const mean = known(patched) && ` So it is patched at ${shareOfEffect(patched) ?? signed(patched)}.`;
  const words = `In the real model, patching it moves the score by ${signed(patch)}, and restoring it by ${signed(restore)}.`;
  return element("p", { id: "experiments", title: VALUE_AND_PATCH }, words, mean);
}

function answerTable() {
  const rows = explanation.answers.map(([token, value]) => ({ token, value }));
  const columns = [{ title: "token", class: "words", cell: (row) => row.token }, valueColumn(rows)];
  return [heading("The effect, by the target's tokens"), table("answers", columns, rows, (_, key) => ({ key }))];
}

function overview() {
  const dictionaries = Object.keys(account.components).filter((name) => component(name).is_dictionary);
  const bold = (word) => element("b", {}, word);
  const guide =
    state.view === "explanation" && explanation
      ? [
          paragraph(
            "Single paths are small, so heads and MLPs that do one job are put in ",
            bold("groups"),
            ", and paths are added up by the groups that they cross. Each group is also ",
            bold("patched"),
            " in the real model, to test its share.",
          ),
          paragraph("Choose a group, a route or an arrow. Open a head for its attention, and an MLP for its parts."),
        ]
      : [
          paragraph("Choose a path to follow it step by step, or a box in the diagram to keep the paths through it."),
          ranking.paths.length > 0 && note(`The set has ${ranking.size}. `, ranking.notes.join(" ")),
          pathsOf(ranking).some((path) => known(path.patch_effect)) && note(VALUE_AND_PATCH),
        ];
  return [
    cuesOfRow().length > 0 && cueTable(),
    data.reply.length > 0 && replyTable(),
    explanation?.answers && answerTable(),
    heading("How to read this"),
    paragraph(
      "A ",
      bold("path"),
      " is one way from the input to the logits, through some heads and MLPs. Its ",
      bold("value"),
      " is its exact part of the score.",
    ),
    guide,
    paragraph(
      "Escape goes back up, and the ",
      link("glossary", () => byId("glossary").showModal(), "glossary"),
      " explains the words and symbols.",
    ),
    !explanation && state.view === "paths" && notice("There is no explanation. ", data.unexplained),
    account.notes.map((text) => notice(text)),
    dictionaries.length > 0 && [
      subheading("Dictionaries"),
      paragraph(dictionaries.map((name) => [link(name, () => openNode(name), name), " "])),
    ],
    element(
      "details",
      {},
      element("summary", {}, "The question in full"),
      account.lines.map((line) => note(line)),
    ),
  ];
}

/** Of a route, a group or an arrow. In the view of paths they are in the main list. */
function largestPaths(set) {
  const paths = pathsOf(set);
  const [covered, whole] = [sumOf(paths), set.once ?? set.value];
  const open = (path) => () => goDown({ view: "paths", path: path.path, search: "" });
  const columns = [{ title: "path", class: "words code", cell: pathCell }, valueColumn(paths)];
  const coverage = `These carry ${signed(covered)}${whole ? `, or ${percent(covered, whole)} of it` : ""}.`;
  return [
    set.command &&
      state.view === "explanation" && [
        subheading("Its largest paths"),
        paths.length > 0
          ? [
              element("p", { class: "note", id: "set-coverage" }, coverage),
              table("set-paths", columns, paths, (path) => ({ key: path.path, open: open(path) })),
              sameBy(set.command),
            ]
          : unsearched(set),
      ],
    set.pattern && asPattern(set.pattern),
  ];
}

function groupLink(i) {
  const open = () => goDown({ ...NOTHING_CHOSEN, view: "explanation", group: i });
  return element("p", { class: "group-link" }, chip(i), " ", link(groupWords(i).description, open, `group ${i}`));
}

const routeDetail = (route) => [
  heading(capitalised(setName())),
  mainFigure(route),
  experiments(route),
  route.groups.length ? route.groups.map(groupLink) : paragraph("These are the paths that cross none of the groups."),
  largestPaths(route),
];

function groupDetail(group) {
  const { description, lines } = groupWords(state.group);
  const name = (member) => [code(member.name), " ", component(member.name).about];
  const columns = [{ title: "member", class: "words", cell: name }, valueColumn(group.members)];
  const options = (member) => ({ key: member.name, open: () => openNode(member.name, member.at) });
  const item = (line) => element("li", {}, line);
  return [
    heading(`Group ${group.name}: ${description}`),
    mainFigure(group),
    experiments(group),
    lines.length > 0 && element("ul", {}, lines.map(item)),
    lines.some((line) => /%\s\/\s/.test(line)) && note("Attention is given in the prompt / in the baseline."),
    state.row > 0 && note("What a group attends to and raises is summed up for row 1. Open a head for this row's."),
    subheading("Its members"),
    table("members", columns, group.members, options),
    note("A path that crosses two members counts for both, so these need not add up to the group."),
    largestPaths(group),
  ];
}

function arrowDetail(arrow) {
  const entered = arrow.port ? `, which they enter by a ${portInWords(arrow.port)}` : "";
  return [
    heading(capitalised(setName())),
    mainFigure(arrow),
    paragraph(
      `This is the sum of the paths that go from the one to the other${entered}, with no group between.`,
      known(arrow.once) &&
        ` Some paths take it more than once, or lie in two groups at a time. Counting each once, as the pattern does, gives ${signed(arrow.once)}.`,
    ),
    [arrow.from, arrow.to].filter(known).map(groupLink),
    largestPaths(arrow),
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
      link(code(name), () => openNode(name, shownAt), `step ${name}`),
      ` ${component(name).about}`,
      port && `, by its ${portInWords(port)}`,
      known(at) && `, at ${placeInWords(at)}`,
    );
  return [
    heading(`A path of order ${path.order}`),
    copyable(path.path, "pattern"),
    mainFigure(path),
    path.by_row && element("p", { id: "in-row" }, `In row ${rowNumber()} it is ${signed(path.by_row[state.row])}.`),
    experiments(path),
    element("ol", {}, path.steps.map(step)),
    attentionAlong(path),
    subheading("Formula"),
    formulaOf(path),
    note(LETTERS),
  ];
}

function headDetail(name, { positions }) {
  const at = positions.find((position) => String(position) === state.at) ?? positions[0];
  const change = (event) => update({ at: event.target.value });
  const option = (position) => {
    const attributes = { value: position, selected: position === at ? "" : null };
    return element("option", attributes, `@${position}: ${placeInWords(position)}`);
  };
  const menu = element("select", { change, "data-focus": "at" }, positions.map(option));
  return [positions.length > 1 && labelled("From", menu), known(at) && attentionFrom(name, at)];
}

/** Of a component's ports, or of its parts, which open. */
function insideTable({ title, column, rows, command }) {
  const name = (row) => [code(row.node), known(tokenAt(row.at)) && ` at ${quoted(tokenAt(row.at))}`, extraFigures(row)];
  const columns = [{ title: column, class: "words", cell: name }, valueColumn(rows)];
  const options = (row) => ({ key: row.node, open: row.command && (() => goDown({ part: row.node })) });
  return [
    subheading(title),
    table(column === "through" ? "ports" : "parts", columns, rows, options),
    sameBy(command, rows.length < 12 ? "the table above" : undefined),
  ];
}

const partDetail = (part) => [
  heading(code(part.node)),
  mainFigure(part),
  paragraph("This is the sum of all paths through it", known(part.at) && ` at ${placeInWords(part.at)}`, "."),
  subheading("To see what it raises and lowers"),
  copyable(part.command, "command"),
  asPattern(`through ${part.node}`),
];

function nodeDetail(name) {
  const node = component(name);
  const part = node.tables.flatMap((one) => one.rows).find((row) => row.command && row.node === state.part);
  if (part) return partDetail(part);
  const search = `through ${name}`;
  const isCrossed = Object.values(account.paths).some((path) => path.steps.some((step) => isIn(step, name)));
  const showPaths = () => goDown({ ...NOTHING_CHOSEN, view: "paths", search, node: name, at: state.at });
  return [
    heading(code(name), `: ${node.about}`),
    mainFigure(node),
    note(
      `This is the sum of all the model's paths through ${node.is_dictionary ? "its features" : "it"}, at any position. `,
      isCrossed && state.search !== search && link("Show the largest", showPaths, "show paths"),
    ),
    node.whole !== name &&
      paragraph(
        "It is a part of ",
        link(code(node.whole), () => openNode(node.whole), "whole"),
        ".",
      ),
    node.is_head && headDetail(name, node),
    node.tables.map(insideTable),
    subheading("Its sum"),
    copyable(node.command, "command"),
    asPattern(node.pattern),
  ];
}

const isIn = (step, name) => [step.name, component(step.name).whole].includes(name);

function chosenDetail() {
  if (state.node) return nodeDetail(state.node);
  if (chosenPath()) return pathDetail(chosenPath());
  if (chosenRoute()) return routeDetail(chosenRoute());
  return chosenGroup() ? groupDetail(chosenGroup()) : chosenArrow() && arrowDetail(chosenArrow());
}

function detail() {
  if (!isChoosing()) return overview();
  const steps = present([setName(), state.path && "path", state.node, state.part]);
  const back = element("button", { click: goUp, "data-focus": "back" }, "Back");
  return [
    element("div", { class: "trail" }, element("span", { class: "note" }, steps.join(" › ")), back),
    chosenDetail(),
  ];
}
