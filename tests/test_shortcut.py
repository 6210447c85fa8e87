"""The losses in plain float64 on the CPU, and the threads that all CPU kernels share."""

import itertools
import math
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

import neurosym as ns
from neurosym.engine import dispatch
from neurosym.engine.cpu import threads

MIXED = """
output sale: bool
output size: {S, M, XL}
output side: {left, right}
output new, unused: bool
input season: 0..2
input member: bool
sale -> size != XL or member
season = 1 -> new and side = left
size = S or side = right or season != 0
"""


@pytest.fixture
def without_passes(monkeypatch):
    for name in ("flows", "mean_log"):
        monkeypatch.setattr(dispatch, name, None)


def with_gradient(loss, logits, *given):
    logits = logits.detach().requires_grad_()
    value = loss(logits, *given)
    return value.detach(), torch.autograd.grad(value.sum(), logits)[0]


def mixed_states(logits, given):
    """Each state's log-probability `(..., states)`, and whether it keeps the rules."""
    sale, size, side, new, unused = logits.double().split([1, 3, 2, 1, 1], -1)
    sale, new, unused = (logsigmoid(torch.cat([-z, z], -1)) for z in (sale, new, unused))
    size, side, (season, member) = size.log_softmax(-1), side.log_softmax(-1), given[..., None].unbind(-2)
    a, b, c, d, e = torch.cartesian_prod(*map(torch.arange, (2, 3, 2, 2, 2))).T
    holds = (
        ((member == 1) | (a == 0) | (b != 2))
        & ((season != 1) | ((d == 1) & (c == 0)))
        & ((season != 0) | (b == 0) | (c == 1))
    )
    return sale[..., a] + size[..., b] + side[..., c] + new[..., d] + unused[..., e], holds


def semantic_loss_of(logs, holds):
    """From the states that break the rules where those are the lighter, so that no digit is lost."""
    kept, broken = (logs.exp() * holds).sum(-1), (logs.exp() * ~holds).sum(-1)
    return -torch.where(kept < 0.5, kept.log(), (-broken.clamp(max=0.75)).log1p())


def entropy_of(logs, holds):
    given_the_rules = logs.where(holds, -1e300).log_softmax(-1)
    return -(given_the_rules.exp() * given_the_rules.where(holds, 0)).sum(-1)


def mixed_by_enumeration(logits, given):
    return semantic_loss_of(*mixed_states(logits, given))


def some_inputs(*batch):
    return torch.stack([torch.randint(3, batch), torch.randint(2, batch)], -1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("size", [1, 10, 60])
@pytest.mark.parametrize("inputs", [(7, 5), (7, 1), ()])
def test_sigmoids_softmaxes_and_inputs(inputs, size, dtype, tolerance, without_passes):
    logits, given = size * torch.randn(7, 5, 8, dtype=dtype), some_inputs(*inputs)
    found = with_gradient(ns.SemanticLoss(ns.Constraint.parse(MIXED), "none"), logits, given)
    losses, gradient = with_gradient(mixed_by_enumeration, logits, given)
    torch.testing.assert_close(found[0], losses.to(dtype), rtol=tolerance, atol=1e-15)
    largest = gradient.abs().amax(-1, keepdim=True)
    assert ((found[1] - gradient).abs() <= tolerance * largest + 1e-15).all()


def assert_rows_match(found, expected, tolerance):
    """Losses and their gradients. Float64 adds up the logs of a few dozen probabilities to 1e-13."""
    torch.testing.assert_close(found[0].double(), expected[0].double(), rtol=tolerance, atol=1e-13)
    errors, sizes = (found[1] - expected[1]).abs().flatten(1), expected[1].abs().flatten(1)
    assert (errors <= tolerance * sizes.amax(1, keepdim=True) + 1e-13).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.float64, 1e-11)])
@pytest.mark.parametrize("size", [1, 10, 40])
def test_the_entropy_of_sigmoids_softmaxes_and_inputs(size, dtype, tolerance, without_passes):
    logits, given = size * torch.randn(35, 8, dtype=dtype), some_inputs(35)
    loss = ns.EntropyLoss(ns.Constraint.parse(MIXED), "none")
    found = with_gradient(loss, logits, given)
    assert_rows_match(found, with_gradient(lambda z: entropy_of(*mixed_states(z, given)), logits), tolerance)
    assert loss(logits, given).equal(found[0])


