"""The commands for the paper's analyses."""

from typing import Annotated

from typer import Argument

import pathalg as pa
from pathalg.cli.options import Memory, NameOptions, Offset, Output, PromptOptions, Top, WeightOptions, option, switch
from pathalg.errors import PathalgError
from pathalg.memory import DEFAULT_BUDGET


def matrix(
    source: WeightOptions,
    ov: Annotated[
        str | None, option("HEAD", "The OV circuit of a head, or of a virtual head such as '0.1 1.3'.")
    ] = None,
    qk: Annotated[str | None, option("HEAD", "The QK circuit of a head.")] = None,
    term: Annotated[str | None, option("PATH", "The matrix of a term, such as 'tok 0.1 1.3'.")] = None,
    writer: Annotated[
        str | None, option("NAME", "With --reader, a virtual weight: from tok, pos, a head or an MLP.")
    ] = None,
    reader: Annotated[str | None, option("NAME", "To a port such as 1.3:k, an MLP, or logits.")] = None,
    offset: Offset = 0,
    *,
    output: Output,
) -> None:
    """Summarise a QK circuit, an OV circuit or a virtual weight.

    It prints the matrix's singular values and norm, and a score from its eigenvalues that is 1 if it copies.
    """
    output.prepare("matrix")
    output.show(pa.matrix(source.load(), ov=ov, qk=qk, term=term, writer=writer, reader=reader, offset=offset))


def bigrams(
    source: WeightOptions,
    token: Annotated[list[str] | None, option("TOKEN", "A token to look up. It may be repeated.")] = None,
    token_id: Annotated[list[int] | None, option("ID", "The same, as an id.")] = None,
    top: Top = 10,
    *,
    output: Output,
) -> None:
    """List what the embeddings alone predict after a token.

    This is the direct path, which crosses no head. A bundled model's predictions are shown beside its corpus's.
    """
    output.prepare("bigrams")
    output.show(pa.bigrams(source.load(), [*(token or ()), *(token_id or ())] or None, top=top))


def trigrams(
    weights: WeightOptions,
    head: Annotated[str | None, Argument(help="A head, such as 0.3. All if left out.")] = None,
    source: Annotated[str | None, option("TOKEN", "Only this source token.")] = None,
    source_id: Annotated[int | None, option("ID", "The same, as an id.")] = None,
    top: Top = 10,
    bugs: Annotated[
        bool, switch("--bugs", "Show where two real trigrams cross into one that the corpus never has.")
    ] = False,
    offset: Offset = 0,
    *,
    output: Output,
) -> None:
    """Read heads as tables of skip-trigrams.

    In a skip-trigram, a destination token attends to an earlier source token, and so raises an output token.
    """
    output.prepare("trigrams")
    if source is not None and source_id is not None:
        raise PathalgError("give --source or --source-id, not both")
    given = source_id if source is None else source
    output.show(pa.trigrams(weights.load(), head, source=given, top=top, bugs=bugs, offset=offset))


def heads(
    source: WeightOptions,
    head: Annotated[str | None, Argument(help="A head, or a virtual head such as '0.1 1.3'. All if left out.")] = None,
    offset: Offset = 0,
    *,
    output: Output,
) -> None:
    """Find copying, previous-token, duplicate-token and induction heads.

    A virtual head is two or more heads in a row. Views: maps, scatter, eigenvalues.
    """
    output.prepare("heads")
    output.show(pa.heads(source.load(), head, offset=offset))


def composition(
    source: WeightOptions, top: Top = 20, offset: Offset = 0, *, output: Output, names: NameOptions
) -> None:
    """Score how strongly later heads read each head's output.

    These are the Q-, K- and V-composition scores, which come from the weights alone.
    """
    output.prepare("composition")
    model = source.load()
    output.show(pa.composition(model, top=top, offset=offset), names.of(model))


def scores(
    source: WeightOptions,
    head: Annotated[str, Argument(help="A head, such as 1.3.")],
    prompt: PromptOptions,
    query: Annotated[int | None, option("N", "The query's position. Default: the last.")] = None,
    key: Annotated[int | None, option("N", "The key's position. Default: the one that scores highest.")] = None,
    top: Top = 20,
    *,
    output: Output,
) -> None:
    """Expand a head's attention score into query and key paths.

    Each pair of a path into the query and a path into the key has a term, and with a prompt, a value.
    """
    output.prepare("scores")
    output.show(pa.scores(source.load(), head, **prompt.keywords(), query=query, key=key, top=top))


def orders(
    source: WeightOptions,
    prompt: PromptOptions,
    text: Annotated[str | None, option("FILE", "A text file. Default: a bundled model's held-out text.")] = None,
    memory: Memory = DEFAULT_BUDGET,
    *,
    output: Output,
) -> None:
    """Measure the loss when only short paths are kept.

    A path's order is the number of heads that it crosses. The in-context learning score is printed too.
    """
    output.prepare("orders")
    output.show(pa.orders(source.load(), **prompt.keywords(), text=text, memory=memory))


def attention(
    source: WeightOptions,
    head: Annotated[str, Argument(help="A head, or a virtual head such as '0.1 1.3'.")],
    prompt: PromptOptions,
    weighted: Annotated[bool, switch("--weighted", "Multiply by the norm of each source's value.")] = False,
    *,
    output: Output,
) -> None:
    """Show where a head attends on a prompt.

    A virtual head is two or more heads in a row, and its pattern is the product of theirs.
    """
    output.prepare("attention")
    output.show(pa.attention(source.load(), head, **prompt.keywords(), weighted=weighted))
