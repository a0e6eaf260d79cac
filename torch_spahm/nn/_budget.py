"""The limit on learned widths.

A layer's size is the product of two widths, so a fused network can outgrow the ensemble.
"""

from collections.abc import Sequence

from torch_spahm.nn import _steps as ops
from torch_spahm.nn._structure import Layers, Structure

_STEP = 0.98


def within_budget(
    structure: Structure,
    networks: Sequence[Layers],
    learned: Sequence[int],
    given: Sequence[int | None],
) -> list[int]:
    """Narrow the groups with no `given` width, as far as the budget of parameters needs.

    It is half of all the clients' parameters, or twice the largest client's if that is more.
    """
    own = [structure.widths(layers) for layers in networks]
    sizes = [_size(structure, networks[0], widths) for widths in own]
    budget, least = max(sum(sizes) / 2, 2 * max(sizes)), [*map(max, zip(*own, strict=True))]
    widths = list(learned)
    while (size := _size(structure, networks[0], widths)) > budget:
        options = []
        for group, width in enumerate(widths):
            if given[group] is None and width > least[group]:
                narrower = [*widths]
                narrower[group] = max(int(width * _STEP), least[group])
                lost = learned[group] * (1 / narrower[group] - 1 / width)
                options.append(((size - _size(structure, networks[0], narrower)) / lost, narrower))
        if not options:
            break
        widths = max(options)[1]
    return widths


def _size(structure: Structure, layers: Layers, widths: Sequence[int]) -> float:
    """Count the parameters that these layers would have at other widths."""
    growth = [new / old for new, old in zip(widths, structure.widths(layers), strict=True)] + [1]
    total = 0.0
    for at, step in structure.layers.items():
        rows = growth[structure.group.get(at, -1)]
        columns = growth[structure.group[step.inputs[0]]] if step.op in ops.MIXING else 1
        for value in layers[step.name].parameters():
            total += value.numel() * rows * (columns if value.ndim > 1 else 1)
    return total
