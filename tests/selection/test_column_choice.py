"""The distribution that `mix` selects for columns of a known type."""

import numpy as np
import pandas as pd
import pytest

from tests.support import draw_customers, run_fit, write_csv

ROW_COUNT = 400
KINDS = {
    "normal": (lambda rng: rng.normal(50, 10, ROW_COUNT), "normal"),
    "two normals": (
        lambda rng: rng.normal(rng.choice([10, 30], ROW_COUNT, p=[0.8, 0.2]), 2),
        "normal",
    ),
    "rounded normal": (lambda rng: rng.normal(170, 10, ROW_COUNT).round(), "normal"),
    "lognormal": (lambda rng: rng.lognormal(3, 1, ROW_COUNT), "normal log"),
    "lognormal or 0": (
        lambda rng: rng.lognormal(3, 1, ROW_COUNT) * (rng.random(ROW_COUNT) > 0.3),
        "normal log 0",
    ),
    "capped": (lambda rng: rng.normal(80, 15, ROW_COUNT).clip(None, 100), "normal 100"),
    "poisson": (lambda rng: rng.poisson(6, ROW_COUNT), "poisson"),
    "rare events": (lambda rng: rng.poisson(0.8, ROW_COUNT), "poisson"),
    "negbin": (lambda rng: rng.negative_binomial(1, 0.1, ROW_COUNT), "negbin"),
    "inflated": (
        lambda rng: rng.poisson(9, ROW_COUNT) * (rng.random(ROW_COUNT) > 0.3),
        "poisson 0",
    ),
    "codes": (lambda rng: rng.choice([10, 20, 30, 99], ROW_COUNT), "categorical"),
    "ratings": (lambda rng: rng.binomial(4, 0.6, ROW_COUNT) + 1, "categorical"),
    "zero or one": (lambda rng: rng.integers(2, size=ROW_COUNT), "categorical"),
    "text": (lambda rng: rng.choice(["red", "green", "blue"], ROW_COUNT), "categorical"),
    "yes or no": (lambda rng: rng.choice(["yes", "no"], ROW_COUNT), "categorical"),
}


def describe_column_model(record, column):
    (block,) = [block for block in record.get("blocks", [record]) if column in block["columns"]]
    masses = [f"{mass['value']:g}" for mass in record.get("masses", []) if mass["column"] == column]
    return " ".join([block["distribution"], *["log"] * (column in record.get("log", [])), *masses])


@pytest.mark.parametrize("missing_rate", [0, 0.1])
@pytest.mark.parametrize("kind", KINDS)
def test_a_column_gets_the_distribution_of_its_kind(kind, missing_rate):
    rng, (draw, expected) = np.random.default_rng(1), KINDS[kind]
    column = pd.Series(draw(rng)).convert_dtypes().mask(rng.random(ROW_COUNT) < missing_rate)
    record = run_fit(
        "mix", write_csv(value=column, side=rng.choice(["left", "right"], ROW_COUNT)), "-k", 1
    )
    assert describe_column_model(record, "value") == expected


def test_named_columns_get_their_distributions_and_the_others_are_chosen():
    flags = ("--dist", "spend=gamma,visits=negbin", "--exclude", "months,segment", "-k", 1)
    record = run_fit("mix", write_csv(draw_customers()), *flags)
    descriptions = [describe_column_model(record, column) for column in record["columns"]]
    assert descriptions[:3] == ["normal", "gamma 0", "categorical"]
    assert descriptions[3].startswith("negbin")


def test_identifiers_and_free_text_are_left_out():
    table = draw_customers()[["age", "region"]].assign(
        id=range(300), note=[f"a{i}b" for i in range(300)]
    )
    record = run_fit("mix", write_csv(table), "-k", 1)
    assert [entry["column"] for entry in record["input"]["left_out"]] == ["id", "note"]


@pytest.mark.parametrize(("low", "high"), [(1, 4), (5, 25), (200, 230)])
def test_whole_numbers_are_counts_even_where_the_exposure_explains_nothing(low, high):
    rng = np.random.default_rng(0)
    data = write_csv(visits=rng.integers(low, high, 200), months=rng.uniform(1, 40, 200))
    record = run_fit("mix", data, "-k", 1, "--exposure", "months")
    assert record["distribution"] in ("poisson", "negbin")
