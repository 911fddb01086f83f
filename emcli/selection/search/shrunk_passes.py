"""Runs the passes that shrinkage searches request: of one search, or of many in a stack.

A search is a generator. It yields each `PassRequest`, and is sent the `ShrunkRuns` that result.
"""

import math
from collections.abc import Generator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from emcli.distributions.normal.shrinkage import Hyperparameters
from emcli.distributions.parameters import Params, concatenate_batches, select_members
from emcli.em.empirical_bayes import PASSES_PER_UPDATE, EmpiricalBayesEM
from emcli.em.loop import run_em
from emcli.em.model import Mixture
from emcli.rows import Array
from emcli.selection.search import policy
from emcli.selection.search.sampling import Sample
lazy from emcli.selection.search.sample_stack import SampleStack


class PassRequest(NamedTuple):
    sample: Sample
    min_variances: Array  # (d,)
    start: Params
    hyperparameters: Hyperparameters | None
    max_passes: int


class ShrunkRuns(NamedTuple):
    """Where b runs ended."""

    params: Params
    hyperparameters: Hyperparameters
    log_evidence: Array
    passes: int

    @classmethod
    def from_em(cls, em: EmpiricalBayesEM) -> ShrunkRuns:
        assert em.hyperparameters
        return cls(em.params, em.hyperparameters, em.log_evidence, em.passes)

    def take(self, runs: Array) -> ShrunkRuns:
        params, fitted = select_members(self.params, runs), self.hyperparameters.take(runs)
        return ShrunkRuns(params, fitted, self.log_evidence[runs], self.passes)


type Steps[Result] = Generator[PassRequest, ShrunkRuns, Result]


def run_alone(model: Mixture, search: Steps[None]) -> None:
    request = next(search, None)
    while request:
        sample, min_variances, start, fitted, _ = request
        weight = 1.0 if sample.is_whole else 1 / sample.expansion_factor
        em = EmpiricalBayesEM(model, sample.data, start, min_variances, fitted, weight)
        request = _resume_search(search, *_run_requests(em, [request]))


def run_together(stack: SampleStack, searches: Sequence[Steps[None]]) -> None:
    """Run a search of each sample of `stack`. Requests of the same shape form one batch."""
    pending = {index: next(search, None) for index, search in enumerate(searches)}
    while True:
        by_shape: dict[tuple[int, int], dict[int, PassRequest]] = {}
        for index, request in pending.items():
            if request:
                shape = stack.model.count_components(request.start), request.max_passes
                by_shape.setdefault(shape, {})[index] = request
        if not by_shape:
            return
        batch = max(by_shape.values(), key=len)  # the others may grow in the meantime
        for index, runs in zip(batch, _run_stacked_requests(stack, batch), strict=True):
            pending[index] = _resume_search(searches[index], runs)


def _resume_search(search: Steps[None], runs: ShrunkRuns) -> PassRequest | None:
    try:
        return search.send(runs)
    except StopIteration:
        return None


def _run_stacked_requests(stack: SampleStack, batch: dict[int, PassRequest]) -> list[ShrunkRuns]:
    """`batch` has the requests by the index of their sample."""
    requests = [*batch.values()]
    counts = [len(request.start["weight"]) for request in requests]
    fitted = [request.hyperparameters for request in requests if request.hyperparameters]
    em = EmpiricalBayesEM(
        stack.model,
        stack.data.with_owners(np.repeat([*batch], counts)),
        concatenate_batches([request.start for request in requests]),
        np.repeat([request.min_variances for request in requests], counts, 0),
        Hyperparameters(*map(np.concatenate, zip(*fitted, strict=True))) if fitted else None,
    )
    return _run_requests(em, requests)


def _run_requests(em: EmpiricalBayesEM, requests: Sequence[PassRequest]) -> list[ShrunkRuns]:
    """Advance `em`, which has the runs of all `requests` in order.

    The runs of a request end together, once the evidence of its finalists has stopped changing.
    """
    counts = [len(request.start["weight"]) for request in requests]
    last_evidence = dict.fromkeys(range(len(requests)), -math.inf)  # of the active requests
    results: dict[int, ShrunkRuns] = {}

    def select_active(em: EmpiricalBayesEM) -> Array:
        is_active = np.ones(len(em.log_evidence), bool)
        is_over = em.passes >= requests[0].max_passes
        if not em.passes or (em.passes % PASSES_PER_UPDATE and not is_over):
            return is_active
        indices = [*last_evidence]
        spans = pairwise(accumulate((counts[index] for index in indices), initial=0))
        for index, (start, end) in zip(indices, spans, strict=True):
            evidence = np.sort(em.log_evidence[start:end])[-policy.SHRUNK_FINALISTS :].sum()
            change, last_evidence[index] = abs(evidence - last_evidence[index]), evidence
            if is_over or change < policy.EVIDENCE_TOLERANCE:
                results[index] = ShrunkRuns.from_em(em).take(np.arange(start, end))
                is_active[start:end] = False
                del last_evidence[index]
        return is_active

    run_em(em, select_active)
    return [results[index] for index in range(len(requests))]
