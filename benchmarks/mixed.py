"""`mix` on real mixed-type tables, against ten starts of StepMix for the same model."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tools import format_table, format_target, time_command
from tests.support import load_r_dataset

PYTHON = os.environ.get("STEPMIX_PYTHON", "python")  # it may need an environment of its own
PEER = f"{PYTHON} {Path(__file__).with_name('peer.py')} fit_stepmix"
# package, table, measurements, categories, k
TABLES = [
    ("palmerpenguins", "penguins", "bill_length_mm,bill_depth_mm", "island,sex", 3),
    ("ISLR", "Carseats", "Sales,Price,Income,Age", "ShelveLoc,Urban,US", 3),
    ("carData", "Salaries", "salary,yrs.service", "rank,discipline,sex", 3),
    ("MASS", "survey", "Wr.Hnd,Height,Pulse", "Sex,Exer,Smoke,Fold", 2),
    ("AER", "CPS1985", "wage,experience", "occupation,sector,gender,union", 4),
    ("modeldata", "attrition", "Age,MonthlyIncome", "Department,JobRole,MaritalStatus", 4),
    ("ISLR", "Wage", "age,wage", "maritl,education,jobclass,health", 3),
]


def simulate_table(n):
    rng = np.random.default_rng(7)
    group = rng.integers(3, size=n)
    region = np.array(list("nsew"))[(group + rng.binomial(3, 0.2, n)) % 4]
    answer = np.where(rng.random(n) < 0.2 + 0.3 * group, "yes", "no")
    a, b = rng.normal(2.0 * group).round(4), rng.normal(3.0 * (group % 2)).round(4)
    return pd.DataFrame({"a": a, "b": b, "region": region, "answer": answer})


def compare_table(name, table, measurements, categories, k, target):
    table = table[f"{measurements},{categories}".split(",")].dropna()
    table.to_csv("table.csv", index=False)
    dist = ",".join(["categorical", *(f"{column}=normal" for column in measurements.split(","))])
    flags = f"--dist {dist} --covariance diag --masses none --no-noise -k {k} --json"
    ours, output = time_command(f"emcli mix table.csv {flags}", 2)
    theirs, likelihood = time_command(f"{PEER} table.csv {measurements} {categories} {k}", 1)
    lead = round(json.loads(output)["log_likelihood"] - float(likelihood), 2) + 0
    speed = f"{theirs / ours:.1f}x ({format_target(theirs / ours, target)})"
    size = "{:,} x {}".format(*table.shape)
    return [name, size, k, f"{lead:+.2f}", f"{ours:.2f}, {theirs:.2f}", speed]


def build_section():
    if subprocess.run(f"{PYTHON} -c 'import stepmix'", shell=True, capture_output=True).returncode:
        return "StepMix is not installed.\n"
    rows = [
        compare_table(f"{package}::{name}", load_r_dataset(package, name), *model, 2)
        for package, name, *model in TABLES
    ]
    rows.append(compare_table("Simulated", simulate_table(100_000), "a,b", "region,answer", 3, 5))
    return format_table(["Table", "Size", "k", "Lead in LL", "Seconds", "Speed (target)"], rows)
