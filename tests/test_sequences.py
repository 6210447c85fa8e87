"""Automata, and every query on their sequences, against enumeration, Python's `re` and pytorch-crf."""

import contextlib
import copy
import itertools
import math
import pickle
import random
import re

import pytest
import torch
from oracle import assert_fits
from torch.distributions import kl_divergence

import neurosym as ns
from neurosym import Automaton
from neurosym.engine import stepwise
from neurosym.engine.cpu import launch
from neurosym.logic.automata.schemes import spans

LABELS = list("abc")
WORDS = ["".join(word) for length in range(6) for word in itertools.product(LABELS, repeat=length)]


def random_regex(rng, depth=3):
    """With spaces between labels. Without them, it is an expression for `re`."""
    if not depth:
        return rng.choice([*LABELS, ".", "[a b]", "[^c]"])
    a, b = (random_regex(rng, rng.randrange(depth)) for _ in range(2))
    return rng.choice(
        [f"{a} {b}", f"({a} | {b})", f"({a})*", f"({a})+ {b}", f"({a} {b})?", f"({a}){{1,2}}", f"({a}){{2,}}"]
    )


def language(pattern):
    return {word for word in WORDS if re.fullmatch(pattern.replace(" ", ""), word)}


@pytest.mark.parametrize("seed", range(40))
def test_expressions_and_their_combinations(seed):
    rng = random.Random(seed)
    p, q = random_regex(rng), random_regex(rng)
    a, b = Automaton.from_regex(p, LABELS), Automaton.from_regex(q, LABELS[::-1])
    for automaton, expected in (
        (a, language(p)),
        (a & b, language(p) & language(q)),
        (a | ~b, language(p) | (set(WORDS) - language(q))),
    ):
        assert {word for word in WORDS if automaton.accepts(list(word))} == expected
    assert (~(~a | ~b)).to_json() == (a & b).to_json() and (a & b).equivalent(b & a)


def test_tables_in_every_form_give_the_smallest_automaton():
    ends_in_b = Automaton.from_regex(".* b", ["a", "b"])
    assert ends_in_b.num_states == 2
    for transitions, start, accepting in (
        ({"no": {"a": "no", "b": "yes"}, "yes": {"a": "no", "b": "yes"}}, "no", ["yes"]),
        ({(0, "a"): 0, (0, "b"): 1, (1, "a"): 0, (1, "b"): 2, (2, "a"): 0, (2, "b"): 1}, 0, [1, 2]),
        ([(0, "a", 0), (0, "b", 0), (0, "b", 1)], 0, [1]),
        (torch.tensor([[0, 1], [0, 1], [-1, 2]]), 0, [1]),
    ):
        assert Automaton(["a", "b"], transitions, start, accepting).to_json() == ends_in_b.to_json()


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("a (b", ns.FormatError, "unfinished"),
        ("a | *", ns.FormatError, "column 5"),
        ("ab", ns.FormatError, "unknown name 'ab'"),
        ("a{3,2}", ns.FormatError, "from more to fewer"),
        ("(" * 5000 + "a" + ")" * 5000, ns.FormatError, "too deep"),
        (".* a .{20}", ns.CompileLimitError, "10,000 states"),
        ("(a{1000}){1000}", ns.CompileLimitError, "repeats"),
    ],
    ids=range(7),
)
def test_bad_expressions(pattern, error, message):
    with pytest.raises(error, match=message):
        Automaton.from_regex(pattern, LABELS)


def written(cuts, scheme):
    """The tags of spans `(type or None, length)`, straight from each scheme's definition."""
    tags = []
    for (before, _), (kind, length), (after, _) in zip(
        [(None, 0), *cuts], cuts, [*cuts[1:], (None, 0)], strict=False
    ):
        if scheme in ("BIOES", "BIOUL", "BMES"):
            first, inner, last, single = {"BIOES": "BIES", "BIOUL": "BILU", "BMES": "BMES"}[scheme]
            prefixes = single if length == 1 else first + inner * (length - 2) + last
        elif scheme.startswith("IOB"):
            prefixes = "IB"[scheme == "IOB2" or before == kind] + "I" * (length - 1)
        else:
            prefixes = "I" * (length - 1) + "IE"[scheme == "IOE2" or after == kind]
        tags += [f"{prefix}-{kind}" for prefix in prefixes] if kind else ["O"]
    return tuple(tags)


