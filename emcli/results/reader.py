"""Reads new rows as a saved fit's rows were read, for `predict` and `check`."""

from collections.abc import Iterator, Sequence

from emcli.data.bounds import has_unambiguous_intervals
from emcli.data.encoder import EncodedPart
from emcli.data.matching import (
    add_missing_columns,
    collect_schema_columns,
    infer_success_labels,
    match_schemas,
)
from emcli.errors import Progress
from emcli.io.layout import Layout
from emcli.io.locations import format_total_notes
from emcli.io.options import ReadOptions
from emcli.io.part import Part
from emcli.io.sources import Input
from emcli.io.table import ReadState, RequiredColumns, stream_table
from emcli.spec.fitted import FittedModel
from emcli.spec.options import CheckOptions, PredictOptions
from emcli.spec.schema import DIMENSIONS, SINGLE_TRIALS, TRIAL, ClassColumn, ColumnSpec, DataSchema
from emcli.text import format_count


class RowReader[Options: PredictOptions | CheckOptions]:
    def __init__(
        self, models: Sequence[FittedModel], options: Options, read_options: ReadOptions
    ) -> None:
        """`models` are one, or one for each group."""
        self.models: list[FittedModel] = [model.allow_intervals() for model in models]
        self.options: Options = options
        first = models[0]
        by_column = zip(*(model.schema.column_specs for model in models), strict=True)
        groups = tuple(model.group or "" for model in models)
        combination = first.schema.combination
        is_one_trial = [column.kind for column in first.schema.column_specs] == [TRIAL]
        if combination == DIMENSIONS and is_one_trial and not first.schema.has_units:
            combination = SINGLE_TRIALS  # a cell may hold a string of trials, as when fitting
        self.saved = first.schema._replace(
            combination=combination,
            column_specs=tuple(map(_merge_point_masses, by_column)),
            na_values=(*first.schema.na_values, *read_options.na_values),
            by=ClassColumn(first.by, groups) if first.by else None,
        )
        read_options = read_options._replace(na_values=self.saved.na_values)
        self.read_state = ReadState(read_options, self.saved.decimal)
        # Known once the first source is open. A pooled sample has a schema for each column.
        self.schemas: list[DataSchema] = []
        self.absent: list[str] = []  # fitted columns that the new rows lack
        self._unknown_counts: list[int] = []  # by part; threads append, since += is not atomic

    @property
    def unknown_level_notes(self) -> list[str]:
        if not (count := sum(self._unknown_counts)):
            return []
        return [f"Read {format_count(count, 'cell')} with a level that the fit lacks as missing."]

    @property
    def notes(self) -> list[str]:
        return [
            *self.read_state.notes,
            *format_total_notes(self.read_state.left_out, self.read_state.locator),
            *self.unknown_level_notes,
        ]

    def iter_parts(
        self, inputs: Sequence[Input], keeps_text: bool, progress: Progress, raw: bool = False
    ) -> Iterator[Part]:
        """Yield the parts of `inputs`. With `raw`, their text is not escaped for spreadsheets."""

        def get_required_columns(source: str, layout: Layout) -> RequiredColumns:
            self._match_columns(source, layout)
            numbers, labels, *_ = collect_schema_columns(self.schemas, self.absent)
            return RequiredColumns(numbers, labels, keeps_text, raw)

        parts = stream_table(inputs, self.read_state, get_required_columns, progress)
        for index, part in enumerate(part for part in parts if part.size):
            part = add_missing_columns(part, self.absent)
            if not index:
                source, heads = self.read_state.locator[0].name, self.options.heads
                self.schemas = [infer_success_labels(e, part, heads, source) for e in self.schemas]
            yield part

    def encode_part(self, part: Part) -> list[EncodedPart]:
        """Encode `part` under each schema. An invalid cell raises EmcliError."""
        unknown_levels, encoded_parts = self.options.unknown_levels, []
        for schema in self.schemas:
            encoded = EncodedPart(self._allow_intervals(schema, part), part, False, unknown_levels)
            self.read_state.locator.raise_first_error(encoded.errors)
            if encoded.unknown_counts:
                self._unknown_counts.append(sum(encoded.unknown_counts.values()))
            encoded_parts.append(encoded)
        return encoded_parts

    def _match_columns(self, source: str, layout: Layout) -> None:
        self.schemas = match_schemas(self.saved, source, layout, self.options.columns)
        fitted = [column for schema in self.schemas for column in schema.columns]
        self.absent = [column for column in fitted if column not in layout.names]

    def _allow_intervals(self, schema: DataSchema, part: Part) -> DataSchema:
        """Extend `schema` to cells such as <5 in a column whose fitted values were all exact."""
        censoring, fitted = schema.censoring, self.models[0].spec.columns
        with_text = [
            column_spec.name
            for column_spec, column in zip(schema.column_specs, fitted, strict=False)
            if all(column in model.spec.censored for model in self.models)
            and has_unambiguous_intervals(part, column_spec.name)
        ]
        columns = tuple(dict.fromkeys((*censoring.columns, *with_text)))
        return schema._replace(censoring=censoring._replace(columns=columns))


def _merge_point_masses(in_each_group: Sequence[ColumnSpec]) -> ColumnSpec:
    """Return one spec, which accepts any value that is a point mass in some group's fit."""
    masses = {value for column_spec in in_each_group for value in column_spec.masses}
    return in_each_group[0]._replace(masses=tuple(masses))
