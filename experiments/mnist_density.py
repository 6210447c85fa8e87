"""A hidden Chow-Liu tree on MNIST: bits per dimension, samples and inpainted digits.

python experiments/mnist_density.py [--latents 32] [--epochs 8] [--sparse] [--picture docs/mnist.png]
"""

import argparse
import math
import time

import torch
from matplotlib.figure import Figure

import neurosym as ns
from neurosym import pc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--latents", type=int, default=32)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--sparse", action="store_true", help="then prune, grow and fit again")
parser.add_argument("--picture")
options = parser.parse_args()

torch.manual_seed(options.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
train, valid = ns.load_images("mnist")[0].flatten(1).split(55_000)
test = ns.load_images("mnist", train=False)[0].flatten(1)


def bits(log_likelihood):
    return -log_likelihood / math.log(2) / 784


def fit(name, model, epochs):
    start = time.perf_counter()
    pc.fit_em(
        model.to(device),
        train,
        valid,
        epochs=epochs,
        batch_size=2048,
        step=(0.5, 0.1),
        pseudocount=2,
        on_epoch=lambda epoch: print(f"  validation {bits(epoch['valid']):.4f}", flush=True),
    )
    score = bits(pc.log_likelihood(model, test))
    print(
        f"{name}: {score:.4f} bits per dimension on test, "
        f"{len(model.logits):,} weights, {time.perf_counter() - start:.0f} s"
    )
    return model


model = fit("HCLT", pc.hclt(train, options.latents, states=256), options.epochs)
if options.picture:
    halves = test[:12].float()
    halves[:, 392:] = math.nan
    with torch.no_grad():
        rows = {
            "samples": model().sample((12,)),
            "given": halves,
            "completed": model(halves).sample(),
            "mean": model(halves).mean,
        }
    figure = Figure((8, 3), layout="constrained")
    for axes, (name, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(torch.cat(list(images.cpu().view(-1, 28, 28)), 1).nan_to_num(90), cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(name, fontsize=8)
    figure.savefig(options.picture, dpi=100)
if options.sparse:
    fit("Pruned and grown", pc.grow(pc.prune(model, train, 0.75)), options.epochs // 2)
