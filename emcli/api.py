"""The Python API, as docs/python.md describes it. It prints nothing."""

import copy
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Unpack, cast, overload

import pandas as pd
lazy from matplotlib.figure import Figure

from emcli import dataframes
from emcli.errors import EmcliError, UsageError, ignore_progress, import_extra
from emcli.io.options import ReadOptions
from emcli.io.sources import Input, open_source
from emcli.keywords import (
    CheckKeywords,
    FitKeywords,
    Integer,
    Name,
    Path,
    PredictKeywords,
    SimulateKeywords,
    expand_keywords,
    translate_flags,
)
from emcli.parallel import executor
from emcli.pipeline import fit_inputs
from emcli.results.check import Checker, CheckResult
from emcli.results.codec import decode_model
from emcli.results.files import open_output, read_records, to_json, to_json_types
from emcli.results.format import FitRecord, WarningEntry
from emcli.results.predict import Scorer
from emcli.results.simulate import Simulation
from emcli.selection.result import FitResult
from emcli.spec.options import CheckOptions, Command, PredictOptions, SimulationOptions
from emcli.spec.parsing import (
    PARSERS,
    build_fit_options,
    build_options,
    build_simulation_options,
    parse_keywords,
)
lazy from emcli import display
lazy from emcli.report.plots.context import PlotContext
lazy from emcli.report.plots.figure import create_styled_figure

type Record = Mapping[str, Any]

_DEFAULT_SOURCE = "the data"
# The options that determine which rows and values a fit read, and are not in its record.
_READING_KEYS = (*ReadOptions._fields, "heads", "missing")


class _TrainingData(NamedTuple):
    """What `Fit.plot` needs to read the fitted rows again."""

    inputs: list[Input]
    parsed: dict[str, Any]


class Fit:
    """A fitted model. Every key of its JSON is also an attribute."""

    distribution: str
    columns: list[str]
    k: int
    covariance: str | None
    n: float
    components: list[dict[str, Any]]  # the keys depend on the distribution
    log_likelihood: float
    n_parameters: int
    aic: float
    bic: float
    icl: float
    converged: bool

    _source = _DEFAULT_SOURCE
    _training: _TrainingData | None = None

    def __init__(self, record: Record) -> None:
        """Use `fit` or `load` to create one."""
        self._record = record

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._record:
            raise AttributeError(f"This fit has no '{name}'.")
        return copy.deepcopy(self._record[name])

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *self._record}]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_training"}

    def __repr__(self) -> str:
        return f"<Fit: {self.distribution}, k = {self.k}, log-likelihood {self.log_likelihood:.4f}>"

    def _repr_html_(self) -> str:
        return display.format_fit_html(self._record)

    @property
    def warnings(self) -> list[WarningEntry]:
        """Each warning's code and message. Unlike the JSON's, the messages name keywords."""
        return display.translate_warnings(self._record)

    def to_dict(self) -> dict[str, Any]:
        """Return a copy of the record that --json prints."""
        return copy.deepcopy(dict(self._record))

    def to_frame(self) -> pd.DataFrame:
        """Return one row per parameter: component, parameter, column, term and estimate.

        A fit with `se` adds the columns se, ci_low and ci_high, and p_value for coefficients.
        """
        return display.tabulate_parameters(self._record)

    def summary(self, digits: int = 5) -> str:
        """Return the report that the commands print, with `digits` significant digits."""
        return display.format_summary(self._record, self._source, _parse_digits(digits))

    def plot(self, data: Any = None) -> Figure:
        """Return a matplotlib figure of the fit over `data`, by default the fitted rows.

        A fit that was loaded or unpickled has no rows, so it requires `data`.
        """
        import_extra("matplotlib", "plot", "Fit.plot")
        inputs, parsed = self._training or _TrainingData([], {})
        if data is not None:
            inputs = dataframes.convert_to_inputs(data, self._record.get("pooled", self.columns))
            if not isinstance(inputs[0], str):
                parsed = {**parsed, "sheet": None}
        if not inputs:
            raise UsageError("A loaded or unpickled fit has no rows. Pass them as `data`.")
        return _plot_record(self._record, inputs, parsed)

    def save_report(self, path: Path, data: Any = None, digits: int = 5) -> None:
        """Write the page of --report to `path`. `data` is as in `plot`."""
        page = display.format_page(
            self._record, self._source, self.plot(data), _parse_digits(digits)
        )
        with open_output(_convert_path(path)) as file:
            file.write(page.encode(errors="replace"))

    def save(self, path: Path) -> None:
        """Write the JSON to `path`, for `load` and the commands to read."""
        _save_records([self._record], path)

    @expand_keywords
    def predict(self, rows: Any, **keywords: Unpack[PredictKeywords]) -> pd.DataFrame:
        """Return `rows` with the columns component, p_1 to p_k and log_density added.

        `clusters=True` adds cluster, which merges the components that share a mode.
        `outliers=P` adds tail_probability, for the caller to compare with P.
        """
        return _predict_rows([self._record], rows, keywords)

    @expand_keywords
    def check(self, rows: Any, **keywords: Unpack[CheckKeywords]) -> CheckResult:
        """Test whether `rows` still follow the fit. See the result's `passed` and `changes`."""
        return _check_rows([self._record], rows, keywords)

    @expand_keywords
    def simulate(
        self, n: Integer = 100, covariates: Any = None, **keywords: Unpack[SimulateKeywords]
    ) -> pd.DataFrame:
        """Return `n` rows sampled from the fit or, given a table of `covariates`, one per row."""
        inputs = [] if covariates is None else dataframes.convert_to_inputs(covariates)
        parsed = parse_keywords({"n": n, **keywords}, [SimulationOptions])
        with _translate_errors(inputs, parsed, self.columns), executor.use_threads(1):
            drawing = Simulation(
                decode_model(self._record), build_simulation_options(parsed), inputs
            )
            return dataframes.simulate_frame(drawing)


