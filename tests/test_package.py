import subprocess
import sys
import zipfile
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

import pytest
import torch

import neurosym as ns
from neurosym.training.parsing import resolve

ROOT = Path(__file__).parents[1]
STORED = Path(__file__).parent / "stored" / "1"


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


def test_every_public_name_loads():
    assert all(getattr(module, name) for module in (ns, ns.pc) for name in module.__all__)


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
