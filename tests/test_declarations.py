"""The rule language beyond Booleans: declarations, arrays, sums and quantifiers."""

import itertools
import math
import operator

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import DOMAINS, all_positions, random_named_rules, solutions

import neurosym as ns
from neurosym import Constraint
from neurosym.circuit.structure import properties


def sudoku(box):
    last = box * box - 1
    return f"""
    output cell[0..{last}, 0..{last}]: 1..{last + 1}
    forall r in 0..{last}: all_different(cell[r, c] for c in 0..{last})
    forall c in 0..{last}: all_different(cell[r, c] for r in 0..{last})
    forall i, j in 0..{box - 1}:
        all_different(cell[{box} * i + r, {box} * j + c] for r, c in 0..{box - 1})
    """


def addition(n):
    return f"""
    output a[0..{n - 1}], b[0..{n - 1}]: 0..9
    input s[0..{n}]: 0..9
    hidden carry[0..{n}]: 0..1
    carry[0] = 0 and carry[{n}] = s[{n}]
    forall i in 0..{n - 1}: a[i] + b[i] + carry[i] = s[i] + 10 * carry[i + 1]
    """


@pytest.mark.parametrize("seed", range(30))
def test_random_rules_mean_what_python_says(seed):
    text, valid = random_named_rules(seed, list(DOMAINS)[:5], ["k", "price"])
    constraint, rules = Constraint.parse(text), ns.Rules.parse(text)
    states = all_positions(constraint.sizes)
    assert solutions(constraint) == set(map(tuple, states[valid].int().tolist()))
    assert all(properties(constraint.circuit).values())
    y, given = states[:, :5], {"k": states[:, 5], "price": torch.tensor([1, 2.5, 7])[states[:, 6].long()]}
    assert torch.equal(constraint.satisfied(y, given), valid) and torch.equal(
        rules.satisfied(y, given), valid
    )
    if not valid.all():
        assert torch.equal((~constraint).satisfied(y, given), ~valid)
    logits, row = torch.randn(rules.width), {name: column[valid][0] for name, column in given.items()}
    best = ns.ConstrainedCategorical(constraint, logits, row).mode
    assert torch.equal(rules.decode(logits, row, seconds=30), best)


def test_puzzles():
    assert Constraint.parse(sudoku(2)).model_count() == 288
    queens = "output q[1..8]: 1..8\nall_different(q)\n"
    for diagonals in (
        "forall i, j in 1..8 where i < j: abs(q[i] - q[j]) != j-i",
        "forall sign in {-1, 1}: all_different(q[i] + sign * i for i in 1..8)",
    ):
        assert Constraint.parse(queens + diagonals).model_count() == 92


def test_addition_grows_linearly():
    small, large = Constraint.parse(addition(10)), Constraint.parse(addition(100))
    assert large.model_count() == 10**200 and large.size < 10.1 * small.size
    a, b = 9_876_543_210, 1_234_567_899
    heads = {name: 50 * torch.eye(10)[list(map(int, reversed(str(n))))] for name, n in (("a", a), ("b", b))}
    totals = [list(map(int, reversed(str(total)))) for total in (a + b, a + b + 1)]
    losses = ns.SemanticLoss(small, "none")(heads, {"s": totals})
    assert losses[0] < 1e-6 and losses[1] > 40


def test_sudoku_trains_in_parts_with_a_softmax_for_each_cell():
    parts = ns.ConstraintParts(ns.Rules.parse(sudoku(3)))
    assert (parts.num_parts, parts.width) == (27, 729)
    semantic, logits = ns.ApproximateSemanticLoss(parts), torch.randn(3, 9, 9, 9, requires_grad=True)
    assert semantic({"cell": 0 * logits}).item() == pytest.approx(-27 * math.log(math.factorial(9) / 9**9))
    optimizer, start = torch.optim.Adam([logits], 0.3), semantic(logits).item()
    for _ in range(150):
        optimizer.zero_grad()
        semantic({"cell": logits}).backward()
        optimizer.step()
    assert semantic(logits) < 0.2 * start
    grids = parts.decode({"cell": logits}, seconds=0.3).view(3, 9, 9)
    boxes = grids.view(3, 3, 3, 3, 3).transpose(2, 3).reshape(3, 9, 9)
    assert all((units.sort().values == torch.arange(9)).all() for units in (grids, grids.mT, boxes))


