import functools
import gzip
import hashlib
import http.server
import json
import math
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import all_states, assert_fits, index_of
from sklearn.metrics import average_precision_score

import neurosym as ns
from neurosym.cli import main
from neurosym.commands.runs import METHODS
from neurosym.distributions.solutions import NO_STATE
from neurosym.training import datasets
from neurosym.training.checkpoint import load_module
from neurosym.training.parsing import resolve
from neurosym.training.registry import task_named
from neurosym.training.tasks import terrain

CONFIGS = Path(__file__).parents[1] / "configs"
QUICK = ["--trainer.epochs=2", "--model.hidden=[8]"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, out="out"):
        assert main(["run", *map(str, words), "--out", out]) == 0
        return json.loads(Path(out, "metrics.json").read_text())

    return run


def test_a_run_repeats_from_its_config_and_is_never_overwritten(run, capsys):
    first = run("grid", "--data.examples=200", "--data.rows=3", "--seed=3", *QUICK)
    assert set(first["test"]) == {"exact_match", "hamming_accuracy", "consistent", "optimal"}
    assert run("out/config.yaml", out="again")["test"] == first["test"]
    assert main(["run", "grid", "--out", "out"]) == 1
    assert "already holds a run" in capsys.readouterr().err
    assert json.loads(Path("out/metrics.json").read_text()) == first


@pytest.mark.parametrize(
    "settings",
    [
        "--model.q=local --loss.entropy=0.1",
        "--model.q=hidden_tree --model.latents=2",
        "--model.components=2 --model.ensemble=2 --data.evidence=true",
        "--trainer.precision=bf16-mixed",
    ],
)
def test_every_spl_output_is_consistent(run, settings):
    assert (
        run("grid", "--data.examples=100", "--data.rows=3", *QUICK, *settings.split())["test"]["consistent"]
        == 1
    )


@pytest.mark.parametrize(
    ("edges", "error", "cause"), [(0, ns.UnsatisfiableError, "no valid state"), (1, ValueError, "NaN logits")]
)
def test_a_row_that_a_gpu_marks_raises_as_on_the_cpu(run, monkeypatch, edges, error, cause):
    run("grid", "--data.examples=20", "--data.rows=2", "--data.cols=2", *QUICK)
    module = load_module("out/model.ckpt")
    x = torch.tensor([[1.0] * 4 + [1, 0, 0, 1], [edges] * 4 + [1, 0, 0, 1]])
    if torch.cuda.is_available() and not edges:
        module.cuda()
    else:
        states = torch.tensor([[1.0, 0, 0, 1], [NO_STATE] * 4])
        monkeypatch.setattr(module, "predict_batch", lambda _: (states, states))
    with pytest.raises(error, match=f"row 1 has {cause}"):
        module.predict(x)


def test_compare(tmp_path):
    words = ["compare", "grid", "--seeds", "0", "1", "--data.examples=100", "--data.evidence=true", *QUICK]
    assert main([*words, "--loss.entropy=0.01", "--out", str(tmp_path)]) == 0
    table = pd.read_csv(tmp_path / "results.csv", index_col="method")
    scores = [
        json.loads((tmp_path / f"spl-{seed}/metrics.json").read_text())["test"]["hamming_accuracy"]
        for seed in (0, 1)
    ]
    assert list(table.index) == list(METHODS)
    assert table.loc["spl", ["hamming_accuracy", "hamming_accuracy_std"]].tolist() == pytest.approx(
        [np.mean(scores), np.std(scores, ddof=1)]
    )
    assert all((tmp_path / name).stat().st_size for name in ("results.md", "curves.png", "predictions.png"))


