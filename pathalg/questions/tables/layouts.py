"""The layouts of published data sets. Each is what its user would otherwise type as `--column NAME=SOURCE`."""

from dataclasses import dataclass
from typing import Any

from pathalg.questions.tables.cells import is_chat, members, unwritten
from pathalg.questions.tables.sources import folded

# Cells that no source can name, which `derived_cells` adds to a row. The heading shows these names.
_CHAT, _BEFORE_REPLY, _REPLY = "messages[:]", "messages[:-1]", "messages[-1].content"
_GOLD_CHOICE, _OTHER_CHOICE = "choices[gold]", "choices[1 - gold]"


@dataclass(frozen=True)
class Layout:
    """Rows have this layout if they have each of `marks`. The first layout that fits is taken."""

    marks: tuple[str, ...]
    columns: dict[str, str]
    continued: str | None = None  # the prompt, if it is another when the user has chosen the target
    unless: tuple[str, ...] = ()  # columns that show rows to have some other layout


def derived_cells(row: dict[str, Any]) -> dict[str, Any]:
    """The parts of a chat, and the two answers of a row with choices."""
    cells = {folded(name): value for name, value in row.items()}
    derived: dict[str, Any] = {}
    if is_chat(messages := unwritten(cells.get("messages"))):
        derived[_CHAT] = messages
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            derived |= {_BEFORE_REPLY: messages[:-1], _REPLY: messages[-1].get("content")}
    choices, gold = members(unwritten(cells.get("choices"))), str(cells.get("gold")).removesuffix(".0")
    if isinstance(choices, list) and gold in map(str, range(len(choices))):
        derived[_GOLD_CHOICE] = choices[int(gold)]
        if len(choices) == 2:
            derived[_OTHER_CHOICE] = choices[1 - int(gold)]
    return derived


LAYOUTS = (
    # EAP-IG's clean, corrupted, correct_idx and incorrect_idx are among our own names.
    Layout(
        ("clean_answer_idx", "corrupted_answer_idx"),
        {"target_id": "clean_answer_idx", "versus_id": "corrupted_answer_idx"},
    ),
    Layout(
        ("answers_idx", "corrupted_answers_idx"),
        {"target_id": "answers_idx", "versus_id": "corrupted_answers_idx"},
    ),
    # auto-circuit
    Layout(
        ("answers", "wrong_answers"),
        {"baseline": "corrupt", "target": "answers", "versus": "wrong_answers"},
    ),
    # feature-circuits
    Layout(
        ("clean_prefix", "clean_answer"),
        {"prompt": "clean_prefix", "baseline": "patch_prefix", "target": "clean_answer", "versus": "patch_answer"},
    ),
    # BLiMP
    Layout(
        ("one_prefix_prefix", "one_prefix_word_good", "one_prefix_word_bad"),
        {"prompt": "one_prefix_prefix", "target": " {one_prefix_word_good}", "versus": " {one_prefix_word_bad}"},
    ),
    Layout(
        ("two_prefix_prefix_good", "two_prefix_prefix_bad", "two_prefix_word"),
        {"prompt": "two_prefix_prefix_good", "baseline": "two_prefix_prefix_bad", "target": " {two_prefix_word}"},
    ),
    # MIB's rows hold several counterfactuals. These are the ones that its circuit track takes by default, and the
    # answers are spelt as it spells them: a name after a space, and a choice's label or a number with none.
    Layout(
        ("metadata.indirect_object", "metadata.subject"),
        {
            "baseline": "s2_io_flip_counterfactual.prompt",
            "target": " {metadata.indirect_object}",
            "versus": " {metadata.subject}",
        },
    ),
    Layout(
        ("choices.label", "answerKey", "symbol_counterfactual.prompt"),
        {
            "baseline": "symbol_counterfactual.prompt",
            "target": "{choices.label[answerKey]}",
            "versus": "{symbol_counterfactual.choices.label[symbol_counterfactual.answerKey]}",
        },
    ),
    Layout(
        ("label", "random_counterfactual.label"),
        {"baseline": "random_counterfactual.prompt", "target": "{label}", "versus": "{random_counterfactual.label}"},
    ),
    # ROME
    Layout(("subject", "attribute", "template"), {"target": " {attribute}"}),
    # CounterFact, as it was published and in its flattened copies
    Layout(
        ("requested_rewrite.prompt", "requested_rewrite.subject", "requested_rewrite.target_true.str"),
        {
            "prompt": "{requested_rewrite.prompt % requested_rewrite.subject}",
            "target": " {requested_rewrite.target_true.str}",
            "versus": " {requested_rewrite.target_new.str}",
        },
    ),
    *(
        Layout(
            (f"target_true{part}", f"{rival}{part}", *subject),
            {
                "prompt": "{prompt % subject}" if subject else "prompt",
                "target": f" {{target_true{part}}}",
                "versus": f" {{{rival}{part}}}",
            },
        )
        for rival in ("target_new", "target_false")
        for part in (".str", "")
        for subject in (("subject",), ())
    ),
    # Evaluation harnesses put a space between a context and what follows it.
    Layout(("context", "continuation"), {"prompt": "context", "target": " {continuation}"}),
    Layout((_OTHER_CHOICE,), {"prompt": "query", "target": f" {{{_GOLD_CHOICE}}}", "versus": f" {{{_OTHER_CHOICE}}}"}),
    Layout(("choices", "gold"), {"prompt": "query", "target": f" {{{_GOLD_CHOICE}}}"}),
    # Word pairs, whose prompt is a template of the user's. In instruction data, `text` already holds the output.
    Layout(("input", "output"), {"target": " {output}"}, unless=("text",)),
    # Chats
    Layout((_REPLY,), {"prompt": _BEFORE_REPLY, "target": _REPLY}, continued=_CHAT),
    Layout((_CHAT,), {"prompt": _CHAT}),
    Layout(("completion.0.content",), {"target": "completion.0.content"}, unless=("completion.1",)),
    # transformers
    Layout(("input_ids",), {"ids": "input_ids"}),
)