class GroupFits(Mapping[str, Fit]):
    """A mapping from group name to `Fit`. Groups that could not be fitted are in `errors`."""

    def __init__(self, records: Sequence[Record]) -> None:
        """Use `fit_groups` or `load_groups` to create one."""
        self._records = records
        self._fits = {r.get("group", ""): Fit(r) for r in records if "error" not in r}
        self.errors: dict[str, str] = {r["group"]: r["error"] for r in records if "error" in r}

    def __getitem__(self, group: str) -> Fit:
        return self._fits[group]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        return f"<GroupFits: {len(self)} fitted, {len(self.errors)} failed>"

    def _repr_html_(self) -> str:
        records = {group: fit._record for group, fit in self.items()}
        return display.format_groups_html(records, self.errors)

    def to_frame(self) -> pd.DataFrame:
        """Return every group's `Fit.to_frame`, with the column group in front."""
        self._check_not_empty()
        frames = {group: fit.to_frame() for group, fit in self.items()}
        return pd.concat(frames, names=["group"]).reset_index(0).reset_index(drop=True)

    def summary(self, digits: int = 5) -> str:
        """Return every group's `Fit.summary`, followed by the errors."""
        errors = [f"Error: {group}: {error}\n" for group, error in self.errors.items()]
        return "\n\n".join([*(fit.summary(digits) for fit in self.values()), *errors])

    def save(self, path: Path) -> None:
        """Write one line of JSON per group to `path`, for `load_groups` and `predict` to read."""
        _save_records(self._records, path)

    @expand_keywords
    def predict(self, rows: Any, **keywords: Unpack[PredictKeywords]) -> pd.DataFrame:
        """Score each of `rows` with the fit of its group, as `Fit.predict` does."""
        self._check_not_empty()
        return _predict_rows([fit._record for fit in self.values()], rows, keywords)

    @expand_keywords
    def check(self, rows: Any, **keywords: Unpack[CheckKeywords]) -> CheckResult:
        """Test each group of `rows` against its own fit, as `Fit.check` does."""
        self._check_not_empty()
        return _check_rows([fit._record for fit in self.values()], rows, keywords)

    def _check_not_empty(self) -> None:
        if not self._fits:
            raise EmcliError("No group could be fitted. See `errors` for the reasons.")


