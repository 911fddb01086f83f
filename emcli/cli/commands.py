"""The `emcli` command group and its commands. Their docstrings are the --help text."""

import sys
from typing import Any

import click

from emcli.cli import flags as o
from emcli.cli.console import get_terminal_width, print_message, resolve_input_paths, show_progress
from emcli.cli.flags import PATH, define_command
from emcli.errors import EmcliError, UsageError
from emcli.io.options import ReadOptions
from emcli.spec.options import CheckOptions, PopulationOptions, PredictOptions
from emcli.spec.parsing import build_options, build_simulation_options, decode_flags
from emcli.spec.unsupported import HMM, list_refused_flags
from emcli.text import format_count
lazy from emcli.cli.fitting import run_fit
lazy from emcli.io.files import get_display_name
lazy from emcli.parallel import executor
lazy from emcli.report.check import describe_untested, render_check
lazy from emcli.report.csv_output import encode_simulated_rows
lazy from emcli.report.predictions import Predictions
lazy from emcli.report.styled_text import write_lines
lazy from emcli.results.check import Checker
lazy from emcli.results.codec import read_models
lazy from emcli.results.files import check_output, open_output, read_records, to_indented_json
lazy from emcli.results.predict import Scorer
lazy from emcli.results.simulate import Simulation, build_population

_DIST = o.create_distribution_flag("bernoulli for binary data, else normal")


@define_command(
    o.INPUT, o.CENSORING,
    _DIST, o.TRIALS, o.EXPOSURE, o.ON, o.SUBJECT, o.RANDOM_EFFECTS,
    o.MODEL, o.CONTINUOUS, o.RUN, o.REPORT,
    summary="One distribution by maximum likelihood, with standard errors.",
)  # fmt: skip
def mle(**flags: Any) -> int:
    """\b
    Examples:
      emcli mle HHTHHHTTHH
      emcli mle 1.70,1.65,1.80 --explain
      emcli mle sample_data/heights.csv
      emcli mle sample_data/faithful.csv -c waiting --dist all

    Fit one distribution by maximum likelihood, with standard errors. DATA is files, - for stdin,
    numbers, or a string of coin tosses.
    """
    return run_fit("mle", flags)


@define_command(
    o.INPUT, o.create_component_flags("2"), o.TRIALS, o.ON, o.WEIGHTS_ON, o.SUBJECT,
    o.MODEL, o.COINS_INIT, o.STARTS, o.RUN, o.REPORT, o.COMPARE,
    summary="A Bernoulli or binomial mixture, such as the three-coin model.",
)  # fmt: skip
def coins(**flags: Any) -> int:
    """\b
    Examples:
      emcli coins 1101001011 --init 0.4,0.6,0.7
      emcli coins HTTTHHTHTH HHHHTHHHHH HTHHHHHTHH HTHTTTHHTT THHHTHHHTH
      emcli coins sample_data/saxony.csv --trials 12 --row-weights Freq

    Fit a mixture of coins. Coin A, with probability pi, picks coin B or coin C, and only the
    second coin's tosses are observed.

    One argument is a series of single tosses, each with its own latent coin. Several are rounds,
    each tossed with one coin. A file holds one 0/1 column, a column of toss strings, several 0/1
    columns, or counts of heads with --trials.
    """
    return run_fit("coins", flags)


@define_command(
    o.INPUT, o.CENSORING,
    o.create_component_flags("auto"), o.ON, o.WEIGHTS_ON, o.SUBJECT, o.RANDOM_EFFECTS,
    o.CONTINUOUS, o.MODEL, o.NORMAL_INIT, o.INIT, o.STARTS, o.RUN,
    o.REPORT, o.COMPARE,
    summary="A Gaussian mixture in any number of columns.",
)  # fmt: skip
def gmm(**flags: Any) -> int:
    """\b
    Examples:
      emcli gmm sample_data/heights.csv -k 2 --compare sex
      emcli gmm sample_data/faithful.csv --covariance all
      emcli gmm sample_data/heights.csv --init-means 62,72 --explain
      emcli simulate --n 100 | emcli gmm -

    Fit a Gaussian mixture. DATA is one or more files with the same columns, or - for stdin.
    """
    return run_fit("gmm", flags)


