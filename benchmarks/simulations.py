"""The default `gmm` on simulated data: the choice of k, and the bias of the sds."""

from itertools import product

import numpy as np

import emcli
from benchmarks.tools import format_fraction, format_table, map_in_parallel, mark_missed

NORMAL_SIZES = ((60, 2), (1000, 3), (200, 10), (60, 20), (300, 40))  # rows, columns
CORRELATIONS = (0, 0.8)
MIXTURE_SIZES = ((150, 2, 3), (600, 3, 6), (200, 6, 2), (400, 12, 4))  # rows, columns, k
MIN_SEPARATION = 4
SEPARATIONS = (4, 10, 100, 10_000)
COMPONENT_SDS = (1, 2)
NORMAL_SAMPLE_COUNT, MIXTURE_SAMPLE_COUNT, BIAS_SAMPLE_COUNT = 10, 5, 10


def fit_sample(x, **keywords):
    return emcli.fit(x, trace="none", threads=1, **keywords).to_dict()


def is_normal_recovered(size, correlation, seed):
    column_count = size[1]
    rng = np.random.default_rng([*size, int(100 * correlation), seed])
    lags = np.abs(np.subtract.outer(range(column_count), range(column_count)))
    x = rng.normal(size=size) @ np.linalg.cholesky(correlation**lags).T
    return fit_sample(x)["k"] == 1


def draw_mixture(size, is_shared, seed):
    row_count, column_count, k = size
    rng = np.random.default_rng([*size, is_shared, seed])
    centers = rng.normal(size=(k, column_count))
    distances = np.linalg.norm(centers[:, None] - centers, axis=2)
    centers *= MIN_SEPARATION / distances[np.triu_indices(k, 1)].min()
    perturbations = rng.normal(size=(k, column_count, column_count)) * 0.4 / np.sqrt(column_count)
    factors = (np.eye(column_count) + perturbations) * rng.uniform(0.6, 1.2, (k, 1, 1))
    labels = rng.integers(k, size=row_count)
    deviations = rng.normal(size=(row_count, 1, column_count))
    return centers[labels] + (deviations @ factors[0 if is_shared else labels])[:, 0]


def is_mixture_recovered(size, is_shared, seed):
    """Return whether the default finds the true k, and whether `--covariance all` does."""
    x = draw_mixture(size, is_shared, seed)
    return fit_sample(x)["k"] == size[2], fit_sample(x, covariance="all")["k"] == size[2]


def compute_sd_bias(separation, seed):
    """Return each component's relative bias, or NaN unless k = 2."""
    rng = np.random.default_rng(seed)
    samples = [rng.normal(0, sd, (150, 3)) for sd in COMPONENT_SDS]
    samples[1] += separation * max(COMPONENT_SDS) / np.sqrt(3)
    fit = fit_sample(rng.permutation(np.vstack(samples)))
    if fit["k"] != 2:
        return [np.nan, np.nan]
    components = sorted(fit["components"], key=lambda component: component["mean"][0])
    return [
        np.mean(component["sd"] / sample.std(axis=0, ddof=1)) - 1
        for component, sample in zip(components, samples, strict=True)
    ]


def run_grid(function, *axes):
    """Return `function` over the product of `axes`, with one array dimension for each axis."""
    results = np.array(map_in_parallel(function, list(product(*axes))))
    return results.reshape(*map(len, axes), *results.shape[1:])


def build_normal_table():
    results = run_grid(is_normal_recovered, NORMAL_SIZES, CORRELATIONS, range(NORMAL_SAMPLE_COUNT))
    rows = [
        ["{:,} x {}".format(*size), *map(format_fraction, flags)]
        for size, flags in zip(NORMAL_SIZES, results, strict=True)
    ]
    totals = [results[:, index].ravel() for index in range(len(CORRELATIONS))]
    cells = [mark_missed(format_fraction(flags), flags.mean() >= 0.95) for flags in totals]
    header = ["One normal gets k = 1", "Independent", "Correlated"]
    return format_table(header, [*rows, ["All; the target is 95%", *cells]])


def build_mixture_table():
    sharing = (True, False)
    results = run_grid(is_mixture_recovered, MIXTURE_SIZES, sharing, range(MIXTURE_SAMPLE_COUNT))
    rows = [
        [
            "{} x {}, k = {}, ".format(*size) + ("shared" if is_shared else "separate"),
            *map(format_fraction, flags.T),
        ]
        for size, by_sharing in zip(MIXTURE_SIZES, results, strict=True)
        for is_shared, flags in zip(sharing, by_sharing, strict=True)
    ]
    default, searched = results.reshape(-1, 2).T
    total = mark_missed(format_fraction(default), default.sum() >= searched.sum())
    rows.append(["All; the default should be no worse", total, format_fraction(searched)])
    return format_table(["A mixture gets its k", "Default", "`--covariance all`"], rows)


def build_bias_table():
    results, rows = run_grid(compute_sd_bias, SEPARATIONS, range(BIAS_SAMPLE_COUNT)), []
    for separation, biases in zip(SEPARATIONS, results, strict=True):
        is_valid = ~np.isnan(biases[:, 0])
        cells = [f"{bias.mean():+.1%}" if bias.size else "" for bias in biases[is_valid].T]
        rows.append([f"{separation:,}", format_fraction(is_valid), *cells])
    header = ["Separation", "k = 2", *(f"Bias of the sd of {sd}" for sd in COMPONENT_SDS)]
    return format_table(header, rows)


def build_section():
    return "\n".join([build_normal_table(), build_mixture_table(), build_bias_table()])
