"""Tensors on the CPU that say that they are on "cuda", and keep its rules.

They cannot be mixed with others or seen as arrays, their fresh memory holds garbage, and what would wait for
the device raises when torch is told to. A graph replays the operators and launches that it has captured.
"""

import contextlib
import math
import time
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
#: Where a storage is. What torch makes inside an operator follows the tensors that it meets.
HOST, DEVICE, EITHER = "host", "device", "either"
GARBAGE = 0xFF  # as floats NaN, and as integers -1
UNFILLED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
state = SimpleNamespace(forbids_waits=False, graph=None, deadline=math.inf)


def storage_of(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with _disable_current_modes() if tensor.is_sparse else contextlib.nullcontext():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def place_of(tensor):
    has_storage = type(tensor) in (Tensor, torch.nn.Parameter)
    return getattr(storage_of(tensor), "place", HOST) if has_storage else HOST


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def put(tensor, place):
    storage_of(tensor).place = place
    return tensor


def check_time():
    if time.time() > state.deadline:
        state.deadline = math.inf
        pytest.skip("too long to simulate")


def wait(reason):
    if state.forbids_waits or state.graph:
        raise RuntimeError(f"{reason} waits for the device")


def enqueue(work):
    if state.graph:
        state.graph.steps.append(work)
    work()


def waits(operator, arguments, options):
    if operator.overloadpacket in INDEXING:
        indices, values = [each for each in arguments[1] if each is not None], arguments[2:3]
        if len(indices) == 1 and indices[0].dtype == torch.bool and values and not values[0].dim():
            return False  # It is a masked fill.
        return any(index.dtype == torch.bool or place_of(index) == HOST for index in indices)
    if operator.overloadpacket in (aten.repeat_interleave, aten.one_hot):
        return options.get("output_size") is None
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags))


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options, packet = options or {}, operator.overloadpacket
        given = tensors_in((arguments, options))
        places = [place_of(tensor) for tensor in given]
        place = DEVICE if DEVICE in places else EITHER if all(each == EITHER for each in places) else HOST
        check_time()
        if place == DEVICE:
            self._check(operator, arguments, options, given)
        if packet is aten.set_ or operator.is_view:
            return operator(*arguments, **options)
        if packet is aten.copy_ and places[0] != EITHER:
            place = places[0]
        result = operator(*arguments, **options)
        results = [put(each, place) for each in tensors_in(result)]
        if packet is aten._pack_padded_sequence:
            put(results[1], HOST)
        if packet in UNFILLED:
            result.untyped_storage().fill_(GARBAGE)
        elif state.graph and place != HOST:
            state.graph.record(operator, arguments, options, results)
        return result

    def _check(self, operator, arguments, options, given):
        on_host = [tensor for tensor in given if place_of(tensor) == HOST and tensor.dim()]
        if operator.overloadpacket in INDEXING and place_of(arguments[0]) != HOST:
            on_host = [tensor for tensor in on_host if not any(tensor is index for index in arguments[1])]
        if operator.overloadpacket is aten._pack_padded_sequence:  # It takes its lengths on the CPU.
            on_host = [] if on_host else given
        if on_host and operator.overloadpacket is aten.copy_:
            wait("a copy")
        elif on_host:
            shapes = [tuple(tensor.shape) for tensor in on_host]
            raise RuntimeError(f"{operator} got tensors on cuda:0 and on the CPU: {shapes}")
        if options.get("generator"):
            raise RuntimeError(f"{operator} got a generator on the CPU")
        if waits(operator, arguments, options):
            wait(operator)


class Graph:
    """Unlike a real one, it also runs its steps while it captures them."""

    def __init__(self):
        self.steps = []

    def record(self, operator, arguments, options, results):
        def step():
            fresh = tensors_in(operator(*arguments, **options))
            for old, new in zip(results, fresh, strict=True):
                old.data.copy_(put(new, place_of(old)))

        self.steps.append(step)

    @torch.no_grad()
    def replay(self):
        for step in self.steps:
            step()


@contextlib.contextmanager
def capturing(graph, stream=None):
    state.graph = graph
    try:
        yield
    finally:
        state.graph = None