@define_command(
    o.INPUT, o.CENSORING,
    o.create_distribution_flag("auto"), o.create_component_flags("auto"),
    o.TRIALS, o.EXPOSURE, o.ON, o.WEIGHTS_ON, o.SUBJECT, o.RANDOM_EFFECTS,
    o.CONTINUOUS, o.MODEL, o.INIT, o.STARTS, o.RUN, o.REPORT, o.COMPARE,
    summary="A mixture of continuous, count and categorical columns.",
)  # fmt: skip
def mix(**flags: Any) -> int:
    """\b
    Examples:
      emcli mix sample_data/penguins.csv -k 3 --exclude sex --compare species
      emcli mix sample_data/faithful.csv -c waiting --dist gamma
      emcli mix sample_data/iris.csv --dist t -k 2 --compare Species

    Fit a mixture in which each column's distribution is selected from the data, or given by
    --dist. DATA is one or more files with the same columns, or - for stdin.
    """
    return run_fit("mix", flags)


@define_command(
    o.INPUT, o.CENSORING,
    o.create_distribution_flag("auto"), o.create_component_flags("auto"), o.SEQUENCES,
    o.TRIALS, o.EXPOSURE, o.ON, o.WEIGHTS_ON,
    o.CONTINUOUS, o.MODEL, o.INIT, o.STARTS, o.RUN, o.REPORT, o.COMPARE,
    summary="A hidden Markov model, for rows that are in order.",
    hidden=list_refused_flags(HMM),
)  # fmt: skip
def hmm(**flags: Any) -> int:
    """\b
    Examples:
      emcli hmm sample_data/nile.csv -c flow --dist normal
      emcli hmm HHTHHHHTTTHTTTTT -k 2 --explain

    Fit a hidden Markov model by the Baum-Welch algorithm. Its components are states, and each
    row's state depends on that of the row before it. Columns are modeled as in mix.
    """
    return run_fit("hmm", flags)


@define_command(
    o.DATA,
    o.SIMULATION,
    o.create_output_flag("CSV"),
    o.QUIET,
    summary="Draw rows from a model, as CSV.",
)
def simulate(**flags: Any) -> None:
    """\b
    Examples:
      emcli simulate --n 100 | emcli gmm -
      emcli simulate --means 2,55/4.3,80 --sds 0.3,6/0.4,6 --labels
      emcli simulate --coins 0.4,0.2,0.7 --trials 10 | emcli coins --trials 10

    Draw rows from a model, as CSV. The default is one column, height: 60% N(170, sd 0.5) and 40%
    N(160, sd 0.1). For a saved fit with covariates, DATA has them, and a row is drawn for each row.
    """
    check_output("-o", flags["output"], [flags["model"], *flags["data"]])
    options = build_simulation_options(flags)
    model = build_population(build_options(PopulationOptions, flags), bool(options.trials))
    drawing = Simulation(model, options, flags["data"])
    with (
        executor.use_threads(1),
        open_output(flags["output"]) as file,
        show_progress(flags["quiet"] or file.isatty()) as progress,
    ):
        file.writelines(encode_simulated_rows(drawing, progress))


HAS_OUTLIERS = HAS_CHANGED = 4


