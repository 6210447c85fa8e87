"""The features of a logistic circuit: how much of each row satisfies each of some conjunctions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

#: Variables that are all 1, in rising order.
Conjunction = tuple[int, ...]
_FLOWS_AT_ONCE = 1 << 22
_SPARSE_SHARE = 0.25  # Below it, two sparse copies are smaller than a dense one, and faster.


def flows_of(conjunctions: Sequence[Conjunction], x: Tensor) -> Iterator[Tensor]:
    """`(conjunctions, rows)`, for one piece of the probabilities `(rows, variables)` after another."""
    longest, always = max(map(len, conjunctions)), x.shape[1]
    padded = np.array([[*each, *[always] * (longest - len(each))] for each in conjunctions])
    for piece in x.split(max(_FLOWS_AT_ONCE // max(len(conjunctions), always), 1)):
        # In NumPy, since the heap does not reuse torch's aligned blocks between the tiles that are kept.
        columns = np.ones((always + 1, len(piece)), piece.numpy().dtype)
        torch.from_numpy(columns)[:always] = piece.T
        flows = columns[padded[:, 0]]
        for variables in padded.T[1:]:
            flows *= columns[variables]
        yield torch.from_numpy(flows)


class _SparseRows(NamedTuple):
    """A matrix for products with thin dense ones, which `embedding_bag` takes faster than SciPy does."""

    starts: Tensor
    columns: Tensor
    values: Tensor | None  # None if all are 1

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> "_SparseRows":
        values = None if (matrix.data == 1).all() else torch.from_numpy(matrix.data)
        return cls(torch.from_numpy(matrix.indptr[:-1]), torch.from_numpy(matrix.indices), values)

    def __matmul__(self, dense: Tensor) -> Tensor:
        table = dense.contiguous()
        return embedding_bag(self.columns, table, self.starts, mode="sum", per_sample_weights=self.values)


class _DenseRows(NamedTuple):
    matrix: Tensor

    def __matmul__(self, dense: Tensor) -> Tensor:
        return (dense.T @ self.matrix.T).T  # BLAS is three times faster with the thin factor first.


class _Tile(NamedTuple):
    """Some flows, laid out for products from either side."""

    rows: slice
    features: slice
    by_row: _DenseRows | _SparseRows
    by_feature: _DenseRows | _SparseRows


class Features:
    """The flows `(rows, conjunctions)` of the training rows, at no more than 4 bytes each."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.conjunctions, self._tiles = x, list[Conjunction](), list[_Tile]()

    def extend(self, conjunctions: Sequence[Conjunction]) -> None:
        features, rows = slice(len(self.conjunctions), len(self.conjunctions) + len(conjunctions)), slice(0)
        self.conjunctions += conjunctions
        for flows in flows_of(conjunctions, self.x):
            rows = slice(rows.stop, rows.stop + flows.shape[1])
            if flows.count_nonzero() < _SPARSE_SHARE * flows.numel():
                matrix = _compressed(flows)
                tile = _Tile(rows, features, _SparseRows.of(matrix.T.tocsr()), _SparseRows.of(matrix))
            else:
                tile = _Tile(rows, features, _DenseRows(flows.T), _DenseRows(flows))
            self._tiles.append(tile)

    def times(self, weights: Tensor) -> Tensor:
        """`(rows, outputs)` from `(conjunctions, outputs)`."""
        outputs = weights.new_zeros(len(self.x), weights.shape[1])
        for tile in self._tiles:
            outputs[tile.rows] += tile.by_row @ weights[tile.features]
        return outputs

    def totals(self, of_rows: Tensor) -> Tensor:
        """The transposed product: `(conjunctions, outputs)` from `(rows, outputs)`."""
        totals = of_rows.new_zeros(len(self.conjunctions), of_rows.shape[1])
        for tile in self._tiles:
            totals[tile.features] += tile.by_feature @ of_rows[tile.rows]
        return totals


def _compressed(flows: Tensor) -> sparse.csr_array:
    """Several times faster than SciPy's own conversion, which goes through coordinates."""
    values, (height, width) = flows.numpy().ravel(), flows.shape
    places = np.flatnonzero(values > 0).astype(np.int32)
    starts = np.searchsorted(places, width * np.arange(height + 1, dtype=np.int32)).astype(np.int32)
    return sparse.csr_array((values[places], places % width, starts), shape=(height, width))