@pytest.mark.parametrize(
    "path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_configs_resolve(path):
    assert resolve(str(path)).task == path.parent.name


def test_the_published_grid_task(run, data):
    scores = run(CONFIGS / "grid/paper.yaml")["test"]
    assert scores["exact_match"] >= 0.75 and scores["consistent"] == 1


@pytest.mark.parametrize(("name", "target"), [("eisen_FUN", 0.3), ("cellcycle_FUN", 0.25)])
def test_hmc_defaults(run, data, name, target):
    scores = run("hmc", f"--data.name={name}")["test"]
    assert scores["auprc"] >= target and scores["consistent"] == 1
    labels = task_named("hmc").load(resolve("out/config.yaml")).test.y
    probabilities = ns.predict("out", data / f"hmc/{name}.test.arff").iloc[:, labels.shape[1] :]
    assert average_precision_score(labels, probabilities, average="micro") == pytest.approx(
        scores["auprc"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("hierarchy", "label", "hidden", "trials"),
    [("a/b,c", "a/b", [512, 512], 2), ("root/a,root/b,a/c,b/c", "c", [512, 512, 256], 0)],
)
def test_hmc_fills_its_blanks_from_the_hierarchy(run, hierarchy, label, hidden, trials):
    rows = "".join(f"{number % 7 / 2},{label if number % 2 else 'a'}\n" for number in range(20))
    header = f"@relation r\n@attribute x numeric\n@attribute class hierarchical {hierarchy}\n@data\n"
    Path("a.arff").write_text(header + rows)
    words = ["hmc", "--data.train=a.arff", "--trainer.epochs=1"]
    assert len(run(*words)["search"]) == trials
    stored = resolve("out/config.yaml")
    assert stored.model.hidden == hidden
    assert stored.model.filled() == load_module("out/model.ckpt").config.model

    own = resolve("hmc", ["--data.train=a.arff", "--model.hidden=[]", "--model.dropout=0", "--search=[{}]"])
    task_named("hmc").load(own)
    assert (own.model.hidden, own.model.dropout, own.search) == ([], 0, [{}])


def test_sushi_places_are_those_of_the_bits(tmp_path):
    file = tmp_path / "a.soc"
    file.write_text("1: 3,1,4,2,5\n1: 5,4,3,2,1\n")
    words = [f"--data.file={file}", "--data.targets=[4,5]"]
    bits, places = (
        task_named("sushi").load(resolve("sushi", [*words, f"--data.features={kind}"]))
        for kind in ("bits", "places")
    )
    assert sorted(places.train.join(places.test).x.tolist()) == [[1, 2, 0], [2, 1, 0]]
    assert torch.equal(bits.train.x.view(-1, 3, 3).argmax(2).float(), places.train.x)


@pytest.mark.parametrize(
    "words",
    [
        "hmc --data.name=eisen_GO --model.trees=2",
        "sushi",
        "semi_supervised --method=spl --trainer.batch_size=2048 --model.channels=[]",
    ],
)
def test_other_published_tasks(run, data, words):
    assert run(*words.split(), *QUICK)["test"]["consistent"] == 1


def test_terrain_reads_what_it_generates(run, tmp_path):
    arrays = dict(zip(("maps", "shortest_paths", "vertex_weights"), terrain.generate(4, 40), strict=True))
    for split in ("train", "val", "test"):
        for kind, array in arrays.items():
            np.save(tmp_path / f"{split}_{kind}.npy", array)
    scores = run("terrain", f"--data.folder={tmp_path}", "--trainer.epochs=40")["test"]
    assert scores["consistent"] == 1 and scores["optimal"] >= max(scores["exact_match"], 0.9)
    assert ns.predict("out", tmp_path / "test_maps.npy").shape == (40, 32)


@pytest.fixture
def pets(write):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "time": 1.7e9 + rng.normal(size=400),
            "kind": rng.choice(["a", "b"], 400),
            "wild": rng.integers(2, size=400),
        }
    )
    frame["=A1"] = ((frame.kind == "a") & (frame.wild == 0)).astype(float)
    frame["cat"] = (frame["=A1"] * (frame.time > 1.7e9)).where(rng.random(400) < 0.8)
    write("pets.rules", 'cat -> "=A1"\nwild -> ~"=A1"')
    return frame


CUSTOM = [
    "custom",
    "--data.rules=pets.rules",
    "--data.inputs=[wild]",
    "--trainer.epochs=30",
    "--model.hidden=[32]",
    "--trainer.lr=0.03",
]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.csv", "--method=spl"),
        ("a.parquet", "--method=independent"),
        ("a.npz", "--method=semantic_loss --loss.in_parts=true"),
    ],
)
def test_a_users_table_from_training_to_prediction(run, pets, name, settings):
    pets.to_csv("a.csv"), pets.to_parquet("a.parquet")
    np.savez("a.npz", **{column: np.array(pets[column].tolist()) for column in pets})
    assert run(*CUSTOM, f"--data.train={name}", *settings.split())["test"]["exact_match"] > 0.9
    Path("pets.rules").unlink()
    new = pd.DataFrame({"wild": [0, 0, 1], "kind": ["A", "new", "a"], "time": [1.7e9 + 1, None, 1.7e9]})
    new.to_csv("new.csv", sep=";", decimal=",", index=False)
    assert main(["predict", "out", "new.csv", "-o", "labels.csv"]) == 0
    written, returned = pd.read_csv("labels.csv"), ns.predict("out/model.ckpt", new)
    assert list(written) == ["cat", "'=A1", "p(cat)", "p(=A1)"]
    assert written.iloc[[0, 2], :2].to_numpy().tolist() == [[1, 1], [0, 0]]
    np.testing.assert_allclose(written, returned, atol=1e-6)


def test_labels_are_checked_before_training(run, pets, capsys):
    pets.loc[5, ["cat", "=A1"]] = 1, 0
    pets.to_csv("a.csv")
    assert main(["run", *CUSTOM, "--data.train=a.csv", "--out=out"]) == 1
    assert 'a.csv, line 7 breaks: line 1: cat -> "=A1"' in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_checkpoint_imports_a_network_only_when_told_to(run, pets):
    pets.to_csv("a.csv")
    run(
        *CUSTOM,
        "--data.train=a.csv",
        "--model.class_path=torch.nn.Linear",
        '--model.init_args={"bias": false}',
    )
    with pytest.raises(ValueError, match=r"holds the network torch\.nn\.Linear"):
        ns.predict("out", pets)
    assert load_module("out/model.ckpt", "torch.nn.Linear").members[0].gate.bias is None