AUTOMATA = {
    "tags": lambda: ns.tagging(["O", "B-X", "I-X", "B-Y", "I-Y"]),
    "counting": lambda: ns.Automaton.from_regex("(a* b a* b)* a* c?", ["a", "b", "c", "unused"]),
    "anything": lambda: ns.Automaton.from_regex(".*", ["a", "b"]),
    "one label": lambda: ns.Automaton.from_regex("a*", ["a"]),
}


def sequences_by_enumeration(of_states, automaton, logits, mask):
    losses = []
    for row, is_counted in zip(logits.double(), mask, strict=True):
        logs = row[is_counted].log_softmax(-1)
        every = list(itertools.product(range(len(automaton.labels)), repeat=len(logs)))
        holds = torch.tensor([automaton.accepts([automaton.labels[i] for i in labels]) for labels in every])
        of_labels = logs[torch.arange(len(logs)), torch.tensor(every, dtype=torch.long)]
        losses.append(of_states(of_labels.sum(-1), holds))
    return torch.stack(losses)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.float64, 1e-11)])
@pytest.mark.parametrize(
    ("kind", "of_states"), [(ns.SemanticLoss, semantic_loss_of), (ns.EntropyLoss, entropy_of)]
)
@pytest.mark.parametrize("name", AUTOMATA)
def test_sequences_whose_padding_holds_anything(name, kind, of_states, dtype, tolerance, without_passes):
    automaton, mask = AUTOMATA[name](), torch.rand(36, 4) < 0.8
    mask[0] = False
    logits = torch.logspace(0, 1.5, 36)[:, None, None] * torch.randn(36, 4, len(automaton.labels))
    logits = logits.where(mask[..., None], torch.tensor([math.nan, math.inf, -math.inf, 1e38])[:, None]).to(
        dtype
    )
    loss = kind(automaton, "none")
    for own, own_mask in ((logits, mask), (logits[mask.all(1)], None)):
        is_counted = torch.ones(own.shape[:-1], dtype=bool) if own_mask is None else own_mask
        expected = with_gradient(partial(sequences_by_enumeration, of_states, automaton), own, is_counted)
        assert_rows_match(with_gradient(partial(loss, mask=own_mask), own), expected, tolerance)


@pytest.mark.parametrize("kind", [ns.SemanticLoss, ns.EntropyLoss])
@pytest.mark.parametrize("length", [300, 5000])
def test_long_sequences_on_both_sides_of_where_float64_underflows(kind, length, two_threads):
    automaton = AUTOMATA["tags"]()
    logits, mask = torch.randn(2, 20, length, 5, dtype=torch.float64), torch.rand(length) < 0.9
    logits[:, :, ~mask] = math.nan
    found = with_gradient(partial(kind(automaton, "none"), mask=mask), logits)

    def by_the_distribution(z):
        dist = ns.ConstrainedSequence(automaton, z[:, :, mask].log_softmax(-1))
        return dist.entropy() if kind is ns.EntropyLoss else -dist.log_partition

    torch.testing.assert_close(found, with_gradient(by_the_distribution, logits))


def test_second_derivatives_of_padded_sequences():
    logits, mask = torch.randn(2, 3, 5, dtype=torch.float64), torch.tensor([[1, 0, 1], [1, 1, 1]]).bool()
    logits[0, 1] = math.nan
    loss = partial(ns.SemanticLoss(AUTOMATA["tags"]()), mask=mask)
    assert torch.autograd.gradgradcheck(loss, logits.requires_grad_())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("batch", [(), (1,), (33,), (40, 50)])
def test_reductions_and_upstream_gradients(batch, reduction, without_passes, two_threads):
    logits, given = torch.randn(*batch, 8), some_inputs(*batch)
    loss, reduce = ns.SemanticLoss(ns.Constraint.parse(MIXED), reduction), getattr(torch, reduction)
    found = with_gradient(lambda z: 3 * loss(z, given), logits)
    expected = with_gradient(lambda z: 3 * reduce(mixed_by_enumeration(z, given)).float(), logits)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(3 * loss(logits, given), expected[0])


def test_one_row_of_logits_under_many_inputs():
    logits, given = torch.randn(8), some_inputs(6)
    found = ns.SemanticLoss(ns.Constraint.parse(MIXED), "none")(logits, given)
    torch.testing.assert_close(found, mixed_by_enumeration(logits, given).float())


