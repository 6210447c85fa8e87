"""Questions to Bayesian and Markov networks, against enumeration and against pgmpy."""

import math
import pickle
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from small_networks import enumerated, random_network, spin_glass

import neurosym as ns
from neurosym import pc
from neurosym.pc.bayes import planner


def some(rng, names, most):
    return rng.permutation(names)[: rng.integers(most + 1)].tolist()


def check_batch(network, rng, **limits):
    """Rows that share some observed variables, differ in others, and have likelihoods of their own."""
    shared, of = some(rng, network.names, 3), some(rng, network.names, 3) or None
    rows = [
        {name: str(rng.choice(network.states[name])) for name in shared + some(rng, network.names, gaps)}
        for gaps in rng.integers(2) * rng.integers(3, size=rng.integers(1, 5))
    ]
    soft = {name: rng.random((len(rows), len(network.states[name]))) for name in some(rng, network.names, 2)}
    expected = [
        enumerated(network, row, {name: values[at] for name, values in soft.items()})
        for at, row in enumerate(rows)
    ]
    if not any(rows):  # Rows without any name say nothing of their number.
        rows = torch.full((len(rows), len(network.names)), math.nan)
    totals = network.log_partition(rows, soft=soft, **limits).exp().tolist()
    assert totals == approx([total for total, _ in expected], rel=1e-10, abs=0)
    if 0 in totals:
        with pytest.raises(ns.UnsatisfiableError, match=f"row {totals.index(0)} has probability zero"):
            network.marginals(rows, of, soft=soft, **limits)
        return
    marginals = network.marginals(rows, of, soft=soft, **limits)
    assert list(marginals) == (of or network.names)
    for name, found in marginals.items():
        np.testing.assert_allclose(found, [shares[name] / total for total, shares in expected], atol=1e-12)


@pytest.mark.parametrize("is_bayesian", [True, False])
@pytest.mark.parametrize("route", ["kept circuits", "cases", "apart"])
def test_answers_agree_with_enumeration(is_bayesian, route, monkeypatch):
    if route == "apart":  # As if compiling were free: each lineage and each pattern of gaps is on its own.
        monkeypatch.setattr(planner, "_COMPILE_ENTRIES", 0.1)
    rng = np.random.default_rng(0)
    for _ in range(25):
        network = random_network(rng, is_bayesian)
        for _ in range(3):
            check_batch(network, rng, **({"max_size": 100} if route == "cases" else {}))


@pytest.mark.parametrize("is_bayesian", [True, False])
def test_the_whole_model_agrees_with_enumeration(is_bayesian, tmp_path):
    rng = np.random.default_rng(1)
    for _ in range(8):
        network = random_network(rng, is_bayesian, zeros=0.05)
        soft = {"v1": rng.random(len(network.states["v1"]))}
        total, shares = enumerated(network, {}, soft)
        if not total:
            with pytest.raises(ns.UnsatisfiableError):
                network.compile()
            continue
        network.compile().save(tmp_path / "a.circuit")
        model = pc.load(tmp_path / "a.circuit")
        assert all(pc.check(model).values())
        for name, found in model.marginals(of=["v2", "v0"], soft=soft).items():
            np.testing.assert_allclose(found.detach(), shares[name] / total, atol=1e-12)
        plain = enumerated(network, {}, {})[0]
        either = 1 - sum(
            enumerated(network, {"v3": a, "v4": b}, {})[0] / plain
            for a in network.states["v3"][1:]
            for b in network.states["v4"][1:]
        )
        assert pc.probability(model, "v3 = a or v4 = a") == approx(either)


def test_ln_z_of_a_published_network(data):
    assert pc.read_network(data / "bayes/DBN_11.uai").log_partition().item() == approx(134.771832, abs=1e-6)


def test_a_question_that_is_too_large_is_refused_but_a_part_of_it_answers():
    network = spin_glass(40)
    for ask in (network.log_partition, network.marginals, network.compile):
        with pytest.raises(ns.CompileLimitError, match=r"max_size=50,000,000 edges.*of=\[names\]"):
            ask()
    walled = {"(0, 1)": 1, "(1, 0)": -1}
    corner = pc.markov_network(network.states, [f for f in network.factors if "(0, 0)" in f.names])
    weights = np.prod([table[..., 1 if "(0, 1)" in names else 0] for names, table in corner.factors[1:]], 0)
    weights *= corner.factors[0].table
    assert network.marginals(walled, ["(0, 0)"])["(0, 0)"].tolist() == approx(weights / weights.sum())


