"""The CUDA backend. Its other files import Triton, so they are imported only where that runs."""

import importlib.util
from functools import cache

import torch


@cache
def has_triton() -> bool:
    """The kernels are written for NVIDIA's cards, though torch calls AMD's "cuda" too."""
    return torch.version.hip is None and importlib.util.find_spec("triton") is not None
