"""The logarithm of the normal distribution function, in a form that survives export to ONNX.

ONNX has only `erf`, so the exporter's own `log_ndtr` loses its digits in the tail, and then gives NaN.
"""

import math

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray
from scipy.special import erfcx
from torch import Tensor

from neurosym.engine.constants import is_exporting_to_onnx
from neurosym.tensors import exactly_as

_MIDDLE = 5.0  # the distance from the mean that goes to the middle of the polynomial's range
_DEGREE = 22  # A higher one gains nothing in float64.
_SCALE = 2.0**60  # The exporter drops a term that is under 1e-8.


def log_cdf(z: Tensor) -> Tensor:
    if not is_exporting_to_onnx():
        return torch.special.log_ndtr(z)
    log_tail = _log_tail(z.double().abs())
    return log_tail.where(z < 0, (-log_tail.exp()).log1p()).to(z)


def _smooth_part(places: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mass beyond a distance `d`, times `(1 + d) exp(d² / 2)`. All distances have places in [-1, 1]."""
    distances = _MIDDLE * (1 + places) / (1 - places)
    return (1 + distances) * erfcx(distances / math.sqrt(2)) / 2


_POLYNOMIAL = Chebyshev.interpolate(_smooth_part, _DEGREE).convert(kind=Polynomial)
_COEFFICIENTS = [_SCALE * float(coefficient) for coefficient in _POLYNOMIAL.coef]


def _log_tail(distances: Tensor) -> Tensor:
    """The log of the mass beyond each distance."""
    places = 1 - 2 * _MIDDLE / (distances + _MIDDLE)
    smooth_part = torch.zeros_like(places)
    for coefficient in reversed(_COEFFICIENTS):
        smooth_part = smooth_part * places + exactly_as(coefficient, places)
    return (smooth_part / _SCALE / (1 + distances)).log() - distances.square() / 2
