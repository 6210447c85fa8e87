"""The ramp, two views, unlabelled rows in runs, and each method's own settings."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import all_states
from scipy.sparse.csgraph import connected_components

import neurosym as ns
from neurosym.cli import main
from neurosym.training.config import LossConfig
from neurosym.training.parsing import resolve
from neurosym.training.registry import task_named
from neurosym.training.rule_loss import RuleLoss
from neurosym.training.tasks import grid
from neurosym.training.unlabelled import RowBatches

GRID = ["--data.rows=2", "--data.cols=3", "--data.examples=60", "--model.hidden=[8]", "--trainer.epochs=2"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = map("out{}".format, itertools.count())

    def run(*words):
        out = next(folders)
        assert main(["run", *words, "--out", out]) == 0
        return json.loads(Path(out, "metrics.json").read_text())

    return run


def weights_of(ramp, supervised, semantic):
    """As the gradient shows them, one for each pair of losses."""
    terms = torch.tensor(semantic, requires_grad=True)
    sum(ramp(torch.tensor(first), second) for first, second in zip(supervised, terms, strict=True)).backward()
    return terms.grad.tolist()


@pytest.mark.parametrize("unit", [1.0, 0.01])
def test_the_weight_rises_to_the_scale_of_the_first_losses_and_stays(unit):
    supervised, semantic = [2 * unit] * 10 + [1e-6] * 20, [4.0] * 10 + [1e-3] * 20
    expected = [1.5 * unit * min(step / 20, 1) for step in range(30)]
    assert weights_of(ns.RampedSum(20), supervised, semantic) == pytest.approx(expected)


def test_the_weight_at_its_edges():
    assert weights_of(ns.RampedSum(0), [0.5], [1e-9]) == [1.5]  # The rules hold from the start.
    assert weights_of(ns.RampedSum(0), [50.0], [5.0]) == [3]
    assert weights_of(ns.RampedSum(0), [0.0], [5.0]) == [1]  # There are no labels.
    assert weights_of(ns.RampedSum(0, weight=0.5), [2.0], [4.0]) == [0.5]
    ramp = ns.RampedSum(1)
    assert ramp(torch.tensor(2.0), torch.tensor(math.inf)) == 2
    assert weights_of(ramp, [2.0], [4.0]) == [1.5]
    with pytest.raises(ValueError, match="one number"):
        ramp(torch.ones(3), torch.tensor(1.0))
    with pytest.raises(ValueError, match="steps must be"):
        ns.RampedSum(-1)


def test_the_ramp_is_saved_and_validation_does_not_move_it():
    ramp, restored = ns.RampedSum(4), ns.RampedSum(4)
    weights_of(ramp, [2.0] * 2, [4.0] * 2)
    assert weights_of(ramp.eval(), [9.0], [1.0]) == [1.5]
    restored.load_state_dict(ramp.half().state_dict())
    assert restored.weight == 0.75


def test_validation_without_gradients_does_not_move_the_ramp():
    ramp = ns.RampedSum(4, weight=2)
    with torch.no_grad():
        assert ramp(torch.tensor(1.0), torch.tensor(3.0)) == 7
    assert ramp.weight == 0


def test_a_batch_may_lack_either_kind_of_row():
    ramp = ns.RampedSum(0, weight=2)
    assert weights_of(lambda _, semantic: ramp(0, semantic), [0.0], [4.0]) == [2]
    assert ramp(torch.tensor(3.0), 0.0) == 3


def test_a_compiled_step_is_not_compiled_again_as_the_weight_rises():
    ramp, graphs = ns.RampedSum(20), []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(losses):
        return ramp(losses[0].sum(), losses[1].sum())

    totals = [step(torch.tensor([[2.0], [4.0]])).item() for _ in range(12)]
    assert totals == pytest.approx([2 + 6 * call / 20 for call in range(12)])
    assert len(graphs) == 1


def test_agreement_against_enumeration():
    rules = ns.Constraint.parse(
        "output size: {S, M, L}\ninput cheap: bool\nsale -> size != L\ncheap -> not sale"
    )
    logits, cheap = torch.randn(2, 5, 4).double(), torch.tensor([0.0, 1, 0, 1, 0])[:, None]
    logits[0, 0, 1] = -math.inf
    logits.requires_grad_()
    size, sale = logits[..., :3].softmax(-1).prod(0), logits[..., 3].sigmoid()
    chance = size.sum(1) * (1 - sale).prod(0) + size[:, :2].sum(1) * sale.prod(0) * (1 - cheap[:, 0])
    loss, expected = ns.AgreementLoss(rules)(*logits, cheap), -chance.log().mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (loss, expected)))


def test_views_that_cannot_keep_the_rules_have_no_gradient():
    rules, logits = ns.Constraint.parse("input on: bool\non -> a\na | b"), torch.randn(2, 2, 2)
    logits[..., 0] = -math.inf
    logits.requires_grad_()
    loss = ns.AgreementLoss(rules)(*logits, torch.tensor([[1], [0]]))
    [gradient] = torch.autograd.grad(loss, logits)
    assert loss == math.inf and not gradient[:, 0].any()
    torch.testing.assert_close(gradient[:, 1, 1], -(-logits[:, 1, 1]).sigmoid() / 2)


def test_frequencies_pull_rows_away_from_one_answer():
    rules, logits = ns.exactly(1, 2), torch.tensor([[1.0, -1.0]]).repeat(8, 1).requires_grad_()

    def pull_to_the_second(**options):
        return -torch.autograd.grad(ns.AgreementLoss(rules, **options)(logits, logits), logits)[0][:, 1].sum()

    assert pull_to_the_second() < 0 < pull_to_the_second(frequencies=[0.5, 0.5])
    with pytest.raises(ValueError, match="frequencies has shape"):
        ns.AgreementLoss(rules, frequencies=torch.ones(3))


@pytest.mark.parametrize("views", [1, 2])
def test_the_loss_of_a_run_has_the_whole_rule(views):
    """Against a sum over all sets of edges: a path, which takes no missing edge."""
    settings = ["--method=semantic_loss", "--trainer.batch_size=3", "--trainer.accelerator=cpu"]
    config = resolve("grid", [*GRID, *settings, f"--loss.views={views}"])
    problem, states = task_named("grid").load(config), all_states(7)
    batch = next(iter(RowBatches(config, problem.train, range(3), problem.unlabelled, 1)))
    logits = torch.randn(len(batch.x), 7).double()
    chances = torch.distributions.Bernoulli(logits=logits[:, None]).log_prob(states).sum(2).exp()
    for row, x in zip(chances, batch.x, strict=True):
        row *= problem.rules.satisfied(states, x[7:].expand(len(states), -1)) & (states <= x[:7]).all(1)
    if views == 2:
        first, second = batch.x.unflatten(0, (3, -1))[:, 1:].chunk(2, 1)
        assert torch.equal(first, second)
        chances = torch.mul(*chances.unflatten(0, (3, -1))[:, 1:].chunk(2, 1))
    loss = RuleLoss(
        LossConfig(views=views, balance=False), problem.layout, problem.rules, None, problem.train.y
    )
    torch.testing.assert_close(loss(logits, batch), -chances.sum(-1).log().mean())


def test_unlabelled_grids_have_a_path_and_are_never_those_that_are_scored():
    problem, edges = task_named("grid").load(resolve("grid", GRID)), np.array(grid.grid_edges(2, 3))
    rows = set(map(tuple, problem.unlabelled.tolist()))
    assert rows and rows.isdisjoint(map(tuple, problem.valid.join(problem.test).x.tolist()))
    for row in map(np.array, rows):
        graph = np.zeros((6, 6))
        graph[tuple(edges.T)] = row[:7]
        source, target = connected_components(graph, directed=False)[1][row[7:] == 1]
        assert source == target and row[:7].sum() == 5


def test_a_table_learns_from_rows_without_labels(run, write, capsys):
    """No labelled row is `wild`, so only the rule can say that those are no pets."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"wild": np.arange(300) % 2, "size": rng.choice([1.5, 2.5, 7.5], 300)})
    frame["pet"] = (frame["size"] < 5) * (1 - frame["wild"])
    tame, wild = frame[frame.wild == 0], frame[frame.wild == 1]
    write("pets.rules", "input wild: bool\nwild -> not pet")
    pd.concat([tame, wild[:20].assign(pet=None)]).to_csv("train.csv", index=False)
    frame[["size", "wild"]].to_csv("more.csv", sep=";", decimal=",", index=False)
    frame.to_csv("test.csv", index=False)
    words = ["custom", "--data.rules=pets.rules", "--data.train=train.csv", "--data.unlabelled=more.csv"]
    words += ["--data.valid=test.csv", "--data.test=test.csv", "--trainer.epochs=12", "--trainer.lr=0.05"]
    plain, decoded, loss = (
        run(*words, "--model.hidden=[8]", f"--method={method}")
        for method in ("independent", "decoded", "semantic_loss")
    )
    assert plain["rows"] == decoded["rows"] == {"labelled": 150, "unlabelled": 0}
    assert loss["rows"] == {"labelled": 150, "unlabelled": 320}
    said = capsys.readouterr().err
    assert "unlabelled: 320 rows. --method=decoded leaves them out" in said
    assert "--method=semantic_loss learns from them" in said
    assert plain["test"]["exact_match"] < 0.8
    assert decoded["test"]["exact_match"] == loss["test"]["exact_match"] == 1


