"""The server's half."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_spahm._checks import require_count, require_shapes
from torch_spahm._inputs import working_device
from torch_spahm.aggregation import MATCH, Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError
from torch_spahm.families import Family
from torch_spahm.nn import _head
from torch_spahm.nn._fusing import fuse_layers
from torch_spahm.nn._head import LOSSES, SUMS
from torch_spahm.nn._probes import fingerprints
from torch_spahm.nn._structure import Structure
from torch_spahm.nn._weights import find_input_shape, read_layers, write_layers
from torch_spahm.prior import BetaBernoulli

Width = int | Sequence[int | None] | Mapping[str, int] | None


class NetworkAggregator(Aggregator):
    """Fuses neural networks, for `SPAHMStrategy`. Its clients are `NetworkClient`s.

    Args:
        width: Of every hidden layer; or a list with one for each, or None there to learn it; or a
            mapping from layers' names. By default all are learned.
        training_rounds: Further matches, before each of which a client trains its own slice.
        refinement_rounds: After the last match, 1 refits the last layer from sums over the
            clients' rows, and 2 also calibrates a classifier.
        family: For the matcher. It sees each unit as a row of up to 64 numbers and a weight.
        prior: For the matcher.
        seed: For the matcher and the random inputs that units are compared on.
        device: Where the server computes. By default, where the replies are.
        num_atoms: Another name for one `width` of every hidden layer.
    """

    def __init__(
        self,
        width: Width = None,
        *,
        training_rounds: int = 0,
        refinement_rounds: int = 0,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        num_atoms: int | None = None,
    ) -> None:
        super().__init__(family=family, prior=prior, seed=seed, device=device, num_atoms=num_atoms)
        require_count(training_rounds, "training_rounds", least=0)
        require_count(refinement_rounds, "refinement_rounds", least=0)
        if refinement_rounds > 2:
            raise InputError(f"refinement_rounds: expected 0, 1 or 2, got {refinement_rounds}.")
        if None not in (width, num_atoms):
            raise InputError("Expected width or num_atoms, got both.")
        listed = width.values() if isinstance(width, Mapping) else width
        for each in listed if isinstance(width, Mapping | list | tuple) else [width]:  # type: ignore[union-attr]
            if each is not None:
                require_count(each, "width")
        self.width, self.training_rounds = width, training_rounds
        self.refinement_rounds = refinement_rounds

    @property
    def num_rounds(self) -> int:
        """How many rounds to run."""
        return 1 + self.training_rounds + self.refinement_rounds

    def next_stage(self, state: Arrays) -> str | None:
        done = int(state.get("_done", 0)) - self.training_rounds
        if done < 1 or not self.refinement_rounds:
            return MATCH
        stages = [SUMS, LOSSES][: self.refinement_rounds]
        return stages[done - 1] if done <= len(stages) else None

    def may_sample(self, stage: str) -> bool:
        return not self.refinement_rounds

    def request(self, stage: str, state: Arrays) -> Arrays:
        earlier = {"merged_head": state["_merged_head"]} if stage == LOSSES else {}
        return {**self.result(state), **earlier}

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        if stage != MATCH:
            return super().layout(stage, reply)
        structure = Structure.read(reply)
        digest = _digest(structure.write())[:8]
        ends = f"{tuple(reply['input_shape'].tolist())} to {len(reply['class_counts'])} outputs"
        return f"{', '.join(map(str, structure.steps[1:]))}, from {ends} (settings {digest})"

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        if stage == LOSSES:
            return require_shapes(reply, {"losses": (_head.NUM_BLENDS,)})
        if stage == SUMS:
            size, outputs = state["_merged_head"].shape
            cross = {"target_sums": (size, outputs)}
            cross = cross if "target_sums" in reply else {"class_sums": (size, max(outputs, 2))}
            return require_shapes(reply, {"gram": (size * (size + 1) // 2,), **cross})
        structure = Structure.read(reply)
        layers = read_layers(structure, reply)
        find_input_shape(structure, layers, reply["input_shape"].tolist())
        widths, last = structure.widths(layers), layers[structure.steps[structure.last].name]
        require_shapes(reply, {"held": (len(widths),)})
        if not all(0 < n <= w for n, w in zip(reply["held"].tolist(), widths, strict=True)):
            raise InputError(f"held: expected from 1 unit up to {widths}")
        shapes: dict[str, Any] = {"atoms": (int(reply["held"].sum()), reply["atoms"].shape[-1])}
        shapes["earlier"] = (sum(widths),)
        require_shapes(reply, {**shapes, "class_counts": (len(last.weight),), "counted": ()})
        if (reply["class_counts"] < 0).any():
            raise InputError("class_counts: expected numbers of rows, got a negative one")
        return None

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        done = {"_done": torch.tensor(int(state.get("_done", 0)) + 1)}
        if stage == MATCH:
            fused, assignments = self._match(replies)
            return Aggregate({**fused, **done}, assignments)
        structure, merged = Structure.read(state), state["_merged_head"]
        layers = read_layers(structure, state)
        last = layers[structure.steps[structure.last].name]
        sums = {k: torch.stack([own[k].to(merged) for own in replies]).sum(0) for k in replies[0]}
        if stage == SUMS:
            head = _head.refit(sums, merged, last.bias is not None)
            done["_done"] += "target_sums" in sums  # least squares leaves nothing to calibrate
        else:
            head = _head.blend(_head.head_of(last).to(merged), merged, int(sums["losses"].argmin()))
        last.weight.data = head[:-1].T.contiguous().to(last.weight)
        if last.bias is not None:
            last.bias.data = head[-1].to(last.bias)
        return Aggregate({**state, **write_layers(layers), **done})

    def _match(self, sent: Sequence[Arrays]) -> tuple[Arrays, list[Tensor]]:
        order = sorted(range(len(sent)), key=lambda client: _digest(sent[client]))
        replies = [sent[client] for client in order]  # so that not even rounding depends on order
        structure, device = Structure.read(replies[0]), self.device
        device = working_device([reply["atoms"] for reply in replies], device)
        like = torch.cat(
            [reply["atoms"][:1].to(device) for reply in replies]
        )  # of the widest dtype
        networks = [read_layers(structure, reply, like) for reply in replies]
        sizes = [structure.widths(layers) for layers in networks]
        ids = [r["earlier"].split(own) for r, own in zip(replies, sizes, strict=True)]
        is_warm = any((reply["earlier"] >= 0).any() for reply in replies)
        if len({bool(reply["counted"]) for reply in replies}) > 1:
            raise InputError("Expected class_counts or rows from every client, or from none.")
        layers, units = fuse_layers(
            structure,
            networks,
            shape := replies[0]["input_shape"].tolist(),
            torch.stack([reply["class_counts"].to(like) for reply in replies]),
            self,
            self._widths(structure),
            list(zip(*ids, strict=True)) if is_warm else None,
        )
        widths = [each.width for each in units]
        rows = []
        for j, reply in enumerate(replies):
            own = (each.labels[j][:n] for each, n in zip(units, reply["held"], strict=True))
            rows.append(torch.cat([shifted(part, sum(widths[:g])) for g, part in enumerate(own)]))
        last = layers[structure.steps[structure.last].name]
        state = structure.write() | write_layers(layers)
        state["atoms"] = fingerprints(structure, layers, shape, widths)
        state["counts"] = (torch.cat(rows) + 1).bincount(minlength=sum(widths) + 1)[1:]
        if self.refinement_rounds and last.weight.ndim == 2:
            if last.in_features > _head.MAX_FEATURES:
                raise InputError(
                    f"The last layer has {last.in_features} inputs, and sums can refit at most "
                    f"{_head.MAX_FEATURES}. Lower width, or leave out the data."
                )
            state["_merged_head"] = _head.head_of(last)
        return state, [rows[order.index(client)] for client in range(len(sent))]

    def _widths(self, structure: Structure) -> list[int | None]:
        names, width = [step.name for step in structure.heads], self.width
        if isinstance(width, Mapping) and width.keys() <= set(names):
            return [width.get(name) for name in names]
        if isinstance(width, Sequence) and len(width) == len(names):
            return list(width)
        if isinstance(width, Mapping | Sequence):
            raise InputError(f"width: expected one for each of the layers {names}, got {width}.")
        return [width or self.num_atoms] * len(names)


def shifted(labels: Tensor, offset: int) -> Tensor:
    """Renumber units between one layer's own order and that of all layers, but for -1."""
    return torch.where(labels < 0, labels, labels + offset)


def _digest(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for _, value in sorted(arrays.items()):
        digest.update(value.numpy(force=True).tobytes())
    return digest.hexdigest()
