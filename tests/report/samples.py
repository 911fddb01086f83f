"""Small seeded tables with two well-separated groups."""

import numpy as np
import pandas as pd

FAST_FIT_FLAGS = ("-k", 2, "--starts", 2)
GROUP = np.repeat([0, 1], [180, 120])


def make_customers():
    """Return customers. The second group is older, visits more, is northern and has few zeros."""
    rng, n = np.random.default_rng(0), len(GROUP)
    spends = rng.random(n) < np.where(GROUP, 0.95, 0.4)
    return pd.DataFrame(
        {
            "age": rng.normal(30 + 25 * GROUP, 4),
            "height": rng.normal(170, 8, n),
            "spend": spends * rng.lognormal(3 + GROUP, 1.1),
            "visits": rng.poisson(1 + 6 * GROUP),
            "region": np.where(rng.random(n) < 0.1 + 0.8 * GROUP, "north", "south"),
        }
    )


def make_binary_answers():
    rng = np.random.default_rng(1)
    says_yes = rng.random((5, len(GROUP))) < 0.15 + 0.7 * GROUP
    return pd.DataFrame({f"q{j}": np.where(yes, "yes", "no") for j, yes in enumerate(says_yes)})


def make_skewed_values():
    return np.random.default_rng(2).lognormal(3 * GROUP, 0.6)
