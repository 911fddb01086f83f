"""Errors, warnings and progress callbacks."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

# Called with the current stage and its completed fraction, or None if that is unknown.
type Progress = Callable[[str, float | None], None]


class EmcliError(Exception):
    """The data cannot be read or fitted. The message gives the cause, location and remedy."""


class UsageError(EmcliError):
    """The options conflict with each other or with the data."""


class FitWarning(NamedTuple):
    """A warning about a result: a stable `code` for scripts, and a `message` with the remedy."""

    code: str
    message: str


def ignore_progress(stage: str, fraction: float | None) -> None:
    """Discard a progress update."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise EmcliError naming the `extra` that `purpose` requires."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise EmcliError(
            f"{purpose} needs the '{extra}' extra. "
            f"Install it from emcli's source directory with: pip install '.[{extra}]'"
        ) from None
