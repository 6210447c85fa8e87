"""Logistic circuits on MNIST and Fashion-MNIST, beside logistic regression.

python experiments/logistic_circuits.py [--validate] [--rounds 8] [--splits 600] [--alpha 20]
"""

import argparse

from sklearn.linear_model import LogisticRegression
from timing import hardware, header, line, timed

import neurosym as ns
from neurosym import pc

ALPHAS = {  # chosen with --validate
    "mnist": {"binary": 20, "real": 20},
    "fashion-mnist": {"binary": 300, "real": 30},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--validate", action="store_true", help="score the last 10,000 training images instead")
parser.add_argument("--data", nargs="+", default=["mnist", "fashion-mnist"])
parser.add_argument("--inputs", nargs="+", default=["binary", "real"])
parser.add_argument("--rounds", type=int, default=8)
parser.add_argument("--splits", type=int, default=600)
parser.add_argument("--alpha", type=float, help="by default, the one in ALPHAS")
options = parser.parse_args()

print(hardware())
header("data", "inputs", "model", "accuracy", "parameters", "edges", "CPU seconds")
for name in options.data:
    splits = [ns.load_images(name), ns.load_images(name, train=False)]
    if options.validate:
        splits = list(zip(*(part.split(50_000) for part in splits[0]), strict=True))
    for inputs in options.inputs:
        pixels = [images.flatten(1) / 255 for images, _ in splits]
        train, test = (
            (x > pixels[0].mean(0) + 0.05 * pixels[0].std(0)).float() if inputs == "binary" else x
            for x in pixels
        )
        alpha = ALPHAS[name][inputs] if options.alpha is None else options.alpha
        circuit = pc.LogisticCircuit(
            options.rounds, options.splits, alpha, max_iter=60, image=(28, 28), threshold=0
        )
        for model in [circuit] if options.validate else [LogisticRegression(C=0.1, max_iter=200), circuit]:
            _, seconds = timed(model.fit, train.numpy(), splits[0][1].numpy())
            sizes = (
                (model.weights_.numel(), model.circuit_.size) if model is circuit else (model.coef_.size, "")
            )
            accuracy = f"{100 * model.score(test.numpy(), splits[1][1].numpy()):.2f}%"
            line(name, inputs, type(model).__name__, accuracy, *sizes, seconds)
