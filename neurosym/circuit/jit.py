"""The project's one way to compile a function with numba."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
from numba.core import caching, serialize

F = TypeVar("F", bound=Callable[..., Any])


class _CheckedFiles(caching.IndexDataCacheFile):
    """numba runs whatever its files hold, and raises if it cannot read or write them. Here that is a miss."""

    def save(self, key: object, code: object) -> None:
        content = serialize.dumps((key, self._source_stamp, code))
        super().save(key, (hashlib.sha256(content).digest(), content))

    def load(self, key: object) -> object:
        with suppress(Exception):  # The unpickler fails in many ways.
            digest, content = super().load(key)
            if hashlib.sha256(content).digest() == digest:
                *origin, code = pickle.loads(content)
                return code if origin == [key, self._source_stamp] else None
        return None

    def _load_index(self) -> dict[object, str]:
        with suppress(Exception):
            return {key: name for key, name in super()._load_index().items() if name.isprintable()}
        return {}


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, f"{self._impl.filename_base}.checked", stamp)

    def save_overload(self, signature: object, code: object) -> None:
        with suppress(OSError):  # A full or read-only cache only costs time.
            super().save_overload(signature, code)


def jit(function: F, **options: Any) -> F:
    """Compile lazily, without the GIL, and keep the machine code on disk where that is possible."""
    return cached(uncached_jit(function, **options), function)


def uncached_jit(function: F, **options: Any) -> F:
    return numba.njit(function, nogil=True, error_model="numpy", **options)


def cached(compiled: Any, source: Callable[..., object]) -> Any:
    """Its machine code goes under the name of `source`, and lasts until the file of that one changes."""
    with suppress(RuntimeError):  # Neither the package nor the home folder is writable.
        compiled._cache = _Cache(source)
    return compiled
