"""The server's half of every mode."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_spahm._arrays import unpack_words
from torch_spahm._checks import require_count, require_shapes
from torch_spahm.aggregation import MATCH, Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError, UnmatchedWarning
from torch_spahm.families import Family
from torch_spahm.gp import _exact, _messages, _refine
from torch_spahm.gp._agreement import common_description
from torch_spahm.gp._factors import median, widened
from torch_spahm.gp._fine import rounds as fine
from torch_spahm.gp._fused import ABOUT, FusedGP, check_prior, prior_of, read_fused, write_fused
from torch_spahm.gp._linalg import pack_lower
from torch_spahm.gp._match import Matched, Search, kernel_family, paper_family
from torch_spahm.gp._messages import (
    EXACT_MODES,
    GRADIENT,
    MODES,
    NARROW,
    REFINE,
    Layout,
    clients_behind,
    narrowed,
    on_device,
    write_prior,
)
from torch_spahm.gp._points import enlarged
from torch_spahm.gp._posterior import Basis, Posterior
from torch_spahm.gp._prior import Prior, decode, summarize
from torch_spahm.gp._rows import as_inputs, column_names
from torch_spahm.gp._search import hyperparameter_scale
from torch_spahm.gp._sums import total
from torch_spahm.prior import BetaBernoulli


class GPAggregator(Aggregator):
    """Fuses sparse GPs, for `SPAHMStrategy` or `run_rounds`. Its clients are `GPClient`s.

    Args:
        mode: "posterior" fuses the models' whole posteriors, and "paper" only their points and
            values, each in one round. "refine" adds rounds in which each client improves its
            factor, for any likelihood, while the server learns the kernel and the points. "exact"
            takes a few of those and then a round of sums over all the rows, which gives the sparse
            GP on the pooled rows. "personal" is "exact" with a local correction. "fine" is "exact"
            with two more rounds, which add a layer of short-range points for what it leaves out.
        max_inducing: The most fused points. Past it, the most informative are kept.
        num_inducing: Exactly how many fused points, whether the match finds more or fewer.
        refinement_rounds: By default 10 in the refine mode, and 2 in the exact and personal modes.
        learning_steps: In the exact and personal modes, take this many gradient steps up the pooled
            bound instead of refining. Each costs two rounds.
        learning_rows: The most rows of one client that refinement or those steps read, in the exact
            and personal modes. The last sums read all.
        min_rows: In the fine mode, the fewest rows that one of a client's points may stand for.
        max_fine_points: The most points in the fine layer.
        points: Inducing points (L, D) to use, and keep fixed, instead of matching the clients'.
        like: A model of the clients' architecture. Only a custom mean or kernel needs it.
        family: For the matcher.
        prior: For the matcher.
        seed: For the matcher.
        num_atoms: How many points the match is to find. By default it is learned.
        device: Where the server computes. By default, where the replies are.
    """

    def __init__(
        self,
        mode: str = "posterior",
        *,
        max_inducing: int = 1000,
        num_inducing: int | None = None,
        refinement_rounds: int | None = None,
        learning_steps: int | None = None,
        learning_rows: int | None = None,
        min_rows: int = 3,
        max_fine_points: int = 50_000,
        points: Any = None,
        like: Any = None,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        num_atoms: int | None = None,
    ) -> None:
        super().__init__(family=family, prior=prior, seed=seed, device=device, num_atoms=num_atoms)
        if mode not in MODES:
            raise InputError(f"mode: expected one of {', '.join(map(repr, MODES))}, got {mode!r}.")
        require_count(max_inducing, "max_inducing")
        require_count(min_rows, "min_rows")
        require_count(max_fine_points, "max_fine_points")
        self.min_rows, self.max_fine_points = min_rows, max_fine_points
        for name, count, least in (
            ("num_inducing", num_inducing, 1),
            ("refinement_rounds", refinement_rounds, 0),
            ("learning_steps", learning_steps, 0),
            ("learning_rows", learning_rows, 1),
        ):
            if count is not None:
                require_count(count, name, least)
        self.mode, self.max_inducing, self.num_inducing = mode, max_inducing, num_inducing
        self.learning_steps, self.learning_rows = learning_steps, learning_rows
        if learning_steps and not self._ends_with_sums:
            raise InputError(f"learning_steps needs mode='exact' or 'personal', got {mode!r}.")
        if refinement_rounds and (learning_steps or mode not in _refine.PLANS):
            raise InputError(
                "refinement_rounds needs mode='refine', or 'exact' or 'personal' without "
                f"learning_steps; got {mode!r}."
            )
        if refinement_rounds is None:
            has_steps = learning_steps is not None and self._ends_with_sums
            refinement_rounds = (
                0 if has_steps or mode not in _refine.PLANS else _refine.PLANS[mode].rounds
            )
        self.refinement_rounds = refinement_rounds
        if mode == "paper" and not (points is None and num_inducing is None):
            raise InputError(
                "mode='paper' finds its values by matching, so it takes no points or num_inducing."
            )
        if points is not None and num_inducing is not None:
            raise InputError("Expected points or num_inducing, got both.")
        if points is not None and num_atoms is not None:
            raise InputError(
                "Expected points or num_atoms, got both: given points are not matched."
            )
        self.points = None if points is None else as_inputs(points, "points").detach().clone()
        self._point_names = column_names(points)
        self._like_prior = None if like is None else prior_of(like)

    @property
    def num_rounds(self) -> int:
        """How many rounds to run."""
        shared = 1 + self.refinement_rounds + self._ends_with_sums * (1 + 2 * self._steps)
        return shared + len(fine.STAGES) * (self.mode == "fine")

    @property
    def _ends_with_sums(self) -> bool:
        return self.mode in EXACT_MODES

    @property
    def _steps(self) -> int:
        return self.learning_steps or 0

    def next_stage(self, state: Arrays) -> str | None:
        if self._ends_with_sums and "_rounds" in state:
            stage = _exact.next_stage(state, self._steps)
            return fine.next_stage(state) if stage is None and self.mode == "fine" else stage
        if "_refined" in state:
            return REFINE if state["_refined"] < self.refinement_rounds else None
        return MATCH

    def may_sample(self, stage: str) -> bool:
        # A match that is not repeated places every point, and so needs every client.
        return self.mode in ("paper", "posterior") or self.revises_match(stage)

    def revises_match(self, stage: str) -> bool:
        return stage == REFINE and self.mode == "refine"

    def clients_changed(self, state: Arrays) -> Arrays:
        return {name: value for name, value in state.items() if name != "bound"}

    def request(self, stage: str, state: Arrays) -> Arrays:
        latest = {**self.result(state), "mode": torch.tensor(MODES.index(self.mode))}
        if stage == MATCH:
            return latest
        if stage in fine.STAGES:
            return {**latest, **fine.request(stage, state, self.min_rows, self.max_fine_points)}
        if stage == REFINE:
            request, is_last = latest | _refine.request(state), not self._ends_with_sums
        else:
            is_last = _exact.is_last(state, self._steps)
            request = {k: v for k, v in latest.items() if k in ("mode", *ABOUT)}
            request |= _exact.request(stage, state)
        if self.learning_rows is None or is_last:
            return request
        return {**request, "max_rows": torch.tensor(self.learning_rows)}

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        if stage != MATCH:
            return ()  # `check` has held each array to the state's sizes
        return summarize(decode(reply["blueprint"]))

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        reply = on_device(reply, self.device)
        if stage == MATCH or (self.revises_match(stage) and "atoms" in reply):
            self._check_upload(reply)
        elif stage in fine.STAGES:
            fine.check(stage, reply, decode(state["blueprint"])["width"], self.min_rows)
        elif stage == GRADIENT:
            require_shapes(reply, {"gradient": tuple(state["_position"].shape)})
        else:
            blueprint = decode(state["blueprint"])
            layout = Layout(blueprint["width"], tuple(blueprint["tasks"]))
            if stage == REFINE:
                _refine.check(state, reply, layout)
            else:
                _messages.check_sums(reply, layout, len(state["atoms"]))

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        device = self.device or next(iter(replies[0].values())).device
        replies = [on_device(reply, device) for reply in replies]
        if stage == MATCH:
            return self._match(replies)
        state = {name: value.to(device) for name, value in state.items()}
        if stage == fine.SCALES:
            return fine.take_scales(state, replies)
        if stage == fine.POINTS:
            return fine.take_points(state, replies, self.max_fine_points, self.seed)
        if stage == REFINE:
            return Aggregate(self._take_factors(state, replies))
        if stage == GRADIENT:
            return Aggregate(_exact.take_gradients(state, [reply["gradient"] for reply in replies]))
        if self.learning_rows is not None and _exact.is_last(state, self._steps):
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
        has_noise = "noise" in reply or (self._ends_with_sums and "known_noise" not in reply)
        optional = {"limits": (2, *shapes["hyperparameters"]), "counts": shapes["atoms"][:1]}
        optional["num_clients"] = ()
        shapes |= {name: shape for name, shape in optional.items() if name in reply}
        require_shapes(reply, {**shapes, **({"noise": layout.tasks} if has_noise else {})})
        if has_noise and not (reply["noise"] > 0).all():
            raise InputError(f"noise: expected a positive variance, got {reply['noise'].tolist()}")
        if reply.get("num_clients", 1) < 1:
            raise InputError(f"num_clients: expected at least 1, got {float(reply['num_clients'])}")
        if self.points is not None and self.points.shape[1] != layout.width:
            raise InputError(
                f"expected {self.points.shape[1]} features, as `points` has, got {layout.width}"
            )
        if "likelihood" in reply and len(unpack_words(reply, "likelihood")) != 1:
            raise InputError("likelihood: expected one name")
        if "feature_names" in reply:
            names = unpack_words(reply, "feature_names")
            if len(names) != layout.width or self._point_names not in (None, names):
                wanted = self._point_names or layout.width
                raise InputError(f"feature_names: expected the columns {wanted}, got {names}")
        if self.mode != "paper":
            _messages.check_factor(reply, layout)
            _messages.check_factor(narrowed(reply), layout)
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
        about = common_description(replies, self._ends_with_sums)
        # Ordered by content: the search would magnify rounding that depended on the clients' order.
        order = sorted(range(len(replies)), key=lambda j: replies[j]["atoms"].tolist())
        uploads = [replies[j] for j in order]
        hyperparameters = torch.stack([upload["hyperparameters"] for upload in uploads])
        clients = clients_behind(uploads)
        prior = self._prior_of({**uploads[0], "hyperparameters": median(hyperparameters, clients)})
        noises, noise = [upload["noise"] for upload in uploads if "noise" in upload], None
        if noises:
            weights = clients_behind([upload for upload in uploads if "noise" in upload])
            noise = (torch.stack(noises, dim=-1) * weights).sum(-1) / weights.sum()
        if self.mode == "paper":
            family = paper_family(torch.cat([upload["atoms"] for upload in uploads]))
            matched = self._matched(uploads, prior, family)
            points = matched.atoms[:, : prior.width]
            state = write_prior(prior, points, noise) | {"atoms": matched.atoms}
        else:
            search = Search.of([*map(narrowed, uploads)], prior)
            matched, basis = self._place_points(uploads, search, prior)
            posterior = search.posterior(basis)
            if self.mode == "posterior":
                about["narrow_root"] = pack_lower(posterior.root)
                if any(NARROW + "targets" in upload for upload in uploads):
                    # An earlier fusion's error stays in the intervals, but costs it no weight.
                    wide = Search.of(uploads, prior).posterior(basis)
                    posterior = Posterior(basis, posterior.mean, wide.root)
                posterior = widened(posterior, search.factors)
            fused = FusedGP(posterior, noise)
            state = {**write_fused(fused), **self._begin(fused, search, noises)}
        about |= {"counts": matched.counts, "num_clients": clients.sum()}
        state |= {**self.request(MATCH, {}), **about}
        return Aggregate(state, [matched.assignments[order.index(j)] for j in range(len(order))])

    def _place_points(
        self, uploads: Sequence[Arrays], search: Search, prior: Prior
    ) -> tuple[Matched, Basis]:
        own = search.points
        if self.points is not None:
            points = self.points.to(own.device)
            unmatched = [own.new_full((len(u["atoms"]),), -1).long() for u in uploads]
            matched = Matched(points, points.new_zeros(len(points)).long(), unmatched)
            return matched, Basis(search.prior(prior, points), points)
        prior = search.prior(prior, own)
        family = kernel_family(prior, torch.cat([upload["atoms"] for upload in uploads]))
        matched = self._matched(uploads, prior, family)
        points = enlarged(prior, matched.atoms[:, : prior.width], own, self.num_inducing or 0)
        added = matched.counts.new_zeros(len(points) - len(matched.counts))
        matched, basis = (
            matched._replace(counts=torch.cat([matched.counts, added])),
            Basis(prior, points),
        )
        # Only a point that was dropped or averaged leaves anything to gain by moving the others.
        moves = len(points) < len(own) and not self.refinement_rounds  # refinement does it better
        return matched, search.basis(basis) if moves and search.moves else basis

    def _matched(self, uploads: Sequence[Arrays], prior: Prior, family: Family) -> Matched:
        atoms = [upload["atoms"] for upload in uploads]
        holders = [u.get("counts", torch.ones_like(u["atoms"][:, 0])).double() for u in uploads]
        # A site whose inputs lie apart from the others' shares no point, and that is no fault.
        with warnings.catch_warnings(action="ignore", category=UnmatchedWarning):
            matched = Matched.of(self._fuse_atoms(atoms, family), atoms, holders)
        return matched.thinned(prior, self.num_inducing or self.num_atoms or self.max_inducing)

    def _begin(self, fused: FusedGP, search: Search, noises: Sequence[Tensor]) -> Arrays:
        """Return the state that the rounds after the match need."""
        if self.mode == "posterior":
            return {}
        basis, move = fused._posterior.basis, self.points is None and search.moves
        scale = hyperparameter_scale(basis.prior, search.hyperparameters)
        if self.refinement_rounds or self.mode == "refine":
            return _refine.begin(
                fused, search.points, scale, search.limits, move, _refine.PLANS[self.mode]
            )
        agreed = all(torch.equal(own, noises[0]) for own in noises)
        fit_noise = bool(noises) and (self._steps > 0 or not agreed)
        return {
            **_exact.begin(basis, scale, self.points is None),
            "_fit_noise": torch.tensor(fit_noise),
        }

    def _take_factors(self, state: Arrays, replies: Sequence[Arrays]) -> Arrays:
        prior, is_last = self._prior_of(state), state["_refined"] + 1 == self.refinement_rounds
        damped = not ("noise" in state or "known_noise" in state)
        moves = self._ends_with_sums or not is_last
        state = _refine.take_factors(state, prior, replies, moves, damped)
        if not (is_last and self._ends_with_sums):
            return state
        basis = read_fused(_refine.request(state), prior)._posterior.basis
        sums = _exact.begin(basis, state["_hyperparameter_scale"], move_points=False)
        return {**self.result(state), **sums, "_fit_noise": torch.tensor("noise" in state)}
