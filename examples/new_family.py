"""Define a new family, for parameters that are variances.

Twelve factories each run some of eight kinds of machine, under names of their own. A machine's
signature is the variance of its vibration in six frequency bands, estimated from 30 readings.
Such estimates err by a share of their size, which no built-in family describes.

    python examples/new_family.py --out results
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import adjusted_rand_score
from torch import Tensor
from torch.distributions import constraints

from torch_spahm import Fusion, fuse
from torch_spahm.families import ExponentialFamily, MonteCarloFamily, hyperparameter
from torch_spahm.plots import plot_sharing

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the picture")
out = parser.parse_args().out

# 1. The model. With K = 30 / 2, an estimate v of the variance θ is Gamma(K, rate K / θ):
#
#     log p(v | θ) = log h(v) - K·v / θ - K·log θ
#
# So a block of copies is known by its count and its total of v. Under the prior
# θ ~ InverseGamma(shape, scale), the integral over θ is Γ(a) / bᵃ, up to a constant, with
# a = shape + K·count and b = scale + K·total.

K = 15


class Variances(ExponentialFamily):
    support = constraints.positive
    shape: Tensor = hyperparameter()  # positive, one for each column, and learned unless given
    scale: Tensor = hyperparameter()

    def sufficient_statistics(self, atoms):
        return atoms

    def log_normalizer(self, count, total):
        a, b = self.shape + K * count, self.scale + K * total
        return (a.lgamma() - a * b.log()).sum(-1)

    # The rest is optional. Without it, global atoms are plain averages and log_joint is shifted.

    def posterior_mean(self, count, total):
        return (self.scale + K * total) / (self.shape + K * count - 1)

    def log_base_measure(self, atoms):
        return ((K - 1) * atoms.log() + K * math.log(K) - math.lgamma(K)).sum(-1)


# 2. Any other prior. A log-normal one leaves no closed form, so say instead how to draw from the
# prior and how to score a draw. The normaliser is then an average over the draws.


class LogNormalVariances(MonteCarloFamily):
    support = constraints.positive
    location: Tensor = hyperparameter(constraints.real, per_column=False)
    spread: Tensor = hyperparameter(per_column=False)

    def sample_prior(self, uniform):
        return (self.location + self.spread * torch.special.ndtri(uniform)).exp()

    def log_likelihood(self, theta, count, total):
        return -K * (total / theta + count * theta.log())


# 3. Simulated factories.

rng = np.random.default_rng(0)
signatures = rng.lognormal(0, 1.2, (8, 6))
machines = [rng.permutation(8)[: rng.integers(2, 7)] for _ in range(12)]
local_atoms = [rng.gamma(K, signatures[own] / K) for own in machines]

# 4. Fuse. The Gaussian is there to compare with: on the variances, where it is the wrong model,
# and on their logarithms, where it is nearly the right one.

fusions = {
    "Variances": fuse(local_atoms, family=Variances()),
    "LogNormalVariances": fuse(local_atoms, family=LogNormalVariances()),
    "Gaussian": fuse(local_atoms),
    "Gaussian on logarithms": fuse([np.log(atoms) for atoms in local_atoms]),
}
agreement = {}
for name, fusion in fusions.items():
    agreement[name] = adjusted_rand_score(np.concatenate(machines), torch.cat(fusion.assignments))
    print(f"{name:24}{len(fusion.atoms):3} kinds, adjusted Rand index {agreement[name]:.2f}")

# 5. A saved fusion holds the family's name and values but no code, so loading needs the class.

fusions["Variances"].save(out / "machines.safetensors")
fusion = Fusion.load(out / "machines.safetensors", families=[Variances])
newcomer = [rng.gamma(K, signatures[0] / K), [50, 0.01, 50, 0.01, 50, 0.01]]
print(f"A new factory's two machines are kinds {fusion.match(newcomer).tolist()}; -1 is a new one.")

plot_sharing(fusion, [f"factory {j}" for j in range(12)]).savefig(out / "new_family.png", dpi=90)
print(f"Wrote {out / 'new_family.png'}")
