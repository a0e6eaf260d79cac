import numpy as np
import pytest
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline

from torch_spahm.topics import LDAClient, fuse_models


def test_a_pipeline_brings_its_own_vocabulary():
    random = np.random.default_rng(0)
    themes = [[f"{stem}{i}" for i in range(6)] for stem in ("elm", "van", "fee")]
    held = [[0, 1], [1, 2], [2, 0]]
    texts = [[" ".join(random.choice(themes[t], 20)) for t in own * 10] for own in held]
    models = [
        make_pipeline(CountVectorizer(), LatentDirichletAllocation(2, random_state=0)).fit(own)
        for own in texts
    ]
    fused = fuse_models(models)
    assert sorted(map(sorted, fused.top_words(6))) == sorted(themes)
    topic = LDAClient(models[0]).predictor(fused.to_arrays()).transform(["van1 van2"]).argmax()
    assert "van1" in fused.top_words(6)[topic]


def test_documents_of_either_precision_are_scored():
    documents = np.random.default_rng(0).poisson(1, (20, 8))
    model = LatentDirichletAllocation(2, random_state=0).fit(documents.astype("f4"))
    fused = fuse_models([model]).model
    expected = model.perplexity(documents.astype("f4"))
    for dtype in ("f4", "f8"):
        assert fused.perplexity(documents.astype(dtype)) == pytest.approx(expected, rel=1e-2)
