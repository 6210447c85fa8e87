"""The GPU's kernels for dense circuits. Without a GPU, they run in Triton's interpreter."""

import importlib
import math
import os
import subprocess
import sys

import pytest
import torch
from oracle import assert_fits

import neurosym as ns
from neurosym import engine, pc
from neurosym.circuit.dense import DenseCircuit
from neurosym.engine import matmul
from neurosym.pc.checks import all_states
from neurosym.pc.learn import fitting
from neurosym.pc.model import log_softmaxes

tl = pytest.importorskip("triton.language")
dense_launch = importlib.import_module("neurosym.engine.gpu.dense_launch")

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, for log(0).

STATES = [3, 2, 19, 2]
INPUTS = [("input", variable) for variable in range(4)]
PAIR = [*INPUTS[:2], ("sum", [[0]]), ("hadamard", [[1, 2]])]
SHAPES = {
    "tree": [*INPUTS, ("sum", [[0]]), ("product", [[4, 1]]), ("hadamard", [[2, 5]]), ("hadamard", [[3, 6]])],
    "mixture": [
        *INPUTS,
        ("product", [[0, 1]]),
        ("product", [[2, 3]]),
        *[("product", [[4, 5]])] * 2,
        ("sum", [[6], [7]]),
    ],
    # Regions and a product with several parents, two inputs on one variable, and several partitions.
    "shared": [
        *INPUTS,
        ("input", 2),
        ("product", [[0, 1]]),
        ("hadamard", [[2, 3], [4, 3]]),
        ("kronecker", [[5, 2]]),
        ("kronecker", [[5, 6], [7, 3]]),
    ],
}


def use_tiles(monkeypatch, rows):
    """The interpreter's time goes by blocks, so it gets one for each tile."""
    chain, square = dense_launch.Blocks(16, rows, 16, 64), dense_launch.Blocks(16, 16, rows, 4)
    monkeypatch.setattr(
        dense_launch, "tuning", lambda *_: dense_launch.Tuning(chain, chain, square, square, chain)
    )
    monkeypatch.setattr(dense_launch.dense_blocks, "TILE", tl.constexpr(rows))


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    for module in (matmul, fitting):
        monkeypatch.setattr(module, "runs_kernels", lambda values: values.device.type == DEVICE)
    if not HAS_GPU:
        use_tiles(monkeypatch, 16)


def random_factors(circuit, rows, spread=1.0):
    """In float64, with values that float32 holds too."""
    weights = log_softmaxes(spread * torch.randn(circuit.num_weights), circuit.groups)
    evidence = (torch.rand(rows, circuit.num_variables) * torch.tensor(circuit.cardinalities)).floor()
    evidence[torch.rand(evidence.shape) < 0.3] = math.nan
    return engine.Factors(None, weights[None], evidence).each(torch.Tensor.double)