@expand_keywords
def fit(data: Any, **keywords: Unpack[FitKeywords]) -> Fit:
    """Fit a mixture to `data`: a path, a DataFrame or an array. Keywords are the flags' names.

    With `dist` or `init` it is `emcli mix`, and otherwise `emcli gmm`. Bad input raises EmcliError.
    """
    if keywords.get("by") is not None:
        raise UsageError("`by` gives a fit for each group. Use emcli.fit_groups(data, by=...).")
    (result,) = _fit_data(data, {**keywords}).values()
    return result


@expand_keywords
def fit_groups(data: Any, by: Name, **keywords: Unpack[FitKeywords]) -> GroupFits:
    """Fit each group of `data` separately, by the column `by`. Keywords are those of `fit`."""
    if by is None or not str(by):
        raise UsageError("`by` must name a column. For one fit of all rows, use emcli.fit.")
    return _fit_data(data, {**keywords, "by": by})


@overload
def fit_hmm(data: Any, by: None = None, **keywords: Unpack[FitKeywords]) -> Fit: ...
@overload
def fit_hmm(data: Any, by: Name, **keywords: Unpack[FitKeywords]) -> GroupFits: ...
@expand_keywords
def fit_hmm(data: Any, by: Name | None = None, **keywords: Unpack[FitKeywords]) -> Fit | GroupFits:
    """Fit a hidden Markov model to the rows of `data`, as `emcli hmm` does.

    Keywords are those of `fit`. With `by`, return a fit for each group, as `fit_groups` does.
    """
    fits = _fit_data(data, {**keywords, "by": by}, "hmm")
    return next(iter(fits.values())) if by is None else fits


def load(path: Path) -> Fit:
    """Read the fit that `Fit.save` or -o wrote to `path`."""
    fits = load_groups(path)
    if len(fits) > 1:
        raise EmcliError(
            f"{path} holds a fit for each of {len(fits)} groups. Use emcli.load_groups."
        )
    return next(iter(fits.values()))


def load_groups(path: Path) -> GroupFits:
    """Read the fits that `GroupFits.save`, or --by with -o, wrote to `path`."""
    name = _convert_path(path)
    records = read_records(name)
    for record in records:
        if "error" not in record:
            decode_model(record, name)  # reports a damaged file now rather than at first use
    fits = GroupFits(records)
    columns = next(iter(fits.values())).columns
    fits.errors = {group: translate_flags(error, columns) for group, error in fits.errors.items()}
    return fits


def _fit_data(data: Any, keywords: dict[str, Any], command: Command | None = None) -> GroupFits:
    if isinstance(keywords.get("init"), Fit):
        keywords["init"] = keywords["init"].to_dict()
    parsed = parse_keywords(keywords)
    if dataframes.is_unnamed(data) and not parsed.get("columns"):
        parsed["columns"] = ("*",)  # an array has no names by which a column could be excluded
    inputs = dataframes.convert_to_inputs(data)
    has_distributions = parsed.get("dist") or parsed.get("init")  # a saved fit includes its own
    with _translate_errors(inputs, parsed):
        options = build_fit_options(command or ("mix" if has_distributions else "gmm"), parsed)
        outcome = fit_inputs(inputs, options, lambda result, record: None)
    fits = GroupFits([to_json_types(record) for record in outcome.records])
    training = _TrainingData(inputs, {key: parsed[key] for key in _READING_KEYS if key in parsed})
    for group_fit in fits.values():
        group_fit._source, group_fit._training = outcome.source, training
    if fits.errors:
        user_text = _collect_user_text(inputs, parsed)
        fits.errors = {name: translate_flags(text, user_text) for name, text in fits.errors.items()}
    return fits


def _predict_rows(records: list[Record], rows: Any, keywords: Mapping[str, Any]) -> pd.DataFrame:
    parsed = parse_keywords(keywords, [PredictOptions, ReadOptions])
    models = [decode_model(record) for record in records]
    inputs = dataframes.convert_to_inputs(rows, models[0].schema.columns)
    options = _build_read_options(inputs, parsed)
    with _translate_errors(inputs, parsed, records[0]["columns"]), executor.use_threads(None):
        scorer = Scorer(models, build_options(PredictOptions, parsed), options)
        frame = dataframes.predict_frame(scorer, inputs)
    if notes := scorer.unknown_level_notes:
        frame.attrs["notes"] = notes
    return frame


