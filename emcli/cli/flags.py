"""Every flag, defined once, in the groups that commands share. The parsers are in `PARSERS`."""

import copy
import re
from collections.abc import Callable, Container, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import click

from emcli.distributions import REGISTRY
from emcli.spec.parsing import PARSERS
from emcli.spec.values import ChoiceParser

PATH = click.Path(allow_dash=True, readable=False)


class ParserType(click.ParamType):  # type: ignore[type-arg]
    """A Click type that wraps `parse`, and reports its ValueError as a usage error."""

    name = "n"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self.parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(f"'{value}': {error}.", param, ctx)


class Flag(click.Option):
    def __init__(
        self, section: str, usage: str, help: str, option_name: str = "", **attributes: Any
    ) -> None:
        """`usage` is as --help shows it: '--json', or '-c --columns A,B' for one with a value.

        `option_name` is the field that the flag sets, if that differs from the flag's name.
        """
        words = usage.split()
        metavar = None if words[-1].startswith("-") else words.pop()
        if metavar is None:
            attributes |= {"is_flag": True, "default": None}
        super().__init__([*words, *option_name.split()], help=help, metavar=metavar, **attributes)
        self.section = section
        parse = PARSERS.get(self.name or "")
        if isinstance(parse, ChoiceParser):
            self.type = click.Choice(parse.choices, case_sensitive=False)
        elif parse:
            self.type = ParserType(parse)


class SectionedCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Spell a typed negative number with a minus sign, which Click does not take for a flag."""
        flags = (param for param in self.params if isinstance(param, Flag) and not param.is_flag)
        takes_value = {name for flag in flags for name in flag.opts}
        for index, (previous, word) in enumerate(pairwise(["", *args])):
            if re.fullmatch(r"-\.?\d[-+\d.,;e ]*", word) and previous not in takes_value:
                args[index] = "−" + word[1:]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if entry := isinstance(param, click.Option) and param.get_help_record(ctx):
                sections.setdefault(getattr(param, "section", "Output"), []).append(entry)
        for title, entries in sections.items():
            with formatter.section(title):
                formatter.write_dl(entries, col_max=24)


def define_command(
    *params: Iterable[click.Parameter], summary: str, hidden: Container[str] = ()
) -> Callable[[Any], click.Command]:
    """`hidden` flags are omitted from --help, and parsed only to explain their refusal."""
    flattened = [
        _hide_flag(param) if isinstance(param, Flag) and param.opts[-1] in hidden else param
        for group in params
        for param in group
    ]
    return click.command(cls=SectionedCommand, params=flattened, short_help=summary)


def _hide_flag(flag: Flag) -> Flag:
    hidden = copy.copy(flag)
    hidden.hidden = True
    return hidden


_input, _model, _start = partial(Flag, "Input"), partial(Flag, "Model"), partial(Flag, "Start")
_run, _output = partial(Flag, "Run"), partial(Flag, "Output")

DATA = [click.Argument(["data"], nargs=-1, type=PATH)]
COLUMNS = [
    _input(
        "-c --columns A,B",
        "Columns to fit: names, positions, ranges (A:C, 2-6) or patterns ('N*'). "
        "Default: all that the model supports.",
        multiple=True,
    ),
]
SELECTION = [
    _input("--exclude A,B", "Columns to exclude from the fit.", multiple=True),
    _input("--pool", "Pool the columns into one sample."),
]
HEADS = [_input("--heads TEXT", "The value of a binary column that counts as a success.")]
DIALECT = [
    _input(
        "-d --delimiter CHAR",
        "Field delimiter: a character, tab, space or none. Default: detected.",
    ),
    _input("--decimal .|,", "Decimal separator. Default: detected."),
    _input(
        "--encoding NAME", "Text encoding. Default: detected among UTF-8, UTF-16, cp1252 and GBK."
    ),
    _input("--header/--no-header", "Whether the table has a header row. Default: detected."),
    _input(
        "--header-rows N",
        "Number of header rows; the first has the column names. Default: detected.",
    ),
    _input("--skip-lines N", "Skip the first N lines."),
    _input("--skip-last N", "Skip the last N rows."),
    _input("--keep-rows", "Disable the detection of total rows, footers and missing-value codes."),
    _input(
        "--na-value TEXT",
        "An additional missing-value marker. May be repeated.",
        option_name="na_values",
        multiple=True,
    ),
    _input("--sheet NAME", "Workbook sheet, by name or position."),
]
ROWS = [
    _input("--row-weights COLUMN", "Frequency weights: each row counts this many times."),
    _input("--sampling-weights COLUMN", "Survey weights, in any scale. Gives sandwich errors."),
    _input("--missing use|drop|error", "How to handle rows with missing values. Default: use."),
    _input("--by COLUMN", "Fit each group separately. JSON output has one line per group."),
]
INPUT = [*DATA, *COLUMNS, *SELECTION, *DIALECT, *ROWS]
CENSORING = [
    _input(
        "--interval LOW,HIGH",
        "Interval censoring: two columns of bounds. A missing bound is unbounded.",
    ),
    _input("--bin-width W", "The values are the midpoints of bins of width W."),
    _input(
        "--event COLUMN[=VALUE]",
        "Rows where it is true, or VALUE, are exact; the others are right-censored.",
    ),
    _input("--censored COLUMN[=VALUE]", "Rows where it is true, or VALUE, are right-censored."),
    _input("--left-censored COLUMN[=VALUE]", "Rows where it is true, or VALUE, are left-censored."),
    _input(
        "--truncated LOW,HIGH",
        "Truncation limits, outside which values are unobservable: numbers, inf or columns.",
    ),
    _model(
        "--cure/--no-cure",
        "Add a cure fraction, which never has the event. Default: a candidate if k is selected.",
    ),
]


def create_component_flags(default: str) -> list[Flag]:
    return [
        _model(
            "-k N|A-B|auto",
            f"Number of components. Default: {default}, or that of the initial values.",
        ),
        _model(
            "--known COLUMN",
            "Known class labels, for a semi-supervised fit. Unlabeled rows are estimated.",
        ),
        _model(
            "--fix NAMES",
            "Parameters to fix at their initial values, such as weights, means, sds or p. "
            "means:1 fixes them in component 1 only.",
            multiple=True,
        ),
    ]


def create_distribution_flag(default: str) -> list[Flag]:
    return [
        _model(
            "--dist NAME",
            f"One of {', '.join(REGISTRY)}; auto to select one per column; all to rank them; "
            f"or per column, as in income=lognormal,visits=poisson. Default: {default}.",
        )
    ]


MODEL = [
    _model(
        "--criterion NAME",
        "Model selection criterion: evidence, bic, aic, icl or sabic. Default: evidence under "
        "shrinkage, else bic.",
    ),
    _model("--prior", "Maximum a posteriori estimation, under a weak conjugate prior."),
    _model(
        "--masses VALUES",
        "Point masses, or zero inflation for counts: auto (default), none, 0, or spend=0.",
    ),
]
CONTINUOUS = [
    _model(
        "--covariance NAMES",
        "Covariance structure: shrinkage, full, tied, diag, spherical, a code from EII to VVV, a "
        "list or all. Default: shrinkage when k is selected for several columns of independent "
        "rows, else full.",
    ),
    _model(
        "--noise/--no-noise", "Add a uniform noise component. Default: if outliers are detected."
    ),
    _model("--log A,B", "Log-transform these columns.", multiple=True),
]
TRIALS = [
    *HEADS,
    _model("--trials N|COLUMN", "Number of binomial trials, when the data count successes."),
]
EXPOSURE = [_model("--exposure COLUMN", "Exposure, which multiplies the mean of a count.")]
ON = [_model("--on A,B", "Regress the fitted columns on these covariates.", multiple=True)]
WEIGHTS_ON = [
    _model(
        "--weights-on A,B", "Covariates of the mixing weights (multinomial logit).", multiple=True
    )
]
SUBJECT = [_model("--subject COLUMN", "The rows with one value in it belong to one component.")]
RANDOM_EFFECTS = [
    _model(
        "--random-effects intercept[,A]",
        "Normal random effects for each --subject: an intercept, and slopes of covariates in --on.",
        multiple=True,
    )
]
SEQUENCES = [
    _model(
        "--subject COLUMN", "The rows with one value in it are one sequence. Default: all rows."
    ),
    _model(
        "--order-by COLUMN",
        "Numbers or dates that order a sequence. Default: the input's order.",
    ),
]

INIT = [_start("--init FIT.json", "Initialize from a saved fit.", type=PATH)]
COINS_INIT = [
    _start(
        "--init PI,P,Q",
        "For k coins, k - 1 weights and then k probabilities; or a saved fit.",
        type=PATH,
    ),
]
NORMAL_INIT = [
    _start("--init-weights W,W", "Initial weights. Default: equal."),
    _start("--init-means M,M", "Initial means: 1.75,1.62 for one column; 2,55/4.3,80 for several."),
    _start(
        "--init-sds S,S",
        "Initial standard deviations, shaped like the means. Default: the data's.",
    ),
    _start("--init-variances V,V", "Initial variances, instead of --init-sds."),
]
STARTS = [
    _start("--starts N", "Initializations per search round. Default: depends on the problem size."),
]

SEED = [_run("--seed N", "Random seed. Default: 0 for a fit; random for simulate.")]
THREADS = [_run("--threads N", "Number of threads. Default: one per core.")]
RUN = [
    _run(
        "--accelerate/--plain",
        "Accelerate EM. Default: plain EM from given initial values, accelerated in a search.",
    ),
    _run(
        "--stop RULE",
        "Stopping rule. auto (default): when the estimated remaining gain is below --tol. "
        "loglik, params or q: when one iteration changes that by less than --tol.",
    ),
    _run(
        "--tol X",
        "Tolerance. Default: depends on n for auto, else 1e-8. 0 runs all --max-iter iterations.",
    ),
    _run("--max-iter N", "Maximum number of iterations. Default: 10000."),
    _run(
        "--explain",
        "Show the working: the derivation of one distribution's estimates, or each plain EM step.",
    ),
    *SEED,
    *THREADS,
    _run(
        "--memory SIZE",
        "Memory limit for rows; the rest spill to disk. Default: a third of the total.",
    ),
    _run("--cluster local|ADDRESS", "Run on a Dask cluster."),
]


def create_output_flag(content: str) -> list[Flag]:
    return [_output("-o --output FILE", f"Save the {content}.", type=PATH)]


QUIET = [_output("-q --quiet", "Suppress notes and progress on stderr.")]
STRICT = [_output("--strict", "Exit with code 4 on any warning.")]
REPORT = [
    _output("--json", "Print JSON instead of tables."),
    *create_output_flag("fit as JSON"),
    _output(
        "--trace auto|all|none",
        "Iterations to show. auto (default): the first and last of a long run.",
    ),
    _output("--se", "Standard errors and confidence intervals, from the likelihood."),
    _output("--bootstrap N", "Confidence intervals from N bootstrap replicates."),
    _output("--confidence P", "The level of every interval. Default: 0.95."),
    _output("--quantiles P,P", "Quantiles of a univariate fit, such as 0.5,0.99."),
    _output("--at A=X,B=Y", "Covariate values for --quantiles. May be repeated.", multiple=True),
    _output(
        "--lrt N",
        "Likelihood-ratio test of k against k + 1, and of each k in a range against k - 1, with N "
        "bootstrap replicates.",
    ),
    _output(
        "--plot/--no-plot", "Print a text plot. Default: on a terminal, for one or two columns."
    ),
    _output("--figure FILE", "Save a figure as PNG, SVG or PDF.", type=PATH),
    _output("--report FILE.html", "Save the tables and the figure as one web page.", type=PATH),
    _output("--digits N", "Significant digits in tables. Default: 5."),
    *STRICT,
    *QUIET,
]
COMPARE = [
    _output("--compare COLUMN", "Contingency table and adjusted Rand index against known classes."),
    _output(
        "--profile", "Each component's mean or most frequent levels in every column, fitted or not."
    ),
    _output(
        "--outcome A,B",
        "Compare these unfitted columns between components (BCH method).",
        multiple=True,
    ),
    _output("--names A,B,C", "The components' names, in the order of the report."),
]

SIMULATION = [
    _model("--weights W,W", "Mixing weights. Default: 0.6,0.4, or equal with --means."),
    _model("--means M,M", "Means: 170,160 (the default) for one column; 2,55/4.3,80 for several."),
    _model(
        "--sds S,S",
        "Standard deviations, shaped like the means. Default: 0.5,0.1, or 1 with --means.",
    ),
    _model("--coins PI,P,Q", "For k coins, k - 1 weights and then k probabilities."),
    _model("--trials N", "Number of binomial trials. Default: 1."),
    _model("--model FIT.json", "Draw from a saved fit.", type=PATH),
    _run("-n --n N", "Number of rows. Default: 100."),
    _run("--exact", "Give each component exactly n times its weight in rows."),
    *SEED,
    _output("--labels", "Add a true_component column."),
]
PREDICTION = [
    _output("--clusters", "Add cluster, which merges the components that share a mode."),
    _output("--impute", "Replace missing and censored values with their conditional means."),
    _output("--outliers P", "Add tail_probability, and exit with code 4 if any row's is below P."),
    _output("--prefix TEXT", "Prefix for the names of the new columns."),
]
NEW_ROWS = [
    *DATA,
    _input(
        "-c --columns A,B", "The names of the fit's columns in DATA, if they differ.", multiple=True
    ),
    *DIALECT,
    *HEADS,
    _input(
        "--unknown-levels error|missing",
        "Whether a category that the fit lacks is an error or a missing value. Default: error.",
    ),
]
CHECK = [
    _input(
        "--row-weights COLUMN", "Frequency weights. Default: the fit's column, if there is one."
    ),
    _model(
        "--direction higher|lower|both",
        "The direction of change that fails. Any change in categories does. Default: both.",
    ),
    _model("--tolerance X", "The largest shift that passes, in standard deviations. Default: 0.1."),
    _model(
        "--significance P",
        "The largest probability of a false alarm, over all columns and groups. Default: 0.01.",
    ),
    _output("--json", "Print JSON instead of text."),
]
