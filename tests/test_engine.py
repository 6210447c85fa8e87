import math

import pytest
import torch
from oracle import random_constraint

import neurosym as ns
from neurosym import engine
from neurosym.engine import levelwise
from neurosym.engine.cpu import launch as cpu
from neurosym.engine.cpu import plain_launch


@pytest.fixture(params=["shortcut", "passes"])
def either_route(request, monkeypatch):
    if request.param == "passes":
        monkeypatch.setattr(plain_launch, "_MOST_INNER_SLOTS", -math.inf)


def loss_and_gradient(constraint, logits):
    logits = logits.detach().requires_grad_()
    losses = ns.SemanticLoss(constraint, "none")(logits)
    return losses.detach().cpu(), torch.autograd.grad(losses.sum(), logits)[0].cpu()


def on_reference(constraint, logits):
    with ns.use_backend("reference"):
        return [x.to(logits.dtype) for x in loss_and_gradient(constraint, logits.cpu().double())]


@pytest.mark.parametrize("rows", [0, 1, 7, 16, 17, 100])
@pytest.mark.parametrize(
    "build", [lambda: ns.cell_path(9, 9), lambda: ns.exactly(20, 300), lambda: ns.permutation(6)]
)
def test_tiles_and_threads_on_large_circuits(build, rows, two_threads, either_route):
    constraint = build()
    logits = 3 * torch.randn(rows, len(constraint.outputs))
    torch.testing.assert_close(
        loss_and_gradient(constraint, logits), on_reference(constraint, logits), rtol=1e-4, atol=1e-5
    )


def test_samples_do_not_depend_on_threads(two_threads):
    dist, drawn = ns.ConstrainedBernoulli(ns.permutation(7), torch.randn(500, 49)), []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        drawn.append(dist.sample((2,)))
    assert torch.equal(*drawn)


def test_a_batch_beyond_the_workspace_goes_in_pieces(backend, device, monkeypatch):
    constraint, logits = ns.exactly(2, 4), torch.randn(3, 4, device=device)
    expected = on_reference(constraint, logits)
    monkeypatch.setattr(levelwise, "WORKSPACE_ELEMENTS", 80)
    monkeypatch.setattr(plain_launch, "_MOST_INNER_SLOTS", -math.inf)
    monkeypatch.setattr(cpu, "_WORKSPACE_BYTES", 100)
    if backend == "triton":
        monkeypatch.setattr("neurosym.engine.gpu.tiling.WORKSPACE_SLOTS", 80)
    torch.testing.assert_close(loss_and_gradient(constraint, logits), expected)
    assert torch.equal(
        ns.ConstrainedBernoulli(constraint, logits).mode > 0, logits > logits.median(1, True)[0]
    )


def test_nan_and_impossible_rows_stay_in_their_rows(backend, device):
    logits = torch.tensor([[0, 0, math.nan], [math.inf, math.inf, 0], [0, 0, 0]], device=device)
    losses, gradient = loss_and_gradient(ns.exactly(1, 3), logits)
    torch.testing.assert_close(losses, torch.tensor([math.nan, math.inf, math.log(8 / 3)]), equal_nan=True)
    torch.testing.assert_close(gradient[1:], torch.tensor([[0.0] * 3, [1 / 6] * 3]))


def test_the_engine_refuses_factors_that_do_not_fit():
    circuit = random_constraint(0, 5)[0].circuit
    for factors in [
        (torch.zeros(2, 7),),
        (torch.zeros(2, 5), None, torch.zeros(3, 5)),
        (torch.zeros(2, 5).half(),),
    ]:
        with pytest.raises(ValueError, match=r"fit|float"):
            engine.log_value(circuit, engine.Factors(*factors))
