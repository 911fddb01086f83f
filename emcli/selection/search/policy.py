"""Tuning constants of the search and of the degeneracy check.

They are read at the point of use, so that `make bench ONLY=heuristics` can disable each heuristic.
Budgets come from a cost model, never from elapsed time, so results are reproducible.
"""

# Sampling: large data are searched on a sample, and the best fits are promoted to larger samples.

INITIAL_SAMPLE_SIZE = 2000  # rows: enough to show a 1% cluster, and few enough to stay in the cache
MIN_ROWS_PER_MEAN = 6  # sampled rows per coordinate of each component's mean
SAMPLE_GROWTH = 8
MAX_POOL_ROWS, MAX_POOL_VALUES = 1 << 17, 1 << 21  # the pool is the source of all other samples
ANCHOR_COUNT = 12  # k-means++ centers, from which a row's sampling importance is measured
MAX_OVERSAMPLING = 1000  # of a remote row, so that a small cluster is not lost
MAX_SEARCHED_ROWS = 50_000  # a larger sample only ranks the promoted fits
RANKING_PASSES = 40
SAMPLING_MARGIN = 16  # times the expansion factor: about 3 sds of an estimated criterion
MIN_SAMPLED_SUBJECTS = 200  # if they have too many rows for the sample, each is thinned
SAMPLED_WINDOW_ROWS = 64  # consecutive rows of a sequence, which are sampled together
MAX_PROMOTED = 8  # fits promoted to the next sample
MIN_PROMOTED_CHAINS = 4  # a few windows rank them less well than as many independent rows do

# Initialization

START_METHODS = ("k-means", "k-means", "voronoi", "voronoi")  # cycled; every second is whitened
REGRESSION_START_METHODS = ("lines", "bands", "slab", "random", "voronoi", "random")
# For regressions on rows that are not independent. Every second pools the related rows.
DEPENDENT_START_METHODS = ("bands", "k-means", "lines", "voronoi", "random", "k-means")
REGRESSION_INIT_STEPS = 3  # M-steps, since the variance lags one step behind the coefficients
ROUND_COST = 3500  # approximate microseconds for one pass of all the starts in a round
MIN_STARTS, MAX_STARTS = 3, 64  # per round
MIN_STARTS_BEFORE_FAILURE = 24  # per round of a second search, if fewer have all collapsed
PILOT_STARTS = 8  # run first; the search ends if they agree on well-separated clusters
PILOT_AGREEMENT = 0.6  # the fraction of them that must agree
PILOT_MIN_POSTERIOR = 0.9  # the minimum average posterior probability of a component
FEW_STARTS = 8  # a model that can afford fewer also gets the best of K_MEANS_RUNS
K_MEANS_RUNS = 16
MIN_SEPARATION = 4.0  # in sds between k-means clusters; halving one normal gives 2.7
INIT_NOISE_WEIGHT = 0.1
HEAVY_TAIL_INIT_STEPS, NOISE_INIT_STEPS = 60, 5  # for one component to downweight the outliers
# Each component of a start gets this many pseudo-rows, spread over all rows, to keep it inside the
# parameter space. More would blur a tight regression; probabilities must stay away from 0 and 1.
INIT_PSEUDOCOUNT, REGRESSION_PSEUDOCOUNT, DISCRETE_PSEUDOCOUNT = 0.02, 0.001, 1.0
NARROW_CLUSTER_SCALE = 0.1  # in overall sds; narrower clusters get a smaller pseudocount
CANCELLATION_SCALE = 1e-4  # below it, sums about the overall mean cancel, so an M-step is added

# Successive halving

