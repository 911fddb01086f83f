"""Growth classes under --subject: the default search against ten starts of R's flexmix."""

import numpy as np
import pandas as pd

from benchmarks.covariates import HEADER, compare_case
from benchmarks.tools import format_table
from tests.support import load_r_dataset

# Package, table, distribution, k, y, --on, --subject
REAL_CASES = (
    ("nlme", "Orthodont", "normal", 3, "distance", "age", "Subject"),
    ("nlme", "Oxboys", "normal", 4, "height", "age", "Subject"),
    ("nlme", "Milk", "normal", 3, "protein", "Time", "Cow"),
    ("geepack", "dietox", "normal", 4, "Weight", "Time", "Pig"),
    ("MASS", "Sitka", "normal", 3, "size", "Time", "tree"),
    ("plm", "Males", "normal", 4, "wage", "exper,school", "nr"),
    ("MASS", "epil", "poisson", 3, "y", "period", "subject"),
)


def simulate_panel(subject_count=12_500, size=8):
    rng = np.random.default_rng(0)
    subject, t = np.arange(subject_count).repeat(size), np.tile(np.arange(size), subject_count)
    component = rng.choice(3, subject_count, p=[0.5, 0.3, 0.2])[subject]
    mean = np.array([0, 1, 0.5])[component] + np.array([0, 0.1, 0.4])[component] * t
    return pd.DataFrame({"id": subject, "t": t, "y": rng.normal(mean).round(5)})


def build_section():
    rows = []
    for package, name, distribution, k, y, on, subject in REAL_CASES:
        table = load_r_dataset(package, name)[[y, *on.split(","), subject]].dropna()
        rows.append(compare_case(name, table, (distribution, k, y, on, ""), 2, subject))
    rows.append(compare_case("simulated", simulate_panel(), ("normal", 3, "y", "t", ""), 10, "id"))
    return format_table(HEADER, rows)
