"""The CUDA backend. Its other files import Triton, so they are imported only where that runs."""

import importlib.util
from functools import cache

import torch


def runs_kernels(values: torch.Tensor) -> bool:
    """Whether work on these values goes to Triton, unless a backend is forced."""
    return values.is_cuda and _has_triton()


@cache
def _has_triton() -> bool:
    """The kernels are written for NVIDIA's cards, though torch calls AMD's "cuda" too."""
    return torch.version.hip is None and importlib.util.find_spec("triton") is not None
