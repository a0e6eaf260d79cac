"""One global topic, with the local topics that were fused into it."""

import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from torch_spahm.errors import InputError

# Lengths are in lines of text.
_BOX_WIDTH = 11.0
_GAP = 0.8
_HEADING = 3.6
_ARROWS = 3.0
_LINE_INCHES = 0.18


def plot_topic(
    words: Sequence[str], local_words: Mapping[str, Sequence[str]], *, title: str = ""
) -> Figure:
    """Draw a box for each client's topic, pointing to the global one. Its words are in bold.

    Args:
        words: The global topic's top words.
        local_words: The top words of each of its copies, by the client's name.
        title: Goes above the figure.
    """
    if not local_words:
        raise InputError("Expected at least one local topic to draw, got none.")
    span = len(local_words) * (_BOX_WIDTH + _GAP) - _GAP
    width = max(span, 3 * _BOX_WIDTH) + 2 * _GAP
    depth = _height(max(map(len, local_words.values())), 2)
    height = 2.5 + depth + _ARROWS + _height(len(words), 4) + _GAP
    figure = Figure(figsize=(width * _LINE_INCHES, height * _LINE_INCHES))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-width / 2, width / 2), ylim=(height, 0))
    axes.set_axis_off()
    axes.text(0, 1.2, title, ha="center", va="center", fontweight="bold", parse_math=False)

    top = 2.5 + depth + _ARROWS
    _box(axes, "Matched topic", words, words, (-_BOX_WIDTH, top), 4, "#f6d9b8")
    for position, (name, own) in enumerate(local_words.items()):
        left = position * (_BOX_WIDTH + _GAP) - span / 2
        _box(axes, name, own, words, (left, 2.5), 2, "#d6e4f0")
        middle = left + _BOX_WIDTH / 2
        tail = (middle, 2.5 + _height(len(own), 2))
        axes.annotate("", (middle / 4, top), tail, arrowprops={"arrowstyle": "-|>", "color": "0.4"})
    return figure


def _height(num_words: int, columns: int) -> float:
    return _HEADING + -(-num_words // columns) + 0.8


def _box(
    axes: Axes,
    heading: str,
    words: Sequence[str],
    bold: Sequence[str],
    corner: tuple[float, float],
    columns: int,
    colour: str,
) -> None:
    (left, top), width = corner, columns * _BOX_WIDTH / 2
    axes.add_patch(Rectangle(corner, width, _HEADING, facecolor=colour))
    axes.add_patch(Rectangle(corner, width, _height(len(words), columns), fill=False, color="0.4"))
    if len(heading) > 72:  # a name's end tells it from others
        heading = f"{heading[:56]}… {heading[-10:]}"
    style: dict = {"va": "center", "fontsize": 8, "parse_math": False}
    axes.text(
        left + width / 2, top + _HEADING / 2, textwrap.fill(heading, 29), ha="center", **style
    )
    for rank, word in enumerate(words):
        row, column = divmod(rank, columns)
        place = left + 0.3 + column * _BOX_WIDTH / 2, top + _HEADING + 0.9 + row
        axes.text(*place, word, fontweight="bold" if word in bold else "normal", **style)
