"""A chain's Triton kernels: in the interpreter and compiled without a GPU, and on one if it is there."""

import contextlib
import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
from oracle import assert_fits
from torch.testing import assert_close

import neurosym as ns
from neurosym import Automaton, pc
from neurosym.circuit.chain import ChainCircuit
from neurosym.engine.backend import LEAVES, LEAVES_AND_WEIGHTS, VALUE, WEIGHTS, Factors

pytest.importorskip("triton")
from neurosym.engine.gpu import step_launch, step_tables

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATTERN = "(a | b c)* c?"
LABELS, LENGTH = 3, 3
STATES = torch.tensor(list(itertools.product(range(LABELS + 1), repeat=LENGTH)))  # The last is a skip.


def small_chain():
    return ChainCircuit(Automaton.from_regex(PATTERN, list("abc")).link, LENGTH)


def small_factors(rows, weight_rows=1, dtype=torch.float64):
    """Any position may be skipped, or have a label."""
    leaves, weights = (
        torch.randn(rows, LENGTH * (LABELS + 1)),
        torch.randn(weight_rows, LABELS * (LABELS + 2)),
    )
    return Factors(leaves, weights, torch.full((rows, LENGTH), math.nan)).each(lambda m: m.to(dtype))


def uses():
    """How often each of `STATES` uses each leaf and each weight, and whether it is accepted."""
    automaton, weights, accepted = Automaton.from_regex(PATTERN, list("abc")), [], []
    for row in STATES.tolist():
        word = [state for state in row if state < LABELS]
        columns = [LABELS * a + b for a, b in itertools.pairwise([LABELS, *word])]
        columns += [LABELS * (LABELS + 1) + last for last in word[-1:]]
        weights.append(torch.tensor(columns).long().bincount(minlength=LABELS * (LABELS + 2)))
        accepted.append(automaton.accepts(["abc"[label] for label in word]))
    leaves = torch.nn.functional.one_hot(STATES).flatten(1)
    return leaves.double(), torch.stack(weights).double(), torch.tensor(accepted)


def scores(factors):
    """The log-value of each of `STATES`, `(rows, states)`."""
    *counts, accepted = uses()
    total = torch.zeros(len(factors.template()), len(STATES), dtype=torch.float64)
    for count, logs in zip(counts, factors.matrices, strict=False):
        if logs is not None:
            total += (count * logs[:, None]).where(count > 0, 0).sum(2)
    if factors.evidence is not None:
        accepted = accepted & ~((factors.evidence[:, None] - STATES).abs() > 0).any(2)
    return total.where(accepted, -math.inf)


def enumerated(factors):
    shares = scores(factors).softmax(1).nan_to_num(0)
    return [scores(factors).logsumexp(1), *(shares @ count for count in uses()[:2])]


def kernel_flows(factors, want=LEAVES_AND_WEIGHTS, scale=None):
    scale = None if scale is None else scale.to(DEVICE)
    flows = step_launch.flows(small_chain(), factors.each(lambda m: m.to(DEVICE)), want, scale)
    return [part.double().cpu() for part in flows]


def kernel_states(factors, draws):
    log_value, states = step_launch.states(small_chain(), factors.each(lambda m: m.to(DEVICE)), draws)
    return log_value.cpu(), states.long().cpu()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_flows_of_free_known_and_impossible_rows(dtype, tolerance):
    factors = small_factors(3, 3, dtype)
    factors.evidence[1, :2] = torch.tensor([1, LABELS])
    factors.evidence[2, :2] = torch.tensor([1, 0])
    factors.leaves[0, 1] = factors.weights[0, 0] = -math.inf
    expected = enumerated(factors)
    assert expected[0].isfinite().tolist() == [True, True, False]
    assert_close(kernel_flows(factors), expected, atol=tolerance, rtol=0)


def test_many_tiles_and_pieces_under_a_scale(monkeypatch):
    monkeypatch.setattr(step_tables, "LARGEST_TILE", 8)
    monkeypatch.setattr(step_launch, "WORKSPACE_ELEMENTS", 1)
    factors, scale = small_factors(2), torch.randn(2, 2).double()[:, 0]
    log_value, leaves, weights = enumerated(factors)
    expected = [log_value, leaves * scale[:, None], scale[None] @ weights]
    assert_close(kernel_flows(factors, scale=scale), expected)
    assert torch.equal(kernel_states(factors, None)[1][0], STATES[scores(factors).argmax(1)])


