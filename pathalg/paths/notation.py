"""Text -> Pattern. The grammar is in docs/notation.md."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pathalg.errors import PathalgError, brief
from pathalg.model.kinds import HEAD, Kind
from pathalg.model.nodes import REST, Item, Node, Step, node_of
from pathalg.text import visible

MAX_PATTERN_LENGTH = 20_000
EVERYTHING = "..."  # the text of the set of all paths, however its pattern spelt that
CLAUSES = ("through", "avoiding", "order")

Span = tuple[int, int]  # an inclusive range; of positions, negative ones count from the end
Where = Span | str  # what follows an @: a range of positions, or the name of a class of them
# A slot, as a pattern sees it: which of the pattern's positions include it. With no prompt, True is all and False none.
PositionClass = frozenset[Where] | bool

# Every slot of a pair of prompts is in just one of these. paths/positions.py defines them.
NAMED_POSITIONS = ("before", "changed", "after", "between", "end")
LAST_UNIT = 10**9

_RANGE = r"_|[0-9]{1,9}(?:-[0-9]{1,9})?"
_HEAD = re.compile(rf"({_RANGE})\.({_RANGE})|[Ll]({_RANGE})[Hh]({_RANGE})|a({_RANGE})\.h({_RANGE})")
_LETTERED = re.compile(
    rf"([a-z]{{1,3}})({_RANGE})(?:\.(?:([a-z]?)({_RANGE})|(bias|rest|shared)))?"
)  # m5, m5.17 or m5.e3
_POSITIONS = re.compile(r"(-?[0-9]{1,9})(?:-(-?[0-9]{1,9}))?")
_WORDS = {"tok": "tok", "pos": "pos", "bU": "bU", "head": "head", "mlp": "m", "bias": "bias", "_": "step"}
_WORDS |= {"features": "f", "chance": "chance", "dE": "dE", "dU": "dU", "changes": "change"}


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a pattern's text, for errors to point at."""

    text: str
    start: int
    end: int

    def __str__(self) -> str:
        return self.text[self.start : self.end]

    def part(self, start: int, end: int | None = None) -> "Excerpt":
        return Excerpt(self.text, self.start + start, self.end if end is None else self.start + end)

    def error(self, message: str) -> PathalgError:
        before, marked, after = (
            visible(re.sub(r"\s", " ", part))
            for part in (self.text[: self.start][-40:], str(self)[:60], self.text[self.end :][:40])
        )
        return PathalgError(f"{before}{marked}{after}\n{' ' * len(before)}{'^' * max(1, len(marked))} {message}")


@dataclass(frozen=True)
class Name:
    """One name in a word. A field that is None matches anything."""

    excerpt: Excerpt
    kind: str  # the letter of a kind of node, or "head", "bias" or "step"
    layers: Span | None = None
    heads: Span | None = None
    units: Span | None = None  # the second number of a name that has a letter, as of a neuron
    port: str | None = None
    positions: Where | None = None
    mark: str = ""  # what comes before the units, as in m5.e3; or the word in their place, as in f6.rest

    @property
    def bare(self) -> str:
        """As written, less any port and position."""
        return str(self.excerpt).partition("@")[0].partition(":")[0]

    def reaches(self, layer: int) -> bool:
        return _in(layer, self.layers)

    def matches(self, item: Item, where: PositionClass) -> bool:
        """Whether it names this source or step at these positions. A range is judged by its first unit."""
        if self.positions is not None and not (where if isinstance(where, bool) else self.positions in where):
            return False
        node = node_of(item)
        if self.port not in (None, item.port if isinstance(item, Step) else None) or not _in(node.layer, self.layers):
            return False
        if self.kind == "step":
            return isinstance(item, Step) and not node.on_stream
        if self.kind in ("bias", "change"):
            return node.kind.role == self.kind
        if self.units is None:
            return self.kind in (node.kind.key, node.whole.kind.key) and _in(node.index, self.heads)
        return self.numbers(node.kind) and _in(node.index, self.units)

    def numbers(self, kind: Kind) -> bool:
        """Whether it numbers nodes of this kind: m5.17 numbers neurons, and m5.e3 experts."""
        return self.kind == kind.key and kind.numbers == 2 and self.mark in (kind.mark, kind.rest)

    def head(self) -> Node | None:
        """The head that this names, if it names just one."""
        if self.layers and self.heads and self.layers[0] == self.layers[1] and self.heads[0] == self.heads[1]:
            return Node(HEAD, self.layers[0], self.heads[0])
        return None


