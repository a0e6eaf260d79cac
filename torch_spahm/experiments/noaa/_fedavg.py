"""Federated averaging of one variational GP, which is the usual way to federate it."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_spahm.experiments.noaa._scores import Prediction, Predictor
from torch_spahm.experiments.noaa._task import Rows, pool
from torch_spahm.gp import SparseGP

SAMPLED = 10
_STEPS = 4
_BATCH = 256
_RATE = 0.1


def fedavg(
    train: Sequence[Rows], points: Tensor, rounds: int, seed: int, rate: float = _RATE
) -> tuple[Predictor, int]:
    """Train from shared `points`, (M, D), in standard units. Also return the model's bytes.

    Each round, a sample of the states take a few Adam steps on the pooled bound as their own rows
    estimate it. The step size falls to zero, which stills the drift between the states.
    """
    rows, random = pool(train), np.random.default_rng(seed)
    centre, scale = rows.x.mean(0), rows.x.std(0).clamp_min(1e-12)
    level, spread = rows.y.mean(), rows.y.std()
    model = SparseGP((points - centre) / scale)
    model.covar_module.base_kernel.lengthscale, model.likelihood.noise = 3.0, 0.1
    model.variational_strategy.variational_params_initialized.fill_(1)
    for done in range(rounds):
        step = rate * (1 + np.cos(np.pi * done / rounds)) / 2
        chosen = [train[state] for state in random.permutation(len(train))[:SAMPLED]]
        mean = [torch.zeros_like(parameter) for parameter in model.parameters()]
        for own in chosen:
            local = copy.deepcopy(model)
            optimiser = torch.optim.Adam(local.parameters(), step)
            for batch in random.integers(len(own), size=(_STEPS, _BATCH)):
                latent = local((own.x[batch] - centre) / scale)
                fit = local.likelihood.expected_log_prob((own.y[batch] - level) / spread, latent)
                optimiser.zero_grad()
                (local.variational_strategy.kl_divergence() / len(rows) - fit.mean()).backward()
                optimiser.step()
            for total, parameter in zip(mean, local.parameters(), strict=True):
                total += parameter.detach() * len(own) / sum(map(len, chosen))
        for parameter, total in zip(model.parameters(), mean, strict=True):
            parameter.data = total

    @torch.no_grad()
    def predict(rows: Rows) -> Prediction:
        latent = model.eval()((rows.x - centre) / scale)
        variance = latent.variance + model.likelihood.noise
        return Prediction(latent.mean * spread + level, variance * spread**2)

    unsent = len(points) * (len(points) - 1) // 2  # the upper triangle of q's root
    return predict, 8 * (sum(parameter.numel() for parameter in model.parameters()) - unsent)
