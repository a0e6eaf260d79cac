"""`torch-spahm topics`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from torch_spahm.cli._options import Methods, Out, Repeats, Seed
from torch_spahm.cli._terminal import Column, print_files, print_scores, progress_bars, say
from torch_spahm.experiments._study import choose_methods, prepare_folder

_WORDS_SHOWN = 10
_COLUMNS = [
    Column("num_topics", "topics", ".0f"),
    Column("coherence", "coherence", ".2f"),
    Column("seconds", "seconds", ".1f"),
]


def topics(
    data: Annotated[Path, Option(metavar="FOLDER", help="Plain-text books, one a file.")],
    vectors: Annotated[
        Path, Option(metavar="FILE", help="Word vectors, in GloVe's or word2vec's text format.")
    ],
    topic: Annotated[
        str | None,
        Option(metavar="N|WORD", help="The topic to draw: its number, or a word near it."),
    ] = None,
    local_topics: Annotated[int, Option(min=1, metavar="N", help="Topics in each book.")] = 25,
    unit_length: Annotated[
        bool, Option(help="Whether to scale each vector to length 1. The paper does not.")
    ] = True,
    methods: Methods = None,
    seed: Seed = 0,
    repeats: Repeats = 1,
    out: Out = Path("results/topics"),
) -> None:
    """Each book finds its own Gaussian topics, and SPAHM fuses them: the paper's Figure 3.

    Methods: spahm, kmeans-matching, kmeans-pooled.
    """
    from torch_spahm.experiments.topics import METHODS, read_corpus, run_topics

    chosen = choose_methods(methods, METHODS, METHODS)
    prepare_folder(out)
    with progress_bars() as progress:
        progress.add_task("Reading the books and the vectors", total=None)
        corpus = read_corpus(data, vectors, unit_length=unit_length)
    say(corpus)
    with progress_bars() as progress:
        summary, found = run_topics(
            corpus,
            chosen,
            local_topics=local_topics,
            topic=topic,
            seed=seed,
            repeats=repeats,
            out=out,
            progress=progress,
        )
    say()
    for name, title in zip(corpus.names, corpus.titles, strict=True):
        if title != name:
            say(f"Book {name}: {title}")
    for number, (words, books) in enumerate(found):
        say(f"Topic {number}: {' '.join(words[:_WORDS_SHOWN])}")
        say(f"    in {len(books)} {'book' if len(books) == 1 else 'books'}: {', '.join(books)}")
    print_scores("UCI coherence of each topic's top 20 words; higher is better", summary, _COLUMNS)
    print_files(summary)
