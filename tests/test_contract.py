"""Every query against enumeration: on Boolean and categorical rules, each route, kind of q and backend."""

import math

import pytest
import torch
from oracle import (
    DOMAINS,
    all_positions,
    all_states,
    assert_fits,
    circuit_values,
    index_of,
    random_constraint,
    random_named_rules,
)
from torch.distributions import kl_divergence

import neurosym as ns
from neurosym.circuit.weighting import replicate, with_local_weights

KINDS = {
    "independent": {},
    "local": {"q": "local"},
    "mixture": {"components": 3},
    "local mixture": {"q": "local", "components": 2},
    "replicas": {"q": "local", "replicas": 2},
    "product": {"q": "tree"},
}
EXACT = ("independent", "local")
FAMILIES = ("clauses", "named")
ROUTES = ("sdd", "top_down")


class Case:
    """A layer whose features are its raw parameters, beside the table that they define."""

    def __init__(
        self,
        kind,
        seed,
        outputs,
        inputs,
        rows,
        dtype=torch.float64,
        device="cpu",
        family="clauses",
        route="auto",
    ):
        if family == "clauses":
            self.constraint, self.valid = random_constraint(seed, outputs, inputs, route=route)
        else:
            names = list(DOMAINS)[: min(outputs - 1, 5)], ["k", "price"][:inputs]
            text, self.valid = random_named_rules(seed, *names)
            self.constraint, outputs = ns.Constraint.parse(text, route=route), len(names[0])
        options = dict(KINDS[kind])
        if kind == "product":
            options["q"] = ns.hidden_tree(self.constraint, 2)
        self.layer = ns.SemanticProbabilisticLayer(1, self.constraint, gate=torch.nn.Identity, **options)
        self.raw = (1.5 * torch.randn(rows, self.layer.gate_width)).to(device, dtype).requires_grad_()
        self.outputs = outputs
        self.sizes = [len(DOMAINS[name][1]) if name in DOMAINS else 2 for name in self.constraint.names]
        self.joint_states, self.states = all_positions(self.sizes), all_positions(self.sizes[:outputs])
        self.truth = self.joint_states[self.valid][torch.randint(int(self.valid.sum()), (rows,))]
        self.given = self.truth[:, outputs:] if inputs else None
        self.given_index = index_of(self.given, self.sizes[outputs:]) if inputs else 0
        if "price" in self.constraint.inputs:
            self.given = self.given.clone()
            self.given[:, 1] = torch.tensor(DOMAINS["price"][1]).double()[self.given[:, 1].long()]
        # For each output, the columns that `mean` has for it, at each state.
        self.columns = [
            column[:, None]
            if name == "on" or name not in DOMAINS
            else torch.eye(size).double()[column.long()]
            for name, size, column in zip(self.constraint.names, self.sizes, self.states.T, strict=False)
        ]

    def index(self, states):
        return index_of(states, self.sizes[: self.outputs])

    def q(self, raw):
        layer = self.layer
        if layer.q == "independent":
            heads, total = raw.split([column.shape[1] for column in self.columns], 1), 1
            for head, states in zip(heads, self.joint_states.T.long(), strict=False):
                total = (
                    total * torch.nn.functional.pad(head, (int(head.shape[1] == 1), 0)).softmax(1)[:, states]
                )
            return total
        circuit = self.constraint.circuit if layer.q == "local" else layer.q
        circuit, groups = with_local_weights(replicate(circuit, 2) if layer.replicas > 1 else circuit)
        weights, used = [], 0
        for size in (size for size, count in groups for _ in range(count)):
            logits = raw[:, used : (used := used + (1 if size == 2 else size))]
            weights.append(torch.nn.functional.pad(logits, (size - logits.shape[1], 0)).softmax(1))
        return circuit_values(circuit, self.joint_states, torch.cat(weights, 1))

    def table(self, raw, evidence=None):
        """The probability of each output state, `(rows, states)`."""
        raw, k = raw.cpu().double(), self.layer.components
        if k == 1:
            joint = self.q(raw)
        else:
            shares, parts = raw[:, -k:].softmax(1), raw[:, :-k].chunk(k, 1)
            joint = sum(shares[:, i, None] * self.q(part) for i, part in enumerate(parts))
        joint = (joint * self.valid).view(len(raw), len(self.states), -1)
        table = joint[torch.arange(len(raw)), :, self.given_index]
        if evidence is not None:
            table = table * self.matches(evidence)
        return table / table.sum(1, keepdim=True)

    def matches(self, partial):
        return ((self.states == partial[:, None]) | partial[:, None].isnan()).all(-1)

    def hide(self, fraction):
        known = self.truth[:, : self.outputs]
        return known.masked_fill(torch.rand(known.shape) < fraction, math.nan)

    def agree(self, actual, expected):
        """Values, and the gradients of a random combination of them."""
        mix = torch.randn_like(expected)
        gradients = [
            torch.autograd.grad((x * mix.to(x)).sum(), self.raw, retain_graph=True)[0]
            for x in (actual, expected)
        ]
        assert actual.dtype == self.raw.dtype
        self.close(actual, expected)
        self.close(*gradients)

    def close(self, actual, expected):
        actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
        scale = max(1.0, float(expected.nan_to_num(neginf=0).abs().max()))
        tolerance = 1e-8 if self.raw.dtype == torch.float64 else 1e-4 * scale
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def entropy(p, q=None):
    return -(p * (p if q is None else q).masked_fill(p == 0, 1).log()).sum(1)


