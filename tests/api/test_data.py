"""The data types that the Python API accepts and returns."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import emcli
from tests.support import (
    FAITHFUL,
    IRIS,
    ROOT,
    draw_customers,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

FAST_OPTIONS = {"k": 2, "starts": 4}
GEYSER = pd.read_csv(FAITHFUL)
GEYSER_LOG_LIKELIHOOD = -1130.26396
MIXED = ROOT / "tests/distributions/format-1/mixed.json"
INDEXES = {
    "reversed": lambda n: np.arange(n)[::-1],
    "repeated": lambda n: np.arange(n) // 7,
    "text": lambda n: [f"row {i}" for i in range(n)],
    "dates": lambda n: pd.date_range("2020", periods=n, name="day"),
    "two levels": lambda n: pd.MultiIndex.from_arrays([np.arange(n) % 2, np.arange(n)]),
}
INPUT_TYPES = {
    "path": FAITHFUL,
    "text path": str(FAITHFUL),
    "list of paths": [FAITHFUL],
    "frame": GEYSER,
    "nullable types": GEYSER.convert_dtypes(),
    "objects": GEYSER.astype(object),
    "integer names": GEYSER.set_axis([0, 1], axis=1),
    "odd index": GEYSER.set_axis(INDEXES["two levels"](len(GEYSER))),
    "array": GEYSER.to_numpy(),
    "lists": GEYSER.to_numpy().tolist(),
    "dict": GEYSER.to_dict("list"),
    "list of dicts": GEYSER.to_dict("records"),
    "record array": GEYSER.to_records(index=False),
}


@pytest.fixture(scope="module")
def geyser():
    return emcli.fit(GEYSER, **FAST_OPTIONS)


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_every_input_type_gives_the_same_fit_and_scores(input_type):
    result = emcli.fit(INPUT_TYPES[input_type], **FAST_OPTIONS)
    assert result.log_likelihood == approx(GEYSER_LOG_LIKELIHOOD)
    assert result.predict(INPUT_TYPES[input_type]).log_density.sum() == approx(
        GEYSER_LOG_LIKELIHOOD
    )


@pytest.mark.parametrize(
    ("data", "names"),
    [
        (GEYSER.waiting, ["waiting"]),
        (GEYSER.waiting.rename(None), ["x"]),
        (GEYSER.waiting.to_numpy(), ["x"]),
        (GEYSER.waiting.tolist(), ["x"]),
        (GEYSER.to_numpy(), ["x1", "x2"]),
        (INPUT_TYPES["list of dicts"], ["eruptions", "waiting"]),
        (INPUT_TYPES["record array"], ["eruptions", "waiting"]),
    ],
)
def test_columns_keep_their_names_or_get_defaults(data, names):
    result = emcli.fit(data, k=1)
    assert result.columns == names
    assert result.components[0]["mean"][-1] == approx(GEYSER.waiting.mean())


def test_integer_column_name_takes_precedence_over_position():
    table = GEYSER.set_axis([1, 0], axis=1)
    assert emcli.fit(table, columns=[0], k=1).components[0]["mean"] == approx([70.897], abs=1e-3)


def test_masked_values_are_missing():
    x = np.ma.masked_greater(GEYSER.waiting.to_numpy(), 90)
    assert emcli.fit(x, k=1).components[0]["mean"] == approx([x.mean()])


def test_result_matches_the_command():
    result = emcli.fit(IRIS, k=3, starts=4, covariance="diag", se=True, compare="Species")
    flags = ("-k", 3, "--starts", 4, "--covariance", "diag", "--se", "--compare", "Species")
    assert result.to_dict() == run_fit("gmm", IRIS, *flags)


@pytest.mark.parametrize(
    ("keywords", "flags"),
    [
        ({"k": range(1, 3), "c": "waiting"}, "-k 1-2 -c waiting"),
        ({"k": np.int64(1), "covariance": ["tied", "diag"]}, "-k 1 --covariance tied,diag"),
        ({"init_means": np.array([[2, 55], [4, 80]])}, "--init-means 2,55/4,80"),
        ({"k": 1, "log": ["waiting"], "se": np.True_}, "-k 1 --log waiting --se"),
        ({"k": 1, "masses": {"waiting": [78, 83]}}, "-k 1 --masses waiting=78,waiting=83"),
        ({"k": 1, "masses": [], "bootstrap": 0, "seed": None}, "-k 1 --masses none"),
        ({"k": 1, "na_value": [78, 83]}, "-k 1 --na-value 78 --na-value 83"),
        ({"k": 1, "plain": True, "no_noise": True}, "-k 1 --plain --no-noise"),
        ({"k": 1, "dist": {"waiting": "gamma"}}, "-k 1 --dist waiting=gamma"),
    ],
)
def test_keywords_match_flags(keywords, flags):
    command = "mix" if "dist" in keywords else "gmm"
    assert emcli.fit(FAITHFUL, **keywords).to_dict() == run_fit(command, FAITHFUL, *flags.split())


def test_listed_name_may_contain_a_comma():
    table = GEYSER.set_axis(["length, min", "wait, min"], axis=1)
    result = emcli.fit(table, columns=list(table), dist={"wait, min": "gamma"}, k=1)
    assert result.blocks[1] == {"distribution": "gamma", "columns": ["wait, min"]}


@pytest.mark.parametrize("index", INDEXES)
def test_predictions_keep_the_index_and_the_types(geyser, index):
    table = GEYSER.convert_dtypes().set_axis(INDEXES[index](len(GEYSER)))
    scored = geyser.predict(table)
    pd.testing.assert_frame_equal(scored[list(table)], table)
    assert list(scored)[2:] == ["component", "p_1", "p_2", "log_density"]
    assert scored.p_1.to_numpy() == approx(geyser.predict(FAITHFUL).p_1.to_numpy())


def test_an_array_is_scored_by_position_and_an_empty_row_is_not_scored(geyser):
    scored = geyser.predict(np.array([[2, 55], [np.nan, np.nan], [4.5, np.nan]]))
    assert scored.component.tolist() == [1, pd.NA, 2]


def test_scored_rows_need_a_prefix_to_be_scored_again(geyser):
    scored = geyser.predict(GEYSER)
    with pytest.raises(emcli.EmcliError, match="prefix"):
        geyser.predict(scored)
    assert geyser.predict(scored, prefix="new_").new_p_1.equals(scored.p_1)


@pytest.mark.parametrize(
    "types",
    [{}, {"region": "category", "visits": "Int64"}, {"region": "string", "age": "Float64"}],
)
def test_imputation_matches_the_command_for_any_dtype(types):
    table = draw_customers(90).astype(types)
    expected = run_expecting_success("predict", MIXED, write_csv(table), "--impute").table
    filled = emcli.load(MIXED).predict(table, impute=True)
    numbers = ["age", "spend", "visits", "log_density"]
    assert filled[numbers].to_numpy(float) == approx(expected[numbers].to_numpy())
    assert filled.region.tolist() == expected.region.tolist()
    assert filled.dtypes[["region", "age"]].equals(table.dtypes[["region", "age"]])


@pytest.mark.parametrize(
    "answers", [[True, False], [1, 2], [0.5, 1.5], ["01", "b"], pd.Categorical([10, 20])]
)
def test_imputed_levels_are_the_columns_own_values(answers):
    table = pd.DataFrame(
        {"x": GEYSER.waiting, "answer": pd.Series(answers).take(GEYSER.index % 3 // 2).array}
    )
    table = table.convert_dtypes()
    table.loc[5, "answer"] = None
    result = emcli.fit(table, dist="answer=categorical", k=1)
    filled = result.predict(table, impute=True)
    assert filled.answer[5] == answers[0]
    assert filled.answer.dtype == table.answer.dtype


def test_simulated_rows_match_the_command():
    drawn = emcli.load(MIXED).simulate(50, seed=1)
    expected = run_expecting_success("simulate", "--model", MIXED, "--n", 50, "--seed", 1).table
    pd.testing.assert_frame_equal(drawn, expected)


def test_simulation_can_be_exact_labelled_or_empty(geyser):
    drawn = geyser.simulate(1000, exact=True, labels=True)
    assert drawn.true_component.value_counts().to_dict() == {1: 356, 2: 644}
    assert geyser.simulate(0).shape == (0, 2)


def test_a_fit_is_saved_loaded_pickled_and_used_as_a_start(geyser):
    geyser.save(Path("fit.json"))
    assert emcli.load("fit.json").to_dict() == geyser.to_dict()
    assert pickle.loads(pickle.dumps(geyser)).to_dict() == geyser.to_dict()
    for start in (geyser, geyser.to_dict(), Path("fit.json")):
        assert emcli.fit(GEYSER, init=start).log_likelihood == approx(GEYSER_LOG_LIKELIHOOD)


def test_returned_values_are_copies(geyser):
    geyser.components.clear()
    geyser.to_dict()["components"].clear()
    assert len(geyser.components) == 2
    assert not hasattr(geyser, "noise")


def test_groups_are_fitted_saved_and_scored():
    iris = pd.read_csv(IRIS).astype({"Species": "category"})
    table = pd.concat([iris, iris[:1].assign(Species="singleton")])
    fits = emcli.fit_groups(table, by="Species", k=1)
    assert list(fits) == ["setosa", "versicolor", "virginica"]
    assert list(fits.errors) == ["singleton"]
    fits.save("fits.json")
    totals = emcli.load_groups("fits.json").predict(iris).log_density.groupby(iris.Species).sum()
    assert totals.to_dict() == approx(
        {name: group_fit.log_likelihood for name, group_fit in fits.items()}
    )
    with pytest.raises(emcli.EmcliError, match="load_groups"):
        emcli.load("fits.json")
    fits["setosa"].save("one.json")
    assert emcli.load("one.json").group == "setosa"


TEXT_COLUMNS = {
    "grade": ["None", "Mild", "-ve", "=A1"],
    "country": ["NA", "NA", "NA", "NA"],
    "zip": ["02130", "10001", "94110", "60601"],
    "phone": ["+4420", "+331", "+4930", "+341"],
    "account": ["12345678901234567890123", "1", "2", "3"],
    "note": ["null", 'a, "b"', "two\nlines", "nan"],
}


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_predictions_from_a_file_keep_its_text_and_its_numbers(suffix):
    table = pd.concat([pd.DataFrame(TEXT_COLUMNS)] * 10, ignore_index=True)
    table = table.assign(x=np.arange(40) % 4 * 10 + np.arange(40) / 64, count=np.arange(40) % 7)
    table["other"] = table.x.where(table.index != 3)
    path = f"rows.{suffix}"
    if suffix == "xlsx":
        table = table.replace("=A1", "@A1")  # openpyxl would store a formula
        table.to_excel(path, index=False)
    elif suffix == "parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False, na_rep="NA")
    scored = emcli.fit(path, columns="x", known="grade").predict(path)
    pd.testing.assert_frame_equal(scored[list(table)], table)
    assert scored.component.tolist() == table.grade.tolist()


def test_predictions_from_a_file_without_rows_or_with_missing_values(geyser):
    empty = geyser.predict(write_file("eruptions,waiting\n"))
    assert (len(empty), list(empty)[2]) == (0, "component")
    scored = geyser.predict(write_file("eruptions;waiting;a\n1,8;NA;x\n4,5;80;\n"), impute=True)
    assert scored.waiting.tolist() == approx([52.99, 80], abs=0.01)
    assert (scored.eruptions.tolist(), scored.a.isna().tolist()) == ([1.8, 4.5], [False, True])


def test_arrow_tables_are_matched_by_column_name(geyser):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"waiting": GEYSER.waiting, "eruptions": GEYSER.eruptions})
    assert emcli.fit(table, k=1).columns == ["waiting", "eruptions"]
    for rows in (table, table.to_batches()[0], table.to_reader()):
        assert geyser.predict(rows).log_density.sum() == approx(GEYSER_LOG_LIKELIHOOD)


def test_other_libraries_tables_are_never_matched_by_position(geyser):
    reordered = GEYSER[["waiting", "eruptions"]]

    class LazyFrame:
        columns = tuple(reordered)

        def __array__(self, *_, **__):
            return reordered.to_numpy()

    class Frame(LazyFrame):  # the interface of a Polars frame
        def __arrow_c_stream__(self, requested_schema=None):
            return reordered.__arrow_c_stream__(requested_schema)

    assert geyser.predict(Frame()).log_density.sum() == approx(GEYSER_LOG_LIKELIHOOD)
    with pytest.raises(emcli.EmcliError, match="LazyFrame must be collected"):
        geyser.predict(LazyFrame())


@pytest.mark.parametrize("scalar", [np.int8, np.uint64, np.float16, np.float32, np.longdouble])
def test_numpy_scalars_beside_missing_values(scalar):
    values = [*map(scalar, (3, 1, 4, 1, 5, 10)), pd.NA, None]
    result = emcli.fit(pd.Series(values, dtype=object), k=1)
    assert (result.n, result.components[0]["mean"]) == (6, approx([4]))
    assert result.predict(values).log_density.sum() == approx(result.log_likelihood)


@pytest.mark.parametrize("dtype", [">i2", ">u4", ">i8", ">f4", ">f8"])
def test_big_endian_values(dtype):
    native = GEYSER.waiting.to_numpy()
    groups = np.arange(len(native)) % 2
    swapped = np.rec.fromarrays([native.astype(dtype), groups.astype(dtype)], names="x,g")
    expected = emcli.fit(native, k=1).log_likelihood
    for data in (swapped.x, swapped, pd.DataFrame(swapped)):
        result = emcli.fit(data, columns="x", k=1)
        assert result.predict(data, impute=True).log_density.sum() == approx(expected)
    assert list(emcli.fit_groups(swapped, by="g", k=1)) == ["0", "1"]
