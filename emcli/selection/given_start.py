"""A start that the user gives, from a saved fit or from numbers, and what --fix holds of it."""

import numpy as np

from emcli.distributions import AUTO, MIXED, REGISTRY
from emcli.distributions.base import RANDOM_KEYS
from emcli.distributions.capabilities import HasCovarianceStructure, find_blocks
from emcli.distributions.parameters import Params
from emcli.em import dataset
from emcli.em.dataset import Dataset
from emcli.em.fixed import ALIASES, PLURALS, WEIGHT, FixedParameter, find_dependencies
from emcli.em.model import Mixture
from emcli.errors import EmcliError, UsageError
from emcli.rows import Array
from emcli.selection.plan import Start
from emcli.selection.search import policy
from emcli.selection.search.sampling import Sample
from emcli.spec import values
from emcli.spec.fitted import FittedModel
from emcli.spec.model import ModelSpec, add_unscaled_designs, build_model
from emcli.spec.options import ColumnOptions, FitOptions, StartOptions
from emcli.spec.schema import DIMENSIONS, TRIAL, CensoringSpec, get_terms
from emcli.spec.values import Distributions
from emcli.text import format_count, format_list
lazy from emcli.distributions.normal.structures import Structure
lazy from emcli.selection.search.initialization import Initializer

COINS = "binomial"  # single trials and counts of successes have the same parameters


def merge_saved_options(options: FitOptions, saved: ModelSpec) -> FitOptions:
    """Return `options`, with the model and the censoring of `saved` where they give none."""
    model, columns, schema = options.model, options.columns, saved.schema
    # Checked before reading, where the saved fit's columns would be reported as missing.
    if (family := model.dist.default or AUTO) in REGISTRY and not model.dist.by_column:
        _check_families_match(saved, ModelSpec.from_families({"x": family}))
    if model.dist == Distributions(AUTO) and len(saved.blocks) == 1:
        model = model._replace(dist=Distributions(saved.blocks[0].family))
    elif model.dist == Distributions(AUTO):
        model = model._replace(dist=Distributions(AUTO, tuple(saved.families.items())))
        columns = columns._replace(columns=columns.columns or saved.columns)
    if saved.has_covariates:
        columns = columns._replace(columns=columns.columns or schema.columns)
    is_one_column = len(saved.columns) == 1  # which may have another name now
    masses = tuple((None if is_one_column else name, value) for name, value in saved.masses)
    columns = columns._replace(
        log=columns.log or tuple(c.name for c in schema.column_specs if c.is_logged),
        exposure=columns.exposure or schema.exposure,
        on=columns.on or tuple(name for name, _ in schema.location_covariates),
        weights_on=columns.weights_on or tuple(name for name, _ in schema.weight_covariates),
        subject=columns.subject or schema.subject,
        order_by=columns.order_by or (schema.order_by if options.command == "hmm" else None),
        random_effects=columns.random_effects or schema.random_effects,
    )
    columns = _merge_censoring(columns, schema.censoring)
    return options._replace(model=model._replace(masses=masses), columns=columns)


def _merge_censoring(columns: ColumnOptions, saved: CensoringSpec) -> ColumnOptions:
    columns = columns._replace(truncated=columns.truncated or saved.limits)
    if columns.interval or columns.indicator_arguments or columns.bin_width:
        return columns
    indicators = {kind: (column, value) for kind, column, value in saved.indicators}
    return columns._replace(
        interval=saved.interval,
        event=indicators.get("event"),
        censored=indicators.get("censored"),
        left_censored=indicators.get("left_censored"),
        bin_width=saved.bin_width,
    )


def get_default_columns(saved: ModelSpec) -> tuple[str, ...]:
    """Return the columns of `saved`, which are fitted again if -c names none.

    A pooled sample or a sequence of trials has none, since any columns may make it up.
    """
    schema = saved.schema
    is_one_trial = [column.kind for column in schema.column_specs] == [TRIAL]
    if schema.combination != DIMENSIONS or schema.failures_column or is_one_trial:
        return ()
    bounds = schema.censoring.interval or ()  # which --interval names
    return tuple(name for name in schema.columns if name not in bounds)


