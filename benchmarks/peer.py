"""The baseline scripts, on pandas and scikit-learn: `python peer.py JOB ARGUMENTS...`."""

import pickle
import sys

import numpy as np
import pandas as pd


def fit(path, k, saved=None):
    from sklearn.mixture import GaussianMixture

    x = pd.read_csv(path).to_numpy()
    model = GaussianMixture(int(k), random_state=0).fit(x)
    print(model.lower_bound_ * len(x))
    if saved:
        with open(saved, "wb") as file:
            pickle.dump(model, file)


def fit_groups(path, k):
    from sklearn.mixture import GaussianMixture

    groups = pd.read_csv(path).groupby("group")
    tables = (table.drop(columns="group").to_numpy() for _, table in groups)
    print(sum(GaussianMixture(int(k), random_state=0).fit(x).lower_bound_ * len(x) for x in tables))


def fit_stepmix(path, measurements, categories, k):
    from stepmix.stepmix import StepMix
    from stepmix.utils import get_mixed_descriptor

    table, categories = pd.read_csv(path), categories.split(",")
    table[categories] = table[categories].apply(lambda column: pd.factorize(column)[0])
    x, descriptor = get_mixed_descriptor(
        table, continuous=measurements.split(","), categorical=categories
    )
    model = StepMix(int(k), measurement=descriptor, n_init=10, random_state=0, progress_bar=0)
    print(model.fit(x).score(x) * len(x))


def predict(saved, path):
    with open(saved, "rb") as file:
        model = pickle.load(file)
    table = pd.read_csv(path)
    x = table.to_numpy()
    probabilities = model.predict_proba(x)
    table["component"] = probabilities.argmax(1) + 1
    table[[f"p_{j + 1}" for j in range(probabilities.shape[1])]] = probabilities
    table["log_density"] = model.score_samples(x)
    table.to_csv(sys.stdout, index=False)


def simulate(n):
    rng = np.random.default_rng()
    is_tall = rng.random(int(n)) < 0.6
    height = rng.normal(np.where(is_tall, 170, 160), np.where(is_tall, 0.5, 0.1))
    pd.DataFrame({"height": height}).to_csv(sys.stdout, index=False)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (fit, fit_groups, fit_stepmix, predict, simulate)}
    jobs[sys.argv[1]](*sys.argv[2:])
