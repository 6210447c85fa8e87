"""Logistic and regression circuits (Liang and Van den Broeck, 2019; Khosravi et al., 2019)."""

from numbers import Integral, Real
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_scalar, validate_data
from torch import Tensor
from torch.nn.functional import pad

from neurosym import engine
from neurosym.circuit import Circuit, Vtree
from neurosym.circuit.builder import balanced
from neurosym.frames import Values
from neurosym.logic.constraint import NamedCircuit, vtree_of
from neurosym.pc.feature_names import feature_names, in_fitted_order, names_or_numbers
from neurosym.pc.learn import editing
from neurosym.pc.learn.logistic_flows import Conjunction, Features, flows_of
from neurosym.pc.learn.logistic_layout import Layout, image_vtree
from neurosym.pc.learn.logistic_splits import admit_splits
from neurosym.pc.learn.statistics import Array
from neurosym.pc.reason.algebra import Function, additive
from neurosym.variables import Variables

_EDGE_FLOWS_AT_ONCE = 1 << 24
_ROUNDING = 1e-6
_OVERSHOOT = 0.5  # New rows pass the range that a scaler was fitted to, and count as its ends.
_SIDES = 2  # A weight is the gap between the terms on two sides of a split, so it has half the penalty.


class _CircuitPredictor(BaseEstimator):
    """A linear model whose features are the flows of a deterministic circuit's edges.

    Inputs are 0 or 1, or lie between them as probabilities. `fit` starts from one feature for each variable.
    In each of `rounds` it adds the `splits` features that best explain what is left, each of which is an
    earlier one times another variable. The circuit follows a vtree: that of the model `like`, so that
    expectations under it are tractable; or of an `image` of that shape; or of the variables in order.
    A split may join variables from different parts of it, as long as no node of the vtree has to tell apart
    more than `block` variables, which takes `2 ** block` edges. `alpha` weighs the squared parameters against
    the summed loss. A split's score statistic, which is about 1 by chance, must pass `threshold`.
    """

    circuit_: Circuit
    terms_: Tensor  # (edges, outputs), with the bias on the root's edges
    # A circuit that was fitted here, not read, also has the same function in a shorter form:
    conjunctions_: list[Conjunction]
    weights_: Tensor  # (conjunctions, outputs)
    bias_: Tensor  # (outputs,)

    def __init__(
        self,
        rounds: int = 8,
        splits: int = 20,
        alpha: float = 1.0,
        block: int = 8,
        max_iter: int = 100,
        like: NamedCircuit | None = None,
        image: tuple[int, int] | None = None,
        threshold: float = 5.0,
    ) -> None:
        self.rounds, self.splits, self.alpha, self.block = rounds, splits, alpha, block
        self.max_iter, self.like, self.image, self.threshold = max_iter, like, image, threshold

    def _residuals(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and its gradient for the outputs."""
        raise NotImplementedError

    def _fit(self, x: Tensor, targets: Tensor, mean: float = 0.0, spread: float = 1.0) -> None:
        """The outputs will be `mean + spread * targets`."""
        for name in ("rounds", "splits", "block", "max_iter"):
            check_scalar(getattr(self, name), name, Integral, min_val=0)
        for name in ("alpha", "threshold"):
            check_scalar(getattr(self, name), name, Real, min_val=0)
        layout, features = Layout(self._vtree(x.shape[1]), self.block), Features(x)
        weights, bias = x.new_zeros(0, targets.shape[1]), x.new_zeros(targets.shape[1])
        new: list[Conjunction] = [(variable,) for variable in range(x.shape[1])]
        for remaining in range(self.rounds, -1, -1):
            if new:
                features.extend(new)
            start, steps = pad(weights, (0, 0, 0, len(new))), self.max_iter // (4 if remaining else 1)
            weights, bias, gradient = self._solve(features, targets, start, bias, steps)
            if remaining:
                new = admit_splits(layout, features.conjunctions, x, gradient, self.splits, self.threshold)
        self.conjunctions_ = features.conjunctions
        self.weights_, self.bias_ = spread * weights.double(), mean + spread * bias.double()
        self.circuit_, self.terms_ = layout.circuit(self.conjunctions_, self.weights_)
        self.terms_[self.circuit_.root_edges] += self.bias_

    def _vtree(self, count: int) -> Vtree:
        if self.like is not None:
            features = self.like.variables.match(self._variables(), whole=True).columns
            return vtree_of(self.like).with_variables(features, count)
        if self.image:
            if self.image[0] * self.image[1] != count:
                raise ValueError(f"`image` does not fit the {count} features")
            return image_vtree(*self.image)
        vtree = Vtree(count)
        balanced(range(count), vtree.join)
        return vtree

    def _variables(self) -> Variables:
        return Variables(names_or_numbers(self))

    def _solve(
        self, features: Features, targets: Tensor, start: Tensor, bias: Tensor, steps: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The convex fit, by L-BFGS on centred and scaled features. Also returns each row's gradient."""
        rows, penalty = len(targets), self.alpha / _SIDES
        means = features.totals(targets.new_ones(rows, 1))[:, 0] / rows
        scales = (means * (1 - means) + 4 * penalty / rows + 1e-6).rsqrt()[:, None]
        scaled, offset = start / scales, bias + means @ start
        optimizer = torch.optim.LBFGS(
            [scaled, offset], max_iter=max(steps, 1), history_size=20, line_search_fn="strong_wolfe"
        )

        def evaluate() -> tuple[Tensor, Tensor, Tensor, Tensor]:
            weights = scaled * scales
            intercept = offset - means @ weights
            return weights, intercept, *self._residuals(features.times(weights) + intercept, targets)

        def closure() -> Tensor:
            weights, _, loss, gradient = evaluate()
            offset.grad = gradient.mean(0)
            pulled = features.totals(gradient - offset.grad) + penalty * weights
            scaled.grad = pulled * scales / rows
            return (loss + penalty / 2 * weights.square().sum()) / rows

        optimizer.step(closure)
        weights, intercept, _, gradient = evaluate()
        return weights, intercept, gradient

    def _inputs(self, x: Array, slack: float = _ROUNDING) -> Tensor:
        if (outside := (x < -slack) | (x > 1 + slack)).any():
            row, column = np.argwhere(outside)[0]
            name = names_or_numbers(self)[column]
            raise ValueError(
                f"inputs must lie between 0 and 1, but {name!r} is {x[row, column]:g} "
                f"in row {row}: scale real values, and one-hot encode categories"
            )
        return torch.tensor(x).clamp(0, 1)

    def _outputs(self, x: Values) -> Tensor:
        check_is_fitted(self)
        table = in_fitted_order(x, feature_names(self))
        checked = validate_data(self, table, reset=False, dtype=[np.float64, np.float32])
        inputs = self._inputs(checked, _OVERSHOOT)
        if hasattr(self, "conjunctions_"):
            weights, bias = self.weights_.to(inputs), self.bias_.to(inputs)
            return torch.cat([flows.T @ weights + bias for flows in flows_of(self.conjunctions_, inputs)])
        edges = np.flatnonzero(self.terms_.any(1).numpy())
        terms = self.terms_[edges].to(inputs)
        pieces = inputs.split(max(_EDGE_FLOWS_AT_ONCE // self.circuit_.size, 1))
        leaves = map(_as_leaves, pieces)
        return torch.cat([editing.edge_flows(self.circuit_, edges, piece) @ terms for piece in leaves])

    def functions(self, like: NamedCircuit | None) -> list[Function]:
        """Each output before any link function: a prediction, a logit, or one logit for each class."""
        check_is_fitted(self)
        return [additive(self.circuit_, terms, self._variables()) for terms in self.terms_.T]


class LogisticCircuit(ClassifierMixin, _CircuitPredictor):
    __doc__ = _CircuitPredictor.__doc__

    def fit(self, x: Values, y: ArrayLike) -> Self:
        rows, labels = validate_data(self, x, y, dtype=np.float32)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("a classifier needs more than one class")
        targets = torch.eye(len(self.classes_), dtype=torch.float32)[codes]
        self._fit(self._inputs(rows), targets[:, 1:] if len(self.classes_) == 2 else targets)
        return self

    def _residuals(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = _class_logits(outputs)
        loss = logits.logsumexp(1).sum() - (outputs * targets).sum()
        return loss, logits.softmax(1)[:, -targets.shape[1] :] - targets

    def decision_function(self, x: Values) -> Array:
        return self._outputs(x).squeeze(1).numpy()

    def predict_proba(self, x: Values) -> Array:
        return self.probabilities_of(_class_logits(self._outputs(x))).numpy()

    def probabilities_of(self, logits: Tensor) -> Tensor:
        """From a logit for each class, `(..., classes)`."""
        return logits.softmax(-1)

    def predict(self, x: Values) -> Array:
        best = self.predict_proba(x).argmax(1)
        return self.classes_[best]


class RegressionCircuit(RegressorMixin, _CircuitPredictor):
    __doc__ = _CircuitPredictor.__doc__

    def fit(self, x: Values, y: ArrayLike) -> Self:
        rows, targets = validate_data(self, x, y, dtype=np.float32, y_numeric=True)
        mean, spread = float(targets.mean()), float(targets.std()) or 1.0
        standardized = torch.tensor((targets - mean) / spread, dtype=torch.float32)
        self._fit(self._inputs(rows), standardized[:, None], mean, spread)
        return self

    def _residuals(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return (outputs - targets).square().sum() / 2, outputs - targets

    def predict(self, x: Values) -> Array:
        return self._outputs(x)[:, 0].numpy()


def _as_leaves(probabilities: Tensor) -> engine.Factors:
    return engine.Factors(probabilities.logit(), form=engine.Form(leaf_logits=True))


def _class_logits(outputs: Tensor) -> Tensor:
    return pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