def _check_rows(records: list[Record], rows: Any, keywords: Mapping[str, Any]) -> CheckResult:
    parsed = parse_keywords(keywords, [CheckOptions, ReadOptions])
    inputs = dataframes.convert_to_inputs(rows, records[0].get("pooled", records[0]["columns"]))
    options = _build_read_options(inputs, parsed)
    with _translate_errors(inputs, parsed, records[0]["columns"]), executor.use_threads(None):
        checker = Checker(records, build_options(CheckOptions, parsed), options)
        return checker.check_inputs(inputs, ignore_progress)


def _build_read_options(inputs: Sequence[Input], parsed: Mapping[str, Any]) -> ReadOptions:
    """Return the options for new rows. A DataFrame is not searched for totals and footers."""
    options = build_options(ReadOptions, parsed)
    return options if isinstance(inputs[0], str) else options._replace(keep_rows=True)


def _plot_record(record: Record, inputs: list[Input], parsed: Mapping[str, Any]) -> Figure:
    """Plot `record` over `inputs`, by running no EM iterations from its parameters."""
    figures = []

    def draw_figure(result: FitResult, evaluated: FitRecord) -> None:
        if evaluated.get("group") == record.get("group"):
            figures.append(create_styled_figure(PlotContext(result), cast(FitRecord, record)))

    reading = record.get("reading", {})
    keywords = {key: record.get(key) for key in ("by", "row_weights", "sampling_weights")}
    keywords |= {key: reading.get(key) for key in ("decimal", "na_values")}
    keywords |= {"init": record, "max_iter": 0, "trace": "none", "pool": "pooled" in record}
    if "interval" not in record:
        keywords["columns"] = record.get("pooled", record["columns"])
    if "tails" in record:
        keywords["columns"] = [*record["columns"], record["tails"]]
    elif "rounds" in record or record.get("trials") == 1:
        spellings = set(reading.get("heads", {}).values())
        keywords["heads"] = spellings.pop() if len(spellings) == 1 else None
    else:
        keywords["trials"] = record.get("trials")
    parsed = parse_keywords(keywords) | dict(parsed)
    with _translate_errors(inputs, parsed):
        outcome = fit_inputs(
            inputs,
            build_fit_options("hmm" if "transitions" in record else "mix", parsed),
            draw_figure,
        )
        if not figures:
            errors = GroupFits(outcome.records).errors
            raise EmcliError(
                errors.get(record["group"], f"No row has {record['by']} = '{record['group']}'.")
            )
    # IPython displays a bare Figure only after pyplot has activated a backend.
    figures[0]._repr_png_ = partial(_render_png, figures[0])  # type: ignore[attr-defined]
    return figures[0]


def _render_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


@contextmanager
def _translate_errors(
    inputs: Sequence[Input], parsed: Mapping[str, Any], columns: Sequence[str] = ()
) -> Iterator[None]:
    """Make any EmcliError name keywords instead of flags."""
    try:
        yield
    except EmcliError as error:
        error.args = (translate_flags(str(error), {*_collect_user_text(inputs, parsed), *columns}),)
        raise


def _collect_user_text(inputs: Sequence[Input], parsed: Mapping[str, Any]) -> set[str]:
    """Return the paths, column names and keyword values that a message may contain."""

    def find_strings(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | tuple):
            for item in value:
                yield from find_strings(item)

    texts = set(find_strings([*inputs, *(parsed[name] for name in parsed.keys() - {"trials"})]))
    first = inputs[0] if inputs else "-"
    # Stdin and pipes cannot be read twice.
    if not isinstance(first, str) or os.path.isfile(first) or os.path.isdir(first):
        options = build_options(ReadOptions, parsed)
        with suppress(EmcliError), open_source(first, options, False) as source:
            texts.update(source.layout.names)
    return texts


def _parse_digits(digits: int) -> int:
    try:
        return PARSERS["digits"](digits)
    except ValueError as error:
        raise UsageError(f"digits={digits!r}: {error}.") from None


def _convert_path(path: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Give the path of a file, not {type(path).__name__}.")
    return os.fspath(path)


def _save_records(records: Sequence[Record], path: Path) -> None:
    with open_output(_convert_path(path)) as file:
        file.write(to_json(records))
