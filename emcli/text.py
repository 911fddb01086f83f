"""Formatting and escaping of numbers, lists and user-supplied text."""

import re
from collections.abc import Sequence

MAX_LIST_ITEMS = 12
MAX_QUOTE_LENGTH = 40
_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_FORMULA = r"(?i)\s*(?![-+]?[\d.,]+(e[-+]?\d+)?$|[-+]+$)[=+\-@]."


def format_count(number: float, noun: str) -> str:
    """Return `number` with `noun`, pluralized: '1 row', '1,200 rows'."""
    return f"{number:,.15g} {noun}{'' if number == 1 else 's'}"


def format_list(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LIST_ITEMS
    return ", ".join(names[:MAX_LIST_ITEMS]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`: 'PatientID' and 'patient_id' give patient, id."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def truncate_text(text: str) -> str:
    return text if len(text) <= MAX_QUOTE_LENGTH else text[:MAX_QUOTE_LENGTH] + "..."


def escape_control_characters(text: str, keep: str = "") -> str:
    """Escape the control characters not in `keep`, to prevent terminal escape injection."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def escape_cell(text: str) -> str:
    """Escape control characters and spreadsheet formulas: =1+1 becomes '=1+1."""
    text = escape_control_characters(text, keep="\n\t")
    return "'" + text if re.match(_FORMULA, text) else text


def decode_argument(argument: str) -> str:
    """Decode `argument` as UTF-8. In an ASCII locale it arrives with surrogate escapes."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def format_alternatives(options: Sequence[str]) -> str:
    """Join `options` as 'a, b, or c'."""
    return options[0] if len(options) == 1 else f"{', '.join(options[:-1])}, or {options[-1]}"
