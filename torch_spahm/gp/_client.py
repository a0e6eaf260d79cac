"""The client of every mode."""

from functools import cache
from typing import Any

from torch_spahm._rounds.stages import Step
from torch_spahm.aggregation import Arrays, Policy, Site
from torch_spahm.gp._aggregator import GPAggregator
from torch_spahm.gp._messages import on_device, write_prior
from torch_spahm.gp._models.local import Local
from torch_spahm.gp._modes import read_mode
from torch_spahm.gp._result.fused import FusedGP, read_fused
from torch_spahm.gp._result.personal import PersonalGP


class GPClient(Site):
    """Answers a `GPAggregator` for one trained model, which it never changes.

    It remembers nothing between messages, so a new one can be made for each.

    Args:
        model: A trained sparse GP.
        x: Its training inputs, (N, D). The exact, personal and refine modes need the rows.
            Without them every point is blurred, as it may be a row. SGPR and BoTorch models hold
            their own. A data frame's column names are sent too.
        y: Its training targets, (N,) or (N, T). A classifier's are labels from 0, (N,).
        likelihood: Its likelihood, if the model does not hold it.
        groups: Whose each row is, (N,), so that the policy counts people.
        policy: The site's rules. Points that break them are moved or thinned, on a copy.
    """

    def __init__(
        self,
        model: Any,
        x: Any = None,
        y: Any = None,
        *,
        likelihood: Any = None,
        groups: Any = None,
        policy: Policy | None = None,
    ) -> None:
        self._local = Local(model, x, y, likelihood, groups)
        count = None if self._local.people is None else len(self._local.people)
        super().__init__(every_stage(), self._local, num_rows=count, policy=policy)

    def predictor(self, result: Arrays, *, seed: int = 0) -> FusedGP | PersonalGP:
        """Build what this client should predict with, from the server's result.

        In the paper's mode that is the fused points and values under the client's own kernel and
        noise. In the personal mode it is a `PersonalGP`, fitted now with `seed`. Otherwise it is
        the fused GP itself.
        """
        view, mode = self._local.view, read_mode(result)
        result, prior = on_device(result, view.device), view.prior()
        if not mode.sends_factor:
            result |= write_prior(prior, result["atoms"][:, : view.width], view.noise)
        fused = read_fused(result, prior)
        if not mode.is_personal:
            return fused
        x, y = self._local.require_rows()
        return PersonalGP.fit(fused, x, y.movedim(-1, 0), seed=seed)


@cache
def every_stage() -> list[Step]:
    """The longest program has them all, and a site's halves read none of the server's settings."""
    return list(GPAggregator("fine")._program)
