"""The part of a question that says which model runs the baseline."""

from dataclasses import dataclass

from pathalg.text import visible


@dataclass(frozen=True)
class ModelChange:
    """How the model that runs the baseline differs from the prompt's."""

    model: str | None  # None for the prompt's own
    revision: str | None
    without: list[str]  # the components that are taken out of it
    ablation: str | None  # what they write: "zero" or "mean"

    def words(self, own: str) -> str:
        """To follow "in" or "with", as in "in gpt2 with 9.9 zeroed". `own` is the name of the prompt's model."""
        name = visible(own) if self.model is None else visible(self.model)
        if self.model == own:  # a checkpoint, or a model in memory that has kept its name
            name = f"the other {name}" if self.revision is None else f"{name} at {visible(self.revision[:8])}"
        more = len(self.without) - 8
        listed = ", ".join(self.without) if more <= 1 else f"{', '.join(self.without[:8])} and {more} more"
        return f"{name} with {listed} {'zeroed' if self.ablation == 'zero' else 'mean-ablated'}" if listed else name
