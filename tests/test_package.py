import graphlib
import subprocess
import sys
import zipfile
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

import pandas as pd
import pytest
import torch

import neurosym as ns
from neurosym import SemanticProbabilisticLayer as Layer
from neurosym.training.parsing import resolve

ROOT = Path(__file__).parents[1]
STORED = Path(__file__).parent / "stored" / "1"
TREE = {"cat": "pet", "dog": "pet", "fish": "pet", "pet": "animal", "wolf": "animal"}
TAGS = ns.bio(3, ["O", "B-X", "I-X"])
STORED_LAYERS = {
    "tree": lambda: Layer(3, ns.hierarchy(TREE)),
    "exclusive": lambda: Layer(3, ns.hierarchy(TREE, exclusive=True)),
    "exclusive local": lambda: Layer(3, ns.hierarchy(TREE, exclusive=True), q="local"),
    "replicas": lambda: Layer(3, ns.Constraint.parse("(a | b) & (c -> d)\nb -> c"), q="local", replicas=2),
    "classes": lambda: Layer(
        3, ns.Constraint.parse("a & d -> x\nb -> ~e", outputs=list("abcdef"), inputs=["x"]), 2, classes=[2, 4]
    ),
    "classes local": lambda: Layer(3, TAGS, classes=3, q="local"),
    "classes hidden": lambda: Layer(3, TAGS, classes=3, q=ns.hidden_tree(TAGS, 2)),
}


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    source = tmp_path / "source"
    copytree(ROOT / "neurosym", source / "neurosym", ignore=ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        copy(ROOT / name, source)
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packed == {path.relative_to(source).as_posix() for path in (source / "neurosym").rglob("*.*")}


def test_no_file_imports_itself_through_others_or_shares_its_name():
    grimp = pytest.importorskip("grimp")
    imports = grimp.build_graph("neurosym", exclude_type_checking_imports=True, cache_dir=None)
    files = [name for name in imports.modules if not imports.find_children(name)]
    graph = {name: imports.find_modules_directly_imported_by(name) for name in files}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(files)
    assert len({name.rpartition(".")[2] for name in files}) == len(files)


def test_every_public_name_loads():
    assert all(getattr(module, name) for module in (ns, ns.pc) for name in module.__all__)


def test_losses_and_layers_do_not_import_the_compiler_of_torch():
    script = """
import sys, torch, neurosym as ns
rules, x = ns.exactly(1, 3), torch.zeros(2, 3, requires_grad=True)
ns.SemanticLoss(rules)(x).backward()
ns.SemanticProbabilisticLayer(3, rules)(x).decode()
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"]


def test_files_of_format_version_1():
    assert ns.Constraint.load(STORED / "rules.circuit").violations([[1, 0]], [[0]]) == [
        ["line 1: cat -> pet"]
    ]
    expected = torch.load(STORED / "expected.pt")
    layer = ns.SemanticProbabilisticLayer.from_state_dict(torch.load(STORED / "layer.pt"))
    torch.testing.assert_close(layer(torch.ones(2), [0]).mean, expected["layer"])
    for name in ("dense", "sparse"):
        torch.testing.assert_close(ns.pc.load(STORED / f"{name}.circuit")().mean, expected[name])
    predicted = ns.predict(STORED / "model.ckpt", [[1, 1, 1, 1, 1, 0, 0, 1]])
    assert predicted.to_numpy()[0] == pytest.approx(expected["run"].numpy(), abs=1e-5)
    assert resolve(str(STORED / "config.yaml")).data.rows == 2


@pytest.mark.parametrize("name", STORED_LAYERS)
def test_layers_of_format_version_1(name):
    """Both rebuilt from the file, and loaded into the layer that the same program makes today."""
    stored = torch.load(STORED / "layers.pt")[name]
    fresh = STORED_LAYERS[name]()
    fresh.load_state_dict(stored["state"])
    for layer in (fresh, Layer.from_state_dict(stored["state"])):
        dist = layer(torch.linspace(-1, 1, 6).view(2, 3), [0] if layer.constraint.inputs else None)
        torch.testing.assert_close(dist.mean, stored["mean"])
        torch.testing.assert_close(dist.decode(), stored["decode"])
        torch.testing.assert_close(dist.log_prob(stored["decode"]), stored["log_prob"])


def test_a_network_of_format_version_1():
    network = ns.pc.load(STORED / "network.circuit")
    assert network.marginals({"grass": "wet"})["rain"].tolist() == pytest.approx([0.6, 0.4])
    assert network.mpe() == {"rain": "no", "grass": "dry"}


@pytest.mark.parametrize("name", ["tree", "parts", "parents"])
def test_runs_of_format_version_1(name):
    predicted = ns.predict(STORED / f"{name}.ckpt", pd.DataFrame({"weight": [4, 45]}))
    assert predicted.to_numpy() == pytest.approx(torch.load(STORED / "runs.pt")[name].numpy(), abs=1e-5)
