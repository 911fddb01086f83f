"""Levels of categorical columns. Equal numbers, such as 1 and 1.0, are one level."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from emcli.io import cells
from emcli.io.part import Labels, Part
from emcli.rows import UNKNOWN, Array
from emcli.text import escape_cell
lazy from emcli.io.table import Table

MAX_COUNTED_LABELS = 1_000_000
_PLAIN_NUMBER = r"(-?(?:0|[1-9][0-9]*))(?:\.([0-9]*?)0*|,0)?"  # 007 is a code


def normalize_label(label: str) -> str:
    """Return the canonical form of `label`, which equivalent labels share."""
    if match := re.fullmatch(_PLAIN_NUMBER, label):
        return f"{match[1]}.{match[2]}" if match[2] else match[1]
    return label.lower() if label.lower() in ("true", "false") else escape_cell(label)


def get_missing_labels(na_values: Sequence[str]) -> frozenset[str]:
    return cells.MISSING_LABELS.union(map(normalize_label, na_values))


def count_labels(table: Table, columns: Sequence[str]) -> dict[str, Counter[str]]:
    """Count the labels in each of `columns`, stopping after MAX_COUNTED_LABELS distinct ones."""
    total = {name: Counter[str]() for name in columns}
    for part_counts in table.map(partial(_count_part_labels, columns)):
        for name, counts in part_counts.items():
            if len(total[name]) <= MAX_COUNTED_LABELS:
                total[name].update(counts)
    return total


def _count_part_labels(columns: Sequence[str], part: Part) -> dict[str, dict[str, int]]:
    rows = np.flatnonzero(~part.is_blank)
    return {name: part.labels[name].take(rows).count_levels() for name in columns}


def infer_levels(counts: Counter[str], na_values: Sequence[str]) -> tuple[str, ...]:
    """Return the shortest label of each non-missing level, sorted with numbers first."""
    missing = get_missing_labels(na_values)
    longest_first = sorted(counts, key=lambda label: (len(label), label), reverse=True)
    labels_by_key = {normalize_label(label): label for label in longest_first}
    levels = [label for key, label in labels_by_key.items() if key not in missing]
    values = {level: cells.parse_number(level, cells.POINT) for level in levels}
    return tuple(sorted(levels, key=lambda level: (values[level] is None, values[level], level)))


def encode_labels(labels: Labels, levels: Sequence[str]) -> Array:
    """Return each row's index in `levels`, or UNKNOWN."""
    exact = {level: code for code, level in enumerate(levels)}
    by_key = {normalize_label(level): code for level, code in exact.items()}
    return labels.map_levels(
        [
            exact[label] if label in exact else by_key.get(normalize_label(label), UNKNOWN)
            for label in labels.levels
        ]
    )
