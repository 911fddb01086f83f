"""Test the tally of one group's new rows against its fit."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import BINARY
from emcli.inference.drift.changes import Change, Direction
from emcli.inference.drift.likelihood import LikelihoodTests
from emcli.inference.drift.probabilities import ColumnDistribution, select_observed_rows
from emcli.inference.drift.proportions import ProportionTest, compare_proportions
from emcli.inference.drift.quantiles import compare_means, compare_quantiles, locate_threshold
from emcli.inference.drift.tally import THRESHOLDS, ColumnTally, Tally
from emcli.rows import Rows
from emcli.spec.fitted import FittedModel

# The 90th percentile of sqrt(n) times Kuiper's distance, for the empirical CDF of n rows. A fit at
# distance V from its own rows is treated as no more accurate than (this / V)^2 rows.
KUIPER_SCALE = 1.62
# Assumed for a fit of several columns, which saves no distance.
UNKNOWN_KUIPER_DISTANCE = 0.4  # about that of a normal fitted to very skewed values
UNKNOWN_OVERSTATEMENT = 0.05
MIN_SCORE_SHIFT = 0.25  # of the tolerance; priors and constraints leave small nonzero mean scores
MAX_CORRELATIONS = 5  # reported for one group


class Baseline(NamedTuple):
    """A saved fit, and its record's statistics of the fitted rows."""

    fit: FittedModel
    size: float
    log_likelihood: float
    n_parameters: int
    kuiper_distance: float | None
    is_poor_fit: bool
    open_ended_counts: Mapping[str, float]  # by column, the left- and right-censored rows


class DecisionRule(NamedTuple):
    direction: str
    tolerance: float
    significance: float
    family_count: int = 1  # the columns and dependence tests that share `significance` equally

    def adjust_p_value(self, p_value: float, test_count: int) -> float:
        """Apply Bonferroni's correction to one of a family's `test_count` tests."""
        return min(p_value * test_count * self.family_count, 1.0)


class _Proportion(NamedTuple):
    """A proportion to test: of the rows above a threshold, or at a level."""

    is_level: bool
    position: int  # in THRESHOLDS, or among the levels
    expected: float
    observed: float


class _Accuracy(NamedTuple):
    """How closely the fit's CDF describes the source of the fitted rows."""

    size: float  # the number of rows whose empirical CDF is as accurate
    # The probabilities by which the fit may overstate and understate a tail.
    overstated: float = 0.0
    understated: float = 0.0

    def adjust_expected(self, proportion: _Proportion) -> float:
        """Return the plausible expected proportion that is nearest to the observed one."""
        expected, difference = proportion.expected, proportion.observed - proportion.expected
        is_tail_lighter = difference * (expected - 0.5) > 0
        limit = self.overstated if is_tail_lighter else self.understated
        return expected + math.copysign(min(abs(difference), limit), difference)


def _estimate_accuracies(size: float, distance: float | None) -> tuple[_Accuracy, _Accuracy]:
    """Return the accuracy to assume if the parameters have changed, and otherwise.

    `distance` is Kuiper's, between the fit and its `size` rows. A wrong family often overstates a
    tail by all of it, as a normal does below 0. The likelihood penalizes an understated tail.
    """
    if distance is None:
        strict, distance = _Accuracy(size, UNKNOWN_OVERSTATEMENT), UNKNOWN_KUIPER_DISTANCE
    else:
        excess = max(distance - KUIPER_SCALE / math.sqrt(size), 0)
        strict = _Accuracy(size, distance, excess)
    return strict, _Accuracy(min(size, (KUIPER_SCALE / max(distance, 1e-9)) ** 2), distance)


