"""Learned and hand-written probabilistic circuits."""

import copy
import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import assert_fits, circuit_values
from pytest import approx

import neurosym as ns
from neurosym import pc
from neurosym.cli import main
from neurosym.pc.checks import all_states
from neurosym.training.tasks.density import read_states
from neurosym.training.tasks.sushi import order_matrices, read_rankings


def noisy_copies(states, rows=600, seed=0):
    rng = np.random.default_rng(seed)
    hidden = rng.random((rows, 2))[:, np.arange(len(states)) % 2]
    return np.floor(np.where(rng.random(hidden.shape) < 0.8, hidden, rng.random(hidden.shape)) * states)


BINARY, MIXED = noisy_copies([2] * 6), noisy_copies([2, 3, 2, 4, 2, 2])
LEARNERS = {
    "chow_liu": lambda: pc.chow_liu(MIXED),
    "cutset_network": lambda: pc.cutset_network(MIXED, min_rows=50, max_depth=2),
    "learn_spn": lambda: pc.learn_spn(MIXED),
    "hclt": lambda: pc.hclt(MIXED, 3),
    "wide states": lambda: pc.hclt(noisy_copies([9, 8]), 2),
    "rat_spn": lambda: pc.rat_spn(MIXED, 2, depth=2, repetitions=2),
    "poon_domingos": lambda: pc.poon_domingos(MIXED, (2, 3), 2, patch=1),
    "learn_psdd": lambda: pc.learn_psdd(BINARY),
    "psdd ensemble": lambda: pc.learn_psdd(BINARY, ensemble=2, rounds=2),
    "pruned": lambda: pc.prune(pc.hclt(MIXED, 3), MIXED, 0.5),
    "grown": lambda: pc.grow(pc.chow_liu(MIXED)),
    "mixture": lambda: pc.mixture([pc.chow_liu(MIXED), pc.hclt(MIXED, 2)], [1, 3]),
    "constrained": lambda: pc.constrain(pc.hclt(BINARY, 2), ns.at_most(4, 6)),
}


def test_em_raises_a_weight_that_underflows_but_not_one_that_is_masked():
    rows = torch.tensor([[0], [0], [0], [3]])
    model = pc.chow_liu(rows)
    model.logits.data[:] = torch.tensor([0, -200, -1e9, 0])
    pc.fit_em(model, rows, epochs=1, batch_size=None, pseudocount=4)
    torch.testing.assert_close(model.log_weights().exp(), torch.tensor([4, 1, 0, 2]) / 7)


def test_linear_weights_may_be_any_array():
    model, weights = pc.chow_liu(torch.randint(2, (20, 3))), np.array([1.0, 2, 3])
    for given in (pd.Series(weights, list("abc")), weights[::-1].copy()[::-1], torch.tensor(weights)):
        mean = pc.expectation(model(), pc.linear(given, like=model))
        assert mean.item() == approx(model().mean.detach().numpy() @ weights, rel=1e-5)


