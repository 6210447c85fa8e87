"""The project's one way to compile a function with numba."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

F = TypeVar("F", bound=Callable[..., Any])


def jit(function: F, **options: Any) -> F:
    """Compile lazily, without the GIL, and keep the machine code on disk where that is possible."""
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy", **options)
    except RuntimeError:  # Neither the package nor the home folder is writable.
        return numba.njit(function, nogil=True, error_model="numpy", **options)
