"""The server's half of every mode."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_spahm._checks import require_count, require_shapes
from torch_spahm.aggregation import MATCH, Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError
from torch_spahm.families import Family
from torch_spahm.gp import _exact, _messages
from torch_spahm.gp._factors import choose_prior, condition, median
from torch_spahm.gp._fused import FusedGP, check_prior, write_fused, write_prior
from torch_spahm.gp._messages import GRADIENT, MODES, SUMS, Layout, on_device
from torch_spahm.gp._models import open_model
from torch_spahm.gp._points import member_means, most_informative
from torch_spahm.gp._posterior import Basis
from torch_spahm.gp._prior import Prior, decode, summarize
from torch_spahm.gp._rows import as_inputs
from torch_spahm.gp._sums import total
from torch_spahm.prior import BetaBernoulli


class GPAggregator(Aggregator):
    """Fuses sparse GPs, for `SPAHMStrategy` or `run_rounds`. Its clients are `GPClient`s.

    Args:
        mode: "posterior" fuses the models' whole posteriors, and "paper" only their points and
            values, each in one round. "exact" adds a round of sums over the clients' rows, which
            gives the sparse GP on the pooled rows. "personal" is "exact" with a local correction.
        max_inducing: The most fused points. Past it, the most informative are kept.
        learning_steps: In the exact and personal modes, how many steps to take up the pooled
            bound, learning the kernel, mean, noise and points. Each costs two rounds.
        learning_rows: The most rows of one client that those steps read. The last sums read all.
        points: Inducing points (L, D) to use, and keep fixed, instead of matching the clients'.
        like: A model of the clients' architecture. Only a custom mean or kernel needs it.
        family: For the matcher.
        prior: For the matcher.
        seed: For the matcher.
        device: Where the server computes. By default, where the replies are.
    """

    def __init__(
        self,
        mode: str = "posterior",
        *,
        max_inducing: int = 1000,
        learning_steps: int = 0,
        learning_rows: int | None = None,
        points: Any = None,
        like: Any = None,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(family=family, prior=prior, seed=seed, device=device)
        if mode not in MODES:
            raise InputError(f"mode: expected one of {', '.join(map(repr, MODES))}, got {mode!r}.")
        require_count(max_inducing, "max_inducing")
        require_count(learning_steps, "learning_steps", least=0)
        if learning_rows is not None:
            require_count(learning_rows, "learning_rows")
        self.learning_rows = learning_rows
        self.mode, self.max_inducing, self.learning_steps = mode, max_inducing, learning_steps
        if learning_steps and not self._reads_rows:
            raise InputError(f"learning_steps needs mode='exact' or 'personal', got {mode!r}.")
        if points is not None and mode == "paper":
            raise InputError("mode='paper' finds its values by matching, so it takes no points.")
        self.points = None if points is None else as_inputs(points, "points").detach().clone()
        self._like_prior = None if like is None else open_model(like).prior()

    @property
    def num_rounds(self) -> int:
        """How many rounds to run."""
        return 2 + 2 * self.learning_steps if self._reads_rows else 1

    @property
    def _reads_rows(self) -> bool:
        return self.mode in ("exact", "personal")

    def next_stage(self, state: Arrays) -> str | None:
        if self._reads_rows and "_rounds" in state:
            return _exact.next_stage(state, self.learning_steps)
        return MATCH

    def may_sample(self, stage: str) -> bool:
        return not self._reads_rows  # else the match is the only one, and places every point

    def clients_changed(self, state: Arrays) -> Arrays:
        return {name: value for name, value in state.items() if name != "bound"}

    def request(self, stage: str, state: Arrays) -> Arrays:
        if stage == MATCH:
            return {"mode": torch.tensor(MODES.index(self.mode))}
        request = _exact.request(stage, state)
        if self.learning_rows is None or _exact.is_last(state, self.learning_steps):
            return request
        return {**request, "max_rows": torch.tensor(self.learning_rows)}

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        if stage != MATCH:
            return ()  # `check` has held each array to the state's sizes
        return summarize(decode(reply["blueprint"]))

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        reply = on_device(reply, self.device)
        if stage == MATCH:
            self._check_upload(reply)
        elif stage == SUMS:
            blueprint = decode(state["blueprint"])
            layout = Layout(blueprint["width"], tuple(blueprint["tasks"]))
            _messages.check_sums(reply, layout, len(state["atoms"]))
        else:
            require_shapes(reply, {"gradient": tuple(state["_position"].shape)})

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        device = self.device or next(iter(replies[0].values())).device
        replies = [on_device(reply, device) for reply in replies]
        if stage == MATCH:
            return self._match(replies)
        state = {name: value.to(device) for name, value in state.items()}
        if stage == GRADIENT:
            return Aggregate(_exact.take_gradients(state, [reply["gradient"] for reply in replies]))
        if self.learning_rows is not None and _exact.is_last(state, self.learning_steps):
            state.pop("bound", None)  # of a sample, so not to be compared with that of all the rows
        sums = total(map(_messages.read_sums, replies))
        return Aggregate(_exact.take_sums(state, self._prior_of(state), sums))

    def _prior_of(self, arrays: Arrays) -> Prior:
        return Prior.from_blueprint(
            arrays["blueprint"], arrays["hyperparameters"], self._like_prior
        )

    def _check_upload(self, reply: Arrays) -> None:
        if missing := {"atoms", "blueprint", "hyperparameters"} - reply.keys():
            raise InputError(f"expected the arrays {sorted(missing)} too, as a GPClient sends")
        atoms, blueprint = reply["atoms"], decode(reply["blueprint"])
        layout = Layout(blueprint["width"], tuple(blueprint["tasks"]))
        shapes = {
            "atoms": (max(atoms.shape[0] if atoms.ndim else 0, 1), layout.atom_width),
            "hyperparameters": (reply["hyperparameters"].numel(),),
        }
        has_noise = "noise" in reply or self._reads_rows
        require_shapes(reply, {**shapes, **({"noise": layout.tasks} if has_noise else {})})
        if has_noise and not (reply["noise"] > 0).all():
            raise InputError(f"noise: expected a positive variance, got {reply['noise'].tolist()}")
        if self.points is not None and self.points.shape[1] != layout.width:
            raise InputError(
                f"expected {self.points.shape[1]} features, as `points` has, got {layout.width}"
            )
        if self.mode != "paper":
            _messages.check_factor(reply, layout)
        prior, probe = self._prior_of(reply), layout.points(atoms[:8])
        try:
            mean, covariance = prior.mean(probe), prior.covariance(probe)
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"blueprint: expected a prior that fits the atoms ({error})"
            ) from error
        if mean.shape[:-1] != layout.tasks or not (mean.sum() + covariance.sum()).isfinite():
            raise InputError("hyperparameters: expected a finite mean and covariance for each task")
        check_prior(prior, probe, reply)

    def _match(self, replies: Sequence[Arrays]) -> Aggregate:
        hyperparameters = torch.stack([reply["hyperparameters"] for reply in replies])
        prior = self._prior_of({**replies[0], "hyperparameters": median(hyperparameters)})
        layout = Layout(prior.width, prior.tasks)
        noises = [reply["noise"] for reply in replies if "noise" in reply]
        noise = torch.stack(noises).mean(0) if noises else None
        atoms, counts, assignments = self._fused_atoms([reply["atoms"] for reply in replies], prior)
        state = {**self.request(MATCH, {}), "counts": counts}
        points = layout.points(atoms)
        if self.mode == "paper":
            state |= write_prior(prior, points, noise) | {"atoms": atoms}
            return Aggregate(state, assignments)

        # Ordered by content: the search would magnify rounding that depended on the clients' order.
        order = sorted(range(len(replies)), key=lambda j: replies[j]["atoms"].tolist())
        factors = [_messages.read_factor(replies[j], layout) for j in order]
        basis = Basis(choose_prior(prior, points, factors, hyperparameters[order]), points)
        state |= write_fused(FusedGP(condition(basis, factors)[0], noise))
        if self._reads_rows and noise is not None:
            state |= _exact.begin(basis, hyperparameters, move_points=self.points is None)
            agreed = all(torch.equal(own, noises[0]) for own in noises)
            state["_fit_noise"] = torch.tensor(self.learning_steps > 0 or not agreed)
        return Aggregate(state, assignments)

    def _fused_atoms(
        self, local_atoms: list[Tensor], prior: Prior
    ) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
        """Return the fused atoms, how many clients hold each, and the assignments."""
        device = local_atoms[0].device
        if self.points is not None:
            unmatched = [torch.full((len(atoms),), -1, device=device) for atoms in local_atoms]
            counts = torch.zeros(len(self.points), dtype=torch.int64, device=device)
            return self.points.to(device), counts, unmatched
        fusion = self._fuse_atoms(local_atoms)
        atoms, counts = member_means(fusion, local_atoms), fusion.counts
        if len(atoms) <= self.max_inducing:
            return atoms, counts, fusion.assignments
        kept = most_informative(prior, atoms[:, : prior.width], counts, self.max_inducing)
        new_row = torch.full((len(atoms),), -1, device=device)
        new_row[kept] = torch.arange(len(kept), device=device)
        return atoms[kept], counts[kept], [new_row[rows] for rows in fusion.assignments]
