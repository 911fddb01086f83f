"""The one table of unsupported combinations. It produces the errors, and docs/unsupported.md."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from emcli.distributions import ALL, AUTO, SHRINKAGE, get_family, takes_trials
from emcli.errors import UsageError
from emcli.spec.options import FitOptions
from emcli.text import format_list
lazy from emcli.distributions.base import BINARY, SUCCESSES
lazy from emcli.distributions.capabilities import (
    HasCovarianceStructure,
    HasLocation,
    HasPrior,
    HasUnivariateCdf,
)
lazy from emcli.rows import EXPOSURE
lazy from emcli.spec.model import BlockSpec, ModelSpec
lazy from emcli.spec.schema import ROUND, SINGLE_TRIALS

# A feature is a flag, or one of the conditions below. Its value names the columns or families
# that it applies to, if any.
type Features = dict[str, Collection[str]]

NO_TRIALS = "families that do not count successes"
NO_BINARY = "families other than bernoulli and binomial"
NO_JOINT = "families other than normal and t"
NO_DENSITY = "discrete families alone"
NO_PRIOR = "gamma, weibull, gumbel, beta, negbin and betabinomial alone"
NO_EXPOSURE = "families other than poisson and negbin"
NO_LOCATION = "a family that has no location parameter"
NO_ORDER = "a categorical column"
CATEGORICAL = "a categorical response"
SEVERAL_COLUMNS = "several columns"
CENSORED = "censored, binned or truncated values"
JOINT_CENSORED = "a censored, binned or truncated column"
CORRELATIONS = "a joint normal or t distribution"
SEVERAL_JOINT = "both normal and t columns"
CHECK = "the command check"
SHRUNK = f"--covariance {SHRINKAGE}"
COVARIATES = "covariates"
NOT_ELLIPTICAL = "columns that are not all normal or all t"
CURE = "a cure fraction"
ROUNDS = "rounds of trials"
HMM, NOT_HMM = "a hidden Markov model", "a model other than hmm"
NO_SUBJECT = "no --subject"
NOT_ONE_NORMAL = "anything but one normal column, with no point masses"
TRIAL_STRINGS = "a string of single trials in one cell"
NO_COVARIATE_VALUES = "--on and no --at"
NOTHING_TO_EVALUATE = "no --quantiles, or no covariates"

_INDICATORS = "--event", "--censored", "--left-censored"
_NUMERIC_STARTS = "--init-weights", "--init-means", "--init-sds", "--init-variances"


class Unsupported(NamedTuple):
    """None of `features` is supported with any of `others`."""

    features: tuple[str, ...]
    others: tuple[str, ...]
    reason: str


def _make_row(
    features: str | tuple[str, ...], others: str | tuple[str, ...], reason: str
) -> Unsupported:
    first, second = ((side,) if isinstance(side, str) else side for side in (features, others))
    return Unsupported(first, second, reason)


CONTRADICTIONS = (
    _make_row("--explain", "--accelerate", "the working is that of plain EM steps"),
    _make_row("--explain", "--trace none", "the working is a part of the trace"),
    _make_row("--json", "--plot", "stdout holds one or the other. Use --figure"),
    _make_row("--by", ("--figure", "--report"), "it shows one fit. Fit that group's rows alone"),
    _make_row("--by", "--cluster", "a cluster distributes the rows of one fit"),
    _make_row("--cluster", "--memory", "the workers' own limits apply"),
    _make_row(
        "--heads", "--trials", "one is for single trials, and the other for counts of successes"
    ),
    _make_row("--event", "--censored", "each determines which rows are right-censored"),
    _make_row("--interval", _INDICATORS, "a missing bound already marks censoring"),
    _make_row(
        "--bin-width", ("--interval", *_INDICATORS), "give each row's bounds with --interval"
    ),
    _make_row(
        ("--interval", *_INDICATORS, "--on"), "--pool", "pooling leaves no column to apply it to"
    ),
    _make_row("--row-weights", "--sampling-weights", "a row has one weight"),
    _make_row("--names", "--known", "the known classes name the components"),
    _make_row(
        ("--profile", "--outcome"), "--pool", "a pooled row is in several components at once"
    ),
    _make_row("--init-sds", "--init-variances", "each sets the variances"),
    _make_row(("--init", *_NUMERIC_STARTS), "--starts", "a given start is the only one"),
    _make_row(_NUMERIC_STARTS, "--init", "they are two starts"),
    _make_row(
        _NUMERIC_STARTS,
        "--on",
        "they start a mixture of constant means, and a regression has coefficients. Start from a "
        "fit, with --init",
    ),
    _make_row("--fix weights", "--weights-on", "the weights are a function of the covariates"),
)
MODELS = (
    _make_row("--trials", NO_TRIALS, "it is for --dist binomial or betabinomial"),
    _make_row("--heads", NO_BINARY, "it spells the outcome of a single trial"),
    _make_row(
        ("--covariance", "--log"), NO_JOINT, "their columns are independent, on fixed scales"
    ),
    _make_row("--noise", NO_DENSITY, "a uniform density cannot be mixed with probabilities"),
    _make_row("--prior", NO_PRIOR, "they have no conjugate prior with a closed-form mode"),
    _make_row(SHRUNK, "--prior", "they are two priors on the covariances"),
    _make_row(SHRUNK, SEVERAL_JOINT, "they would have no common target. Give them one --dist"),
    _make_row("--exposure", NO_EXPOSURE, "it multiplies the mean of a count"),
    _make_row(
        "--on", CATEGORICAL, "its levels have no order, and so no location. Choose others with -c"
    ),
    _make_row("--on", NO_LOCATION, "both parameters of a beta are shapes. Set another --dist"),
    _make_row("--cure", SEVERAL_COLUMNS, "it is a point mass at infinity in one column. Use -c"),
    _make_row(
        ("--prior", "--noise", "--covariance", "--log", "--init", "--fix"),
        "--dist all",
        "it applies to some families only, so they could not be ranked. Name one in --dist",
    ),
    _make_row(
        JOINT_CENSORED,
        CORRELATIONS,
        "its probability would be a multivariate integral. Use --dist normal with --covariance "
        "diag, or fit it alone with -c",
    ),
)
INFERENCE = (
    _make_row("--lrt", "--fix", "the added component would have no start to be held at"),
    _make_row("--lrt", ("--prior", SHRUNK), "the test compares maximum likelihoods"),
    _make_row("--lrt", "--known", "the model does not say which simulated rows would have a class"),
    _make_row(
        "--lrt", CENSORED, "the model does not say how simulated rows are censored. Use -k auto"
    ),
    _make_row(
        "--explain",
        ("--on", "--weights-on", CENSORED),
        "the M-step is not a ratio of sums over the rows. Try --plain --trace all",
    ),
    _make_row(
        "--quantiles", SEVERAL_COLUMNS, "quantiles are univariate. Choose one column with -c"
    ),
    _make_row("--quantiles", NO_ORDER, "its levels have no order. Choose another column or --dist"),
    _make_row(
        "--quantiles",
        NO_COVARIATE_VALUES,
        "each row has its own quantiles. Give the covariates' values, as in --at temp=130",
    ),
    _make_row("--at", NOTHING_TO_EVALUATE, "it gives the covariates' values for the quantiles"),
    _make_row("--clusters", COVARIATES, "each row has its own density, and so its own modes"),
    _make_row(
        "--clusters",
        NOT_ELLIPTICAL,
        "modes are found by mean shift, which needs elliptical components. Use the column "
        "component, or fit with gmm",
    ),
    _make_row("--impute", CURE, "the mean of a censored time is infinite. Use the p_ columns"),
    _make_row("--impute", ROUNDS, "a round has no missing value to fill"),
)
_UNITS = "--subject", HMM
DEPENDENT_ROWS = (
    _make_row(
        ("--row-weights", "--sampling-weights"),
        _UNITS,
        "the likelihood is not a product of rows that could each have a weight. Give each "
        "observation its own row",
    ),
    _make_row(
        ("--pool", TRIAL_STRINGS), _UNITS, "a row must be one observation. Give each its own row"
    ),
    _make_row("--noise", _UNITS, "one outlier would make noise of its neighbors too. Use --dist t"),
    _make_row(
        ("--cure", "--truncated"), _UNITS, "it describes rows that are selected one at a time"
    ),
    _make_row(SHRUNK, _UNITS, "its evidence assumes independent rows. Use --covariance all"),
    _make_row("--outcome", _UNITS, "its errors assume independent rows. Use --profile, or predict"),
    _make_row("--stop q", _UNITS, "Q is computed only for independent rows. Use --stop loglik"),
    _make_row(
        ("--clusters", CHECK),
        _UNITS,
        "it takes the rows one at a time. Use predict's component and log_density",
    ),
    _make_row(("--weights-on", "--fix weights"), HMM, "its transitions take the place of weights"),
    _make_row("--order-by", NOT_HMM, "only there does the order of the rows matter"),
    _make_row("--random-effects", NO_SUBJECT, "each subject has its own effects"),
    _make_row(
        "--random-effects",
        (HMM, NOT_ONE_NORMAL, CENSORED, "--log", "--dist all"),
        "only in a linear normal model can they be integrated out exactly",
    ),
    _make_row(
        ("--prior", "--quantiles", "--outliers", "--explain"),
        "--random-effects",
        "it does not allow for the variance between subjects",
    ),
)
TABLE = {
    "Conflicting flags": CONTRADICTIONS,
    "Models": MODELS,
    "Inference": INFERENCE,
    "Rows that are not independent": DEPENDENT_ROWS,
}


def list_refused_flags(feature: str) -> set[str]:
    """Return everything that is not supported with `feature`."""
    rows = (row for section in TABLE.values() for row in section)
    return {name for first, second, _ in rows if feature in second for name in first}


def check_features(features: Features) -> None:
    """Raise `UsageError` for the first row of the table that `features` match."""

    def describe(feature: str) -> str:
        names = features[feature]
        return f"{feature} ({format_list(list(names))})" if names else feature

    for section in TABLE.values():
        for first, second, reason in section:
            feature = next((name for name in first if name in features), None)
            other = next((name for name in second if name in features), None)
            if feature and other:
                message = f"{describe(feature)} is not supported with {describe(other)}: {reason}."
                raise UsageError(message[0].upper() + message[1:])


def check_flags(flags: Mapping[str, Any]) -> None:
    """Check what needs no data. `flags` are the options' values by name."""
    check_features(_describe_flags(flags))


