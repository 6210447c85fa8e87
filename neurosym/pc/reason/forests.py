"""scikit-learn's decision trees and forests as circuits."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, reduce

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from torch import Tensor

from neurosym.frames import Values
from neurosym.logic.constraint import NamedCircuit
from neurosym.pc.feature_names import feature_names, in_fitted_order, names_or_numbers
from neurosym.pc.learn.statistics import Array
from neurosym.pc.model import ProbabilisticCircuit
from neurosym.pc.nodes import Edge, Node, categorical, flatten, model_of, product
from neurosym.pc.reason.algebra import Function, means_by_products
from neurosym.pc.reason.box_sums import BoxSum
from neurosym.pc.reason.boxes import Tree, is_forest, leaves_of, reads_float32, terms_of, trees_of
from neurosym.pc.reason.estimator_circuits import EstimatorCircuit
from neurosym.pc.reason.histograms import Histogram, pieces_of, quantile_cuts
from neurosym.pc.reason.leaf_tables import CHUNKS, MOST_ROWS, UNKNOWN, LeafTables, leaf_tables, summed
from neurosym.pc.reason.pipelines import Feature
from neurosym.pc.transforms import mixture
from neurosym.variables import Variables, numbered_variables


class TreeCircuit(EstimatorCircuit[BoxSum]):
    """A fitted tree, forest or boosted model over the states of a model, for `expectation`.

    Its outputs are the prediction; or a forest's class probabilities, or a boosted classifier's logits.
    It reads the trees once, whereas a bare estimator is read again in each call.
    """

    def __init__(self, estimator: BaseEstimator) -> None:
        super().__init__(estimator)
        self.terms = terms_of(self.estimator)

    def _build(self, features: list[Feature], like: NamedCircuit) -> BoxSum:
        if reads_float32(self.estimator):
            features = [Feature(own, values.astype(np.float32).astype(float)) for own, values in features]
        gap = np.float32(getattr(self.estimator, "missing", math.nan))
        for variable, values in features:
            if gap in values:
                name = like.variables.names[variable]
                raise ValueError(
                    f"XGBoost reads {gap:g} as a missing value, but {name!r} can have that value"
                )
        return BoxSum(self.terms, features, like)

    def functions(self, like: NamedCircuit | None) -> list[Function]:
        like = self._required(like)
        boxes, signs = self._form(like), torch.tensor([1.0, -1.0], dtype=torch.float64)
        return [
            Function(boxes.circuit, like.variables, (signs[:, None] * output).clamp(min=0).log(), signs)
            for output in torch.from_numpy(boxes.values.T)
        ]

    def means(self, like: NamedCircuit, mass: Function, evidence: Tensor) -> Tensor:
        boxes = self._form(like)
        if boxes.repays_product(mass, evidence):
            means = means_by_products(mass, self.functions(like), evidence)
        else:
            means = boxes.means(mass, evidence)
        are_probabilities = is_classifier(self.estimator) and is_forest(self.estimator)
        return means.clamp(0, 1) if are_probabilities else means  # Terms cancel only up to rounding.


class GenerativeForest:
    """A fitted classifier's trees as joint models of the features and the class (Correia et al., 2020).

    Each leaf gets independent histograms of its rows in `x`. Complete rows are classified as by the
    estimator, and NaN features are summed out. The variables of `models` are the `bins`, then the class.
    """

    def __init__(self, estimator: BaseEstimator, x: Values, pseudocount: float = 0.5) -> None:
        self._trees = trees_of(estimator)
        if not is_classifier(estimator):
            raise TypeError("a generative forest needs a classifier")
        if not pseudocount > 0:
            raise ValueError(f"pseudocount must be positive, got {pseudocount}")
        self.classes_, self._features = estimator.classes_, feature_names(estimator)
        self._bin_names = names_or_numbers(estimator)
        rows = self._rows(x)
        self._histograms = [Histogram(column, pseudocount) for column in rows.T]
        self._chunk_cuts = [quantile_cuts(column, CHUNKS) for column in rows.T]
        ends = [
            np.array([0, *histogram.cdf(cuts), 1])
            for histogram, cuts in zip(self._histograms, self._chunk_cuts, strict=True)
        ]
        self._first_cells = UNKNOWN + np.cumsum([1, *(len(cuts) + 1 for cuts in self._chunk_cuts)])
        cells = self._cells(rows.T.copy())
        self._tables = [
            leaf_tables(structure, rows, cells, self._histograms, ends, pseudocount)
            for structure in self._trees
        ]

    def score_samples(self, x: Values) -> Array:
        """The log-density of each row's known features, `(rows,)`. Outliers score low."""
        return np.concatenate([self._scores(columns) for columns in self._blocks(x)])

    def predict_proba(self, x: Values) -> Array:
        return np.concatenate([self._probabilities(columns) for columns in self._blocks(x)])

    def predict(self, x: Values) -> Array:
        return self.classes_[self.predict_proba(x).argmax(1)]

    def _rows(self, x: Values) -> Array:
        table = in_fitted_order(x, self._features)
        rows = (
            table.to_numpy(np.float32, na_value=np.nan)
            if hasattr(table, "to_numpy")
            else np.asarray(table, np.float32)
        )
        if rows.ndim != 2 or rows.shape[1] != len(self._bin_names):
            raise ValueError(f"expected rows of {len(self._bin_names)} features, got shape {rows.shape}")
        return np.array(rows, order="C")

    def _blocks(self, x: Values) -> Iterator[Array]:
        """`(features, rows)`, for as many rows as go through a tree at once."""
        rows = self._rows(x)
        return (block.T.copy() for block in np.array_split(rows, len(rows) // MOST_ROWS + 1))

    def _cells(self, columns: Array) -> Array:
        """`(rows, features)`: where each value finds its factor in a leaf."""
        dtype = np.promote_types(np.uint16, np.min_scalar_type(self._first_cells[-1]))
        cells = np.empty(columns.shape[::-1], dtype)
        for feature, column in enumerate(columns):
            cells[:, feature] = self._first_cells[feature] + pieces_of(self._chunk_cuts[feature], column)
        cells[np.isnan(columns).T] = UNKNOWN
        return cells

    def _scores(self, columns: Array) -> Array:
        peaks, totals, _ = summed(self._tables, columns, self._cells(columns), classes=0)
        shared = sum(map(Histogram.log_density, self._histograms, columns))
        return shared + peaks + np.log(totals / len(self._tables))

    def _probabilities(self, columns: Array) -> Array:
        cells = self._cells(columns)
        of_trees = (summed([tables], columns, cells, len(self.classes_)) for tables in self._tables)
        total = reduce(np.add, (sums.classes / sums.totals[:, None] for sums in of_trees))
        return total / len(self._tables)

    @cached_property
    def cuts(self) -> list[Array]:
        """For each feature, the bounds of its chunks and all its thresholds."""
        cuts = [
            np.unique(np.concatenate([own, *(t.threshold[t.feature == feature] for t in self._trees)]))
            for feature, own in enumerate(self._chunk_cuts)
        ]
        return [own[np.isfinite(own)] for own in cuts]

    def bins(self, x: Values) -> Array:
        """For each feature, the number of its interval between the `cuts`, or NaN."""
        return _intervals(self.cuts, self._rows(x))

    @cached_property
    def variables(self) -> Variables:
        sizes = [len(cuts) + 1 for cuts in self.cuts] + [len(self.classes_)]
        names = ("class" + "_" * extra for extra in itertools.count())
        target = next(name for name in names if name not in self._bin_names)
        return numbered_variables(sizes, self._features and [*self._bin_names, target])

    @cached_property
    def models(self) -> list[ProbabilisticCircuit]:
        """A circuit for each tree."""
        return list(map(self._model, self._trees, self._tables))

    @property
    def model(self) -> ProbabilisticCircuit:
        """All the trees as one mixture."""
        return mixture(self.models)

    def _model(self, structure: Tree, tables: LeafTables) -> ProbabilisticCircuit:
        masses = [
            np.diff([0, *histogram.cdf(cuts), 1])
            for histogram, cuts in zip(self._histograms, self.cuts, strict=True)
        ]
        starts = [
            np.array([0, *np.searchsorted(cuts, own, "right"), len(cuts) + 1])
            for cuts, own in zip(self.cuts, self._chunk_cuts, strict=True)
        ]

        @cache
        def spread(feature: int, first: int, end: int) -> Node:
            return categorical(feature, [0] * first + masses[feature][first:end].tolist())

        def histogram(leaf: int, feature: int, low: float, high: float) -> Node:
            cuts = self.cuts[feature]
            bounds = starts[feature].clip(
                np.searchsorted(cuts, low, "right"), np.searchsorted(cuts, high) + 1
            )
            cells = slice(*self._first_cells[feature : feature + 2])
            chunks = zip(np.exp(tables.log_factors[leaf, cells]), itertools.pairwise(bounds), strict=True)
            return Node(
                Edge(factor * masses[feature][first:end].sum(), spread(feature, first, end))
                for factor, (first, end) in chunks
                if first < end
            )

        edges, width = [], len(self.cuts)
        for leaf, (_, box) in enumerate(leaves_of(structure)):
            features = [histogram(leaf, f, *box.get(f, (-math.inf, math.inf))) for f in range(width)]
            label = categorical(width, tables.classes[leaf])
            edges.append(Edge(math.exp(tables.log_priors[leaf]), product(features), label))
        flat = flatten(Node(edges), self.variables.sizes, deterministic=True)
        return model_of(flat, self.variables, torch.float64)


def _intervals(cuts: Sequence[Array], rows: Array) -> Array:
    numbers = np.stack([np.searchsorted(own, column) for own, column in zip(cuts, rows.T, strict=True)], 1)
    return np.where(np.isnan(rows), np.nan, numbers)
