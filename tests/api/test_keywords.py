"""Keywords: their signatures, their Python values, and their names in error messages."""

import inspect

import numpy as np
import pandas as pd
import pytest

import emcli
from emcli.io.options import ReadOptions
from emcli.keywords import translate_flags
from emcli.spec.options import PredictOptions, SimulationOptions
from emcli.spec.parsing import ALIASES, FIT_OPTION_TYPES, NEGATIONS, get_defaults
from tests.support import FAITHFUL, write_csv

VALUES = np.random.default_rng(0).normal(9, 2, 40)


@pytest.mark.parametrize(
    ("keyword", "value", "text"),
    [
        ("truncated", (1, np.inf), "1,inf"),
        ("truncated", [None, 30], "-inf,30"),
        ("interval", ("lo", "hi"), "lo,hi"),
        ("event", {"died": 2}, "died=2"),
        ("quantiles", [0.5, 0.9], "0.5,0.9"),
    ],
)
def test_python_value_equals_flag_text(keyword, value, text):
    frame = pd.DataFrame({"lo": VALUES, "hi": VALUES + 1, "died": np.resize([1, 2, 2], 40)})
    from_value, from_text = (
        emcli.fit(frame, columns="lo", k=1, **{keyword: v}) for v in (value, text)
    )
    assert from_value.log_likelihood == from_text.log_likelihood


@pytest.mark.parametrize(
    ("function", "option_types", "positional"),
    [
        (emcli.fit, FIT_OPTION_TYPES, {"data"}),
        (emcli.fit_groups, FIT_OPTION_TYPES, {"data", "by"}),
        (emcli.Fit.predict, [PredictOptions, ReadOptions], {"self", "rows"}),
        (emcli.GroupFits.predict, [PredictOptions, ReadOptions], {"self", "rows"}),
        (emcli.Fit.simulate, [SimulationOptions], {"self", "covariates"}),
    ],
)
def test_signature_has_every_option(function, option_types, positional):
    names = get_defaults(option_types).keys() - {"by"}
    aliases = {alias for alias, name in (ALIASES | NEGATIONS).items() if name in names}
    assert inspect.signature(function).parameters.keys() == names | aliases | positional


def test_names_may_contain_commas_and_equals_signs():
    plain = pd.DataFrame({"a": VALUES, "b": VALUES + 1, "x": np.resize([1, 0, 1], 40), "lo": 2.0})
    odd = plain.set_axis(["a,b", "b,a=2", "x=1", "5"], axis=1).assign(x=0)
    for plain_keywords, odd_keywords in (
        ({"c": "a", "event": "x=1"}, {"c": ["a,b"], "event": {"x=1": 1}}),
        ({"interval": "a,b"}, {"interval": ("a,b", "b,a=2")}),
        ({"c": "a", "truncated": "lo,inf"}, {"c": "a,b", "truncated": ("5", None)}),
        ({"c": "b", "dist": "b=gamma"}, {"c": "b,a=2", "dist": {"b,a=2": "gamma"}}),
    ):
        expected = emcli.fit(plain, k=1, **plain_keywords).log_likelihood
        assert emcli.fit(odd, k=1, **odd_keywords).log_likelihood == expected


def test_coins_start_from_a_list():
    options = {"dist": "binomial", "trials": 10, "max_iter": 0}
    result = emcli.fit([5, 9, 8, 4, 7], init=[0.25, 0.6, 0.5], **options)
    assert [component["weight"] for component in result.components] == [0.25, 0.75]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Add --row-weights freq.", "Add row_weights='freq'."),
        ("Use --exclude 'a -k b', or -c.", "Use exclude='a -k b', or `columns`."),
        ("Leave --log out. --trials is for counts.", "Leave `log` out. `trials` is for counts."),
        ("--dist names x; try --dist t (-k auto)", "`dist` names x; try dist='t' (k='auto')"),
        ("Try --no-noise, --prior or -k 3.", "Try noise=False, prior=True or k=3."),
        ("Pass --na-value=-99.5.", "Pass na_values=-99.5."),
        ("The fit's --trace all isn't --figure.", "The fit's trace='all' isn't --figure."),
        (
            "my --log x.csv has '--se', a--se and --se",
            "my --log x.csv has '--se', a--se and se=True",
        ),
    ],
)
def test_flags_are_translated(message, expected):
    assert translate_flags(message, {"freq", "my --log x.csv"}) == expected


@pytest.mark.parametrize("convert", [pd.DataFrame, write_csv])
def test_errors_keep_column_names_that_resemble_flags(convert):
    data = convert(pd.DataFrame({"run --log": VALUES, "--seed": VALUES**2}))
    with pytest.raises(emcli.EmcliError, match=r"run --log, --seed\."):
        emcli.fit(data, columns="absent")


def test_errors_name_keywords():
    geyser = pd.read_csv(FAITHFUL)
    result = emcli.fit(geyser, k=1)
    for call, keyword in (
        (lambda: emcli.fit(geyser, k=999), "k=999"),
        (lambda: emcli.fit(geyser, explain=True, accelerate=True), "accelerate=True"),
        (lambda: result.predict(result.predict(geyser)), "prefix='em_'"),
        (lambda: result.simulate(5, trials=3), "`trials`"),
    ):
        with pytest.raises(emcli.EmcliError, match=keyword):
            call()
    table = geyser.assign(group=np.repeat(["a", "b"], 136), waiting=geyser.waiting[136:])
    assert "`exclude`" in emcli.fit_groups(table, by="group", k=1).errors["a"]


def test_misspelled_keyword_gets_a_suggestion():
    with pytest.raises(emcli.EmcliError, match=r"'weigths_on'\. Did you mean 'weights_on'\?"):
        emcli.fit(VALUES, weigths_on="x")
