"""One LightningModule for all the methods."""

import math
from collections.abc import Iterable
from dataclasses import replace

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from neurosym.distributions.circuit_distribution import CircuitDistribution, likeliest
from neurosym.distributions.constrained import ConstrainedBernoulli
from neurosym.distributions.encoding import Outputs
from neurosym.distributions.solutions import NO_STATE, require_solution
from neurosym.logic.constraint import Constraint
from neurosym.logic.rules import Rules
from neurosym.nn.gates import last_bias
from neurosym.nn.layer import SemanticProbabilisticLayer, hidden_tree
from neurosym.nn.ramp import RampedSum
from neurosym.nn.taxonomy_layer import TaxonomyLayer
from neurosym.tensors import widen
from neurosym.training.backbones import own_network, sparse_mlp, weight_groups
from neurosym.training.calibration import Calibration
from neurosym.training.config import Config
from neurosym.training.distortion import Distortion
from neurosym.training.features import Features, select
from neurosym.training.forest import Forest
from neurosym.training.loop import one_cycle
from neurosym.training.rule_loss import RuleLoss
from neurosym.training.scaler import Scaler
from neurosym.training.tabular import embedding
from neurosym.training.task import Layout, Problem, Split, Task
from neurosym.training.unlabelled import RowBatches
from neurosym.training.words.pretrained import PretrainedEncoder

_PSEUDOCOUNT = 0.5  # for the first biases
_BIAS_ROWS = 100_000  # More would only cost memory.
_SHARE_OF_TREES = 1 / 3  # in a probability
_ROWS_AT_ONCE = 512
_PIXELS_AT_ONCE = 1 << 19


def needs_circuit(config: Config) -> bool:
    if config.method == "spl":
        return config.model.q != "parents"
    return config.loss.entropy != 0 or (config.method != "independent" and not config.loss.in_parts)


def _ramp_epochs(config: Config) -> float:
    """Early stopping may end a training long before its limit, but not before the patience has passed."""
    return config.loss.ramp * min(config.trainer.epochs, 2 * (config.trainer.patience or math.inf))


