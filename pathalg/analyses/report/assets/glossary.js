// What the page's words and symbols mean.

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

const LETTERS =
  data.rule === "frozen"
    ? "Read it from right to left. W_E embeds, W_OV is what a head copies, and W_U unembeds. A is a head's attention, " +
      "and Id leaves the position as it is. Left of ⊗ is what happens across positions, and right of it, within one. " +
      "Small letters are where paths start: p the position, m an MLP's output, b a bias, and c chance."
    : "Read it from right to left. E embeds and U unembeds. Q, K, V and G are a head's linear maps from its query, " +
      "key, value and gate. M is an MLP's or a part's, S a mixer's, and F a feature's. Small letters are where paths start.";

const GLOSSARY = [
  ["score", "What is explained: the target's log-probability or logit, less that of any rival answer (the versus)."],
  ["baseline", "A second run to compare with: a prompt that changes the answer, or a changed model."],
  ["effect", "How far the score moves from the baseline to the prompt. With several rows it is the mean."],
  ["cue", "A word of the prompt that the answer rests on. The darker its shade, the larger its drop."],
  ["swap", "A near word in a cue's place, after which the model gives another answer. Each makes a baseline."],
  ["drop", "How far the target's log-probability falls when a word is blanked, or swapped."],
  ["blanked", "Replaced by the mean of all embeddings, which is written <mean>."],
  ["path", "One way from the input to the logits, through some heads and MLPs. All paths add up to the effect."],
  ["value", "The exact part of the score that a path or a set of paths carries. Blue raises it, and orange lowers it."],
  ["share", "A value over the effect. A negative share goes against the effect, whichever sign the effect has."],
  ["group", "Heads or MLPs that do one job: they are entered the same way, at the same token, with the same sign."],
  ["route", "All the paths that cross each of some groups, and no other group. Routes add up to the effect."],
  [
    "arrow, q +55%",
    "All that goes from one group to the next, also by way of parts in no group: the port that it enters by, and its " +
      "share. Small arrows are not drawn, and a chosen route shows them as dotted lines.",
  ],
  ["↑, ↓", "In a group's box: the likely tokens that its own output raises, and lowers."],
  ["40% / 48%", "A head's attention to a token in the prompt's run, and then in the baseline's."],
  ["order", "The number of heads on a path."],
  ["patch", "How the real model's score moves when these paths get the baseline's input, and all others the prompt's."],
  ["restore", `The reverse: only these paths get the prompt's input. ${VALUE_AND_PATCH}`],
  ["patched", "The mean of the two experiments, with the sign of a value. It should be near the share."],
  ["s.e.", "The standard error of a mean over rows."],
  ["tok, pos", "The token embedding and the position, where paths start. With a baseline, the difference in each."],
  [
    "d9.9, dm3, dU",
    "Where paths start if the baseline is another model: how a head, an MLP or the unembedding differs.",
  ],
  ["direct", "The part of a component's value that it writes straight to the logits."],
  ["chance", "With no baseline, the score at equal logits. It is a constant, which the other paths climb from."],
  [
    "9.6, 9.6:q",
    "Head 6 of layer 9, counting from 0. After the colon is its port: query, key, value, or g for a gate.",
  ],
  ["m0, m0.12", "The MLP of layer 0, and its neuron 12."],
  [
    "m5.e3, m5:r",
    "Where layer 5's MLP is a mixture: its expert 3, and the way in by its router. m5:x is the experts' input.",
  ],
  ["s5", "Layer 5's mixer, where that is not attention: a state space, linear attention or a convolution."],
  ["f6.47, f6.rest", "Feature 47 of the dictionary at layer 6, and all that the dictionary misses."],
  ["b3, bm3, bU", "The biases of layer 3's attention, of its MLP, and of the output."],
  ["@10, @-1", "The token that a step writes to: number 10, counting from 0, or the last."],
  ["@changed", "The tokens that differ from the baseline. @after is the next one, and @between the rest but the last."],
  ["↵, ⇥, ␣", "A newline, a tab and a space in the text."],
  ["pattern", "Text that selects paths, such as 'through 9.6'. In it, ... is any steps, and ^9.6* any steps but 9.6."],
  ["formula", LETTERS],
  ["keys", "Tab moves on, ↑ and ↓ move through a list, Enter opens, Escape goes back up, and / searches."],
];

const glossaryList = () =>
  element(
    "dl",
    {},
    GLOSSARY.map(([word, meaning]) => [element("dt", {}, word), element("dd", {}, meaning)]),
  );

/** The chosen row's slots at a position. There are none if it lacks that position. */
const slotsAt = (position) => own(chosenRow().slots, position) ?? [];
const tokensAt = (position) => slotsAt(position).map((slot) => chosenRow().tokens[slot]);

/** The chosen row's token at a position, if that is just one. */
const tokenAt = (position) => (slotsAt(position).length === 1 ? tokensAt(position)[0] : null);

function placeInWords(position) {
  const token = tokenAt(position);
  if (known(token)) return `${quoted(token)} (token ${slotsAt(position)[0]})`;
  return NAMED_POSITIONS[position] ?? `position ${position}`;
}

const portInWords = (port) => data.ports[port] ?? `port ${port}`;
