"""Detection of repeated measures, from a table's first rows."""

from collections.abc import Sequence
from itertools import groupby, pairwise
lazy import shlex

from emcli.data.columns.profile import has_id_name
from emcli.io import cells
from emcli.io.layout import Layout
from emcli.spec.schema import DataSchema

MIN_SUBJECTS, MIN_UNNAMED_SUBJECTS = 2, 4
MAX_COLUMNS = 100


def suggest_subject(layout: Layout, draft: DataSchema) -> list[str]:
    """Return a note if a column looks like a repeated identifier.

    It has an identifier's name, or else runs of equal values in each of which a time restarts.
    """
    rows = [row for row in layout.first_rows if len(row) >= len(layout.names) and any(row)]
    columns = dict(zip(layout.names[:MAX_COLUMNS], zip(*rows, strict=False), strict=False))
    used = {*draft.list_label_columns(), *draft.list_numeric_columns()}
    for name, values in columns.items():
        distinct_count = len(set(values))
        if name in used or not MIN_SUBJECTS <= distinct_count <= len(values) * 2 / 3:
            continue
        sizes = [len([*run]) for _, run in groupby(values)]
        has_runs = len(sizes) == distinct_count >= MIN_UNNAMED_SUBJECTS
        is_panel = has_runs and any(_restarts_in_runs(other, sizes) for other in columns.values())
        if is_panel or (has_id_name(name) and not any(map(cells.is_missing, values))):
            relation = "are separate sequences" if draft.is_markov else "belong together"
            return [
                f"'{name}' repeats like an identifier. If the rows with one value in it "
                f"{relation}, pass --subject {shlex.quote(name)}."
            ]
    return []


def _restarts_in_runs(column: Sequence[str], sizes: list[int]) -> bool:
    """Whether `column` increases within each run of `sizes` rows, and falls between them."""
    numbers = [cells.parse_number(cell, cells.POINT) for cell in column]
    keys = [number for number in numbers if number is not None]
    values: Sequence[float] | Sequence[str] = keys if len(keys) == len(column) else column
    rises = [later > earlier for earlier, later in pairwise(values)]  # type: ignore[operator]
    expected = [index > 0 for size in sizes for index in range(size)][1:]
    return rises == expected
