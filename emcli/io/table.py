"""Reading of sources into a table, in full or as a stream.

Parts are parsed independently. Their summaries then determine the decimal marks and total rows.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.errors import EmcliError, Progress
from emcli.io import files, locations, totals
from emcli.io.cells import COMMA, POINT
from emcli.io.decimal_marks import DecimalMarkStats, apply_decimal_mark, resolve_decimal_marks
from emcli.io.layout import Layout
from emcli.io.locations import LeftOutLines, Locator, ParseError, make_row_id, split_row_id
from emcli.io.options import ReadOptions
from emcli.io.part import Part
from emcli.io.sources import Input, ParseJob, ParseResult, Source, UnparsedPart, open_source
from emcli.io.totals import RowStats
from emcli.parallel import Backend, Store
from emcli.parallel.executor import map_in_threads
from emcli.parallel.local import LocalBackend, Slot
from emcli.rows import Array
from emcli.text import format_list


class ParseDecisions(NamedTuple):
    """The parsing decisions that depend on the whole input."""

    marks: list[str | None]  # each source's decimal mark
    ambiguous_columns: list[frozenset[str]]  # by source: ambiguous if its mark is None
    left_out_row_ids: Array  # row IDs of totals, footers and skipped rows

    @property
    def decimal(self) -> str | None:
        """The decimal mark of all the sources, if they agree."""
        marks = set(self.marks) - {None}
        return marks.pop() if len(marks) == 1 else None

    def apply_to(self, part: Part) -> Part:
        if not part.size:
            return part
        source = split_row_id(int(part.row_ids[0]))[0]
        part = apply_decimal_mark(part, self.marks[source], self.ambiguous_columns[source])
        row_ids = self.left_out_row_ids
        if not ((part.row_ids[0] <= row_ids) & (row_ids <= part.row_ids[-1])).any():
            return part
        return part.take(np.flatnonzero(~np.isin(part.row_ids, row_ids)))


class PartSummary(NamedTuple):
    source: int
    row_count: int
    decimal: DecimalMarkStats
    row_stats: dict[str, RowStats]  # by decimal mark
    left_out: LeftOutLines
    error: ParseError | None

    @classmethod
    def from_part(cls, parsed: ParseResult, job: ParseJob) -> PartSummary:
        part, left_out, error = parsed
        left_out.add(locations.EMPTY, part.row_ids[part.is_blank])
        by_point = by_comma = RowStats.from_part(part, job.options.skip_last)
        if any(column.comma_values is not None for column in part.numbers.values()):
            by_comma = RowStats.from_part(apply_decimal_mark(part, COMMA), job.options.skip_last)
        rows, row_stats = int((~part.is_blank).sum()), {POINT: by_point, COMMA: by_comma}
        return cls(job.source, rows, DecimalMarkStats.from_part(part), row_stats, left_out, error)


class ReadState:
    """The layouts, part summaries and left-out lines accumulated so far."""

    def __init__(self, options: ReadOptions, saved_decimal: str | None = None) -> None:
        """`saved_decimal` is the decimal mark recorded in a saved fit."""
        self.options, self.saved_decimal = options, saved_decimal
        self.locator = Locator()
        self.layouts: list[Layout] = []
        self.left_out = LeftOutLines()
        self.notes: list[str] = []
        self.row_count = 0
        self.resolved_row_count = 0  # leading rows whose parsing no later cell can change
        self._decimal_stats: list[DecimalMarkStats] = []
        self._row_stats: dict[int, dict[str, RowStats]] = {}

    def add_source(self, source: Source) -> None:
        source_index = len(self.layouts)
        self.locator.append(source.name)
        self.layouts.append(source.layout)
        self.notes += source.notes
        self._decimal_stats.append(DecimalMarkStats())
        for line, reason in enumerate(source.layout.lines_above, 1):
            self.left_out.add(reason, [make_row_id(source_index, line)])

    def add(self, part: PartSummary) -> None:
        """Merge the summary of the next `part`. Parts must be added in order."""
        self.locator.raise_first_error([part.error])
        self.row_count += part.row_count
        self.left_out.merge(part.left_out)
        self._decimal_stats[part.source].merge(part.decimal)
        previous, skip_last = self._row_stats.get(part.source), self.options.skip_last
        self._row_stats[part.source] = {
            mark: previous[mark].concatenate(stats, skip_last) if previous else stats
            for mark, stats in part.row_stats.items()
        }
        is_mark_pending = any(source.is_pending for source in self._decimal_stats)
        are_totals_pending = not self.options.keep_rows and any(
            stats.total_row_ids.size or stats.may_start_with_sum()
            for stats in self._row_stats[0].values()
        )
        if not (part.source or is_mark_pending or are_totals_pending):
            self.resolved_row_count = self.row_count - totals.FOOTER_ROWS - skip_last

    def resolve_marks(self) -> ParseDecisions:
        """Resolve the decimal marks from the parts so far, without leaving out any row."""
        delimiters = [layout.delimiter for layout in self.layouts]
        marks = resolve_decimal_marks(self._decimal_stats, delimiters, self.saved_decimal)
        pairs = zip(self._decimal_stats, delimiters, strict=True)
        ambiguous = [stats.find_ambiguous_columns(delimiter) for stats, delimiter in pairs]
        return ParseDecisions(marks, ambiguous, np.zeros(0, int))

    def resolve_all(self) -> ParseDecisions:
        """Resolve the whole input, and add its totals and footers to `left_out`."""
        decisions, left_out = self.resolve_marks(), dict[int, str]()
        for source, row_stats in self._row_stats.items():
            stats = row_stats[decisions.marks[source] or POINT]
            with np.errstate(all="ignore"):
                reasons, error = totals.find_non_data_rows(
                    stats, self.options.skip_last, self.options.keep_rows
                )
            self.locator.raise_first_error([error])
            left_out |= reasons
        for reason in set(left_out.values()):
            self.left_out.add(reason, [row_id for row_id in left_out if left_out[row_id] == reason])
        return decisions._replace(left_out_row_ids=np.array([*left_out], int))


STREAM_BUFFER_BYTES = 100e6  # pending parts beyond this spill to disk


class RequiredColumns(NamedTuple):
    """The columns to keep. A column may be in both `numbers` and `labels`."""

    numbers: tuple[str, ...]
    labels: tuple[str, ...]
    records: bool = False  # whether to keep each row's text too
    raw_records: bool = False  # whether typed text stays unescaped in those records


# Called with the first source's name and layout.
type ColumnSelector = Callable[[str, Layout], RequiredColumns]


class _UnresolvedPart(NamedTuple):
    part: Part
    summary: PartSummary


class Table(NamedTuple):
    """The stored parts of all sources. `map` and `convert` apply `decisions` to each part."""

    parts: Store[_UnresolvedPart]
    decisions: ParseDecisions
    read_state: ReadState
    view: Callable[[Part], Part] | None = None  # applied by `map`, but not by `convert`

    @property
    def name(self) -> str:
        return self.read_state.locator[0].name

    @property
    def layout(self) -> Layout:
        return self.read_state.layouts[0]

    def map[R](self, function: Callable[[Part], R]) -> Iterator[R]:
        function = partial(_call_with_view, self.view, function) if self.view else function
        return self.parts.map(partial(_call_on_resolved, function, self.decisions))

    def convert[R](self, function: Callable[[Part], R]) -> Store[R]:
        """Return a store of the results of `function` on every part. Consumes the table."""
        return self.parts.transform(
            partial(_call_on_resolved, function, self.decisions), consume=True
        )


def _call_with_view[R](
    view: Callable[[Part], Part], function: Callable[[Part], R], part: Part
) -> R:
    return function(view(part))


def _call_on_resolved[R](
    function: Callable[[Part], R], decisions: ParseDecisions, parsed: _UnresolvedPart, _: int = 0
) -> R:
    return function(decisions.apply_to(parsed.part))


def read_table(
    inputs: Sequence[Input],
    options: ReadOptions,
    select_columns: ColumnSelector,
    backend: Backend,
    progress: Progress,
) -> Table:
    state = ReadState(options)
    tasks = _generate_tasks(inputs, select_columns, state, backend.is_remote, progress)
    parts = backend.gather(_parse_part, tasks)
    for summary in parts.map(_get_summary):
        state.add(summary)
    table = Table(parts, state.resolve_all(), state)
    find_ragged_rows = partial(Part.find_ragged_rows, column_count=len(table.layout.names))
    state.locator.raise_first_error(table.map(find_ragged_rows))
    if not state.row_count:
        raise EmcliError(
            f"{table.name} has a header but no rows under it. "
            "If that line is data, pass --no-header."
        )
    if state.row_count == len(table.decisions.left_out_row_ids):
        raise EmcliError(f"{table.name} has no row left. Lower --skip-last, or pass --keep-rows.")
    return table


def stream_table(
    inputs: Sequence[Input], state: ReadState, select_columns: ColumnSelector, progress: Progress
) -> Iterator[Part]:
    """Yield the parts in order, each as soon as no later cell can change how it is parsed."""
    backend = LocalBackend(STREAM_BUFFER_BYTES)
    pending = deque[tuple[Slot, int]]()  # each with the cumulative row count

    def release_parts(decisions: ParseDecisions, count: int) -> Iterator[Part]:
        for _ in range(count):
            part = decisions.apply_to(backend.take(pending.popleft()[0]))
            state.locator.raise_first_error([part.find_ragged_rows(len(state.layouts[0].names))])
            yield part

    tasks = _generate_tasks(inputs, select_columns, state, False, progress)
    for parsed in map_in_threads(_parse_part, tasks):
        state.add(parsed.summary)
        pending.append((backend.put(parsed.part), state.row_count))
        ready_count = sum(end <= state.resolved_row_count for _, end in pending)
        yield from release_parts(state.resolve_marks(), ready_count)
    yield from release_parts(state.resolve_all(), len(pending))


def _generate_tasks(
    inputs: Sequence[Input],
    select_columns: ColumnSelector,
    state: ReadState,
    is_remote: bool,
    progress: Progress,
) -> Iterator[tuple[UnparsedPart, ParseJob, RequiredColumns]]:
    """Open each source in turn, register it in `state`, and yield one task for each part."""
    names = [data for data in inputs if isinstance(data, str)]
    for path in names:
        files.check_exists(path)
    if names.count(files.STDIN) > 1:
        raise EmcliError("stdin can be read only once. Pass - only once.")
    for source_index, data in enumerate(inputs):
        with open_source(data, state.options, is_remote) as source:
            name, layout = source.name.name, source.layout
            if not source_index:
                required = select_columns(name, layout)
            elif sorted(layout.names) != sorted(state.layouts[0].names):
                raise EmcliError(
                    f"{name} has the columns {format_list(layout.names)}, but "
                    f"{state.locator[0].name} has {format_list(state.layouts[0].names)}. "
                    "Files read together need the same columns."
                )
            state.add_source(source)
            minimal_layout = layout._replace(first_rows=[], lines_above=())
            job = ParseJob(
                source_index, minimal_layout, state.options, required.labels, required.records
            )
            job = job._replace(raw_records=required.raw_records)
            part_count = source.estimated_part_count
            for index, unparsed in enumerate(source.parts):
                progress(f"Reading {name}", min(index / part_count, 1) if part_count else None)
                yield unparsed, job, required


def _parse_part(task: tuple[UnparsedPart, ParseJob, RequiredColumns]) -> _UnresolvedPart:
    """Parse one part. Every column is summarized, but only the required ones are kept."""
    unparsed, job, required = task
    with np.errstate(all="ignore"):
        parsed = unparsed.parse(job)
        summary = PartSummary.from_part(parsed, job)
    numbers = {name: parsed.part.numbers[name] for name in required.numbers}
    return _UnresolvedPart(parsed.part._replace(numbers=numbers), summary)


def _get_summary(parsed: _UnresolvedPart) -> PartSummary:
    return parsed.summary
