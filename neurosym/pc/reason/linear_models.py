"""scikit-learn's linear models as circuits."""

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from torch import Tensor

from neurosym import engine
from neurosym.circuit.circuit import first_leaves
from neurosym.logic.constraint import NamedCircuit
from neurosym.pc.learn.statistics import Array
from neurosym.pc.reason.algebra import Function, separable
from neurosym.pc.reason.boxes import raw_scores
from neurosym.pc.reason.estimator_circuits import EstimatorCircuit
from neurosym.pc.reason.pipelines import Feature

_PROBES = 8


class LinearCircuit(EstimatorCircuit[Array]):
    """Its outputs are the prediction or, for a classifier, the logits."""

    def __init__(self, estimator: BaseEstimator) -> None:
        super().__init__(estimator)
        weights = self.estimator.coef_
        self.weights = np.atleast_2d(weights.toarray() if sparse.issparse(weights) else weights).astype(float)
        probes = np.random.default_rng(0).normal(size=(_PROBES, self.weights.shape[1]))
        probes[0] = 0
        scores = raw_scores(self.estimator, probes)
        self.biases = scores[0]
        is_shaped = len(self.biases) == len(self.weights)
        tolerance = 1e-5 * np.abs(self.weights).sum()
        if not (is_shaped and np.allclose(scores, self.biases + probes @ self.weights.T, atol=tolerance)):
            raise ValueError(f"this {type(self.estimator).__name__} does not predict a linear function")

    def _build(self, features: list[Feature], like: NamedCircuit) -> Array:
        """What each state of each variable adds to the outputs, `(leaves, outputs)`."""
        terms = np.zeros((like.circuit.one, len(self.weights)))
        firsts = first_leaves(like.circuit.cardinalities)
        for (variable, values), weights in zip(features, self.weights.T, strict=True):
            terms[firsts[variable] :][: len(values)] += np.outer(values, weights)
        return terms

    def functions(self, like: NamedCircuit | None) -> list[Function]:
        like = self._required(like)
        outputs = zip(self._form(like).T, self.biases.tolist(), strict=True)
        ends = first_leaves(like.circuit.cardinalities)[1:]
        return [separable(dict(enumerate(np.split(terms, ends))), bias, like) for terms, bias in outputs]

    def means(self, like: NamedCircuit, mass: Function, evidence: Tensor) -> Tensor:
        marginals = engine.flows(mass.circuit, mass.factors(0, evidence)).leaves
        return marginals @ torch.from_numpy(self._form(like)) + torch.from_numpy(self.biases)