def test_one_token_among_a_vocabulary():
    rules = Constraint.parse("output token[0..7]: 0..50256\nexists i in 0..7: token[i] = 42")
    assert rules.model_count() == 50257**8 - 50256**8 and rules.size < 8 * 50257 + 100
    logits = torch.randn(2, 8, 50257, dtype=torch.float64, requires_grad=True)
    loss = ns.SemanticLoss(rules)({"token": logits})
    expected = -(1 - (1 - logits.softmax(-1)[..., 42]).prod(-1)).log().mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, expected)))
    dist = ns.ConstrainedCategorical(rules, logits.detach().float())
    assert (dist.sample((3,)) == 42).any(-1).all() and (dist.mode == 42).any(-1).all()


def test_lumped_states_give_the_loss_of_the_whole_circuit():
    rules = Constraint.parse(
        "output a, b: 0..99\noutput sale\noutput c: 0..69\ninput k: 0..2\n"
        "a in {3, 5} -> b = 7 or sale\nc > 2 -> a != 99\nk = 1 -> c = 0"
    )
    logits, given = 3 * torch.randn(5, rules.width).double(), torch.tensor([[0], [1], [2], [1], [0]])
    logits[0, 3], logits[1, 10], logits[2, 10:100], logits[3, 201:] = 900, math.inf, -math.inf, -1e9
    logits.requires_grad_()
    loss = ns.SemanticLoss(rules, "none")
    results = loss(logits, given), -ns.ConstrainedCategorical(rules, logits, given).log_partition
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), logits) for result in results))
    assert torch.autograd.gradgradcheck(
        lambda z: loss(z, [1]), logits[4].detach().requires_grad_(), fast_mode=True
    )


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("output x, y: 0..999\nx < y", 499_500),
        ("output x, y: 0..99\ninput z: 0..198\nx + y = z", 10_000),
        ("output x: -3..3\nx % 2 = 0 and x // 2 >= 0", 2),
        ("output x: 0..9\nx > 2.5 and x not in 7..8", 5),
        ("output d[0..2]: 0..9\nsum(10**i * d[i] for i in 0..2) <= 255", 256),
        ("output x[0..4]\nexactly(2, x)", 10),
        ("output x[0..4]\nforall i in 0..4: i = 0 or (x[i - 1] -> x[i])", 6),
        ("output x[1..4]\nat_most(1, x[i] for i in 1..4 if i % 2 = 0)", 12),
        ("output x[0..2, 0..2]\nforall i in 0..2: exists j in 0..i: x[i, j]", 4 * 6 * 7),
        (
            "output has[{cat, dog}]\noutput pet: {cat, dog, none}\nforall p in {cat, dog}: pet = p -> has[p]",
            8,
        ),
        ("output pet: {cat,\n  dog, 'guinea pig'}\nforall p in {cat, dog} where p != dog: pet != p", 2),
        ("output kids: {1, 2, many}\nkids != 1", 2),
        ("output wet: {yes, no}\nwet AND NOT dry", 1),
        ("output only: {one}\noutput x: 0..4", 5),
        ("output x[0..11]: 0..10\nall_different(x) or fine", 11**12),
        ("a = b\na or b", 1),
        ("hidden -> ~in and (exists or output) & input", 19),
    ],
)
def test_counts(text, count):
    assert Constraint.parse(text).model_count() == count


@pytest.mark.parametrize("relation", ["lt", "le", "eq", "ne", "ge", "gt"])
@pytest.mark.parametrize("bound", [0.1, -3, 1_700_000_001])
def test_thresholds_compare_as_the_inputs_own_type_does(relation, bound):
    sign = {"lt": "<", "le": "<=", "eq": "=", "ne": "!=", "ge": ">=", "gt": ">"}[relation]
    rules = Constraint.parse(f"input x: real\ny <-> x {sign} {bound}")
    for dtype in (torch.float32, torch.float64):
        x = torch.tensor([bound - 1, bound, bound + 1], dtype=dtype)
        for given in (x[:, None], {"x": x}, pd.DataFrame({"x": x.numpy()})):
            mode = ns.ConstrainedBernoulli(rules, torch.zeros(1), given).mode
            assert torch.equal(mode[:, 0] > 0, getattr(operator, relation)(x, bound))


def test_a_reals_interval_may_end_in_decimals():
    rules = Constraint.parse("input x: real\ninside <-> x in -0.5..2.25\noutside <-> x not in -0.5..2.25")
    inside = [False, True, True, True, False]
    y = {"inside": inside, "outside": [not each for each in inside]}
    assert rules.satisfied(y, {"x": [-0.6, -0.5, 1.7, 2.25, 2.3]}).all()
    assert rules.model_count() == 3  # below, within and above


