"""The analyses that take a model: the paper's, and a look at one neuron."""

from __future__ import annotations

from collections.abc import Sequence

from pathalg.analyses import attention as patterns
from pathalg.analyses import composition as pairs
from pathalg.analyses import heads as head_scores
from pathalg.analyses import neuron as units
from pathalg.analyses import ngrams, weights
from pathalg.analyses import orders as losses
from pathalg.analyses import scores as score_terms
from pathalg.analyses.factored import FactoredMatrix
from pathalg.isolation import plain_torch
from pathalg.loading.load import ModelLike, load
from pathalg.memory import DEFAULT_BUDGET
from pathalg.types import File, Ids, Prompt


@plain_torch()
def matrix(
    model: ModelLike,
    *,
    ov: str | None = None,
    qk: str | None = None,
    term: str | None = None,
    writer: str | None = None,
    reader: str | None = None,
    offset: int = 0,
) -> FactoredMatrix:
    """One of the paper's matrices, from the weights alone. Give `ov`, `qk` or `term`, or `writer` with `reader`.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        ov: A head such as "1.3", or a virtual head such as "0.1 1.3", for its OV circuit [source token, output token].
        qk: A head, for its QK circuit [query token, key token].
        term: A path that crosses only heads, such as "tok 0.1 1.3", for the matrix of its term.
        writer: Where a virtual weight starts: "tok", "pos", a head or an MLP.
        reader: Where it ends: a later head's port such as "1.3:k", an MLP, or "logits".
        offset: For a model with rotary positions, how many tokens the key is behind the query.

    Returns:
        A `FactoredMatrix`, which is kept as two thin factors and acts on row vectors.

    Example:
        >>> pa.matrix("two-layer", writer="0.7", reader="1.0:k").shape
        (32, 32)
    """
    return weights.matrix(load(model), ov=ov, qk=qk, term=term, writer=writer, reader=reader, offset=offset)


@plain_torch()
def bigrams(model: ModelLike, token: str | int | Sequence[str | int] | None = None, *, top: int = 10) -> ngrams.Bigrams:
    """List the next tokens that the direct path, from the embedding straight to the logits, predicts.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        token: The token to look up, as text or an id, or a list of them. The default is some common ones.
        top: How many common tokens to look up, if none is given.

    Returns:
        A `Bigrams`, with a row for each token.

    Example:
        >>> pa.bigrams("zero-layer", " United").rows[0]["outputs"][:2]
        [' States', ' Nations']
    """
    return ngrams.bigrams(load(model), token, top=top)


@plain_torch()
def trigrams(
    model: ModelLike,
    head: str | None = None,
    *,
    source: str | int | None = None,
    top: int = 10,
    bugs: bool = False,
    offset: int = 0,
) -> ngrams.Trigrams:
    """Read heads as tables of skip-trigrams, [source] … [destination] → [output], from their QK and OV circuits.

    With no head and no source, a model that comes with corpus counts gives each head's most readable rows in turn.
    Otherwise the strongest rows are given.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        head: A head such as "0.3". The default is all of them.
        source: One source token to look up, as text or an id.
        top: How many rows to list.
        bugs: Whether to show where a head crosses two real trigrams into one that the corpus never has.
        offset: For a model with rotary positions, how many tokens the key is behind the query.

    Returns:
        A `Trigrams`, with a row for each head and source.

    Example:
        >>> pa.trigrams("one-layer", "0.4", source=" try").rows[0]["outputs"][:2]
        [' except', ' finally']
    """
    return ngrams.trigrams(load(model), head, source=source, top=top, bugs=bugs, offset=offset)


@plain_torch()
def heads(model: ModelLike, head: str | None = None, *, offset: int = 0) -> head_scores.Heads:
    """Score heads for copying, from their weights, and for where they attend on repeated random tokens.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        head: One head such as "1.3", or a virtual head such as "0.1 1.3". The default is every head.
        offset: For a model with rotary positions, how many tokens the key is behind the query.

    Returns:
        A `Heads`, which can also be given to `render` as `names`.

    Example:
        >>> round(pa.heads("two-layer", "1.0").heads[0]["induction"], 1)
        0.9
    """
    return head_scores.heads(load(model), head, offset=offset)


@plain_torch()
def composition(model: ModelLike, *, top: int = 20, offset: int = 0) -> pairs.Composition:
    """Score how strongly each head's output is read by each later head's query, key and value, from the weights.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        top: How many pairs are printed and drawn. The result holds all of them.
        offset: For a model with rotary positions, how many tokens the key is behind the query.

    Returns:
        A `Composition`, with the highest score first.

    Example:
        >>> [pair["port"] for pair in pa.composition("two-layer").pairs[:4]]
        ['q', 'k', 'k', 'k']
    """
    return pairs.composition(load(model), top=top, offset=offset)


