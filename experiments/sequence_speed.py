"""`SequenceLayer` under BIO rules beside `pytorch-crf` without rules: a training step, and a decode.

The losses stand beside the log-partition of a `pytorch-crf` that forbids the same transitions.

MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 python experiments/sequence_speed.py
python experiments/sequence_speed.py --device cuda

Both get the same scores and a mask of ragged lengths, and decode to lists of labels. The two variables make
glibc keep freed memory; without them, page faults slow `pytorch-crf` down severalfold on many labels.
"""

import argparse
import statistics
from functools import cache, partial

import torch
from timing import TRAINED_LOGIT, alone, hardware, header, line, peak_megabytes, seconds
from torchcrf import CRF

import neurosym as ns

LABELS = (9, 37, 201)
SHAPES = ((1, 32), (8, 128), (32, 40), (32, 128), (128, 64), (16, 512))  # batch and length
LOSS_SHAPES = ((1, 32), (1, 512), (32, 128), (16, 512))
FORBIDDEN = -40.0  # A lower score would slow the peer down, as its exponential underflows.
LENGTHS = (100, 1000, 10_000)
BUDGETS = {"cpu": 0.3, "cuda": 0.02}  # seconds for each figure


@cache
def bio_tags(count):
    return ns.tagging(["O", *(f"{prefix}-{kind}" for kind in range(count // 2) for prefix in "BI")])


def problem(device, labels, batch, length):
    layer = ns.SequenceLayer(None, bio_tags(labels)).to(device)
    layer.transitions.data.normal_()
    logits = torch.randn(batch, length, labels, device=device, requires_grad=True)
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    mask[0] = True
    mask = mask.to(device)
    return layer, logits, mask, layer(logits, mask).sample().clamp(min=0)


def step(loss, module, logits):
    return torch.autograd.grad(loss(), [logits, *module.parameters()])


def our_calls(layer, logits, mask, y):
    train = partial(step, lambda: -layer(logits, mask).log_prob(y).mean(), layer, logits)
    return train, torch.no_grad()(lambda: layer(logits, mask).decode().tolist())


def their_calls(layer, logits, mask, y):
    crf = CRF(logits.shape[-1], batch_first=True).to(logits.device)
    crf.load_state_dict(layer.state_dict(), strict=False)
    train = partial(step, lambda: -crf(logits, y, mask, "mean"), crf, logits)
    return train, torch.no_grad()(lambda: crf.decode(logits, mask))


def beside_the_peer(device):
    header("labels", "batch", "length", "step ms", "peer ms", "ratio", "decode ms", "peer ms", "ratio")
    ratios = {"step": [], "decode": []}
    for labels in LABELS:
        for shape in SHAPES:
            case, cells = problem(device, labels, *shape), []
            for name, ours, theirs in zip(ratios, our_calls(*case), their_calls(*case), strict=True):
                times = [1e3 * seconds(call, BUDGETS[device]) for call in (ours, theirs)]
                ratios[name].append(times[1] / times[0])
                cells += [*times, ratios[name][-1]]
            line(labels, *shape, *cells)
    for name, each in ratios.items():
        print(
            f"{name}: {statistics.geometric_mean(each):.1f}x in the geometric mean, {min(each):.1f}x at least"
        )


def crf_loss(tags, mask, y):
    """The semantic loss by `pytorch-crf`: a valid path's log-probability, less its score."""
    crf, labels = CRF(len(tags.labels), batch_first=True).to(y.device).requires_grad_(False), tags.labels
    may_follow = [
        [tags.accepts([f"B{first[1:]}" if first != "O" else first, then]) for then in labels]
        for first in labels
    ]
    crf.transitions.copy_(torch.where(torch.tensor(may_follow), 0, FORBIDDEN))
    crf.start_transitions.copy_(torch.tensor([0 if tags.accepts([label]) else FORBIDDEN for label in labels]))
    crf.end_transitions.zero_()

    def loss(logits):
        logs = logits.log_softmax(-1)
        scores = logs.gather(-1, y.unsqueeze(-1)).squeeze(-1).where(mask, 0).sum(1)
        return (crf(logs, y, mask, "none") - scores).mean()

    return loss


def gradient(loss, logits):
    return torch.autograd.grad(loss(logits), logits)


def losses(device):
    header(
        "labels", "batch", "length", "loss ms", "trained ms", "peer ms", "ratio", "entropy ms", "trained ms"
    )
    for labels in LABELS:
        for shape in LOSS_SHAPES:
            layer, logits, mask, y = problem(device, labels, *shape)
            trained = logits + TRAINED_LOGIT * torch.nn.functional.one_hot(y, labels)
            semantic, entropy = (
                partial(kind(layer.automaton), mask=mask) for kind in (ns.SemanticLoss, ns.EntropyLoss)
            )
            peer = crf_loss(layer.automaton, mask, y)
            torch.testing.assert_close(semantic(logits), peer(logits), rtol=1e-3, atol=0)
            cases = (
                (semantic, logits),
                (semantic, trained),
                (peer, logits),
                (entropy, logits),
                (entropy, trained),
            )
            times = [1e3 * seconds(partial(gradient, *case), BUDGETS[device]) for case in cases]
            line(labels, *shape, *times[:3], times[2] / times[0], *times[3:])


def with_length(device):
    header("length", "step ms", "decode ms", "peak MB")
    for length in LENGTHS:
        case, peak = problem(device, 37, 8, length), peak_megabytes(device)
        line(length, *(1e3 * seconds(call, BUDGETS[device]) for call in our_calls(*case)), round(peak()))


def warm_up(device):
    """Kernels are compiled for the labels, not for a batch or a length."""
    for labels in LABELS:
        case = problem(device, labels, *SHAPES[1])
        for call in (*our_calls(*case), *their_calls(*case)):
            call()
        layer, logits, mask, _ = case
        for kind in (ns.SemanticLoss, ns.EntropyLoss):
            gradient(partial(kind(layer.automaton), mask=mask), logits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    print(hardware(device))
    if device == "cuda":
        warm_up(device)
    with alone():
        with_length(device)
        beside_the_peer(device)
        losses(device)


if __name__ == "__main__":
    main()
