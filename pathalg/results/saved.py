"""Reading a saved ranking. Each format's fields are listed here, so that no change to a class can strand a file.

Format 1 has no `format` field. Format 2 adds what neurons, features, unequal pairs and values by row need.
"""

from dataclasses import dataclass
from typing import Any

from pathalg import files
from pathalg.errors import PathalgError, brief
from pathalg.model.graph import Extras, Split, lower
from pathalg.model.nodes import CHANCE, POS
from pathalg.model.rules import rule_named
from pathalg.model.shape import DictionaryShape, Shape, uniform_shape
from pathalg.paths.names import parse_path, parse_split
from pathalg.questions.question import Question
from pathalg.results.table import SCHEMA
from pathalg.types import Record

FORMAT = 2

# A field's kind is a type, a list of one kind, a dict of kinds, or a tuple of choices in which None means optional.
_FLAGS = (
    "mlp",
    "parallel",
    "pos",
    "shortformer",
    "attention_bias",
    "query_bias",
    "key_bias",
    "mlp_bias",
    "output_bias",
)
_SHAPE: dict[int, Record] = {1: {"name": str, "n_layers": int, "n_heads": int, **dict.fromkeys(_FLAGS, bool)}}
_SHAPE[2] = _SHAPE[1] | {"d_mlp": (int, None), "dictionaries": [{"layer": int, "site": str, "n_features": int}]}

_QUESTION: dict[int, Record] = {
    1: {"model": str, "rule": str, "measure": str, "rows": int, "tokens": [str], "baseline_tokens": ([str], None)}
    | {"target": str, "versus": (str, None), "notes": [str]}
}
_BEHAVIOUR = {"top": str, "top_probability": float, "target_probability": (float, None)}
_BEHAVIOUR |= {"versus_probability": (float, None), "median_rank": (int, None), "wins": (int, None)}
_FIT = {"name": str, "site": str, "error": float, "firing": float, "rest": float, "rest_share": (float, None)}
_QUESTION[2] = _QUESTION[1] | {
    "columns": (dict, None),
    "quantity": (str, None),
    "behaviour": (_BEHAVIOUR, None),
    "alignment": ({"prompt": [int], "baseline": [int]}, None),
    "pos": (float, None),
    "dictionaries": ([_FIT], None),
    "unread_columns": ([str], None),
}

_FIGURES = {"total": float, "output": float, "bound": (float, None), "complete": bool, "pattern": str, "set_size": int}
_ROW = {"path": str, "value": float} | dict.fromkeys(
    ("standard_error", "patch_effect", "restore_effect"), (float, None)
)


@dataclass(frozen=True)
class SavedRanking:
    format: int
    question: Question
    shape: Shape
    extras: Extras
    split: Split
    rows: list[Record]
    figures: Record
    by_row: list[list[float]] | None


def shape_fields(shape: Shape, format: int) -> Record:
    heads, mlps = shape.of("head"), shape.of("m")
    of_layers = {
        "attention_bias": any(layer.biased for layer in heads),
        "query_bias": any("q" in layer.biased_ports for layer in heads),
        "key_bias": any("k" in layer.biased_ports for layer in heads),
        "mlp_bias": any(layer.biased for layer in mlps),
        "d_mlp": max((layer.n_parts for layer in mlps), default=0) or None,
    }
    written = {name: of_layers[name] if name in of_layers else getattr(shape, name) for name in _SHAPE[format]}
    return written | ({"dictionaries": list(map(vars, shape.dictionaries))} if format > 1 else {})


def question_fields(question: Question, format: int) -> Record:
    return {name: value for name, value in question.fields().items() if name in _QUESTION[format]}


def read_ranking(file: files.PathLike) -> SavedRanking:
    content = files.read_object(file)
    if "paths" not in content:
        raise PathalgError(f"{file} holds no ranking: save one with rank --save, or draw other results with --draw")
    try:
        return _read(content)
    except PathalgError as error:
        raise PathalgError(
            f"{file} is not a ranking that can be read: {error}\nSave it again, or upgrade pathalg"
        ) from None


def _read(content: Record) -> SavedRanking:
    versions = _checked(content, {"schema": int, "format": (int, None)})
    format = versions["format"] or 1
    if versions["schema"] != SCHEMA:
        raise PathalgError(f"its JSON has format {versions['schema']}, and this pathalg reads {SCHEMA}")
    if format not in _SHAPE:
        raise PathalgError(f"it has format {format}, and this pathalg reads 1 to {FORMAT}")
    described = _checked(content.get("shape"), _SHAPE[format], "shape")
    dictionaries = tuple(DictionaryShape(**each) for each in described.pop("dictionaries", ()))
    shape, question = (
        uniform_shape(**described, dictionaries=dictionaries),
        _question(_checked(content, _QUESTION[format])),
    )
    by_slot = [question.baseline_tokens, *(question.alignment or {}).values()]
    if any(each is not None and len(each) != len(question.tokens) for each in by_slot):
        raise PathalgError("its prompt and baseline differ in length")
    _checked(list((question.columns or {}).values()), [str], "columns")
    more: Record = (
        _checked(content, {"unequal": bool, "split": [str]}) if format > 1 else {"unequal": False, "split": []}
    )
    extras = [POS] * more["unequal"] + [CHANCE] * (question.measure not in ("logit", "centred"))
    graph = lower(shape, rule_named(question.rule), extras)
    graph = graph.splitting(parse_split(more["split"], graph))

    rows = _checked(content["paths"], [_ROW], "paths")
    names, by_row = [row["path"] for row in rows], None
    if format > 1 and "by_row" in content:
        table = _checked(content["by_row"], [dict.fromkeys(names, float)], "by_row")
        by_row = [[row[name] for row in table] for name in names]
    rows = [row | {"path": parse_path(row["path"], graph)} for row in rows]
    if len({row["path"].positions is None for row in rows}) > 1:
        raise PathalgError("only some of its paths have positions")
    return SavedRanking(format, question, shape, graph.extras, graph.split, rows, _checked(content, _FIGURES), by_row)


def _question(fields: Record) -> Question:
    """Format 1 has only the measure's name, from which its words are made as release 0.1.0 made them."""
    if fields.get("quantity") is None:
        words = "log-probability" if fields["measure"] == "logprob" else fields["measure"]
        rival = f" less that of {fields['versus']}" if fields["versus"] else ""
        fields = fields | {"quantity": f"{words} of {fields['target']}{rival}"}
    return Question(**fields)


def _checked(value: Any, kind: Any, name: str = "") -> Any:
    if isinstance(kind, tuple):
        return None if value is None else _checked(value, kind[0], name)
    if isinstance(kind, dict) and isinstance(value, dict):
        return {key: _checked(value.get(key), inner, key) for key, inner in kind.items()}
    if isinstance(kind, list) and isinstance(value, list):
        return [_checked(item, kind[0], name) for item in value]
    if kind is float and type(value) in (int, float) and abs(value) < 1e150:
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise PathalgError(f"its field {name!r} is {'missing' if value is None else brief(value)}")
