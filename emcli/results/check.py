"""`check`: tests whether new rows still follow a saved fit, or each group's rows its own."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from emcli.data.encoder import split_by_group
from emcli.errors import EmcliError, Progress, UsageError
from emcli.inference.drift.changes import Change
from emcli.inference.drift.comparison import (
    Baseline,
    Comparison,
    DecisionRule,
    has_dependence_tests,
)
from emcli.inference.drift.tally import ColumnTally, Tally, tally_columns
from emcli.io.column_names import ColumnNames
from emcli.io.layout import Layout
from emcli.io.options import ReadOptions
from emcli.io.part import Part
from emcli.io.sources import Input
from emcli.parallel.executor import map_in_threads
from emcli.results.codec import decode_model
from emcli.results.estimates import to_int_if_whole
from emcli.results.files import translate_load_errors
from emcli.results.reader import RowReader
from emcli.rows import Rows
from emcli.spec.fitted import FittedModel
from emcli.spec.options import CheckOptions
from emcli.spec.unsupported import check_monitoring
from emcli.text import format_count, format_list

DEFAULT_TOLERANCE, DEFAULT_SIGNIFICANCE = 0.1, 0.01
# The samples of all groups together hold about SAMPLE_VALUES, within these limits for each.
SAMPLE_VALUES, MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 1 << 20, 1 << 11, 1 << 17
FEW_ROWS = 30
MAX_UNFITTED_GROUPS = 1000  # that are listed by name


class Untested(NamedTuple):
    """Rows or a column about which the result says nothing."""

    reason: Literal["no-fit", "no-rows", "too-few-values"]
    group: str | None  # None without --by, and for unfitted groups beyond the first 1,000
    column: str | None  # None for a whole group
    n: float


class CheckResult(NamedTuple):
    """The outcome of `check`. It is true if it `passed`."""

    passed: bool
    n: float  # the new rows that were compared with a fit
    baseline_n: float  # the rows of those fits
    direction: str
    tolerance: float
    significance: float
    changes: list[Change]
    untested: list[Untested]
    notes: list[str]

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """Return the object that --json prints."""
        changes = [
            change._asdict()
            | {"columns": [*change.columns], "quantiles": [q._asdict() for q in change.quantiles]}
            for change in self.changes
        ]
        untested = [entry._asdict() for entry in self.untested]
        return self._asdict() | {"changes": changes, "untested": untested, "notes": [*self.notes]}


class _PartTally(NamedTuple):
    groups: list[tuple[int, Rows, dict[int, ColumnTally]]]
    unfitted: Counter[str | None]
    missing_covariate_count: int


class Checker(RowReader[CheckOptions]):
    def __init__(
        self,
        records: Sequence[Mapping[str, Any]],
        options: CheckOptions,
        read_options: ReadOptions,
        source: str = "The fit",
    ) -> None:
        """`records` are one, or one for each group. Errors in them name `source`."""
        records = [record for record in records if "error" not in record]
        super().__init__([decode_model(r, source) for r in records], options, read_options)
        check_monitoring(self.models[0].spec)
        with translate_load_errors(source):
            self.baselines = [*map(_decode_baseline, records, self.models, strict=True)]
        if column := records[0].get("sampling_weights"):
            raise UsageError(
                f"check is not supported with a fit under --sampling-weights ({column}): it "
                "describes a population, from which the sampled rows differ by design."
            )
        self.fitted_weights: str | None = records[0].get("row_weights")

    def _match_columns(self, source: str, layout: Layout) -> None:
        super()._match_columns(source, layout)
        if self.absent:
            raise EmcliError(
                f"{source} lacks {format_list(self.absent)}, so there is nothing to compare with "
                "the fit. Add the column, or give its name with -c."
            )
        names = ColumnNames(layout.names, source)
        given, fitted = self.options.row_weights, self.fitted_weights
        if name := given or (fitted if fitted and fitted in names else None):
            weights = names.find(name)
            self.schemas = [schema._replace(weights=weights) for schema in self.schemas]

    def check_inputs(self, inputs: Sequence[Input], progress: Progress) -> CheckResult:
        capacity = SAMPLE_VALUES // (len(self.models) * len(self.saved.dimensions))
        tallies = [Tally(min(max(capacity, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)) for _ in self.models]
        unfitted, missing_covariate_count = Counter[str | None](), 0
        for part in map_in_threads(self._tally_part, self.iter_parts(inputs, False, progress)):
            for group, rows, columns in part.groups:
                tallies[group].add_rows(rows, columns)
            for name, count in part.unfitted.items():
                is_listed = name in unfitted or len(unfitted) < MAX_UNFITTED_GROUPS
                unfitted[name if is_listed else None] += count
            missing_covariate_count += part.missing_covariate_count
        notes = self.notes
        if self.schemas and self.schemas[0].weights:
            notes.append(f"Each row counts as many times as its '{self.schemas[0].weights}'.")
        if missing_covariate_count:
            row_count = format_count(missing_covariate_count, "row")
            notes.append(f"{row_count} could not be checked, because a covariate is missing.")
        self._check_complete(tallies, unfitted)
        untested = [Untested("no-fit", name, None, count) for name, count in unfitted.items()]
        with np.errstate(all="ignore"):
            return self._compare_tallies(tallies, untested, notes)

    def _check_complete(self, tallies: list[Tally], unfitted: Counter[str | None]) -> None:
        """Raise if a whole group or column would pass only because it cannot be tested."""
        if unfitted and self.options.unknown_levels == "error":
            groups = format_list([f"'{group}'" for group in unfitted if group is not None])
            raise EmcliError(
                f"There is no fit for the {self.models[0].by} of "
                f"{format_count(unfitted.total(), 'row')} ({groups}). Fit those groups too, or "
                "skip them with --unknown-levels missing."
            )
        observed = {column for tally in tallies for column in tally.columns}
        names = self.models[0].spec.columns
        if observed and (empty := [name for i, name in enumerate(names) if i not in observed]):
            raise EmcliError(
                f"No row has a value in {format_list(empty)}, so there is nothing to compare with "
                "the fit. Give rows that have one."
            )

    def _tally_part(self, part: Part) -> _PartTally:
        groups, unfitted, missing_covariate_count = [], Counter[str | None](), 0
        for encoded in self.encode_part(part):
            has_value = encoded.has_value & encoded.is_active
            is_usable, codes = has_value & ~encoded.has_missing_covariate, encoded.groups
            missing_covariate_count += int(np.count_nonzero(has_value & ~is_usable))
            for group, at in split_by_group(np.where(is_usable, codes, -1), len(self.models)):
                rows = encoded.rows.take(at)
                with np.errstate(all="ignore"):
                    groups.append((group, rows, tally_columns(self.models[group], rows)))
            if (by := encoded.schema.by) and (codes < 0).any():
                labels = part.labels[by.column].take(np.flatnonzero(has_value & (codes < 0)))
                unfitted.update({**labels.count_levels()})
        return _PartTally(groups, unfitted, missing_covariate_count)

    def _compare_tallies(
        self, tallies: list[Tally], untested: list[Untested], notes: list[str]
    ) -> CheckResult:
        options, pairs = self.options, [*zip(self.baselines, tallies, strict=True)]
        untested += [Untested("no-rows", b.fit.group, None, 0) for b, t in pairs if not t.total]
        pairs = [(baseline, tally) for baseline, tally in pairs if tally.total]
        rule = DecisionRule(
            options.direction,
            DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance,
            options.significance or DEFAULT_SIGNIFICANCE,
            sum(len(t.columns) + has_dependence_tests(b.fit, options.direction) for b, t in pairs),
        )
        changes, tested_count = list[Change](), 0
        for baseline, tally in pairs:
            comparison = Comparison(baseline, tally, rule)
            changes += comparison.find_changes()
            for column, name in enumerate(baseline.fit.spec.columns):
                if comparison.can_detect_change(column):
                    tested_count += 1
                else:
                    count = tally.columns[column].total if column in tally.columns else 0
                    untested.append(Untested("too-few-values", baseline.fit.group, name, count))
        n, baseline_n = sum(t.total for _, t in pairs), sum(b.size for b, _ in pairs)
        if not (tested_count or changes):
            raise EmcliError(self._explain_no_test(n, baseline_n, untested, rule))
        notes = [*notes, *_explain_low_power(pairs)]
        return CheckResult(
            not changes,
            to_int_if_whole(n),
            to_int_if_whole(baseline_n),
            rule.direction,
            rule.tolerance,
            rule.significance,
            changes,
            [entry._replace(n=to_int_if_whole(entry.n)) for entry in untested],
            notes,
        )

    def _explain_no_test(
        self, n: float, baseline_n: float, untested: list[Untested], rule: DecisionRule
    ) -> str:
        if n:
            return (
                f"With {format_count(n, 'new row')} and {format_count(baseline_n, 'fitted row')}, "
                f"no difference could be significant at {rule.significance:g}. Give more rows, or "
                "raise --significance."
            )
        if groups := [f"'{entry.group}'" for entry in untested if entry.reason == "no-fit"]:
            return (
                f"There is no fit for the {self.models[0].by} of any row ({format_list(groups)}), "
                "so nothing was checked. Fit those groups too."
            )
        covariates = " and all its covariates" if self.saved.covariates else ""
        return (
            f"No row has a value in {format_list(self.saved.columns)}{covariates}, so nothing was "
            "checked. Give rows that have one."
        )


def _explain_low_power(pairs: list[tuple[Baseline, Tally]]) -> Iterator[str]:
    """Yield a note for each reason that a change may be missed."""
    by_reason = {
        f"Fewer than {FEW_ROWS} rows are new or were fitted": [
            baseline for baseline, tally in pairs if min(baseline.size, tally.total) < FEW_ROWS
        ],
        "The model fits its own rows poorly": [b for b, _ in pairs if b.is_poor_fit],
    }
    for reason, baselines in by_reason.items():
        groups = [f"'{b.fit.group}'" for b in baselines if b.fit.group is not None]
        if baselines:
            where = f" in {format_list(groups)}" if groups else ""
            yield f"{reason}{where}, so a small change may be missed."


def _decode_baseline(record: Mapping[str, Any], fit: FittedModel) -> Baseline:
    goodness = record.get("goodness_of_fit", {})
    if not float(record["n"]) > 0:
        raise ValueError("its n is not positive")
    return Baseline(
        fit,
        float(record["n"]),
        float(record["log_likelihood"]),
        int(record["n_parameters"]),
        float(goodness["statistic"]) if goodness.get("measure") == "kuiper" else None,
        goodness.get("statistic", 0) > goodness.get("threshold", math.inf),
        {c["column"]: c["left"] + c["right"] for c in record.get("censoring", ())},
    )
