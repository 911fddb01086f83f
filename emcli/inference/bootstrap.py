"""The bootstrap: refits of resampled rows or subjects, or of simulated sequences."""

from collections.abc import Iterator
from functools import partial

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from emcli.distributions.parameters import Params, concatenate_batches, select_members
from emcli.em.dataset import Dataset, Part, find_subject_ids
from emcli.em.estep import EStep
from emcli.em.loop import BatchedEM, run_to_convergence
from emcli.em.model import Mixture
from emcli.em.simulate import redraw_rows
from emcli.errors import EmcliError, Progress
from emcli.parallel.executor import map_in_processes
from emcli.rows import SUBJECT, Array, Rows
from emcli.selection.result import FitResult
from emcli.selection.search.degeneracy import DegeneracyCheck

TOLERANCE = 1e-5  # in log-likelihood: under a hundredth of a standard error
MAX_PASSES = 500
MIN_RESAMPLED_SEQUENCES = 10
MAX_FLOATS = 1 << 21  # in one batch's weights


def iter_replicates(
    result: FitResult, replicates: int, progress: Progress
) -> Iterator[tuple[Params, Dataset]]:
    """Yield batches of the replicates that converged, with rows that have each one's weights."""
    data, rng = result.data, np.random.default_rng([result.plan.seed, 1])
    if data.n < 2:
        raise EmcliError(
            f"--bootstrap has only n = {data.n:.3g} to resample. If the row weights are "
            "proportions, scale them to sum to the number of observations."
        )
    schema = result.plan.spec.schema
    subjects = find_subject_ids(data) if schema.subject else np.zeros(0)
    if schema.is_markov and len(subjects) < MIN_RESAMPLED_SEQUENCES:
        yield from _iter_parametric_replicates(result, replicates, progress)
        return
    totals = np.array(list(data.parts.map(_count_observations)))
    parameter_size = sum(value.size for value in result.params.values())
    batch_size = int(np.clip(MAX_FLOATS // max(data.size, 40 * parameter_size), 1, 250))
    for start in range(0, replicates, batch_size):
        progress("Bootstrap", start / replicates)
        b = min(batch_size, replicates - start)
        if count := len(subjects):
            draws = rng.multinomial(count, np.full(count, 1 / count), b).astype(float)
            resample = partial(_resample_subjects, draws, subjects)
        else:
            draws = rng.multinomial(round(totals.sum()), totals / totals.sum(), b)
            resample = partial(_resample_part, draws, int(rng.integers(1 << 62)))
        parts = data.parts.transform(resample)
        params, has_converged = _refit_replicates(result, Dataset(parts, data.n, data.size), b)
        if has_converged.any():
            parts = parts.transform(partial(_select_weights, has_converged), consume=True)
            yield params, Dataset(parts, data.n, data.size)
        parts.discard()


def _iter_parametric_replicates(
    result: FitResult, replicates: int, progress: Progress
) -> Iterator[tuple[Params, Dataset]]:
    """Refit sequences that are simulated from the fit, since too few could be resampled."""
    if result.plan.spec.censored or result.plan.class_names:
        raise EmcliError(
            f"--bootstrap simulates a model of fewer than {MIN_RESAMPLED_SEQUENCES} sequences, "
            "which does not say how rows are censored or labeled. Use --se."
        )
    rows = result.data.collect_rows()

    def refit(index: int) -> tuple[Params, Array]:
        rng = np.random.default_rng([result.plan.seed, 1, index])
        simulated, _ = redraw_rows(result.model, result.params, rows, rng)
        return _refit_replicates(result, Dataset.from_rows(simulated), 1)

    for index, (params, has_converged) in enumerate(map_in_processes(refit, range(replicates))):
        progress("Bootstrap", index / replicates)
        if has_converged.any():
            yield params, result.data


def _resample_subjects(draws: Array, subjects: Array, part: Part, part_index: int) -> Part:
    """`draws` (b, subjects) is how often each replicate has each of the sorted `subjects`."""
    return [b._replace(weights=draws[:, subjects.searchsorted(b.arrays[SUBJECT])]) for b in part]


def _count_observations(part: Part) -> float:
    return sum(float(block.multiplicities.sum()) for block in part)


def _select_weights(members: Array, part: Part, part_index: int) -> Part:
    return [block._replace(weights=block.counts[members]) for block in part]


def _resample_part(draws: Array, seed: int, part: Part, part_index: int) -> Part:
    """Return `part` with one set of resampling weights for each replicate.

    `draws` (b, parts) is the number of rows that each replicate draws from each part.
    """
    if not part:
        return part
    counts = np.concatenate([block.multiplicities for block in part])
    rng, size = np.random.default_rng([seed, part_index]), len(counts)
    if (counts == 1).all():
        samples = (rng.integers(size, size=n) for n in draws[:, part_index])
        weights = np.array([np.bincount(indices, None, size) for indices in samples])
    else:
        weights = rng.multinomial(draws[:, part_index], counts / counts.sum())
    by_block = np.split(weights.astype(float), np.cumsum([b.size for b in part])[:-1], axis=1)
    return [
        block._replace(weights=new * block.sampling_weights)
        for block, new in zip(part, by_block, strict=True)
    ]


def _refit_replicates(result: FitResult, data: Dataset, b: int) -> tuple[Params, Array]:
    """Return the aligned estimates of those of `b` replicates that converged, and their mask."""
    em = BatchedEM(result.model, data, select_members(result.params, [0] * b))
    is_diverging = DegeneracyCheck(result.model, result.sampler.pool).is_diverging
    batch = run_to_convergence(em, TOLERANCE, MAX_PASSES, is_diverging)
    params = select_members(batch.params, batch.has_converged)
    rows = result.sampler.get_sample().rows
    if batch.has_converged.any():
        params = align_components(result.model, result.params, params, rows)
    return params, batch.has_converged


def align_components(model: Mixture, params: Params, replicates: Params, rows: Rows) -> Params:
    """Undo label switching: order each replicate's components by their overlap with `params`."""
    k, b = model.count_components(params), len(replicates["weight"])
    overlap = np.zeros((b, k, k))
    for tile, resp, _ in EStep(model, concatenate_batches([params, replicates])).iter_posteriors(
        rows
    ):
        root = np.sqrt(resp[:, :k] * tile.counts)
        overlap += root[0] @ root[1:].mT
    overlap /= np.sqrt(params["weight"][:, :k, None] * replicates["weight"][:, None, :k])
    order = np.tile(np.arange(k), (b, 1))
    has_switched = (overlap.argmax(2) != order).any(1) & (not model.fixed)
    for replicate in np.flatnonzero(has_switched):
        order[replicate] = linear_sum_assignment(np.nan_to_num(overlap[replicate]), maximize=True)[
            1
        ]
    return model.reorder_components(replicates, order)
