"""The GPU's kernels for circuits: interpreted, compiled for an H100, and on a GPU if there is one."""

import copy
import math
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from oracle import all_states, assert_fits, index_of
from torch.distributions import kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode

import neurosym as ns
from neurosym import engine, pc
from neurosym.distributions import precision
from neurosym.distributions.softmaxes import log_softmax

pytest.importorskip("triton")

from neurosym.engine.gpu import taped, tiling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def loss_and_gradient(constraint, logits):
    logits = logits.detach().requires_grad_()
    losses = ns.SemanticLoss(constraint, "none")(logits)
    return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]


def on_both(query, logits):
    """From the kernels, and from the CPU in float64."""
    with ns.use_backend("triton"):
        actual = [each.cpu() for each in query(logits.to(DEVICE))]
    return actual, [theirs.to(ours) for ours, theirs in zip(actual, query(logits.double()), strict=True)]


def test_the_kernels_compile_for_a_real_gpu():
    script = Path(__file__).with_name("compile_kernels.py")
    subprocess.run([sys.executable, script], env={**os.environ, "TRITON_INTERPRET": "0"}, check=True)


@pytest.mark.skipif(DEVICE == "cuda" or not shutil.which("cc"), reason="it replaces a GPU, and compiles C")
@pytest.mark.parametrize(
    "test",
    [
        "simulated_gpu/planted_faults.py",
        "test_gpu.py::test_every_tiling_gives_the_same_answers[4-256-3]",
        "test_gpu_chains.py::TestOnGpu::test_a_graph_follows_its_inputs_and_draws_anew",
    ],
)
def test_on_a_simulated_gpu(test):
    """`make gpu-simulation` runs all the others there too."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulated_gpu", "--patience=300", test]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if " skipped" in done.stdout:
        pytest.skip("this Triton uses instructions that the simulation lacks")


class Kernels(TorchDispatchMode):
    """The operators that would start a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if not (operator.is_view or "empty" in operator.__name__):
            self.names.append(operator.__name__)
        return operator(*arguments, **(options or {}))


def test_a_loss_with_its_gradient_is_one_launch_and_six_torch_kernels(monkeypatch):
    loss, launches = ns.SemanticLoss(ns.permutation(3)), []
    logits = torch.randn(8, 9, device=DEVICE, requires_grad=True)
    monkeypatch.setattr(taped, "launch", lambda *arguments, **_: launches.append(arguments))
    with ns.use_backend("triton"):
        loss(logits)
        launches.clear()
        with Kernels() as kernels:
            torch.autograd.grad(loss(logits), logits)
    assert len(launches) == 1 and len(kernels.names) <= 6, kernels.names


def test_each_row_gets_the_arithmetic_that_it_needs():
    """One block has rows that are nearly satisfied, ordinary, too unlikely for plain numbers, and masked."""
    rules, signs = (
        ns.exactly(2, 6) & ns.at_least(1, ["x4", "x5", "x6"]),
        torch.tensor([1.0, -1, -1, 1, -1, -1]),
    )
    logits = torch.randn(6) + torch.stack([20 * signs, 0 * signs, 500 + 0 * signs, 0 * signs, 0 * signs])
    logits[3:, :3] = torch.tensor([[1e9], [1e30]])
    (losses, gradient), (exact, expected) = on_both(lambda z: loss_and_gradient(rules, z), logits)
    torch.testing.assert_close(losses, exact, rtol=1e-6, atol=0)
    errors = (gradient - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors < torch.tensor([1e-6, 1e-6, 1e-6, 1e-6, 1e-3])).all(), errors


@pytest.mark.parametrize("clauses", [[[1]], [[1, -1]], [[1], [-2]]])
def test_circuits_with_nothing_to_add(clauses):
    rules = ns.Constraint.from_clauses(clauses, 2)

    def queries(logits):
        dist = ns.ConstrainedBernoulli(rules, logits)
        return *loss_and_gradient(rules, logits), dist.mean, dist.mode

    torch.testing.assert_close(*on_both(queries, torch.randn(2, 2)))


def test_masks_and_infinities_are_tamed_as_on_the_cpu():
    logits = torch.tensor([[0.5, -1e38, 3e20, math.inf], [1e9, -math.inf, math.nan, 2], [3e9, -4e9, 0, 1]])
    actual, expected = on_both(lambda z: (precision.tamed(z), *precision.finite(z)), logits)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_softmax_takes_infinities_as_on_the_cpu(dtype):
    inf, lowest = math.inf, torch.finfo(dtype).min
    rows = [[0.5, -1, 2], [inf, 3, -inf], [inf, inf, 0], [-inf] * 3, [lowest, 0, -inf], [lowest] * 3]
    logits = torch.tensor([*rows, [math.nan, 0, 1]], dtype=dtype)
    with ns.use_backend("triton"):
        actual = log_softmax(logits.to(DEVICE))
    torch.testing.assert_close(actual.cpu(), log_softmax(logits), equal_nan=True)


