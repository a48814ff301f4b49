// The heading, the controls and the keys, and drawing the whole page from its state.

const ownText = (row, run) => row.texts[run].filter((piece) => piece.slots[0] < row.prompt_length);

/** A long prompt keeps to two lines, scrolled to its first change or else its end. */
function showTexts() {
  const row = data.rows[state.row];
  const typed = (piece) => (piece.changed ? element("mark", {}, piece.text) : piece.text);
  show(
    byId("texts"),
    row.texts.map((_, run) =>
      element(
        "div",
        {},
        element("span", { class: "note" }, run ? "baseline" : "prompt"),
        element("span", { class: "typed" }, ownText(row, run).map(typed)),
      ),
    ),
  );
  for (const text of document.querySelectorAll(".typed")) {
    text.scrollTop = text.querySelector("mark")?.offsetTop ?? text.scrollHeight;
  }
}

let before = {}; // the state that was last drawn

function render() {
  const changed = (...names) => names.some((name) => state[name] !== before[name]);
  const [focused, wasInDetail] = [
    document.activeElement.dataset?.focus,
    byId("detail").contains(document.activeElement),
  ];
  const showsPaths = state.view === "paths";
  const listed = showsPaths ? pathsListed() : [];

  if (changed("row")) showTexts();
  byId("to-explanation").setAttribute("aria-current", !showsPaths);
  byId("to-paths").setAttribute("aria-current", showsPaths);
  byId("search").hidden = !showsPaths;
  byId("drawn-choice").hidden = listed.length < 2;
  byId("search").value = state.search;
  byId("row").value = state.row;
  document.body.classList.toggle("choosing", isChoosing());
  show(byId("list"), showsPaths ? pathLists(listed) : explanationLists());
  show(byId("detail"), detail());
  if (showsPaths) drawPaths(listed);
  else drawFigure();

  if (changed("view")) byId("lists").scrollTop = 0;
  if (changed("view", "route", "group", "arrow", "path", "node", "part")) byId("detail").scrollTop = 0;
  const again = [...document.querySelectorAll("[data-focus]")].find((node) => node.dataset.focus === focused);
  if (again || wasInDetail) (again ?? byId("detail")).focus({ preventScroll: true });
  // A row that was chosen from elsewhere is brought into its pane. On a phone that would scroll the diagram away.
  const row = byId("list").querySelector('[aria-selected="true"]');
  const paneScrolls = getComputedStyle(byId("lists")).overflowY === "auto";
  if (row && row !== again && paneScrolls && changed("view", "route", "group", "path")) {
    const [box, pane] = [row.getBoundingClientRect(), byId("lists").getBoundingClientRect()];
    byId("lists").scrollTop += Math.max(0, box.bottom - pane.bottom) + Math.min(0, box.top - pane.top);
  }
  before = state;
}

function onKey(event) {
  const { key, target } = event;
  if (byId("glossary").open || event.ctrlKey || event.metaKey || event.altKey) return;
  const row = target.closest("tr[tabindex]");
  if (key === "Escape") {
    event.preventDefault();
    if (target === byId("search") && state.search) update({ search: "" }, true);
    else goUp();
  } else if (target.matches("select, input") && !(target === byId("search") && key === "ArrowDown")) {
    return;
  } else if (key === "ArrowDown" || key === "ArrowUp" || (row && (key === "Home" || key === "End"))) {
    moveThroughRows(event);
  } else if (row && (key === "Enter" || key === " ")) {
    event.preventDefault();
    row.open(false);
    if (row.dataset.focus === document.activeElement.dataset.focus)
      byId("detail").querySelector('tr[tabindex="0"]')?.focus();
  } else if (key === "/") {
    event.preventDefault();
    if (state.view !== "paths") choose({ view: "paths" });
    byId("search").focus();
  }
}

function setUp() {
  const mean = question.rows > 1 ? `, the mean of ${question.rows.toLocaleString("en")} rows` : "";
  show(
    byId("heading"),
    element("b", {}, question.model),
    `: the ${question.explains} is `,
    element("b", { class: tone(question.output) }, signed(question.output)),
    mean,
  );
  byId("row-choice").hidden = question.rows === 1;
  const summary = (row) =>
    ownText(row, 0)
      .map((piece) => piece.text)
      .slice(-16)
      .join("");
  show(
    byId("row"),
    data.rows.map((row, i) => element("option", { value: i }, `${i}: ${summary(row)}`)),
  );
  if (question.rows > data.rows.length) {
    byId("row-choice").append(element("span", { class: "note" }, ` of the first ${data.rows.length}`));
  }
  const close = element("button", { click: () => byId("glossary").close() }, "Close");
  show(byId("glossary"), element("div", { class: "trail" }, heading("Glossary"), close), glossaryList());
  document.body.append(element("div", { id: "glossary-in-print" }, heading("Glossary"), glossaryList()));

  const on = (id, event, action) => byId(id).addEventListener(event, action);
  on("to-explanation", "click", () => choose({ view: "explanation", search: "" }));
  on("to-paths", "click", () => choose({ view: "paths" }));
  on("reset", "click", showEverything);
  on("to-glossary", "click", () => byId("glossary").showModal());
  on("glossary", "click", (event) => event.target === byId("glossary") && byId("glossary").close());
  on("row", "change", (event) => update({ row: Number(event.target.value) }));
  on("search", "input", (event) => update({ search: event.target.value, path: null }, true));
  on("drawn", "input", (event) => update({ drawn: Number(event.target.value) }, true));
  addEventListener("keydown", onKey);
  addEventListener("popstate", () => (readAddress(), render()));
  addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((part) => (part.open = true)));
  new ResizeObserver(zoomToReadable).observe(viewport);
}

setUp();
readAddress();
render();
