"""The rules: ways to turn a model's run into linear maps. docs/rules.md says what each one's values mean.

A layer's shape asks a rule which of its ports remain, and the layer itself asks it what to hold fixed.
"""

from dataclasses import dataclass

from pathalg.arguments import choose

PORTS = ("q", "k", "v")


@dataclass(frozen=True)
class Rule:
    name: str
    # With a baseline, every non-linear function becomes its secant between the two runs, and what both runs share
    # drops out. Without one, attention patterns and norm scales are held at the values of the prompt's run.
    uses_baseline: bool
    mlps_are_steps: bool  # if not, only heads are, and any other layer's recorded output is a source

    @property
    def has_constants(self) -> bool:
        """Whether biases are sources."""
        return not self.uses_baseline

    def __str__(self) -> str:
        return self.name


FROZEN = Rule("frozen", uses_baseline=False, mlps_are_steps=False)
GATE = Rule("gate", uses_baseline=False, mlps_are_steps=True)
CONTRAST = Rule("contrast", uses_baseline=True, mlps_are_steps=True)
RULES = {rule.name: rule for rule in (FROZEN, GATE, CONTRAST)}


def rule_named(name: object) -> Rule:
    return RULES[choose("rule", name, list(RULES))]
