"""Starts the command. Ctrl-C is provided for before anything slow is imported."""

import gc
import os
import signal
from types import FrameType


def _interrupt(_: int, frame: FrameType | None) -> None:
    """An import may turn KeyboardInterrupt into another error, or swallow it, so there the process ends at once."""
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            os._exit(130)
        frame = frame.f_back
    raise KeyboardInterrupt


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job goes on ignoring it
        signal.signal(signal.SIGINT, _interrupt)
    # Modules live as long as the process, so looking for garbage among them is wasted, at the start and at the exit.
    gc.disable()
    from pathalg.cli import main as command

    gc.freeze()
    gc.enable()
    try:
        command.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
