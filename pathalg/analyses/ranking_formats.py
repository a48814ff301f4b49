"""Rankings that earlier releases saved, brought up to today's format.

Format 1 has no `format` field. Format 2 added what neurons, features, unequal pairs and values by row need. In both,
a model's layers are all alike, and `shape` describes them by a few numbers and flags. Format 3 has every layer.
"""

from dataclasses import dataclass

from pathalg.errors import PathalgError, brief
from pathalg.model.nodes import POS
from pathalg.model.shape import DictionaryShape, Shape, uniform_shape
from pathalg.records import from_json, to_json
from pathalg.types import Record


@dataclass(frozen=True)
class BriefShape:
    name: str
    n_layers: int
    n_heads: int
    mlp: bool
    parallel: bool
    pos: bool
    shortformer: bool
    attention_bias: bool
    query_bias: bool
    key_bias: bool
    mlp_bias: bool
    output_bias: bool
    d_mlp: int | None = None
    dictionaries: tuple[DictionaryShape, ...] = ()


def shape_in_brief(shape: Shape) -> Record:
    """A ranking's `shape`. Where layers differ, a flag is true if any has it, and a size is the largest."""
    heads, mlps = shape.of("head"), shape.of("m")
    described = BriefShape(
        name=shape.name,
        n_layers=shape.n_layers,
        n_heads=shape.n_heads,
        mlp=shape.mlp,
        parallel=shape.parallel,
        pos=shape.pos,
        shortformer=shape.shortformer,
        attention_bias=any(layer.biased for layer in heads),
        query_bias=any("q" in layer.biased_ports for layer in heads),
        key_bias=any("k" in layer.biased_ports for layer in heads),
        mlp_bias=any(layer.biased for layer in mlps),
        output_bias=shape.output_bias,
        d_mlp=max((layer.n_parts for layer in mlps), default=0) or None,
        dictionaries=shape.dictionaries,
    )
    return to_json(described)


def upgraded(content: Record) -> Record:
    """A ranking of format 1 or 2, as format 3."""
    format = content.get("format", 1)
    if format not in (1, 2):
        raise PathalgError(f"it has format {brief(format)} but no kind")
    for name in ("shape", "measure", "target", "rows", "paths", *["unequal"] * (format == 2)):
        if name not in content:
            raise PathalgError(f"its field {name!r} is missing")
    return _from_format_2(_from_format_1(content) if format == 1 else content)


def _from_format_1(content: Record) -> Record:
    """It has only the measure's name, from which its words are made as release 0.1.0 made them."""
    words = "log-probability" if content["measure"] == "logprob" else content["measure"]
    rival = f" less that of {content['versus']}" if content.get("versus") else ""
    quantity = f"{words} of {content['target']}{rival}"
    return content | {"version": "0.1.0", "quantity": quantity, "unequal": False, "split": []}


def _from_format_2(content: Record) -> Record:
    shape = uniform_shape(**vars(from_json(BriefShape, content["shape"])))
    extras = [POS] * bool(content["unequal"])  # these releases had no path from `chance`
    own_row = {"row": 0} | {record["path"]: record["value"] for record in content["paths"]}
    defaults = {"version": "0.2.0", "by_row": [own_row] if content["rows"] == 1 else []}
    added = {"kind": "ranking", "format": 3, "extras": to_json(extras), "model_shape": to_json(shape)}
    return defaults | content | added
