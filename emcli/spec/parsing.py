"""Build typed options from flags or Python keywords, which share one parser per option."""

import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any
lazy import difflib

from emcli.distributions import AUTO
from emcli.errors import UsageError
from emcli.io.options import ReadOptions
from emcli.spec import values
from emcli.spec.options import (
    DEFAULT_CONFIDENCE,
    INDICATOR_KINDS,
    ColumnOptions,
    Command,
    FitOptions,
    InferenceOptions,
    ModelOptions,
    RunOptions,
    SimulationOptions,
    StartOptions,
)
from emcli.spec.unsupported import check_flags
from emcli.spec.values import ChoiceParser, Distributions, IntegerParser
from emcli.text import decode_argument

type Parser = Callable[[Any], Any]

PARSERS: dict[str, Parser] = {
    "delimiter": values.parse_delimiter,
    "decimal": ChoiceParser((".", ",")),
    "encoding": values.parse_encoding,
    "header_rows": IntegerParser(1, 100),
    "skip_lines": IntegerParser(0, 10**6),
    "skip_last": IntegerParser(0, 10**4),
    "missing": ChoiceParser(("use", "drop", "error")),
    "trials": values.parse_trials,
    "bin_width": values.parse_positive,
    "dist": values.parse_distributions,
    "k": values.parse_component_counts,
    "covariance": values.parse_covariances,
    "criterion": ChoiceParser(("evidence", "bic", "aic", "icl", "sabic")),
    "masses": values.parse_point_masses,
    "init_weights": values.parse_weights,
    "init_means": values.parse_grid,
    "init_sds": values.parse_scales,
    "init_variances": values.parse_scales,
    "starts": IntegerParser(1, 10**5),
    "stop": ChoiceParser(("auto", "loglik", "params", "q")),
    "tol": values.parse_nonnegative,
    "max_iter": IntegerParser(0, 10**7),
    "seed": IntegerParser(0, 2**63),
    "threads": IntegerParser(1, 1024),
    "memory": values.parse_size,
    "bootstrap": IntegerParser(2, 10**6),
    "lrt": IntegerParser(1, 10**5),
    "quantiles": values.parse_probabilities,
    "at": values.parse_assignments,
    "confidence": values.parse_confidence,
    "names": values.parse_component_names,
    "outliers": values.parse_probability,
    "unknown_levels": ChoiceParser(("error", "missing")),
    "direction": ChoiceParser(("higher", "lower", "both")),
    "tolerance": values.parse_nonnegative,
    "significance": values.parse_probability,
    "trace": ChoiceParser(("auto", "all", "none")),
    "digits": IntegerParser(1, 17),
    "weights": values.parse_weights,
    "means": values.parse_grid,
    "sds": values.parse_scales,
    "coins": values.parse_coins,
    "n": IntegerParser(0, 10**15),
}
FIT_OPTION_TYPES = (
    ReadOptions, ColumnOptions, ModelOptions, StartOptions, RunOptions, InferenceOptions,
)  # fmt: skip
# Flags whose option has another name, and flags that set an option to False.
ALIASES = {"na_value": "na_values", "c": "columns", "d": "delimiter"}
NEGATIONS = {"plain": "accelerate", "no_header": "header", "no_noise": "noise", "no_cure": "cure"}
_DEFAULT_DISTRIBUTIONS = {
    "mle": None,
    "coins": "binomial",
    "gmm": "normal",
    "mix": AUTO,
    "hmm": AUTO,
}


def build_options[Options: tuple[Any, ...]](
    option_type: type[Options], parsed: Mapping[str, Any]
) -> Options:
    """Build an `option_type` from its fields in `parsed`, where None selects the default."""
    fields: tuple[str, ...] = option_type._fields  # type: ignore[attr-defined]
    return option_type(**{name: parsed[name] for name in fields if parsed.get(name) is not None})


