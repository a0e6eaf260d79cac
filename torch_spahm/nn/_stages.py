"""The stages of fusing networks: matching their units, and refitting the last layer from sums."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm._column_moments import Moments, from_total, to_summand
from torch_spahm._columns import read_names, write_names
from torch_spahm._inputs import working_device
from torch_spahm._moments import pool_moments
from torch_spahm._rounds.aggregator import public
from torch_spahm.aggregation import Aggregate, Arrays, Match, Shared, Sum
from torch_spahm.errors import InputError
from torch_spahm.nn import _head
from torch_spahm.nn._fusing import fuse_layers
from torch_spahm.nn._probes import fingerprints
from torch_spahm.nn._structure import Structure
from torch_spahm.nn._user_module import twin_of
from torch_spahm.nn._weights import common_form, find_input_shape, read_layers, write_layers

if TYPE_CHECKING:
    from torch_spahm.nn._aggregator import NetworkAggregator
    from torch_spahm.nn._client import NetworkClient

_MOMENTS, _CLASSES = "_input_moments", "_class_totals"


def match_units(server: "NetworkAggregator") -> Match:
    asked = {"refits": torch.tensor(True)} if server.refinement_rounds else {}
    return Match(
        request=lambda state: public(state) | asked,
        upload=_upload,
        check=partial(_check, server),
        layout=_layout,
        combine=partial(_combine, server),
    )


def _upload(site: "NetworkClient", shared: Shared) -> Arrays:
    if "refits" in shared:  # the fused layer is at least as wide, so this site need not train
        _head.require_refittable(site._like.shape[1])
    least = _require_rows_enough(site, shared)
    upload = {**site._upload(shared), **write_names(site._names)}
    counts = upload["class_counts"]
    if (
        site._counts is not None
        and least > 1
        and (is_rare := (counts > 0) & (counts < least)).any()
    ):
        shared.changes.append(f"Counted no rows of {int(is_rare.sum())} rare class(es).")
        upload["class_counts"] = counts * ~is_rare
    return upload


def _require_rows_enough(site: "NetworkClient", shared: Shared) -> int:
    if 0 < (site._size or 0) < shared.policy.min_rows:
        raise shared.policy._refusal("min_rows", f"This network has {site._size} row(s) behind it.")
    return shared.policy.min_rows


def _layout(reply: Arrays) -> str:
    structure = Structure.read(reply)
    digest = _digest(structure.write())[:8]
    ends = f"{tuple(reply['input_shape'].tolist())} to {len(reply['class_counts'])} outputs"
    return f"{', '.join(map(str, structure.steps[1:]))}, from {ends} (settings {digest})"


def _check(server: "NetworkAggregator", state: Arrays, reply: Arrays) -> None:
    structure = Structure.read(reply)
    common_form([reply])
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
    if server.refinement_rounds and (given := _widths(server, structure)[-1]):
        _head.require_refittable(last.weight.shape[1] * given // widths[-1])


def _combine(server: "NetworkAggregator", before: Arrays, sent: Sequence[Arrays]) -> Aggregate:
    order = sorted(range(len(sent)), key=lambda client: _digest(sent[client]))
    replies = [sent[client] for client in order]  # so that not even rounding depends on order
    structure, device = Structure.read(replies[0]), server.device
    device = working_device([reply["atoms"] for reply in replies], device)
    like = torch.cat([reply["atoms"][:1].to(device) for reply in replies])  # of the widest dtype
    networks = [read_layers(structure, reply, like) for reply in replies]
    sizes = [structure.widths(layers) for layers in networks]
    ids = [r["earlier"].split(own) for r, own in zip(replies, sizes, strict=True)]
    is_warm = any((reply["earlier"] >= 0).any() for reply in replies)
    counts = torch.stack([reply["class_counts"].to(like) for reply in replies])
    if (is_counted := torch.stack([reply["counted"].to(device) for reply in replies]).bool()).any():
        counts[~is_counted] = counts[is_counted].mean(0)  # as an average client
    said = [bool(reply["far"].any()) for reply in replies if "far" in reply]
    layers, units = fuse_layers(
        structure,
        networks,
        shape := replies[0]["input_shape"].tolist(),
        counts,
        server,
        _widths(server, structure),
        list(zip(*ids, strict=True)) if is_warm else None,
        before.get(_MOMENTS),
        any(said) if said else None,
    )
    widths = [each.width for each in units]
    rows = []
    for j, reply in enumerate(replies):
        own = (each.labels[j][:n] for each, n in zip(units, reply["held"], strict=True))
        rows.append(torch.cat([shifted(part, sum(widths[:g])) for g, part in enumerate(own)]))
    last = layers[structure.steps[structure.last].name]
    state = structure.write() | write_layers(layers) | common_form(replies)
    state["atoms"] = fingerprints(structure, layers, shape, widths)
    state["counts"] = (torch.cat(rows) + 1).bincount(minlength=sum(widths) + 1)[1:]
    if server.refinement_rounds and last.weight.ndim == 2:
        _head.require_refittable(last.in_features)
        state["_merged_head"] = _head.head_of(last)
    state |= write_names(read_names(*replies))
    state |= {name: before[name] for name in (_MOMENTS, _CLASSES) if name in before}
    return Aggregate(state, [rows[order.index(client)] for client in range(len(sent))])


def _widths(server: "NetworkAggregator", structure: Structure) -> list[int | None]:
    names, width = [step.name for step in structure.heads], server.width
    if isinstance(width, Mapping) and width.keys() <= set(names):
        return [width.get(name) for name in names]
    if isinstance(width, Sequence) and len(width) == len(names):
        return list(width)
    if isinstance(width, Mapping | Sequence):
        raise InputError(f"width: expected one for each of the layers {names}, got {width}.")
    return [width or server.num_atoms] * len(names)


def _rows(site: "NetworkClient", shared: Shared) -> tuple[Tensor, Tensor]:
    """Return the rows that go into every sum, and their targets."""
    if site._x is None or site._y is None:
        raise InputError("refinement_rounds needs rows. Pass x and y to NetworkClient.")
    _require_rows_enough(site, shared)
    y = _targets(site)
    if y.is_floating_point() or not len(y):
        return site._x, y
    # The total of a class that is rare over all the sites would show these rows.
    sizes = _class_sizes(site).maximum(shared.get("class_totals", y.new_zeros(())).to(y))
    if rare := int((is_rare := sizes[y] < shared.policy.min_rows).sum()):
        shared.changes.append(f"Left out {rare} row(s) of rare classes.")
    return site._x[~is_rare.to(site._x.device)], y[~is_rare]


def _targets(site: "NetworkClient") -> Tensor:
    assert site._y is not None
    return _head.read_targets(site._y, site._structure, len(site._like)).to(site._like.device)


def _class_sizes(site: "NetworkClient") -> Tensor:
    y = _targets(site)
    return (y.flatten()[:0].long() if y.is_floating_point() else y).bincount(
        minlength=max(len(site._like), 2)
    )


def _with_classes(state: Arrays) -> Arrays:
    return public(state) | ({"class_totals": state[_CLASSES]} if _CLASSES in state else {})


def _sum_inputs(site: "NetworkClient", shared: Shared) -> Arrays:
    """Sum the moments of each column or channel that the first fused layer reads."""
    _head.require_refittable(site._like.shape[1])
    columns, parts = [Moments()] * site._shape[0], []
    for batch in site._inputs(twin_of(site._model), site._first, _rows(site, shared)[0]):
        values = batch.transpose(0, 1).flatten(1).double().cpu()
        parts.append((values.shape[1], *torch.var_mean(values, 1, correction=0)))
    if parts:
        counts, variances, means = zip(*parts, strict=True)
        sizes = torch.tensor(counts, device="cpu")
        pooled = pool_moments(
            sizes.double(), torch.stack(means), [torch.stack(variances)], 0 * sizes
        )
        pairs = torch.cat(pooled[1:]).T.tolist()
        columns = [Moments(sum(counts), *pair) for pair in pairs]
    return {"moments": to_summand(columns), "classes": _class_sizes(site)}


def _place_inputs(state: Arrays, total: Arrays) -> Arrays:
    columns, classes = from_total(total["moments"]), {_CLASSES: total["classes"].round().long()}
    if not any(own.varies for own in columns):
        return classes
    pairs = [(own.mean, own.variance**0.5) for own in columns]
    return classes | {_MOMENTS: torch.tensor(pairs, dtype=torch.float64).T.contiguous()}


def _batches(site: "NetworkClient", shared: Shared) -> tuple[_head.Batches, Tensor]:
    """Return the fused last layer's inputs and their targets, and that layer's head."""
    (x, y), model = _rows(site, shared), site.predictor(shared)
    batches = zip(site._inputs(model, site._last, x), y.split(_head.BATCH), strict=False)
    return batches, _head.head_of(model.get_submodule(site._last))


def _sum_moments(site: "NetworkClient", shared: Shared) -> Arrays:
    is_classifier = site._y is None or not site._y.is_floating_point()
    return _head.sum_moments(*_batches(site, shared), is_classifier)


def _check_moments(shared: Arrays, sums: Arrays) -> None:
    size, outputs = _head.head_of(_last_layer(shared)[1]).shape
    cross = {"target_sums": (size, outputs)}
    cross = cross if "target_sums" in sums else {"class_sums": (size, max(outputs, 2))}
    require_shapes(sums, {"gram": (size * (size + 1) // 2,), **cross})


def _refit(state: Arrays, total: Arrays) -> Arrays:
    merged, has_bias = state["_merged_head"], _last_layer(state)[1].bias is not None
    head = _head.refit({name: own.to(merged) for name, own in total.items()}, merged, has_bias)
    return _with_head(state, head) | {"_is_regression": torch.tensor("target_sums" in total)}


def _calibrate(state: Arrays, total: Arrays) -> Arrays:
    merged, refitted = state["_merged_head"], _head.head_of(_last_layer(state)[1])
    best = int(total["losses"].argmin())
    return _with_head(state, _head.blend(refitted.to(merged), merged, best))


PLACE = Sum("inputs", statistics=_sum_inputs, finish=_place_inputs)
REFIT = Sum(
    "sums",
    request=_with_classes,
    statistics=_sum_moments,
    features=lambda shared: _last_layer(shared)[1].weight.shape[1],
    check=_check_moments,
    finish=_refit,
)
CALIBRATE = Sum(
    "losses",
    request=lambda state: {**_with_classes(state), "merged_head": state["_merged_head"]},
    statistics=lambda site, shared: _head.sum_losses(
        *_batches(site, shared), shared["merged_head"]
    ),
    check=lambda shared, sums: require_shapes(sums, {"losses": (_head.NUM_BLENDS,)}),
    finish=_calibrate,
)


def is_regression(state: Arrays) -> bool:
    """Least squares leaves nothing to calibrate."""
    return bool(state.get("_is_regression", False))


def _last_layer(arrays: Arrays) -> tuple[str, Any]:
    structure = Structure.read(arrays)
    name = structure.steps[structure.last].name
    return name, read_layers(structure, arrays)[name]


def _with_head(state: Arrays, head: Tensor) -> dict[str, Tensor]:
    name, last = _last_layer(state)
    last.weight.data = head[:-1].T.contiguous().to(last.weight)
    if last.bias is not None:
        last.bias.data = head[-1].to(last.bias)
    return {**write_layers({name: last})}


def shifted(labels: Tensor, offset: int) -> Tensor:
    """Renumber units between one layer's own order and that of all layers, but for -1."""
    return torch.where(labels < 0, labels, labels + offset)


def _digest(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for _, value in sorted(arrays.items()):
        digest.update(value.numpy(force=True).tobytes())
    return digest.hexdigest()
