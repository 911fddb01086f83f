"""Column importance: how well each column alone separates the components."""

import numpy as np

from emcli.distributions.parameters import TINY
from emcli.em.estep import EStep
from emcli.rows import Array, find_bin_starts
from emcli.selection.result import FitResult

MAX_BINS = 32


def compute_column_importance(result: FitResult) -> Array:
    """Return Theil's uncertainty coefficient (d,), I(component; column) / H(component).

    Columns are cut into quantile bins, so the score is comparable between families, and counts
    differences of scale and shape as well as of location.
    """
    rows, spec = result.sampler.get_sample().rows, result.plan.spec
    resp = EStep(result.model, result.params).compute_posterior(rows).resp[0] * rows.counts
    n = min(rows.total, result.data.n)
    bin_count = int(np.clip(np.sqrt(n) / 2, 2, MAX_BINS))
    scores = np.zeros(len(spec.columns))
    for j, (name, values) in enumerate(zip(spec.columns, rows.x, strict=True)):
        observed = np.flatnonzero(~np.isnan(values))
        order = observed[np.argsort(values[observed])]
        if order.size:
            starts = find_bin_starts(
                values[order], rows.counts[order], n if name in spec.levels else bin_count
            )
            table = np.add.reduceat(resp[:, order], starts, axis=1)
            scores[j] = _compute_uncertainty_coefficient(table * (n / rows.total))
    return scores


def _compute_uncertainty_coefficient(table: Array) -> float:
    """Return the coefficient of the counts `table` (components, bins), less its sampling bias."""

    def compute_entropy(counts: Array) -> float:
        n, proportions = counts.sum(), counts.ravel() / counts.sum()
        miller_madow_correction = (np.minimum(counts, 1).sum() - 1) / (2 * n)
        return miller_madow_correction - proportions @ np.log(proportions + TINY)

    entropy = compute_entropy(table.sum(1))
    information = entropy + compute_entropy(table.sum(0)) - compute_entropy(table)
    return min(max(information / entropy, 0), 1) if entropy > 0 else 0
