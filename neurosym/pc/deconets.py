"""`DecoNet`: an image classifier whose mean under Gaussian noise is exact (Subramani et al., 2021)."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss, one_hot, pad
from torch.special import erfcx, log_ndtr, ndtri
from torch.utils._pytree import _register_namedtuple

from neurosym import engine
from neurosym.circuit.dense import DenseCircuit, Region
from neurosym.distributions.solutions import NO_STATE
from neurosym.engine.constants import is_exporting_to_onnx
from neurosym.pc.log_cdf import log_cdf
from neurosym.pc.model import log_softmaxes
from neurosym.tensors import exactly_as, inspectable, is_traced, widen

_SOFTNESS = 0.1  # A neuron is nearly a step, since steps give the widest certificates.
_STAYING_LOGIT = 6.0  # A class starts as a mixture of separate products, since mixing lowers every score.
_SHARPNESS = 3.0  # of the loss's softmax, for each standard deviation of the noise
_RAISING = 0.03  # Without it, scores sink far into the tail, where no number of samples can check them.
_HIGHEST_LOG = -1e-6  # Nearer to a score of 1, float32 knows nothing of its quantile.
_NEWTON_STEPS = 3  # They reach the last bit from either start.
_ROUNDING = 16 * torch.finfo(torch.float64).eps  # of one operation, with room for special functions


class Certificate(NamedTuple):
    """No change whose Euclidean length is under an image's radius alters its label."""

    labels: Tensor  # (...,)
    radii: Tensor  # (...,), in float64


# `torch.export.save` needs a name for each type that a graph returns. Saved files hold this one.
_register_namedtuple(Certificate, serialized_type_name="neurosym.Certificate")