def build_fit_options(command: Command, parsed: Mapping[str, Any]) -> FitOptions:
    """Build the options of `command` from the `parsed` flags or keywords."""
    parsed = dict(parsed)
    family = "normal" if parsed.get("random_effects") else _DEFAULT_DISTRIBUTIONS[command]
    parsed["dist"] = parsed.get("dist") or Distributions(family)
    words = (word for text in parsed.get("fix") or () for word in text.lower().split(","))
    parsed["fix"] = tuple(word.strip() for word in words if word)
    if parsed.get("confidence") and not parsed.get("bootstrap"):
        parsed["se"] = True
    if parsed.get("se") or parsed.get("bootstrap"):
        parsed["confidence"] = parsed.get("confidence") or DEFAULT_CONFIDENCE
    options = FitOptions(
        command,
        build_options(ReadOptions, parsed),
        build_options(ColumnOptions, parsed),
        build_options(ModelOptions, parsed),
        build_options(StartOptions, parsed),
        build_options(RunOptions, parsed),
        build_options(InferenceOptions, parsed),
    )
    check_flags(options.get_values_by_name())
    return options


def build_simulation_options(parsed: Mapping[str, Any]) -> SimulationOptions:
    trials = parsed.get("trials")
    if trials is not None and not trials.isdecimal():
        raise UsageError(f"--trials {trials}: give an integer from 1 up.")
    return build_options(SimulationOptions, {**parsed, "trials": trials and int(trials)})


def decode_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Decode the column names and cell values in `flags` as UTF-8, whatever the locale."""
    decoded = dict(flags)
    if flags.get("at"):  # each use of the flag is parsed as a list of one
        decoded["at"] = tuple(assignments for (assignments,) in flags["at"])
    for name in flags.keys() & {*ReadOptions._fields, *ColumnOptions._fields}:
        if isinstance(value := flags[name], tuple):
            decoded[name] = tuple(decode_argument(text).strip() for text in value)
        elif isinstance(value, str):
            decoded[name] = decode_argument(value)
    return decoded


def get_defaults(option_types: Iterable[Any]) -> dict[str, Any]:
    return {name: value for type_ in option_types for name, value in type_._field_defaults.items()}


def parse_keywords(
    keywords: Mapping[str, Any], option_types: Iterable[Any] = FIT_OPTION_TYPES
) -> dict[str, Any]:
    """Parse Python `keywords` into values for the fields of `option_types`."""
    defaults = get_defaults(option_types)
    parsed: dict[str, Any] = {}
    for keyword, value in keywords.items():
        name = ALIASES.get(keyword) or NEGATIONS.get(keyword) or keyword
        if name not in defaults:
            matches = difflib.get_close_matches(keyword, defaults, 1)
            advice = f"Did you mean '{matches[0]}'?" if matches else "See the function's signature."
            raise UsageError(f"There is no keyword '{keyword}'. {advice}")
        if hasattr(value, "tolist"):  # NumPy's and pandas' arrays and scalars
            value = value.tolist()
        try:
            if value is None or (type(value) is type(defaults[name]) and value == defaults[name]):
                parsed.setdefault(name, None)  # as in bootstrap=0, which the parser would reject
            elif keyword not in NEGATIONS:
                parsed[name] = get_keyword_parser(name, defaults[name])(value)
            elif values.parse_bool(value):
                parsed[name] = False
        except ValueError as error:
            raise UsageError(f"{keyword}={reprlib.repr(value)}: {error}.") from None
    return parsed


def get_keyword_parser(name: str, default: Any) -> Parser:
    """Return the parser of the option `name`, by name or else by the type of its `default`."""
    if parser := PARSERS.get(name) or _KEYWORD_PARSERS.get(name):
        return parser
    if isinstance(default, bool) or name in NEGATIONS.values():
        return values.parse_bool
    return values.parse_names if isinstance(default, tuple) else values.parse_name


def _parse_init(value: Any) -> str | Mapping[str, Any] | list[float]:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str | Mapping | list | tuple | float) or not value:
        raise ValueError("give a fit, or the path of a saved one")
    return value if isinstance(value, str | Mapping) else values.parse_numbers(value)


_KEYWORD_PARSERS: dict[str, Parser] = {
    "init": _parse_init,
    "interval": values.parse_interval,
    "truncated": values.parse_limits,
    **dict.fromkeys(INDICATOR_KINDS, values.parse_indicator),
}
