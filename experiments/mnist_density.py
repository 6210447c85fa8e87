"""Hidden Chow-Liu trees on MNIST, in bits per dimension: two starts, pruning and growing, and a mixture.

python experiments/mnist_density.py [SEED ...] [--picture docs/mnist.png]

The last 5,000 training images are for validation. Times are CPU seconds.
"""

import argparse
import copy
import math
from collections import defaultdict

import torch
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from timing import hardware, header, line, spread, timed
from torch import nn

import neurosym as ns
from neurosym import pc

SIDE, LEVELS, TRAINING_ROWS = 28, 256, 55_000
LATENTS, EPOCHS, MEMBERS = 32, 8, 8
BATCH, PSEUDOCOUNT = 2048, 2
TEACHER_ROWS, DISTILLED_ROWS, PRUNING_ROWS = 16_000, 10_000, 10_000
STAGES = [(0.6, 4), (0.4, 4), (0.25, 8), (0.12, 8), (0.06, 8)]  # EM's step, and its batches of moved images

train, valid = ns.load_images("mnist")[0].flatten(1).split(TRAINING_ROWS)
test = ns.load_images("mnist", train=False)[0].flatten(1)


def bits(model, images):
    return -pc.log_likelihood(model, images) / math.log(2) / SIDE**2


def fitted(model, epochs):
    pc.fit_em(model, train, epochs=epochs, batch_size=BATCH, step=(0.5, 0.1), pseudocount=PSEUDOCOUNT)
    return model


def distilled(model):
    """From a small autoencoder, which has an embedding for each square of four pixels."""
    encoder = nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 8, 3, 1, 1))
    teacher = nn.Sequential(encoder, nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 2, 1))
    optimizer = torch.optim.Adam(teacher.parameters(), 1e-2)
    images = train[:TEACHER_ROWS].view(-1, 1, SIDE, SIDE) / (LEVELS - 1)
    for batch in images.split(64):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(teacher(batch), batch).backward()
        optimizer.step()
    with torch.no_grad():
        embeddings = encoder(images[:DISTILLED_ROWS]).flatten(2).mT
    halves = torch.arange(SIDE) // 2
    squares = halves[:, None] * (SIDE // 2) + halves
    seed = torch.initial_seed()
    return pc.distill(model, train[:DISTILLED_ROWS], embeddings, parts=squares, epochs=0, seed=seed)


def moved(images, count):
    """Random ones of the images, each moved by at most a pixel along each axis."""
    drawn = images[torch.randint(len(images), (count,))].view(count, SIDE, SIDE)
    windows = nn.functional.pad(drawn, [1] * 4).unfold(1, SIDE, 1).unfold(2, SIDE, 1)
    down, right = torch.randint(3, (2, count))
    return windows[torch.arange(count), down, right].flatten(1)


def refined(model, images):
    """A copy that is fitted to moved images, and then a little to the images as they are."""
    model = copy.deepcopy(model)

    def fit(rows, batches, step):
        count = PSEUDOCOUNT * len(rows) / TRAINING_ROWS
        size = math.ceil(len(rows) / batches)
        pc.fit_em(model, rows, epochs=1, batch_size=size, step=(step, step), pseudocount=count)

    for step, batches in STAGES:
        fit(moved(images, batches * BATCH), batches, step)
    share, batches = len(images) / (len(images) + TRAINING_ROWS), 4
    fit(images, batches, share / batches)
    return model


def mixed(model):
    """A member for each cluster of histograms. The scans differ in which grey levels they use."""
    counts = torch.zeros(len(train), LEVELS).scatter_add_(1, train.long(), torch.ones(train.shape))
    palettes = nn.functional.normalize(counts[:, 1:].sqrt())
    clusters = KMeans(MEMBERS, n_init=1, random_state=torch.initial_seed()).fit_predict(palettes.numpy())
    groups = [train[clusters == cluster] for cluster in range(MEMBERS)]
    return pc.mixture([refined(model, images) for images in groups], list(map(len, groups)))


def models(seed):
    """Each one's name, the model, and the seconds of its own stage."""

    def stage(make):
        torch.manual_seed(seed)
        return timed(make)

    first, building = stage(lambda: pc.hclt(train, LATENTS, states=LEVELS))
    model, seconds = stage(lambda: fitted(distilled(first), EPOCHS - 1))
    yield "HCLT, distilled", model, building + seconds
    model, seconds = stage(lambda: fitted(first, EPOCHS))
    yield "HCLT from k-means", model, building + seconds
    yield "the latter on moved images", *stage(lambda: refined(model, train))
    pruned, seconds = stage(lambda: pc.prune(model, train[:PRUNING_ROWS], 0.75))
    yield "pruned", pruned, seconds
    yield "pruned and grown, on moved images", *stage(lambda: refined(pc.grow(pruned), train))
    yield "a mixture of copies, on moved images", *stage(lambda: mixed(model))


@torch.no_grad()
def draw(model, path):
    halves = test[:12].float()
    halves[:, SIDE**2 // 2 :] = math.nan
    rows = {
        "samples": model().sample((12,)),
        "given": halves,
        "completed": model(halves).sample(),
        "mean": model(halves).mean,
    }
    figure = Figure((8, 3), layout="constrained")
    for axes, (name, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(torch.cat(list(images.view(-1, SIDE, SIDE)), 1).nan_to_num(90), cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(name, fontsize=8)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--picture", help="samples and completed digits, from the last model")
    options, runs = parser.parse_args(), defaultdict(list)
    print(hardware())
    for seed in options.seeds:
        for name, model, seconds in models(seed):
            runs[name].append(
                (bits(model, valid), bits(model, test), int(model.logits.isfinite().sum()), seconds)
            )
            print(f"seed {seed}, {name}:", *runs[name][-1], flush=True)
    header("model", "validation", "test", "weights above 0", "seconds")
    for name, figures in runs.items():
        of_valid, of_test, weights, seconds = zip(*figures, strict=True)
        line(name, spread(of_valid, 4), spread(of_test, 4), max(weights), sum(seconds) / len(seconds))
    if options.picture:
        draw(model, options.picture)
