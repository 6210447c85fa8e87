"""A Whittle network on two sensors that circle each other. Run: python examples/whittle_network.py

The series is an autoregression, so its exact likelihood is there to compare with.
"""

import math

import torch
from sklearn.metrics import roc_auc_score
from torch.distributions import Normal

from neurosym import pc

LENGTH, DAMPING, ANGLE = 16, 0.8, 1.0
SCALE = 1 / math.sqrt(1 - DAMPING**2)  # of each sensor, when the shocks have scale 1
TURN = DAMPING * torch.tensor([[math.cos(ANGLE), math.sin(ANGLE)], [-math.sin(ANGLE), math.cos(ANGLE)]])


def simulate(count):
    """Windows `(count, LENGTH, 2)`. Each step turns the last one, and adds a shock."""
    steps = [SCALE * torch.randn(count, 2)]
    while len(steps) < LENGTH:
        steps.append(steps[-1] @ TURN + torch.randn(count, 2))
    return torch.stack(steps, 1)


def exact_log_prob(windows):
    shocks = windows[:, 1:] - windows[:, :-1] @ TURN
    return Normal(0, SCALE).log_prob(windows[:, 0]).sum(1) + Normal(0, 1).log_prob(shocks).sum((1, 2))


torch.manual_seed(0)
train, test = simulate(1000), simulate(500)
model = pc.whittle_network(train, latents=1).requires_grad_(False)  # One is enough for a Gaussian process.

usual = model().log_prob(pc.spectrum(test))
nats = {
    "exact": exact_log_prob(test).mean() / (2 * LENGTH),
    "Whittle network": usual.mean() / (2 * LENGTH),
    "independent values": Normal(0, train.std()).log_prob(test).mean(),
}

# Swapped wires leave each sensor's own spectrum as it was. Only the phase between the two gives them away.
swapped = model().log_prob(pc.spectrum(simulate(500).flip(2)))
area = roc_auc_score([0] * len(usual) + [1] * len(swapped), -torch.cat([usual, swapped]))

# At one instant the sensors are independent, so only the rest of the window can fill one in.
broken = test.clone()
broken[..., 1] = math.nan
filled = pc.from_spectrum(model(pc.spectrum(broken)).mean, channels=2)
explained = 1 - (filled - test)[..., 1].square().mean() / test[..., 1].var()

print("Log-likelihood of a value:", ", ".join(f"{name} {value:.3f}" for name, value in nats.items()))
print(f"Finding swapped wires: area under the ROC curve {area:.3f}")
print(f"Filling in the second sensor: {explained:.0%} of its variance")