def table_of(model):
    states = all_states(model.circuit.cardinalities)
    return states, circuit_values(model.circuit.expanded(), states, model.log_weights().exp().double())


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_keeps_the_contract(name, backend, device):
    if backend == "triton" and device == "cpu" and name != "chow_liu":
        pytest.skip("too slow in the interpreter, and it adds no pass")
    with ns.use_backend("numba"):
        model = LEARNERS[name]().double()
        flags = pc.check(model)
    states, table = table_of(model)
    assert table.sum().item() == approx(1, abs=1e-10)
    assert flags["smooth"] and flags["decomposable"]
    claimed = model.circuit.deterministic
    assert (
        not claimed
        or circuit_values(model.circuit.expanded(), states, torch.ones_like(model.logits)).max() == 1
    )

    rows = states[torch.multinomial(table.detach(), 3)]
    evidence = rows.masked_fill(torch.rand(rows.shape) < 0.6, math.nan)
    joint = table * ((states == evidence[:, None]) | evidence[:, None].isnan()).all(-1)
    posterior, on_device = joint / joint.sum(1, keepdim=True), copy.deepcopy(model).to(device)
    dist = on_device(evidence)
    pairs = [(on_device().log_prob(evidence), joint.sum(1).log()), (dist.mean, posterior @ states)]
    if backend != "triton":
        pairs.append((on_device().log_prob(states).exp(), table))
        samples = dist.sample((3000,)).cpu().long().numpy()
        for row in range(3):
            assert_fits(
                torch.tensor(np.ravel_multi_index(samples[:, row].T, model.circuit.cardinalities)),
                posterior[row],
            )
        assert dist.log_prob(dist.decode()).isfinite().all()
    if claimed:
        pairs.append((dist.entropy(), -(posterior * posterior.where(posterior > 0, 1).log()).sum(1)))
        torch.testing.assert_close(dist.log_prob(dist.mode).exp().cpu(), posterior.amax(1))
        torch.testing.assert_close(dist.topk(2)[1].exp().T.cpu(), posterior.topk(2).values)
    for actual, expected in pairs:
        mix = torch.randn_like(expected)
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-8, rtol=0)
        ours = torch.autograd.grad((actual.cpu() * mix).sum(), on_device.logits, retain_graph=True)[0].cpu()
        torch.testing.assert_close(
            ours,
            torch.autograd.grad((expected * mix).sum(), model.logits, retain_graph=True)[0],
            atol=1e-8,
            rtol=0,
        )


@pytest.mark.parametrize("name", LEARNERS)
def test_full_batch_em_never_lowers_the_likelihood_and_models_are_saved(name, tmp_path):
    model = LEARNERS[name]().double()
    data = model().sample((300,)).flip(0)
    data[torch.rand(data.shape) < (0 if name == "wide states" else 0.2)] = math.nan
    scores = [epoch["train"] for epoch in pc.fit_em(model, data, epochs=12, batch_size=None, pseudocount=0)]
    assert min(np.diff(scores)) > -1e-10 and scores[-1] > scores[0]
    model.save(tmp_path / "m.circuit")
    assert torch.equal(pc.load(tmp_path / "m.circuit")().log_prob(data), model().log_prob(data))


def test_summed_flows_across_tiles_and_threads(two_threads):
    model = pc.grow(pc.grow(pc.chow_liu(MIXED))).double()
    states, table = table_of(model)
    rows, scale = torch.randint(len(states), (1001,)), torch.randn(1001).double()
    gradients = [
        torch.autograd.grad(logs @ scale, model.logits)[0]
        for logs in (model().log_prob(states[rows]), table[rows].log())
    ]
    torch.testing.assert_close(*gradients)


