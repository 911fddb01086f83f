"""Files larger than the memory limit, and a cluster."""

import json
import os
import pickle
import subprocess

import numpy as np

from benchmarks.tools import format_size, format_table, measure_peak_memory, time_command
from emcli.em.estep import EStep
from emcli.rows import Rows
from emcli.spec.model import ModelSpec, build_model

POPULATION = "--means 0,0,0,0/3,2,0,1/0,4,3,-2 --sds 1,1,1,1/0.5,1,2,1/1,0.7,1,1.5 --seed 1"


def measure_fit(arguments, stdin=None):
    elapsed, peak, output = measure_peak_memory(f"gmm -k 3 --json {arguments}", stdin)
    likelihood = json.loads(output)["log_likelihood"]
    return f"{elapsed:.1f}", "" if "cluster" in arguments else f"{peak:.0f}", f"{likelihood:.4f}"


def measure_step_bytes():
    model = build_model(ModelSpec.from_families(dict.fromkeys("abcd", "normal")))
    params = model.distribution.initialize_params(np.eye(3, 4)[None], np.ones((1, 3, 4)))
    task = EStep(model, {"weight": np.full((1, 3), 1 / 3), **params}).compute_statistics
    return len(pickle.dumps(task)), len(pickle.dumps(task(Rows(np.ones((4, 9))))))


def build_section():
    rows = []
    for n, cases in (
        (10**7, ("", "--memory 50MB", "--memory 50MB -", "--cluster local")),
        (10**8, ("--memory 50MB",)),
    ):
        time_command(f"emcli simulate {POPULATION} --n {n} -o big.csv", 1)
        size = f"{format_size(n)} x 4, {os.path.getsize('big.csv') / 1e9:.1f} GB"
        for flags in cases:
            if flags.endswith("-"):
                with subprocess.Popen(["cat", "big.csv"], stdout=subprocess.PIPE) as cat:
                    rows.append([size, f"`{flags[:-2]}`, piped", *measure_fit(flags, cat.stdout)])
            else:
                rows.append(
                    [size, f"`{flags}`" if flags else "none", *measure_fit(f"{flags} big.csv")]
                )
        os.remove("big.csv")
    table = format_table(["Rows", "Flags", "Seconds", "Peak MB", "Log-likelihood"], rows)
    sent, returned = measure_step_bytes()
    return f"{table}\nOn a cluster, a step sends each part {sent:,} bytes and gets {returned:,}.\n"
