"""Choosing a backend for each pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

from torch import Tensor

from neurosym.circuit import MAX_SIZE, AnyCircuit, Circuit
from neurosym.circuit.chain import ChainCircuit
from neurosym.engine import levelwise, ranking
from neurosym.engine.backend import Backend, Counts, Factors, Form, Want
from neurosym.engine.constants import is_exporting_to_onnx
from neurosym.engine.cpu import launch
from neurosym.engine.gpu import runs_kernels
from neurosym.engine.matmul import Matmul
from neurosym.engine.operators import Shape, operator
from neurosym.engine.portable import Portable
from neurosym.engine.stepwise import Stepwise
from neurosym.tensors import is_traced

_PORTABLE = Portable()
_forced: list[str] = []


@cache
def _backend(name: str) -> Backend:
    if name == "triton":
        from neurosym.engine.gpu import taped

        return taped
    backends: dict[str, Backend] = {"numba": launch, "reference": levelwise, "portable": _PORTABLE}
    if name not in backends:
        raise ValueError(f"unknown backend {name!r}: choose numba, triton, reference or portable")
    return backends[name]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Inside the block, the whole process uses "numba", "triton", "reference" or "portable".

    So do dense circuits and chains, unless they have too many edges for it.
    """
    _backend(name)  # An unknown name fails here.
    _forced.append(name)
    try:
        yield
    finally:
        _forced.pop()


def is_portable() -> bool:
    """Whether passes are made of standard operators, as they must be for ONNX."""
    return _forced[-1:] == ["portable"] or is_exporting_to_onnx()


def _backend_for(circuit: AnyCircuit, factors: Factors) -> Backend:
    if is_portable():
        return _PORTABLE
    backend = _backend(_forced[-1]) if _forced else _backend_on(factors.template())
    edge_by_edge = isinstance(circuit, Circuit) or (_forced and circuit.size <= MAX_SIZE)
    if edge_by_edge:
        return backend
    return Stepwise(backend) if isinstance(circuit, ChainCircuit) else Matmul(backend)


def _backend_on(template: Tensor) -> Backend:
    if template.is_cpu:
        return launch
    return _backend("triton" if uses_triton(template) else "reference")


def uses_triton(values: Tensor) -> bool:
    """Whether passes over these values run in the GPU's kernels, which keep float64 inside."""
    return _forced[-1] == "triton" if _forced else runs_kernels(values)


def uses_numba(values: Tensor) -> bool:
    """Whether the CPU's kernels may be called on these values directly."""
    return values.is_cpu and not is_traced() and (not _forced or _forced[-1] == "numba")


def may_launch(values: Tensor) -> bool:
    """Whether a kernel that is no torch operator can take these values."""
    return not is_traced() and uses_triton(values)


_operator = partial(operator, is_plain=is_portable)


def _flow_shapes(
    rows: int, counts: Counts, form: Form, want: Sequence[bool], scale: Tensor | None
) -> list[Shape]:
    leaves, weights = Want(*want).widths(counts, form)
    return [(rows,), (rows, leaves), (rows if scale is None else 1, weights)]


@_operator(", bool[] want, Tensor? scale) -> (Tensor, Tensor, Tensor)", _flow_shapes)
def flows(
    circuit: AnyCircuit, factors: Factors, want: Sequence[bool], scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    want = want if isinstance(want, Want) else Want(*want)
    return _backend_for(circuit, factors).flows(circuit, factors, want, scale)


@_operator(") -> (Tensor, Tensor)", lambda rows, *_: [(rows,), (rows,)])
def mean_log(circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
    return _backend_for(circuit, factors).mean_log(circuit, factors)


@_operator(
    ", Tensor direction, Tensor scale) -> Tensor",
    lambda rows, counts, *_: [(rows, counts.one + counts.num_weights)],
)
def tangents(circuit: AnyCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
    return _backend_for(circuit, factors).tangents(circuit, factors, direction, scale)


@_operator(") -> (Tensor, Tensor)", lambda rows, counts, _: [(rows,), (rows, counts.num_variables)])
def best_state(circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
    log_value, states = _backend_for(circuit, factors).states(circuit, factors, None)
    return log_value, states[0]


@_operator(
    ", SymInt draws, Tensor nonce) -> (Tensor, Tensor)",
    lambda rows, counts, _, draws, __: [(rows,), (draws, rows, counts.num_variables)],
    row_axis=1,
)
def drawn_states(circuit: AnyCircuit, factors: Factors, draws: int, nonce: Tensor) -> tuple[Tensor, Tensor]:
    """`nonce` is a fresh random tensor, which stops the compiler from merging two calls."""
    return _backend_for(circuit, factors).states(circuit, factors, draws)


@_operator(
    ", SymInt k) -> (Tensor, Tensor)",
    lambda rows, counts, _, k: [(k, rows), (k, rows, counts.num_variables)],
    row_axis=1,
)
def best_states(circuit: AnyCircuit, factors: Factors, k: int) -> tuple[Tensor, Tensor]:
    if is_portable():
        return _PORTABLE.best_states(circuit, factors, k)
    if uses_triton(factors.template()):
        from neurosym.engine.gpu import taped

        return taped.best_states(circuit, factors, k)
    return ranking.best_states(circuit, factors, k)