def check_options(options: FitOptions) -> None:
    """Check the options against the families that --dist names, before any data are read."""
    dist, features = options.model.dist, _describe_flags(options.get_values_by_name())
    features[HMM if options.command == "hmm" else NOT_HMM] = ()
    names = {dist.default, *(name for _, name in dist.by_column)}
    families = sorted(name for name in names if name and name not in (AUTO, ALL))
    if not names & {None, ALL}:  # AUTO never selects a family of trials
        supports = {get_family(name).support for name in families}
        features |= _select_conditions({NO_TRIALS: SUCCESSES not in supports}, families)
        features |= _select_conditions({NO_BINARY: not supports & {SUCCESSES, BINARY}}, families)
    if not names & {None, ALL, AUTO}:
        features |= _describe_families(families)
    check_features(features)
    if dist.by_column and any(map(takes_trials, families)) and not options.columns.trials:
        raise UsageError("A binomial column counts successes, so it needs --trials.")


def check_spec(spec: ModelSpec, options: FitOptions, structures: Collection[str]) -> None:
    """Check the options against the resolved `spec`, under each of the covariance `structures`."""
    features = _describe_flags(options.get_values_by_name()) | _describe_spec(spec)
    if options.model.dist.default != ALL:  # whose candidates are filtered instead
        features |= _describe_families(sorted(set(spec.families.values())))
    features |= _select_conditions({SHRUNK: SHRINKAGE in structures}, ())
    for structure in structures:
        if dependent := replace(spec, covariance=structure).find_dependent_columns():
            others = [
                name for name in spec.find_columns(HasCovarianceStructure) if name != dependent[0]
            ]
            features |= {JOINT_CENSORED: dependent[:1], CORRELATIONS: others}
    check_features(features)


