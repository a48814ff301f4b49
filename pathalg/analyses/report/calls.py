"""A call of the library, which both fills a table of the page and is offered under it as a command."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pathalg.analyses.decoding import decode
from pathalg.analyses.explanation.account import explain
from pathalg.analyses.nodes import nodes
from pathalg.analyses.ranking import rank
from pathalg.analyses.sums import evaluate
from pathalg.engine.run import Run
from pathalg.paths.selection import Paths

FUNCTIONS: dict[str, Any] = {"explain": explain, "rank": rank, "nodes": nodes, "sum": evaluate, "decode": decode}


@dataclass(frozen=True)
class Call:
    """An option that is None or False is left to its default."""

    command: str
    paths: Paths | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if value is not None and value is not False}

    def on(self, run: Run) -> Any:
        return FUNCTIONS[self.command](run, *[self.paths] * (self.paths is not None), **self.given)


@dataclass(frozen=True)
class Python:
    """Writes calls for someone who made the page in Python."""

    run: str = "run"

    def write(self, call: Call) -> str:
        """A set that is not text has no spelling, so it keeps the name of `report`'s argument."""
        paths = [] if call.paths is None else [json.dumps(call.paths) if isinstance(call.paths, str) else "paths"]
        keywords = [
            f"{name}={value if isinstance(value, int) else json.dumps(value, ensure_ascii=False)}"
            for name, value in call.given.items()
        ]
        return f"pa.{FUNCTIONS[call.command].__name__}({', '.join([self.run, *paths, *keywords])})"

    def with_cue(self, cue: str | None, token: str | None = None) -> "Python":
        named = "" if cue is None else f", {json.dumps(cue, ensure_ascii=False)}"
        return Python(f"pa.with_cues({self.run}{named})")


@dataclass(frozen=True)
class Shell:
    """Writes calls for someone who made the page by the command, on the model and the question that they typed."""

    model: str
    question: Mapping[str, Any]  # the options that were not left to their defaults

    def write(self, call: Call) -> str:
        paths = [] if call.paths is None else [str(call.paths)]
        return shlex.join(["pathalg", call.command, self.model, *paths, *_flags({**call.given, **self.question})])

    def with_cue(self, cue: str | None, token: str | None = None) -> "Shell":
        """`token` is the part of a reply that is explained."""
        pinned = {} if token is None else {"token": token}
        return replace(self, question={**pinned, **self.question, "cue": cue or "auto"})


Language = Python | Shell


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if name == "positions" and isinstance(value, str):
            yield f"--{value}-positions"
        elif name == "names":
            yield from _flags({"name": [f"{group}={members}" for group, members in value.items()]})
        elif isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            for one in value if isinstance(value, list) else [value]:
                yield from (f"--{flag}", str(one))
