"""`predict`: scores new rows under a fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from emcli.data.encoder import EncodedPart, split_by_group
from emcli.distributions.parameters import Params
from emcli.em.evaluation import Prediction, assign_components, compute_expected_values, predict
from emcli.em.model import Mixture
from emcli.errors import EmcliError, Progress
from emcli.io.layout import Layout
from emcli.io.options import ReadOptions
from emcli.io.part import Part
from emcli.io.sources import Input
from emcli.parallel.local import LocalBackend, LocalStore
from emcli.results.reader import RowReader
from emcli.rows import COVARIATES, EXPOSURE, TRIALS, Array, Rows, concatenate_rows
from emcli.spec.fitted import FittedModel
from emcli.spec.options import PredictOptions
from emcli.spec.schema import (
    SINGLE_TRIALS,
    ColumnSpec,
)
from emcli.spec.unsupported import check_prediction
from emcli.text import format_list
lazy from emcli.data.units import fill_weight_covariates, number_steps, sort_rows
lazy from emcli.em.unit_prediction import predict_units
lazy from emcli.inference.clusters import Clustering, find_clusters
lazy from emcli.inference.conditional_outliers import ConditionalTailProbability
lazy from emcli.inference.outliers import TabulatedTailProbability, TailProbability

MAX_STORED_BYTES = 1 << 26


class Scores(NamedTuple):
    """The scores of m rows. Those of a row that could not be scored mean nothing."""

    is_scored: Array
    labeled: list[tuple[list[str], Array]]  # labels and (m,) indices: component, and any cluster
    numbers: Array  # (numbers, m): k probabilities, the log-density, and any further columns
    imputed: list[tuple[ColumnSpec, Array, Array]]  # a column, rows of it, and their new values
    unfitted_count: int  # rows whose group has no fit
    outlier_count: int
    missing_covariate_count: int  # rows that are not scored because a covariate is missing


class Scorer(RowReader[PredictOptions]):
    def __init__(
        self, models: Sequence[FittedModel], options: PredictOptions, read_options: ReadOptions
    ) -> None:
        """`models` are one, or one for each group."""
        super().__init__(models, options, read_options)
        self.k = max(model.k for model in models)
        self.tails: list[TailProbability] = []
        for model in models:
            check_prediction(model.spec, options._asdict())
        if options.outliers:
            build = (
                ConditionalTailProbability if self.saved.covariates else TabulatedTailProbability
            )
            self.tails = [build(m.model, m.params) for m in self.models]
        self.clusterings: list[Clustering] = []
        if options.clusters:
            self.clusterings = [
                find_clusters(m.model, m.params, m.order[: m.k]) for m in self.models
            ]
        self.new_columns: list[str] = []  # known once the first source is open
        # Rows that are not independent are scored in advance: their sorted IDs, and their scores.
        self._by_group: dict[int, tuple[Array, Prediction]] = {}

    def iter_parts(
        self, inputs: Sequence[Input], keeps_text: bool, progress: Progress, raw: bool = False
    ) -> Iterator[Part]:
        parts = super().iter_parts(inputs, keeps_text, progress, raw)
        if not self.saved.has_units:
            return parts
        # A subject's last row may be the input's last, so the parts wait, on disk if need be.
        stored, pieces = LocalStore[Part](LocalBackend(MAX_STORED_BYTES), []), defaultdict(list)
        for part in parts:
            stored.append(part)
            (encoded,) = self.encode_part(part)
            is_positioned, rows = encoded.select_positioned_rows(
                encoded.has_value & ~encoded.has_missing_covariate,
                self.saved.has_blank_steps(len(self.read_state.layouts[0].names)),
            )
            for group, at in split_by_group(
                np.where(is_positioned, encoded.groups, -1), len(self.models)
            ):
                pieces[group].append(rows.take(at))
        self._unknown_counts.clear()
        for group in [*pieces]:
            self._by_group[group] = self._predict_units(group, concatenate_rows(pieces.pop(group)))
        return map(stored.backend.take, stored.slots)

    def _predict_units(self, group: int, rows: Rows) -> tuple[Array, Prediction]:
        saved, row_ids, rows = self.models[group], rows.row_ids, sort_rows(rows)
        assert row_ids is not None
        assert rows.row_ids is not None
        arranged = number_steps(rows) if self.saved.is_markov else fill_weight_covariates(rows)
        with np.errstate(all="ignore"):
            result = predict_units(saved.model, saved.params, arranged, self.options.impute)
        order = np.argsort(rows.row_ids, kind="stable")
        return row_ids, Prediction._make(values[..., order] for values in result)

    def _predict_rows(self, group: int, rows: Rows) -> Prediction:
        if self.saved.has_units:
            row_ids, result = self._by_group[group]
            indices = row_ids.searchsorted(rows.row_ids)  # type: ignore[arg-type]
            return Prediction._make(values[..., indices] for values in result)
        predict_rows = _predict_trials if self.saved.combination == SINGLE_TRIALS else predict
        saved = self.models[group]
        return predict_rows(saved.model, saved.params, rows, self.options.impute)

    def _match_columns(self, source: str, layout: Layout) -> None:
        super()._match_columns(source, layout)
        names = ["component", *(f"p_{j + 1}" for j in range(self.k)), "log_density"]
        if self.clusterings:
            names.insert(1, "cluster")
        if self.saved.location_covariates:
            names += [f"expected_{column.name}" for column in self.saved.dimensions]
        if self.tails:
            names.append("tail_probability")
        prefixes = [""]
        if len(self.schemas) > 1:
            prefixes = [f"{schema.columns[0]}_" for schema in self.schemas]
        self.new_columns = [
            self.options.prefix + prefix + name for prefix in prefixes for name in names
        ]
        if clashes := [name for name in self.new_columns if name in layout.names]:
            raise EmcliError(
                f"{source} already has {format_list(clashes)}. "
                "Give the new columns other names with --prefix, such as --prefix em_."
            )

    def score_part(self, part: Part) -> list[Scores]:
        """Score `part` under each schema."""
        return [*map(self._score_encoded, self.encode_part(part))]

    def _score_encoded(self, encoded: EncodedPart) -> Scores:
        rows, groups = encoded.rows.drop_units(), encoded.groups
        can_be_scored = (
            ~encoded.has_missing_covariate if self.saved.covariates else encoded.has_value
        )
        is_predicted = np.ones(rows.size, bool)
        if self.saved.has_units:  # whose other rows predict even one that has no values
            can_be_scored = is_predicted = self._find_predicted_rows(rows, groups)
        n_numbers = self.k + 1 + (len(rows.x) if self.saved.location_covariates else 0)
        numbers = np.zeros((n_numbers, rows.size))
        filled = rows.x.copy()
        labels: list[str] = []
        cluster_labels: list[str] = []
        component, cluster = np.zeros((2, rows.size), np.intp)
        for group, at in split_by_group(np.where(is_predicted, groups, -1), len(self.models)):
            saved, result = self.models[group], self._predict_rows(group, rows.take(at))
            # Rounded, because the floor under tiny probabilities is not data.
            numbers[: saved.k, at] = result.resp[saved.order[: saved.k]].round(15)
            numbers[self.k, at], filled[:, at] = result.log_density, result.imputed
            if self.saved.location_covariates:
                numbers[self.k + 1 :, at] = compute_expected_values(
                    saved.model, saved.params, rows.take(at)
                )
            component[at] = len(labels) + result.components
            labels += saved.labels
            if self.clusterings:
                clustering = self.clusterings[group]
                assigned = clustering.assign_rows(rows.take(at), result.resp)
                cluster[at] = len(cluster_labels) + assigned
                cluster_labels += clustering.labels
        labeled = [(labels, component)]
        if self.clusterings:
            labeled.append((cluster_labels, cluster))
        if self.saved.has_units:  # these rows were predicted under placeholders
            for name in rows.arrays.keys() & {COVARIATES, EXPOSURE, TRIALS}:
                filled[:, np.isnan(np.atleast_2d(rows.arrays[name])).any(0)] = np.nan
        imputed = self._collect_imputed(encoded, filled) if self.options.impute else []
        is_scored = can_be_scored & (groups >= 0) & np.isfinite(numbers[self.k])
        # Covariates alone have no density, and neither has a value without them.
        numbers[self.k, ~encoded.has_value | encoded.has_missing_covariate] = np.nan
        unfitted_count = int(np.count_nonzero(can_be_scored & (groups < 0)))
        outlier_count = 0
        if self.options.outliers:
            tails = self._compute_tail_probabilities(encoded)
            numbers = np.vstack([numbers, tails])
            outlier_count = int(np.count_nonzero(tails < self.options.outliers))
        missing_count = int(np.count_nonzero(encoded.has_missing_covariate))
        return Scores(
            is_scored, labeled, numbers, imputed, unfitted_count, outlier_count, missing_count
        )

    def _find_predicted_rows(self, rows: Rows, groups: Array) -> Array:
        """Return a mask of the `rows` that were scored in advance, or whose group has no fit."""
        assert rows.row_ids is not None
        is_predicted = groups < 0
        for group, at in split_by_group(groups, len(self.models)):
            if group in self._by_group:
                row_ids = self._by_group[group][0]
                found = row_ids.take(row_ids.searchsorted(rows.row_ids[at]), mode="clip")
                is_predicted[at] = found == rows.row_ids[at]
        return is_predicted

    def _collect_imputed(
        self, encoded: EncodedPart, filled: Array
    ) -> list[tuple[ColumnSpec, Array, Array]]:
        """Return each present column's missing or censored rows, and their imputed values."""
        interval = encoded.schema.censoring.interval
        columns = zip(
            encoded.schema.column_specs, encoded.rows.get_exact_values(), filled, strict=True
        )
        imputed = []
        for column_spec, exact, values in columns:
            if column_spec.name in self.absent:
                continue
            at = np.flatnonzero(np.isnan(exact) & ~np.isnan(values))
            imputed.append((column_spec, at, values[at]))
            if interval and column_spec.name == interval[0]:  # equal bounds are a value
                imputed.append((column_spec._replace(name=interval[1]), at, values[at]))
        return imputed

    def _compute_tail_probabilities(self, encoded: EncodedPart) -> Array:
        """Return (m,), with NaN for a row that has no value, no fit or a missing covariate."""
        tails = np.full(encoded.rows.size, np.nan)
        groups = np.where(encoded.has_value & ~encoded.has_missing_covariate, encoded.groups, -1)
        for group, at in split_by_group(groups, len(self.tails)):
            rows, get_tail = encoded.rows.drop_units().take(at), self.tails[group]
            if self.saved.combination == SINGLE_TRIALS:  # that of the row's least probable trial
                outcomes = _split_trials(rows)
                by_outcome = [np.where(count > 0, get_tail(trial), 1) for trial, count in outcomes]
                tails[at] = np.min(by_outcome, 0)
            else:
                tails[at] = get_tail(rows)
        return tails


