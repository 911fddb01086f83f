"""Consecutive rows as typed columns: the common representation of all input formats."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emcli.io import cells
from emcli.io.locations import ParseError
from emcli.rows import Array
from emcli.text import format_count, truncate_text

NOT_A_NUMBER = np.inf  # sentinel for a cell that is neither a number nor missing


class Labels(NamedTuple):
    """A column's text, dictionary-encoded."""

    codes: Array  # (m,) indices into `levels`
    levels: list[str]

    def map_levels(self, level_values: Sequence[float] | Array) -> Array:
        """Return each row's value, given one of `level_values` for each level."""
        return np.asarray(level_values).take(self.codes)

    def get_text(self, row: int) -> str:
        return self.levels[self.codes[row]]

    def count_levels(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        counts = np.bincount(self.codes, minlength=len(self.levels)).tolist()
        for level, count in zip(self.levels, counts, strict=True):
            if count:
                totals[level] = totals.get(level, 0) + count
        return totals

    def take(self, rows: Array) -> Labels:
        return Labels(self.codes[rows], self.levels)


class Numbers(NamedTuple):
    """A column's numeric values."""

    values: Array  # (m,); NaN if missing, and NOT_A_NUMBER for other text
    # While the decimal mark is unknown, `values` assume a point. These assume a comma, and are None
    # if no value differs.
    comma_values: Array | None = None
    raw_text: Labels | None = None  # set if any cell is not a plain number

    @classmethod
    def from_both_marks(
        cls, values: Array, comma_values: Array, raw_text: Labels | None = None
    ) -> Numbers:
        marks_agree = np.array_equal(values, comma_values, equal_nan=True)
        return cls(values, None if marks_agree else comma_values, raw_text)

    def take(self, rows: Array) -> Numbers:
        comma_values = None if self.comma_values is None else self.comma_values[rows]
        return Numbers(self.values[rows], comma_values, self.raw_text and self.raw_text.take(rows))

    def get_text(self, row: int) -> str:
        return self.raw_text.get_text(row) if self.raw_text else f"{self.values[row]:.15g}"


class Part(NamedTuple):
    row_ids: Array  # (m,) row IDs
    numbers: dict[str, Numbers]
    labels: dict[str, Labels]
    is_blank: Array  # (m,) whether the row has no text
    decimal: str | None = None  # None if no cell determines it
    ragged_counts: Array | None = None  # (m,) the field count of a ragged row, otherwise 0
    records: list[str] | None = None  # each row as CSV, if required for output

    @property
    def size(self) -> int:
        return len(self.row_ids)

    def take(self, rows: Array) -> Part:
        return Part(
            self.row_ids[rows],
            {name: column.take(rows) for name, column in self.numbers.items()},
            {name: column.take(rows) for name, column in self.labels.items()},
            self.is_blank[rows],
            self.decimal,
            None if self.ragged_counts is None else self.ragged_counts[rows],
            self.records and [self.records[row] for row in rows.tolist()],
        )

    def get_values(self, name: str) -> Array:
        return self.numbers[name].values

    def find_unparsed_cells(self, name: str, may_be_censored: bool = True) -> ParseError | None:
        """Return an error for the cells of column `name` that are neither numbers nor missing."""
        rows = np.flatnonzero(np.isinf(self.get_values(name)))
        if not rows.size:
            return None
        cell = self.numbers[name].get_text(int(rows[0]))
        problem, remedy = f"'{truncate_text(cell)}' is not a number", self._suggest_remedy(cell)
        is_word = cell[:1].isalpha()
        if may_be_censored and is_word:
            remedy += " If it means below or above a limit, write it as <10 or >10."
        if len(cells.get_possible_marks(cell)) == 2 and not self.decimal:
            problem = f"in '{cell}' the separator could be a decimal mark or a thousands separator"
            remedy = "Give the decimal mark: --decimal . or --decimal ,"
        return ParseError(
            "number",
            int(self.row_ids[rows[0]]),
            name,
            problem,
            remedy,
            rows.size,
            truncate_text(cell),
        )

    def _suggest_remedy(self, cell: str) -> str:
        marks = cells.get_possible_marks(cell)
        if marks and (self.decimal or cells.POINT) not in marks:
            return f"Use one decimal mark throughout, or pass --decimal {marks}"
        if cells.is_formula(cell):
            return f"It is a formula with no stored value. {cells.RECALCULATION_HINT}"
        if cells.is_quantity(cell) and not marks:
            return "Remove the unit from the cells, or choose other columns with -c."
        return "Correct it, pass it to --na-value if it means 'missing', or choose columns with -c."

    def find_ragged_rows(self, column_count: int) -> ParseError | None:
        if self.ragged_counts is None or not self.ragged_counts.any():
            return None
        rows = np.flatnonzero(self.ragged_counts)
        return ParseError(
            "ragged",
            int(self.row_ids[rows[0]]),
            None,
            f"the row has {format_count(self.ragged_counts[rows[0]], 'cell')}, but the table has "
            f"{format_count(column_count, 'column')}",
            "Quote the cells that contain the delimiter, add the missing cells, or set "
            "--delimiter, --decimal, --skip-lines or --skip-last.",
            rows.size,
        )
