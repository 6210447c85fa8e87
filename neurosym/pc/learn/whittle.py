"""Whittle networks (Yu et al., 2021): circuits over the Fourier coefficients of a series' windows."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from neurosym.frames import bare_tensor
from neurosym.pc.learn.fitting import fit_held_out
from neurosym.pc.learn.learning_data import Data
from neurosym.pc.learn.real_blocks import Block
from neurosym.pc.learn.regions import hidden_tree
from neurosym.pc.model import ProbabilisticCircuit
from neurosym.pc.reals.leaves import Leaves


def whittle_network(windows: Tensor | ArrayLike, latents: int = 16, *, seed: int = 0) -> ProbabilisticCircuit:
    """A fitted model of `spectrum(windows)`, for windows `(rows, length, channels)`.

    It is an `hclt` over the frequencies, whose leaves are Gaussians over the real and imaginary parts of all
    channels at one frequency. With one latent, frequencies are independent, as in Whittle's likelihood.
    """
    windows = _as_windows(windows)
    if windows.dim() != 3 or len(windows) < 2:
        raise ValueError(f"need at least 2 windows, as (rows, length, channels), got {tuple(windows.shape)}")
    if latents < 1:
        raise ValueError(f"latents must be at least 1, got {latents}")
    _, length, channels = windows.shape
    table = Data(spectrum(windows), continuous=range(length * channels))
    frequencies = ((torch.arange(length) + 1) // 2).repeat_interleave(channels)
    groups = torch.arange(length * channels).split(frequencies.bincount().tolist())
    plain = [Leaves.blank(len(group)) for group in groups]
    table.blocks = [
        Block(group.tolist(), own.warp, own.step) for group, own in zip(groups, plain, strict=True)
    ]
    model = hidden_tree(table, latents, seed)
    fit_held_out(model, table.values, seed)
    return model


def spectrum(windows: Tensor | ArrayLike) -> Tensor:
    """The real Fourier coefficients `(..., length * channels)` of windows `(..., length, channels)`.

    They are the constant, then each frequency's real and imaginary part, each for every channel. The map is
    orthogonal, so their density is the window's. A channel that is all NaN in a window stays unknown.

    >>> spectrum([[1.0], [1.0], [1.0], [1.0]])
    tensor([2., 0., 0., 0.], dtype=torch.float64)
    """
    windows = _as_windows(windows)
    length, is_unknown = windows.shape[-2], windows.isnan().all(-2, keepdim=True)
    if len(places := (~windows.isfinite() & ~is_unknown).nonzero()):
        raise ValueError(
            f"the value at {tuple(places[0].tolist())} is not finite, and each coefficient needs its whole "
            "channel; interpolate it, or make all of that channel NaN in that window"
        )
    waves = torch.fft.rfft(windows, dim=-2, norm="ortho")
    parts = torch.stack([waves.real, waves.imag], -2).flatten(-3, -2)
    # The constant has no imaginary part, and neither has the last wave of an even length.
    kept = torch.cat([parts[..., :1, :], parts[..., 2 : length + 1, :]], -2)
    return (kept * _mirror_scales(kept)).flatten(-2)


def from_spectrum(coefficients: Tensor, channels: int) -> Tensor:
    """The windows `(..., length, channels)` whose `spectrum` this is."""
    if channels < 1 or coefficients.dim() == 0 or coefficients.shape[-1] % channels:
        raise ValueError(f"coefficients of shape {tuple(coefficients.shape)} do not fit {channels} channels")
    kept = coefficients.double().unflatten(-1, (-1, channels))
    kept, length = kept / _mirror_scales(kept), kept.shape[-2]
    zero = torch.zeros_like(kept[..., :1, :])
    parts = torch.cat([kept[..., :1, :], zero, kept[..., 1:, :], zero], -2)
    imaginary = parts[..., 1::2, :]
    real = parts[..., : 2 * imaginary.shape[-2] : 2, :]
    return torch.fft.irfft(torch.complex(real, imaginary), length, dim=-2, norm="ortho")


def _mirror_scales(parts: Tensor) -> Tensor:
    """`(length, 1)`. A wave with two parts also stands for its mirror image, and so for twice its energy."""
    scales = parts.new_full((parts.shape[-2], 1), math.sqrt(2))
    scales[0] = 1
    if len(scales) % 2 == 0:
        scales[-1] = 1
    return scales


def _as_windows(values: Tensor | ArrayLike) -> Tensor:
    windows = values if torch.is_tensor(values) else bare_tensor(values)
    if windows.is_complex():
        raise ValueError("windows must be real; pass the two parts of a complex series as two channels")
    if windows.dim() < 2 or not windows.numel():
        raise ValueError(f"windows must have shape (..., length, channels), got {tuple(windows.shape)}")
    return windows.double()
