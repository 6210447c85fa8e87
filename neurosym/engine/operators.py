"""Passes as torch operators, which `torch.compile`, `torch.export` and `torch.func` can trace."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.engine.backend import Counts, Factors, Form, check_factors
from neurosym.engine.carrying import circuit_of, packed
from neurosym.engine.constants import is_exporting, untraced
from neurosym.tensors import is_traced

Pass = TypeVar("Pass", bound=Callable[..., Any])
Result = TypeVar("Result")
Shape = Sequence[int]
# Exported graphs store these schemas, so they may only gain arguments that have defaults.
_HEAD = (
    "str key, Tensor? program, SymInt[] sizes, Tensor? leaves, Tensor? weights, Tensor? evidence, bool[] form"
)
_LEAVES, _WEIGHTS, _EVIDENCE = 3, 4, 5  # places among those arguments


def operator(
    signature: str, shapes: Callable[..., list[Shape]], is_plain: Callable[[], bool], row_axis: int = 0
) -> Callable[[Pass], Pass]:
    """Register a function of a circuit, its factors and more. Eager calls skip the slower operator.

    `signature` is the rest of its schema. `shapes` gives the results' shapes from the rows, the `Counts`, the
    form and the other arguments; `row_axis` is where those with several axes have their rows. While
    `is_plain()`, the function itself is exported.
    """

    def register(function: Pass) -> Pass:
        def run(key: str, program: Tensor | None, sizes: Shape, *arguments: Any) -> Any:
            leaves, weights, evidence, form, *rest = arguments
            circuit = circuit_of(key, program, Counts(*sizes).num_variables)
            factors = Factors(leaves, weights, evidence, Form(*form))
            check_factors(circuit, factors)
            return _returned([part.contiguous() for part in _listed(function(circuit, factors, *rest))])

        name = f"neurosym::{function.__name__}"
        traced = torch.library.custom_op(name, run, mutates_args=(), schema=f"({_HEAD}{signature}")

        @traced.register_fake
        def _(key: str, program: Tensor | None, sizes: Shape, *arguments: Any) -> Any:
            leaves, weights, evidence, form, *rest = arguments
            template = Factors(leaves, weights, evidence).template()
            sized = shapes(template.shape[0], Counts(*sizes), Form(*form), *rest)
            return _returned([template.new_empty(shape) for shape in sized])

        @traced.register_vmap
        def _(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
            return _over_rows(traced, info.batch_size, axes, arguments, row_axis)

        def call(circuit: AnyCircuit, factors: Factors, *rest: Any) -> Any:
            if not is_traced():
                return function(circuit, factors, *rest)
            program = None
            if is_exporting():
                if is_plain():
                    return function(circuit, factors.each(Tensor.detach), *rest)
                program = untraced(packed, circuit.key)
            sizes = [circuit.num_variables, circuit.one, circuit.num_weights]
            lists = [list(argument) if isinstance(argument, tuple) else argument for argument in rest]
            return traced(circuit.key, program, sizes, *factors.matrices, list(factors.form), *lists)

        return cast(Pass, call)

    return register


def _over_rows(
    traced: Callable[..., Any], copies: int, axes: Sequence[Any], arguments: Sequence[Any], row_axis: int
) -> Any:
    """For `vmap`: its axis folds into the rows, so that all is one pass."""
    stacks = {  # `(copies or 1, rows or 1, ...)`
        place: value[None] if axis is None else value.movedim(axis, 0)
        for place, (value, axis) in enumerate(zip(arguments, axes, strict=True))
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    rows = next((stack.shape[1] for stack in stacks.values() if stack.dim() > 1 and stack.shape[1] != 1), 1)
    folded, has_other_factors = list(arguments), _LEAVES in stacks or _EVIDENCE in stacks
    for place, stack in stacks.items():
        is_shared = place == _WEIGHTS and stack.shape[:2] == (1, 1) and has_other_factors
        if is_shared or stack.dim() == 1:
            folded[place] = stack[0]
        else:
            folded[place] = stack.expand(copies, rows, *stack.shape[2:]).flatten(0, 1)
    parts = _listed(traced(*folded))
    result_axes = [min(row_axis, part.dim() - 1) for part in parts]
    unfolded = [part.unflatten(axis, (copies, rows)) for part, axis in zip(parts, result_axes, strict=True)]
    return _returned(unfolded), _returned(result_axes)


def _listed(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _returned(parts: list[Result]) -> Result | tuple[Result, ...]:
    """An operator with one result returns no tuple."""
    return parts[0] if len(parts) == 1 else tuple(parts)
