import io
import math

import mpmath
import numpy as np
import pytest
import torch
from scipy.special import ndtri_exp

import neurosym as ns
from neurosym import pc
from neurosym.pc.deconets import normal_quantiles

SOFTNESS = 0.1


def scrambled(shape, classes=3, sigma=0.4, **options):
    net = pc.DecoNet(shape, classes, sigma, **options).double()
    for parameter in (net.bias, net.logits):
        torch.nn.init.normal_(parameter)
    return net.requires_grad_(False)


def half_spaces(normal, offset, sigma):
    """Class 0 is the side of a plane that `normal` points to, and class 1 the other."""
    net = pc.DecoNet((1, 1, len(normal)), 2, sigma, patch=len(normal), units=1).double().requires_grad_(False)
    net.weight[0] = torch.stack([normal, -normal], 1)
    net.bias[0, 0] = normal.new_tensor([offset, -offset])
    return net


def bars(count):
    """Noisy 6 x 6 images of a bar that lies, stands or slants, in any place."""
    labels, places = torch.randint(3, (count,)), torch.randint(6, (count, 1, 1))
    rows, columns = torch.meshgrid(torch.arange(6), torch.arange(6), indexing="ij")
    lines = torch.stack([rows, columns, (rows + columns) % 6])[labels]
    return ((lines == places) + 0.1 * torch.randn(count, 6, 6))[:, None], labels


@pytest.mark.parametrize(("shape", "patch"), [((1, 1, 3), 2), ((1, 3, 1), 1), ((3, 1, 1), None)])
def test_smoothing_is_the_integral_of_the_plain_scores(shape, patch):
    net, image = scrambled(shape, patch=patch, units=2), torch.rand(shape).double()
    for parameter in (net.weight, net.bias):  # Quadrature needs gentle steps near the image.
        parameter *= SOFTNESS
    nodes, masses = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(24))
    noise = net.sigma * torch.cartesian_prod(*[nodes] * 3).view(-1, *shape)
    shares = torch.cartesian_prod(*[masses / masses.sum()] * 3).prod(1)
    assert torch.allclose(net(image).exp(), shares @ net(image + noise, sigma=0).exp(), rtol=1e-7, atol=0)


@pytest.mark.parametrize(("shape", "patch"), [((2, 5, 3), None), ((1, 4, 7), 3)])
def test_smoothing_agrees_with_samples(shape, patch):
    net, image, count = scrambled(shape, patch=patch, units=4), torch.rand(shape).double(), 10_000
    scores = net(image + net.sigma * torch.randn(count, *shape), sigma=0).exp()
    errors = (scores.mean(0) - net(image).exp()) / (scores.std(0) / math.sqrt(count))
    assert errors.abs().max() < 4
    assert (scores.std(0) / math.sqrt(count) < 0.05 * scores.mean(0)).all()


def test_scores_are_bounded_for_any_parameters():
    net = scrambled((2, 4, 4), units=3)
    net.logits *= 50
    assert net(100 * torch.randn(500, 2, 4, 4).double(), sigma=0).max() < 1e-14
    net.bias.fill_(1e3)  # Every neuron is 1, and the bound is reached.
    assert net(torch.rand(2, 4, 4).double()).abs().max() < 1e-14


@pytest.mark.parametrize("sigma", [0.1, 0.5, 3.0])
def test_a_plane_is_certified_up_to_its_distance(sigma):
    normal = torch.tensor([0.6, -0.8], dtype=torch.float64)
    distances = sigma * torch.tensor([-4, -1, -1e-3, 0.5, 3], dtype=torch.float64)
    images = ((distances[:, None] + 0.25) * normal).view(-1, 1, 1, 2)
    for length in (0.1, 1e3):
        labels, radii = half_spaces(length * normal, -0.25 * length, sigma).certify(images)
        exact = distances.abs() * sigma * length / math.hypot(SOFTNESS, sigma * length)
        assert torch.equal(labels, (distances < 0).long())
        assert (radii < exact).all() and (radii > 0.9 * exact).all()
    assert torch.allclose(
        half_spaces(normal * 10, -2.5, sigma).certify(images).radii[1:4], distances[1:4].abs(), 0.01
    )


