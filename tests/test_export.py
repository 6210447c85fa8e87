"""Exported layers, in processes that have other rules, or no torch."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from heads import HEADS, Served
from torch.testing import assert_close

import neurosym as ns
from neurosym import engine

SIZES = [(1, 1), (2, 12), (9, 3)]  # rows, and length
IN_ANOTHER_PROCESS = """
import sys, torch
import neurosym as ns

other = ns.SemanticProbabilisticLayer(4, ns.exactly(3, 4))
other(torch.zeros(4)).decode()
for name in sys.argv[1:]:
    served = torch.export.load(f"{name}.pt2").module()
    for arguments, expected in torch.load(f"{name}.cases"):
        torch.testing.assert_close(served(*arguments), expected, msg=lambda text: f"{name}: {text}")
"""
NEVER_RUN_BEFORE = """
import torch
import neurosym as ns

class Decoder(ns.TaxonomyLayer):
    def forward(self, x):
        return super().forward(x).decode()

model, x = Decoder(4, {"cat": ["pet", "hunter"], "dog": "pet"}), torch.randn(3, 4)
with ns.use_backend("portable"):
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
torch.export.save(program, "portable.pt2")
torch.save([((x,), model(x)) for x in (torch.randn(1, 4), torch.randn(9, 4))], "portable.cases")
"""
WITHOUT_NEUROSYM = """
import sys, torch

sys.modules["neurosym"] = None
served = torch.export.load("portable.pt2").module()
for arguments, expected in torch.load("portable.cases"):
    torch.testing.assert_close(served(*arguments), expected)
"""
WITHOUT_TORCH = """
import sys

sys.modules["torch"] = sys.modules["neurosym"] = None
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
for case in sys.argv[1:]:
    arguments = dict(zip([each.name for each in session.get_inputs()], np.load(case).values()))
    np.savez(f"answer {case}", *session.run(None, arguments))
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def exported(model):
    return torch.export.export(model, model.example(3), dynamic_shapes=model.dynamic_shapes())


@torch.no_grad()
def save(model, name):
    torch.export.save(exported(model), f"{name}.pt2")
    torch.save([(example := model.example(*size), model(*example)) for size in SIZES], f"{name}.cases")


def test_an_exported_layer_carries_its_rules():
    for name in HEADS:
        save(Served(name), name)
    run(IN_ANOTHER_PROCESS, *HEADS)


def test_the_portable_backend_exports_without_operators_of_ours():
    run(NEVER_RUN_BEFORE)
    run(WITHOUT_NEUROSYM)


def test_an_exported_layer_raises_as_the_layer_does():
    model = Served("independent")
    x, y, given = model.example(4)
    x[2, 0] = math.nan
    with pytest.raises(ValueError, match="row 2 has NaN"):
        exported(model).module()(x, y, given)
    with pytest.raises(RuntimeError, match="belong to another process"):
        torch.ops.neurosym.best_state("0", None, [4, 8, 0], x, None, None, [True, False, False])


@pytest.mark.parametrize("name", ["categorical", "local", "mixture", "entangled", "sequence"])
def test_onnx_runtime_gives_the_same_answers(name):
    pytest.importorskip("onnxruntime")
    model = Served(name).eval()
    program = torch.onnx.export(model, model.example(3), dynamic_shapes=model.dynamic_shapes(), verbose=False)
    program.save("model.onnx")
    assert {node.domain for node in program.model.graph.all_nodes()} == {""}
    examples = [model.example(*size) for size in SIZES]
    for scale in (1e3, 1e9, 1e30, math.nan):
        x, *rest = model.example(20)
        examples.append((scale * x, *rest))
    for number, example in enumerate(examples):
        np.savez(f"{number}.npz", *example)
    run(WITHOUT_TORCH, *(f"{number}.npz" for number in range(len(examples))))

    *answers, of_nan = (
        tuple(map(torch.from_numpy, np.load(f"answer {number}.npz").values()))
        for number in range(len(examples))
    )
    for example, answer in zip(examples, answers, strict=False):
        x, _, *extra = example
        assert model.head(x * 0, *extra).support.check(answer[0]).all()
        assert_close(answer, model(*example), atol=1e-3 if x.abs().max() > 100 else 1e-5, rtol=1e-4)
    assert (of_nan[0] < 0).all() and of_nan[2].isnan().all()


def test_onnx_keeps_the_digits_of_thresholds_and_takes_infinite_logits():
    onnxruntime = pytest.importorskip("onnxruntime")
    rules = "input p, t: real\noutput size: {S, M, L}\nlow <-> p < 0.1\nlate <-> t > 1700000001"

    class Marginals(ns.SemanticProbabilisticLayer):
        def forward(self, logits, p, t):
            return super().forward(logits, {"p": p, "t": t}).mean

    model = Marginals(5, ns.Constraint.parse(rules), gate=lambda width: torch.nn.Identity()).eval()
    logits = torch.tensor([[math.inf, 0, -math.inf, 0, 0], [-math.inf, 0, 0, 0, 0]])
    p, t = torch.tensor([[0.1, 0.0999999999], [1700000001, 1700000002]], dtype=torch.float64)
    example = {"logits": logits, "p": p.clone(), "t": t.clone()}
    program = torch.onnx.export(model, tuple(example.values()), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    [means] = session.run(None, {name: value.numpy() for name, value in example.items()})
    assert means == pytest.approx(np.array([[1, 0, 0, 0, 0], [0, 0.5, 0.5, 1, 1]]), abs=1e-6)


def test_what_has_no_standard_operators_says_so():
    class Sampler(Served):
        def forward(self, x, y):
            return self.head(x).sample()

    with (
        ns.use_backend("portable"),
        pytest.raises(NotImplementedError, match=r"sample\(\) cannot be exported"),
    ):
        exported(Sampler("local"))
    pytest.importorskip("onnxscript")
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"sample\(\) cannot be exported"):
        torch.onnx.export(Sampler("local").eval(), (torch.randn(2, 4), None), verbose=False)


@pytest.mark.parametrize("k", [1, 8])
@pytest.mark.parametrize(
    ("builder", "sizes"), [("permutation", [4]), ("exactly", [1, 37]), ("exactly", [3, 3])]
)
def test_the_portable_passes_are_the_engines(builder, sizes, k):
    circuit = getattr(ns, builder)(*sizes).circuit.with_edge_weights()
    evidence = torch.full((5, circuit.num_variables), math.nan)
    evidence[0, :2], evidence[1, 0] = 1, 0
    factors = engine.Factors(torch.randn(5, circuit.one), torch.randn(1, circuit.size), evidence)

    def results():
        scores, states = engine.best_states(circuit, factors, k)
        flows = engine.flows(circuit, factors, engine.LEAVES_AND_WEIGHTS)
        score, best = engine.best_state(circuit, factors)
        return flows, scores, states[:, score > -math.inf], score, best[score > -math.inf]

    with ns.use_backend("portable"):
        portable = results()
    assert_close(portable, results())
