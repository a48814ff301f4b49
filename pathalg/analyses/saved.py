"""Opening a saved result of any kind, from this release or an earlier one."""

from importlib import import_module

from pathalg import files
from pathalg.analyses.result import SCHEMA, Result, from_dict
from pathalg.errors import PathalgError, brief
from pathalg.types import File, Record

# The module and the class of each kind. They are imported only when they are needed, since most import torch.
KINDS = {
    "explanation": ("explanation.result", "Explanation"),
    "cues": ("cues", "Cues"),
    "nodes": ("nodes", "Nodes"),
    "ranking": ("ranking", "Ranking"),
    "sum": ("sums", "Sum"),
    "comparison": ("comparison", "Comparison"),
    "matching": ("explanation.matching", "GroupComparison"),
    "decoded": ("decoding", "Decoded"),
    "patch": ("patching.results", "Patch"),
    "sweep": ("patching.results", "Sweep"),
    "verification": ("verification.result", "Verification"),
    "circuit": ("circuits.summary", "CircuitSummary"),
    "faithfulness": ("circuits.faithfulness", "Faithfulness"),
    "neuron": ("neuron", "Neuron"),
    "attention": ("attention", "Attention"),
    "heads": ("heads", "Heads"),
    "matrix": ("factored", "MatrixSummary"),
    "bigrams": ("bigrams", "Bigrams"),
    "trigrams": ("trigrams", "Trigrams"),
    "composition": ("composition", "Composition"),
    "scores": ("scores", "Scores"),
    "orders": ("orders", "Orders"),
}


def result_class(kind: str) -> type[Result]:
    module, name = KINDS[kind]
    return getattr(import_module(f"pathalg.analyses.{module}"), name)


def read(file: File) -> Result:
    """Open a saved result. It prints and draws as it did before it was saved, and needs no model.

    Args:
        file: JSON that `save`, `--save` or `--json` wrote. It may also be a ranking or a circuit of any earlier
            release, or a graph that EAP-IG saved.

    Returns:
        The result. A circuit or a matrix comes back as its `summary`, since its run or its factors are not saved.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> pa.explain(run).save("explanation.json")
        >>> pa.read("explanation.json").verdict
        'explained'
    """
    content = files.read_object(file)
    if "cfg" in content and "edges" in content:
        from pathalg.analyses.circuits.summary import read_graph

        return read_graph(file, content)
    if "kind" not in content and "set_size" not in content:
        raise PathalgError(
            f"{file} holds no result that can be opened: save one with --save FILE.json. Of what releases 0.1 and 0.2 "
            "saved, only rankings and circuits open"
        )
    return opened(file, content)


def opened(file: File, content: Record) -> Result:
    """The result that a file's JSON describes, or a refusal that names the file and what is wrong with it."""
    try:
        result = _of_any_format(content)
        str(result)  # Each field has the right type by now, and printing shows whether they fit together.
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:
        cause = error if isinstance(error, PathalgError) else "its fields do not fit together"
        raise PathalgError(f"{file} cannot be read: {cause}\nSave it again, or upgrade pathalg") from None
    return result


def _of_any_format(content: Record) -> Result:
    if content.get("schema") != SCHEMA:
        raise PathalgError(f"its JSON has format {brief(content.get('schema'))}, and this pathalg reads {SCHEMA}")
    if "kind" not in content:
        from pathalg.analyses.ranking_formats import upgraded

        content = upgraded(content)
    if not isinstance(content["kind"], str) or content["kind"] not in KINDS:
        raise PathalgError(f"its kind is {brief(content['kind'])}, which this pathalg does not know")
    kind = result_class(content["kind"])
    if content.get("format") != kind.format:
        raise PathalgError(f"it has format {brief(content.get('format'))}, and this pathalg reads {kind.format}")
    return from_dict(kind, content)
