"""Parquet columns are interpreted by their stored types."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import emcli
from emcli.io.columns import widen_floats
from tests.io.samples import X, assert_fits_sample, use_small_parts
from tests.support import (
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_file,
)

OTHER = np.random.default_rng(1).normal(500, 100, 30)
SITES = pd.DataFrame({"site": ["north", "south"] * 15, "year": [2023] * 12 + [2024] * 18, "x": X})
NON_NUMERIC_COLUMNS = {
    "lists": [[1.5, value] for value in OTHER],
    "records": [{"a": value} for value in OTHER],
    "bytes": [bytes([200, i]) for i in range(30)],
    "codes stored as text": [f"{value:05.0f}" for value in OTHER],
    "categories": pd.Categorical([f"{value:.0f}" for value in OTHER]),
    "periods": pd.PeriodIndex.from_ordinals(OTHER.astype(int), freq="M"),
    "durations": pd.to_timedelta(OTHER, "s"),
    "timestamps": pd.to_datetime(OTHER * 1e6, unit="s", utc=True),
    "dates": [datetime.date(2024, 1, i + 1) for i in range(30)],
    "times": [datetime.time(9, i) for i in range(30)],
    "intervals": pd.IntervalIndex.from_arrays(OTHER, OTHER + 1),
    "nothing": None,
}


def write_parquet(frame, name="a.parquet", **options):
    frame.to_parquet(name, **options)
    return name


@pytest.mark.parametrize("kind", NON_NUMERIC_COLUMNS)
def test_a_non_numeric_column_is_left_out_and_passed_through(kind):
    path = write_parquet(pd.DataFrame({"other": NON_NUMERIC_COLUMNS[kind], "x": X}))
    record = run_fit("mle", path, "-o", "fit.json")
    assert_fits_sample(record)
    assert [entry["column"] for entry in record["input"]["left_out"]] == ["other"]
    assert run_expecting_success("predict", "fit.json", path).table.x.tolist() == X.tolist()


@pytest.mark.parametrize(
    "index",
    [pd.Index(OTHER), pd.Index(OTHER, name="depth"), pd.MultiIndex.from_arrays([OTHER, OTHER**2])],
    ids=["unnamed", "named", "two levels"],
)
def test_an_index_is_not_fitted(index):
    assert_fits_sample(run_fit("mle", write_parquet(pd.DataFrame({"x": X}, index))))


def test_a_left_out_column_can_be_selected():
    frame = pd.DataFrame({"text": X.astype(str), "x": OTHER}, pd.Index(X, name="depth"))
    for name in ("text", "depth"):
        assert get_component_values(
            run_fit("mle", write_parquet(frame), "-c", name), "mean"
        ) == approx(X.mean())


@pytest.mark.parametrize(
    "values",
    [
        pd.array([1, None, 4, 10], "Int64"),
        pd.array([1, None, 4, 10], "UInt8"),
        np.array([1.5, np.nan, 3.5, 10], np.float32),
        [Decimal("1.250"), None, Decimal("3.750"), Decimal(10)],
    ],
    ids=["integers", "bytes", "singles", "decimals"],
)
def test_numeric_types_ignore_the_decimal_mark(values):
    record = run_fit("mle", write_parquet(pd.DataFrame({"x": values})), "--decimal", ",")
    assert (record["n"], get_component_values(record, "mean")) == (3, 5)


def test_a_partitioned_directory_is_read():
    directory = write_parquet(SITES, "survey", partition_cols=["site", "year"])
    write_file("", "survey/_SUCCESS")
    assert_fits_sample(run_fit("mle", directory))
    records = run_expecting_success("mle", directory, "--by", "site", "--json").records
    assert [(record["group"], record["n"]) for record in records] == [("north", 15), ("south", 15)]


def test_files_in_a_directory_need_the_same_columns():
    Path("survey").mkdir()
    write_parquet(SITES[:0], "survey/0.parquet")
    write_parquet(SITES[:10], "survey/1.parquet")
    write_parquet(SITES.iloc[10:, ::-1], "survey/2.parquet")
    assert_fits_sample(run_fit("mle", "survey"))
    write_parquet(SITES[["x"]], "survey/3.parquet")
    assert "same columns" in run_expecting_error("mle", "survey")


def test_rows_are_counted_across_parts(monkeypatch):
    use_small_parts(monkeypatch, 12)
    path = write_parquet(SITES.assign(x=np.where(np.arange(30) == 24, np.inf, X)), row_group_size=7)
    assert "a.parquet, row 25, column 'x'" in run_expecting_error("mle", path)


def test_a_file_with_no_rows_is_rejected():
    assert "no rows" in run_expecting_error("mle", write_parquet(SITES[:0]))


def test_predict_preserves_the_precision_of_numbers():
    ids = pd.array([2**60 + 1, None] * 15, "Int64")
    path = write_parquet(pd.DataFrame({"id": ids, "x": X.astype(np.float32)}))
    run_fit("mle", path, "-o", "fit.json")
    rows = [
        row.split(",")
        for row in run_expecting_success("predict", "fit.json", path).out.splitlines()[1:]
    ]
    assert [row[0] for row in rows] == [str(2**60 + 1), ""] * 15
    assert [float(row[1]) for row in rows] == X.tolist()


@pytest.mark.parametrize("marker", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/a"])
@pytest.mark.parametrize("path", ["lake", "lake/table", "lake/table/data/site=north"])
def test_a_table_format_with_a_log_is_rejected(marker, path):
    Path("lake/table", marker).parent.mkdir(parents=True)
    write_file("{}", f"lake/table/{marker}")
    write_parquet(SITES, "lake/table/data", partition_cols=["site"])
    assert "may include deleted rows" in run_expecting_error("mle", path)


@pytest.mark.parametrize("key", ["store", "_store"])
def test_partition_keys_are_text(key):
    stores = ["007", "031", "105"] * 10
    path = write_parquet(pd.DataFrame({key: stores, "x": X}), "stores", partition_cols=[key])
    assert_fits_sample(run_fit("mle", path))
    records = run_expecting_success("mle", path, "--by", key, "--json").records
    assert [record["group"] for record in records] == stores[:3]
    assert get_component_values(
        run_fit("mle", path, "-c", key, "--dist", "normal"), "mean"
    ) == approx(143 / 3)


def test_partition_keys_may_be_escaped_or_null():
    frame = pd.DataFrame({"site": ["a/b c", None] * 15, "x": X})
    path = write_parquet(frame, "sites", partition_cols=["site"])
    run_fit("mle", path, "-o", "fit.json")
    sites = run_expecting_success("predict", "fit.json", path).table.site
    assert sites.fillna("").value_counts().to_dict() == {"a/b c": 15, "": 15}


def test_only_files_that_are_not_parquet_are_ignored():
    Path("survey").mkdir()
    write_parquet(SITES[["x"]][:10], "survey/0.parquet")
    write_parquet(SITES[["x"]][10:], "survey/000001_0")
    write_file("# A survey", "survey/README.md")
    result = run_expecting_success("mle", "survey", "--json")
    assert_fits_sample(result.records[0])
    assert "README.md" in result.err
    write_file("", "survey/2.parquet")
    assert "2.parquet is truncated" in run_expecting_error("mle", "survey")


def test_page_checksums_are_verified():
    path = write_parquet(SITES, write_page_checksum=True, compression=None, write_statistics=False)
    assert_fits_sample(run_fit("mle", path))
    write_file(Path(path).read_bytes().replace(X[7].tobytes(), (X[7] + 1).tobytes()), path)
    assert "checksum" in run_expecting_error("mle", path)


def test_narrow_floats_widen_to_their_shortest_decimal():
    rng = np.random.default_rng(0)
    powers = np.r_[10.0 ** np.arange(-20, 20), 2.0 ** np.arange(-50, 30)].astype(np.float32)
    singles = np.r_[
        rng.integers(0x7F800000, size=20_000, dtype=np.uint32).view(np.float32),
        rng.normal(0, 100, 5000).round(2).astype(np.float32),
        powers,
        np.nextafter(powers, 0),
        np.float32([0, np.nan, np.inf, -np.inf]),
    ]
    for values in (singles, X.astype(np.float16)):
        np.testing.assert_array_equal(widen_floats(values), values.astype(str).astype(float))


@pytest.mark.parametrize(
    ("code", "flag"),
    [
        (-999.9, "--na-value=-999.9"),
        (-3.4028235e38, "--na-value=-3.4028234663852886e38"),
        (0.1, "--masses=0.1"),
        (40.1, "--truncated=40.1,inf"),
    ],
)
def test_float32_gives_the_same_fit_as_float64(code, flag):
    values = np.r_[X, [code] * 4]
    stored = np.r_[X, [float(flag.split("=")[1])] * 4] if "na-value" in flag else values
    expected = run_fit(
        "mix", write_parquet(pd.DataFrame({"x": stored})), "-k", 1, "--dist", "normal", flag
    )
    path = write_parquet(pd.DataFrame({"x": values}, dtype=np.float32))
    actual = run_fit("mix", path, "-k", 1, "--dist", "normal", flag)
    assert (actual["n"], actual["log_likelihood"]) == (expected["n"], expected["log_likelihood"])


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]"])
def test_float32_in_a_dataframe_matches_a_missing_value_code(dtype):
    frame = pd.DataFrame({"x": pd.array([*X, -999.9, None], dtype)})
    assert emcli.fit(frame, k=1, dist="normal", na_values=["-999.9"]).n == 30


def test_float32_labels_have_their_shortest_decimal():
    path = write_parquet(pd.DataFrame({"dose": [0.1, 0.3] * 15, "x": X}, dtype=np.float32))
    records = run_expecting_success("mle", path, "--by", "dose", "--json").records
    assert [record["group"] for record in records] == ["0.1", "0.3"]