@dataclass(frozen=True)
class Word:
    names: tuple[Name, ...]
    optional: bool = False
    repeats: bool = False
    negated: bool = False  # it matches any step that its names do not

    @property
    def is_plain(self) -> bool:
        """Whether it is only a list of names."""
        return not (self.optional or self.repeats or self.negated)

    def matches(self, item: Item, where: PositionClass) -> bool:
        if self.negated:
            is_step = isinstance(item, Step) and not item.node.on_stream
            return is_step and not self._lists(item, excluding(where))
        return self._lists(item, where)

    def _lists(self, item: Item, where: PositionClass) -> bool:
        layer = node_of(item).layer
        if layer not in self._names_at:
            self._names_at[layer] = [name for name in self.names if _in(layer, name.layers)]
        return any(name.matches(item, where) for name in self._names_at[layer])

    @cached_property
    def _names_at(self) -> dict[int, list[Name]]:
        """The names that reach each layer. A word may have dozens, and is tried on every step of the model."""
        return {}


@dataclass(frozen=True)
class Pattern:
    text: str
    words: tuple[Word, ...]
    through: tuple[Word, ...]
    avoiding: tuple[Word, ...]
    order: Span | None

    def names(self) -> Iterator[Name]:
        for word in (*self.words, *self.through, *self.avoiding):
            yield from word.names

    @property
    def has_clauses(self) -> bool:
        return bool(self.through or self.avoiding or self.order)

    @property
    def starts_open(self) -> bool:
        """Whether it starts with `...`, so that any steps may come first."""
        first = self.words[0]
        return first.optional and first.repeats and not first.negated and any(map(_is_any_step, first.names))

    @property
    def is_everything(self) -> bool:
        return self.starts_open and len(self.words) == 1 and not self.has_clauses


def excluding(where: PositionClass) -> PositionClass:
    """The class to use for a name that takes paths out of a set.

    A set with no prompt has every path that some positions would let in. So `avoiding 9.9@3` removes nothing there.
    """
    return not where if isinstance(where, bool) else where


def _is_any_step(name: Name) -> bool:
    return name.kind == "step" and name.port is None and name.positions is None


def parse(text: str) -> Pattern:
    if len(text) > MAX_PATTERN_LENGTH:
        raise PathalgError(
            f"the pattern has {len(text):,} characters, over the limit of {MAX_PATTERN_LENGTH:,}: "
            "shorten it with ranges such as 9-11._"
        )
    excerpts = (Excerpt(text, *match.span()) for match in re.finditer(r"\S+", text))
    words: list[Word] = []
    clauses: dict[str, list[Excerpt]] = {clause: [] for clause in CLAUSES}
    for excerpt in excerpts:
        if str(excerpt) in CLAUSES:
            argument = next(excerpts, None)
            if argument is None or str(argument) in CLAUSES:
                example = "2" if str(excerpt) == "order" else "9.9"
                raise excerpt.error(f"{excerpt} needs one word after it, as in '{excerpt} {example}'")
            clauses[str(excerpt)].append(argument)
        elif any(clauses.values()):
            raise excerpt.error(
                "a clause takes one word, and comes last: join names with commas and no spaces, or move this"
            )
        else:
            words.append(_word(excerpt))
    orders = [_order(excerpt) for excerpt in clauses["order"]]
    return Pattern(
        " ".join(text.split()) or "...",
        tuple(words) or (_word(Excerpt("...", 0, 3)),),
        tuple(_clause(excerpt) for excerpt in clauses["through"]),
        tuple(_clause(excerpt) for excerpt in clauses["avoiding"]),
        (max(low for low, _ in orders), min(high for _, high in orders)) if orders else None,
    )


