// The top of the page: what is explained, the summary, and the texts with their cues.

// In characters: the length over which a text is folded, and what it then keeps at its ends and beside a mark.
const [PROMPT_FOLDS, BASELINE_FOLDS] = [
  { long: 220, ends: 50, beside: 24 },
  { long: 110, ends: 12, beside: 16 },
];
const MARKS_KEPT = 3;

const ownText = (row, run) => row.texts[run].filter((piece) => piece.slots[0] < row.prompt_length);
const plainText = (pieces) => pieces.map((piece) => piece.text).join("");
const hasOnePrompt = () => new Set(account.rows.map((row) => plainText(ownText(row, 0)))).size === 1;

/** One prompt has a row for each swap, and they share its cues. */
const cuesOfRow = () => data.cues.filter((cue) => hasOnePrompt() || cue.row === state.row);
const isExplained = (cue) => cue.account === state.cue;

/** Which pieces a long text shows: its two ends, and what is beside its first few marks. */
function piecesKept(pieces, isMarked, { long, ends, beside }) {
  let length = 0;
  const starts = pieces.map((piece) => (length += piece.text.length) - piece.text.length);
  const marks = starts.filter((_, i) => isMarked(pieces[i]) && !(i && isMarked(pieces[i - 1]))).slice(0, MARKS_KEPT);
  return pieces.map((piece, i) => {
    const [start, end] = [starts[i], starts[i] + piece.text.length];
    const atAnEnd = end <= ends || start >= length - ends || i === pieces.length - 1;
    return length <= long || atAnEnd || marks.some((mark) => Math.abs(start - mark) <= beside);
  });
}

let unfolded = false;

/** `drawn` gives a piece's element. A stretch that is left out says how long it is, and opens. */
function folded(pieces, isMarked, drawn, folds) {
  const kept = piecesKept(pieces, isMarked, folds);
  const toggle = (text) => link(text, () => ((unfolded = !unfolded), showQuestion(), refocus("fold")), "fold");
  const parts = pieces.map((piece, i) => {
    if (unfolded || kept[i]) return drawn(piece);
    const next = kept.indexOf(true, i);
    return (i === 0 || kept[i - 1]) && toggle(`… ${counted(pieces[next].at - piece.at, "token")} …`);
  });
  return element("span", { class: "typed" }, parts, unfolded && kept.includes(false) && toggle("fold"));
}

/** A word that is in several cues is shown as the one that is explained, or else as one that can be. */
function promptText(pieces) {
  const cues = cuesOfRow();
  const strongest = Math.max(...cues.map((cue) => cue.drop));
  function cueOf(piece) {
    const holding = cues.filter((cue) => cue.positions.includes(piece.at));
    return holding.find(isExplained) ?? holding.find((cue) => known(cue.account)) ?? holding[0];
  }
  function drawn(piece) {
    const cue = cueOf(piece);
    if (!cue) return changedText(piece);
    const shade = Math.round(100 * Math.max(0, cue.drop / strongest) || 0);
    const title = `A cue, with a drop of ${cue.drop.toFixed(2)}`;
    const opens = known(cue.account) && !isExplained(cue) && { role: "button", click: () => chooseCue(cue.account) };
    const look = { class: isExplained(cue) ? "cue chosen" : "cue", style: `--shade:${shade}%`, title };
    return marked(piece.text, { ...look, ...opens });
  }
  return folded(pieces, (piece) => piece.changed || Boolean(cueOf(piece)), drawn, PROMPT_FOLDS);
}

/** A word's leading space stays outside its shade. */
function marked(text, attributes = {}) {
  const spaced = /^ \S/.test(text);
  return [spaced && " ", element("mark", attributes, text.slice(+spaced))];
}

const changedText = (piece) => (piece.changed ? marked(piece.text) : piece.text);

const replyText = () =>
  element(
    "span",
    { class: "typed", id: "reply" },
    data.reply.map((piece) => (piece.chosen ? marked(piece.text, { class: "chosen" }) : piece.text)),
  );

function cueChoice() {
  const button = (cue) => {
    const attributes = { "aria-pressed": isExplained(cue), "data-focus": `cue ${cue.account}` };
    return element("button", { ...attributes, click: () => chooseCue(cue.account) }, cue.name);
  };
  return element("span", { id: "cue-choice" }, data.cues.filter((cue) => known(cue.account)).map(button));
}

