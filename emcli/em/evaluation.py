"""Evaluation of a mixture on rows: information criteria, the Q function, and predictions."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import Params, Stats, concatenate_batches, sum_stats
from emcli.em.dataset import Dataset
from emcli.em.estep import EStep, softmax_in_place
from emcli.em.model import Mixture
from emcli.rows import CLASSES, LOWER, UPPER, Array, Rows


class Criteria(NamedTuple):
    """A fit's information criteria."""

    log_likelihood: float
    n_parameters: int
    aic: float
    bic: float
    icl: float
    sabic: float  # BIC with the adjusted sample size of Sclove (1987)
    log_evidence: float  # Schwarz's approximation, unless the parameters are integrated out

    @classmethod
    def from_log_likelihood(
        cls, log_likelihood: float, n_parameters: int, n: float, log_max_posterior: float = 0.0
    ) -> Criteria:
        """`log_max_posterior` is the sum over rows of the log of the largest responsibility."""
        aic = 2 * n_parameters - 2 * log_likelihood
        bic = n_parameters * math.log(n) - 2 * log_likelihood
        icl = bic - 2 * log_max_posterior
        sabic = n_parameters * math.log((n + 2) / 24) - 2 * log_likelihood
        return cls(log_likelihood, n_parameters, aic, bic, icl, sabic, bic / -2)

    def get_value(self, criterion: str) -> float:
        """Return the value of `criterion`. The evidence is on the scale of BIC."""
        values = {"aic": self.aic, "bic": self.bic, "icl": self.icl, "sabic": self.sabic}
        return -2 * self.log_evidence if criterion == "evidence" else values[criterion]


class Assessment(NamedTuple):
    criteria: Criteria
    rows: Array  # (components,) expected row counts
    assigned: Array  # (components,) row counts under maximum a posteriori (MAP) assignment
    average_posterior: Array  # (components,) average posterior probability of those rows, or NaN
    cross_table: Array  # (classes, components) assigned units by class, for --compare
    entropy: float  # of the responsibilities, summed over the units
    units: Array  # (components,) expected counts of subjects, if there are any, and else of rows

    @property
    def relative_entropy(self) -> float | None:
        """0 for uninformative responsibilities, 1 for certain ones, and None for one component."""
        k, n = len(self.rows), float(self.units.sum())
        return 1 - self.entropy / n / math.log(k) if k > 1 else None

    def with_evidence(self, log_evidence: float) -> Assessment:
        return self._replace(criteria=self.criteria._replace(log_evidence=log_evidence))


def assess_fit(
    model: Mixture,
    params: Params,
    data: Dataset,
    n_classes: int = 0,
    log_likelihood: float | None = None,
) -> Assessment:
    """Evaluate `params` on `data`. A given `log_likelihood` is reused, to stay bit-identical."""
    step = EStep(model, params).bind(data)
    sums = sum_stats(
        data.map_blocks(
            partial(_sum_assessment_terms, step, n_classes), step.compute_task_size(data)
        )
    )
    criteria = Criteria.from_log_likelihood(
        float(sums["log_likelihood"]) if log_likelihood is None else log_likelihood,
        model.count_parameters(model.count_components(params)),
        data.sample_size,
        float(sums["log_max_posterior"]),
    )
    assigned = sums["assigned"]
    average_posterior, entropy = sums["max_posterior"] / assigned, float(sums["entropy"])
    return Assessment(
        criteria,
        sums["rows"],
        assigned,
        average_posterior,
        sums["cross_table"][1:],
        entropy,
        sums["units"],
    )


def assign_components(resp: Array) -> tuple[Array, Array]:
    """Return the MAP component of each row and its probability. Faster than resp.argmax(0)."""
    max_resp = resp.max(0)
    component = np.zeros(len(max_resp), np.intp)
    is_later = np.ones(len(max_resp), bool)
    for component_resp in resp[:-1]:
        is_later &= component_resp < max_resp
        component += is_later
    return component, max_resp


