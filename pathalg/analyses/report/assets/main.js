// The controls and the keys, and drawing the whole page from its state.

/** Every drawing makes new elements, so the focus is found again by its key. */
function refocus(key) {
  const again = key && [...document.querySelectorAll("[data-focus]")].find((node) => node.dataset.focus === key);
  again?.focus?.({ preventScroll: true });
  return again;
}

const drawPicture = () => (state.view === "paths" ? drawPaths(pathsListed()) : drawFigure());

let before = {}; // the state that was last drawn

function render(focus = document.activeElement.dataset?.focus) {
  const changed = (...names) => names.some((name) => state[name] !== before[name]);
  const hadFocus = document.activeElement !== document.body;
  const showsPaths = state.view === "paths";
  const listed = showsPaths ? pathsListed() : [];

  if (changed("cue", "row")) showQuestion();
  byId("to-explanation").setAttribute("aria-current", !showsPaths);
  byId("to-paths").setAttribute("aria-current", showsPaths);
  byId("search").hidden = !showsPaths;
  byId("drawn-choice").hidden = listed.length < 2;
  byId("search").value = state.search;
  document.body.classList.toggle("choosing", isChoosing());
  show(byId("list"), showsPaths ? pathLists(listed) : explanationLists());
  show(byId("detail"), detail());
  drawPicture();

  if (changed("view", "cue")) byId("lists").scrollTop = 0;
  if (changed("view", "cue", ...Object.keys(NOTHING_CHOSEN).filter((name) => name !== "at")))
    byId("detail").scrollTop = 0;
  const again = refocus(focus);
  if (hadFocus && document.activeElement === document.body) byId("detail").focus({ preventScroll: true });
  // A row that was chosen from elsewhere is brought into its pane. On a phone that would scroll the diagram away.
  const row = byId("list").querySelector('[aria-selected="true"]');
  const paneScrolls = getComputedStyle(byId("lists")).overflowY === "auto";
  if (row && row !== again && paneScrolls && changed("view", "route", "group", "path")) {
    const [box, pane] = [row.getBoundingClientRect(), byId("lists").getBoundingClientRect()];
    byId("lists").scrollTop += Math.max(0, box.bottom - pane.bottom) + Math.min(0, box.top - pane.top);
  }
  before = state;
}

/** Anywhere but on a row, in the search or on nothing at all, the arrow keys scroll as they do in any page. */
function onKey(event) {
  const { key, target } = event;
  if (byId("glossary").open || event.ctrlKey || event.metaKey || event.altKey) return;
  const row = target.closest("tr[tabindex]");
  const entersList = key === "ArrowDown" && (target === document.body || target.matches("#search, #tabs button"));
  if (key === "Escape") {
    event.preventDefault();
    if (target === byId("search") && state.search) update({ search: "" }, true);
    else goUp();
  } else if (entersList || (row && ["ArrowDown", "ArrowUp", "Home", "End"].includes(key))) {
    moveThroughRows(event);
  } else if (row && (key === "Enter" || key === " ")) {
    event.preventDefault();
    const fromLists = byId("lists").contains(row);
    row.open(false);
    if (fromLists) (byId("detail").querySelector('tr[tabindex="0"]') ?? byId("detail")).focus();
  } else if (key === "/" && !target.matches("select, input")) {
    event.preventDefault();
    if (state.view !== "paths") choose({ view: "paths" });
    byId("search").focus();
  }
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (document.documentElement.style.colorScheme || (systemIsDark.matches && "dark")) === "dark";
const nameOtherTheme = () => (byId("theme").textContent = isDark() ? "Light" : "Dark");

function switchTheme() {
  document.documentElement.style.colorScheme = isDark() ? "light" : "dark";
  nameOtherTheme();
}

let lastWidth = innerWidth;

/** A phone's height changes as it scrolls, and the diagram there does not depend on it. */
function onResize() {
  if (innerWidth === lastWidth && !isBesideText()) return;
  const focus = document.activeElement.dataset?.focus;
  lastWidth = innerWidth;
  drawPicture();
  refocus(focus);
}

function setUp() {
  const close = element("button", { click: () => byId("glossary").close() }, "Close");
  show(byId("glossary"), element("div", { class: "trail" }, heading("Glossary"), close), glossaryList());
  document.body.append(element("div", { id: "glossary-in-print" }, heading("Glossary"), glossaryList()));
  nameOtherTheme();

  const on = (id, event, action) => byId(id).addEventListener(event, action);
  on("to-explanation", "click", () => choose({ view: "explanation", search: "" }));
  on("to-paths", "click", () => choose({ view: "paths" }));
  on("reset", "click", startAgain);
  on("theme", "click", switchTheme);
  on("to-glossary", "click", () => byId("glossary").showModal());
  on("glossary", "click", (event) => event.target === byId("glossary") && byId("glossary").close());
  on("search", "input", (event) => update({ ...NOTHING_CHOSEN, search: event.target.value }, true));
  on("drawn", "input", (event) => update({ drawn: Number(event.target.value) }, true));
  on("zoom-in", "click", () => zoomBy(1.3));
  on("zoom-out", "click", () => zoomBy(1 / 1.3));
  on("fit", "click", () => zoomTo(Math.min(LARGEST, fittingScale(shownPicture()))));
  on("save-svg", "click", saveSvg);
  on("save-png", "click", savePng);
  on("viewport", "wheel", (event) => {
    if (!event.ctrlKey || !shownPicture()) return;
    event.preventDefault();
    zoomBy(event.deltaY < 0 ? 1.1 : 1 / 1.1);
  });
  systemIsDark.addEventListener("change", nameOtherTheme);
  addEventListener("keydown", onKey);
  addEventListener("resize", onResize);
  addEventListener("popstate", () => (readAddress(), render()));
  addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((part) => (part.open = true)));
}

setUp();
readAddress();
render();
