"""Compiled and exported DecoNets give the eager net's numbers."""

import contextlib
import math
import subprocess
import sys

import pytest
import torch
from scipy.special import log_ndtr
from torch.testing import assert_close

import neurosym as ns
from neurosym import pc
from neurosym.pc.log_cdf import log_cdf

SHAPE = (2, 5, 6)
FREE_ROWS = [{0: torch.export.Dim("rows")}]
IN_ANOTHER_PROCESS = """
import sys, torch
from neurosym.pc import DecoNet

served = torch.export.load(sys.argv[1]).module()
for images, expected in torch.load(sys.argv[2]):
    certificate = served(images)
    torch.testing.assert_close((certificate.labels, certificate.radii), expected, rtol=0, atol=1e-10)
"""


class Calling(torch.nn.Module):
    """`function(net, images)` as a module."""

    def __init__(self, function, net=None):
        super().__init__()
        self.function, self.net = function, net

    def forward(self, images):
        return self.function(self.net, images)


@pytest.fixture
def net():
    torch.compiler.reset()
    net = pc.DecoNet(SHAPE, 3, sigma=0.3, patch=2, units=3).eval()
    for parameter in (net.bias, net.logits):
        torch.nn.init.normal_(parameter)
    return net


def batches():
    """The last two lie far out in the neurons' tails."""
    return [scale * torch.rand(rows, *SHAPE) for rows, scale in ((1, 1), (9, 1), (7, 30), (7, 1e4))]


def in_onnx(module, example):
    onnxruntime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(module.eval(), (example,), dynamic_shapes=FREE_ROWS, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def test_training_compiles_whole_once_for_all_sizes(net):
    compiled = torch.compile(net.loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((11, "default"), (7, "fail_on_recompile")):
        images, labels = torch.rand(rows, *SHAPE), torch.randint(3, (rows,))
        with torch.compiler.set_stance(stance):
            losses = compiled(images, labels), net.loss(images, labels)
        assert_close(*losses)
        assert_close(*(torch.autograd.grad(loss, list(net.parameters())) for loss in losses))


def test_compiled_scores_stay_in_float32_under_autocast(net):
    images = torch.rand(4, *SHAPE)
    with torch.autocast("cpu", torch.bfloat16):
        logs = torch.compile(net, fullgraph=True, backend="aot_eager")(images)
    assert_close(logs, net(images))


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e200])
def test_a_traced_certificate_marks_the_images_that_eager_refuses(bad, net):
    images = torch.rand(3, *SHAPE, dtype=torch.float64)
    labels, radii = net.certify(images)
    images[1], labels[1], radii[1] = bad, -1, 0
    with pytest.raises(ValueError, match="not finite"):
        net.certify(images)
    compiled = torch.compile(net.certify, fullgraph=True, backend="aot_eager")
    assert_close(tuple(compiled(images)), (labels, radii))


@pytest.mark.parametrize("backend", [None, "portable"])
def test_exported_certificates_in_another_process(backend, net, tmp_path):
    certifier, paths = Calling(pc.DecoNet.certify, net), [tmp_path / "net.pt2", tmp_path / "cases"]
    with ns.use_backend(backend) if backend else contextlib.nullcontext():
        program = torch.export.export(certifier, (torch.rand(4, *SHAPE),), dynamic_shapes=FREE_ROWS)
    torch.export.save(program, paths[0])
    torch.save([(images, tuple(net.certify(images))) for images in batches()], paths[1])
    done = subprocess.run([sys.executable, "-c", IN_ANOTHER_PROCESS, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("sigma", [None, 0])
def test_onnx_gives_the_scores_far_into_the_tails(sigma, net):
    served = in_onnx(Calling(lambda net, images: net(images, sigma), net), torch.rand(4, *SHAPE))
    for images in batches():
        assert_close(served(images), net(images, sigma))


def test_onnx_keeps_float64(net):
    served = in_onnx(net.double(), torch.rand(4, *SHAPE).double())
    for images in map(torch.Tensor.double, batches()):
        assert_close(served(images), net(images), rtol=1e-12, atol=1e-12)


def test_the_log_cdf_in_onnx_is_scipys():
    far = torch.cat([torch.logspace(-20, 100, 500, dtype=torch.float64), torch.tensor([math.inf])])
    z = torch.cat([torch.linspace(-40, 40, 8001), far, -far, torch.tensor([math.nan])])
    served = in_onnx(Calling(lambda _, z: log_cdf(z)), z)
    assert_close(served(z), torch.from_numpy(log_ndtr(z.numpy())), rtol=1e-13, atol=1e-13, equal_nan=True)


def test_certificates_say_why_they_cannot_go_to_onnx(net):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"certify\(\) cannot be exported to ONNX"):
        in_onnx(Calling(pc.DecoNet.certify, net), torch.rand(4, *SHAPE))
