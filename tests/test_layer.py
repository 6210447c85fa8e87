"""The loss and the layer as modules, in whatever training loop users have."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import neurosym as ns
from neurosym import SemanticProbabilisticLayer as Layer

RULES = "a | b | c\nx -> ~a\nexactly(1, b, d, e)\nf <-> a & c"


@pytest.fixture(params=["independent", "local", "mixture", "product", "classes"])
def layer(request):
    constraint = ns.Constraint.parse(RULES, inputs=["x"])
    options = {
        "local": {"q": "local"},
        "mixture": {"components": 2},
        "product": {"q": ns.hidden_tree(constraint, 2)},
        "classes": {"classes": 3},
    }.get(request.param, {})
    if "classes" in options:
        constraint = ns.Constraint.parse("x -> a | d", outputs=list("abcdef"), inputs=["x"])
    return Layer(4, constraint, **options)


X, GIVEN = torch.linspace(-2, 2, 20).view(5, 4), torch.tensor([[0.0], [1], [0], [1], [1]])


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_copies_and_checkpoints(layer, monkeypatch):
    expected, state = layer(X, GIVEN).mean, through_a_file(nn.Sequential(layer).state_dict())
    monkeypatch.setattr(ns.Constraint, "compile", None)
    blank = copy.deepcopy(layer)
    blank.gate.reset_parameters()
    nn.Sequential(blank).load_state_dict(state)
    for twin in (blank, pickle.loads(pickle.dumps(layer)), Layer.from_state_dict(state, "0.")):
        assert torch.equal(twin(X, GIVEN).mean, expected)


def test_another_models_weights_are_refused():
    ours, theirs = Layer(4, ns.exactly(1, 3)), Layer(4, ns.exactly(2, 3))
    before = ours.gate.weight.clone()
    with pytest.raises(ValueError, match="other rules"):
        ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours.gate.weight, before)


def test_the_same_rules_in_another_circuit_load():
    first, second = (
        Layer(4, ns.Constraint.parse("exactly(1, a, b, c)", order=list(o)), q="local") for o in ("abc", "cab")
    )
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(X).mean, second(X).mean)


def test_dtypes_and_autocast(layer):
    y = layer(X, GIVEN).decode()
    expected = layer(X, GIVEN).log_prob(y)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            log_probs = layer(X, GIVEN).log_prob(y)
        log_probs.sum().backward()
        torch.testing.assert_close(log_probs, expected, atol=0.05, rtol=0)
        assert layer.gate.weight.grad.isfinite().all()
    assert layer.double()(X.double(), GIVEN).log_prob(y).dtype == torch.float64
    torch.testing.assert_close(layer.half()(X.half(), GIVEN).log_prob(y), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["numba", "reference"])
def test_training_after_inference_mode(layer, name):
    with ns.use_backend(name):
        with torch.inference_mode():
            dist = layer(X, GIVEN)
            y, mean = dist.sample(), dist.mean
        dist = layer(X, GIVEN)
        (dist.log_prob(y.clone()).sum() + dist.mean.square().sum()).backward()
        assert torch.equal(dist.mean, mean) and layer.gate.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(layer, reentrant):
    y = layer(X, GIVEN).sample()

    def gradient(wrap):
        x = X.clone().requires_grad_()
        wrap(lambda x: layer(x, GIVEN).log_prob(y).sum(), x).backward()
        return x.grad

    torch.testing.assert_close(
        gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), gradient(lambda f, x: f(x))
    )


def test_torch_compile(layer):
    torch.compiler.reset()
    y, semantic = layer(X, GIVEN).sample(), ns.SemanticLoss(layer.constraint)

    def step(x):
        dist = layer(x, GIVEN[: len(x)])
        loss = dist.log_prob(y[: len(x)]).sum() + dist.mean.square().sum()
        return (
            loss + semantic(x.repeat(1, 2)[:, :6], GIVEN[: len(x)]),
            dist.decode(),
            dist.sample((20,)),
            dist.sample((20,)),
        )

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for rows in (5, 3):
        x = X[:rows].clone().requires_grad_()
        actual, expected = compiled(x), step(x)
        torch.testing.assert_close(actual[:2], expected[:2])
        torch.testing.assert_close(torch.autograd.grad(actual[0], x), torch.autograd.grad(expected[0], x))
        assert not torch.equal(actual[2], actual[3])


def test_torch_compile_with_inductor():
    constraint, z = ns.exactly(2, 5), torch.randn(6, 5, requires_grad=True)
    semantic = ns.SemanticLoss(constraint)

    def loss(z):
        return semantic(z) + ns.ConstrainedBernoulli(constraint, z).entropy().mean()

    results = [
        (value := f(z), torch.autograd.grad(value, z)) for f in (torch.compile(loss, fullgraph=True), loss)
    ]
    torch.testing.assert_close(*results)


def test_several_threads(two_threads):
    semantic, batches = ns.SemanticLoss(ns.permutation(7), "none"), torch.randn(24, 300, 49)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(semantic, batches))), semantic(batches))


PROCESSES = """
import sys, torch, torch.distributed as dist, neurosym as ns
import torch._dynamo  # If DDP imports it later, it keeps the group alive, whose threads may abort the exit.

