"""Repeated measures: all the rows of a subject belong to one component."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import Kernel, Summarize
from emcli.distributions.parameters import Params, Stats, sum_stats
from emcli.em.estep import compute_tile_size, softmax_in_place
from emcli.em.latent import Boundaries, LatentKernel, LatentStructure
from emcli.em.weights import Weights
from emcli.rows import Array, Rng, Rows, Subjects


class SharedComponents(LatentStructure):
    def make_kernel(
        self, weights: Weights, params: Params, densities: Kernel, boundaries: Boundaries
    ) -> LatentKernel:
        return _SubjectKernel(densities, weights.make_kernel(params, _make_offset_kernel))

    def draw_components(self, weights: Weights, params: Params, rng: Rng, like: Rows) -> Array:
        subjects = like.subjects
        cumulative = weights.get_row_weights(params, like.take(subjects.starts))[0].cumsum(0)
        return subjects.expand((rng.random(len(subjects.starts)) >= cumulative[:-1]).sum(0))

    def average_related_rows(self, values: Array, rows: Rows) -> Array:
        return rows.subjects.expand(rows.subjects.sum(values) / rows.subjects.sizes)

    def select_unit_rows(self, rows: Rows) -> Rows:
        return _take_first_rows(rows)

    def get_unit_weights(self, rows: Rows) -> Array:
        return rows.counts / rows.subjects.expand(rows.subjects.sizes)


def _make_offset_kernel(offset: Array) -> Kernel:
    """Return the kernel of a density of 1, which leaves only the mixing weights."""

    def evaluate(rows: Rows) -> tuple[Array, Summarize]:
        return offset[..., None].repeat(rows.size, -1), lambda resp: {"expected_rows": resp.sum(-1)}

    return Kernel(evaluate, offset.size)


def _take_first_rows(rows: Rows) -> Rows:
    return rows.take(rows.subjects.starts)


class _Evaluation(NamedTuple):
    subjects: Subjects
    joint: Array  # (b, k, subjects)
    summarize_rows: Summarize
    summarize_subjects: Summarize


class _SubjectKernel(LatentKernel):
    def __init__(self, densities: Kernel, priors: Kernel) -> None:
        self.densities, self.priors = densities, priors

    def _evaluate_tiles(self, block: Rows) -> Iterator[tuple[slice, Rows, _Evaluation]]:
        start = 0
        for tile in block.split(compute_tile_size(self.densities)):
            log_densities, summarize_rows = self.densities.evaluate(tile)
            joint, summarize_subjects = self.priors.evaluate(tile.get_cached(_take_first_rows))
            subjects = tile.subjects
            joint += subjects.sum(log_densities)
            evaluation = _Evaluation(subjects, joint, summarize_rows, summarize_subjects)
            yield slice(start, start := start + tile.size), tile, evaluation

    def _summarize(self, evaluation: _Evaluation, resp: Array) -> Stats:
        """The weights' statistics count subjects, and the others rows."""
        of_rows = evaluation.summarize_rows(evaluation.subjects.expand(resp))
        of_subjects = evaluation.summarize_subjects(resp)
        return self.densities.finish(of_rows) | self.priors.finish(of_subjects)

    def iter_statistics(self, block: Rows, weights: Array | None) -> Iterator[Stats]:
        for span, _, evaluation in self._evaluate_tiles(block):
            counts = None if weights is None else weights[:, span][:, evaluation.subjects.starts]
            log_density = softmax_in_place(evaluation.joint, counts)
            log_likelihood = (
                log_density.sum(1) if counts is None else np.vecdot(log_density, counts)
            )
            yield self._summarize(evaluation, evaluation.joint) | {"log_likelihood": log_likelihood}

    def compute_statistics_given(self, block: Rows, resp: Array) -> Stats:
        return sum_stats(
            self._summarize(each, each.subjects.sum(resp[..., span]) / each.subjects.sizes)
            for span, _, each in self._evaluate_tiles(block)
        )

    def iter_log_joints(self, block: Rows) -> Iterator[tuple[Rows, Array]]:
        """Each row gets an equal part of its subject's log-likelihood."""
        for _, tile, (subjects, joint, *_) in self._evaluate_tiles(block):
            log_density = softmax_in_place(joint.copy())[:, None]
            yield tile, subjects.expand(joint - log_density + log_density / subjects.sizes)
