"""The layouts of published data sets. Each is what its user would otherwise type as `--column NAME=SOURCE`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Rows have this layout if they have each of `marks`. The first layout that fits is taken."""

    marks: tuple[str, ...]
    columns: dict[str, str]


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
    # CounterFact
    Layout(
        ("requested_rewrite.prompt", "requested_rewrite.subject", "requested_rewrite.target_true.str"),
        {
            "prompt": "{requested_rewrite.prompt % requested_rewrite.subject}",
            "target": " {requested_rewrite.target_true.str}",
            "versus": " {requested_rewrite.target_new.str}",
        },
    ),
    # transformers
    Layout(("input_ids",), {"ids": "input_ids"}),
)
