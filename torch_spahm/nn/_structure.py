"""What the clients' networks have in common: their steps, and whose units are tied together."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from pydantic import ValidationError
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from torch_spahm._arrays import Arrays, pack_words, unpack_words
from torch_spahm.errors import InputError
from torch_spahm.nn import _steps as ops
from torch_spahm.nn._steps import Step

Layers = Mapping[str, Any]
"""One network's layers, as modules, by name."""

INPUT = -1
"""The group of the inputs' columns or channels, which need no matching."""

_SHARE = "Only what comes before the first fused layer, or after the last, can be shared."


class Structure:
    """A network's steps, with no widths.

    A *group* is a set of hidden units that takes one matching: a layer's, or those of all the
    layers that a residual connection adds up. A *stream* is a set of steps over which each unit
    keeps one scale.

    Attributes:
        source: The step whose value the first fused layer reads. All before it is shared.
        last: The layer that makes the outputs.
        core: The steps after `source` that lead to `last`, and `last`.
        group: The group of `source` and of each hidden step, counted from 0, or `INPUT`.
        stream: Their streams, each named by its first step.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = list(steps)
        self.users = [
            [user for user, step in enumerate(steps) if at in step.inputs]
            for at in range(len(steps))
        ]
        self._find_core()
        self._tie()

    @classmethod
    def read(cls, arrays: Arrays) -> Self:
        try:
            steps = [*map(Step.model_validate_json, unpack_words(arrays, "structure"))]
        except ValidationError as error:
            raise InputError(f"structure: {error.errors()[0]['msg'][:80]}") from error
        if not all(0 <= i < at for at, step in enumerate(steps) for i in step.inputs):
            raise InputError("structure: expected each step to read earlier ones")
        return cls(steps)

    def write(self) -> dict[str, Tensor]:
        return {"structure": pack_words(step.model_dump_json() for step in self.steps)}

    @cached_property
    def layers(self) -> dict[int, Step]:
        return {at: self.steps[at] for at in self.core if self.steps[at].op in ops.LAYERS}

    @cached_property
    def heads(self) -> list[Step]:
        """The first layer of each group."""
        firsts = (self.members(group)[0] for group in range(max(self.group.values()) + 1))
        return [self.steps[at] for at in firsts]

    def members(self, group: int) -> list[int]:
        return [at for at, own in self.group.items() if own == group]

    def readers(self, group: int) -> list[int]:
        """Return the linear and convolutional layers whose inputs are this group's units."""
        mixing = (at for at, step in self.layers.items() if step.op in ops.MIXING)
        return [at for at in mixing if self.group[self.steps[at].inputs[0]] == group]

    def widths(self, layers: Layers) -> list[int]:
        return [len(layers[step.name].weight) for step in self.heads]

    def is_rigid(self, stream: int) -> bool:
        """Say whether the units cannot be rescaled, since a curve or the data set their scale."""
        on_it = (self.steps[at].op for at, own in self.stream.items() if own == stream)
        return stream == self.source or not ops.CURVES.isdisjoint(on_it)

    def run(
        self, layers: Layers, x: Tensor, *, whole: bool = False, training: bool = False
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each step and its value, from the `source`'s value on, or from the input's.

        A layer is looked up only when its turn comes, so the caller may make it as this goes.
        """
        first, *rest = range(len(self.steps)) if whole else [self.source, *self.core]
        values = {first: x}
        yield first, x
        for at in rest:
            step = self.steps[at]
            inputs = [values[i] for i in step.inputs]
            values = {i: value for i, value in values.items() if self.users[i][-1] > at}
            if step.op in ops.LAYERS:
                values[at] = layers[step.name](*inputs)
            else:
                values[at] = ops.call(step, inputs, training)
            yield at, values[at]

    def outputs(self, layers: Layers, x: Tensor, **options: bool) -> Tensor:
        for _, value in self.run(layers, x, **options):
            x = value
        return x

    def _find_core(self) -> None:
        steps = self.steps
        layers = [at for at, step in enumerate(steps) if step.op in ops.LAYERS]
        mixing = [at for at in layers if steps[at].op in ops.MIXING]
        after = set(layers)
        for at, step in enumerate(steps):
            after |= {at} if after.intersection(step.inputs) else set()
        before = set(mixing[-1:])
        for at in reversed(range(len(steps))):
            before |= set(steps[at].inputs) if at in before else set()
        self.core = sorted(after & before)
        for step in (steps[at] for at in self.core):
            is_residual = step.op == "add" and len(step.inputs) == 2
            if not is_residual and (
                step.op not in ops.MIXING | ops.BY_UNIT or len(step.inputs) != 1
            ):
                raise InputError(f"cannot fuse {step} between two layers. {_SHARE}")
        if len(mixing) < 2:
            raise InputError(
                "expected a network with a hidden layer, got fewer than two linear or "
                "convolutional layers that are not shared. With no hidden units, average them."
            )
        self.last = mixing[-1]
        if stray := [at for at in layers if at not in before]:
            raise InputError(
                f"cannot fuse {steps[stray[0]]}, which does not lead to the last layer, "
                f"{steps[self.last]}. Expected one head, with nothing learned after it."
            )
        for at in self.core[:-1]:
            if not before.issuperset(self.users[at]):
                raise InputError(
                    f"the hidden units of {steps[at]} reach the output by a way round the last "
                    "layer, so their number cannot change. Return the last layer's output alone."
                )
        sources = {i for at in self.core for i in steps[at].inputs} - after
        if len(sources) != 1:
            raise InputError("expected the fused layers to read one tensor, got several.")
        (self.source,) = sources

    def _tie(self) -> None:
        hidden = [self.source, *self.core[:-1]]
        groups, streams = DisjointSet(hidden), DisjointSet(hidden)
        for at in hidden[1:]:
            step = self.steps[at]
            for i in step.inputs if step.op not in ops.MIXING else ():
                groups.merge(at, i)
                if step.op not in ops.NORMS:
                    streams.merge(at, i)
        for at in groups.subset(self.source):
            if at != self.source and self.steps[at].op in ops.MIXING:
                raise InputError(
                    f"cannot fuse {self.steps[at]}, whose units are added to the inputs. Put a "
                    "layer before the first residual connection, or share that block."
                )
        firsts = sorted(map(min, groups.subsets()))
        self.group = {at: firsts.index(min(groups.subset(at))) - 1 for at in hidden}
        self.stream = {at: min(streams.subset(at)) for at in hidden}