class RuleModule(pl.LightningModule):
    """An ensemble, usually of one, of networks that emit logits or end in a layer that keeps the rules."""

    def __init__(self, config: Config, layout: Layout, rules: Constraint | Rules, task: Task) -> None:
        super().__init__()
        self.config, self.layout, self.rules = config, layout, rules
        self.outputs = Outputs(rules)
        self.scaler = (
            nn.Identity() if layout.schema is None else Scaler(layout.shape[0] - layout.sparse_width)
        )
        self.members = nn.ModuleList(self._member(task) for _ in range(config.model.ensemble))
        self.calibration: Calibration | None = None
        if config.model.calibrate and isinstance(layer := self.members[0], TaxonomyLayer):
            self.calibration = Calibration(layer.taxonomy)
        if config.model.trees and not layout.suits_trees:
            raise ValueError("model.trees needs rules that are a plain hierarchy, and no sparse features")
        self.forest = Forest(rules.width) if config.model.trees else None
        self.rule_loss: RuleLoss | None = None
        self.ramp: RampedSum | None = None
        self.distortion: Distortion | None = None
        self.encoder = (
            PretrainedEncoder.from_json(layout.encoder, embedding.LAYERS) if layout.encoder else None
        )

    def keep_encoder(self, encoder: PretrainedEncoder | None) -> None:
        """A frozen encoder joins after training, which needs only its vectors."""
        if encoder is not None:
            self.encoder, self.layout = encoder, replace(self.layout, encoder=encoder.to_json())

    @property
    def constraint(self) -> Constraint:
        assert isinstance(self.rules, Constraint), "a config that `needs_circuit` comes with one"
        return self.rules

    @property
    def written(self) -> Rules:
        return self.rules.rules if isinstance(self.rules, Constraint) else self.rules

    def _member(self, task: Task) -> nn.Module:
        model, features = self.config.model, math.prod(self.layout.shape)

        def network(width: int) -> nn.Module:
            if model.class_path:
                return own_network(model.class_path, model, features, width)
            if self.layout.sparse_width:
                return sparse_mlp(model, self.layout.schema or {}, features, width)
            return task.network(model, self.layout.shape, width)

        if self.config.method != "spl":
            return network(self.rules.width)
        if model.q == "parents":
            if self.layout.parents is None:
                raise ValueError("model.q=parents needs rules that are a plain hierarchy")
            return TaxonomyLayer(features, self.layout.parents, gate=network)
        q = hidden_tree(self.constraint, model.latents) if model.q == "hidden_tree" else model.q
        return SemanticProbabilisticLayer(
            features, self.constraint, model.components, q=q, replicas=model.replicas, gate=network
        )

    def prepare(self, train: Split, problem: Problem, batches: RowBatches) -> None:
        """What only training needs: feature statistics, first biases, distortions and the semantic loss."""
        if isinstance(self.scaler, Scaler):
            self.scaler.fit(batches.x, self.layout.schema or {})
        if problem.changes is not None:
            self.distortion = Distortion(problem.changes, batches.is_gentle)
        if self.config.method == "semantic_loss":
            self.rule_loss = RuleLoss(self.config.loss, self.layout, self.rules, problem.clues, train.y)
            self.ramp = RampedSum(
                round(_ramp_epochs(self.config) * len(batches)), weight=self.config.loss.semantic
            )
        if not self.config.model.init_bias or self.config.model.class_path:
            return
        if len(train.y) > _BIAS_ROWS:
            train = train.take(torch.linspace(0, len(train.y) - 1, _BIAS_ROWS, dtype=torch.long))
        for member in self.members:
            if isinstance(member, SemanticProbabilisticLayer | TaxonomyLayer):
                member.init_bias(train.y, given=self.layout.inputs_in(train.x))
            else:
                start = self.outputs.frequency_logits(train.y, _PSEUDOCOUNT)
                last_bias(member, self.rules.width).data.copy_(start)

    @torch.no_grad()
    def refine(self, train: Split) -> None:
        """Fit what improves the probabilities of the trained networks."""
        self.eval()
        if self.calibration is not None:
            pieces = map(train.take, torch.arange(len(train.y)).split(_ROWS_AT_ONCE))
            self.calibration.fit(
                (_marginals(self.distributions(x.to(self.device))), y.to(self.device)) for x, y, _ in pieces
            )
        if self.forest is not None:
            features = self.scaler(train.x.to(self.device)).cpu()
            self.forest.grow(features, train.y, self.config.model.trees, self.config.seed)

    def finish(self) -> None:
        """Drop what a checkpoint for prediction must not hold."""
        self.rule_loss = self.ramp = self.distortion = None

    def _scaled(self, x: Features) -> Features:
        """A tensor may hold the sparse features too. A user's own network always gets one."""
        scaled = self.scaler(x)
        return scaled[:] if self.config.model.class_path else scaled

    def logits(self, x: Features) -> list[Tensor]:
        """Each member's, for the methods without a layer."""
        features = self._scaled(x)
        return [self.outputs.flatten(member(features), "the network's output") for member in self.members]

    def distributions(self, x: Features) -> list[CircuitDistribution]:
        """Each member's, for the SPL."""
        features, given = self._scaled(x), self.layout.inputs_in(x)
        dists = [member(features, given) for member in self.members]
        if not self.layout.allowed:
            return dists
        evidence = torch.where(self.layout.forbidden_in(x), 0, math.nan)
        return [dist.condition(evidence) for dist in dists]

    def without_forbidden(self, logits: Tensor, x: Features) -> Tensor:
        if not self.layout.allowed:
            return logits
        return logits.masked_fill(self.layout.forbidden_in(x), -math.inf)

    def training_step(self, batch: Split, index: int) -> Tensor:
        """`batch.x` may have unlabelled rows after each labelled one, as from `RowBatches`."""
        if self.distortion is not None and self.training:
            batch = batch._replace(
                x=self.distortion(batch.x[:].unflatten(0, (len(batch.y), -1))).flatten(0, 1)
            )
        if self.config.method == "spl":
            return _mean(self._layer_loss(dist, batch) for dist in self.distributions(batch.x))
        members, group = self.logits(batch.x), len(batch.x) // len(batch.y)
        loss = _mean(self._cross_entropy(logits[::group], batch.y) for logits in members) / len(batch.y)
        if self.rule_loss is not None and self.ramp is not None:
            loss = self.ramp(loss, _mean(self.rule_loss(logits, batch) for logits in members))
        if weight := self.config.loss.entropy:
            loss = loss + weight * _mean(self._entropy(logits, batch.x) for logits in members)
        return loss

    def _layer_loss(self, dist: CircuitDistribution, batch: Split) -> Tensor:
        labels, group = batch.y, len(batch.x) // len(batch.y)
        if group > 1:
            labels = labels.new_full((len(batch.x), labels.shape[1]), math.nan)
            labels[::group] = batch.y
        loss, weight = -dist.log_prob(labels)[::group].mean(), self.config.loss.entropy
        return loss + weight * dist.entropy().mean() if weight else loss

    def _entropy(self, logits: Tensor, x: Features) -> Tensor:
        dist = ConstrainedBernoulli(
            self.constraint, self.without_forbidden(logits, x), self.layout.inputs_in(x)
        )
        return dist.entropy().mean()

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Summed over the known labels."""
        softmaxes = self.outputs.softmaxes
        if softmaxes.all_sigmoids:
            labels = labels.to(widen(logits).dtype)
            known = (~labels.isnan()).to(labels)
            return binary_cross_entropy_with_logits(logits, labels.nan_to_num(), known, reduction="sum")
        return -softmaxes.log_values(logits).where(softmaxes.certain(labels) == 0, 0).sum()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return one_cycle(weight_groups(self, self.config.trainer.lr), self.config.trainer, self.trainer)

    @torch.no_grad()
    def predict(self, x: Features) -> tuple[Tensor, Tensor]:
        """States `(rows, outputs)` and marginal probabilities `(rows, width)`, on the CPU."""
        was_training = self.training
        self.eval()
        size = _ROWS_AT_ONCE
        if self.layout.schema is None:
            size = min(size, math.ceil(_PIXELS_AT_ONCE / math.prod(self.layout.shape)))
        batches = (select(x, slice(start, start + size)) for start in range(0, len(x), size))
        pieces = [self.predict_batch(batch.to(self.device)) for batch in batches]
        self.train(was_training)
        states, probabilities = (torch.cat(parts).cpu() for parts in zip(*pieces, strict=True))
        self._require_states(x, states)
        return states.float(), probabilities

    def _require_states(self, x: Features, states: Tensor) -> None:
        """A GPU marks the rows for which the CPU raises. If the rules leave them a state, NaN is to blame."""
        if (is_marked := (states == NO_STATE).any(1)).any():
            evidence = torch.full(states.shape, math.nan)
            if self.layout.allowed:
                evidence[self.layout.forbidden_in(x)] = 0
            is_possible = self.rules.satisfied(evidence, self.layout.inputs_in(x))
            require_solution(states, torch.where(is_possible, math.nan, -math.inf).where(is_marked, 0))

    def _refined(self, x: Features, probabilities: Tensor) -> Tensor:
        if self.calibration is not None:
            probabilities = self.calibration(probabilities)
        if self.forest is not None and self.forest.is_grown:
            shares = self.forest(self.scaler(x))
            probabilities = (1 - _SHARE_OF_TREES) * probabilities + _SHARE_OF_TREES * shares
        return probabilities

    def predict_batch(self, x: Features) -> tuple[Tensor, Tensor]:
        if self.config.method != "spl":
            logits, softmaxes = widen(torch.stack(self.logits(x))), self.outputs.softmaxes
            probabilities = softmaxes.like_logits(softmaxes.log_values(logits).exp()).mean(0)
            probabilities = self._refined(x, probabilities)
            if self.config.loss.in_parts:
                logits = self.without_forbidden(logits.mean(0), x)
                return self.written.decode(logits, self.layout.inputs_in(x)), probabilities
            if self.config.decodes:
                return self.best_valid(x, probabilities), probabilities
            return softmaxes.likeliest(probabilities), probabilities
        dists = self.distributions(x)
        probabilities = self._refined(x, _marginals(dists))
        if len(dists) == 1 and not self.layout.nonempty:
            return dists[0].decode(), probabilities
        candidates = torch.cat([dist.candidates() for dist in dists])
        return likeliest(
            candidates, dists, candidates.any(-1) if self.layout.nonempty else None
        ), probabilities

    def best_valid(self, x: Features, probabilities: Tensor) -> Tensor:
        """The likeliest states that keep the rules, were the outputs independent with these probabilities."""
        softmaxes = self.outputs.softmaxes
        logits = softmaxes.logits_for(softmaxes.all_states(probabilities.double()))
        logits, given = self.without_forbidden(logits, x), self.layout.inputs_in(x)
        if isinstance(self.rules, Constraint):
            return ConstrainedBernoulli(self.rules, logits, given).decode()
        return self.rules.decode(logits, given)

    def consistent(self, x: Features, states: Tensor) -> Tensor:
        valid = self.rules.satisfied(states, self.layout.inputs_in(x))
        if not self.layout.allowed:
            return valid
        return valid & ~(self.layout.forbidden_in(x) & (states != 0)).any(1)


def _marginals(dists: list[CircuitDistribution]) -> Tensor:
    return torch.stack([dist.mean for dist in dists]).mean(0)


def _mean(losses: Iterable[Tensor]) -> Tensor:
    """Over an ensemble's members."""
    return torch.stack(list(losses)).mean()
