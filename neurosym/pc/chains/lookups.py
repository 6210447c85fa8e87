"""Rows of a table that many places share. Sums over those places have the same bits each time.

On a GPU `index_add_` adds with atomics, and on the CPU `index_put_` does.
"""

from torch import Tensor


def rows_at(table: Tensor, places: Tensor) -> Tensor:
    """`table[places]`, whose gradient is such a sum."""
    return table.index_select(0, places) if table.is_cpu else table[places]


def sums_at(places: Tensor, values: Tensor, rows: int) -> Tensor:
    """`(rows, width)`: for each place, the sum of the `values` that have it."""
    zeros = values.new_zeros(rows, values.shape[1])
    return zeros.index_add_(0, places, values) if values.is_cpu else zeros.index_put_((places,), values, True)
