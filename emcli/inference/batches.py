"""Batches of fits. The fits of one stack are checked together, and any other is a batch of one."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from emcli.selection.result import FitResult


def map_by_key[Item, Value](
    function: Callable[[list[Item]], Iterable[Value]],
    items: Sequence[Item],
    get_key: Callable[[Item], Hashable],
) -> list[Value]:
    """Call `function` on each batch of `items` with equal keys. Return a value for each item."""
    batches, values = dict[Hashable, list[int]](), dict[int, Value]()
    for index, item in enumerate(items):
        batches.setdefault(get_key(item), []).append(index)
    for indices in batches.values():
        values.update(zip(indices, function([items[index] for index in indices]), strict=True))
    return [values[index] for index in range(len(items))]


def get_batch_key(result: FitResult) -> Hashable:
    """Return a key that is equal for the fits of one stack that have the same k."""
    return (id(result.model), result.k) if result.search_outcome.is_stacked else id(result)