def _split_trials(rows: Rows) -> list[tuple[Rows, Array]]:
    """For success and for failure, return one such trial per row and each row's count of it."""
    successes, trials = rows.x[0], rows.drop_array(TRIALS)
    counts = {1.0: successes, 0.0: rows.arrays[TRIALS] - successes}
    return [
        (trials.with_values(np.full(rows.x.shape, outcome), False), count)
        for outcome, count in counts.items()
    ]


def _predict_trials(model: Mixture, params: Params, rows: Rows, impute: bool) -> Prediction:
    """Predict rows of independent Bernoulli trials: log-densities add, and posteriors average."""
    is_missing = np.isnan(rows.x[0])
    missing = rows.drop_array(TRIALS).with_values(np.full(rows.x.shape, np.nan), True)
    prior = predict(model, params, missing, impute)
    resp, log_density = prior.resp * is_missing, np.zeros(rows.size)
    for trial, count in _split_trials(rows):
        result = predict(model, params, trial, impute=False)
        resp += np.where(count > 0, result.resp * (count / rows.arrays[TRIALS]), 0)
        log_density += np.where(count > 0, result.log_density * count, 0)
    return Prediction(
        resp, log_density, np.where(is_missing, prior.imputed, rows.x), assign_components(resp)[0]
    )
