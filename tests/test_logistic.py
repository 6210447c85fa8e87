"""Logistic circuits: their splits, and that the circuit is the function that was fitted."""

import copy

import numpy as np
import pytest
import torch
from oracle import circuit_values
from sklearn.datasets import load_digits

from neurosym import FormatError, pc
from neurosym.circuit import Builder, Vtree
from neurosym.circuit.forcing import edges_force_apart
from neurosym.circuit.structure import properties
from neurosym.pc import checks
from neurosym.pc.checks import all_states
from neurosym.pc.learn import logistic_flows, logistic_layout
from neurosym.pc.learn.logistic_flows import Features
from neurosym.pc.learn.logistic_layout import Layout, image_vtree

STATES = all_states([2] * 9)


def random_vtree(rng, count):
    vtree, nodes = Vtree(count), list(range(count))
    while len(nodes) > 1:
        rng.shuffle(nodes)
        nodes.append(vtree.join(nodes.pop(), nodes.pop()))
    return vtree


def products(conjunctions, x):
    return torch.stack([x[:, list(each)].prod(1) for each in conjunctions], 1)


@pytest.mark.parametrize("seed", range(6))
def test_conjunctions_become_a_deterministic_circuit(seed):
    rng, block = np.random.default_rng(seed), 2 + seed % 3
    layout = Layout(random_vtree(rng, 9), block)
    wanted = [tuple(sorted(rng.choice(9, size, replace=False).tolist())) for size in rng.integers(1, 4, 40)]
    admitted = [each for each in wanted if layout.admit(each)]
    weights = torch.tensor(rng.normal(size=(len(admitted), 1)))
    circuit, terms = layout.circuit(admitted, weights)
    assert len(admitted) < len(wanted) and max(map(len, admitted)) > 1
    assert all(properties(circuit).values()) and circuit.size <= 2 * 9 + 8 * 2**block
    weighted = circuit.with_edge_weights()
    assert (circuit_values(weighted, STATES, torch.ones(circuit.size).double()) == 1).all()  # one way each
    logits = circuit_values(weighted, STATES, terms[:, 0].exp()).log()
    torch.testing.assert_close(logits, products(admitted, STATES) @ weights[:, 0])


def test_every_split_that_fits_is_an_option():
    rng = np.random.default_rng(0)
    layout = Layout(random_vtree(rng, 9), 3)
    for pair in [(0, 1), (2, 5), (3, 4), (6, 8)]:
        layout.admit(pair)
    singles = [(variable,) for variable in range(9)]
    offered = {
        (own, other) for (own,), places, _ in layout.options(singles) for other in layout.order[places]
    }
    pairs = [(a, b) for a in range(9) for b in range(9) if a != b]
    assert {pair for pair in pairs if copy.deepcopy(layout).admit(pair)} <= offered < {*pairs}


@pytest.mark.parametrize("is_binary", [True, False])
def test_sparse_and_dense_flows_give_the_same_products(is_binary, monkeypatch):
    monkeypatch.setattr(logistic_flows, "_FLOWS_AT_ONCE", 100)
    torch.manual_seed(0)
    x = (torch.rand(70, 4) < 0.4) * (1.0 if is_binary else torch.rand(70, 4))
    features, weights, of_rows = Features(x), torch.randn(7, 3), torch.randn(70, 3)
    features.extend([(0,), (1,), (2,), (3,)])
    features.extend([(0, 1), (1, 2, 3), (0, 1, 2, 3)])
    flows = products(features.conjunctions, x)
    torch.testing.assert_close(features.times(weights), flows @ weights)
    torch.testing.assert_close(features.totals(of_rows), flows.T @ of_rows)


def test_splits_join_the_far_ends_of_the_vtree():
    x = np.random.default_rng(0).integers(2, size=(600, 40))
    y = x[:, 1] ^ x[:, 38]
    fitted = pc.LogisticCircuit(rounds=1, splits=1).fit(x[:400], y[:400])
    assert fitted.conjunctions_[40:] == [(1, 38)] and fitted.score(x[400:], y[400:]) == 1


