"""The Python API's keywords: their types, their signatures, and their names in error messages.

Each keyword is a flag's name, and accepts the flag's text. None selects the default.
"""

import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict, get_args

import numpy as np
import pandas as pd

from emcli.spec import values
from emcli.spec.options import CheckOptions, PredictOptions, SimulationOptions
from emcli.spec.parsing import (
    ALIASES,
    FIT_OPTION_TYPES,
    NEGATIONS,
    PARSERS,
    get_defaults,
    get_keyword_parser,
)


class SupportsToDict(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


type Path = str | os.PathLike[str]
type Name = str | int  # of a column, a sheet or a level
type Names = Name | Sequence[Name] | pd.Index[Any] | np.ndarray
type Integer = int | np.integer | str
type Real = float | np.number | str
type Reals = Real | Sequence[Real] | np.ndarray
type Indicator = Name | Mapping[Any, object]


class ReadKeywords(TypedDict, total=False):
    columns: Names | None
    c: Names | None
    heads: Name | None
    delimiter: str | None
    d: str | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    header: bool | None
    no_header: bool | None
    header_rows: Integer | None
    skip_lines: Integer | None
    skip_last: Integer | None
    keep_rows: bool | None
    na_values: Reals | None
    na_value: Reals | None
    sheet: Name | None


class FitKeywords(ReadKeywords, total=False):
    # Model
    k: Integer | range | None
    dist: str | Mapping[Any, str] | None
    covariance: Sequence[str] | None
    criterion: str | None
    prior: bool | None
    noise: bool | None
    no_noise: bool | None
    cure: bool | None
    no_cure: bool | None
    masses: Reals | Mapping[Any, Reals] | None
    fix: Sequence[str] | None
    # Columns
    exclude: Names | None
    pool: bool | None
    log: Names | None
    on: Names | None
    weights_on: Names | None
    row_weights: Name | None
    sampling_weights: Name | None
    trials: Integer | None
    exposure: Name | None
    known: Name | None
    missing: str | None
    # Rows that are not independent
    subject: Name | None
    order_by: Name | None
    random_effects: Names | None
    # Censoring and truncation
    interval: Sequence[Name] | None
    bin_width: Real | None
    event: Indicator | None
    censored: Indicator | None
    left_censored: Indicator | None
    truncated: Sequence[Real | None] | None
    # Initialization
    init: Path | SupportsToDict | Mapping[str, Any] | Reals | None
    init_weights: Reals | None
    init_means: Reals | Sequence[Reals] | None
    init_sds: Reals | Sequence[Reals] | None
    init_variances: Reals | Sequence[Reals] | None
    starts: Integer | None
    # Run
    accelerate: bool | None
    plain: bool | None
    stop: str | None
    tol: Real | None
    max_iter: Integer | None
    seed: Integer | None
    threads: Integer | None
    memory: Real | None
    cluster: str | None
    # Inference
    se: bool | None
    bootstrap: Integer | None
    lrt: Integer | None
    confidence: Real | None
    quantiles: Reals | None
    at: str | Mapping[Any, object] | Sequence[str | Mapping[Any, object]] | None
    outcome: Names | None
    names: Names | None
    compare: Name | None
    profile: bool | None
    explain: bool | None
    trace: str | None


class PredictKeywords(ReadKeywords, total=False):
    clusters: bool | None
    impute: bool | None
    outliers: Real | None
    prefix: str | None
    unknown_levels: str | None


class CheckKeywords(ReadKeywords, total=False):
    unknown_levels: str | None
    row_weights: Name | None
    direction: str | None
    tolerance: Real | None
    significance: Real | None


class SimulateKeywords(TypedDict, total=False):
    seed: Integer | None
    labels: bool | None
    exact: bool | None
    trials: Integer | None


_DEFAULTS = get_defaults([SimulationOptions, PredictOptions, CheckOptions, *FIT_OPTION_TYPES])


def expand_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """Show each key of `**keywords: Unpack[...]` as a parameter in the signature of `function`."""
    signature = inspect.signature(function)
    *parameters, variadic = signature.parameters.values()
    (keyword_type,) = get_args(variadic.annotation)
    parameters += [
        inspect.Parameter(name, variadic.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in keyword_type.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


_QUOTED = r"(?<!\w)'.*?'(?!\w)"
_FLAG = r"(?<![^\s(])(?P<flag>--[a-z]+(?:-[a-z]+)*|-[a-z])(?![\w/-]|\.\w)"
_ARGUMENT = re.compile(
    rf"[ =](?:(?P<quoted>{_QUOTED})|(?!--|\()(?P<word>\S+?)(?=[.,:;)]*(?:\s|$)))"
)
# Arguments of options without a parser that would otherwise be taken for prose.
_LITERAL_ARGUMENTS = {("cluster", "local"), ("fix", "weights"), ("fix", "means"), ("fix", "sds")}


def translate_flags(message: str, user_text: Collection[str]) -> str:
    """Rewrite each flag in `message` as its keyword: --row-weights n becomes row_weights='n'.

    Quoted text and `user_text` (paths, column names and keyword values) are left unchanged.
    """
    protected = (text for text in user_text if re.search(_FLAG, text) and text in message)
    alternatives = (rf"(?<![\w-]){re.escape(text)}(?![\w-])" for text in protected)
    pattern = re.compile("|".join([_QUOTED, *sorted(alternatives, key=len, reverse=True), _FLAG]))
    pieces, position = [], 0
    while match := pattern.search(message, position):
        text, end = _format_keyword(match, user_text) if match["flag"] else (match[0], match.end())
        pieces += [message[position : match.start()], text]
        position = end
    return "".join(pieces) + message[position:]


def _format_keyword(match: re.Match[str], user_text: Collection[str]) -> tuple[str, int]:
    """Return the keyword for the flag in `match`, and the end of the text that it replaces."""
    keyword = match["flag"].lstrip("-").replace("-", "_")
    name = ALIASES.get(keyword) or NEGATIONS.get(keyword) or keyword
    if name not in _DEFAULTS:  # a flag that only the commands have
        return match[0], match.end()
    if get_keyword_parser(name, _DEFAULTS[name]) is values.parse_bool:
        return f"{name}={keyword not in NEGATIONS}", match.end()
    argument = _ARGUMENT.match(match.string, match.end())
    if argument and argument["quoted"]:
        return f"{name}={argument['quoted']}", argument.end()
    if argument and _is_argument(name, word := argument["word"], user_text):
        is_number = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", word) and word not in user_text
        return f"{name}={word if is_number else repr(word)}", argument.end()
    return f"`{name}`", match.end()


def _is_argument(name: str, word: str, user_text: Collection[str]) -> bool:
    """Return whether `word`, which follows the flag of option `name`, is its value or prose."""
    if not re.fullmatch("[a-z]+", word):
        return True
    if name not in PARSERS or name == "trials":  # these accept any word
        return word in user_text or (name, word) in _LITERAL_ARGUMENTS
    try:
        PARSERS[name](word)
    except ValueError:
        return False
    return True
