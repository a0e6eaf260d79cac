"""Between a table's encoding and the layered model: its start, its predictions and its losses."""

from typing import Any

import numpy as np
import torch
from scipy.special import ndtri

from torch_spahm.datasets._names import resolve
from torch_spahm.gp import FusedGP
from torch_spahm.gp._layers.links import Classes, Link, Warp
from torch_spahm.gp._layers.own import Latent
from torch_spahm.gp._layers.rounds import Learning
from torch_spahm.gp._layers.shared import Rows
from torch_spahm.tables._encoding import Column, Encoding
from torch_spahm.tables._settings import Settings

Z95 = float(ndtri(0.975))
_DRAWS = 256

Predictions = dict[str, np.ndarray]


def begin(encoding: Encoding, settings: Settings, rows: int) -> Learning:
    """Return the state from which a model of this many training `rows` is learned."""
    target, is_curved, is_time = target_of(encoding), list[bool](), list[bool]()
    in_time = resolve(filter(None, [settings.time_column]), encoding.names).values()
    for column in encoding.features:
        curves = 0 if column.levels or column.is_flag else column.width - column.marks_blanks
        is_curved += [at < curves for at in range(column.width)]
        runs_on = column.is_calendar or (column.name in in_time and not column.levels)
        is_time += [runs_on and not at for at in range(column.width)]
    link: Link = Warp.candidates(-target.mean / target.scale)
    if target.levels:
        link = Classes(torch.tensor(len(target.levels)))
    inputs = torch.tensor(is_curved), torch.tensor(is_time)
    return Learning.begin(link, *inputs, rows, settings.max_inducing, encoding.names_differ)


def target_of(encoding: Encoding) -> Column:
    assert encoding.target is not None
    return encoding.target


def shuffled(x: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> Rows:
    """Put the rows that have a target in a fixed order, so that the first of them are a sample."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(y)))
    return Rows(*(torch.from_numpy(part[order]) for part in (x, y, groups) if part is not None))


def outputs(link: Link, latent: Latent) -> np.ndarray:
    """Return the classes' probabilities, (N, C), or a standardised mean and its bounds, (N, 3)."""
    if isinstance(link, Classes):
        # A Laplace posterior's mode is already too near even odds, so its variance is not added.
        return link.probabilities(latent.mean, latent.noise).numpy()
    mean, variance = latent.mean[0], (latent.variance + latent.noise)[0]
    bounds = (link.inverse(mean + z * variance.sqrt()).maximum(link.zero) for z in (-Z95, Z95))
    return torch.stack([link.mean(mean, latent.noise[0]), *bounds], 1).numpy()


def outputs_of_version_1(model: FusedGP, target: Column, x: np.ndarray) -> np.ndarray:
    """Do the same for a file that holds one GP, with a probit or a softmax for classes."""
    found: Any = model.predict(x, observation_noise=not target.levels)
    mean, spread = found.mean, found.variance.sqrt()
    if not target.levels:
        return torch.stack([mean, mean - Z95 * spread, mean + Z95 * spread], 1).numpy()
    if mean.ndim == 1:
        odds = mean / (1 + spread**2).sqrt()
        return torch.special.ndtr(torch.stack([-odds, odds], 1)).numpy()
    uniform = torch.quasirandom.SobolEngine(mean.shape[1], True, seed=0).draw(_DRAWS).to(mean)
    total = sum((mean + spread * draw).softmax(1) for draw in torch.special.ndtri(uniform))
    return np.asarray(total) / _DRAWS


def columns_of(found: np.ndarray, target: Column) -> Predictions:
    """Name the `outputs`, in the target's own units or labels."""
    if not target.levels:
        # From the zero's own position, so that a bound which stops there is not -1e-16.
        values = target.scale * (found + target.mean / target.scale)
        return dict(zip(("prediction", "lower", "upper"), values.T, strict=True))
    each = {f"probability_{c}": own for c, own in zip(target.levels, found.T, strict=True)}
    return {"prediction": np.array(target.levels, dtype=object)[found.argmax(1)], **each}
