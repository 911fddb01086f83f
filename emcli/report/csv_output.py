"""Encode arrays and simulated rows as CSV. msgspec writes exact floats faster than `repr`."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice

import msgspec
import numpy as np

from emcli.errors import Progress
from emcli.io.cells import join_cells, quote_cell
from emcli.rows import Array
from emcli.text import escape_cell
lazy from emcli.results.simulate import SimulatedColumn, Simulation


def encode_number_rows(values: Array, delimiter: str = ",", decimal: str = ".") -> bytes:
    """Encode `values` (d, m) as m complete lines. NaN and infinities become null."""
    # Unlike a list, an array makes one Python number at a time, which reuses its memory.
    lines = msgspec.json.Encoder().encode_lines(array(values.dtype.char, values.T.tobytes()))
    if len(values) > 1:  # only every d-th number ends a line
        octets = np.frombuffer(lines, np.uint8).copy()
        octets[np.flatnonzero(octets == ord("\n")).reshape(-1, len(values))[:, :-1]] = ord(",")
        lines = octets.tobytes()
    if delimiter != ",":
        lines = lines.replace(b",", delimiter.encode())
    return lines if decimal == "." else lines.replace(b".", decimal.encode())


def encode_labels(labels: Sequence[str], codes: Array, delimiter: str = ",") -> list[bytes]:
    fields = [quote_cell(escape_cell(label), delimiter).encode() for label in labels]
    return np.array(fields, object)[codes].tolist()


def join_columns(parts: Sequence[Sequence[bytes]], delimiter: str = ",") -> bytes:
    """Join `parts`, each holding some fields of every row, into complete lines."""
    size, step = len(parts[0]), len(parts)
    fields = [b""] * (step * size)
    for index, part in enumerate(parts):
        fields[index::step] = part
    # Formatting is faster than bytes.join, which would also take each delimiter as an item.
    line = delimiter.replace("%", "%%").encode().join([b"%b"] * step) + b"\n"
    return line * size % tuple(fields)


def encode_simulated_rows(simulation: Simulation, progress: Progress) -> Iterator[bytes]:
    blocks = simulation.iter_blocks(progress)
    first = list(islice(blocks, 1))  # so that invalid covariates fail before any output
    yield join_cells(map(escape_cell, simulation.names), ",").encode() + b"\n"
    for columns in chain(first, blocks):
        runs = [(kind, list(run)) for kind, run in groupby(columns, _get_numeric_kind)]
        if len(runs) == 1 and runs[0][0]:
            yield _encode_numeric_columns(columns)
            continue
        fields: list[list[bytes]] = []
        for is_numeric, run in runs:
            fields += (
                [_encode_numeric_columns(run).split(b"\n")[:-1]]
                if is_numeric
                else map(_encode_text_column, run)
            )
        yield join_columns(fields)


def _get_numeric_kind(column: SimulatedColumn) -> str:
    """Return the dtype kind, or "" for text. Adjacent columns of one kind are encoded at once."""
    return "" if column.levels or column.values.dtype.kind == "S" else column.values.dtype.kind


def _encode_numeric_columns(columns: list[SimulatedColumn]) -> bytes:
    values = np.array([column.values for column in columns])
    lines = encode_number_rows(values)
    return lines.replace(b"null", b"inf") if values.max() == np.inf else lines  # a cured row


def _encode_text_column(column: SimulatedColumn) -> list[bytes]:
    return encode_labels(column.levels, column.values) if column.levels else column.values.tolist()
