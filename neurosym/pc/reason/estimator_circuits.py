"""What the circuits of fitted estimators share."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from sklearn.base import BaseEstimator
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.errors import IntractableError
from neurosym.logic.constraint import NamedCircuit
from neurosym.pc.reason.algebra import Function
from neurosym.pc.reason.pipelines import Feature, features_of, steps_of
from neurosym.variables import Variables

Form = TypeVar("Form")


class EstimatorCircuit(ABC, Generic[Form]):
    """A fitted estimator, pipeline or search as a predictor. It keeps its form for the latest model."""

    def __init__(self, estimator: BaseEstimator) -> None:
        self._steps = steps_of(estimator)
        self.estimator = self._steps[-1]
        self._latest: tuple[AnyCircuit, Variables, Form] | None = None

    def _required(self, like: NamedCircuit | None) -> NamedCircuit:
        if like is None:
            raise IntractableError(f"a {type(self.estimator).__name__} needs a model over its features")
        return like

    def _form(self, like: NamedCircuit) -> Form:
        if self._latest is None or self._latest[:2] != (like.circuit, like.variables):
            form = self._build(features_of(self._steps, like.variables), like)
            self._latest = like.circuit, like.variables, form
        return self._latest[2]

    @abstractmethod
    def _build(self, features: list[Feature], like: NamedCircuit) -> Form:
        """The estimator in terms of the model's states."""

    @abstractmethod
    def functions(self, like: NamedCircuit | None) -> list[Function]:
        """Each output, on the vtree of `like`."""

    @abstractmethod
    def means(self, like: NamedCircuit, mass: Function, evidence: Tensor) -> Tensor:
        """The mean of all outputs at once, `(rows, outputs)`, under the `mass` of `like` given each row."""