@pytest.mark.parametrize("nats", [600, 644, 645, 700, 750, 5000])
@pytest.mark.parametrize("row", [0, 2999])
def test_a_row_around_where_float64_underflows(row, nats, two_threads):
    logits = torch.randn(3000, 4, dtype=torch.float64)
    logits[row] -= nats / 4
    losses, gradient = with_gradient(ns.SemanticLoss(ns.exactly(4, 4), "none"), logits)
    torch.testing.assert_close(losses, -logsigmoid(logits).sum(-1), rtol=1e-12, atol=0)
    torch.testing.assert_close(gradient, -(-logits).sigmoid())


@pytest.mark.parametrize(
    "column",
    [[math.inf, 0, 0], [math.inf, math.inf, 0], [-math.inf, 0, 1], [-math.inf] * 3, [math.nan, 0, 0]],
)
def test_softmaxes_of_logits_that_are_not_finite(column):
    logits, given = torch.randn(20, 8), some_inputs(20)
    logits[17, 1:4] = torch.tensor(column)
    loss = ns.SemanticLoss(ns.Constraint.parse(MIXED), "none")
    found = loss(logits, given)
    with ns.use_backend("reference"):
        torch.testing.assert_close(found, loss(logits, given), equal_nan=True)


@pytest.mark.parametrize(("text", "expected"), [("a | ~a", 0), ("a", math.log(2))])
def test_circuits_without_a_choice(text, expected, without_passes):
    loss, gradient = with_gradient(ns.SemanticLoss(ns.Constraint.parse(text)), torch.zeros(3, 1))
    assert loss.item() == pytest.approx(expected)
    torch.testing.assert_close(gradient, torch.full((3, 1), -1 / 6 if expected else 0.0))


def test_second_derivatives_keep_their_inputs_and_call_hooks_once():
    logits, given, seen = torch.randn(4, 8, dtype=torch.float64, requires_grad=True), some_inputs(4), []
    own_given = given.double()
    losses = ns.SemanticLoss(ns.Constraint.parse(MIXED), "none")(logits, own_given)
    own_given.zero_()
    with logits.register_hook(seen.append):
        [found] = torch.autograd.grad(losses.sum(), logits, create_graph=True)
    assert len(seen) == 1
    [expected] = torch.autograd.grad(mixed_by_enumeration(logits, given).sum(), logits, create_graph=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), logits) for each in (found, expected))
    )


@pytest.mark.parametrize("flushes", [False, True])
def test_the_callers_rounding_is_left_as_it_was(flushes):
    smallest = sys.float_info.min
    if not torch.set_flush_denormal(flushes):
        pytest.skip("this processor has no such setting")
    try:
        ns.SemanticLoss(ns.exactly(1, 3))(torch.zeros(3))
        is_flushed = smallest / 2 == 0
    finally:
        torch.set_flush_denormal(False)
    assert is_flushed == flushes


def large_queries(_=None):
    """Lists, which pass between processes more simply than tensors."""
    torch.set_num_threads(2)
    rules, logits = ns.exactly(40, 90), torch.from_numpy(np.random.default_rng(0).normal(size=(300, 90)))
    dist = ns.ConstrainedBernoulli(rules, logits)
    return [ns.SemanticLoss(rules, "none")(logits).tolist(), dist.log_partition.tolist()]


def test_a_plain_pool_and_concurrent_callers_give_the_same_bits(two_threads, monkeypatch):
    expected = large_queries()
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(large_queries, range(6))) == [expected] * 6
        monkeypatch.setattr(threads, "_team", lambda _: callers)
        assert large_queries() == expected


def team_and_results():
    return isinstance(threads._team(multiprocessing.current_process().pid), int), large_queries()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs fork, and torch with GNU OpenMP")
@pytest.mark.parametrize(("method", "has_openmp"), [("spawn", True), ("fork", False)])
def test_in_a_child_process(method, has_openmp, two_threads):
    expected = large_queries()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(team_and_results).get(120) == (has_openmp, expected)


def test_a_thread_that_runs_out_of_memory_is_an_error(two_threads):
    @threads.Threaded
    def allocate(part, sizes):
        sizes[part[0]] = np.ones(sizes[part[0]]).sum()

    with pytest.raises(MemoryError):
        allocate(threads.Split(rows=2, rows_each=1, parts=2), np.array([1, 2**58]))
