"""Starting Triton kernels. For a small circuit, that takes longer than running them."""

import inspect
import math
from collections.abc import Callable, Hashable
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

INFINITY = tl.constexpr(math.inf)
#: A product that is fused into a sum across threads leaves each its own rounding, and any of them may write.
OPTIONS = {"enable_fp_fusion": False}
_INT32_END = 1 << 31
_INTERPRETED_PROCESSORS = 1
#: The kernels from `unspecialized`, and what each has compiled to.
_compiled: dict[Callable[..., None], dict[Hashable, "triton.compiler.CompiledKernel"]] = {}


def unspecialized(function: Callable[..., None]) -> "triton.JITFunction":
    """`triton.jit`, without variants for aligned pointers or round numbers. Its constants come last.

    It compiles fewer times, and `launch` starts it without Triton's inspection of each argument.
    """
    parameters = inspect.signature(function).parameters.values()
    variable = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    _compiled[function] = {}
    return triton.jit(function, do_not_specialize=variable)


def launch(
    kernel: "triton.JITFunction", grid: tuple[int, ...], *arguments: Tensor | float, **constants: Hashable
) -> None:
    """Run on the device of the first argument. `constants` may include options, such as `num_warps`."""
    first = arguments[0]
    assert isinstance(first, Tensor)
    if 0 in grid:
        return
    device, variants = first.get_device(), _compiled.get(kernel.fn)
    if first.is_cuda and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, *arguments, **constants)
    if variants is None or not first.is_cuda:
        kernel[grid](*arguments, **constants, **OPTIONS)
        return
    types = [each < _INT32_END if type(each) is int else getattr(each, "dtype", None) for each in arguments]
    key = (device, *types, *constants.items())
    if key not in variants:
        variants[key] = kernel[grid](*arguments, **constants, **OPTIONS)
        return
    in_order = [constants[name] for name in kernel.arg_names[len(arguments) :]]
    variants[key][(*grid, 1, 1)](*arguments, *in_order)


@cache
def processors(device: torch.device) -> int:
    """How many multiprocessors the device has."""
    if device.type != "cuda":
        return _INTERPRETED_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def by_rows(matrix: Tensor) -> tuple[Tensor, int]:
    """A matrix as kernels take it, with the distance between its rows: 0 if one row stands for all."""
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0) if matrix.shape[0] > 1 else 0


def scratch(size: int | tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Memory that a kernel writes before it reads. Under deterministic algorithms, `empty` would fill it."""
    if not torch.are_deterministic_algorithms_enabled():
        return like.new_empty(size, dtype=dtype)
    shape = (size,) if isinstance(size, int) else size
    storage = torch.UntypedStorage(math.prod(shape) * dtype.itemsize, device=like.device)
    return like.new_empty(0, dtype=dtype).set_(storage).resize_(shape)