@pytest.fixture(params=FAMILIES)
def cases(request, backend, device):
    def cases(kind, inputs, dtype=torch.float64):
        if backend == "triton" and device == "cpu":  # The interpreter takes milliseconds for each operation.
            return [Case(kind, 1, 4, min(inputs, 1), 3, dtype, family=request.param)]
        rows = [1, 3, 19, 35]
        return [
            Case(kind, seed, 4 + seed, inputs, rows[seed], dtype, device, request.param, route)
            for seed in range(4)
            for route in (ROUTES if backend == "numba" else [ROUTES[seed % 2]])
        ]

    return cases


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("inputs", "conditioned"), [(0, False), (2, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients(kind, inputs, conditioned, dtype, cases, backend):
    for case in cases(kind, inputs, dtype):
        dist, evidence = case.layer(case.raw, case.given), case.hide(0.75) if conditioned else None
        dist, table = dist.condition(evidence) if conditioned else dist, case.table(case.raw, evidence)
        partial = case.hide(0.3)
        case.agree(dist.log_prob(partial), (table * case.matches(partial)).sum(1).log())
        case.agree(dist.mean, table @ torch.cat(case.columns, 1))
        if kind in EXACT:
            case.agree(dist.entropy(), entropy(table))
            case.close(table.gather(1, case.index(dist.mode)[:, None])[:, 0], table.amax(1))
        if backend != "triton":
            case.close(dist.log_prob(case.states[:, None]).T.exp(), table)


@pytest.mark.parametrize("inputs", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_samples_fit(kind, inputs, cases, backend, device):
    slow = backend == "triton" and device == "cpu"
    for case in cases(kind, inputs, torch.float32)[:2]:
        evidence = case.hide(0.85)
        samples = case.layer(case.raw, case.given).condition(evidence).sample((3 if slow else 4000,))
        for row, table in enumerate(case.table(case.raw, evidence)):
            assert_fits(case.index(samples[:, row]), table)


@pytest.mark.parametrize("inputs", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_decode_and_topk(kind, inputs, cases, backend, device):
    if backend == "triton" and device == "cpu" and (kind, inputs) not in [("mixture", 0), ("local", 2)]:
        pytest.skip("too slow in the interpreter, and it adds no pass")
    for case in cases(kind, inputs):
        evidence = case.hide(0.85)
        dist, table = case.layer(case.raw, case.given).condition(evidence), case.table(case.raw, evidence)
        assert (table.gather(1, case.index(dist.decode())[:, None]) > 0).all()
        if kind not in EXACT:
            for query in (
                lambda d: d.mode,
                lambda d: d.topk(2),
                lambda d: d.entropy(),
                lambda d: kl_divergence(d, d),
            ):
                with pytest.raises(ns.IntractableError):
                    query(dist)
            continue
        for k in (1, 7) if backend == "triton" and device == "cpu" else (1, 7, 1000):
            states, log_probs = dist.topk(k)
            assert len(states) == (k if device == "cuda" else min(k, (table > 0).sum(1).max()))
            case.close(log_probs.T, torch.nn.functional.pad(table, (0, k)).topk(len(states)).values.log())
            exists = log_probs.T.cpu() > -math.inf
            case.close(table.gather(1, case.index(states).T)[exists].log(), log_probs.T.cpu()[exists])


@pytest.mark.parametrize("inputs", [0, 2])
@pytest.mark.parametrize(("p_kind", "q_kind"), [(p, q) for p in EXACT for q in EXACT])
def test_kl_divergence(p_kind, q_kind, inputs, cases, backend, device):
    if backend == "triton" and device == "cpu" and (p_kind == q_kind or inputs):
        pytest.skip("too slow in the interpreter, and it adds no pass")
    for p, q in zip(cases(p_kind, inputs), cases(q_kind, inputs), strict=True):
        q.given, q.given_index, evidence = p.given, p.given_index, p.hide(0.8)
        actual = kl_divergence(p.layer(p.raw, p.given).condition(evidence), q.layer(q.raw, q.given))
        table = p.table(p.raw, evidence)
        expected = entropy(table, q.table(q.raw)) - entropy(table)
        p.agree(actual, expected)
        q.agree(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("inputs", [0, 2])
def test_semantic_loss(inputs, dtype, cases):
    for case in cases("independent", inputs, dtype):
        joint = (case.q(case.raw.cpu().double()) * case.valid).view(len(case.raw), len(case.states), -1)
        chosen = joint.sum(1)[torch.arange(len(joint)), case.given_index]
        case.agree(ns.SemanticLoss(case.constraint, "none")(case.raw, case.given), -chosen.log())
        case.agree(
            ns.EntropyLoss(case.constraint, "none")(case.raw, case.given), entropy(case.table(case.raw))
        )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck(kind, family):
    case = Case(kind, 1, 4, 1, 2, family=family)
    partial = case.hide(0.3)

    def log_prob(raw):
        return case.layer(raw, case.given).log_prob(partial)

    assert torch.autograd.gradcheck(log_prob, case.raw)
    assert torch.autograd.gradgradcheck(log_prob, case.raw, fast_mode=True)
    assert torch.autograd.gradcheck(lambda raw: case.layer(raw, case.given).mean, case.raw)
    if kind in EXACT:
        assert torch.autograd.gradcheck(lambda raw: case.layer(raw, case.given).entropy(), case.raw)


def test_decode_finds_the_best_state_of_mixtures():
    hits = []
    for seed in range(5):
        constraint, valid = random_constraint(seed, 12, count=8)
        layer = ns.SemanticProbabilisticLayer(1, constraint, components=4, gate=torch.nn.Identity)
        raw, states = torch.randn(400, 52).double(), all_states(12)[valid]
        logits = raw[:, :48].view(400, 4, 12)
        scores = logits @ states.T + (raw[:, 48:] - torch.nn.functional.softplus(logits).sum(-1))[..., None]
        hits.append((layer(raw).decode() == states[scores.logsumexp(1).argmax(1)]).all(1))
    assert torch.cat(hits).float().mean() >= 0.99


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", KINDS)
def test_no_output_is_invalid(kind, family, dtype):
    """Over a million outputs in all."""
    case = Case(kind, 3, 8, 2, 600, family=family)
    noise, top = torch.randn_like(case.raw), torch.finfo(dtype).max
    infinite = noise.where(noise.abs() < 0.7, noise * math.inf)
    for raw in (noise, noise * 0, noise.round(), noise * 1e4, noise.sign() * top, infinite, noise * math.inf):
        dist = case.layer(raw.to(dtype), case.given)
        states = torch.cat(
            [dist.decode()[None], dist.sample((10,)), *(dist.topk(3)[:1] if kind in EXACT else ())]
        )
        assert case.valid.view(len(case.states), -1)[case.index(states), case.given_index].all()


@pytest.mark.parametrize("options", [{"components": 3}, {"q": "local", "replicas": 2}, {"q": "tree"}, {}])
def test_richer_q_reaches_what_independent_outputs_cannot(options):
    constraint = ns.at_least(1, 4)
    truth = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]])
    if options.get("q") == "tree":
        options = {"q": ns.hidden_tree(constraint, 3)}
    layer = ns.SemanticProbabilisticLayer(1, constraint, **options)
    optimizer = torch.optim.Adam(layer.parameters(), 0.1, (0.9, 0.9))
    for _ in range(300):
        optimizer.zero_grad()
        loss = -layer(torch.ones(1)).log_prob(truth).mean()
        loss.backward()
        optimizer.step()
    gap = loss.item() - 1.5 * math.log(2)
    assert abs(gap) < 0.01 if options else gap > 0.5
