"""Mixtures, pruning and growing of dense models, against their circuits edge by edge."""

import math

import numpy as np
import pytest
import torch
from oracle import all_positions, assert_fits, circuit_values, index_of
from sklearn.metrics import mutual_info_score
from torch.testing import assert_close

import neurosym as ns
from neurosym import engine, pc
from neurosym.circuit.dense import DenseCircuit
from neurosym.pc.learn import statistics

STATES = [2, 3, 2, 30]
DATA = (torch.rand(200, 4, generator=torch.Generator().manual_seed(0)) * torch.tensor(STATES)).floor()
EVERY_ROW = all_positions(STATES)
STRUCTURES = {
    "hclt": lambda seed: pc.hclt(DATA[seed::2], 3, states=STATES, seed=seed),
    "rat_spn": lambda seed: pc.rat_spn(DATA, 2, depth=2, repetitions=2, states=STATES, seed=seed),
    "poon_domingos": lambda seed: pc.poon_domingos(DATA, (2, 2), 2, patch=2, states=STATES, seed=seed),
}


@pytest.fixture(params=STRUCTURES)
def learn(request):
    return lambda seed=0: STRUCTURES[request.param](seed).double()


def probabilities(model):
    """By the oracle, after a check that the model is dense and that its own answers agree."""
    assert isinstance(model.circuit, DenseCircuit)
    table = circuit_values(model.circuit.expanded(), EVERY_ROW, model.log_weights().exp())
    assert_close(model().log_prob(EVERY_ROW).exp(), table)
    return table


def test_a_mixture_is_the_weighted_average(learn):
    members = [learn(0), learn(1), learn(0)]
    expected = 0.25 * probabilities(members[0]) + 0.75 * probabilities(members[1])
    assert_close(probabilities(pc.mixture(members, [1, 3, 0])), expected)


def test_growing_without_noise_keeps_the_distribution(learn):
    model = learn()
    grown = pc.grow(model, noise=0)
    assert grown.circuit.units == 2 * model.circuit.units
    assert_close(probabilities(grown), probabilities(model))


def test_pruning_drops_the_edges_of_least_flow_and_em_leaves_them_out(tmp_path):
    model = STRUCTURES["hclt"](0).double()
    logs = model.log_weights().detach().requires_grad_()
    circuit_values(model.circuit.expanded(), DATA, logs.exp()).log().sum().backward()
    is_inner = torch.ones(len(logs), dtype=torch.bool)
    for step in model.circuit.steps:
        is_inner[step.weights] = step.kind != "input"
    pruned = pc.prune(model, DATA, 0.5)
    is_dropped = pruned.logits == -math.inf
    assert is_dropped.sum() == is_inner.sum() // 2
    assert logs.grad[is_dropped].max() <= logs.grad[is_inner & ~is_dropped].min()
    assert pc.prune(pruned, DATA, 0.2).logits.isinf().sum() > is_dropped.sum()

    pc.fit_em(pruned, DATA, epochs=2)
    pruned.save(tmp_path / "pruned.circuit")
    assert torch.equal(pc.load(tmp_path / "pruned.circuit").logits == -math.inf, is_dropped)
    table = probabilities(pruned).detach()
    assert table.sum().item() == pytest.approx(1)
    assert_fits(index_of(pruned().sample((20_000,)), STATES), table)


def test_each_node_keeps_an_edge(learn):
    bare = pc.prune(pc.prune(learn(), DATA, 1), DATA[:1], 1)
    assert probabilities(bare).sum().item() == pytest.approx(1)


@pytest.mark.parametrize("gap", [10, 200, 2000])
def test_a_pruned_edge_to_by_far_the_likeliest_child_loses_nothing(gap):
    circuit = DenseCircuit([2], 2, [("input", 0), ("sum", [[0]])])
    logits = torch.tensor([0, -gap, -gap, 0, -math.inf, 0])
    model = pc.ProbabilisticCircuit(circuit, circuit.groups, logits)
    assert model().log_prob(torch.zeros(1)).item() == pytest.approx(-gap, abs=1e-4)
    factors = engine.Factors(None, model.log_weights()[None].detach(), torch.zeros(1, 1))
    flows = engine.total_flows(circuit, factors, torch.ones(1), engine.WEIGHTS).weights
    assert_close(flows[0], torch.tensor([0.0, 0, 1, 0, 0, 1]))


@pytest.mark.parametrize("stray", [None, 30, -1, 0.5, math.nan])
def test_looked_up_states_have_the_flows_of_the_expanded_circuit(learn, stray):
    model, evidence, scale = learn(), DATA.double(), torch.randn(len(DATA)).double()
    if stray is not None:
        evidence[0, 3] = stray
    factors = engine.Factors(None, model.log_weights()[None].detach(), evidence)
    with ns.use_backend("reference"):
        expected = engine.total_flows(model.circuit, factors, scale, engine.WEIGHTS)
    assert_close(list(engine.total_flows(model.circuit, factors, scale, engine.WEIGHTS)), list(expected))


def test_mutual_information_of_rows_that_are_mostly_zero(monkeypatch):
    monkeypatch.setattr(statistics, "_WIDE", 0)
    rng = np.random.default_rng(0)
    codes = (rng.integers(1, 4, (300, 5)) * (rng.random((300, 1)) < 0.2)).astype(np.int8)
    codes[:, 2] = 0
    expected = [[mutual_info_score(first, second) for first in codes.T] for second in codes.T]
    np.testing.assert_allclose(statistics.mutual_information(codes), expected, atol=1e-6)
