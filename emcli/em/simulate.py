"""Simulation from a mixture, one block of rows at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from emcli.distributions.parameters import Params
from emcli.em.model import Mixture
from emcli.em.weights import TRANSITIONS
from emcli.errors import Progress
from emcli.rows import STEP, SUBJECT, Array, Rng, Rows

BLOCK_VALUES = 1 << 16


def draw_blocks(
    model: Mixture,
    params: Params,
    n: int,
    exact: bool,
    constants: Mapping[str, float],
    rng: Rng,
    progress: Progress,
) -> Iterator[tuple[Array, Array]]:
    """Yield values (d, m) and component indices (m,) for `n` rows in total.

    `constants` fill the rows' named arrays. With `exact`, component counts match the weights.
    """
    d = model.distribution.d

    def make_template(m: int) -> Rows:
        return Rows(np.zeros((d, m)), arrays={name: np.full(m, x) for name, x in constants.items()})

    weight = model.compute_truncated_weights(params, make_template(1))[:, 0]
    remaining, block_size = _apportion_counts(weight, n), max(BLOCK_VALUES // d, 1)
    for offset in range(0, n, block_size):
        progress("Drawing", offset / n)
        m = min(block_size, n - offset)
        counts = (
            rng.multivariate_hypergeometric(remaining, m) if exact else rng.multinomial(m, weight)
        )
        remaining = remaining - counts
        component = np.arange(len(weight)).repeat(counts)
        rng.shuffle(component)
        yield model.draw(params, rng, make_template(m), component), component


def draw_unit_blocks(
    model: Mixture,
    params: Params,
    n: int,
    subject_size: int,
    constants: Mapping[str, float],
    rng: Rng,
    progress: Progress,
) -> Iterator[tuple[Rows, Array]]:
    """Yield rows and their components for `n` rows, of subjects that have `subject_size` each."""
    assert model.latent
    d = model.distribution.d
    block_size = max(BLOCK_VALUES // d, 1)
    if not model.latent.spans_blocks:
        block_size = max(block_size // subject_size, 1) * subject_size
    for offset in range(0, n, block_size):
        progress("Drawing", offset / n)
        subjects, steps = np.divmod(np.arange(offset, min(offset + block_size, n)), subject_size)
        arrays = {name: np.full(len(steps), x) for name, x in constants.items()}
        like = Rows(np.zeros((d, len(steps))), arrays=arrays | {SUBJECT: subjects, STEP: steps})
        rows, components = redraw_rows(model, params, like, rng)
        yield rows, components
        if TRANSITIONS in params:  # the next block continues from the last state
            params = params | {"weight": params[TRANSITIONS][:, components[-1]]}


def redraw_rows(model: Mixture, params: Params, like: Rows, rng: Rng) -> tuple[Rows, Array]:
    """Return `like` with new values where it has any, and their components."""
    components = model.draw_components(params, rng, like)
    x = model.draw(params, rng, like, components)
    return like.with_values(np.where(np.isnan(like.x), np.nan, x)), components


def _apportion_counts(weight: Array, n: int) -> Array:
    """Return integer counts that sum to `n`, by the largest remainder method."""
    counts = np.floor(weight * n).astype(np.int64)
    counts[np.argsort(counts - weight * n, kind="stable")[: n - counts.sum()]] += 1
    return counts