def _resolve_fit_and_data(flags: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    fit, paths = flags["fit"], resolve_input_paths(flags["data"])
    if fit == "-" and "-" in paths:
        raise UsageError("FIT and DATA cannot both come from stdin. Name a file for one.")
    return fit, paths


@define_command(
    [click.Argument(["fit"], type=PATH)], o.NEW_ROWS,
    o.THREADS, o.PREDICTION, o.create_output_flag("CSV"), o.QUIET,
    summary="Apply a saved fit to rows, as CSV.",
)  # fmt: skip
def predict(**flags: Any) -> int:
    """\b
    Examples:
      emcli gmm sample_data/heights.csv -k 2 -o fit.json
      emcli predict fit.json sample_data/heights.csv

    Copy every row, adding its most probable component, its posterior probabilities p_1 to p_k,
    and its log_density. Columns are matched by name; -c gives other names for them.
    """
    (fit, paths), flags = _resolve_fit_and_data(flags), decode_flags(flags)
    check_output("-o", flags["output"], [fit, *paths])
    models = read_models(fit)
    scorer = Scorer(models, build_options(PredictOptions, flags), build_options(ReadOptions, flags))
    with (
        executor.use_threads(flags["threads"]),
        open_output(flags["output"]) as file,
        show_progress(flags["quiet"] or file.isatty()) as progress,
    ):
        predictions = Predictions(scorer, paths, progress)
        file.writelines(predictions)
    notes = scorer.notes
    if predictions.missing_covariate_count:
        unscored = format_count(predictions.missing_covariate_count, "row")
        notes.append(f"{unscored} could not be scored, because a covariate is missing.")
    for note in () if flags["quiet"] else notes:
        print_message("Note", note)
    if predictions.outlier_count:
        row_count = format_count(predictions.outlier_count, "row")
        print_message(
            "Warning", f"tail_probability is below {flags['outliers']:g} in {row_count}.", "outlier"
        )
    if predictions.unfitted_count:
        row_count = format_count(predictions.unfitted_count, "row")
        raise EmcliError(
            f"{fit} has no fit for the {models[0].by} of {row_count}, so their predictions are "
            "empty. Fit those groups too, or remove their rows."
        )
    return HAS_OUTLIERS if predictions.outlier_count else 0


@define_command(
    [click.Argument(["fit"], type=PATH)], o.NEW_ROWS, o.THREADS, o.CHECK, o.STRICT, o.QUIET,
    summary="Test whether new rows still follow a saved fit.",
)  # fmt: skip
def check(**flags: Any) -> int:
    """\b
    Examples:
      emcli gmm sample_data/heights.csv -k 2 -o fit.json
      emcli simulate --model fit.json --n 500 | emcli check fit.json

    Test whether the rows of DATA still follow a saved fit. If not, print where and by how much
    they differ, and exit with code 4. Columns are matched by name; -c gives other names for them.
    """
    (fit, paths), flags = _resolve_fit_and_data(flags), decode_flags(flags)
    options, read_options = build_options(CheckOptions, flags), build_options(ReadOptions, flags)
    checker = Checker(read_records(fit), options, read_options, get_display_name(fit))
    with executor.use_threads(flags["threads"]), show_progress(flags["quiet"]) as progress:
        result = checker.check_inputs(paths, progress)
    by = checker.models[0].by
    if flags["json"]:
        sys.stdout.buffer.write(to_indented_json(result.to_dict()))
    else:
        write_lines(render_check(result, by, get_terminal_width(sys.stdout)), sys.stdout)
    sys.stdout.flush()
    for note in () if flags["quiet"] else result.notes:
        print_message("Note", note)
    for message in describe_untested(result, by):
        print_message("Warning", message, "untested")
    return 0 if result.passed and not (flags["strict"] and result.untested) else HAS_CHANGED


class _OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_OrderedGroup,
    commands=[mle, coins, gmm, mix, hmm, simulate, predict, check],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="emcli", prog_name="emcli")
def emcli() -> None:
    """\b
    Examples:
      emcli gmm heights.csv -k 2
      emcli coins 1101001011 --init 0.4,0.6,0.7
      emcli simulate --n 100 | emcli gmm -

    Fit maximum-likelihood and mixture models to CSV data by the EM algorithm.
    """
