"""What a user of hmmlearn would write: `hmmlearn_peer.py FILE FAMILY K STARTS`.

With 1 start it has hmmlearn's defaults, apart from full covariances. With more, it runs each to
convergence. It prints the best log-likelihood.
"""

import sys

import pandas as pd
from hmmlearn import hmm

path, family, k, start_count = *sys.argv[1:3], *map(int, sys.argv[3:])
x = pd.read_csv(path).to_numpy()
options = {"n_iter": 500, "tol": 1e-3, "implementation": "scaling"} if start_count > 1 else {}
if family == "normal":
    options["covariance_type"] = "full" if x.shape[1] > 1 else "diag"
model_class = hmm.GaussianHMM if family == "normal" else hmm.PoissonHMM
scores = []
for seed in range(start_count):
    try:
        scores.append(model_class(k, random_state=seed, **options).fit(x).score(x))
    except ValueError:  # a start that underflows or collapses
        continue
print(max(scores))
