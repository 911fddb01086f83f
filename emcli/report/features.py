"""What distinguishes the components: each one's features, and the most important columns."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import BINARY, LEVELS, POSITIVES, REALS
from emcli.report import numbers
from emcli.report.components import (
    RecordBlock,
    get_blocks,
    get_component_titles,
    get_nested,
    get_point_mass_columns,
    get_scale,
    has_subject_components,
)
from emcli.report.numbers import format_exact
from emcli.results.format import Component, FitRecord
from emcli.rows import Array
from emcli.text import format_count

MAX_FEATURES, MAX_SEPARATING_COLUMNS = 4, 3
FEATURE_DIGITS = 3  # the estimates table has the full precision
MIN_EFFECT_SIZE = 0.3  # two normals this far apart still overlap by 88%
MIN_PROPORTION_DIFFERENCE = 0.05  # Cohen's h alone would separate 0% from 3%
SIGNIFICANCE_LEVEL = 0.05  # for all of one component's features together
MIN_IMPORTANCE, MIN_RELATIVE_IMPORTANCE = 0.02, 0.25
MIN_SD_RATIO = 1.5  # smaller ratios occur in most fits


class Feature(NamedTuple):
    """A mean, sd or proportion of one column. Each array has an entry for each component.

    `effect` is Cohen's d for a mean, and Cohen's h, which has a similar scale, for a proportion.
    """

    column: str
    label: str
    value: Array
    others: Array  # the value in the other components, pooled
    effect: Array
    scale: float | None = None  # of the column; None for proportions

    def is_high(self, component: int) -> bool:
        return bool(self.value[component] > self.others[component])

    def format_values(self, component: int) -> tuple[str, str]:
        """Format the value in `component`, and in the others."""
        own, others = self.value[component], self.others[component]

        def format_value(value: float) -> str:
            if self.scale is None:
                return numbers.format_percent(value)
            is_negligible = abs(value) < 1e-6 * max(abs(own), abs(others))
            return numbers.format_number(
                0 if is_negligible else value, FEATURE_DIGITS, 10 * self.scale
            )

        return format_value(own), format_value(others)


def format_component_size(record: FitRecord, component: Component) -> str:
    """Return the expected number of subjects in `component`, or else of rows."""
    if has_subject_components(record):
        return format_count(round(record["n_subjects"] * component["weight"]), "subject")
    return format_count(round(component.get("rows", record["n"] * component["weight"])), "row")


def describe_state(record: FitRecord, state: int) -> list[str]:
    """Return phrases for how long `state` lasts and which state follows it, if there is a chain."""
    if "transitions" not in record or record["k"] == 1:
        return []
    duration = record["components"][state]["expected_duration"]
    exits = np.array(record["transitions"][state], float)
    exits[state] = 0
    if not (numbers.is_defined(duration) and exits.any()):
        return ["never left once entered"]
    successor = get_component_titles(record)[exits.argmax()]
    phrases = [f"lasts {duration:,.{1 if duration < 100 else 0}f} rows on average"]
    if record["k"] > 2:
        frequency = numbers.format_whole_percent(exits.max() / exits.sum())
        return [*phrases, f"next is {successor}, {frequency} of the time"]
    return [*phrases, f"next is {successor}"]


def find_distinguishing_features(record: FitRecord) -> list[list[Feature]]:
    """Return each component's strongest features, one per column, by decreasing effect size."""
    with np.errstate(all="ignore"):  # an undefined effect is NaN, and is skipped
        features = list(_compute_features(record))
    # A subject's rows are one observation. Those of a chain are independent given their states.
    n = record["n_subjects"] if has_subject_components(record) else record["n"]
    sizes = [n * component["weight"] for component in record["components"]]
    return [
        _rank_features(features, j, _compute_min_effect(size, sum(sizes) - size, len(features)))
        for j, size in enumerate(sizes)
    ]


def _compute_min_effect(size: float, other_size: float, test_count: int) -> float:
    """Return the smallest effect size that is neither trivial nor within sampling error."""
    if min(size, other_size) <= 0:
        return math.inf
    # d and h have variance 1/n1 + 1/n2. Bonferroni's z uses P(|Z| > z) < exp(-z²/2) / 2.
    z = math.sqrt(2 * math.log(max(test_count, 1) / (2 * SIGNIFICANCE_LEVEL)))
    return max(MIN_EFFECT_SIZE, z * math.sqrt(1 / size + 1 / other_size))


def _rank_features(features: list[Feature], component: int, min_effect: float) -> list[Feature]:
    notable = [feature for feature in features if feature.effect[component] >= min_effect]
    by_column: dict[str, Feature] = {}
    for feature in sorted(notable, key=lambda feature: -feature.effect[component]):
        by_column.setdefault(feature.column, feature)
    return list(by_column.values())[:MAX_FEATURES]