class DecoNet(nn.Module):
    """A score in [0, 1] for each class, from a decomposable circuit over the patches of an image.

    `shape` is `(channels, height, width)`, and `sigma` the standard deviation of the noise on each pixel.
    Each class has `units` neurons for each patch; by default the patches are the image's quarters. Neurons
    lie in [0, 1], and the circuit only multiplies and averages, so the scores do too. They do not sum to 1.

    >>> net = DecoNet((3, 32, 32), classes=10, sigma=0.25)
    >>> labels, radii = net.certify(torch.rand(5, 3, 32, 32))
    >>> radii.shape
    torch.Size([5])
    """

    def __init__(
        self, shape: Sequence[int], classes: int, sigma: float, *, patch: int | None = None, units: int = 32
    ) -> None:
        super().__init__()
        if len(shape) != 3 or not all(_is_count(size, 1) for size in shape):
            raise ValueError(f"shape must be (channels, height, width), got {tuple(shape)}")
        if not (_is_count(classes, 2) and _is_count(units, 1) and (patch is None or _is_count(patch, 1))):
            raise ValueError(
                "classes must be a whole number from 2, and patch and units from 1; "
                f"got {classes=}, {patch=} and {units=}"
            )
        self.shape, self.classes, self.sigma = tuple(map(int, shape)), classes, _noise(sigma)
        sides = self.shape[1:]
        self.patch = tuple(min(int(patch or math.ceil(side / 2)), side) for side in sides)
        self._grid = tuple(math.ceil(side / own) for side, own in zip(sides, self.patch, strict=True))
        self.circuit = _halving_tree(self._grid, units)

        is_pixel = self._patches(torch.ones(self.shape)).mT > 0
        patches, pixels, _ = is_pixel.shape
        self._is_pixel: Tensor  # Padding gets no noise, so it must get no weight.
        self.register_buffer("_is_pixel", is_pixel, persistent=False)
        self.weight = nn.Parameter(torch.randn(patches, pixels, classes * units) / math.sqrt(pixels))
        self.bias = nn.Parameter(torch.zeros(patches, 1, classes * units))
        self.logits = nn.Parameter(_staying_logits(self.circuit))

    def forward(self, images: Tensor, sigma: float | None = None) -> Tensor:
        """The logs of the mean scores under the noise, `(..., classes)`. `sigma=0` gives the plain ones."""
        sigma = self.sigma if sigma is None else _noise(sigma, may_be_zero=True)
        self._check(images)
        dtype = torch.promote_types(images.dtype, widen(self.weight).dtype)
        # A neuron is Φ((w·x + b) / s), and its mean is the same with s² + σ²|w|² in place of s².
        weight = self.weight.to(dtype) * self._is_pixel.to(dtype)
        of_noise = exactly_as(sigma**2, weight) * weight.square().sum(1, keepdim=True)
        spread = (exactly_as(_SOFTNESS**2, weight) + of_noise).sqrt()
        bias, patches = self.bias.to(dtype), self._patches(images.to(dtype))
        with torch.autocast(images.device.type, enabled=False):  # Exports fail on a longer block.
            sums = torch.baddbmm(bias, patches, weight)
        neurons = log_cdf(sums / spread)
        # To the engine, a patch is a variable whose states are its neurons, and each class is a row.
        by_class = neurons.unflatten(2, (self.classes, -1)).permute(1, 2, 0, 3)
        leaves = by_class.reshape(-1, self.circuit.one)
        weights = log_softmaxes(self.logits.to(dtype), self.circuit.groups)
        logs = engine.log_value(self.circuit, engine.Factors(leaves, weights[None]))
        return logs.view(*images.shape[:-3], self.classes)

    def loss(self, images: Tensor, labels: Tensor, radius: float | None = None) -> Tensor:
        """A soft hinge that asks for a certificate of `radius` around each image, by default of `sigma`."""
        radius = self.sigma if radius is None else radius
        if not 0 <= radius < math.inf:
            raise ValueError(f"radius must be finite and not negative, got {radius}")
        logs, labels = self(images), torch.as_tensor(labels)
        if labels.shape != logs.shape[:-1] or labels.is_floating_point():
            raise ValueError(
                f"labels must be integers of shape {tuple(logs.shape[:-1])}, "
                f"got {labels.dtype} of shape {tuple(labels.shape)}"
            )
        logs, labels = logs.view(-1, self.classes), labels.flatten().long()
        if inspectable(labels) and len(wrong := labels[(labels < 0) | (labels >= self.classes)]):
            raise ValueError(f"labels must lie in 0..{self.classes - 1}, got {int(wrong[0])}")
        quantiles = normal_quantiles(logs.double().clamp(max=_HIGHEST_LOG)).to(logs)
        handicap = 2 * radius / self.sigma * one_hot(labels, self.classes)
        hinge = cross_entropy(_SHARPNESS * (quantiles - handicap), labels)
        return hinge + _RAISING * nll_loss(logs, labels)

    @torch.no_grad()
    def certify(self, images: Tensor) -> Certificate:
        """The class with the highest mean score, and how far each image can move before that may change.

        For a function into [0, 1], the normal quantile of its mean changes by at most 1/sigma for each unit
        of distance (Salman et al., 2019). So the best two classes cannot meet within half of their gap.
        """
        if is_exporting_to_onnx():
            raise NotImplementedError(
                "certify() cannot be exported to ONNX, which has no normal quantile, and whose rounding the "
                "certificate does not cover; export the net itself for its scores, or use torch.export"
            )
        self._check(images)
        images = images.double()
        logs = self(images)
        is_finite = logs.isfinite().all(-1)
        if not is_traced() and not is_finite.all():
            raise ValueError("the scores are not finite: an image or a parameter is NaN, infinite or huge")
        best, labels = logs.topk(2)
        error = self._rounding_error(images, best[..., 1])
        lowest, highest_rival = best[..., 0] - error, best[..., 1] + error
        gap = normal_quantiles(lowest) - normal_quantiles(highest_rival)
        radii = (self.sigma / 2 * gap).where(is_finite & (lowest > highest_rival), 0)
        return Certificate(labels[..., 0].where(is_finite, NO_STATE), radii)

    def _rounding_error(self, images: Tensor, logs: Tensor) -> Tensor:
        """A bound for log-scores down to `logs` in float64: the operations, times the largest magnitude."""
        operations = self.weight.shape[1] + len(self.circuit.regions) * self.circuit.units
        of_biases = self.bias.double().abs().amax(2) / _SOFTNESS
        arguments = self._patches(images).norm(dim=2) / self.sigma + of_biases
        of_neurons = (1 + arguments).square().sum(0)  # log Φ grows like the square of its argument.
        return _ROUNDING * operations * (of_neurons.view(logs.shape) + logs.abs())

    def _check(self, images: Tensor) -> None:
        if not torch.is_tensor(images):
            raise TypeError(f"images must be a tensor, got {type(images).__name__}")
        if images.shape[-3:] != self.shape:
            raise ValueError(
                f"images have shape {tuple(images.shape)}, but must end in "
                f"(channels, height, width) = {self.shape}"
            )
        if not images.is_floating_point():
            raise ValueError(f"images must be floats, got {images.dtype}; divide bytes by 255")

    def _patches(self, images: Tensor) -> Tensor:
        """`(patches, images, pixels)`, with zeros past the right and bottom edges."""
        (channels, height, width), (tall, wide), (rows, columns) = self.shape, self.patch, self._grid
        padded = pad(images, (0, columns * wide - width, 0, rows * tall - height))
        cut = padded.reshape(-1, channels, rows, tall, columns, wide)
        # Images stay first until the end, or torch 2.11 cannot export this for any number of them.
        return cut.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2).transpose(0, 1)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([*self.shape, *self.patch, self.sigma], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        """Parameters of the same shapes may still be those of another classifier."""
        if state.tolist() != self.get_extra_state().tolist():
            *sizes, sigma = state.tolist()
            shape, patch = tuple(map(int, sizes[:3])), tuple(map(int, sizes[3:]))
            raise ValueError(f"these parameters are for {shape=}, {patch=} and {sigma=}, not for {self}")

    def extra_repr(self) -> str:
        sizes = f"shape={self.shape}, classes={self.classes}, patch={self.patch}, units={self.circuit.units}"
        return f"{sizes}, sigma={self.sigma}"


def normal_quantiles(logs: Tensor) -> Tensor:
    """The inverse of `log_ndtr` in float64, also where the probability itself would underflow."""
    direct = ndtri(logs.detach().exp())
    z = direct.where(direct.isfinite(), -(-2 * logs.detach()).sqrt())
    for _ in range(_NEWTON_STEPS):
        mass_over_density = math.sqrt(math.pi / 2) * erfcx(-z / math.sqrt(2))
        z = z + (logs - log_ndtr(z)) * mass_over_density
    return z


def _halving_tree(grid: Sequence[int], units: int) -> DenseCircuit:
    """Each box of patches is cut across its longer side."""
    regions: list[Region] = []

    def add(box: Tensor) -> int:
        if box.numel() == 1:
            regions.append(("input", int(box)))
        else:
            halves = box.tensor_split(2, dim=int(box.shape[1] > box.shape[0]))
            regions.append(("hadamard", [[add(half) for half in halves]]))
        return len(regions) - 1

    add(torch.arange(math.prod(grid), device="cpu").view(*grid))
    return DenseCircuit([units] * math.prod(grid), units, regions)


def _staying_logits(circuit: DenseCircuit) -> Tensor:
    """Below the root, each unit is mostly the unit or neuron of the same number under it."""
    logits = torch.zeros(circuit.num_weights)
    for step in circuit.steps[:-1]:
        logits[step.weights].view(step.shape).add_(_STAYING_LOGIT * torch.eye(circuit.units))
    return logits


def _is_count(number: object, least: int) -> bool:
    return isinstance(number, Integral) and int(number) >= least


def _noise(sigma: float, may_be_zero: bool = False) -> float:
    if not (0 < sigma < math.inf or (may_be_zero and sigma == 0)):
        raise ValueError(f"sigma must be positive and finite, got {sigma}")
    return float(sigma)
