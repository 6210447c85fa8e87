"""Random changes to 28 by 28 images, which leave their class as it is."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample, interpolate

from neurosym.training.images import SIDE, WHITE

_KNOTS = 4  # on each side of the grid that bends an image
_MIDDLE = 0.35  # of a side. Strokes so near the centre often make a plain 7 a crossed one.
_GENTLE = 0.4  # of the usual warp


class Changes(NamedTuple):
    """The most that an image changes. Lengths are in half sides."""

    affine: float  # for stretching, shearing, turning and moving alike
    bend: float
    hole: float = 0.0  # half the side of a square that is erased
    stroke: float = 0.0  # half the length of a line that is added to every other image
    light: float = 0.0  # the log of a factor for brightness and contrast
    mirror: bool = False


class Distortion(nn.Module):
    draws_for_each_row = True  # for `AsOneDevice`
    places: Tensor
    fields: Tensor
    is_gentle: Tensor

    def __init__(self, changes: Changes, is_gentle: Sequence[bool]) -> None:
        """`is_gentle` marks the places in a group whose images are only warped, and less."""
        super().__init__()
        self.changes = changes
        places = torch.linspace(-1 + 1 / SIDE, 1 - 1 / SIDE, SIDE)
        down, across = torch.meshgrid(places, places, indexing="ij")
        knots = torch.eye(_KNOTS**2).view(-1, 1, _KNOTS, _KNOTS)
        bumps = interpolate(knots, (SIDE, SIDE), mode="bicubic", align_corners=True)[:, 0]
        # Where a pixel comes from is a weighted sum of these, so one product warps the whole batch.
        fields = torch.stack([across, down, torch.ones_like(down), *bumps]).flatten(1)
        for name, values in (("places", places), ("fields", fields), ("is_gentle", torch.tensor(is_gentle))):
            self.register_buffer(name, values, persistent=False)

    def forward(self, groups: Tensor) -> Tensor:
        """From bytes `(rows, group, ..., 28, 28)` to floats on the same scale."""
        changes, images = self.changes, groups.reshape(-1, SIDE, SIDE) / WHITE
        is_gentle = self.is_gentle.repeat(len(groups)).repeat_interleave(groups.shape[2:-2].numel())
        is_harsh = ~is_gentle[:, None]
        images = self._warped(images, torch.where(is_gentle, _GENTLE, 1))
        if changes.light:
            contrast, brightness = (changes.light * self._uniform(2, len(images), 1) * is_harsh).exp()[
                ..., None
            ]
            images = images.pow(contrast) * brightness.sqrt()
        if changes.stroke:
            images = images.masked_fill(self._strokes(is_harsh), 1)
        if changes.hole:
            images = images.masked_fill(
                self._boxes(self._uniform(2, len(images), 1), changes.hole * is_harsh), 0
            )
        return images.view(groups.shape) * WHITE

    def _uniform(self, *shape: int) -> Tensor:
        return self.places.new_empty(shape).uniform_(-1, 1)

    def _warped(self, images: Tensor, amounts: Tensor) -> Tensor:
        changes, count = self.changes, len(images)
        moves = self._uniform(count, 2, len(self.fields)) * amounts[:, None, None]
        linear = torch.eye(2, 3, device=images.device) + changes.affine * moves[..., :3]
        turn = changes.affine * amounts * self._uniform(count)
        linear[:, 0, 1] += turn
        linear[:, 1, 0] -= turn
        if changes.mirror:
            linear[:, 0] *= torch.where(self._uniform(count, 1) < 0, -1, 1)
        weights = torch.cat([linear, changes.bend * moves[..., 3:]], 2)
        sources = (weights @ self.fields).view(count, 2, SIDE, SIDE).permute(0, 2, 3, 1)
        return grid_sample(images[:, None], sources.to(images), align_corners=False)[:, 0]

    def _strokes(self, is_harsh: Tensor) -> Tensor:
        """Two pixels thick, upright or level, and within the middle, where digits lie."""
        count = len(is_harsh)
        is_level, is_drawn = self._uniform(2, count, 1) < 0
        reach = torch.where(torch.stack([is_level, ~is_level]), 2 / SIDE, self.changes.stroke)
        return self._boxes(_MIDDLE * self._uniform(2, count, 1), reach * (is_drawn & is_harsh))

    def _boxes(self, centres: Tensor, reach: Tensor) -> Tensor:
        """Masks `(images, 28, 28)` from centres `(2, images, 1)`."""
        rows, columns = (self.places - centres).abs() < reach
        return rows[:, :, None] & columns[:, None, :]
