"""Parameters that are undefined because all of a component's values are at point masses."""

import numpy as np

from emcli.distributions.base import COEFFICIENTS, MASS_PROBABILITIES, Distribution
from emcli.distributions.parameters import Params
from emcli.em.weights import Weights
from emcli.rows import Array

MIN_EXPECTED_ROWS = 1e-6  # expected rows outside a column's point masses


def find_undefined_parameters(
    distribution: Distribution, estimates: Params, n: float
) -> dict[str, Array]:
    """Return a mask of the undefined entries for each affected key of the public `estimates`."""
    masks = {}
    for block in distribution.blocks:
        if not block.masses:
            continue
        block_params = block.extract_params(estimates)
        mass_probabilities = block_params[MASS_PROBABILITIES]
        mass_columns = np.array([mass.column for mass in block.masses])
        is_in_column = mass_columns[:, None] == np.array(block.distribution.columns)
        rows = n * estimates["weight"][:, : mass_probabilities.shape[1], None]
        remaining_rows = rows * (1 - mass_probabilities @ is_in_column)
        is_undefined = (remaining_rows < MIN_EXPECTED_ROWS) & is_in_column.any(0)
        # A vector has an entry for each column, and a matrix has one for each pair.
        by_ndim = {3: is_undefined, 4: is_undefined[..., None] | is_undefined[..., None, :]}
        for key, value in block_params.items():
            if block.design and key == COEFFICIENTS:
                masks[block.prefix + key] = is_undefined.repeat(block.design.size, -1)
            elif key not in (MASS_PROBABILITIES, *Weights.public_domains) and value.ndim in by_ndim:
                masks[block.prefix + key] = by_ndim[value.ndim]
    return masks
