"""`simulate`: builds the model that its options describe, and draws rows from a fitted model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import is_count
from emcli.distributions.parameters import Params
from emcli.em.simulate import draw_blocks, draw_unit_blocks, redraw_rows
from emcli.errors import Progress, UsageError
from emcli.io.column_names import ColumnNames
from emcli.io.layout import Layout
from emcli.io.options import ReadOptions
from emcli.rows import EXPOSURE, STEP, SUBJECT, TRIALS, Array, Rng, Rows, concatenate_rows
from emcli.spec.fitted import FittedModel
from emcli.spec.model import ModelSpec
from emcli.spec.options import PopulationOptions, SimulationOptions
from emcli.spec.schema import POOLED, ROUND, CensoringSpec, DataSchema
from emcli.spec.values import Grid
from emcli.text import format_list
lazy from emcli.data.encoder import EncodedPart
lazy from emcli.data.matching import add_missing_columns, collect_schema_columns, match_covariates
lazy from emcli.data.units import number_steps, sort_rows
lazy from emcli.io.sources import Input
lazy from emcli.io.table import ReadState, RequiredColumns, stream_table
lazy from emcli.results.codec import read_model

HEIGHTS = PopulationOptions(weights=[0.6, 0.4], means=[[170.0, 160.0]], sds=[[0.5, 0.1]])


def build_population(options: PopulationOptions, has_trials: bool) -> FittedModel:
    given = [name for name, value in options._asdict().items() if value]
    sources = [name for name in given if name in ("weights", "means", "sds")][:1]
    sources += [name for name in given if name in ("coins", "model")]
    if len(sources) > 1:
        raise UsageError(f"--{' and --'.join(sources)} are different models. Give one.")
    if options.model:
        return read_model(options.model)
    if not options.coins:
        return _make_normal_mixture(options)
    weights, p = options.coins
    spec = ModelSpec.from_families({"heads": "binomial"} if has_trials else {"toss": "bernoulli"})
    return _make_fitted_model(spec, weights, {"p": np.array(p)[None, :, None]})


def _make_normal_mixture(options: PopulationOptions) -> FittedModel:
    defaults = PopulationOptions() if options.means else HEIGHTS
    weights, sd_grid = options.weights or defaults.weights, options.sds or defaults.sds
    is_one_component = bool(weights and len(weights) == 1)
    means = _reshape_grid(options.means or HEIGHTS.means or [], is_one_component)
    k, d = means.shape
    sds = _reshape_grid(sd_grid, is_one_component) if sd_grid else np.ones((k, d))
    weights = weights or [1 / k] * k
    if sds.shape != (k, d) or len(weights) != k:
        raise UsageError(
            f"There are {k} means, so --weights needs {k} values, and --sds the layout of --means."
        )
    stem = "x" if options.means else "height"
    columns = [f"x{j + 1}" for j in range(d)] if d > 1 else [stem]
    spec = ModelSpec.from_families(dict.fromkeys(columns, "normal"), covariance="diag")
    return _make_fitted_model(spec, weights, {"mean": means[None], "covariance": sds[None] ** 2})


def _reshape_grid(grid: Grid, is_one_component: bool) -> Array:
    """Return (k, d). With no slash, the values are those of one column, unless --weights is 1."""
    return np.array(grid) if len(grid) > 1 or is_one_component else np.array(grid).T


def _make_fitted_model(spec: ModelSpec, weights: list[float], params: Params) -> FittedModel:
    order = list(range(len(weights)))
    params = {"weight": np.array([weights]), **params}
    return FittedModel(spec, params, order, labels=[str(index + 1) for index in order])


MAX_EXACT_ROWS = 10**9 - 1


class SimulatedColumn(NamedTuple):
    values: Array  # numbers, strings of trials as bytes, or indices into `levels`
    levels: Sequence[str] = ()


class Simulation:
    def __init__(
        self, saved: FittedModel, options: SimulationOptions, inputs: Sequence[Input] = ()
    ) -> None:
        """`inputs` have the covariates, for a fit that needs them."""
        _check_inputs(saved, options, bool(inputs))
        self.inputs = inputs
        self._unit_cells: dict[str, list[str]] = {SUBJECT: [], STEP: []}  # of the input's rows
        if options.exact and options.n > MAX_EXACT_ROWS:
            raise UsageError(f"--exact draws at most {MAX_EXACT_ROWS:,} rows.")
        if options.trials:
            saved = _set_trials(saved, options.trials)
        self.saved = saved
        self.options = options
        self.names = _list_column_names(saved, options.labels)

    def iter_blocks(self, progress: Progress) -> Iterator[list[SimulatedColumn]]:
        """Yield a block of rows at a time, with a column for each of `names`."""
        schema = self.saved.schema
        max_trials = int(self.saved.spec.trials)
        rng = np.random.default_rng(self.options.seed)
        for rows, component in self._draw_blocks(rng, progress):
            if schema.combination == ROUND:
                columns = _shuffle_trials(rows.x[0], max_trials, len(schema.columns), rng)
            else:
                columns = _decode_values(schema, rows)
            if isinstance(schema.trials, str):
                trials = rows.arrays.get(TRIALS, np.full(rows.size, max_trials))
                columns.append(SimulatedColumn(trials.astype(np.int64)))
            if schema.failures_column:
                columns.append(SimulatedColumn(max_trials - columns[0].values))
            if schema.exposure:
                columns.append(SimulatedColumn(rows.arrays[EXPOSURE]))
            if self.options.labels:
                columns.append(SimulatedColumn(component, self.saved.labels))
            yield [*self._decode_units(rows), *_decode_covariates(schema, rows), *columns]

    def _decode_units(self, rows: Rows) -> list[SimulatedColumn]:
        """Return the subject and the position of each row: the input's, or else numbers from 1."""
        schema, columns = self.saved.schema, []
        for name, key in ((schema.subject, SUBJECT), (schema.order_by, STEP)):
            if name in {column for column, _ in schema.covariates}:
                continue
            if name and self.inputs:
                columns.append(SimulatedColumn(np.arange(rows.size), self._unit_cells[key]))
            elif name:
                columns.append(SimulatedColumn(rows.arrays[key] + 1))
        return columns

    def _draw_blocks(self, rng: Rng, progress: Progress) -> Iterator[tuple[Rows, Array]]:
        """Yield blocks of drawn rows, and their components."""
        saved, options = self.saved, self.options
        model, params = saved.model, saved.params
        defaults = {EXPOSURE: saved.spec.exposure} if saved.schema.exposure else {}

        def add_defaults(rows: Rows) -> Rows:
            constants = {name: np.full(rows.size, value) for name, value in defaults.items()}
            return rows._replace(arrays={**constants, **rows.arrays})

        if not self.inputs and saved.schema.has_units:
            size = max(round(saved.rows_per_subject or options.n), 1)
            yield from draw_unit_blocks(model, params, options.n, size, defaults, rng, progress)
        elif not self.inputs:
            drawn = draw_blocks(model, params, options.n, options.exact, defaults, rng, progress)
            yield from ((add_defaults(Rows(x)), component) for x, component in drawn)
        else:
            blocks = read_covariate_rows(saved.schema, self.inputs, progress, self._unit_cells)
            likes = (add_defaults(b.drop_array(TRIALS) if options.trials else b) for b in blocks)
            if not saved.schema.has_units:
                yield from (redraw_rows(model, params, like, rng) for like in likes)
            elif pieces := [*likes]:
                yield _draw_units(saved, concatenate_rows(pieces), rng)


