"""The fused network."""

from functools import cached_property

from torch import nn

from torch_spahm._columns import read_names
from torch_spahm._rounds.result import require_result
from torch_spahm.aggregation import Arrays, Fused
from torch_spahm.nn._modules import build_module
from torch_spahm.nn._structure import Structure
from torch_spahm.nn._weights import read_layers, restore_form


class FusedNetwork(Fused):
    """A working module, and where its units came from.

    `from_arrays` and `load` take ``like=``, a module of the clients' class and of any widths.

    Attributes:
        widths: Each hidden layer's, by name. Layers that a residual connection ties go by the
            first one's name.
        counts: (L,) how many clients hold each fused unit, one layer after another.
        assignments: One (n_j,) tensor a client, for all its layers in turn: rows of `counts`, or
            -1 for a dead unit.
        feature_names: The order in which `model` takes its columns, if any client named them.
    """

    _KIND = "fused-network"

    def __init__(self, arrays: Arrays, like: nn.Module | None = None) -> None:
        require_result(arrays, {"structure", "counts"}, "a NetworkAggregator")
        super().__init__({name: value for name, value in arrays.items() if name != "assignment"})
        self._structure, self._like = Structure.read(arrays), like
        self.feature_names = read_names(arrays)
        layers = read_layers(self._structure, arrays)
        names = (step.name for step in self._structure.heads)
        self.widths = dict(zip(names, self._structure.widths(layers), strict=True))

    @cached_property
    def model(self) -> nn.Module:
        """The network, in evaluation mode: a widened copy of `like`, or else a plain module.

        It has the dtype and the frozen parameters of `like`, or else those that all clients had.
        A width written into a `view` also gives a plain module; ``x.flatten(1)`` keeps the class.
        """
        layers = read_layers(self._structure, self.arrays)
        if self._like is None:
            restore_form(layers, self.arrays)
        return build_module(self._structure, layers, self._like)
