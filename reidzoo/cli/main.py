"""The entry point of the `reidzoo` command: help, dispatch, error messages and exit statuses."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from reidzoo.cli.help import COMMAND_HELP, OVERVIEW
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.runtime.allocator import enable_memory_reuse
from reidzoo.version import __version__

HELP_FLAGS = ("-h", "--help", "help")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        arguments: The command and its arguments. None reads `sys.argv`, and also applies `tune_process`.

    Returns:
        The exit status: 0 on success, 2 after an error that the user can fix, and 130 after Ctrl-C.
    """
    if arguments is None:
        tune_process()
        sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: PTH123, SIM115  (None if started with `2>&-`)
    command, *command_arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        _dispatch_command(command, command_arguments)
    except (ReidError, OSError) as error:
        from reidzoo.runtime.console import escape_control_characters

        print(escape_control_characters(f"error: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " Resume from the last checkpoint with: reidzoo train resume=DIRECTORY" if command == "train" else ""
        print(f"\nStopped.{hint}", file=sys.stderr)
        return 130
    return 0


def _dispatch_command(command: str, arguments: Sequence[str]) -> None:
    if command in HELP_FLAGS:
        print(COMMAND_HELP.get(arguments[0] if arguments else "", OVERVIEW), end="")
    elif command == "--version":
        print(f"reidzoo {__version__}")
    elif command not in COMMAND_HELP:
        raise make_unknown_name_error("command", command, COMMAND_HELP)
    elif set(arguments) & set(HELP_FLAGS):
        print(COMMAND_HELP[command], end="")
    else:
        from reidzoo.cli.commands import run_command

        run_command(command, arguments)


def tune_process() -> None:
    """Tune the allocator and the garbage collector for the whole process. Library code must not call this."""
    enable_memory_reuse()
    # Importing the libraries creates about a million objects, which the default thresholds would scan repeatedly.
    gc.set_threshold(20_000, 10, 100)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # torch imports triton and onnx, whose nanobind modules report every object that is not collected at exit as a leak.
    if "torch" not in sys.modules:
        gc.freeze()