FIRST_RUNG = 8  # passes before the first elimination; each later rung doubles it
SURVIVOR_FRACTION = 1 / 3
RECENT_GAIN_BONUS = 4  # times a run's recent gain is added to its score, to keep slow starters
MAX_CATCH_UP_FACTOR = 12  # a run that trails by more than this times its recent gain is dropped
MIN_RECENT_PASSES = 3  # recent gain is over the last quarter of the passes, and at least this many
OPTIMUM_TOLERANCE = 0.02  # log-likelihoods this close count as one optimum
BASIN_TOLERANCE_FACTOR = 5  # times that: a start that stops this close has reached the optimum
STARTS_PER_FINALIST = 16  # a finalist survives every rung
HIGH_FAILURE_RATE = 0.03  # above this fraction of failed starts, degenerate runs tend to lead
STARTS_PER_FINALIST_IF_FAILING = 3  # so more runs must finish
SURVIVORS_PER_DEGENERATE_RUN = 4  # one degenerate run also continues per this many survivors

# Split and merge moves

MAX_ROUNDS = 14  # plus k
ROUNDS_PER_START = 2  # a second limit, per affordable start
HIGH_AGREEMENT = 0.3  # if this fraction of random starts agree, one round of moves is enough
TINY_SAMPLE_SIZE = 12  # distinct rows, up to which the random starts are exhaustive
SPLIT_FRACTION = 2 / 3  # of new components split an existing one; the rest start on dense regions
GRID_WIDTHS = tuple(2.0**-power for power in range(-1, 9))  # in sds, to find dense regions
MAX_DENSE_FRACTION = 1 / 12  # of the rows in a dense region; splits find larger clusters
NOISE_QUANTILES = (0.4, 0.8, 1.0)  # fractions of the noise's rows that seed a new component
STARTS_PER_MERGE = 12  # starts in a round per component that is merged into its neighbors
GROW_THEN_PRUNE = True  # also fit k + 1 components, and then remove one
GROWN_FITS = 3  # how many of those larger fits are pruned
STARTS_PER_PRUNING = 16  # starts in a round per component that is removed from each
MOVE_SOURCES = 3  # optima that seed a round; each stalled round makes this many more eligible

# Selection of k and the covariance structure. Margins are in units of the criterion.

MAX_K_PAST_BEST = 2  # values of k past the best, after which `auto` stops
MIN_ROWS_PER_COMPONENT = 6  # on average, or components with a shared variance could be single rows
MIN_UNITS_PER_COMPONENT = 2  # subjects, or rows of a sequence
PROMISING_MARGIN = 20.0  # a structure is searched if one M-step brings it this close to the best
PARALLEL_STRUCTURES, MAX_STRUCTURES = 2, 5  # searched concurrently, and in total, at one k
ADJACENT_K_STRUCTURES = 2  # also searched near the best k, if they did well at k - 1 or k + 1
MAX_RESUMED = 2  # unconverged runs of the leader that are resumed
NEGLIGIBLE_MARGIN = 2.0  # a smaller difference between two searches is not followed up
RIVAL_MARGIN = 30.0  # a longer search is not expected to gain more than this
MAX_CONTENDERS = 2  # leading candidates that get a longer search, concurrently
CONTENDER_MARGIN = 10.0  # a contender must be this close to the best
LOW_AGREEMENT_COUNT = 2  # if no more starts reached a screening's best, there are many optima
CONFIRMING_STARTS = 4  # random starts that must reach an optimum to confirm it
AGREEMENT_TOLERANCE = 0.5  # two searches agree if their log-likelihoods are this close

# The search under shrinkage. Costs are in approximate microseconds.

