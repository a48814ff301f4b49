"""Starts the command. Ctrl-C is provided for before anything slow is imported."""

import gc
import os
import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job goes on ignoring it
        # An extension module may turn KeyboardInterrupt into another error, or swallow it, so none is raised.
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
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
