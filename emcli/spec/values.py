"""Parsers of option values. Each takes command-line text or the equivalent Python value.

An invalid value raises ValueError, whose message says what is expected.
"""

import codecs
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from emcli.distributions import ALL, AUTO, REGISTRY, SHRINKAGE, STRUCTURE_NAMES, STRUCTURES
from emcli.text import decode_argument

type Grid = list[list[float]]  # (components, columns)
# Each point mass's column as the user spelled it, or None for every column that has the value.
type GivenMasses = tuple[tuple[str | None, float], ...]
type Assignments = tuple[tuple[str, str], ...]  # (column, value), as the user spelled them

_NUMBER_PATTERN = r"(?i)[-+−]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_SIZE_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_DELIMITERS["none"] = "\x1f"
_PER_ROW_HINT = "Values for each row belong in a column of the data"


class Distributions(NamedTuple):
    """The value of --dist."""

    default: str | None = None  # a name, AUTO or ALL; None selects Bernoulli or normal by the data
    by_column: tuple[tuple[str, str], ...] = ()  # (column as the user spelled it, distribution)

    @property
    def varies_by_column(self) -> bool:
        return self.default == AUTO or bool(self.by_column)


class ChoiceParser:
    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices = choices

    def __call__(self, value: Any) -> str:
        if _normalize_case(value) not in self.choices:
            raise ValueError(f"give one of {', '.join(self.choices)}")
        return _normalize_case(value)


class IntegerParser:
    def __init__(self, minimum: int, maximum: int) -> None:
        self.minimum, self.maximum = minimum, maximum

    def __call__(self, value: Any) -> int:
        number = _to_float(value)
        if not (number.is_integer() and self.minimum <= number <= self.maximum):
            raise ValueError(f"give an integer from {self.minimum} to {self.maximum:,}")
        return int(value) if str(value).isdecimal() else int(number)  # exact above 2**53


def is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _normalize_case(value: Any) -> str:
    """Return `value` stripped and in lowercase, or '' if it is not a string."""
    return value.strip().lower() if isinstance(value, str) else ""


def _to_float(value: Any) -> float:
    """Return `value` as a finite float, or NaN if it is not one."""
    if isinstance(value, bool) or is_collection(value):
        return math.nan
    try:
        number = float(value.replace("−", "-") if isinstance(value, str) else value)
    except TypeError, ValueError, OverflowError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _split_items(value: Any) -> list[Any]:
    """Return the items of comma-separated text or of a collection. A scalar is one item."""
    if isinstance(value, str):
        return value.split(",")
    return list(value) if is_collection(value) and not isinstance(value, Mapping) else [value]


def _split_assignments(value: Any, is_valid: Callable[[Any], bool]) -> list[tuple[str | None, Any]]:
    """Return the (column or None, item) pairs in `value`, or [] unless each item `is_valid`.

    Both 'a=1,2' and [{'a': 1}, 2] give (a, 1) and (None, 2). A column name may contain commas.
    """
    pairs: list[tuple[str | None, Any]] = []
    if isinstance(value, str):
        pending = ""
        for piece in value.split(","):
            column, equals, item = (pending + piece).rpartition("=")
            if is_valid(item.strip()):
                pairs.append((decode_argument(column).strip() if equals else None, item.strip()))
                pending = ""
            else:
                pending += piece + ","
        return [] if pending else pairs
    if isinstance(value, Mapping):
        pairs = [(str(key).strip(), item) for key in value for item in _split_items(value[key])]
    elif is_collection(value):
        groups = [_split_assignments(item, is_valid) for item in value]
        return [pair for group in groups for pair in group] if all(groups) else []
    else:
        pairs = [(None, value)]
    return pairs if all(is_valid(item) for _, item in pairs) else []


def parse_distributions(value: Any) -> Distributions:
    if _normalize_case(value) == ALL:
        return Distributions(ALL)
    pairs = _split_assignments(value, lambda name: _normalize_case(name) in (*REGISTRY, AUTO))
    defaults = [_normalize_case(name) for column, name in pairs if column is None]
    if not pairs or len(defaults) > 1:
        raise ValueError(
            f"give one of {', '.join(REGISTRY)}, auto or all, or a distribution per column, "
            "such as income=lognormal,visits=poisson"
        )
    by_column = tuple(
        (column, _normalize_case(name)) for column, name in pairs if column is not None
    )
    return Distributions(defaults[0] if defaults else AUTO, by_column)


def is_number(value: Any) -> bool:
    if isinstance(value, str) and not re.fullmatch(_NUMBER_PATTERN, value):
        return False
    return not math.isnan(_to_float(value))


