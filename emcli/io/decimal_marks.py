"""Detection of the decimal mark from all the cells of all the sources.

1.5 and 1.234,5 determine the mark, but 1.234 and 1,234 are ambiguous. Until a cell determines it,
parts hold their values under both marks.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from emcli.io import cells
from emcli.io.cells import COMMA, POINT
from emcli.io.part import NOT_A_NUMBER, Labels, Numbers, Part

MAX_SCALE_RATIO = 5  # a larger ratio, as of 950 to 1.200, suggests a thousands separator


def detect_decimal_mark(rows: list[list[str]], delimiter: str) -> str | None:
    marked = {cell for row in rows for cell in row if "," in cell or "." in cell}
    votes = Counter(map(cells.get_possible_marks, marked))
    if votes[POINT] or votes[COMMA]:
        return COMMA if votes[COMMA] > votes[POINT] else POINT
    has_points = any("," not in cell and cells.is_number(cell) for cell in marked)
    return POINT if delimiter == "," and has_points else None


@dataclass
class DecimalMarkStats:
    """What one source's cells imply about its decimal mark. Merging parts is commutative."""

    votes: Counter[str] = field(default_factory=Counter)  # cells valid under only one mark
    # Columns with a cell such as 1,234.
    ambiguous_comma_columns: set[str] = field(default_factory=set)
    min_with_point: dict[str, float] = field(default_factory=dict)  # of cells such as 1.234
    max_unmarked: dict[str, float] = field(default_factory=dict)  # of cells from 10 to 999

    @classmethod
    def from_part(cls, part: Part) -> DecimalMarkStats:
        stats = cls(Counter({part.decimal: 1} if part.decimal else {}))
        for name, column in () if part.decimal else part.numbers.items():
            stats._add_column(name, column)
        return stats

    def _add_column(self, name: str, column: Numbers) -> None:
        by_point = np.abs(column.values)
        by_comma = by_point if column.comma_values is None else np.abs(column.comma_values)
        fits_point, fits_comma = np.isfinite(by_point), np.isfinite(by_comma)
        if (fits_point | fits_comma).sum() <= (np.isinf(by_point) & np.isinf(by_comma)).sum():
            return  # a text column
        self.votes[POINT] += int((fits_point & ~fits_comma).sum())
        self.votes[COMMA] += int((fits_comma & ~fits_point).sum())
        if (fits_point & (by_point > by_comma)).any():
            self.ambiguous_comma_columns.add(name)
        if (with_point := fits_comma & (by_point < by_comma)).any():
            self.min_with_point[name] = by_point[with_point].min()
        unmarked = (by_point == by_comma) & (by_point >= 10) & (by_point < 1000)
        self.max_unmarked[name] = by_point.max(initial=0, where=unmarked)

    def merge(self, other: DecimalMarkStats) -> None:
        self.votes += other.votes
        self.ambiguous_comma_columns |= other.ambiguous_comma_columns
        for name, value in other.min_with_point.items():
            self.min_with_point[name] = min(value, self.min_with_point.get(name, np.inf))
        for name, value in other.max_unmarked.items():
            self.max_unmarked[name] = max(value, self.max_unmarked.get(name, 0))

    @property
    def detected_mark(self) -> str | None:
        if not self.votes.total():
            return None
        return COMMA if self.votes[COMMA] > self.votes[POINT] else POINT

    @property
    def is_pending(self) -> bool:
        """Whether some cell's value depends on a mark that is not yet determined."""
        return not self.detected_mark and bool(self.ambiguous_comma_columns or self.min_with_point)

    def find_ambiguous_columns(self, delimiter: str) -> frozenset[str]:
        """Return the columns that are ambiguous if no cell determines the decimal mark."""
        # Semicolons usually imply decimal commas, under which 1.234 is an integer.
        ambiguous_points = {
            name
            for name, minimum in self.min_with_point.items()
            if delimiter == ";"
            or (delimiter != "," and self.max_unmarked.get(name, 0) > MAX_SCALE_RATIO * minimum)
        }
        return frozenset(self.ambiguous_comma_columns | ambiguous_points)


def resolve_decimal_marks(
    stats: Sequence[DecimalMarkStats], delimiters: Sequence[str], saved_mark: str | None
) -> list[str | None]:
    """Return each source's mark: its own, else that of all the others, else `saved_mark`."""
    detected = set(zip((source.detected_mark for source in stats), delimiters, strict=True))
    marks: set[str | None] = {mark for mark, _ in detected if mark} or {saved_mark}
    common = marks.pop() if len(marks) == 1 else None

    def resolve_mark(source: DecimalMarkStats, delimiter: str) -> str | None:
        # Decimal commas are the usual reason for semicolons.
        suggests_comma = delimiter == ";" and bool(source.ambiguous_comma_columns)
        if source.detected_mark or not suggests_comma or (POINT, ";") in detected:
            return source.detected_mark or common
        return None if common == POINT else COMMA

    return [*map(resolve_mark, stats, delimiters, strict=True)]


def apply_decimal_mark(
    part: Part, mark: str | None, ambiguous: frozenset[str] = frozenset()
) -> Part:
    """Return `part` under `mark`. If that is None, ambiguous cells become NOT_A_NUMBER.

    Only the columns in `ambiguous` are affected by a `mark` of None; the others assume a point.
    """

    def convert_column(name: str, column: Numbers) -> Numbers:
        by_point, by_comma, raw_text = column
        if by_comma is None:
            return column
        values = by_comma if mark == COMMA else by_point
        if mark is None and name in ambiguous:
            values = np.where(np.isnan(by_point) | (by_point == by_comma), by_point, NOT_A_NUMBER)
        if not raw_text and np.isinf(values).any():  # for the error message on the first such cell
            row = np.isinf(values).argmax()
            text = f"{by_point[row]:.3f}" if np.isfinite(by_comma[row]) else str(by_point[row])
            raw_text = Labels(np.zeros(len(values), np.uint8), [text])
        return Numbers(values, None, raw_text)

    numbers = {name: convert_column(name, column) for name, column in part.numbers.items()}
    return part._replace(numbers=numbers, decimal=part.decimal or mark)
