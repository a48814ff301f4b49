"""Text -> Pattern. The grammar is in docs/notation.md."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pathalg.errors import PathalgError, brief
from pathalg.graph.nodes import PORTS, Head, Mlp, Source, Step
from pathalg.text import visible

MAX_PATTERN_LENGTH = 20_000
CLAUSES = ("through", "avoiding", "order")

Span = tuple[int, int]  # an inclusive range; of positions, negative ones count from the end
Held = frozenset[Span] | bool  # the position ranges that a token lies in; with no prompt, all or none

_RANGE = r"_|[0-9]{1,9}(?:-[0-9]{1,9})?"
_HEAD = re.compile(rf"({_RANGE})\.({_RANGE})|[Ll]({_RANGE})[Hh]({_RANGE})|a({_RANGE})\.h({_RANGE})")
_LAYERED = re.compile(rf"(m|b|bm)({_RANGE})")
_POSITIONS = re.compile(r"(-?[0-9]{1,9})(?:-(-?[0-9]{1,9}))?")
_WORDS = {"tok": "tok", "pos": "pos", "bU": "bU", "head": "head", "mlp": "m", "bias": "bias", "_": "step"}


@dataclass(frozen=True)
class Place:
    """A stretch of a pattern's text, for errors to point at."""

    text: str
    start: int
    end: int

    def __str__(self) -> str:
        return self.text[self.start : self.end]

    def part(self, start: int, end: int | None = None) -> "Place":
        return Place(self.text, self.start + start, self.end if end is None else self.start + end)

    def error(self, message: str) -> PathalgError:
        before, marked, after = (
            visible(re.sub(r"\s", " ", part))
            for part in (self.text[: self.start][-40:], str(self)[:60], self.text[self.end :][:40])
        )
        return PathalgError(f"{before}{marked}{after}\n{' ' * len(before)}{'^' * max(1, len(marked))} {message}")


@dataclass(frozen=True)
class Name:
    """One name in a word. A field that is None matches anything."""

    place: Place
    kind: str  # a source's kind, or "head", "bias" or "step"; "m" is an MLP as a source or as a step
    layers: Span | None = None
    heads: Span | None = None
    port: str | None = None
    positions: Span | None = None

    def matches(self, item: Source | Step, held: Held) -> bool:
        if self.positions is not None and not (held if isinstance(held, bool) else self.positions in held):
            return False
        if isinstance(item, Source):
            constant = self.kind == "bias" and item.kind in ("b", "bm", "bU")
            return self.port is None and (constant or self.kind == item.kind) and _in(item.layer, self.layers)
        if self.port not in (None, item.port) or not _in(item.node.layer, self.layers):
            return False
        if isinstance(item.node, Mlp):
            return self.kind in ("m", "step")
        return self.kind in ("head", "step") and _in(item.node.index, self.heads)

    def head(self) -> Head | None:
        """The head that this names, if it names just one."""
        if self.layers and self.heads and self.layers[0] == self.layers[1] and self.heads[0] == self.heads[1]:
            return Head(self.layers[0], self.heads[0])
        return None


@dataclass(frozen=True)
class Word:
    names: tuple[Name, ...]
    optional: bool = False
    repeats: bool = False

    def matches(self, item: Source | Step, held: Held) -> bool:
        return any(name.matches(item, held) for name in self.names)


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