def _compute_features(record: FitRecord) -> Iterator[Feature]:
    components = record["components"]
    weights = np.array([component["weight"] for component in components])
    for mass_index, mass in enumerate(record.get("masses", [])):
        proportions = np.array(
            [component["mass_probabilities"][mass_index] for component in components]
        )
        yield _compare_proportions(
            mass["column"], format_exact(mass["value"]), proportions, weights
        )
    for block in get_blocks(record):
        for index, column in enumerate(block.columns):
            if block.support is LEVELS:
                yield from _compare_levels(record, block, column, weights)
                continue
            mean, sd = _get_mean_and_sd(record, block, index)
            if block.support is BINARY:
                yield _compare_proportions(column, "1", mean, weights)
                continue
            has_masses = column in get_point_mass_columns(record)
            is_positive = block.support is POSITIVES or column in record.get("log", [])
            yield _compare_means(column, mean, sd, weights, is_positive and not has_masses)
            # In other columns the sd is determined by the mean.
            if block.support is REALS and not (has_masses or is_positive):
                yield _compare_sds(column, sd, weights)


def _get_mean_and_sd(record: FitRecord, block: RecordBlock, index: int) -> tuple[Array, Array]:
    """Return each component's mean and sd, in data units."""
    column = block.columns[index]
    is_transformed = column in record.get("log", []) or column in get_point_mass_columns(record)
    parts = [get_nested(component, block.path) for component in record["components"]]
    if block.support is REALS and not is_transformed and all("mean" in part for part in parts):
        pairs = [(part["mean"][index], get_scale(part, index)) for part in parts]
    elif "moments" not in record:
        pairs = [(np.nan, np.nan)] * record["k"]
    else:
        j = record["columns"].index(column)
        pairs = [(moments["mean"][j], moments["sd"][j]) for moments in record["moments"]]
    mean, sd = np.array(pairs, float).T
    return mean, sd


def _average_other_components(values: Array, weights: Array) -> Array:
    others = weights * (1 - np.eye(len(weights)))
    return (others / others.sum(1, keepdims=True)) @ values


def _compare_means(
    column: str, mean: Array, sd: Array, weights: Array, use_log_scale: bool
) -> Feature:
    """Compare each component's mean with that of the others, by Cohen's d."""
    others = _average_other_components(mean, weights)
    between_others = np.diagonal(_average_other_components((mean[:, None] - others) ** 2, weights))
    others_variance = _average_other_components(sd**2, weights) + between_others
    if use_log_scale:  # on a linear scale, a long tail would hide the differences
        difference = np.log(mean / others)
        variances = np.log1p([sd**2 / mean**2, others_variance / others**2])
    else:
        difference, variances = mean - others, np.array([sd**2, others_variance])
    effect = np.abs(difference) / np.sqrt(variances.mean(0))
    pooled_sd = np.sqrt(np.average(sd**2, weights=weights))
    return Feature(column, f"mean {column}", mean, others, effect, float(pooled_sd))


def _compare_sds(column: str, sd: Array, weights: Array) -> Feature:
    others = np.sqrt(_average_other_components(sd**2, weights))
    effect = np.abs(np.log(sd / others)) - np.log(MIN_SD_RATIO)
    return Feature(column, f"sd of {column}", sd, others, effect, float(sd.max()))


def _compare_proportions(column: str, value: str, proportions: Array, weights: Array) -> Feature:
    others = _average_other_components(proportions, weights)
    own_angle, others_angle = np.arcsin(np.sqrt(np.clip([proportions, others], 0, 1)))
    is_trivial = np.abs(proportions - others) < MIN_PROPORTION_DIFFERENCE
    effect = np.where(is_trivial, 0, 2 * np.abs(own_angle - others_angle))
    return Feature(column, f"{column} = {value}", proportions, others, effect)


def _compare_levels(
    record: FitRecord, block: RecordBlock, column: str, weights: Array
) -> Iterator[Feature]:
    """Yield a feature for each level. Only over-represented levels get a nonzero effect."""
    path = (*block.path, "probabilities", column)
    by_component = [get_nested(component, path) for component in record["components"]]
    for level in by_component[0]:
        proportions = np.array([probabilities[level] for probabilities in by_component])
        feature = _compare_proportions(column, level, proportions, weights)
        yield feature._replace(effect=np.where(proportions > feature.others, feature.effect, 0))


def list_separating_columns(record: FitRecord) -> list[str]:
    """Return the few most important columns, omitting those with a low score."""
    entries = record.get("column_importance", [])[:MAX_SEPARATING_COLUMNS]
    return [
        entry["column"]
        for entry in entries
        if entry["score"] >= max(MIN_IMPORTANCE, MIN_RELATIVE_IMPORTANCE * entries[0]["score"])
    ]
