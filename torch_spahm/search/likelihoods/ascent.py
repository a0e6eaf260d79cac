"""Learning any family's hyperparameters by L-BFGS on the autograd gradient of its marginal."""

from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torch_spahm._optimize import minimize
from torch_spahm.families import Family
from torch_spahm.families._hyperparameters import Declaration
from torch_spahm.search.likelihoods.neighbours import likely_copies, some_rows
from torch_spahm.search.likelihoods.plain import Learner

# The likelihood can peak at 0 or ∞. Within e¹⁶ times the first guess, rounding stays harmless.
REACH = 16.0
_MAX_STEPS = 30
_NEGLIGIBLE_RISE = 1e-3
_NUM_LONE_ATOMS = 256


class AscentLearner(Learner):
    """Climbs in unconstrained steps away from a first guess.

    Args:
        free: The hyperparameters to learn.
        move: Builds the family that lies these steps, by name, from the guess.
        reach_upwards: The longest step up of a hyperparameter that is not any real.
    """

    def __init__(
        self,
        atoms: Tensor,
        owners: Tensor,
        free: Mapping[str, Declaration],
        move: Callable[[Mapping[str, Tensor]], Family],
        reach_upwards: float,
    ) -> None:
        self._move = move
        self._sizes = {
            name: atoms.shape[1] if declared.ndim and declared.refit == "each" else 1
            for name, declared in free.items()
        }
        bounds = [
            (-np.inf, np.inf) if d.constraint is constraints.real else (-REACH, reach_upwards)
            for d in free.values()
        ]
        self._bounds = np.repeat(bounds, list(self._sizes.values()), axis=0)
        self._positions: WeakKeyDictionary[Family, np.ndarray] = WeakKeyDictionary()
        guess = self._at(np.zeros(len(self._bounds)), atoms.device)

        num_noise = sum(self._sizes[name] for name, declared in free.items() if declared.noise)
        # Lone atoms cannot tell noise from the spread of the global atoms, but pairs can.
        groupings = likely_copies(atoms, owners) if num_noise else []
        starts = []
        for rows in groupings or [some_rows(atoms, _NUM_LONE_ATOMS).unsqueeze(1)]:
            blocks = guess.statistics(atoms[rows.flatten()]).unflatten(0, rows.shape).sum(1)
            starts.append(self.fit(guess, blocks))
        super().__init__(starts, num_noise)

    def fit(self, family: Family, blocks: Tensor) -> Family:
        with torch.inference_mode(False), torch.enable_grad():
            blocks = blocks.clone()  # autograd cannot keep a tensor made in inference mode
            baseline = float(family.log_marginal(blocks).detach().sum())

            def loss(position: np.ndarray) -> tuple[float, np.ndarray] | None:
                steps = torch.tensor(position, device=blocks.device, requires_grad=True)
                value = baseline - self._build(steps).log_marginal(blocks).sum()
                if not (value.isfinite() and value.requires_grad):
                    return None
                (slope,) = torch.autograd.grad(value, steps)
                return value.item() / len(blocks), slope.cpu().numpy() / len(blocks)

            start, ftol = self._positions[family], _NEGLIGIBLE_RISE / len(blocks)
            end, value = minimize(loss, [start], *self._bounds.T, maxiter=_MAX_STEPS, ftol=ftol)
        return self._at(end, blocks.device) if value < 0 else family

    def _at(self, position: np.ndarray, device: torch.device) -> Family:
        family = self._build(torch.tensor(position, device=device))
        self._positions[family] = position
        return family

    def _build(self, position: Tensor) -> Family:
        steps = position.split(list(self._sizes.values()))
        return self._move({n: step.squeeze(0) for n, step in zip(self._sizes, steps, strict=True)})