def test_factors_that_are_shared_absent_or_empty():
    leaves, weights, evidence, _ = small_factors(2)
    evidence[0, 1] = 2
    for factors in (Factors(leaves[:1], None, evidence), Factors(None, weights)):
        assert_close(kernel_flows(factors, VALUE)[0], enumerated(factors)[0])
    assert_close(kernel_flows(factors, WEIGHTS)[2], enumerated(factors)[2])
    assert not kernel_flows(Factors(leaves[:0], weights), scale=torch.ones(0).double())[2].any()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_factor_that_is_not_defined_spoils_its_row_alone():
    factors = small_factors(3, 3)
    factors.evidence[0, 0], factors.leaves[0, 1] = 0, math.inf  # The evidence rules this leaf out,
    factors.weights[1, LABELS] = math.nan  # and the rules this weight.
    for actual, expected in zip(kernel_flows(factors), enumerated(factors), strict=True):
        assert actual[:2].isnan().all()
        assert_close(actual[2], expected[2])


def test_masks_in_float32():
    factors = small_factors(2, dtype=torch.float32)
    leaves = factors.leaves.view(2, LENGTH, -1)
    leaves[0, 0, 0], leaves[0, 1] = -1e9, 0
    leaves[1, 1, 1] = -1e9  # The evidence leaves no other way to `c c`, at whose rounding flows still add up.
    factors.evidence[1] = torch.tensor([0, math.nan, 2])
    leaves[1, 1, [0, 3]] = -math.inf
    expected = enumerated(factors)
    leaves[0, 1] = -1e9
    assert_close(kernel_flows(factors)[1:], expected[1:], atol=1e-5, rtol=0)


def test_second_derivatives():
    factors, (leaves, weights, _) = small_factors(2), uses()
    factors.evidence[1, 1], factors.leaves[0, 0] = 2, -math.inf
    counts, shares = torch.cat([leaves, weights], 1), scores(factors).softmax(1)
    direction, scale = torch.randn(2, counts.shape[1]).double(), torch.randn(2, 1).double()
    along = direction @ counts.T
    expected = (shares * (along - (shares * along).sum(1, keepdim=True) + scale)) @ counts
    arguments = factors.each(lambda m: m.to(DEVICE)), direction.to(DEVICE), scale[:, 0].to(DEVICE)
    assert_close(step_launch.tangents(small_chain(), *arguments).cpu(), expected)


def test_best_paths_and_samples(monkeypatch):
    if DEVICE == "cpu":  # The interpreter is slow for each program.
        monkeypatch.setattr(step_tables, "PATH_TILE", 4096)
    factors = small_factors(2)
    factors.evidence[1, 1] = 2
    table = scores(factors)
    log_value, best = kernel_states(factors, None)
    assert_close((log_value, best[0]), (table.amax(1), STATES[table.argmax(1)]))
    log_value, samples = kernel_states(factors, 4_000_000 if DEVICE == "cuda" else 2000)
    assert_close(log_value, table.logsumexp(1))
    numbers = (samples * (LABELS + 1) ** torch.arange(LENGTH).flip(0)).sum(2)
    for row in range(2):
        assert_fits(numbers[:, row], table[row].softmax(0))


COMPILE_KERNELS = """
import sys, torch, triton
sys.path.append(sys.argv[1])
from compile_kernels import compile_instead
from simulated_gpu.launcher import Driver
from neurosym import Automaton
from neurosym.circuit.chain import ChainCircuit
from neurosym.engine.backend import LEAVES_AND_WEIGHTS, Factors
from neurosym.engine.gpu import step_launch

triton.runtime.driver.set_active(Driver())
step_launch.launch = compile_instead
chain = ChainCircuit(Automaton.from_regex("a* b", ["a", "b"]).link, 2)
factors = Factors(torch.zeros(1, chain.one, dtype=torch.float64))
step_launch.flows(chain, factors, LEAVES_AND_WEIGHTS, None)
step_launch.tangents(chain, factors, torch.zeros(1, 14).double(), torch.zeros(1).double())
for draws in (None, 1):
    step_launch.states(chain, factors, draws)
"""


def test_the_kernels_compile_for_a_real_gpu():
    command = [sys.executable, "-c", COMPILE_KERNELS, os.path.dirname(__file__)]
    subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, check=True)


def bio_tags(kinds):
    return ns.tagging(["O", *(f"{prefix}-{kind}" for kind in range(kinds) for prefix in "BI")])


def sparse_rules():
    """It counts the `a`s since the last `c`, so one node is reached from all others."""
    return Automaton(list("abc"), [[(n + 1) % 700, n, 0] for n in range(700)], 0, range(0, 700, 3))


def tagging_case(automaton, rows, length, device):
    torch.manual_seed(0)
    layer = ns.SequenceLayer(None, automaton)
    for parameter in layer.parameters():
        parameter.data.normal_()
    logits, mask = torch.randn(rows, length, len(automaton.labels)), torch.rand(rows, length) < 0.8
    y = layer(logits, mask).sample()
    y[::2, ::3] = -1
    return layer.to(device), logits.to(device).requires_grad_(), mask.to(device), y.to(device)


