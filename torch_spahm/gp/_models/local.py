"""A site's model and its rows."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_spahm._columns import column_names
from torch_spahm._rounds.policy import number_people
from torch_spahm.aggregation import Arrays, Policy
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.posterior import Posterior
from torch_spahm.gp._maths.prior import Prior, decode
from torch_spahm.gp._maths.sums import Sums, row_sums
from torch_spahm.gp._models import open_model
from torch_spahm.gp._models.likelihoods import known_noise, learned_mixing, require_labels, sites
from torch_spahm.gp._rows import as_rows


class Local:
    """The arguments are `GPClient`'s.

    Attributes:
        rows: Inputs (N, D) and targets (*tasks, N), if there are any.
        people: Whose each row is, (N,).
    """

    def __init__(self, model: Any, x: Any, y: Any, likelihood: Any, groups: Any) -> None:
        self.view = view = open_model(model, likelihood)
        view.require_fusable()
        if (x is None) != (y is None):
            raise InputError("Expected both x and y, or neither.")
        self.names = view.feature_names or column_names(x)
        rows = view.stored_rows() if x is None else (x, y)
        self.rows, self.people = None, None
        if rows is not None:
            has_labels = np.ndim(rows[1]) == 1 and not self.is_gaussian
            tasks = () if has_labels else view.tasks
            x, y = as_rows(rows[0], rows[1], view.width, tasks, self.names)
            self.rows = x.to(view.device), y.to(view.device)
            self.people = number_people(groups, len(x))
        elif groups is not None:
            raise InputError("groups: expected x and y too.")

    @property
    def is_gaussian(self) -> bool:
        return self.view.noise is not None or known_noise(self.view.likelihood) is not None

    def can_show(self, policy: Policy) -> bool:
        """Whether it has rows enough for a model of one point."""
        count = math.inf if self.people is None else int(self.people.max()) + 1
        return count >= policy.min_rows and policy._most_parameters(count) >= 1

    def like(self, request: Arrays) -> Prior | None:
        """Read this site's own prior only if the request's cannot be built without it."""
        return self.view.prior() if "custom" in decode(request["blueprint"]) else None

    def observations(
        self, posterior: Posterior | None, asked: Arrays, chosen: Any = slice(None)
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return inputs, and Gaussian observations and precisions that stand for the targets.

        Args:
            posterior: The q under which they stand for labels or counts.
            asked: May hold a "noise" in place of the model's, or a "between" to add to known ones.
            chosen: The rows to read.
        """
        (x, y), view = self.require_rows(), self.view
        if posterior is not None and not self.is_gaussian:
            require_labels(view.likelihood, y)
            x, y = x[chosen], y[..., chosen]
            return x, *sites(view.likelihood, y, posterior.mean_at(x), posterior.variance_at(x))
        between = asked.get("between", y.new_zeros(()))[..., None]
        precision = (self._variances(asked.get("noise", view.noise)) + between).reciprocal()
        return x[chosen], y[..., chosen], precision.expand_as(y)[..., chosen]

    def own_sums(self, posterior: Posterior) -> Sums | None:
        """Sum the observations under the model's own q, if the rows and the likelihood allow."""
        view, known = self.view, known_noise(self.view.likelihood)
        if self.rows is None or view.likelihood is None:
            return None
        is_other_size = known is not None and known.shape[-1] != len(self.rows[0])
        if is_other_size or learned_mixing(view.likelihood) is not None:
            return None
        return row_sums(posterior.basis, *self.observations(posterior, {}))

    def require_gaussian(self) -> None:
        if not self.is_gaussian:
            found = type(self.view.likelihood).__name__ if self.view.likelihood else "none"
            advice = "Use" if self.view.likelihood else "Pass the model's likelihood, or use"
            raise InputError(
                f"The exact and personal modes need a Gaussian likelihood, got {found}. "
                f"{advice} mode='posterior' or mode='refine'."
            )

    def require_rows(self) -> tuple[Tensor, Tensor]:
        if self.view.likelihood is None:
            raise InputError("The refine mode needs the model's likelihood: pass it too.")
        if self.rows is None:
            raise InputError(
                "The exact, personal and refine modes need the client's rows: pass x and y."
            )
        return self.rows

    def _variances(self, noise: Tensor | None) -> Tensor:
        self.require_gaussian()
        if (known := known_noise(self.view.likelihood)) is None:
            assert noise is not None
            return noise[..., None]
        if known.shape[-1] != (count := len(self.require_rows()[0])):
            raise InputError(
                f"Expected a noise for each of {count} rows in the "
                f"{type(self.view.likelihood).__name__}, got {known.shape[-1]}."
            )
        return known.to(self.view.device, torch.float64) * self.view.units.scale[..., None] ** 2
