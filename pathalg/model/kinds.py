"""The kinds of node. A kind is all that the notation, the formulas and the pictures know about a node.

A new kind of layer brings a `Kind` of its own, and nothing has to be added here.
"""

from dataclasses import dataclass
from typing import Literal

# input  starts paths, and is no part of a layer: an embedding, or the measure at equal logits
# bias   starts paths with a constant of the model's own
# head   an attention head. A path's order is the number that it crosses
# layer  any other component, such as an MLP
# part   a neuron, an expert or a dictionary's feature: one of the things that a component can be split into
# site   a point of the residual stream that a dictionary splits. Every path that passes it takes one of its parts
# carry  a function of the stream itself, such as a norm after a sum. Every path passes it, so no path names it
# change starts paths with what the prompt's model writes and the baseline's model does not
Role = Literal["input", "bias", "head", "layer", "part", "site", "carry", "change"]


@dataclass(frozen=True)
class Kind:
    letter: str  # what its nodes' names start with, as in m5 or tok. A head's name starts with its layer
    noun: str  # what one of them is called in a sentence
    role: Role
    symbol: str  # its operator in a formula, or as a source its vector. A head's operators are named by port
    numbers: int = 1  # in a node's name: none in tok, the layer in m5, and the layer and an index in 5.2 or m5.17
    mark: str = ""  # comes before the index, as in m5.e3
    rest: str = "rest"  # the name of the part that holds what the numbered ones leave

    @property
    def key(self) -> str:
        """What a pattern's names are matched by."""
        return self.letter or "head"

    @property
    def plural(self) -> str:
        return self.noun + ("es" if self.noun.endswith("s") else "s")

    @property
    def bias(self) -> "Kind":
        """The source that holds the constant of a layer of this kind: b5 for heads, and bm5 for an MLP."""
        return Kind(f"b{self.letter}", f"{self.noun} bias", "bias", f"b_{self.symbol}" if self.letter else "b")

    @property
    def change(self) -> "Kind":
        """The source that holds what differs in a component of this kind: d9.9 for a head, and dm3 for an MLP."""
        symbol = f"d_{self.symbol}" if self.letter else "d"
        return Kind(f"d{self.letter}", f"{self.noun} change", "change", symbol, self.numbers)


HEAD = Kind("", "head", "head", "", numbers=2)
MLP = Kind("m", "MLP", "layer", "M")
NEURON = Kind("m", "neuron", "part", "M", numbers=2, rest="bias")
DICTIONARY = Kind("f", "dictionary", "site", "F")
FEATURE = Kind("f", "feature", "part", "F", numbers=2)
MIXER = Kind("s", "mixer", "layer", "S")  # moves between positions, by other means than softmax heads
MIXTURE = Kind("m", "mixture", "layer", "M")
EXPERT = Kind("m", "expert", "part", "M", numbers=2, mark="e", rest="shared")