def test_soft_evidence_by_name_and_its_gradient():
    network = spin_glass(3)
    by_position = network.marginals(soft={"(1, 1)": [0.2, 0.6]})
    for likelihoods in ({1: 3, -1: 1}, pd.Series({"1": 0.75, "-1": 0.25})):
        for model in (network, network.compile()):
            torch.testing.assert_close(model.marginals(soft={"(1, 1)": likelihoods}), by_position)
    torch.testing.assert_close(network.marginals(soft={"(1, 1)": [0, 5]}), network.marginals({"(1, 1)": 1}))
    assert network.compile().mpe(soft={"(1, 1)": [1e-9, 1]})["(1, 1)"] == 1

    def corner(likelihoods, **limits):
        return network.marginals({"(2, 2)": 1}, "(0, 0)", soft={"(1, 1)": likelihoods}, **limits)["(0, 0)"]

    likelihoods = torch.rand(2, 3, 2, dtype=torch.float64).add(0.1).requires_grad_()
    assert corner(likelihoods).shape == (2, 3, 2)
    assert torch.autograd.gradcheck(corner, likelihoods)
    assert torch.autograd.gradcheck(lambda values: corner(values, max_size=60), likelihoods)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"of": ["(0,0)"]}, r"unknown name '\(0,0\)' \(did you mean"),
        ({"evidence": {"(5, 5)": 1}}, "unknown name"),
        ({"evidence": {"(0, 0)": 0}}, "has no state 0"),
        ({"soft": {"(5, 5)": [1, 1]}}, "unknown name"),
        ({"soft": {"(0, 0)": {1: 0.5}}}, r"a likelihood for each of \{-1, 1\}"),
        ({"soft": {"(0, 0)": [1, 1, 1]}}, r"has shape \(3,\)"),
        ({"soft": {"(0, 0)": [1, -1]}}, "none of them negative"),
        ({"soft": {"(0, 0)": [1, math.nan]}}, "finite"),
        ({"soft": {"(0, 0)": "up"}}, "needs numbers"),
        ({"soft": {"(0, 0)": [0, 0]}}, "probability zero"),
    ],
)
def test_bad_questions(question, message):
    network = spin_glass(2)
    for model in (network, network.compile()):
        with pytest.raises(ValueError, match=message):
            model.marginals(**question)


def test_networks_with_nothing_to_multiply():
    free = pc.markov_network({"a": "xyz"}, [])
    assert free.log_partition().item() == approx(math.log(3)) and free.log_partition({"a": "x"}) == 0
    assert free.compile().marginals()["a"].tolist() == free.marginals()["a"].tolist() == approx([1 / 3] * 3)
    assert pc.fit_elbo(free).elbo == approx(math.log(3))


def test_tables_of_evidence_and_pickles():
    network = spin_glass(2)
    table = pd.DataFrame({"(1, 1)": [1, None, -1], "(0, 1)": [1, 1, -1]})
    marginals = network.marginals(table)
    torch.testing.assert_close(marginals, network.compile().marginals(table))
    torch.testing.assert_close(marginals, pickle.loads(pickle.dumps(network)).marginals(table))
    assert network.marginals(table[:0], ["(0, 0)"])["(0, 0)"].shape == (0, 2)


@pytest.mark.parametrize("name", ["barley", "link", "munin1"])
def test_large_networks_agree_with_pgmpy(name):
    pytest.importorskip("pgmpy")
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.inference import VariableElimination
    from pgmpy.models import DiscreteBayesianNetwork

    network = pc.read_network(files("pgmpy") / f"utils/example_models/{name}.bif.gz")
    peer = DiscreteBayesianNetwork()  # pgmpy's own reader takes many seconds.
    peer.add_nodes_from(network.names)
    peer.add_edges_from((parent, names[-1]) for names, _ in network.factors for parent in names[:-1])
    for (*parents, child), table in network.factors:
        columns, states = (
            table.reshape(-1, table.shape[-1]).T,
            {v: network.states[v] for v in (child, *parents)},
        )
        peer.add_cpds(TabularCPD(child, len(columns), columns, parents, table.shape[:-1], states))
    *observed, first, second = np.random.default_rng(0).permutation(network.names)[:5].tolist()
    evidence = {}
    for variable in observed:
        likeliest = network.marginals(evidence, variable)[variable].argmax()
        evidence[variable] = network.states[variable][likeliest]
    marginals = network.marginals(evidence)
    for query in (first, second):
        expected = VariableElimination(peer).query([query], evidence, show_progress=False).values
        np.testing.assert_allclose(marginals[query], expected, atol=1e-10)
