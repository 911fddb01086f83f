"""Mixtures with covariates: the default search against ten starts of R's flexmix."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tools import format_table, format_target, time_command
from tests.support import load_r_dataset

FLEXMIX = Path(__file__).with_name("flexmix.R")
FAMILIES = {"normal": "gaussian", "poisson": "poisson"}
HEADER = ["Data", "Model", "Log-likelihood", "flexmix's", "emcli", "flexmix", "Speed", "Target"]
LOG_LIKELIHOOD_TOLERANCE = 0.01  # in log-likelihood
PLAIN_MIXTURE = "--masses none --no-noise"  # a likelihood that is comparable with flexmix's
# Package, table, distribution, k, y, --on, --weights-on
REAL_CASES = (
    ("lattice", "ethanol", "normal", 2, "E", "NOx", ""),
    ("MASS", "whiteside", "normal", 2, "Gas", "Temp", ""),
    ("MASS", "crabs", "normal", 2, "RW", "CL", ""),
    ("MASS", "mcycle", "normal", 3, "accel", "times", "times"),
    ("MASS", "Boston", "normal", 3, "medv", "lstat,rm,crim", ""),
    ("carData", "Prestige", "normal", 2, "prestige", "education,income", ""),
    ("palmerpenguins", "penguins", "normal", 3, "bill_length_mm", "bill_depth_mm,sex", ""),
    ("AER", "CPS1985", "normal", 2, "wage", "education,experience", "gender,age"),
    ("datasets", "faithful", "normal", 2, "waiting", "", "eruptions"),
    ("MASS", "quine", "poisson", 3, "Days", "Eth,Sex,Age", ""),
    ("MASS", "epil", "poisson", 3, "y", "lbase,trt,lage", ""),
    ("AER", "NMES1988", "poisson", 3, "visits", "chronic,health,school", "insurance"),
)


def simulate_regression(distribution, n=100_000):
    """Return `n` rows from three components with three covariates."""
    rng = np.random.default_rng(0)
    x, component = rng.normal(size=(n, 3)), rng.choice(3, n, p=[0.5, 0.3, 0.2])
    coefficients = np.array([[0, 0.5, 0.2, 0], [1, -0.4, 0.3, 0.2], [2, 0.1, -0.3, 0.4]])[component]
    predictor = coefficients[:, 0] + (coefficients[:, 1:] * x).sum(1)
    y = rng.normal(predictor, 0.4) if distribution == "normal" else rng.poisson(np.exp(predictor))
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(y=y).round(5)


def iter_cases():
    """Yield each case's name, table, model and target speedup."""
    for package, name, *model in REAL_CASES:
        columns = dict.fromkeys(filter(None, ",".join(model[2:]).split(",")))
        yield name, load_r_dataset(package, name)[list(columns)].dropna(), model, 2
    for distribution in FAMILIES:
        yield (
            "simulated",
            simulate_regression(distribution),
            (distribution, 3, "y", "a,b,c", ""),
            10,
        )


def compare_case(name, table, model, target, subject=""):
    distribution, k, y, on, weights_on = model
    table.to_csv("data.csv", index=False)
    flags = (f"--on {on} " if on else "") + (f"--weights-on {weights_on}" if weights_on else "")
    flags += f"--subject {subject}" if subject else ""
    command = (
        f"emcli mix data.csv -c {y} --dist {distribution} -k {k} {flags} {PLAIN_MIXTURE} --json"
    )
    seconds, output = time_command(command, repeats=2)
    ours = json.loads(output)["log_likelihood"]
    arguments = f"{FAMILIES[distribution]} {k} {y} {on or '-'} {weights_on or '-'} {subject}"
    their_seconds, output = time_command(f"Rscript {FLEXMIX} data.csv {arguments}", repeats=1)
    theirs, their_k = map(float, output.split())
    return [
        f"{name}, {len(table):,} rows",
        f"{distribution}, k = {k}, `{flags.strip()}`",
        f"{ours:.2f}" + (", **behind**" if ours < theirs - LOG_LIKELIHOOD_TOLERANCE else ""),
        f"{theirs:.2f}" + (f" (k = {their_k:.0f})" if their_k < k else ""),
        f"{seconds:.2f} s",
        f"{their_seconds:.2f} s",
        f"{their_seconds / seconds:.1f}x",
        format_target(their_seconds / seconds, target),
    ]


def build_section():
    return format_table(HEADER, [compare_case(*case) for case in iter_cases()])