@plain_torch()
def scores(
    model: ModelLike,
    head: str,
    prompt: Prompt | None = None,
    *,
    ids: Ids | None = None,
    query: int | None = None,
    key: int | None = None,
    top: int = 20,
    bos: bool | None = None,
) -> score_terms.Scores:
    """Expand one head's attention score into pairs of a path into its query and a path into its key.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        head: A head such as "1.3".
        prompt: Text, token ids or a chat. With none, the pairs are symbolic terms with no values.
        ids: The prompt as token ids, which are taken as given.
        query: The position that attends. The default is the last.
        key: The position that is attended to. The default is the one that scores highest.
        top: How many pairs to list.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.

    Returns:
        A `Scores`.

    Example:
        >>> best = pa.scores("two-layer", "1.5", "The ship left the cold shore. The ship left the cold").pairs[0]
        >>> best["query"], best["key"]
        ('tok', 'tok 0.7')
    """
    return score_terms.scores(load(model), head, prompt, ids=ids, query=query, key=key, top=top, bos=bos)


@plain_torch()
def orders(
    model: ModelLike,
    prompt: Prompt | None = None,
    *,
    text: File | None = None,
    ids: Ids | None = None,
    bos: bool | None = None,
    memory: float = DEFAULT_BUDGET,
) -> losses.Orders:
    """Measure the next-token loss when only the paths that cross at most k heads are kept, for each k.

    Attention patterns and norm scales are frozen, and an MLP's output is a source, of order 0.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        prompt: Text, token ids or a chat, on which the loss is measured.
        text: A text file to measure on instead. With neither, a bundled model uses its held-out text.
        ids: The prompt as token ids, which are taken as given.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.
        memory: The budget for working memory in gigabytes, beside the weights.

    Returns:
        An `Orders`.

    Example:
        >>> [round(loss) for loss in pa.orders("two-layer", "She saw the green ship. It was a green ship").losses]
        [8, 5, 5]
    """
    return losses.orders(load(model), prompt, text=text, ids=ids, bos=bos, memory=memory)


@plain_torch()
def attention(
    model: ModelLike,
    head: str,
    prompt: Prompt | None = None,
    *,
    ids: Ids | None = None,
    weighted: bool = False,
    bos: bool | None = None,
) -> patterns.Attention:
    """A head's attention pattern on a prompt.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        head: A head such as "1.3", or a virtual head such as "0.1 1.3", whose pattern is the product of its heads'.
        prompt: Text, token ids or a chat.
        ids: The prompt as token ids, which are taken as given.
        weighted: Whether to multiply each weight by the norm of the value at its source.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.

    Returns:
        An `Attention`.

    Example:
        >>> found = pa.attention("two-layer", "1.5", "She saw the green ship. It was a green")
        >>> found.tokens[found.pattern[-1].argmax()]
        ' ship'
    """
    return patterns.attention(load(model), head, prompt, ids=ids, weighted=weighted, bos=bos)


@plain_torch()
def neuron(
    model: ModelLike,
    unit: str,
    prompt: Prompt | None = None,
    baseline: Prompt | None = None,
    *,
    ids: Ids | None = None,
    baseline_ids: Ids | None = None,
    text: File | None = None,
    top: int = 10,
    bos: bool | None = None,
) -> units.Neuron:
    """Show what a neuron or a dictionary's feature is: the tokens that it raises and lowers, and where it fires.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        unit: A neuron such as "m10.2326", or a feature such as "f6.47" of a model loaded with `features`.
        prompt: Text, token ids or a chat, along which its activation is shown.
        baseline: A second input, along which it is shown too.
        ids: The prompt as token ids, which are taken as given.
        baseline_ids: The baseline as token ids.
        text: A text file in which to find the contexts where it is most active.
        top: How many tokens and contexts to list.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.

    Returns:
        A `Neuron`.

    Example:
        >>> found = pa.neuron("gpt2", "m10.2326", "The siege lasted from the year 1548 to the year 15")
        >>> max(found.activations["prompt"], key=lambda at: at["activation"])["token"]
        ' 15'
    """
    return units.neuron(
        load(model), unit, {"prompt": (prompt, ids), "baseline": (baseline, baseline_ids)}, text, top, bos
    )