def test_a_file_gives_the_logits_of_an_image_classifier(tmp_path, monkeypatch):
    monkeypatch.delattr(checks, "product")  # Squaring such a circuit would take most of the time.
    x, y = load_digits(return_X_y=True)
    x = x / 16
    fitted = pc.LogisticCircuit(2, 60, block=4, max_iter=20, image=(8, 8), threshold=0).fit(x[:600], y[:600])
    pc.write_logistic_circuit(fitted, tmp_path / "a.circuit", tmp_path / "a.vtree")
    loaded = pc.read_logistic_circuit(tmp_path / "a.circuit", tmp_path / "a.vtree")
    assert len(fitted.conjunctions_) > 150
    for rows in (x[600:650], x[600:650].round()):
        np.testing.assert_allclose(loaded.decision_function(rows), fitted.decision_function(rows), atol=1e-9)


def random_circuit(rng, count):
    """Each variable joins the earlier ones in a few nodes, whose edges may or may not overlap."""
    builder = Builder(count)
    nodes = [builder.one]
    for variable in range(count):
        own = [builder.leaf(variable, 0), builder.leaf(variable, 1), builder.free(variable)]
        pairs = [(a, b) for a in own for b in set(nodes)]
        choices = [rng.permutation(len(pairs))[: rng.integers(1, 4)] for _ in range(4)]
        nodes = [builder.node([pairs[choice] for choice in chosen]) for chosen in choices]
    return builder.build(nodes[-1], deterministic=False)


def test_determinism_against_enumeration():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(600):
        circuit = random_circuit(rng, 3)
        is_deterministic = bool(circuit_values(circuit, all_states([2] * 3)).max() == 1)
        assert checks.is_deterministic(circuit, []) == is_deterministic
        outcomes.add((edges_force_apart(circuit), is_deterministic))
    assert outcomes == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("D 4 2 2 (0 2 1) (0 2 1)", "must be deterministic"),
        ("D 4 2 2 (0 2 1) (1 3 nan)", "line 5: .*one number for each output"),
        ("D 4 2 1 (0 2 1 1)", "line 5: .*one number for each output"),
        ("D 4 2 1 (0 2 x)", "line 5: .*could not convert"),
        ("D 4 2 2 (0 2 1) (1 3)", "line 5: malformed"),
        ("D 4 2 1 (0 9 1)", "line 5: node '9' is not defined"),
        ("D 4 2 1 (0 1 1)", "line 5: .*do not follow the vtree"),
        ("", "does not cover all 2 variables"),
    ],
)
def test_a_damaged_file_says_what_is_wrong(last, message, write):
    vtree = write("a.vtree", "vtree 3\nL 0 1\nL 1 2\nI 2 0 1\n")
    path = write("a.circuit", f"T 0 0 1 1\nF 1 0 1 1\nT 2 1 2 1\nF 3 1 2 1\n{last}\nB 0\n")
    with pytest.raises(FormatError, match=message):
        pc.read_logistic_circuit(path, vtree)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (7, 2), (13, 6)])
def test_an_image_vtree_has_each_pixel_once(shape):
    assert sorted(image_vtree(*shape).in_order()[::2]) == list(range(shape[0] * shape[1]))


def test_a_large_block_cannot_exhaust_memory(monkeypatch):
    monkeypatch.setattr(logistic_layout, "_MOST_ADDED_EDGES", 200)
    x = np.random.default_rng(0).integers(2, size=(200, 31))
    fitted = pc.RegressionCircuit(2, 100, block=30, max_iter=4, threshold=0).fit(x[:, 1:], x[:, 0])
    assert 200 < fitted.circuit_.size <= 200 + 3 * 30


@pytest.mark.parametrize("name", ["rounds", "splits", "alpha", "block", "max_iter"])
def test_a_negative_setting_is_named(name):
    with pytest.raises(ValueError, match=name):
        pc.LogisticCircuit(**{name: -1}).fit([[0], [1]], [0, 1])


def test_splits_must_be_significant():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (2000, 8))
    y = np.where(rng.random(2000) < 0.3, rng.integers(0, 2, 2000), x[:, 1] ^ x[:, 6])
    careful, greedy = (pc.LogisticCircuit(threshold=threshold).fit(x, y) for threshold in (15, 0))
    assert careful.conjunctions_[8:] == [(1, 6)]
    assert len(greedy.conjunctions_) > 100
