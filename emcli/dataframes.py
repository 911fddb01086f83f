"""Convert Python data to the reader's inputs, and predictions and samples to DataFrames."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from emcli.errors import EmcliError, ignore_progress, import_extra
from emcli.io.cells import MISSING_LABELS, MISSING_NUMBERS, to_text
from emcli.io.locations import split_row_id
from emcli.io.sources import Input
from emcli.io.sources.dataframe import STORED_AS_TEXT
from emcli.parallel.executor import map_in_threads
from emcli.report.predictions import Predictions, RowEncoder
from emcli.results.predict import Scorer, Scores
from emcli.results.simulate import SimulatedColumn, Simulation
from emcli.rows import Array


def is_unnamed(data: Any) -> bool:
    """Return whether `data` is an array-like whose columns have no names."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is None
    are_records = isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data)
    has_names = isinstance(data, pd.Series | Mapping) or _is_table(data) or _is_arrow_series(data)
    return not (are_records or _get_paths(data) or has_names)


def _is_table(data: Any) -> bool:
    """Return whether `data` is a table with named columns, from pandas or any other library."""
    return hasattr(type(data), "columns") or hasattr(type(data), "schema")


def _is_arrow_series(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__") and bool(getattr(data, "name", None))


def _to_pandas(data: Any) -> pd.DataFrame:
    """Convert `data`. Another library's table comes through Arrow, which keeps names and types."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return pd.DataFrame(data)
    if _is_table(data):
        if not hasattr(data, "__arrow_c_stream__"):
            raise TypeError(f"a {type(data).__name__} must be collected or converted first")
        import_extra("pyarrow", "parquet", "A table from a library other than pandas")
        return pd.DataFrame.from_arrow(data)  # type: ignore[attr-defined]  # not in the stubs
    if _is_arrow_series(data):
        return pd.DataFrame({data.name: np.asarray(data)})
    return pd.DataFrame(dict(data) if isinstance(data, Mapping) else data)


def _get_paths(data: Any) -> list[Input]:
    items = data if isinstance(data, list | tuple) else [data]
    are_paths = all(isinstance(item, str | os.PathLike) for item in items)
    return [os.fspath(item) for item in items] if are_paths else []


def convert_to_inputs(data: Any, names: Sequence[str] = ()) -> list[Input]:
    """Return `data` as paths or one DataFrame. An array with len(`names`) columns gets them."""
    if paths := _get_paths(data):
        return paths
    try:
        frame = _to_pandas(data)
    except (ValueError, TypeError) as error:
        raise EmcliError(
            f"The data cannot be converted to a table ({error}). Give a path, a DataFrame, or "
            "an array of rows by columns."
        ) from None
    if frame.empty:
        raise EmcliError("The data have no rows or no columns. Give at least one of each.")
    for index, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, np.dtype) and not dtype.isnative:  # pandas cannot hash or index these
            values = frame.iloc[:, index].to_numpy()
            frame.isetitem(index, values.astype(dtype.newbyteorder("=")))
    if is_unnamed(data) or (isinstance(data, pd.Series) and data.name is None):
        d = frame.shape[1]
        default_names = ["x"] if d == 1 else [f"x{j + 1}" for j in range(d)]
        frame = frame.set_axis(list(names) if len(names) == d else default_names, axis=1)
    return [frame]


def predict_frame(scorer: Scorer, inputs: list[Input]) -> pd.DataFrame:
    """Return `inputs` with the scores appended. A DataFrame keeps its index and dtypes."""
    frame = inputs[0]
    if isinstance(frame, str):
        return _predict_files(scorer, inputs)

    result, score_frames = frame.reset_index(drop=True), []
    for part in scorer.iter_parts(inputs, keeps_text=False, progress=ignore_progress):
        _, first_line = split_row_id(int(part.row_ids[0]))
        positions = part.row_ids - part.row_ids[0] + first_line - 1
        all_scores = scorer.score_part(part)
        for scores in all_scores:
            for variable, rows, values in scores.imputed:
                column = scorer.read_state.layouts[0].names.index(variable.name)
                _insert_imputed(result, column, positions[rows], values, variable.levels)
        score_frames.append(_tabulate_scores(scorer, all_scores).set_axis(positions))
    return result.join(pd.concat(score_frames)).set_axis(frame.index)


def _predict_files(scorer: Scorer, inputs: list[Input]) -> pd.DataFrame:
    predictions = Predictions(scorer, inputs, ignore_progress, raw=True)
    lines, score_frames = list[bytes](), []
    for part_lines, all_scores in map_in_threads(predictions.score_part, predictions.read_parts()):
        lines += part_lines
        score_frames.append(_tabulate_scores(scorer, all_scores))
    if not lines:
        return pd.DataFrame(columns=[*predictions.output.names, *scorer.new_columns])
    rows = _parse_rows(lines, predictions.output, scorer)
    return rows.join(pd.concat(score_frames, ignore_index=True))


def _tabulate_scores(scorer: Scorer, all_scores: list[Scores]) -> pd.DataFrame:
    columns = [column for scores in all_scores for column in _get_score_columns(scores)]
    return pd.DataFrame(dict(zip(scorer.new_columns, columns, strict=True)))


def _get_score_columns(scores: Scores) -> list[Any]:
    labeled = [
        decode_labels(labels, np.where(scores.is_scored, codes, -1))
        for labels, codes in scores.labeled
    ]
    return [*labeled, *np.where(scores.is_scored, scores.numbers, np.nan)]


def decode_labels(labels: Sequence[str], codes: Array) -> Any:
    """Return `labels[codes]`, as integers if all are. A code of -1 is a missing value."""
    cells = np.array([*labels, None], object)[codes]
    used_labels = [labels[code] for code in np.unique(codes) if code >= 0]
    if not all(label.isdecimal() and label == str(int(label)) for label in used_labels):
        return cells
    if (codes >= 0).all():
        return cells.astype(np.int64)
    return pd.Series(pd.to_numeric(cells), dtype="Int64").array


def _insert_imputed(
    frame: pd.DataFrame, column: int, rows: Array, values: Array, levels: Sequence[str]
) -> None:
    """Set `rows` of `column` to `values`, keeping the column's dtype if it can hold them."""
    if not rows.size:
        return
    original = frame.iloc[:, column]
    cells = original.to_numpy(object, copy=True)
    if levels:
        codes = values.astype(int)
        values_by_level = {
            to_text(cell).strip(): cell for cell in original.dropna().unique().tolist()
        }
        labels = zip(codes, decode_labels(levels, codes), strict=True)
        cells[rows] = [values_by_level.get(levels[code], label) for code, label in labels]
        keeps_dtype = all(levels[code] in values_by_level for code in np.unique(codes))
    else:
        cells[rows] = values
        keeps_dtype = original.dtype.kind == "f"
    filled = (
        pd.Series(cells, dtype=original.dtype) if keeps_dtype else pd.Series(cells).infer_objects()
    )
    frame.isetitem(column, filled)  # type: ignore[arg-type]


def simulate_frame(simulation: Simulation) -> pd.DataFrame:
    def concatenate_blocks(blocks: Sequence[SimulatedColumn]) -> Any:
        values, levels = np.concatenate([block.values for block in blocks]), blocks[0].levels
        if levels:
            return decode_labels(levels, values)
        return values.astype(str) if values.dtype.kind == "S" else values

    columns = map(concatenate_blocks, zip(*simulation.iter_blocks(ignore_progress), strict=True))
    return pd.DataFrame(
        dict(zip(simulation.names, columns, strict=False)), columns=simulation.names
    )


MAX_EXACT_DIGITS = 15  # of an integer in a float64


def _parse_rows(lines: list[bytes], dialect: RowEncoder, scorer: Scorer) -> pd.DataFrame:
    """Parse the CSV `lines`. In a text column, only an empty cell is a missing value."""
    csv = b"\n".join([dialect.encode_header([]).removesuffix(b"\n"), *lines, b""])

    def read_columns(names: list[str], **options: Any) -> pd.DataFrame:
        if not names:
            return pd.DataFrame()
        return pd.read_csv(
            io.BytesIO(csv),
            sep=dialect.separator,
            decimal=dialect.decimal,
            header=0,
            names=dialect.names,
            usecols=names,
            index_col=False,
            keep_default_na=False,
            skip_blank_lines=False,
            low_memory=False,
            encoding_errors="backslashreplace",
            **options,
        )

    frame = read_columns(dialect.names, na_values=[*MISSING_NUMBERS])
    fitted_numbers = {name for schema in scorer.schemas for name in schema.list_numeric_columns()}
    labels = {name for schema in scorer.schemas for name in schema.list_label_columns()}
    stored_as = scorer.read_state.layouts[0].stored_as
    others = [name for name in dialect.names if name not in fitted_numbers]
    # Fixed-width bytes are ten times cheaper to read than strings.
    prefixes = read_columns(others, dtype=f"S{MAX_EXACT_DIGITS + 5}", na_filter=False)
    text_columns = [
        name
        for name in others
        if stored_as.get(name) == STORED_AS_TEXT
        or _is_lossy(frame[name], prefixes[name].to_numpy("S"), name in labels)
    ]
    for name, text in read_columns(text_columns, dtype=str, na_values=[""]).items():
        frame[name] = text
    return frame


def _is_lossy(parsed: pd.Series, prefixes: Array, is_label: bool) -> bool:
    """Return whether `parsed` lost information from the text, which starts with `prefixes`."""
    is_missing = parsed.isna().to_numpy()
    is_boolean = pd.api.types.infer_dtype(parsed, skipna=True) == "boolean"
    if is_missing.all() or not (is_boolean or parsed.dtype.kind in "iuf"):
        return True
    missing_words = {word.decode(errors="replace") for word in np.unique(prefixes[is_missing])}
    if is_label and not missing_words <= MISSING_LABELS:  # such as the class None
        return True
    unsigned = np.strings.lstrip(prefixes[~is_missing], b" -")
    second_bytes = np.strings.slice(unsigned, 1, 2)
    is_zero_padded = np.strings.startswith(unsigned, b"0") & np.strings.isdigit(second_bytes)
    is_long_integer = np.strings.isdigit(unsigned[np.strings.str_len(unsigned) > MAX_EXACT_DIGITS])
    are_phone_numbers = np.strings.startswith(unsigned, b"+").all()
    return bool(is_zero_padded.any() or is_long_integer.any() or are_phone_numbers)
