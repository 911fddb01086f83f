"""Milliseconds per EM step, against scikit-learn, mlpack and mclust."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from importlib.util import find_spec

import numpy as np
from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

from benchmarks.tools import format_size, format_table, format_target, time_call
from emcli.em.dataset import Dataset
from emcli.em.loop import BatchedEM
from emcli.parallel import executor
from emcli.parallel.limits import get_core_count
from emcli.rows import Rows
from emcli.spec.model import ModelSpec, build_model
from tests.support import ROOT, draw_clusters

# rows, columns, k, covariance, the target against scikit-learn
SHAPES = [
    (1_000_000, 1, 3, "full", 15),
    (1_000_000, 2, 5, "full", 15),
    (500_000, 8, 8, "full", 8),
    (100_000, 32, 10, "full", 8),
    (20_000, 100, 5, "full", 4),
    (500_000, 16, 16, "diag", 8),
    (100_000, 64, 32, "diag", 4),
]
STEPS = 5
MCLUST = """
suppressMessages(library(mclust)); a <- commandArgs(TRUE)
d <- as.integer(a[1]); k <- as.integer(a[2])
x <- matrix(readBin("x.bin", "double", file.size("x.bin") / 8), ncol = d, byrow = TRUE)
z <- unmap(sample(k, nrow(x), TRUE)); if (d == 1) x <- c(x)
run <- function(n) system.time(me(x, a[3], z, control = emControl(itmax = n, tol = 0)))[[3]]
cat((min(run(4), run(4)) - min(run(1), run(1))) / 3)
"""


def time_emcli_step(x, k, covariance):
    """Return the seconds per step, and the log-likelihood after STEPS steps."""
    names = {f"x{j}": "normal" for j in range(x.shape[1])}
    model = build_model(ModelSpec.from_families(names, covariance=covariance))
    start = model.distribution.initialize_params(x[None, :k], np.tile(x.var(0), (1, k, 1)))
    start = {"weight": np.full((1, k), 1 / k), **start}
    data = Dataset.from_rows(Rows(np.ascontiguousarray(x.T)))
    with executor.use_threads(None):
        runs = [BatchedEM(model, data, start, accelerate=False) for _ in range(5)]
        pending = iter(runs)

        def run_steps():
            run = next(pending)
            for _ in range(STEPS):
                run.take_step()

        return time_call(run_steps, len(runs)) / STEPS, runs[0].current.log_likelihood[0]


def time_sklearn_step(x, k, covariance):
    precision = np.diag(1 / x.var(0)) if covariance == "full" else 1 / x.var(0)
    model = GaussianMixture(
        k, covariance_type=covariance, tol=0, reg_covar=0, init_params="random_from_data",
        weights_init=np.full(k, 1 / k), means_init=x[:k], precisions_init=np.array([precision] * k),
    )  # fmt: skip
    with warnings.catch_warnings(action="ignore"), threadpool_limits(get_core_count()):
        one, many = (
            time_call(lambda n=n: model.set_params(max_iter=n).fit(x), 3) for n in (1, STEPS)
        )
    return (many - one) / (STEPS - 1), model.score(x) * len(x)


def time_mlpack_step(x, k, covariance):
    if not find_spec("mlpack"):
        return None
    import mlpack

    def train(step_count):
        options = {
            "kmeans_max_iterations": 1,
            "tolerance": 1e-300,
            "seed": 1,
            "max_iterations": step_count,
        }
        mlpack.gmm_train(input_=x, gaussians=k, diagonal_covariance=covariance == "diag", **options)

    with threadpool_limits(get_core_count()):
        few, many = (time_call(lambda n=n: train(n), 2) for n in (2, 2 + STEPS))
    return (many - few) / STEPS


def has_mclust():
    probe = ["Rscript", "-e", "library(mclust)"]
    return (
        bool(shutil.which("Rscript")) and not subprocess.run(probe, capture_output=True).returncode
    )


def time_mclust_step(x, k, covariance):
    if not has_mclust():
        return None
    x.tofile("x.bin")
    code = "V" if x.shape[1] == 1 else "VVV" if covariance == "full" else "VVI"
    return float(subprocess.check_output(["Rscript", "-e", MCLUST, str(x.shape[1]), str(k), code]))


def measure_without_avx512():
    """Return the speedups over scikit-learn in a process restricted to AVX2."""
    features = __cpu_features__.keys() & set(__cpu_dispatch__)
    avx512_features = [name for name in features if ("512" in name or name == "X86_V4")]
    if not any(__cpu_features__[name] for name in avx512_features):
        return None
    options = {
        "NPY_DISABLE_CPU_FEATURES": ",".join(avx512_features),
        "OPENBLAS_CORETYPE": "Haswell",
    }
    command = [sys.executable, "-m", "benchmarks.steps"]
    return json.loads(subprocess.check_output(command, env=os.environ | options, cwd=ROOT))


def measure_speedups():
    for n, d, k, covariance, _ in SHAPES:
        x = draw_clusters(n, d, k, seed=d, apart=3 / d**0.35)
        yield time_sklearn_step(x, k, covariance)[0] / time_emcli_step(x, k, covariance)[0]


def build_section():
    rows, ratios, avx2_speedups = [], [], measure_without_avx512()
    for n, d, k, covariance, target in SHAPES:
        x = draw_clusters(n, d, k, seed=d, apart=3 / d**0.35)
        ours, our_likelihood = time_emcli_step(x, k, covariance)
        theirs, their_likelihood = time_sklearn_step(x, k, covariance)
        peers = [time_mlpack_step(x, k, covariance), time_mclust_step(x, k, covariance)]
        fastest = min(peer for peer in (theirs, *peers) if peer)
        ratios.append(theirs / ours)
        rows.append(
            [
                f"{format_size(n)} x {d}, {k}, {covariance}",
                f"{1000 * ours:.1f}",
                *(f"{1000 * peer:.0f}" if peer else "-" for peer in (theirs, *peers)),
                f"{ratios[-1]:.1f}x ({format_target(ratios[-1], target)})",
                f"{fastest / ours:.1f}x ({format_target(fastest / ours, 3)})",
                f"{abs(our_likelihood / their_likelihood - 1):.0e}",
            ]
        )
    mean = np.exp(np.log(ratios).mean())
    rows.append(["Geometric mean", *[""] * 4, f"{mean:.1f}x ({format_target(mean, 12)})", "", ""])
    header = ["Rows x columns, k", "emcli", "scikit-learn", "mlpack", "mclust"]
    header += ["Against scikit-learn (target)", "Against the fastest (target)", "LL differs by"]
    if avx2_speedups:
        header.append("Without AVX-512 (target)")
        targets = [15 if d <= 2 else None for _, d, *_ in SHAPES] + [10]
        avx2_speedups.append(np.exp(np.log(avx2_speedups).mean()))
        for line, speed, target in zip(rows, avx2_speedups, targets, strict=True):
            line.append(f"{speed:.1f}x" + (f" ({format_target(speed, target)})" if target else ""))
    return format_table(header, rows)


if __name__ == "__main__":
    print(json.dumps(list(measure_speedups())))
