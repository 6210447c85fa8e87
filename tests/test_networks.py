"""Bayesian networks: compiled whole, and by collapsed sampling."""

import numpy as np
import pytest
import torch
from pytest import approx

import neurosym as ns
from neurosym import pc

BIF = """// Rain and a sprinkler
network "wet grass" { property "author = nobody"; }
variable rain { type discrete [ 2 ] { no, yes }; property "unit = none"; }
variable wet { type discrete[3] {dry, damp, >=soaked}; }
variable sprinkler { type discrete [ 2 ] { off, on }; }
probability ( rain ) { table 0.8, 0.2; }
probability ( sprinkler | rain ) { table 0.6 0.99 0.4 0.01; }
probability ( wet | sprinkler, rain ) {
  (off, no) 1, 0, 0; /* never wet */
  default 0.1, 0.6, 0.3;
  (on, yes) 0, 0.1, 0.9;
}
"""
UAI = "BAYES\n3\n2 3 2\n3\n1 0\n2 0 2\n3 2 0 1\n2 .8 .2\n4 .6 .4 .99 .01\n12 1 0 0 .1 .6 .3 .1 .6 .3 0 .1 .9"


def test_a_small_network_by_hand(write):
    model = pc.read_bayesian_network(write("a.bif", BIF))
    soaked = [0.8 * 0.4 * 0.3, 0.2 * (0.99 * 0.3 + 0.01 * 0.9)]
    assert model.marginals({"wet": ">=soaked"})["rain"].tolist() == approx(np.divide(soaked, sum(soaked)))
    assert model.mpe([{}, {"wet": "damp"}]) == [
        {"rain": "no", "wet": "dry", "sprinkler": "off"},
        {"rain": "no", "wet": "damp", "sprinkler": "on"},
    ]
    torch.testing.assert_close(
        pc.read_bayesian_network(write("a.uai", UAI))().leaf_probabilities(), model().leaf_probabilities()
    )
    with pytest.raises(ValueError, match="rain has no state 'maybe'"):
        model({"rain": "maybe"})
    with pytest.raises(ns.UnsatisfiableError):
        model.marginals({"rain": "no", "sprinkler": "off", "wet": "damp"})
    data = model().sample((20_000,))
    pc.fit_closed_form(model, data, prior=0)
    assert model.marginals({"rain": "no"})["sprinkler"][1].item() == approx(
        data[data[:, 0] == 0, 2].mean().item()
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.8, 0.2", "0.8, 0.8", "line 6: .*adds up to 1"),
        ("(on, yes)", "(on, never)", "line 11: unknown name"),
        ("(on, yes)", "(off, no)", r"line 11: the row \(off, no\) is given twice"),
        ("{ no, yes }", "{ no, yes, no }", "line 3: rain needs as many different states"),
        ("probability ( rain ) { table 0.8, 0.2; }", "", "rain has no table"),
        ("( rain ) { table 0.8, 0.2;", "( rain | sprinkler ) { default 0.8, 0.2;", "a cycle"),
    ],
)
def test_malformed_networks(old, new, message, write):
    with pytest.raises(ns.FormatError, match=message):
        pc.read_bayesian_network(write("a.bif", BIF.replace(old, new)))


def test_names_with_spaces(write):
    spaced = (
        BIF.replace("no, yes", "not much, a lot")
        .replace(", no)", ", not much)")
        .replace(", yes)", ", a lot)")
    )
    model = pc.read_bayesian_network(write("a.uai", spaced.replace("sprinkler", "lawn sprinkler")))
    assert model.states["rain"] == ["not much", "a lot"]
    assert model.marginals({"rain": "a lot"})["lawn sprinkler"].tolist() == approx([0.99, 0.01])
    without_commas = pc.read_bayesian_network(write("a.txt", BIF.replace(",", " ").replace("|", " ")))
    torch.testing.assert_close(without_commas().leaf_probabilities(), model().leaf_probabilities())


def test_uai_is_read_only_where_its_order_is_certain(write):
    chain = "BAYES\n2\n2 2\n2\n1 0   # a\n2 0 1   # b\n2 .8 .2\n4 .6 .4 .99 .01"
    assert pc.read_bayesian_network(write("a.txt", chain)).marginals({"0": 1})["1"].tolist() == approx(
        [0.99, 0.01]
    )
    for content, message in [
        (UAI.replace("\n1 0\n", "\n1 0   # rain\n"), "line 5: .*From pyAgrum, save the network as BIF"),
        (UAI + " .5", "'.5' follows the last table"),
        (UAI.replace("BAYES", "MARKOV"), "a Markov network"),
    ]:
        with pytest.raises(ns.FormatError, match=message):
            pc.read_bayesian_network(write("a.uai", content))


def test_the_state_dict_of_a_released_model_still_fits(data):
    assert pc.read_bayesian_network(data / "bayes/alarm.bif").circuit.fingerprint.startswith("4b90bc0e")


@pytest.mark.parametrize("name", ["asia", "child", "alarm", "insurance", "hailfinder", "pigs"])
def test_marginals_agree_with_pgmpy(name, data):
    pytest.importorskip("pgmpy")
    from pgmpy.inference import VariableElimination
    from pgmpy.readwrite import BIFReader

    model = pc.read_bayesian_network(data / f"bayes/{name}.bif")
    peer = VariableElimination(BIFReader(data / f"bayes/{name}.bif").get_model())
    names, states, sample = model.names, list(model.states.values()), model().sample().long()
    for observed in ([], torch.randperm(len(names))[:4].tolist()):
        evidence = {names[v]: states[v][sample[v]] for v in observed}
        marginals = model.marginals(evidence)
        for query in [each for each in names if each not in evidence][:: -(-len(names) // 40)]:
            np.testing.assert_allclose(
                marginals[query].detach(),
                peer.query([query], evidence, show_progress=False).values,
                atol=1e-6,
            )


@pytest.mark.parametrize(
    ("name", "evidence", "limit"), [("asia", {"dysp": "yes"}, 30), ("alarm", {"BP": "LOW"}, 1200)]
)
def test_collapsed_compilation_converges(name, evidence, limit, data):
    path = data / f"bayes/{name}.bif"
    exact = torch.cat(list(pc.read_bayesian_network(path).marginals(evidence).values()))

    def errors(**options):
        estimate = pc.estimate_marginals(path, evidence, **options)
        assert estimate.largest_circuit <= options["max_size"]
        return (torch.cat(list(estimate.marginals.values())) - exact).abs(), torch.cat(
            list(estimate.standard_errors.values())
        )

    assert errors(max_size=10**6, samples=2)[0].max() < 1e-12
    (few, _), (many, reported) = errors(max_size=limit, samples=20), errors(max_size=limit, samples=800)
    assert 0 < many.mean() < few.mean() / 2 and (many <= 4 * reported + 0.01).all()


def test_collapsed_compilation_of_a_large_grid(data):
    estimate = pc.estimate_marginals(data / "bayes/50-20-5.uai", {"386": 1}, max_size=100_000, samples=8)
    assert estimate.largest_circuit <= 100_000 and estimate.marginals["386"].tolist() == approx([0, 1])
    assert all(marginal.sum().item() == approx(1) for marginal in estimate.marginals.values())
