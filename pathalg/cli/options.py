"""Groups of options that commands share. A command takes a group as one argument."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import pathalg as pa
from pathalg import files
from pathalg.analyses.result import dumps
from pathalg.analyses.saved import result_class
from pathalg.cli import ranks
from pathalg.errors import PathalgError, brief
from pathalg.memory import DEFAULT_BUDGET
from pathalg.model.changes import possible_changes
from pathalg.model.graph import ANY_QUESTION, lower
from pathalg.model.rules import CONTRAST, FROZEN, rule_named
from pathalg.paths.selection import select
from pathalg.questions.tables.cells import parse_ids
from pathalg.questions.tables.sources import unescaped
from pathalg.rendering.views import chosen_view

if TYPE_CHECKING:
    from pathalg.engine.run import Run
    from pathalg.loading.model import Model


def option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def switch(name: str, help: str) -> Any:
    return Option(name, help=help)


PatternArgument = Annotated[
    str | None,
    Argument(help="Which paths, such as 'through 8.6', or '... 9.9' for those that end there. Default: all."),
]
RuleOption = Annotated[
    str | None,
    option(
        "RULE",
        "How the model is made linear: frozen (attention is fixed, and MLPs start paths), gate (paths cross MLPs too) "
        "or contrast (the change from a baseline). Default: contrast with a baseline, else frozen.",
    ),
]
Top = Annotated[int, Option(metavar="K", help="How many to list.")]
Json = Annotated[bool, switch("--json", "Print JSON.")]
Memory = Annotated[float, Option(metavar="GB", help="The budget for working memory, beside the weights.")]
Offset = Annotated[int, Option(metavar="N", help="With rotary positions, how many tokens the key is behind the query.")]
NoCaption = Annotated[bool, switch("--no-caption", "Draw it with no caption or title, for a paper.")]
SplitOption = Annotated[
    list[str] | None,
    option("LAYERS", "Tell apart the neurons of one MLP (m10) or all (mlp), or likewise features (f6, features)."),
]
FeaturesOption = Annotated[
    list[str] | None,
    option("FOLDER", "A sparse autoencoder or transcoder, by folder or hub name. Repeat it for other layers."),
]
Prove = Annotated[bool, switch("--prove", "Guarantee that no larger path was missed.")]
Check = Annotated[
    bool, switch("--check", "Test each listed path in the real model, by taking it out and by putting it back.")
]


@dataclass
class Source:
    model: Annotated[
        str,
        Argument(help="A bundled name, a hub name such as gpt2, a folder, or layers x heads, as in 2x4 or 12x12+mlp."),
    ]
    revision: Annotated[str | None, option("REV", "A hub branch, tag or commit.")] = None
    trust_remote_code: Annotated[bool, switch("--trust-remote-code", "Run code that comes with the checkpoint.")] = (
        False
    )

    def load(self, **more: Any) -> "Model":
        return pa.load(self.model, revision=self.revision, trust_remote_code=self.trust_remote_code, **more)


@dataclass
class WeightOptions(Source):
    dtype: Annotated[str, Option(metavar="TYPE", help="float32, float64, or bfloat16 with float32 arithmetic.")] = (
        "float32"
    )
    device: Annotated[str, Option(metavar="NAME", help="The torch device to compute on.")] = "cpu"

    def load(self, **more: Any) -> "Model":
        return super().load(dtype=self.dtype, device=ranks.own_device(self.device), **more)


@dataclass
class Featured(WeightOptions):
    features: FeaturesOption = None

    def load(self, **more: Any) -> "Model":
        return super().load(features=self.features or None, **more)


@dataclass
class Places:
    positions: Annotated[bool, switch("--positions", "Tell apart the token positions that each step writes to.")] = (
        False
    )
    named_positions: Annotated[
        bool,
        switch(
            "--named-positions", "Name positions by where the baseline differs (@changed, @after), for mixed templates."
        ),
    ] = False
    numbered_positions: Annotated[
        bool, switch("--numbered-positions", "Number positions even if rows differ in length, counting from the end.")
    ] = False

    @property
    def how(self) -> bool | str:
        if self.named_positions and self.numbered_positions:
            raise PathalgError("positions are named or numbered: give one of these flags, not both")
        return "named" if self.named_positions else "numbered" if self.numbered_positions else self.positions


@dataclass
class PromptOptions:
    prompt: Annotated[str | None, option("TEXT", "The input text.")] = None
    ids: Annotated[str | None, option("IDS", "The input as token ids, such as 5,8,3.")] = None
    bos: Annotated[
        bool | None,
        Option("--bos/--no-bos", help="Put the start token before text, or not. Default: what the model expects."),
    ] = None

    def keywords(self) -> dict[str, Any]:
        given = dataclasses.asdict(self)
        for name in ("ids", "baseline_ids", "target_id", "versus_id"):
            if given.get(name) is not None:
                given[name] = parse_ids(given[name], "--" + name.replace("_", "-"))
        return given


@dataclass
class QuestionOptions(PromptOptions):
    baseline: Annotated[
        list[str] | None,
        option("TEXT", "A second input, of any length, in which the behaviour is absent. Repeat it for several."),
    ] = None
    mask: Annotated[
        str | None, option("TEXT", "Make the baseline by putting the mean embedding in place of this text.")
    ] = None
    cue: Annotated[
        str | None,
        option("TEXT", "Make baselines by swapping this word for near ones. With 'auto', the word is found too."),
    ] = None
    chat: Annotated[bool, switch("--chat", "Send the prompt as a user's message, by the model's template.")] = False
    prefill: Annotated[str | None, option("TEXT", "Text that the reply to a chat starts with.")] = None
    chat_option: Annotated[
        list[str] | None, option("NAME=VALUE", "A variable of the chat template, as in enable_thinking=false.")
    ] = None
    generate: Annotated[
        int | None, option("N", "Make the target what the model writes next, up to this many tokens.")
    ] = None
    token: Annotated[str | None, option("TEXT", "Explain only this part of the model's reply, or of the target.")] = (
        None
    )
    target: Annotated[
        list[str] | None,
        option("TOKEN", "The answer to explain, with any leading space. Repeat it for a set. Default: the top token."),
    ] = None
    versus: Annotated[
        list[str] | None, option("TOKEN", "A rival answer, whose score is subtracted. Repeat it for a set.")
    ] = None
    baseline_ids: Annotated[str | None, option("IDS", "The baseline as token ids.")] = None
    target_id: Annotated[str | None, option("ID", "The target as an id, or a set such as 8,9.")] = None
    versus_id: Annotated[str | None, option("ID", "The versus as an id, or a set.")] = None
    data: Annotated[
        str | None,
        option(
            "FILE", "Average over the rows of a CSV, TSV, xlsx, Parquet, JSON(L) or txt file of prompts and answers."
        ),
    ] = None
    column: Annotated[
        list[str] | None,
        option(
            "NAME=SOURCE", "Where --data keeps the prompt, target and so on, as in target=answer or 'target= {a.b}'."
        ),
    ] = None
    baseline_embedding: Annotated[
        str | None, option("mean", "Make the baseline by putting the mean embedding in place of every token.")
    ] = None
    baseline_model: Annotated[
        str | None, option("NAME", "Run the baseline, or the same prompt, in this model of the same shape.")
    ] = None
    baseline_revision: Annotated[
        str | None, option("REV", "Run it in this hub branch, tag or commit of that model, or of MODEL.")
    ] = None
    baseline_without: Annotated[
        list[str] | None, option("NODES", "Run it with these heads or MLPs taken out, as in 9.6,9.9.")
    ] = None
    ablation: Annotated[str | None, option("HOW", "What those write: zero, or their mean. Default: zero.")] = None
    position: Annotated[int | None, option("N", "The position whose prediction is explained. Default: the last.")] = (
        None
    )
    rule: RuleOption = None
    measure: Annotated[
        str | None,
        option(
            "NAME",
            "The answer's score: logprob, prob, logit or centred (less the mean logit). A patch also takes kl. "
            "Default: logprob, or the logit difference if the target and the versus are one token each.",
        ),
    ] = None
    memory: Memory = DEFAULT_BUDGET

    @property
    def changes_model(self) -> bool:
        return any(x is not None for x in (self.baseline_model, self.baseline_revision, self.baseline_without or None))

    @property
    def may_have_baseline(self) -> bool:
        return self.changes_model or any(
            x is not None
            for x in (self.baseline or None, self.baseline_ids, self.baseline_embedding, self.mask, self.cue, self.data)
        )

    def trace(self, model: "Model", pattern: str | None = None) -> "Run":
        """The pattern is checked first, since that needs no weights."""
        if pattern is not None and not self.data:
            rule = rule_named(self.rule) if self.rule else CONTRAST if self.may_have_baseline else FROZEN
            changes = possible_changes(model.shape) if self.changes_model else frozenset()
            select(lower(model.shape, rule, ANY_QUESTION | changes), pattern)
        given = self.keywords()
        given["baseline"] = (self.baseline[0] if len(self.baseline) == 1 else self.baseline) if self.baseline else None
        for name in ("target", "versus", "target_id", "versus_id"):
            given[name] = dict.fromkeys(given[name]).keys() if given[name] else None  # a set that keeps its order
        given["baseline_without"] = self.baseline_without or None
        del given["column"], given["chat_option"]
        return pa.trace(
            model, **given, columns=self.columns(), chat_options=self.chat_options(), distributed=ranks.join()
        )

    def chat_options(self) -> dict[str, object]:
        """A value is read as JSON if it can be, with true and false in any case, and is otherwise text."""
        options: dict[str, object] = {}
        for name, text in _named(self.chat_option, "--chat-option", "VALUE", "enable_thinking=false").items():
            try:
                options[name] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
            except ValueError:
                options[name] = text
        return options

    def columns(self) -> dict[str, str]:
        named = _named(self.column, "--column", "SOURCE", "target=answer")
        return {name: unescaped(source) for name, source in named.items()}


def _named(texts: list[str] | None, flag: str, what: str, example: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or name.strip() in values:
            raise PathalgError(f"{flag} is {brief(text)}: write NAME={what} once for each name, as in {example}")
        values[name.strip()] = value
    return values


@dataclass
class Output:
    json: Json = False
    save: Annotated[str | None, option("FILE", "Save the result as .json or .csv.")] = None
    draw: Annotated[str | None, option("FILE", "Draw it as .svg, .png or .pdf, or a diagram as .dot.")] = None
    view: Annotated[str | None, option("NAME", "Which picture, where the command's help names several.")] = None
    no_caption: NoCaption = False

    def prepare(self, kind: str) -> None:
        """Refuse a file that cannot be written, before the work."""
        if self.save is not None:
            files.check_output(self.save, ("json", "csv"))
        if self.draw is not None:
            chosen_view(result_class(kind).views, self.view, self.draw)
        elif self.view is not None:
            raise PathalgError("--view chooses a picture: give --draw FILE too")

    def show(self, result: Any, names: Any = None, text: str | None = None) -> None:
        """The result, or `text` in its place, is printed first, so that a picture which is refused does not lose it."""
        text = text or (dumps(result.to_dict()) if self.json else str(result))
        if ranks.leads():
            try:
                print(text, flush=True)
            finally:
                if self.save is not None:
                    result.save(self.save)
                if self.draw is not None:
                    pa.render(result, self.draw, view=self.view, names=names, caption=not self.no_caption)


@dataclass
class NameOptions:
    name: Annotated[
        list[str] | None, option("GROUP=HEADS", "Name heads in a circuit's diagram, as in 'name mover=9.6,9.9'.")
    ] = None
    label_heads: Annotated[
        bool, switch("--label-heads", "Label induction heads and the like, by the scores of the heads command.")
    ] = False

    def of(self, model: "Model | None") -> Any:
        from pathalg.rendering.names import group_names

        if self.label_heads:
            if self.name or model is None:
                raise PathalgError("--label-heads needs a model, and cannot go with --name: use one of them")
            return pa.heads(model)
        groups = parse_groups(self.name)
        if model is not None and groups:
            group_names(lower(model.shape, CONTRAST), groups)
        return groups


def parse_groups(texts: list[str] | None) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts or ():
        group, _, members = text.rpartition("=")
        if not group:
            raise PathalgError(f"--name is {brief(text)}: write GROUP=HEADS, as in 'name mover=9.6,9.9'")
        groups.setdefault(group, []).append(members)
    return groups


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each group's fields as parameters, and hand the command the groups."""
    groups: dict[str, Any] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += list(inspect.signature(groups[name]).parameters.values())
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        built = {
            n: group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)}) for n, group in groups.items()
        }
        command(**built, **given)

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    flat.__dict__["__signature__"] = inspect.Signature(keywords)
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
