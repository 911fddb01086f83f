"""`Stack`: g small data sets, so that each run of a batch can have its own rows.

The data sets are padded to m rows under zero weights. Every operation on a stack works on one run
at a time, or elementwise, so a run's result does not depend on the others, even in rounding.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import Distribution
from emcli.distributions.capabilities import require_linear_form
from emcli.distributions.parameters import Params, Stats
from emcli.em.model import Mixture
from emcli.rows import Array, Rows

MIN_PADDED_SIZE = 32
MAX_DOT_PRODUCTS = 32  # of one run, up to which they are faster than a matrix product
TILE_FLOATS = 1 << 15  # in the features and responsibilities of the runs that are evaluated at once


def compute_padded_size(row_count: int) -> int:
    """Round `row_count` up to 2 or 3 times a power of two, so that few sizes occur."""
    row_count = max(row_count, MIN_PADDED_SIZE)
    step = 1 << ((row_count - 1).bit_length() - 2)
    return -(-row_count // step) * step


def pad_arrays(arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Return `arrays` as one array (g, *shape), with zeros after the end of each axis."""
    padded = np.zeros((len(arrays), *shape))
    for target, values in zip(padded, arrays, strict=True):
        target[*map(slice, values.shape)] = values
    return padded


class Stack(NamedTuple):
    features: Array  # (g, f, m), of the distribution's `LinearForm`
    weights: Array  # (g, m)
    centers: Array  # (g, e), about which the features are taken
    totals: Array  # (g,) the sums of the weights
    owners: Array  # (b,) the index of each run's data set
    dtype: type[np.floating] = np.float64  # of the softmax; float32 errs by 1e-7 for each row

    @classmethod
    def from_rows(cls, distribution: Distribution, data: Sequence[Rows], centers: Array) -> Stack:
        """Return a stack with one run for each of `data`."""
        size = compute_padded_size(max(rows.size for rows in data))
        features = [
            *map(require_linear_form(distribution).compute_features, data, centers, strict=True)
        ]
        weights = pad_arrays([rows.counts for rows in data], (size,))
        padded = pad_arrays(features, (len(features[0]), size))
        return cls(padded, weights, centers, weights.sum(1), np.arange(len(data)))

    @property
    def n(self) -> Array:
        """The total weight (b,) of each run's rows."""
        return self.totals[self.owners]

    def with_owners(self, owners: Array) -> Stack:
        return self._replace(owners=owners)

    def select_runs(self, runs: Array) -> Stack:
        return self.with_owners(self.owners[runs])

    def iter_tiles(self, k: int) -> Iterator[tuple[slice, Array, Array]]:
        """Yield slices of the runs that fit in the cache, with their features and weights."""
        _, f, m = self.features.shape
        size = max(TILE_FLOATS // ((f + k) * m), 1)
        for start in range(0, len(self.owners), size):
            runs = slice(start, start + size)
            owners = self.owners[runs]
            yield runs, self.features.take(owners, 0), self.weights.take(owners, 0)

    def compute_statistics(self, model: Mixture, params: Params) -> Stats:
        """Return the E-step's statistics of each run's own rows, with "log_likelihood" (b,)."""
        coefficients, finish = model.make_linear_form(params, self.centers[self.owners])
        sums, log_likelihood = np.empty(coefficients.shape), np.empty(len(coefficients))
        min_exponent = np.log(np.finfo(self.dtype).tiny) / 2  # denormal numbers are slow
        for runs, features, weights in self.iter_tiles(coefficients.shape[1]):
            # Components are the first axis, so that each operation is one contiguous loop.
            joint = np.empty((coefficients.shape[1], *weights.shape))
            by_run = joint.swapaxes(0, 1)
            np.matmul(coefficients[runs], features, out=by_run)
            peak = joint.max(0)
            joint -= peak
            terms = joint.astype(self.dtype, copy=False)
            np.exp(terms.clip(min_exponent, 0, out=terms), out=terms)
            total = terms.sum(0)
            peak += np.log(total)
            log_likelihood[runs] = np.vecdot(peak, weights)
            terms *= weights.astype(self.dtype, copy=False) / total
            resp = terms.astype(float, copy=False).swapaxes(0, 1)
            if sums[0].size <= MAX_DOT_PRODUCTS:
                left, right = resp[:, :, None], features[:, None]
                sums[runs] = np.vecdot(left, right)
            else:
                sums[runs] = resp @ features.mT
        return finish(sums) | {"log_likelihood": log_likelihood}