def _word(excerpt: Excerpt) -> Word:
    text = str(excerpt)
    if text in ("...", "…"):
        return Word((Name(excerpt, "step"),), optional=True, repeats=True)
    mark = text[-1] if text[-1] in "*+?" and len(text) > 1 else ""
    negated = text.startswith("^")
    names, start = [], int(negated)
    for piece in text[start:].removesuffix(mark).split(","):
        names.append(_name(excerpt.part(start, start + len(piece))))
        start += len(piece) + 1
    return Word(tuple(names), optional=mark in ("*", "?"), repeats=mark in ("*", "+"), negated=negated)


def _clause(excerpt: Excerpt) -> Word:
    word = _word(excerpt)
    if word.optional or word.repeats:
        raise excerpt.error("a clause names steps without repeating them, as in 'through 9.6,9.9'")
    if word.negated:
        raise excerpt.error("a clause takes no ^: to leave steps out, write 'avoiding 9.6,9.9'")
    return word


def _order(excerpt: Excerpt) -> Span:
    span = _span(str(excerpt), excerpt) if re.fullmatch(_RANGE, str(excerpt)) else None
    if span is None:
        raise excerpt.error("an order is a number of heads or a range, as in 'order 2' or 'order 1-3'")
    return span


def _name(excerpt: Excerpt) -> Name:
    rest, at, position_text = str(excerpt).partition("@")
    body, colon, port = rest.partition(":")
    layers = heads = units = None
    mark = ""
    if body in _WORDS:
        kind = _WORDS[body]
    elif match := _HEAD.fullmatch(body):
        kind = "head"
        layers, heads = (_span(group, excerpt) for group in match.groups() if group is not None)
    elif match := _LETTERED.fullmatch(body):
        kind, layers, mark = match[1], _span(match[2], excerpt), match[3] or match[5] or ""
        units = (REST, REST) if match[5] else _units(kind, match[4], excerpt) if match[4] else None
    else:
        raise excerpt.error(_unknown(str(excerpt)))
    if colon and not re.fullmatch("[a-z]", port):
        raise excerpt.part(len(body), len(rest)).error("a port is one letter, such as a head's :q, :k or :v")
    positions = _positions(position_text, excerpt.part(len(rest))) if at else None
    return Name(excerpt, kind, layers, heads, units, port or None, positions, mark)


def _units(kind: str, text: str, excerpt: Excerpt) -> Span:
    """`m3._` is all of the MLP, but `f3._` leaves out what the features miss."""
    return _span(text, excerpt) or (0 if kind == "f" else REST, LAST_UNIT)


def _unknown(text: str) -> str:
    if not text:
        return "a name is missing: write lists without spaces, as in 9.6,9.9"
    if ">" in text or "→" in text:
        return "steps are separated by spaces, without arrows, as in 'tok m0 9.9'"
    if "*" in text:
        return "the wildcard is _, as in 9._; a * comes at the end of a word and repeats it"
    if text == "logits":
        return "the logits are the implied end of every path: leave this out"
    return f"cannot read {brief(text, 30)}: names are like 9.9, m3, m3.17, tok, 9._, head, mlp, _ and ..."


def _span(text: str, excerpt: Excerpt) -> Span | None:
    if text == "_":
        return None
    low, _, high = text.partition("-")
    if int(low) > int(high or low):
        raise excerpt.error(f"this range runs backward: write {high}-{low}")
    return int(low), int(high or low)


def _positions(text: str, excerpt: Excerpt) -> Where:
    if text in NAMED_POSITIONS or re.fullmatch(r"\+[1-9][0-9]{0,8}", text):
        return text
    match = _POSITIONS.fullmatch(text)
    if match is None:
        raise excerpt.error("a position is like @14, @-1, @2-5, @changed, @after or @between, and comes after any port")
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high and (low < 0) == (high < 0):
        raise excerpt.error(f"this range runs backward: write @{high}-{low}")
    return low, high


def _in(value: int, span: Span | None) -> bool:
    return span is None or span[0] <= value <= span[1]


def parse_word(text: object, repair: str) -> Word:
    """One word with no repetition, such as `9.6,9.9:q@-1`. `repair` says what was expected."""
    if not isinstance(text, str) or not text.strip():
        raise PathalgError(f"{brief(text)} names nothing: {repair}")
    pattern = parse(text)
    word = pattern.words[0]
    if len(pattern.words) > 1 or pattern.has_clauses or not word.is_plain:
        raise PathalgError(f"{brief(text)} is not one word: {repair}")
    return word
