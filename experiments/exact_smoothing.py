"""DecoNets on MNIST: certified accuracy, and exact smoothing beside Monte Carlo.

python experiments/exact_smoothing.py [--sigmas 0.25 0.5 1] [--radius R] [--seeds 3] [--valid]
"""

import argparse
import math
import statistics
from functools import partial

import torch
from scipy.stats import beta
from timing import hardware, header, line, spread, spreads, timed
from torch import nn
from torch.special import ndtri, xlogy

import neurosym as ns
from neurosym import pc

RADII = (0, 0.25, 0.5, 0.75, 1, 1.5)
SAMPLES = 10_000
RISK = 0.001  # that a statement made from samples is wrong
CHECKED_IMAGES = 20
RESOLVED = 1e-3  # A lower mean may rest on noise so rare that the samples' own spread says nothing.
LARGE_BATCH = 250
ROWS_AT_ONCE = (50, 125, 250, 1000, 10_000)  # Monte Carlo gets the fastest.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sigmas", type=float, nargs="+", default=[0.25, 0.5, 1.0])
parser.add_argument("--radius", type=float, help="that the loss asks for; by default sigma")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--valid", action="store_true", help="score the last 5,000 training images, for tuning")
options = parser.parse_args()


def mnist(train):
    images, labels = ns.load_images("mnist", train=train)
    return images[:, None] / 255, labels.long()


(train_images, images), (train_labels, labels) = (part.split(55_000) for part in mnist(train=True))
if not options.valid:
    images, labels = mnist(train=False)


def fit(net, loss_of, rate):
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    batches = [batch for _ in range(options.epochs) for batch in torch.randperm(len(train_images)).split(128)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, len(batches), pct_start=0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(train_images[batch], train_labels[batch]).backward()
        optimizer.step()
        schedule.step()


def certified_accuracies(predicted, radii, truth):
    """In percent at each radius, and then the mean radius, in which a wrong image counts 0."""
    radii = radii * (predicted == truth)
    return [100 * (radii > radius).double().mean() for radius in RADII] + [radii.mean()]


def sampled_scores(net, batch, samples, rows):
    """The plain scores `(samples, images, classes)` of noisy copies. The images share their noise."""
    scores = []
    for draws in torch.arange(samples).split(max(rows // len(batch), 1)):
        noise = net.sigma * torch.randn(len(draws), 1, *net.shape)
        scores.append(net(batch + noise, sigma=0).exp())
    return torch.cat(scores)


@torch.inference_mode()
def agreement(net, seed):
    """Each resolved score's error in standard errors, and every score's surprise, `n KL(sampled, exact)`."""
    batch = images[seed * CHECKED_IMAGES :][:CHECKED_IMAGES]
    scores = torch.cat([sampled_scores(net, image[None], SAMPLES, 250) for image in batch], 1).double()
    exact, sampled = net(batch.double()).exp(), scores.mean(0)
    errors = (sampled - exact) / (scores.std(0) / math.sqrt(SAMPLES))
    divergences = xlogy(sampled, sampled / exact) + xlogy(1 - sampled, (1 - sampled) / (1 - exact))
    return errors[exact > RESOLVED], SAMPLES * divergences.flatten()


def median_seconds(call, repeats):
    call()
    return statistics.median(timed(call)[1] for _ in range(repeats))


@torch.inference_mode()
def milliseconds(net, size):
    """For each image: smoothing, certifying, and Monte Carlo, which a batch scales from fewer samples."""
    batch, samples = images[:size], SAMPLES // size
    exact = [median_seconds(partial(call, batch), 15) for call in (net, net.certify)]
    by_rows = [median_seconds(partial(sampled_scores, net, batch, samples, rows), 1) for rows in ROWS_AT_ONCE]
    return [1000 * seconds / size for seconds in (*exact, min(by_rows) * SAMPLES / samples)]


def noisy_perceptron(sigma):
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    fit(net, lambda x, y: nn.functional.cross_entropy(net(x + sigma * torch.randn_like(x)), y), rate=0.005)
    return net


@torch.inference_mode()
def sampled_certificate(net, batch, sigma):
    """Cohen et al.'s (2019), from 100 votes for the class and `SAMPLES` for a bound on its share."""
    first, rest = net[:2], net[2:]
    noise = sigma * torch.randn(100 + SAMPLES, 784) @ net[1].weight.T  # The first layer is linear.
    pieces = noise.split(500)  # They stay in cache.
    votes = torch.stack(
        [torch.cat([rest(own + piece).argmax(1) for piece in pieces]) for own in first(batch)]
    )
    predicted = votes[:, :100].mode().values
    wins = (votes[:, 100:] == predicted[:, None]).sum(1).numpy()
    share = torch.from_numpy(beta.ppf(RISK, wins, SAMPLES - wins + 1)).nan_to_num()
    return predicted, sigma * ndtri(share).clamp(min=0)


def measure(sigma, seed):
    torch.manual_seed(seed)
    net = pc.DecoNet((1, 28, 28), 10, sigma)
    _, training = timed(fit, net, partial(net.loss, radius=options.radius), rate=0.02)
    certificates = [net.certify(batch) for batch in images.split(LARGE_BATCH)]
    exact = certified_accuracies(*map(torch.cat, zip(*certificates, strict=True)), labels)
    some = slice(seed % 10, None, 10)
    certificate, sampling = timed(sampled_certificate, noisy_perceptron(sigma), images[some], sigma)
    return {
        "net": net,
        "DecoNet": exact,
        "perceptron, sampled": certified_accuracies(*certificate, labels[some]),
        "costs": [training, 1000 * sampling / len(labels[some])],
        "agreement": agreement(net, seed),
    }


print(hardware())
results = {}
header("model", "sigma", *(f"radius {radius}" for radius in RADII), "mean radius")
for sigma in options.sigmas:
    results[sigma] = [measure(sigma, seed) for seed in range(options.seeds)]
    for model in ("DecoNet", "perceptron, sampled"):
        *accuracies, mean_radius = zip(*(run[model] for run in results[sigma]), strict=True)
        line(model, sigma, *(spread(own, 1) for own in accuracies), spread(mean_radius, 2))

header("sigma", f"scores over {RESOLVED}", "rms error", "largest", "all scores", "largest surprise", "limit")
for sigma, runs in results.items():
    errors, surprises = zip(*(run["agreement"] for run in runs), strict=True)
    rms = spread((own.square().mean().sqrt() for own in errors), 2)
    errors, surprises = torch.cat(errors), torch.cat(surprises)
    limit = math.log(2 * len(surprises) / RISK)  # Hoeffding's, for means of any values in [0, 1]
    line(sigma, len(errors), rms, float(errors.abs().max()), len(surprises), float(surprises.max()), limit)

header("batch", "exact ms", "certify ms", "Monte Carlo ms", "ratio to exact", "to certify")
for size in (1, LARGE_BATCH):
    times = [milliseconds(run["net"], size) for run in results[options.sigmas[0]]]
    ratios = [(sampled / exact, sampled / certify) for exact, certify, sampled in times]
    line(size, *spreads(times), *spreads(ratios, 0))

header("DecoNet's training seconds", "perceptron's ms for a certificate")
line(*spreads((run["costs"] for runs in results.values() for run in runs), 1))
