"""The most probable path of a hidden Markov model, in the memory of one block of rows."""

from collections.abc import Iterator

import numpy as np

from emcli.distributions.parameters import Params
from emcli.em.dataset import Dataset
from emcli.em.forward_backward import compose_maps, follow_maps
from emcli.em.markov import ChainKernel
from emcli.em.model import Mixture
from emcli.rows import Array, Rows


class ViterbiPath:
    """Stores only each block's last state, and recomputes the back pointers on demand."""

    def __init__(self, model: Mixture, params: Params, data: Dataset) -> None:
        self.model, self.params, self.data = model, params, data
        # Each map leads from a block's last state to the previous block's.
        maps, last_state = [], 0
        for _, pointers, scores in self._iter_pointers():
            maps.append(compose_maps(pointers[::-1]))
            last_state = int(scores.argmax())
        self._last_states = _trace_back(np.array(maps), last_state).tolist()

    def _iter_pointers(self) -> Iterator[tuple[Rows, Array, Array]]:
        scores = np.zeros(self.params["weight"].shape)
        for block in self.data.iter_blocks():
            kernel = self.model.make_latent_kernel(self.params, block.has_missing, {})
            assert isinstance(kernel, ChainKernel)
            with np.errstate(all="ignore"):  # a probability of 0 has no finite logarithm
                pointers, scores = kernel.find_predecessors(block, scores)
            yield block, pointers, scores

    def iter_states(self) -> Iterator[tuple[Rows, Array]]:
        """Yield each block, and its states (m,)."""
        for (block, pointers, _), last_state in zip(
            self._iter_pointers(), self._last_states, strict=True
        ):
            yield block, _trace_back(pointers, last_state)

    def collect_states(self) -> Array:
        return np.concatenate([states for _, states in self.iter_states()])


def _trace_back(pointers: Array, last_state: int) -> Array:
    """Return the states (m,) on the path of back `pointers` (m, k) that ends in `last_state`."""
    return np.r_[follow_maps(pointers[::-1], last_state)[-2::-1], last_state]
