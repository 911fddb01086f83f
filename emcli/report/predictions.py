"""The CSV output of `predict`: each input row, followed by its scores under a saved fit."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from emcli.errors import Progress
from emcli.io import cells
from emcli.io.layout import Layout
from emcli.io.locations import split_row_id
from emcli.io.part import Part
from emcli.io.records import NO_DELIMITER, split_record
from emcli.io.sources import Input
from emcli.parallel.executor import map_in_threads
from emcli.report.csv_output import encode_labels, encode_number_rows, join_columns
from emcli.results.predict import Scorer, Scores
from emcli.text import escape_cell


class RowEncoder:
    """Re-encodes input rows in the dialect of the `first` source."""

    def __init__(self, first: Layout, decimal: str | None) -> None:
        self.names, self._header = first.names, first.header or first.names
        self.decimal = decimal or cells.POINT
        default = ";" if self.decimal == cells.COMMA else ","
        self.separator = (
            default if first.separator in (NO_DELIMITER, self.decimal) else first.separator
        )

    def encode_header(self, new_columns: list[str]) -> bytes:
        names = [*self._header[: len(self.names)], *new_columns]
        return _encode_text(cells.join_cells(names, self.separator)) + b"\n"

    def encode_rows(
        self, part: Part, layout: Layout, imputed: Mapping[int, Mapping[str, str]]
    ) -> list[bytes]:
        """Encode the rows of `part`, verbatim where possible. `imputed` is by row and column."""
        records = list(part.records or ())
        is_undelimited = layout.separator == NO_DELIMITER
        is_single_field = is_undelimited and self.separator not in "".join(records)
        has_same_columns = layout.names == self.names and layout.field_count <= len(self.names)
        is_verbatim = has_same_columns and (layout.separator == self.separator or is_single_field)
        for row in imputed if is_verbatim else range(len(records)):
            if records[row] or row in imputed:
                fields = split_record(records[row], layout.separator)
                by_name = dict(zip(layout.names, fields, strict=False)) | dict(imputed.get(row, {}))
                reordered = [by_name.get(name, "") for name in self.names]
                records[row] = cells.join_cells(reordered, self.separator)
        lines = _encode_text("\n".join(records)).split(b"\n")
        return lines if len(lines) == len(records) else [*map(_encode_text, records)]


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Predictions:
    """An iterable of CSV chunks, which counts the rows that need a message.

    Its counts are those of `Scores`, summed over the rows so far.
    """

    output: RowEncoder

    def __init__(
        self, scorer: Scorer, inputs: Sequence[Input], progress: Progress, raw: bool = False
    ) -> None:
        """With `raw`, the rows' text is not escaped for spreadsheets."""
        self.scorer, self.inputs, self.progress, self.raw = scorer, inputs, progress, raw
        self.unfitted_count = self.outlier_count = self.missing_covariate_count = 0

    def __iter__(self) -> Iterator[bytes]:
        has_started = False
        results = map_in_threads(self._encode_part, self.read_parts())
        for csv, unfitted_count, outlier_count, missing_covariate_count in results:
            self.unfitted_count += unfitted_count
            self.outlier_count += outlier_count
            self.missing_covariate_count += missing_covariate_count
            yield csv if has_started else self.output.encode_header(self.scorer.new_columns) + csv
            has_started = True
        if not has_started:
            yield self.output.encode_header(self.scorer.new_columns)

    def read_parts(self) -> Iterator[Part]:
        """Yield the inputs' parts. Sets `output` from the first, or at the end if there is none."""
        layouts, part_count = self.scorer.read_state.layouts, 0
        for part in self.scorer.iter_parts(self.inputs, True, self.progress, self.raw):
            if not part_count:
                self.output = RowEncoder(layouts[0], part.decimal)
            part_count += 1
            yield part
        if not part_count:
            self.output = RowEncoder(layouts[0], None)

    def score_part(self, part: Part) -> tuple[list[bytes], list[Scores]]:
        """Return the rows of `part` as CSV lines, with any imputed cells, and their scores."""
        layout = self.scorer.read_state.layouts[split_row_id(int(part.row_ids[0]))[0]]
        if len(layout.names) > 1 and part.is_blank.any():  # with one column, a blank line is a row
            part = part.take(np.flatnonzero([*map(bool, part.records or ())]))
        all_scores = self.scorer.score_part(part)
        imputed = self._format_imputed_values(all_scores)
        return self.output.encode_rows(part, layout, imputed), all_scores

    def _encode_part(self, part: Part) -> tuple[bytes, int, int, int]:
        rows, all_scores = self.score_part(part)
        score_fields = [fields for scores in all_scores for fields in self._encode_scores(scores)]
        unfitted_count = sum(scores.unfitted_count for scores in all_scores)
        outlier_count = sum(scores.outlier_count for scores in all_scores)
        csv = join_columns([rows, *score_fields], self.output.separator)
        return csv, unfitted_count, outlier_count, all_scores[0].missing_covariate_count

    def _format_imputed_values(self, all_scores: list[Scores]) -> dict[int, dict[str, str]]:
        """Return the text of each imputed value, by row and column."""
        fields: dict[int, dict[str, str]] = {}
        escape = str if self.raw else escape_cell
        for column, rows, values in chain.from_iterable(scores.imputed for scores in all_scores):
            for row, value in zip(rows.tolist(), values.tolist(), strict=True):
                fields.setdefault(row, {})[column.name] = (
                    escape(column.levels[int(value)])
                    if column.levels
                    else repr(value).replace(".", self.output.decimal)
                )
        return fields

    def _encode_scores(self, scores: Scores) -> list[list[bytes]]:
        """Return each row's component field, any cluster field, and its numeric fields."""
        separator, size = self.output.separator, len(scores.is_scored)
        lines = encode_number_rows(scores.numbers, separator, self.output.decimal)
        if not np.isfinite(scores.numbers).all():
            lines = lines.replace(b"null", b"")
        numbers = lines.split(b"\n")[:size]
        for row in np.flatnonzero(~scores.is_scored).tolist():
            numbers[row] = separator.encode() * (len(scores.numbers) - 1)
        label_fields = [
            encode_labels([*labels, ""], np.where(scores.is_scored, codes, -1), separator)
            for labels, codes in scores.labeled
        ]
        return [*label_fields, numbers]