def assert_same_flows(circuit, factors, want, dtype, tolerance):
    scale = torch.randn(len(factors.template())).double()
    with ns.use_backend("reference"):
        expected = engine.total_flows(circuit, factors, scale, want)
    actual = engine.total_flows(circuit, factors.each(lambda matrix: matrix.to(DEVICE, dtype)), scale, want)
    assert {part.dtype for part in actual} == {dtype}
    actual = [part.cpu().double() for part in actual]
    torch.testing.assert_close(actual, list(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("shape", "has_leaves"), [("tree", False), ("mixture", False), ("shared", False), ("shared", True)]
)
def test_flows_are_those_of_the_expanded_circuit(shape, has_leaves):
    circuit = DenseCircuit(STATES, 3, SHAPES[shape])
    factors = random_factors(circuit, 9)
    factors.evidence[:4, 2] = torch.tensor([19, -1, 0.5, math.inf])  # No variable has these states.
    if has_leaves:
        factors = factors._replace(leaves=torch.randn(9, circuit.one).double())
    want = engine.LEAVES_AND_WEIGHTS if has_leaves else engine.WEIGHTS
    assert_same_flows(circuit, factors, want, torch.float32, 1e-5)


@pytest.mark.parametrize(("dtype", "spread", "tolerance"), [("float32", 100, 3e-4), ("float64", 1e4, 1e-9)])
def test_extreme_and_zero_weights_are_exact(dtype, spread, tolerance):
    circuit = DenseCircuit([3, 2], 3, PAIR)
    factors = random_factors(circuit, 8, spread)
    factors.weights[0, ::7] = -math.inf
    assert_same_flows(circuit, factors, engine.LEAVES_AND_WEIGHTS, getattr(torch, dtype), tolerance)


def test_wide_regions_and_a_batch_in_pieces(monkeypatch):
    monkeypatch.setattr(dense_launch, "_table_bytes", lambda device: 1)
    circuit = DenseCircuit([17, 2], 17, PAIR)
    rows = dense_launch.dense_blocks.TILE.value + 2
    assert_same_flows(circuit, random_factors(circuit, rows), engine.WEIGHTS, torch.float64, 1e-10)


def test_a_root_that_is_an_input_without_evidence_or_rows():
    circuit = DenseCircuit([3], 2, INPUTS[:1])
    factors = random_factors(circuit, 0)
    for evidence in (None, factors.evidence):
        assert_same_flows(circuit, factors._replace(evidence=evidence), engine.WEIGHTS, torch.float64, 1e-10)


def test_samples_follow_the_posterior(monkeypatch):
    if not HAS_GPU:
        use_tiles(monkeypatch, 4096)
    circuit, draws = DenseCircuit(STATES, 3, SHAPES["shared"]), 400_000 if HAS_GPU else 4096
    model = pc.ProbabilisticCircuit(circuit, circuit.groups, 2 * torch.randn(circuit.num_weights))
    evidence, states = torch.tensor([math.nan, 1, math.nan, math.nan]), all_states(circuit.cardinalities)
    with ns.use_backend("reference"):
        posterior = model(evidence).log_prob(states).exp().detach().double()
    samples = model.to(DEVICE)(evidence).sample((draws,)).cpu()
    assert_fits((samples[:, None] == states).all(-1).byte().argmax(1), posterior)


@pytest.mark.parametrize("pseudocount", [0, 0.3])
def test_the_fused_update_is_the_plain_one(pseudocount, monkeypatch):
    circuit = DenseCircuit([600, 2, 3, 2], 3, SHAPES["tree"])
    model = pc.ProbabilisticCircuit(circuit, circuit.groups, torch.randn(circuit.num_weights))
    weights, flows = model.log_weights().detach().to(DEVICE), torch.rand(circuit.num_weights, device=DEVICE)
    weights[1], flows[:2] = -math.inf, 0  # The first node has a zero weight, and no flow.
    weights[0], weights[3] = 0, -200  # The last underflows, and is still no zero.
    results = []
    for least in (math.inf, 0):
        monkeypatch.setattr(fitting, "_FUSED_WEIGHTS", least)
        results.append(weights.clone())
        fitting._maximise(model, results[-1], flows.clone(), pseudocount, 0.4)
    torch.testing.assert_close(*results)


COMPILE_KERNELS = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type
from neurosym import engine
from neurosym.circuit.dense import DenseCircuit
from neurosym.engine.gpu import dense_launch, dense_update, launching

compiled = set()

def launch(kernel, grid, *arguments, **constants):
    options = {name: constants.pop(name) for name in list(constants) if name not in kernel.arg_names}
    options |= launching.OPTIONS
    kinds = ["i32" if type(each) is int else mangle_type(each) for each in arguments]
    signature = dict(zip(kernel.arg_names, kinds)) | dict.fromkeys(constants, "constexpr")
    if kernel not in compiled:
        source = ASTSource(kernel, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm["cubin"]
        compiled.add(kernel)

dense_launch.launch = dense_update.launch = launch
dense_launch._splits = lambda device, dtype: True
circuit = DenseCircuit([4], 4, [("input", 0), ("sum", [[0]])])
factors = engine.Factors(None, torch.zeros(1, circuit.num_weights))
dense_launch.flows(circuit, factors, engine.WEIGHTS, None)
dense_launch.draw(circuit, factors)
dense_update.blend(torch.zeros(2, 512), torch.zeros(2, 512), 0.1, 0.5)
assert len(compiled) == 8
"""


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile them")
def test_the_kernels_compile_for_a_real_gpu():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", COMPILE_KERNELS], env=environment, check=True)


def wide_model(kind, units):
    data = (torch.rand(700, 1) * 20 + torch.rand(700, 36) * 20).floor()
    data[torch.rand(data.shape) < 0.1] = math.nan
    if kind == "hclt":
        return pc.hclt(data, units, states=40, seed=0), data
    return pc.poon_domingos(data, (6, 6), units, patch=2, states=40, seed=0), data


def queries(model, x):
    """Likelihoods, their gradient, marginals, counts and samples."""
    logs = model().log_prob(x)
    [gradient] = torch.autograd.grad(logs.sum(), model.logits)
    with torch.no_grad():
        dist, weights = model(x), model.log_weights()
        counts = fitting.expected_counts(model, weights, x, torch.ones_like(logs)).flows
        _, samples = engine.drawn_states(model.circuit, dist.factors(), 2)
        return logs.detach(), gradient, dist.leaf_probabilities(), counts, samples


@needs_gpu
@pytest.mark.parametrize(("kind", "units"), [("hclt", 20), ("hclt", 160), ("poon_domingos", 20)])
def test_wide_models_match_the_cpu_and_never_wait_or_vary(kind, units):
    model, x = wide_model(kind, units)
    expected = [part.float() for part in queries(model.double(), x.double())[:4]]
    model, x = model.float().cuda(), x.cuda()
    torch.manual_seed(0)
    first = queries(model, x)
    torch.testing.assert_close([part.cpu() for part in first[:4]], expected, atol=1e-3, rtol=1e-4)
    for dtype in (torch.bfloat16, torch.float16):
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(dtype == torch.float16)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.autocast("cuda", dtype):
                again = queries(model, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.use_deterministic_algorithms(False)
        torch.testing.assert_close(again, first, atol=0, rtol=0)


@needs_gpu
def test_queries_are_captured():
    model, x = wide_model("hclt", 20)
    model, x, graph, stream = model.cuda(), x.cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        queries(model, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = queries(model, x)
    x.copy_(x.flip(0))
    graph.replay()
    torch.testing.assert_close(captured[:4], queries(model, x)[:4], atol=0, rtol=0)
    samples = captured[4].clone()
    graph.replay()
    assert ((samples == x) | x.isnan()).all() and not torch.equal(samples, captured[4])


@needs_gpu
def test_em_follows_the_cpu_and_gives_the_same_bits():
    histories, logits = [], []
    for device in ("cpu", "cuda", "cuda"):
        torch.manual_seed(0)
        model, x = wide_model("hclt", 20)
        history = pc.fit_em(model.to(device), x, epochs=3, batch_size=128, seed=0)
        histories.append([epoch["train"] for epoch in history])
        logits.append(model.logits)
    assert histories[1] == pytest.approx(histories[0], rel=1e-5)
    assert torch.equal(logits[1], logits[2])