@pytest.mark.parametrize("scheme", ["IOB1", "IOB2", "IOE1", "IOE2", "BIOES", "BIOUL", "BMES"])
def test_schemes_accept_exactly_the_writings_of_spans(scheme):
    pieces = [(None, 1), *itertools.product("XY", range(1, 5))]
    cuttings = [
        c for n in range(1, 5) for c in itertools.product(pieces, repeat=n) if sum(k for _, k in c) == 4
    ]
    valid = {written(cuts, scheme): cuts for cuts in cuttings}
    labels = sorted({tag for tags in valid for tag in tags})
    automaton = ns.tagging(labels, scheme)
    assert {tags for tags in itertools.product(labels, repeat=4) if automaton.accepts(tags)} == set(valid)
    assert ns.tagging(labels, data=list(valid)).equivalent(automaton)
    assert ns.tagging(labels).equivalent(automaton) == (scheme not in ("IOB1", "IOE1"))
    for tags, cuts in valid.items():
        ends = itertools.accumulate(length for _, length in cuts)
        assert spans(tags) == {
            (end - n, end, kind) for (kind, n), end in zip(cuts, ends, strict=True) if kind
        }


def test_labels_keep_their_numbers():
    for labels in ({"I": 2, "O": 0, "B": 1}, {2: "I", 0: "O", 1: "B"}, {"2": "I", "0": "O", "1": "B"}):
        assert ns.tagging(labels).labels == Automaton.from_regex(".*", labels).labels == ["O", "B", "I"]
    with pytest.raises(ValueError, match="numbered from 0 to 1"):
        ns.tagging({"O": 1, "B": 2})
    with pytest.raises(TypeError, match="no order"):
        ns.tagging({"O", "B"})
    with pytest.raises(ValueError, match="mask must be 1 or true"):
        ns.ConstrainedSequence(ns.tagging(["O", "B"]), torch.zeros(2, 2), mask=torch.tensor([0, -1e9]))


def test_schemes_name_what_is_wrong():
    assert ns.tagging(["O", "I-PER", "B-LOC", "I-LOC"]).accepts("I-PER I-LOC B-LOC")
    with pytest.raises(
        ValueError, match="1 rows break the rules:\n  row 1: I-X at position 1 cannot come after O"
    ):
        ns.tagging(["O", "B-X", "I-X"], data=[["B-X"], ["O", "I-X"], ["B-X", None, "I-X"]])
    for labels, message in ((["O", "NOUN"], "'NOUN' is not O"), (["B-X", "L-X", "E-X"], "any one scheme")):
        with pytest.raises(ValueError, match=message):
            ns.tagging(labels)
    with pytest.raises(ValueError, match="'I-X' can never occur"):
        ns.tagging(["O", "I-X"], "BIO")


@pytest.fixture(params=["dense", "torch steps", "GPU steps", "numba", "reference", "triton", "portable"])
def route(request, monkeypatch):
    if request.param == "torch steps":
        monkeypatch.setattr(stepwise, "_suits_scans", lambda *_: True)
    monkeypatch.setattr(stepwise.ChainCircuit, "expanded", None)  # No query may need it.
    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "GPU steps" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    forced = request.param not in ("dense", "torch steps", "GPU steps")
    with ns.use_backend(request.param) if forced else contextlib.nullcontext():
        yield request.param