def parse_point_masses(value: Any) -> GivenMasses | None:
    """Return the point masses in `value`, or None if they are to be detected."""
    if _normalize_case(value) == AUTO:
        return None
    if _normalize_case(value) == "none" or (
        isinstance(value, list | tuple | set | dict) and not value
    ):
        return ()
    if not (pairs := _split_assignments(value, is_number)):
        raise ValueError("give auto, none, values such as 0, or columns and values such as spend=0")
    return tuple((column, _to_float(item) + 0.0) for column, item in pairs)  # -0 becomes 0


def parse_assignments(value: Any) -> tuple[Assignments, ...]:
    """Parse 'a=1,b=x' or {'a': 1, 'b': 'x'}, or a list of either, with one result for each."""
    if is_collection(value) and not isinstance(value, Mapping):
        return tuple(assignments for item in value for assignments in parse_assignments(item))
    if isinstance(value, Mapping):
        pairs = [(str(column), parse_name(item)) for column, item in value.items()]
    else:
        pairs = re.findall(r"(?:^|,)([^=]+)=(.*?)(?=,[^=]+=|$)", decode_argument(str(value)))
    if not pairs or not all(column.strip() and item.strip() for column, item in pairs):
        raise ValueError("give each covariate and its value, such as temp=130,supplier=A")
    return (tuple((column.strip(), item.strip()) for column, item in pairs),)


def parse_component_names(value: Any) -> tuple[str, ...]:
    names = tuple(decode_argument(str(item)).strip() for item in _split_items(value))
    if not all(names) or len({*names, "cure", "noise"}) < len(names) + 2:
        raise ValueError("give a different name for each component, other than cure and noise")
    return names


def parse_confidence(value: Any) -> float:
    if not 0.5 <= (number := _to_float(value)) < 1:
        raise ValueError("give a level from 0.5 to below 1, such as 0.9")
    return number


def parse_numbers(value: Any) -> list[float]:
    numbers = [*map(_to_float, _split_items(value))]
    if not numbers or any(map(math.isnan, numbers)):
        raise ValueError("give a list of finite numbers, such as 0.4,0.6")
    return numbers


def parse_probabilities(value: Any) -> list[float]:
    with suppress(ValueError):
        numbers = parse_numbers(value)
        if all(0 < number < 1 for number in numbers):
            return numbers
    raise ValueError("give probabilities above 0 and below 1, such as 0.5,0.99")


def parse_probability(value: Any) -> float:
    if not 0 < (number := _to_float(value)) < 1:
        raise ValueError("give one probability above 0 and below 1, such as 0.001")
    return number


def parse_grid(value: Any) -> Grid:
    """Parse '2,55/4,80' or [[2, 55], [4, 80]]. A flat list is one row."""
    rows = value.split("/") if isinstance(value, str) else _split_items(value)
    is_nested = isinstance(value, str) or any(map(is_collection, rows))
    grid = [*map(parse_numbers, rows if is_nested else [rows])]
    if len({len(row) for row in grid}) > 1:
        raise ValueError("give each component the same number of values, such as 2,55/4.3,80")
    return grid


def parse_scales(value: Any) -> Grid:
    grid = parse_grid(value)
    if not all(1e-150 < scale < 1e150 for row in grid for scale in row):
        raise ValueError("each must be above 0, and within 1e-150 to 1e150")
    return grid


def parse_weights(value: Any) -> list[float]:
    weights = parse_numbers(value)
    if min(weights) <= 0 or abs(sum(weights) - 1) > 0.02:  # 0.33,0.33,0.33 passes
        raise ValueError("weights must be above 0 and sum to 1")
    return [weight / sum(weights) for weight in weights]


def parse_coins(value: Any) -> tuple[list[float], list[float]]:
    """Parse k - 1 weights followed by k probabilities. Return k weights and k probabilities."""
    numbers = parse_numbers(value)
    k = (len(numbers) + 1) // 2
    if len(numbers) % 2 == 0:
        raise ValueError("k coins take k - 1 weights and then k probabilities, such as 0.4,0.6,0.7")
    weights = [*numbers[: k - 1], 1 - sum(numbers[: k - 1])]
    if min(weights) <= 0 or not all(0 <= number <= 1 for number in numbers):
        raise ValueError("each must lie between 0 and 1, and the weights must sum to less than 1")
    return weights, numbers[k - 1 :]


def parse_component_counts(value: Any) -> range | str:
    """Return the range of k to try, or 'auto'."""
    if _normalize_case(value) == AUTO:
        return AUTO
    if match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", _normalize_case(value)):
        value = range(int(match[1]), int(match[2] or match[1]) + 1)
    elif type(value) is int:
        value = range(value, value + 1)
    if not (isinstance(value, range) and value.step == 1 and 0 < value.start < value.stop <= 10**9):
        raise ValueError("give a number from 1 up, a range such as 1-6, or auto")
    return value


