"""The simulation must find these faults, or its passing would show nothing."""

import pytest
import torch
import triton
import triton.language as tl

from neurosym.engine.gpu.launching import launch

SIZE = tl.constexpr(128)


@triton.jit
def reverse(values, table, WAITS: tl.constexpr):
    place = tl.arange(0, SIZE)
    tl.store(table + place, tl.load(values + place))
    if WAITS:
        tl.debug_barrier()
    tl.store(values + place, tl.load(table + SIZE - 1 - place))


@triton.jit
def write_own_number(result):
    tl.store(result, tl.program_id(0))


def test_a_missing_barrier():
    values, table = torch.arange(SIZE.value, device="cuda"), torch.empty(SIZE.value, device="cuda").long()
    launch(reverse, (1,), values, table, WAITS=True)
    assert values.tolist() == list(reversed(range(SIZE.value)))
    with pytest.raises(RuntimeError, match="order of the threads"):
        launch(reverse, (1,), values, table, WAITS=False)


def test_two_blocks_that_write_one_place():
    with pytest.raises(RuntimeError, match="order of the threads"):
        launch(write_own_number, (2,), torch.zeros(1, device="cuda"))


def test_a_place_past_the_end():
    values, table = (torch.arange(size, device="cuda") for size in (SIZE.value, SIZE.value - 1))
    with pytest.raises(RuntimeError, match="outside the tensors"):
        launch(reverse, (1,), values, table, WAITS=True)


def test_tensors_on_both_devices():
    values = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="on cuda:0 and on the CPU"):
        values + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()
    assert values.new_empty(2).isnan().all()


@pytest.mark.parametrize(
    "waiting",
    [torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: x[[0]], lambda x: bool(x[0])],
)
def test_a_wait_during_a_capture(waiting):
    values = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="waits for the device"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        waiting(values)
