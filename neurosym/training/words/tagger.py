"""An encoder of words under a `SequenceLayer`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from neurosym.distributions.sequence import ConstrainedSequence
from neurosym.distributions.solutions import NO_STATE, require_solution
from neurosym.files import PathLike
from neurosym.formats.conll import Sentence
from neurosym.logic.automata.automaton import Automaton
from neurosym.nn.sequence_layer import SequenceLayer
from neurosym.training.checkpoint import Checkpoint
from neurosym.training.config import Config, require_positive
from neurosym.training.loop import one_cycle
from neurosym.training.registry import task_named
from neurosym.training.task import Task
from neurosym.training.words.frozen import Words, frozen_vectors, in_batches
from neurosym.training.words.pretrained import LAYERS, PretrainedEncoder
from neurosym.training.words.spelling import SpellingEncoder


@dataclass
class TaggerConfig:
    """The encoder under the layer.

    Args:
        encoder: A Hugging Face model's name or folder; by default, a small LSTM that learns from scratch.
        layers: How many of its last layers are joined into a word's vector.
        fine_tune: Train that model too. Otherwise its vectors are computed once.
        encoder_lr: Its peak learning rate.
        hidden: The width of each direction of the LSTM.
        dropout: Dropout on each word's vector.
    """

    encoder: str | None = None
    layers: int = LAYERS
    fine_tune: bool = False
    encoder_lr: float = 5e-5
    hidden: int = 64
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require_positive(layers=self.layers, encoder_lr=self.encoder_lr, hidden=self.hidden)


class Tagged(NamedTuple):
    """A sentence's likeliest valid tags, and the marginal probability of each."""

    tags: list[str]
    probabilities: list[float]


class Tagger(pl.LightningModule):
    def __init__(self, config: Config, scheme: Automaton, pretrained: PretrainedEncoder | None) -> None:
        super().__init__()
        self.config, self.settings, self.scheme = config, cast(TaggerConfig, config.model), scheme
        self.encoder = pretrained or SpellingEncoder(self.settings.hidden)
        self.is_frozen = pretrained is not None and not self.settings.fine_tune
        if self.is_frozen:
            self.encoder.requires_grad_(False)
        self.dropout = nn.Dropout(self.settings.dropout)
        self.layer = SequenceLayer(self.encoder.width, scheme)
        self._remembered: dict[Words, Tensor] | None = None  # only while a frozen encoder is trained on
        self.train()  # A pretrained model comes without its dropout.

    def forward(self, sentences: Sequence[Words]) -> ConstrainedSequence:
        features = pad_sequence(self._vectors(sentences), batch_first=True).to(self.device)
        lengths = torch.tensor([len(words) for words in sentences], device=self.device)
        mask = torch.arange(features.shape[1], device=self.device) < lengths.unsqueeze(1)
        return self.layer(self.dropout(features), mask)

    def _vectors(self, sentences: Sequence[Words]) -> list[Tensor]:
        if self._remembered is None:
            return self.encoder(sentences)
        if new := [words for words in sentences if words not in self._remembered]:
            self._remembered |= frozen_vectors(self.encoder, new)
        return [self._remembered[words] for words in sentences]

    def on_train_start(self) -> None:
        if self.is_frozen:
            assert self.trainer.train_dataloader is not None
            sentences = self.trainer.train_dataloader.dataset
            self._remembered = frozen_vectors(self.encoder, (sentence.words for sentence in sentences))

    def on_train_end(self) -> None:
        self._remembered = None

    def transfer_batch_to_device(self, batch: list[Sentence], *_: object, **__: object) -> list[Sentence]:
        """It is text, which Lightning would search word by word for tensors."""
        return batch

    def training_step(self, batch: list[Sentence], index: int) -> Tensor:
        dist = self([sentence.words for sentence in batch])
        return -dist.log_prob([sentence.tags for sentence in batch]).mean()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        is_pretrained = isinstance(self.encoder, PretrainedEncoder)
        encoder_lr = self.settings.encoder_lr if is_pretrained else self.config.trainer.lr
        groups: list[dict[str, Any]] = [
            {"params": self.layer.parameters()},
            {"params": self.encoder.parameters(), "lr": encoder_lr},
        ]
        return one_cycle(groups, self.config.trainer, self.trainer)

    @torch.no_grad()
    def predict(self, sentences: Sequence[Words]) -> list[Tagged]:
        was_training = self.training
        self.eval()
        found: dict[Words, Tagged] = {}
        for batch in in_batches(sentences):
            found |= zip(batch, self._predict(batch), strict=True)
        self.train(was_training)
        return [found[words] for words in sentences]

    def _predict(self, batch: list[Words]) -> list[Tagged]:
        dist = self(batch)
        best = dist.decode()
        chances = dist.mean.gather(-1, best.clamp(min=0).unsqueeze(-1)).squeeze(-1).tolist()
        best = best.cpu()
        # A scheme leaves every sentence some tags, so only NaN makes a GPU mark one as having none.
        require_solution(best, torch.where((best == NO_STATE).any(1), math.nan, 0))
        rows = cast(list[list[str]], self.scheme.words(best))
        return [Tagged(tags, padded[: len(tags)]) for tags, padded in zip(rows, chances, strict=True)]

    def save(self, path: PathLike) -> None:
        """With the whole encoder, so that prediction needs no other file."""
        encoder = self.encoder.to_json() if isinstance(self.encoder, PretrainedEncoder) else None
        Checkpoint.write(path, self, self.config, {"scheme": self.scheme.to_json(), "encoder": encoder})

    @classmethod
    def restore(cls, checkpoint: Checkpoint) -> "Tagger":
        about = checkpoint.about
        config = Config.of(about["config"], Task.sections | task_named(checkpoint.task).sections)
        layers = cast(TaggerConfig, config.model).layers
        pretrained = PretrainedEncoder.from_json(about["encoder"], layers) if about["encoder"] else None
        return checkpoint.fill(cls(config, Automaton(**about["scheme"]), pretrained))
