// A head's attention, over the chosen row's text.

const LONG_PROMPT = 40; // pieces of text; in a longer one, stretches with no weight are left out

function tokenCell(piece, weight, isQuery, isNumbered) {
  const slots =
    piece.slots.length > 1 ? `tokens ${piece.slots[0]} to ${piece.slots.at(-1)}` : `token ${piece.slots[0]}`;
  const shade = `background:color-mix(in srgb, var(--attention) ${Math.min(100, weight)}%, var(--wash))`;
  return element(
    "span",
    {
      class: isQuery ? "token query" : "token",
      style: shade,
      title: slots,
    },
    isNumbered && element("i", {}, `${piece.slots[0]}:`),
    element("span", {}, piece.text),
    element("small", {}, weight > 0 && (weight / 100).toFixed(2)),
  );
}

/** Weights are in hundredths, by slot. A character's bytes share a cell, as do a token's repeats. */
function strip(pieces, weights, query) {
  const seen = pieces.filter((piece) => piece.slots[0] <= query);
  const weightOf = seen.map((piece) => sum(piece.slots.map((slot) => weights[slot] ?? 0)));
  const isLong = seen.length > LONG_PROMPT;
  const isKept = (i) => !isLong || i >= seen.length - 3 || weightOf[i] > 0;
  const cells = seen.map((piece, i) => {
    if (isKept(i)) return tokenCell(piece, weightOf[i], piece.slots.includes(query), isLong);
    return (i === 0 || isKept(i - 1)) && element("span", { class: "token" }, "…");
  });
  return element("div", { class: "strip" }, cells);
}

function attentionFrom(head, position) {
  const row = chosenRow();
  const slots = slotsAt(position);
  const held = slots.filter((slot) => row.attention[head]?.[slot]);
  const inRow = account.n_rows > 1 ? ` in row ${rowNumber()}` : "";
  if (!held.length)
    return notice(`Row ${rowNumber()} has no token at @${position}, so ${head} has no attention to show.`);
  return [
    held.length < slots.length && note(`@${position} is ${slots.length} tokens, of which ${held.length} are shown.`),
    held.map((slot) =>
      element(
        "div",
        { class: "attention", "data-head": head, "data-query": slot },
        element("h3", {}, `${head} attends from ${quoted(row.tokens[slot])} (token ${slot})${inRow}`),
        row.attention[head][slot].map((weights, run) => [
          row.texts.length > 1 && element("div", { class: "note" }, run ? "in the baseline" : "in the prompt"),
          strip(row.texts[run], weights, slot),
        ]),
      ),
    ),
  ];
}

function attentionAlong(path) {
  const heads = path.steps.filter((step) => component(step.name).is_head && known(step.shown_at));
  const lacking = path.steps.find((step) => known(step.at) && !slotsAt(step.at).length);
  if (lacking)
    return notice(`Row ${rowNumber()} has no token at @${lacking.at}, so this path is not in it. Choose another row.`);
  if (path.by_row?.[state.row] === 0)
    return notice(`This path carries nothing in row ${rowNumber()}. Choose another row.`);
  return [
    heads.map((step) => attentionFrom(step.name, step.shown_at)),
    heads.some((step) => !known(step.at)) &&
      note(
        "This path is summed over positions. Each head is shown where " +
          "the path is largest, if that is known, or else where the most passes through it" +
          ". To tell positions apart, give --positions.",
      ),
  ];
}