def test_rules_with_different_thresholds_combine():
    low, high = (Constraint.parse(f"input x: real\n{rule}") for rule in ("x < 1 -> a", "5 <= x -> not a"))
    rows = pd.DataFrame(itertools.product([0, 1, 4.9, 5], [True, False]), columns=["x", "a"])
    assert (low & high).satisfied(rows).tolist() == [True, False, True, True, True, True, False, True]


def test_columns_states_and_the_rules_that_break():
    rules = Constraint.parse(sudoku(2) + "input hard\nhard -> easy", outputs=["easy", "cell"])
    assert (rules.outputs[:3], rules.inputs, rules.width) == (
        ["easy", "cell[0,0]", "cell[0,1]"],
        ["hard"],
        65,
    )
    assert (rules.states["cell[3,3]"], rules.states["easy"]) == ([1, 2, 3, 4], [False, True])
    grid = np.array([[1, 2, 3, 4], [3, 4, 1, 2], [2, 1, 4, 3], [4, 3, 1, 2]])
    assert rules.violations({"cell": grid, "easy": True, "hard": False}) == [
        [f"line 4: forall c in 0..3: all_different(cell[r, c] for r in 0..3) (c = {c})" for c in (2, 3)]
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("category = shoe -> size != XL", r"line 1: .*`output category: \{shoe, ...\}`"),
        ("a\nprice <= 100 -> cheap", "line 2: .*`input price: real`"),
        ("size in {S, M}", r"`output size: \{S, M, ...\}`"),
        ("x[1]", r"`output x\[0..9\]: bool`"),
        ("output size: {S, XL}\nsize != XLL", "line 2: .*did you mean 'XL'"),
        ("output size: {S, XL}\nsize in {S, M}", "line 2: size has no state 'M'"),
        ("output size: {S, XL}\nXL -> heavy", "line 2: XL is a state: write `size = XL`"),
        ("output size: {S, XL}\nsize -> heavy", "line 2: size has the states"),
        ("output size: {S, XL}\nsize < XL", "line 2: .*only =, != and `in`"),
        ("output a: {S, M}\noutput b: {x, y}\na = b", "line 3: .*no state in common"),
        ("output x[0..2]\n\nforall i in 0..2: x[i+1]", r"(?s)line 3: x\[3\] is outside.*x\[i\+1\] \(i = 2\)"),
        ("output x[3]", "a range or a set"),
        ("output x[0..2]\nx", "needs indices"),
        ("output x[0..n]", "whole numbers at its ends"),
        ("output x: 0..9\nx = limit", "limit is compared with x, but is not declared"),
        ("output x, y: 0..9\nx * y = 6", "sums are linear"),
        ("output x[0..2]\noutput i: 0..2\nx[i + 0]", "not variables"),
        ("output x[0..2]\nforall i in 0..2 where x[i]: true", "`where` tests indices"),
        ("output tag: {O, B-PER}", "put the name 'B-PER' in quotes"),
        ("output x: {a, a}", "listed twice"),
        ("output x\ninput x", "line 2: x is declared twice"),
        ("output x: real", "only an input can be real"),
        ("output x: float", "bool, real"),
        ("input x: real\nx + 1 > 2 -> a", "line 2: x is real"),
        ("input x: real\n0 < x < 1 -> a", "Join two comparisons"),
        ("a + b", "neither true nor false"),
        ("(a | b\nc -> d", "line 2: .*starts in line 1"),
        ("output x: 0..9\nx < 9**9**9", "has no value"),
        ("output x: 0..999999999999", "1,000,000"),
        ("output x[0..99999, 0..99999]", "1,000,000 variables"),
        ("forall i, j, k in 0..999 where i + j + k < 0: a", "over 2,000,000 terms"),
        ("forall i in 0..999: exists j in 0..9999: a", "over 2,000,000 terms"),
        ("forall i in 0..99999: forall j in 0..i: a", "over 2,000,000 terms"),
        ("forall i in 0..10**11: a", "over 2,000,000 terms"),
    ],
)
def test_errors_name_the_line_and_the_cause(text, message):
    with pytest.raises(ns.FormatError, match=message):
        ns.Rules.parse(text)


def test_a_conflict_names_the_cases():
    with pytest.raises(ns.UnsatisfiableError, match=r"line 2: .* \(i = 1\)\n  line 3: x\[1\] = 1$"):
        Constraint.parse("output x[0..2]: 0..4\nforall i in 0..2: x[i] > i\nx[1] = 1")