class Case:
    """Random rules, masks and scores, with every sequence listed in the layout of the mask."""

    def __init__(self, seed, rows, length, device):
        rng = random.Random(seed)
        patterns = (random_regex(rng) for _ in itertools.count())
        pattern = next(pattern for pattern in patterns if len(set(map(len, language(pattern)))) > 2)
        self.automaton, words = Automaton.from_regex(pattern, LABELS), sorted(language(pattern))
        lengths = [
            rng.choice([len(word) for word in words if len(word) <= length] + [min(map(len, words))])
            for _ in range(rows)
        ]
        length = max(length, *lengths)
        self.mask = torch.stack([torch.randperm(length) < own for own in lengths]).to(device)
        shapes = [(rows, length, 3), (3, 3), (3,), (3,)]
        self.scores = [
            torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes
        ]
        self.sequences = [
            [[LABELS.index(x) for x in word] for word in words if len(word) == own] for own in lengths
        ]

    def dist(self, scale=1.0):
        logits, transitions, start, end = (scale * part for part in self.scores)
        hidden = logits.masked_fill(~self.mask[..., None], math.nan)
        return ns.ConstrainedSequence(self.automaton, hidden, transitions, self.mask, start=start, end=end)

    def table(self, row, scale=1.0):
        """The row's sequences with -100 where it is masked, and their log-probabilities."""
        logits, transitions, start, end = self.scores
        y, own = (
            torch.tensor(self.sequences[row], dtype=torch.long, device=logits.device),
            logits[row, self.mask[row]],
        )
        total = own[torch.arange(len(own)), y].sum(1) + transitions[y[:, :-1], y[:, 1:]].sum(1)
        total = total + start[y[:, :1]].sum(1) + end[y[:, -1:]].sum(1)
        laid_out = torch.full((len(y), logits.shape[1]), -100, device=logits.device)
        laid_out[:, self.mask[row]] = y
        return laid_out, (scale * total).log_softmax(0)

    def agree(self, actual, expected):
        expected = torch.stack(expected)
        mix = torch.randn_like(expected)
        gradients = [
            torch.autograd.grad((x * mix).sum(), self.scores, retain_graph=True) for x in (actual, expected)
        ]
        torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]), atol=1e-8, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_every_query_against_enumeration(seed, route):
    on_gpu = route in ("GPU steps", "triton", "reference") and torch.cuda.is_available()
    slow = route == "triton" and not on_gpu
    if slow and seed:
        pytest.skip("too slow in the interpreter, and it adds no pass")
    case = Case(seed, 2 if slow else 5, 2 if slow else 5, "cuda" if on_gpu else "cpu")
    dist, tables = case.dist(), [case.table(row) for row in range(len(case.mask))]
    truth = torch.stack([y[len(y) // 2] for y, _ in tables])
    partial = truth.masked_fill((torch.rand(truth.shape) < 0.5).to(truth.device) & case.mask, -1)
    fits = [((y == known) | (known == -1)).all(1) for (y, _), known in zip(tables, partial, strict=True)]
    case.agree(dist.log_prob(truth), [logs[len(logs) // 2] for _, logs in tables])
    case.agree(
        dist.log_prob(partial), [logs[own].logsumexp(0) for (_, logs), own in zip(tables, fits, strict=True)]
    )
    one_hot = torch.arange(3, device=truth.device)
    case.agree(
        dist.mean,
        [torch.einsum("n,ntl->tl", logs.exp(), (y[..., None] == one_hot).double()) for y, logs in tables],
    )
    case.agree(dist.entropy(), [-(logs.exp() * logs).sum() for _, logs in tables])
    gaps = [logs - case.table(row, 0.5)[1] for row, (_, logs) in enumerate(tables)]
    case.agree(
        kl_divergence(dist, case.dist(0.5)),
        [logs.exp() @ gap for (_, logs), gap in zip(tables, gaps, strict=True)],
    )
    assert torch.equal(dist.mode, torch.stack([y[logs.argmax()] for y, logs in tables]))
    given = [y[own][logs[own].argmax()] for (y, logs), own in zip(tables, fits, strict=True)]
    assert torch.equal(dist.condition(partial).decode(), torch.stack(given))
    samples, best = dist.sample((5 if slow else 3000,)), dist.topk(4)[1]
    assert dist.support.check(samples[:5]).all() and case.automaton.satisfied(samples[:20]).all()
    for row, (y, logs) in enumerate(tables):
        torch.testing.assert_close(best[: len(logs), row], logs.topk(min(len(best), len(logs))).values)
        assert_fits((samples[:, row, None] == y).all(-1).int().argmax(1).cpu(), logs.exp().cpu())


@pytest.mark.parametrize("seed", range(4))
def test_the_losses_against_enumeration(seed):
    case = Case(seed, 4, 5, "cpu")
    case.scores[1:] = [(0 * part).detach().requires_grad_() for part in case.scores[1:]]
    logits, totals, entropies = case.scores[0], [], []
    for row, sequences in enumerate(case.sequences):
        own = logits[row, case.mask[row]].log_softmax(1)
        logs = own[torch.arange(len(own)), torch.tensor(sequences, dtype=torch.long)].sum(1)
        totals.append(-logs.logsumexp(0))
        entropies.append(-logs.softmax(0) @ logs.log_softmax(0))
    case.scores = [logits]
    hidden = logits.masked_fill(~case.mask[..., None], math.nan)
    case.agree(ns.SemanticLoss(case.automaton, "none")(hidden, mask=case.mask), totals)
    case.agree(
        ns.SemanticLoss(case.automaton, "none", from_probabilities=True)(logits.softmax(2), mask=case.mask),
        totals,
    )
    case.agree(ns.EntropyLoss(case.automaton, "none")(hidden, mask=case.mask), entropies)


@pytest.mark.parametrize("labels", [2, 9, 40])
def test_without_rules_it_is_pytorch_crf(labels, two_threads):
    crf = pytest.importorskip("torchcrf").CRF(labels, batch_first=True).double()
    for parameter in crf.parameters():
        parameter.data.normal_()
    layer = ns.SequenceLayer(None, Automaton.from_regex(".*", map(str, range(labels))))
    layer.load_state_dict(crf.state_dict())
    logits, y = torch.randn(40, 30, labels, requires_grad=True), torch.randint(labels, (40, 30))
    mask = torch.arange(30) < torch.randint(1, 31, (40, 1))
    ours, theirs = layer(logits, mask).log_prob(y), crf(logits.double(), y, mask, "none")
    torch.testing.assert_close(ours, theirs.float(), atol=1e-5, rtol=1e-6)
    names = [name for name, _ in crf.named_parameters()]
    gradients = [
        [
            part.float()
            for part in torch.autograd.grad(value.mean(), [logits, *map(module.get_parameter, names)])
        ]
        for value, module in ((ours, layer), (theirs, crf))
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
    assert [row[row >= 0].tolist() for row in layer(logits, mask).decode()] == crf.decode(
        logits.double(), mask
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("prefixes", "length"), [("BI", 7), ("BIES", 70)])
def test_many_labels_give_what_the_general_engine_does(prefixes, length, dtype, two_threads):
    tags = ns.tagging(["O", *(f"{prefix}-{kind}" for kind in range(13) for prefix in prefixes)])
    layer = ns.SequenceLayer(None, tags).to(dtype)
    for parameter in layer.parameters():
        parameter.data.normal_()
    logits = torch.randn(6, length, len(tags.labels), dtype=dtype, requires_grad=True)
    mask = torch.rand(6, length) < 0.8
    y = layer(logits, mask).sample()
    y[:3, ::2] = -1

    def results():
        dist = layer(logits, mask)
        log_probs = dist.log_prob(y)
        gradients = torch.autograd.grad(log_probs @ torch.arange(6).to(dtype), [logits, *layer.parameters()])
        return log_probs, gradients, dist.mean, dist.mode

    with ns.use_backend("numba"):
        expected = results()
    torch.testing.assert_close(results(), expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("scale", [30, 300])
@pytest.mark.parametrize("forbidden", [0, -40, -1e4, -math.inf])
def test_extreme_scores_give_what_the_general_engine_does(scale, forbidden):
    tags = ns.tagging(["O", "B-X", "I-X", "E-X", "S-X"])
    logits, transitions = (scale * torch.randn(30, 12, 5)).requires_grad_(), torch.randn(5, 5)
    transitions[0, 0] = forbidden

    def results(logits):
        dist = ns.ConstrainedSequence(tags, logits, transitions)
        return [part.float() for part in (dist.log_partition / scale, dist.mean, dist.mode)]

    with ns.use_backend("reference"):
        expected = results(logits.double())
    for rows in (slice(None), *(slice(row, row + 1) for row in range(30))):
        torch.testing.assert_close(
            results(logits[rows]), [part[rows] for part in expected], atol=2e-4, rtol=0
        )
    assert tags.satisfied(ns.ConstrainedSequence(tags, logits * math.inf).sample()).all()


def test_a_long_sequence_needs_no_circuit(monkeypatch):
    monkeypatch.setattr(stepwise.ChainCircuit, "expanded", None)
    tags, logits = ns.tagging(["O", "B-X", "I-X"]), torch.randn(2, 10_000, 3, requires_grad=True)
    dist, exact = (ns.ConstrainedSequence(tags, z, torch.eye(3)) for z in (logits, logits.double()))
    dist.log_prob(dist.sample()).sum().backward()
    torch.testing.assert_close(
        (dist.mean, dist.entropy()), (exact.mean.float(), exact.entropy().float()), atol=1e-4, rtol=1e-4
    )
    assert torch.equal(dist.mode, exact.mode)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transitions_that_stand_for_forbidden_keep_the_dense_step(dtype, monkeypatch):
    tags = ns.tagging(["O", "B-X", "I-X", "B-Y", "I-Y"])
    logits, transitions = torch.randn(8, 50, 5, dtype=dtype), torch.randn(5, 5, dtype=dtype)
    ruled = ns.ConstrainedSequence(tags, logits, transitions)
    expected = ruled.log_partition, ruled.mean
    monkeypatch.setattr(launch, "flows", None)
    forbidden = torch.tensor(
        [[not tags.accepts([f"B{a[1:]}" if a != "O" else a, b]) for b in tags.labels] for a in tags.labels]
    )
    start = torch.tensor([0, 0, -1e4, 0, -1e4], dtype=dtype)
    free = Automaton.from_regex(".*", tags.labels)
    dist = ns.ConstrainedSequence(free, logits, transitions.masked_fill(forbidden, -1e4), start=start)
    torch.testing.assert_close((dist.log_partition, dist.mean), expected)


@pytest.mark.parametrize("length", [1, 2, 37, 300])
def test_a_sparse_automaton_at_any_length(length, monkeypatch):
    """The number of `a`s is a multiple of 150, which has a closed form."""
    monkeypatch.setattr(stepwise.ChainCircuit, "expanded", None)
    counter = Automaton(["a", "b"], [[(n + 1) % 150, n] for n in range(150)], 0, [0])
    dist = ns.ConstrainedSequence(counter, torch.zeros(3, length, 2, dtype=torch.float64))
    ways = {count: math.comb(length, count) for count in range(0, length + 1, 150)}
    assert dist.log_partition.tolist() == pytest.approx([math.log(sum(ways.values()))] * 3, abs=1e-9)
    assert dist.entropy().tolist() == pytest.approx(dist.log_partition.tolist(), abs=1e-9)
    assert counter.satisfied(torch.cat([dist.sample((2,)), dist.topk(2)[0]])).all()


def test_labels_lengths_and_shapes_are_checked():
    pairs, logits = Automaton.from_regex("(a b)*", LABELS), torch.randn(2, 4, 3)
    dist = ns.ConstrainedSequence(pairs, logits)
    assert dist.log_prob([list("abab"), ["a", None, "a", "a"]]).tolist() == pytest.approx(
        [0, -math.inf], abs=1e-5
    )
    assert pairs.words(dist.mode) == [list("abab")] * 2
    with pytest.raises(ns.UnsatisfiableError, match="length 3, as in row 1"):
        ns.ConstrainedSequence(pairs, logits, mask=torch.tensor([[1, 1, 0, 0], [1, 0, 1, 1]]))
    for call, message in (
        (lambda: ns.SemanticLoss(pairs)(logits[:, :3]), "length 3"),
        (lambda: dist.log_prob(torch.tensor([0, 1, -100, -100])), r"at \[2\] is -100: pass mask="),
        (lambda: dist.log_prob(torch.tensor([0, 1, 0, 3])), "from 0 to 2"),
        (lambda: ns.ConstrainedSequence(pairs, logits.mT), "3 labels"),
        (lambda: ns.ConstrainedSequence(pairs, logits, mask=torch.ones(4, 2)), "mask has shape"),
        (lambda: ns.ConstrainedSequence(pairs, logits, torch.ones(2, 4)), "transitions has shape"),
        (lambda: ns.ConstrainedSequence(pairs, logits * math.nan).mode, "NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_the_layer_in_any_batch_copy_and_precision(batch):
    layer, x = ns.SequenceLayer(4, ns.tagging(["O", "B", "I"])), torch.randn(*batch, 5, 4)
    layer.transitions.data.normal_()
    dist = layer(x, torch.tensor([1, 0, 1, 1, 0]))
    assert dist.log_prob(dist.sample((2,))).shape == (2, *batch) and dist.mean.shape == (*batch, 5, 3)
    stored = ns.SequenceLayer.from_state_dict(torch.nn.Sequential(layer).state_dict(), "0.")
    for twin in (stored, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x).mean, layer(x).mean)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x).mean, layer(x).mean.float())
    with pytest.raises(ValueError, match="another order"):
        ns.SequenceLayer(4, ns.tagging(["B", "O", "I"])).load_state_dict(layer.state_dict())
