"""A site's network and its rows, and training its slice of a fused one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from torch_spahm._arrays import as_tensors
from torch_spahm._checks import as_array, convert_array
from torch_spahm._columns import column_names
from torch_spahm.aggregation import Arrays, Policy, Site
from torch_spahm.errors import InputError
from torch_spahm.nn import _head
from torch_spahm.nn._aggregator import NetworkAggregator
from torch_spahm.nn._fused import FusedNetwork
from torch_spahm.nn._modules import build_module, require_same
from torch_spahm.nn._place import lie_far
from torch_spahm.nn._probes import draw, fingerprints
from torch_spahm.nn._slices import add_changes, slice_layers
from torch_spahm.nn._stages import shifted
from torch_spahm.nn._structure import Layers, Structure
from torch_spahm.nn._trace import trace
from torch_spahm.nn._user_module import require_faithful, twin_of, unwrap
from torch_spahm.nn._weights import find_input_shape, read_layers, write_form, write_layers


class NetworkClient(Site):
    """Answers a `NetworkAggregator` for one module, which it never changes.

    It remembers nothing between messages, so a new one can be made for each.

    Args:
        model: Maps one tensor to one tensor.
        x: The inputs of its rows, (N, ...). Sums need them. They also make its slices better,
            and tell the server whether its columns are far from standardised.
            A data frame's column names are sent, and must be the same at every client.
        y: Their classes, (N,) integers, or their targets, (N, C) floats.
        class_counts: (C,) its rows of each class, or one number of rows. By default, those of `y`.
        train: Trains a module in place. Before each match it is called on a copy of `model`, or
            on this client's slice once there is a fused network. Shared parameters are frozen.
        shared: Names of submodules, before the first fused layer or after the last, that are the
            same on every client. One that is frozen need not be named.
        input_shape: Of one input to the first fused layer. By default it is that of `x`, or else
            a square with which the layers fit together.
        policy: The site's rules. A class of too few rows is not counted, and its rows not summed.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Any = None,
        y: Any = None,
        class_counts: Any = None,
        *,
        train: Callable[[nn.Module], Any] | None = None,
        shared: Collection[str] = (),
        input_shape: Sequence[int] | None = None,
        policy: Policy | None = None,
    ) -> None:
        super().__init__(NetworkAggregator(refinement_rounds=2)._program, self, policy=policy)
        model, shared = unwrap(model, [shared] if isinstance(shared, str) else shared)
        self._model, self._train, self._names = model, train, column_names(x)
        traced = trace(model, shared)
        self._structure = structure = traced.structure
        self._layers = read_layers(structure, write_layers(traced.layers))
        self._last = structure.steps[structure.last].name
        self._first = next(iter(structure.layers.values())).name
        self._like, self._form = traced.layers[self._last].weight, write_form(traced.layers)
        self._x, self._y = (v if v is None else _read(v, name) for v, name in ((x, "x"), (y, "y")))
        if self._y is not None and self._x is not None and len(self._x) != len(self._y):
            raise InputError(f"x: expected a row for each of the {len(self._y)} in y.")
        if self._x is not None and len(self._x):
            some = self._x[:: -(-len(self._x) // _head.BATCH)]
            inputs = next(self._inputs(twin_of(model), self._first, some))
            input_shape = inputs.shape[1:] if input_shape is None else input_shape
            self._form["far"] = torch.tensor(lie_far(inputs))
        self._shape = find_input_shape(structure, self._layers, input_shape)
        self._counts = self._count(class_counts)
        self._size = None if self._x is None else len(self._x)
        require_faithful(model, structure, self._shape, self._x if self._size else None)

    def predictor(self, result: Arrays) -> nn.Module:
        """Build the fused network from the server's result, in this client's own class."""
        return FusedNetwork.from_arrays(result, like=self._model).model

    def units(self, result: Arrays) -> dict[str, Tensor]:
        """Say which unit of each fused layer each of this client's became, or -1 if it was dead.

        Returns:
            One (n,) tensor for each hidden layer, by name.
        """
        if "assignment" not in result:
            raise InputError("Expected a result that this client's latest upload is in.")
        widths = FusedNetwork.from_arrays(result).widths
        parts = torch.as_tensor(result["assignment"]).split(self._structure.widths(self._layers))
        starts = accumulate(widths.values(), initial=0)
        return {
            n: shifted(own, -start) for n, own, start in zip(widths, parts, starts, strict=False)
        }

    def slice(self, result: Arrays) -> nn.Module:
        """Return the fused network narrowed to this client's units, at its own widths."""
        if not self._fits_in(result := as_tensors(result)):
            raise InputError("This client is wider than the fused network, so it has no slice.")
        return build_module(self._structure, self._slice(result)[0], self._model)

    def _fits_in(self, result: Arrays) -> bool:
        """A client that joins late may be wider than the fused network."""
        require_same(self._structure, Structure.read(result))
        widths = FusedNetwork.from_arrays(result).widths.values()
        return all(map(int.__le__, self._structure.widths(self._layers), widths))

    def _slice(self, result: Arrays) -> tuple[Layers, list[Tensor]]:
        structure = self._structure
        fused = read_layers(structure, result, self._layers[self._last].weight)
        sizes = structure.widths(self._layers)
        if "assignment" in result:
            held = list(self.units(result).values())
        else:
            held = [torch.full((size,), -1) for size in sizes]
        probes = draw(structure, [fused], self._shape, torch.Generator().manual_seed(0))
        if self._x is not None and len(self._x):
            # Its own rows are what the slice will train on. The rest keep the other clients' part.
            some = self._x[:: -(-len(self._x) // len(probes))]
            own = torch.cat([*self._inputs(twin_of(self._model), self._first, some)])
            probes = torch.cat([own.to(probes), probes[: max(len(probes) - len(own), len(own))]])
        return slice_layers(structure, fused, probes, held)

    def _trained(self, layers: Layers) -> Layers:
        assert self._train is not None
        start = read_layers(self._structure, write_layers(layers))
        model = build_module(self._structure, start, self._model)
        # Only the fused layers' changes are sent, so the rest must stay as they are.
        model.requires_grad_(False)
        is_training = any(value.requires_grad for value in self._model.parameters())
        for name in layers:
            for key, value in self._model.get_submodule(name).named_parameters():
                model.get_parameter(f"{name}.{key}").requires_grad_(
                    value.requires_grad or not is_training
                )
        with torch.enable_grad():
            self._train(model.train())
        trained = {name: model.get_submodule(name) for name in layers}
        return read_layers(self._structure, write_layers(trained))

    def _upload(self, shared: Arrays) -> Arrays:
        """After training a slice it sends the whole network, with its own units first."""
        structure, layers = self._structure, self._layers
        held = structure.widths(layers)
        earlier = torch.full((sum(held),), -1)
        if self._train is not None and "structure" in shared and self._fits_in(shared):
            fused = read_layers(structure, shared, layers[self._last].weight)
            sliced, orders = self._slice(shared)
            layers = add_changes(structure, fused, orders, sliced, self._trained(sliced))
            ids = shared["atom_ids"].split(structure.widths(fused))
            earlier = torch.cat([own[o.to(own.device)] for own, o in zip(ids, orders, strict=True)])
        elif self._train is not None:
            layers = self._trained(layers)
        return {
            **structure.write(),
            **write_layers(layers),
            **self._form,
            "atoms": fingerprints(structure, layers, self._shape, held),
            "held": torch.tensor(held),
            "earlier": earlier,
            "input_shape": torch.tensor(self._shape),
            "class_counts": torch.ones(len(self._like)) if self._counts is None else self._counts,
            "counted": torch.tensor(self._counts is not None),
        }

    def _count(self, given: Any) -> Tensor | None:
        outputs, y = len(self._like), self._y
        if given is None and y is None:
            return None
        if given is None and y is not None:
            given = len(y)
            if not y.is_floating_point():
                given = _head.read_labels(y, outputs).cpu().bincount(minlength=max(outputs, 2))
        counts = _read(given, "class_counts").double().cpu()
        counts = counts.sum() if outputs == 1 and counts.shape == (2,) else counts
        if counts.shape not in [(), (outputs,)] or (counts < 0).any():
            raise InputError(
                f"class_counts: expected {outputs} numbers of rows, one for each output, or one "
                f"for all; got {counts.tolist()}. With bincount, pass minlength={outputs}."
            )
        return counts.expand(outputs).clone()

    def _inputs(self, model: nn.Module, name: str, x: Tensor | None = None) -> Iterator[Tensor]:
        """Yield what a layer reads, a batch of rows at a time. `model` is not the user's own."""
        seen: list[Tensor] = []
        model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        rows = self._x if x is None else x
        assert rows is not None
        for batch in rows.split(_head.BATCH) if len(rows) else ():
            like = self._like if batch.is_floating_point() else self._like.device
            try:
                with torch.no_grad():
                    model.eval()(batch.to(like))
            except (RuntimeError, ValueError, IndexError) as error:
                raise InputError(f"x: the network cannot read these rows: {error}") from error
            yield seen.pop()


def _read(values: Any, name: str) -> Tensor:
    values = as_array(values).copy() if hasattr(values, "to_numpy") else values
    tensor = convert_array(values, name, torch.as_tensor, "an array of numbers ({}).").detach()
    if not tensor.isfinite().all():
        place = (~tensor.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{name}: expected finite numbers, got NaN or infinity at {place}.")
    if not tensor.ndim and name != "class_counts":
        raise InputError(f"{name}: expected rows, got one number.")
    return tensor
