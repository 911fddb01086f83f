"""Parsing of a cell's text as a number, missing value, interval or binary outcome."""

import math
import re
import unicodedata
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

POINT, COMMA = ".", ","

_NA = ("", "NA", "N/A", "N.A.", "NaN", "-NaN", "NULL", "#N/A", "#NA", "<NA>", "\\N", "?")
# These are valid categories, so they mean "missing" only in numeric columns.
_NUMERIC_NA = ("None", "nil", "missing", "n.d.", "k.A.", ".", "..", "-", "--", "–", "—", "缺失")


def _expand_case_variants(words: Iterable[str]) -> frozenset[str]:
    return frozenset(case(w) for w in words for case in (str, str.lower, str.upper, str.capitalize))


MISSING_LABELS = _expand_case_variants(_NA)
MISSING_NUMBERS = MISSING_LABELS | _expand_case_variants(_NUMERIC_NA)

SPREADSHEET_ERROR = r"#(?:[A-Z/0]+[!?]|N/A|#+$)"
_FORMULA = r"""=[-+\w('"$@{. ]"""
# LibreOffice keeps the stored placeholders unless it is told to recalculate.
RECALCULATION_HINT = (
    "Open the file in a spreadsheet program, recalculate it (Ctrl+Alt+F9 in Excel, "
    "Ctrl+Shift+F9 in LibreOffice) and save it."
)
_NUMBER_LIKE = (
    rf"[-+<>~≈$€£¥(\s]*[.,]?\d|[-+]?(?i:inf|infinity|∞)$|{SPREADSHEET_ERROR}|{_FORMULA}"
    r"|(?:[<>]=|[≤≥])\s*-?[.,]?\d|[\[(](?:-?[\d.]+|-(?i:inf))[,;]"
)
UNITS = (
    r"[kcmndµμ]?[mgslv]|[kmg]?(?:pa|hz|w|j|b)|in|ft|lbs?|oz|h|hrs?|mins?|sec|yrs?|inch(?:es)?"
    r"|(?:centi|milli|kilo)?(?:met(?:er|re)|gram)s?|ppm|ppb|mph|deg.?|usd|eur|gbp|mmhg|bpm"
    r"|(?:second|minute|hour|day|week|month|year|degree|pound)s?|厘米|米|千克|公斤|克|岁|元|秒|分钟"
)
_AMOUNT = r"[-+]?\d[\d.,]*"
_QUANTITY = rf"{_AMOUNT} ?(?:{UNITS}|[%$€£]|°[CF]?)|-?[$€£¥] ?{_AMOUNT}"
_SUPERSCRIPT = "[²³¹⁰-₟①-⓿]"
_THOUSANDS = {POINT: ", '’", COMMA: ". '’"}  # thousands separators, by decimal mark
_TO_PYTHON = {mark: str.maketrans(mark, POINT, others) for mark, others in _THOUSANDS.items()}


@cache
def _compile_number_pattern(decimal: str) -> re.Pattern[str]:
    thousands = _THOUSANDS[decimal]
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+"
    indian_grouping = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if "," in thousands else ""
    digits = rf"(?:\d+|{grouped}{indian_grouping})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+]?(?:{digits})(?:[eE][-+]?\d+)?", re.ASCII)


def normalize_cell(cell: str) -> str:
    """Strip `cell`, and convert full-width digits and Unicode minus signs to ASCII."""
    if not (cell.isascii() or re.search(_SUPERSCRIPT, cell)):
        cell = re.sub("[−‐‑‒–](?=.)", "-", unicodedata.normalize("NFKC", cell))
        cell = re.sub("[\u200b-\u200f\ufeff]", "", cell)
    return cell.strip()


def parse_number(cell: str, decimal: str) -> float | None:
    """Return the value of `cell` under the mark `decimal`, or None if it is not a number."""
    cell = normalize_cell(cell)
    if not _compile_number_pattern(decimal).fullmatch(cell):
        return None
    return float(cell.translate(_TO_PYTHON[decimal]))


def get_possible_marks(cell: str) -> str:
    """Return the decimal marks under which `cell` is a number: '.', ',', both or neither."""
    cell = normalize_cell(cell)
    return "".join(mark for mark in _THOUSANDS if _compile_number_pattern(mark).fullmatch(cell))


def is_number(cell: str) -> bool:
    return bool(get_possible_marks(cell))


def is_missing(cell: str) -> bool:
    return normalize_cell(cell) in MISSING_NUMBERS


def is_formula(cell: str) -> bool:
    return bool(re.match(_FORMULA, cell))


def is_quantity(cell: str) -> bool:
    """Whether `cell` is a number with an optional unit: 1,75, 39 mm, $5."""
    return is_number(cell) or bool(re.fullmatch(_QUANTITY, normalize_cell(cell)))


def is_number_like(cell: str) -> bool:
    """Whether `cell` is a number or a malformed one: 17o.2, 165cm, <5, $3, #DIV/0!, inf, =A1."""
    return bool(re.match(_NUMBER_LIKE, normalize_cell(cell)))


