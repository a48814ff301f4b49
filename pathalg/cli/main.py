"""The entry point. Bad input ends with one message and status 2; a closed pipe and Ctrl-C end quietly."""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

import pathalg
from pathalg.cli import paper, paths, ranks, tour
from pathalg.cli.options import grouped
from pathalg.errors import PathalgError, PathalgWarning
from pathalg.text import visible

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

for command in (
    *(tour.demo, tour.models, paths.expand, paths.rank, paths.total, paths.patch, paths.circuit, paths.render),
    *(paths.report, paper.bigrams, paper.trigrams, paper.heads, paper.composition, paper.scores, paper.orders),
    *(paper.attention, paper.matrix),
):
    app.command("sum" if command is paths.total else command.__name__)(grouped(command))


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
    """A transformer as a sum over its paths. Start with: pathalg demo"""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with warnings.catch_warnings():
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
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python reports it again as it exits
        sys.exit(141)
    finally:
        ranks.leave()


def _fail(message: str) -> None:
    lines = [visible(line) for line in message.split("\n")]
    # A caret must stay under the text that it marks.
    caret = len(lines) > 1 and lines[1].lstrip().startswith("^")
    print("error:" + ("\n" if caret else " ") + "\n".join(lines), file=sys.stderr)
    sys.exit(2)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    if ranks.leads():
        print(f"warning: {visible(str(message))}", file=sys.stderr)
