"""What is derived from rules when it is first needed, which may be while torch traces."""

import builtins
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from neurosym.circuit.circuit import live

Result = TypeVar("Result")
#: `torch.export` replaces these while it traces, and numba cannot load or compile beside the replacements.
_ORIGINALS = [(builtins, "min", min), (builtins, "max", max), (math, "pow", math.pow)]


class Keyed(Protocol):
    key: str


def untraced(function: Callable[..., Result], *arguments: object) -> Result:
    """`torch.compile` runs this call, and takes its result for a constant."""
    if not torch.compiler.is_compiling():
        return function(*arguments)
    from neurosym.engine.assumed import assumed_constant

    return assumed_constant(function, *arguments)


def computed(owner: Keyed, name: str) -> Any:
    """The value of a `cached_property`."""
    if torch.compiler.is_compiling():
        untraced(_compute, owner.key, name)
    return getattr(owner, name)


def _compute(key: str, name: str) -> None:
    with original_builtins():
        getattr(live[key], name)


def is_exporting() -> bool:
    """Inside `torch.compile`, torch 2.11's own says yes."""
    return untraced(torch.compiler.is_exporting)


def is_exporting_to_onnx() -> bool:
    """After an error the exporter tries a strict export, in which torch's own says no."""
    return is_exporting() and untraced(torch.onnx.is_in_onnx_export)


@contextmanager
def original_builtins() -> Iterator[None]:
    found = [(module, name, getattr(module, name)) for module, name, _ in _ORIGINALS]
    try:
        for original in _ORIGINALS:
            setattr(*original)
        yield
    finally:
        for replacement in found:
            setattr(*replacement)