def resolve_fixed(
    options: FitOptions, spec: ModelSpec, start: Start | None, saved: FittedModel | None
) -> tuple[FixedParameter, ...]:
    """Parse each NAME or NAME:COMPONENT of --fix, and check it against the model and the start."""
    if not options.model.fix:
        return ()
    spec = add_unscaled_designs(spec)
    keys = find_dependencies(build_model(spec).distribution)
    names = [
        *([] if spec.schema.is_markov else [WEIGHT]),
        *dict.fromkeys(key.rpartition("/")[2] for key in keys if key not in RANDOM_KEYS),
    ]
    parameters = []
    for word in dict.fromkeys(options.model.fix):
        name, has_component, number = word.partition(":")
        if name not in names and ALIASES.get(name) not in names:
            choices = ", ".join(PLURALS.get(name, name) for name in names)
            raise UsageError(f"--fix {word}: this model can fix only {choices}.")
        parameter = FixedParameter(word, ALIASES.get(name, name))
        _check_initial_value(parameter, options)
        if has_component:
            if not start:
                raise UsageError(
                    f"--fix {word} needs a start to number the components. Use --init."
                )
            if not (number.isdecimal() and 1 <= int(number) <= start.k):
                raise UsageError(f"--fix {word}: the component must be from 1 to {start.k}.")
            index = saved.order[int(number) - 1] if saved else int(number) - 1
            if (
                saved
                and index >= saved.model.count_components(saved.params)
                and parameter.name != WEIGHT
            ):
                raise UsageError(f"--fix {word}: component {number} is a point mass.")
            parameter = parameter._replace(component=index)
            _check_covariance_is_separate(parameter, spec, options)
        parameters.append(parameter)
    return tuple(parameters)


def _check_initial_value(parameter: FixedParameter, options: FitOptions) -> None:
    start, name = options.start, parameter.name
    has_value = {
        WEIGHT: True,  # they are equal otherwise
        "mean": start.init_means,
        "sd": start.init_means or start.init_sds or start.init_variances,
    }
    if not (start.init or has_value.get(name)):
        has_flag = name in has_value and options.command == "gmm"
        flag = f"--init-{PLURALS[name]}" if has_flag else "--init"
        raise UsageError(f"--fix {parameter.word} needs initial values. Give them with {flag}.")


def _check_covariance_is_separate(
    parameter: FixedParameter, spec: ModelSpec, options: FitOptions
) -> None:
    """Refuse to fix one component's covariance if the structure ties it to the others'."""
    for name in options.model.covariance or [spec.covariance]:
        for block in spec.blocks:
            is_covariance = (block.family, parameter.name) in (("normal", "sd"), ("t", "scale"))
            if is_covariance and "E" in Structure.from_name(name, len(block.columns)).code:
                raise UsageError(
                    f"--fix {parameter.word} is not supported with --covariance {name}: the "
                    "components share covariance parameters. Fix them in all components, or use "
                    "--covariance full, diag or spherical."
                )


def resolve_start(start: StartOptions, spec: ModelSpec, saved: FittedModel | None) -> Start | None:
    if saved:
        _check_columns_match(saved.spec, spec)
        _check_covariates_match(saved.spec, spec)
        return Start(saved.k, saved.model.to_public_params(saved.params))
    if isinstance(start.init, str | list):
        return _parse_coins(start.init, spec)
    return _convert_normal_start(start, spec) if start.is_given else None


def _list_families(spec: ModelSpec) -> list[str]:
    return [COINS if family == "bernoulli" else family for family in spec.families.values()]


def _check_families_match(old: ModelSpec, new: ModelSpec) -> None:
    if set(_list_families(old)) != set(_list_families(new)):
        old_name, new_name = (
            s.blocks[0].family if len(s.blocks) == 1 else MIXED for s in (old, new)
        )
        raise UsageError(
            f"--init is a {old_name} fit, but this one is {new_name}. "
            "To fit the saved distributions, use 'emcli mix' without --dist."
        )


def _check_columns_match(old: ModelSpec, new: ModelSpec) -> None:
    _check_families_match(old, new)
    are_reordered = old.columns != new.columns and set(old.columns) & set(new.columns)
    have_same_levels = list(old.levels.values()) == list(new.levels.values())
    if _list_families(old) != _list_families(new) or are_reordered or not have_same_levels:
        raise UsageError(
            f"--init is a fit of {format_list(old.columns)}, but this one is of "
            f"{format_list(new.columns)}. They need the same columns, in order, and the same "
            "levels."
        )
    if len(old.logged) != len(new.logged):
        raise UsageError("--init is a fit with other columns in --log. Leave --log out.")


def _check_covariates_match(old: ModelSpec, new: ModelSpec) -> None:
    if old.schema.random_effects != new.schema.random_effects:
        raise UsageError("--init is a fit with other --random-effects. Leave one of the two out.")
    # Constant weights can start weights that vary, but a mean cannot start a regression.
    pairs = {
        "--on": (old.schema.location_covariates, new.schema.location_covariates),
        "--weights-on": (
            old.schema.weight_covariates or new.schema.weight_covariates,
            new.schema.weight_covariates,
        ),
    }
    for flag, covariates in pairs.items():
        old_terms, new_terms = map(get_terms, covariates)
        if old_terms != new_terms:
            raise UsageError(
                f"--init is a fit with {format_list(old_terms) or 'nothing'} in {flag}, but this "
                f"one has {format_list(new_terms)}. They need the same covariates and levels."
            )