K_GROWTH = 1.25  # the ratio of successive k, rounded down
MIN_LARGEST_K = 5  # always tried, since k = 2 and 3 may fit no better than 1 where 4 does
SPLIT_STARTS = 4, 10  # the least and the most for one k
SPLIT_ROUND_COST = 12_000  # of one pass of them all
PRUNED_STARTS = 3
SHRUNK_REGRESSION_STARTS = 14
SCREENING_PASSES, FINALIST_PASSES = 8, 24
SHRUNK_FINALISTS = 2
EVIDENCE_TOLERANCE = 3.0  # of their gain between two updates, below which they stop early
FINALIST_PASS_COST = 4000  # up to which the finalists' sample is enlarged
MIN_SHRUNK_ROWS, MIN_MEAN_SHRUNK_ROWS = 2.5, 4  # in each component, and on average
MIN_IMPROVEMENT = 1.0  # in the criterion, for a fit to replace another of its k
MIN_GAIN_PER_ROW = 0.004  # in log evidence, for each added component
BASE_BUDGET, BUDGET_PER_VALUE = 2.2e6, 0.8
RESTART_BUDGET_FRACTION = 0.3  # added for the neighbors of the best k, which may have been skipped
COSTLY_BUDGET_FRACTION = 0.25  # after such a search, a variant of its model starts from its fit
# The final run has the usual tolerance for the passes that this buys, and then a relaxed one.
FINAL_BUDGET, MIN_FINAL_PASSES, MAX_FINAL_PASSES = 0.7e6, 10, 300

# The search of many small data sets at once: the groups of --by, and the replicates of --lrt

MAX_STACKED_ROWS, MAX_STACKED_COORDINATES, MAX_STACKED_K = 1024, 40, 8  # of one data set
MAX_STACKED_PARAMETERS = 70  # of one component
MAX_STACK_VALUES = 1 << 17  # rows times coordinates, which bounds the memory of one stack
MIN_STACKED_SCALE = 0.01  # narrower clusters lose too many digits about their data set's mean
MAX_LOG_LIKELIHOOD_ERROR = 1e-10  # per row, beyond which a stack's fit is discarded
MAX_FLOAT32_WEIGHT = 4096  # of all rows, up to which a float32 softmax suffices for screening
PILOT_SUBSETS = 4  # starts on a subset of the rows, in the first round
SUBSETS_PER_COORDINATE, MIN_SUBSETS, MAX_SUBSETS = 8, 12, 32  # in each later round
MAX_SUBSET_FRACTION = 1 / 3  # of the rows; splits find larger clusters
SUBSET_TRIALS = 8, 3, 1  # for each subset: at first, and after each refit
LOW_DENSITY_POWER = 2.5  # of the uniform quantile of a trial's rows: outlying ones gain the most
STACKED_PASSES, STACKED_FINAL_PASSES, STACKED_HISTORY_SIZE = 64, 300, 6
STACKED_FINALISTS = 6  # a start on a few rows gains slowly at first
STACKED_CONFIRMING_STARTS = 3  # or two, after a round without improvement
PLATEAU_TOLERANCE = 1e-9  # for a second search, if the first one's winner had not converged
# A component that gains less than this constant plus this much for each of its parameters gets
# one more round for each coordinate, up to a limit.
DECISIVE_GAIN, MAX_INDECISIVE_ROUNDS = (8.0, 1.5), 3
MAX_STACKED_ROUNDS = 9
ROUNDS_PER_COMPONENT = 2  # beyond the second, in addition to both limits

# The degeneracy check

NARROW_SD_RATIO = 0.1  # to its neighbors' sd, below which a component is tested for being spurious
MIN_CONDITIONAL_SD = 0.003  # in rounding steps; below it, the rows lie exactly on a hyperplane
REQUIRED_ODDS = 20  # against a spurious cluster
LARGE_WEIGHT = 0.1  # a component with this weight may have one row fewer than the minimum
ROWS_PER_SLOPE = 3  # extra rows per regression slope; with fewer, spurious fits win in small tables
STEPS_BETWEEN_CHECKS = 20  # in the final run, which may still degenerate slowly
REPLAYED_STEPS_BETWEEN_CHECKS = 100  # when replayed from its start, where it may look degenerate
MAX_REPLAY_GAIN = 1.0  # a replay that ends this far above the winner found an unchecked optimum
MAX_ROW_DEFICIT = 1.5  # a degenerate fit is an error if a component is this far below its minimum
DIVERGENCE_RATIO = 1e-4  # outside a search, a run fails at this fraction of the rounding sd