def _draw_units(saved: FittedModel, like: Rows, rng: Rng) -> tuple[Rows, Array]:
    """Draw for all the rows of `like` at once, since a subject's may lie anywhere among them."""
    like = sort_rows(like._replace(row_ids=np.arange(like.size)))
    assert like.row_ids is not None
    arranged, order = number_steps(like) if saved.schema.is_markov else like, like.row_ids.argsort()
    rows, components = redraw_rows(saved.model, saved.params, arranged, rng)
    return rows.take(order), components[order]


def _check_inputs(saved: FittedModel, options: SimulationOptions, has_inputs: bool) -> None:
    covariates = [column for column, _ in saved.schema.covariates]
    if covariates and not has_inputs:
        raise UsageError(
            f"The fit depends on {format_list(covariates)}. Give a table of them, and a row is "
            "drawn for each of its rows."
        )
    if options.exact and saved.schema.has_units:
        raise UsageError("--exact does not apply: the rows' components depend on each other.")
    if has_inputs and not (covariates or saved.schema.has_units):
        raise UsageError("The model has no covariates, so it reads no table. Give a size with -n.")
    if has_inputs and (options.exact or options.n != SimulationOptions().n):
        flag = "--exact" if options.exact else "-n"
        raise UsageError(f"{flag} does not apply: one row is drawn for each row of covariates.")