def queries(layer, logits, mask, y):
    dist = layer(logits, mask)
    log_prob, loss = dist.log_prob(y), ns.SemanticLoss(layer.automaton)(logits, mask=mask)
    entropy = dist.entropy()
    gradients = torch.autograd.grad((log_prob + entropy).mean() + loss, [logits, *layer.parameters()])
    return [part.detach() for part in (log_prob, loss, *gradients, entropy, dist.mean, dist.mode)]


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
class TestOnGpu:
    @pytest.mark.parametrize(
        ("rules", "rows", "length"),
        [(lambda: bio_tags(4), 2000, 20), (lambda: bio_tags(100), 40, 50), (sparse_rules, 20, 60)],
        ids=["9 labels", "201 labels", "sparse"],
    )
    def test_large_cases_give_the_cpus_numbers_and_the_same_bits(self, rules, rows, length):
        layer, logits, mask, y = tagging_case(rules(), rows, length, "cpu")
        expected = queries(layer.double(), logits.double(), mask, y)
        case = layer.float().cuda(), logits.cuda(), mask.cuda(), y.cuda()
        first = queries(*case)
        assert_close(first, expected, atol=1e-5, rtol=1e-5, check_device=False, check_dtype=False)
        torch.use_deterministic_algorithms(True)
        try:
            for _ in range(5):
                assert_close(queries(*case), first, atol=0, rtol=0)
        finally:
            torch.use_deterministic_algorithms(False)

    def test_a_new_length_waits_for_nothing(self):
        tags = bio_tags(4)
        warm, *cases = (tagging_case(tags, 8, length, "cuda") for length in (30, 1, 17, 64))
        queries(*warm)
        with no_waiting():
            for layer, logits, mask, y in cases:
                queries(layer, logits, mask, y)
                layer(logits, mask).sample((2,))

    def test_a_graph_follows_its_inputs_and_draws_anew(self):
        layer, logits, mask, _ = case = tagging_case(bio_tags(4), 8, 30, "cuda")
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            queries(*case), layer(logits, mask).sample()
        with torch.cuda.graph(graph, stream=side):
            captured, sample = queries(*case), layer(logits, mask).sample()
        logits.data.normal_()
        graph.replay()
        first = sample.clone()
        graph.replay()
        assert_close(captured, queries(*case), atol=0, rtol=0)
        assert not torch.equal(first, sample) and layer.automaton.satisfied(sample).all()

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_autocast_rounds_only_the_logits(self, dtype):
        layer, logits, mask, y = tagging_case(bio_tags(4), 8, 30, "cuda")
        with torch.autocast("cuda", dtype):
            actual = queries(layer, logits.to(dtype), mask, y)
        expected = queries(layer, logits.to(dtype).float(), mask, y)
        gradient, exact = actual.pop(2), expected.pop(2)  # of the logits, and so rounded like them
        assert_close(gradient.float(), exact, atol=2 * torch.finfo(dtype).eps * exact.abs().max(), rtol=0)
        assert_close(actual, expected)

    def test_indices_pass_two_billion(self):
        if torch.cuda.mem_get_info()[0] < 20e9:
            pytest.skip("needs 20 GB")
        chain = ChainCircuit(bio_tags(4).link, 1 << 10)
        leaves = torch.randn(2**31 // chain.one + 9, chain.one, device="cuda")
        whole, last = (
            step_launch.flows(chain, Factors(part), LEAVES, None) for part in (leaves, leaves[-2:])
        )
        assert_close([part[-2:] for part in whole], list(last), atol=0, rtol=0)

    def test_a_hidden_markov_model(self):
        rows = [torch.randint(5, (length,)).tolist() for length in torch.randint(1, 30, (200,))]
        first, gaps = pc.hmm(rows, 40, epochs=1), [[0, None, 2], [None], [3, 3, None, None]]
        rules = Automaton.from_regex(".* 0 .* 1", first.tokens)

        def results(device):
            model = pc.hmm(rows, like=first.to(device), valid=rows[:20], epochs=3)
            ahead, progress = model.lookahead(rules, 5), model.lookahead(rules, 5)([[0, 1], [2, 2]])
            assert rules.satisfied(ahead.sample(20)).all()
            assert (model.complete(gaps) != -1).all() and model.sample(2, 3).device.type == device
            return [
                *model.parameters(),
                *torch.autograd.grad(model.log_prob(rows).mean(), list(model.parameters())),
                *(model.log_prob(gaps), model.marginals(gaps), model.posterior(gaps).mode),
                *(ahead.log_probability, progress.log_next, progress.log_acceptance),
            ]

        on_gpu = results("cuda")
        assert_close(on_gpu, results("cpu"), atol=1e-4, rtol=1e-4, check_device=False)
        assert_close(on_gpu, results("cuda"), atol=0, rtol=0)