def test_the_taxonomy_layer_against_enumeration():
    parents = {"b": "a", "c": "a", "d": ["b", "c"], "e": [], "f": ["d", "e"]}
    layer, states = ns.TaxonomyLayer(6, parents, gate=torch.nn.Identity), all_states(6)
    logits, table = 1 + torch.randn(3, 6).double(), torch.ones(3, 64).double()
    for label, above in enumerate(layer.taxonomy.parents):
        chance = logits[:, label, None].sigmoid() * states[:, above].prod(1)
        table *= chance.where(states[:, label] == 1, 1 - chance)
    dist = layer(logits)
    torch.testing.assert_close(dist.log_prob(states[:, None]).T.exp(), table)
    torch.testing.assert_close(dist.mean, table @ states)
    torch.testing.assert_close(dist.entropy(), torch.special.entr(table).sum(1))
    assert_fits(index_of(dist.sample((5000,))[:, 0]), table[0])
    assert (
        ns.hierarchy(parents)
        .satisfied(layer(torch.randn(500, 6) * torch.tensor([1, 9, math.inf] * 2)).decode())
        .all()
    )
    assert torch.equal(dist.mode, states[table.argmax(1)])
    torch.testing.assert_close(dist.topk(4)[1].T.exp(), table.topk(4).values)
    without_d = states[:, layer.taxonomy.outputs.index("d")] == 0
    unknown = dict.fromkeys(layer.taxonomy.outputs) | {"d": False}
    torch.testing.assert_close(dist.log_prob(unknown).exp(), table[:, without_d].sum(1))
    given = torch.nn.functional.normalize(table * without_d, 1)
    torch.testing.assert_close(dist.condition({"d": False}).mean, given @ states)
    divergence = torch.distributions.kl_divergence(dist, layer(logits.roll(1, 0)))
    torch.testing.assert_close(divergence, (table.xlogy(table) - table.xlogy(table.roll(1, 0))).sum(1))
    with pytest.raises(ValueError, match="another hierarchy"):
        ns.TaxonomyLayer(6, {**parents, "f": "e"}, gate=torch.nn.Identity).load_state_dict(layer.state_dict())


def test_a_taxonomy_too_entangled_to_compile_still_decodes():
    parents = {f"{i}&{j}": [f"a{i}", f"b{j}"] for i in range(20) for j in range(20)}
    layer = ns.TaxonomyLayer(3, parents)
    dist = layer(torch.randn(5, 3))
    assert layer.taxonomy.satisfied(dist.decode()).all()
    with pytest.raises(ns.IntractableError, match="too entangled"):
        _ = dist.mode


@pytest.mark.parametrize("method", [*METHODS, "semantic_loss --loss.in_parts=true"])
def test_a_table_with_categorical_labels_and_inputs(run, write, method):
    rng = np.random.default_rng(0)
    shop = pd.DataFrame({"price": rng.uniform(0, 200, 300), "kind": rng.choice(["shoe", "hat"], 300)})
    shop["girth"] = rng.uniform(0, 3, 300)
    shop["size"] = np.array(["S", "M", "XL"])[np.minimum(shop.girth.astype(int), 2 - (shop.kind == "shoe"))]
    shop["sale"] = shop.price <= 100
    rules = "input kind: {hat, shoe}\ninput price: real\noutput size: {XL, M, S}\n"
    rules += "kind = shoe -> size != XL\nprice > 100 -> not sale"
    files = f"--data.rules={write('shop.rules', rules)}", f"--data.train={write('shop.csv', shop.to_csv())}"
    assert run("custom", *files, *f"--method={method}".split())["test"]["exact_match"] > 0.8
    predicted = ns.predict("out", shop[["girth", "kind", "price"]])
    assert list(predicted) == ["size", "sale", "p(size=XL)", "p(size=M)", "p(size=S)", "p(sale)"]
    assert ns.Rules.parse(rules).satisfied(predicted, shop).all()
    assert (predicted["size"] == shop["size"]).mean() > 0.8


def test_downloads(write, tmp_path, monkeypatch):
    write("good.txt.gz", gzip.compress(b"rows")), write("bad.txt", "other rows")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    files = dict.fromkeys(["good.txt.gz", "bad.txt", "later.txt"], hashlib.sha256(b"rows").hexdigest())
    sources = {"set": {"address": f"http://127.0.0.1:{server.server_port}/", "files": files}}
    monkeypatch.setattr(datasets, "SOURCES", write("sources.yaml", json.dumps(sources)))
    monkeypatch.setenv("NEUROSYM_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert datasets.fetch("set", "good.txt").read_text() == "rows"
    with pytest.raises(OSError, match="checksum is wrong"):
        datasets.fetch("set", "bad.txt")
    server.shutdown(), server.server_close()
    assert datasets.fetch("set", "good.txt").read_text() == "rows"
    with pytest.raises(OSError, match=r"Fetch http://127.*/later.txt and save it as .*data/set/later.txt"):
        datasets.fetch("set", "later.txt")
