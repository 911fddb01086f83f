"""The progress bar."""

import io
import sys
import threading

from emcli.cli import console


def test_progress_bar_shows_the_stage_on_a_terminal(monkeypatch):
    is_drawn = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "Fitting groups" in text:
                is_drawn.set()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(console, "PROGRESS_DELAY_SECONDS", 0)
    with console.show_progress(quiet=False) as progress:
        progress("Fitting groups", 0.5)
        assert is_drawn.wait(timeout=60)