class Comparison:
    """The tests of one group's `tally` against its `baseline`, decided by `rule`."""

    def __init__(self, baseline: Baseline, tally: Tally, rule: DecisionRule) -> None:
        self.baseline, self.fit, self.tally, self.rule = baseline, baseline.fit, tally, rule

    @cached_property
    def sample(self) -> Rows:
        return self.tally.get_sample()

    @cached_property
    def likelihood_tests(self) -> LikelihoodTests:
        is_complete = self.tally.is_sample_complete
        return LikelihoodTests(self.fit, self.baseline.size, self.sample, is_complete)

    def can_detect_change(self, column: int) -> bool:
        """Return whether `column` has enough values for the most extreme outcome to fail."""
        if not (tally := self.tally.columns.get(column)):
            return False
        proportions = _list_proportions(tally)
        rarest = min(min(p.expected, 1 - p.expected) for p in proportions)
        test = compare_proportions(rarest, self._get_baseline_size(column), 1, tally.effective_size)
        return self._adjust_p_value(test, column) < self.rule.significance

    def find_changes(self) -> list[Change]:
        changes = [
            change for column in sorted(self.tally.columns) for change in self._test_column(column)
        ]
        # A change in one column also changes the joint statistics, so they would add nothing.
        if not changes and has_dependence_tests(self.fit, self.rule.direction):
            changes = self._test_correlations() or self._test_log_density()
        return [change._replace(group=self.fit.group) for change in changes]

    def _get_baseline_size(self, column: int) -> float:
        """Return the number of fitted values, assuming the new rows' rate of missing values."""
        name, tally = self.fit.spec.columns[column], self.tally.columns[column]
        size = self.baseline.size * min(tally.total / self.tally.total, 1)
        size -= self.baseline.open_ended_counts.get(name, 0) + self.fit.model.distribution.n_slopes
        return max(size, 1)

    def _adjust_p_value(self, test: ProportionTest, column: int) -> float:
        tally = self.tally.columns[column]
        is_one_sided = (
            self.rule.direction != "both" and not self.fit.spec.column_specs[column].levels
        )
        test_count = (tally.above.size + tally.observed.size) * (1 if is_one_sided else 2)
        return self.rule.adjust_p_value(test.p_value, test_count)

    def _test_column(self, column: int) -> Iterator[Change]:
        """Yield the most significant changes in `column`: one threshold and one level at most."""
        proportions = _list_proportions(self.tally.columns[column])
        size = self._get_baseline_size(column)
        thresholds = self._select_thresholds([p for p in proportions if not p.is_level])
        # Each later condition only removes failures, so the first bounds the false-alarm rate.
        if self._find_most_significant(column, thresholds, _Accuracy(size)):
            yield from self._test_beyond_misfit(column, thresholds, size)
        levels = [p for p in proportions if p.is_level]
        if failure := self._find_most_significant(column, levels, _Accuracy(size)):
            proportion, test = failure
            yield Change(
                "level",
                (self.fit.spec.columns[column],),
                self._get_direction(column, proportion),
                proportion.expected,
                proportion.observed,
                abs(test.shift),
                self._adjust_p_value(test, column),
                self._get_level(column, proportion.position),
            )

    def _select_thresholds(self, thresholds: list[_Proportion]) -> list[_Proportion]:
        """Drop the thresholds in the tested tail if the median moved in the allowed direction."""
        sign = {"higher": 1, "lower": -1}.get(self.rule.direction, 0)
        limit = NormalDist().cdf(self.rule.tolerance) - 0.5
        if any(p.expected == 0.5 and sign * (0.5 - p.observed) > limit for p in thresholds):
            return [p for p in thresholds if sign * (0.5 - p.expected) >= 0]
        return thresholds

    def _test_beyond_misfit(
        self, column: int, thresholds: list[_Proportion], size: float
    ) -> Iterator[Change]:
        """Yield a change in the values of `column`, unless the baseline's misfit explains it."""
        rule = self.rule
        location, *others = self.likelihood_tests.test_scores(column)
        tests = [location, *others, *self.likelihood_tests.weight_tests]
        rejected = [
            test
            for test in tests
            if rule.adjust_p_value(test.p_value, len(tests)) < rule.significance
            and abs(test.shift) > MIN_SCORE_SHIFT * rule.tolerance
        ]
        direction: Direction = "higher" if location.shift > 0 else "lower"
        if location in rejected and rule.direction not in ("both", direction):
            rejected = []  # an allowed change explains the other scores
        strict, lenient = _estimate_accuracies(size, self.baseline.kuiper_distance)
        failure = self._find_most_significant(column, thresholds, strict) if rejected else None
        if failure := failure or self._find_most_significant(column, thresholds, lenient):
            yield self._build_threshold_change(column, *failure)
        elif location in rejected and abs(location.shift) > rule.tolerance:
            means = compare_means(self.fit, select_observed_rows(self.sample, column), column)
            p_value = rule.adjust_p_value(location.p_value, len(tests))
            columns = (self.fit.spec.columns[column],)
            yield Change("mean", columns, direction, *means, abs(location.shift), p_value)

    def _find_most_significant(
        self, column: int, proportions: list[_Proportion], accuracy: _Accuracy
    ) -> tuple[_Proportion, ProportionTest] | None:
        new_size, failures = self.tally.columns[column].effective_size, []
        for proportion in proportions:
            expected, observed = accuracy.adjust_expected(proportion), proportion.observed
            test = compare_proportions(expected, accuracy.size, observed, new_size)
            is_significant = self._adjust_p_value(test, column) < self.rule.significance
            if is_significant and abs(test.shift) > self.rule.tolerance:
                direction = self._get_direction(column, proportion)
                if self.rule.direction in ("both", direction) or direction is None:
                    unadjusted = compare_proportions(
                        proportion.expected, accuracy.size, observed, new_size
                    )
                    failures.append((proportion, test._replace(shift=unadjusted.shift)))
        # Large samples' p-values underflow to 0, and then the largest difference is reported.
        return min(
            failures,
            key=lambda failure: (
                failure[1].p_value,
                -abs(failure[0].observed - failure[0].expected),
            ),
            default=None,
        )

    def _get_direction(self, column: int, proportion: _Proportion) -> Direction | None:
        spec = self.fit.spec.column_specs[column]
        if spec.levels:
            return None
        is_higher = proportion.observed > proportion.expected
        if proportion.is_level and spec.masses:  # more rows at a low point mass lower the values
            mass, rows = spec.masses[proportion.position], self.sample
            distribution = ColumnDistribution(self.fit.model, self.fit.params, column, rows)
            cdf = float(distribution.evaluate_cdf(np.full(rows.size, mass)).mean())
            is_higher ^= cdf - proportion.expected / 2 < 0.5
        return "higher" if is_higher else "lower"

    def _get_level(self, column: int, position: int) -> float | str:
        spec = self.fit.spec.column_specs[column]
        if spec.support is BINARY:
            return spec.heads or 1
        return spec.levels[position] if spec.levels else spec.masses[position]

    def _build_threshold_change(
        self, column: int, proportion: _Proportion, test: ProportionTest
    ) -> Change:
        threshold, is_higher = float(THRESHOLDS[proportion.position]), test.shift > 0
        is_upper = threshold > 0.5 or (threshold == 0.5 and is_higher)
        expected, observed = proportion.expected, proportion.observed
        rows = select_observed_rows(self.sample, column)
        location = locate_threshold(self.fit, rows, column, threshold, is_higher)
        if location and location.proportions_above:
            expected, observed = location.proportions_above
        return Change(
            "above" if is_upper else "below",
            (self.fit.spec.columns[column],),
            "higher" if is_higher else "lower",
            expected if is_upper else 1 - expected,
            observed if is_upper else 1 - observed,
            abs(test.shift),
            self._adjust_p_value(test, column),
            location.value if location else None,
            compare_quantiles(self.fit, rows, column, threshold),
        )

    def _test_correlations(self) -> list[Change]:
        tests = self.likelihood_tests.iter_correlation_tests()
        names, changes = self.fit.spec.columns, []
        for (i, j), expected, observed, (_, shift, p_value) in tests:
            # Half of the family's significance is for the pairs, and half for the log-density.
            p_value = self.rule.adjust_p_value(p_value, 2 * math.comb(len(names), 2))
            if p_value < self.rule.significance and abs(shift) > self.rule.tolerance:
                columns = names[i], names[j]
                changes.append(
                    Change("correlation", columns, None, expected, observed, abs(shift), p_value)
                )
        return sorted(changes, key=lambda change: -change.shift)[:MAX_CORRELATIONS]

    def _test_log_density(self) -> list[Change]:
        """Test the mean log-density against both the fitted rows and simulated rows.

        Different covariates or missing values can fail the first test alone, and misfit the second.
        """
        baseline, rule = self.baseline, self.rule
        expected = baseline.log_likelihood / baseline.size
        test = self.likelihood_tests.test_log_density(expected, baseline.n_parameters)
        p_value = rule.adjust_p_value(test.p_value, 2)
        if p_value >= rule.significance or abs(test.shift) <= rule.tolerance:
            return []
        simulated = self.likelihood_tests.test_simulated_log_density(baseline.n_parameters)
        p_value = max(p_value, rule.adjust_p_value(simulated.p_value, 2))
        if p_value >= rule.significance or simulated.shift * math.copysign(1, test.shift) <= 0:
            return []
        columns = self.fit.spec.columns
        observed = expected + test.difference
        return [Change("log-density", columns, None, expected, observed, abs(test.shift), p_value)]


def has_dependence_tests(fit: FittedModel, direction: str) -> bool:
    """Return whether the correlations and the log-density are tested."""
    # Under a one-sided `direction`, an allowed change would also fail these tests.
    return len(fit.spec.columns) > 1 and direction == "both"


def _list_proportions(tally: ColumnTally) -> list[_Proportion]:
    above = zip((1 - THRESHOLDS).tolist(), (tally.above / tally.total).tolist(), strict=False)
    levels = (np.array([tally.expected, tally.observed]) / tally.total).T.tolist()
    return [
        *(_Proportion(False, index, *pair) for index, pair in enumerate(above)),
        *(_Proportion(True, index, *pair) for index, pair in enumerate(levels)),
    ]