def test_an_unlabelled_row_that_no_labels_fit_is_named(write, tmp_path, capsys):
    files = {
        "rules": write("a.rules", "input wild, named: bool\nwild -> not pet\nnamed -> pet"),
        "train": write("a.csv", "wild,named,pet\n" + "0,1,1\n1,0,0\n" * 5),
        "unlabelled": write("b.csv", "wild,named\n0,0\n1,1\n"),
    }
    words = [f"--data.{name}={path}" for name, path in files.items()]
    assert main(["run", "custom", *words, "--method=semantic_loss", f"--out={tmp_path / 'out'}"]) == 1
    assert "unlabelled row 2: line 2: wild -> not pet; line 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    ["--method=spl --loss.entropy=0.1", "--method=semantic_loss --trainer.patience=1 --model.ensemble=2"],
)
def test_any_task_can_hide_labels(run, settings):
    few = ["--data.unlabelled=0", "--loss.labelled=10", "--trainer.refit=true"]
    assert run("grid", *GRID, *few, *settings.split())["rows"] == {"labelled": 10, "unlabelled": 26}


def test_a_table_without_any_label_is_refused(write, tmp_path, capsys):
    rules, train = write("a.rules", "cat -> pet"), write("a.csv", "size,cat,pet\n" + "1.5,,\n2.5,,\n" * 5)
    words = [f"--data.rules={rules}", f"--data.train={train}", f"--out={tmp_path / 'out'}"]
    assert main(["run", "custom", *words]) == 1
    assert "no training row has a label" in capsys.readouterr().err


