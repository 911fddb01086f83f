"""Numbers and coin tosses that are given as command-line arguments."""

import os
import re
from collections.abc import Sequence

import numpy as np

from emcli.data.prepared import Group, PreparedData, expand_trials
from emcli.distributions import ALL, AUTO, resolve_trial_family, takes_trials
from emcli.em.dataset import Dataset
from emcli.errors import EmcliError, UsageError
from emcli.io.cells import parse_outcomes, split_outcome_tokens
from emcli.io.files import STDIN, InlineText
from emcli.io.options import ReadOptions
from emcli.rows import TRIALS, Array, Rows
from emcli.spec.options import FitOptions
from emcli.spec.schema import POOLED_NAME, ROUND, TRIAL, ColumnSpec, DataSchema
from emcli.spec.values import Distributions, is_number
from emcli.text import decode_argument

MAX_UNMERGED_ROUNDS = 12  # up to so many keep their order, for --explain
_COUNT_LIST = r"(?a)\d{1,15}(,\d{1,15})*"


def convert_typed_numbers(
    arguments: Sequence[str], options: FitOptions
) -> tuple[InlineText, FitOptions] | None:
    """Return the numbers in `arguments` as a table of one column, or None if they are not numbers.

    Zeros and ones are left to `parse_inline_tosses`, where a family of trials may apply. For `hmm`,
    a string of tosses is a sequence of them.
    """
    text = decode_argument(" ".join(arguments)).strip(" ,;")
    words = re.split(r"[\s,;]+", text)
    outcomes = parse_outcomes(words[0]) if options.command == "hmm" and len(words) == 1 else None
    words = [*outcomes] if outcomes else words
    family = options.model.dist.default
    min_count = 1 if options.command == "mle" and family else 2  # else one word is a file's name
    if len(words) < min_count or any(map(os.path.exists, arguments)):
        return None
    if others := [word for word in words if not is_number(word)]:
        if len(others) < len(words) / 2 and not takes_trials(family):
            raise EmcliError(f"'{others[0]}' among the typed numbers is not a number. Remove it.")
        return None
    are_tosses = set(words) <= {"0", "1"} or all(re.fullmatch("[01]+", each) for each in arguments)
    if outcomes and family == AUTO:
        options = options._replace(model=options.model._replace(dist=Distributions("bernoulli")))
    are_trials = takes_trials(family) or (are_tosses and family in (None, ALL, "bernoulli"))
    if are_trials and options.command != "hmm":
        return None
    if re.search(r"\d,\d", text) and re.search(r"\d(;|\s+[^\s,])", text):
        raise EmcliError(
            "A comma among the typed numbers may be a separator, a decimal mark or a thousands "
            "mark. Type them as in 1200.5,1350,1410."
        )
    if options.reading != ReadOptions() or options.columns.columns:
        raise UsageError("Typed numbers have no columns, so the Input options do not apply.")
    table = InlineText("typed tosses" if outcomes else "typed numbers")
    table.content = "\n".join([POOLED_NAME, *words])
    # No number is taken for a total, a missing-value code or a row number.
    return table, options._replace(
        reading=ReadOptions(keep_rows=True),
        columns=options.columns._replace(columns=(POOLED_NAME,)),
    )


def parse_inline_tosses(
    arguments: Sequence[str], trials: str | None, as_single_trials: bool, family: str | None
) -> PreparedData | None:
    """Return the tosses in `arguments`, or None if they are file names.

    With `as_single_trials`, each toss is an observation, whatever its round.
    """
    if not arguments or STDIN in arguments or any(map(os.path.exists, arguments)):
        return None
    if trials and not trials.isdecimal():
        return None
    trial_count = int(trials or 0)
    t_is_true = any("f" in split_outcome_tokens(argument) for argument in arguments)
    rounds = [parse_outcomes(decode_argument(argument), t_is_true) or "" for argument in arguments]
    if trial_count and all(re.fullmatch(_COUNT_LIST, argument) for argument in arguments):
        heads = np.array([",".join(arguments).split(",")], float)
        # 0011 is four tosses, and so is 1100 if that is too many heads.
        has_leading_zero = re.search(r"(^|[ ,])0\d", " ".join(arguments))
        if not all(rounds) or (heads.max() <= trial_count and not has_leading_zero):
            return _prepare_rounds(_build_rounds(heads, trial_count), False, family)
    if not all(rounds):
        _reject_malformed_tosses(arguments[rounds.index("")])
        return None
    if trial_count:
        rounds = _split_rounds(rounds, trial_count)
    as_single_trials = as_single_trials or (len(rounds) == 1 and not trial_count)
    heads = np.array([[tosses.count("1") for tosses in rounds]], float)
    rows = Rows(heads, arrays={TRIALS: np.array([*map(len, rounds)], float)})
    return _prepare_rounds(rows, as_single_trials, family)


def _build_rounds(heads: Array, trials: int) -> Rows:
    if heads.max() > trials:
        raise EmcliError(f"{heads.max():.0f} heads is more than --trials {trials}. Check both.")
    return Rows(heads, arrays={TRIALS: np.full(heads.size, float(trials))})


def _split_rounds(tosses: list[str], trial_count: int) -> list[str]:
    if any(len(string) % trial_count for string in tosses):
        raise EmcliError(
            f"The typed tosses do not divide into rounds of --trials {trial_count}. "
            "Leave --trials out, and type one argument for each round."
        )
    return [
        string[i : i + trial_count] for string in tosses for i in range(0, len(string), trial_count)
    ]


def _reject_malformed_tosses(argument: str) -> None:
    """Raise if `argument` is numbers, or tosses with one typo. Other text is a file name."""
    invalid_characters = re.sub("[01HhTt正反,]", "", argument)
    if re.fullmatch(r"[-\d.,]+", argument) or (len(argument) > 5 and len(invalid_characters) == 1):
        raise EmcliError(
            f"'{argument}' is neither a file nor a sequence of tosses, such as 1101, HHTH or "
            "正正反. For counts of heads, give --trials."
        )


def _prepare_rounds(rounds: Rows, as_single_trials: bool, family: str | None) -> PreparedData:
    is_grouped = not as_single_trials and rounds.arrays[TRIALS].max() > 1
    family = resolve_trial_family(family, is_grouped)
    if not is_grouped:
        rows = expand_trials(rounds).merge_duplicates()
        schema = DataSchema((ColumnSpec("toss", TRIAL, family),))
    else:
        rows = rounds._replace(row_ids=np.arange(rounds.size))
        rows = rows if rows.size <= MAX_UNMERGED_ROUNDS else rows.merge_duplicates()
        schema = DataSchema((ColumnSpec("tosses", TRIAL, family),), ROUND)
    data = Dataset.from_rows(rows)
    return PreparedData("typed tosses", schema, [Group(None, data, int(data.n))])
