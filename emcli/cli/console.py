"""Terminal input and output: input paths, messages and the progress bar."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO
lazy import glob

import click
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.progress_bar import ProgressBar
lazy from rich.table import Table
lazy from rich.text import Text

from emcli.errors import Progress, ignore_progress
from emcli.report import styled_text
from emcli.text import escape_control_characters

PROGRESS_DELAY_SECONDS = 1.0
_STYLES = {"Error": "bold red", "Warning": "bold yellow", "Note": "dim"}


def get_terminal_width(stream: IO[str]) -> int:
    try:
        return max(os.get_terminal_size(stream.fileno()).columns or 80, 40)
    except OSError, ValueError:  # no terminal, or Windows' NUL, which claims to be one
        return 80


def print_message(severity: str, message: str, code: str = "") -> None:
    """Print a message on stderr: wrapped on a terminal, and otherwise as one line for grep."""
    label = f"{severity} [{code}]:" if code else f"{severity}:"
    width = get_terminal_width(sys.stderr) if sys.stderr.isatty() else sys.maxsize
    first, *rest = styled_text.render_paragraph(f"{label} {message}", width)
    styled_text.write_lines(
        [[(label, _STYLES[severity]), (first[0][0][len(label) :], "")], *rest], sys.stderr
    )
    sys.stderr.flush()


def resolve_input_paths(names: Sequence[str]) -> tuple[str, ...]:
    """Return the paths in `names`, or stdin if there are none. On a terminal, show the help."""
    if not names and (sys.stdin is None or sys.stdin.isatty()):
        raise click.exceptions.NoArgsIsHelpError(click.get_current_context())
    return tuple(path for name in names for path in _expand_glob(name)) or ("-",)


def _expand_glob(pattern: str) -> list[str]:
    """Expand `pattern` on Windows, whose shells leave that to the program."""
    if os.name != "nt" or os.path.exists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern)) or [pattern]


@contextmanager
def show_progress(quiet: bool) -> Iterator[Progress]:
    """Yield a progress callback. Its bar appears after PROGRESS_DELAY_SECONDS."""
    if quiet or not sys.stderr.isatty():
        yield ignore_progress
        return
    latest: tuple[str, float | None] = ("Working", None)
    finished = threading.Event()

    def update_progress(stage: str, fraction: float | None) -> None:
        nonlocal latest
        latest = stage, fraction

    def display_bar() -> None:
        if finished.wait(PROGRESS_DELAY_SECONDS):
            return

        def render_bar() -> Table:
            stage, fraction = latest
            grid = Table.grid(padding=(0, 1))
            grid.add_row(
                Text(escape_control_characters(stage)),
                ProgressBar(1, fraction or 0, 30, fraction is None),
            )
            return grid

        console = Console(stderr=True)
        with Live(
            None, console=console, get_renderable=render_bar, transient=True, redirect_stdout=False
        ):
            finished.wait()

    display_thread = threading.Thread(target=display_bar, daemon=True)
    display_thread.start()
    try:
        yield update_progress
    finally:
        finished.set()
        display_thread.join()