def test_a_comparison_that_would_score_nothing_is_refused(tmp_path, capsys):
    assert main(["compare", "sushi", "--trainer.test=false", f"--out={tmp_path / 'out'}"]) == 1
    assert "add --trainer.refit=false" in capsys.readouterr().err


def test_each_method_has_its_own_settings(write):
    text = "task: grid\nmodel: {dropout: 0.2}\nmethods:\n  spl: {model: {dropout: 0.4}, trainer: {lr: 0.5}}"
    path = str(write("a.yaml", text))
    layer, loss = resolve(path, ["--trainer.lr=0.1"]), resolve(path, ["--method=semantic_loss"])
    assert (layer.model.dropout, layer.trainer.lr, loss.model.dropout, loss.trainer.lr) == (
        0.4,
        0.1,
        0.2,
        0.01,
    )
    assert loss.trainer.epochs == grid.Grid.method_defaults["semantic_loss"]["trainer.epochs"]
    assert loss.trainer.epochs != layer.trainer.epochs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods: [spl]", "takes settings below some of independent"),
        ("methods: {decoded: {data: {rows: 3}}}", "`decoded:` takes only model"),
        ("methods: {decoded: {model: {width: 3}}}", "decoded: .*width"),
        ("methods: {spl: {trainer: {devices: 2}}}", "the same for all methods"),
        ("loss: {ramp: 2}", "loss.ramp must be"),
        ("loss: {views: 2, unlabelled_ratio: 0}", "loss.views=2 needs"),
    ],
)
def test_bad_settings(write, text, message):
    with pytest.raises(ValueError, match=message):
        resolve(str(write("a.yaml", f"task: grid\n{text}")))
