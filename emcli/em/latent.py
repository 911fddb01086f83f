"""The interface of a latent structure: how the components of different rows depend on each other.

Without one, rows are independent. So are rows that carry no subjects or steps, such as the points
of a plotted curve, which then have the marginal mixture.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from emcli.distributions.base import Kernel
from emcli.distributions.parameters import Params, Stats
from emcli.em.weights import Weights
from emcli.rows import Array, Rng, Rows

# For each block of a sequence, by its first row's ID, what the other blocks say of its two ends.
type Boundaries = Mapping[int, tuple[Array, Array]]
type BlockSummary = tuple[int, Array, Array]


class LatentKernel(ABC):
    """The E-step of b mixtures at fixed parameters. Statistics are finished, and additive."""

    @abstractmethod
    def iter_statistics(self, block: Rows, weights: Array | None) -> Iterator[Stats]:
        """Yield each tile's statistics, with "log_likelihood", under row `weights` (b or 1, m)."""

    @abstractmethod
    def compute_statistics_given(self, block: Rows, resp: Array) -> Stats:
        """Return the statistics under weighted responsibilities (b, k, m) of single rows."""

    @abstractmethod
    def iter_log_joints(self, block: Rows) -> Iterator[tuple[Rows, Array]]:
        """Yield each tile, and the log of its posteriors times its rows' factors of the likelihood.

        So a softmax gives what it does for independent rows.
        """

    def summarize_block(self, block: Rows) -> BlockSummary:
        """Return what `LatentStructure.link_blocks` needs, if units can span blocks."""
        raise NotImplementedError


class LatentStructure(ABC):
    spans_blocks = False

    @abstractmethod
    def make_kernel(
        self, weights: Weights, params: Params, densities: Kernel, boundaries: Boundaries
    ) -> LatentKernel:
        """`densities` evaluates the rows' log-densities, without mixing weights."""

    @abstractmethod
    def draw_components(self, weights: Weights, params: Params, rng: Rng, like: Rows) -> Array:
        """Draw a component index (m,) for each row of `like`."""

    @abstractmethod
    def average_related_rows(self, values: Array, rows: Rows) -> Array:
        """Average `values` (..., m) over the rows that tend to share a component."""

    def get_unit_weights(self, rows: Rows) -> Array:
        """Return row weights (m,) under which each latent variable counts once."""
        return rows.counts

    def select_unit_rows(self, rows: Rows) -> Rows:
        """Return one row for each latent variable."""
        return rows

    def link_blocks(self, params: Params, summaries: Sequence[BlockSummary]) -> Boundaries:
        raise NotImplementedError
