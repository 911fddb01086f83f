"""An independent SciPy implementation of the density of a saved fit, from its JSON."""

import numpy as np
from scipy import special, stats

LOG_DENSITIES = {
    "bernoulli": lambda p, row: stats.bernoulli.logpmf(row["x"], p["p"]),
    "binomial": lambda p, row: stats.binom.logpmf(row["x"], row["trials"], p["p"]),
    "betabinomial": lambda p, row: stats.betabinom.logpmf(
        row["x"], row["trials"], p["p"] * p["concentration"], (1 - p["p"]) * p["concentration"]
    ),
    "poisson": lambda p, row: stats.poisson.logpmf(row["x"], p["rate"] * row["exposure"]),
    "negbin": lambda p, row: stats.nbinom.logpmf(
        row["x"], p["size"], p["size"] / (p["size"] + p["mean"] * row["exposure"])
    ),
    "exponential": lambda p, row: stats.expon.logpdf(row["x"], 0, 1 / p["rate"]),
    "gamma": lambda p, row: stats.gamma.logpdf(row["x"], p["shape"], 0, p["scale"]),
    "weibull": lambda p, row: stats.weibull_min.logpdf(row["x"], p["shape"], 0, p["scale"]),
    "gumbel": lambda p, row: stats.gumbel_r.logpdf(row["x"], p["location"], p["scale"]),
    "lognormal": lambda p, row: stats.lognorm.logpdf(row["x"], p["sdlog"], 0, np.exp(p["meanlog"])),
    "beta": lambda p, row: stats.beta.logpdf(row["x"], p["alpha"], p["beta"]),
}
PARAMETERS = {
    *("p", "concentration", "rate", "mean", "size", "shape", "location", "scale"),
    *("meanlog", "sdlog", "alpha", "beta"),
}
COUNTS = ("binomial", "betabinomial", "poisson", "negbin")


def log_likelihood(record, table):
    """Return the log-likelihood of the DataFrame `table`, whose levels are text."""
    parts = [
        np.log(component["weight"]) + log_density(record, component, table)
        for component in record["components"]
    ]
    if "noise" in record:
        parts.append(np.log(record["noise"]["weight"]) + noise_log_density(record, table))
    return special.logsumexp(parts, axis=0).sum()


def log_density(record, component, table):
    """Return the log-density of each row of `table` under `component`."""
    if component.get("point_mass"):
        return np.where(table[record["columns"][0]] == component["point"], 0, -np.inf)
    masses = {}  # column -> value -> probability
    for mass, p in zip(
        record.get("masses", []), component.get("mass_probabilities", []), strict=True
    ):
        masses.setdefault(mass["column"], {})[mass["value"]] = p
    total = np.zeros(len(table))
    for block, parameters in zip(
        _get_blocks(record), component.get("blocks", [component]), strict=True
    ):
        compute_block = (
            _compute_joint_block
            if block["distribution"] in ("normal", "t")
            else _compute_independent_block
        )
        total += compute_block(record, block, parameters, masses, table)
    if record["distribution"] not in COUNTS:
        points = [c["point"] for c in record["components"] if c.get("point_mass")]
        total[table[record["columns"][0]].isin(points)] = -np.inf
    return total


def noise_log_density(record, table):
    names = {c: block["distribution"] for block in _get_blocks(record) for c in block["columns"]}
    total = np.zeros(len(table))
    box = zip(record["columns"], record["noise"]["low"], record["noise"]["high"], strict=True)
    for column, low, high in box:
        if names[column] in (*COUNTS, "bernoulli", "categorical"):
            density = 1 / (high - low + 1)
        else:
            values = [m["value"] for m in record.get("masses", []) if m["column"] == column]
            density = np.where(table[column].isin(values), 1, 1 / (high - low)) / (len(values) + 1)
        total += np.where(table[column].isna(), 0, np.log(density))
    return total


def _get_blocks(record):
    return record.get("blocks", [record])


def _safe_log(p):
    return np.log(max(p, 1e-300))


def _compute_joint_block(record, block, parameters, masses, table):
    x, total = table[block["columns"]].to_numpy(float, copy=True), np.zeros(len(table))
    for values, column in zip(x.T, block["columns"], strict=True):
        for value, p in masses.get(column, {}).items():
            total[values == value] += _safe_log(p)
            values[values == value] = np.nan
        total[~np.isnan(values)] += _safe_log(1 - sum(masses.get(column, {}).values()))
        if column in record.get("log", []):
            values[:] = np.log(values)
            total -= np.nan_to_num(values)
    mean = np.array(parameters["mean"], float)
    matrix = np.array(parameters.get("covariance") or parameters["scale"], float)
    for is_observed in np.unique(~np.isnan(x), axis=0):
        if is_observed.any():
            rows = (~np.isnan(x) == is_observed).all(1)
            marginal = (
                x[rows][:, is_observed],
                mean[is_observed],
                matrix[np.ix_(is_observed, is_observed)],
            )
            if block["distribution"] == "t":
                total[rows] += stats.multivariate_t.logpdf(*marginal, np.ravel(parameters["df"])[0])
            else:
                total[rows] += stats.multivariate_normal.logpdf(*marginal)
    return total


def _compute_independent_block(record, block, parameters, masses, table):
    name, total = block["distribution"], np.zeros(len(table))
    for j, column in enumerate(block["columns"]):
        if name == "categorical":
            log_densities = table[column].map(parameters["probabilities"][column]).map(_safe_log)
        else:
            row = {"x": table[column].to_numpy(float), "trials": record.get("trials")}
            row["exposure"] = table[record["exposure"]].to_numpy() if "exposure" in record else 1
            column_params = {
                key: np.ravel(parameters[key])[j] for key in PARAMETERS & set(parameters)
            }
            log_densities = LOG_DENSITIES[name](column_params, row) + _safe_log(
                1 - sum(masses.get(column, {}).values())
            )
            for value, p in masses.get(column, {}).items():
                at_mass = (
                    np.logaddexp(_safe_log(p), np.nan_to_num(log_densities))
                    if name in COUNTS
                    else _safe_log(p)
                )
                log_densities = np.where(row["x"] == value, at_mass, log_densities)
        total += np.where(table[column].isna(), 0, log_densities)
    return total
