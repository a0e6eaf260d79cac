"""The components and the scaler that a site may show, and the rows that it may sum."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.stats import chi2
from torch import Tensor

from torch_spahm._rounds.policy import count_people
from torch_spahm.aggregation import Shared
from torch_spahm.mixtures._components import Components
from torch_spahm.mixtures._refine import responsibilities
from torch_spahm.mixtures._scaling import Scaling

if TYPE_CHECKING:
    from torch_spahm.mixtures._client import MixtureClient


def as_allowed(
    site: "MixtureClient", own: Components, shared: Shared
) -> tuple[Components, Scaling | None]:
    """A withheld component keeps its place, with no size and none of its own numbers."""
    policy, scaling = shared.policy, site._scaling
    if policy.min_rows == 1 and policy.max_parameters_per_row >= 1:
        return own, scaling
    people = _people(site, own)
    is_shown = (people >= policy.min_rows) & (people * policy.max_parameters_per_row >= 1 - 1e-9)
    if withheld := int((~is_shown & (own.sizes > 0)).sum()):
        shared.changes.append(f"Withheld {withheld} component(s), each of too few rows.")
    covariances = own.covariances
    if own.kind == "full":
        # For each column, a mean and its covariances are (D + 3) / 2 parameters.
        is_thin = people * policy.max_parameters_per_row < (own.means.shape[1] + 3) / 2
        diagonals = own.spreads(matrices=False).diag_embed()
        covariances = torch.where(is_thin[:, None, None], diagonals, covariances)
        if thin := int((is_thin & is_shown).sum()):
            shared.changes.append(f"Withheld the correlations of {thin} small component(s).")
    stand_ins = torch.where(is_shown, torch.arange(len(is_shown)), people.argmax())
    own = own._replace(covariances=covariances).take(stand_ins)._replace(sizes=own.sizes * is_shown)
    if not is_shown.any():
        blank = own._replace(means=0 * own.means, covariances=0 * own.covariances)
        return blank, scaling and Scaling(0 * scaling.shift, 0 * scaling.scale)
    if scaling is None:
        return own, None
    shared.changes.append("Rounded the scaler, which may hold a column's least or median value.")
    rounded = _rounded(scaling)
    divisor = rounded._replace(scale=rounded.scale.where(rounded.scale > 0, 1.0))
    return divisor.convert(own, scaling, site._reg_covar), rounded


def without_strays(site: "MixtureClient", fused: Components, shared: Shared) -> np.ndarray:
    """Return the rows, less any of a withheld component that no fused one could have drawn.

    Such a row would outweigh all the others in its component's squares, where it could be read.
    """
    rows, own = site._in(Scaling.read(shared)), site._components
    least = shared.policy.min_rows
    if least == 1 or (is_shown := _people(site, own).numpy() >= least).all():
        return rows
    suspects = np.flatnonzero(
        ~is_shown[responsibilities(own, site._in(site._scaling))[0].argmax(1)]
    )
    variances = fused.spreads(matrices=False).numpy().clip(1e-300)
    with np.errstate(over="ignore"):
        distances = ((rows[suspects, None] - fused.means.numpy()) ** 2 / variances).sum(2).min(1)
    if len(strays := suspects[distances > chi2.isf(1e-9, rows.shape[1])]):
        shared.changes.append(f"Left out {len(strays)} row(s) that lie far from every component.")
    return np.delete(rows, strays, axis=0)


def _people(site: "MixtureClient", own: Components) -> Tensor:
    """Count the people in each component, (K,), or else its rows, as far as they are known."""
    if site._rows is not None:
        labels = responsibilities(own, site._in(site._scaling))[0].argmax(1)
        counts = count_people(site._people, labels, len(own.sizes))
        # The rows at hand may be more than those that the model was fitted on.
        fitted = (
            np.inf
            if not site._counted
            else (site._components.sizes.numpy() * site._counted).round()
        )
        return torch.from_numpy(np.minimum(counts, fitted)).double()
    if site._num_rows:
        return (own.sizes * site._num_rows).round()
    # Only the floor keeps a component of one row from collapsing, and one of two from being a line.
    spreads = torch.linalg.eigvalsh(own.spreads(matrices=True))
    directions = (spreads > 2 * site._reg_covar).sum(1)
    is_flat = (directions < directions.max()) & (own.sizes < own.sizes.mean())
    return torch.where(is_flat, directions + 1.0, torch.inf).double() * (own.sizes > 0)


def _rounded(scaling: Scaling) -> Scaling:
    """Round the shift and the scale to steps of about a tenth of the scale."""
    step = (scaling.scale.log2().floor() - 3).exp2()
    shift, scale = (((each / step).round() * step) for each in scaling)
    return Scaling(shift.where(step > 0, scaling.shift), scale.where(step > 0, 0.0))
