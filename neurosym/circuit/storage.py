"""The circuit file: a NumPy `.npz` archive of the arrays and one JSON document. No pickle."""

import io
import json
import tokenize
import zipfile
import zlib
from typing import Any

import numpy as np

from neurosym.circuit.circuit import Circuit
from neurosym.errors import FormatError

FORMAT_VERSION = 1
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError,
    ValueError, LookupError, TypeError, EOFError, OSError, RuntimeError, MemoryError,
)  # fmt: skip


def encode(circuit: Circuit, kind: str, details: dict[str, Any]) -> bytes:
    document = json.dumps({"version": FORMAT_VERSION, "kind": kind, **details}).encode()
    buffer = io.BytesIO()
    np.savez(buffer, document=np.frombuffer(document, np.uint8), **circuit.to_arrays())
    return buffer.getvalue()


def decode(content: bytes, kind: str, source: object) -> tuple[Circuit, dict[str, Any]]:
    """The circuit and the details that `encode` was given. `source` names the content in errors."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = dict(archive)
        details = json.loads(arrays.pop("document").tobytes())
        if details["version"] > FORMAT_VERSION:
            raise ValueError(f"format version {details['version']} needs a newer neurosym")
        if details["kind"] != kind:
            raise ValueError(f"it holds a {details['kind']}")
        return Circuit.from_arrays(arrays), details
    except _DAMAGE as error:
        raise FormatError(f"{source}: cannot be read as a saved {kind} ({error})") from None
