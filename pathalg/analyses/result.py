"""What every result shares. A result is a dataclass of plain data, and its fields are what it saves."""

import csv
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

from pathalg import __version__, files
from pathalg.questions.question import Question
from pathalg.records import from_json, to_json
from pathalg.rendering.table import Table
from pathalg.rendering.views import View
from pathalg.text import visible
from pathalg.types import File, Record

SCHEMA = 1  # of everything that `--json` prints. Each kind of result also has a format of its own
R = TypeVar("R", bound="Result")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(ABC):
    """Prints as a table, displays in a notebook, and saves itself.

    A field is saved under its own name, or under the `key` in its metadata. One whose key is None is not saved.

    Attributes:
        kind: The name of this kind of result in a saved file.
        format: The version of its saved form.
        derived: The properties that are saved beside the fields, for programs that read the JSON.
        views: Its pictures by name, of which the first is the default.
        version: The version of pathalg that computed it.
    """

    kind: ClassVar[str]
    format: ClassVar[int] = 1
    derived: ClassVar[tuple[str, ...]] = ()
    views: ClassVar[Mapping[str, View]]

    version: str = __version__

    @abstractmethod
    def records(self) -> list[Record]:
        """One dict for each row, as `pandas.DataFrame` takes them."""

    @abstractmethod
    def table(self) -> Table:
        """What it prints, with `text()` and `html()`."""

    def to_dict(self) -> Record:
        """What the command prints with `--json`. The fields of the question stand beside the result's own."""
        own = {key: to_json(getattr(self, name)) for name, key in _keys(type(self)).items()}
        header = {"schema": SCHEMA, "kind": self.kind, "format": self.format, "version": own.pop("version")}
        derived = {name: to_json(getattr(self, name)) for name in self.derived}
        return header | own.pop("question", {}) | derived | own

    def save(self, file: File) -> None:
        """Write the result to a file.

        Args:
            file: A .json gets all of it, which `pathalg.read` opens again. A .csv gets its records.
        """
        as_table = files.check_output(file, ("json", "csv")) == "csv"
        files.write(file, as_csv(self.records()) if as_table else dumps(self.to_dict()) + "\n")

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RunResult(Result):
    """The result of analysing a run.

    Attributes:
        question: What was asked: the `model` and its `revision`, the `rule`, the `measure`, and in `questions` each
            row's `prompt`, `baseline`, `target` and `versus`.
    """

    question: Question


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelResult(Result):
    """The result of analysing a model.

    Attributes:
        model: The model's name.
        revision: Its commit on the hub, or None if it is not from there.
        notes: The lines that are printed above the table.
    """

    model: str
    revision: str | None
    notes: list[str]


class Summarised(ABC):
    """An object that holds tensors or a run. It prints, draws and saves as its summary, which is a plain result."""

    @property
    @abstractmethod
    def summary(self) -> Result:
        """All that it prints and draws, which is what `pathalg.read` gives once it is saved."""

    def records(self) -> list[Record]:
        """One dict for each row, as `pandas.DataFrame` takes them."""
        return self.summary.records()

    def to_dict(self) -> Record:
        """What the command prints with `--json`."""
        return self.summary.to_dict()

    def save(self, file: File) -> None:
        """Write the summary to a file.

        Args:
            file: A .json gets all of it, which `pathalg.read` opens again. A .csv gets its records.
        """
        self.summary.save(file)

    def __str__(self) -> str:
        return str(self.summary)

    def _repr_html_(self) -> str:
        return self.summary.table().html()


def from_dict(kind: type[R], content: Mapping[str, Any]) -> R:
    """The result whose `to_dict` this is."""
    given = {name: content[key] for name, key in _keys(kind).items() if key in content}
    return from_json(kind, given | {"question": content})


def _keys(kind: type[Result]) -> dict[str, str]:
    """Each saved field's key in JSON."""
    return {field.name: key for field in fields(kind) if (key := field.metadata.get("key", field.name))}


def dumps(content: Record) -> str:
    return json.dumps(content, indent=1, allow_nan=False)


def as_csv(records: list[Record]) -> str:
    def cell(value: object) -> object:
        """A spreadsheet would run text that begins like a formula."""
        if value is None or isinstance(value, int | float):
            return value
        text = visible(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text

    page = io.StringIO()
    writer = csv.writer(page, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([list(records[0])] if records else [])
    writer.writerows(map(cell, record.values()) for record in records)
    return page.getvalue()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PairResult(Result):
    """Of two runs side by side. It is saved under the first one's model."""

    first: Question
    second: Question

    @property
    def model(self) -> str:
        return self.first.model

    @property
    def revision(self) -> str | None:
        return self.first.revision
