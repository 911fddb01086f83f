"""Rows that are not independent: their subjects and order, and their arrangement in blocks.

The engine requires that a subject's rows are adjacent and in one block, and that a sequence's rows
are in order and numbered. The input may have them in any order, so large data are sorted by
distributing the rows among ranges of keys.
"""

import math
from collections.abc import Sequence
from functools import partial
lazy import hashlib

import numpy as np

from emcli.data.levels import get_missing_labels, normalize_label
from emcli.em.dataset import Dataset, Part, split_sequence
from emcli.io.part import Labels
from emcli.parallel import Backend, Store
from emcli.parallel.local import LocalBackend, LocalStore
from emcli.rows import (
    COVARIATES,
    EXPOSURE,
    LOWER,
    STEP,
    SUBJECT,
    TRIALS,
    UPPER,
    WEIGHT_COVARIATES,
    Array,
    Rows,
    concatenate_rows,
    find_distinct_values,
)

MAX_SORTED_VALUES = 1 << 19  # in memory at once
SAMPLED_KEYS_PER_RANGE = 64


def encode_subjects(labels: Labels, na_values: Sequence[str]) -> Array:
    """Return a 53-bit hash (m,) of each label, or NaN. No table of all the subjects is needed."""
    missing = get_missing_labels(na_values)

    def hash_label(key: str) -> float:
        digest = hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=8).digest()
        return math.nan if key in missing else float(int.from_bytes(digest) >> 11)

    return labels.map_levels([hash_label(_normalize_subject(label)) for label in labels.levels])


def _normalize_subject(label: str) -> str:
    """1.0 is 1, but 1.10 is not 1.1: it may be the tenth patient of the first site."""
    normalized = normalize_label(label)
    return label if "." in normalized else normalized


def blank_rows(rows: Rows, is_usable: Array) -> Rows:
    """Return `rows` with no values where not `is_usable`, and placeholders for their conditions."""
    if is_usable.all():
        return rows
    arrays = dict(rows.arrays)
    for name in arrays.keys() & {LOWER, UPPER}:
        arrays[name] = np.where(is_usable, arrays[name], np.nan)
    for name in arrays.keys() & {TRIALS, EXPOSURE, COVARIATES}:
        placeholder = np.nan_to_num(arrays[name][..., [is_usable.argmax()]], nan=1)
        arrays[name] = np.where(np.isnan(arrays[name]), placeholder, arrays[name])
    return rows._replace(x=np.where(is_usable, rows.x, np.nan), arrays=arrays, has_missing=True)


def sort_rows(rows: Rows) -> Rows:
    """Return `rows` by subject, and then by any key in STEP. Ties keep their order."""
    return rows.take(
        np.lexsort([rows.arrays[name] for name in (STEP, SUBJECT) if name in rows.arrays])
    )


def fill_weight_covariates(rows: Rows) -> Rows:
    """Fill the missing covariates of the weights in the sorted `rows` from the same subject."""
    if (terms := rows.arrays.get(WEIGHT_COVARIATES)) is None:
        return rows
    subjects = rows.subjects
    of_subjects = subjects.expand(np.fmax.reduceat(terms, subjects.starts, -1))
    filled = np.where(np.isnan(terms), of_subjects, terms)
    return rows._replace(arrays={**rows.arrays, WEIGHT_COVARIATES: filled})


def number_steps(rows: Rows, first_step: int = 0) -> Rows:
    """Replace the keys of the sorted `rows` by each row's index within its sequence."""
    subjects = rows.subjects
    starts = np.r_[-first_step, subjects.starts[1:]]
    return rows._replace(
        arrays={**rows.arrays, STEP: np.arange(rows.size) - subjects.expand(starts)}
    )


def arrange_units(data: Dataset, width: int, backend: Backend, is_sorted: bool) -> Dataset:
    """Return `data`, of `width` columns, as the engine requires it. This consumes `data`."""
    range_count = math.ceil(data.size * width / MAX_SORTED_VALUES)
    if range_count == 1 and (data.parts.is_in_memory or len(data.parts) > 1):
        rows = sort_rows(data.collect_rows())
        data.parts.discard()
        return Dataset.from_rows(number_steps(rows) if STEP in rows.arrays else rows)
    parts = data.parts if is_sorted else _sort_parts(data, range_count, backend)
    # A sequence may continue from the parts before.
    first_steps, last_subject, length = [], None, 0
    for ends in parts.map(_describe_ends):
        first_steps.append(length if ends and ends[0] == last_subject else 0)
        if ends:
            first, last_subject, last_size = ends
            length = last_size + first_steps[-1] * (first == last_subject)
    parts = parts.transform(partial(_number_part, first_steps), consume=True)
    data = Dataset(parts, data.n, data.size)
    return data._replace(unit_count=sum(data.map_blocks(Rows.count_units)))


def _describe_ends(part: Part) -> tuple[float, float, int] | None:
    """Return the first subject, the last one, and the last one's number of rows."""
    for rows in part:
        subjects = rows.arrays.get(SUBJECT, np.zeros(1))
        return subjects[0], subjects[-1], rows.subjects.sizes[-1]
    return None


def _number_part(first_steps: Sequence[int], part: Part, index: int) -> Part:
    if not part or STEP not in part[0].arrays:
        return part
    return split_sequence(number_steps(part[0], first_steps[index]))


def _get_keys(rows: Rows) -> Array:
    """Return complex keys, which NumPy orders by subject and then by time."""
    return rows.arrays.get(SUBJECT, 0) + 1j * rows.arrays.get(STEP, np.zeros(rows.size))


def _sample_keys(stride: int, rows: Rows) -> Array:
    return _get_keys(rows)[::stride].copy()


def _split_by_range(edges: Array, rows: Rows) -> list[Rows]:
    indices = np.searchsorted(edges, _get_keys(rows), "right")
    return [rows.take(indices == index) for index in range(len(edges) + 1)]


def _sort_range(pieces: list[Rows]) -> Part:
    return [sort_rows(concatenate_rows(pieces))] if pieces else []


def _sort_parts(data: Dataset, range_count: int, backend: Backend) -> Store[Part]:
    stride = math.ceil(data.size / (range_count * SAMPLED_KEYS_PER_RANGE))
    keys = np.sort(np.concatenate([*data.map_blocks(partial(_sample_keys, stride))]))
    edges = find_distinct_values(keys[np.arange(1, range_count) * len(keys) // range_count])
    local = backend if isinstance(backend, LocalBackend) else LocalBackend(0)
    ranges = [LocalStore[Rows](local, []) for _ in range(len(edges) + 1)]
    for pieces in data.map_blocks(partial(_split_by_range, edges)):
        for store, piece in zip(ranges, pieces, strict=True):
            if piece.size:
                store.append(piece)
    data.parts.discard()
    return backend.gather(_sort_range, ([*map(local.take, store.slots)] for store in ranges))