def to_text(value: object) -> str:
    """Convert `value` to text. An integral float has no decimals."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value)


def quote_cell(cell: str, separator: str) -> str:
    if separator in cell or '"' in cell or "\n" in cell or "\r" in cell:
        return '"' + cell.replace('"', '""') + '"'
    return cell


def join_cells(cells: Iterable[str], separator: str) -> str:
    """Join `cells` into one CSV record, without a line terminator."""
    return separator.join(quote_cell(cell, separator) for cell in cells)


_COMPARISON = r"(<=|>=|[<>≤≥≦≧⩽⩾])\s*(.+)"
_BRACKETS = r"([\[(\]])(.+)([\])\[])"
_RANGE = r"(-?[\d.,]+)\s*(?:-|—|to)\s*(-?[\d.,]+)"
_INFINITY = r"(?i)[-+]?(inf(inity)?|∞)"


class Interval(NamedTuple):
    low: float
    high: float
    includes_low: bool = True
    includes_high: bool = True
    is_range: bool = False  # written with a dash, as dates, scores and codes also are
    is_comparison: bool = False  # written with a sign such as < or >=


def parse_infinity(cell: str) -> float | None:
    cell = normalize_cell(cell)
    if not re.fullmatch(_INFINITY, cell):
        return None
    return -math.inf if cell.startswith("-") else math.inf


@lru_cache(maxsize=1 << 14)
def parse_interval(cell: str, decimal: str | None) -> Interval | None:
    """Parse `cell` as an interval, or return None.

    A number has equal bounds. The order of the bounds is not validated.
    """
    cell = normalize_cell(cell)
    if match := re.fullmatch(_COMPARISON, cell):
        sign, bound = match[1], _parse_bound(match[2], decimal)
        if bound is None:
            return None
        if sign[0] in "<≤≦⩽":
            return Interval(-math.inf, bound, includes_high=sign != "<", is_comparison=True)
        return Interval(bound, math.inf, includes_low=sign != ">", is_comparison=True)
    if (value := _parse_bound(cell.removesuffix("+"), decimal)) is not None:
        return Interval(value, math.inf if cell.endswith("+") else value)
    if match := re.fullmatch(_BRACKETS, cell):
        separator = next((mark for mark in (";", ", ") if mark in match[2]), ",")
        bounds = [
            parse_infinity(bound_text) or _parse_bound(bound_text, decimal)
            for bound_text in match[2].split(separator)
        ]
        if len(bounds) == 2 and bounds[0] is not None and bounds[1] is not None:
            return Interval(bounds[0], bounds[1], match[1] == "[", match[3] == "]")
    elif (match := re.fullmatch(_RANGE, cell)) and not any(map(_has_leading_zero, match.groups())):
        low, high = (_parse_bound(bound_text, decimal) for bound_text in match.groups())
        if low is not None and high is not None:
            return Interval(low, high, is_range=True)
    return None


def _parse_bound(text: str, decimal: str | None) -> float | None:
    """Parse a finite number. Without `decimal`, infer the mark, and reject the ambiguous 1,500."""
    marks = decimal or get_possible_marks(text)
    if not marks or (len(marks) > 1 and "," in text):
        return None
    value = parse_number(text, marks[0])
    return value if value is not None and math.isfinite(value) else None


def _has_leading_zero(text: str) -> bool:
    """Whether `text` is zero-padded, as components of dates and codes are."""
    return bool(re.match(r"0\d", text))


_SUCCESS_TOKENS = ("1.0", "1,0", "true", "yes", "y", "head", "heads", "正面", "是")
_FAILURE_TOKENS = ("0.0", "0,0", "false", "no", "n", "tail", "tails", "反面", "否", "f")
_OUTCOME_BY_TOKEN = dict.fromkeys(_SUCCESS_TOKENS, "1") | dict.fromkeys(_FAILURE_TOKENS, "0")
_LETTERS_TO_DIGITS = str.maketrans("ht正反", "1010")
_OUTCOME_SEQUENCE = re.compile("[01]+|[ht]+|[正反]+")


def fold_text(text: str) -> str:
    """Normalize the case, character width and outer spaces of `text`, for comparison."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def split_outcome_tokens(cell: str) -> list[str]:
    """Split `cell` into tokens: a single word, or the items of 'H T H' or '1,0,1'."""
    cell = fold_text(cell)
    return [cell] if cell in _OUTCOME_BY_TOKEN else re.split(r"[,;、\s]+", cell.strip(",;"))


def parse_outcomes(cell: str, t_is_true: bool | None = None) -> str | None:
    """Parse 1101, HHTH, 正正反, yes, or a list of those, into a string of 0 and 1, or None.

    T means true if `cell` also has F, and tails otherwise. If `t_is_true` is given, the letter of
    the other convention (H or F) is invalid.
    """
    tokens = split_outcome_tokens(cell)
    if t_is_true is None:
        t_is_true = "f" in tokens
    outcomes = []
    for token in tokens:
        if token in ("t", "f"):
            outcome = ("1" if token == "t" else "0") if t_is_true else "0" if token == "t" else None
        elif _OUTCOME_SEQUENCE.fullmatch(token):
            outcome = (
                None if t_is_true and token[0] in "ht" else token.translate(_LETTERS_TO_DIGITS)
            )
        else:
            outcome = _OUTCOME_BY_TOKEN.get(token)
        if outcome is None:
            return None
        outcomes.append(outcome)
    return "".join(outcomes)