/** Rows are told apart by the end of their prompts, or if that is one prompt, by what their baselines change. */
function rowChoice() {
  const about = (row) =>
    hasOnePrompt() && row.texts[1] ? ownText(row, 1).filter((piece) => piece.changed) : ownText(row, 0);
  const option = (row, i) => {
    const letters = [...plainText(about(row)).trim()];
    const swap = hasOnePrompt() && data.cues.find(isExplained)?.swaps[i];
    const end = `${letters.length > 40 ? "…" : ""}${letters.slice(-40).join("")}`;
    const text = `${i + 1}: ${swap ? `${quoted(swap.text)} → ${quoted(swap.prediction)}` : end}`;
    return element("option", { value: i, selected: i === state.row ? "" : null }, text);
  };
  const change = (event) => update({ row: Number(event.target.value) });
  return element("select", { id: "row", change, "data-focus": "row" }, account.rows.map(option));
}

const scored = (value) => element("b", { class: tone(value) }, signed(value));
const meanOfRows = () => (account.n_rows > 1 ? `, the mean of ${account.n_rows.toLocaleString("en")} rows` : "");

function rowAnswer() {
  const row = chosenRow();
  const what = row.explains === account.explains ? "it" : `the ${row.explains}`;
  const held = account.n_rows > account.rows.length && ` The page holds the first ${account.rows.length} rows.`;
  return element("span", { id: "row-answer" }, `In this row ${what} is `, scored(row.output), ".", held);
}

function showQuestion() {
  const row = chosenRow();
  const name = element("b", {}, data.model);
  show(byId("heading"), name, `: the ${account.explains} is `, scored(account.effect), meanOfRows());
  show(byId("summary"), explanation?.summary);
  const baseline = row.texts[1] && ownText(row, 1);
  const differs = baseline && plainText(baseline) !== plainText(ownText(row, 0));
  show(
    byId("texts"),
    labelled("prompt", promptText(ownText(row, 0))),
    differs &&
      labelled(
        "baseline",
        folded(baseline, (piece) => piece.changed, changedText, BASELINE_FOLDS),
      ),
    account.baseline_model &&
      labelled(
        differs ? "" : "baseline",
        element("span", { id: "other-model" }, !differs && "the same prompt, ", "in ", account.baseline_model),
      ),
    data.reply.length > 0 && labelled("reply", replyText()),
    data.accounts.length > 1 && labelled("cue", cueChoice()),
    account.n_rows > 1 && labelled("row", element("span", {}, rowChoice(), " ", rowAnswer())),
  );
  byId("row")?.setAttribute("aria-label", "Row");
}

function cueTable() {
  const cues = cuesOfRow();
  const swap = ({ text, prediction, drop }) =>
    element("div", { class: "swap", title: `A drop of ${drop.toFixed(2)}` }, `${quoted(text)} → ${quoted(prediction)}`);
  const columns = [
    { title: "cue", class: "left", cell: (cue) => element("mark", {}, [...cue.name].slice(0, 18).join("")) },
    { title: "drop", cell: (cue) => cue.drop.toFixed(2) },
    { title: "swap → what it then says", class: "words", cell: (cue) => cue.swaps.map(swap) },
  ];
  const options = (cue) => ({
    key: cue.name,
    open: known(cue.account) && (() => chooseCue(cue.account)),
    chosen: isExplained(cue),
  });
  const unexplained = cues.find((cue) => !known(cue.account));
  return [
    heading("What the answer rests on"),
    table("cues", columns, cues, options),
    note(
      "The swaps of the chosen cue are the baselines.",
      unexplained &&
        hasOnePrompt() &&
        ` For a cue that does not open here, make a page with --cue ${quoted(unexplained.name)}.`,
    ),
    cues.some((cue) => isExplained(cue) && !cue.natural) &&
      notice("No swap of this cue leaves the prompt likely, so the grammar may be what is explained."),
  ];
}

function replyTable() {
  const columns = [
    {
      title: "token",
      class: "words",
      cell: (piece) => element(piece.chosen ? "mark" : "span", {}, quoted(piece.text)),
    },
    { title: "log p", cell: (piece) => piece.logprob.toFixed(2).replace("-", "−") },
    { title: "rests on", cell: (piece) => known(piece.cue) && quoted([...piece.cue].slice(0, 18).join("")) },
    { title: "drop", cell: (piece) => known(piece.cue) && piece.drop.toFixed(2) },
  ];
  return [heading("The reply, token by token"), table("reply-tokens", columns, data.reply, (_, key) => ({ key }))];
}