def _parse_coins(text: str | list[float], spec: ModelSpec) -> Start:
    if _list_families(spec) != [COINS] or spec.masses:
        raise UsageError(f"--init {text}: here it takes a saved fit, and there is no such file.")
    try:
        weights, probabilities = values.parse_coins(text)
    except ValueError as error:
        raise UsageError(f"--init {text}: {error}.") from None
    if not all(0 < p < 1 for p in probabilities):
        raise UsageError(
            f"--init {text}: EM never leaves a probability of 0 or 1. Start between them."
        )
    params = {"weight": np.array([weights]), "p": np.array(probabilities)[None, :, None]}
    return Start(len(weights), params)


def _convert_normal_start(start: StartOptions, spec: ModelSpec) -> Start:
    if set(spec.families.values()) != {"normal"} or spec.masses or spec.schema.random_effects:
        raise UsageError(
            "--init-means and its like are for a normal mixture without --masses or "
            "--random-effects."
        )
    params: Params = {}
    if start.init_weights:
        params["weight"] = np.array([start.init_weights])
    if start.init_means:
        params["mean"] = _reshape_grid("--init-means", start.init_means, spec.columns)
    for name, grid, power in (("sds", start.init_sds, 2), ("variances", start.init_variances, 1)):
        if grid:
            variances = _reshape_grid(f"--init-{name}", grid, spec.columns) ** power
            params["covariance"] = variances[..., None] * np.eye(len(spec.columns))
    sizes = {key: value.shape[1] for key, value in params.items()}
    if len(set(sizes.values())) > 1:
        nouns = {"weight": "weight", "mean": "mean", "covariance": "variance"}
        given = " and ".join(format_count(size, nouns[key]) for key, size in sizes.items())
        raise UsageError(f"The start has {given}. Give one of each for every component.")
    return Start(max(sizes.values()), params)


def _reshape_grid(flag: str, grid: values.Grid, columns: tuple[str, ...]) -> Array:
    """Return the values of `flag` as (1, k, d)."""
    d = len(columns)
    if len(grid[0]) != d and (d > 1 or len(grid) > 1):
        raise UsageError(
            f"{flag}: the fit is of {format_list(columns)}, so each component needs "
            f"{format_count(d, 'value')}, with / between components. Or choose columns with -c."
        )
    return np.array(grid).reshape(1, -1, d)


def complete_start(start: Start, model: Mixture, sample: Sample, data: Dataset) -> Params:
    """Return the parameters of `start`, with equal weights and other defaults where omitted."""
    k, public = start.k - len(model.extras.masses), dict(start.public_params)
    weight = public.pop("weight", np.full((1, start.k), 1 / start.k))
    while weight.shape[1] < start.k + len(model.extras.labels):
        weight = np.c_[weight * (1 - policy.INIT_NOISE_WEIGHT), policy.INIT_NOISE_WEIGHT]
    weight = weight[:, : k + model.extras.size]
    try:
        params = model.distribution.from_public_params(public)
    except KeyError:
        params = model.distribution.from_public_params(
            _make_default_params(model, k, sample, data) | public
        )
    weight_params = model.weights.from_public_params(public | {"weight": weight / weight.sum()})
    return _apply_structure(model, weight_params | params)


def _make_default_params(model: Mixture, k: int, sample: Sample, data: Dataset) -> Params:
    """Return means at equal quantiles of the rows, and the columns' own variances."""
    distribution = model.distribution
    means = distribution.to_public_params(Initializer(model, sample).make_quantile_start(k))
    mean, covariance = dataset.compute_moments(distribution.compute_coordinates, data)
    overall = distribution.initialize_params(
        np.tile(mean, (1, k, 1)), np.tile(np.diag(covariance), (1, k, 1))
    )
    return distribution.to_public_params(overall) | {
        key: means[key] for key in means.keys() & {"mean"}
    }


def _apply_structure(model: Mixture, params: Params) -> Params:
    for block, structured in find_blocks(HasCovarianceStructure, model.distribution):
        given = block.extract_params(params)
        constrained = structured.apply_structure(
            given, params["weight"][:, : model.count_components(params)]
        )
        if all(np.allclose(constrained[key], given[key], rtol=1e-9, atol=0) for key in given):
            continue
        if block.prefix + "covariance" in model.fixed.internal_keys:
            raise EmcliError(
                f"The fixed sds do not obey --covariance {block.distribution.spec.covariance}. "
                "Give sds that do, or leave --covariance out."
            )
        params = params | block.add_prefix(constrained)
    return params