@pytest.mark.parametrize("block", [1, 4, 16])
def test_flows_added_up_over_blocks_and_teams(block, monkeypatch):
    circuit = ns.exactly(2, 4).circuit.with_edge_weights()
    monkeypatch.setattr(tiling, "tiling_for", lambda *_: tiling.Tiling(block, 32 // block, 1, 2, 1))
    weights, scale = torch.randn(1, circuit.size), torch.rand(5)

    def totals(leaves):
        factors = engine.Factors(leaves, weights.to(leaves))
        return engine.total_flows(circuit, factors, scale, engine.LEAVES_AND_WEIGHTS)

    torch.testing.assert_close(*on_both(totals, torch.randn(5, 8)))


def test_deterministic_algorithms_change_nothing():
    rules, logits = ns.exactly(1, 3), torch.randn(2, 3, device=DEVICE)
    with ns.use_backend("triton"):
        expected = loss_and_gradient(rules, logits)
        with switched(torch.use_deterministic_algorithms, True, False):
            actual = loss_and_gradient(rules, logits)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_draws_are_in_proportion():
    """On a GPU there are enough to catch one logit that is off by 1%."""
    logits, states = torch.tensor([0.3, -1.0, 1.0]), all_states(3)
    with ns.use_backend("triton"):
        dist = ns.ConstrainedBernoulli(ns.at_most(2, 3), logits.to(DEVICE))
        samples = index_of(dist.sample((4_000_000 if DEVICE == "cuda" else 60,)))

    def table(logits):
        odds = (states @ logits.double()).exp() * (states.sum(1) <= 2)
        return odds / odds.sum()

    assert_fits(samples, table(logits))
    for bias in 0.01 * torch.eye(3) if DEVICE == "cuda" else ():
        with pytest.raises(AssertionError):
            assert_fits(samples, table(logits + bias))


@needs_gpu
@pytest.mark.parametrize("rows", [1, 33, 1024])
@pytest.mark.parametrize("build", [lambda: ns.cell_path(10, 10), lambda: ns.exactly(20, 1500)])
def test_large_circuits_have_no_races(build, rows):
    constraint = build()

    def queries(logits):
        dist = ns.ConstrainedBernoulli(constraint, logits)
        assert constraint.satisfied(dist.sample((2,))).all()
        return *loss_and_gradient(constraint, logits), dist.mean, dist.entropy(), dist.mode, *dist.topk(4)

    logits = torch.randn(rows, len(constraint.outputs))
    first, expected = on_both(queries, logits)
    torch.testing.assert_close(first, expected, rtol=1e-5, atol=1e-5)
    for _ in range(5):
        torch.testing.assert_close(queries(logits.cuda()), first, rtol=0, atol=0, check_device=False)


@needs_gpu
@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("threads", [256, 1024])
@pytest.mark.parametrize("block", [1, 4, 16])
def test_every_tiling_gives_the_same_answers(block, threads, members, monkeypatch):
    """The interpreter runs one program at a time, so its teams cannot meet."""

    def fixed(count, rounds, rows, rows_that_fit, processors, keep):
        teams = math.ceil(rows / block) if keep else 2
        return tiling.Tiling(block, threads // block, threads // 32, teams, members)

    def queries(logits):
        dist = ns.ConstrainedBernoulli(rules, logits.requires_grad_())
        [of_entropy] = torch.autograd.grad(dist.entropy().sum(), logits)
        return *loss_and_gradient(rules, logits), of_entropy, dist.mode

    monkeypatch.setattr(tiling, "tiling_for", fixed)
    width = 5 * threads // (2 * block)  # Each member then has some of the work.
    rules, logits = ns.exactly(2, width), torch.randn(2 * block + 1, width) - 5
    logits[0] += 100  # It needs a second turn, in logarithms.
    torch.testing.assert_close(*on_both(queries, logits))


@needs_gpu
def test_rows_without_a_state_are_marked():
    rules = ns.Constraint.parse("input c\n(a | b) & c")
    logits, given = torch.tensor([[1.0, -1], [1, -1], [math.nan, 0]]).cuda(), torch.tensor([[1], [0], [1]])
    dist = ns.ConstrainedBernoulli(rules, logits, given)
    assert dist.mode.tolist() == dist.topk(2)[0][0].tolist() == [[1, 0], [-1, -1], [-1, -1]]
    assert (dist.sample()[1:] == -1).all()
    with pytest.raises(ValueError, match="-1"):
        rules.frame(dist.mode)


NAMED = "output a, b: 0..3\noutput big: 0..99\ninput c\na + b = 3 | on\nc -> a != 0 & big = 7"
TREE = {"b": "a", "c": "a", "d": "c"}
HEADS = {
    "independent": lambda: ns.SemanticProbabilisticLayer(8, ns.permutation(4)),
    "local": lambda: ns.SemanticProbabilisticLayer(8, ns.permutation(4), q="local"),
    "mixture": lambda: ns.SemanticProbabilisticLayer(8, ns.permutation(4), 3),
    "named": lambda: ns.SemanticProbabilisticLayer(8, ns.Constraint.parse(NAMED)),
    "taxonomy": lambda: ns.TaxonomyLayer(8, TREE),
}


def layer_queries(name):
    layer, x = HEADS[name]().cuda(), torch.randn(32, 8, device="cuda")
    given = [torch.ones(32, 1, device="cuda")] if name == "named" else []
    y = layer(x, *given).sample()

    def queries():
        dist = layer(x, *given)
        smooth, states = [dist.log_prob(y), dist.mean], [dist.decode(), dist.condition(y).sample()]
        if name != "mixture":
            smooth += [dist.entropy(), kl_divergence(dist, layer(2 * x, *given))]
            states += dist.topk(3)
        total = sum(each.square().sum() for each in smooth)
        return [each.detach() for each in (*smooth, *states, *torch.autograd.grad(total, layer.parameters()))]

    return queries


def loss_queries():
    named, plain = ns.Constraint.parse(NAMED), ns.permutation(4)
    given, mask = torch.ones(32, 1, device="cuda"), torch.rand(32, device="cuda") < 0.8
    logits = [torch.randn(32, rules.width, device="cuda", requires_grad=True) for rules in (named, plain)]
    losses = [(kind(named), kind(plain)) for kind in (ns.SemanticLoss, ns.EntropyLoss)]

    def queries():
        total = sum(first(logits[0], given) + second(logits[1], mask=mask) for first, second in losses)
        return [total.detach(), *torch.autograd.grad(total, logits)]

    return queries


def model_queries():
    rows = torch.randint(3, (200, 6))
    model, evidence = pc.chow_liu(rows).cuda(), rows.float().where(rows > 0, math.nan).cuda()

    @torch.no_grad()
    def queries():
        dist = model(evidence)
        return [model().log_prob(evidence), dist.mean, dist.mode, dist.entropy(), *dist.topk(2)]

    return queries


@pytest.fixture(params=[*HEADS, "losses", "model"])
def queries(request):
    others = {"losses": loss_queries, "model": model_queries}
    return others[request.param]() if request.param in others else layer_queries(request.param)


@contextmanager
def switched(switch, on, off):
    switch(on)
    try:
        yield
    finally:
        switch(off)


@needs_gpu
def test_warm_queries_neither_wait_nor_vary(queries):
    expected = queries()
    with switched(torch.cuda.set_sync_debug_mode, "error", "default"):
        again = queries()
    with switched(torch.use_deterministic_algorithms, True, False):
        deterministic = queries()
    torch.testing.assert_close(again, expected, rtol=0, atol=0)
    torch.testing.assert_close(deterministic, expected)


@needs_gpu
def test_queries_are_captured_in_a_graph(queries):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        expected = queries()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = queries()
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


@needs_gpu
def test_a_graph_of_a_large_circuit_draws_anew():
    constraint = ns.cell_path(10, 10)
    dist = ns.ConstrainedBernoulli(constraint, torch.randn(2, 100, device="cuda"))
    dist.sample()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = dist.sample()
    drawn = [graph.replay() or captured.clone() for _ in range(2)]
    assert constraint.satisfied(torch.stack(drawn)).all() and not torch.equal(*drawn)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["independent", "local", "mixture"])
def test_a_layer_under_autocast(name, dtype):
    layer, x = HEADS[name](), torch.randn(16, 8)
    on_gpu = copy.deepcopy(layer).cuda()
    with torch.autocast("cuda", dtype):
        dist = on_gpu(x.cuda())
        states = torch.stack([dist.decode(), dist.sample()])
        log_probs = dist.log_prob(states)
    log_probs.sum().backward()
    assert layer.constraint.satisfied(states).all() and on_gpu.gate.weight.grad.isfinite().all()
    torch.testing.assert_close(log_probs.cpu(), layer(x).log_prob(states.cpu()), rtol=0, atol=0.05)


@needs_gpu
def test_predictions_are_explained_from_tensors_on_the_device():
    rows, weights = torch.randint(2, (200, 5)), torch.randn(5)

    def answers(device):
        model, row = pc.chow_liu(rows).to(device), rows[0].to(device)
        predictor = pc.linear(weights.to(device), -0.1, like=model)
        return pc.expectation(model(), predictor).cpu(), pc.sufficient_explanation(model, predictor, row)

    torch.testing.assert_close(answers("cuda"), answers("cpu"))


@needs_gpu
def test_a_compiled_loss():
    loss, logits = ns.SemanticLoss(ns.permutation(4)), torch.randn(8, 16, device="cuda", requires_grad=True)
    values = [each(logits) for each in (torch.compile(loss, fullgraph=True), loss)]
    torch.testing.assert_close(*[(value, torch.autograd.grad(value, logits)) for value in values])
