"""Shuffled batches, and their division among devices so that a step is the one that a lone device takes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from neurosym.nn.agreement import BatchMean
from neurosym.nn.ramp import RampedSum
from neurosym.training.backbones import Noise
from neurosym.training.config import Config
from neurosym.training.randomness import random_states, set_random_states
from neurosym.training.ranks import from_first

_RANDOM = (Noise, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_NORMALISING = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchMean)
#: The shape of a tensor for the whole batch, and where this device's part lies in it.
Place = tuple[list[int], tuple[slice, ...]]


class Batches:
    """Every device draws the same batches, and takes its part of each.

    `collate` makes a batch of some rows. If the rows are sentences, `words` counts those of one.
    `multiples` says how many entries a row may have along the first axis of a tensor in the network.
    """

    def __init__(
        self,
        config: Config,
        rows: Sequence[Any],
        collate: Callable[[Any], object],
        drop_last: bool = False,
        words: Callable[[Any], int] | None = None,
        multiples: Collection[int] = (1,),
    ) -> None:
        self.dataset, self._collate, self._words, self._multiples = rows, collate, words, multiples
        size, self._devices = config.trainer.batch_size, config.trainer.devices
        self._loader = DataLoader[Any](cast(Any, rows), size, True, collate_fn=list, drop_last=drop_last)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        """Nothing is drawn before the first batch is asked for, when a resumed run has its random state."""
        rank = dist.get_rank() if self._devices > 1 else 0
        for whole in self._whole_batches():
            first, end = (len(whole) * each // self._devices for each in (rank, rank + 1))
            # With these weights, the devices' mean losses average to the mean over all rows.
            self.weight = (end - first) * self._devices / len(whole)
            self._whole = whole
            self._part = slice(first, max(end, first + 1))  # A device without rows borrows one, at weight 0.
            yield self._collate(whole[self._part])

    def _whole_batches(self) -> Iterable[list[Any] | Tensor]:
        return self._loader

    def place(self, shape: Sequence[int]) -> Place | None:
        """For a tensor of this device's rows; or of their words, in one list or padded."""
        part, rows = self._part, len(self._whole[self._part])
        if self._words is None:
            each, rest = divmod(shape[0], rows)
            if rest or each not in self._multiples:
                return None
            return [each * len(self._whole), *shape[1:]], (slice(each * part.start, each * part.stop),)
        lengths = list(map(self._words, self._whole))
        if tuple(shape[:2]) == (rows, max(lengths[part])):
            return [len(lengths), max(lengths), *shape[2:]], (part, slice(shape[1]))
        if shape[0] == sum(lengths[part]):
            return [sum(lengths), *shape[1:]], (slice(sum(lengths[: part.start]), sum(lengths[: part.stop])),)
        return None


class AsOneDevice(pl.Callback):
    """Weights each device's loss, and shows the whole batch to the modules that depend on it.

    Dropout and noise see zeros for the others' rows, and so draw the numbers that one device would.
    Batch normalisation sees the others' values. A module with `draws_for_each_row` counts as noise.
    A `RampedSum` sees the losses of the whole batch, and so finds the same scale.
    """

    def __init__(self, config: Config, batches: Batches) -> None:
        self._config, self._batches = config, batches
        self._hooks: list[RemovableHandle] = []
        self._place: Place | None = None

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.world_size > 2:  # Two numbers have the same sum in either order.
            cast(DistributedDataParallel, trainer.strategy.model).register_comm_hook(None, _average)
        for part in module.modules():
            if isinstance(part, RampedSum):
                self._hooks.append(part.register_forward_pre_hook(self._of_whole_batch))
            if isinstance(part, _RANDOM + _NORMALISING) or hasattr(part, "draws_for_each_row"):
                widen = partial(self._widen, gathers=isinstance(part, _NORMALISING))
                self._hooks += [
                    part.register_forward_pre_hook(widen),
                    part.register_forward_hook(self._narrow),
                ]

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        for hook in self._hooks:
            hook.remove()

    def on_before_backward(self, trainer: pl.Trainer, module: pl.LightningModule, loss: Tensor) -> None:
        loss.register_hook(lambda gradient: gradient * self._batches.weight)

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: object, index: int
    ) -> None:
        outputs["loss"] = outputs["loss"] * self._batches.weight

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """A network may draw more numbers on one device than on another, and all must shuffle alike."""
        set_random_states(from_first(self._config, lambda: random_states(module.device.type)))

    def _of_whole_batch(self, part: nn.Module, losses: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """Their values are the means over all rows, and their gradients stay this device's."""
        if not part.training:
            return None
        own = torch.stack(losses)
        means = own.detach() * self._batches.weight / dist.get_world_size()
        dist.all_reduce(means)
        return (means + (own - own.detach())).unbind()

    def _widen(self, part: nn.Module, inputs: tuple[Any, ...], gathers: bool) -> Tensor | None:
        is_plain = part.training and len(inputs) == 1 and isinstance(inputs[0], Tensor) and inputs[0].ndim
        self._place = self._batches.place(inputs[0].shape) if is_plain else None
        if self._place is None:
            return None
        shape, own = self._place
        whole = inputs[0].new_zeros(shape)
        whole[own] = inputs[0]
        return _SumOverDevices.apply(whole * bool(self._batches.weight)) if gathers else whole

    def _narrow(self, part: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        return output if self._place is None else output[self._place[1]]


def _average(state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Each gradient by itself, so that a resumed run rounds alike.

    torch rearranges its buckets after a process's first step, and with them the order of the sums.
    """
    for gradient in bucket.gradients():
        dist.all_reduce(gradient.div_(dist.get_world_size()))
    done = torch.futures.Future[Tensor]()
    done.set_result(bucket.buffer())
    return done


class _SumOverDevices(torch.autograd.Function):
    """Its gradient is the same sum."""

    @staticmethod
    def forward(context: object, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    backward = forward  # type: ignore[assignment]
