import itertools
import math

import numpy as np
import pytest

from torch_spahm.errors import InputError
from torch_spahm.experiments.topics._coherence import uci_coherence


def test_it_is_pointwise_mutual_information_over_windows_of_ten():
    # No word comes twice in one window, where gensim departs from the definition.
    rng = np.random.default_rng(0)
    texts = [
        [word if rng.random() < 0.6 else "-" for word in "abcdefghijklmnopqrstuvw" * repeats]
        for repeats in (9, 4)
    ] + [["a", "m"]]
    windows = [set(text[i : i + 10]) for text in texts for i in range(max(1, len(text) - 9))]

    def share(*words):
        return sum(window.issuperset(words) for window in windows) / len(windows)

    topics = [["a", "b", "h", "m"], ["c", "n"]]
    expected = [
        np.mean(
            [
                math.log((share(a, b) + 1e-12) / (share(a) * share(b)))
                for a, b in itertools.combinations(topic, 2)
            ]
        )
        for topic in topics
    ]
    assert uci_coherence(topics, texts) == pytest.approx(expected)


def test_repeated_words_are_counted_as_gensim_counts_them():
    texts = [
        "sun moon star sun sky x x moon x x x x war sun x army war war x x x x x x x x star army",
        "war army",
        "x x x sky x x x x x x x x sun",
    ]
    topics = [["sun", "moon", "star"], ["war", "army", "sky"]]
    from_gensim_4_4 = [0.21744172869989664, -8.768756690709056]
    assert uci_coherence(topics, [text.split() for text in texts]) == pytest.approx(from_gensim_4_4)


@pytest.mark.parametrize(("topic", "message"), [(["a", "z"], "'z' to occur"), (["a"], "two words")])
def test_topics_that_cannot_be_scored(topic, message):
    with pytest.raises(InputError, match=message):
        uci_coherence([topic], [["a", "b"], []])
