"""The entry point. Bad input ends with one message and status 2, and a closed pipe ends quietly."""

import errno
import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

import pathalg
from pathalg.cli import accounts, paper, paths, ranks, tour
from pathalg.cli.options import grouped
from pathalg.errors import PathalgError, PathalgWarning
from pathalg.files import one_command, reason
from pathalg.text import visible

_UNWRITABLE = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO)

JOBS: dict[str, list[Callable[..., None]]] = {
    "Get started": [tour.demo, tour.models],
    "Explain a behaviour": [
        *(accounts.explain, accounts.cues, paths.report, accounts.nodes, paths.rank, paths.total, accounts.compare)
    ],
    "Read what a part does": [accounts.decode, accounts.neuron, paper.attention, paper.heads],
    "Test a claim": [paths.verify, paths.patch, paths.circuit],
    "Write out and draw a model": [paths.expand, paths.render],
    "Repeat the analyses of Elhage et al. 2021": [
        *(paper.matrix, paper.bigrams, paper.trigrams, paper.composition, paper.scores, paper.orders)
    ],
}
TERMS = {
    "path": "One way from an input token to the logits, across some heads and MLPs. 'tok m0 9.9:q' starts at a "
    "token's embedding, crosses the MLP of layer 0, and enters head 9 of layer 9 by its query.",
    "port": "The input that a head is entered by: its query (q), key (k) or value (v).",
    "pattern": "A set of paths, such as 'through 9.9', or '... 9.9' for those that end there.",
    "target": "The answer whose score is explained: by default, its log-probability. The score of a rival answer, "
    "the versus, may be subtracted.",
    "baseline": "A second prompt in which the behaviour is absent. The effect is the change from it to the prompt.",
    "cue": "A word of the prompt that the answer rests on. With no baseline, near words in its place make some.",
    "value": "A path's exact share of the effect, or with no baseline, of the score. All values add up to it.",
    "rule": "How the model is made linear for one run, so that paths have values. The frozen and gate rules share out "
    "a score, and the contrast rule shares out the change from a baseline.",
    "s.e.": "The standard error of a mean over several prompts.",
    "patch": "An experiment: the real model is run with the baseline's input on some paths.",
}


def _name(command: Callable[..., None]) -> str:
    return "sum" if command is paths.total else command.__name__


class _ByJob(TyperGroup):
    """Lists the commands by job, each with the first line of its help, and then the terms that they use."""

    def format_commands(self, ctx: object, formatter: Any) -> None:
        width = max(map(len, self.commands))
        summaries = {
            job: {_name(command): str(command.__doc__).splitlines()[0] for command in commands}
            for job, commands in JOBS.items()
        }
        for title, entries in (summaries | {"Terms": TERMS}).items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in entries.items()])


app = typer.Typer(
    cls=_ByJob, add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)

for command in chain(*JOBS.values()):
    app.command(_name(command))(grouped(command))


def _version(asked: bool) -> None:
    if asked:
        print(f"pathalg {pathalg.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    """Rewrite a transformer as a sum over its paths, to explain what it predicts.

    Start with 'pathalg demo'. For a command's options, run 'pathalg COMMAND --help'.
    """


def main() -> None:
    if sys.stdout is None:
        _fail("cannot write the output: it is closed. Send it to a terminal or a file")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with warnings.catch_warnings(), one_command():
            warnings.simplefilter("default", PathalgWarning)
            warnings.showwarning = _show_warning
            try:
                app(prog_name="pathalg")
            finally:
                sys.stdout.flush()
    except PathalgError as error:
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("allocate memory", "out of memory")):
            raise
        _fail("out of memory: lower the budget (--memory), use --dtype bfloat16, or shorten the prompt")
    except OSError as error:
        if error.errno not in _UNWRITABLE or error.filename is not None:
            raise
        with suppress(io.UnsupportedOperation):  # Python would report the failure again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            sys.exit(141)
        _fail(f"cannot write the output: {reason(error)}. Send it to an open file on a disk that has room")
    finally:
        ranks.leave()


def _say(message: str) -> None:
    with suppress(OSError):
        typer.echo(message, err=True)


def _fail(message: str) -> NoReturn:
    lines = [visible(line) for line in message.split("\n")]
    # A caret must stay under the text that it marks.
    caret = len(lines) > 1 and lines[1].lstrip().startswith("^")
    _say("error:" + ("\n" if caret else " ") + "\n".join(lines))
    sys.exit(2)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    if ranks.leads():
        _say(f"warning: {visible(str(message))}")