def test_rounding_never_reaches_across_a_plane():
    """A score rounds to 1 some 8 deviations from the plane, and its quantile would then be infinite."""
    distances = torch.cat([torch.logspace(-18, 3, 200), torch.linspace(0, 40, 200)]).double()
    for origin in (0, 1e6):
        images = origin + distances
        net = half_spaces(torch.tensor([2.0**30]).double(), -origin * 2.0**30, sigma=1.0)
        radii = net.certify(images.view(-1, 1, 1, 1)).radii
        assert ((radii >= 0) & (radii <= images - origin)).all()
    net = half_spaces(torch.tensor([10.0]).double(), 0, sigma=1.0)
    radii = net.certify(distances.view(-1, 1, 1, 1)).radii
    assert ((radii <= distances) & (radii > distances / 2 - 1e-9)).all()


def precise_radius(net, image):
    """For a row of two patches of two pixels, in 60 digits."""

    def mixed(logits, values):
        weights = [mpmath.exp(logit) for logit in logits]
        return mpmath.fdot(weights, values) / mpmath.fsum(weights)

    def neuron(patch, number):
        weight, bias = net.weight[patch, :, number].tolist(), float(net.bias[patch, 0, number])
        variance = mpmath.mpf(SOFTNESS) ** 2 + mpmath.mpf(net.sigma) ** 2 * mpmath.fdot(weight, weight)
        pixels = image.view(2, 2)[patch].tolist()
        return mpmath.ncdf((mpmath.fdot(weight, pixels) + bias) / mpmath.sqrt(variance))

    def quantile(label):
        neurons = [[neuron(patch, 2 * label + unit) for unit in range(2)] for patch in range(2)]
        of_inputs, of_root = net.logits[:8].view(2, 2, 2).tolist(), net.logits[8:].tolist()
        left, right = ([mixed(row, neurons[patch]) for row in of_inputs[patch]] for patch in range(2))
        log = mpmath.log(mixed(of_root, [a * b for a, b in zip(left, right, strict=True)]))
        return mpmath.findroot(lambda z: mpmath.log(mpmath.ncdf(z)) - log, float(ndtri_exp(float(log))))

    with mpmath.workdps(60):
        return net.sigma / 2 * abs(quantile(0) - quantile(1))


@pytest.mark.parametrize(("sigma", "logit_scale"), [(0.5, 1), (0.01, 1), (0.05, 100), (0.5, 1000)])
def test_rounding_never_overstates_a_radius(sigma, logit_scale):
    net = scrambled((1, 1, 4), 2, sigma, patch=2, units=2)
    net.logits *= logit_scale
    net.bias -= 2
    images = torch.randn(8, 1, 1, 4)
    for image, radius in zip(images, net.float().certify(images).radii.tolist(), strict=True):
        assert 0 < precise_radius(net, image) - radius < 1e-6


def test_quantiles():
    logs = -torch.logspace(-13, 9, 300, dtype=torch.float64)
    assert torch.allclose(torch.special.log_ndtr(normal_quantiles(logs)), logs, rtol=1e-13, atol=0)
    assert np.allclose(normal_quantiles(logs), ndtri_exp(logs.numpy()), rtol=1e-9, atol=0)
    assert torch.autograd.gradgradcheck(normal_quantiles, logs[160:240:10].clone().requires_grad_())


def flipped(net, images, labels, radii):
    """Which labels change anywhere on a path of projected gradient steps."""
    change, radii = torch.zeros_like(images), radii.view(-1, 1, 1, 1)
    found = torch.zeros_like(labels, dtype=torch.bool)
    for _ in range(30):
        logs = net(images + change.requires_grad_())
        found |= logs.argmax(1) != labels
        lead = logs.gather(1, labels[:, None]) - logs.scatter(1, labels[:, None], -math.inf).amax(1, True)
        (slope,) = torch.autograd.grad(lead.sum(), change)
        change = change.detach() - 0.2 * radii * slope / torch.linalg.vector_norm(slope, 2, (1, 2, 3), True)
        change *= (radii / torch.linalg.vector_norm(change, 2, (1, 2, 3), True)).clamp(max=1)
    return found


