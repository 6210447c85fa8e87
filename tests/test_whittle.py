import math
import runpy
from pathlib import Path

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

from neurosym import pc

STEP = torch.tensor([[0.5, 0.4], [-0.3, 0.6]], dtype=torch.float64)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 9])
def test_the_transform_is_orthogonal(length):
    basis = torch.eye(3 * length, dtype=torch.float64)
    matrix = pc.spectrum(basis.view(-1, length, 3))
    assert torch.allclose(matrix @ matrix.T, basis)
    assert torch.allclose(pc.from_spectrum(matrix, 3).flatten(1), basis)


def test_order_of_coefficients():
    angles = 2 * math.pi * torch.arange(8, dtype=torch.float64) / 8
    found = pc.spectrum(torch.stack([angles.cos(), -(2 * angles).sin()], 1).numpy()).view(8, 2)
    expected = torch.zeros_like(found)
    expected[1, 0] = expected[4, 1] = 2
    assert torch.allclose(found, expected)


def covariance_of_parts(frequency, length):
    """Of an autoregression by `STEP` with unit shocks, from its spectral density."""
    response = torch.linalg.inv(torch.eye(2) - STEP * math.e ** (-2j * math.pi * frequency / length))
    density = response @ response.mH
    if 2 * frequency % length == 0:
        return density.real
    return torch.cat(
        [torch.cat([density.real, -density.imag], 1), torch.cat([density.imag, density.real], 1)]
    )


@pytest.mark.parametrize("length", [5, 6])
def test_the_true_spectrum_gives_the_exact_likelihood_of_a_circular_autoregression(length):
    windows = torch.randn(9, length, 2, dtype=torch.float64)
    model = pc.whittle_network(windows, latents=1).double().requires_grad_(False)
    assert len(model.group_roots) == length // 2 + 1
    for frequency, (means, roots) in enumerate(zip(model.group_means, model.group_roots, strict=True)):
        means.zero_()
        roots.copy_(torch.linalg.cholesky(covariance_of_parts(frequency, length)))

    shocks = windows - windows.roll(1, 1) @ STEP.T
    log_jacobian = (torch.eye(2) - STEP.matrix_power(length)).det().log()
    exact = Normal(0, shocks.new_ones(())).log_prob(shocks).sum((1, 2)) + log_jacobian
    assert torch.allclose(model().log_prob(pc.spectrum(windows)), exact, rtol=1e-12)

    to_shocks = torch.eye(2 * length) - torch.kron(torch.eye(length).double().roll(1, 0), STEP)
    covariance, first = torch.linalg.inv(to_shocks.T @ to_shocks), windows[..., 0].clone()
    windows[..., 1] = math.nan
    alone = MultivariateNormal(first.new_zeros(length), covariance[::2, ::2])
    assert torch.allclose(model().log_prob(pc.spectrum(windows)), alone.log_prob(first))
    second = first @ alone.precision_matrix @ covariance[::2, 1::2]
    filled = pc.from_spectrum(model(pc.spectrum(windows)).mean, 2)
    assert torch.allclose(filled, torch.stack([first, second], 2))


@pytest.mark.parametrize("channels", [1, 2])
def test_latents_tell_quiet_windows_from_loud_ones(channels):
    scales = torch.tensor([1.0, 10.0])
    train, test = (torch.randn(2, 100, 6, channels) * scales.view(2, 1, 1, 1) for _ in range(2))
    train, test = train.flatten(0, 1), test.flatten(0, 1)
    truth = Normal(0, scales).log_prob(test[..., None]).sum((1, 2)).logsumexp(1).mean() - math.log(2)
    one, several = (pc.log_likelihood(pc.whittle_network(train, n), pc.spectrum(test)) for n in (1, 4))
    assert (one + truth) / 2 < several < truth


def test_a_dead_channel_and_unknown_ones():
    windows = torch.randn(30, 4, 3)
    windows[..., 0], windows[:5, :, 1] = 7, math.nan
    model = pc.whittle_network(windows, latents=2)
    assert model().log_prob(pc.spectrum(windows)).isfinite().all()
    assert (pc.from_spectrum(model().sample((5,)), 3)[..., 0] - 7).abs().max() < 1e-3


def test_the_example():
    found = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "whittle_network.py"))
    exact, learned, independent = found["nats"].values()
    assert 0 < exact - learned < (exact - independent) / 5
    assert found["area"] > 0.98 and found["explained"] > 0.4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pc.spectrum([1.0, 2.0]), r"\(..., length, channels\), got \(2,\)"),
        (lambda: pc.spectrum([[1.0, 2.0], [3.0, math.nan]]), r"value at \(1, 1\) is not finite"),
        (lambda: pc.whittle_network(torch.randn(50, 2)), r"\(rows, length, channels\), got \(50, 2\)"),
        (lambda: pc.spectrum(torch.ones(4, 2) * 1j), "must be real"),
        (lambda: pc.whittle_network(torch.randn(9, 4, 2), 0), "at least 1"),
        (lambda: pc.from_spectrum(torch.randn(8), 3), "do not fit 3 channels"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
