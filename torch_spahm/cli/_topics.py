"""`torch-spahm topics`"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from torch_spahm.cli._options import Methods, Out, Repeats, Seed
from torch_spahm.cli._terminal import Column, print_files, print_scores, progress_bars, say
from torch_spahm.errors import InputError
from torch_spahm.experiments._study import Summary, choose_methods, prepare_folder

if TYPE_CHECKING:
    from torch_spahm.experiments.topics import RefinedTopic, Topic

_WORDS_SHOWN = 10
_COLUMNS = [
    Column("num_topics", "topics", ".0f"),
    Column("coherence", "coherence", ".2f"),
    Column("seconds", "seconds", ".1f"),
]


def topics(
    data: Annotated[Path, Option(metavar="FOLDER", help="Plain-text books, one a file.")],
    vectors: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Word vectors, in GloVe's or word2vec's text format, for Gaussian topics.",
        ),
    ] = None,
    topic: Annotated[
        str | None,
        Option(metavar="N|WORD", help="The topic to draw: its number, or a word near it."),
    ] = None,
    local_topics: Annotated[
        int | None,
        Option(min=1, metavar="N", help="With --vectors: topics in each book, 25 by default."),
    ] = None,
    unit_length: Annotated[
        bool | None,
        Option(
            "--unit-length/--no-unit-length",
            help="Whether to scale each vector to length 1, as by default. The paper does not.",
        ),
    ] = None,
    methods: Methods = None,
    seed: Seed = 0,
    repeats: Repeats = 1,
    out: Out = Path("results/topics"),
) -> None:
    """Each book finds its own topics, and SPAHM fuses them.

    Each book fits an HDP, and the fused topics are refined. Methods: spahm, unrefined, and on
    request pooled.

    With --vectors the topics are Gaussian, as in the paper's Figure 3. Methods: spahm,
    kmeans-matching, kmeans-pooled.
    """
    from torch_spahm.experiments import topics as study

    read: Callable[[], study.Corpus | study.Passages]
    if vectors is not None:
        chosen = choose_methods(methods, study.METHODS, study.METHODS)
        read = partial(study.read_corpus, data, vectors, unit_length=unit_length is not False)
    elif local_topics is None and unit_length is None:
        chosen = choose_methods(methods, study.HDP_METHODS, ("spahm", "unrefined"))
        read = partial(study.read_passages, data)
    else:
        flag = "--local-topics" if local_topics else f"--{'' if unit_length else 'no-'}unit-length"
        raise InputError(f"{flag} is for Gaussian topics. Give --vectors, or leave it out.")
    prepare_folder(out)
    with progress_bars() as progress:
        progress.add_task("Reading the books" + " and the vectors" * bool(vectors), total=None)
        corpus = read()
    say(corpus)
    run: Callable[..., tuple[Summary, Sequence[study.Topic | study.RefinedTopic]]]
    if isinstance(corpus, study.Corpus):
        run = partial(study.run_topics, corpus, local_topics=local_topics or 25)
    else:
        run = partial(study.run_hdp_topics, corpus)
    with progress_bars() as progress:
        summary, found = run(
            chosen, topic=topic, seed=seed, repeats=repeats, out=out, progress=progress
        )
    say()
    for name, title in zip(corpus.names, corpus.titles, strict=True):
        if title != name:
            say(f"Book {name}: {title}")
    _print_topics(found)
    title, columns = "UCI coherence of each topic's top 20 words", list(_COLUMNS)
    if "log_likelihood" in summary.methods[chosen[0]]:
        title += ", and held-out log likelihood a word"
        columns.insert(2, Column("log_likelihood", "likelihood"))
    print_scores(f"{title}; higher is better", summary, columns)
    print_files(summary)


def _print_topics(found: Sequence["Topic | RefinedTopic"]) -> None:
    for number, topic in enumerate(found):
        books = topic.books
        say(f"Topic {number}: {' '.join(topic.words[:_WORDS_SHOWN])}")
        say(f"    in {len(books)} {'book' if len(books) == 1 else 'books'}: {', '.join(books)}")
        if sources := getattr(topic, "sources", None):
            listed = ", ".join(f"{name} {share:.0%}" for name, share in sources.items())
            say(f"    its words, once refined, come from: {listed}")
