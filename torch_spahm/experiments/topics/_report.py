"""Describing and drawing the global topics, of either kind."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_spahm.errors import InputError
from torch_spahm.plots import Figure, plot_topic

TOP_WORDS, WORDS_DRAWN = 20, 12
_BOOKS_DRAWN = 5


class Topic(NamedTuple):
    """A global topic's top words, and the names of the books that share it."""

    words: list[str]
    books: list[str]


class RefinedTopic(NamedTuple):
    """A `Topic`, and the shares of its tokens that its chief books supply after refinement."""

    words: list[str]
    books: list[str]
    sources: dict[str, float]


def describe(words: list[list[str]], names: list[str], assignments: Iterable[Any]) -> list[Topic]:
    topics = [Topic(own, []) for own in words]
    for name, assignment in zip(names, assignments, strict=True):
        for number in assignment[assignment >= 0].tolist():
            topics[number].books.append(name)
    return topics


def require_topic(topic: str | None, vocabulary: Container[str]) -> None:
    if topic is not None and not topic.isdecimal() and topic.lower() not in vocabulary:
        raise InputError(f"--topic: expected a number or a word of the vocabulary, got {topic!r}.")


def topic_number(topic: str | None, count: int) -> int:
    if (number := int(topic or 0)) >= count:
        raise InputError(f"--topic: expected a number below {count}, got {number}.")
    return number


def label(name: str, title: str) -> str:
    return name if title == name else f"{title} ({name})"


def draw(
    number: int, words: Sequence[str], copies: Mapping[str, Sequence[str]], num_books: int
) -> Figure:
    """Draw a global topic under the first of its `copies`, which come closest first."""
    title = f"Global topic {number}, held by {len(copies)} of {num_books} books"
    if len(copies) > _BOOKS_DRAWN:
        title += f" (the {_BOOKS_DRAWN} closest are shown)"
    return plot_topic(words, dict([*copies.items()][:_BOOKS_DRAWN]), title=title)