semantic = ns.SemanticLoss(ns.permutation(7), "none")
batches = torch.linspace(-2, 2, 4 * 300 * 49).view(4, 300, 49)

def loss_in_worker(batch):
    return semantic(batch)

def train(rank, address):
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    torch.manual_seed(0)
    layer = ns.SemanticProbabilisticLayer(3, ns.Constraint.parse("a -> b"), q="local")
    x = torch.randn(2, 4, 3)
    expected = torch.autograd.grad(layer(x).log_prob(torch.ones(2)).mean(), layer.gate.weight)[0]
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(x[rank]).log_prob(torch.ones(2)).mean().backward()
    torch.testing.assert_close(layer.gate.weight.grad, expected)
    del model  # If it outlives the group, torch joins gloo's threads with the GIL held, and may deadlock.
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.set_num_threads(2)
    expected = semantic(batches)
    loader = torch.utils.data.DataLoader(batches, None, num_workers=2, collate_fn=loss_in_worker)
    assert torch.equal(torch.stack(list(loader)), expected)
    torch.multiprocessing.spawn(train, [sys.argv[1]], nprocs=2)
"""


def test_data_loader_workers_and_ddp(write, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    subprocess.run(
        [sys.executable, write("script.py", PROCESSES), (tmp_path / "store").as_uri()],
        check=True,
        timeout=120,
    )


def test_a_gate_of_ones_own():
    def gate(width):
        return nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, width))

    layer = Layer(4, ns.permutation(3), q="local", gate=gate)
    assert torch.equal(Layer.from_state_dict(layer.state_dict(), gate=gate)(X).mean, layer(X).mean)
    with pytest.raises(ValueError, match="emitted 3 values"):
        Layer(4, ns.permutation(3), gate=lambda width: nn.Linear(4, 3))(X)
    with pytest.raises(ValueError, match="bottleneck"):
        Layer(10**6, ns.permutation(8), q="local")


def test_an_incompatible_q_says_why():
    first, second = (ns.Constraint.parse("exactly(2, a, b, c, d)", order=list(o)) for o in ("abcd", "cabd"))
    with pytest.raises(ns.IntractableError, match=r"\{c\} \| \{a, b, d\}.*\{a\} \| \{b, c, d\}"):
        Layer(4, first, q=ns.hidden_tree(second))


def test_init_bias_starts_at_the_label_frequencies():
    rules = ns.hierarchy({"cat": "animal", "dog": "animal", "pug": "dog"})
    labels = ns.ConstrainedBernoulli(rules, torch.tensor([0.5, -1, 1, -2])).sample((500,))
    layer = Layer(4, rules, q="local")
    layer.init_bias(labels, pseudocount=1e-6)
    torch.testing.assert_close(layer(torch.zeros(4)).mean, labels.mean(0))