def supports_shrinkage(spec: ModelSpec, options: FitOptions) -> bool:
    """Whether `--covariance shrinkage` could be added to `options`."""
    try:
        check_spec(
            spec,
            options._replace(model=options.model._replace(covariance=(SHRINKAGE,))),
            [SHRINKAGE],
        )
    except UsageError:
        return False
    return True


def check_prediction(spec: ModelSpec, flags: Mapping[str, Any]) -> None:
    check_features(
        _describe_flags({**flags, "subject": spec.schema.subject}) | _describe_spec(spec)
    )


def check_monitoring(spec: ModelSpec) -> None:
    features: Features = {CHECK: ()}
    check_features(features | _describe_spec(spec))


def supports_clusters(spec: ModelSpec) -> bool:
    return _is_elliptical(spec) and not (spec.has_covariates or spec.schema.has_units)


def _is_elliptical(spec: ModelSpec) -> bool:
    return len(spec.blocks) == 1 and spec.has_structure


def _describe_flags(flags: Mapping[str, Any]) -> Features:
    features = ["--" + name.replace("_", "-") for name, value in flags.items() if value]
    features += ["--fix weights" for word in flags.get("fix") or () if word.startswith("weight")]
    features.append(f"--trace {flags.get('trace')}")
    features.append(f"--stop {flags.get('stop')}")
    if dist := flags.get("dist"):
        features.append(f"--dist {dist.default}")
    has_covariates = flags.get("on") or flags.get("weights_on") or flags.get("init")
    conditions = {
        NO_COVARIATE_VALUES: flags.get("on") and not flags.get("at"),
        NO_SUBJECT: not (flags.get("subject") or flags.get("init")),
        NOTHING_TO_EVALUATE: not (has_covariates and flags.get("quantiles")),
    }
    return dict.fromkeys(features, ()) | _select_conditions(conditions, ())


