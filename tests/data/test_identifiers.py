"""Identifiers, dates and collinear columns are excluded, and similar measurements are fitted."""

import numpy as np
import pytest

from tests.support import run_fit, write_csv

ROW_COUNT = 40
RNG = np.random.default_rng(0)
X, Y = RNG.normal(50, 4, (2, ROW_COUNT)).round(2)
SCATTERED = RNG.choice(np.arange(1000, 90_000), ROW_COUNT, replace=False)
AGES = RNG.integers(18, 80, ROW_COUNT)
SECONDS = 1_700_000_000 + RNG.integers(1, 900, ROW_COUNT).cumsum()


def get_exclusion_reasons(**columns):
    record = run_fit("mle", write_csv(**columns))
    return {entry["column"]: entry["reason"] for entry in record["input"]["left_out"]}


@pytest.mark.parametrize("per_second", [1, 1000, 10**6, 10**9])
@pytest.mark.parametrize("name", ["ts", "seen"])
def test_timestamps_in_any_unit(name, per_second):
    assert get_exclusion_reasons(**{name: SECONDS * per_second}, x=X) == {name: "timestamps"}


def test_timestamps_with_fractions_and_in_any_order():
    assert get_exclusion_reasons(seen=SECONDS[::-1] + X % 1, x=X) == {"seen": "timestamps"}


@pytest.mark.parametrize(
    "name", ["idno", "childid", "code", "zipcode", "Patient ID", "caseNr", "invoice_no", "学号"]
)
def test_integers_with_an_id_name_are_excluded(name):
    assert get_exclusion_reasons(**{name: SCATTERED}, x=X) == {name: "IDs"}


@pytest.mark.parametrize("name", ["lipid", "acid", "paid", "covid", "hybrid", "order", "width"])
def test_names_that_only_resemble_ids_are_fitted(name):
    assert get_exclusion_reasons(**{name: SCATTERED}, x=X) == {}


@pytest.mark.parametrize(
    ("mean", "sd", "decimals"), [(50, 9, 0), (1850, 60, 0), (33_000, 3000, 2), (1.45e9, 5e7, 0)]
)
def test_name_alone_does_not_exclude_a_measurement(mean, sd, decimals):
    names = [
        "NO",
        "Madrid",
        "mid",
        "votes_no",
        "lines_of_code",
        "hours_per_year",
        "revenue_to_date",
        "market_cap",
        "priceINR",
        "index",
        "key",
        "ref",
        "time",
        "day",
        "obs",
        "case",
        "ID50",
        "level_1",
    ]
    values = np.random.default_rng(0).normal(mean, sd, (len(names), 150)).round(decimals)
    assert get_exclusion_reasons(**dict(zip(names, values, strict=True))) == {}


@pytest.mark.parametrize("name", ["id", "code", "subject", "zip", ""])
def test_id_name_does_not_exclude_values_that_tie_by_chance(name):
    values, x = np.random.default_rng(0).normal(50, 9, (2, 300))
    assert get_exclusion_reasons(**{name: values.round()}, x=x) == {}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("fish.id", 2019 + np.arange(1, ROW_COUNT + 1) / 10_000),
        ("plotid", np.repeat(SCATTERED[:10], 4)),
        ("No.", np.arange(37, 37 + ROW_COUNT)),
        ("subject", np.repeat(SCATTERED[:10], [1, 2, 3, 4, 5, 6, 7, 8, 2, 2])),
    ],
)
def test_sequences_and_group_identifiers_are_excluded(name, values):
    assert get_exclusion_reasons(**{name: values}, x=X) == {name: "IDs"}


@pytest.mark.parametrize(
    ("name", "means", "sd", "row_count"),
    [("id", (100, 200), 10, 300), ("size", (1.3e9, 1.4e9), 1e7, 40)],
)
def test_two_clusters_are_not_classified_as_uniform(name, means, sd, row_count):
    rng = np.random.default_rng(0)
    values = rng.normal(np.resize(means, row_count), sd).round()
    assert get_exclusion_reasons(**{name: values}, x=rng.normal(size=row_count)) == {}


def test_identifier_evidence_does_not_depend_on_the_parts():
    subjects = np.repeat(SCATTERED[:10], 4)
    paths = [
        write_csv(plotid=subjects[rows], x=X[rows])
        for rows in np.split(np.arange(ROW_COUNT), [7, 22])
    ]
    assert run_fit("mle", *paths)["columns"] == ["x"]


