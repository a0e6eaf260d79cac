"""What the sites could have by pooling their rows: the same model, and two plain ones."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV

from torch_spahm._column_moments import Moments
from torch_spahm.gp._layers.own import Effects, at_new_site
from torch_spahm.gp._layers.rounds import learn
from torch_spahm.tables import _clusters
from torch_spahm.tables._encoding import Encoding
from torch_spahm.tables._metrics import Score, score
from torch_spahm.tables._site import Rows, Site
from torch_spahm.tables._supervised import begin, outputs, target_of

_FOLDS, _TUNING_ROWS = 3, 10_000


def score_controls(sites: Sequence[Site], encoding: Encoding) -> list[dict[str, Score]]:
    """Return each site's scores by control. Those of a target are told each row's site."""
    training, held_out = zip(*(site.rows(encoding) for site in sites), strict=True)
    settings = sites[0].settings
    if encoding.target is None:
        x = np.concatenate([rows.x for rows in training])
        own = _clusters.train(x, settings.seed, len(sites))
        mixture = _clusters.alone(own, x, settings.seed)
        return [{"pooled": Score(Moments.of(_clusters.losses(mixture, r.x)))} for r in held_out]
    examples = [site.examples(encoding)[0] for site in sites]
    model = learn(begin(encoding, settings, encoding.rows), [r for r in examples if len(r.x)])
    plain = _plain(training, held_out, encoding, settings.seed)
    scores = [dict[str, Score]() for _ in sites]
    for at, (rows, (x, y)) in enumerate(zip(examples, held_out, strict=True)):
        if len(x):
            predict = Effects.fit(model, rows, "few").predict if len(rows.x) else at_new_site
            found = {"pooled": outputs(model.link, predict(model, torch.from_numpy(x)))}
            found |= {name: each[at] for name, each in plain.items()}
            scores[at] = {name: score(each, y, encoding) for name, each in found.items()}
    return scores


def _plain(
    training: Sequence[Rows], held_out: Sequence[Rows], encoding: Encoding, seed: int
) -> dict[str, list[np.ndarray]]:
    """Return the outputs of a penalised line and of boosted trees at each site."""
    old, new = _with_sites(training), _with_sites(held_out)
    y = np.concatenate([rows.y for rows in training])
    classes = len(target_of(encoding).levels)
    # Both set rows of every class aside, to tune on.
    rarest = np.unique(y, return_counts=True)[1].min() if classes else len(y) // 2
    options = {"max_iter": 500 if rarest >= 10 else 100, "early_stopping": bool(rarest >= 10)}
    trees = (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(
        **options, random_state=seed
    )
    some, found = np.random.default_rng(seed).permutation(len(y))[:_TUNING_ROWS], {}
    line = (_logistic if classes else _ridge)(old[some], y[some])
    for name, model in {"linear": line, "trees": trees}.items():
        model.fit(old, y)
        guesses = np.zeros((len(new), classes or 1))
        if classes:
            guesses[:, model.classes_.astype(int)] = model.predict_proba(new)
        else:
            guesses[:, 0] = model.predict(new)
        found[name] = np.split(guesses, np.cumsum([len(rows.x) for rows in held_out])[:-1])
    return found


def _with_sites(sites: Sequence[Rows]) -> np.ndarray:
    """Stack the inputs, with a column that marks each site. Trees do worse with one category."""
    marks = np.eye(len(sites))
    return np.vstack([np.hstack([x, marks[[at] * len(x)]]) for at, (x, _) in enumerate(sites)])


def _ridge(x: np.ndarray, y: np.ndarray) -> Ridge:
    return Ridge(RidgeCV(np.logspace(-2, 4, 7)).fit(x, y).alpha_)


def _logistic(x: np.ndarray, y: np.ndarray) -> LogisticRegression:
    """Choose the penalty by cross-validation, if each class is in every fold."""
    line = LogisticRegression(max_iter=1000)
    if np.unique(y, return_counts=True)[1].min() < _FOLDS:
        return line
    penalties = {"C": np.logspace(-2, 2, 5)}
    search = GridSearchCV(line, penalties, scoring="neg_log_loss", cv=_FOLDS, refit=False)
    return line.set_params(**search.fit(x, y).best_params_)