def test_mini_batches_and_gradients_both_learn():
    train, valid = noisy_copies([2] * 6, 3000), noisy_copies([2] * 6, 3000, seed=1)
    by_em = pc.hclt(train, 4)
    by_adam = pc.hclt(train, 4)
    baseline = pc.log_likelihood(pc.chow_liu(train), valid)
    history = pc.fit_em(by_em, train, valid, batch_size=32)
    assert pc.log_likelihood(by_em, valid) == approx(max(epoch["valid"] for epoch in history))
    optimizer = torch.optim.Adam(by_adam.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        (-by_adam().log_prob(train).mean()).backward()
        optimizer.step()
    assert min(pc.log_likelihood(model, valid) for model in (by_em, by_adam)) > baseline + 0.02


def test_closed_form_and_its_posterior():
    model = pc.build(
        0.5 * pc.indicator(0, 0) * pc.bernoulli(1, 0.5) + 0.5 * pc.indicator(0, 1) * pc.bernoulli(1, 0.5)
    )
    data = torch.tensor([[0, 0]] * 5 + [[0, 1]] * 2 + [[1, 1]] * 3)
    [posterior] = pc.fit_closed_form(model, data, prior=2)
    assert sorted(posterior.concentration.tolist()) == [[2, 5], [7, 4], [9, 5]]
    assert model().log_prob([1, 0]).exp().item() == approx(5 / 14 * 2 / 7)
    pc.fit_closed_form(model, data, prior=0)
    assert model().log_prob(all_states([2, 2])).exp().tolist() == approx([0.5, 0.2, 0, 0.3])
    with pytest.raises(ns.UnsatisfiableError):
        model([1, 0]).sample()
    with pytest.raises(ns.IntractableError):
        pc.fit_closed_form(pc.hclt(data, 2), data)


def test_gaussian_leaves():
    model = pc.build(
        0.25 * pc.indicator(0, 0) * pc.gaussian(1, -1, 0.5)
        + 0.75 * pc.indicator(0, 1) * pc.gaussian(1, 2, 2),
        dtype=torch.float64,
    )
    normal = torch.distributions.Normal(torch.tensor([-1.0, 2]).double(), torch.tensor([0.5, 2]).double())
    joint = normal.log_prob(torch.tensor(0.5)).exp() * torch.tensor([0.25, 0.75])
    assert model().log_prob([math.nan, 0.5]).item() == approx(joint.sum().log().item())
    assert model([math.nan, 0.5]).mean.tolist() == approx([float(joint[1] / joint.sum()), 0.5])
    assert model([math.nan, 0.5]).log_prob([1, 0.5]).exp().item() == approx(float(joint[1] / joint.sum()))
    assert model().mean.tolist() == approx([0.75, 1.25])
    assert model().mode.tolist() == [0, -1]  # the narrow peak is higher
    samples = model([1, math.nan]).sample((20_000,))[:, 1]
    assert (samples.mean().item(), samples.std().item()) == approx((2, 2), abs=0.05)
    with pytest.raises(ns.IntractableError):
        model().entropy()

    data = model().sample((4000,))
    data[::7, 1] = math.nan
    truth = pc.log_likelihood(model, data)
    learned = [pc.hclt(data, 3, continuous=[1]).double(), pc.learn_spn(data, continuous=[1]).double()]
    for each in [*learned, pc.mixture(learned)]:
        scores = [
            epoch["train"] for epoch in pc.fit_em(each, data, epochs=60, batch_size=None, pseudocount=0)
        ]
        assert min(np.diff(scores)) > -1e-9 and scores[-1] == approx(truth, abs=0.02)


def test_hand_written_circuits_are_checked():
    a, b = pc.bernoulli(0, 0.5), pc.bernoulli(1, 0.5)
    for root, message in [
        (a * a, "not decomposable"),
        (a + a * b, "not smooth"),
        (b, "each variable"),
        (-1 * a, "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            pc.build(root)
    assert not pc.check(pc.build(a * b + pc.bernoulli(0, 0.1) * b))["deterministic"]
    c = pc.bernoulli(2, 0.5)
    assert pc.compatible(pc.build(a * b * c), pc.build(c * (b * a))) and not pc.compatible(
        pc.build(a * b * c), pc.build(a * (b * c))
    )
    with pytest.raises(ValueError, match=r"2 at \[1\], but 'x2' takes 0 or 1"):
        pc.build(a * b)([0, 2])
    with pytest.raises(ValueError, match="another circuit"):
        pc.build(a * b * c).load_state_dict(pc.build(a * (b * c)).state_dict())


def test_mixtures_and_constraints_mean_what_they_say():
    first, second, constraint = pc.chow_liu(BINARY).double(), pc.hclt(BINARY, 2).double(), ns.exactly(3, 6)
    states, p = table_of(first)
    q = table_of(second)[1]
    torch.testing.assert_close(table_of(pc.mixture([first, second], [1, 3]))[1], (p + 3 * q) / 4)
    valid = q * (states.sum(1) == 3)
    torch.testing.assert_close(table_of(pc.constrain(second, constraint))[1], valid / valid.sum())
    layer = ns.SemanticProbabilisticLayer(2, constraint.along(second.circuit), q=second.circuit)
    assert (layer(torch.randn(9, 2)).sample().sum(1) == 3).all()


def test_learn_psdd_gains_and_survives_its_file(tmp_path):
    rng = np.random.default_rng(0)
    data = rng.integers(2, size=(4000, 6))
    data[:, 2], data[:, 5] = data[:, 0] & data[:, 1], data[:, 3] | data[:, 4]
    model = pc.learn_psdd(data)
    assert (
        pc.log_likelihood(model, data)
        == approx(-4 * math.log(2), abs=0.03)
        != pc.log_likelihood(pc.chow_liu(data), data)
    )
    assert all(pc.check(model).values())
    for each in (model, pc.psdd(ns.hierarchy({"b": "a"}, exclusive=True), [[1, 0]])):
        pc.write_psdd(each, tmp_path / "a.psdd", tmp_path / "a.vtree")
        torch.testing.assert_close(
            table_of(pc.read_psdd(tmp_path / "a.psdd", tmp_path / "a.vtree"))[1],
            table_of(each)[1],
            atol=1e-6,
            rtol=0,
        )


def test_a_psdd_of_rankings_gives_no_mass_to_anything_else(data):
    rankings = order_matrices(read_rankings(data / "preflib/sushi.soc"), [1, 2, 3, 4, 5]).reshape(-1, 25)
    constraint = ns.permutation(5)
    model = pc.learn_psdd(rankings, constraint, rounds=5)
    every = np.eye(5)[list(itertools.permutations(range(5)))].reshape(-1, 25)
    assert model.circuit.count() == 120 and model().log_prob(every).exp().sum().item() == approx(1, abs=1e-5)
    assert pc.log_likelihood(model, rankings) > pc.log_likelihood(pc.psdd(constraint, rankings), rankings)
    with pytest.raises(ValueError, match=r"1 rows have probability zero.*\[120\]"):
        pc.learn_psdd(np.concatenate([every, np.ones((1, 25))]), constraint)


def test_a_published_psdd(data):
    rows, values = read_states(data / "density/nltcs.test.data.gz"), {}
    for kind, *fields in map(str.split, (data / "psdd/nltcs.psdd").read_text().splitlines()):
        if kind == "L":
            values[fields[0]] = rows[:, abs(int(fields[2])) - 1] == (int(fields[2]) > 0)
        elif kind == "T":
            values[fields[0]] = np.where(rows[:, int(fields[2]) - 1], p := math.exp(float(fields[3])), 1 - p)
        elif kind == "D":
            triples = zip(fields[3::3], fields[4::3], fields[5::3], strict=True)
            values[fields[0]] = root = sum(values[a] * values[b] * math.exp(float(w)) for a, b, w in triples)
    model = pc.read_psdd(data / "psdd/nltcs.psdd", data / "psdd/nltcs.vtree")
    assert model.circuit.deterministic
    np.testing.assert_allclose(model().log_prob(rows).detach(), np.log(root), atol=1e-8)


@pytest.mark.parametrize(
    ("name", "nll"), [("nltcs", 6.76), ("plants", 16.52), ("jester", 58.23), ("dna", 87.73)]
)
def test_chow_liu_from_the_command_line(name, nll, data, tmp_path):
    assert (
        main(["run", "density", f"--data.name={name}", "--model.learner=chow_liu", f"--out={tmp_path}"]) == 0
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["test"]["nll"] == approx(nll, abs=0.05)
    assert pc.load(tmp_path / "model.circuit").circuit.deterministic


def test_density_of_a_users_file(write, tmp_path):
    path = write("rows.csv", "Survey\r\na;b\r\n" + "0;1\r\n1;\r\n2;0\r\n\r\n" * 20)
    assert (
        main(["run", "density", f"--data.train={path}", "--model.latents=4", f"--out={tmp_path / 'out'}"])
        == 0
    )
    assert pc.load(tmp_path / "out/model.circuit")([2, math.nan]).mean[1] < 0.1


def test_nested_splits_do_not_compound(data):
    train = read_states(data / "density/dna.train.data.gz")
    assert pc.learn_psdd(train, valid=train, rounds=4).circuit.size < 100_000
