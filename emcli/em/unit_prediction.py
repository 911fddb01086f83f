"""Predictions for rows that are not independent, each conditional on its subject or sequence."""

import numpy as np

from emcli.distributions.parameters import TINY, Params
from emcli.em.dataset import Dataset
from emcli.em.estep import EStep, softmax_in_place
from emcli.em.evaluation import Prediction, assign_components
from emcli.em.markov import MarkovChain
from emcli.em.model import Mixture
from emcli.em.viterbi import ViterbiPath
from emcli.rows import Array, Rows
lazy from emcli.distributions.combinators.random_effects import RandomEffects

MAX_TILE_ROWS = 1 << 15


def predict_units(model: Mixture, params: Params, rows: Rows, impute: bool) -> Prediction:
    """Score `rows`, which are arranged in units. A log-density is given the earlier rows."""
    data = Dataset.from_rows(rows)
    step = EStep(model, params).bind(data)
    is_chain = isinstance(model.latent, MarkovChain)

    def predict_block(block: Rows) -> tuple[Array, Array, Array]:
        _, (resp,), (log_density,) = step.compute_posterior(block)
        if not is_chain:
            log_density = _compute_conditional_log_densities(model, params, block)
        has_unknowns = impute and np.isnan(block.get_exact_values()).any()
        return resp, log_density, model.impute(params, block, resp) if has_unknowns else block.x

    by_block = zip(*data.map_blocks(predict_block, MAX_TILE_ROWS), strict=True)
    resp, log_density, imputed = (np.concatenate(arrays, -1) for arrays in by_block)
    components = (
        ViterbiPath(model, params, data).collect_states()
        if is_chain
        else assign_components(resp)[0]
    )
    return Prediction(resp, log_density, imputed, components)


def _compute_conditional_log_densities(model: Mixture, params: Params, rows: Rows) -> Array:
    """Return the increments (m,) of each subject's log-likelihood as its rows are added."""
    subjects, distribution = rows.subjects, model.distribution
    if isinstance(distribution, RandomEffects):
        joint = distribution.compute_cumulative_log_densities(params, rows)
    else:
        kernel = distribution.make_kernel(params, 0 * params["weight"], rows.has_missing)
        joint = subjects.accumulate(kernel.evaluate(rows)[0])
    weights = model.weights.get_row_weights(params, rows.take(subjects.starts))
    cumulative = softmax_in_place(joint + subjects.expand(np.log(weights + TINY)))[0]
    increments = np.diff(cumulative, prepend=0)
    increments[subjects.starts] = cumulative[subjects.starts]
    return increments