@pytest.mark.parametrize("name", ["no", "case", "test_id"])
@pytest.mark.parametrize("distribution", ["auto", "categorical", "bernoulli"])
def test_name_alone_does_not_exclude_a_binary_column(name, distribution):
    path = write_csv(
        **{name: np.where(AGES > 35, "yes", "no")}, other=np.where(X > 50, "yes", "no")
    )
    assert run_fit("mix", path, "-k", 1, "--dist", distribution)["columns"] == [name, "other"]


def test_numbers_in_the_range_of_dates_must_all_be_dates():
    assert (
        get_exclusion_reasons(
            revenue=np.r_[20_000_101, 20_201_231, 20_010_000 + SCATTERED[2:]], x=X
        )
        == {}
    )


def test_fractions_and_indicators_are_not_ids():
    assert get_exclusion_reasons(id=Y, x=X) == {}
    assert get_exclusion_reasons(case=AGES % 2, smokes=SCATTERED % 2) == {}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("year", 1950 + AGES),
        ("when", 1981 + np.arange(ROW_COUNT)),
        ("time", 1991.5 + np.arange(ROW_COUNT) / 12),
        ("Visit date", 45_000 + AGES),  # as a spreadsheet counts days
    ],
)
def test_years_and_dates(name, values):
    assert get_exclusion_reasons(**{name: values}, x=X) == {name: "dates"}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", np.sort(AGES)),
        ("age", np.arange(18, 18 + ROW_COUNT)),
        ("dose", np.arange(ROW_COUNT) * 5),
        ("time", 1800 + 3 * Y),  # seconds for a race
        ("salary", 45_000 + AGES),
        ("population", SCATTERED * 30_000),
    ],
)
def test_measurements_that_resemble_row_numbers_or_dates(name, values):
    assert get_exclusion_reasons(**{name: values}, x=X) == {}


@pytest.mark.parametrize("unit", [1, 0.1, 10])
def test_difference_of_one_unit_is_not_collinearity(unit):
    before, after = (AGES * unit).round(1), ((AGES + SCATTERED % 2) * unit).round(1)
    assert get_exclusion_reasons(before=before, after=after) == {}


@pytest.mark.parametrize(
    "total", [X + Y, (X + Y).round(1), (X / 3 + Y / 7).astype(np.float32).astype(float)]
)
def test_sum_is_collinear_under_any_rounding(total):
    assert get_exclusion_reasons(x=X, y=Y, total=total) == {"total": "follows from x, y"}


@pytest.mark.parametrize("order", ["abcd", "dcba"])
@pytest.mark.parametrize("digits", [5, 6, 9, 12])
def test_compositional_columns_rounded_to_significant_digits(digits, order):
    percentages = 100 * np.random.default_rng(digits).dirichlet([60, 3, 1, 0.5], 300)
    rounded = np.char.mod(f"%.{digits}g", percentages.T).astype(float)
    columns = dict(zip("abcd", rounded, strict=True))
    assert list(get_exclusion_reasons(**{name: columns[name] for name in order})) == [order[-1]]


def test_smooth_spectrum_is_not_collinear_but_its_rounded_mean_is():
    rng = np.random.default_rng(0)
    spectra = rng.normal(size=(200, 12)) @ rng.normal(size=(12, 16))
    assert (
        get_exclusion_reasons(**{f"x{index}": x for index, x in enumerate(spectra.T.round(3))})
        == {}
    )
    items = {f"x{index}": x for index, x in enumerate(spectra.T[:12].round(3))}
    assert list(get_exclusion_reasons(**items, mean=spectra[:, :12].mean(1).round(3))) == ["mean"]


def test_precise_response_to_integers_is_not_collinear():
    assert get_exclusion_reasons(age=AGES, y=(100 * AGES + X).round(2)) == {}


def test_one_round_outlier_does_not_make_columns_collinear():
    x, y = np.random.default_rng(0).normal(size=(2, 100)).round(2)
    assert get_exclusion_reasons(x=np.r_[x, 1e5], y=np.r_[y, 3e5]) == {}


@pytest.mark.parametrize("digits", [2, 15])
def test_distant_cluster_does_not_make_columns_collinear(digits):
    x, y = np.random.default_rng(0).normal(np.repeat([0, 1e8], [80, 20]), 1, (2, 100)).round(digits)
    assert run_fit("gmm", write_csv(x=x, y=y), "-k", 2)["columns"] == ["x", "y"]


def test_ids_and_timestamps_add_no_components():
    x = RNG.normal(np.tile([0, 8, 16], 50))
    path = write_csv(ts=1_700_000_000 + 60 * np.arange(150), childid=np.arange(150) ** 2, x=x)
    record = run_fit("gmm", path, "-k", "2-4", "--starts", 2)
    assert (record["columns"], record["k"]) == (["x"], 3)