def _sum_assessment_terms(step: EStep, n_classes: int, rows: Rows) -> Stats:
    def sum_tile(tile: Rows, resp: Array, log_density: Array) -> Stats:
        k, counts, latent = len(resp), tile.counts, step.model.latent
        unit_counts = latent.get_unit_weights(tile) if latent else counts
        component, max_resp = assign_components(resp)
        cell = component + (tile.arrays[CLASSES] + 1) * k if n_classes else component
        return {
            "log_likelihood": log_density @ counts,
            "log_max_posterior": np.log(max_resp) @ unit_counts,
            "entropy": -np.einsum("km,km->m", resp, np.log(resp)) @ unit_counts,
            "rows": resp @ counts,
            "units": resp @ unit_counts,
            "assigned": np.bincount(component, counts, k),
            "max_posterior": np.bincount(component, max_resp * counts, k),
            "cross_table": np.bincount(cell, unit_counts, (n_classes + 1) * k)
            .reshape(-1, k)
            .round(9),
        }

    return sum_stats(
        sum_tile(tile, resp[0], log[0]) for tile, resp, log in step.iter_posteriors(rows)
    )


def compute_adjusted_rand_index(cross_table: Array) -> float:
    """Return Hubert and Arabie's (1985) index: 1 for equal partitions, about 0 for random ones."""

    def count_pairs(counts: Array) -> float:
        return float((counts * (counts - 1)).sum() / 2)

    column_pairs, row_pairs = count_pairs(cross_table.sum(0)), count_pairs(cross_table.sum(1))
    expected = column_pairs * row_pairs / max(count_pairs(cross_table.sum()), 1)
    maximum = (column_pairs + row_pairs) / 2
    return (
        (count_pairs(cross_table) - expected) / (maximum - expected) if maximum > expected else 1.0
    )


class JensenBound(NamedTuple):
    q_before: float  # Q(t, t)
    q: float  # Q(t', t)
    entropy: float  # of the responsibilities at t

    @property
    def lower_bound(self) -> float:
        """Jensen's inequality: LL(t) <= Q(t', t) + entropy <= LL(t')."""
        return self.q + self.entropy


def compute_jensen_bound(
    model: Mixture, data: Dataset, before: Params, after: Params
) -> JensenBound:
    sums = sum_stats(
        data.map_blocks(
            partial(_sum_bound_terms, EStep(model, concatenate_batches([before, after])))
        )
    )
    q_before, q = sums["q"].tolist()
    return JensenBound(q_before, q, float(sums["log_likelihood"]) - q_before)


def _sum_bound_terms(step: EStep, block: Rows) -> Stats:
    def sum_tile(tile: Rows, joint: Array) -> Stats:
        resp = joint[:1].copy()
        log_density = softmax_in_place(resp, tile.weights)[0]
        q = (np.where(np.isfinite(joint), joint, 0) * resp).sum((1, 2))
        return {"q": q, "log_likelihood": log_density @ tile.counts}

    return sum_stats(sum_tile(tile, joint) for tile, joint, _ in step.evaluate_tiles(block))


class Prediction(NamedTuple):
    resp: Array  # (components, m)
    log_density: Array  # (m,)
    imputed: Array  # (d, m); with `impute`, missing and censored values are conditional means
    components: Array  # (m,) the most probable one, or a Markov chain's most probable path


def predict(model: Mixture, params: Params, rows: Rows, impute: bool) -> Prediction:
    step = EStep(model, params)
    resp, log_density = np.empty((params["weight"].size, rows.size)), np.empty(rows.size)
    imputed = rows.x.copy() if impute else rows.x
    for block in rows._replace(row_ids=np.arange(rows.size), cache=None).split_by_pattern():
        for tile, tile_resp, tile_log_density in step.iter_posteriors(block):
            resp[:, tile.row_ids], log_density[tile.row_ids] = tile_resp[0], tile_log_density[0]
            if impute and np.isnan(tile.get_exact_values()).any():
                imputed[:, tile.row_ids] = model.impute(params, tile, tile_resp[0])
    return Prediction(resp, log_density, imputed, assign_components(resp)[0])


def compute_expected_values(model: Mixture, params: Params, rows: Rows) -> Array:
    """Return the conditional means (d, m) given only the covariates of `rows`."""
    unobserved = (
        rows.drop_array(LOWER).drop_array(UPPER).with_values(np.full(rows.x.shape, np.nan), True)
    )
    weights = model.weights.get_row_weights(params, unobserved)[0]
    if model.extras.has_cure or model.extras.noise:  # condition on the row being neither
        weights[model.count_components(params) + len(model.extras.masses) :] = 0
        weights /= weights.sum(0)
    return model.impute(params, unobserved, weights)
