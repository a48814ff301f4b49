"""Where paths start when the baseline is another model: the names of the sources, and the stage that holds each.

d9.9, dm3   what a component writes on the baseline's input, less what the baseline's model wrote there
dr5         the same for whatever is done to the stream itself after layer 5, such as a steering hook
dE, dU      the same for the embeddings, and for the final norm and the unembedding
"""

from pathalg.model.kinds import Kind
from pathalg.model.nodes import EMBEDDING_CHANGE, OUTPUT_CHANGE, Node
from pathalg.model.shape import Shape


def change_in(component: Node) -> Node:
    return Node(component.kind.change, component.layer, component.index)


def stream_changes(shape: Shape) -> list[Node | None]:
    """For each stage, the change in the stream that follows it. Before a carry there is none, since the carry has it.

    Inside a layer it is named after the block before it: dra5 follows layer 5's attention.
    """
    changes: list[Node | None] = []
    block = ""
    for (first, *_), following in zip(shape.stages, [*shape.stages[1:], None], strict=False):
        block = block if first.carries else first.kind.letter or "a"
        inside = block if following is not None and following[0].layer == first.layer else ""
        kind = Kind(f"dr{inside}", "stream change", "change", f"d_r{inside}")
        changes.append(None if following is not None and following[0].carries else Node(kind, first.layer))
    return changes


def possible_changes(shape: Shape) -> frozenset[Node]:
    components = (change_in(node) for layer in shape.layers for node in layer.nodes)
    return frozenset({EMBEDDING_CHANGE, *components, *filter(None, stream_changes(shape)), OUTPUT_CHANGE})


def what_changed(change: Node) -> str:
    """In words, such as "head 9.9" for d9.9."""
    if change.kind.numbers == 0:
        return "the embeddings" if change == EMBEDDING_CHANGE else "the final norm and unembedding"
    if change.kind.letter.startswith("dr"):
        return f"the stream {'after' if change.kind.letter == 'dr' else 'inside'} layer {change.layer}"
    return f"{change.kind.noun.removesuffix(' change')} {str(change).removeprefix('d')}"
