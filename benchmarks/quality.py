"""The default fit against scikit-learn's, on real data that were not used in tuning."""

import json
import warnings

import numpy as np
from scipy.linalg import eigvalsh
from sklearn.mixture import GaussianMixture

from benchmarks.tools import format_table, time_command
from tests.support import load_r_dataset, write_csv

# R package, data set, columns, k
DATA = [
    ("MASS", "cats", "Bwt Hwt", 2),
    ("MASS", "Pima.te", "glu bp skin bmi", 3),
    ("MASS", "Boston", "nox rm dis lstat", 4),
    ("MASS", "Cars93", "Price Horsepower Weight", 3),
    ("MASS", "birthwt", "lwt bwt", 2),
    ("MASS", "mcycle", "times accel", 4),
    ("datasets", "rivers", "dat", 3),
    ("datasets", "USArrests", "Murder Assault Rape", 2),
    ("datasets", "EuStockMarkets", "DAX SMI CAC FTSE", 5),
    ("cluster", "ruspini", "x y", 4),
    ("cluster", "xclara", "V1 V2", 3),
    ("carData", "Prestige", "education income prestige", 3),
    ("carData", "UN", "fertility ppgdp lifeExpF", 3),
    ("DAAG", "ais", "ht wt pcBfat hg", 3),
    ("boot", "melanoma", "time age thickness", 3),
]


def fit_sklearn(x, k, **options):
    with warnings.catch_warnings(action="ignore"):
        model = GaussianMixture(k, **options).fit(x)
    pooled = np.tensordot(model.weights_, model.covariances_, 1)
    min_sd_ratio = min(eigvalsh(covariance, pooled)[0] for covariance in model.covariances_) ** 0.5
    # A degeneracy test that is independent of emcli's, and more lenient.
    min_rows = model.weights_.min() * len(x)
    return model.score(x) * len(x), min_rows, min_rows > x.shape[1] + 1.5 and min_sd_ratio > 0.01


def build_section():
    rows = []
    for package, name, columns, k in DATA:
        table = load_r_dataset(package, name)[columns.split()].dropna()
        x = table.to_numpy(float)
        time, output = time_command(
            f"emcli gmm {write_csv(table)} -c {columns.replace(' ', ',')} -k {k} --json", 1
        )
        ours = json.loads(output)["log_likelihood"]
        default = fit_sklearn(x, k, random_state=0)[0]
        methods = ("kmeans", "k-means++", "random_from_data")
        fits = [
            fit_sklearn(x, k, random_state=i, tol=1e-8, max_iter=2000, init_params=methods[i % 3])
            for i in range(30)
        ]
        best, min_rows = max(
            (likelihood, min_rows) for likelihood, min_rows, is_valid in fits if is_valid
        )
        leads = [f"{round(ours - theirs, 2) + 0:+.2f}" for theirs in (default, best)]
        if ours < best - 0.005:
            leads[1] += f" (it has a component of {min_rows:.1f} rows)"
        rows.append(
            [
                f"{package}::{name}",
                "{} x {}".format(*x.shape),
                k,
                f"{ours:.2f}",
                *leads,
                f"{time:.2f}",
            ]
        )
    header = ["Data", "Size", "k", "emcli's LL", "Lead over scikit-learn's default"]
    return format_table([*header, "Lead over its best of 30 converged starts", "Seconds"], rows)