def test_training_gives_radii_that_an_attack_respects():
    net = pc.DecoNet((1, 6, 6), 3, sigma=0.3, units=12)
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        net.loss(*bars(32)).backward()
        optimizer.step()
    images, truth = bars(100)
    labels, radii = net.requires_grad_(False).certify(images)
    assert ((labels == truth) & (radii > 0.2)).float().mean() > 0.9
    assert not flipped(net, images.double(), labels, radii).any()
    assert flipped(net, images.double(), labels, 2.5 * radii).float().mean() > 0.9  # The attack has teeth.


def test_gradients():
    net, labels = scrambled((1, 2, 3), units=2), torch.tensor([2, 0])
    images = torch.rand(2, 1, 2, 3, dtype=torch.float64, requires_grad=True)
    inputs = (images, *net.requires_grad_().parameters())
    assert torch.autograd.gradcheck(lambda *_: net.loss(images, labels), inputs, fast_mode=True)


def test_backends_agree(backend, device):
    net, images = scrambled((1, 3, 3), units=2), torch.rand(2, 1, 3, 3)
    with ns.use_backend("reference"):
        expected = net.certify(images).radii
    assert torch.allclose(net.to(device).certify(images.to(device)).radii.cpu(), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_batch_shapes(batch):
    net, images = pc.DecoNet((2, 5, 1), 4, 0.5, units=2), torch.rand(*batch, 2, 5, 1)
    labels, radii = net.certify(images)
    assert net(images).shape == (*batch, 4) and labels.shape == radii.shape == batch
    for image, radius in zip(images.view(-1, 2, 5, 1), radii.flatten(), strict=True):
        assert torch.isclose(net.certify(image).radii, radius) and net.loss(images, labels).isfinite()


def test_precisions():
    net, images = pc.DecoNet((3, 8, 8), 3, 0.5, units=4), torch.rand(4, 3, 8, 8)
    logs, (labels, radii) = net(images), net.certify(images)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(net(images), logs) and torch.equal(net.certify(images).radii, radii)
        loss = net.loss(images.bfloat16(), labels)
    loss.backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in net.parameters())
    assert torch.allclose(net.double()(images), logs.double(), atol=1e-5)
    assert torch.equal(net.certify(images).radii, radii)
    assert torch.allclose(net.bfloat16()(images.bfloat16()), logs, atol=0.1)


def test_state_dict():
    net, images, file = scrambled((1, 5, 6)), torch.rand(3, 1, 5, 6), io.BytesIO()
    torch.save(net.state_dict(), file)
    file.seek(0)
    state, copy = torch.load(file, weights_only=True), scrambled((1, 5, 6))
    copy.load_state_dict(state)
    assert torch.equal(copy(images), net(images))
    for other in (scrambled((1, 6, 6)), scrambled((1, 5, 6), sigma=0.5)):
        with pytest.raises(ValueError, match=r"are for shape=\(1, 5, 6\), patch=\(3, 3\) and sigma=0.4"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, x: pc.DecoNet((4, 4), 2, 0.5), r"must be \(channels, height, width\), got \(4, 4\)"),
        (lambda net, x: pc.DecoNet((1, 4, 4), 1, 0.5), "classes=1"),
        (lambda net, x: pc.DecoNet((1, 4, 4), 2, 0.5, patch=0), "patch=0"),
        (lambda net, x: pc.DecoNet((1, 4, 4), 2, 0), "sigma must be positive"),
        (lambda net, x: net(x, sigma=math.nan), "sigma must be positive"),
        (lambda net, x: net(x[:, 0]), r"shape \(3, 4, 4\), but must end in .* \(1, 4, 4\)"),
        (lambda net, x: net.certify(x.byte()), "must be floats, got torch.uint8"),
        (lambda net, x: net.certify(x / 0), "not finite"),
        (lambda net, x: net.loss(x, torch.tensor([0, 1])), r"integers of shape \(3,\)"),
        (lambda net, x: net.loss(x, torch.tensor([0, 1, 2])), r"0..1, got 2"),
        (lambda net, x: net.loss(x, torch.tensor([0, 1, 1]), radius=-1), "not negative"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(pc.DecoNet((1, 4, 4), 2, 0.5, units=2), torch.rand(3, 1, 4, 4))
