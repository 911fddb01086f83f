"""Storage of data blocks in memory, in a temporary file or on a cluster, and maps over them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol


class Store[T](Protocol):
    def __len__(self) -> int: ...

    @property
    def is_in_memory(self) -> bool:
        """Whether all the items are in this process's memory."""

    def map[R](
        self, function: Callable[[T], R], split: Callable[[T], list[T]] | None = None
    ) -> Iterator[R]:
        """Yield, in order, `function` of every item, or of each piece that `split` returns."""

    def transform[R](self, function: Callable[[T, int], R], consume: bool = False) -> Store[R]:
        """Return a store of `function(item, index)`. With `consume`, empty this store."""

    def discard(self) -> None:
        """Release the items' storage."""


class Backend(Protocol):
    """A factory of stores."""

    is_remote: bool  # whether tasks run in other processes, which can read files directly

    def gather[T, R](self, function: Callable[[T], R], sources: Iterable[T]) -> Store[R]: ...


def map_pieces[T, R](
    function: Callable[[T], R], split: Callable[[T], list[T]] | None, item: T
) -> list[R]:
    """Apply `function` to each piece of `item`.

    All stores split items identically, so that floating-point sums do not depend on the backend.
    """
    return [*map(function, split(item) if split else [item])]