def parse_covariances(value: Any) -> tuple[str, ...]:
    structures = {name.lower(): name for name in (*STRUCTURE_NAMES, *STRUCTURES)}
    requested = [*map(_normalize_case, _split_items(value))]
    if requested == [ALL]:
        return STRUCTURES
    if not (requested and structures.keys() >= set(requested)):
        raise ValueError(f"give all, or any of {', '.join(structures.values())}")
    if SHRINKAGE in requested and len(set(requested)) > 1:
        raise ValueError(f"give {SHRINKAGE} alone, since the others are fitted without a prior")
    return tuple(dict.fromkeys(structures[name] for name in requested))


def parse_size(value: Any) -> float:
    """Return the number of bytes in `value`, a number or text such as 2GB or 2GiB."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", _normalize_case(value)):
        return float(match[1]) * (1024 if match[3] else 1000) ** _SIZE_EXPONENTS[match[2]]
    if isinstance(value, str) or not _to_float(value) >= 0:
        raise ValueError("give a size such as 500MB or 2GB")
    return float(value)


def parse_delimiter(value: Any) -> str:
    delimiter = _DELIMITERS.get(_normalize_case(value), value)
    if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n\x00':
        raise ValueError("give one character other than a quote, or tab, space or none")
    return delimiter


def parse_encoding(value: Any) -> str:
    try:
        "".encode(value)  # rejects codecs that are not text encodings
        return codecs.lookup(value).name
    except LookupError, TypeError:
        raise ValueError("give an encoding such as utf-8, cp1252 or gbk") from None


def parse_nonnegative(value: Any) -> float:
    if not (number := _to_float(value)) >= 0:
        raise ValueError("give one number from 0 up")
    return number


def parse_positive(value: Any) -> float:
    if not (number := _to_float(value)) > 0:
        raise ValueError("give one number above 0")
    return number


def parse_trials(value: Any) -> str:
    """Return a column name, or the digits of a constant number of trials."""
    text = parse_name(value)
    if re.fullmatch(r"[-+\d.]+", text) and not (text.isdecimal() and 0 < int(text) < 2**53):
        raise ValueError("give an integer from 1 up, or a column name")
    return text


# The remaining parsers are for Python values only: Click passes these options on as they are.


def parse_bool(value: Any) -> bool:
    if not (isinstance(value, int) and value in (0, 1)):
        raise ValueError("give True or False")
    return bool(value)


def parse_name(value: Any) -> str:
    """Return a column name or a cell value as text. In Python, either may be a number."""
    if is_collection(value):
        raise ValueError(f"give one name or word. {_PER_ROW_HINT}")
    return str(value)


def parse_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise ValueError("give a name or a list of names")
    return tuple(parse_name(item).strip() for item in (value if is_collection(value) else [value]))


def _unpack_pair(value: Any) -> tuple[Any, Any]:
    match value if isinstance(value, Mapping) else _split_items(value):
        case [low, high] if not (is_collection(low) or is_collection(high)):
            return low, high
    raise ValueError(f"give a pair, (low, high). {_PER_ROW_HINT}")


def parse_interval(value: Any) -> str | tuple[str, str]:
    """Return the names of the columns of lower and upper bounds. Text is split later."""
    if isinstance(value, str):
        return value
    low, high = _unpack_pair(value)
    if low is None or high is None:
        raise ValueError("give two column names, (low, high)")
    return str(low), str(high)


def parse_limits(value: Any) -> str | tuple[float | str, float | str]:
    """Return the truncation limits, each a number or a column name. Text is split later."""

    def parse_limit(limit: Any, unbounded: float) -> float | str:
        if isinstance(limit, str):
            return limit
        if limit is None:
            return unbounded
        if math.isnan(_to_float(limit)) and not (isinstance(limit, float) and math.isinf(limit)):
            raise ValueError("give each limit as a number, a column name or None")
        return float(limit)

    if isinstance(value, str):
        return value
    low, high = _unpack_pair(value)
    return parse_limit(low, -math.inf), parse_limit(high, math.inf)


def parse_indicator(value: Any) -> str | tuple[str, str | None]:
    """Return {column: value} as a tuple. Text is split later, against the column names."""
    if not isinstance(value, Mapping):
        return parse_name(value)
    match list(value.items()):
        case [(column, marker)] if not is_collection(marker):
            return str(column), None if marker is None else str(marker)
    raise ValueError("give one column and one value, such as {'status': 2}")