def parse(text: str) -> Pattern:
    if len(text) > MAX_PATTERN_LENGTH:
        raise PathalgError(
            f"the pattern has {len(text):,} characters, over the limit of {MAX_PATTERN_LENGTH:,}: "
            "shorten it with ranges such as 9-11._"
        )
    places = (Place(text, *match.span()) for match in re.finditer(r"\S+", text))
    words: list[Word] = []
    clauses: dict[str, list[Place]] = {clause: [] for clause in CLAUSES}
    for place in places:
        if str(place) in CLAUSES:
            argument = next(places, None)
            if argument is None or str(argument) in CLAUSES:
                example = "2" if str(place) == "order" else "9.9"
                raise place.error(f"{place} needs one word after it, as in '{place} {example}'")
            clauses[str(place)].append(argument)
        elif any(clauses.values()):
            raise place.error(
                "a clause takes one word, and comes last: join names with commas and no spaces, or move this"
            )
        else:
            words.append(_word(place))
    orders = [_order(place) for place in clauses["order"]]
    return Pattern(
        " ".join(text.split()) or "...",
        tuple(words) or (_word(Place("...", 0, 3)),),
        tuple(_clause(place) for place in clauses["through"]),
        tuple(_clause(place) for place in clauses["avoiding"]),
        (max(low for low, _ in orders), min(high for _, high in orders)) if orders else None,
    )


def _word(place: Place) -> Word:
    text = str(place)
    if text in ("...", "…"):
        return Word((Name(place, "step"),), optional=True, repeats=True)
    mark = text[-1] if text[-1] in "*+?" and len(text) > 1 else ""
    names, start = [], 0
    for piece in text.removesuffix(mark).split(","):
        names.append(_name(place.part(start, start + len(piece))))
        start += len(piece) + 1
    return Word(tuple(names), optional=mark in ("*", "?"), repeats=mark in ("*", "+"))


def _clause(place: Place) -> Word:
    word = _word(place)
    if word.optional or word.repeats:
        raise place.error("a clause names steps without repeating them, as in 'through 9.6,9.9'")
    return word


def _order(place: Place) -> Span:
    span = _span(str(place), place) if re.fullmatch(_RANGE, str(place)) else None
    if span is None:
        raise place.error("an order is a number of heads or a range, as in 'order 2' or 'order 1-3'")
    return span


def _name(place: Place) -> Name:
    rest, at, position_text = str(place).partition("@")
    body, colon, port = rest.partition(":")
    layers = heads = None
    if body in _WORDS:
        kind = _WORDS[body]
    elif match := _HEAD.fullmatch(body):
        kind = "head"
        layers, heads = (_span(group, place) for group in match.groups() if group is not None)
    elif match := _LAYERED.fullmatch(body):
        kind, layers = match[1], _span(match[2], place)
    else:
        raise place.error(_unknown(str(place)))
    if colon and port not in PORTS:
        raise place.part(len(body), len(rest)).error("a port is :q, :k or :v")
    if colon and kind not in ("head", "step"):
        raise place.part(len(body), len(rest)).error(f"only a head has ports: write {body}")
    positions = _positions(position_text, place.part(len(rest))) if at else None
    return Name(place, kind, layers, heads, port or None, positions)


def _unknown(text: str) -> str:
    if not text:
        return "a name is missing: write lists without spaces, as in 9.6,9.9"
    if ">" in text or "→" in text:
        return "steps are separated by spaces, without arrows, as in 'tok m0 9.9'"
    if "*" in text:
        return "the wildcard is _, as in 9._; a * comes at the end of a word and repeats it"
    if text == "logits":
        return "the logits are the implied end of every path: leave this out"
    return f"cannot read {brief(text, 30)}: names are like 9.9, m3, tok, 9._, head, mlp, _ and ..."


def _span(text: str, place: Place) -> Span | None:
    if text == "_":
        return None
    low, _, high = text.partition("-")
    if int(low) > int(high or low):
        raise place.error(f"this range runs backward: write {high}-{low}")
    return int(low), int(high or low)


def _positions(text: str, place: Place) -> Span:
    match = _POSITIONS.fullmatch(text)
    if match is None:
        raise place.error("a position is like @14, @-1 or @2-5, and comes after any port")
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high and (low < 0) == (high < 0):
        raise place.error(f"this range runs backward: write @{high}-{low}")
    return low, high


def _in(value: int | None, span: Span | None) -> bool:
    return span is None or (value is not None and span[0] <= value <= span[1])