def _set_trials(saved: FittedModel, trials: int) -> FittedModel:
    if not any(column.counts_successes for column in saved.spec.column_specs):
        raise UsageError("--trials needs --coins, or a saved binomial fit.")
    return replace(saved, spec=replace(saved.spec, trials=trials))


def _list_column_names(saved: FittedModel, has_labels: bool) -> list[str]:
    schema = saved.schema
    names = [name for name in (schema.subject, schema.order_by) if name]
    covariates = [column for column, _ in schema.covariates]
    names = [*(name for name in names if name not in covariates), *covariates]
    names += saved.spec.columns if schema.combination == POOLED else schema.columns
    others = schema.trials, schema.failures_column, schema.exposure
    names += [name for name in others if isinstance(name, str)]
    if has_labels:
        names.append("true_component")
    return names


def _decode_values(schema: DataSchema, rows: Rows) -> list[SimulatedColumn]:
    columns = []
    for column_spec, x in zip(schema.dimensions, rows.x, strict=True):
        is_integer = column_spec.support.is_discrete and np.isfinite(x).all()  # a cured row is inf
        columns.append(SimulatedColumn(x.astype(np.int64) if is_integer else x, column_spec.levels))
    return columns


def _decode_covariates(schema: DataSchema, rows: Rows) -> list[SimulatedColumn]:
    """Recover the covariate columns from their terms."""
    columns = {}
    for name, covariates in schema.covariates_by_array.items():
        terms = iter(rows.arrays[name])
        for column, levels in covariates:
            if levels:
                values = np.sum([code * next(terms) for code in range(1, len(levels))], 0)
            else:
                values = next(terms)
            are_integers = is_count(np.abs(values)).all()
            columns[column] = SimulatedColumn(
                values.astype(np.int64) if are_integers else values, levels
            )
    return list(columns.values())


def _shuffle_trials(
    successes: Array, trials: int, n_columns: int, rng: Rng
) -> list[SimulatedColumn]:
    """Return each round's trials in random order, split among `n_columns`."""
    is_success = rng.permuted(np.arange(trials) < successes[:, None], axis=1)
    letters = np.where(is_success, ord("H"), ord("T")).astype(np.uint8)
    padded = np.pad(letters, [(0, 0), (0, max(n_columns - trials, 0))])  # zeros are no letters
    pieces = map(np.ascontiguousarray, np.array_split(padded, n_columns, axis=1))
    return [SimulatedColumn(piece.view(f"S{piece.shape[1]}")[:, 0]) for piece in pieces]


def read_covariate_rows(
    saved: DataSchema, inputs: Sequence[Input], progress: Progress, unit_cells: dict[str, list[str]]
) -> Iterator[Rows]:
    """Read the rows to draw for: their covariates, trials and exposure, with 0 for their values.

    The text of their subjects and positions is appended to `unit_cells`.
    """
    are_files = isinstance(inputs[0], str)
    options = ReadOptions(na_values=saved.na_values, keep_rows=not are_files)
    evidence, schema = ReadState(options, saved.decimal), saved

    def get_required_columns(source: str, layout: Layout) -> RequiredColumns:
        nonlocal schema
        names = ColumnNames(layout.names, source)

        def find_optional(name: float | str | None) -> str | None:
            return names.find(name) if isinstance(name, str) and name in names else None

        schema = match_covariates(saved, names)._replace(
            trials=find_optional(saved.trials),
            exposure=find_optional(saved.exposure),
            failures_column=None,
            censoring=CensoringSpec(),
        )
        return collect_schema_columns([schema], saved.columns)

    for part in stream_table(inputs, evidence, get_required_columns, progress):
        written = part.take(np.flatnonzero(~part.is_blank))
        if written.size:
            written = add_missing_columns(written, saved.columns)
            encoded = EncodedPart(schema, written, is_to_be_drawn=True)
            evidence.locator.raise_first_error(encoded.errors)
            if schema.subject:
                unit_cells[SUBJECT] += map(
                    written.labels[schema.subject].get_text, range(written.size)
                )
            if schema.order_by:
                unit_cells[STEP] += map(
                    written.numbers[schema.order_by].get_text, range(written.size)
                )
            rows = encoded.rows if schema.trials else encoded.rows.drop_array(TRIALS)
            yield Rows(np.zeros((len(saved.dimensions), rows.size)), arrays=rows.arrays)
