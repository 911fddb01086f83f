"""Run the command line, and convert every exception to a message and an exit code."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

import click
from click.shell_completion import shell_complete

from emcli.cli.commands import emcli
from emcli.cli.console import print_message
from emcli.errors import EmcliError, UsageError

FAILED, USAGE_ERROR, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141
SIGNAL_BASE = 128  # plus the signal's number


def run(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`, and return its exit code."""
    has_stdout = sys.stdout is not None
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Raise SystemExit on a signal, so that a partial output file is removed.
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda number, _: sys.exit(SIGNAL_BASE + number))
    try:
        if not (
            has_stdout or any(word.startswith(("-o", "--output", "--figure")) for word in arguments)
        ):
            raise EmcliError("stdout is closed, so the result would be lost. Save it with -o FILE.")
        code = _invoke_command(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return BROKEN_PIPE
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except Exception as error:
        if os.environ.get("EMCLI_TRACEBACK") and not isinstance(error, EmcliError):
            raise
        with suppress(OSError):
            sys.stdout.flush()
        print_message("Error", _format_error(error))
        return FAILED
    return code


def _invoke_command(arguments: Sequence[str]) -> int:
    """Run the command. Click's own `main` would turn Ctrl-C and a broken pipe into exit code 1."""
    if instruction := os.environ.get("_EMCLI_COMPLETE"):
        return shell_complete(emcli, {}, "emcli", "_EMCLI_COMPLETE", instruction)
    try:
        with emcli.make_context("emcli", list(arguments)) as context:
            return int(emcli.invoke(context) or 0)
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except UsageError as error:
        print_message("Error", f"{error} See 'emcli {arguments[0]} --help'.")
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "emcli"
        print_message(
            "Error", f"{' '.join(error.format_message().split())} See '{command} --help'."
        )
    return USAGE_ERROR


def _format_error(error: Exception) -> str:
    if isinstance(error, EmcliError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Lower --memory to spill more rows to disk, or fit a smaller model."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'The output'}: {error.strerror}."
    return (
        f"emcli failed unexpectedly ({type(error).__name__}: {error}). "
        "Please report it, with the output of the same command under EMCLI_TRACEBACK=1."
    )
