// What the page's words and symbols mean.

const PORTS = { q: "query", k: "key", v: "value" };
const NAMED_POSITIONS = {
  changed: "the tokens that differ from the baseline",
  after: "the token after a change",
  between: "the tokens between a change and the end",
  before: "the tokens before any change",
  end: "the last token",
};
const VALUE_AND_PATCH =
  "A value is an exact share of the output. Patch and restore are experiments on the real model, so their sizes " +
  "differ from it, and that is no failed check. Patching takes the paths away, so it usually has the opposite sign.";

const LETTERS = {
  frozen:
    "Read it from right to left. W_E embeds, W_OV is what a head copies, and W_U unembeds. A is a head's attention, " +
    "and Id leaves the position as it is. Left of ⊗ is what happens across positions, and right of it, within one. " +
    "p, m and b are the position embedding, an MLP's output and a bias.",
  other:
    "Read it from right to left. E embeds and U unembeds. Q, K and V are a head's linear maps from its query, key " +
    "and value, M is an MLP's or a neuron's, and F a feature's. p is the position, and b a bias.",
}[question.rule === "frozen" ? "frozen" : "other"];

const GLOSSARY = [
  ["path", "One way from the input to the logits, through some heads and MLPs. All paths add up to the output."],
  ["value", "The exact share of the output that a path or a set of paths carries. With several rows it is the mean."],
  ["group", "Heads or MLPs that do one job: they are entered the same way, at the same token, with the same sign."],
  ["route", "All the paths that cross each of some groups, and no other group. Routes add up to the effect."],
  ["effect", "How far the output moves between the baseline and the prompt. A share is a value over the effect."],
  ["order", "The number of heads on a path."],
  [
    "patch",
    "How the real model's output moves when these paths get the baseline's input, and all others the prompt's.",
  ],
  ["restore", `The reverse: only these paths get the prompt's input. ${VALUE_AND_PATCH}`],
  ["s.e.", "The standard error of a mean over rows."],
  ["tok, pos", "The token embedding and the position, where paths start. With a baseline, the difference in each."],
  ["9.6, 9.6:q", "Head 6 of layer 9, counting from 0. After the colon is how a path enters it: query, key or value."],
  ["m0, m0.12", "The MLP of layer 0, and its neuron 12."],
  ["f6.47, f6.rest", "Feature 47 of the dictionary at layer 6, and all that the dictionary misses."],
  ["b3, bm3, bU", "The biases of layer 3's attention, of its MLP, and of the output."],
  ["@10, @-1", "The token that a step writes to: number 10, counting from 0, or the last."],
  [
    "@changed",
    "The tokens that differ from the baseline. @after is the next token, and @between the rest but the last.",
  ],
  ["pattern", "Text that selects paths, such as 'through 9.6'. Paste it into sum, rank, patch or decode."],
  ["formula", LETTERS],
  ["keys", "↑ and ↓ move through a list, Enter opens, Escape goes back up, and / searches. Ctrl and the wheel zoom."],
];

const glossaryList = () =>
  element(
    "dl",
    {},
    GLOSSARY.map(([word, meaning]) => [element("dt", {}, word), element("dd", {}, meaning)]),
  );

/** A component in words. */
function described(name) {
  const [layer, index] = name.replace(/^[a-z]+/, "").split(".");
  const changes = question.rule === "contrast" ? "change in the " : "";
  const sources = { tok: `the ${changes}token embedding`, pos: `the ${changes}position`, bU: "the output's bias" };
  return {
    head: `head ${index} of layer ${layer}`,
    mlp: `the MLP of layer ${layer}`,
    neuron: index === "bias" ? `the output bias of layer ${layer}'s MLP` : `neuron ${index} of layer ${layer}'s MLP`,
    dictionary: `the dictionary at layer ${layer}`,
    feature: index === "rest" ? `what layer ${layer}'s dictionary misses` : `feature ${index} at layer ${layer}`,
    source: sources[name] ?? `the bias of layer ${layer}'s ${name.startsWith("bm") ? "MLP" : "attention"}`,
  }[component(name).kind];
}

/** The chosen row's slots at a position. There are none if it lacks that position. */
function slotsAt(position) {
  const { slots } = data.rows[state.row];
  return Object.hasOwn(slots, position) ? slots[position] : [];
}

/** The chosen row's token at a position, if that is just one. */
function tokenAt(position) {
  const slots = slotsAt(position);
  return slots.length === 1 ? data.rows[state.row].tokens[slots[0]] : null;
}

function placeInWords(position) {
  const [token, named] = [tokenAt(position), NAMED_POSITIONS[position]];
  if (known(token)) return `${quoted(token)} (token ${slotsAt(position)[0]})`;
  return named ?? `position ${position}`;
}