def _describe_families(names: list[str]) -> Features:
    families = [get_family(name) for name in names]

    def lacks(capability: type) -> bool:
        return not any(issubclass(family, capability) for family in families)

    conditions = {
        NO_JOINT: lacks(HasCovarianceStructure),
        NO_PRIOR: lacks(HasPrior),
        NO_DENSITY: all(family.support.is_discrete for family in families),
        NO_EXPOSURE: not any(EXPOSURE in family.array_names for family in families),
    }
    without_location = [name for name in names if not issubclass(get_family(name), HasLocation)]
    return _select_conditions(conditions, names) | _select_conditions(
        {NO_LOCATION: without_location}, without_location
    )


def _describe_spec(spec: ModelSpec) -> Features:
    about_columns = {
        SEVERAL_COLUMNS: len(spec.columns) > 1,
        NO_ORDER: not spec.find_columns(HasUnivariateCdf),
    }
    others = {
        SEVERAL_JOINT: sum(map(_is_joint, spec.blocks)) > 1,
        COVARIATES: spec.has_covariates,
        NOT_ELLIPTICAL: not _is_elliptical(spec),
        CURE: spec.has_cure,
        HMM: spec.schema.is_markov,
        "--subject": spec.schema.subject,
        "--random-effects": spec.schema.random_effects,
        NOT_ONE_NORMAL: [*spec.families.values()] != ["normal"] or spec.masses,
        TRIAL_STRINGS: spec.schema.combination == SINGLE_TRIALS,
        ROUNDS: spec.schema.combination == ROUND,
    }
    censored = _select_conditions({CENSORED: spec.censored}, spec.censored)
    categorical = [name for name, family in spec.families.items() if family == "categorical"]
    by_column = censored | _select_conditions({CATEGORICAL: categorical}, categorical)
    return (
        _select_conditions(about_columns, spec.columns) | _select_conditions(others, ()) | by_column
    )


def _is_joint(block: BlockSpec) -> bool:
    return issubclass(get_family(block.family), HasCovarianceStructure)


def _select_conditions(conditions: Mapping[str, object], names: Collection[str]) -> Features:
    """Return the `conditions` that hold, each about `names`."""
    return {feature: names for feature, holds in conditions.items() if holds}
