import pytest

from torch_spahm.errors import InputError
from torch_spahm.plots import plot_topic


def test_shared_words_are_bold_and_all_text_fits():
    local = {"A long title $\\x$ " * 9: ["war", "gun", "mud"], "Short": ["army"]}
    figure = plot_topic(["war", "army"], local, title="Topic 3")
    figure.draw_without_rendering()
    texts = [text for text in figure.axes[0].texts if text.get_text()]
    bold = {text.get_text() for text in texts if text.get_fontweight() == "bold"}
    assert bold == {"war", "army", "Topic 3"}
    for text in texts:
        assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners())


def test_a_topic_needs_a_local_copy():
    with pytest.raises(InputError, match="at least one local topic"):
        plot_topic(["war"], {})
